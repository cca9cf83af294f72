"""What a formula does with each raw column, as its syntax shows."""

import ast
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass, field

from formulaic.parser.types import Factor

from pycox_dha._fitter._formula import FittedFormula, names_read, syntax_tree

_AFFINE = ("I", "center", "scale", "standardize")


@dataclass
class Use:
    """How one raw column enters the covariates.

    Attributes
    ----------
    positions
        The coefficients that come from it, alone or with other columns.
    own
        Those that come from it alone.
    partners
        The columns on which its effect depends.
    is_linear
        Whether every covariate is a straight line in it. False is always safe.
    steps
        Its factors, if each only sorts it into classes, as ``I(age > 60)`` does.
    """

    positions: list[int] = field(default_factory=list)
    own: list[int] = field(default_factory=list)
    partners: list[Hashable] = field(default_factory=list)
    is_linear: bool = True
    steps: list[Factor] | None = None


def formula_uses(fitted: FittedFormula) -> dict[Hashable, Use]:
    """Return the use of each column, in the order of the coefficients."""
    uses: dict[Hashable, Use] = {}
    start = 0
    for term, found in fitted.spec.term_indices.items():
        if not term.degree:
            continue
        positions, start = range(start, start + len(found)), start + len(found)
        reads = {
            factor: [name for name in dict.fromkeys(names_read(factor)) if name in fitted.dtypes]
            for factor in term.factors
        }
        columns = list(dict.fromkeys(name for names in reads.values() for name in names))
        for column in columns:
            use = uses.setdefault(column, Use(steps=[]))
            readers = [factor for factor, names in reads.items() if column in names]
            use.positions += positions
            use.own += positions if len(columns) == 1 else []
            use.partners += [c for c in columns if c != column and c not in use.partners]
            use.is_linear &= sum(_degree(factor, column) for factor in readers) <= 1
            sorts = all(len(reads[factor]) == 1 and _is_step(factor) for factor in readers)
            use.steps = [*use.steps, *readers] if sorts and use.steps is not None else None
    return uses


def thresholds(steps: list[Factor]) -> list[float]:
    """Return the numbers that `steps` compare anything with."""
    found = []
    for node in (node for step in steps for node in ast.walk(syntax_tree(step)[0])):
        for side in [node.left, *node.comparators] if isinstance(node, ast.Compare) else []:
            with suppress(ValueError, TypeError):
                found.append(float(ast.literal_eval(side)))
    return found


def _is_step(factor: Factor) -> bool:
    if factor.eval_method is Factor.EvalMethod.PYTHON:
        match syntax_tree(factor)[0].body:
            case ast.Compare() | ast.Call(func=ast.Name(id="C")):
                return True
            case ast.Call(func=ast.Name(id="I"), args=[ast.Compare()]):
                return True
    return False


def _degree(factor: Factor, column: Hashable) -> int:
    """Return 1 for a factor that is a straight line in `column`, and more for any other."""
    if factor.eval_method is Factor.EvalMethod.LOOKUP:
        return 1
    tree, aliases = syntax_tree(factor)

    def degree(node: ast.AST) -> int:
        match node:
            case ast.Name(id=name):
                return int(aliases.get(name, name) == column)
            case ast.Call(func=ast.Name(id="Q"), args=[ast.Constant(value=name)]):
                return int(name == column)
            case ast.Call(func=ast.Name(id=name), args=[inner]) if name in _AFFINE:
                return degree(inner)
            case ast.UnaryOp(op=ast.USub(), operand=inner):
                return degree(inner)
            case ast.BinOp(left=left, op=ast.Add() | ast.Sub(), right=right):
                return max(degree(left), degree(right))
            case ast.BinOp(left=left, op=ast.Mult(), right=right):
                return degree(left) + degree(right)
            case ast.BinOp(left=left, op=ast.Div(), right=right):
                return degree(left) + 2 * degree(right)
        return 2 * any(map(degree, ast.iter_child_nodes(node)))

    return degree(tree.body)
