"""The baseline of a Cox model: all that it takes to turn scores into curves."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.calibration import fit_link
from pycox_dha._maths.hazard_steps import MAX_SCORE, HazardSteps, relative_risk
from pycox_dha._maths.risk_sets import RiskSets


@dataclass(frozen=True, eq=False)
class Baseline:
    """The curves ``H(t | score) = exp(g(score)) H(t | 0)``, as right-continuous step functions.

    Attributes
    ----------
    times : shape (m,)
        Distinct times, ascending. The last is the end of follow-up.
    cumulative : shape (m,)
        The cumulative hazard of score 0 at each.
    link : shape (2, k), optional
        Scores, and the values of ``g`` at them, as `fit_link` gives. Without it ``g(s) = s``.
    noise : shape (m,), optional
        From `HazardSteps.noise`, for intervals.
    bends : shape (b, k), optional
        From `bend_errors`, for intervals.
    """

    times: np.ndarray
    cumulative: np.ndarray
    link: np.ndarray | None = None
    noise: np.ndarray | None = None
    bends: np.ndarray | None = None

    @classmethod
    def fit(cls, outcome: Outcome, scores: np.ndarray, weights: np.ndarray | None) -> Self:
        """Take the scores as log risks. `weights`, shape (n,), is each row's whole case weight."""
        scores = _finite(scores)
        if np.mean(np.abs(scores) > MAX_SCORE) > 0.5:
            raise ValueError(
                f"The log risks run from {scores.min():g} to {scores.max():g}, so a baseline "
                "hazard at log risk 0 cannot be held in floating point. Standardise the covariates."
            )
        sets = RiskSets(outcome)
        weights = np.ones(len(scores)) if weights is None else weights / weights.max()
        steps = HazardSteps(sets, scores, weights)
        return cls(sets.times, steps.cumulative(), noise=steps.noise())

    @classmethod
    def calibrated(
        cls, outcome: Outcome, scores: np.ndarray, counts: np.ndarray | None = None
    ) -> Self:
        """Keep the order of the scores, and fit the risk of each under the outcome's own weights.

        `counts`, shape (n,), says how many people each row stands for. It multiplies the weights.
        """
        people = np.ones(len(outcome)) if counts is None else counts
        weights = people * outcome.weights_or_one / outcome.weights_or_one.max()
        kept = weights > 0
        sets, weights, counts = RiskSets(outcome.take(kept)), weights[kept], people[kept]
        link, log_risks = fit_link(sets, _finite(scores)[kept], weights, counts)
        steps = HazardSteps(sets, log_risks, weights, counts)
        return cls(sets.times, steps.cumulative(), link, steps.noise())

    def shifted(self, offset: float) -> Self:
        """Return the baseline that predicts the same for scores that are all `offset` higher."""
        at_zero = self.log_risk(np.array(-offset))
        link = None if self.link is None else self.link + np.array([[offset], [-at_zero]])
        return replace(self, cumulative=self.cumulative * np.exp(at_zero), link=link)

    def log_risk(self, scores: np.ndarray) -> np.ndarray:
        """Return ``g(scores)``."""
        return scores if self.link is None else np.interp(scores, *self.link)

    def slope(self, scores: np.ndarray) -> np.ndarray:
        """Return the derivative of ``g`` at `scores`. Past its ends it is that of the last line."""
        if self.link is None:
            return np.ones(len(scores))
        across, rise = np.diff(self.link)
        return (rise / across)[np.searchsorted(self.link[0, 1:-1], scores)]

    def bend_errors(self, scores: np.ndarray) -> np.ndarray:
        """Return `bends` at `scores`, shape (n, b)."""
        if self.link is None or self.bends is None:
            return np.empty((len(scores), 0))
        return np.column_stack([np.interp(scores, self.link[0], bend) for bend in self.bends])

    def risk(self, scores: np.ndarray) -> np.ndarray:
        """Return how many times `cumulative` the hazard of each score is."""
        return relative_risk(self.log_risk(scores))

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return the cumulative hazard at score 0, in the shape of `times`."""
        return self.after(np.searchsorted(self.times, times, "right"))

    def after(self, passed: np.ndarray) -> np.ndarray:
        """Return the same once so many of `times` have `passed`."""
        return np.where(passed > 0, self.cumulative[passed - 1], 0.0)

    def spent(self, survived: np.ndarray) -> np.ndarray:
        """Return the hazard behind a row that has `survived`. At 0 none is, as for an entry."""
        return np.where(survived > 0, self.at(survived), 0.0)


def _finite(scores: np.ndarray) -> np.ndarray:
    if not np.isfinite(scores).all():
        raise ValueError("The log risks are not all finite. Standardise the covariates.")
    return np.asarray(scores, float)
