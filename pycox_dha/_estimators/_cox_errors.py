"""What the Cox estimator adds to the fitter's intervals: a net's features, and unseen levels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
from scipy.special import ndtri

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.table import TableEncoder
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.hazard_steps import relative_risk
from pycox_dha._maths.partial_likelihood import PartialLikelihood, Ties
from pycox_dha._maths.risk_sets import RiskSets, group_sums
from pycox_dha._maths.spread import Sandwich, Spread

_PIECES, _MOST_RAMPS = 12, 256  # for a number, and in all
_MOST_COLUMNS, _MOST_ROWS = 512, 10_000  # the second with an event, and as many without
# Simulations set these. The widening is for the features that the net chose, and those it missed.
_PRIOR, _TIGHTEST, _WIDENING = 3.0, 4000.0, 1.2


def net_features(matrix: np.ndarray, hidden: np.ndarray, n_numbers: int) -> list[np.ndarray]:
    """Return groups of features, each (n, width), in which a net's log risk may be wrong.

    The first has the columns, which the net clamps and these do not, and its last `hidden` layer.
    Then each of the leading standardised numbers has ramps, for a shape that the net smoothed out.
    """
    pieces = min(_PIECES, _MOST_RAMPS // max(n_numbers, 1))
    edges = ndtri(np.linspace(0.02, 0.98, pieces + 1))
    numbers = matrix.T[: n_numbers if pieces > 1 else 0, :, None]
    ramps = [((number - edges[:-1]) / np.diff(edges)).clip(0, 1) for number in numbers]
    return [np.hstack([matrix, hidden]) if matrix.shape[1] <= _MOST_COLUMNS else hidden, *ramps]


def case_cohort(outcome: Outcome) -> tuple[np.ndarray, Outcome]:
    """Return rows that have a weight, or a sample if they are many, and their outcome."""
    weights = outcome.weights_or_one
    sampled = np.zeros(len(weights))
    for kind in (outcome.events > 0, outcome.events == 0):
        rows = np.flatnonzero(kind & (weights > 0))
        some = np.random.default_rng(0).permutation(rows)[:_MOST_ROWS]
        sampled[some] = weights[some] * len(rows) / max(len(some), 1)
    rows = np.flatnonzero(sampled)
    return rows, (outcome if sampled.all() else replace(outcome, weights=sampled).take(rows))


def feature_spread(
    groups: list[np.ndarray], scores: np.ndarray, outcome: Outcome, baseline: Baseline
) -> Spread:
    """Return Laplace's approximation for a term that is added to the log risks of `scores`, (n,).

    The term is linear in the `groups` of features, with a normal prior on each coefficient.
    """
    features, log_risks = np.hstack(groups), baseline.log_risk(scores)
    sets, weights, clusters = RiskSets(outcome), outcome.weights_or_one, outcome.subjects
    weights = weights / np.average(weights, weights=weights * sets.is_event)
    risks = weights * relative_risk(log_risks)
    likelihood = PartialLikelihood(Ties(sets), features, log_risks, weights, risks)
    sandwich, ones = None, np.ones(len(weights))
    if outcome.weights is not None or clusters is not None:
        sums = influence = likelihood.score_residuals()
        if clusters is not None:
            sums = group_sums(clusters, clusters.max() + 1, ones, influence)
        sandwich = Sandwich(influence, sums.T @ sums, clusters)
    prior = _prior(likelihood, np.array([group.shape[1] for group in groups]))
    spread = Spread.fit(sets, likelihood, log_risks, weights, ones, prior, sandwich)
    starts = np.searchsorted(baseline.times, sets.times[spread.starts]) * (spread.starts > 0)
    return replace(spread, root=_WIDENING * spread.root, starts=starts)


def _prior(likelihood: PartialLikelihood, widths: np.ndarray) -> np.ndarray:
    """Return each coefficient's prior precision, which the data set in all groups but the first.

    MacKay's update of it is the group's degrees of freedom over its sum of squared coefficients.
    """
    group = np.repeat(np.arange(len(widths)), widths)
    prior = np.full(len(group), _PRIOR)
    for _ in range(10):
        variance = np.linalg.inv(likelihood.information + np.diag(prior))
        freedom = np.bincount(group, 1 - prior * variance.diagonal())
        squares = np.bincount(group, (variance @ likelihood.gradient) ** 2)
        best = ((freedom + 1e-9 * _TIGHTEST) / (squares + 1e-9)).clip(1, _TIGHTEST)
        prior = np.where(group > 0, best[group], _PRIOR)
    return prior


def unknown_errors(
    encoder: TableEncoder,
    matrix: np.ndarray,
    unknown: np.ndarray,
    log_risk: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Return the error in log risk from each `unknown` cell of the table, in that shape.

    A gap stands for a number one deviation from the median. An unseen level reads as the average,
    but is one more draw from where the k known ones came: its variance is ``(k + 1) / (k - 1)``
    times their mean square.
    """
    errors, owners = np.zeros(unknown.shape), encoder.layout().owners
    levels = {column["position"]: column["rows"][:-1] for column in encoder.levels_}
    for column in np.flatnonzero(unknown.any(axis=0)):
        rows, known = matrix[unknown[:, column]], levels.get(column, np.array([[-1], [1]]))
        average, squares = log_risk(rows), []
        for values in known:
            rows[:, owners == column] = values
            squares.append((log_risk(rows) - average) ** 2)
        factor = (len(known) + 1) / (len(known) - 1) if column in levels else 1
        errors[unknown[:, column], column] = np.sqrt(factor * np.mean(squares, axis=0))
    return errors
