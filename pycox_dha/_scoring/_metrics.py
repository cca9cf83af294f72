"""Every metric as a plain function of a `Sample` and of predictions, and the table of them.

Below, W is `Sample.weights`, Y is `Sample.is_case` and r is the predicted risk, each of shape (n,).
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import numpy as np

from pycox_dha._scoring._cohort import UNKNOWN, Estimate, Sample
from pycox_dha._scoring._pairs import PairSums, earlier_pair_sums, pair_sums
from pycox_dha._scoring._smooth import CalibrationCurve, cloglog, inverse_cloglog

Scale = Literal["identity", "log", "logit", "below_one"]
_DIGITS = 12  # to which equal rows get equal risks, however a matrix product rounds them


class OnGrid(NamedTuple):
    """Risks, shape (times, n), at ascending times."""

    times: np.ndarray
    risks: np.ndarray


class WholeCurves:
    """Survival, shape (steps, n), to be compared at the times of events.

    `steps`, shape (n,), is the row to read at each duration, and `strict_steps` that for Antolini's
    own index.
    """

    def __init__(self, survival: np.ndarray, steps: np.ndarray, strict_steps: np.ndarray) -> None:
        self._survival, self._steps = survival, (steps, strict_steps)
        self._last: tuple[Sample, np.ndarray, PairSums] | None = None

    def pairs(self, sample: Sample, strict: bool) -> PairSums:
        """Weigh the pairs, once for both indexes where they read the same rows."""
        steps = self._steps[strict] * sample.is_case
        if not (self._last and self._last[0] is sample and np.array_equal(self._last[1], steps)):
            weights = sample.mass * sample.is_case, sample.mass
            self._last = sample, steps, pair_sums(sample.outcome, *weights, self._survival, steps)
        return self._last[2]


def brier(sample: Sample, risk: np.ndarray) -> Estimate:
    """Return ``sum(W * (Y - r) ** 2)``."""
    return sample.mean((sample.is_case - risk) ** 2)


def ipa(sample: Sample, risk: np.ndarray) -> Estimate:
    """Return ``1 - brier / (p (1 - p))``: the gain over giving everyone the observed risk p."""
    p = sample.observed.value
    if not 0 < p < 1 - 1e-12:
        return UNKNOWN
    errors, null = (sample.is_case - risk) ** 2, (sample.is_case - p) ** 2
    ratio = sample.weights @ errors / (p * (1 - p))
    return Estimate(1 - ratio, sample.influence((ratio * null - errors) / (p * (1 - p))))


def auc(sample: Sample, risk: np.ndarray) -> Estimate:
    """Return how often a case outranks a row that outlives the horizon or has another cause."""
    cases = sample.weights * sample.is_case
    others = sample.weights - cases
    if not (sample.is_known and cases.any() and others.any()):
        return UNKNOWN
    ranks = np.unique(risk.round(_DIGITS), return_inverse=True)[1]
    cases, others = (np.bincount(ranks, weights) for weights in (cases, others))
    below, above = others.cumsum() - others / 2, cases.sum() - cases.cumsum() + cases / 2
    total = cases.sum() * others.sum()
    value = cases @ below / total
    as_case, as_other = below - value * others.sum(), above - value * cases.sum()
    slopes = np.where(sample.is_case, as_case[ranks], as_other[ranks]) / total
    return Estimate(value, sample.influence(slopes))


def uno_c(sample: Sample, risk: np.ndarray) -> Estimate:
    """Return how often a case outranks a row that outlives it, or that had another cause by then.

    A pair has the product of its rows' weights at the time of the case, which under Kaplan-Meier
    is ``1 / G(T-) ** 2`` (Uno). Rows with another cause keep the weight of that event (Wolbers).
    """
    study, cohort, safety = sample.study, sample.cohort, -risk.round(_DIGITS)
    cases = cohort.ended * sample.is_case
    outliving = pair_sums(
        sample.outcome,
        cases * cohort.scale[study.slots],
        sample.mass,
        np.broadcast_to(safety, study.relative.shape),
        study.knots[study.slots],
        study.relative,
    )
    rivals = cohort.ended * (sample.has_ended & ~sample.is_case)
    competing = earlier_pair_sums(sample.outcome.durations, cases, rivals, safety)
    value, (case, other, beaten, rival) = _concordance(0.5, *outliving, *competing)
    indirect = cohort.indirect(2 * case + beaten + rival)
    return Estimate(value, case + other + beaten + rival + indirect)


def observed_expected(sample: Sample, risk: np.ndarray) -> Estimate:
    """Return ``sum(W * Y) / mean(r)``."""
    if not (sample.is_known and sample.population @ risk > 0):
        return UNKNOWN
    observed, expected = sample.observed, sample.baseline_mean(risk)
    value = observed.value / expected.value
    return Estimate(value, (observed.influence - value * expected.influence) / expected.value)


def calibration_slope(sample: Sample, risk: np.ndarray) -> Estimate:
    """Return b in the weighted binomial regression ``cloglog(P(Y)) = a + b * cloglog(r)``."""
    if not sample.support:
        return UNKNOWN
    cases, others = (cloglog(risk[(sample.weights > 0) & (sample.is_case == y)]) for y in (1, 0))
    if min(cases.max() - others.min(), others.max() - cases.min()) <= 1e-6:
        return UNKNOWN  # The risks are constant, or part the cases from the others.
    line = CalibrationCurve(sample, risk, bends=False)
    return Estimate(line.coefficients[1], line.influence(np.array([0.0, 1.0])))


def ici(sample: Sample, risk: np.ndarray) -> Estimate:
    """Return ``mean(|f(r) - r|)``, where f is the smooth curve of observed on predicted risk."""
    if not sample.support:
        return UNKNOWN
    curve = CalibrationCurve(sample, risk, bends=True)
    basis = curve.basis(risk)
    observed = inverse_cloglog(linear := curve.coefficients @ basis)
    gap = sample.baseline_mean(np.abs(observed - risk))
    slopes = np.sign(observed - risk) * (1 - observed) * np.exp(linear.clip(max=5))
    by_curve = curve.influence(basis @ (sample.population * slopes))
    return Estimate(gap.value, gap.influence + by_curve, len(basis))


def integrated_brier(sample: Sample, grid: OnGrid) -> Estimate:
    """Return the mean of `brier` over the grid, by the trapezoid rule."""
    if not sample.is_known:
        return UNKNOWN
    cohort, times = sample.cohort, grid.times
    parts = np.convolve(np.diff(times), [0.5, 0.5]) / np.ptp(times) if np.ptp(times) else None
    parts = np.full(len(times), 1 / len(times)) if parts is None else parts
    at_events, direct = np.zeros((2, len(sample.mass)))
    at_times = parts * cohort.survival(times)
    for i, (time, risk) in enumerate(zip(*grid, strict=True)):
        at_events += parts[i] * (sample.outcome.durations <= time) * (sample.is_case - risk) ** 2
        shares, errors = cohort.outliving(time), risk**2
        mean = shares @ errors
        direct += at_times[i] * shares * (errors - mean)
        at_times[i] *= mean
    at_events *= cohort.ended
    indirect = cohort.indirect(at_events, times, at_times)
    return Estimate(at_events.sum() + at_times.sum(), at_events + direct + indirect)


def c_index(sample: Sample, curves: WholeCurves) -> Estimate:
    """Return how often an event has lower survival, at its time, than a row that outlives it."""
    value, (case, other) = _concordance(0.5, *curves.pairs(sample, strict=False))
    return Estimate(value, case + other)


def antolini_c(sample: Sample, curves: WholeCurves) -> Estimate:
    """Return `c_index` with no credit for a tie."""
    value, (case, other) = _concordance(0.0, *curves.pairs(sample, strict=True))
    return Estimate(value, case + other)


def log_likelihood(sample: Sample, values: np.ndarray) -> Estimate:
    """Return the mean over subjects of the sum of their rows' log-likelihoods."""
    subjects = sample.outcome.subjects
    people = sample.mass / (1 if subjects is None else np.bincount(subjects)[subjects])
    values = sample.mass * np.where(sample.mass > 0, values, 0)
    value = values.sum() / people.sum()
    return Estimate(value, (values - value * people) / people.sum() if np.isfinite(value) else 0)


def _concordance(tie: float, *sides: np.ndarray) -> tuple[float, list[np.ndarray]]:
    """Return the concordant share of pairs, which `sides` hold twice, and each side's influence."""
    credits = [concordant + tie * tied for concordant, tied, _ in sides]
    total = sum(side[2].sum() for side in sides) / 2
    if not total > 0:
        return np.nan, [0 * credit for credit in credits]
    value = sum(credit.sum() for credit in credits) / 2 / total
    return value, [(c - value * side[2]) / total for c, side in zip(credits, sides, strict=True)]


class Metric(NamedTuple):
    """One line of `METRICS`.

    Attributes
    ----------
    compute
    reads
        What it takes: the risk by a ``"horizon"``, shape (n,); an `OnGrid`; `WholeCurves`; or each
        row's ``"likelihood"``.
    scale
        On which its interval is symmetric.
    """

    compute: Callable[[Sample, Any], Estimate]
    reads: Literal["horizon", "grid", "curves", "likelihood"]
    scale: Scale


METRICS = {
    "uno_c": Metric(uno_c, "horizon", "logit"),
    "brier": Metric(brier, "horizon", "logit"),
    "auc": Metric(auc, "horizon", "logit"),
    "integrated_brier": Metric(integrated_brier, "grid", "logit"),
    "c_index": Metric(c_index, "curves", "logit"),
    "antolini_c": Metric(antolini_c, "curves", "logit"),
    "log_likelihood": Metric(log_likelihood, "likelihood", "identity"),
    "ipa": Metric(ipa, "horizon", "below_one"),
    "observed_expected": Metric(observed_expected, "horizon", "log"),
    "calibration_slope": Metric(calibration_slope, "horizon", "identity"),
    "ici": Metric(ici, "horizon", "identity"),
}
