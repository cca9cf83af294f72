"""Times that stand in for interval-censored ones, so that the clock can be fitted to them."""

from dataclasses import replace

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.smooth_rates import TILT, bend_basis

_MOST_ROWS = 10_000
GOLDEN = (5**0.5 - 1) / 2  # its multiples, modulo 1, spread evenly


def with_exact_times(outcome: Outcome, earliest: float) -> tuple[Outcome, np.ndarray]:
    """Place each event inside its interval, as the cohort's own hazard would.

    Event i goes where it has used the share ``frac(i * golden ratio)`` of its interval's chance,
    which spreads similar intervals' events evenly and needs no seed.

    Returns
    -------
    outcome
    ties : shape (2, m)
        The recording intervals of tied exact times, whose events are placed likewise.
    """
    outcome, ties = _with_ties_as_intervals(outcome, earliest)
    order = np.lexsort((outcome.events, outcome.exits, outcome.durations))
    rows = order[outcome.is_interval[order]]
    later = order[outcome.exits[order] > earliest]  # events at 0 are no part of a smooth hazard
    knots, cumulative = _cumulative_hazard(outcome, later[:: 1 + len(later) // _MOST_ROWS])
    lower, upper = outcome.durations[rows], outcome.exits[rows]
    low, high = np.interp([lower, upper], knots, cumulative)
    shares = (0.5 + GOLDEN * np.arange(len(rows))) % 1
    durations = outcome.durations.copy()
    times = np.interp(low - np.log1p(shares * np.expm1(low - high)), cumulative, knots)
    durations[rows] = times.clip(lower + 1e-6 * (upper - lower), upper)
    return replace(outcome, durations=durations, upper=None), ties


def _with_ties_as_intervals(outcome: Outcome, earliest: float) -> tuple[Outcome, np.ndarray]:
    """Give a tied event the interval since the last time that is exact, or that rows share.

    Events at 0 get ``(0, earliest]``, which no other interval then includes.
    """
    exact, lower = (outcome.events > 0) & ~outcome.is_interval, outcome.durations
    times, counts = np.unique(lower[exact], return_counts=True)
    ends = times[(times == 0) | (counts > max(1, np.count_nonzero(outcome.events) / 1000))]
    bounds, shared = np.unique(np.r_[lower, outcome.exits[outcome.is_interval]], return_counts=True)
    recorded = np.unique(np.r_[outcome.entry_or_zero.min(), times, bounds[shared > 1]])
    starts, first = recorded[(np.searchsorted(recorded, ends) - 1).clip(0)], earliest * (0 in ends)
    ties = np.stack([np.where(ends > 0, starts.clip(first), 0), ends.clip(first)])
    tied, upper = exact & np.isin(lower, ends), np.where(outcome.events > 0, outcome.exits, np.inf)
    which, lower = np.searchsorted(ends, lower[tied]), lower.clip(first)
    lower[tied], upper[tied] = (
        np.maximum(ties[0, which], outcome.entry_or_zero[tied]),
        ties[1, which],
    )
    return replace(outcome, durations=lower, upper=upper), ties


def _cumulative_hazard(outcome: Outcome, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return knots, and a piecewise-exponential fit to the `rows` of `outcome` at them.

    With ``r`` the rate in each stretch, it maximises ``sum(w log(1 - exp(-H(lower, upper))))`` over
    intervals, plus ``events @ log(r) - exposure @ r``, less ``lam`` times the roughness of
    ``log(r)`` in log time, which is 0 for a Weibull hazard. ``lam`` follows MacKay's evidence rule.
    """
    origin, end, outcome = outcome.entry_or_zero.min(), outcome.exits.max(), outcome.take(rows)
    bounds = np.r_[outcome.durations, outcome.exits]
    visits = np.quantile(bounds[bounds > origin], np.linspace(0, 1, 25)[1:], method="lower")
    knots = np.union1d(visits, np.linspace(origin, end, 17))
    knots = np.union1d(knots, origin + (knots[1] - origin) * np.array([0.2, 0.5]))
    knots = np.append(knots[:-1][np.diff(knots) > 1e-4 * (knots[1:] - origin)], end)
    weights, wide = outcome.weights_or_one / outcome.weights_or_one.mean(), outcome.is_interval

    def overlap(low: np.ndarray, high: np.ndarray) -> np.ndarray:
        return np.diff(knots.clip(low[:, None], high[:, None])) / (end - origin)

    exposure = weights @ overlap(outcome.entry_or_zero, outcome.durations)
    inside, counted = overlap(outcome.durations[wide], outcome.exits[wide]), weights[wide]
    exact = weights * (outcome.events > 0) * ~wide
    events = np.bincount(np.searchsorted(knots[1:-1], outcome.durations), exact, len(exposure))
    at = np.log(knots[1:] + knots[:-1] - 2 * origin + (end - origin) / 50)
    slopes = np.diff(np.eye(len(at)), axis=0) / np.diff(at)[:, None]
    bends = np.linalg.inv(bend_basis(at))[2:]
    rough, tilt = bends.T @ bends, TILT * slopes.T @ (np.diff(at)[:, None] * slopes)

    def loss(logs: np.ndarray) -> float:
        chances = np.log(-np.expm1(-(inside @ np.exp(logs))))
        penalty = logs @ (lam * rough + tilt) @ logs / 2
        return exposure @ np.exp(logs) - events @ logs - counted @ chances + penalty

    rate = (events.sum() + counted.sum() + 0.5) / (exposure.sum() + (counted @ inside).sum() / 2)
    # Where all share a few visit times, each is well measured, and the fit is to pass through it.
    most = 1e3 if len(np.unique(bounds)) > 25 else 0.01
    logs, lam = np.full(len(at), np.log(rate)), min(most, 1.0)
    for _ in range(60):
        parts = inside * np.exp(logs)
        odds = 1 / np.expm1(parts.sum(axis=1).clip(max=500))
        own = exposure * np.exp(logs) - (counted * odds) @ parts
        information = parts.T @ ((counted * odds * (1 + odds))[:, None] * parts)
        information += np.diag(np.maximum(own, events) + 1e-3)
        inverse = np.linalg.inv(information + lam * rough + tilt)
        step = inverse @ (events - own - (lam * rough + tilt) @ logs)
        step, before = step / max(1, np.abs(step).max()), loss(logs)
        while loss(logs + step) > before and np.abs(step).max() > 1e-6:
            step /= 2
        logs, earlier = logs + step, lam
        determined = len(bends) - lam * np.vdot(inverse, rough)
        lam = np.clip(
            determined / max(logs @ rough @ logs, 1e-9), max(lam / 3, 1e-3), min(3 * lam, most)
        )
        if np.abs(step).max() < 0.01 and abs(lam / earlier - 1) < 0.05:
            break
    return knots, np.append(0, np.cumsum(np.exp(logs) * np.diff(knots) / (end - origin)))
