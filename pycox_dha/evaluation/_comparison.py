"""Several models, fitted and scored on the same folds."""

import time
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.parallel import Parallel, delayed
from tqdm import tqdm

from pycox_dha._data.checks import as_pandas, check_count, listed
from pycox_dha._data.outcome import Outcome, subject_codes
from pycox_dha._data.table import refuse_outcome_columns
from pycox_dha.evaluation._calibration import quantile_groups
from pycox_dha.evaluation._fitting import boosted_risk, check_model, fit_model
from pycox_dha.evaluation._folds import Folds, Split, make_splits
from pycox_dha.evaluation._hosts import Model, Rows, check_same_rows, count_rows, take_rows
from pycox_dha.evaluation._metrics import Score, Scorer, score_table
from pycox_dha.evaluation._plan import Plan, make_plan, scored_outcome
from pycox_dha.evaluation._predictions import Predictions


def compare(
    models: Mapping[Hashable, Model],
    X: Rows,
    y: object,
    *,
    times: ArrayLike | None = None,
    grid: ArrayLike | None = None,
    metrics: str | Sequence[str] | None = None,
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
        Names and models. Each is copied for every fold, and is one of:

        - an estimator of this package, a pipeline, or any other estimator in scikit-learn's
          style, which gets the raw rows;
        - a scikit-survival, hazardous or lifelines model, for which the rows are imputed,
          encoded and scaled inside the fold (a fitter's `strata` columns stay as they are, and
          all do if it has a `formula` or a `penalizer` for each column);
        - a function ``fit(x, target)`` that trains and returns a pycox-style model. It gets the
          rows so encoded, as float32, and `groups` too if it has that parameter.
    X : n rows
        Raw covariates: a pandas, polars or pyarrow table, or an array.
    y : n rows
        The outcome, as in `score`.
    times, grid, metrics
        As in `score`. The default horizons come from all of `y`, so every fold shares them.
    groups : shape (n,), optional
        The subject of each row. A subject's rows stay in one fold.
    cv
        A number of folds, which are shuffled and balanced by event. Or a scikit-learn splitter,
        or a list of ``(train, test)`` positions.
    n_repeats
        How often to reshuffle, if `cv` is a number.
    n_jobs
        The number of processes, as in scikit-learn.
    verbose
        Whether to show a progress bar.
    random_state
        Seeds the folds, and every estimator whose own `random_state` is None.

    Returns
    -------
    DataFrame
        Columns ``model``, ``fold``, ``metric``, ``cause`` (with competing risks), ``time``,
        ``value``, ``n_train`` and ``n_test``. Three more metrics give each fold's cost:
        ``fit_seconds``, ``predict_seconds``, and the processor time of both, ``cpu_seconds``.
    """
    study = _prepare(models, X, y, groups, cv, n_repeats, random_state, metrics, times, grid)
    jobs = [(fold, name) for fold in range(len(study.splits)) for name in models]
    return _run(_score_fold, study, jobs, n_jobs, verbose, "fit")


def compare_risk_groups(
    models: Mapping[Hashable, Model],
    X: Rows,
    y: object,
    *,
    group_by: Hashable | None = None,
    n_groups: int = 10,
    times: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    cv: Folds = 5,
    n_repeats: int = 2,
    n_jobs: int | None = None,
    verbose: bool = True,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Cross-validate C and the Brier score within groups of low to high risk.

    All models are scored on the same groups of each test fold. Censoring is estimated within
    each group, so a Brier score is NaN where a group's follow-up ends before the horizon.

    Parameters
    ----------
    models, X, y, times, groups, cv, n_repeats, n_jobs, verbose, random_state
        As in `compare`, for right-censored rows with one cause.
    group_by
        By default, boosted trees fitted on each fold's training rows set the groups. The name of
        one of `models` uses that model's risk at the middle horizon. This handicaps it: within
        its own groups a model has used up most of its ranking, and its rivals have not.
    n_groups
        The number of groups, of equal size apart from ties.

    Returns
    -------
    DataFrame
        As from `compare`, for the metrics ``c_index``, ``brier`` and ``integrated_brier``, with
        a column ``risk_group`` that runs ``"0-10%"``, ``"10-20%"`` and so on, then ``"all"``.
    """
    check_count(n_groups, "n_groups")
    metrics = ("c_index", "brier", "integrated_brier")
    study = _prepare(models, X, y, groups, cv, n_repeats, random_state, metrics, times, None)
    if group_by is not None and group_by not in models:
        raise ValueError(f"group_by must be None or one of {listed(models)}, not {group_by!r}.")
    jobs = [(fold, group_by, n_groups) for fold in range(len(study.splits))]
    return _run(_score_risk_groups, study, jobs, n_jobs, verbose, "fold")


class _Study(NamedTuple):
    """Everything that the folds of one comparison share."""

    models: Mapping[Hashable, Model]
    X: Rows
    outcome: Outcome
    subjects: np.ndarray | None
    splits: list[Split]
    plan: Plan
    seed: int | None

    def fit(self, fold: int, name: Hashable) -> Model:
        train = self.splits[fold][0]
        groups = None if self.subjects is None else self.subjects[train]
        X, outcome = take_rows(self.X, train), self.outcome.take(train)
        with _noted(f"fitting model {name!r}", fold):
            return fit_model(self.models[name], X, outcome, groups, self.seed)

    def scorer(self, fold: int, name: Hashable, fitted: Model, by_row: bool) -> Scorer:
        test = self.splits[fold][1]
        with _noted(f"scoring model {name!r}", fold):
            source = Predictions(fitted, take_rows(self.X, test))
            return Scorer(source, self.outcome.take(test), self.plan, by_row)

    def table(self, fold: int, name: Hashable, scores: list[Score]) -> pd.DataFrame:
        table, (train, test) = score_table(scores, self.plan.n_causes), self.splits[fold]
        table.insert(0, "fold", fold)
        table.insert(0, "model", [name] * len(table))
        return table.assign(n_train=len(train), n_test=len(test))


@contextmanager
def _noted(action: str, fold: int) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        error.add_note(f"Raised while {action} on fold {fold}.")
        raise


def _prepare(
    models: Mapping[Hashable, Model],
    X: Rows,
    y: object,
    groups: ArrayLike | None,
    cv: Folds,
    n_repeats: int,
    seed: int | None,
    metrics: str | Sequence[str] | None,
    times: ArrayLike | None,
    grid: ArrayLike | None,
) -> _Study:
    if not isinstance(models, Mapping) or not models:
        raise TypeError("models must be a dict of names and models, such as {'Cox': fitter}.")
    check_same_rows(X, y, groups)
    outcome = scored_outcome(y, count_rows(X))
    if isinstance(table := as_pandas(X), pd.DataFrame):
        refuse_outcome_columns(table, outcome)
    subjects = None if groups is None else subject_codes(groups, outcome)
    splits = make_splits(X, outcome, subjects, cv, n_repeats, seed)
    parts = [outcome.take(rows) for split in splits for rows in split]
    plan = make_plan(outcome, parts, metrics, times, grid)
    for name, model in models.items():
        check_model(name, model, plan)
    return _Study(models, X, outcome, subjects, splits, plan, seed)


def _run(
    job: Callable[..., pd.DataFrame],
    study: _Study,
    arguments: Sequence[tuple[object, ...]],
    n_jobs: int | None,
    verbose: bool,
    unit: str,
) -> pd.DataFrame:
    tables = Parallel(n_jobs, return_as="generator")(delayed(job)(study, *a) for a in arguments)
    progress = tqdm(tables, "Cross-validating", len(arguments), disable=not verbose, unit=unit)
    return pd.concat(list(progress), ignore_index=True)


def _score_fold(study: _Study, fold: int, name: Hashable) -> pd.DataFrame:
    started, cpu_started = time.perf_counter(), time.process_time()
    fitted = study.fit(fold, name)
    trained = time.perf_counter()
    scorer = study.scorer(fold, name, fitted, by_row=False)
    costs = [
        Score("fit_seconds", trained - started),
        Score("predict_seconds", time.perf_counter() - trained),
        Score("cpu_seconds", time.process_time() - cpu_started),
    ]
    test = study.splits[fold][1]
    n_subjects = None if study.subjects is None else len(np.unique(study.subjects[test]))
    return study.table(fold, name, scorer.scores(n_subjects=n_subjects) + costs)


def _score_risk_groups(
    study: _Study, fold: int, group_by: Hashable | None, n_groups: int
) -> pd.DataFrame:
    train, test = study.splits[fold]
    fitted = {name: study.fit(fold, name) for name in study.models}
    if group_by is None:
        X_train, X_test = take_rows(study.X, train), take_rows(study.X, test)
        with _noted("boosting the risk groups", fold):
            risk = boosted_risk(X_train, study.outcome.take(train), X_test, study.seed)
    else:
        free = study.scorer(fold, group_by, fitted[group_by], by_row=False).free
        risk = -free[0, len(study.plan.times) // 2]
    members = quantile_groups(risk, n_groups) | {"all": np.arange(len(test))}
    tables = []
    for name, model in fitted.items():
        scorer = study.scorer(fold, name, model, by_row=True)
        by_group = {label: scorer.scores(rows) for label, rows in members.items()}
        table = study.table(fold, name, [s for scores in by_group.values() for s in scores])
        table.insert(2, "risk_group", [label for label, scores in by_group.items() for _ in scores])
        tables.append(table)
    return pd.concat(tables)
