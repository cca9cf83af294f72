"""Which rows are one person's, so that nobody falls on both sides of a split.

Without ids this is a guess, and both of its errors are mild: rows that are wrongly taken together
share a fold, and rows that are wrongly merged keep their total weight.
"""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import coo_array, csgraph

from pycox_dha._data.checks import as_counts, refuse_rows
from pycox_dha._data.outcome import Outcome, require_events

_MOST_REPEATS = 2**18
_MOST_COLUMNS = 1024  # of a table, among which to look for the outcome
_MOST_PAIRS = 2e8  # of rows to compare; among so many people a net cannot memorise one
SAME_ORDER = 0.9  # the rank correlation from which a column is taken for a time
_CROWDED = 1 / 3  # the share of filled cells from which identical records are to be expected


def repeat(outcome: Outcome, frequency: ArrayLike | None) -> tuple[np.ndarray, Outcome]:
    """Return the positions and the outcome of the people whom the rows stand for.

    Past 2**18 people, each row is repeated less often, with more weight. A weight of 0 drops it.
    """
    counts = (outcome.weights_or_one > 0).astype(float)
    if frequency is not None:
        counts *= row_counts(outcome, frequency)
    if (counts == 1).all():
        return np.arange(len(counts)), outcome
    if not counts.any():
        require_events(outcome)
    repeats = np.ceil(counts * min(1, max(_MOST_REPEATS, len(counts)) / counts.sum())).astype(int)
    rows = np.repeat(np.arange(len(counts)), repeats)
    people = outcome.take(rows)
    if (repeats < counts).any():
        people = replace(people, weights=people.weights_or_one * counts[rows] / repeats[rows])
    if people.subjects is not None:
        copy = np.arange(len(rows)) - (repeats.cumsum() - repeats)[rows]
        people = replace(people, subjects=pd.factorize(people.subjects * repeats.max() + copy)[0])
    return rows, people


def row_counts(outcome: Outcome, frequency: ArrayLike) -> np.ndarray:
    """Check a user's `frequency` against the outcome."""
    counts = as_counts(frequency, "frequency")
    if len(counts) != len(outcome):
        raise ValueError(f"frequency has {len(counts)} values for {len(outcome)} rows.")
    if not (counts * outcome.weights_or_one)[outcome.events > 0].any():
        raise ValueError("No event has a frequency above zero, so there is nothing to learn.")
    if outcome.subjects is not None:
        first = np.unique(outcome.subjects, return_index=True)[1][outcome.subjects]
        advice = "With groups it counts whole subjects, so give each one's rows the same value."
        refuse_rows(counts != counts[first], counts, "frequency differs within a subject", advice)
    return counts


def arrange(
    covariates: Sequence[np.ndarray], outcome: Outcome, to_split: bool = True
) -> tuple[np.ndarray, Outcome]:
    """Return the positions and the outcome of the rows to train on, in an order of their own.

    Copies become one row with their total weight. Start-stop rows without ids get subjects, if
    they are `to_split`. `covariates` holds arrays of shape (n, ...).
    """
    return _arranged(covariates, outcome, to_split)[:2]


def likely_subjects(covariates: Sequence[np.ndarray], outcome: Outcome) -> np.ndarray:
    """Number the rows, shape (n,), so that what `arrange` takes as one person shares a number.

    Columns that restate the outcome say nothing of who a row is, and are passed over.
    """
    covariates = [_without_outcome(array, outcome) for array in covariates]
    _, arranged, became = _arranged(covariates, outcome, True)
    return pd.factorize(became if arranged.subjects is None else arranged.subjects[became])[0]


def rank_correlation(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    """Return the size of Spearman's correlation of `x`, shape (n,) or (n, k), with `other`."""
    a, b = (pd.DataFrame(v).rank().to_numpy() - (len(v) + 1) / 2 for v in (x, other))
    sizes = np.linalg.norm(a, axis=0) * np.linalg.norm(b)
    return np.reshape(np.abs(b.T @ a) / sizes.clip(1e-300), x.shape[1:])


def assign_folds(outcome: Outcome, n_folds: int, seed: int) -> np.ndarray:
    """Deal whole subjects into folds, so that each has its share of early and late events.

    Subjects are lined up by outcome, and each run of `n_folds` is shuffled over the folds.
    """
    subjects = outcome.subjects_or_rows
    order = np.lexsort([np.bincount(subjects, v) for v in (outcome.exits, -outcome.events)])
    runs = np.tile(np.arange(n_folds), (-(-len(order) // n_folds), 1))
    runs = np.random.default_rng(seed).permuted(runs, axis=1)
    runs[0] = np.r_[1, 0, 2:n_folds]  # fold 0 gets an event, but never the only one
    folds = np.empty(len(order), np.int64)
    folds[order] = runs.ravel()[: len(order)]
    return folds[subjects]


def fingerprints(covariates: Sequence[np.ndarray]) -> np.ndarray:
    """Return a number for each row, which two rows share only if all their covariates agree.

    Their order does not depend on the covariates' units.
    """
    keys, random = np.zeros(len(covariates[0])), np.random.default_rng(0)
    for array in covariates:
        spread = np.ravel(array.max(axis=0).astype(float) - array.min(axis=0))
        direction = random.uniform(1, 2, len(spread)) / np.where(spread > 0, spread, np.inf)
        size = 1 + 2**16 // max(len(direction), 1)
        for start in range(0, len(keys), size):
            block = np.ascontiguousarray(array[start : start + size], float)
            # Unlike a matrix product, vecdot rounds every row alike.
            keys[start : start + size] += np.vecdot(block.reshape(len(block), -1), direction)
    return keys


def _goes_with(x: np.ndarray, *others: np.ndarray | None) -> np.ndarray:
    """Return each column's strongest rank correlation with one of `others`, in some of the rows."""
    rows = np.random.default_rng(0).permutation(len(x))[:1000]
    return np.max([rank_correlation(x[rows], v[rows]) for v in others if v is not None], axis=0)


def _without_outcome(x: np.ndarray, outcome: Outcome) -> np.ndarray:
    if x.ndim != 2 or x.shape[1] > _MOST_COLUMNS:
        return x
    restates = _goes_with(x, outcome.exits, outcome.entry, outcome.events) > SAME_ORDER
    return x * ~restates if restates.any() else x


def _arranged(
    covariates: Sequence[np.ndarray], outcome: Outcome, to_split: bool
) -> tuple[np.ndarray, Outcome, np.ndarray]:
    """Return `arrange`, and the arranged row that each given one became."""
    keys, became = fingerprints(covariates), np.empty(len(outcome), np.int64)
    order = _own_order(keys, outcome)
    keys, outcome = keys[order], outcome.take(order)
    cells, outcome = _copies(keys, outcome)
    became[order] = np.arange(len(order)) if cells is None else cells
    if cells is not None:
        first = np.unique(cells, return_index=True)[1]
        weights = np.bincount(cells, outcome.weights_or_one)
        order, keys = order[first], keys[first]
        outcome = replace(outcome.take(first), weights=weights)
    if to_split and outcome.subjects is None:
        outcome = replace(outcome, subjects=_joined(covariates, order, outcome))
    if to_split and outcome.subjects is None and outcome.entry is not None:
        outcome = replace(outcome, subjects=_histories(covariates, order, keys, outcome))
    return order, outcome, became


def _own_order(keys: np.ndarray, outcome: Outcome) -> np.ndarray:
    """Order the rows by time, and equal times by all else, whatever order they came in."""
    parts = [keys, outcome.events, outcome.entry, outcome.weights, outcome.exits]
    if outcome.subjects is not None:  # rows may be equal where their subjects are not
        whole = np.bincount(outcome.subjects, _hash(keys, outcome) >> 32)  # an exact sum
        parts.append(whole[outcome.subjects] * (np.bincount(outcome.subjects).max() > 1))
    position = outcome.durations / max(outcome.durations.max(), 1e-300)
    for i, part in enumerate(parts):
        if part is not None and (spread := np.ptp(part)):
            position += (part - part.min()) * (1e-8 / spread / math.sqrt(2 + i) / math.pi**i)
    return np.argsort(position)


def _copies(keys: np.ndarray, outcome: Outcome) -> tuple[np.ndarray | None, Outcome]:
    """Give the copies of a row one number, or None if there are none, and of a subject one id.

    Think of a table with a line for each covariate pattern, a column for each outcome, and D
    cells filled. A cell whose line and column fill ``a`` and ``b`` would be hit about
    ``(a - 1) b / D`` times by other people. Where that is small, identical subjects are copies.
    """
    if pd.Index(keys).is_unique:
        return None, outcome
    subjects = outcome.subjects_or_rows
    rows, times = _hash(keys, outcome), _hash(np.zeros(len(keys)), outcome)
    first_rows = np.unique(subjects, return_index=True)[1]

    def by_subject(values: np.ndarray) -> np.ndarray:
        sums = np.zeros(len(first_rows), np.uint64)
        np.add.at(sums, subjects, values)
        return pd.factorize(sums)[0]

    cell = by_subject(rows)
    _, first, size = np.unique(cell, return_index=True, return_counts=True)
    line, column = pd.factorize(keys[first_rows][first])[0], by_subject(times)[first]
    a, b = np.bincount(line), np.bincount(column)
    crowded = (np.maximum(a[line], a.mean()) - 1) * b[column] > _CROWDED * len(size)
    # Too large a cell to be one person, unless its covariates are its own.
    crowded |= (size > len(cell) / 50) & (size > 20) & (a[line] > 1)
    crowded |= len(size) < 8  # too few to split
    copied = ((size > 1) & ~crowded)[cell][subjects]
    if not copied.any():
        return None, outcome
    subjects = np.where(copied, first[cell][subjects], subjects)
    if outcome.subjects is not None:
        outcome = replace(outcome, subjects=subjects)
    own = np.arange(len(keys), dtype=np.uint64)
    return pd.factorize(np.where(copied, rows + subjects.astype(np.uint64), own))[0], outcome


def _joined(
    covariates: Sequence[np.ndarray], order: np.ndarray, outcome: Outcome
) -> np.ndarray | None:
    """Number the subjects of copies that differ in some columns, as a join leaves them, if any.

    They show in a column whose values repeat, each with one outcome only. So do those of a column
    that is made from the duration, such as total charges, which unlike a name go with it.
    """
    probe = np.arange(len(order))[max(len(order) // 3 - 1000, 0) :][:2000]
    times = pd.factorize(outcome.take(probe).exits + outcome.take(probe).entry_or_zero * np.pi)[0]
    if times.max() >= 0.9 * len(probe):
        return None

    def columns(rows: np.ndarray) -> np.ndarray:
        return np.hstack([a.reshape(len(a), -1)[rows, :64] for a in covariates], dtype=float)

    def distinct(values: np.ndarray) -> np.ndarray:
        return 1 + np.count_nonzero(np.diff(np.sort(values.T)), axis=1)

    x = columns(order[probe])
    values, cells = distinct(x), distinct(x + np.pi * (1 + np.ptp(x, axis=0)) * times[:, None])
    names = (values >= 0.9 * cells) & (cells <= 0.9 * len(probe)) & (values >= 8)
    if not names.any():
        return None
    x = columns(order)
    names &= _goes_with(x, outcome.exits, outcome.entry) < 0.5
    return _copies(x[:, (values * names).argmax()], outcome)[0] if names.any() else None


def _hash(keys: np.ndarray, outcome: Outcome) -> np.ndarray:
    fields = [keys, outcome.entry_or_zero, outcome.durations, outcome.exits, outcome.events]
    table = pd.DataFrame(dict(enumerate(fields)), copy=False)
    return pd.util.hash_pandas_object(table, index=False, categorize=False).to_numpy()


def _histories(
    covariates: Sequence[np.ndarray], order: np.ndarray, keys: np.ndarray, outcome: Outcome
) -> np.ndarray:
    """Guess the subjects of start-stop rows, which are the rows `order` of `covariates`.

    Rows with the same covariates, of which no two overlap in time, are one subject's. So are a
    row that ends and a row that starts at one time, if each is the other's nearest there. A table
    of person-periods is refused: it has so many rows a person that a missed link costs too much.
    """
    starts, stops = (t.astype(np.float32) for t in (outcome.entry_or_zero, outcome.exits))
    pattern = pd.factorize(keys)[0]
    lined_up = np.lexsort((stops, starts, pattern))
    before, after = lined_up[:-1], lined_up[1:]
    same = pattern[before] == pattern[after]
    shared = np.bincount(pattern[after], same & (starts[after] < stops[before]), len(keys)) > 0
    same &= ~shared[pattern[after]]
    before, after = before[same], after[same]
    joins = starts[after][starts[after] == stops[before]]
    if np.count_nonzero(pd.Index(joins).duplicated()) > max(30, np.count_nonzero(starts) / 2):
        raise ValueError(
            "Most rows start where a row with the same covariates ends, as when each person has a "
            "row for each period. Give `groups=`, the person of each row, so that nobody falls on "
            "both sides of a split."
        )
    ending = np.setdiff1d(np.flatnonzero(stops > starts), before, assume_unique=True)
    starting = np.setdiff1d(np.flatnonzero(starts > 0), after, assume_unique=True)
    x = np.hstack([a.reshape(len(a), -1)[:, :256] for a in covariates])
    links = np.hstack([[before, after], _nearest(x, order, ending, starting, stops, starts)])
    graph = coo_array((np.ones(links.shape[1]), tuple(links)), (len(keys), len(keys)))
    return pd.factorize(csgraph.connected_components(graph, directed=False)[1])[0]


def _nearest(
    x: np.ndarray,
    order: np.ndarray,
    ending: np.ndarray,
    starting: np.ndarray,
    stops: np.ndarray,
    starts: np.ndarray,
) -> np.ndarray:
    """Return the pairs, shape (2, k), that meet in time and are each other's nearest in `x`."""
    ending, starting = ending[np.argsort(stops[ending])], starting[np.argsort(starts[starting])]
    times = np.intersect1d(stops[ending], starts[starting])
    a, b, c, d = (
        np.searchsorted(at, times, side)
        for at in (stops[ending], starts[starting])
        for side in ("left", "right")
    )
    sizes = (b - a) * (d - c)
    pairs = [np.stack([ending[a], starting[c]])[:, sizes == 1]]
    if not 0 < sizes[sizes > 1].sum() < _MOST_PAIRS:
        return pairs[0]
    z = x[order].astype(float)
    z = (z - z.mean(axis=0)) / z.std(axis=0).clip(1e-300)
    probe = starting[c[sizes > 1]][:: 1 + len(times) // 200]
    for column in z.T:  # one that has many values, and keeps them from row to row, names a person
        kept = pd.Index(starts[probe] + np.pi * column[probe])
        if kept.isin(stops[ending] + np.pi * column[ending]).mean() > 0.9:
            column *= min(len(pd.unique(column)) / 10, 100) ** 3 + 1
    for i in np.flatnonzero(sizes > 1):
        old, new = ending[a[i] : b[i]], starting[c[i] : d[i]]
        back, forth = _closest(z[new], z[old]), _closest(z[old], z[new])
        pairs.append(np.stack([old[back], new])[:, forth[back] == np.arange(len(new))])
    return np.hstack(pairs)


def _closest(points: np.ndarray, among: np.ndarray) -> np.ndarray:
    half = np.vecdot(among, among) / 2
    blocks = np.array_split(points, 1 + len(points) * len(among) // 2**20)
    return np.concatenate([(half - block @ among.T).argmin(axis=1) for block in blocks])
