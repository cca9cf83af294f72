"""The metrics of one model on one test set, or on any selection of its rows."""

import warnings
from typing import NamedTuple

import numpy as np
import pandas as pd

from pycox_dha._data.checks import ExtrapolationWarning, as_numbers, refuse_rows
from pycox_dha._data.outcome import Outcome, Target
from pycox_dha._maths.concordance import (
    TIED_RISK,
    Pairs,
    curve_pairs,
    first_distinct_step,
    risk_pairs,
)
from pycox_dha.evaluation._marginal import censoring_curve
from pycox_dha.evaluation._plan import AT_HORIZONS, Plan
from pycox_dha.evaluation._predictions import BATCH_VALUES, Predictions, check_causes, step_at

_FEWEST_STEPS = 32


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
    return pd.DataFrame({"metric": metric, **causes, "time": time, "value": value})


class Scorer:
    """Predicts once, in batches, and keeps only what the metrics of `plan` need of each row.

    Censoring is estimated from `train`, with the conventions of scikit-survival.
    """

    def __init__(self, source: Predictions, outcome: Outcome, train: Outcome, plan: Plan) -> None:
        self.outcome, self.plan, self.metrics = outcome, plan, plan.metrics
        if "log_likelihood" in plan.metrics and not hasattr(source.model, "log_likelihood"):
            self.metrics = tuple(name for name in plan.metrics if name != "log_likelihood")
            if not (plan.optional and self.metrics):
                raise no_likelihood("This model")
        with warnings.catch_warnings():
            # Some test row usually outlasts the training rows. Its pairs and likelihood count.
            warnings.simplefilter("ignore", ExtrapolationWarning)
            if "log_likelihood" in self.metrics:
                y = Target(outcome.durations, outcome.events, outcome.entry)
                values = source.model.log_likelihood(source.X, y)
                self._likelihood = as_numbers(values, "The log-likelihood").astype(float).ravel()
                broken = np.isnan(self._likelihood)
                refuse_rows(
                    broken, outcome.durations, "The log-likelihood is NaN", "Check the fit."
                )
            if self.metrics != ("log_likelihood",):
                self._read_curves(source, train)

    def scores(self, rows: np.ndarray | None = None, n_subjects: int | None = None) -> list[Score]:
        """Score all rows, or `rows`. The likelihood is a mean over `n_subjects`, or over rows."""
        picked = slice(None) if rows is None else rows
        outcome, times, results = self.outcome.take(picked), self.plan.times, []
        ranked: dict[str, float] = {}
        for metric in self.metrics:
            if metric == "brier":
                means = self._brier[..., picked].mean(axis=2)
                results += [
                    Score(metric, value, times[column], cause + 1)
                    for (cause, column), value in np.ndenumerate(means)
                ]
            elif metric == "integrated_brier":
                means = self._integrated[:, picked].mean(axis=1)
                results += [
                    Score(metric, v, self.plan.grid[-1], k + 1) for k, v in enumerate(means)
                ]
            elif metric in AT_HORIZONS:
                measure, weights = _uno if metric == "uno_c" else _auc, self._weights[picked]
                results += [
                    Score(metric, measure(outcome, -survival[picked], weights, time), time)
                    for time, survival in zip(times, self.free[0], strict=True)
                ]
            elif metric == "log_likelihood":
                total = self._likelihood[picked].sum()
                results.append(Score(metric, total / (n_subjects or len(outcome))))
            else:
                ranked = ranked or self._concordances(outcome, rows)
                results.append(Score(metric, ranked[metric]))
        return results

    def _read_curves(self, source: Predictions, train: Outcome) -> None:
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
            index, uncensored = censoring_curve(train, events_first=True)
            # Rows that end where nobody is left uncensored are past every horizon.
            self._censoring = index, np.append(1 / np.where(uncensored > 0, uncensored, np.inf), 1)
            self._weights = self._inverse_censoring(outcome.durations) * (outcome.events > 0)
        self.free = np.empty((n_causes, len(times), n))
        self._brier, self._integrated = np.empty_like(self.free), np.empty((n_causes, n))
        asked = np.unique(np.concatenate([times, grid, event_times]))
        for rows, curves in source.batches(asked if len(asked) else np.zeros(1)):
            check_causes(len(curves.values), n_causes)
            self._shows_steps = curves.breaks is not None
            self.free[..., rows] = curves.at(times, asked)[:n_causes]
            if "brier" in self.metrics:
                self._brier[..., rows] = self._errors(self.free[..., rows].copy(), times, rows)
            if "integrated_brier" in self.metrics:
                errors = self._errors(curves.at(grid, asked)[:n_causes], grid, rows)
                self._integrated[:, rows] = _time_shares(grid) @ errors
            if len(event_times):
                # As in pycox, an event before the first step of a curve is read at that step.
                self._curves[:, rows] = curves.at(event_times, asked, start_at_one=False)[0]

    def _inverse_censoring(self, times: np.ndarray) -> np.ndarray:
        index, inverse = self._censoring
        return inverse[step_at(index, times)]  # position -1 holds the weight before any step

    def _errors(self, free: np.ndarray, times: np.ndarray, rows: slice) -> np.ndarray:
        """Turn `free`, shape (causes, times, rows), into weighted squared errors in place."""
        free = np.asarray(free, dtype=float)
        alive = self.outcome.durations[rows] > times[:, None]
        weights = alive * self._inverse_censoring(times)[:, None]
        weights += ~alive * self._weights[rows]
        for cause, errors in enumerate(free, start=1):
            errors -= alive | (self.outcome.events[rows] != cause)
            errors *= errors
            errors *= weights
        return free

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
        "a held-out likelihood, and no other metric is valid with delayed entry or start-stop rows."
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


def _time_shares(grid: np.ndarray) -> np.ndarray:
    """Return the trapezoid rule's weights, summing to 1."""
    if grid[-1] == grid[0]:
        return np.full(len(grid), 1 / len(grid))
    return np.convolve(np.diff(grid), [0.5, 0.5]) / (grid[-1] - grid[0])


def _uno(outcome: Outcome, risk: np.ndarray, weights: np.ndarray, time: float) -> float:
    cases = np.flatnonzero((outcome.events > 0) & (outcome.durations < time))
    return risk_pairs(outcome, risk, cases).share(weights[cases] ** 2)


def _auc(outcome: Outcome, risk: np.ndarray, weights: np.ndarray, time: float) -> float:
    controls = np.sort(risk[outcome.durations > time])
    cases = np.flatnonzero((outcome.events > 0) & (outcome.durations <= time))
    cases = cases[np.argsort(risk[cases])]  # ordered look-ups stay in the cache
    below = np.searchsorted(controls, risk[cases] - TIED_RISK, "left")
    upto = np.searchsorted(controls, risk[cases] + TIED_RISK, "right")
    return Pairs(below, upto - below, np.full(len(cases), len(controls))).share(weights[cases])
