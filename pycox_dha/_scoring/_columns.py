"""The columns of any `X` as numbers, dates included."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd
from scipy.sparse import issparse

from pycox_dha._data.checks import NUMBER_KINDS, as_numbers, as_pandas, warn
from pycox_dha._data.columns import DATE_TEXT, MONTH
from pycox_dha._scoring._hosts import Rows

MOST_VALUES = 256  # taken from an image, a sequence or a sparse row
_MOST_LEVELS, _LEAST_LEVEL_ROWS = 50, 10
_YEAR = r"(?:19|20)\d\d"
_DATE_OR_MONTH = (
    rf"{DATE_TEXT}|\s*{_YEAR}(?:[-/](?:0?[1-9]|1[0-2])|-?q[1-4])$"  # 2020-01, 2020Q1
    rf"|\s*(?:\d\d?|{MONTH})[-/ ]{_YEAR}$"  # 01/2020, Jan 2020
)
_YEAR_LAST = r"^\s*(\d\d?)[-/.](\d\d?)[-/.](\d\d(?:\d\d)?)\b"


def raw_columns(X: Rows) -> Iterator[tuple[Hashable, pd.Series]]:
    """Yield each column with its name, or its number."""
    if isinstance(X, tuple):
        for i, part in enumerate(X):
            yield from (((i, name), column) for name, column in raw_columns(part))
    elif issparse(X):
        X = X.tocsc()
        for i in np.argsort(-np.diff(X.indptr), kind="stable")[:MOST_VALUES]:
            yield int(i), pd.Series(X[:, [i]].toarray()[:, 0])
    elif X is not None:
        X = as_numbers(X, "X") if hasattr(X, "detach") else as_pandas(X)
        if np.ndim(X) > 2:  # Neighbouring values of an image or a sequence are added up.
            flat = np.reshape(X, (len(X), -1))
            firsts = np.arange(0, flat.shape[1], -(-flat.shape[1] // MOST_VALUES))
            X = np.add.reduceat(flat, firsts, axis=1, dtype=np.float32)
        yield from pd.DataFrame(X).items()


def read(column: pd.Series) -> tuple[np.ndarray, bool]:
    """Return numbers with NaN for gaps, or the codes of levels, and whether they are levels."""
    if isinstance(column.dtype, pd.CategoricalDtype) and column.cat.ordered:
        column = column.cat.codes.where(column.notna())
    if holds_dates(column):
        column = _days(column)
    elif column.dtype.kind == "m":
        column = column / np.timedelta64(1, "D")
    if pd.api.types.infer_dtype(column) in NUMBER_KINDS:
        values = as_numbers(column, "X").astype(float)
        return np.where(np.isfinite(values), values, np.nan), False
    return pd.factorize(column.astype(str), sort=True, use_na_sentinel=False)[0], True


def features(values: np.ndarray, are_levels: bool) -> list[np.ndarray]:
    """Return a number and a flag for its gaps, or a flag for each common level, if they vary."""
    if are_levels:
        counts = np.bincount(values)
        common = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        found = [(values == code) * 1.0 for code in common if counts[code] >= _LEAST_LEVEL_ROWS]
    elif (gaps := np.isnan(values)).any():
        found = [np.where(gaps, 0 if gaps.all() else np.median(values[~gaps]), values), gaps * 1.0]
    else:
        found = [values]
    return [x for x in found if x.min() < x.max()]


def standard(x: np.ndarray) -> np.ndarray:
    """Centre and scale by the bulk of the values, so that a wild one hides nothing."""
    low, high = np.quantile(x[:: 1 + len(x) // 5000], [0.02, 0.98])
    x = x.clip(low, high) if low < high else x
    return (x - x.mean()) / (np.ptp(x) or 1)


def holds_dates(column: pd.Series) -> bool:
    """Tell whether a column holds dates or calendar periods, also as text or as categories."""
    if column.dtype.kind in "biufmM":
        return column.dtype.kind == "M"
    some = column.dropna().iloc[:200].astype(object)
    kind = pd.api.types.infer_dtype(some)
    if kind == "string":
        return bool(some.str.match(_DATE_OR_MONTH, case=False).mean() > 0.8)
    return kind in ("date", "datetime", "datetime64", "period")


def _days(column: pd.Series) -> pd.Series:
    codes, dates = pd.factorize(column)
    dates = pd.Index(list(dates)) if isinstance(dates, pd.CategoricalIndex) else dates
    if dates.inferred_type == "period":
        dates = pd.PeriodIndex(dates).to_timestamp()
    days = _parsed(dates, column.name) if dates.inferred_type == "string" else _since_1970(dates)
    return pd.Series(np.append(days, np.nan)[codes])


def _since_1970(dates: pd.Index | pd.Series, form: str | None = None) -> np.ndarray:
    dates = pd.to_datetime(dates, utc=True, errors="coerce", format=form)
    return np.asarray((dates - pd.Timestamp(0, tz="UTC")) / np.timedelta64(1, "D"), float)


def _parsed(text: pd.Index, name: Hashable) -> np.ndarray:
    """Read distinct dates. If day and month can be swapped, give the order if both agree."""
    parts = text.str.extract(_YEAR_LAST)
    if parts[0].isna().mean() > 0.5:
        days = _since_1970(text, "ISO8601")
        return days if np.isnan(days).mean() < 0.1 else _since_1970(text, "mixed")
    year = "%Y" if parts[2].str.len().max() == 4 else "%y"
    text = parts[0].str.cat(parts[[1, 2]], "/")
    a, b = (_since_1970(text, form + year) for form in ("%m/%d/", "%d/%m/"))
    if surplus := np.isnan(a).sum() - np.isnan(b).sum():
        return b if surplus > 0 else a
    a, b = (pd.Series(days).rank(method="dense").to_numpy() for days in (a, b))
    if np.array_equal(a, b, equal_nan=True):
        return a
    warn(
        f"The censoring weights leave out {name!r}, in whose dates the day cannot be told from the "
        "month. Convert it with `pd.to_datetime(column, format=...)`.",
        UserWarning,
    )
    return np.full(len(text), np.nan)
