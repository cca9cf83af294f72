"""Which metrics, at which times, are valid for an outcome."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, listed
from pycox_dha._data.outcome import Outcome, as_outcome

AT_HORIZONS = ("uno_c", "brier", "auc")
OF_WHOLE_CURVES = ("integrated_brier", "c_index", "antolini_c")
METRICS = (*AT_HORIZONS, *OF_WHOLE_CURVES, "log_likelihood")
_BY_CAUSE = ("brier", "integrated_brier", "log_likelihood")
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


def scored_outcome(y: object, n_rows: int | None = None, need_events: bool = True) -> Outcome:
    """Validate an outcome to be scored, with any number of causes."""
    outcome = as_outcome(y, n_causes=None, n_rows=n_rows, need_events=need_events, intervals=True)
    if outcome.weights is not None:
        raise ValueError("The metrics take no sample weights. Leave `weights` out of the target.")
    return outcome


def likelihood_only(outcome: Outcome) -> str | None:
    """Name what the outcome has that only the likelihood can score, if it has any such thing."""
    if outcome.upper is not None:
        return "interval censoring ('lower' and 'upper')"
    return None if outcome.entry is None else "delayed entry or start-stop rows"


def make_plan(
    outcome: Outcome,
    parts: Sequence[Outcome],
    metrics: str | Sequence[str] | None,
    times: ArrayLike | None,
    grid: ArrayLike | None = None,
) -> Plan:
    """Plan the scores of `outcome`, at times that each of the training and test `parts` reaches."""
    n_causes = max(int(part.events.max()) for part in parts)
    special = likelihood_only(outcome)
    valid = ("log_likelihood",) if special else _BY_CAUSE if n_causes > 1 else METRICS
    names = valid if metrics is None else _metric_names(metrics)
    refused = [name for name in names if name not in valid]
    if refused:
        kind = (
            special
            or f"competing risks. The events are coded up to {n_causes}; if 1 means censored "
            "and 2 the event, as in R, subtract 1"
        )
        raise ValueError(f"{listed(refused)} is not valid with {kind}. Use {listed(valid)}.")
    horizons = points = np.empty(0)
    limit = min(part.durations.max() for part in parts)
    integrates = "integrated_brier" in names
    if set(names) & set(AT_HORIZONS) or (integrates and grid is None):
        horizons = (
            _event_quartiles(outcome, limit) if times is None else _before(times, limit, "times")
        )
    if integrates and grid is not None:
        points = _before(grid, limit, "grid")
        if len(points) < 2:
            raise ValueError("grid needs at least two different times to integrate over.")
    elif integrates:
        points = np.linspace(0, horizons[-1], _GRID_POINTS)
    return Plan(names, metrics is None, horizons, points, n_causes)


def _metric_names(metrics: str | Iterable[str]) -> tuple[str, ...]:
    names = tuple(dict.fromkeys([metrics] if isinstance(metrics, str) else metrics))
    if not names or not set(names) <= set(METRICS):
        raise ValueError(f"metrics must be among {listed(METRICS)}, but is {metrics!r}.")
    return names


def _event_quartiles(outcome: Outcome, limit: float) -> np.ndarray:
    quartiles = np.quantile(outcome.durations[outcome.events > 0], [0.25, 0.5, 0.75])
    earlier = outcome.durations[outcome.durations < limit]
    if not len(earlier):
        raise ValueError(
            f"No duration is below {limit:g}, where follow-up ends, so there is no horizon that "
            "some rows outlive and others do not. Score more rows."
        )
    return np.unique(np.where(quartiles < limit, quartiles, earlier.max()))


def _before(times: ArrayLike, limit: float, name: str) -> np.ndarray:
    times = np.unique(as_times(times, name))
    if times[-1] >= limit:
        raise ValueError(
            f"{name} reaches {times[-1]:g}, but in some training or test rows nobody is followed "
            f"past {limit:g}. A score needs rows that outlive its time, so give earlier times."
        )
    return times
