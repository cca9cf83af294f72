"""The likelihood of one cause's coefficients to second order, and its top under normal priors."""

from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.linalg import lapack
from scipy.sparse.linalg import LinearOperator, cg

from pycox_dha._layers.shapes import Shapes


class Quadratic(NamedTuple):
    """``pull @ b - b @ hessian @ b / 2``, for solved coefficients and levels ``b``, in blocks.

    Attributes
    ----------
    pull, hessian : shapes (m,) and (m, m)
    level_pull, level_hessian, cross : shapes (levels,), sparse (levels, levels), and (levels, m)
    """

    pull: np.ndarray
    hessian: np.ndarray
    level_pull: np.ndarray
    level_hessian: Any
    cross: np.ndarray

    def without(self, part: Quadratic) -> Quadratic:
        """Return the quadratic of the rows that are not in `part`."""
        return Quadratic(*(whole - some for whole, some in zip(self, part, strict=True)))

    def top(
        self, variances: np.ndarray, level_variances: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the coefficients and the levels that are likeliest under these priors.

        The levels' equations, with the coefficients eliminated, are solved by conjugate gradients.
        """
        factor = lapack.dpotrf(self.hessian + np.diag(1 / variances), lower=1)[0]

        def solve(pull: np.ndarray) -> np.ndarray:
            return lapack.dpotrs(factor, pull, lower=1)[0]

        if not len(level_variances):
            return solve(self.pull), self.level_pull
        among, cross = self.level_hessian + sparse.diags_array(1 / level_variances), self.cross
        rest = LinearOperator(
            among.shape, lambda u: among @ u - cross @ solve(u @ cross), dtype=float
        )
        goal, scales = self.level_pull - cross @ solve(self.pull), 1 / among.diagonal()
        levels = cg(rest, goal, rtol=1e-5, maxiter=200, M=sparse.diags_array(scales))[0]
        return solve(self.pull - levels @ cross), levels

    def root(
        self, variances: np.ndarray, level_variances: np.ndarray, n_categories: int
    ) -> np.ndarray:
        """Return a triangular ``R``, where ``R' R`` is the coefficients' posterior covariance.

        What the levels take from the precision is exact for one category, and else their mean.
        """
        precision = self.hessian + np.diag(1 / variances)
        if n_categories:
            own = n_categories * (self.level_hessian.diagonal() + 1 / level_variances)
            scaled = self.cross / np.sqrt(own)[:, None]
            precision -= scaled.T @ scaled
        return lapack.dtrtri(np.linalg.cholesky(precision), lower=1)[0]


class Sums:
    """The slope and curvature of the likelihood, summed over blocks of rows.

    The solved coefficients are the baseline's, and then the `features` times the shapes `which`,
    sorted by shape.

    Attributes
    ----------
    score, information : shape (features, shapes)
        The slope and the curvature in every product of a feature and a shape, solved or not.
    """

    def __init__(
        self,
        shapes: Shapes,
        features: np.ndarray,
        which: np.ndarray,
        n_features: int,
        n_levels: int,
    ) -> None:
        self._shapes, self._features, self._which = shapes, features, which
        self.score, self.information = np.zeros((2, n_features, len(shapes.effects)))
        self._by_node = np.zeros((2 + len(which), shapes.effects.shape[1]))
        self._upper = np.zeros((len(which), len(which)))
        self._level_score = np.zeros(n_levels)
        self._cross = np.zeros((n_levels, len(shapes.baseline) + len(which)))
        self._level_hessian: Any = 0
        self._runs = list(
            zip(*np.unique(which, return_index=True, return_counts=True), strict=True)
        )

    def add(self, x: np.ndarray, levels: Any, slope: np.ndarray, curvature: np.ndarray) -> None:
        """Add rows with features `x`, (features, n), and sparse indicators of `levels` or None.

        `slope` and `curvature` are in the log rates, with shape (nodes, n).
        """
        effects, which = self._shapes.effects, self._which
        self.score += x @ (effects @ slope).T
        self.information += np.square(x) @ (np.square(effects) @ curvature).T
        x = x[self._features]
        self._by_node[:2] += slope.sum(axis=1), curvature.sum(axis=1)
        self._by_node[2:] += x @ curvature.T
        for shape, first, count in self._runs:
            weights = (effects[shape] * effects[shape:]) @ curvature
            own, later = slice(first, first + count), slice(first + count, None)
            rooted, weighted = x[own] * np.sqrt(weights[0]), weights[which[later] - shape]
            weighted *= x[later]
            self._upper[own, own] += rooted @ rooted.T
            self._upper[own, later] += x[own] @ weighted.T
        if levels is not None:
            by_row = np.vstack(
                [self._shapes.baseline @ curvature, x * (effects @ curvature)[which]]
            )
            self._cross += levels @ by_row.T
            self._level_score += levels @ slope.sum(axis=0)
            self._level_hessian += (levels * curvature.sum(axis=0).astype(float)) @ levels.T

    def quadratic(self, values: np.ndarray, levels: np.ndarray) -> Quadratic:
        """Return the quadratic, given the solved coefficients and the levels of these sums."""
        baseline, (slope, curvature) = self._shapes.baseline, self._by_node[:2]
        mixed = (self._by_node[2:] * self._shapes.effects[self._which]) @ baseline.T
        among = np.triu(self._upper) + np.triu(self._upper, 1).T
        hessian = np.block([[(baseline * curvature) @ baseline.T, mixed.T], [mixed, among]])
        hessian.flat[:: len(hessian) + 1] *= 1 + 1e-5  # more than single precision has lost
        pull = np.append(baseline @ slope, self.score[self._features, self._which])
        pull += hessian @ values + levels @ self._cross
        level_pull = self._level_score + self._cross @ values
        if len(levels):
            level_pull += self._level_hessian @ levels
        return Quadratic(pull, hessian, level_pull, self._level_hessian, self._cross)
