"""The weighted Breslow baseline of a Cox model."""

from dataclasses import dataclass

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets

_MAX_SCORE = 650.0  # exp overflows at 709, and the rest leaves room for sums
_COARSE = 0.04  # below this share of missed events, mean survival is off by at most about 0.015


def breslow(
    risk_sets: RiskSets, scores: np.ndarray, weights: np.ndarray | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cumulative hazard at score 0 at each of `risk_sets.times`, shape (m,), twice.

    The first is Breslow's, and the second the one to predict with. They differ only for coarsely
    recorded times: when half of a risk set dies at once, exp(-Breslow) leaves 61% alive.
    """
    if not np.isfinite(scores).all() or np.mean(np.abs(scores) > _MAX_SCORE) > 0.5:
        raise ValueError(
            f"The log risks run from {scores.min():g} to {scores.max():g}, so a baseline hazard at "
            "log risk 0 cannot be held in floating point. Standardise the covariates."
        )
    weights = np.ones(len(scores)) if weights is None else weights / weights.max()
    risk = relative_risk(scores)
    events, at_risk = risk_sets.events(weights), risk_sets.at_risk(weights * risk)
    steps = np.divide(events, at_risk, out=np.zeros_like(events), where=at_risk > 0)
    cumulative = risk_sets.accumulate(steps)
    counts = risk_sets.events((weights > 0).astype(float))
    rows = np.flatnonzero(risk_sets.is_event & (weights > 0) & (counts > 1)[risk_sets.last])
    times, position = np.unique(risk_sets.last[rows], return_inverse=True)
    # The share of the tied events that Breslow's steps fail to predict.
    hazard = np.maximum(steps[times][position] * risk[rows], 1e-300)
    if weights[rows] @ (1 + np.expm1(-hazard) / hazard) <= _COARSE * events.sum():
        return cumulative, cumulative
    dying = np.bincount(position, weights[rows] * risk[rows])
    # Where all die, a sliver of a survivor keeps the step finite.
    surviving = np.maximum(at_risk[times] - dying, 0.5 * dying / counts[times] ** 2)
    steps[times] *= _product_limit(hazard, weights[rows], position, surviving * steps[times])
    return cumulative, risk_sets.accumulate(steps)


def _product_limit(
    hazard: np.ndarray, weights: np.ndarray, time: np.ndarray, surviving: np.ndarray
) -> np.ndarray:
    """Return the factors that turn Breslow's steps into Kalbfleisch and Prentice's.

    Each solves ``sum(w h / expm1(factor h)) = surviving`` over its time's events. The left side
    is convex and too large at 1, so Newton's method climbs to the root.
    """
    factors = np.ones(len(surviving))
    for _ in range(100):
        ratio = hazard / np.expm1(np.minimum(factors[time] * hazard, _MAX_SCORE))
        excess = np.bincount(time, weights * ratio) - surviving
        change = excess.clip(0) / np.bincount(time, weights * ratio * (ratio + hazard))
        factors += change
        if (change < 1e-12 * factors).all():
            break
    return factors


@dataclass(frozen=True, eq=False)
class Baseline:
    """A cumulative hazard at score 0, as a right-continuous step function.

    Attributes
    ----------
    times : shape (m,)
        Distinct times, ascending. The last is the end of follow-up.
    cumulative : shape (m,)
        The cumulative hazard at each.
    """

    times: np.ndarray
    cumulative: np.ndarray

    @classmethod
    def fit(cls, outcome: Outcome, scores: np.ndarray, weights: np.ndarray | None) -> "Baseline":
        """Estimate the baseline. `weights`, shape (n,), is the whole case weight of each row."""
        risk_sets = RiskSets(outcome)
        return cls(risk_sets.times, breslow(risk_sets, np.asarray(scores, float), weights)[1])

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return the cumulative hazard at score 0, in the shape of `times`."""
        passed = np.searchsorted(self.times, times, "right")
        return np.where(passed > 0, self.cumulative[passed - 1], 0.0)

    def spent(self, survived: np.ndarray) -> np.ndarray:
        """Return the hazard behind a row that has `survived`. At 0 none is, as for an entry."""
        return np.where(survived > 0, self.at(survived), 0.0)


def relative_risk(scores: np.ndarray) -> np.ndarray:
    """Return ``exp(scores)``. A row past the limit already is all of a risk set, or none of it."""
    return np.exp(np.clip(np.asarray(scores, float), -_MAX_SCORE, _MAX_SCORE))
