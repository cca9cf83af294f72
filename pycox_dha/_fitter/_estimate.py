"""What a solved equation leaves behind: coefficients, their variance and the baseline."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np

from pycox_dha._fitter._equation import Point
from pycox_dha._maths.breslow import Baseline, breslow
from pycox_dha._maths.concordance import within_risk_sets
from pycox_dha._maths.risk_sets import group_sums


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
    times, cumulative, predictive, bounds
        The baselines of all strata, laid out as in `RiskSets`: Breslow's, and that of predictions.
    history : shape (n_iterations, 3)
    variance_units
        What the sandwich takes as independent, or None for the model-based variance.
    lazy_concordance
        The training concordance, or what computes it, since that takes about as long as the fit.
    """

    params: np.ndarray
    means: np.ndarray
    weighting: np.ndarray
    variance: np.ndarray
    held: np.ndarray
    times: np.ndarray
    cumulative: np.ndarray
    predictive: np.ndarray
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

    @classmethod
    def at(cls, point: Point, history: list, sandwich: bool) -> "Estimate":
        """Summarise a solution."""
        equation, sample = point.equation, point.equation.sample
        sets, given = sample.risk_sets, sample.outcome.weights_or_one
        # vecdot treats every row alike, so equal rows tie exactly.
        scores = np.vecdot(equation.X, point.coef)
        scores += (equation.stratum_means @ point.coef)[sample.strata]
        weights = given * point.weights
        per_subject = sample.by_subject(weights)
        cumulative, predictive = breslow(sets, scores, weights)
        return cls(
            params=point.coef / equation.scales,
            means=equation.means,
            weighting=point.weighting / equation.scales,
            variance=_variance(point, sandwich) / np.outer(equation.scales, equation.scales),
            held=np.flatnonzero(equation.held),
            times=sets.times,
            cumulative=cumulative,
            predictive=predictive,
            bounds=sets.bounds,
            history=np.array(history, float),
            gamma=float(point.harmonic.gamma),
            eps=float(point.harmonic.eps),
            log_likelihood=point.likelihood.value,
            null_log_likelihood=equation.null_log_likelihood,
            effective_sample_size=float(per_subject.sum() ** 2 / (per_subject @ per_subject)),
            n_rows=len(scores),
            n_subjects=len(per_subject),
            n_events=int(sets.is_event.sum()),
            n_units=len(scores) if sample.units is None else int(sample.units.max()) + 1,
            variance_units=sample.unit_name if sandwich else None,
            lazy_concordance=partial(within_risk_sets, sets, scores, given),
        )

    def concordance(self) -> float:
        """Return the training concordance, and let go of the rows that it came from."""
        if callable(self.lazy_concordance):
            self.lazy_concordance = self.lazy_concordance()
        return self.lazy_concordance

    def baseline(self, stratum: int, predictive: bool = True) -> Baseline:
        """Return the baseline of one stratum."""
        span = slice(*self.bounds[stratum : stratum + 2])
        return Baseline(
            self.times[span], (self.predictive if predictive else self.cumulative)[span]
        )

    def __getstate__(self) -> dict:
        """Keep the training outcomes and scores out of pickles."""
        return vars(self) | {"lazy_concordance": self.concordance()}

    _state = __getstate__


def _variance(point: Point, sandwich: bool) -> np.ndarray:
    variance = bread = point.inverse_jacobian
    if sandwich:
        influence, units = point.influence(), point.equation.sample.units
        if units is not None:
            influence = group_sums(units, units.max() + 1, np.ones(len(units)), influence)
        variance = bread @ (influence.T @ influence) @ bread.T
    # A coefficient that only the penalty fixes has no standard error, rather than a tiny one.
    known = (variance.diagonal() > 0) & ~point.equation.held
    return np.where(np.outer(known, known), (variance + variance.T) / 2, np.nan)
