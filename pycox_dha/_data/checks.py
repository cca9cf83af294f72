"""Checks of numbers, times and sizes that every interface shares."""

import sys
import warnings
from collections.abc import Hashable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

MAX_PREDICTED_VALUES = 2**29  # 4 GiB of float64
_PROBED_ROWS = 10_000
NUMBER_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")


class ExtrapolationWarning(UserWarning):
    """A prediction was asked for at a time that the training rows cannot speak to.

    That is past their follow-up, before their first entry, or far further ahead than their
    covariates usually stayed the same.
    """


def warn(message: str, category: type[Warning]) -> None:
    """Warn at the line that called into this package."""
    frame, depth = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("pycox_dha."):
        frame, depth = frame.f_back, depth + 1
    warnings.warn(message, category, stacklevel=depth)


def listed(items: Iterable[object], most: int = 12) -> str:
    """Quote the first few of `items` for a message."""
    names = [repr(item.item() if isinstance(item, np.generic) else item) for item in items]
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")


def as_pandas(table: Any) -> Any:
    """Return a polars, pyarrow or similar table as a pandas one, and anything else as it is.

    Such a table has no row labels, so check the alignment of inputs before this.
    """
    if isinstance(table, np.ndarray | pd.DataFrame | pd.Series | tuple | list):
        return table
    frame = nw.from_native(table, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("The table is lazy. Pass its rows, as from `.collect()`.")
    if frame is table and hasattr(table, "schema") and hasattr(table, "__arrow_c_stream__"):
        frame = nw.from_arrow(table, backend="pyarrow")  # one batch of a larger table
    return frame.to_pandas() if isinstance(frame, nw.DataFrame) else table


def as_numbers(values: Any, name: str) -> np.ndarray:
    """Return an array, tensor, list or pandas object as a numeric array, with gaps as NaN.

    The result may share memory with `values`, so do not write to it.
    """
    if hasattr(values, "detach"):
        values = values.detach().cpu()
    if np.ma.isMaskedArray(values):
        values = np.ma.filled(values.astype(float), np.nan)
    array = np.asarray(values)
    if array.dtype.kind == "O":
        kind = pd.api.types.infer_dtype(array.ravel(), skipna=True)
        if kind in NUMBER_KINDS:
            return np.where(pd.isna(array), np.nan, array).astype(float)
    elif array.dtype.kind in "biuf":
        return array
    advice = "Convert it to numbers."
    if array.dtype.kind in "mM":
        advice = "Give a number of days or another unit, such as `(stop - start).dt.days`."
    raise TypeError(f"{name} must hold numbers, but holds {listed(array.ravel()[:3])}. {advice}")


def refuse_rows(bad: np.ndarray, values: np.ndarray, problem: str, advice: str) -> None:
    """Raise a `ValueError` that shows the first row flagged in `bad`, if there is one."""
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            f"{problem} in {bad.sum()} of {len(bad)} rows, first at position {row} "
            f"({listed([values[row]])}). {advice}"
        )


def as_vector(values: ArrayLike, name: str) -> np.ndarray:
    """Return finite, non-negative numbers shaped (n,) or (n, 1) as flat float64."""
    array = as_numbers(values, name)
    if array.ndim > 1 and array.size != len(array):
        raise ValueError(f"{name} must have shape (n,) or (n, 1), but has shape {array.shape}.")
    array = array.reshape(-1).astype(float, copy=False)
    refuse_rows(~np.isfinite(array), array, f"{name} is NaN or infinite", "Fix or drop those.")
    refuse_rows(array < 0, array, f"{name} is negative", "Give raw values, not standardised ones.")
    return array


def as_counts(values: ArrayLike, name: str) -> np.ndarray:
    """Return how many people each row stands for, as flat float64."""
    array = as_vector(values, name)
    advice = "It counts identical rows. Give other weights as sampling weights."
    refuse_rows(array % 1 != 0, array, f"{name} is not a whole number", advice)
    return array


def warn_if_counts(
    weights: np.ndarray, covariates: pd.DataFrame, instead: str, category: type[Warning]
) -> None:
    """Warn of an aggregated table: whole weights, on rows that mostly share their covariates."""
    if np.mean(weights > 1) < 0.1 or not np.ptp(weights) or (weights % 1).any():
        return
    if covariates.iloc[:_PROBED_ROWS].duplicated().mean() >= 0.5:
        warn(
            f"The weights look like counts, but are read as sampling weights: the data are worth "
            f"{len(weights):,} people, not {weights.sum():,.0f}. If they count identical rows, "
            f"give them as {instead}. If not, divide them by their mean.",
            category,
        )


def as_times(times: ArrayLike, name: str = "times") -> np.ndarray:
    """Return a scalar or a sequence of times as flat float64, in the order given."""
    array = as_vector(times, name)
    if not len(array):
        raise ValueError(f"{name} is empty. Give at least one time.")
    return array


def per_row(values: ArrayLike, n_rows: int, name: str) -> np.ndarray:
    """Return one time for all rows, or one for each, with shape (n_rows,)."""
    array = as_times(values, name)
    if len(array) not in (1, n_rows):
        raise ValueError(
            f"{name} has {len(array)} values for {n_rows} rows. Give one, or one a row."
        )
    return np.broadcast_to(array, n_rows)


def check_count(value: object, name: str, least: int = 1) -> int:
    """Return `value` if it is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise ValueError(f"{name} must be a whole number of at least {least}, but is {value!r}.")
    return int(value)


def check_level(level: float) -> None:
    """Refuse a confidence outside (0, 1)."""
    if not isinstance(level, Real) or not 0 < level < 1:
        raise ValueError(f"level must be between 0 and 1, such as 0.95, but is {level!r}.")


def check_cause(cause: int, n_causes: int) -> int:
    """Return `cause` if the model has it."""
    if isinstance(cause, bool) or cause not in range(1, n_causes + 1):
        raise ValueError(f"cause must be from 1 to {n_causes}, but is {cause!r}.")
    return int(cause)


def check_finite(matrix: np.ndarray, columns: Sequence[Hashable] | None = None) -> None:
    """Refuse covariates of shape (n, ...) that hold NaN or infinity, naming the columns."""
    if np.isfinite(matrix).all():
        return
    flat = matrix.reshape(len(matrix), -1)
    bad = np.flatnonzero(~np.isfinite(flat).all(axis=0)).tolist()
    found = "NaN" if np.isnan(flat[:, bad]).any() else "infinite"
    names = bad if columns is None else [columns[i] for i in bad]
    raise ValueError(
        f"The covariates have {found} values in column {listed(names)}. Impute or drop them. "
        "The scikit-learn estimators impute NaN."
    )


def require_columns(frame: pd.DataFrame, columns: Sequence[Hashable]) -> None:
    """Refuse a `frame` that lacks one of `columns`, or repeats any name."""
    if not frame.columns.is_unique:
        repeated = frame.columns[frame.columns.duplicated()].unique()
        raise ValueError(f"Column {listed(repeated)} appears more than once. Rename or drop one.")
    labels = frame.columns
    # pandas also finds a part of a label, such as the first of a pair, and then gives a slice.
    if missing := [c for c in columns if c not in labels or not np.isscalar(labels.get_loc(c))]:
        raise ValueError(
            f"Column {listed(missing)} is missing. "
            f"The columns found are {listed(frame.columns, 40)}."
        )


def select_columns(frame: pd.DataFrame, columns: Sequence[Hashable]) -> pd.DataFrame:
    """Return `columns` of `frame` in that order, refusing missing and repeated ones."""
    if frame.columns.is_unique and frame.columns.tolist() == list(columns):
        return frame
    require_columns(frame, columns)
    return frame.take(np.fromiter(map(frame.columns.get_loc, columns), np.intp), axis=1)


def check_aligned(*parts: object) -> None:
    """Refuse pandas objects that hold the same row labels in different orders."""
    indexes = [part.index for part in parts if isinstance(part, pd.Series | pd.DataFrame)]
    for other in indexes[1:]:
        first = indexes[0]
        if len(other) == len(first) and not other.equals(first) and other.isin(first).all():
            raise ValueError(
                "The inputs have the same row labels in different orders, so it is unclear which "
                "rows belong together. Align them with `.loc`, or pass arrays to match by position."
            )


def check_prediction_size(n_rows: int, n_times: int) -> None:
    """Refuse a table of predictions that would not fit in memory."""
    if n_rows * n_times > MAX_PREDICTED_VALUES:
        raise ValueError(
            f"{n_rows:,} rows at {n_times:,} times would take {n_rows * n_times / 2**27:,.1f} GiB, "
            f"past the limit of {MAX_PREDICTED_VALUES / 2**27:g} GiB. Ask for fewer times with "
            "`times=`, or predict the rows in batches."
        )


def warn_past_follow_up(latest: float, follow_up: float, rule: str) -> None:
    """Warn, stating the extrapolation `rule`, if `latest` is past the training follow-up."""
    if latest > follow_up * (1 + 1e-6):
        warn(
            f"Time {latest:g} is past the longest training follow-up, {follow_up:g}. {rule}",
            ExtrapolationWarning,
        )
