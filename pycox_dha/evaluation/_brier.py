"""The Brier score, and other losses at a horizon, under censoring weights."""

from collections.abc import Callable

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha.evaluation._censoring import Weights

# Takes the predicted chance of being free of a cause, which it may overwrite, and whether so.
Loss = Callable[[np.ndarray, np.ndarray], np.ndarray]


def squared_error(free: np.ndarray, is_free: np.ndarray) -> np.ndarray:
    """Return ``(free - is_free) ** 2``, in the memory of `free`."""
    free -= is_free
    return np.square(free, out=free)


def losses_at(
    loss: Loss, free: np.ndarray, outcome: Outcome, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the loss of `free`, shape (causes, times, rows), and which rows outlive each time.

    A row that outlives a time takes the weight of that time, and any other that of its own end.
    `free` may be overwritten.
    """
    alive = outcome.durations > times[:, None]
    causes = np.arange(1, len(free) + 1)[:, None, None]
    return loss(np.asarray(free, float, "C"), alive | (outcome.events != causes)), alive


class Brier:
    """The Brier score of each cause k, gathered from batches of rows.

    With F the predicted incidence, T a row's duration and G the chance of being uncensored,

        B(t) = mean of w(t) * (F(t) - [T <= t and the cause is k]) ** 2,

    where w(t) is ``1 / G(t)`` if T > t, ``1 / G(T-)`` after an event, and 0 after censoring.

    Parameters
    ----------
    integrated
        Whether to average over `times`, by the trapezoid rule.
    by_row
        Whether to keep what a selection of the rows needs, which is a value a row and time.
    """

    def __init__(
        self, outcome: Outcome, n_causes: int, times: np.ndarray, integrated: bool, by_row: bool
    ) -> None:
        self.outcome, self.times = outcome, times
        self.reported = times[-1:] if integrated else times
        self._shares = _time_shares(times)[None] if integrated else None
        self._ended = np.empty((n_causes, len(self.reported), len(outcome)))
        self._outliving: np.ndarray = np.zeros((n_causes, len(times)))
        self._by_row = np.empty((n_causes, len(times), len(outcome) * by_row), np.float32)

    def add(self, rows: slice, free: np.ndarray) -> None:
        """Take the chance that `rows` are free of each cause, shape (causes, times, rows)."""
        errors, alive = losses_at(squared_error, free, self.outcome.take(rows), self.times)
        outliving = errors * alive
        errors -= outliving
        self._ended[..., rows] = self._averaged(errors)
        self._outliving += outliving.sum(axis=2)
        if self._by_row.size:
            self._by_row[..., rows] = outliving

    def scores(self, weights: Weights, copies: np.ndarray | None) -> np.ndarray:
        """Score all rows, or `copies` of each, under their `weights`: (causes, reported)."""
        outliving, at_events, n = self._outliving, weights.events, len(self.outcome)
        if copies is not None:
            outliving = self._by_row @ copies.astype(np.float32)
            at_events, n = at_events * copies, copies.sum()
        outliving = self._averaged((outliving * weights.outliving(self.times))[..., None])
        return (outliving[..., 0] + self._ended @ at_events) / n

    def _averaged(self, values: np.ndarray) -> np.ndarray:
        return values if self._shares is None else self._shares @ values


def _time_shares(grid: np.ndarray) -> np.ndarray:
    """Return the trapezoid rule's weights, summing to 1."""
    if grid[-1] == grid[0]:
        return np.full(len(grid), 1 / len(grid))
    return np.convolve(np.diff(grid), [0.5, 0.5]) / (grid[-1] - grid[0])
