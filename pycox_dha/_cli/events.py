"""Which rows have ended, and of what, from labels as people keep them."""

from collections.abc import Sequence

import numpy as np

from pycox_dha._cli.cells import Cells, key
from pycox_dha._cli.reading import Chunk
from pycox_dha._cli.roles import Roles
from pycox_dha._data.checks import listed

_NO, _YES = ("0", "no", "n", "f"), ("1", "yes", "y", "t")  # `key` spells true and false as digits
_MOST_CAUSES = 20
_GAP = ". Fill it in, or give --censored '' if a gap means no event."


def says_event(cells: Cells, censored: Sequence[str] | None, is_cause: bool) -> np.ndarray:
    """Flag the labels that are neither gaps nor `censored`. A plain event must be a plain yes."""
    flags = ~cells.is_gap() & (cause_codes(cells, _NO if censored is None else censored) == 0)
    if not is_cause and censored is None:
        cells.refuse(
            flags & (cause_codes(cells, _YES) == 0),
            ", but an event is 1 and none is 0. Name what means no event, as in `--censored "
            "active`, or `--censored 1` if 2 is the event, as in R. If the values are competing "
            "risks, give the column as --cause.",
        )
    return flags


def check_labels(cells: Cells, flags: np.ndarray, known: Sequence[str]) -> None:
    """Refuse an event whose label is not among those `known` from training, if any are."""
    if known:
        problem = f", but in training an event was {listed(known)}. If it is none, see --censored."
        cells.refuse(flags & (cause_codes(cells, known) == 0), problem)


def event_codes(
    chunk: Chunk, roles: Roles, ended: np.ndarray | None
) -> tuple[np.ndarray, Sequence[str]]:
    """Return each row's cause from 1, or 0 for none, and the causes' labels.

    `ended` flags the rows whose times show an end, and is None if they cannot.
    """
    causes, is_event = roles.causes, ended
    if roles.event:
        cells = chunk[roles.event]
        is_event = says_event(cells, roles.censored, is_cause=False)
        if "" not in (roles.censored or ()):
            gaps = cells.is_gap() & (True if ended is None else ended)
            cells.refuse(gaps, _GAP)
        if ended is not None:
            cells.refuse(is_event & ~ended, ", but that row has no end.")
        if roles.censored is not None and len(found := _labels(cells, is_event)) > 1:
            raise ValueError(
                f"Column {cells.name!r} has {listed(found)} as events. Add to --censored those "
                "that are none. If they are competing risks, give the column as --cause."
            )
        if roles.censored is not None and not roles.cause:
            check_labels(cells, is_event, causes)
            causes = causes or found
    if not roles.cause:
        return np.asarray(is_event, int), causes
    cells = chunk[roles.cause]
    named = says_event(cells, roles.censored, is_cause=True)
    if is_event is None:
        is_event = named
        if roles.censored is not None and "" not in roles.censored:
            cells.refuse(cells.is_gap(), _GAP)
        if roles.censored is None and named.all():
            raise ValueError(
                f"Column {cells.name!r} holds {listed(_labels(cells, named))}. Name what means no "
                "event with --censored, or give --censored '' if every row had one."
            )
    cells.refuse(is_event & cells.is_gap(), ", which has ended. Give it a cause, such as 'other'.")
    causes = causes or _labels(cells, is_event & named)
    if len(causes) > _MOST_CAUSES:
        raise ValueError(f"Column {cells.name!r} has {len(causes)} causes. Group them into a few.")
    codes = cause_codes(cells, causes) * named
    cells.refuse(is_event & named & (codes == 0), f", but the model's causes are {listed(causes)}.")
    cells.refuse(
        ~is_event & (codes > 0),
        ", which is a cause, but that row has no event. Correct it, or add it to --censored.",
    )
    return codes, causes


def cause_codes(cells: Cells, labels: Sequence[str]) -> np.ndarray:
    """Return each cell's place among the `labels`, from 1, or 0 if it is none of them."""
    codes, texts = cells.distinct
    code_of = {key(label): code for code, label in enumerate(labels, 1)}
    return np.array([code_of.get(key(text), 0) for text in texts])[codes]


def _labels(cells: Cells, rows: np.ndarray) -> list[str]:
    """Return one spelling of each label in these `rows`, with numbers in their own order."""
    codes, texts = cells.distinct
    spelt = {key(text): text for text in sorted(texts.iloc[np.unique(codes[rows])], reverse=True)}
    numbers = sorted(filter(str.isdecimal, spelt), key=int)
    return numbers + [spelt[label] for label in sorted(spelt) if not label.isdecimal()]
