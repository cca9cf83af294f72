"""One model's predictions, read once in the forms that the metrics take."""

import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pycox_dha._data.checks import ExtrapolationWarning, as_numbers, refuse_rows
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.concordance import first_distinct_step
from pycox_dha._scoring._cohort import Estimate, Sample
from pycox_dha._scoring._host_curves import step_at
from pycox_dha._scoring._metrics import METRICS, OnGrid, WholeCurves
from pycox_dha._scoring._plan import Plan
from pycox_dha._scoring._predictions import BATCH_VALUES, Predictions, check_causes

_FEWEST_STEPS = 32
_CACHED_VALUES = 2**17


class Key(NamedTuple):
    """Which score a row of a table holds. A metric with no cause or time has None."""

    metric: str
    cause: int | None = None
    time: float | None = None


Samples = Callable[[float | None, int | None], Sample]  # by horizon and cause


class Forecast:
    """Predicts in batches, and keeps what the metrics of `plan` need of each row.

    `outcome` counts from where the predictions do, and `given` from the origin.

    Attributes
    ----------
    risks : shape (causes, horizons, n)
    """

    def __init__(self, source: Predictions, plan: Plan, outcome: Outcome, given: Outcome) -> None:
        if plan.reads("likelihood") and not hasattr(source.model, "log_likelihood"):
            plan = plan.without("likelihood")
            if not (plan.optional and plan.metrics):
                raise no_likelihood("This model")
        self.plan = plan
        # Some test row usually outlasts the training rows. Its pairs and likelihood count.
        with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
            if plan.reads("likelihood"):
                y = replace(given, weights=None).as_given()
                values = as_numbers(source.model.log_likelihood(source.X, y), "The log-likelihood")
                self._likelihood = values.astype(float).ravel()
                broken = np.isnan(self._likelihood)
                refuse_rows(broken, given.durations, "The log-likelihood is NaN", "Check the fit.")
            if plan.without("likelihood").metrics:
                self._read_curves(source, outcome)

    def scores(self, samples: Samples) -> Iterator[tuple[Key, Sample, Estimate]]:
        """Yield every score of the plan, by metric, cause and time."""
        for metric in self.plan.metrics:
            for cause, time, predictions in self._inputs(METRICS[metric].reads):
                sample = samples(time, cause)
                yield Key(metric, cause, time), sample, METRICS[metric].compute(sample, predictions)

    def _inputs(self, kind: str) -> Iterator[tuple[int | None, float | None, object]]:
        _, _, times, grid, n_causes = self.plan
        if kind == "horizon":
            for cause, column in np.ndindex(n_causes, len(times)):
                yield cause + 1, times[column], self.risks[cause, column]
        elif kind == "grid":
            for cause in range(n_causes):
                yield cause + 1, grid[-1], OnGrid(grid, self._on_grid[cause])
        else:
            yield (1, None, self._curves) if kind == "curves" else (None, None, self._likelihood)

    def _read_curves(self, source: Predictions, outcome: Outcome) -> None:
        (_, _, times, grid, n_causes), n = self.plan, len(outcome)
        starts = event_times = np.empty(0)
        survival = np.empty((0, n))
        if self.plan.reads("curves"):
            table = source.table
            if table is not None and table.breaks is not None and source.after is None:
                starts, survival = table.breaks, table.values[0]
            else:
                starts, event_times = _event_steps(outcome)
                survival = np.empty((len(event_times), n))
        self.risks = np.empty((n_causes, len(times), n))
        precision = float if len(grid) * n < BATCH_VALUES else np.float32
        self._on_grid = np.empty((n_causes, len(grid), n), precision)
        asked = np.unique(np.concatenate([times, grid, event_times]))
        for rows, curves in source.batches(asked if len(asked) else np.zeros(1)):
            check_causes(len(curves.values), n_causes)
            for risks, at in ((self.risks, times), (self._on_grid, grid)):
                np.subtract(1, curves.at(at, asked)[:n_causes], out=risks[..., rows], dtype=float)
            # A few steps at a time stay in the cache, and spare a copy of the whole table.
            size = 1 + _CACHED_VALUES // curves.values.shape[2]
            for part in (slice(i, i + size) for i in range(0, len(event_times), size)):
                # As in pycox, an event before the first step of a curve is read at that step.
                survival[part, rows] = curves.at(event_times[part], asked, start_at_one=False)[0]
        self.risks.clip(0, 1, out=self.risks)
        if len(starts):
            own = step_at(starts, outcome.durations).clip(0)
            steps = own.clip(first_distinct_step(survival))
            # Before the curves part all pairs are tied, which earns nothing in Antolini's index.
            # A model that takes `times` hides its first step, so the parting stands in for it.
            as_they_are = (curves.breaks is not None) | (outcome.durations == 0)
            self._curves = WholeCurves(survival, steps, np.where(as_they_are, own, steps))


def no_likelihood(subject: str) -> ValueError:
    """Return the error for a model that cannot give the held-out likelihood."""
    return ValueError(
        f"{subject} has no `log_likelihood` method. Only a model with a density, such as DHA, has "
        "a held-out likelihood, and no other metric is valid with start-stop rows or intervals. "
        "To score forecasts from changing covariates, see `landmark_table`."
    )


def _event_steps(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Return where each step of the curves starts, and the time at which it is read.

    Both are the event times. If the table would be too large, runs of neighbouring events share
    the time of their middle one.
    """
    ordered = np.sort(outcome.durations[outcome.events > 0])
    starts = times = np.unique(ordered) if len(ordered) else np.zeros(1)
    most = max(BATCH_VALUES // len(outcome), _FEWEST_STEPS)
    if len(times) > most:
        starts = np.unique(ordered[np.arange(most) * len(ordered) // most])
        edges = np.append(np.searchsorted(ordered, starts), len(ordered))
        times = ordered[(edges[:-1] + edges[1:]) // 2]
    return starts, times
