"""A net that is smooth in time, read at a few times and interpolated to a whole grid."""

from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

SIZES = (4, 5, 6, 7, 8, 11, 16, 24)
TOLERANCE = 0.005  # of the net's output, which is the log hazard or moves it by less


class Interpolation(NamedTuple):
    """``f(grid) = weights @ f(points)``, exact for a polynomial with a term for each point.

    `points` are Chebyshev's, with shape (1, K), and `weights` has shape (M, K).
    """

    points: Tensor
    weights: Tensor

    @classmethod
    def onto(cls, grid: Tensor, size: int) -> Interpolation:
        """Return the interpolation from `size` points to a rising `grid` of shape (1, M)."""
        times = grid[0].cpu().numpy().astype(float)
        middle, half = (times[-1] + times[0]) / 2, (times[-1] - times[0]) / 2
        points, inverse = _rule(size)
        weights = chebyshev.chebvander((times - middle) / half, size - 1) @ inverse
        return cls(grid.new_tensor(middle + half * points[None]), grid.new_tensor(weights))

    def __call__(self, values: Tensor) -> Tensor:
        """Turn shape (n, K, n_causes) into (n, M, n_causes), with time outermost in memory."""
        n, _, n_causes = values.shape
        flat = self.weights @ values.transpose(0, 1).flatten(1).to(self.weights)
        return flat.view(-1, n, n_causes).transpose(0, 1)


def errors(net: Callable[[Tensor], Sequence[Any]], grid: Tensor) -> np.ndarray:
    """Return the largest error of interpolating `net`'s first output from each of `SIZES`."""
    rules = [Interpolation.onto(grid, size) for size in SIZES]
    values = net(torch.cat([grid, *(rule.points for rule in rules)], dim=1))[0]
    exact, *parts = values.split([grid.shape[1], *SIZES], dim=1)
    gaps = [(rule(part) - exact).abs().max() for rule, part in zip(rules, parts, strict=True)]
    return torch.stack(gaps).cpu().numpy()


def fewest_points(errors: np.ndarray) -> int:
    """Return the first of `SIZES` whose error is within `TOLERANCE`, or 0 if there is none."""
    return next((size for size, error in zip(SIZES, errors, strict=True) if error < TOLERANCE), 0)


@lru_cache
def _rule(size: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points in (-1, 1), and the matrix from values there to Chebyshev coefficients."""
    points = chebyshev.chebpts1(size)
    return points, np.linalg.inv(chebyshev.chebvander(points, size - 1))
