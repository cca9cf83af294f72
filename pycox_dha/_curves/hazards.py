"""Every DHA prediction, as a view of one hazard."""

from functools import cached_property
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array
from scipy.special import exprel

from pycox_dha._curves.discount import Discount
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.likelihood import event_density
from pycox_dha._maths.time_scale import TimeScale


class HazardCurves:
    """Hazards that are linear on the clock between its nodes, and constant after the last.

    Integrals of such a hazard are exact and never fall, and a value depends on no other time.
    Shapes are as in `Curves`.

    Parameters
    ----------
    scale
        The clock.
    rates : shape (nodes, n, n_causes)
        The hazard per unit of the clock, at ``scale.nodes``.
    """

    rule = "Each subject's hazard is held at its value there, less any spike that all share."

    def __init__(self, scale: TimeScale, rates: np.ndarray) -> None:
        self.scale, self.rates = scale, rates
        self.origin, self.follow_up = scale.origin, scale.follow_up
        self._total = rates[..., 0] if rates.shape[2] == 1 else _over_causes(rates)
        self._steps = np.diff(scale.nodes)

    def hazard(self, times: np.ndarray) -> np.ndarray:
        """Return each cause's hazard per unit of time, shape (T, n, n_causes)."""
        cell, part, _ = self._locate(times)
        part = part[..., None]
        rate = (1 - part) * _rows(self.rates, cell) + part * _rows(self.rates, cell + 1)
        return rate * self.scale.speed(times)[..., None]

    def cumulative_hazard(self, times: np.ndarray, start: np.ndarray | None = None) -> np.ndarray:
        """Return the hazard of any cause integrated from `start`, shape (T, n).

        After the part ``p`` of a cell of length ``s``, between rates ``a`` and ``b``, it has grown
        by ``s (a (1 - (1 - p)**2) + b p**2) / 2``.
        """
        cell, part, beyond = self._locate(times)
        half = self._steps[cell] / 2
        # Each factor rises with `part` in floating point too, which keeps the sum monotone.
        early, late = half * (1 - (1 - part) ** 2), half * part**2 + beyond
        if times.shape[1] == 1:
            # The same sum in one pass and with no temporaries, when subjects share their times.
            factors = np.hstack([early, late, np.ones_like(late)]).ravel()
            rows = (cell + np.array([0, 1, len(self._total)])).ravel()
            shape = (len(cell), len(self._stacked))
            result = (
                csr_array((factors, rows, np.arange(0, len(rows) + 1, 3)), shape) @ self._stacked
            )
        else:
            result = early * _rows(self._total, cell) + late * _rows(self._total, cell + 1)
            result += _rows(self._cumulative, cell)
        if start is not None:
            result -= self.cumulative_hazard(start)
            np.maximum(result, 0, out=result)
        return result

    def expected_events(
        self, times: np.ndarray, start: np.ndarray | None, terminal: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count each cause's events from `start`, until one of the `terminal` causes occurs.

        A cell with hazard ``h``, of which the share ``e`` is terminal, adds
        ``share exp(-ended) (1 - exp(-e h)) / e``. With every cause terminal, the counts are
        cumulative incidences.

        Returns
        -------
        counts : shape (T, n, n_causes)
        ended : shape (T, n)
            The cumulative hazard of the terminal causes.
        """
        edges = self._cumulative
        if start is not None:
            edges = np.maximum(edges - self.cumulative_hazard(start), 0)
        shares = self._shares
        ending = _over_causes(shares, terminal)
        whole = np.diff(edges, axis=0)
        ended = _running(ending[:-1] * whole)

        def events(before: np.ndarray, share: np.ndarray, hazard: np.ndarray) -> np.ndarray:
            return (np.exp(-before) * hazard * exprel(-share * hazard))[..., None]

        counts = _running(shares[:-1] * events(ended[:-1], ending[:-1], whole))
        cell, _, beyond = self._locate(times)
        cell = cell + (beyond > 0)
        rest = np.maximum(self.cumulative_hazard(times, start) - _rows(edges, cell), 0)
        before, share = _rows(ended, cell), _rows(ending, cell)
        counts = _rows(counts, cell) + _rows(shares, cell) * events(before, share, rest)
        return counts, before + share * rest

    def incidence(self, times: np.ndarray, start: np.ndarray | None) -> np.ndarray:
        """Return the chance of each cause from `start`, shape (T, n, n_causes)."""
        return self.expected_events(times, start, np.ones(self.rates.shape[2], bool))[0]

    def recorded_events(
        self, times: np.ndarray, start: np.ndarray | None, terminal: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return `expected_events`, less the repeats that a coarse record cannot show.

        A subject has at most one event on record in each of the scale's tied intervals.
        """
        counts, ended = self.expected_events(times, start, terminal)
        scale = self.scale
        if terminal.all() or not scale.ties.size:
            return counts, ended
        opens, closes = scale.origin + scale.ties[..., None] * (scale.follow_up - scale.origin)

        def repeats(low: np.ndarray, high: np.ndarray) -> np.ndarray:
            if start is not None:
                low, high = np.maximum(low, start), np.maximum(high, start)
            first, last = (self.expected_events(t, start, terminal) for t in (low, high))
            hazard = self.cumulative_hazard(high) - self.cumulative_hazard(low) - last[1] + first[1]
            return (last[0] - first[0]) * (1 - exprel(-hazard))[..., None] * ~terminal

        current = np.searchsorted(closes[:-1, 0], times)
        low, high = opens[current, 0], closes[current, 0]
        earlier = _rows(_running(repeats(opens, closes)), current)
        return counts - earlier - repeats(low, times.clip(low, high)), ended

    def log_likelihood(self, outcome: Outcome) -> np.ndarray:
        """Return ``log(event_density) - H(entry, lower)`` of each subject, shape (1, n).

        An interval that the user gave counts with its chance, and a tied time with its density.
        """
        opens, closes = (times[None] for times in self.scale.intervals(outcome))
        rows, cause, wide = np.arange(len(outcome)), outcome.events - 1, (opens < closes)[0]
        density, survived = self.hazard(closes)[0, rows, cause], self.cumulative_hazard(opens)
        if wide.any():
            ends = self.cumulative_hazard(closes)
            edges = np.vstack([self._cumulative, ends]).clip(survived, ends)[:, wide]
            slices, shares = np.diff(edges, axis=0).T, self._shares[:, rows[wide], cause[wide]].T
            widths = np.where(outcome.is_interval, 1, (closes - opens)[0])[wide]
            density[wide] = np.maximum(event_density(shares * slices, slices) / widths, 1e-300)
        if outcome.entry is not None:
            survived -= self.cumulative_hazard(outcome.entry[None])
        return np.log(density) * (outcome.events > 0) - survived

    def quantile(self, q: np.ndarray, start: np.ndarray | None) -> np.ndarray:
        """Return how long after `start` the risk reaches each `q`, (Q, 1), as shape (Q, n).

        Within a cell, the part ``p`` passed solves ``a p + (b - a) p**2 / 2 = area``.
        """
        goal = -np.log1p(-q) + np.zeros(self._total.shape[1])
        if start is not None:
            goal = goal + self.cumulative_hazard(start)
        cell = np.stack([(self._cumulative[1:-1] < row).sum(axis=0) for row in goal])
        low, high, step = _rows(self._total, cell), _rows(self._total, cell + 1), self._steps[cell]
        area = np.minimum((goal - _rows(self._cumulative, cell)) / step, (low + high) / 2)
        part = 2 * area / (low + np.sqrt(np.maximum(low**2 + 2 * (high - low) * area, 0)))
        times = self.scale.time(self.scale.nodes[cell] + part * step)
        times = np.where(goal <= self._cumulative[-1], times, np.inf)
        return times if start is None else np.maximum(times - start, 0)

    def restricted_mean(
        self,
        end: np.ndarray,
        start: np.ndarray | None,
        discount: Discount,
        cause: int | None = None,
    ) -> np.ndarray:
        """Return the mean time from `start` to `end` with no event of this `cause`: (1, n)."""
        begin = np.zeros((1, 1)) if start is None else start
        doublings = np.log2(max(1.0, end.max() / self.scale.follow_up))
        later = self.scale.follow_up * 2 ** (np.arange(1, 8 * doublings + 2) / 8)
        edges = np.append(self.scale.breaks, later)[:, None].clip(begin, end)
        edges = discount.worth(edges - begin)
        middle, half = (edges[1:] + edges[:-1]) / 2, np.diff(edges, axis=0) / 2
        mean = np.zeros((1, self._total.shape[1]))
        for node in np.polynomial.legendre.leggauss(2)[0]:
            times = begin + discount.ahead(middle + node * half)
            if cause is None:
                free = np.exp(-self.cumulative_hazard(times, start))
            else:
                free = 1 - self.incidence(times, start)[..., cause - 1]
            mean += (half * free).sum(axis=0)
        return mean

    @property
    def _cumulative(self) -> np.ndarray:
        return self._stacked[len(self._total) :]

    @cached_property
    def _shares(self) -> np.ndarray:
        """Each cause's share of the hazard in each cell. The last lies past the follow-up."""
        sums = np.concatenate([self.rates[:-1] + self.rates[1:], self.rates[-1:]])
        return sums / _over_causes(sums)[..., None]

    @cached_property
    def _stacked(self) -> np.ndarray:
        """The total rates at the nodes, and below them their integrals up to each node."""
        stacked, half = np.empty((2, *self._total.shape)), self._steps[:, None] / 2
        total, sums = stacked
        np.multiply(self._total[1:], half, out=total[1:])
        np.multiply(self._total[:-1], half, out=sums[1:])
        sums[1:] += total[1:]
        total[:], sums[0] = self._total, 0
        _accumulate(sums)
        return stacked.reshape(2 * len(total), -1)

    def _locate(self, times: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each time's cell, the part of it passed, and the clock past the last node."""
        nodes, clock = self.scale.nodes, self.scale.clock(times)
        cell = np.searchsorted(nodes[1:-1], clock, side="right")
        part = ((clock - nodes[cell]) / self._steps[cell]).clip(0, 1)
        return cell, part, np.maximum(clock - nodes[-1], 0)


def _over_causes(values: np.ndarray, chosen: np.ndarray | None = None) -> np.ndarray:
    """Sum the last axis where `chosen`. NumPy's own sum is ten times as slow on so short a one."""
    causes = range(values.shape[-1]) if chosen is None else np.flatnonzero(chosen)
    return sum((values[..., k] for k in causes), np.zeros(values.shape[:-1]))


def _rows(table: np.ndarray, cell: np.ndarray) -> np.ndarray:
    """Copy the rows `cell`, shape (T, 1) or (T, n), from a table of shape (nodes, n, ...)."""
    if cell.shape[1] == 1:
        return table.take(cell[:, 0], axis=0)
    return table[cell, np.arange(table.shape[1])]


def _running(steps: np.ndarray) -> np.ndarray:
    """Return the running sums down the first axis, from 0."""
    return _accumulate(np.concatenate([np.zeros((1, *steps.shape[1:])), steps]))


def _accumulate(values: np.ndarray) -> np.ndarray:
    """Sum down the first axis, in place. On long rows, row by row is faster than cumsum."""
    if values[0].size < 200:
        return values.cumsum(axis=0, out=values)
    for before, after in pairwise(values):
        after += before
    return values
