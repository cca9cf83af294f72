"""Several models, fitted and scored on the same folds."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from pycox_dha._data.checks import as_pandas, listed, warn
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._data.table import refuse_outcome_columns
from pycox_dha._scoring._columns import holds_dates
from pycox_dha._scoring._fitting import (
    check_model,
    columns_named,
    fit_model,
    may_read_dates,
)
from pycox_dha._scoring._folds import Folds, Split, make_splits
from pycox_dha._scoring._forecast import Forecast, Key, Samples
from pycox_dha._scoring._hosts import Encoded, Model, Rows, count_rows, take_rows
from pycox_dha._scoring._plan import Plan
from pycox_dha._scoring._predictions import Predictions
from pycox_dha._scoring._results import Record, as_table
from pycox_dha._scoring._validation import CensoringChoice, Validation

_LEAST_EXITS = 20  # of each kind, among fewer of which a column can look like a leak by chance


def compare(
    models: Mapping[Any, Model],
    X: Rows,
    y: object,
    *,
    times: ArrayLike | None = None,
    grid: ArrayLike | None = None,
    metrics: str | Sequence[str] | None = None,
    censoring: CensoringChoice = "auto",
    conditional_after: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    cv: Folds = 5,
    n_repeats: int = 2,
    n_jobs: int | None = None,
    verbose: bool = True,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Cross-validate several models on identical splits. Pass the result to `summarize`.

    Parameters
    ----------
    models
        A dict of names and models. Each is copied for every fold, and is one of:

        - an estimator of this package, a pipeline, or any other estimator in scikit-learn's
          style, which gets the raw rows;
        - a scikit-survival, hazardous or lifelines model, for which the rows are imputed,
          encoded and scaled inside the fold (a fitter's `strata` columns stay as they are, and
          all do if it has a `formula` or a `penalizer` for each column);
        - a function ``fit(x, target)`` that trains and returns a pycox-style model. It gets the
          rows so encoded, as float32, and `groups` too if it has that parameter.

        Under competing risks a model of one event, such as a Cox model, is fitted for each cause,
        and the hazards are combined into incidences.
    X : n rows
        Raw covariates: a pandas, polars or pyarrow table, or an array. Dates serve the censoring
        weights alone, unless a pipeline, a formula or an estimator of your own reads them.
    y : n rows
        The outcome, in any form that `score` takes.
    times : optional
        The horizons. The default is the quartiles of the event times in all of `y`, so that every
        fold shares them.
    grid : optional
        The times that ``integrated_brier`` averages over. The default is 100 evenly spaced times
        from 0 to the last horizon.
    metrics : str or list of str, optional
        Any of the metrics of `score`. The default is all that are valid.
    censoring
        Where the censoring weights come from, as in `score`. How censoring depends on covariates is
        learnt once from all rows, and its course over time in each test fold.
    conditional_after : scalar or shape (n,), optional
        The time already survived. Only test rows still followed then are scored, and horizons count
        from there. Models are still trained on all of the follow-up.
    groups : shape (n,), optional
        The subject of each row. A subject's rows stay in one fold.
    cv
        A number of folds, which are shuffled and balanced by event. Or a scikit-learn splitter, or
        a list of ``(train, test)`` positions.
    n_repeats
        How often to reshuffle, if `cv` is a number.
    n_jobs : optional
        The number of processes, as in scikit-learn. The default is one.
    verbose
        Whether to show a progress bar.
    random_state
        Seeds the folds, and every estimator whose own `random_state` is None.

    Returns
    -------
    DataFrame
        Columns ``model``, ``fold``, ``metric``, ``cause`` (with competing risks), ``time``,
        ``value``, ``n_train``, ``n_test``, and as in `score` ``n``, ``events``, ``at_risk`` and
        ``excluded``. Three more metrics give each fold's cost: ``fit_seconds``,
        ``predict_seconds``, and the processor time of both, ``cpu_seconds``.
    """
    options = {"censoring": censoring, "groups": groups, "conditional_after": conditional_after}
    study = prepare_comparison(
        models, X, y, cv, n_repeats, random_state, metrics, times, grid, options
    )
    jobs = [(fold, name) for fold in range(len(study.splits)) for name in models]
    return run_folds(_score_fold, study, jobs, n_jobs, verbose, "fit")


class Comparison(NamedTuple):
    """Everything that the folds of one comparison share."""

    models: Mapping[Any, Model]
    X: Rows
    outcome: Outcome
    splits: list[Split]
    validation: Validation
    plan: Plan
    seed: int | None
    dates: list[Hashable]

    def undated(self, X: Rows) -> Rows:
        return as_pandas(X).drop(columns=self.dates) if self.dates else X

    def fit(self, fold: int, name: Hashable) -> Model:
        train = self.splits[fold][0]
        groups = None if self.outcome.subjects is None else self.outcome.subjects[train]
        X, outcome = take_rows(self.X, train), self.outcome.take(train)
        with noted(f"fitting model {name!r}", fold):
            if may_read_dates(model := self.models[name]):
                return fit_model(model, X, outcome, groups, self.seed)
            fitted = fit_model(model, self.undated(X), outcome, groups, self.seed)
            return Encoded(self.undated, fitted)

    def held_out(self, fold: int) -> tuple[Rows, Validation]:
        test = np.sort(self.splits[fold][1])
        return take_rows(self.X, test), self.validation.take(test, self.plan.horizons)

    def forecast(
        self, fold: int, name: Hashable, fitted: Model, X: Rows, rows: Validation
    ) -> Forecast:
        with noted(f"scoring model {name!r}", fold):
            source = rows.predictions(Predictions(fitted, X))
            return Forecast(source, self.plan, rows.outcome, rows.given)

    def record(self, fold: int, key: Key, value: float) -> Record:
        train, test = self.splits[fold]
        return key._asdict() | {"value": value, "n_train": len(train), "n_test": len(test)}

    def records(self, fold: int, forecast: Forecast, samples: Samples) -> Iterator[Record]:
        for key, sample, estimate in forecast.scores(samples):
            yield self.record(fold, key, estimate.value) | sample.counts._asdict()


@contextmanager
def noted(action: str, fold: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised while {action} on fold {fold}.")
        raise


def prepare_comparison(
    models: Mapping[Any, Model],
    X: Rows,
    y: object,
    cv: Folds,
    n_repeats: int,
    seed: int | None,
    metrics: str | Sequence[str] | None,
    times: ArrayLike | None,
    grid: ArrayLike | None,
    options: dict[str, Any],
) -> Comparison:
    if not isinstance(models, Mapping) or not models:
        raise TypeError("models must be a dict of names and models, such as {'Cox': fitter}.")
    count_rows(X)
    table, dates, named = as_pandas(X), [], None
    if isinstance(table, pd.DataFrame):
        dates = [name for name, column in table.items() if holds_dates(column)]
        rest = [name for name in table.columns if name not in dates]
        named = {name for each in models.values() for name in columns_named(each, table) or rest}
    rows = Validation(X, y, times=times, named=named, **options)
    outcome = as_outcome(y, n_causes=None, groups=options["groups"], intervals=True)
    if isinstance(table, pd.DataFrame):
        refuse_outcome_columns(table, outcome)
    splits = make_splits(X, outcome, outcome.subjects, cv, n_repeats, seed)
    scored = [np.isin(rows.rows, test) for _, test in splits]
    if not all(part.any() for part in scored):
        raise ValueError("A fold has no test row that is followed past its conditional_after.")
    parts = [outcome.take(train) for train, _ in splits] + [rows.outcome.take(s) for s in scored]
    plan = rows.plan(metrics, times, grid, parts)
    for name, model in models.items():
        check_model(name, model, plan, outcome)
    _warn_of_leaks(rows, named)
    return Comparison(models, X, outcome, splits, rows, plan, seed, dates)


def _warn_of_leaks(rows: Validation, named: set[Hashable] | None) -> None:
    outcome = rows.outcome
    n_events = np.count_nonzero(outcome.events)
    if rows.likelihood_only or min(n_events, len(outcome) - n_events) < _LEAST_EXITS:
        return
    if leaks := rows.predictors.leaks(named):
        warn(
            f"The models are given {listed(leaks)}, which say more of the outcome than anything "
            "known at the start can, so the scores may be far too good. Drop from X any column "
            "that was recorded after the start.",
            UserWarning,
        )


def run_folds(
    job: Callable[..., list[Record]],
    study: Comparison,
    arguments: Sequence[tuple[object, ...]],
    n_jobs: int | None,
    verbose: bool,
    unit: str,
) -> pd.DataFrame:
    for horizon in study.plan.horizons:
        study.validation.weights_at(horizon)  # once, and not in each process
    note = study.validation.note if len(study.plan.horizons) else None
    if note and study.dates and not all(map(may_read_dates, study.models.values())):
        note += f". Kept from models that take no dates: {listed(study.dates)}"
    parts = Parallel(n_jobs, return_as="generator")(delayed(job)(study, *a) for a in arguments)
    progress = tqdm(parts, "Cross-validating", len(arguments), disable=not verbose, unit=unit)
    return as_table((record for part in progress for record in part), study.plan.n_causes, note)


def _score_fold(study: Comparison, fold: int, name: Hashable) -> list[Record]:
    X, rows = study.held_out(fold)
    started, cpu_started = time.perf_counter(), time.process_time()
    fitted = study.fit(fold, name)
    trained = time.perf_counter()
    forecast = study.forecast(fold, name, fitted, X, rows)
    costs = {
        "fit_seconds": trained - started,
        "predict_seconds": time.perf_counter() - trained,
        "cpu_seconds": time.process_time() - cpu_started,
    }
    records = list(study.records(fold, forecast, rows.sample))
    records += [study.record(fold, Key(metric), value) for metric, value in costs.items()]
    return [{"model": name, "fold": fold} | record for record in records]
