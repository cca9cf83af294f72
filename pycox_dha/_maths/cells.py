"""The cells of time in which the cohort's hazard is measured, and where it might jump."""

import math

import numpy as np
from scipy.special import xlogy

from pycox_dha._maths.cohort import Cohort

MIN_EVENTS = 10  # what a stretch needs to have a higher hazard than its neighbour
_CANDIDATES = 32  # knots at event quantiles, and as many evenly spaced
_DEVIANCE = 12.0  # what a possible step or spike adds to twice the log-likelihood
_MOST_SPIKES = 128


def heavy_ties(cohort: Cohort, share: float) -> np.ndarray:
    """Return the ties that hold this `share` of the events, and `MIN_EVENTS`, shape (2, m)."""
    least = max(cohort.events[-1] * share, MIN_EVENTS) * (1 - 1e-9)
    return cohort.ties[:, cohort.between(cohort.ties)[0][0] >= least]


def spikes(cohort: Cohort) -> np.ndarray:
    """Return the ties whose hazard stands out above that of the times around, shape (2, m)."""
    ties, times = heavy_ties(cohort, 0), cohort.times
    if not ties.size:
        return ties
    near = times.take(np.searchsorted(times, ties) + np.array([[-6], [6]]), mode="clip")
    events, exposure = cohort.between(np.stack([near[0], *ties, near[1]]))
    events, exposure = (np.stack([a[1], a[0] + a[2], a.sum(axis=0)]) for a in (events, exposure))
    gain = 2 * cohort.worth * (np.array([1, 1, -1]) @ xlogy(events, events / exposure))
    gain *= events[0] * exposure[1] > 1.2 * events[1] * exposure[0]
    best = np.argsort(-gain, kind="stable")[:_MOST_SPIKES]
    return ties[:, np.sort(best[gain[best] > _DEVIANCE])]


def fine_knots(cohort: Cohort, ties: np.ndarray) -> np.ndarray:
    """Return knots from 0 to 1 that follow both the events and time. Each of `ties` is a cell."""
    even, tails = np.arange(1, _CANDIDATES) / _CANDIDATES, 0.5 ** np.arange(4.5, 9.5, 0.5)
    tails = tails[tails * cohort.events[-1] >= 2]  # one event's own cell is as narrow as chance
    # Knots are observed times, so that none splits a recording interval.
    spaced = cohort.times[np.searchsorted(cohort.times[:-1], even)]
    knots = np.concatenate(
        [spaced, cohort.quantiles(np.concatenate([tails, even, 1 - tails[3::2]]))]
    )
    inside = ((ties[0, :, None] < knots) & (knots < ties[1, :, None])).any(axis=0)
    return np.unique(np.concatenate([[0, 1], ties.ravel(), knots[~inside]]))


def step_edges(events: np.ndarray, exposure: np.ndarray) -> np.ndarray:
    """Return the cells that start a new piece of a piecewise-constant hazard, the first aside.

    The most alike neighbours are merged until each edge adds `_DEVIANCE`.
    """

    def fit(count: float, time: float) -> float:
        return count * math.log(count / time) if count > 0 else 0.0

    def gain(edge: int) -> float:
        (a, s), (b, t) = cells[edge : edge + 2]
        deviance = 2 * (fit(a, s) + fit(b, t) - fit(a + b, s + t))
        # A few events close together are chance, however narrow their stretch.
        few = (b if b * s > a * t else a) < MIN_EVENTS
        return _DEVIANCE * deviance / (1 + abs(deviance)) if few else deviance

    cells = list(zip(events.tolist(), exposure.tolist(), strict=True))
    edges, gains = list(range(1, len(cells))), [gain(i) for i in range(len(cells) - 1)]
    while gains and (least := min(gains)) <= _DEVIANCE:
        i = gains.index(least)
        (a, s), (b, t) = cells[i : i + 2]
        cells[i : i + 2] = [(a + b, s + t)]
        del edges[i], gains[i]
        for j in range(max(i - 1, 0), min(i + 1, len(gains))):
            gains[j] = gain(j)
    return np.array(edges, int)


def sharpest(cohort: Cohort, low: float, high: float, before: float, after: float) -> float:
    """Return the likeliest time inside ``(low, high)`` for the rate to go from `before` to `after`.

    It maximises ``events(t) log(before / after) - exposure(t) (before - after)``.
    """
    inside = slice(cohort.times.searchsorted(low, "right"), cohort.times.searchsorted(high))
    fit = cohort.events[inside] * math.log(before / after)
    return float(cohort.times[inside][(fit - cohort.exposure[inside] * (before - after)).argmax()])
