"""Means over folds, and the corrected repeated k-fold t-test."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from scipy.special import stdtr, stdtrit

from pycox_dha._data.checks import as_pandas, check_level, listed, select_columns
from pycox_dha._scoring._intervals import limits
from pycox_dha._scoring._metrics import METRICS

_KEYS = ("risk_group", "metric", "cause", "time")


def summarize(
    scores: pd.DataFrame, reference: Hashable | None = None, *, level: float = 0.95
) -> pd.DataFrame:
    """Average the folds of a comparison, and test each model against a reference.

    Folds share training rows, so the variance of a mean over J folds is taken to be
    ``s**2 * (1 / J + n_test / n_train)``, with J - 1 degrees of freedom (the corrected repeated
    k-fold t-test). Folds whose score is NaN are left out. As in `score`, shares get their limits on
    the logit scale.

    Parameters
    ----------
    scores
        The result of `compare` or `compare_risk_groups`.
    reference : optional
        The name of the model to test the others against. The default is the first.
    level
        The confidence of the intervals, between 0 and 1.

    Returns
    -------
    DataFrame
        A row for each model and score, with ``mean``, ``std`` and ``n_folds`` over the folds and
        the interval from ``lower`` to ``upper``. ``difference`` is the mean over folds of the
        model minus the reference, with its ``t``, its two-sided ``p_value``, which is not
        adjusted for the number of tests, and its interval from ``difference_lower`` to
        ``difference_upper``. ``events``, ``at_risk`` and ``excluded`` are means over the folds.
    """
    check_level(level)
    scores = as_pandas(scores)
    keys = [key for key in _KEYS if key in scores]
    counts = [name for name in ("events", "at_risk", "excluded") if name in scores]
    scores = select_columns(scores, ["model", "fold", *keys, "value", "n_train", "n_test", *counts])
    models = list(scores["model"].unique())
    reference = models[0] if reference is None else reference
    if reference not in models:
        raise ValueError(f"reference must be one of {listed(models)}, but is {reference!r}.")
    if scores.duplicated(["model", "fold", *keys]).any():
        raise ValueError("scores repeats a model and fold. Summarize one comparison at a time.")

    baseline = scores.loc[scores["model"] == reference, ["fold", *keys, "value"]]
    paired = scores.merge(baseline, how="left", on=["fold", *keys], suffixes=("", "_reference"))
    gaps = paired["value"] - paired["value_reference"]
    paired["difference"] = gaps.where(paired["model"] != reference)
    folds = paired.groupby(["model", *keys], sort=False, dropna=False, observed=True)
    overlap = folds["n_test"].sum() / folds["n_train"].sum()
    table = folds["value"].agg(mean="mean", std="std", n_folds="count")
    spread = table["std"] * np.sqrt(1 / table["n_folds"] + overlap)
    reach = stdtrit(table["n_folds"] - 1, (1 + level) / 2) * spread
    metrics = table.reset_index().get("metric", [None] * len(table))
    table[["lower", "upper"]] = list(map(_limits, metrics, table["mean"], reach, strict=True))

    gap = folds["difference"].agg(["mean", "std", "count"])
    error = gap["std"] * np.sqrt(1 / gap["count"] + overlap)
    t, reach = gap["mean"] / error, stdtrit(gap["count"] - 1, (1 + level) / 2) * error
    table["difference"], table["t"] = gap["mean"], t.mask((gap["mean"] == 0) & (gap["std"] == 0), 0)
    table["p_value"] = 2 * stdtr(gap["count"] - 1, -table["t"].abs())
    table["difference_lower"], table["difference_upper"] = gap["mean"] - reach, gap["mean"] + reach
    table[counts] = folds[counts].mean()
    return table.reset_index()


def _limits(metric: str, mean: float, reach: float) -> tuple[float, float]:
    """Return an interval on the scale that `score` uses, so that it holds only possible values."""
    lower, upper = limits(mean, reach, METRICS[metric].scale if metric in METRICS else "identity")
    is_size = metric == "ici" or str(metric).endswith("_seconds")
    return max(lower, 0.0) if is_size else lower, upper
