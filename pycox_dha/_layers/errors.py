"""The errors of a layered model's curves."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from pycox_dha._curves.errors import Error
from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.slopes import slopes
from pycox_dha._data.table import Layout
from pycox_dha._layers.additive import Design, level_positions
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.posterior import Posterior, posteriors, signed_buckets
from pycox_dha._layers.shapes import Shapes

_CHANCE_GAIN = 3.0  # of held-out log-likelihood, which interactions show when there are none
_ERROR_PER_GAIN = 15.0
_LEAST_SLOPE = 0.1  # of the log hazard, for each deviation of a column beyond its range
_CONFOUNDING_GAIN, _MOST_CONFOUNDED = 40.0, 4.0  # doubles a mean's variance; the most that it grows
_FARTHEST = 1e3
_TERM_VALUES = 2**21


@dataclass(frozen=True, eq=False)
class Uncertainty:
    """All that intervals need of a fit.

    Interactions are never learnt whole. Where they gain ``g`` of held-out log-likelihood, what is
    left of them costs about as much as ``15 sqrt(g - 3)`` more free coefficients would.

    Attributes
    ----------
    design, firsts
        The additive layer's features, and where its levels are, as in `Levels`.
    causes
    freedom, gain
        The effective number of additive coefficients, and ``g``.
    n_events, n_subjects
    ranges : shape (3, p)
        Each column's lowest and highest familiar value, and the log hazard's deviation for each
        unit beyond them.
    unknown : shape (table's columns,)
        Its deviation for a gap or a level that training never saw.
    """

    design: Design
    firsts: np.ndarray
    causes: list[Posterior]
    freedom: float
    gain: float
    n_events: int
    n_subjects: int
    ranges: np.ndarray
    unknown: np.ndarray

    @property
    def extra(self) -> float:
        """The free coefficients that the interactions' errors are worth."""
        return _ERROR_PER_GAIN * max(self.gain - _CHANCE_GAIN, 0) ** 0.5

    @classmethod
    def of(
        cls,
        newton: Newton,
        share: float,
        gain: float,
        design: Design,
        squares: np.ndarray,
        layout: Layout,
    ) -> Self:
        """Describe a model with this `share` of an additive fit, and interactions with this `gain`.

        `design` has every column of the matrix, and `squares` each one's squared effect.
        """
        outcome, columns, owners = newton.blocks.outcome, design.columns, layout.owners
        n_events = int(np.count_nonzero(outcome.events))
        squares = squares + _LEAST_SLOPE**2 + 2 * gain / n_events / len(squares)
        counts = np.bincount(owners, minlength=len(layout.names))
        return cls(
            newton.blocks.design,
            newton.blocks.firsts,
            posteriors(newton, share),
            max(float(sum(r.freedom for r in newton.regressions)), 3.0),
            float(gain),
            n_events,
            outcome.n_subjects,
            np.array([columns.low, columns.high, columns.factor * np.sqrt(squares)], np.float32),
            np.sqrt(2 * np.bincount(owners, squares, len(counts)) / counts.clip(1), dtype="f4"),
        )


class LayerErrors:
    """The `Errors` of a matrix's rows, given which cells of the table were `unknown`."""

    def __init__(
        self,
        uncertainty: Uncertainty,
        shapes: Shapes,
        matrix: np.ndarray,
        unknown: np.ndarray,
        curves: HazardCurves,
    ) -> None:
        self._known, self._shapes, self._curves = uncertainty, shapes.effects, curves
        self._features = uncertainty.design(matrix)
        self._levels = level_positions(matrix, uncertainty.firsts)
        low, high, slope = uncertainty.ranges
        beyond = (matrix[:, : len(low)] - matrix[:, : len(low)].clip(low, high)) * slope
        self._outside = np.c_[beyond.clip(-_FARTHEST, _FARTHEST), unknown * uncertainty.unknown]
        self.peers = uncertainty.n_subjects / (1 + uncertainty.extra)

    def variance(
        self, times: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        by_node = slopes(self._curves, times, start, cause)
        size = by_node.shape[3] * max(len(own.fitted.root) for own in self._known.causes)
        parts = np.array_split(by_node, min(len(times), 1 + size * len(times) // _TERM_VALUES), 2)
        return np.vstack([self._variance(part) for part in parts])

    def variance_over_time(
        self, times: np.ndarray, weights: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        by_node = slopes(self._curves, times, start, cause) * weights.astype(np.float32)
        return self._variance(by_node.sum(axis=2, keepdims=True))

    def over_rows(
        self, times: np.ndarray, weights: np.ndarray, cause: int | None, specific: bool
    ) -> Error:
        """Use the wary priors, and count as an error how far they would move the result."""
        by_node = slopes(self._curves, times, None, cause, specific)
        by_node *= weights.astype(by_node.dtype)
        error, bias, known = Error(), 0.0, self._known
        # What is missed of the interactions can confound a column, so it does not average out.
        factor = min(1 + max(known.gain, 0) / _CONFOUNDING_GAIN, _MOST_CONFOUNDED) ** 0.5
        for k, (own, slope, by_shape) in enumerate(self._by_cause(by_node)):
            intercept, table = by_shape[0], by_shape @ self._features.T
            baseline = np.vstack([intercept.sum(axis=1), slope.sum(axis=2)])
            terms = np.vstack([baseline, table[own.which, :, own.features]])
            terms[own.tied] -= self._ties(own) @ intercept.T
            error[k, "joint"] = factor * (own.wary.root @ terms).T
            error[k, "rest"] = np.hstack(table * own.wary.rest[:, None])
            error[k, "outside"] = intercept @ self._outside
            for category, at in enumerate(self._levels.T):
                by_row = intercept * own.level_deviations[at]
                error[k, "levels", category] = (signed_buckets(at) @ by_row.T).T
            bias += own.baseline_bias @ baseline + np.einsum("stf,sf->t", table, own.bias)
        return Error(error | {"bias": np.c_[bias]})

    def _variance(self, by_node: np.ndarray) -> np.ndarray:
        """Return the variance of what has these `slopes`, shape (T, n)."""
        # Single precision cannot hold the square of every slope.
        scale = np.abs(by_node).max(axis=(0, 1)) + np.float32(1e-37)
        total, x, known = np.zeros(scale.shape), self._features, self._known
        # What is missed of the interactions cannot be much more than all that there is of them.
        most = 2 * (2 * known.gain + known.extra) / known.n_events
        for own, slope, by_shape in self._by_cause(by_node / scale):
            intercept = by_shape[0]
            terms = np.vstack([intercept[None], slope, by_shape[own.which] * x[own.features, None]])
            terms[own.tied] -= self._ties(own)[:, None] * intercept
            errors = np.tensordot(own.fitted.root, terms, 1)
            rest = np.square(own.fitted.rest) @ np.square(x)
            rest[0] += np.square(own.level_deviations[self._levels]).sum(axis=1)
            variance = np.einsum("jtn,jtn->tn", errors, errors)
            variance += np.einsum("stn,stn,sn->tn", by_shape, by_shape, rest)
            total += variance + np.minimum(
                variance * known.extra / known.freedom, most * intercept**2
            )
            total += intercept**2 * np.vecdot(self._outside, self._outside)
        return total * np.square(scale, dtype=float)

    def _by_cause(self, by_node: np.ndarray) -> Iterator[tuple[Posterior, np.ndarray, np.ndarray]]:
        """Yield each cause's posterior, and its slopes by node and by shape in time."""
        for own, slope in zip(self._known.causes, by_node, strict=True):
            yield own, slope, np.tensordot(self._shapes, slope, 1)

    def _ties(self, own: Posterior) -> np.ndarray:
        return own.ties[self._levels].sum(axis=1).T
