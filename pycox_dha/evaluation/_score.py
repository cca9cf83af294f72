"""Scores of one fitted model, with bootstrap intervals."""

from collections.abc import Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, check_count, check_level
from pycox_dha._data.outcome import subject_codes
from pycox_dha.evaluation._hosts import Model, Rows, check_same_rows
from pycox_dha.evaluation._metrics import Scorer, score_table
from pycox_dha.evaluation._plan import OF_WHOLE_CURVES, Plan, make_plan, scored_outcome
from pycox_dha.evaluation._predictions import Predictions


def score(
    model: Model,
    X: Rows,
    y: object,
    *,
    y_train: object = None,
    times: ArrayLike | None = None,
    grid: ArrayLike | None = None,
    metrics: str | Sequence[str] | None = None,
    groups: ArrayLike | None = None,
    n_bootstrap: int = 0,
    level: float = 0.95,
    random_state: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Score a fitted model, or its predictions, on held-out rows.

    Parameters
    ----------
    model
        A fitted model of this package, pycox, lifelines, scikit-survival or hazardous, also
        inside a pipeline or search. Or its predictions: a time x subject DataFrame of survival,
        survival at `times` with shape (n, times), or incidences with shape (n, causes, times).
    X : n rows, or None
        The covariates as `model` takes them. Predictions need none.
    y : n rows
        ``(durations, events)``, a `Target`, a structured array, or a DataFrame with
        ``duration``, ``event`` and optionally ``entry``.
    y_train : optional
        The training outcome. It only keeps the horizons within the training follow-up.
        Censoring weights always come from `y`.
    times : optional
        The horizons. The default is the quartiles of the event times in `y`.
    grid : optional
        The times that ``integrated_brier`` averages over. The default is 100 evenly spaced
        times from 0 to the last horizon, or `times` for predictions given only at `times`.
    metrics : optional
        Any of ``uno_c``, ``brier``, ``auc``, ``integrated_brier``, ``c_index``, ``antolini_c``
        and ``log_likelihood``. The default is all that are valid for the outcome and the model.
        Competing risks allow the Brier scores, by cause, and the likelihood. Delayed entry and
        start-stop rows allow only the likelihood.
    groups : shape (n,), optional
        The subject of each row. The bootstrap draws whole subjects, and the likelihood is a
        mean over subjects.
    n_bootstrap
        The number of resamples of the test rows behind percentile intervals. 0 gives none.
        Censoring is estimated again in each.
    level
        The confidence level of the intervals.
    random_state
        Seeds the resamples. Models scored with the same seed get the same resamples.

    Returns
    -------
    DataFrame
        Columns ``metric``, ``cause`` (with competing risks), ``time``, ``value``, and with a
        bootstrap ``lower`` and ``upper``. A ranking metric with no pairs to rank is NaN.
    """
    check_count(n_bootstrap, "n_bootstrap", least=0)
    check_level(level)
    check_same_rows(X, y, groups)
    times = None if times is None else as_times(times)
    source = Predictions(model, X, y, times)
    outcome = scored_outcome(y, source.n_rows)
    train = outcome if y_train is None else scored_outcome(y_train)
    subjects = None if groups is None else subject_codes(groups, outcome)

    index = None if source.table is None else source.table.breaks
    plan = make_plan(outcome, [outcome, train], metrics, times, grid)
    if index is not None and times is not None and np.isin(index, times).all():
        plan = _without_whole_curves(plan, times, grid)
    needed = np.concatenate([plan.times, plan.grid])
    if len(needed) and (y_train is None or source.table is not None):
        source.first_row(needed.max())

    scorer = Scorer(source, outcome, plan, by_row=n_bootstrap > 0)
    scores = scorer.scores(n_subjects=None if subjects is None else subjects.max() + 1)
    table = score_table(scores, plan.n_causes)
    if n_bootstrap:
        subjects = np.arange(source.n_rows) if subjects is None else subjects
        draws = _resampled(scorer, subjects, n_bootstrap, np.random.default_rng(random_state))
        table["lower"] = draws.quantile((1 - level) / 2)
        table["upper"] = draws.quantile((1 + level) / 2)
    return table


def _without_whole_curves(plan: Plan, times: np.ndarray, grid: ArrayLike | None) -> Plan:
    """Fit `plan` to predictions that exist only at `times`."""
    if plan.optional:
        kept = tuple(name for name in plan.metrics if name not in OF_WHOLE_CURVES)
        return plan._replace(metrics=kept, grid=np.empty(0))
    if {"c_index", "antolini_c"} & set(plan.metrics):
        raise ValueError(
            "c_index and antolini_c need whole curves, but the predictions are only at `times`. "
            "Give the model, or a time x subject DataFrame, and leave `times` out."
        )
    if "integrated_brier" not in plan.metrics:
        return plan
    points = plan.times if grid is None else plan.grid
    if len(points) < 2 or not np.isin(points, times).all():
        raise ValueError(
            "integrated_brier needs predictions at two or more times, and at each time of `grid`."
        )
    return plan._replace(grid=points)


def _resampled(
    scorer: Scorer, subjects: np.ndarray, n_draws: int, rng: np.random.Generator
) -> pd.DataFrame:
    """Return a row of scores for each resample of the subjects."""
    n_subjects, rows, draws = subjects.max() + 1, np.arange(len(subjects)), []
    for _ in range(n_draws):
        copies = np.bincount(rng.integers(n_subjects, size=n_subjects), minlength=n_subjects)
        draws.append([s.value for s in scorer.scores(rows.repeat(copies[subjects]), n_subjects)])
    return pd.DataFrame(draws)
