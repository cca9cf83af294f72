"""Start-stop rows as forecasts: what was known at a landmark, and what happened after it."""

import math
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_pandas, as_times, check_aligned, listed
from pycox_dha._data.histories import JOINED, in_time_order
from pycox_dha._data.outcome import as_outcome
from pycox_dha._data.table import as_frame

_COLUMN = "landmark"
_MOST_CELLS = 2**30


def landmark_table(
    X: Any,
    y: object,
    groups: ArrayLike,
    landmarks: ArrayLike | None = None,
    window: float | None = None,
) -> tuple[Any, pd.DataFrame, pd.Series]:
    """Turn start-stop rows into rows for a model that forecasts from a landmark time.

    Each subject who is at risk just after a landmark gets a row, with the covariates that held
    then, and the time from then to their next event. Nothing recorded later is a covariate.

    Parameters
    ----------
    X : table or array of n rows
        The covariates, as known at each row's entry.
    y : table or Target of n rows
        The rows' ``entry``, ``duration`` and ``event``, and optionally ``weights``.
    groups : array of shape (n,)
        The subject of each row.
    landmarks : array, optional
        The times to forecast from. The default is each row's own entry, which is every visit.
    window : float, optional
        How far ahead to look. Follow-up is censored there, and at any gap between a subject's rows.

    Returns
    -------
    X : DataFrame or ndarray of m rows
        The covariates, with a last column ``"landmark"``, which new rows need too. An array stays
        an array.
    y : DataFrame of m rows
        ``duration``, counted from the landmark, ``event``, and any ``weights``.
    groups : Series of shape (m,)
        The subjects. Give it to ``fit`` and to `evaluation`, so that each one's rows stay together.
    """
    check_aligned(X, y, groups)
    frame = as_frame(X)
    if _COLUMN in frame.columns:
        raise ValueError(f"X already has a column {_COLUMN!r}. Rename it.")
    outcome = as_outcome(y, n_causes=None, n_rows=len(frame), groups=groups, need_events=False)
    starts, stops = outcome.entry_or_zero, outcome.durations
    order, continues = in_time_order(outcome)
    if outcome.entry is None and len(np.unique(np.asarray(outcome.subjects))) < len(order):
        raise ValueError("Some subjects have several rows, so y needs each row's 'entry'.")
    reach = math.inf if window is None else as_times(window, "window").item()
    if not reach:
        raise ValueError("window must be above 0.")
    if landmarks is None:
        rows = order[stops[order] > starts[order]]
        at = starts[rows]
    else:
        times = np.unique(as_times(landmarks, "landmarks"))
        first = np.searchsorted(times, starts[order])
        counts = np.searchsorted(times, stops[order]) - first
        if counts.sum() * (frame.shape[1] + 4) > _MOST_CELLS:
            raise ValueError(f"That would make {counts.sum():,} rows. Give fewer landmarks.")
        rows = order.repeat(counts)
        at = times[np.arange(len(rows)) + (first - counts.cumsum() + counts).repeat(counts)]
        if len(empty := np.setdiff1d(times, at)):
            raise ValueError(
                f"Nobody is at risk after landmark {listed(empty)}. The rows run from "
                f"{starts.min():g} to {stops.max():g}."
            )
    # A run of a subject's rows ends with an event, a gap or their last row.
    is_last, last = ~continues | (outcome.events[order] > 0), np.empty_like(order)
    last[order] = order[is_last][is_last.cumsum() - is_last]
    ahead = stops[last[rows]] - at
    result = {
        "duration": np.minimum(ahead, reach),
        "event": outcome.events[last[rows]] * (ahead <= reach * (1 + JOINED)),
    }
    if outcome.weights is not None:
        result["weights"] = outcome.weights[rows]
    stacked = frame.iloc[rows].reset_index(drop=True).assign(**{_COLUMN: at})
    ids = pd.Series(np.asarray(groups).reshape(-1)[rows], name=getattr(groups, "name", None))
    is_table = isinstance(as_pandas(X), pd.DataFrame)
    return stacked if is_table else stacked.to_numpy(), pd.DataFrame(result), ids
