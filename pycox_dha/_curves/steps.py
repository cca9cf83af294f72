"""The curves of a Cox model: one baseline of steps, times each subject's relative risk."""

from collections.abc import Callable, Iterator

import numpy as np

from pycox_dha._curves.discount import Discount
from pycox_dha._curves.query import Source
from pycox_dha._maths.breslow import Baseline

# Curves are an outer product, which is cheapest in one piece. Areas take several passes, so they
# are summed in pieces that stay in the cache.
_CURVE_VALUES = 2**25
_AREA_VALUES = 2**18


class StepCurves:
    """The curves of a `Baseline`, flat after the follow-up. Shapes are as in `Curves`."""

    rule = "A Cox model knows no hazard after it, so the curves stay flat from there."

    def __init__(self, baseline: Baseline, scores: np.ndarray) -> None:
        self.baseline, self.scores, self.risk = baseline, scores, baseline.risk(scores)
        self.origin, self.follow_up = 0.0, max(float(baseline.times[-1]), 1e-300)

    def cumulative_hazard(self, times: np.ndarray, start: np.ndarray | None) -> np.ndarray:
        """Return the hazard between `start` and `times`, shape (T, n)."""
        end, begin = (self.baseline.after(steps.T) for steps in self.passed(times, start))
        with np.errstate(over="ignore"):
            return (self.risk[:, None] * (end - begin)).T

    def passed(self, times: np.ndarray, start: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Return how many of the baseline's times lie behind `times`, and behind `start`."""
        own = self.baseline.times
        if start is None:
            return np.searchsorted(own, times, "right"), np.zeros((1, 1), int)
        # Rounding must not leave a sum such as 0.7 + 0.1 short of a step at 0.8.
        end = np.searchsorted(own, times * (1 + 4 * np.finfo(float).eps), "right")
        return end, np.searchsorted(own, start, "right") * (start > 0)

    def quantile(self, q: np.ndarray, start: np.ndarray | None) -> np.ndarray:
        """Return how long after `start` the risk first reaches each `q`, or `inf`: (Q, n)."""
        start = np.zeros((1, 1)) if start is None else start
        spent = self.baseline.spent(start)
        with np.errstate(divide="ignore"):
            needed = np.maximum(spent - np.log1p(-q) / self.risk, np.nextafter(spent, np.inf))
        step = np.searchsorted(self.baseline.cumulative, needed)
        return np.where(q > 0, np.append(self.baseline.times, np.inf)[step] - start, 0)

    def restricted_mean(
        self, end: np.ndarray, start: np.ndarray | None, discount: Discount
    ) -> np.ndarray:
        """Return the area under the steps from `start` to `end`, shape (1, n)."""
        jumps = np.diff(self.baseline.cumulative, prepend=0) > 0
        edges = np.concatenate([[0], self.baseline.times[jumps], [np.inf]])
        cumulative_at = np.append(0, self.baseline.cumulative[jumps])
        start, area = np.zeros((1, 1)) if start is None else start, np.empty(len(self.risk))
        for rows in _slices(len(area), len(cumulative_at), _AREA_VALUES):
            low, high = (t.T[rows] if t.size > 1 else t for t in (start, end))
            hazard = np.maximum(cumulative_at - self.baseline.spent(low), 0)
            with np.errstate(over="ignore"):
                logs = -self.risk[rows, None] * hazard
            widths = np.diff(discount.worth(edges.clip(low, high) - low))
            area[rows] = np.vecdot(np.exp(logs, out=logs), widths)
        return area[None]


def step_chunks(
    baseline: Baseline, scores: np.ndarray, row_size: int
) -> Iterator[tuple[slice, StepCurves]]:
    """Yield the curves of `scores`, shape (n,), for rows that take `row_size` values each."""
    for rows in _slices(len(scores), row_size, _CURVE_VALUES):
        yield rows, StepCurves(baseline, scores[rows])


def step_source(
    baseline: Baseline, scores: np.ndarray, times: Callable[[], np.ndarray]
) -> Source[StepCurves]:
    """Return what a model with one baseline supplies for rows with these log risks."""
    return Source(lambda row_size: step_chunks(baseline, scores, row_size), len(scores), times)


def _slices(n_rows: int, row_size: int, n_values: int) -> Iterator[slice]:
    size = 1 + n_values // max(row_size, 1)
    return (slice(start, start + size) for start in range(0, max(n_rows, 1), size))
