"""How long each row has lasted, and whether it still does."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from pycox_dha._cli.arguments import DAYS_IN
from pycox_dha._cli.dates import Calendar, is_dateless
from pycox_dha._cli.events import cause_codes, check_labels, says_event
from pycox_dha._cli.reading import Chunk, TableFile
from pycox_dha._cli.roles import Roles
from pycox_dha._data.checks import warn

_SIGNS = ("end", "event", "cause", "upper")  # the roles that can show that a row has ended


def days_in_unit(roles: Roles) -> float:
    """Return the length of the model's unit of time."""
    if roles.unit is None:
        raise ValueError("To use dates, give the --unit of time in which the model was fitted.")
    return DAYS_IN[roles.unit]


def start_and_end(chunk: Chunk, roles: Roles, calendar: Calendar) -> tuple[np.ndarray, np.ndarray]:
    """Return both in days, with NaN for no end."""
    start = calendar.days(chunk[str(roles.start)])
    if roles.end is None:
        return start, np.full(len(start), np.nan)
    end = calendar.days(chunk[roles.end], required=False)
    chunk[roles.end].refuse(end < start, f", which is before its start in {roles.start!r}.")
    return start, end


class Tenure:
    """The time survived so far: from dates, from a column, or else none.

    Attributes
    ----------
    columns
        Those of the file that it reads.
    """

    def __init__(self, file: TableFile, roles: Roles, args: Namespace) -> None:
        self._column, self._as_of = args.tenure, args.cutoff
        self._calendar = Calendar(file, args.date_format, roles.time_zone)
        if self._as_of and not roles.start:
            raise ValueError("--as-of needs --start, the column of dates from which time counts.")
        if roles.start and not (self._as_of or self._column):
            raise ValueError(
                "Give --as-of, the day from which to look ahead, such as 2024-12-31. Or name the "
                "column of the time survived so far as --tenure."
            )
        signs = _SIGNS if self._as_of or self._column else ()
        named = {sign: name for sign in signs if (name := getattr(roles, sign))}
        # A file of active rows may lack what the model remembers, but not what an option names.
        found = {s: name for s, name in named.items() if name in file or vars(args).get(s)}
        if roles.end and "end" not in found:
            warn(f"Column {roles.end!r} is missing, so no row has a date of ending.", UserWarning)
        self._last_contact: bool = args.last_contact
        if self._last_contact and not {"event", "cause"} & set(found):
            raise ValueError("--last-contact needs --event or --cause, to tell who has had none.")
        kept: dict[str, Any] = {sign: found.get(sign) for sign in _SIGNS}
        self._roles = replace(roles, **kept)
        origin = roles.start if self._as_of else self._column
        self.columns = [c for c in (origin, *found.values()) if c]
        self.columns += [self._as_of] * (self._as_of in file)

    def of(self, chunk: Chunk) -> tuple[np.ndarray | None, np.ndarray]:
        """Return each row's tenure, or None if risks count from time 0, and which are active."""
        roles, ended = self._roles, np.zeros(len(next(iter(chunk.values())).rows), bool)
        if roles.event:
            ended |= says_event(chunk[roles.event], roles.censored, is_cause=False)
            if not roles.cause and roles.censored is not None and len(roles.causes) == 1:
                check_labels(chunk[roles.event], ended, roles.causes)
        elif roles.upper:
            ended |= np.isfinite(chunk[roles.upper].numbers(infinite=True))
        elif roles.cause and roles.start:  # Beside dates, an active row may have any other label.
            ended |= cause_codes(chunk[roles.cause], roles.causes) > 0
        elif roles.cause:
            ended |= says_event(chunk[roles.cause], roles.censored, is_cause=True)
            check_labels(chunk[roles.cause], ended, roles.causes)
        if self._as_of:
            start, end = start_and_end(chunk, roles, self._calendar)
            today = self._calendar.day_or_column("--as-of", self._as_of, chunk)
            is_alive = self._last_contact & ~ended
            ended = np.where(np.isnan(end), ended, (end <= today) & ~is_alive)
            return (np.fmin(today, end) - start) / days_in_unit(roles), ~ended & (start <= today)
        if roles.end and not self._last_contact:
            ended |= ~is_dateless(chunk[roles.end])
        if not self._column:
            return None, ~ended
        tenure = np.zeros(len(ended))
        tenure[~ended] = chunk[self._column].take(~ended).amounts()
        return tenure, ~ended
