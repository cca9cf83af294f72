"""Spikes that one group has plainly, though it is too small to show in the whole cohort."""

import numpy as np
from scipy import sparse
from scipy.ndimage import median_filter
from scipy.special import xlogy

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.chunks import chunks
from pycox_dha._maths.time_scale import TimeScale

_LEAST_DEVIANCE, _LEAST_RATIO = 30.0, 2.0
_WINDOW = 9  # recording intervals, whose median gives a group's usual rate


def with_group_spikes(scale: TimeScale, matrix: np.ndarray, outcome: Outcome) -> TimeScale:
    """Return the clock with jumps around each tied time at which some group's rate stands out.

    A group is the rows with one value of a two-valued column. Its ``O`` events in a recording
    interval stand out from the ``E`` that its usual rate, or its rate just before, would give if
    ``O > 2 E`` and ``2 (O log(O / E) - O + E) > 30``.
    """
    if scale.ties.shape[1] < _WINDOW:
        return scale
    sample = matrix[:: 1 + len(matrix) // 2000]
    low, high = sample.min(axis=0), sample.max(axis=0)
    flags = np.flatnonzero((low < high) & ((sample == low) | (sample == high)).all(axis=0))
    if not len(flags):
        return scale
    edges = scale.clock(scale.origin + scale.ties * (scale.follow_up - scale.origin))
    middles, size = edges.mean(axis=0), edges.shape[1] + 1
    start, stop, width, _ = scale.spans(outcome)
    first, last = np.searchsorted(middles, start), np.searchsorted(middles, stop + width)
    is_event = (outcome.events > 0) & (last > 0) & (np.abs(stop - edges[0, last - 1]) < width / 100)
    totals = np.zeros((3 * size, len(flags) + 1))
    for rows in chunks(len(matrix), len(flags), 2**20):
        x = np.c_[matrix[rows][:, flags] > low[flags], np.ones(len(first[rows]))]
        # Rows are counted once each: a weight says nothing of how sure a spike is.
        cells = np.c_[
            first[rows], size + last[rows], 2 * size + last[rows] * is_event[rows]
        ].ravel()
        marks = sparse.csc_array(
            (np.ones(len(cells)), cells, np.arange(0, len(cells) + 1, 3)), (3 * size, len(x))
        )
        totals += marks @ x
    entered, left, events = np.c_[totals[:, :-1], totals[:, -1:] - totals[:, :-1]].reshape(
        3, size, -1
    )
    at_risk, events = (entered - left).cumsum(axis=0)[:-1], events[1:]
    exposure = at_risk * np.diff(scale.ties, axis=0).T + 1e-12
    rates = (events + 0.5) / exposure
    usual = np.maximum(
        median_filter(rates, (_WINDOW, 1), mode="mirror"), np.vstack([rates[1], rates[:-1]])
    )
    expected = usual * exposure
    deviance = 2 * (xlogy(events, events / expected) - events + expected)
    deviance = (deviance * (events > _LEAST_RATIO * expected)).max(axis=1)
    found = np.argsort(-deviance, kind="stable")[: np.count_nonzero(deviance > _LEAST_DEVIANCE)]
    return scale.with_spikes(edges[:, found].T)
