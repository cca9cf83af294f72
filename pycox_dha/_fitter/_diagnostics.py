"""Scores, residuals and the proportional-hazards check, from rows that the caller brings."""

from dataclasses import replace
from types import SimpleNamespace
from typing import Any

import numpy as np
import pandas as pd
from lifelines.fitters.mixins import ProportionalHazardMixin
from scipy import special

from pycox_dha._data.checks import listed
from pycox_dha._fitter._equation import Point
from pycox_dha._fitter._fit import Fit, build_equation
from pycox_dha._fitter._likelihood import PartialLikelihood, Ties
from pycox_dha._fitter._predict import by_stratum, log_risks
from pycox_dha._fitter._sample import Sample
from pycox_dha._maths.concordance import within_risk_sets
from pycox_dha._maths.weights import HarmonicWeights

RESIDUALS = ("martingale", "deviance", "schoenfeld", "scaled_schoenfeld", "score", "delta_beta")


def score(fit: Fit, df: pd.DataFrame, method: str) -> float:
    """Score rows under the user's weights only, so that models of any gamma can be compared."""
    if method not in ("log_likelihood", "concordance_index"):
        raise ValueError(
            f"scoring_method must be 'log_likelihood' or 'concordance_index', not {method!r}."
        )
    has_clusters = fit.roles.cluster in getattr(df, "columns", ())
    roles = fit.roles if has_clusters else replace(fit.roles, cluster=None)
    sample = Sample.read(df, roles, need_events=method == "concordance_index")
    scores, weights = log_risks(fit, sample.df), sample.outcome.weights_or_one
    if method == "concordance_index":
        return within_risk_sets(sample.risk_sets, scores, weights)
    scores -= (scores.max() + scores.min()) / 2
    no_covariates, risks = np.empty((len(scores), 0)), weights * np.exp(scores)
    likelihood = PartialLikelihood(Ties(sample.risk_sets), no_covariates, scores, weights, risks)
    return likelihood.value / float(sample.shares.sum())


def residuals(fit: Fit, df: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return residuals in the order of `df`. The Schoenfeld kinds have a row for each event."""
    if kind not in RESIDUALS:
        raise ValueError(f"kind must be one of {listed(RESIDUALS)}, but is {kind!r}.")
    if kind in ("martingale", "deviance"):
        return _outcome_residuals(fit, df, kind)
    point = _training_point(fit, df)
    equation, sample = point.equation, point.equation.sample
    index = sample.df.index
    if kind == "score":
        values = point.likelihood.score_residuals() * equation.scales
    elif kind == "delta_beta":
        bread = point.inverse_jacobian
        values = point.influence() @ bread.T / equation.scales
    else:
        index, values = index[sample.risk_sets.is_event], _schoenfeld(point)
        if kind == "schoenfeld":
            values *= equation.scales
        else:
            n_events = (sample.outcome.weights_or_one * point.weights) @ sample.risk_sets.is_event
            values = n_events * values @ _model_variance(point) / equation.scales
    return pd.DataFrame(values, index=index, columns=fit.covariates)


class HazardCheck(ProportionalHazardMixin):
    """An unweighted fit in the form that lifelines' proportional-hazards test reads.

    That test takes the rows to be sorted by time. Under sampling weights it gets weighted
    residuals and their own variance, which keeps its level.
    """

    def __init__(self, fit: Fit, df: pd.DataFrame) -> None:
        point = _training_point(fit, df)
        equation, outcome = point.equation, point.equation.sample.outcome
        is_event = outcome.events > 0
        variance = _model_variance(point)
        weighted = (
            outcome.weights_or_one[is_event, None] * _schoenfeld(point) @ variance / equation.scales
        )
        if fit.roles.weights is None:
            errors = np.sqrt(variance.diagonal()) / equation.scales
        else:
            errors = np.linalg.norm(weighted, axis=0)

        names = pd.Index([str(name) for name in fit.covariates])
        order = np.lexsort((is_event, outcome.durations))
        self.duration_col = ("duration",)  # equal to no covariate's name
        self.durations = pd.Series(outcome.durations[order])
        self.event_observed = pd.Series(is_event[order])
        self.weights = pd.Series(np.ones(len(order)))  # They would only reshape the time axis.
        self.params_ = pd.Series(fit.estimate.params, index=names)
        self.standard_errors_ = pd.Series(errors, index=names)
        self.rows = self.durations.to_frame(self.duration_col)
        covariates = pd.DataFrame(fit.design.matrix(equation.sample.df), columns=names)
        self.regressors = SimpleNamespace(transform_df=lambda _: {"beta_": covariates})
        by_time = (np.cumsum(is_event) - 1)[order][is_event[order]]
        self._scaled = pd.DataFrame(
            len(weighted) * weighted[by_time], index=np.flatnonzero(is_event[order]), columns=names
        )

    def compute_residuals(self, training_df: Any, kind: str) -> pd.DataFrame:
        """Return the scaled Schoenfeld residuals, sorted by time."""
        return self._scaled

    def __repr__(self) -> str:
        return "<the unweighted Cox fit>"


def _training_point(fit: Fit, df: pd.DataFrame) -> Point:
    estimate = fit.estimate
    equation = build_equation(Sample.read(df, fit.roles), fit.design, fit.settings)
    equation.hold(np.isin(np.arange(len(estimate.params)), estimate.held))
    coef, weighting = estimate.params * equation.scales, estimate.weighting * equation.scales
    point = Point(equation, coef, HarmonicWeights(estimate.gamma, estimate.eps), weighting)
    if not np.isclose(point.likelihood.value, estimate.log_likelihood, rtol=1e-7):
        raise ValueError(
            f"This needs the {estimate.n_rows} training rows, in any order, but the {len(df)} rows "
            "given are other ones. Only martingale and deviance residuals apply to new rows."
        )
    return point


def _schoenfeld(point: Point) -> np.ndarray:
    sets = point.equation.sample.risk_sets
    expected = point.likelihood.event_means()[sets.last[sets.is_event]]
    return point.equation.X[sets.is_event] - expected


def _model_variance(point: Point) -> np.ndarray:
    information = point.likelihood.information + np.diag(point.equation.ridge)
    return np.linalg.pinv(information, hermitian=True)


def _outcome_residuals(fit: Fit, df: pd.DataFrame, kind: str) -> pd.DataFrame:
    roles = replace(fit.roles, weights=None, cluster=None)
    outcome = Sample.read(df, roles, need_events=False).outcome
    expected = np.exp(log_risks(fit, df))
    entry = outcome.entry_or_zero
    for baseline, rows in by_stratum(fit, df, predictive=False):
        expected[rows] *= baseline.at(outcome.durations[rows]) - baseline.spent(entry[rows])
    values = outcome.events - expected
    if kind == "deviance":
        values = np.sign(values) * np.sqrt(2 * special.kl_div(outcome.events, expected).clip(0))
    event_name = "event" if roles.event is None else roles.event
    columns = {roles.duration: outcome.durations, event_name: outcome.events > 0, kind: values}
    return pd.DataFrame(columns, index=df.index)
