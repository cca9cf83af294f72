"""Harrell's concordance over risk sets, so that strata and delayed entry are respected."""

import numpy as np

from pycox_dha._maths.risk_sets import RiskSets


def concordance(risk_sets: RiskSets, scores: np.ndarray, weights: np.ndarray) -> float:
    """Return how often an event has a higher score than a row that was at risk and outlasted it.

    Tied scores count a half, and a pair counts as the product of its `weights`. The result is NaN
    if there is no such pair.
    """
    is_event, late = risk_sets.is_event, risk_sets.first > 0
    # A row counts for the events before its exit, less those before its entry. Censoring comes
    # after the events of its own time.
    marks = np.concatenate([2 * risk_sets.last + ~is_event, 2 * risk_sets.first[late] - 1])
    signed, ranked = np.append(weights, -weights[late]), np.append(scores, scores[late])
    order = np.argsort(ranked)
    ranked = ranked[order]
    events = order[order < len(scores)]
    events = events[is_event[events]]
    lower, not_higher = (np.searchsorted(ranked, scores[events], s) for s in ("left", "right"))
    edges = np.stack([np.zeros_like(lower), lower, not_higher, np.full_like(lower, len(marks))])
    below, up_to, pairs = (
        _sum_later(marks[order], signed[order], marks[events], edges) @ (weights[events])
    )
    return float((below + up_to) / (2 * pairs)) if pairs > 0 else np.nan


def _sum_later(
    marks: np.ndarray, weights: np.ndarray, keys: np.ndarray, edges: np.ndarray
) -> np.ndarray:
    """Sum the `weights` whose mark exceeds each key, from ``edges[0]`` up to each later edge.

    This is a wavelet matrix. Each pass settles the marks that first differ from a key in one bit,
    then regroups the marks by that bit, so all queries take O(n log m) together.
    """
    total = np.zeros((len(edges) - 1, len(keys)))
    for bit in reversed(range(int(marks.max()).bit_length())):
        is_set, key_is_set = (marks >> bit) & 1 == 1, (keys >> bit) & 1 == 1
        above = np.append(0, np.cumsum(weights * is_set))[edges]
        total += (above[1:] - above[0]) * ~key_is_set
        clear = np.append(0, np.cumsum(~is_set))
        before = clear[edges]
        edges = np.where(key_is_set, clear[-1] + edges - before, before)
        order = np.argsort(is_set, kind="stable")
        marks, weights = marks[order], weights[order]
    return total
