"""The cohort's hazard: smooth, but for the steps and spikes that the data show."""

from typing import NamedTuple

import numpy as np

from pycox_dha._maths import cells
from pycox_dha._maths.cohort import Cohort
from pycox_dha._maths.smooth_rates import Rates, fit_rates

_JUMP_DEVIANCE = 16.0  # what a step or spike must add to twice the log-likelihood
_OWN_LEVEL = 0.05  # a tie with this share of the events follows Kaplan-Meier


class CohortHazard(NamedTuple):
    """A hazard that is quadratic between `knots`, shape (k + 1,).

    Attributes
    ----------
    rates : shape (k,)
        Its mean in each cell.
    ends : shape (2, k)
        Its value at each cell's start and end.
    gains : shape (k + 1,)
        What the jump at each knot adds to twice the log-likelihood, or 0 if there is none.
    turns : shape (k + 1,)
        Whether it has changed much by each knot: a few, which include every jump.
    """

    knots: np.ndarray
    rates: np.ndarray
    ends: np.ndarray
    gains: np.ndarray
    turns: np.ndarray


def constant_hazard(cohort: Cohort) -> CohortHazard:
    """Return the hazard that is the cohort's events over its exposure."""
    rates = np.array([cohort.rate])
    return CohortHazard(np.arange(2.0), rates, np.stack([rates] * 2), np.zeros(2), np.ones(2, bool))


def fit_hazard(cohort: Cohort, noise: float = 1.0) -> CohortHazard:
    """Fit the hazard of a `cohort` whose counts have the share `noise` of Poisson's variance."""
    if cohort.events[-1] < cells.MIN_EVENTS * (1 - 1e-9):
        return constant_hazard(cohort)
    spikes, worth = cells.spikes(cohort), cohort.worth / noise
    ties = np.hstack([spikes, cells.heavy_ties(cohort, 0.02)])
    knots = cells.fine_knots(cohort, ties)
    if len(knots) == 2:
        return constant_hazard(cohort)
    spiked = np.searchsorted(knots, spikes[0])
    knots, edges, stretch = _with_steps(cohort, knots, spiked, set(ties.ravel()))
    events, exposure = cohort.between(knots)
    # A stretch without events is given half of one, to keep the hazard positive.
    stretch[spiked] = len(edges) + 1
    count, time = (np.bincount(stretch, a)[stretch] for a in (events, exposure))
    padded = events + (count == 0) * 0.5 * exposure / (time + 0.5 / cohort.rate)

    cell, at = np.arange(len(events))[:, None], _mean_log(knots)
    columns = np.hstack([cell >= edges, cell == spiked])
    # Times that stand in for intervals show the steps of their own fit, and few of the hazard's.
    needed = _JUMP_DEVIANCE * np.repeat([noise**-2, 1 / noise], [len(edges), len(spiked)])
    fit = fit_rates(worth * padded, worth * exposure, at, columns, needed)
    rates = np.maximum(np.exp(fit.smooth + fit.steps), 0.01 / cohort.exposure[-1])
    # Where nobody is at risk, nothing else holds the curve down.
    rates = np.minimum(rates, np.where(events > 0, np.inf, 3 / np.diff(knots)))
    own = np.searchsorted(knots, cells.heavy_ties(cohort, _OWN_LEVEL)[0])
    rates[own] = events[own] / exposure[own]

    gains, turns = np.zeros(len(knots)), np.zeros(len(knots), bool)
    places = np.concatenate([edges, spiked, spiked + 1])
    np.maximum.at(gains, places, np.append(fit.gains, fit.gains[len(edges) :]))
    gains[[0, -1]], turns[places], turns[[0, -1]] = 0, True, True
    return CohortHazard(knots, rates, _ends(knots, at, fit, rates, gains > 0), gains, turns)


def _with_steps(
    cohort: Cohort, knots: np.ndarray, spiked: np.ndarray, fixed: set[float]
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Find the possible steps beneath the `spiked` cells, and move a knot to where each is.

    Returns the knots, the cells that start a step, and each cell's stretch between steps.
    """
    knots, usual = knots.copy(), np.delete(np.arange(len(knots) - 1), spiked)
    events, exposure = (cohort.worth * a[usual] for a in cohort.between(knots))
    edges = usual[cells.step_edges(events, exposure)]
    stretch = np.searchsorted(edges, np.arange(len(knots) - 1), "right")
    rates = (np.bincount(stretch[usual], events) + 0.5) / np.bincount(stretch[usual], exposure)
    for edge, before, after in zip(edges, rates, rates[1:], strict=False):
        if knots[edge] not in fixed:
            knots[edge] = cells.sharpest(cohort, knots[edge - 1], knots[edge + 1], before, after)
    return knots, edges, stretch


def _mean_log(knots: np.ndarray) -> np.ndarray:
    """Return each cell's mean log time, where a Weibull hazard is close to its mean in the cell."""
    growth = np.diff(knots[1:]) / knots[1:-1]
    return np.log(knots[1:]) - 1 + np.append(0, np.log1p(growth) / growth)


def _ends(
    knots: np.ndarray, at: np.ndarray, fit: Rates, rates: np.ndarray, jumps: np.ndarray
) -> np.ndarray:
    """Return the hazard at both ends of each cell, equal across any knot but the `jumps`."""
    smooth = np.log(rates) - fit.steps
    onward = smooth[-1] - at[-1] * (fit.smooth[-1] - fit.smooth[-2]) / (at[-1] - at[-2])
    shared = np.interp(np.log(knots[1:]), np.append(at, 0), np.append(smooth, onward))
    # Ends of at most twice a cell's mean keep the quadratic between them positive.
    closes = np.exp(np.minimum(shared + fit.steps, np.log(2 * rates)))
    opens = np.exp(np.minimum(shared[:-1] + fit.steps[1:], np.log(2 * rates[1:])))
    joined = ~jumps[1:-1]
    closes[:-1][joined] = opens[joined] = np.minimum(closes[:-1], opens)[joined]
    # The first cell is a straight line, as log time has no start.
    first = max(2 * rates[0] - closes[0], rates[0] / 10)
    return np.maximum([np.append(first, opens), closes], 1e-9 * rates)
