"""Which terms the additive layer may have, and what is believed of each kind beforehand."""

from dataclasses import replace

import numpy as np
from sklearn.utils.extmath import randomized_svd

from pycox_dha._data.table import Layout
from pycox_dha._layers.additive import Design
from pycox_dha._layers.columns import Columns
from pycox_dha._layers.regression import Kind, Regression
from pycox_dha._layers.shapes import Shapes

T = dict(
    lin=0.03,
    sm=0.01,
    tv=0.002,
    smtv=0.002,
    pair=0.002,
    loc=0.003,
    sc=0.05,
    pc=0.02,
    a_lin=0.05,
    a_sm=0.2,
    a_tv=0.3,
    a_smtv=0.3,
    a_pair=0.3,
    a_loc=0.3,
    a_pc=0.3,
    npc=48,
    pcmin=16,
    top=26,
    J=1.5,
)
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly


class Terms:
    """Builds the design and each `Kind` of term, later ones in the light of the fit so far."""

    def __init__(self, matrix: np.ndarray, layout: Layout, shapes: Shapes, n_events: int) -> None:
        self.layout, self.shapes, p = layout, shapes, len(layout.owners)
        self._n_events = n_events
        n_waves = int(np.clip(min(T["J"] * np.log2(n_events / 15), 1500 / max(p, 1)), 2, 14))
        is_dummy = (np.arange(p) >= layout.first_dummy) & (
            np.bincount(layout.owners)[layout.owners] > 1
        )
        columns, self._n_values = Columns.fit(matrix[:, :p], is_dummy, n_waves)
        n_waves *= bool((self._n_values > 2).any())
        self._waves = np.arange(1, 1 + n_waves)
        self._varied = np.flatnonzero(self._n_values > 1)
        self._n_owners = len(np.unique(layout.owners[self._varied]))
        axes = np.zeros((0, p), np.float32)
        if layout.first_dummy >= T["pcmin"] and len(self._varied):
            # Small effects that many columns share are one large effect of a principal axis.
            lines = columns.lines(matrix[:: 1 + len(matrix) // 5000, :p].T)
            vectors, sizes, _ = randomized_svd(
                lines, min(T["npc"], p // 4), n_iter=2, random_state=0
            )
            axes = np.float32(vectors.T * np.sqrt(lines.shape[1]) / (sizes[0] + 1e-6))
        self.design = Design(
            np.arange(p), columns.take(np.arange(p), n_waves), axes, np.empty((2, 0), int)
        )

    def straight(self) -> list[Kind]:
        """Return a constant effect of each line and axis. A large category has levels instead."""
        plain = self._varied[~np.isin(self.layout.owners[self._varied], self.layout.coded)]
        axes = np.arange(len(self.design.axes))
        return [
            self._kind("straight", plain, [0], [0], 1.0, "lin"),
            Kind(
                "shared",
                self.design.n_own + axes,
                0 * axes,
                axes,
                1.0 + 0 * axes,
                T["pc"],
                T["a_pc"],
            ),
        ]

    def curved(self, prior: np.ndarray | float = 1.0) -> Kind:
        """Return a constant effect of each column's waves."""
        return self._kind("curved", self._varied, self._waves, [0], prior, "sm")

    def flexible(self, regressions: list[Regression]) -> list[Kind]:
        """Return curves and changes over time. Columns that matter are likelier to have them.

        This adds an axis for each cause to the design: the straight effects' sum, which in most cohorts fades.
        """
        design, smooth = self.design, self.shapes.smooth
        table = np.stack([r.table(len(design))[0] for r in regressions])
        sums = table[:, : len(design.used)] + table[:, design.n_own :] @ design.axes
        self.design = replace(design, axes=np.vstack([design.axes, sums]))
        axis, shape = (a.ravel() for a in np.meshgrid(np.arange(len(sums)), smooth))
        waves, prior = self._waves, self.relevance(regressions).clip(max=4) ** 0.5
        return [
            self.curved(prior),
            self._kind("changing", self._varied, [0], smooth, prior, "tv"),
            self._kind("changing", self._varied, waves[:4], smooth[:3], prior, "smtv"),
            self._kind("sharp", self._varied, [0], self.shapes.local, prior, "loc"),
            Kind("fading", len(design) + axis, shape, axis, shape**-3.0, T["sc"], 0.1),
        ]

    def pairs(self, regressions: list[Regression]) -> list[Kind]:
        """Return the products of the lines that matter most, and add them to the design."""
        relevance, owners, first = self.relevance(regressions), self.layout.owners, len(self.design)
        top = self._varied[np.argsort(-relevance[self._varied], kind="stable")[: T["top"]]]
        pairs = top[np.array(np.triu_indices(len(top), 1))]
        pairs = pairs[:, owners[pairs[0]] != owners[pairs[1]]]
        self.design, each = replace(self.design, pairs=pairs), np.arange(pairs.shape[1])
        terms = np.unique(
            np.sort(owners[pairs].T) @ [owners.max(initial=0) + 1, 1], return_inverse=True
        )[1]
        sizes, usual = (
            relevance[pairs].clip(max=4).prod(axis=0) ** 0.5,
            T["pair"] * 45 / max(len(each), 45),
        )
        return [Kind("pairs", first + each, 0 * each, terms, sizes, usual, T["a_pair"])]

    def relevance(self, regressions: list[Regression]) -> np.ndarray:
        """Return each column's squared effects over their mean, drawn halfway to 1."""
        squares = self._squares(regressions)
        return (1 + squares / (squares.mean() + 1e-12)) / 2

    def inputs(self, regressions: list[Regression]) -> np.ndarray:
        """Return the columns for trees and nets: all, or of a wide table as many as the events bear.

        Only an effect that chance cannot explain gives a column precedence. Any weaker choice
        would have seen the held-out rows, and make them favour the new layer.
        """
        p, most = len(self.design.used), int(np.clip(self._n_events / 10, 100, 500))
        chance = self._squares(regressions) * self._n_events < 4 * np.log(p + 1)
        order = np.lexsort([np.arange(p) * _GOLDEN % 1, chance, self._n_values < 2])
        return np.sort(order[:most])

    def _squares(self, regressions: list[Regression]) -> np.ndarray:
        p, squares = len(self.design.used), np.zeros(len(self.design.used))
        for r in regressions:
            own = r.active[r.features[r.active] < self.design.n_own]
            squares += np.bincount(r.features[own] % p, r.values[own] ** 2, p)
        return squares

    def _kind(
        self, name: str, columns: np.ndarray, waves, shapes, prior: np.ndarray, key: str
    ) -> Kind:
        """Return every product of these, with a term for each of the table's columns.

        Faster waves, in a column or in time, are smaller. Each stretch has a term of its own.
        """
        column, wave, shape = (
            a.ravel().astype(int) for a in np.meshgrid(columns, waves, shapes, indexing="ij")
        )
        n_values = self._n_values[column]
        possible = (wave == 0) | (n_values > np.maximum(wave, 2))
        column, wave, shape, n_values = (a[possible] for a in (column, wave, shape, n_values))
        is_local = shape > len(self.shapes.smooth)
        sizes = (
            np.broadcast_to(prior, len(self._n_values))[column]
            * (np.maximum(wave / 2, 1) * np.where(is_local, 1, shape.clip(1))) ** -2.5
        )
        sizes *= np.where((wave > 0) & (n_values <= 6), 2, 1)  # a few codes may be in any order
        terms = self.layout.owners[column] * len(self.shapes.effects) + shape * is_local
        features, terms = (
            wave * len(self.design.used) + column,
            np.unique(terms, return_inverse=True)[1],
        )
        return Kind(
            name,
            features,
            shape,
            terms,
            sizes,
            T[key] * 10 / max(self._n_owners, 10),
            T["a_" + key],
        )
