"""What the Cox estimator adds to the fitter's intervals: a net's features, and unseen levels."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.table import TableEncoder
from pycox_dha._maths.hazard_steps import relative_risk
from pycox_dha._maths.partial_likelihood import PartialLikelihood, Ties
from pycox_dha._maths.risk_sets import RiskSets, group_sums
from pycox_dha._maths.spread import Sandwich, Spread

# A net also chose its features, which the last layer's variance leaves out. Simulations set these.
_PRIOR, _WIDENING = 1.0, 1.0


def feature_spread(features: np.ndarray, log_risks: np.ndarray, outcome: Outcome) -> Spread:
    """Return Laplace's approximation for a linear term in `features`, (n, p), at `log_risks`.

    Each coefficient has a normal prior.
    """
    kept = outcome.weights_or_one > 0
    outcome, features, log_risks = outcome.take(kept), features[kept], log_risks[kept]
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
    prior = np.full(features.shape[1], _PRIOR)
    spread = Spread.fit(sets, likelihood, log_risks, weights, ones, prior, sandwich)
    return replace(spread, root=_WIDENING * spread.root)


def unseen_levels(
    encoder: TableEncoder, matrix: np.ndarray, log_risk: Callable[[np.ndarray], np.ndarray]
) -> np.ndarray:
    """Return the error in log risk from each category's unseen levels, shape (n, categories).

    Such a level reads as the average, but is one more draw from where the k known ones came:
    its variance is ``(k + 1) / (k - 1)`` times their mean square.
    """
    errors, end = np.zeros((len(matrix), len(encoder.levels_))), encoder.layout().first_dummy
    for error, column in zip(errors.T, encoder.levels_, strict=True):
        known = column["rows"][:-1]
        dummies = slice(end, end := end + known.shape[1])
        unseen = ~matrix[:, dummies].any(axis=1)
        if len(known) > 1 and unseen.any():
            rows = matrix[unseen]
            average = log_risk(rows)
            for level in known:
                rows[:, dummies] = level
                error[unseen] += (log_risk(rows) - average) ** 2
            error *= (len(known) + 1) / (len(known) - 1) / len(known)
    return np.sqrt(errors)
