"""Which rows are one subject's, which rows stand for many, and how subjects fall into folds."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse import coo_array, csgraph

from pycox_dha._data.outcome import Outcome

_MOST_REPEATS = 200_000


def assign_folds(outcome: Outcome, n_folds: int, seed: int) -> np.ndarray:
    """Deal whole subjects into folds, so that each has its share of early and late events.

    Subjects are lined up by outcome, and each run of `n_folds` is shuffled over the folds.
    """
    subjects = _linked_rows(outcome) if outcome.subjects is None else outcome.subjects
    order = np.lexsort([np.bincount(subjects, v) for v in (outcome.durations, -outcome.events)])
    runs = np.tile(np.arange(n_folds), (-(-len(order) // n_folds), 1))
    runs = np.random.default_rng(seed).permuted(runs, axis=1)
    runs[0] = np.r_[1, 0, 2:n_folds]  # fold 0 gets an event, but never the only one
    folds = np.empty(len(order), np.int64)
    folds[order] = runs.ravel()[: len(order)]
    return folds[subjects]


def repeat_counts(matrix: np.ndarray, outcome: Outcome) -> tuple[np.ndarray, Outcome]:
    """Turn an aggregated table, whose weights count identical rows, back into those rows.

    Held out whole, a cell of such a table says the opposite of the cells that remain, and its
    events do not show as ties. Any other table comes back as it is.
    """
    weights = outcome.weights
    if weights is None or (weights % 1).any() or not 0 < weights.max() < 2**53:
        return matrix, outcome
    counts = weights / np.gcd.reduce(weights.astype(np.int64))
    if counts.mean() < 2:
        return matrix, outcome
    fingerprints = np.vecdot(matrix, np.random.default_rng(0).random(matrix.shape[1]))
    if len(np.unique(fingerprints)) > len(matrix) / 2:
        return matrix, outcome
    repeats = np.ceil(counts * min(1, _MOST_REPEATS / counts.sum())).astype(int)
    rows = np.repeat(np.arange(len(matrix)), repeats)
    return matrix[rows], replace(outcome.take(rows), weights=counts[rows] / repeats[rows])


def _linked_rows(outcome: Outcome) -> np.ndarray:
    """Guess the subjects of start-stop rows that came without ids.

    A row continues the one above it if it starts when that one ends, and likewise any row that
    is alone in ending then. A wrong guess only puts two people in one fold.
    """
    n = len(outcome)
    if outcome.entry is None:
        return np.arange(n)
    ends = pd.Series(np.arange(n), outcome.durations)
    earlier = ends[~ends.index.duplicated(keep=False)].reindex(outcome.entry, fill_value=-1)
    follows = np.append(False, outcome.entry[1:] == outcome.durations[:-1])
    earlier = np.where(follows, np.arange(n) - 1, earlier)
    rows = np.flatnonzero((earlier >= 0) & (outcome.entry > 0))
    links = coo_array((np.ones(len(rows)), (rows, earlier[rows])), (n, n))
    return csgraph.connected_components(links, directed=False)[1]
