"""A fitted log hazard in layers, and its curves."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Protocol, Self

import numpy as np

from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.query import Source
from pycox_dha._layers.additive import Levels
from pycox_dha._layers.likelihood import LOG_RATE_LIMITS
from pycox_dha._layers.shapes import Shapes
from pycox_dha._maths.chunks import chunks

_KEPT = 0.3  # of the earlier layers' effects, where a new layer starts


class Layer(Protocol):
    """One part of the log hazard."""

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        """Return its effects on the first few shapes in time, shape (n_causes, few, n)."""


@dataclass(frozen=True, eq=False)
class LayeredHazard:
    """``hazard_k(x, t) = u'(t) exp(baseline_k(t) + sum_r shape_r(t) effect_kr(x))``.

    ``u`` is the clock. An effect is the sum over the layers of their own, each times its share.

    Attributes
    ----------
    baseline : shape (n_causes, nodes)
    shares : shape (layers, shapes)
    link
        Corrects the effects of a reweighted fit, given each cause's constant effect.
    softplus
        Whether softplus takes the place of ``exp``, as in a file of format 1.
    """

    shapes: Shapes
    baseline: np.ndarray
    layers: list[Layer]
    shares: np.ndarray
    link: Layer | None = None
    softplus: bool = False

    @classmethod
    def of_cohort(cls, shapes: Shapes) -> Self:
        """Return the model that gives everyone the cohort's hazard."""
        baseline = shapes.cohort + 0 * shapes.effects[0]
        return cls(shapes, baseline, [], np.empty((0, len(shapes.effects)), np.float32))

    def plus(self, layer: Layer) -> Self:
        """Return this with the whole of one more layer."""
        shares = np.vstack([self.shares, np.ones_like(self.shares, shape=self.shares.shape[1])])
        return replace(self, layers=[*self.layers, layer], shares=shares)

    def yielded(self, n_shapes: int) -> Self:
        """Return this with most of its first effects left to a new layer, which cannot see levels.

        Trees and nets find interactions by way of main effects, and fail on a bare residual.
        """
        shares = self.shares.copy()
        shares[[not isinstance(layer, Levels) for layer in self.layers], :n_shapes] *= _KEPT
        return replace(self, shares=shares)

    def towards(self, other: Self, share: float) -> Self:
        """Return the log hazard this `share` of the way to `other`, which has one more layer."""
        shares = np.vstack([self.shares, 0 * other.shares[-1]])
        baseline = self.baseline + share * (other.baseline - self.baseline)
        return replace(other, baseline=baseline, shares=shares + share * (other.shares - shares))

    def shrunk(self, share: float) -> Self:
        """Return this with a `share` of every departure from the cohort's hazard."""
        baseline = self.shapes.cohort + share * (self.baseline - self.shapes.cohort)
        return replace(self, baseline=baseline, shares=share * self.shares)

    def scaled(self, kind: type, factor: float) -> Self:
        """Return this with the layers of one `kind` multiplied by a `factor`."""
        shares = self.shares.copy()
        shares[[isinstance(layer, kind) for layer in self.layers]] *= factor
        return replace(self, shares=shares)

    def shifted(self, by: np.ndarray) -> Self:
        """Return this with `by` added to the baseline."""
        return replace(self, baseline=self.baseline + by.astype(np.float32))

    def log_rates(self, matrix: np.ndarray) -> np.ndarray:
        """Return the log hazards on the clock, shape (n_causes, nodes, n)."""
        return self.shapes.log_rates(self.effects(matrix), self.baseline)

    def effects(self, matrix: np.ndarray) -> np.ndarray:
        """Return shape (n_causes, shapes, n)."""
        total = np.zeros((len(self.baseline), self.shares.shape[1], len(matrix)), np.float32)
        for rows in chunks(len(matrix), matrix.shape[1], 2**16):
            part = total[..., rows]
            for layer, shares in zip(self.layers, self.shares, strict=True):
                own = layer(matrix[rows])
                part[:, : own.shape[1]] += shares[: own.shape[1], None] * own
            if self.link is not None:
                part += self.link(part[:, 0].T)
        return total

    def source(self, matrix: np.ndarray) -> Source[HazardCurves]:
        """Return the curves of a matrix's rows."""
        scale = self.shapes.scale

        def curves(row_size: int) -> Iterator[tuple[slice, HazardCurves]]:
            size = max(1, min(2048, 2**22 // row_size))
            for start in range(0, len(matrix), size):
                rows = slice(start, start + size)
                logs = self.log_rates(matrix[rows])
                rates = (
                    np.logaddexp(0, logs) + 1e-30
                    if self.softplus
                    else np.exp(logs.clip(*LOG_RATE_LIMITS))
                )
                yield rows, HazardCurves(scale, rates.transpose(1, 2, 0).astype(float, order="C"))

        return Source(curves, len(matrix), lambda: scale.index, len(self.baseline))
