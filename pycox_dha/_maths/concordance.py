"""Counts of concordant pairs that never form the pairs.

An event is compared with every row that outlived it. A row censored at the time of the event
counts as having outlived it, and another event at that time does not.
"""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pycox_dha._data.checks import as_numbers, refuse_rows
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets

TIED_RISK = 1e-8  # risk scores this close are tied, as in scikit-survival
_CROWDED = 8  # events on one step of the curves from which sorting beats comparing
_CACHED_VALUES = 2**17
# Takes steps and rows, and returns their survival and their weights.
_Read = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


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


class PairSums(NamedTuple):
    """The weight of each row's concordant, tied and comparable pairs. Each has shape (3, n)."""

    as_case: np.ndarray
    as_other: np.ndarray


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
        return np.array(_in_ranges(risk[order], risk[cases], start, stop, TIED_RISK, weights))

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
    sparse = np.flatnonzero(~crowded)
    size = max(1, _CACHED_VALUES // curves.shape[1])
    for first in range(0, len(sparse), size):
        part = sparse[first : first + size]
        lowest, highest = start[part[0]], start[part[-1]]
        others = curves[case_steps[part]].take(order[lowest:], axis=1)
        # Survival is never below 0, so -1 takes a row that left earlier out of both counts.
        others[:, : highest - lowest][np.arange(lowest, highest) < start[part, None]] = -1
        concordant[part] = _row_counts(others > own[cases[part], None])
        tied[part] = _row_counts(others == own[cases[part], None])

    if crowded.any():
        part = np.flatnonzero(crowded)
        # Rows that leave during one step are read at that step, so their own values rank them.
        stop = np.searchsorted(steps, case_steps[part], "right")
        concordant[part], tied[part], _ = _in_ranges(-own, -own[cases[part]], start[part], stop)
        ends, firsts = np.unique(stop, return_index=True)
        for end, group in zip(ends, np.split(part, firsts[1:]), strict=True):
            later = np.sort(curves[case_steps[group[0]]][order[end:]])
            below, upto = (np.searchsorted(later, own[cases[group]], s) for s in ("left", "right"))
            concordant[group] += len(later) - upto
            tied[group] += upto - below
    return order[cases], Pairs(concordant, tied, len(order) - start)


def pair_sums(
    outcome: Outcome,
    cases: np.ndarray,
    mass: np.ndarray,
    survival: np.ndarray,
    steps: np.ndarray,
    factors: np.ndarray | None = None,
) -> PairSums:
    """Weigh the pairs of each case with the rows at risk that outlive it, from both sides.

    The pair of case i and row j weighs ``cases[i] * mass[j] * factors[s, j]``, and is concordant
    if ``survival[s, i] < survival[s, j]``, at the step s of the case's time. The work grows with
    the size of `survival`, and not with the number of pairs.

    Parameters
    ----------
    outcome
        A validated outcome of n rows, with any `entry`.
    cases, mass : shape (n,)
        Each row's weight as a case, which is 0 for most, and as the other row of a pair.
    survival, factors : shape (steps, n)
    steps : shape (n,)
        The step of each case. It never falls as the duration grows.
    """
    sums, i = PairSums(*np.zeros((2, 3, len(outcome)))), np.flatnonzero(cases)
    if not len(i):
        return sums
    i = i[np.argsort(outcome.durations[i])]
    times, weights = outcome.durations[i], cases[i]
    steps, j = steps[i], np.flatnonzero(mass)
    own = survival[steps, i]

    def pick(table: np.ndarray, at: np.ndarray, rows: np.ndarray) -> np.ndarray:
        return (
            table[at, rows]
            if at.ndim == 1
            else table[at[:, 0] if at.ndim else at].take(rows, axis=-1)
        )

    def read(at: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return pick(survival, at, rows), mass[rows] * (
            1 if factors is None else pick(factors, at, rows)
        )

    # Row j is compared with the cases from position `first` to before `stop`.
    ends = outcome.durations[j]
    stop = np.searchsorted(times, np.where(outcome.events[j], ends, np.nextafter(ends, np.inf)))
    entry = outcome.entry_or_zero[j]
    first = np.searchsorted(times, entry, "right") * (entry > 0)
    if len(i) < _CROWDED * (1 + np.count_nonzero(np.diff(steps))) or len(i) * len(j) < 2**15:
        order = np.argsort(stop)
        sums.as_case[:, i], sums.as_other[:, j[order]] = _compared(
            own, weights, steps, j[order], first[order], stop[order], read
        )
        return sums
    for sign, limits in ((1, stop), (-1, first)):
        order = np.argsort(limits)[np.count_nonzero(limits == 0) :]
        if len(order):
            as_case, as_other = _sorted(own, weights, steps, j[order], limits[order], read)
            sums.as_case[:, i] += sign * as_case
            sums.as_other[:, j[order]] += sign * as_other
    return sums


def earlier_pair_sums(
    times: np.ndarray, cases: np.ndarray, others: np.ndarray, survival: np.ndarray
) -> PairSums:
    """Weigh the pairs of each case with the rows that ended by its time. All have shape (n,).

    A pair weighs ``cases[i] * others[j]``, and is concordant if ``survival[i] < survival[j]``.
    """
    sums = PairSums(*np.zeros((2, 3, len(times))))
    i, j = (rows[np.argsort(times[rows])] for rows in map(np.flatnonzero, (cases, others)))
    if len(i) and len(j):
        stop, start = (
            np.searchsorted(times[j], times[i], "right"),
            np.searchsorted(times[i], times[j]),
        )
        sums.as_case[:, i] = cases[i] * _in_ranges(
            -survival[j], -survival[i], 0 * stop, stop, 0, others[j]
        )
        sums.as_other[:, j] = others[j] * _in_ranges(
            survival[i], survival[j], start, np.full_like(start, len(i)), 0, cases[i]
        )
    return sums


def _compared(
    own: np.ndarray,
    weights: np.ndarray,
    steps: np.ndarray,
    rows: np.ndarray,
    first: np.ndarray,
    stop: np.ndarray,
    read: _Read,
) -> tuple[np.ndarray, np.ndarray]:
    """Compare a few cases at a time with all the `rows`, which are in the order of `stop`."""
    as_case, as_other = np.zeros((3, len(own))), np.zeros((3, len(rows)))
    size = 1 + _CACHED_VALUES // 4 // len(rows)
    for start in range(0, len(own), size):
        part = slice(start, start + size)
        positions = np.arange(len(own))[part, None]
        left = slice(np.searchsorted(stop, start, "right"), None)
        values, mass = read(steps[part, None], rows[left])
        mass = mass * ((first[left] <= positions) & (positions < stop[left]))
        kinds = mass * (values > own[part, None]), mass * (values == own[part, None]), mass
        for k, pairs in enumerate(kinds):
            as_case[k, part] = weights[part] * pairs.sum(axis=1)
            as_other[k, left] += weights[part] @ pairs
    return as_case, as_other


def _sorted(
    own: np.ndarray,
    weights: np.ndarray,
    steps: np.ndarray,
    rows: np.ndarray,
    stop: np.ndarray,
    read: _Read,
) -> tuple[np.ndarray, np.ndarray]:
    """Pair each of the `rows` with the cases before its `stop`, which ascends from 1."""
    last = steps[stop - 1]
    values, mass = read(last, rows)
    # At its last step a row meets only some of the cases.
    begin, end = (
        np.searchsorted(stop, np.arange(len(own)), "right"),
        np.searchsorted(last, steps, "right"),
    )
    as_case = np.array(_in_ranges(-values, -own, begin, end, 0, mass))
    as_other = mass * _in_ranges(own, values, np.searchsorted(steps, last), stop, 0, weights)
    edges = np.append(np.flatnonzero(np.diff(steps, prepend=-1)), len(own))
    for low, high in itertools.pairwise(edges):
        values, mass = read(steps[low], rows[end[low] :])
        levels, level = np.unique(own[low:high], return_inverse=True)
        # Odd places are the cases' levels, and even ones lie between them.
        places = np.searchsorted(levels, values)
        places = 2 * places + (levels.take(places, mode="clip") == values)
        cases = np.bincount(2 * level + 1, weights[low:high], 2 * len(levels) + 1)
        others = np.bincount(places, mass, len(cases))
        for k, table in enumerate((cases.cumsum() - cases, cases)):
            as_other[k, end[low] :] += mass * table.take(places)
        as_other[2, end[low] :] += mass * cases.sum()
        as_case[0, low:high] += (others.sum() - others.cumsum())[2 * level + 1]
        as_case[1, low:high] += others[2 * level + 1]
        as_case[2, low:high] += others.sum()
    return as_case * weights, as_other


def same_time_pairs(outcome: Outcome, survival: np.ndarray) -> tuple[Pairs, Pairs]:
    """Count each event's pairs with the censored rows, then the other events, at its own time.

    `survival`, shape (n,), is each row's survival probability at its own duration.
    """
    exits = _exit_ranks(outcome)
    order = np.argsort(exits)
    exits, risk = exits[order], -survival[order]
    cases = np.flatnonzero(outcome.events[order])
    first, middle, last = (np.searchsorted(exits, exits[cases] + shift) for shift in range(3))
    events = _in_ranges(risk, risk[cases], first, middle)
    return (
        _in_ranges(risk, risk[cases], middle, last),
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


def _in_ranges(
    risk: np.ndarray,
    queries: np.ndarray,
    start: np.ndarray,
    stop: np.ndarray,
    tolerance: float = 0.0,
    weights: np.ndarray | None = None,
) -> Pairs:
    """For each query, weigh ``risk[start:stop]`` that is below it, tied with it, and in all."""
    levels, ranks = np.unique(risk, return_inverse=True)
    order = np.argsort(queries)  # Ordered look-ups stay in the cache.
    low, high = np.empty((2, len(queries)), np.intp)
    low[order] = np.searchsorted(levels, queries[order] - tolerance, "left")
    high[order] = np.searchsorted(levels, queries[order] + tolerance, "right")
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
