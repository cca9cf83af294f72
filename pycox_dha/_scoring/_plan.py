"""Which metrics, at which times, are valid for an outcome."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, listed
from pycox_dha._data.outcome import Outcome
from pycox_dha._scoring._metrics import METRICS

_GRID_POINTS = 100


class Plan(NamedTuple):
    """What to compute, the same for every model and fold.

    Attributes
    ----------
    metrics
        The metrics, all valid for the outcome.
    optional
        Whether they are defaults, so that a model may leave out one that it cannot give.
    times, grid : ascending and distinct
        The horizons, and the times that the Brier score is integrated over.
    n_causes
        The highest event code.
    """

    metrics: tuple[str, ...]
    optional: bool
    times: np.ndarray
    grid: np.ndarray
    n_causes: int

    @property
    def horizons(self) -> np.ndarray:
        """The times that need censoring weights: `times`, and the end of `grid`."""
        return np.union1d(self.times, self.grid[-1:])

    def reads(self, kind: str) -> bool:
        """Tell whether some metric takes this kind of prediction."""
        return any(METRICS[name].reads == kind for name in self.metrics)

    def without(self, *kinds: str) -> Plan:
        """Return the plan less the metrics that take these kinds of prediction."""
        names = tuple(name for name in self.metrics if METRICS[name].reads not in kinds)
        return self._replace(metrics=names, grid=self.grid[: 0 if "grid" in kinds else None])


def make_plan(
    outcome: Outcome,
    parts: Sequence[Outcome],
    metrics: str | Sequence[str] | None,
    times: ArrayLike | None,
    grid: ArrayLike | None,
    n_causes: int,
    likelihood_only: str | None,
) -> Plan:
    """Plan the scores of `outcome`, at times that each of the training and test `parts` reaches."""
    n_causes = max(n_causes, *(int(part.events.max()) for part in parts))
    plan = Plan(tuple(METRICS), metrics is None, np.empty(0), np.empty(0), n_causes)
    if likelihood_only:
        plan = plan.without("horizon", "grid", "curves")
    elif n_causes > 1:
        plan = plan.without("curves")
    names = plan.metrics if metrics is None else _metric_names(metrics)
    if refused := [name for name in names if name not in plan.metrics]:
        kind = (
            likelihood_only
            or f"competing risks. The events are coded up to {n_causes}; if 1 means censored "
            "and 2 the event, as in R, subtract 1"
        )
        raise ValueError(f"{listed(refused)} is not valid with {kind}. Use {listed(plan.metrics)}.")
    plan, limit = plan._replace(metrics=names), min(part.durations.max() for part in parts)
    if plan.reads("horizon") or (plan.reads("grid") and grid is None):
        horizons = _event_quartiles(outcome, limit) if times is None else reached(times, limit)
        plan = plan._replace(times=horizons)
    if not plan.reads("grid"):
        return plan
    if grid is None:
        return plan._replace(grid=np.linspace(0, plan.times[-1], _GRID_POINTS))
    if len(points := reached(grid, limit, "grid")) < 2:
        raise ValueError("grid needs at least two different times to integrate over.")
    return plan._replace(grid=points)


def reached(times: ArrayLike, limit: float, name: str = "times") -> np.ndarray:
    """Return the distinct `times`, ascending, unless follow-up ends at a `limit` before them."""
    times = np.unique(as_times(times, name))
    if times[-1] > limit:
        raise ValueError(
            f"{name} reaches {times[-1]:g}, but follow-up in y ends at {limit:g}: in some training "
            f"or test rows nobody is followed past {limit:g}, so give earlier times."
        )
    return times


def _metric_names(metrics: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([metrics] if isinstance(metrics, str) else metrics))
    if not names or not set(names) <= set(METRICS):
        raise ValueError(f"metrics must be among {listed(METRICS)}, but is {metrics!r}.")
    return names


def _event_quartiles(outcome: Outcome, limit: float) -> np.ndarray:
    quartiles = np.quantile(event_times(outcome), [0.25, 0.5, 0.75])
    earlier = outcome.durations[outcome.durations < limit]
    if not len(earlier):
        raise ValueError(
            f"No duration is below {limit:g}, where follow-up ends, so there is no horizon that "
            "some rows outlive and others do not. Score more rows."
        )
    return np.unique(np.where(quartiles < limit, quartiles, earlier.max()))


def event_times(outcome: Outcome) -> np.ndarray:
    """Return the times of the events that count."""
    return outcome.durations[outcome.events * outcome.weights_or_one > 0]


def round_times(events: np.ndarray) -> np.ndarray:
    """Return the quartiles of the event times, rounded down to two digits."""
    quartiles = np.quantile(events, [0.25, 0.5, 0.75], method="inverted_cdf")
    units = 10 ** (np.floor(np.log10(quartiles.clip(1e-300))) - 1)
    rounded = [float(f"{value:.2g}") for value in np.floor(quartiles / units + 1e-9) * units]
    return np.unique(np.minimum(rounded, quartiles))
