"""Scores, residuals and the proportional-hazards check, from rows that the caller brings."""

from dataclasses import replace

import numpy as np
import pandas as pd
from scipy import special

from pycox_dha._data.checks import listed, select_columns
from pycox_dha._fitter._equation import Point
from pycox_dha._fitter._fit import Fit, build_equation, run_fit
from pycox_dha._fitter._host import HazardCheck
from pycox_dha._fitter._predict import by_stratum, log_risks
from pycox_dha._fitter._sample import Sample
from pycox_dha._maths.concordance import within_risk_sets
from pycox_dha._maths.partial_likelihood import PartialLikelihood, Ties
from pycox_dha._maths.weights import HarmonicWeights

RESIDUALS = ("martingale", "deviance", "schoenfeld", "scaled_schoenfeld", "score", "delta_beta")


def score(fit: Fit, df: pd.DataFrame, method: str) -> float:
    """Score rows under the user's weights only, so that models of any gamma can be compared."""
    if method not in ("log_likelihood", "concordance_index"):
        raise ValueError(
            f"scoring_method must be 'log_likelihood' or 'concordance_index', not {method!r}."
        )
    has_clusters = fit.roles.cluster in df.columns
    roles = fit.roles if has_clusters else replace(fit.roles, cluster=None)
    sample = Sample.read(df, roles, need_events=method == "concordance_index")
    scores, weights = log_risks(fit, sample.df), sample.weights
    if method == "concordance_index":
        return within_risk_sets(sample.risk_sets, scores, weights)
    scores -= (scores.max() + scores.min()) / 2
    no_covariates, risks = np.empty((len(scores), 0)), weights * np.exp(scores)
    ties = Ties(sample.risk_sets, sample.counts)
    likelihood = PartialLikelihood(ties, no_covariates, scores, weights, risks)
    return likelihood.value / float(sample.shares.sum())


def residuals(fit: Fit, df: pd.DataFrame, kind: str) -> pd.DataFrame:
    """Return one person's residual for each row of `df`, or for each row that has an event."""
    if kind not in RESIDUALS:
        raise ValueError(f"kind must be one of {listed(RESIDUALS)}, but is {kind!r}.")
    if kind in ("martingale", "deviance"):
        return _outcome_residuals(fit, df, kind)
    point = training_point(fit, df)
    equation, sample = point.equation, point.equation.sample
    index, people = sample.df.index, sample.people[:, None]
    if kind == "score":
        values = point.likelihood.score_residuals() * equation.scales / people
    elif kind == "delta_beta":
        bread = point.inverse_jacobian * fit.estimate.widening
        values = point.influence() @ bread.T / equation.scales / people
    else:
        index = index[sample.risk_sets.is_event]
        values = _schoenfeld(point) * equation.scales if kind == "schoenfeld" else _scaled(point)
    return pd.DataFrame(values, index=index, columns=fit.covariates)


def hazard_check(fit: Fit, df: pd.DataFrame) -> HazardCheck:
    """Return the unweighted fit, with a row for each person, for lifelines' test.

    Under sampling weights it gets the residuals' own variance, which keeps the test's size.
    """
    fit = fit.without_reweighting()
    point = training_point(fit, df)
    sample = point.equation.sample
    rows, is_event = sample.repeated(), sample.risk_sets.is_event
    scaled = np.repeat(_scaled(point), sample.people[is_event].astype(np.int64), axis=0)
    if fit.roles.weights is None:
        errors = np.sqrt(_model_variance(point).diagonal()) / point.equation.scales
    else:
        errors = np.linalg.norm(scaled, axis=0) / len(scaled)
    durations, covariates = sample.outcome.durations[rows], fit.design.matrix(sample.df)[rows]
    params = pd.Series(fit.estimate.params, fit.covariates)
    return HazardCheck(durations, is_event[rows], covariates, scaled, params, errors)


def followup_ratios(fit: Fit, df: pd.DataFrame, times: np.ndarray) -> pd.DataFrame:
    """Fit the model again with follow-up cut at each time, and return the hazard ratios, (T, p)."""
    sample = Sample.read(df, fit.roles)
    outcome = sample.outcome
    rows = select_columns(sample.df, [*fit.design.columns, *fit.roles.columns]).copy()
    roles = replace(fit.roles, event=object()) if fit.roles.event is None else fit.roles
    ratios, gammas = {}, {}
    for time in np.sort(times).tolist():
        rows[roles.duration] = np.minimum(outcome.durations, time)
        rows[roles.event] = outcome.events * (outcome.durations <= time)
        entered = rows if outcome.entry is None else rows[outcome.entry < time]
        cut = run_fit(entered, fit.settings, roles, formula=fit.design.text)
        ratios[time] = pd.Series(np.exp(cut.estimate.params), cut.covariates)
        gammas[time] = cut.estimate.gamma
    table = pd.DataFrame(ratios).T
    table.attrs["gamma"] = gammas
    return table


def training_point(fit: Fit, df: pd.DataFrame) -> Point:
    """Return the solved equation again, if `df` holds the rows that it was solved for."""
    estimate = fit.estimate
    equation = build_equation(Sample.read(df, fit.roles), fit.design, fit.settings)
    equation.hold(np.isin(np.arange(len(estimate.params)), estimate.held))
    coef, weighting = estimate.params * equation.scales, estimate.weighting * equation.scales
    point = Point(equation, coef, HarmonicWeights(estimate.gamma, estimate.eps), weighting)
    if not np.isclose(point.likelihood.value, estimate.log_likelihood, rtol=1e-7):
        raise ValueError(
            f"This needs the {estimate.n_rows} training rows, in any order, but the rows "
            "given are other ones. Only martingale and deviance residuals apply to new rows."
        )
    return point


def _schoenfeld(point: Point) -> np.ndarray:
    sets = point.equation.sample.risk_sets
    expected = point.likelihood.event_means()[sets.last[sets.is_event]]
    return point.equation.X[sets.is_event] - expected


def _scaled(point: Point) -> np.ndarray:
    """Return ``n_events w r inv(I)``, as R does with ``weighted=TRUE``, less the coefficients."""
    sample = point.equation.sample
    is_event = sample.risk_sets.is_event
    weights = sample.people[is_event].sum() * (sample.outcome.weights_or_one * point.weights)
    weighted = weights[is_event, None] * _schoenfeld(point)
    return weighted @ _model_variance(point) / point.equation.scales


def _model_variance(point: Point) -> np.ndarray:
    information = point.likelihood.information + np.diag(point.equation.ridge)
    return np.linalg.pinv(information, hermitian=True)


def _outcome_residuals(fit: Fit, df: pd.DataFrame, kind: str) -> pd.DataFrame:
    roles = replace(fit.roles, weights=None, cluster=None, frequency=None)
    outcome = Sample.read(df, roles, need_events=False).outcome
    expected = fit.estimate.baseline(0).risk(log_risks(fit, df))
    entry = outcome.entry_or_zero
    for baseline, rows in by_stratum(fit, df, predictive=False):
        expected[rows] *= baseline.at(outcome.durations[rows]) - baseline.spent(entry[rows])
    values = outcome.events - expected
    if kind == "deviance":
        values = np.sign(values) * np.sqrt(2 * special.kl_div(outcome.events, expected).clip(0))
    event_name = "event" if roles.event is None else roles.event
    columns = {roles.duration: outcome.durations, event_name: outcome.events > 0, kind: values}
    return pd.DataFrame(columns, index=df.index)
