"""How long each row has lasted, and whether it still does."""

from argparse import Namespace
from dataclasses import replace
from typing import Any

import numpy as np

from pycox_dha._cli.dates import Calendar, is_dateless
from pycox_dha._cli.events import cause_codes, check_labels, says_event
from pycox_dha._cli.reading import Chunk, TableFile
from pycox_dha._cli.roles import Roles
from pycox_dha._data.checks import warn

_SIGNS = ("end", "event", "cause", "upper")  # the roles that can show that a row has ended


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
            start, end = self._calendar.start_and_end(chunk, roles)
            today = self._calendar.day_or_column("--as-of", self._as_of, chunk)
            is_alive = self._last_contact & ~ended
            ended = np.where(np.isnan(end), ended, (end <= today) & ~is_alive)
            return (np.fmin(today, end) - start) / roles.days_in_unit(), ~ended & (start <= today)
        if roles.end and not self._last_contact:
            ended |= ~is_dateless(chunk[roles.end])
        if not self._column:
            return None, ~ended
        tenure = np.zeros(len(ended))
        tenure[~ended] = chunk[self._column].take(~ended).amounts()
        return tenure, ~ended
