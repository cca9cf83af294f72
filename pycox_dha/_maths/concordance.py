"""Counts of concordant pairs that never form the pairs.

An event is compared with every row that outlived it. A row censored at the time of the event
counts as having outlived it, and another event at that time does not.
"""

from typing import NamedTuple

import numpy as np

from pycox_dha._data.checks import as_numbers, refuse_rows
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets

TIED_RISK = 1e-8  # risk scores this close are tied, as in scikit-survival
_CROWDED = 8  # events on one step of the curves from which sorting beats comparing
_FEW_PAIRS = 2**19  # up to which comparing wins however crowded the steps are
_CACHED_VALUES = 2**17


class Pairs(NamedTuple):
    """For each event, its pairs that are ordered rightly, that are tied, and in all."""

    concordant: np.ndarray
    tied: np.ndarray
    comparable: np.ndarray

    def share(self, weights: np.ndarray | float = 1.0, tie: float = 0.5) -> float:
        """Return the share of concordant pairs, or NaN if there are no pairs."""
        total = np.sum(weights * self.comparable)
        credit = np.sum(weights * (self.concordant + tie * self.tied))
        return float(credit / total) if total > 0 else np.nan


def harrell(outcome: Outcome, risk: np.ndarray) -> float:
    """Return Harrell's C in O(n log n).

    Parameters
    ----------
    outcome
        A validated outcome. Any cause is an event. With `entry`, an event is compared only with
        rows then at risk. With `weights`, a pair counts with the product of its two weights.
    risk : shape (n,)
        Higher means an earlier event.
    """
    risk = as_numbers(risk, "risk").astype(float).reshape(-1)
    if len(risk) != len(outcome):
        raise ValueError(f"risk has {len(risk)} values for {len(outcome)} rows.")
    refuse_rows(~np.isfinite(risk), risk, "risk is NaN or infinite", "Check the model's fit.")
    cases = np.flatnonzero(outcome.events)
    weights = 1.0 if outcome.weights is None else outcome.weights[cases]
    return require_pairs(risk_pairs(outcome, risk, cases).share(weights))


def within_risk_sets(risk_sets: RiskSets, risk: np.ndarray, weights: np.ndarray) -> float:
    """Return Harrell's C over the pairs that share a risk set, or NaN if there are none."""
    # Positions serve as times. Strata lie end to end in them, so no pair spans two.
    entry = risk_sets.first + 0.0 if risk_sets.first.any() else None
    unequal = weights if np.ptp(weights) else None
    outcome = Outcome(risk_sets.last + 1.0, risk_sets.is_event, entry, unequal)
    cases = np.flatnonzero(risk_sets.is_event)
    return risk_pairs(outcome, risk, cases).share(weights[cases])


def require_pairs(concordance: float) -> float:
    """Return `concordance`, refusing the NaN that stands for no comparable pairs."""
    if np.isnan(concordance):
        raise ValueError(
            "There are no comparable pairs: no row outlives another row's event. Score more rows."
        )
    return concordance


def risk_pairs(outcome: Outcome, risk: np.ndarray, cases: np.ndarray) -> Pairs:
    """Count the pairs of the event rows `cases` under one `risk` a row, shape (n,)."""

    def among(keys: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
        order = np.argsort(keys)
        start = np.searchsorted(keys[order], thresholds, "right")
        weights = None if outcome.weights is None else outcome.weights[order]
        stop = np.full_like(start, len(keys))
        return np.array(in_ranges(risk[order], risk[cases], start, stop, TIED_RISK, weights))

    exits = _exit_ranks(outcome)
    counts = among(exits, exits[cases])
    if outcome.entry is not None:
        # Rows that enter at or after the event outlive it without having been at risk.
        entry = np.where(outcome.entry > 0, outcome.entry, -np.inf)
        counts = counts - among(entry, np.nextafter(outcome.durations[cases], -np.inf))
    return Pairs(*counts)


def curve_pairs(
    outcome: Outcome, curves: np.ndarray, steps: np.ndarray
) -> tuple[np.ndarray, Pairs]:
    """Count Antolini's pairs, which compare survival at the time of the event.

    The work grows with the size of `curves`, and not with the number of pairs.

    Parameters
    ----------
    outcome
        A validated, right-censored outcome of n rows.
    curves : shape (times, n)
        Survival probabilities.
    steps : shape (n,)
        The row of `curves` to read at each duration. It never falls as the duration grows.

    Returns
    -------
    cases : shape (events,)
        The rows of `outcome` that the counts belong to.
    pairs : Pairs
    """
    exits = _exit_ranks(outcome)
    order = np.argsort(exits)
    exits, steps = exits[order], steps[order]
    cases = np.flatnonzero(outcome.events[order])
    start = np.searchsorted(exits, exits[cases], "right")
    own, case_steps = curves[steps, order], steps[cases]
    concordant, tied = np.zeros((2, len(cases)))

    crowded = np.bincount(case_steps)[case_steps] >= _CROWDED
    crowded &= len(cases) * len(order) > _FEW_PAIRS
    sparse = np.flatnonzero(~crowded)
    size = max(1, _CACHED_VALUES // curves.shape[1])
    for first in range(0, len(sparse), size):
        part = sparse[first : first + size]
        lowest, highest = start[part[0]], start[part[-1]]
        distinct, repeats = np.unique(case_steps[part], return_counts=True)
        others = curves[distinct].take(order[lowest:], axis=1)
        others = others if len(distinct) == len(part) else others.repeat(repeats, axis=0)
        # Survival is never below 0, so -1 takes a row that left earlier out of both counts.
        others[:, : highest - lowest][np.arange(lowest, highest) < start[part, None]] = -1
        concordant[part] = _row_counts(others > own[cases[part], None])
        tied[part] = _row_counts(others == own[cases[part], None])

    if crowded.any():
        part = np.flatnonzero(crowded)
        # Rows that leave during one step are read at that step, so their own values rank them.
        stop = np.searchsorted(steps, case_steps[part], "right")
        concordant[part], tied[part], _ = in_ranges(-own, -own[cases[part]], start[part], stop)
        ends, firsts = np.unique(stop, return_index=True)
        for end, group in zip(ends, np.split(part, firsts[1:]), strict=True):
            later = np.sort(curves[case_steps[group[0]]][order[end:]])
            below, upto = (np.searchsorted(later, own[cases[group]], s) for s in ("left", "right"))
            concordant[group] += len(later) - upto
            tied[group] += upto - below
    return order[cases], Pairs(concordant, tied, len(order) - start)


def same_time_pairs(outcome: Outcome, survival: np.ndarray) -> tuple[Pairs, Pairs]:
    """Count each event's pairs with the censored rows, then the other events, at its own time.

    `survival`, shape (n,), is each row's survival probability at its own duration.
    """
    exits = _exit_ranks(outcome)
    order = np.argsort(exits)
    exits, risk = exits[order], -survival[order]
    cases = np.flatnonzero(outcome.events[order])
    first, middle, last = (np.searchsorted(exits, exits[cases] + shift) for shift in range(3))
    events = in_ranges(risk, risk[cases], first, middle)
    return (
        in_ranges(risk, risk[cases], middle, last),
        Pairs(events.concordant, events.tied - 1, events.comparable - 1),
    )


def first_distinct_step(curves: np.ndarray) -> int:
    """Return the first row of `curves`, shape (times, subjects), on which subjects differ."""
    return next((step for step, row in enumerate(curves) if (row != row[0]).any()), 0)


def _exit_ranks(outcome: Outcome) -> np.ndarray:
    """Rank rows by duration, with events just before the censorings at the same time."""
    return 2 * np.unique(outcome.durations, return_inverse=True)[1] + (outcome.events == 0)


def _row_counts(flags: np.ndarray) -> np.ndarray:
    return np.bitwise_count(np.packbits(flags, axis=1)).sum(axis=1)


def in_ranges(
    risk: np.ndarray,
    queries: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    tolerance: float = 0.0,
    weights: np.ndarray | None = None,
) -> Pairs:
    """For each query, weigh ``risk[start:stop]`` that is below it, tied with it, and in all."""
    distinct, ranks = np.unique(risk, return_inverse=True)
    order = np.argsort(queries)  # Ordered look-ups stay in the cache.
    low, high = np.empty((2, len(queries)), np.intp)
    low[order] = np.searchsorted(distinct, queries[order] - tolerance, "left")
    high[order] = np.searchsorted(distinct, queries[order] + tolerance, "right")
    below, tied = _below_and_equal(ranks, low, start, stop, weights)
    tied *= high > low
    wide = np.flatnonzero(high > low + 1)
    if len(wide):
        upto = _below_and_equal(ranks, high[wide] - 1, start[wide], stop[wide], weights)
        tied[wide] = upto[0] + upto[1] - below[wide]
    return Pairs(below, tied, _range_sums(weights, start, stop))


def _below_and_equal(
    ranks: np.ndarray,
    limits: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    weights: np.ndarray | None,
) -> tuple[np.ndarray, np.ndarray]:
    """Weigh ``ranks[start:stop]`` below and equal to each of `limits`, by a wavelet matrix.

    Each pass moves the ranks with a 0 in one bit to the front, keeping their order. A query's
    range follows the ranks that share its limit's leading bits. Where the limit has a 1, the
    ranks with a 0 that the range leaves behind are the smaller ones.
    """
    ranks = ranks.astype(np.min_scalar_type(len(ranks)))
    below = np.zeros(len(limits))
    zeros_before = np.zeros(len(ranks) + 1, np.intp)
    for bit in reversed(range((int(ranks.max()) + 1).bit_length())):
        is_zero = (ranks & (1 << bit)) == 0
        np.cumsum(is_zero, out=zeros_before[1:])
        order = np.concatenate([np.flatnonzero(is_zero), np.flatnonzero(~is_zero)])
        ranks, weights = ranks.take(order), None if weights is None else weights.take(order)
        is_one = (limits >> bit) & 1
        left, right = zeros_before.take(start), zeros_before.take(stop)
        below += is_one * _range_sums(weights, left, right)
        start = left + is_one * (zeros_before[-1] + start - 2 * left)
        stop = right + is_one * (zeros_before[-1] + stop - 2 * right)
    return below, _range_sums(weights, start, stop).astype(float)


def _range_sums(weights: np.ndarray | None, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
    if weights is None:
        return stop - start
    totals = np.concatenate([[0.0], weights.cumsum()])
    return totals[stop] - totals[start]
