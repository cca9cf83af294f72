"""Any survival outcome as one validated record."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import (
    as_numbers,
    as_pandas,
    as_vector,
    check_aligned,
    listed,
    refuse_rows,
    require_columns,
)

Positions = np.ndarray | slice
NO_INTERVALS = (
    "The Cox models and the ranking and Brier scores need exact times. For left or interval "
    "censoring use DHA or DHASurvivalAnalysis, and the log-likelihood."
)
# What a table of outcomes calls each field.
_OPTIONAL = {"event": "events", "entry": "entry", "weights": "weights"}
_TIMES = {"duration": "durations", **_OPTIONAL}
_BOUNDS = {"lower": "durations", "upper": "upper", **_OPTIONAL}


class Target(NamedTuple):
    """The outcome of n rows, as a named tuple. A row is at risk over ``(entry, duration]``.

    Parameters
    ----------
    durations : array of shape (n,)
        The time of the event or of censoring, counted from the origin and not from `entry`.
    events : array of shape (n,)
        0 for censoring, and otherwise the cause, counted from 1.
    entry : array of shape (n,), optional
        When the row came under observation. The default is 0.
    weights : array of shape (n,), optional
        Sampling weights, none of them negative.
    """

    durations: Any
    events: Any
    entry: Any = None
    weights: Any = None

    def take(self, rows: Any) -> Target:
        """Pick some rows of every field.

        Parameters
        ----------
        rows : index
            Positions, a slice or a mask, as NumPy or torch takes them.

        Returns
        -------
        Target
            The outcome of those rows.
        """
        return Target(*(None if field is None else field[rows] for field in self))


@dataclass(frozen=True, eq=False)
class Outcome:
    """What `as_outcome` makes of a user's `y`. Every field has shape (n,).

    A row is known to be event-free over ``(entry, durations]``. Its event, if it has one, lies in
    ``(durations, upper]``, or at `durations` if the two are equal.

    Attributes
    ----------
    durations, events, entry, weights
        As in `Target`. `entry` is None if all are 0.
    upper
        None if every event's time is exact. It is infinite in a row with no event.
    subjects
        Each row's subject, numbered from 0, if the user named them.
    """

    durations: np.ndarray
    events: np.ndarray
    entry: np.ndarray | None = None
    weights: np.ndarray | None = None
    upper: np.ndarray | None = None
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

    @property
    def subjects_or_rows(self) -> np.ndarray:
        """Each row's subject, where by default each row is one."""
        return np.arange(len(self)) if self.subjects is None else self.subjects

    @property
    def n_subjects(self) -> int:
        """How many subjects there are."""
        return len(self) if self.subjects is None else int(self.subjects.max()) + 1

    @property
    def is_interval(self) -> np.ndarray:
        """Whether each row has an event whose time is not exact."""
        return self.exits > self.durations

    @property
    def exits(self) -> np.ndarray:
        """When each row was last seen."""
        if self.upper is None:
            return self.durations
        return np.where(self.events > 0, self.upper, self.durations)

    def as_columns(self) -> dict[str, np.ndarray]:
        """Return the columns of a table of this outcome, without the subjects."""
        names = _TIMES if self.upper is None else _BOUNDS
        columns = {column: getattr(self, field) for column, field in names.items()}
        return {column: values for column, values in columns.items() if values is not None}

    def as_given(self) -> Target | pd.DataFrame:
        """Return the outcome in a public form: a `Target`, or with intervals a table."""
        if self.upper is None:
            return Target(self.durations, self.events, self.entry, self.weights)
        return pd.DataFrame(self.as_columns())

    @classmethod
    def join(cls, parts: list[Self]) -> Self:
        """Concatenate outcomes, without their subjects."""
        if len(parts) == 1:
            return replace(parts[0], subjects=None)
        fields = (
            (p.durations, p.events, p.entry_or_zero, p.weights_or_one, p.exits) for p in parts
        )
        durations, events, entry, weights, exits = map(np.concatenate, zip(*fields, strict=True))
        upper = np.where(events > 0, exits, np.inf) if (exits > durations).any() else None
        return cls(durations, events, entry if entry.any() else None, weights, upper)


def as_outcome(
    y: object,
    *,
    n_causes: int | None = 1,
    n_rows: int | None = None,
    weights: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    need_events: bool = True,
    intervals: bool = False,
    names: Mapping[str, str] | None = None,
) -> Outcome:
    """Validate an outcome.

    Parameters
    ----------
    y
        A `Target`, a tuple of its first two to four fields, a structured array, or a table
        with ``duration`` and ``event``, or ``lower`` and ``upper``, and optionally ``entry``
        and ``weights``.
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
    intervals
        Whether to accept events that are known only to lie between two times.
    names
        What messages call each field, such as the user's column names.
    """
    given = {k: v for k, v in (_fields(y) | {"sample_weight": weights}).items() if v is not None}
    label = {field: field for field in (*given, "events")} | dict(names or {})
    check_aligned(*given.values(), groups)
    upper = None
    if "upper" in given:
        label["durations"] = "lower"
        given, upper = _bounds(given, n_causes, intervals)
    if "durations" not in given or "events" not in given:
        raise TypeError("The target needs both durations and events.")
    fields = {name: _vector(values, label[name], n_rows) for name, values in given.items()}
    lengths = [len(values) for values in fields.values()]
    if len(set(lengths)) > 1 or not lengths[0]:
        raise ValueError(f"The target's fields need one length above 0, but have {lengths}.")
    durations, entry = fields["durations"], fields.get("entry")
    events = _event_codes(fields["events"], label["events"], n_causes)
    if entry is not None:
        exact = events > 0 if upper is None else upper == durations
        refuse_rows(
            (entry > durations) | ((entry == durations) & (entry > 0) & exact),
            entry,
            f"{label['entry']} is not before {label['durations']}",
            "A row is at risk over (entry, duration], both counted from the same origin.",
        )
        entry = entry if entry.any() else None
    factors = [fields[name] for name in ("weights", "sample_weight") if name in fields]
    product = np.prod(factors, axis=0) if factors else None
    outcome = Outcome(durations, events, entry, product, upper)
    if need_events:
        require_events(outcome, label["events"])
    return outcome if groups is None else replace(outcome, subjects=subject_codes(groups, outcome))


def require_events(outcome: Outcome, name: str = "events") -> Outcome:
    """Return `outcome`, unless it has no event."""
    if not outcome.weights_or_one[outcome.events > 0].any():
        raise ValueError(
            f"{name} has no events (with a weight above zero), so there is nothing to learn. "
            "Code an event as 1 and censoring as 0."
        )
    return outcome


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
        starts, stops = outcome.entry, outcome.exits
        order = np.lexsort((stops, starts, codes))
        before, after = order[:-1], order[1:]
        overlap = (codes[before] == codes[after]) & (starts[after] < stops[before] * (1 - 1e-9))
        if overlap.any():
            a, b = before[overlap][0], after[overlap][0]
            raise ValueError(
                f"Subject {listed([ids[codes[a]]])} has overlapping intervals, "
                f"({starts[a]:g}, {stops[a]:g}] and ({starts[b]:g}, {stops[b]:g}]. "
                "Start each row at or after the end of the one before. Give each copy of a "
                "subject, as from a bootstrap, an id of its own."
            )
    return codes


def _fields(y: object) -> dict[str, Any]:
    """Return the unchecked fields of `y` by name."""
    if isinstance(y, Outcome):
        return vars(y) | {"subjects": None}
    if (table := as_pandas(y)) is not y:
        return {k: v if v is None else v.array for k, v in _fields(table).items()}  # no labels
    if isinstance(y, np.ndarray) and (names := y.dtype.names):
        if {"duration", "event"} <= set(names) or {"lower", "upper"} <= set(names):
            y = pd.DataFrame(y)
        elif len(names) == 2:
            # scikit-survival puts the event first, under any name.
            time_first = y.dtype[1].kind == "b" or names[1] == "event"
            y = tuple(y[name] for name in (names if time_first else names[::-1]))
    if isinstance(y, pd.DataFrame | Mapping):
        columns = _BOUNDS if "lower" in y or "upper" in y else _TIMES
        if columns is _TIMES and "duration" not in y and "event" not in y:
            raise ValueError("y has no 'duration' and 'event', nor 'lower' and 'upper'.")
        require_columns(
            y if isinstance(y, pd.DataFrame) else pd.DataFrame(columns=[*y]), [*columns][:2]
        )
        if unknown := [column for column in y if column not in columns]:
            raise ValueError(
                f"The target has the unknown column {listed(unknown)}. Keep only {listed(columns)}."
            )
        return {field: y.get(column) for column, field in columns.items()}
    if isinstance(y, tuple | list) and 2 <= len(y) <= 4:
        return Target(*y)._asdict()
    raise TypeError(
        "The target y must be (durations, events), a Target, a structured array of event and time, "
        "or a table with 'duration' and 'event' or with 'lower' and 'upper', but is a "
        f"{type(y).__name__}."
    )


def _bounds(
    given: dict[str, Any], n_causes: int | None, allowed: bool
) -> tuple[dict[str, Any], np.ndarray | None]:
    """Return the other fields, and `upper` if some event's time is not exact."""
    lower, upper = (
        as_numbers(given[k], n).reshape(-1).astype(float)
        for k, n in (("durations", "lower"), ("upper", "upper"))
    )
    if len(lower) != len(upper):
        raise ValueError(f"lower has {len(lower)} values, and upper has {len(upper)}.")
    advice = "Give 0 as lower if the event came before the first visit."
    refuse_rows(np.isnan(lower) | (lower == -np.inf), lower, "lower is missing", advice)
    refuse_rows(np.isnan(upper), upper, "upper is missing", "Give inf if there is no event yet.")
    refuse_rows(upper < lower, upper, "upper is below lower", "The event lies in (lower, upper].")
    seen, advice = np.isfinite(upper), "Give inf if there is no event yet."
    vast = seen & (upper / 1e12 > (lower.max() or np.inf))
    refuse_rows(vast, upper, "upper is far past every visit", advice)
    if not allowed and (upper[seen] > lower[seen]).any():
        raise ValueError(f"y has 'lower' and 'upper' bounds. {NO_INTERVALS}")
    if "events" in given:
        events = _vector(given["events"], "event", len(upper))
        advice = "Beside bounds, event is the cause, and 0 just where upper is inf."
        refuse_rows((events > 0) != seen, events, "event contradicts upper", advice)
    elif (n_causes or 1) > 1:
        raise ValueError("With several causes, y needs a column 'event' for the cause of each row.")
    if "entry" in given:  # an event is known to come after the entry
        entry = _vector(given["entry"], "entry", len(upper))
        refuse_rows(
            (upper <= entry) & (entry > 0), upper, "upper is not after entry", "Drop those."
        )
        lower = np.where(seen & (lower >= 0), np.maximum(lower, entry), lower)
    rest = {name: values for name, values in given.items() if name != "upper"}
    wide = (upper[seen] > lower[seen]).any()
    return {"events": seen, **rest, "durations": lower}, upper if wide else None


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
        "Code censoring as 0 and an event as 1, and check that durations come before events. "
        "Bounds go in a table with the columns 'lower' and 'upper'.",
    )
    if n_causes is not None and events.max() > n_causes:
        raise ValueError(
            f"{name} holds {listed(np.unique(events).astype(int))}, but only 0 to {n_causes} "
            "are allowed. If 1 means censored and 2 the event, as in R, subtract 1. If the codes "
            f"are competing risks, give a DHA model n_causes={events.max():.0f}, or keep one "
            "cause with `events == cause`."
        )
    return events.astype(np.int64)
