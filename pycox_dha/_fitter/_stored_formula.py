"""A fitted formula as plain data. A formula is code, so only listed transforms are stored."""

import ast
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from formulaic import SimpleFormula
from formulaic.parser.types import Factor

from pycox_dha._data.checks import listed
from pycox_dha._fitter._formula import FittedFormula, factors, parse, syntax_tree, unfitted_spec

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
    _parse_allowed(fitted.text, list(fitted.dtypes))
    return {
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


def formula_from_state(state: dict[str, Any], row: pd.DataFrame) -> FittedFormula:
    """Rebuild a formula. `row` is any valid row of the columns that it reads."""
    columns = list(row.columns)
    dtypes = {
        column: pd.CategoricalDtype(dtype["levels"], dtype["ordered"])
        if isinstance(dtype, dict)
        else np.dtype({"b": bool, "i": np.int64, "f": float}[dtype])
        for column, dtype in zip(columns, state["dtypes"], strict=True)
    }
    spec = unfitted_spec(_parse_allowed(state["text"], columns)).update(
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


def _parse_allowed(text: str, columns: Sequence[Hashable]) -> SimpleFormula:
    formula = parse(text, columns)
    for factor in factors(formula):
        if factor.eval_method is Factor.EvalMethod.PYTHON:
            tree, aliases = syntax_tree(factor)
            names = {*columns, *(alias for alias, name in aliases.items() if name in columns)}
            if not _is_allowed(tree.body, names):
                raise ValueError(
                    f"The formula term {factor.expr!r} cannot be saved or loaded. A stored formula "
                    f"may use only columns, arithmetic, comparisons and {', '.join(ALLOWED)}. "
                    "Compute the term as a column before fitting."
                )
    return formula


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
