"""Weights that let the rows under observation stand for all, and each row's influence on them."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._scoring._censoring import Censoring

_MOSTLY = 0.9  # of the rows that reach a horizon: if so many are censored there, they all count


class Estimate(NamedTuple):
    """A value, and each row's influence on it.

    Attributes
    ----------
    value
    influence : shape (n,), or 0
        The derivative of the value by the log of each row's weight. It sums to 0, and the squares
        of its sums over subjects add up to the variance.
    n_distances
        For a distance from 0, the number of directions in which noise can add to it.
    """

    value: float
    influence: np.ndarray | float = 0.0
    n_distances: int = 0


UNKNOWN = Estimate(np.nan)


class Counts(NamedTuple):
    """The rows behind a number: scored, with the event, followed to the horizon, and left out."""

    n: int
    events: int
    at_risk: float
    excluded: int


class Study:
    """Who is at risk at each time of an event, and for how many others each row stands there.

    That number, a(t), is the censoring model's at the nearest knot, so sums over risk sets take
    one pass over a table of knots and rows.

    Attributes
    ----------
    units : shape (n,)
        Rows that are not independent share a number.
    times : shape (m,)
        The distinct times of events.
    relative : shape (K, n)
        a at each knot.
    knots : shape (m,)
        The knot that holds at each of `times`.
    own : shape (n,)
        a at a row's own event, and 0 without one.
    slots : shape (n,)
        The position of that event in `times`.
    """

    def __init__(self, outcome: Outcome, censoring: Censoring, units: np.ndarray) -> None:
        self.outcome, self.censoring, self.units = outcome, censoring, units
        self.is_event, rows = outcome.events > 0, np.arange(len(outcome))
        self.times = np.unique(outcome.durations[self.is_event] if self.is_event.any() else 0.0)
        relative = censoring.relative()
        self.relative = np.broadcast_to(relative, (len(relative), len(rows)))
        self.knots = censoring.progress.nearest(self.times)
        self._bounds = np.searchsorted(self.knots, np.arange(len(relative) + 1))
        stops = np.searchsorted(self.times, outcome.durations, "right")
        ends = [(1, stops)]
        if outcome.entry is not None:
            starts = np.searchsorted(self.times, outcome.entry, "right") * (outcome.entry > 0)
            ends.append((-1, starts))
        # A row is at risk up to its exit, less up to its entry: for whole knots, and part of one.
        self._parts, whole = [], np.zeros(self.relative.shape, np.int8)
        for sign, end in ends:
            slots = (end - 1).clip(0)
            knots = self.knots[slots]
            self._parts.append((slots, sign * (end > 0) * self.relative[knots, rows]))
            whole += np.int8(sign) * (np.arange(len(relative))[:, None] < knots) * (end > 0)
        self._whole = whole * relative
        self.slots, self.own = self._parts[0][0], self._parts[0][1] * self.is_event

    def at_risk(self, mass: np.ndarray) -> np.ndarray:
        """Sum ``a * mass`` over the rows at risk at each of `times`, shape (m,)."""
        leaving = sum(np.bincount(s, a * mass, len(self.times)) for s, a in self._parts)
        later = np.append(np.cumsum(np.flip(leaving))[::-1], 0)
        return later[:-1] + (self._whole @ mass - later[self._bounds[1:]])[self.knots]

    def while_at_risk(self, values: np.ndarray) -> np.ndarray:
        """Sum ``a * values`` over the `times` at which each row is at risk, shape (n,)."""
        earlier = np.append(0, values.cumsum())
        within = earlier[1:] - earlier[self._bounds[self.knots]]
        totals = np.trim_zeros(np.diff(earlier[self._bounds]), "b")  # none after a horizon
        whole = totals @ self._whole[: len(totals)]
        return whole + sum(a * within[slots] for slots, a in self._parts)


class Cohort:
    """The product-limit weights of a `Study` in which each row has some `mass`, shape (n,).

    With R(s) the sum of ``a * mass`` at risk at s, and D(s) that of the events there,

        S(t) = prod over s <= t of (1 - D(s) / R(s)).

    An event at s weighs ``a * mass * S(s-) / R(s)``, and the rows that outlive t share S(t) in
    proportion to ``a * mass``. So the weights sum to 1 at every horizon. Where a is 1 they are
    ``1 / (n G(s-))`` and ``1 / (n G(t))``, for Kaplan-Meier's chance G of being uncensored. An
    event that ties with a censoring came first, or it would not have been seen.

    Unless it is `with_influence`, values are estimated alone, and influences are NaN.

    Attributes
    ----------
    scale : shape (m,)
        ``S(s-) / R(s)``.
    ended : shape (n,)
        The weight of each row's event, or 0.
    """

    def __init__(self, study: Study, mass: np.ndarray, with_influence: bool = True) -> None:
        self.study, self.mass, self._with_influence = study, mass, with_influence
        events = np.bincount(study.slots, study.own * mass, len(study.times))
        at_risk = np.where(events > 0, study.at_risk(mass), np.inf)
        staying = 1 - events / at_risk
        staying[staying < 1e-9] = 0
        self._survival = np.append(1, staying.cumprod())
        self._per_row = 1 / at_risk
        self._per_stayer = 1 / np.where(staying, at_risk * staying, np.inf)
        self.scale = self._survival[:-1] / at_risk
        self.ended = study.own * mass * self.scale[study.slots]

    def survival(self, times: np.ndarray | float) -> np.ndarray:
        """Return S."""
        return self._survival[np.searchsorted(self.study.times, times, "right")]

    def outliving(self, time: float) -> np.ndarray:
        """Return each row's share of S(time), shape (n,). All are 0 if no row is left.

        A row censored at `time` is known to be event-free there. Kaplan-Meier's weights leave it
        out, as R's do, unless nearly all follow-up ends then.
        """
        outcome, censoring = self.study.outcome, self.study.censoring
        mass = self.mass
        if outcome.entry is not None:
            mass = mass * ((outcome.entry < time) | (outcome.entry == 0))
        shares = mass * (outcome.durations > time)
        tied = mass * ((outcome.durations == time) & ~self.study.is_event)
        is_plain = censoring.observed is None and censoring.ends is None
        if not is_plain or tied.sum() * (1 - _MOSTLY) > shares.sum() * _MOSTLY:
            shares = (shares + tied) * censoring.relative(time)
        return shares / (shares.sum() or 1)

    def indirect(
        self,
        at_events: np.ndarray,
        times: np.ndarray | float = 0.0,
        at_times: np.ndarray | float = 0.0,
    ) -> np.ndarray:
        """Return each row's influence on a value by way of S and R, shape (n,).

        `at_events`, shape (n,), is the value's derivative by the log of `scale` at each row's
        event, and `at_times` that by the log of S at `times`.
        """
        if not self._with_influence:
            return np.full(len(self.mass), np.nan)
        study, m = self.study, len(self.study.times)
        own = np.bincount(study.slots, at_events, m)
        passed = np.searchsorted(study.times, np.atleast_1d(times), "right")
        steps = np.bincount(passed, np.atleast_1d(at_times), m + 1)
        steps[:m] += own
        later = np.cumsum(steps[::-1])[::-1][1:]
        staying = later * self._per_stayer
        total = study.while_at_risk(staying - (own + later) * self._per_row)
        return self.mass * (total - study.own * staying[study.slots])


class Sample:
    """The outcomes of a `Cohort` at one horizon, for one cause. An infinite `time` is no horizon.

    Attributes
    ----------
    is_case : shape (n,)
        Whether the cause struck by the horizon.
    n_excluded
        The rows that could not have been followed so long, and have no mass.
    """

    def __init__(self, cohort: Cohort, time: float, cause: int | None, n_excluded: int = 0) -> None:
        self.cohort, self.time, self.cause, self.n_excluded = cohort, time, cause, n_excluded
        self.study, self.outcome, self.mass = cohort.study, cohort.study.outcome, cohort.mass
        self.has_ended = self.study.is_event & (self.outcome.durations <= time)
        self.is_case = self.has_ended & (cause is None or self.outcome.events == cause)

    def within(self, rows: np.ndarray) -> Sample:
        """Return the sample of the flagged `rows`, with its own product-limit estimate."""
        return Sample(Cohort(self.study, self.mass * rows), self.time, self.cause, self.n_excluded)

    @cached_property
    def shares(self) -> np.ndarray:
        """`Cohort.outliving` at the horizon."""
        return self.cohort.outliving(self.time)

    @cached_property
    def is_known(self) -> bool:
        """Whether some row is left to stand for those that are still free of any event."""
        return bool(self.shares.any() or not self.cohort.survival(self.time))

    @cached_property
    def weights(self) -> np.ndarray:
        """Each row's weight, shape (n,). They sum to 1."""
        return self.cohort.ended * self.has_ended + self.cohort.survival(self.time) * self.shares

    @cached_property
    def observed(self) -> Estimate:
        """The Aalen-Johansen risk of the cause, which with one cause is 1 minus Kaplan-Meier."""
        return self.mean(self.is_case)

    @cached_property
    def counts(self) -> Counts:
        """The rows behind any estimate from this sample."""
        return self.count(self.mass > 0)

    def count(self, rows: np.ndarray) -> Counts:
        """Count among the flagged `rows`."""
        rows = rows & (self.mass > 0)
        n, events, left = (
            int(np.count_nonzero(rows & f)) for f in (rows, self.is_case, self._reached)
        )
        return Counts(n, events, left if self.time < np.inf else np.nan, self.n_excluded)

    @cached_property
    def _reached(self) -> np.ndarray:
        entry, exits = self.outcome.entry_or_zero, self.outcome.durations
        return ((entry < self.time) | (entry == 0)) & (exits >= self.time) & ~self.has_ended

    @cached_property
    def support(self) -> float:
        """The effective number of subjects among the cases or among the others, if fewer."""
        if self.time == np.inf:
            return self.effective(self.mass * self.is_case)
        cases = self.weights * self.is_case
        return self.is_known * min(self.effective(cases), self.effective(self.weights - cases))

    def effective(self, weights: np.ndarray) -> float:
        """Return Kish's effective number of subjects, for `weights` of shape (n,)."""
        totals = np.bincount(self.study.units, weights)
        return float(totals.sum() ** 2 / (totals @ totals)) if totals.any() else 0.0

    def influence(self, slopes: np.ndarray) -> np.ndarray:
        """Return each row's influence on a value with these derivatives by `weights`: (n,)."""
        direct = self.weights * slopes
        at_events = direct * self.has_ended
        at_horizon = direct.sum() - at_events.sum()
        indirect = self.cohort.indirect(at_events, self.time, at_horizon)
        return direct - at_horizon * self.shares + indirect

    def mean(self, values: np.ndarray) -> Estimate:
        """Estimate the mean of `values`, shape (n,), which depend on the outcome at the horizon."""
        if not self.is_known:
            return UNKNOWN
        value = float(self.weights @ values)
        return Estimate(value, self.influence(values - value))

    @cached_property
    def population(self) -> np.ndarray:
        """Each row's share of everyone at the start. Delayed entry has hidden some of them."""
        return self.mass / self.mass.sum() if self.outcome.entry is None else self.weights

    def baseline_mean(self, values: np.ndarray) -> Estimate:
        """Estimate the mean of `values`, shape (n,), which are known for censored rows too."""
        if self.outcome.entry is not None:
            return self.mean(values)
        value = float(self.population @ values)
        return Estimate(value, self.population * (values - value))
