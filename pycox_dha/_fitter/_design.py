"""The covariates of a DataFrame as a matrix, coded the same way at fit and at prediction."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import as_numbers, check_finite, select_columns
from pycox_dha._fitter._chunks import chunks
from pycox_dha._fitter._formula import FittedFormula
from pycox_dha._fitter._stored_formula import formula_from_state, formula_to_state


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

    typical: dict[Hashable, Any]
    formula: FittedFormula | None

    @classmethod
    def fit(cls, df: pd.DataFrame, available: Sequence[Hashable], formula: str | None) -> "Design":
        """Learn the coding of the `available` columns of `df`."""
        if formula is None:
            return cls({name: _median(_numbers(df[name])) for name in available}, None)
        fitted = FittedFormula.fit(formula, df, available)
        typical = {
            name: df[name].astype(dtype).mode().iloc[0]
            if isinstance(dtype, pd.CategoricalDtype)
            else _median(as_numbers(df[name], repr(name)))
            for name, dtype in fitted.dtypes.items()
        }
        return cls(typical, fitted)

    @property
    def columns(self) -> list[Hashable]:
        """The raw columns that are read."""
        return list(self.typical)

    @property
    def names(self) -> Sequence[Hashable]:
        """The names of the covariates."""
        return self.columns if self.formula is None else self.formula.names

    def typical_rows(self, n_rows: int = 1) -> pd.DataFrame:
        """Return `n_rows` copies of the typical row."""
        repeated = {name: [value] * n_rows for name, value in self.typical.items()}
        return pd.DataFrame(repeated, index=pd.RangeIndex(n_rows))

    def matrix(self, df: pd.DataFrame) -> np.ndarray:
        """Return the finite covariates of `df` as a new array of shape (n, p)."""
        if self.formula is not None:
            matrix = self.formula.transform(select_columns(df, self.columns))
        else:
            matrix = np.empty((len(df), len(self.typical)))
            for rows in chunks(*matrix.shape, values=2**18):
                part = select_columns(df.iloc[rows], self.columns)
                if all(isinstance(d, np.dtype) and d.kind in "biuf" for d in part.dtypes):
                    matrix[rows] = part.to_numpy(float)
                else:
                    matrix[rows] = np.column_stack([_numbers(part[name]) for name in part])
        check_finite(matrix, self.names)
        return matrix

    def _state(self) -> dict[str, Any]:
        return {"typical": self.typical, "formula": self.formula and formula_to_state(self.formula)}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> "Design":
        row = cls(state["typical"], None).typical_rows()
        return cls(state["typical"], state["formula"] and formula_from_state(state["formula"], row))


def _numbers(column: pd.Series) -> np.ndarray:
    if pd.api.types.infer_dtype(column) in ("categorical", "string"):
        raise TypeError(
            f"Column {column.name!r} holds text or categories. Code it through `formula=`, "
            "name it in `strata=` or `cluster_col=`, or drop it."
        )
    return as_numbers(column, f"Column {column.name!r}")


def _median(values: np.ndarray) -> float:
    """Return the lower median, which is a real level of a column that holds codes."""
    middle = (len(values) - 1) // 2
    return float(np.partition(values.astype(float, copy=False), middle)[middle])
