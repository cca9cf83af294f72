"""The training rows in blocks, so that memory does not grow with rows times features."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from pycox_dha._data.outcome import Outcome
from pycox_dha._layers.additive import Design, level_positions
from pycox_dha._layers.likelihood import Likelihood
from pycox_dha._maths.time_scale import TimeScale

_VALUES = 2**20  # of a block's features and exposure
_LEAST_ROWS = 1024
_KEPT_VALUES = 2**26  # blocks are kept between passes until they hold this many numbers


class Block(NamedTuple):
    """Some rows' features, sparse indicators of their levels or None, and their likelihood."""

    rows: slice | np.ndarray
    features: np.ndarray
    levels: Any
    likelihood: Likelihood


class Blocks:
    """Interleaved blocks of rows, each of which has its share of every time.

    Parameters
    ----------
    n_levels
        The size of each category whose level numbers end the matrix, or none to ignore them.

    Attributes
    ----------
    firsts
        As in `Levels`.
    category : shape (levels,)
        Which category each of their levels is of.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        outcome: Outcome,
        scale: TimeScale,
        design: Design,
        n_levels: np.ndarray,
    ) -> None:
        self.matrix, self.outcome, self.scale = matrix, outcome, scale
        self.design, self.n_levels = design, n_levels
        self.firsts = np.cumsum(n_levels + 1) - n_levels
        self.category = np.repeat(np.arange(len(n_levels)), n_levels + 1)
        # Each block pays once for all the levels, so it is no smaller than they are many.
        size = max(_VALUES // (len(design) + len(scale.nodes)), _LEAST_ROWS, len(self.category))
        self._count, self._kept = -(-len(matrix) // size), dict[int, Block]()
        self._is_shared = self._shared_levels()

    def __len__(self) -> int:
        return self._count

    def but(
        self,
        *,
        outcome: Outcome | None = None,
        design: Design | None = None,
        rows: np.ndarray | None = None,
    ) -> Blocks:
        """Return new blocks with another `outcome` or `design`, or of some `rows` alone."""
        outcome, matrix = self.outcome if outcome is None else outcome, self.matrix
        if rows is not None:
            outcome, matrix = outcome.take(rows), matrix[rows]
        return Blocks(
            matrix, outcome, self.scale, self.design if design is None else design, self.n_levels
        )

    def first(self, count: int) -> Iterator[Block]:
        """Yield the first `count` blocks."""
        for i in range(count):
            block = self._kept.get(i) or self._block(slice(i, None, self._count))
            if (i + 1) * (block.features.size + block.likelihood.exposure.size) <= _KEPT_VALUES:
                self._kept[i] = block
            yield block

    def of(self, rows: np.ndarray) -> Iterator[Block]:
        """Yield blocks of these `rows` alone."""
        return map(self._block, np.array_split(rows, -(-len(rows) * len(self) // len(self.matrix))))

    def _block(self, rows: slice | np.ndarray) -> Block:
        matrix, levels = np.ascontiguousarray(self.matrix[rows]), None
        if len(self.firsts):
            at = level_positions(matrix, self.firsts)
            starts, shape = np.arange(0, at.size + 1, at.shape[1]), (len(self.category), len(at))
            levels = sparse.csc_array((self._is_shared[at.ravel()], at.ravel(), starts), shape)
        return Block(
            rows, self.design(matrix), levels, Likelihood(self.scale, self.outcome.take(rows))
        )

    def _shared_levels(self) -> np.ndarray:
        """Return 1 for each level that two subjects have. Any other would only name a person."""
        size, subjects = len(self.category), self.outcome.subjects_or_rows
        at, someone = level_positions(self.matrix, self.firsts), np.zeros(size, int)
        someone[at] = subjects[:, None]
        others = np.bincount(at[someone[at] != subjects[:, None]], minlength=size)
        return (others > 0).astype(np.float32)
