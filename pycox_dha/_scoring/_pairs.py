"""Weighted concordant pairs, summed for each row from both sides, as its influence needs."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.concordance import in_ranges

_CROWDED = 8  # cases on one step from which sorting beats comparing
_CACHED_VALUES = 2**15
# Takes steps and rows, and returns their survival and their weights.
type _Read = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]


class PairSums(NamedTuple):
    """The weight of each row's concordant, tied and comparable pairs. Each has shape (3, n)."""

    as_case: np.ndarray
    as_other: np.ndarray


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
        """Read the `rows` at one step, at a step each, or at each of a column of steps."""
        if at.ndim == 1:
            return table[at, rows]
        return table[at[:, 0] if at.ndim else at].take(rows, axis=-1)

    def read(at: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        weights = mass.take(rows) if factors is None else mass.take(rows) * pick(factors, at, rows)
        return pick(survival, at, rows), weights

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
        stop = np.searchsorted(times[j], times[i], "right")
        start = np.searchsorted(times[i], times[j])
        sums.as_case[:, i] = cases[i] * in_ranges(
            -survival[j], -survival[i], 0 * stop, stop, 0, others[j]
        )
        sums.as_other[:, j] = others[j] * in_ranges(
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
    size = 1 + _CACHED_VALUES // len(rows)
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
    begin = np.searchsorted(stop, np.arange(len(own)), "right")
    end, first = np.searchsorted(last, steps, "right"), np.searchsorted(steps, last)
    as_case = np.array(in_ranges(-values, -own, begin, end, 0, mass))
    as_other = mass * in_ranges(own, values, first, stop, 0, weights)
    # At the earlier steps it meets them all. The rows' order seldom changes from step to step.
    left = np.arange(len(rows))
    edges = np.append(np.flatnonzero(np.diff(steps, prepend=-1)), len(own))
    for low, high in itertools.pairwise(edges):
        left = left[left >= end[low]]
        values, mass = read(steps[low], rows.take(left))
        if (values[1:] < values[:-1]).any():
            order = np.argsort(values)
            left, values, mass = left.take(order), values.take(order), mass.take(order)
        cases = low + np.argsort(own[low:high])
        below, upto = (np.searchsorted(values, own[cases], side) for side in ("left", "right"))
        others, totals = (
            np.cumulative_sum(w, include_initial=True) for w in (mass, weights[cases])
        )
        as_case[:, cases] += (
            others[-1] - others[upto],
            others[upto] - others[below],
            np.full(len(cases), others[-1]),
        )
        beaten = np.repeat(totals, np.diff(upto, prepend=0, append=len(left)))
        np.add.at(as_other[0], left, mass * beaten)
        np.add.at(as_other[2], left, mass * totals[-1])
        if (upto > below).any():
            reached = np.repeat(totals, np.diff(below, prepend=0, append=len(left)))
            np.add.at(as_other[1], left, mass * (reached - beaten))
    return as_case * weights, as_other
