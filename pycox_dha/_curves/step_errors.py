"""The errors of a Cox model's curves: those of its coefficients, its link and its baseline."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pycox_dha._curves.errors import Error
from pycox_dha._curves.steps import StepCurves
from pycox_dha._maths.chunks import chunks
from pycox_dha._maths.spread import Spread

_LARGEST = 1e150  # a standard error whose square is finite
_UNKNOWN = 50.0  # a hazard that stands for any risk at all


class _Parts(NamedTuple):
    """The baseline's hazard over windows of shape (T, n), and the parts of its error.

    `shared` (T, n, p) follows the coefficients. `lasting` (T, n, 2) has the stratum's drift, and
    the hazard that is left out past its follow-up. `variance` is that of the steps themselves.
    """

    hazard: np.ndarray
    shared: np.ndarray
    lasting: np.ndarray
    variance: np.ndarray


class StepErrors:
    """The `Errors` of one stratum's `StepCurves`, as `Spread` defines them.

    Without weights, clusters or a link that is Tsiatis's variance of ``G = r H``::

        r² (sum(dH² / events) + d' V d),   d = sum((x - mean x at risk) dH)

    Parameters
    ----------
    spread
        That of the stratum, from `Spread.within`.
    covariates : shape (n, p)
    stratum
        Names the variables of this baseline.
    unknown : shape (n, q), optional
        Further errors of each row's log risk.
    """

    peers = np.inf

    def __init__(
        self,
        curves: StepCurves,
        spread: Spread,
        covariates: np.ndarray,
        stratum: int = 0,
        unknown: np.ndarray | None = None,
    ) -> None:
        self.curves, self.stratum, baseline = curves, stratum, curves.baseline
        # A link that is flat somewhere makes the rows there no better known.
        steepness = baseline.slope(curves.scores).clip(1)[:, None]
        self.rows = steepness * (covariates - spread.centre) @ spread.root
        bends = baseline.bend_errors(curves.scores)
        self.others = bends if unknown is None else np.hstack([bends, unknown])

        self.cumulative = np.append(0, baseline.cumulative.clip(max=_LARGEST**0.8))
        self.starts, self.edges = spread.starts, self.cumulative[spread.starts]
        self.rates = np.column_stack([spread.means @ spread.root, spread.drift])
        growth = self.rates * np.diff(self.edges, append=self.cumulative[-1])[:, None]
        self.before = growth.cumsum(axis=0) - growth
        dependence = np.repeat(spread.dependence, np.diff(self.starts, append=len(baseline.times)))
        self.steps = np.diff(self.cumulative)
        self.per_event = self.steps * dependence * baseline.noise
        self.variances = np.append(0, np.cumsum(self.steps * self.per_event))

    def variance(
        self, times: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        """Return the variance of each cumulative hazard, shape (T, n).

        Where a window holds no event, it is the square of the hazard that one would have added.
        """
        return self._variance(times, start, lambda parts, _: parts)

    def variance_over_time(
        self, times: np.ndarray, weights: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        """Return that of each row's ``sum(weights G)`` over ascending `times`, shape (1, n)."""

        def summed(parts: _Parts, rows: slice) -> _Parts:
            own = _columns(weights, rows)
            later = own[::-1].cumsum(axis=0)[::-1]  # a step counts at every time that follows it
            values = (
                own * parts.hazard,
                own[..., None] * parts.shared,
                own[..., None] * parts.lasting,
                later**2 * np.diff(parts.variance, axis=0, prepend=0),
            )
            return _Parts(*(value.sum(axis=0, keepdims=True) for value in values))

        return self._variance(times, start, summed)

    def over_rows(
        self, times: np.ndarray, weights: np.ndarray, cause: int | None, specific: bool
    ) -> Error:
        """Return the error of ``sum(weights G)`` over the rows at each of `times`, shape (T, 1)."""
        hazard, shared, lasting, variance = (part[:, 0] for part in self._parts(times, None))
        weights = weights * self.curves.risk
        total, distinct = weights.sum(axis=1, keepdims=True), np.unique(variance[variance > 0])
        steps = (variance[:, None] >= distinct) * np.sqrt(np.diff(distinct, prepend=0))
        return Error(
            {
                "coefficients": hazard[:, None] * (weights @ self.rows) - total * shared,
                "log risks": hazard[:, None] * (weights @ self.others),
                ("baseline", self.stratum): total * np.hstack([lasting, steps]),
            }
        )

    def _variance(
        self,
        times: np.ndarray,
        start: np.ndarray | None,
        combine: Callable[[_Parts, slice], _Parts],
    ) -> np.ndarray:
        pieces = []
        for rows in chunks(max(len(self.rows), 1), len(times) * self.rates.shape[1]):
            end, begin = _columns(times, rows), None if start is None else _columns(start, rows)
            hazard, shared, lasting, variance = combine(self._parts(end, begin), rows)
            moves, others = hazard[..., None] * self.rows[rows] - shared, self.others[rows]
            variance = variance + np.vecdot(moves, moves) + np.vecdot(lasting, lasting)
            variance += hazard**2 * np.vecdot(others, others)
            with np.errstate(over="ignore"):
                deviation = self.curves.risk[rows] * np.sqrt(variance)
                if not hazard.all():
                    empty = np.fmin(deviation + self._one_event(begin, rows), _UNKNOWN)
                    is_open = end[-len(hazard) :] > (0 if begin is None else begin)
                    deviation = np.where(hazard > 0, deviation, empty * is_open)
            pieces.append(deviation.clip(max=_LARGEST) ** 2)
        return np.hstack(pieces)

    def _one_event(self, start: np.ndarray | None, rows: slice) -> np.ndarray:
        """Return the hazard that the first event after `start` adds, or else the last, (1, n)."""
        events, own = np.flatnonzero(self.steps), np.hstack([self.rows[rows], self.others[rows]])
        if not len(events):
            return np.full((1, len(own)), _UNKNOWN)
        since = np.zeros((1, 1)) if start is None else start
        following = np.searchsorted(self.curves.baseline.times[events], since, "right")
        doubt = np.exp(np.linalg.norm(own, axis=1).clip(max=100))  # of the row's own risk
        return self.per_event[events.take(following, mode="clip")] * self.curves.risk[rows] * doubt

    def _parts(self, times: np.ndarray, start: np.ndarray | None) -> _Parts:
        end, begin = self.curves.passed(times, start)
        variance, hazard = (v[end] - v[begin] for v in (self.variances, self.cumulative))
        moved, follow_up = self._integral(end) - self._integral(begin), self.curves.follow_up
        # The curves are flat past the follow-up, where the truth may go on at its mean rate.
        beyond = times - (follow_up if start is None else np.maximum(start, follow_up))
        missed = self.cumulative[-1] * beyond.clip(0, 1e6 * follow_up) / follow_up
        return _Parts(hazard, moved[..., :-1], np.dstack([moved[..., -1], missed]), variance)

    def _integral(self, passed: np.ndarray) -> np.ndarray:
        """Sum `rates` times the baseline's steps over so many of them, shape (T, n, p + 1)."""
        period = np.searchsorted(self.starts, passed, "right") - 1
        within = self.cumulative[passed] - self.edges[period]
        return self.before[period] + within[..., None] * self.rates[period]


def _columns(values: np.ndarray, rows: slice) -> np.ndarray:
    return values[:, rows] if values.shape[1] > 1 else values
