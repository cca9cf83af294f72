"""Any survival outcome as one validated record."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import (
    as_pandas,
    as_vector,
    check_aligned,
    listed,
    refuse_rows,
    select_columns,
)

Positions = np.ndarray | slice
# What a table of outcomes calls each field.
_COLUMNS = {"duration": "durations", "event": "events", "entry": "entry"}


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
        Non-negative sampling weights.
    """

    durations: Any
    events: Any
    entry: Any = None
    weights: Any = None

    def take(self, rows: Any) -> "Target":
        """Return the rows picked by a NumPy or torch index."""
        return Target(*(None if field is None else field[rows] for field in self))


@dataclass(frozen=True, eq=False)
class Outcome:
    """What `as_outcome` makes of a user's `y`. Every field has shape (n,).

    Attributes
    ----------
    durations, events, entry, weights
        As in `Target`. `entry` is None if all are 0.
    subjects
        Each row's subject, numbered from 0, if the user named them.
    """

    durations: np.ndarray
    events: np.ndarray
    entry: np.ndarray | None = None
    weights: np.ndarray | None = None
    subjects: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.durations)

    def take(self, rows: Positions) -> Self:
        """Return these rows, with their subjects numbered from 0 again."""
        taken = {name: field[rows] for name, field in vars(self).items() if field is not None}
        if self.subjects is not None:
            taken["subjects"] = pd.factorize(taken["subjects"])[0]
        return replace(self, **taken)

    @property
    def entry_or_zero(self) -> np.ndarray:
        """When each row came under observation."""
        return np.broadcast_to(0.0, len(self)) if self.entry is None else self.entry

    @property
    def weights_or_one(self) -> np.ndarray:
        """Each row's sampling weight."""
        return np.broadcast_to(1.0, len(self)) if self.weights is None else self.weights

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Concatenate outcomes, of which only some may have entries or weights."""
        if len(parts) == 1:
            return parts[0]
        fields = ((p.durations, p.events, p.entry_or_zero, p.weights_or_one) for p in parts)
        durations, events, entry, weights = map(np.concatenate, zip(*fields, strict=True))
        return cls(durations, events, entry if entry.any() else None, weights)


def as_outcome(
    y: object,
    *,
    n_causes: int | None = 1,
    n_rows: int | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    need_events: bool = True,
    names: Mapping[str, str] | None = None,
) -> Outcome:
    """Validate an outcome.

    Parameters
    ----------
    y
        A `Target`, a tuple of its first two to four fields, a structured array, or a table
        with ``duration``, ``event`` and optionally ``entry``.
    n_causes
        The highest event code allowed. None allows any.
    n_rows
        The number of covariate rows that the outcome must match.
    weights
        Sampling weights, multiplied with the outcome's own.
    groups
        The subject of each row.
    need_events
        Whether to refuse an outcome with no events.
    names
        What messages call each field, such as the user's column names.
    """
    given = {k: v for k, v in (_fields(y) | {"sample_weight": weights}).items() if v is not None}
    label = {field: field for field in given} | dict(names or {})
    check_aligned(*given.values(), groups)
    if "durations" not in given or "events" not in given:
        raise TypeError("The target needs both durations and events.")
    fields = {name: _vector(values, label[name], n_rows) for name, values in given.items()}
    lengths = [len(values) for values in fields.values()]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise ValueError(f"The target's fields need one length above 0, but have {lengths}.")
    durations, entry = fields["durations"], fields.get("entry")
    events = _event_codes(fields["events"], label["events"], n_causes)
    if entry is not None:
        refuse_rows(
            (entry > durations) | ((entry == durations) & (entry > 0) & (events > 0)),
            entry,
            f"{label['entry']} is not before {label['durations']}",
            "A row is at risk over (entry, duration], both counted from the same origin.",
        )
        entry = entry if entry.any() else None
    factors = [fields[name] for name in ("weights", "sample_weight") if name in fields]
    outcome = Outcome(durations, events, entry, np.prod(factors, axis=0) if factors else None)
    if need_events and not outcome.weights_or_one[events > 0].any():
        raise ValueError(
            f"{label['events']} has no events (with a weight above zero), so there is nothing to "
            "learn. Code an event as 1 and censoring as 0."
        )
    return outcome if groups is None else replace(outcome, subjects=subject_codes(groups, outcome))


def group_codes(groups: ArrayLike, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Number the subjects from 0 in order of first appearance, and return their ids too."""
    groups = np.asarray(groups)
    if groups.size != n_rows:
        raise ValueError(f"groups has {groups.size} values for {n_rows} rows.")
    codes, ids = pd.factorize(groups.reshape(-1))
    refuse_rows(codes < 0, groups, "groups is missing", "Give every row its subject's id.")
    return codes, ids


def subject_codes(groups: ArrayLike, outcome: Outcome) -> np.ndarray:
    """Number the subjects of start-stop rows from 0, refusing rows that overlap in time.

    Without `entry` the rows are not intervals of one history, so `groups` only marks clusters.
    """
    codes, ids = group_codes(groups, len(outcome))
    if outcome.entry is not None:
        starts, stops = outcome.entry, outcome.durations
        order = np.lexsort((stops, starts, codes))
        before, after = order[:-1], order[1:]
        overlap = (codes[before] == codes[after]) & (starts[after] < stops[before] * (1 - 1e-9))
        if overlap.any():
            a, b = before[overlap][0], after[overlap][0]
            raise ValueError(
                f"Subject {listed([ids[codes[a]]])} has overlapping intervals, "
                f"({starts[a]:g}, {stops[a]:g}] and ({starts[b]:g}, {stops[b]:g}]. "
                "Start each row at or after the end of the one before."
            )
    return codes


def _fields(y: object) -> dict[str, Any]:
    """Return the unchecked fields of `y` by name."""
    if isinstance(y, Outcome):
        return vars(y) | {"subjects": None}
    if (table := as_pandas(y)) is not y:
        return {k: v if v is None else v.array for k, v in _fields(table).items()}  # no labels
    if isinstance(y, np.ndarray) and (names := y.dtype.names):
        if {"duration", "event"} <= set(names):
            y = pd.DataFrame(y)
        elif len(names) == 2:
            # scikit-survival puts the event first, under any name.
            time_first = y.dtype[1].kind == "b" or names[1] == "event"
            y = tuple(y[name] for name in (names if time_first else names[::-1]))
    if isinstance(y, pd.DataFrame):
        select_columns(y, ["duration", "event"])
        if unknown := [column for column in y.columns if column not in _COLUMNS]:
            raise ValueError(
                f"The target has the unknown column {listed(unknown)}. "
                "Keep only 'duration', 'event' and optionally 'entry'."
            )
        return {field: y.get(column) for column, field in _COLUMNS.items()}
    if isinstance(y, tuple | list) and 2 <= len(y) <= 4:
        return Target(*y)._asdict()
    raise TypeError(
        "The target y must be (durations, events), a Target, a structured array of event and time, "
        f"or a DataFrame with 'duration' and 'event', but is a {type(y).__name__}."
    )


def _vector(values: ArrayLike, name: str, n_rows: int | None) -> np.ndarray:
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
