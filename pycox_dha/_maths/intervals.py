"""Times that stand in for interval-censored ones, so that the clock can be fitted to them."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from pycox_dha._data.outcome import Outcome

_MOST_ROWS = 10_000
_SMOOTHING = 2.0  # precision of the step in log hazard from one stretch to the next
_GOLDEN = (5**0.5 - 1) / 2


def with_exact_times(outcome: Outcome) -> Outcome:
    """Place each event inside its interval, as the cohort's own hazard would.

    Event i goes where it has used the share ``frac(i * golden ratio)`` of its interval's chance,
    which spreads similar intervals' events evenly and needs no seed.
    """
    order = np.lexsort((outcome.events, outcome.exits, outcome.durations))
    rows = order[outcome.is_interval[order]]
    knots, levels = _cumulative_hazard(outcome, order[:: 1 + len(order) // _MOST_ROWS])
    lower, upper = outcome.durations[rows], outcome.exits[rows]
    low, high = np.interp([lower, upper], knots, levels)
    shares = (0.5 + _GOLDEN * np.arange(len(rows))) % 1
    durations = outcome.durations.copy()
    times = np.interp(low - np.log1p(shares * np.expm1(low - high)), levels, knots)
    durations[rows] = times.clip(lower + 1e-6 * (upper - lower), upper)
    return replace(outcome, durations=durations, upper=None)


def _cumulative_hazard(outcome: Outcome, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return knots, and a piecewise-exponential fit to the `rows` of `outcome` at them.

    With ``r`` the rate in each stretch, it maximises ``sum(w log(1 - exp(-H(lower, upper))))`` over
    intervals, plus ``events @ log(r) - exposure @ r``, less a penalty on the steps of ``log(r)``.
    """
    origin, end, outcome = outcome.entry_or_zero.min(), outcome.exits.max(), outcome.take(rows)
    bounds = np.r_[outcome.durations, outcome.exits]
    visits = np.quantile(bounds[bounds > origin], np.linspace(0, 1, 25)[1:], method="lower")
    knots = np.union1d(visits, np.linspace(origin, end, 9))
    weights, wide = outcome.weights_or_one / outcome.weights_or_one.mean(), outcome.is_interval

    def overlap(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.diff(knots.clip(low[:, None], high[:, None])) / (end - origin)

    exposure = weights @ overlap(outcome.entry_or_zero, outcome.durations)
    inside, counted = overlap(outcome.durations[wide], outcome.exits[wide]), weights[wide]
    exact = weights * (outcome.events > 0) * ~wide
    events = np.bincount(np.searchsorted(knots[1:-1], outcome.durations), exact, len(exposure))
    known = events + counted @ (inside / inside.sum(axis=1, keepdims=True))
    unit = 1 / np.sqrt(known + 2 * _SMOOTHING)  # about each log rate's standard error
    start = np.log((known.sum() + 0.5) / (exposure.sum() + counted @ inside.sum(axis=1) / 2))

    def loss(point: np.ndarray) -> tuple[float, np.ndarray]:
        logs = start + (unit * point).clip(-30, 30)
        rates, steps = np.exp(logs), np.diff(logs)
        chance = -np.expm1(-(inside @ rates))
        value = exposure @ rates - events @ logs - counted @ np.log(chance)
        slope = rates * (exposure - (counted * (1 / chance - 1)) @ inside) - events
        slope -= _SMOOTHING * np.diff(steps, prepend=0, append=0)
        return value + _SMOOTHING * steps @ steps / 2, unit * slope

    best = minimize(loss, np.zeros(len(unit)), jac=True, method="L-BFGS-B", tol=1e-8).x
    rates = np.exp(start + (unit * best).clip(-30, 30))
    return knots, np.append(0, np.cumsum(rates * np.diff(knots) / (end - origin)))
