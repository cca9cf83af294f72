"""The additive layer once it is fitted: a function of each column, any pairs, and levels."""

import math
from dataclasses import dataclass

import numpy as np

from pycox_dha._layers.columns import Columns


@dataclass(frozen=True, eq=False)
class Design:
    """The features that coefficients multiply: each column's line and waves, axes, and pairs.

    Attributes
    ----------
    used : shape (p,)
        The columns of the matrix that `columns` describes.
    axes : shape (a, p)
        Weighted sums of the lines.
    pairs : shape (2, k)
        The lines whose products are features.
    """

    used: np.ndarray
    columns: Columns
    axes: np.ndarray
    pairs: np.ndarray

    def none(self) -> Design:
        """Return the design with no features."""
        return Design(
            self.used[:0], self.columns.take(self.used[:0], 0), self.axes[:0, :0], self.pairs[:, :0]
        )

    def __len__(self) -> int:
        return self.n_own + len(self.axes) + self.pairs.shape[1]

    @property
    def n_own(self) -> int:
        """The number of lines and waves."""
        return len(self.used) + self.columns.trends[:, 0].size

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        """Return the features of a `matrix`, shape (features, n)."""
        features = np.empty((len(self), len(matrix)), np.float32)
        own, axes, pairs = np.split(features, [self.n_own, self.n_own + len(self.axes)])
        lines = self.columns.features(np.ascontiguousarray(matrix.T[self.used]), own)[
            : len(self.used)
        ]
        np.matmul(self.axes, lines, out=axes)
        np.multiply(lines[self.pairs[0]], lines[self.pairs[1]], out=pairs)
        return features


@dataclass(frozen=True, eq=False)
class Additive:
    """``effect[cause, shape] = table[cause, shape] @ design(x)``."""

    design: Design
    table: np.ndarray

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        return self.table @ self.design(matrix)

    def pruned(self) -> Additive:
        """Return the same function, with the axes spread over the lines and nothing unused."""
        design, p = self.design, len(self.design.used)
        own, axes, pairs = np.split(self.table, [design.n_own, design.n_own + len(design.axes)], 2)
        own, origins, q = own.copy(), design.columns.origins, design.columns.trends.shape[2]
        own[..., :p] += axes @ design.axes
        paired, needed = pairs.any(axis=(0, 1)), np.flatnonzero(own.any(axis=(0, 1)))
        kept = np.union1d(origins[needed], design.pairs[:, paired])
        n_waves = math.ceil(max(int(needed.max(initial=0)) + 1 - p, 0) / max(q, 1))
        own = own[..., np.flatnonzero(np.isin(origins[: p + n_waves * q], kept))]
        smaller = Design(
            design.used[kept],
            design.columns.take(kept, n_waves),
            design.axes[:0, kept],
            np.searchsorted(kept, design.pairs[:, paired]),
        )
        return Additive(smaller, np.dstack([own, pairs[..., paired]]))


@dataclass(frozen=True, eq=False)
class Levels:
    """A log hazard ratio for each level of the large categories, whose numbers end the matrix.

    Attributes
    ----------
    firsts : shape (categories,)
        Where each category's level 0 is in `effects`. Just before it is a 0, for unseen levels.
    effects : shape (n_causes, levels)
    """

    firsts: np.ndarray
    effects: np.ndarray

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        return self.effects[:, None, level_positions(matrix, self.firsts)].sum(axis=3)


def level_positions(matrix: np.ndarray, firsts: np.ndarray) -> np.ndarray:
    """Return where each row's levels are among those of all categories, shape (n, categories)."""
    return matrix[:, matrix.shape[1] - len(firsts) :].astype(int) + firsts
