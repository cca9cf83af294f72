"""The clock that DHA runs on: by default, a smooth fit to the marginal cumulative hazard."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from scipy.interpolate import PPoly

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.cohort import Cohort
from pycox_dha._maths.cohort_hazard import constant_hazard, fit_hazard
from pycox_dha._maths.intervals import with_exact_times

KINDS = ("marginal", "linear")

# The marginal clock runs this many times faster than the cumulative hazard. The softplus then
# works where it is close to exp, so that risk factors multiply, and turns linear only far above.
_PACE = 30.0
_MOST_JUMPS = 48
_GAP = 2e-6  # in the net's time, between the nodes of a jump: eight steps of single precision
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
    knots, readings : shape (k,)
        The clock has these `readings` at the `knots`, and is a monotone cubic between them.
    slopes : shape (2, k - 1)
        Its slope at the start and at the end of each cell between knots.
    jumps : shape (j,)
        The readings at which the cohort's hazard jumps, so that a subject's may: the 48 that
        matter most. They cut the clock into stretches, each of which includes its end.
    turns
        The few readings at which an integral over time must be cut, as the speed has changed.
    grid
        The `nodes`, less those that the jumps add.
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
    readings: np.ndarray
    slopes: np.ndarray
    jumps: np.ndarray
    turns: np.ndarray
    grid: np.ndarray
    ties: np.ndarray
    median: float
    rate: float
    shares: np.ndarray
    index: np.ndarray
    tail: float = 1.0

    @classmethod
    def fit(cls, outcome: Outcome, kind: str, n_causes: int) -> TimeScale:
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
        ties, noise = None, 1.0
        if outcome.upper is not None:
            # Times that stand in for intervals come from a smooth fit, with no chance clusters.
            noise = max(1 - outcome.is_interval.sum() / np.count_nonzero(outcome.events), 0.04)
            earliest = float(np.float32(earliest / 500))  # events at 0 were there from the start
            outcome, ties = with_exact_times(outcome, origin + earliest * (follow_up - origin))
            ties = _fraction(ties, origin, follow_up)
        stops = _fraction(outcome.durations, origin, follow_up)
        stops[stops == 0] = earliest
        starts = None if outcome.entry is None else _fraction(outcome.entry, origin, follow_up)
        cohort = Cohort(Outcome(stops, outcome.events, starts, weights), ties)
        pace = _PACE if kind == "marginal" else 1
        hazard = fit_hazard(cohort, noise) if kind == "marginal" else constant_hazard(cohort)
        knots = hazard.knots
        readings = pace * np.append(0, np.cumsum(hazard.rates * np.diff(knots)))
        median = float(np.interp(cohort.quantiles(0.5), knots, readings))
        counts = np.bincount(outcome.events, weights, n_causes + 1)[1:] + 0.01
        return cls(
            kind,
            origin,
            follow_up,
            earliest,
            knots,
            readings,
            pace * hazard.ends,
            _main_jumps(readings, hazard.gains, median),
            readings[hazard.turns],
            _even_grid(kind, readings[-1], median),
            cohort.ties,
            median,
            cohort.rate / (follow_up - origin),
            counts / counts.sum(),
            _default_index(outcome, origin, follow_up),
            _tail(knots, readings, cohort.ties),
        )

    def with_nodes(self, nodes: np.ndarray) -> TimeScale:
        """Return the same clock, with these `nodes` besides its ends and those of its jumps."""
        end = self.readings[-1]
        return replace(self, grid=np.union1d(np.clip(nodes, 0, end), [0, end]))

    def with_spikes(self, spans: np.ndarray) -> TimeScale:
        """Return the same clock, with jumps at both ends of the first `spans`, (k, 2), that fit."""
        jumps = self.jumps
        for span in spans:
            known = np.r_[0, jumps, self.readings[-1]][:, None]
            margin = 3 * (_after(span, self.median) - span)
            new = span[(np.abs(span - known) > margin).all(axis=0)]
            if len(jumps) + len(new) <= _MOST_JUMPS and np.ptp(span) > margin[1]:
                jumps = np.union1d(jumps, new)
        return replace(self, jumps=jumps)

    def clock(self, times: np.ndarray) -> np.ndarray:
        """Return the clock at `times`. It stands still before `origin`."""
        return self._clock(_fraction(times, self.origin, self.follow_up))

    def speed(self, times: np.ndarray) -> np.ndarray:
        """Return the derivative of the clock, always positive, and from the left at a jump."""
        fraction = _fraction(times, self.origin, self.follow_up)
        before = np.minimum(fraction, 1) * (1 - 2**-52)
        speed = self._spline(before, 1) / (self.follow_up - self.origin)
        return speed if self.tail == 1 else np.where(fraction > 1, self.tail * speed, speed)

    def time(self, clock: np.ndarray) -> np.ndarray:
        """Invert `clock` within the follow-up."""
        fraction = np.interp(clock, self.readings, self.knots)
        cell = np.searchsorted(self.readings, clock).clip(1, len(self.knots) - 1)
        low, high = self.knots[cell - 1], self.knots[cell]
        for _ in range(40):  # about 4, unless the clock nearly stops
            slope = self._spline(np.minimum(fraction, high * (1 - 2**-52)), 1)
            before = fraction
            fraction = (fraction - (self._spline(fraction) - clock) / slope).clip(low, high)
            if not (np.abs(fraction - before) > 1e-9 * (high - low) + 1e-15).any():
                break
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
        return 0 * stop if outcome.entry is None else self.clock(outcome.entry), stop, width, speed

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
        """The clock readings at which predictions evaluate the net.

        Each jump has a pair: its own reading, which ends a stretch, and one just after.
        """
        return np.unique(np.concatenate([self.grid, self.jumps, _after(self.jumps, self.median)]))

    @cached_property
    def net_jumps(self) -> np.ndarray:
        """The `jumps` in the net's time, midway between their nodes, clear of rounding."""
        return self.net_time(self.jumps) + _GAP / 2

    @cached_property
    def breaks(self) -> np.ndarray:
        """Times from 0 to `follow_up` between which every predicted curve is nearly a cubic."""
        grid = max(self.grid, _even_grid(self.kind, self.readings[-1], self.median), key=len)
        return np.unique(np.append(0, self.time(np.append(grid, self.turns))))

    @cached_property
    def _spline(self) -> PPoly:
        widths, (first, last) = np.diff(self.knots), self.slopes
        secants = np.diff(self.readings) / widths
        excess = (first + last - 2 * secants) / widths
        terms = [excess / widths, (secants - first) / widths - excess, first, self.readings[:-1]]
        return PPoly(np.stack(terms), self.knots)

    def _clock(self, fraction: np.ndarray) -> np.ndarray:
        within = np.minimum(fraction, 1)
        return self._spline(within) + (fraction - within) * (self.tail * self._spline(1.0, 1))


def _even_grid(kind: str, end: float, median: float) -> np.ndarray:
    """Return clock readings from 0 to `end` that are evenly spaced to the net."""
    if kind == "linear":
        return np.linspace(0, end, 513)
    squashed = np.linspace(0, end / (end + median), 49)
    return np.append(median * squashed[:-1] / (1 - squashed[:-1]), end)


def _after(clock: np.ndarray, median: float) -> np.ndarray:
    """Return the readings that come `_GAP` later in the net's time."""
    return clock + _GAP * (clock + median) ** 2 / (5 * median)


def _main_jumps(readings: np.ndarray, gains: np.ndarray, median: float) -> np.ndarray:
    """Return the `readings` with the largest `gains`, which keeps both of a spike's or neither."""
    least = np.sort(gains)[-_MOST_JUMPS - 1] if len(gains) > _MOST_JUMPS else 0
    jumps = readings[gains > least]
    # A stretch too short for its two nodes holds no hazard to speak of, and joins the next.
    jumps = jumps[jumps > _after(_after(np.append(0, jumps)[:-1], median), median)]
    return jumps[_after(_after(jumps, median), median) < readings[-1]]


def _fraction(times: np.ndarray, origin: float, follow_up: float) -> np.ndarray:
    # Single precision merges times that differ only by rounding, such as 0.3 and 0.1 + 0.2.
    fraction = np.clip((times - origin) / (follow_up - origin), 0, 1e30)
    return fraction.astype(np.float32).astype(float)


def _tail(knots: np.ndarray, readings: np.ndarray, ties: np.ndarray) -> float:
    """Return 1, or if follow-up ends on a spike, the cohort's usual hazard over the spike's.

    A spike is over twice the median hazard of the last quarter, or of three recording intervals.
    The usual hazard is the mean over the last half or over all the follow-up, whichever is lower.
    """
    rates = np.diff(readings) / np.diff(knots)
    last_interval = np.ptp(ties[:, -1]) if ties.size and ties[1, -1] == 1 else 0
    recent = 1 - np.clip(3 * last_interval, 0.25, 1) * np.linspace(0.01, 0.99, 49)
    median = np.median(rates[np.searchsorted(knots[1:-1], recent)])
    if rates[-1] <= 2 * median:
        return 1.0
    mean = min(2 * (readings[-1] - np.interp(0.5, knots, readings)), readings[-1])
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
