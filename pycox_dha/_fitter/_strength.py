"""How strong a reweighting the events support, and the fit at that strength."""

from collections.abc import Callable

import numpy as np
from lifelines.exceptions import ConvergenceError, StatisticalWarning
from scipy import special

from pycox_dha._data.checks import warn
from pycox_dha._fitter._equation import UNWEIGHTED, Point, chi_squared
from pycox_dha._maths.weights import (
    AUTO_GAMMAS,
    HarmonicWeights,
    effective_number,
    needed_events,
    too_few_events,
)

Solver = Callable[[HarmonicWeights], Point]
# Weights with no proven use must keep this share of the events' worth: the first at gamma=10,
# and the second once strong effects have ruled that out, since those magnify any noise.
_LEAST_SHARE, _LEAST_SHARE_BELOW = 0.6, 0.85
_CHANCE = 0.001  # how often a true Cox model is given weights that cost more than that


class Support:
    """What the events are worth under some weights, as judged from the ordinary fit `plain`.

    That is Kish's number of the events' weights, the user's times the harmonic ones, divided by
    the clusters' design effect ``trace(V I) / trace(V0 I)``. ``V`` is the `variance` of the plain
    coefficients, ``V0`` what it would be for independent rows, and ``I`` their information.
    """

    def __init__(self, plain: Point, variance: np.ndarray) -> None:
        self.equation, self.coef = plain.equation, plain.coef
        sample, sets = self.equation.sample, self.equation.sample.risk_sets
        people, informs = sample.people, sets.is_event
        if len(sample.stratum_labels) > 1:  # An event that is alone in its risk set says nothing.
            informs = informs & (sets.at_risk(people)[sets.last] > 1)
        self._rows = np.flatnonzero(informs)
        self._given, self._people = sample.outcome.weights_or_one[self._rows], people[self._rows]
        self._scores = (self.equation.X @ self.coef)[self._rows]
        information, bread = plain.likelihood.information, plain.inverse_jacobian
        # A penalty leaves fewer coefficients' worth to estimate.
        smoother = bread @ information
        self.needed = needed_events(round(np.nan_to_num(smoother.trace())))
        self._dependence = 1.0
        if sample.clusters is not None and len(self._rows) and smoother.any():
            mean_weight = np.average(self._given, weights=self._given * self._people)
            independent = mean_weight * np.sum(smoother * smoother.T)
            self._dependence = np.fmax(1, np.nansum(variance * information) / independent)

    def worth(self, harmonic: HarmonicWeights | Point) -> float:
        """Return the effective number of events, at the plain scores or else at a solution's."""
        if isinstance(harmonic, Point):
            weights = harmonic.weights[self._rows]
        else:
            log_weights = harmonic.log(self._scores)
            weights = np.exp(log_weights - log_weights.max(initial=-np.inf))
        weights = weights * self._given
        return effective_number(weights, self._people) / self._dependence

    def widening(self, solution: Point | None) -> float:
        """Return the factor that makes up for how small a sandwich's errors are in a small sample.

        Its square is the larger of ``1 + (needed / worth - 1 / 6) / 3``, which simulations set,
        and ``1 + 4.5 (1 / units - 1 / 100)``, which is close to Student's t for so many clusters.
        """
        sample = self.equation.sample
        scarcity = self.needed / max(self.worth(solution or UNWEIGHTED), self.needed)
        few_units = 4.5 * (1 / sample.count_units() - 1 / 100) if sample.units else 0
        return float(np.sqrt(1 + max(0, (scarcity - 1 / 6) / 3, few_units)))

    def p_of_no_change(self, harmonic: HarmonicWeights) -> float:
        """Test that the weights change the coefficients by chance alone, without solving for them.

        The weighted score at the plain fit is ``d = U(w) - J inv(I) U(1)``, where the second term
        takes out what estimating the coefficients and shrinking them put in. The same sum of the
        rows' influences gives its variance ``B``, and ``d' inv(B) d`` is chi-squared.
        """
        equation = self.equation
        plain, weighted = (Point(equation, self.coef, h) for h in (UNWEIGHTED, harmonic))
        free = np.flatnonzero((self.coef != 0) & ~equation.held)
        block, carried = np.ix_(free, free), np.zeros_like(plain.jacobian)
        carried[block] = (weighted.jacobian - np.diag(equation.ridge))[block] @ np.linalg.pinv(
            plain.likelihood.information[block], hermitian=True
        )
        score = (weighted.likelihood.gradient - carried @ plain.likelihood.gradient)[free]
        influence = weighted.influence()
        influence -= plain.influence() @ carried.T
        variance = equation.sample.scatter(influence)[block]
        statistic, rank = chi_squared(score, variance, 1e-10 * equation.n_events)
        return float(special.chdtrc(rank, statistic)) if rank else 1.0


def solve_as_given(support: Support, harmonic: HarmonicWeights, solve: Solver) -> Point:
    """Solve at the user's gamma, with a warning if the events are too few for it."""
    point = solve(harmonic)
    if (worth := support.worth(point)) < support.needed:
        warn(too_few_events(harmonic.gamma, worth, support.needed), StatisticalWarning)
    return point


def solve_as_supported(support: Support, eps: float, solve: Solver) -> tuple[Point | None, str]:
    """Return the fit at the strongest gamma that is safe, or None for 1, and why it is that one."""
    reason, whole, helps = "the events support it", support.worth(UNWEIGHTED), None
    for gamma in AUTO_GAMMAS[:-1]:
        harmonic, at = HarmonicWeights(gamma, eps), f"at {gamma:.3g}"
        worth = support.worth(harmonic)
        if worth >= support.needed:
            if worth < (_LEAST_SHARE_BELOW if helps is False else _LEAST_SHARE) * whole:
                helps = support.p_of_no_change(harmonic) < _CHANCE if helps is None else helps
                if not helps:
                    reason = f"{at} the weights cost precision and change nothing beyond chance"
                    continue
            try:
                point = solve(harmonic)
            except ConvergenceError:
                reason = f"{at} no fixed point was found"
                continue
            if (worth := support.worth(point)) >= support.needed:
                return point, reason
        reason = f"{at} the events are worth {int(worth)}, and {support.needed} are needed"
    return None, reason
