"""What a solved equation leaves behind: coefficients, their variance and the baseline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pycox_dha._fitter._equation import Point
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.calibration import bend_errors, fit_link
from pycox_dha._maths.concordance import within_risk_sets
from pycox_dha._maths.hazard_steps import HazardSteps
from pycox_dha._maths.risk_sets import RiskSets
from pycox_dha._maths.spread import Sandwich, Spread
from pycox_dha._maths.weights import effective_number

# Breslow's cumulative hazard and that of predictions, laid out as in `RiskSets`, and then the
# link, noise and bends of a `Baseline`.
Curves = tuple[np.ndarray, np.ndarray, np.ndarray | None, np.ndarray | None, np.ndarray | None]


@dataclass(eq=False)
class Estimate:
    """One fit, on the covariates' own scale.

    Attributes
    ----------
    params, means : shape (p,)
        The log risk of a row is ``(x - means) @ params``.
    weighting : shape (p,)
        The coefficients that set the weights. They are `params` at a fixed point.
    variance : shape (p, p)
    held : shape (k,)
        The positions of the coefficients that have no finite estimate.
    times, bounds
        As in `RiskSets`.
    history : shape (n_iterations, 3)
    variance_units
        What the sandwich takes as independent, or None for the model-based variance.
    lazy_concordance, lazy_curves
        The training concordance and the baselines, or what computes them when first asked, since
        each can take as long as the fit.
    objective
        The log-likelihood as lifelines reports it: less the penalty, on the weights' own scale.
    reason
        Why `gamma` is what it is. A file of format 1 has neither this nor `objective`.
    widening
        The factor by which the sandwich's standard errors were raised for a small sample.
    spread
        What the intervals of curves need, for covariates less `means`. Only a `Fit`'s
        `unweighted` has it, and not in a file of format 1.
    """

    params: np.ndarray
    means: np.ndarray
    weighting: np.ndarray
    variance: np.ndarray
    held: np.ndarray
    times: np.ndarray
    bounds: np.ndarray
    history: np.ndarray
    gamma: float
    eps: float
    log_likelihood: float
    null_log_likelihood: float
    effective_sample_size: float
    n_rows: int
    n_subjects: int
    n_events: int
    n_units: int
    variance_units: str | None
    lazy_concordance: float | Callable[[], float]
    lazy_curves: Curves | Callable[[], Curves]
    objective: float | None = None
    reason: str | None = None
    widening: float = 1.0
    spread: Spread | None = None

    @classmethod
    def at(cls, point: Point, history: list, sandwich: bool) -> Estimate:
        """Summarise a solution."""
        equation, sample = point.equation, point.equation.sample
        sets, given, scale = sample.risk_sets, sample.weights, sample.weight_scale
        # vecdot treats every row alike, so equal rows tie exactly.
        scores = np.vecdot(equation.X, point.coef)
        scores += (equation.stratum_means @ point.coef)[sample.strata]
        per_subject, people = sample.by_subject(sample.outcome.weights_or_one * point.weights)
        penalty = float(equation.ridge @ point.coef**2), float(equation.lasso @ abs(point.coef))
        events = np.vecdot(given * point.weights, sets.is_event)
        bread, meat = point.inverse_jacobian, None
        if sandwich:
            influence = point.influence()
            meat = Sandwich(influence, sample.scatter(influence), sample.clusters)
        variance = bread if meat is None else bread @ meat.scatter @ bread.T
        is_ordinary = not point.harmonic.power and sandwich == sample.is_designed
        return cls(
            params=point.coef / equation.scales,
            means=equation.means,
            weighting=point.weighting / equation.scales,
            variance=_known(variance, equation.held) / np.outer(equation.scales, equation.scales),
            held=np.flatnonzero(equation.held),
            times=sets.times,
            bounds=sets.bounds,
            history=np.array(history, float),
            gamma=float(point.harmonic.gamma),
            eps=float(point.harmonic.eps),
            log_likelihood=point.likelihood.value,
            null_log_likelihood=equation.null_log_likelihood,
            effective_sample_size=effective_number(per_subject, people),
            n_rows=int(sample.people.sum()),
            n_subjects=int(people.sum()),
            n_events=int(sample.people.sum(where=sets.is_event)),
            n_units=sample.count_units(),
            variance_units=(" and ".join(sample.units) or "rows") if sandwich else None,
            lazy_concordance=partial(within_risk_sets, sets, scores, given),
            lazy_curves=partial(
                _curves, sets, scores, given, sample.counts, penalty, point.harmonic.gamma > 1
            ),
            objective=float(scale * (point.objective - events * np.log(scale))),
            reason="as given",
            spread=_spread(point, meat) if is_ordinary else None,
        )

    def concordance(self) -> float:
        """Return the training concordance, and let go of the rows that it came from."""
        if callable(self.lazy_concordance):
            self.lazy_concordance = self.lazy_concordance()
        return self.lazy_concordance

    def curves(self) -> Curves:
        """Return the baselines of all strata, and let go of the rows that they came from."""
        if callable(self.lazy_curves):
            self.lazy_curves = self.lazy_curves()
        return self.lazy_curves

    def baseline(self, stratum: int, predictive: bool = True) -> Baseline:
        """Return the baseline of one stratum: that of predictions, or else with Breslow's steps."""
        span = slice(*self.bounds[stratum : stratum + 2])
        breslow, predicted, link, noise, bends = self.curves()
        cumulative = (predicted if predictive else breslow)[span]
        return Baseline(
            self.times[span], cumulative, link, None if noise is None else noise[span], bends
        )

    def __getstate__(self) -> dict:
        """Keep the training outcomes and scores out of pickles."""
        return vars(self) | {"lazy_concordance": self.concordance(), "lazy_curves": self.curves()}

    _state = __getstate__


def _curves(
    sets: RiskSets,
    scores: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray | None,
    penalty: tuple[float, float],
    reweighted: bool,
) -> Curves:
    """Calibrate the scores, unless they are an ordinary fit's to times that are fine enough."""
    link, steps = None, None if reweighted else HazardSteps(sets, scores, weights, counts)
    if steps is None or steps.is_grouped:
        link, log_risks = fit_link(sets, scores, weights, counts, penalty, bends=reweighted)
        steps = HazardSteps(sets, log_risks, weights, counts)
    bends = bend_errors(sets, scores, weights, counts, link)
    return sets.accumulate(steps.breslow), steps.cumulative(), link, steps.noise(), bends


def _spread(point: Point, sandwich: Sandwich | None) -> Spread:
    equation, sample = point.equation, point.equation.sample
    rows = equation.X @ point.coef, sample.weights, sample.people
    penalty, offsets = equation.ridge + equation.lasso, equation.stratum_means
    spread = Spread.fit(sample.risk_sets, point.likelihood, *rows, penalty, sandwich, offsets)
    return spread.rescaled(equation.scales)


def _known(variance: np.ndarray, held: np.ndarray) -> np.ndarray:
    # A coefficient that only the penalty fixes has no standard error, rather than a tiny one.
    known = (variance.diagonal() > 0) & ~held
    return np.where(np.outer(known, known), (variance + variance.T) / 2, np.nan)
