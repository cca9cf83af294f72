"""A file's outcome, from durations, visit bounds or dates."""

from argparse import Namespace
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd

from pycox_dha._cli.dates import Calendar, as_text
from pycox_dha._cli.events import event_codes
from pycox_dha._cli.reading import Chunk, TableFile
from pycox_dha._cli.roles import Roles
from pycox_dha._data.checks import warn
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._data.subjects import repeat
from pycox_dha._scoring._baseline import expected_events

_IMPOSSIBLE = 15  # expected ends, of which a complete file would not show none


class Cohort(NamedTuple):
    """The usable rows of a file, their outcome and subjects, and the roles with causes' labels."""

    chunk: Chunk
    outcome: Outcome
    groups: np.ndarray | None
    roles: Roles


def outcome_columns(file: TableFile, roles: Roles, args: Namespace) -> list[str]:
    """Return the columns that have a role, and any that hold each row's own window of dates."""
    return [*roles.columns, *(c for c in (args.cutoff, args.observed_from) if c in file)]


def read_cohort(file: TableFile, roles: Roles, args: Namespace, others: Iterable[str]) -> Cohort:
    """Read the outcome, and the `others` among the columns."""
    chunk = file.read([*outcome_columns(file, roles, args), *others])
    if roles.start:
        y, roles = _from_dates(
            chunk, roles, args, Calendar(file, args.date_format, roles.time_zone)
        )
    elif args.cutoff or args.observed_from:
        raise ValueError("--cutoff and --observed-from go with --start and --end.")
    else:
        y, roles = _from_times(chunk, roles)
    if roles.weights:
        y["weights"] = pd.Series(chunk[roles.weights].amounts())
    chunk = {name: cells.take(y.index.to_numpy()) for name, cells in chunk.items()}
    groups = None
    # One person's spells each count from their own start, so with entry they would seem to overlap.
    if roles.id and not (roles.start and args.observed_from):
        ids = chunk[roles.id]
        codes, texts = ids.distinct
        ids.refuse(texts.eq("").to_numpy()[codes], ", but needs an id in every row.")
        groups = None if texts.nunique() == len(codes) else texts.to_numpy()[codes]
    names = {"events": f"Column {roles.event or roles.cause or roles.end or roles.upper!r}"}
    outcome = as_outcome(y, n_causes=None, groups=groups, intervals=True, names=names)
    if roles.frequency:
        rows, outcome = repeat(outcome, chunk[roles.frequency].amounts())
        chunk = {name: cells.take(rows) for name, cells in chunk.items()}
    return Cohort(chunk, replace(outcome, subjects=None), outcome.subjects, roles)


def _from_times(chunk: Chunk, roles: Roles) -> tuple[pd.DataFrame, Roles]:
    if roles.duration:
        y = {"duration": (exits := chunk[roles.duration].amounts())}
        events, causes = event_codes(chunk, roles, None)
    else:
        lower, cells = chunk[str(roles.lower)].amounts(), chunk[str(roles.upper)]
        exits = np.nan_to_num(cells.numbers(infinite=True), nan=np.inf, posinf=np.inf)
        cells.refuse(exits < lower, f", which is below its {roles.lower!r}.")
        events, causes = event_codes(chunk, roles, np.isfinite(exits))
        cells.refuse(np.isfinite(exits) & (events == 0), ", but that row has no event.")
        y, exits = {"lower": lower, "upper": exits}, np.where(events > 0, exits, lower)
    if roles.entry:
        y["entry"] = entry = chunk[roles.entry].amounts()
        chunk[roles.entry].refuse(
            (entry > exits) | ((entry == exits) & (entry > 0) & (events > 0)),
            ", which is not before that row's end. Both count from the same origin.",
        )
    return pd.DataFrame(y | {"event": events}), replace(roles, causes=causes)


def _from_dates(
    chunk: Chunk, roles: Roles, args: Namespace, calendar: Calendar
) -> tuple[pd.DataFrame, Roles]:
    """Return the outcome of the rows that were seen within the window, by their positions."""
    if not args.cutoff:
        raise ValueError("Give --cutoff, the last day that the file covers, such as 2024-12-31.")
    start, end = calendar.start_and_end(chunk, roles)
    cutoff = calendar.day_or_column("--cutoff", args.cutoff, chunk)
    exits, entry = np.fmin(end, cutoff), start
    left_out = {"start after the cut-off": start > cutoff}
    if args.observed_from:
        first = calendar.day_or_column("--observed-from", args.observed_from, chunk)
        # Someone who leaves on that day is in the file, so is at risk from the day before.
        entry = np.maximum(first - 1, start)
        left_out["end before --observed-from"] = (exits < first) & (start <= cutoff)
    kept = ~np.any([*left_out.values()], axis=0)
    events, causes = np.zeros(len(start), int), roles.causes
    if (known := kept & ~(end > cutoff)).any():
        labels = {name: chunk[name].take(known) for name in roles.columns}
        events[known], causes = event_codes(labels, roles, ~np.isnan(end[known]))
    if not events.any():
        raise ValueError(f"Column {roles.end!r} has no event up to the cut-off, {args.cutoff}.")
    if events[kept].all() and not (roles.event or roles.cause) and roles.censored is None:
        raise ValueError(
            f"Column {roles.end!r} has a date in every row. If some are dates of last contact, "
            "name the --event column. If every row had the event, give --censored ''."
        )
    for reason, rows in left_out.items():
        if rows.any():
            warn(f"{rows.sum():,} rows {reason}, and are left out.", UserWarning)
    if n_late := np.sum(kept & ~known):
        warn(f"{n_late:,} rows end after the cut-off, and count as active until it.", UserWarning)
    _check_window(start[kept], exits[kept], events[kept] > 0, bool(args.observed_from))
    days = roles.days_in_unit()
    y = {"duration": (exits - start) / days, "event": events, "entry": (entry - start) / days}
    return pd.DataFrame(y)[kept], replace(roles, causes=causes)


def _check_window(start: np.ndarray, exits: np.ndarray, ended: np.ndarray, is_late: bool) -> None:
    """Look for a first or a last stretch of the calendar in which, impossibly, nobody left."""
    days = np.unique(exits[ended])
    first, last, pause = days[0], days[-1], 2 * np.diff(days).max(initial=1)
    until = (np.minimum(exits, last) - start).clip(0)
    since = (first - 1 - start).clip(0, until)
    seen = Outcome(until, ended * 1, since)

    def expected(entry: np.ndarray, durations: np.ndarray) -> float:
        unseen = Outcome(durations, 0 * seen.events, entry, np.zeros(len(seen)))
        return expected_events(Outcome.join([seen, unseen]))[len(seen) :].sum()

    if not is_late and first - start.min() > pause and expected(0 * since, since) > _IMPOSSIBLE:
        raise ValueError(
            f"Rows start from {as_text(start.min())}, but none ends before {as_text(first)}. If "
            "the file omits those who had left by some day, give it as --observed-from, or the "
            f"risks will be too low. If it omits nobody, give {as_text(start.min())} there."
        )
    if exits.max() - last > pause and expected(until, exits - start) > _IMPOSSIBLE:
        warn(
            f"No row ends between {as_text(last)} and the cut-off. If the file stops there, give "
            "that day as --cutoff, or the risks will be too low.",
            UserWarning,
        )
