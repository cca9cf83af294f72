"""Bounds on what a stored formula would build, found without building any of it."""

import ast
import math
from collections.abc import Hashable, Mapping
from typing import Any

from formulaic import SimpleFormula
from formulaic.parser import DefaultFormulaParser
from formulaic.parser.types import ASTNode, Factor, Token

from pycox_dha._fitter._formula import names_read, syntax_tree

_SIZED = ("bs", "cc", "cr", "cs", "poly")  # the transforms that make several columns
_LARGEST = 2**62  # Past this NumPy falls back on Python's integers, which grow without limit.


class TooLargeError(ValueError):
    """A formula asks for far more than the covariates that it is said to make."""

    def __init__(self, part: str) -> None:
        super().__init__(
            f"The formula cannot be saved or loaded: {part[:80]!r} would build far more than the "
            "model's covariates. Write its terms out, or compute them as columns before fitting."
        )


def check_expansion(text: str, n_columns: int, n_covariates: int) -> None:
    """Refuse operators that multiply out to very many terms, as ``(a + b + c)**30`` does."""
    most = 20_000 + 50 * n_covariates
    nodes = [DefaultFormulaParser().get_ast(text)]
    for node in nodes:  # A long sum is too deep for recursion.
        nodes += node.args if isinstance(node, ASTNode) else []
    counts: dict[int, float] = {}
    for node in reversed(nodes):
        count = 1.0
        if isinstance(node, ASTNode):
            terms = [counts[id(part)] for part in node.args]
            match node.operator.symbol, list(node.args):
                case ".", _:
                    count = n_columns
                case "**" | "^", [_, Token(token=power)] if power.isdigit() and len(power) < 3:
                    count = terms[0] ** int(power)
                case "**" | "^", _:
                    count = math.inf
                case ":", _:
                    count = math.prod(terms)
                case "*", _:
                    count = sum(terms) + math.prod(terms)
                case _:
                    count = sum(terms)
        if count > most:
            raise TooLargeError(text)
        counts[id(node)] = count


def check_columns(
    formula: SimpleFormula, state: Mapping[str, Any], levels: Mapping[Hashable, int]
) -> None:
    """Refuse terms with too many columns. `levels` counts those of each column of categories."""
    n_covariates, total = len(state["names"]), 0
    widest = 2 * n_covariates + 20  # Knots and levels outnumber the columns that they make.
    for call, learned in state["transforms"].items():
        if len(learned.get("knots", ())) > widest:
            raise TooLargeError(call)
    for term in formula:
        widths = [
            max(len(state["levels"].get(factor.expr, ())), _width(factor, levels))
            for factor in term.factors
        ]
        total += math.prod(widths)
        if max(widths) > widest or total > 2000 + 20 * n_covariates:
            raise TooLargeError(str(term))


def _width(factor: Factor, levels: Mapping[Hashable, int]) -> int:
    """Return the most columns that a factor can make."""
    if factor.eval_method is not Factor.EvalMethod.PYTHON:
        return levels.get(factor.expr, 1)
    tree, width = syntax_tree(factor)[0].body, 1
    _whole_number(tree, factor.expr)
    inner = tree
    while isinstance(inner, ast.Call) and ast.unparse(inner.func) in ("C", "I") and inner.args:
        inner = inner.args[0]
    picks = isinstance(inner, ast.Call) and ast.unparse(inner.func) == "np.where"
    if not picks and not isinstance(inner, ast.Compare | ast.BinOp):  # These drop the levels.
        width = max((levels.get(name, 1) for name in names_read(factor)), default=1)
    for node in ast.walk(tree):
        if isinstance(node, ast.List | ast.Tuple):
            width = max(width, len(node.elts))
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in _SIZED:
            # By position, bs takes x, df, knots and degree, and poly takes x and degree.
            sizes = node.args[1:4:2] if ast.unparse(node.func) == "bs" else node.args[1:2]
            for size in [*sizes, *(k.value for k in node.keywords if k.arg in ("df", "degree"))]:
                match size:
                    case ast.Constant(value=int() | None as columns):
                        width = max(width, (columns or 0) + 1)
                    case _:
                        raise TooLargeError(factor.expr)
    return width


def _whole_number(node: ast.AST, text: str) -> int | None:
    """Bound the size of `node` if it may be one of Python's integers, or else return None."""
    sizes = [_whole_number(part, text) for part in ast.iter_child_nodes(node)]
    found, size = [size for size in sizes if size is not None], None
    match node, found:
        case ast.Constant(value=int(value)), _:
            size = abs(value)
        case ast.Compare(), _:
            size = 1
        case ast.BinOp(op=ast.Pow()), [base, power]:
            size = base ** min(power, 64)
        case ast.BinOp(op=ast.LShift()), [base, power]:
            size = base << min(power, 64)
        case ast.BinOp(op=ast.Mult()), [left, right]:
            size = left * right
        case ast.BinOp(), [left, right]:
            size = left + right
        case ast.UnaryOp() | ast.keyword() | ast.Call(func=ast.Name(id="I" | "abs")), [only]:
            size = only + isinstance(getattr(node, "op", None), ast.Invert)
    if size is not None and size > _LARGEST:
        raise TooLargeError(text)
    return size
