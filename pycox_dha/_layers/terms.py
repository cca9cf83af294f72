"""Which terms the additive layer may have, and what is believed of each kind beforehand."""

from dataclasses import replace

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.extmath import randomized_svd

from pycox_dha._data.table import Layout
from pycox_dha._layers.additive import Design
from pycox_dha._layers.columns import Columns
from pycox_dha._layers.regression import Kind, Regression
from pycox_dha._layers.shapes import Shapes
from pycox_dha._maths.intervals import GOLDEN

# Each kind's usual variance among ten columns, and the chance that most of its terms are 0.
_PRIORS = {
    "straight": (0.03, 0.05),
    "curved": (0.01, 0.1),
    "changing": (0.002, 0.1),
    "curved and changing": (0.002, 0.2),
    "sharp": (0.003, 0.3),
    "shared": (0.02, 0.3),
    "fading": (0.05, 0.1),
    "pairs": (0.002, 0.2),
}
_WIDE = 32  # numeric columns, from which principal axes are offered
_MOST_AXES, _MOST_PAIRED = 48, 26


class Terms:
    """Builds the `design` and each `Kind` of term, later ones in the light of the fit so far."""

    def __init__(self, matrix: np.ndarray, layout: Layout, shapes: Shapes, n_events: int) -> None:
        self._layout, self._shapes, self._n_events, p = layout, shapes, n_events, len(layout.owners)
        n_waves = int(
            np.clip(min(1.5 * np.log2(n_events / 15), 1500 / max(layout.first_dummy, 1)), 2, 14)
        )
        is_dummy = (np.arange(p) >= layout.first_dummy) & (
            np.bincount(layout.owners)[layout.owners] > 1
        )
        columns, self._n_values = Columns.fit(matrix[:, :p], is_dummy, n_waves, layout.first_dummy)
        self._waves = np.arange(1, 1 + len(columns.trends))
        self._is_coded = np.isin(layout.owners, layout.coded)
        self._varied = np.flatnonzero(self._n_values > 1)
        self._n_owners = len(np.unique(layout.owners[self._varied]))
        axes = np.zeros((0, p), np.float32)
        if np.count_nonzero(self._varied < layout.first_dummy) >= _WIDE:
            # Small effects that many columns share are one large effect of a principal axis.
            lines = columns.lines(matrix[:: 1 + len(matrix) // 5000, :p].T)
            vectors, sizes, _ = randomized_svd(
                lines, min(_MOST_AXES, p // 4), n_iter=2, random_state=0
            )
            axes = (vectors.T * np.sqrt(lines.shape[1]) / (sizes[0] + 1e-6)).astype(np.float32)
        self.design = Design(np.arange(p), columns, axes, np.empty((2, 0), int))

    def straight(self) -> Kind:
        """Return a constant effect of each line. A large category has its levels instead."""
        return self._kind("straight", self._varied[~self._is_coded[self._varied]], [0], [0])

    def shared(self) -> Kind:
        """Return a constant effect of each principal axis."""
        axes = np.arange(len(self.design.axes))
        return Kind(
            "shared", self.design.n_own + axes, 0 * axes, axes, 1.0 + 0 * axes, *_PRIORS["shared"]
        )

    def curved(self, prior: np.ndarray | float = 1.0) -> Kind:
        """Return a constant effect of each column's waves."""
        return self._kind("curved", self._varied, self._waves, [0], prior)

    def flexible(self, regressions: list[Regression]) -> list[Kind]:
        """Return curves and changes over time. Columns that matter are likelier to have them.

        This adds an axis for each cause to the design: the straight effects' sum, which may fade.
        """
        design, smooth, varied = self.design, self._shapes.smooth, self._varied
        table = np.stack([r.table(len(design))[0] for r in regressions])
        sums = table[:, : len(design.used)] + table[:, design.n_own :] @ design.axes
        self.design = replace(design, axes=np.vstack([design.axes, sums]))
        axis, shape = (a.ravel() for a in np.meshgrid(np.arange(len(sums)), smooth))
        prior = self._relevance(regressions)
        return [
            self.curved(prior),
            self._kind("changing", varied, [0], smooth, prior),
            self._kind("curved and changing", varied, self._waves[:4], smooth[:3], prior),
            self._kind("sharp", varied, [0], self._shapes.local, prior),
            Kind("fading", len(design) + axis, shape, axis, shape**-3.0, *_PRIORS["fading"]),
        ]

    def pairs(self, regressions: list[Regression]) -> list[Kind]:
        """Return the products of the lines that matter most, and add them to the design."""
        owners, first = self._layout.owners, len(self.design)
        ranks = np.argsort(-self.squares(regressions)[self._varied], kind="stable")
        top = self._varied[ranks[:_MOST_PAIRED]]
        pairs = top[np.array(np.triu_indices(len(top), 1))]
        pairs = pairs[:, owners[pairs[0]] != owners[pairs[1]]]
        self.design, each = replace(self.design, pairs=pairs), np.arange(pairs.shape[1])
        terms = np.unique(np.sort(owners[pairs].T) @ [owners.max() + 1, 1], return_inverse=True)[1]
        sizes, (usual, absent) = self._relevance(regressions)[pairs].prod(axis=0), _PRIORS["pairs"]
        usual *= 45 / max(len(each), 45)
        return [Kind("pairs", first + each, 0 * each, terms, sizes, usual, absent)]

    def inputs(self, regressions: list[Regression] | None) -> np.ndarray:
        """Return the columns for trees and nets: large categories' dummies, and up to 500 more.

        Only an effect that chance cannot explain gives a column precedence. Any weaker choice
        would have seen the held-out rows, and make them favour the new layer.
        """
        if regressions is None:
            return self._varied
        varied, most = (
            self._varied[~self._is_coded[self._varied]],
            int(np.clip(self._n_events / 10, 100, 500)),
        )
        is_chance = self.squares(regressions)[varied] * self._n_events < 4 * np.log(len(varied) + 1)
        chosen = varied[np.lexsort([varied * GOLDEN % 1, is_chance])[:most]]
        return np.union1d(chosen, np.setdiff1d(self._varied, varied))

    def _relevance(self, regressions: list[Regression]) -> np.ndarray:
        """Return a factor from 0.7 to 2 for each column's variances, by its effects so far."""
        squares = self.squares(regressions)
        return np.sqrt((1 + squares / (squares.mean() + 1e-12)) / 2).clip(max=2)

    def squares(self, regressions: list[Regression]) -> np.ndarray:
        """Return the sum of each column's squared coefficients, shape (p,)."""
        p, squares = len(self.design.used), np.zeros(len(self.design.used))
        for r in regressions:
            own = r.active[r.features[r.active] < self.design.n_own]
            squares += np.bincount(
                self.design.columns.origins[r.features[own]], r.values[own] ** 2, p
            )
        return squares

    def _kind(
        self,
        name: str,
        columns: np.ndarray,
        waves: ArrayLike,
        shapes: ArrayLike,
        prior: np.ndarray | float = 1.0,
    ) -> Kind:
        """Return every product of these, with a term for each of the table's columns.

        Faster waves, in a column or in time, are smaller. Each stretch has a term of its own.
        """
        column, wave, shape = np.reshape(
            np.meshgrid(columns, waves, shapes, indexing="ij"), (3, -1)
        )
        possible = (wave == 0) | (self._n_values[column] > np.maximum(wave, 2))
        column, wave, shape = column[possible], wave[possible], shape[possible]
        is_local = shape > self._shapes.n_smooth
        speed = np.maximum(wave / 2, 1) * np.where(is_local, 1, shape.clip(1))
        sizes = np.broadcast_to(prior, len(self._n_values))[column] * speed**-2.5
        sizes[(wave > 0) & (self._n_values[column] <= 6)] *= 2  # a few codes may be in any order
        terms = self._layout.owners[column] * len(self._shapes.effects) + shape * is_local
        terms, (usual, absent) = np.unique(terms, return_inverse=True)[1], _PRIORS[name]
        usual *= 10 / max(self._n_owners, 10)
        first = np.where(wave > 0, len(self.design.used) + (wave - 1) * self._layout.first_dummy, 0)
        return Kind(name, first + column, shape, terms, sizes, usual, absent)
