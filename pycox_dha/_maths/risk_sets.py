"""Weighted sums over risk sets."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
from scipy import sparse

from pycox_dha._data.outcome import Outcome


def group_sums(
    groups: np.ndarray, size: int, values: np.ndarray, matrix: np.ndarray | None = None
) -> np.ndarray:
    """Sum `values` (n,), or the rows of `matrix` (n, p) times them, into `size` groups."""
    if matrix is None:
        return np.bincount(groups, values, size)
    n = len(groups)
    return sparse.csc_array((values, groups, np.arange(n + 1)), shape=(size, n)) @ matrix


class RiskSets:
    """Who is at risk, and who has an event, at each distinct exit time of a validated outcome.

    No risk set's sum is found as a difference of two others, so a huge value in one costs the
    others no precision.

    Parameters
    ----------
    outcome
        The outcome of n rows.
    strata : shape (n,), optional
        Codes from 0, with none skipped. A risk set holds rows of one stratum only.

    Attributes
    ----------
    times : shape (m,)
        The distinct durations, ascending, one stratum after another.
    bounds : shape (n_strata + 1,)
        Where each stratum starts in `times`, and then m.
    first, last : shape (n,)
        The positions in `times` between which each row is at risk, both included.
    is_event : shape (n,)
    """

    def __init__(self, outcome: Outcome, strata: np.ndarray | None = None) -> None:
        self.times, self.last = np.unique(outcome.durations, return_inverse=True)
        self.is_event = outcome.events > 0
        self.bounds = np.array([0, len(self.times)])
        self.first = np.broadcast_to(0, len(self.last))
        if outcome.entry is not None:
            # An entry of 0 is at risk from the start, also for events recorded at 0.
            self.first = np.searchsorted(self.times, outcome.entry, "right") * (outcome.entry > 0)
        self._stratum = None
        if strata is not None and strata.any():
            span = len(self.times)
            keys, self.last = np.unique(strata * span + self.last, return_inverse=True)
            self.first = np.searchsorted(keys, strata * span + self.first)
            self.times, self._stratum = self.times[keys % span], keys // span
            self.bounds = np.searchsorted(self._stratum, np.arange(strata.max() + 2))
        self._blocks = None if outcome.entry is None else list(self._split_intervals())

    def at_risk(self, values: np.ndarray, matrix: np.ndarray | None = None) -> np.ndarray:
        """Sum `values` (n,), or `matrix` (n, p) times them, over the rows at risk at each time."""
        m = len(self.times)
        if self._blocks is None:
            return self.accumulate(group_sums(self.last, m, values, matrix), backwards=True)
        total = np.zeros((m,) if matrix is None else (m, matrix.shape[1]))
        for width, rows in self._blocks:
            part = values[rows], None if matrix is None else matrix[rows]
            total += _scan_blocks(group_sums(self.last[rows], m, *part), width or 1, backwards=True)
            if width:
                total += _scan_blocks(group_sums(self.first[rows], m, *part), width)
        return total

    def events(self, values: np.ndarray | float) -> np.ndarray:
        """Sum `values`, shape (n,), over the rows with an event at each time."""
        return np.bincount(self.last, values * self.is_event, len(self.times))

    def surviving(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, shape (n,), over the rows at risk at each time that have no event then.

        `at_risk` less `events` would lose the survivors beside a few huge values that die.
        """
        m, values = len(self.times), values * (self.first <= self.last)
        staying = self.at_risk(values) - np.bincount(self.first, values, m + 1)[:m]
        staying[self.bounds[:-1]] = 0
        return np.roll(staying.clip(0), -1) + np.bincount(self.last, values * ~self.is_event, m)

    def while_at_risk(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, shape (m,) or (m, p), over the times at which each row is at risk."""
        if self._blocks is None:
            return self.accumulate(values).take(self.last, axis=0)
        total = np.zeros((len(self.last), *values.shape[1:]))
        for width, rows in self._blocks:
            part = _scan_blocks(values, width or 1)[self.last[rows]]
            if width:
                part += _scan_blocks(values, width, backwards=True)[self.first[rows]]
            total[rows] = part
        return total

    def accumulate(self, values: np.ndarray, backwards: bool = False) -> np.ndarray:
        """Return the running sum of `values`, shape (m,) or (m, p), within each stratum."""
        way = slice(None, None, -1 if backwards else 1)
        if self._stratum is None:
            total = np.empty(values.shape)
            np.cumsum(values[way], axis=0, out=total[way])
            return total
        by_stratum = pd.DataFrame(values[way]).groupby(self._stratum[way], sort=False)
        return by_stratum.cumsum(skipna=False).to_numpy()[way].reshape(values.shape)

    def _split_intervals(self) -> Iterator[tuple[int, np.ndarray]]:
        """Group the rows by the highest bit in which `first` and `last` differ.

        In blocks of that width, a row's interval is the end of one block and the start of the
        next, which are both running sums. Width 0 holds the rows at risk at a single time.
        """
        bits = np.where(self.first <= self.last, np.frexp(self.first ^ self.last)[1], -1)
        for bit in np.unique(bits[bits >= 0]):
            yield (1 << int(bit)) // 2, np.flatnonzero(bits == bit)


def _scan_blocks(values: np.ndarray, width: int, backwards: bool = False) -> np.ndarray:
    """Return running sums that start again at each multiple of `width`."""
    padded = np.zeros((len(values) + -len(values) % width, *values.shape[1:]))
    padded[: len(values)] = values
    blocks = padded.reshape(len(padded) // width, width, *values.shape[1:])
    blocks = blocks[:, ::-1] if backwards else blocks
    np.cumsum(blocks, axis=1, out=blocks)
    return padded[: len(values)]
