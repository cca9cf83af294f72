"""A lifelines-style formula, fitted once and then applied to any rows."""

import ast
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from formulaic import Formula, ModelSpec, SimpleFormula
from formulaic.errors import DataMismatchWarning, FormulaicError
from formulaic.materializers import NAAction
from formulaic.parser.algos import tokenize
from formulaic.parser.types import Factor, Term, Token
from formulaic.utils.code import sanitize_variable_names

from pycox_dha._data.checks import as_numbers, listed, refuse_rows, warn


@dataclass(frozen=True, eq=False)
class FittedFormula:
    """A formula with the levels, centres and knots of its training rows.

    Attributes
    ----------
    text
        The formula as the user wrote it.
    dtypes
        The type of each column that it reads: bool, int64, float64 or a categorical.
    spec
        formulaic's fitted state.
    """

    text: str
    dtypes: dict[Hashable, np.dtype | pd.CategoricalDtype]
    spec: ModelSpec

    @classmethod
    def fit(cls, text: str, df: pd.DataFrame, available: Sequence[Hashable]) -> FittedFormula:
        """Fit `text` to `df`, letting it read the `available` columns only."""
        formula = parse(text, available)
        read = {name for factor in factors(formula) for name in names_read(factor)}
        if taken := [c for c in df.columns if c in read and c not in available]:
            raise ValueError(
                f"The formula uses {listed(taken)}, which is already the outcome, entry, weights, "
                "strata or cluster. Take it out of the formula."
            )
        dtypes = {column: _dtype_of(df[column]) for column in available if column in read}
        fitted, matrix = cls.settle(text, dtypes, unfitted_spec(formula), df)
        fitted._require_row_wise(df, matrix)
        return fitted

    @classmethod
    def settle(
        cls, text: str, dtypes: dict, spec: ModelSpec, df: pd.DataFrame
    ) -> tuple[FittedFormula, np.ndarray]:
        """Learn from `df` whatever `spec` leaves open. Also return formulaic's matrix of `df`."""
        rows = _typed(df, dtypes)
        with _explained(text, list(df.columns)):
            matrix = spec.get_model_matrix(rows)
        return cls(text, dtypes, matrix.model_spec), np.asarray(matrix, float)

    @property
    def names(self) -> list[str]:
        """The covariates that the formula makes."""
        return [self.spec.column_names[i] for i in self._kept]

    def transform(self, df: pd.DataFrame) -> np.ndarray:
        """Return the covariates of `df`, shape (n, p), with no row dropped."""
        return self._covariates(self.settle(self.text, self.dtypes, self.spec, df)[1])

    def transform_new(self, df: pd.DataFrame) -> np.ndarray:
        """Return `transform`, with a warning that names each column that has an unknown level."""
        unknown = {
            column: new
            for column, levels in self.levels.items()
            if (new := [value for value in df[column].dropna().unique() if value not in levels])
        }
        if not unknown:
            return self.transform(df)
        # formulaic's own warning does not say which column.
        with warnings.catch_warnings(action="ignore", category=DataMismatchWarning):
            matrix = self.transform(df)
        for column, new in unknown.items():
            warn(
                f"Column {column!r} has the unknown level {listed(new)} in "
                f"{df[column].isin(new).sum()} of {len(df)} rows. It is coded as all zeros, by "
                f"default the reference level. The levels are {listed(self.levels[column])}.",
                DataMismatchWarning,
            )
        return matrix

    def step_starts(self, steps: Sequence[Factor], rows: pd.DataFrame) -> np.ndarray:
        """Return the first of `rows`, and each at which one of the factors `steps` changes."""
        alone = SimpleFormula([Term([factor]) for factor in dict.fromkeys(steps)])
        spec = unfitted_spec(alone).update(transform_state=self.spec.transform_state)
        matrix = self.settle(self.text, {c: self.dtypes[c] for c in rows}, spec, rows)[1]
        return np.flatnonzero(np.append(True, np.diff(matrix, axis=0).any(axis=1)))

    @cached_property
    def levels(self) -> dict[Hashable, pd.Index]:
        """The training levels of each column that holds categories, or that ``C`` makes them."""
        levels = {}
        for factor in factors(self.spec.formula):
            state = self.spec.encoder_state.get(factor.expr, (None, {}))[1]
            if factor.eval_method is Factor.EvalMethod.PYTHON and "categories" in state:
                match syntax_tree(factor)[0].body:
                    case ast.Call(func=ast.Name(id="C"), args=[ast.Name(), *_]):
                        levels[next(names_read(factor))] = pd.Index(state["categories"])
        return levels | {
            c: t.categories for c, t in self.dtypes.items() if isinstance(t, pd.CategoricalDtype)
        }

    def _require_row_wise(self, df: pd.DataFrame, matrix: np.ndarray) -> None:
        """Refuse a term such as ``I(x > x.median())``, which codes each batch its own way."""
        probes = [np.linspace(len(df) - 1, 0, 5, endpoint=False).astype(int)]
        for term, found in self.spec.term_indices.items():
            if found and "." in str(term):  # Methods and NumPy are where summaries come from.
                column = matrix[:, found[0]]
                probes += [np.array([column.argmin()]), np.array([column.argmax()])]
        for rows in probes:
            alone, together = self.transform(df.iloc[rows]), self._covariates(matrix[rows])
            same = np.isclose(alone, together, rtol=1e-9, atol=1e-12, equal_nan=True).all(axis=0)
            if not same.all():
                raise ValueError(
                    f"The term {listed(np.array(self.names)[~same])} depends on the other rows, so "
                    "new rows would be coded differently. Use center(), scale() or a ready column."
                )

    @property
    def _kept(self) -> list[int]:
        """Every column but the intercept, whose part the baseline hazard plays."""
        return [i for term, found in self.spec.term_indices.items() if term.degree for i in found]

    def _covariates(self, matrix: np.ndarray) -> np.ndarray:
        return matrix.take(self._kept, axis=1)


def parse(
    text: str, columns: Sequence[Hashable], check: Callable[[str], None] | None = None
) -> SimpleFormula:
    """Parse a right-hand side without evaluating any of it. ``.`` stands for all `columns`.

    `check` sees the text before its operators are multiplied out.
    """
    if not isinstance(text, str):
        raise TypeError(f"formula must be text such as 'age + C(stage)', but is {text!r}.")
    right = text.strip().removeprefix("~")
    with _explained(text, columns):
        # formulaic evaluates parts of a left-hand side while it parses.
        operators = "".join(t.token for t in tokenize(right) if t.kind is Token.Kind.OPERATOR)
        if "~" in operators or "|" in operators:
            raise ValueError(
                f"The formula {text!r} must hold only covariates, with no '~' or '|'. "
                "Name the outcome with duration_col and event_col."
            )
        if check is not None:
            check(right)
        names = [column for column in columns if isinstance(column, str)]
        formula = Formula.from_spec(right, context={"__formulaic_variables_available__": names})
    assert isinstance(formula, SimpleFormula)
    return formula


def unfitted_spec(formula: SimpleFormula) -> ModelSpec:
    """Return a spec that keeps rows with NaN, so that they are refused and not dropped."""
    return ModelSpec(formula, output="numpy", na_action=NAAction.IGNORE)


def factors(formula: SimpleFormula) -> list[Factor]:
    """Return the parts of `formula` that are evaluated."""
    return [factor for term in formula for factor in term.factors]


def syntax_tree(factor: Factor) -> tuple[ast.Expression, dict[str, str]]:
    """Parse a Python factor. The dict gives the column behind each name that had backticks."""
    aliases: dict[str, str] = {}
    return ast.parse(sanitize_variable_names(factor.expr, {}, aliases), mode="eval"), aliases


def names_read(factor: Factor) -> Iterator[Hashable]:
    """Yield the names in a factor that may be columns."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        yield factor.expr
    elif factor.eval_method is Factor.EvalMethod.PYTHON:
        tree, aliases = syntax_tree(factor)
        called = {node.func for node in ast.walk(tree) if isinstance(node, ast.Call)}
        for node in ast.walk(tree):
            match node:
                case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=name)]):
                    yield name
                case ast.Name(id=name) if node not in called:
                    yield aliases.get(name, name)


def _dtype_of(column: pd.Series) -> np.dtype | pd.CategoricalDtype:
    kind = pd.api.types.infer_dtype(column)
    if kind in ("categorical", "string", "mixed", "mixed-integer", "interval", "period"):
        # A level with no rows would be a column of zeros.
        return column.astype("category").cat.remove_unused_categories().dtype
    return np.dtype({"boolean": bool, "integer": np.int64}.get(kind, float))


def _typed(df: pd.DataFrame, dtypes: dict) -> pd.DataFrame:
    """Give columns their training types, since formulaic codes a column by its type."""
    typed = {}
    for name, dtype in dtypes.items():
        column, label = df[name], f"Column {name!r}"
        refuse_rows(column.isna().to_numpy(), column.array, f"{label} is NaN", "Impute or drop it.")
        if isinstance(dtype, pd.CategoricalDtype):
            codes, found = column.factorize()
            levels = {level: i for i, level in enumerate(dtype.categories)}
            positions = np.array([levels.setdefault(value, len(levels)) for value in found], int)
            categories = pd.Index(levels, dtype=object, tupleize_cols=False)
            typed[name] = pd.Categorical.from_codes(positions[codes], categories, dtype.ordered)
        else:
            values = as_numbers(column, label).astype(float)
            refuse_rows(np.isinf(values), values, f"{label} is infinite", "Fix or drop those.")
            cast = values.astype(dtype)
            typed[name] = cast if (cast == values).all() else values
    return pd.DataFrame(typed, index=pd.RangeIndex(len(df)))


@contextmanager
def _explained(text: str, columns: Sequence[Hashable]) -> Iterator[None]:
    try:
        with np.errstate(all="ignore"):  # What is not finite is refused later, by name.
            yield
    except (FormulaicError, SyntaxError) as error:
        raise ValueError(
            f"The formula {text!r} cannot be applied to the columns {listed(columns, 40)}. {error}"
        ) from error
