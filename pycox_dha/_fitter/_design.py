"""The covariates of a DataFrame as a matrix, coded the same way at fit and at prediction."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import as_numbers, check_finite, listed, select_columns
from pycox_dha._data.columns import is_plain
from pycox_dha._fitter._formula import FittedFormula, unfitted_spec
from pycox_dha._fitter._sample import Columns, as_columns
from pycox_dha._fitter._stored_formula import formula_from_state, formula_to_state
from pycox_dha._fitter._terms import Use, formula_uses
from pycox_dha._maths.chunks import chunks

_MOST_REPEATS = 250_000  # past which the counts are scaled down to place a spline's knots


@dataclass(frozen=True, eq=False)
class Design:
    """How raw columns become covariates.

    Attributes
    ----------
    typical
        The median, or else the commonest level, of each raw column that is read.
    formula
        None if the raw columns are the covariates.
    """

    typical: dict[Hashable, object]
    formula: FittedFormula | None

    @classmethod
    def fit(
        cls,
        df: pd.DataFrame,
        available: Sequence[Hashable],
        formula: str | None,
        counts: np.ndarray | None,
    ) -> Design:
        """Learn the coding of the `available` columns of `df`, whose rows occur `counts` times."""
        if formula is None:
            return cls({name: _median(_numbers(df[name]), counts) for name in available}, None)
        fitted = FittedFormula.fit(formula, df, available)
        if counts is not None and fitted.spec.transform_state:  # Knots and centres count people.
            repeats = np.ceil(counts * min(1, _MOST_REPEATS / counts.sum())).astype(int)
            rows = df[list(fitted.dtypes)].iloc[np.repeat(np.arange(len(df)), repeats)]
            fitted = fitted.settle(
                formula, fitted.dtypes, unfitted_spec(fitted.spec.formula), rows
            )[0]
        typical = {
            name: dtype.categories[np.bincount(df[name].astype(dtype).cat.codes, counts).argmax()]
            if isinstance(dtype, pd.CategoricalDtype)
            else _median(as_numbers(df[name], repr(name)), counts)
            for name, dtype in fitted.dtypes.items()
        }
        return cls(typical, fitted)

    @property
    def columns(self) -> list[Hashable]:
        """The raw columns that are read."""
        return list(self.typical)

    @property
    def text(self) -> str | None:
        """The formula as the user wrote it, if there is one."""
        return None if self.formula is None else self.formula.text

    @property
    def names(self) -> Sequence[Hashable]:
        """The names of the covariates."""
        return self.columns if self.formula is None else self.formula.names

    @cached_property
    def uses(self) -> dict[Hashable, Use]:
        """How each raw column enters the covariates, in the order of the coefficients."""
        if self.formula is None:
            return {column: Use([i], [i]) for i, column in enumerate(self.typical)}
        return formula_uses(self.formula)

    def select(self, columns: Columns) -> list[Hashable]:
        """Return one raw column or several as a list, or all for None, refusing unknown ones."""
        if columns is None:
            return list(self.uses)
        is_one = isinstance(columns, tuple) and columns in self.typical
        names: list = [columns] if is_one else list(dict.fromkeys(as_columns(columns)))
        if (unknown := [name for name in names if name not in self.typical]) or not names:
            problem = f"does not read column {listed(unknown)}, only" if names else "needs one of"
            raise ValueError(f"The model {problem} {listed(self.columns, 40)}.")
        return names

    def typical_rows(self, n_rows: int = 1) -> pd.DataFrame:
        """Return `n_rows` copies of the typical row."""
        repeated = {name: [value] * n_rows for name, value in self.typical.items()}
        return pd.DataFrame(repeated, index=pd.RangeIndex(n_rows))

    def matrix(self, df: pd.DataFrame) -> np.ndarray:
        """Return the finite covariates of `df` as a new array of shape (n, p)."""
        if self.formula is not None:
            matrix = self.formula.transform_new(select_columns(df, self.columns))
        else:
            matrix = np.empty((len(df), len(self.typical)))
            for rows in chunks(*matrix.shape, values=2**18):
                is_whole = rows.start == 0 and rows.stop >= len(df)
                part = select_columns(df if is_whole else df.iloc[rows], self.columns)
                if all(map(is_plain, part.dtypes)):
                    matrix[rows] = part.to_numpy(float)
                else:
                    matrix[rows] = np.column_stack([_numbers(part[name]) for name in part])
        check_finite(matrix, self.names)
        return matrix

    def state(self) -> dict[str, Any]:
        """Return the design as plain data."""
        return {"typical": self.typical, "formula": self.formula and formula_to_state(self.formula)}

    @classmethod
    def from_state(cls, state: dict[str, Any], n_covariates: int) -> Design:
        """Rebuild a design, if it names as many covariates as there are coefficients."""
        typical, formula = state["typical"], state["formula"]
        if len(formula["names"] if formula else typical) != n_covariates:
            raise ValueError("The stored covariates and coefficients differ in number.")
        plain = cls(typical, None)
        return cls(typical, formula_from_state(formula, plain.typical_rows())) if formula else plain


def _numbers(column: pd.Series) -> np.ndarray:
    kind = pd.api.types.infer_dtype(column)
    # Categories of 0 and 1 mean the same as levels and as numbers. Others do not.
    if kind == "string" or (kind == "categorical" and not set(column.cat.categories) <= {0, 1}):
        raise TypeError(
            f"Column {column.name!r} holds text or categories. Code it through `formula=`, "
            "name it in `strata=` or `cluster_col=`, or drop it."
        )
    return as_numbers(column, f"Column {column.name!r}")


def _median(values: np.ndarray, counts: np.ndarray | None) -> float:
    """Return the lower median, which is a real level of a column that holds codes."""
    values, middle = values.astype(float, copy=False), (len(values) - 1) // 2
    if counts is None:
        return float(np.partition(values, middle)[middle])
    return float(np.quantile(values, 0.5, weights=counts, method="inverted_cdf"))
