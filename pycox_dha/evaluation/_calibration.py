"""Predicted against observed risk at a horizon."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, check_count, check_level
from pycox_dha.evaluation._hosts import Model, Rows, check_same_rows
from pycox_dha.evaluation._marginal import observed_risk
from pycox_dha.evaluation._plan import likelihood_only, scored_outcome
from pycox_dha.evaluation._predictions import Predictions, check_causes


def calibration(
    model: Model,
    X: Rows,
    y: object,
    times: ArrayLike | None = None,
    *,
    n_groups: int = 10,
    level: float = 0.95,
) -> pd.DataFrame:
    """Compare predicted with observed risk, within quantile groups of the predicted risk.

    Observed risk is 1 minus Kaplan-Meier, or with competing risks each cause's Aalen-Johansen
    incidence.

    Parameters
    ----------
    model, X, y
        As in `score`. Delayed entry and start-stop rows are refused.
    times : optional
        One or more horizons. The default is the median event time in `y`.
    n_groups
        The number of groups. Equal predictions stay together, so there may be fewer.
    level
        The confidence level of the observed risk's interval.

    Returns
    -------
    DataFrame
        Columns ``cause`` (with competing risks), ``time``, ``risk_group``, ``n``, ``predicted``,
        ``observed``, ``lower`` and ``upper``. The last three are NaN for a group whose follow-up
        ends before the horizon.
    """
    check_count(n_groups, "n_groups")
    check_level(level)
    check_same_rows(X, y)
    times = None if times is None else as_times(times)
    source = Predictions(model, X, y, times)
    outcome = scored_outcome(y, source.n_rows)
    if special := likelihood_only(outcome):
        raise ValueError(
            f"Calibration is not valid with {special}. Use `score`, which "
            "gives the held-out log-likelihood."
        )
    times = np.unique(np.median(outcome.durations[outcome.events > 0]) if times is None else times)
    if times[-1] > outcome.durations.max():
        raise ValueError(
            f"times reaches {times[-1]:g}, but follow-up in y ends at {outcome.durations.max():g}. "
            "Give earlier times."
        )
    risks, n_causes = 1 - source.at(times).astype(float), int(outcome.events.max())
    check_causes(len(risks), n_causes)
    records = []
    for cause, column in np.ndindex(n_causes, len(times)):
        risk, time = risks[cause, column], times[column]
        for label, rows in quantile_groups(risk, n_groups).items():
            observed = observed_risk(outcome.take(rows), cause + 1, time, level)
            records.append((cause + 1, time, label, len(rows), risk[rows].mean(), *observed))
    columns = ["cause", "time", "risk_group", "n", "predicted", "observed", "lower", "upper"]
    return pd.DataFrame(records, columns=columns).iloc[:, int(n_causes == 1) :]


def quantile_groups(risk: np.ndarray, n_groups: int) -> dict[str, np.ndarray]:
    """Return the rows of each group, lowest risk first, under labels such as ``"0-10%"``.

    Equal risks share a group, so that the order of the rows never matters.
    """
    _, levels, counts = np.unique(risk, return_inverse=True, return_counts=True)
    middles = 2 * counts.cumsum() - counts
    codes = (middles * n_groups // (2 * len(risk)))[levels]
    return {
        f"{100 * code / n_groups:.3g}-{100 * (code + 1) / n_groups:.3g}%": np.flatnonzero(
            codes == code
        )
        for code in np.unique(codes)
    }
