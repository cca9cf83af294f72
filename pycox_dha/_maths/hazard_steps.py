"""The steps of a Cox model's baseline hazard, for exact times and for coarsely recorded ones."""

from functools import cached_property

import numpy as np

from pycox_dha._maths.risk_sets import RiskSets

MAX_SCORE = 650.0  # exp overflows at 709, and the rest leaves room for sums
_COARSE = 0.04  # below this share of missed events, mean survival is off by at most about 0.015
_GROUP = 10  # events in a typical tie; with fewer, fitting a step to each would inflate effects


def relative_risk(scores: np.ndarray) -> np.ndarray:
    """Return ``exp(scores)``. A row past the limit already is all of a risk set, or none of it."""
    return np.exp(np.clip(np.asarray(scores, float), -MAX_SCORE, MAX_SCORE))


class HazardSteps:
    """The hazard at score 0 at each of `risk_sets.times`.

    Parameters
    ----------
    scores, weights : shape (n,)
        The log risk and the whole case weight of each row.
    counts : shape (n,), optional
        How many people each row stands for. `weights` already includes them.

    Attributes
    ----------
    breslow : shape (m,)
        ``sum(w over the events) / sum(w exp(score) over the rows at risk)``.
    is_coarse
        Whether those steps miss many events: if half die at once, exp(-Breslow) leaves 61% alive.
    is_grouped
        Whether they do, and the ties are large enough for `grouped_likelihood`.
    """

    def __init__(
        self,
        risk_sets: RiskSets,
        scores: np.ndarray,
        weights: np.ndarray,
        counts: np.ndarray | None = None,
    ) -> None:
        self._sets, self._risk, self._weights = risk_sets, relative_risk(scores), weights
        events, at_risk = risk_sets.events(weights), risk_sets.at_risk(weights * self._risk)
        self.breslow = np.divide(events, at_risk, out=np.zeros_like(events), where=at_risk > 0)
        self._people = 1.0 if counts is None else counts
        self._deaths = risk_sets.events((weights > 0) * self._people)
        is_tied = risk_sets.is_event & (weights > 0) & (self._deaths > 1)[risk_sets.last]
        self._tied = np.flatnonzero(is_tied)
        hazard = self._own(self.breslow, self._tied)
        # A row with hazard h is counted h times but dies with chance p, and stands for 1 / p rows.
        missed = weights[self._tied] @ (hazard / -np.expm1(-hazard) - 1)
        self.is_coarse = bool(missed > _COARSE * events.sum())
        self.is_grouped = self.is_coarse and self._deaths @ (self._deaths - _GROUP) >= 0

    def cumulative(self) -> np.ndarray:
        """Return the cumulative hazard to predict with, shape (m,)."""
        return self._sets.accumulate(self.product_limit if self.is_coarse else self.breslow)

    def noise(self) -> np.ndarray:
        """Return the variance of the log of each step of `cumulative`, given the scores, (m,).

        It is ``sum(w² i) / sum(w i)²`` over the events, which is 1 / events without weights. An
        event's information ``i`` is 1, or ``(h / 2 / sinh(h / 2))²`` in a tie on coarse times.
        """
        worth = self._weights.copy()
        if self.is_coarse:
            half = self._own(self.product_limit, self._tied).clip(max=20) / 2
            worth[self._tied] *= (half / np.sinh(half)) ** 2
        total = self._sets.events(worth)
        share = worth / np.where(total > 0, total, 1)[self._sets.last]
        squares = self._sets.events(share * self._weights / self._people)
        return (squares / np.where(total > 0, total, 1)).astype(np.float32)

    @cached_property
    def product_limit(self) -> np.ndarray:
        """Kalbfleisch and Prentice's steps at the tied times, and Breslow's elsewhere, (m,).

        With ``h = step exp(score)``, each solves ``sum(w h / expm1(h) over the events) =
        sum(w h over the survivors)``. Breslow's step is below the root of this convex equation,
        so Newton's method climbs to it.
        """
        rows, steps = self._tied, self.breslow.copy()
        times, time = np.unique(self._sets.last[rows], return_inverse=True)
        hazard, weights = self._own(steps, rows), self._weights[rows]
        surviving = self._sets.surviving(self._weights * self._risk)[times]
        # Where all die, a sliver of a survivor keeps the step finite.
        all_die = (self._sets.surviving(self._weights > 0)[times] == 0) | (surviving == 0)
        sliver = 0.5 * np.bincount(time, weights * self._risk[rows]) / self._deaths[times] ** 2
        surviving = steps[times] * np.where(all_die, sliver, surviving)
        factors = np.ones(len(times))
        for _ in range(100):
            ratio = hazard / np.expm1(np.minimum(factors[time] * hazard, MAX_SCORE))
            excess = np.bincount(time, weights * ratio) - surviving
            change = excess.clip(0) / np.bincount(time, weights * ratio * (ratio + hazard))
            factors += change
            if (change < 1e-12 * factors).all():
                break
        steps[times] *= factors
        return steps

    def grouped_likelihood(self) -> tuple[float, np.ndarray]:
        """Return the log-likelihood under `product_limit`, and its derivative in each score, (n,).

        A row adds ``-h`` for each time that it survives, and ``log(1 - exp(-h))`` for a tied
        event, which may lie anywhere in its period. A lone event adds ``log(h) - h``.
        """
        steps, weights, events = self.product_limit, self._weights, self._sets.is_event
        survived = self._sets.while_at_risk(steps) - events * steps[self._sets.last]
        terms, slopes = -self._risk * survived, -self._risk * survived
        own = self._own(steps, events)
        tied = self._deaths[self._sets.last[events]] > 1
        terms[events] += np.where(tied, np.log(-np.expm1(-own)), np.log(own) - own)
        slopes[events] += np.where(tied, own / np.expm1(own.clip(0, MAX_SCORE)), 1 - own)
        return float(weights @ terms), weights * slopes

    def _own(self, steps: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return the hazard of `rows` at their own exits."""
        return np.maximum(steps[self._sets.last[rows]] * self._risk[rows], 1e-300)
