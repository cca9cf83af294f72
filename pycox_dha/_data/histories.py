"""Subjects' start-stop rows in order of time, and how often their covariates change."""

import math
from collections.abc import Sequence

import numpy as np
import pandas as pd

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.subjects import fingerprints

JOINED = 1e-9  # the relative gap between two times that rounding can leave


def usual_span(covariates: Sequence[np.ndarray], outcome: Outcome) -> float:
    """Return the time at risk for each change in a subject's covariates, or `inf` if none change.

    Without subjects, rows are taken as start-stop if nearly every late entry has an exit to match.
    """
    if outcome.entry is None:
        return math.inf
    keys = fingerprints(covariates)
    if outcome.subjects is not None:
        order, continues = in_time_order(outcome)
        changes = np.count_nonzero(continues[:-1] & (np.diff(keys[order]) != 0))
    else:
        late = outcome.entry[outcome.entry > outcome.entry.min()]
        entries, exits = (pd.Series(np.float32(t)).value_counts() for t in (late, outcome.exits))
        matched = np.minimum(entries, exits.reindex(entries.index, fill_value=0)).sum()
        changes = (len(pd.unique(keys)) - len(keys) + len(late)) * (matched > 0.95 * len(late))
    return float(np.sum(outcome.exits - outcome.entry) / changes) if changes > 0 else math.inf


def in_time_order(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Return the rows by subject and time, and whether the next one carries on from each."""
    subjects, starts = np.asarray(outcome.subjects), outcome.entry_or_zero
    order = np.lexsort((outcome.exits, starts, subjects))
    before, after = order[:-1], order[1:]
    joined = starts[after] <= outcome.exits[before] * (1 + JOINED)
    return order, np.append((subjects[before] == subjects[after]) & joined, False)
