"""Weighted sums over risk sets."""

import numpy as np

from pycox_dha._target import Target


class RiskSets:
    """Who is at risk, and who has an event, at each distinct exit time of a validated target.

    Attributes
    ----------
    times : shape (m,)
        The distinct durations, ascending.
    """

    def __init__(self, target: Target) -> None:
        self.times, self._exit = np.unique(target.durations, return_inverse=True)
        self._is_event = target.events > 0
        self._first = None
        if target.entry is not None:
            # An entry of 0 is at risk from the start, also for events recorded at 0.
            self._first = np.searchsorted(self.times, target.entry, "right") * (target.entry > 0)

    def at_risk(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, shape (n,), over the rows at risk at each time."""
        m = len(self.times)
        change = np.bincount(self._exit, values, m)
        if self._first is not None:
            change -= np.bincount(self._first, values, m + 1)[1:]
        return change[::-1].cumsum()[::-1]

    def events(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, shape (n,), over the rows with an event at each time."""
        return np.bincount(self._exit, values * self._is_event, len(self.times))
