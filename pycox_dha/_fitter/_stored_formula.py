"""A fitted formula as plain data. A formula is code, so only listed transforms are stored."""

import ast
from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.parser.types import Factor

from pycox_dha._data.checks import listed
from pycox_dha._fitter._formula import FittedFormula, factors, parse, syntax_tree, unfitted_spec
from pycox_dha._fitter._formula_size import check_columns, check_expansion

_STATEFUL = ["Q", "bs", "cc", "center", "cr", "cs", "poly", "scale", "standardize"]
_CONTRASTS = ["diff", "helmert", "poly", "SAS", "sum", "treatment"]
_NUMPY = [
    "abs", "cbrt", "ceil", "clip", "cos", "exp", "expm1", "floor", "log", "log10", "log1p", "log2",
    "maximum", "minimum", "power", "sign", "sin", "sqrt", "square", "tanh", "where",
]  # fmt: skip
ALLOWED = [
    *("C", "I", "abs", "exp", "exp2", "log", "log10", "log2"),
    *_STATEFUL,
    *("Diff", "Helmert", "Poly", "Sum", "Treatment"),
    *(f"contr.{name}" for name in _CONTRASTS),
    *(f"np.{name}" for name in _NUMPY),
]


def formula_to_state(fitted: FittedFormula) -> dict[str, Any]:
    """Return the text of a formula with its levels, centres and knots."""
    state = {
        "text": fitted.text,
        "dtypes": [
            {"levels": list(dtype.categories), "ordered": bool(dtype.ordered)}
            if isinstance(dtype, pd.CategoricalDtype)
            else dtype.kind
            for dtype in fitted.dtypes.values()
        ],
        "levels": {
            factor: list(state["categories"])
            for factor, (kind, state) in fitted.spec.encoder_state.items()
            if kind is Factor.Kind.CATEGORICAL
        },
        "transforms": fitted.spec.transform_state,
        "names": fitted.names,
    }
    _parse_allowed(state, list(fitted.dtypes))
    return state


def formula_from_state(state: dict[str, Any], row: pd.DataFrame) -> FittedFormula:
    """Rebuild a formula. `row` is any valid row of the columns that it reads."""
    columns = list(row.columns)
    dtypes = {
        column: pd.CategoricalDtype(dtype["levels"], dtype["ordered"])
        if isinstance(dtype, dict)
        else np.dtype({"b": bool, "i": np.int64, "f": float}[dtype])
        for column, dtype in zip(columns, state["dtypes"], strict=True)
    }
    spec = unfitted_spec(_parse_allowed(state, columns)).update(
        transform_state=state["transforms"],
        encoder_state={
            factor: (Factor.Kind.CATEGORICAL, {"categories": levels})
            for factor, levels in state["levels"].items()
        },
    )
    fitted = FittedFormula.settle(state["text"], dtypes, spec, row)[0]
    if fitted.names != state["names"]:
        raise ValueError(
            f"The stored formula gives the covariates {listed(fitted.names)}, but the model was "
            f"fitted with {listed(state['names'])}."
        )
    return fitted


def _parse_allowed(state: Mapping[str, Any], columns: Sequence[Hashable]) -> SimpleFormula:
    kinds = zip(columns, state["dtypes"], strict=True)
    levels = {column: len(kind["levels"]) for column, kind in kinds if isinstance(kind, dict)}
    formula = parse(
        state["text"],
        columns,
        lambda text: check_expansion(text, len(columns), len(state["names"])),
    )
    for factor in factors(formula):
        if factor.eval_method is Factor.EvalMethod.PYTHON:
            tree, aliases = syntax_tree(factor)
            names = {*columns, *(alias for alias, name in aliases.items() if name in columns)}
            labels = {*levels, *(alias for alias, name in aliases.items() if name in levels)}
            if not _is_allowed(tree.body, names) or _repeats(tree, labels):
                raise ValueError(
                    f"The formula term {factor.expr!r} cannot be saved or loaded. A stored formula "
                    f"may use only columns, arithmetic, comparisons and {', '.join(ALLOWED)}. "
                    "Compute the term as a column before fitting."
                )
    check_columns(formula, state, levels)
    return formula


def _repeats(tree: ast.Expression, labels: set[Hashable]) -> bool:
    """Find arithmetic on text or lists, which repeats them, and lists that NumPy broadcasts."""

    def holds(node: ast.AST, text: bool) -> bool:
        match node:
            case ast.List() | ast.Tuple():
                return True
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=name)]):
                return text and name in labels
            case ast.Call(func=ast.Name(id=name), args=[first, *_]) if name in _STATEFUL:
                return holds(first, text)
            case ast.Constant(value=str() | bytes()):
                return text
            case ast.Name(id=name):
                return text and name in labels
        text = text and not isinstance(node, ast.Compare)
        parts = (
            [*node.args, *node.keywords]
            if isinstance(node, ast.Call)
            else ast.iter_child_nodes(node)
        )
        return any(holds(part, text) for part in parts)

    for node in ast.walk(tree):
        name = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
        computes = isinstance(node, ast.BinOp) or name == "np.power"
        if (computes or name.startswith("np.")) and holds(node, text=computes):
            return True
    return False


def _is_allowed(node: ast.expr, columns: set[Hashable]) -> bool:
    match node:
        case ast.Constant():
            return True
        case ast.Name() | ast.Attribute():
            name = ast.unparse(node)
            return name in ALLOWED or (isinstance(node, ast.Name) and name in columns)
        case ast.Call(func=function, args=arguments, keywords=keywords):
            name = ast.unparse(function)
            # formulaic pastes the text of a stateful call into code, between double quotes.
            pasted = ast.unparse(node) if name in _STATEFUL else ""
            private = any(k.arg is None or k.arg.startswith("_") for k in keywords)
            if name not in ALLOWED or private or '"' in pasted or "\\" in pasted:
                return False
            parts = [*arguments, *(keyword.value for keyword in keywords)]
        case ast.BinOp() | ast.UnaryOp() | ast.Compare() | ast.List() | ast.Tuple():
            parts = [part for part in ast.iter_child_nodes(node) if isinstance(part, ast.expr)]
        case _:
            return False
    return all(_is_allowed(part, columns) for part in parts)
