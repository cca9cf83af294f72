"""The held-out score that is lost when a column is shuffled."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, check_count, check_level, listed
from pycox_dha._data.outcome import as_outcome
from pycox_dha._scoring._cohort import Estimate, Sample
from pycox_dha._scoring._forecast import Forecast
from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha._scoring._intervals import difference
from pycox_dha._scoring._metrics import METRICS
from pycox_dha._scoring._predictions import Predictions, check_causes
from pycox_dha._scoring._validation import CensoringChoice, Validation, prepare
from pycox_dha.inspection._table import Columns, Table, check_work

_SIGNS = {"brier": -1, "auc": 1, "uno_c": 1, "log_likelihood": 1}  # 1 where higher is better
_SHUFFLED_ROWS, _MOST_REPEATS = 10_000, 10


def importance(
    model: Model,
    X: Rows,
    y: object,
    *,
    columns: Columns = None,
    metric: str | None = None,
    times: ArrayLike | None = None,
    cause: int | None = None,
    censoring: CensoringChoice = "auto",
    conditional_after: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    n_repeats: int | None = None,
    level: float = 0.95,
    random_state: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Return how much worse a fitted model scores when each column is shuffled among the rows.

    Parameters
    ----------
    model
        A fitted model of this package or of its hosts, also inside a pipeline or a search.
    X : n rows
        A table or matrix of held-out covariates.
    y : n rows
        The held-out outcome, in any form that `evaluation.score` takes.
    columns : optional
        Some columns, or a dict of names and lists of columns to shuffle together. The default is
        each column that the model reads.
    metric : {"brier", "auc", "uno_c", "log_likelihood"}, optional
        The score. The default is Brier's, or the likelihood if the outcome allows nothing else.
    times : optional
        The horizons that the score is averaged over. The default is the events' quartiles.
    cause : optional
        One of the competing causes, counted from 1. The default is any event.
    censoring
        Where the censoring weights come from, as in `evaluation.score`. ``"km"`` is Kaplan-Meier,
        and ``"auto"`` also allows for columns of `X` that predict censoring.
    conditional_after : scalar or shape (n,), optional
        The time already survived. Only rows still followed then are scored, and horizons count from
        there.
    groups : shape (n,), optional
        The subject of each row. Intervals count a subject's rows as one.
    n_repeats : optional
        Shuffles of each column. The default is enough for 10,000 rows in all, and at most 10.
    level
        The confidence of the intervals, between 0 and 1.
    random_state
        Seeds the shuffles, which are the same for every column.

    Returns
    -------
    DataFrame
        Columns ``column``, ``value``, ``lower`` and ``upper``, from the most important. A value
        above 0 is a loss, whatever the metric. The limits are for this fit, on other such rows.
    """
    check_level(level)
    table = Table(model, X, cause)
    sets, n_repeats = table.sets(columns), _repeats(table, n_repeats)
    work = n_repeats * len(sets) * table.frame.size
    check_work(work, "Give fewer rows, or name the `columns` of interest.")
    asked: dict[str, Any] = {"censoring": censoring, "conditional_after": conditional_after}
    times = None if times is None else as_times(times)
    rows = prepare(model, X, y, times, groups=groups, **asked)[0]
    check_causes(len(table.source.first_row(0.0).values), n_causes := rows.n_causes)
    metric = metric or _usual_metric(rows)
    if metric not in _SIGNS:
        raise ValueError(f"metric must be one of {listed(_SIGNS)}, but is {metric!r}.")
    if metric == "log_likelihood" and cause is not None and n_causes > 1:
        raise ValueError("The likelihood is of every cause at once. Leave out `cause`.")
    if metric != "log_likelihood" and cause is None and n_causes > 1:
        outcome = as_outcome(y, n_causes=None, intervals=True)
        outcome = replace(outcome, events=outcome.events.clip(0, 1))
        rows = Validation(X, outcome, times=times, groups=groups, sources=[table.source], **asked)
    return importance_table(table, rows, times, level, sets, metric, n_repeats, random_state)


def importance_table(
    table: Table,
    rows: Validation,
    times: np.ndarray | None,
    level: float,
    columns: Columns = None,
    metric: str | None = None,
    n_repeats: int | None = None,
    random_state: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Return the result of `importance`, for the cause of `table`."""
    metric = metric or _usual_metric(rows)
    scorer, n = _Scorer(table, rows, metric, times), len(table.frame)
    rng, n_repeats = np.random.default_rng(random_state), _repeats(table, n_repeats)
    donors = np.tile(np.arange(n), (n_repeats, 1))
    for own in donors:
        # The scored rows pass their values round in a ring, so that none keeps its own.
        order = rng.permutation(rows.rows)
        own[order] = np.roll(order, 1)
    # Several shuffles of a small table go to the model at once.
    batches = np.array_split(donors, -(-n_repeats // max(_SHUFFLED_ROWS // n, 1)))
    stacks = {
        k: pd.concat([table.frame] * k) if k > 1 else table.frame for k in set(map(len, batches))
    }
    whole, records = scorer.scores(table.source), []
    sample = max((own for own, _ in whole), key=lambda own: own.support)
    with table.quietly():
        for name, members in table.sets(columns).items():
            shuffled = []
            for batch in batches:
                frame = stacks[len(batch)].copy(deep=False)
                for column in members:
                    frame[column] = table.frame[column].array.take(batch.ravel())
                shuffled += scorer.scores(table.predictions(frame), len(batch))
            lost = difference(sample, scorer.mean(whole), scorer.mean(shuffled), level)
            records.append((name, *lost[:3]))
    result = pd.DataFrame(records, columns=["column", "value", "lower", "upper"])
    result = result.sort_values("value", ascending=False, kind="stable", ignore_index=True)
    result.attrs = {"metric": metric, "cause": table.cause, "level": level}
    return result


class _Scorer:
    """One metric of a model on held-out rows, whose covariates may have been changed."""

    def __init__(
        self, table: Table, rows: Validation, metric: str, times: np.ndarray | None
    ) -> None:
        self._table, self._rows, self._metric = table, rows, metric
        self._plan = rows.plan(metric, times)

    def scores(self, source: Predictions, copies: int = 1) -> list[tuple[Sample, Estimate]]:
        """Score so many `copies` of the rows, which lie end to end in `source`, at each horizon."""
        rows, plan, metric = self._rows, self._plan, METRICS[self._metric]
        source, n = rows.predictions(source, copies=copies), len(rows.rows)
        parts = [slice(first, first + n) for first in range(0, copies * n, n)]
        if metric.reads == "likelihood":
            forecasts = (Forecast(source.take(p), plan, rows.outcome, rows.given) for p in parts)
            return [score[1:] for each in forecasts for score in each.scores(rows.sample)]
        risks = self._table.risk(1 - source.at(plan.times).astype(float))
        samples = [rows.sample(time, self._table.cause or 1) for time in plan.times]
        return [
            (sample, metric.compute(sample, risk[part]))
            for part in parts
            for sample, risk in zip(samples, risks, strict=True)
        ]

    def mean(self, scores: list[tuple[Sample, Estimate]]) -> Estimate:
        """Return the mean of `scores`, with the sign under which higher is better."""
        factor = _SIGNS[self._metric] / len(scores)
        value, influence = (sum(own[part] for _, own in scores) for part in (0, 1))
        return Estimate(factor * value, factor * influence)


def _usual_metric(rows: Validation) -> str:
    return "log_likelihood" if rows.likelihood_only else "brier"


def _repeats(table: Table, n_repeats: int | None) -> int:
    if n_repeats is None:
        return min(-(-_SHUFFLED_ROWS // len(table.frame)), _MOST_REPEATS)
    return check_count(n_repeats, "n_repeats")
