"""The case-weighted Cox partial likelihood with Efron's ties, and its derivatives."""

from functools import cached_property

import numpy as np

from pycox_dha._maths.chunks import chunks, weighted_product
from pycox_dha._maths.risk_sets import RiskSets, group_sums


class Ties:
    """The times that have several events. Efron's rule gives such a time one term per event.

    Parameters
    ----------
    people : shape (n,), optional
        How many people each row stands for.

    Attributes
    ----------
    times, counts : shape (t,)
        Their positions among the risk sets, and their numbers of events.
    of_row : shape (n,)
        The tie in which each row has its event, or t for any other row.
    fractions : shape (counts.sum(),)
        For each term, the part of the tied events that has left its risk set.
    """

    def __init__(self, risk_sets: RiskSets, people: np.ndarray | None = None) -> None:
        self.risk_sets = risk_sets
        counts = risk_sets.events(1.0 if people is None else people).astype(np.int64)
        self.times = np.flatnonzero(counts > 1)
        self.counts = counts[self.times]
        position = np.where(counts > 1, np.cumsum(counts > 1) - 1, len(self.times))
        self.of_row = np.where(risk_sets.is_event, position[risk_sets.last], len(self.times))
        self._starts = np.cumsum(self.counts) - self.counts
        order = np.arange(self.counts.sum()) - self.per_term(self._starts)
        self.fractions = order / self.per_term(self.counts)

    def per_term(self, values: np.ndarray) -> np.ndarray:
        """Repeat one value a tie for each of its terms."""
        return np.repeat(values, self.counts)

    def mean(self, terms: np.ndarray) -> np.ndarray:
        """Average the terms of each tie, with shape (t,)."""
        return np.add.reduceat(terms, self._starts) / self.counts

    def sum_events(self, values: np.ndarray, matrix: np.ndarray | None = None) -> np.ndarray:
        """Sum `values` (n,), or `matrix` (n, p) times them, over the events of each tie."""
        return group_sums(self.of_row, len(self.times) + 1, values, matrix)[:-1]


class PartialLikelihood:
    """The partial likelihood at one value of the coefficients, with the weights held fixed.

    Rows are summed by time first, so nothing of size p is kept for each event, and nothing of
    size p x p for each time.

    Parameters
    ----------
    X : shape (n, p)
    scores, weights : shape (n,)
    risks : shape (n,)
        ``weights * exp(scores)``, which can be finite where its factors are not.
    """

    def __init__(
        self, ties: Ties, X: np.ndarray, scores: np.ndarray, weights: np.ndarray, risks: np.ndarray
    ) -> None:
        sets = ties.risk_sets
        self._ties, self._sets, self._X, self._scores, self._risks = ties, sets, X, scores, risks
        self._event_weights = weights * sets.is_event
        self._events = group_sums(sets.last, len(sets.times), self._event_weights)
        self._at_risk = np.where(self._events > 0, sets.at_risk(risks), 1)
        tied_share = ties.sum_events(risks) / self._at_risk[ties.times]
        # Each term's risk set is the whole one divided by this.
        self._growth = 1 / (1 - ties.fractions * ties.per_term(tied_share))

    @cached_property
    def value(self) -> float:
        """The log partial likelihood."""
        ties = self._ties
        efron = self._events[ties.times] @ ties.mean(np.log(self._growth))
        untied = self._event_weights @ self._scores - self._events @ np.log(self._at_risk)
        return float(untied + efron)

    @cached_property
    def gradient(self) -> np.ndarray:
        """Its gradient, shape (p,)."""
        return (self._event_weights - self._expected) @ self._X

    @cached_property
    def information(self) -> np.ndarray:
        """Minus its Hessian, shape (p, p)."""
        means, tied_means = self._means
        whole, removed = self._weighted_means()
        second_moment = weighted_product(self._X, self._expected, self._X)
        return second_moment - means.T @ whole + tied_means.T @ removed

    def event_means(self) -> np.ndarray:
        """Return the covariates expected of an event at each time, shape (m, p)."""
        means, tied_means = self._means
        whole, removed = (moment[:, None] for moment in self._first_moments)
        expected = means.copy()
        expected[self._ties.times] = whole * means[self._ties.times] - removed * tied_means
        return expected

    def score_residuals(self) -> np.ndarray:
        """Return the derivative of `gradient` in each row's log weight, shape (n, p)."""
        ties, sets, X = self._ties, self._sets, self._X
        whole, removed = self._weighted_means()
        whole /= self._at_risk[:, None]
        removed = np.vstack([removed / self._at_risk[ties.times, None], np.zeros(X.shape[1])])
        residuals = sets.while_at_risk(whole)
        del whole
        event_means, martingale = self.event_means(), self._event_weights - self._expected
        for rows in chunks(*X.shape):
            part = residuals[rows]
            part -= removed.take(ties.of_row[rows], axis=0)
            part *= self._risks[rows, None]
            part += martingale[rows, None] * X[rows]
            part -= self._event_weights[rows, None] * event_means.take(sets.last[rows], axis=0)
        return residuals

    @cached_property
    def _first_moments(self) -> tuple[np.ndarray, np.ndarray]:
        return self._ties.mean(self._growth), self._ties.mean(self._ties.fractions * self._growth)

    @cached_property
    def _expected(self) -> np.ndarray:
        """The weighted number of events that the model expects of each row."""
        ties = self._ties
        whole, removed = self._first_moments
        hazard = self._events / self._at_risk
        # A tied event has left part of the risk sets of its own time.
        missed = np.append(hazard[ties.times] * removed, 0)
        hazard[ties.times] *= whole
        expected = self._sets.while_at_risk(hazard)
        expected -= missed[ties.of_row]
        expected *= self._risks
        return expected

    @cached_property
    def _means(self) -> tuple[np.ndarray, np.ndarray]:
        """The risk-weighted mean covariates at each time, and the tied events' part of them."""
        means = self._sets.at_risk(self._risks, self._X)
        means /= self._at_risk[:, None]
        tied = self._ties.sum_events(self._risks, self._X)
        return means, tied / self._at_risk[self._ties.times, None]

    def _weighted_means(self) -> tuple[np.ndarray, np.ndarray]:
        """Sum weight x growth x mean over the terms of each time, plain and times the fraction."""
        ties, (means, tied_means) = self._ties, self._means
        square = self._growth**2
        plain, once, twice = (
            (self._events[ties.times] * ties.mean(terms))[:, None]
            for terms in (square, square * ties.fractions, square * ties.fractions**2)
        )
        whole, at_ties = self._events[:, None] * means, means[ties.times]
        whole[ties.times] = plain * at_ties - once * tied_means
        return whole, once * at_ties - twice * tied_means
