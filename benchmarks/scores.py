"""Harrell's C and the integrated Brier score, as Burk et al.'s benchmark defines them."""

import numpy as np


def harrell_c(risk: np.ndarray, y: np.ndarray) -> float:
    """Return Harrell's C. The benchmark compares an event only with strictly later times."""
    lead = pairs = 0
    for time, own in zip(y["time"][y["event"]], risk[y["event"]], strict=True):
        signs = np.sign(own - risk[y["time"] > time])
        lead, pairs = lead + signs.sum(), pairs + len(signs)
    return (1 + lead / pairs) / 2


def uncensored_share(y: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return Kaplan-Meier's estimate for censoring, with the benchmark's floor of 0.001.

    As there, an event is still at risk of censoring at its own time.
    """
    exits, counts = np.unique(y["time"][~y["event"]], return_counts=True)
    remaining = len(y) - np.searchsorted(np.sort(y["time"]), exits)
    curve = np.cumprod([1, *(1 - counts / remaining)])
    return curve[np.digitize(times, exits)].clip(0.001)


def brier_times(y: np.ndarray) -> np.ndarray:
    """Return the distinct test times, up to the first before which over 80% of rows have left."""
    times, before = np.unique(np.sort(y["time"]), return_index=True)
    return times[: np.count_nonzero(before <= 0.8 * len(y)) + 1]


def integrated_brier(survival: np.ndarray, y: np.ndarray, y_train: np.ndarray) -> float:
    """Return the mean over time of Graf's score, for survival at `brier_times`."""
    times = brier_times(y)
    alive = y["time"][:, None] > times
    event_weights = y["event"] / uncensored_share(y_train, y["time"])
    weights = np.where(alive, 1 / uncensored_share(y_train, times), event_weights[:, None])
    return np.trapezoid(np.mean(weights * (alive - survival) ** 2, axis=0), times) / np.ptp(times)
