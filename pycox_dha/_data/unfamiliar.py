"""Warnings that new rows are unlike the `n_trained` rows that an encoder learnt from."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from scipy.special import bdtrc

from pycox_dha._data.checks import listed, warn
from pycox_dha._data.columns import MISSING, plain_spelling

_FEW_ROWS = 5  # fewer than this show nothing


class UnfamiliarRowsWarning(UserWarning):
    """New rows hold levels, gaps or numbers that the training rows give no reason to expect."""


def warn_if_unseen(
    name: Hashable, unseen: Counter[str], n_rows: int, column: dict[str, Any], n_trained: int
) -> None:
    """Warn of `unseen` levels that are misspelt, or too common to have been missed by chance.

    Good and Turing's estimate of the share of rows with a new level is the share of training
    rows that were alone in theirs. One level that n rows all missed has a share under 3 / n.
    """
    known, most = [key for key in column["known"] if key != MISSING], max(unseen.values())
    spellings = {plain_spelling(key) for key in known}
    expected = 2 * (column.get("n_alone", 0) + 1) / n_trained
    if (
        any(plain_spelling(key) in spellings for key in unseen)
        or _is_too_many(unseen.total(), n_rows, expected)
        or (most >= _FEW_ROWS and _is_too_many(most, n_rows, 3 / n_trained))
        or (unseen.total() == n_rows and len(unseen) > 1 and expected < 1)
    ):
        levels = listed((key for key, _ in unseen.most_common()), 3)
        found = (
            f"none of its training levels, {listed(known, 3)}, but {levels}"
            if unseen.total() == n_rows
            else f"{levels} in {unseen.total():,} of {n_rows:,} rows, but its training levels "
            f"are {listed(known, 6)}"
        )
        warn(
            f"Column {name!r} holds {found}. An unknown level reads as the average. Spell it "
            "as in the training rows, or fit again if it is new.",
            UnfamiliarRowsWarning,
        )


def warn_if_empty(name: Hashable, n_gaps: int, n_rows: int, share: float, n_trained: int) -> None:
    """Warn of a column that is mostly empty now, and had gaps in this `share` of rows."""
    # A few rows cannot show that gaps, which the model knows, have become the rule.
    if 2 * n_gaps <= n_rows or (share and n_gaps < _FEW_ROWS):
        return
    if _is_too_many(n_gaps, n_rows, 2 * (share + 1 / n_trained)):
        warn(
            f"Column {name!r} is empty in {n_gaps:,} of {n_rows:,} rows, but in "
            f"{f'{100 * share:.2g}%' if share else 'none'} of the training rows. A gap is "
            "filled in, so these predictions hardly use the column. Check how it was read or "
            "joined, or fit again without it.",
            UnfamiliarRowsWarning,
        )


def warn_if_outside(name: Hashable, n_outside: int, n_rows: int, ends: Any, n_trained: int) -> None:
    """Warn of a column of numbers that now lies mostly outside the training range, `ends`."""
    if n_outside >= _FEW_ROWS and _is_too_many(n_outside, n_rows, 4 / n_trained):
        warn(
            f"Column {name!r} lies outside its training range, {ends[0]:.4g} to {ends[1]:.4g}, in "
            f"{n_outside / n_rows:.0%} of the rows. The model knows nothing of such values. Check "
            "the column's unit, or fit again.",
            UnfamiliarRowsWarning,
        )


def _is_too_many(count: int, n_rows: int, chance: float) -> bool:
    """Tell whether `count` is over 1% of the rows, and far more than this `chance` a row gives.

    The bar rises with the rows, so that one row can reach it and a fold seldom does by luck.
    """
    return count >= n_rows / 100 and bdtrc(count - 1, n_rows, min(chance, 1)) < 0.05 / n_rows
