"""Tests that need the training rows: of proportional hazards, and of what reweighting changed."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from lifelines.exceptions import StatError
from scipy import special

from pycox_dha._data.checks import listed
from pycox_dha._fitter._diagnostics import training_point
from pycox_dha._fitter._equation import Point, chi_squared
from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._sample import Sample
from pycox_dha._maths.chunks import weighted_product
from pycox_dha._maths.partial_likelihood import PartialLikelihood
from pycox_dha._maths.risk_sets import RiskSets
from pycox_dha._maths.weights import HarmonicWeights

GLOBAL = "(global)"
TIME_TRANSFORMS = ("km", "rank", "identity", "log")
_NOISE = 1e-12  # of a variance's usual size, below which it is rounding


def proportional_hazards(
    fit: Fit, df: pd.DataFrame, time_transform: str, robust: bool | None
) -> pd.DataFrame:
    """Return the score tests of ``c = 0`` in ``b(t) = b + c g(t)``, at the unweighted fit.

    With ``U[k]`` and ``I[k]`` the score and information whose event terms are multiplied by
    ``g(t) ** k``, and ``A = I[1] inv(I[0])``, the score of ``c`` is ``U[1] - A U[0]``. Its variance
    is ``I[2] - A I[1]``, or else the scatter of the same sum of score residuals.
    """
    if time_transform not in TIME_TRANSFORMS:
        raise ValueError(
            f"time_transform must be one of {listed(TIME_TRANSFORMS)}, but is {time_transform!r}."
        )
    point = training_point(fit.without_reweighting(), df)
    equation, sample = point.equation, point.equation.sample
    g, scores = _drift_axis(sample, time_transform), equation.X @ point.coef
    risks, plain = sample.weights * np.exp(scores), point.likelihood

    def timed(power: int) -> PartialLikelihood:
        return PartialLikelihood(
            equation.ties, equation.X, scores, sample.weights * g**power, risks
        )

    once = timed(1)
    carried = once.information @ _inverse(plain.information, ~equation.held)
    score = once.gradient - carried @ plain.gradient
    if _needs_sandwich(fit, sample) if robust is None else robust:
        variance = sample.scatter(once.score_residuals() - plain.score_residuals() @ carried.T)
    else:  # Weights count as they were given, as in R.
        variance = (timed(2).information - carried @ once.information) / sample.weight_scale
    blocks = [use.positions for use in fit.design.uses.values()] + [list(range(len(score)))]
    tests, noise = [], _NOISE * equation.n_events
    for block in blocks:
        free = [position for position in block if not equation.held[position]]
        tests.append(chi_squared(score[free], variance[np.ix_(free, free)], noise))
    return _table(tests, [*fit.design.uses, GLOBAL], "column")


def reweighting(fit: Fit, df: pd.DataFrame) -> pd.DataFrame:
    """Return score tests that the reweighted and the plain fit estimate the same coefficients.

    At the plain fit, let ``U[k]`` and ``I[k]`` be the score and information without (0) and with
    (1) its harmonic weights. Reweighting then moves the coefficients by ``inv(I[1]) d``, where
    ``d = U[1] - I[1] inv(I[0]) U[0]``. Both fits feel each event, so the variance of ``d`` is
    that of their joint influence. It is taken in expectation under the Cox model, since the few
    heavy low-risk events that happened to occur would estimate it badly.
    """
    if fit.estimate.gamma == 1:
        raise StatError("gamma_ is 1, so nothing was reweighted. Fit with gamma=10 to test that.")
    plain = training_point(fit.without_reweighting(), df)
    equation, free = plain.equation, ~plain.equation.held
    weighted = Point(equation, plain.coef, HarmonicWeights(fit.estimate.gamma, fit.estimate.eps))
    information = weighted.likelihood.information
    carried = information @ _inverse(plain.likelihood.information, free)
    joint = np.hstack([np.eye(len(free)), -carried])
    score = joint @ np.append(weighted.likelihood.gradient, plain.likelihood.gradient)
    variance = joint @ _expected_scatter(weighted, plain) @ joint.T
    if _needs_sandwich(fit, equation.sample):
        influence = weighted.likelihood.score_residuals()
        influence -= plain.likelihood.score_residuals() @ carried.T
        variance = _larger(variance, equation.sample.scatter(influence))
    bread, n_events = _inverse(information, free), equation.n_events
    moves, variances = bread @ score, np.vecdot(bread @ variance, bread)
    tests = [
        chi_squared(moves[[j]], variances[j, None, None], _NOISE / n_events)
        for j in range(len(free))
    ]
    tests.append(chi_squared(score[free], variance[np.ix_(free, free)], _NOISE * n_events))
    table = _table(tests, [*fit.covariates, GLOBAL], "covariate")
    before, after = (np.append(e.params, np.nan) for e in (fit.unweighted, fit.estimate))
    sizes = {"unweighted": before, "reweighted": after, "difference": after - before}
    return table.assign(**sizes)[[*sizes, *table]]


def _needs_sandwich(fit: Fit, sample: Sample) -> bool:
    """Whether sampling weights, or events that share a cluster, void the model's own variance."""
    if fit.roles.weights is not None or sample.clusters is None:
        return fit.roles.weights is not None
    return bool(np.bincount(sample.clusters, sample.people * sample.risk_sets.is_event).max() > 1)


def _expected_scatter(*points: Point) -> np.ndarray:
    """Return the joint variance of k weighted scores at the same coefficients, shape (kp, kp).

    For the weights ``a`` and ``b`` a block is the sum, over event times and the rows at risk, of
    ``dH a b (x - mean[a]) (x - mean[b])'``, where ``dH`` is the row's expected number of events.
    """
    X, sample = points[0].equation.X, points[0].equation.sample
    sets, given = sample.risk_sets, sample.outcome.weights_or_one
    risks = sample.weights * np.exp(X @ points[0].coef)
    # The second sampling weight is the events' own, which a case-cohort design makes small.
    events = sets.events(sample.weights * given)
    hazard = events / np.where(events > 0, sets.at_risk(risks), 1)
    exposure = sets.while_at_risk(hazard)
    means = [point.likelihood.event_means() for point in points]

    def block(a: int, b: int) -> np.ndarray:
        mass = risks * points[a].weights * points[b].weights
        zeroth, first = hazard * sets.at_risk(mass), hazard[:, None] * sets.at_risk(mass, X)
        second = weighted_product(X, mass * exposure, X)
        return second - first.T @ means[b] - means[a].T @ (first - zeroth[:, None] * means[b])

    return np.block([[block(a, b) for b in range(len(points))] for a in range(len(points))])


def _larger(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the larger of two variances along each axis of a basis that makes both diagonal."""
    sizes, directions = np.linalg.eigh(first + second)
    known = sizes > 1e-12 * sizes.max()
    root = directions[:, known] * np.sqrt(sizes[known])
    whiten = root / sizes[known]
    shares, axes = np.linalg.eigh(whiten.T @ first @ whiten)
    return root @ axes * np.maximum(shares, 1 - shares) @ (root @ axes).T


def _drift_axis(sample: Sample, transform: str) -> np.ndarray:
    """Return ``g`` at each row's exit, shape (n,), moved to run from 1 to 2 over the events.

    That changes no test, and keeps the events' weights positive.
    """
    sets, people, is_event = RiskSets(sample.outcome), sample.people, sample.risk_sets.is_event
    g = sets.times
    if transform == "km":
        falls = sets.events(people) / np.maximum(sets.at_risk(people), 1)
        g = -np.append(1, np.cumprod(1 - falls)[:-1])
    elif transform == "rank":
        exits = np.bincount(sets.last, people)
        g = exits.cumsum() - exits / 2
    elif transform == "log":
        if not sample.outcome.durations[is_event].all():
            raise ValueError("An event at time 0 has no log. Use time_transform='km'.")
        g = np.log(np.where(g > 0, g, 1))
    at_events = g[sets.last[is_event]]
    return 1 + is_event * (g[sets.last] - at_events.min()) / (np.ptp(at_events) or 1)


def _inverse(matrix: np.ndarray, free: np.ndarray) -> np.ndarray:
    inverse, block = np.zeros_like(matrix), np.ix_(free, free)
    inverse[block] = np.linalg.pinv(matrix[block], rtol=1e-11)
    return inverse


def _table(tests: list[tuple[float, int]], labels: list[Hashable], name: str) -> pd.DataFrame:
    index = pd.Index(labels, name=name, tupleize_cols=False)
    table = pd.DataFrame(tests, index, ["statistic", "df"])
    return table.assign(p=special.chdtrc(table["df"], table["statistic"]))
