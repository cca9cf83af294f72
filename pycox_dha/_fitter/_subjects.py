"""Which rows are one subject's, and which are independent of each other."""

import numpy as np
import pandas as pd
from lifelines.exceptions import StatisticalWarning

from pycox_dha._data.checks import listed, warn
from pycox_dha._data.outcome import Outcome, subject_codes

FEW_UNITS = 10  # Fewer independent units than this cannot carry a sandwich.
_LARGEST_MATCHED_SET = 30


def find_subjects(
    ids: pd.Series, clusters: np.ndarray, outcome: Outcome, counts: np.ndarray | None
) -> np.ndarray | None:
    """Return each row's subject, or None if each row is one.

    Clusters are subjects if none has two rows at risk together, as a family or a site would. A few
    overlaps may be mistakes, so they never decide that in silence.
    """
    if outcome.entry is None or counts is not None:  # Copies of a row are at risk together.
        return None
    order = np.lexsort((outcome.durations, outcome.entry, clusters))
    same = np.diff(clusters[order]) == 0
    later = order[1:][same]
    starts, ends = outcome.entry[later], outcome.durations[order[:-1]][same]
    joined = np.isclose(starts, ends, rtol=1e-9, atol=0)
    overlapping = later[(starts < ends) & ~joined]
    if len(overlapping) < max(joined.sum(), 1):
        return subject_codes(ids, outcome)  # refuses any overlap, by name
    if len(overlapping) < 0.1 * len(later):
        warn(
            f"Rows of {ids.name!r} {listed(ids.iloc[overlapping].unique(), 3)} overlap in time, so "
            "the clusters are taken as groups of people, and each row as a subject. If each "
            "cluster is one subject, start each row at or after the end of the one before.",
            StatisticalWarning,
        )
    return None


def warn_if_recurrent(outcome: Outcome, people: np.ndarray) -> None:
    """Ask for subjects' ids if most events are followed by a row that starts just then."""
    if outcome.entry is None:
        return
    times, last = np.unique(outcome.durations, return_inverse=True)
    exits, events = np.bincount(last, people), np.bincount(last, people * outcome.events)
    at = np.searchsorted(times, outcome.entry)
    entries = np.bincount(at, people * ((times[at] == outcome.entry) & (times[at] > 0)), len(times))
    joined = np.minimum(entries, exits)
    after_events = (joined - (exits - events)).clip(0)
    # Late entry at coarse times also meets exits, but not so neatly.
    neat = joined.sum() >= 0.95 * entries.sum() and np.count_nonzero(after_events) >= 5
    if neat and after_events.sum() >= events.sum() / 2:
        warn(
            "Most events are followed by a row that starts at that time, as recurrent events are, "
            "but the rows are taken as independent, which makes the intervals too narrow. Name "
            "each row's subject in `cluster_col`.",
            StatisticalWarning,
        )


def row_shares(subjects: np.ndarray | None, strata: np.ndarray, outcome: Outcome) -> np.ndarray:
    """Return each row's part of its subject's time at risk in its stratum, shape (n,)."""
    if subjects is None:
        return np.ones(len(strata))
    stay = pd.factorize(subjects * (strata.max() + 1) + strata)[0]
    lengths = outcome.durations - outcome.entry
    lengths = np.where(np.bincount(stay, lengths)[stay] > 0, lengths, 1)
    return lengths / np.bincount(stay, lengths)[stay]


def independent_units(
    clusters: np.ndarray | None, strata: np.ndarray, shares: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the groupings of dependent rows by name: none, one, or two that cross.

    The residuals in a small stratum are far from independent, so matched sets are taken whole.
    A code of -1 marks a row that is in no group.
    """
    units = {} if clusters is None else {"clusters": clusters}
    sizes = np.bincount(strata, shares)
    small = sizes <= min(np.sqrt(sizes.sum()), _LARGEST_MATCHED_SET) + 1e-9
    if small.sum() < FEW_UNITS:
        return units
    codes = np.where(small, small.cumsum() - 1, -1)[strata]
    if clusters is None:
        return {"strata": codes}
    codes = pd.factorize(np.where(codes < 0, -1 - clusters, codes))[0]
    if _lie_within(clusters, codes):
        return {"strata": codes}
    return units if _lie_within(codes, clusters) else units | {"strata": codes}


def _lie_within(inner: np.ndarray, outer: np.ndarray) -> bool:
    return bool(pd.Series(outer).groupby(inner).nunique().max() == 1)
