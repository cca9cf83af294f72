"""Checks of the survival curves that a user or a model hands over."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_numbers, as_times
from pycox_dha._scoring._hosts import check_same_rows

_ROUNDING = 1e-4  # float32 sums leave probabilities slightly outside [0, 1]


def check_probabilities(values: np.ndarray, name: str) -> None:
    """Refuse `values` that are NaN or outside [0, 1]."""
    lowest, highest = values.min(), values.max()
    if np.isnan(lowest):
        raise ValueError(f"{name} holds NaN. Check the model's fit and the covariates.")
    if lowest < -_ROUNDING or highest > 1 + _ROUNDING:
        raise ValueError(
            f"{name} must hold probabilities, but runs from {lowest:g} to {highest:g}. "
            "Give survival curves, not hazards or risk scores."
        )


def check_falling(curves: np.ndarray, name: str) -> None:
    """Refuse `curves`, shape (times, subjects), that rise on average from first to last."""
    if curves[-1].mean() > curves[0].mean() + _ROUNDING:
        raise ValueError(
            f"{name} runs the wrong way in time. Survival falls and incidence rises, so one "
            "may have been given for the other. If so, give 1 minus it."
        )


def check_time_index(index: ArrayLike, name: str) -> None:
    """Refuse an index of curves that is not ascending, non-negative times."""
    if (np.diff(as_times(index, f"The index of {name}")) < 0).any():
        raise ValueError(f"The index of {name} must be ascending times. Use `.sort_index()`.")


def frame_values(surv: object, n_rows: int, outcome: object, name: str) -> np.ndarray:
    """Validate a time x subject DataFrame for the `n_rows` of `outcome`, and return its values."""
    if not isinstance(surv, pd.DataFrame):
        raise TypeError(
            f"{name} must be a DataFrame with a row for each time and a column for each subject, "
            f"but is a {type(surv).__name__}. Use `predict_surv_df`."
        )
    if surv.shape[1] != n_rows:
        raise ValueError(
            f"{name} has {surv.shape[1]} columns for {n_rows} durations. It needs a row for each "
            "time and one column for each subject."
        )
    check_time_index(surv.index, name)
    if not isinstance(surv.columns, pd.RangeIndex):
        check_same_rows(surv.iloc[0], outcome)
    values = as_numbers(surv, name)
    distinct = values[:, :1] if is_one_curve(values) else values
    check_probabilities(distinct, name)
    check_falling(distinct, name)
    return values if values.dtype.kind == "f" else values.astype(float)


def is_one_curve(values: np.ndarray) -> bool:
    """Tell whether all columns of `values` are views of one curve."""
    return values.strides[1] == 0
