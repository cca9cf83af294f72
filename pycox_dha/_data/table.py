"""A raw table as a numeric matrix."""

from collections.abc import Hashable
from typing import Any, Self

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.base import BaseEstimator, TransformerMixin
from sklearn.impute import SimpleImputer
from sklearn.preprocessing import OneHotEncoder, StandardScaler
from sklearn.utils import check_array

from pycox_dha._data.checks import as_numbers, listed, select_columns
from pycox_dha._data.labels import decode_labels, encode_labels

_FIT_ROWS = 200_000  # of a longer table, this many evenly spaced rows set medians and scales
_BLOCK_VALUES = 2**22
_MAX_LEVELS = 100
_MIN_LEVEL_ROWS = 5
_MISSING, _RARE = "\0missing", "\0rare"
_NUMBER_KINDS = ("integer", "floating", "mixed-integer-float", "decimal", "boolean", "empty")
_DATE_KINDS = ("datetime64", "datetime", "date", "time", "period")
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE_TEXT = (
    r"\s*(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}"  # 2020-01-31, 31/1/20
    rf"|\d\d?[- /]?{_MONTH}[- /]?\d{{2,4}}|{_MONTH}\.? \d\d?,? \d{{4}})"  # 31jan2020, Jan 31, 2020
)


class TableEncoder(TransformerMixin, BaseEstimator):
    """Impute, standardise and one-hot encode a DataFrame or array.

    A number is imputed by its median and standardised, with a flag if it had gaps. Text and
    categories become centred dummies, in which rare levels share one column, a gap is a level,
    and an unseen level reads as the average. scikit-learn learns all of this. It is then kept
    and applied as plain arrays, which makes a one-row prediction fast and the state storable.

    Parameters
    ----------
    drop_first
        Whether to leave out each column's first level, as a linear model needs.
    dtype
        Of the matrix. The arithmetic is in double precision regardless.
    """

    def __init__(self, drop_first: bool = True, dtype: str = "float64") -> None:
        self.drop_first = drop_first
        self.dtype = dtype

    def fit(self, X: Any, y: Any = None) -> Self:
        """Learn the encoding, refusing columns that would mislead."""
        frame = as_frame(X)
        select_columns(frame, list(frame.columns))
        self.named_ = isinstance(X, pd.DataFrame)
        self.columns_ = list(frame.columns)
        is_number = [
            _is_plain(dtype) or _holds_numbers(frame.iloc[:, i])
            for i, dtype in enumerate(frame.dtypes)
        ]
        self.numeric_ = np.flatnonzero(is_number)
        self.levels_: list[dict[str, Any]] = [
            self._fit_levels(frame.iloc[:, i]) | {"position": i}
            for i, number in enumerate(is_number)
            if not number
        ]
        # One memory layout, because the order of a sum decides its last digit.
        values = np.ascontiguousarray(self._numbers(frame.iloc[:: 1 + len(frame) // _FIT_ROWS]))
        gaps = np.isnan(values).mean(axis=0)
        self.flagged_ = np.flatnonzero((gaps > 0) & (gaps < 1))
        self.gap_shares_ = gaps[self.flagged_]
        self.scaling_ = np.zeros((3, len(self.numeric_)))  # median, mean, 1 / deviation
        if len(self.numeric_):
            imputer = SimpleImputer(strategy="median", keep_empty_features=True)
            # Sorting is most of the imputer's time, and needless without gaps.
            values = imputer.fit_transform(values) if gaps.any() else values
            medians = imputer.statistics_ if gaps.any() else np.median(values, axis=0)
            scaler = StandardScaler().fit(values - medians)
            varies = np.ptp(values, axis=0) > 4 * np.finfo(float).eps * np.abs(medians)
            self.scaling_ = np.stack([medians, medians + scaler.mean_, varies / scaler.scale_])
        return self

    def transform(self, X: Any, owner: str = "the model") -> np.ndarray:
        """Return the matrix, shape (n, features). A DataFrame is matched by column name."""
        frame = as_frame(X)
        if self.named_ and isinstance(X, pd.DataFrame):
            frame = select_columns(frame, self.columns_)
        elif frame.shape[1] != len(self.columns_):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {owner} is expecting "
                f"{len(self.columns_)} features as input."
            )
        median, mean, factor = self.scaling_
        width = len(self.numeric_) + len(self.flagged_)
        matrix = np.empty(
            (len(frame), width + sum(c["rows"].shape[1] for c in self.levels_)), self.dtype
        )
        step = 1 + _BLOCK_VALUES // frame.shape[1]
        for start in range(0, len(frame), step):
            values = self._numbers(
                frame if len(frame) <= step else frame.iloc[start : start + step]
            )
            gaps, block = np.isnan(values), matrix[start : start + step]
            block[:, : len(median)] = ((np.where(gaps, median, values) - mean) * factor).clip(
                -1e30, 1e30
            )
            block[:, len(median) : width] = gaps[:, self.flagged_] - self.gap_shares_
        for column in self.levels_:
            codes, keys = _keys(frame.iloc[:, column["position"]])
            known, rows = column["known"], column["rows"]
            unseen = len(rows) - 1
            lookup = np.array([known.get(key, unseen) for key in keys])
            matrix[:, width : width + rows.shape[1]] = rows.astype(self.dtype)[lookup[codes]]
            width += rows.shape[1]
        return matrix

    def get_feature_names_out(self, input_features: Any = None) -> np.ndarray:
        """Return a name for each column of the matrix."""
        numeric = [str(self.columns_[i]) for i in self.numeric_]
        names = numeric + [f"{numeric[i]} (missing)" for i in self.flagged_]
        for column in self.levels_:
            names += [f"{self.columns_[column['position']]}={name}" for name in column["names"]]
        return np.array(names, dtype=object)

    def to_state(self) -> dict[str, Any]:
        """Return the encoder as plain values and arrays."""
        return vars(self) | {"columns_": encode_labels(self.columns_)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Undo `to_state`."""
        encoder = cls(state["drop_first"], state["dtype"])
        for name in ("named_", "numeric_", "levels_", "flagged_", "gap_shares_", "scaling_"):
            setattr(encoder, name, state[name])
        encoder.columns_ = decode_labels(state["columns_"])
        return encoder

    def _numbers(self, frame: pd.DataFrame) -> np.ndarray:
        part = frame if len(self.numeric_) == frame.shape[1] else frame.iloc[:, self.numeric_]
        if all(map(_is_plain, part.dtypes)):
            values = part.to_numpy(float)
        else:
            values = np.column_stack([_as_floats(column, name) for name, column in part.items()])
        if (infinite := np.isinf(values).any(axis=0)).any():
            raise ValueError(
                f"Column {listed(part.columns[infinite])} holds an infinite value. Replace it with "
                "a number, or with NaN to have it imputed."
            )
        return values

    def _fit_levels(self, column: pd.Series) -> dict[str, Any]:
        """Return the dummies of each level in `rows`, the last being that of an unseen level."""
        codes, keys = _keys(column)
        levels, position = np.unique(np.array(keys, dtype=object), return_inverse=True)
        codes = position[codes]
        counts = np.bincount(codes, minlength=len(levels))
        _refuse_misleading_text(column, pd.Series(levels[(counts > 0) & (levels != _MISSING)]))
        encoder = OneHotEncoder(min_frequency=_MIN_LEVEL_ROWS, max_categories=_MAX_LEVELS)
        seen = encoder.fit(codes[:, None]).categories_[0]
        dummy = encoder.transform(seen[:, None]).indices
        names = np.full(dummy.max() + 1, _RARE, dtype=object)
        alone = np.bincount(dummy)[dummy] == 1
        names[dummy[alone]] = levels[seen[alone]]
        shares = np.bincount(dummy, counts[seen]) / len(codes)
        rows = np.vstack([np.eye(len(shares)) - shares, np.zeros_like(shares)])
        # The second of two levels says all that the first does.
        first = int(len(shares) == 2 or (self.drop_first and len(shares) > 2))
        return {
            "known": dict(zip(levels[seen], dummy.tolist(), strict=True)),
            "rows": rows[:, first:],
            "names": [f"({name[1:]})" if name[:1] == "\0" else name for name in names[first:]],
        }


def as_frame(X: Any) -> pd.DataFrame:
    """Return a DataFrame or anything like a matrix as a DataFrame that is not empty."""
    if sparse.issparse(X):
        raise TypeError("Sparse input is not supported. Pass `X.toarray()`.")
    if isinstance(X, pd.DataFrame):
        if X.empty:
            raise ValueError(f"X needs at least one row and one column, but has shape {X.shape}.")
        return X
    if np.ma.isMaskedArray(X):
        X = as_numbers(X, "X")
    elif isinstance(X, list | tuple):
        X = np.array(X, dtype=object)  # so that one text column does not turn all into text
    return pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False), copy=False)


def _is_plain(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def _holds_numbers(column: pd.Series) -> bool:
    """Tell numbers from categories, and refuse what is neither."""
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    kind = pd.api.types.infer_dtype(column.cat.categories if categorical else column.dropna())
    if kind in _DATE_KINDS or column.dtype.kind == "M":
        raise TypeError(_date_message(column.name))
    if kind == "complex":
        raise ValueError(f"Complex data not supported, as in column {column.name!r}.")
    return not categorical and (kind in _NUMBER_KINDS or kind.startswith("timedelta"))


def _as_floats(column: pd.Series, name: Hashable) -> np.ndarray:
    if pd.api.types.infer_dtype(column).startswith("timedelta"):
        column = pd.to_timedelta(column) / pd.Timedelta(days=1)
    return as_numbers(column, f"Column {name!r}").astype(float, copy=False)


def _keys(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's position in a list of levels, written so that 1, 1.0 and "1" agree."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, levels = column.array.codes, column.dtype.categories
    else:
        try:
            codes, levels = pd.factorize(column.to_numpy())
        except TypeError as error:
            raise TypeError(
                f"Column {column.name!r} holds lists or other objects, but each argument must be a "
                "string or a number."
            ) from error

    def key(level: Any) -> str:
        if isinstance(level, int | float | np.number | np.bool_):
            return str(int(level)) if float(level).is_integer() else f"{level:.7g}"
        return str(level)

    return codes, [*map(key, levels), _MISSING]  # a gap's code is -1


def _refuse_misleading_text(column: pd.Series, levels: pd.Series) -> None:
    if levels.empty:
        return
    name, example = column.name, listed(levels[:3])
    if len(levels) > 1 and levels.str.match(_DATE_TEXT, case=False).mean() > 0.8:
        raise TypeError(_date_message(name))
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    numbers = pd.to_numeric(levels.str.replace(",", "").str.strip("%$€£ "), errors="coerce")
    if len(levels) > 20 and not declared and numbers.notna().mean() > 0.8:
        raise TypeError(
            f"Column {name!r} holds numbers as text, such as {example}. Convert it with "
            "`pd.to_numeric`, or with `.astype('category')` if they are codes. Drop an id."
        )
    if len(levels) > max(10, column.count() / 2):
        raise ValueError(
            f"Column {name!r} has {len(levels)} different values in {column.count()} rows, such as "
            f"{example}, so it looks like an id or free text. Drop it, or make it the index."
        )


def _date_message(name: Hashable) -> str:
    return (
        f"Column {name!r} holds dates, which often give away the outcome or the length of "
        "follow-up. Drop it, or turn it into a number that is known at entry, such as age."
    )
