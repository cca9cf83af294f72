"""The metrics of one model on one test set, or on any selection of its rows."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from pycox_dha._data.checks import ExtrapolationWarning, as_numbers, refuse_rows
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.concordance import (
    TIED_RISK,
    Pairs,
    curve_pairs,
    first_distinct_step,
    risk_pairs,
)
from pycox_dha.evaluation._brier import Brier
from pycox_dha.evaluation._censoring import Censoring
from pycox_dha.evaluation._plan import AT_HORIZONS, Plan
from pycox_dha.evaluation._predictions import BATCH_VALUES, Predictions, check_causes, step_at

_FEWEST_STEPS = 32
_BRIER_SCORES = ("brier", "integrated_brier")


class Score(NamedTuple):
    """One row of a table of results."""

    metric: str
    value: float
    time: float = np.nan
    cause: int | None = None


def score_table(scores: list[Score], n_causes: int) -> pd.DataFrame:
    """Return `scores` as a tidy table, with a ``cause`` column only for competing risks."""
    metric, value, time, cause = zip(*scores, strict=True)
    causes = {"cause": pd.array(list(cause), dtype="Int64")} if n_causes > 1 else {}
    numbers = {"time": np.array(time), "value": np.array(value)}
    return pd.DataFrame({"metric": np.array(metric, object), **causes, **numbers}, copy=False)


class Scorer:
    """Predicts once, in batches, and keeps only what the metrics of `plan` need of each row.

    Censoring is estimated from the very rows that are scored. `by_row` keeps enough to score
    selections of them, such as resamples and risk groups.
    """

    def __init__(self, source: Predictions, outcome: Outcome, plan: Plan, by_row: bool) -> None:
        self.outcome, self.plan, self.metrics = outcome, plan, plan.metrics
        if "log_likelihood" in plan.metrics and not hasattr(source.model, "log_likelihood"):
            self.metrics = tuple(name for name in plan.metrics if name != "log_likelihood")
            if not (plan.optional and self.metrics):
                raise no_likelihood("This model")
        with warnings.catch_warnings():
            # Some test row usually outlasts the training rows. Its pairs and likelihood count.
            warnings.simplefilter("ignore", ExtrapolationWarning)
            if "log_likelihood" in self.metrics:
                values = source.model.log_likelihood(source.X, outcome.as_given())
                self._likelihood = as_numbers(values, "The log-likelihood").astype(float).ravel()
                broken = np.isnan(self._likelihood)
                refuse_rows(
                    broken, outcome.durations, "The log-likelihood is NaN", "Check the fit."
                )
            if self.metrics != ("log_likelihood",):
                self._read_curves(source, by_row)

    def scores(self, rows: np.ndarray | None = None, n_subjects: int | None = None) -> list[Score]:
        """Score all rows, or `rows`. The likelihood is a mean over `n_subjects`, or over rows."""
        picked = slice(None) if rows is None else rows
        copies = None if rows is None else np.bincount(rows, minlength=len(self.outcome))
        outcome, times, results = self.outcome.take(picked), self.plan.times, []
        ranked: dict[str, float] = {}
        if len(times) or len(self.plan.grid):
            weights = self._censoring.weights(copies)
        for metric in self.metrics:
            if metric in _BRIER_SCORES:
                brier = self._briers[metric]
                results += [
                    Score(metric, value, brier.reported[column], cause + 1)
                    for (cause, column), value in np.ndenumerate(brier.scores(weights, copies))
                ]
            elif metric in AT_HORIZONS:
                measure, at_events = _uno if metric == "uno_c" else _auc, weights.events[picked]
                results += [
                    Score(metric, measure(outcome, -survival[picked], at_events, time), time)
                    for time, survival in zip(times, self.free[0], strict=True)
                ]
            elif metric == "log_likelihood":
                total = self._likelihood[picked].sum()
                results.append(Score(metric, total / (n_subjects or len(outcome))))
            else:
                ranked = ranked or self._concordances(outcome, rows)
                results.append(Score(metric, ranked[metric]))
        return results

    def _read_curves(self, source: Predictions, by_row: bool) -> None:
        outcome, (_, _, times, grid, n_causes) = self.outcome, self.plan
        n, event_times = len(outcome), np.empty(0)
        if {"c_index", "antolini_c"} & set(self.metrics):
            if source.table is not None and source.table.breaks is not None:
                self._curves = source.table.values[0]
                self._steps = step_at(source.table.breaks, outcome.durations).clip(0)
            else:
                event_times, self._steps = _event_steps(outcome)
                self._curves = np.empty((len(event_times), n))
        if len(times) or len(grid):
            self._censoring = Censoring(outcome)
        self.free = np.empty((n_causes, len(times), n))
        self._briers = {
            metric: Brier(outcome, n_causes, at, metric != "brier", by_row)
            for metric, at in zip(_BRIER_SCORES, (times, grid), strict=True)
            if metric in self.metrics
        }
        asked = np.unique(np.concatenate([times, grid, event_times]))
        for rows, curves in source.batches(asked if len(asked) else np.zeros(1)):
            check_causes(len(curves.values), n_causes)
            self._shows_steps = curves.breaks is not None
            self.free[..., rows] = curves.at(times, asked)[:n_causes]
            for brier in self._briers.values():
                brier.add(rows, curves.at(brier.times, asked)[:n_causes])
            if len(event_times):
                # As in pycox, an event before the first step of a curve is read at that step.
                self._curves[:, rows] = curves.at(event_times, asked, start_at_one=False)[0]

    def _concordances(self, outcome: Outcome, rows: np.ndarray | None) -> dict[str, float]:
        steps = self._steps if rows is None else self._steps[rows]
        parting = first_distinct_step(self._curves)
        cases, pairs = curve_pairs(outcome, self._curves, np.maximum(steps, parting), rows)
        # Before the curves part all pairs are tied, which earns nothing in Antolini's own index.
        # A model that takes `times` hides its first step, so there the parting stands in for it.
        tied = (steps[cases] < parting) & (self._shows_steps | (outcome.durations[cases] == 0))
        strict = Pairs(pairs.concordant * ~tied, *pairs[1:])
        return {"c_index": pairs.share(), "antolini_c": strict.share(tie=0.0)}


def no_likelihood(subject: str) -> ValueError:
    """Return the error for a model that cannot give the held-out likelihood."""
    return ValueError(
        f"{subject} has no `log_likelihood` method. Only a model with a density, such as DHA, has "
        "a held-out likelihood, and no other metric is valid with delayed entry, start-stop rows "
        "or intervals."
    )


def _event_steps(outcome: Outcome) -> tuple[np.ndarray, np.ndarray]:
    """Return the times at which to compare curves, and which of them each row is read at.

    They are the event times. If the table would be too large, runs of neighbouring events share
    the time of their middle one.
    """
    ordered = np.sort(outcome.durations[outcome.events > 0])
    starts = times = np.unique(ordered) if len(ordered) else np.zeros(1)
    most = max(BATCH_VALUES // len(outcome), _FEWEST_STEPS)
    if len(times) > most:
        starts = np.unique(ordered[np.arange(most) * len(ordered) // most])
        edges = np.append(np.searchsorted(ordered, starts), len(ordered))
        times = ordered[(edges[:-1] + edges[1:]) // 2]
    return times, step_at(starts, outcome.durations).clip(0)


def _uno(outcome: Outcome, risk: np.ndarray, weights: np.ndarray, time: float) -> float:
    """Return the share of rightly ordered pairs, for events by `time`, weighted ``1 / G(T-)**2``.

    A row censored at T outlives an event at T, so each row of a pair is seen with chance G(T-).
    """
    cases = np.flatnonzero((outcome.events > 0) & (outcome.durations <= time))
    return risk_pairs(outcome, risk, cases).share(weights[cases] ** 2)


def _auc(outcome: Outcome, risk: np.ndarray, weights: np.ndarray, time: float) -> float:
    """Return how often an event by `time`, weighted ``1 / G(T-)``, outranks a row that outlives."""
    controls = np.sort(risk[outcome.durations > time])
    cases = np.flatnonzero((outcome.events > 0) & (outcome.durations <= time))
    cases = cases[np.argsort(risk[cases])]  # ordered look-ups stay in the cache
    below = np.searchsorted(controls, risk[cases] - TIED_RISK, "left")
    upto = np.searchsorted(controls, risk[cases] + TIED_RISK, "right")
    return Pairs(below, upto - below, np.full(len(cases), len(controls))).share(weights[cases])
