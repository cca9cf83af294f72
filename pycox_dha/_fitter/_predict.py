"""Predictions for new rows, in their order and with their labels."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import (
    as_times,
    check_aligned,
    check_prediction_size,
    listed,
    per_row,
    warn_past_follow_up,
)
from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._sample import group_codes
from pycox_dha._maths.breslow import FLAT_RULE, Baseline


def as_frame(fit: Fit, X: Any) -> pd.DataFrame:
    """Return a DataFrame, one row as a Series, or an array of the raw columns, as a DataFrame."""
    if isinstance(X, pd.DataFrame):
        return X
    columns = fit.design.columns
    if isinstance(X, pd.Series):
        if columns == [X.name] and X.name not in X.index:
            return X.to_frame()
        return X.to_frame().T.infer_objects()
    array = np.atleast_2d(X)
    if fit.design.formula is not None or array.shape[1:] != (len(columns),):
        raise ValueError(
            f"X must be a DataFrame with the columns {listed(columns)}, or an array of them for a "
            f"fit with no formula, but has shape {array.shape}."
        )
    return pd.DataFrame(array, columns=fit.covariates)


def log_risks(fit: Fit, df: pd.DataFrame) -> np.ndarray:
    """Return the log risk of each row relative to the mean training subject, shape (n,)."""
    X = fit.design.matrix(df)
    X -= fit.estimate.means
    return np.vecdot(X, fit.estimate.params)


def by_stratum(
    fit: Fit, df: pd.DataFrame, predictive: bool = True
) -> Iterator[tuple[Baseline, np.ndarray]]:
    """Yield the baseline of each stratum in `df`, with the positions of its rows."""
    codes, labels = group_codes(df, fit.roles.strata)
    if unknown := [label for label in labels if label not in fit.stratum_codes]:
        raise ValueError(
            f"Stratum {listed(unknown)} of {listed(fit.roles.strata)} was not in the training "
            f"data, so it has no baseline. The strata are {listed(fit.stratum_labels)}."
        )
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    for label, rows in zip(labels, groups, strict=False):
        yield fit.estimate.baseline(fit.stratum_codes[label], predictive), rows


def curves(fit: Fit, X: Any, times: Any, conditional_after: Any, survival: bool) -> pd.DataFrame:
    """Return the cumulative hazard, or the survival, with shape (T, n)."""
    df = as_frame(fit, X)
    index = fit.default_times if times is None else as_times(times)
    check_prediction_size(len(df), len(index))

    def hazard(baseline: Baseline, scores: np.ndarray, survived: np.ndarray | None) -> np.ndarray:
        # The default times are nobody's question, and span strata of any follow-up.
        if times is None and survived is not None:
            warn_past_follow_up(survived.max(initial=0), baseline.times[-1], FLAT_RULE)
        asked = times is not None or fit.timeline is not None
        return baseline.cumulative_hazard(scores, index, survived, warn=asked)

    values = _gather(fit, df, conditional_after, hazard, (len(index),))
    if survival:
        np.exp(np.negative(values, out=values), out=values)
    return pd.DataFrame(values.T, index=index.copy(), columns=df.index, copy=False)


def summaries(fit: Fit, X: Any, conditional_after: Any, compute: Callable) -> pd.Series:
    """Return ``compute(baseline, scores, conditional_after)``, one number for each row."""
    df = as_frame(fit, X)
    return pd.Series(_gather(fit, df, conditional_after, compute, ()), index=df.index)


def baseline_table(fit: Fit, name: str) -> pd.DataFrame:
    """Return the cumulative baseline hazard at every training time, with a column a stratum."""
    times, labels = np.unique(fit.estimate.times), fit.stratum_labels
    check_prediction_size(len(labels), len(times))
    table = np.column_stack(
        [fit.estimate.baseline(code, False).at(times) for code in range(len(labels))]
    )
    columns = pd.Index(labels if fit.roles.strata else [name], tupleize_cols=False)
    return pd.DataFrame(table, index=times, columns=columns)


def _gather(
    fit: Fit, df: pd.DataFrame, survived: Any, compute: Callable, shape: tuple[int, ...]
) -> np.ndarray:
    scores = log_risks(fit, df)
    if survived is not None:
        check_aligned(df, survived)
        survived = per_row(survived, len(df), "conditional_after")
    if not fit.roles.strata:
        return compute(fit.estimate.baseline(0), scores, survived)
    values = np.empty((len(df), *shape))
    for baseline, rows in by_stratum(fit, df):
        values[rows] = compute(baseline, scores[rows], None if survived is None else survived[rows])
    return values
