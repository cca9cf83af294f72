"""A model's input as named columns, which can be changed and put to the model again."""

import re
import warnings
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property
from importlib import import_module

import narwhals.stable.v2 as nw
import numpy as np
import pandas as pd

from pycox_dha._data.checks import (
    ExtrapolationWarning,
    as_numbers,
    as_pandas,
    check_cause,
    listed,
    select_columns,
)
from pycox_dha._data.columns import is_known
from pycox_dha._data.table import as_frame
from pycox_dha._data.unfamiliar import UnfamiliarRowsWarning
from pycox_dha._scoring._hosts import Model, Rows, columns_read, comes_from, unwrap
from pycox_dha._scoring._predictions import Predictions

# Some columns, or names for sets of columns that go together.
type Columns = Sequence[Hashable] | Mapping[Hashable, Sequence[Hashable]] | None

MOST_CELLS = 2 * 10**10  # of all the tables that one call puts to a model
_MADE_UP = "\0no such level"
_OBJECTS = re.compile("categories|unknown level")


class Table:
    """The rows of `X`, and the model that reads them.

    Attributes
    ----------
    frame
        `X` with its own labels. An array's columns are numbered from 0.
    columns
        Those that the model reads, as far as it says.
    source
        The model's predictions for `X` as it is.
    """

    def __init__(self, model: Model, X: Rows, cause: int | None) -> None:
        if hasattr(model, "shape"):
            raise TypeError("Give the fitted model. Predictions cannot show what a column does.")
        self._model, self._given, self.cause = model, X, cause
        self.frame = self.read(X)
        self.source = Predictions(model, X)
        self.columns = columns_read(model, self.frame) or list(self.frame.columns)
        self._inner: Model = self.source.model if unwrap(model, X)[1] is X else None

    @staticmethod
    def read(X: Rows) -> pd.DataFrame:
        """Return a table, a matrix or a tensor as a DataFrame."""
        if isinstance(X, tuple | pd.Series) or len(getattr(X, "shape", (0, 0))) != 2:
            raise TypeError(
                "X must be one table or matrix, with a row for each subject. For one row of a "
                "DataFrame, write `X.iloc[[i]]`."
            )
        frame = as_frame(as_numbers(X, "X") if hasattr(X, "detach") else X)
        return select_columns(frame, list(frame.columns))

    @cached_property
    def own_times(self) -> np.ndarray:
        """The times on which the model works, or none if it does not say."""
        return self.source.own_times()

    def check(self, column: Hashable) -> None:
        """Refuse a column that the model does not read."""
        if not isinstance(column, Hashable) or column not in self.columns:
            self.source.first_row(0.0)  # which says so, if it is X that lacks the column
            raise ValueError(
                f"The model has no column {listed([column])}. Its columns are "
                f"{listed(self.columns, 40)}."
            )

    def sets(self, columns: Columns) -> dict[Hashable, list[Hashable]]:
        """Return the named sets of `columns`. By default each column is one."""
        if isinstance(columns, Mapping):
            sets = {name: as_list(members) for name, members in columns.items()}
        else:
            chosen = self.columns if columns is None else as_list(columns)
            sets = {column: [column] for column in chosen}
        if not sets or not all(sets.values()):
            raise ValueError("columns is empty. Leave it out to have every column.")
        for members in sets.values():
            for column in members:
                self.check(column)
        return sets

    def levels(self, column: Hashable) -> list[object] | None:
        """Return the levels that the rows have in a `column`, or None if it holds numbers."""
        values = self.frame[column].dropna()
        if values.infer_objects().dtype.kind in "iufm" and self._trained_levels(column) is None:
            return None
        if not getattr(values.dtype, "ordered", False):
            values = values.astype(object).astype("category")
        return list(values.cat.remove_unused_categories().cat.categories)

    def with_value(self, column: Hashable, value: object, rows: slice) -> pd.DataFrame:
        """Return these `rows` with one `value` throughout a `column`."""
        frame, dtype = self.frame.iloc[rows].copy(deep=False), self.frame[column].dtype
        if isinstance(dtype, pd.CategoricalDtype):
            keeps = pd.isna(value) or value in dtype.categories
        else:
            keeps = dtype.kind == "O" or (dtype.kind == "f" and not pd.isna(value))
        frame[column] = pd.Series([value] * len(frame), frame.index, dtype if keeps else None)
        return frame

    def check_values(self, column: Hashable, values: list[object]) -> None:
        """Refuse a level that was never seen, and anything but a number among numbers."""
        given, own = pd.Series(values, dtype=object).dropna(), self.frame[column]
        levels, trained = self.levels(column), self._trained_levels(column)
        is_number = levels is None and own.dtype.kind != "m"
        if is_number and pd.to_numeric(given, errors="coerce").ne(given).any():
            raise ValueError(
                f"Column {column!r} holds numbers, from {own.min():g} to {own.max():g}, but the "
                f"values given are {listed(values)}."
            )
        if unseen := [value for value in given if not self.knows(column, value)]:
            choices = trained or levels or sorted(own.dropna().unique())
            raise ValueError(
                f"Column {column!r} has no level {listed(unseen)}. Its levels"
                f"{' in X' * (trained is None)} are {listed(choices, 40)}."
            )

    def knows(self, column: Hashable, value: object) -> bool:
        """Tell whether the model has seen this `value` of a column, if it reads that as levels.

        Another package's model is asked. It knows a level that it takes with no complaint, and
        otherwise than it takes a made-up one.
        """
        own, trained = self.frame[column], self._trained_levels(column)
        if trained is not None and comes_from(self._inner, "pycox_dha", "SurvivalEstimator"):
            return bool(is_known(pd.Series([value], dtype=object), trained)[0])  # however typed
        if trained is not None:
            return value in trained
        if own.dtype.kind == "b":
            return value in (False, True)
        if comes_from(self._inner, "pycox_dha") or own.isin([value]).any():
            return True
        if (answer := self._answer(column, value)) is None or self.levels(column) is None:
            return answer is not None
        return not np.array_equal(answer, np.asarray(self._answer(column, _MADE_UP)))

    def _answer(self, column: Hashable, value: object) -> np.ndarray | None:
        """Return one row's predictions at this `value`, or None if the model objects to it."""
        times = np.median(self.own_times if len(self.own_times) else 1, keepdims=True).ravel()
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                answer = self.predictions(self.with_value(column, value, slice(1))).at(times)
            except ValueError, KeyError:
                return None
        # formulaic, scikit-learn's encoders and this package's all warn of an unknown level.
        return None if any(_OBJECTS.search(str(each.message)) for each in caught) else answer

    def _trained_levels(self, column: Hashable) -> list[object] | None:
        """Return the levels that a model of this package was fitted to, if the column had any."""
        if comes_from(self._inner, "pycox_dha", "SurvivalEstimator"):
            encoder = self._inner.encoder_
            by_name = encoder.named_ and column in encoder.columns_
            return encoder.known_levels(
                (encoder.columns_ if by_name else self.columns).index(column)
            )
        if comes_from(self._inner, "pycox_dha", "HarmonicCoxFitter"):
            return self._inner._fit.levels(column)
        return None

    def predictions(self, frame: pd.DataFrame) -> Predictions:
        """Put rows like `frame` to the model, in the type of table that the user chose."""
        given: Rows = self._given
        if isinstance(given, pd.DataFrame):
            rows = frame
        elif as_pandas(given) is not given:
            package = import_module(type(given).__module__.partition(".")[0])
            rows = nw.from_arrow(frame, backend=package).to_native()
        elif hasattr(given, "detach"):
            rows = given.new_tensor(frame.to_numpy())
        else:
            rows = frame.to_numpy()
        return Predictions(self._model, rows)

    def risk(self, incidences: np.ndarray) -> np.ndarray:
        """Return the risk of the chosen cause or of any, from shape (causes, ...)."""
        if self.cause is None:
            return incidences.sum(axis=0)
        return incidences[check_cause(self.cause, len(incidences)) - 1]

    @contextmanager
    def quietly(self, latest: float | None = None) -> Iterator[None]:
        """Let the model warn once, of `X` and of any `latest` time, and not of the changed rows."""
        if latest is not None:
            self.risk(self.source.at(np.array([latest])))
        with warnings.catch_warnings(action="ignore", category=UnfamiliarRowsWarning):
            warnings.simplefilter("ignore", ExtrapolationWarning)
            yield


def as_list(items: object) -> list:
    """Return several things, or one, as a list."""
    return list(items) if isinstance(items, Iterable) and not isinstance(items, str) else [items]


def check_work(cells: float, advice: str) -> None:
    """Refuse a job that would take far more than minutes."""
    if cells > MOST_CELLS:
        raise ValueError(
            f"This would put {cells:.1e} values to the model, past the limit of "
            f"{MOST_CELLS:.0e}. {advice}"
        )
