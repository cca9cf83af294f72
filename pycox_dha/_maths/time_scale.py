"""The clock that DHA runs on: by default, a smooth fit to the marginal cumulative hazard."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.interpolate import CubicHermiteSpline, PchipInterpolator
from scipy.special import xlogy

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.intervals import with_exact_times
from pycox_dha._maths.risk_sets import RiskSets

KINDS = ("marginal", "linear")

# The marginal clock runs this many times faster than the cumulative hazard. The softplus then
# works where it is close to exp, so that risk factors multiply, and turns linear only far above.
_PACE = 30.0
_CANDIDATES = 32  # knots at event quantiles, and as many evenly spaced
_KNOT_DEVIANCE = 12.0  # what a knot must add to twice the log-likelihood to be kept
_MIN_EVENTS = 10  # what a stretch needs to have a higher hazard than its neighbour
_INDEX_SIZE = 512


@dataclass(frozen=True)
class TimeScale:
    """An increasing map from time to a clock, on which the net's softplus is the hazard.

    Attributes
    ----------
    kind
        "marginal", or "linear" for plain time in units of the mean time to an event.
    origin, follow_up
        The first entry and the last exit. `knots` and `ties` are fractions of that span.
    earliest
        The fraction that stands for a duration recorded as 0.
    knots, levels : shape (k,)
        The clock reads `levels` at `knots`, and is a monotone cubic between them.
    ties : shape (2, m)
        Start and end of each recording interval whose end many events share.
    median
        The clock at the median event.
    rate
        Events per unit of exposure, in the user's time unit.
    shares : shape (n_causes,)
        Each cause's share of the events.
    index : shape (t,)
        The default times for predictions.
    tail
        The clock's speed past the follow-up, over its speed at the end.
    """

    kind: str
    origin: float
    follow_up: float
    earliest: float
    knots: np.ndarray
    levels: np.ndarray
    ties: np.ndarray
    median: float
    rate: float
    shares: np.ndarray
    index: np.ndarray
    tail: float = 1.0

    @classmethod
    def fit(cls, outcome: Outcome, kind: str, n_causes: int) -> "TimeScale":
        """Estimate the scale from a validated outcome, allowing for entry and weights."""
        weights = outcome.weights_or_one
        if not weights.all():
            outcome, weights = outcome.take(weights > 0), weights[weights > 0]
        weights = weights / weights.mean()
        origin = 0.0 if outcome.entry is None else float(outcome.entry.min())
        follow_up = float(outcome.exits.max())
        if follow_up <= origin:
            raise ValueError("Every duration is 0, so there is no follow-up to learn from.")
        shortest = min(
            t[t > origin].min(initial=follow_up) for t in (outcome.durations, outcome.exits)
        )
        earliest = float(np.float32(_fraction(shortest, origin, follow_up) / 2))
        ties, deviance = None, _KNOT_DEVIANCE
        if outcome.upper is not None:
            # Times that stand in for intervals come from a smooth fit, with no chance clusters.
            deviance *= max(1 - outcome.is_interval.sum() / np.count_nonzero(outcome.events), 0.04)
            earliest = float(np.float32(earliest / 500))  # events at 0 were there from the start
            outcome, ties = with_exact_times(outcome, origin + earliest * (follow_up - origin))
            ties = _fraction(ties, origin, follow_up)
        stops = _fraction(outcome.durations, origin, follow_up)
        stops[stops == 0] = earliest
        starts = None if outcome.entry is None else _fraction(outcome.entry, origin, follow_up)
        marginal = _Marginal(Outcome(stops, outcome.events, starts, weights), ties)
        if kind == "marginal":
            knots, levels = marginal.cumulative_hazard(deviance)
            levels = _PACE * levels
        else:
            knots, levels = np.array([0.0, 1.0]), np.array([0.0, marginal.rate])
        counts = np.bincount(outcome.events, weights, n_causes + 1)[1:] + 0.01
        return cls(
            kind,
            origin,
            follow_up,
            earliest,
            knots,
            levels,
            marginal.ties,
            float(np.interp(marginal.quantiles(0.5), knots, levels)),
            marginal.rate / (follow_up - origin),
            counts / counts.sum(),
            _default_index(outcome, origin, follow_up),
            _tail(knots, levels, marginal.ties),
        )

    def clock(self, times: np.ndarray) -> np.ndarray:
        """Return the clock at `times`. It stands still before `origin`."""
        return self._clock(_fraction(times, self.origin, self.follow_up))

    def speed(self, times: np.ndarray) -> np.ndarray:
        """Return the derivative of the clock, always positive."""
        fraction = _fraction(times, self.origin, self.follow_up)
        speed = self._spline(np.minimum(fraction, 1), 1) / (self.follow_up - self.origin)
        return speed if self.tail == 1 else np.where(fraction > 1, self.tail * speed, speed)

    def time(self, clock: np.ndarray) -> np.ndarray:
        """Invert `clock` within the follow-up."""
        fraction = np.interp(clock, self.levels, self.knots)
        segment = np.searchsorted(self.levels, clock).clip(1, len(self.knots) - 1)
        for _ in range(8):
            fraction -= (self._spline(fraction) - clock) / self._spline(fraction, 1)
            fraction = fraction.clip(self.knots[segment - 1], self.knots[segment])
        return self.origin + fraction * (self.follow_up - self.origin)

    def intervals(self, outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
        """Return the bounds of each row's event, or twice its time if that is exact or censored.

        An event at a tied time lies in that time's recording interval. A duration of 0 closes a
        short first interval.
        """
        span, exits = self.follow_up - self.origin, outcome.exits
        opens = closes = np.where(exits > 0, exits, self.origin + self.earliest * span)
        if self.ties.size:
            last = _fraction(closes, self.origin, self.follow_up)
            low, high = self.ties[:, np.searchsorted(self.ties[1, :-1], last * (1 - 2e-7))]
            tied = (outcome.events > 0) & (np.abs(last - high) <= 2e-7 * high)
            opens = np.where(tied, self.origin + low * span, closes)
        # (0, t] leaves out the events at 0.
        first = self.origin + self.earliest * span * (self.earliest in self.ties[1, :1])
        lower = np.where(closes > first, np.maximum(outcome.durations, first), outcome.durations)
        return np.where(outcome.is_interval, lower, opens), closes

    def spans(self, outcome: Outcome) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's ``(start, stop, width, speed)`` on the clock.

        The row is event-free over ``(start, stop]``, and any event lies in the next `width`.
        `speed` is the clock's mean speed there.
        """
        opens, closes = self.intervals(outcome)
        opens = np.maximum(opens, outcome.entry_or_zero)
        stop, speed = self.clock(opens), self.speed(closes)
        width = self.clock(closes) - stop
        np.divide(width, closes - opens, out=speed, where=width > 0)
        return self.clock(outcome.entry_or_zero), stop, width, speed

    def net_time(self, clock: Any) -> Any:
        """Return what the net sees of the clock, for an array or a tensor.

        The marginal clock is squashed to about [-2, 2] with the median event at 0, whatever the
        share of rows that have an event.
        """
        if self.kind == "linear":
            return clock
        return 2.5 - (5 * self.median) / (clock + self.median)

    @cached_property
    def offsets(self) -> np.ndarray:
        """What to add to each cause's net output, so that 0 gives the marginal hazard."""
        if self.kind == "linear":
            return np.zeros_like(self.shares)
        return np.log(np.expm1(self.shares / _PACE))

    @cached_property
    def nodes(self) -> np.ndarray:
        """The clock readings at which predictions evaluate the net, evenly spaced to the net."""
        end = self.levels[-1]
        if self.kind == "linear":
            return np.linspace(0, end, 513)
        squashed = np.linspace(0, end / (end + self.median), 49)
        return np.append(self.median * squashed[:-1] / (1 - squashed[:-1]), end)

    @cached_property
    def breaks(self) -> np.ndarray:
        """Times from 0 to `follow_up` between which every predicted curve is smooth."""
        return np.unique(np.append(0, self.time(np.append(self.nodes, self.levels))))

    @cached_property
    def _spline(self) -> CubicHermiteSpline:
        secants = np.diff(self.levels) / np.diff(self.knots)
        slopes = PchipInterpolator(self.knots, self.levels)(self.knots, 1)
        # With these end slopes and this cap, the derivative stays above a third of the secant's.
        slopes[1:-1] = np.minimum(slopes[1:-1], 2 * np.minimum(secants[:-1], secants[1:]))
        slopes[[0, -1]] = secants[[0, -1]]
        return CubicHermiteSpline(self.knots, self.levels, slopes)

    def _clock(self, fraction: np.ndarray) -> np.ndarray:
        within = np.minimum(fraction, 1)
        return self._spline(within) + (fraction - within) * (self.tail * self._spline(1.0, 1))


def _fraction(times: np.ndarray, origin: float, follow_up: float) -> np.ndarray:
    # Single precision merges times that differ only by rounding, such as 0.3 and 0.1 + 0.2.
    fraction = np.clip((times - origin) / (follow_up - origin), 0, 1e30)
    return fraction.astype(np.float32).astype(float)


def _tail(knots: np.ndarray, levels: np.ndarray, ties: np.ndarray) -> float:
    """Return 1, or if follow-up ends on a spike, the cohort's usual hazard over the spike's.

    A spike is over twice the median hazard of the last quarter, or of three recording intervals.
    The usual hazard is the mean over the last half or over all the follow-up, whichever is lower.
    """
    rates = np.diff(levels) / np.diff(knots)
    last_interval = np.ptp(ties[:, -1]) if ties.size and ties[1, -1] == 1 else 0
    recent = 1 - np.clip(3 * last_interval, 0.25, 1) * np.linspace(0.01, 0.99, 49)
    median = np.median(rates[np.searchsorted(knots[1:-1], recent)])
    if rates[-1] <= 2 * median:
        return 1.0
    mean = min(2 * (levels[-1] - np.interp(0.5, knots, levels)), levels[-1])
    return float(min(max(mean, median) / rates[-1], 1))


def _default_index(outcome: Outcome, origin: float, follow_up: float) -> np.ndarray:
    observed = np.unique(outcome.durations)
    if len(observed) > _INDEX_SIZE:
        events = np.sort(outcome.durations[outcome.events > 0])
        observed = events[np.linspace(0, len(events) - 1, _INDEX_SIZE).astype(int)]
    # Step curves tie at 1 before the first time above 0, which would cost concordance.
    first = observed[observed > origin].min(initial=follow_up) - origin
    early = origin + first * 4.0 ** -np.arange(1, 6)
    return np.unique(np.r_[0, early, observed, np.linspace(origin, follow_up, 65)])


class _Marginal:
    """Events and exposure of the whole cohort, on time scaled to (0, 1].

    `ties` are the recording intervals, if their events have been placed inside them already.
    """

    def __init__(self, outcome: Outcome, ties: np.ndarray | None = None) -> None:
        risk_sets = RiskSets(outcome)
        self.times = risk_sets.times
        self.events = risk_sets.events(outcome.weights_or_one)
        at_risk = risk_sets.at_risk(outcome.weights_or_one)
        jumps = np.log1p(self.events / np.maximum(at_risk - self.events, 0.5))  # of -log KM
        tied = (risk_sets.events(np.ones(len(outcome))) > 1) & (jumps > jumps.sum() / 1000)
        tied &= ties is None
        starts, ends = np.append(0, self.times[:-1])[tied], self.times[tied]
        self.ties = np.stack([starts, ends]) if ties is None else ties
        # Tied events leave, on average, this far before the end of their recording interval.
        # With that much less exposure, events over exposure equals the jump in -log KM.
        self._unexposed = np.zeros_like(self.times)
        share = 1 - 1 / jumps[tied] + 1 / np.expm1(jumps[tied])
        self._unexposed[tied] = self.events[tied] * (ends - starts) * share
        self._outcome = outcome
        self.rate = float(self.events.sum() / self._totals(np.array([0.0, 1.0]))[1][0])

    def quantiles(self, q: Any) -> np.ndarray:
        """Return the event times at the quantiles `q`."""
        running = self.events.cumsum()
        return self.times[np.searchsorted(running, q * running[-1] * (1 - 1e-12))]

    def cumulative_hazard(self, deviance: float) -> tuple[np.ndarray, np.ndarray]:
        """Return knots that each add `deviance`, and a piecewise-exponential fit at them."""
        passed = np.append(0, self.events.cumsum())[np.searchsorted(self.times, self.ties, "right")]
        heavy = passed[1] - passed[0] >= max(self.events.sum() / 50, _MIN_EVENTS) * (1 - 1e-9)
        fixed = np.append(self.ties[:, heavy], [0, 1])
        even = np.arange(1, _CANDIDATES) / _CANDIDATES
        tails = 0.5 ** np.arange(6, 10)
        # Knots are observed times, so that none splits a recording interval.
        spaced = self.times[np.searchsorted(self.times[:-1], even)]
        knots = np.unique(np.r_[fixed, spaced, self.quantiles(np.r_[tails, even, 1 - tails])])
        events, exposure = self._totals(knots)
        removable = ~np.isin(knots[1:-1], fixed)
        while removable.any():
            fit = xlogy(events, events / exposure)
            pair_events, pair_exposure = events[:-1] + events[1:], exposure[:-1] + exposure[1:]
            gain = 2 * (fit[:-1] + fit[1:] - xlogy(pair_events, pair_events / pair_exposure))
            # A few events close together are chance, however narrow their stretch.
            riskier = np.where(np.diff(events / exposure) > 0, events[1:], events[:-1])
            gain = np.where(riskier < _MIN_EVENTS, deviance * gain / (1 + np.abs(gain)), gain)
            weakest = np.where(removable, gain, np.inf).argmin()
            if gain[weakest] > deviance:
                break
            events[weakest + 1], exposure[weakest + 1] = (
                pair_events[weakest],
                pair_exposure[weakest],
            )
            events, exposure, removable = (
                np.delete(a, weakest) for a in (events, exposure, removable)
            )
            knots = np.delete(knots, weakest + 1)
        # A stretch without events is given half of one, to keep the hazard positive.
        rates = np.where(events > 0, events / exposure, 0.5 / (exposure + 0.5 / self.rate))
        return knots, np.append(0, np.cumsum(rates * np.diff(knots)))

    def _totals(self, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the events and the exposure between consecutive knots."""
        stops, starts, weights = self._outcome.durations, self._outcome.entry, self._outcome.weights
        size = len(knots) - 1

        def segment(times: np.ndarray) -> np.ndarray:
            return np.searchsorted(knots[1:-1], times)

        def exposure_until(times: np.ndarray) -> np.ndarray:
            where = segment(times)
            leaving = np.bincount(where, weights, size)
            partial = np.bincount(where, weights * (times - knots[where]), size)
            return partial + (leaving[::-1].cumsum()[::-1] - leaving) * np.diff(knots)

        exposure = exposure_until(stops) - (0 if starts is None else exposure_until(starts))
        exposure -= np.bincount(segment(self.times), self._unexposed, size)
        events = np.bincount(segment(self.times), self.events, size)
        return events, np.maximum(exposure, 1e-3 * np.diff(knots))
