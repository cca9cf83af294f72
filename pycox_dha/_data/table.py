"""A raw table as a numeric matrix."""

from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from scipy import sparse

from pycox_dha._data.checks import as_numbers, as_pandas, listed, require_columns, select_columns
from pycox_dha._data.columns import (
    MISSING,
    as_floats,
    holds_numbers,
    is_plain,
    known_as,
    level_keys,
    refuse_misleading_text,
)
from pycox_dha._data.outcome import Outcome
from pycox_dha._data.unfamiliar import warn_if_empty, warn_if_outside, warn_if_unseen

_MEDIAN_ROWS = 200_000  # a longer table takes its medians from a sample of this many rows
_BLOCK_VALUES = 2**18
_PROBED_ROWS = 200  # new rows whose numbers are compared with the training range
_LARGEST = 1e15  # deviations, at which a number is held
_MAX_LEVELS = 100  # dummies for one column
_FEW_LEVELS, _MIN_CODED_ROWS = 24, 20  # with `codes`, more levels are numbered, and need more rows
_MIN_LEVEL_ROWS = 5
_RARE = "\0rare"


class Layout(NamedTuple):
    """The columns of an encoded matrix: numbers and their flags, dummies, and last level numbers.

    Attributes
    ----------
    names
        Of the table's columns.
    owners : shape (p,)
        The table's column behind each number, flag and dummy.
    first_dummy
    coded, n_levels : shape (c,)
        The table's column behind each column of level numbers, and how many levels it has.
    """

    names: list[str]
    owners: np.ndarray
    first_dummy: int
    coded: np.ndarray
    n_levels: np.ndarray


class TableEncoder:
    """Impute, standardise and one-hot encode a pandas, polars or pyarrow table, or an array.

    A number is imputed by its median, centred on it and scaled to unit deviation, with a flag
    if it had gaps. Text and categories become centred dummies, in which rare levels share one
    column, a gap is a level, and an unseen level reads as the average. What is learnt is kept as
    plain arrays, which are fast for one row and can be stored.
    New rows with far more unseen levels or gaps than the training rows explain get a warning,
    as do those whose numbers lie mostly outside the training range.

    Parameters
    ----------
    drop_first
        Whether to leave out each column's first level, as a linear model needs.
    dtype
        Of the matrix. The arithmetic is in double precision regardless.
    codes
        Whether to keep every level apart. A category with over 24 levels then also has
        a column of level numbers at the end of the matrix, with -1 for an unseen level.
    """

    # These stand in for what a file of format 1 lacks: the training rows' count, means and ranges.
    n_rows_ = 100
    means_: np.ndarray | None = None
    ranges_: np.ndarray | None = None

    def __init__(
        self, drop_first: bool = True, dtype: str = "float64", codes: bool = False
    ) -> None:
        self.drop_first = drop_first
        self.dtype = dtype
        self.codes = codes

    def fit(self, X: object, subjects: np.ndarray | None = None) -> Self:
        """Learn the encoding, refusing columns that would mislead.

        With `codes`, a level is as common as the `subjects` who have it are many.
        """
        X = as_pandas(X)
        frame = as_frame(X)
        require_columns(frame, [])
        self.named_ = isinstance(X, pd.DataFrame)
        self.columns_, self.n_rows_ = list(frame.columns), len(frame)
        is_number = [
            is_plain(dtype) or holds_numbers(frame.iloc[:, i])
            for i, dtype in enumerate(frame.dtypes)
        ]
        self.numeric_ = np.flatnonzero(is_number)
        self.levels_: list[dict[str, Any]] = [
            self._fit_levels(frame.iloc[:, i], subjects if self.codes else None) | {"position": i}
            for i, number in enumerate(is_number)
            if not number
        ]
        self._fit_numbers(frame)
        return self

    def transform(self, X: object, owner: str = "the model") -> np.ndarray:
        """Return the matrix, shape (n, features). A table is matched by column name."""
        frame = self._in_order(X, owner)
        width = len(self.numeric_) + len(self.flagged_)
        last = width + sum(c["rows"].shape[1] for c in self.levels_)
        matrix = np.empty(
            (len(frame), last + sum("dummies" in c for c in self.levels_)), self.dtype
        )
        n_gaps = np.zeros(len(self.numeric_), int)
        for rows, values in self._blocks(frame):
            n_gaps += self._standardise(frame, values, matrix[rows, :width])
        for i in (2 * n_gaps > len(frame)).nonzero()[0]:
            if self.scaling_[1, i]:  # A constant has no effect.
                share = self.gap_shares_[self.flagged_ == i].sum()
                name = self.columns_[self.numeric_[i]]
                warn_if_empty(name, n_gaps[i], len(frame), share, self.n_rows_)
        if self.ranges_ is not None and len(frame) > 1:
            self._check_ranges(matrix[:: 1 + len(frame) // _PROBED_ROWS], self.ranges_)
        for column in self.levels_:
            dummies = column["rows"].astype(self.dtype, copy=False)
            level = self._levels_of(frame.iloc[:, column["position"]], column)
            if "dummies" in column:
                matrix[:, last], level, last = level, column["dummies"][level], last + 1
            matrix[:, width : width + dummies.shape[1]] = dummies[level]
            width += dummies.shape[1]
        return matrix

    def get_feature_names_out(self) -> np.ndarray:
        """Return a name for each column of the matrix."""
        numeric = [str(self.columns_[i]) for i in self.numeric_]
        names = numeric + [f"{numeric[i]} (missing)" for i in self.flagged_]
        for column in self.levels_:
            names += [f"{self.columns_[column['position']]}={name}" for name in column["names"]]
        return np.array(names, dtype=object)

    def layout(self) -> Layout:
        """Return which column of the table each column of the matrix comes from."""
        dummies = [np.full(c["rows"].shape[1], c["position"]) for c in self.levels_]
        coded = [c for c in self.levels_ if "dummies" in c]
        return Layout(
            [str(name) for name in self.columns_],
            np.concatenate([self.numeric_, self.numeric_[self.flagged_], *dummies]),
            len(self.numeric_) + len(self.flagged_),
            np.array([c["position"] for c in coded], int),
            np.array([len(c["known"]) for c in coded], int),
        )

    def unknown(self, X: object, matrix: np.ndarray) -> np.ndarray:
        """Flag the gaps and levels in `X`, whose `matrix` this is, that training never saw.

        Rare levels that share one effect count too.
        """
        frame, owners = self._in_order(X), self.layout().owners
        flags = np.zeros(frame.shape, bool)
        complete = np.delete(self.numeric_, self.flagged_)
        flags[:, complete] = frame.iloc[:, complete].isna()
        for column in (c for c in self.levels_ if len(c["rows"]) > 2):
            dummies = matrix[:, np.flatnonzero(owners == (at := column["position"]))]
            flags[:, at] = ~dummies.any(axis=1)
            if "dummies" not in column and column["names"][-1] == f"({_RARE[1:]})":
                flags[:, at] |= dummies[:, -1] > 0
        return flags

    def known_levels(self, position: int) -> list[str] | None:
        """Return the training levels of the column at this `position`, or None for numbers."""
        known = next((c["known"] for c in self.levels_ if c["position"] == position), None)
        return None if known is None else [key for key in known if key != MISSING]

    def profile(self, position: int) -> tuple[float, float, float, dict[str, float] | None]:
        """Return a column's share of gaps, its median and mean, and its common levels' shares."""
        if position in self.numeric_:
            i = int(np.searchsorted(self.numeric_, position))
            mean = np.nan if self.means_ is None else self.means_[i]
            return self.gap_shares_[self.flagged_ == i].sum(), self.scaling_[0, i], mean, None
        column = next(c for c in self.levels_ if c["position"] == position)
        # A dummy is 1 or 0 less its level's share, and the first level may have none.
        own, n_dummies = 1 - column["rows"].max(axis=0), len(column["rows"]) - 1
        own = np.append(1 - own.sum(), own)[-n_dummies:] if n_dummies > 1 else np.ones(1)
        dummy = column.get("dummies", np.arange(n_dummies))[list(column["known"].values())]
        alone = np.bincount(dummy)[dummy] == 1
        shares = {key: own[k] for key, k, a in zip(column["known"], dummy, alone, strict=True) if a}
        gaps = shares.pop(MISSING, 0.0)
        return column.get("gap_share", gaps), np.nan, np.nan, shares

    def _in_order(self, X: object, owner: str = "the model") -> pd.DataFrame:
        X = as_pandas(X)
        frame = as_frame(X)
        if self.named_ and isinstance(X, pd.DataFrame):
            return select_columns(frame, self.columns_)
        if frame.shape[1] != len(self.columns_):
            raise ValueError(
                f"X has {frame.shape[1]} features, but {owner} is expecting "
                f"{len(self.columns_)} features as input."
            )
        return frame

    def _state(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        encoder = cls(state["drop_first"], state["dtype"])
        encoder.__dict__.update(
            {name: value for name, value in state.items() if name.endswith("_")}
        )
        return encoder

    def _standardise(self, frame: pd.DataFrame, values: np.ndarray, out: np.ndarray) -> np.ndarray:
        """Fill `out` with the scaled `values` and their flags, and count each column's gaps."""
        (median, factor), width = self.scaling_, values.shape[1]
        with np.errstate(invalid="ignore", over="ignore"):
            scaled = values - median
            scaled *= factor
            # One pass shows that there is no gap, infinity or wild value, as there seldom is.
            is_tame = np.linalg.norm(scaled) < _LARGEST
        if is_tame:
            out[:, :width], out[:, width:] = scaled, -self.gap_shares_
            return np.zeros(width, int)
        gaps = np.isnan(self._refuse_infinite(frame, values))
        scaled[gaps] = 0
        np.clip(scaled, -_LARGEST, _LARGEST, out=out[:, :width])
        out[:, width:] = gaps[:, self.flagged_] - self.gap_shares_
        return gaps.sum(axis=0)

    def _check_ranges(self, matrix: np.ndarray, ranges: np.ndarray) -> None:
        (median, factor), scaled = self.scaling_, matrix[:, : len(self.numeric_)]
        low, high = (ranges - median) * factor * (1 + 1e-6)  # clear of the matrix's rounding
        n_outside = np.count_nonzero((scaled < low) | (scaled > high), axis=0)
        for i in (2 * n_outside > len(scaled)).nonzero()[0]:
            name = self.columns_[self.numeric_[i]]
            warn_if_outside(name, int(n_outside[i]), len(scaled), ranges[:, i], self.n_rows_)

    def _refuse_infinite(self, frame: pd.DataFrame, values: np.ndarray) -> np.ndarray:
        if (infinite := np.isinf(values).any(axis=0)).any():
            raise ValueError(
                f"Column {listed(frame.columns[self.numeric_[infinite]])} holds an infinite value. "
                "Replace it with a number, or with NaN to have it imputed."
            )
        return values

    def _levels_of(self, values: pd.Series, column: dict[str, Any]) -> np.ndarray:
        """Return each row's level, or -1 for one that the training rows did not have."""
        (codes, keys), known = level_keys(values), column["known"]
        name = self.columns_[column["position"]]
        levels = known_as(keys, known)
        if (levels[:-1] < 0).any():
            unseen = Counter(keys[code] for code in codes[(levels[codes] < 0) & (codes >= 0)])
            if unseen and len(known) > 1:
                warn_if_unseen(name, unseen, len(codes), column, self.n_rows_)
        if len(known) > 1:  # A column with one level has no effect.
            # A file of format 1 only tells whether there were gaps.
            share = column.get("gap_share", MISSING in known)
            warn_if_empty(name, int(np.count_nonzero(codes < 0)), len(codes), share, self.n_rows_)
        return levels[codes]

    def _fit_numbers(self, frame: pd.DataFrame) -> None:
        from sklearn.preprocessing import StandardScaler  # which predictions do not wait for

        self.scaling_ = np.zeros((2, len(self.numeric_)))  # the median, and 1 / deviation
        gaps = np.zeros(len(self.numeric_))
        if len(self.numeric_):
            sample = (
                frame.sample(_MEDIAN_ROWS, random_state=0) if len(frame) > _MEDIAN_ROWS else frame
            )
            values = self._refuse_infinite(frame, self._numbers(sample))
            median = np.median(values, axis=0)
            # Skipping gaps is slow, so only the columns that have some pay for it.
            median[np.isnan(median)] = pd.DataFrame(values[:, np.isnan(median)]).median().fillna(0)
            filled = np.where(np.isnan(values), median, values)
            self.ranges_ = np.stack([filled.min(axis=0), filled.max(axis=0)])
            # One wild value must not push the others out of single precision's range.
            probe = np.sort(np.abs(np.nan_to_num(values[:: 1 + len(values) // 1000] - median)), 0)
            usual = probe[len(probe) * 3 // 4]
            scaler, varies = StandardScaler(), np.zeros(len(median), bool)
            for _, values in self._blocks(frame):
                missing = np.isnan(self._refuse_infinite(frame, values))
                # One memory layout, because the order of a sum decides its last digit.
                centred = np.ascontiguousarray(np.where(missing, 0, values - median))
                scaler.partial_fit(centred.clip(-1e100, 1e100))
                varies |= (np.abs(centred) > 4 * np.finfo(float).eps * np.abs(median)).any(axis=0)
                gaps += missing.sum(axis=0)
            scale = np.minimum(scaler.scale_, np.where(usual > 0, 1e6 * usual, np.inf))
            self.scaling_ = np.stack([median, varies / scale])
            self.means_ = median + scaler.mean_ / (1 - gaps / len(frame)).clip(1e-300)
        self.flagged_ = np.flatnonzero((gaps > 0) & (gaps < len(frame)))
        self.gap_shares_ = gaps[self.flagged_] / len(frame)

    def _blocks(self, frame: pd.DataFrame) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield the numeric columns some rows at a time, so that no whole copy is made."""
        step = 1 + _BLOCK_VALUES // min(frame.shape[1], 128)
        for start in range(0, len(frame), step):
            rows = slice(start, start + step)
            yield rows, self._numbers(frame if len(frame) <= step else frame.iloc[rows])

    def _numbers(self, frame: pd.DataFrame) -> np.ndarray:
        part = frame if len(self.numeric_) == frame.shape[1] else frame.take(self.numeric_, axis=1)
        if all(map(is_plain, part.dtypes)):
            return part.to_numpy(float)
        return np.column_stack([as_floats(column, name) for name, column in part.items()])

    def _fit_levels(self, column: pd.Series, subjects: np.ndarray | None) -> dict[str, Any]:
        """Return the dummies of each level in `rows`, the last being that of an unseen level."""
        codes, keys = level_keys(column)
        levels, position = np.unique(np.array(keys, dtype=object), return_inverse=True)
        codes = position[codes]
        counts = np.bincount(codes, minlength=len(levels))
        seen = np.flatnonzero(counts)
        named = pd.Series(levels[seen][levels[seen] != MISSING])
        # A level that one row has gets no effect under `codes`, so there an id does no harm.
        most = (1 if column.dtype == "category" else 0.95) if self.codes else 0.5
        refuse_misleading_text(column, named, most)
        # Rare levels, and those past the commonest, share the last dummy.
        is_coded = self.codes and len(seen) > _FEW_LEVELS
        sizes = counts
        if subjects is not None:
            sizes = np.bincount(pd.unique(subjects * len(levels) + codes) % len(levels))
        shared = sizes[seen] < (_MIN_CODED_ROWS * is_coded if self.codes else _MIN_LEVEL_ROWS)
        if len(seen) > _MAX_LEVELS:
            shared[np.argsort(sizes[seen], kind="stable")[: 1 - _MAX_LEVELS]] = True
        dummy = np.where(shared, np.count_nonzero(~shared), np.cumsum(~shared) - 1)
        names = np.full(dummy.max() + 1, _RARE, dtype=object)
        alone = np.bincount(dummy)[dummy] == 1
        names[dummy[alone]] = levels[seen[alone]]
        shares = np.bincount(dummy, counts[seen]) / len(codes)
        rows = np.vstack([np.eye(len(shares)) - shares, np.zeros_like(shares)])
        # The second of two levels says all that the first does.
        first = int(len(shares) == 2 or (self.drop_first and len(shares) > 2))
        coded = {"dummies": np.append(dummy, -1)} if is_coded else {}
        return coded | {
            "known": dict(
                zip(levels[seen], range(len(seen)) if coded else dummy.tolist(), strict=True)
            ),
            "rows": rows[:, first:],
            "n_alone": int(np.sum(counts[levels != MISSING] == 1)),
            "gap_share": float(counts[levels == MISSING].sum() / len(codes)),
            "names": [f"({name[1:]})" if name[:1] == "\0" else name for name in names[first:]],
        }


def as_frame(X: object) -> pd.DataFrame:
    """Return any table, or anything like a matrix, as a DataFrame that is not empty."""
    X = as_pandas(X)
    if sparse.issparse(X):
        raise TypeError("Sparse input is not supported. Pass `X.toarray()`.")
    if isinstance(X, pd.DataFrame):
        if X.empty:
            raise ValueError(f"X needs at least one row and one column, but has shape {X.shape}.")
        return X
    from sklearn.utils import check_array

    if np.ma.isMaskedArray(X):
        X = as_numbers(X, "X")
    elif isinstance(X, list | tuple):
        X = np.array(X, dtype=object)  # so that one text column does not turn all into text
    return pd.DataFrame(check_array(X, dtype=None, ensure_all_finite=False), copy=False)


def refuse_outcome_columns(frame: pd.DataFrame, outcome: Outcome) -> None:
    """Refuse a table from which the outcome was not dropped, also if gaps stand for no event."""
    least, is_event = 50, outcome.events > 0  # in fewer rows a covariate can match by chance
    if len(frame) < least:
        return
    bounds = {} if outcome.upper is None else {"upper bounds": outcome.upper}
    first = int(is_event.argmax())
    row = frame.iloc[first : first + 1]
    for what, values in {
        "durations": outcome.durations,
        "events": outcome.events,
        **bounds,
    }.items():
        for i in np.flatnonzero((row == values[first]).to_numpy(bool, na_value=False)):
            name, column = frame.columns[i], frame.iloc[:, i]
            known = column.notna().to_numpy() & np.isfinite(values)
            enough = known.sum() >= least or np.array_equal(known, is_event)
            varied = np.count_nonzero(values[known] != values[first]) >= 5
            if enough and varied and np.array_equal(column[known], values[known]):
                raise ValueError(f"Column {name!r} of X equals the {what} in y. Drop it from X.")
