"""Any survival outcome as one validated target."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pycox_dha._data.checks import as_vector, check_aligned, listed, refuse_rows, select_columns


class Target(NamedTuple):
    """The outcome of each row, observed over ``(entry, duration]``.

    Attributes
    ----------
    durations : shape (n,)
        Time of the event or of censoring, counted from the origin and not from `entry`.
    events : shape (n,)
        0 for censoring, otherwise the cause, from 1 to ``n_causes``.
    entry : shape (n,), optional
        Time at which the row came under observation. The default is 0.
    weights : shape (n,), optional
        Non-negative sample weights.
    """

    durations: Any
    events: Any
    entry: Any = None
    weights: Any = None

    def take(self, rows: Any) -> "Target":
        """Return the rows picked by a NumPy or torch index."""
        return Target(*(None if field is None else field[rows] for field in self))


def as_target(
    outcome: Any,
    *,
    n_causes: int | None = 1,
    n_rows: int | None = None,
    weights: Any = None,
    need_events: bool = True,
    names: Mapping[str, str] | None = None,
) -> Target:
    """Validate an outcome.

    Parameters
    ----------
    outcome
        A `Target`, a tuple of its first two to four fields, a structured array, or a DataFrame
        with ``duration``, ``event`` and optionally ``entry``.
    n_causes
        The highest event code allowed. None allows any.
    n_rows
        The number of covariate rows that the outcome must match.
    weights
        Sample weights, multiplied with the outcome's own.
    need_events
        Whether to refuse an outcome with no events.
    names
        What messages call each field of `Target`, such as the user's column names.

    Returns
    -------
    Target
        Flat arrays, int64 for `events` and float64 otherwise. `entry` is None if all are 0.
    """
    label = {field: field for field in Target._fields} | dict(names or {})
    raw = _fields(outcome)
    check_aligned(*raw, weights)
    durations, events, entry, own_weights, weights = (
        None if values is None else _vector(values, name, n_rows)
        for values, name in zip(
            (*raw, weights), (*(label[f] for f in Target._fields), "sample_weight"), strict=True
        )
    )
    if durations is None or events is None:
        raise TypeError("The target needs both durations and events.")
    lengths = [len(v) for v in (durations, events, entry, own_weights, weights) if v is not None]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise ValueError(f"The target's fields need one length above 0, but have {lengths}.")
    codes = _event_codes(events, label["events"], n_causes)
    if entry is not None:
        refuse_rows(
            (entry > durations) | ((entry == durations) & (entry > 0) & (codes > 0)),
            entry,
            f"{label['entry']} is not before {label['durations']}",
            "A row is at risk over (entry, duration], both counted from the same origin.",
        )
        entry = entry if entry.any() else None
    if own_weights is not None:
        weights = own_weights if weights is None else weights * own_weights
    if need_events and not (codes if weights is None else codes * weights).any():
        raise ValueError(
            f"{label['events']} has no events (with a weight above zero), so there is nothing to "
            "learn. Code an event as 1 and censoring as 0."
        )
    return Target(durations, codes, entry, weights)


def subject_codes(groups: Any, target: Target) -> np.ndarray:
    """Number the subjects of start-stop rows from 0, refusing rows that overlap in time.

    Without `entry` the rows are not intervals of one history, so `groups` only marks clusters.
    """
    groups = np.asarray(groups)
    if groups.size != len(target.durations):
        raise ValueError(f"groups has {groups.size} values for {len(target.durations)} rows.")
    groups = groups.reshape(-1)
    codes = pd.factorize(groups)[0]
    refuse_rows(codes < 0, groups, "groups is missing", "Give every row its subject's id.")
    if target.entry is not None:
        order = np.lexsort((target.durations, target.entry, codes))
        before, after = order[:-1], order[1:]
        slack = 1e-9 * target.durations[before]
        overlap = (codes[before] == codes[after]) & (
            target.entry[after] < target.durations[before] - slack
        )
        if overlap.any():
            a, b = before[overlap][0], after[overlap][0]
            raise ValueError(
                f"Subject {listed([groups[a]])} has overlapping intervals, "
                f"({target.entry[a]:g}, {target.durations[a]:g}] and "
                f"({target.entry[b]:g}, {target.durations[b]:g}]. "
                "Start each row at or after the end of the one before."
            )
    return codes


def _fields(outcome: Any) -> Target:
    if isinstance(outcome, np.ndarray) and outcome.dtype.names:
        fields = outcome.dtype.names
        if {"duration", "event"} <= set(fields):
            outcome = pd.DataFrame(outcome)
        elif len(fields) == 2:
            # scikit-survival puts the event first, under any name.
            time_first = outcome.dtype[1].kind == "b" or fields[1] == "event"
            return Target(*(outcome[f] for f in (fields if time_first else fields[::-1])))
    if isinstance(outcome, pd.DataFrame):
        select_columns(outcome, ["duration", "event"])
        unknown = [c for c in outcome.columns if c not in ("duration", "event", "entry")]
        if unknown:
            raise ValueError(
                f"The target has the unknown column {listed(unknown)}. "
                "Keep only 'duration', 'event' and optionally 'entry'."
            )
        return Target(outcome["duration"], outcome["event"], outcome.get("entry"))
    if isinstance(outcome, tuple | list) and 2 <= len(outcome) <= 4:
        return Target(*outcome)
    raise TypeError(
        "The target y must be (durations, events), a Target, a structured array of event and time, "
        f"or a DataFrame with 'duration' and 'event', but is a {type(outcome).__name__}."
    )


def _vector(values: Any, name: str, n_rows: int | None) -> np.ndarray:
    vector = as_vector(values, name)
    if n_rows not in (None, len(vector)):
        raise ValueError(f"{name} has {len(vector)} rows, but the covariates have {n_rows}.")
    return vector


def _event_codes(events: np.ndarray, name: str, n_causes: int | None) -> np.ndarray:
    refuse_rows(
        events != np.floor(events),
        events,
        f"{name} is not a whole number",
        "Code censoring as 0 and an event as 1, and check that durations come before events.",
    )
    if n_causes is not None and events.max() > n_causes:
        raise ValueError(
            f"{name} holds {listed(np.unique(events).astype(int))}, but only 0 to {n_causes} "
            "are allowed. If 1 means censored and 2 the event, as in R, subtract 1. If the codes "
            f"are competing risks, give a DHA model n_causes={events.max():.0f}, or keep one "
            "cause with `events == cause`."
        )
    return events.astype(np.int64)
