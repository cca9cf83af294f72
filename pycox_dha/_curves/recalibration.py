"""A few factors on any model's hazards, fitted to another cohort."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import exprel

from pycox_dha._curves.errors import Error, Errors
from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.query import Source, log_free
from pycox_dha._curves.steps import StepCurves
from pycox_dha._data.outcome import Outcome, Positions
from pycox_dha._maths.breslow import Baseline

AnyCurves = HazardCurves | StepCurves

_KNOTS, _BINS = (0.05, 0.25, 0.5, 0.75, 0.95), 24  # quantiles of the event times
_INTERCEPT, _SLOPE, _WAVE = 3.0, 0.5, 0.5  # prior deviations
_LEAST_SLOPE = 0.05  # so that the order of the risks is kept
_SCORE_LIMITS = (1e-12, 1e12)
_NUDGE = 1e-3  # of a standard error, by which derivatives are taken


@dataclass(frozen=True, eq=False)
class Recalibration:
    """``hazard_k(x, t) exp(a_k(t) + b_k s_k(x, t))``.

    ``s`` is the log of the model's own hazard around that time, less its mean, so ``1 + b`` is a
    calibration slope. Both ``a`` and ``s`` are linear between the knots, and flat outside them.

    Attributes
    ----------
    knots : shape (m,)
    centre : shape (m, n_causes)
    coefficients : shape (n_causes, m + 1)
        ``a`` at each knot, and then ``b``.
    roots : shape (n_causes, m + 1, m + 1)
        Each row is one independent error of them.
    """

    knots: np.ndarray
    centre: np.ndarray
    coefficients: np.ndarray
    roots: np.ndarray

    @classmethod
    def fit(cls, source: Source[Any], outcome: Outcome) -> Self:
        """Maximise the likelihood of the rows' `outcome`, within the model's follow-up.

        An event lies after the cohort's previous time, which suits coarse and fine times alike.
        Weak priors keep the shape in time, and the slope, near the model's own if events are few.
        """
        exits, is_event = outcome.exits, outcome.events > 0
        distinct = np.unique(exits)
        previous = np.append(-1, distinct)[np.searchsorted(distinct, exits)]
        opens = np.where(is_event & ~outcome.is_interval, previous, outcome.durations)
        at = (np.maximum(opens, outcome.entry_or_zero) + exits) / 2
        knots = np.unique(np.quantile(at[is_event], _KNOTS, method="inverted_cdf"))
        edges = np.quantile(exits[is_event], np.arange(1, _BINS) / _BINS, method="inverted_cdf")
        edges = np.r_[-1, np.unique(edges), exits.max()]
        entry = np.where(outcome.entry_or_zero > 0, outcome.entry_or_zero, -1)
        shape = source.n_causes, len(outcome)
        free, inside, scores = (
            np.empty((*size, *shape)) for size in ([len(edges) - 1], [], [len(knots)])
        )
        events = outcome.events.copy()
        for rows, curves in source.chunks(8 * len(edges) * source.n_causes):
            times = np.vstack([edges[:, None].clip(max=opens[rows]), exits[rows]])
            times = np.maximum(times, entry[rows]).clip(max=curves.follow_up)
            steps = np.diff(_own_hazards(curves, times), axis=0).transpose(0, 2, 1)
            free[..., rows], inside[:, rows] = steps[:-1], steps[-1]
            scores[..., rows] = _scores(curves, knots).transpose(0, 2, 1)
            events[rows] *= (exits[rows] <= curves.follow_up) & (exits[rows] >= curves.origin)
        weights = outcome.weights_or_one / outcome.weights_or_one.mean()
        if not weights[events > 0].any():
            raise ValueError("No event lies within the model's follow-up. Check the unit of time.")
        centre = np.average(scores, axis=2, weights=weights * (events > 0))
        # A bin's factor is that of its middle, and the last one's that of its events.
        middles = (edges[:-1].clip(0) + edges[1:]) / 2
        middles[-1] = np.median(at[is_event & (exits >= edges[-2])])
        hats = _hats(knots, middles), _hats(knots, at)
        found = _solve(free, inside, scores - centre[..., None], events, *hats, weights, outcome)
        return cls(knots, centre, *found)

    def __call__(self, curves: AnyCurves) -> AnyCurves:
        """Return the `curves` with these factors."""
        by_time, slope = self.coefficients[:, :-1], self.coefficients[:, -1]
        by_row = slope * (_scores(curves, self.knots) - self.centre[:, None])
        if isinstance(curves, HazardCurves):
            hats = _hats(self.knots, curves.scale.time(curves.scale.nodes))
            factors = np.exp(np.tensordot(hats, by_row + by_time.T[:, None], 1))
            return HazardCurves(curves.scale, curves.rates * factors)
        old = curves.baseline
        steps = np.diff(old.cumulative, prepend=0)
        middles = old.times - np.diff(old.times, prepend=0) / 2
        steps *= np.exp(np.interp(middles, self.knots, by_time[0]))
        return StepCurves(
            Baseline(old.times, steps.cumsum()), old.log_risk(curves.scores) + by_row[0, :, 0]
        )

    def applied(self, source: Source[Any]) -> Source[Any]:
        """Return a `source` with these factors, and with their errors beside its own."""
        originals = WeakKeyDictionary[AnyCurves, AnyCurves]()

        def chunks(row_size: int) -> Iterator[tuple[Positions, AnyCurves]]:
            for rows, old in source.chunks(row_size):
                originals[new := self(old)] = old
                yield rows, new

        if (own := source.errors) is None:
            return replace(source, chunks=chunks)

        def errors(rows: Positions, new: AnyCurves) -> Errors:
            return _RecalibratedErrors(self, own(rows, originals[new]), originals[new], new)

        return replace(source, chunks=chunks, errors=errors)


class _RecalibratedErrors:
    """The model's own relative errors, times any slope above 1, and those of the factors."""

    def __init__(self, step: Recalibration, own: Errors, old: AnyCurves, new: AnyCurves) -> None:
        self._step, self._own, self._old, self._new, self.peers = step, own, old, new, own.peers
        self._slope = 1 + step.coefficients[:, -1].max(initial=0)

    def variance(
        self, times: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        ratio, moves = self._changes(times, start, cause)
        return ratio**2 * self._own.variance(times, start, cause) + np.square(moves).sum(axis=0)

    def variance_over_time(
        self, times: np.ndarray, weights: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        ratio, moves = self._changes(times, start, cause)
        own = self._own.variance_over_time(times, weights * ratio, start, cause)
        return own + np.square((weights * moves).sum(axis=1)).sum(axis=0)

    def over_rows(
        self, times: np.ndarray, weights: np.ndarray, cause: int | None, specific: bool
    ) -> Error:
        ratio, moves = self._changes(times, None, cause, specific)
        own = self._own.over_rows(times, weights * ratio, cause, specific)
        return own + Error({id(self._step): np.vecdot(moves, weights).T})

    def _changes(
        self, times: np.ndarray, start: np.ndarray | None, cause: int | None, specific: bool = False
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return what multiplies the model's errors, (T, n), and the factors' errors, (k, T, n)."""

        def read(curves: AnyCurves) -> np.ndarray:
            if specific and cause is not None:
                return _own_hazards(curves, times)[..., cause - 1]
            return log_free(curves, times, start, cause)

        old, new, moves = read(self._old), read(self._new), []
        for k, row in np.ndindex(self._step.roots.shape[:2]):
            coefficients = self._step.coefficients.copy()
            coefficients[k] += _NUDGE * self._step.roots[k, row]
            moves.append(read(replace(self._step, coefficients=coefficients)(self._old)) - new)
        ratio = np.divide(new, old, out=np.ones_like(new), where=old > 0)
        return self._slope * ratio, np.array(moves) / _NUDGE


def _solve(
    free: np.ndarray,
    inside: np.ndarray,
    scores: np.ndarray,
    events: np.ndarray,
    by_bin: np.ndarray,
    by_row: np.ndarray,
    weights: np.ndarray,
    outcome: Outcome,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the coefficients and the roots of their sandwich variance, by Newton's method.

    `free` (bins, causes, n) is each row's hazard while event-free, and `inside` (causes, n) that of
    its event's interval, of which it is expected to have passed ``1 / h - 1 / (exp(h) - 1)``.
    """
    n_causes, m = len(inside), by_bin.shape[1]
    prior = np.diag(np.append(np.full(m, _WAVE**2), _SLOPE**2))
    prior[:m, :m] += _INTERCEPT**2
    precision, coefficients = np.linalg.inv(prior), np.zeros((n_causes, m + 1))
    roots, subjects = np.empty((n_causes, m + 1, m + 1)), outcome.subjects
    at_exit = np.einsum("nm,mkn->kn", by_row, scores)
    for _ in range(100):
        last = inside * np.exp(coefficients[:, -1:] * at_exit + coefficients[:, :-1] @ by_row.T)
        whole = last.sum(axis=0).clip(1e-6)
        last *= (1 - np.exp(-whole) / exprel(-whole)) / whole
        largest = 0.0
        for k, own in enumerate(coefficients):
            terms, score = np.c_[by_row, at_exit[k]], by_bin @ scores[:, k]
            expected = weights * free[:, k] * np.exp((by_bin @ own[:m])[:, None] + own[m] * score)
            scored = expected * score
            parts = (weights * ((events == k + 1) - last[k]))[:, None] * terms
            parts -= np.c_[expected.T @ by_bin, scored.sum(axis=0)]
            mixed = scored.sum(axis=1) @ by_bin
            information = (terms.T * (weights * last[k])) @ terms
            information[:m] += np.c_[(by_bin.T * expected.sum(axis=1)) @ by_bin, mixed]
            information[m] += np.append(mixed, np.vdot(scored, score))
            inverse = np.linalg.inv(information + precision)
            step = inverse @ (parts.sum(axis=0) - precision @ own)
            excess = min(own[m] + step[m] + 1 - _LEAST_SLOPE, 0)
            step -= inverse[m] * excess / inverse[m, m]
            size = np.abs(step[:m]).max() + abs(step[m]) * at_exit[k].std()
            own += step / max(size, 1)
            largest = max(largest, size)
            if subjects is not None:
                parts = np.column_stack([np.bincount(subjects, column) for column in parts.T])
            roots[k] = np.linalg.cholesky(parts.T @ parts + precision).T @ inverse
        if largest < 1e-6:
            break
    return coefficients, roots


def _hats(knots: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return each knot's share in the value at each of `times`, shape (times, knots)."""
    return np.column_stack([np.interp(times, knots, unit) for unit in np.eye(len(knots))])


def _own_hazards(curves: AnyCurves, times: np.ndarray) -> np.ndarray:
    """Return each cause's cumulative hazard, which is 0 before time 0, shape (T, n, n_causes)."""
    if isinstance(curves, StepCurves):
        return curves.cumulative_hazard(times, None)[..., None]
    return curves.expected_events(times.clip(0), None, np.zeros(curves.rates.shape[2], bool))[0]


def _scores(curves: AnyCurves, knots: np.ndarray) -> np.ndarray:
    """Return the log of the hazard between each knot's neighbours, shape (m, n, n_causes)."""
    if isinstance(curves, StepCurves):
        return np.tile(np.log(curves.risk.clip(*_SCORE_LIMITS))[:, None], (len(knots), 1, 1))
    hazards = _own_hazards(curves, np.r_[0, knots, knots[-1]][:, None])
    return np.log((hazards[2:] - hazards[:-2]).clip(*_SCORE_LIMITS))
