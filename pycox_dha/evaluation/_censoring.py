"""Weights that let the rows which stay under observation stand for those that were censored."""

from typing import NamedTuple

import numpy as np

from pycox_dha._data.outcome import Outcome


class Weights(NamedTuple):
    """Inverse chances of being uncensored, G.

    Attributes
    ----------
    events : shape (n,)
        ``1 / G(T-)`` for a row with an event at T, and 0 for a censored row.
    breaks : shape (m,)
        The times at which G can fall.
    uncensored : shape (m + 1,)
        G before the first of `breaks`, and then from each on.
    """

    events: np.ndarray
    breaks: np.ndarray
    uncensored: np.ndarray

    def outliving(self, times: np.ndarray) -> np.ndarray:
        """Return ``1 / G(t)``, or NaN where the last rows were censored and none can stand in."""
        chance = self.uncensored[np.searchsorted(self.breaks, times, "right")]
        return 1 / np.where(chance > 0, chance, np.nan)


class Censoring:
    """The Kaplan-Meier estimate of censoring, in an outcome or in any selection of its rows.

    With c(s) rows censored at time s and r(s) rows that outlast it,

        G(t) = prod over s <= t of (1 - c(s) / (c(s) + r(s))).

    An event that ties with a censoring came first, or it would not have been seen. So it is not
    at risk of that censoring, and was seen with the chance G(T-). At every time the weights then
    sum to the number of rows, and those of the events so far give Kaplan-Meier's risk.
    """

    def __init__(self, outcome: Outcome) -> None:
        self._breaks, self._steps = np.unique(outcome.durations, return_inverse=True)
        self._is_event = outcome.events > 0
        self._exits = 2 * self._steps + self._is_event

    def weights(self, copies: np.ndarray | None = None) -> Weights:
        """Estimate censoring from all rows, or from so many `copies` of each, shape (n,)."""
        lost, events = np.bincount(self._exits, copies, 2 * len(self._breaks)).reshape(-1, 2).T
        gone = (lost + events).cumsum()
        uncensored = np.ones(len(lost) + 1)
        np.cumprod(1 - lost / np.maximum(lost + gone[-1] - gone, 1), out=uncensored[1:])
        # Only a row that is left out can lie where G is 0.
        before = np.maximum(uncensored[self._steps], 1e-100)
        return Weights(self._is_event / before, self._breaks, uncensored)
