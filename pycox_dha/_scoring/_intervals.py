"""Confidence intervals from each row's influence."""

from collections.abc import Callable

import numpy as np
from scipy.special import chdtri, expit, logit, ndtri, stdtr, stdtrit

from pycox_dha._scoring._cohort import Estimate, Sample
from pycox_dha._scoring._metrics import Scale

LEAST_SUPPORT = 4.5  # effective subjects, which rounds to five
DIFFERENCE = ("difference", "difference_lower", "difference_upper", "p_value")
# Takes a value and a distance along the tangent there, and returns the limit.
_MOVES: dict[Scale, Callable[[float, float], float]] = {
    "identity": lambda value, by: value + by,
    "log": lambda value, by: value * np.exp(by / value),
    "logit": lambda value, by: expit(logit(value) + by / (value * (1 - value))),
    "below_one": lambda value, by: 1 - (1 - value) * np.exp(-by / (1 - value)),
}


def standard_error(sample: Sample, influence: np.ndarray | float) -> float:
    """Return the root of the sum, over subjects, of the square of their rows' total influence."""
    units = sample.study.units
    return float(np.linalg.norm(np.bincount(units, np.broadcast_to(influence, len(units)))))


def reach(sample: Sample, level: float) -> float:
    """Return how many standard errors an interval reaches, or NaN on a handful of subjects.

    It is Student's quantile, with a degree of freedom for each of `Sample.support` but one.
    """
    enough = sample.support >= LEAST_SUPPORT
    return float(stdtrit(sample.support - 1, (1 + level) / 2)) if enough else np.nan


def limits(value: float, distance: float, scale: Scale) -> tuple[float, float]:
    """Return the points at a `distance` on both sides of `value`, bent to stay within `scale`."""
    move = _MOVES[scale if distance else "identity"]
    with np.errstate(all="ignore"):
        return move(np.float64(value), -distance), move(np.float64(value), distance)


def interval(
    sample: Sample, estimate: Estimate, level: float, scale: Scale = "identity"
) -> tuple[float, float]:
    """Return the lower and upper limits, which are NaN where the rows show no spread."""
    value, error = estimate.value, standard_error(sample, estimate.influence)
    distance = reach(sample, level) * error
    if not distance > 1e-12:
        return np.nan, np.nan
    lower, upper = limits(value, distance, scale)
    if estimate.n_distances:
        # Noise in any direction adds to a distance, so ruling out 0 takes Scheffé's bound.
        is_noise = value < error * np.sqrt(chdtri(estimate.n_distances, 1 - level))
        lower = 0.0 if is_noise else max(lower, 0.0)
    return lower, upper


def observed_interval(sample: Sample, level: float) -> tuple[float, float]:
    """Return the limits of `Sample.observed`, on the log-log scale.

    With one cause and plain weights the variance is Greenwood's. The limits are NaN if a handful of
    rows at the horizon stand for over twice as many.
    """
    risk, tail = sample.observed.value, (1 - level) / 2
    n_left, n_known = sample.effective(sample.shares), sample.effective(sample.weights)
    expected = sample.cohort.survival(sample.time) * sample.effective(sample.mass)
    if np.isnan(risk) or n_left < min(LEAST_SUPPORT, expected / 2):
        return np.nan, np.nan
    # At 0 and 1 the variance is 0, so the exact binomial bound stands in.
    if risk == 0:
        return 0.0, 1 - tail ** (1 / n_known)
    if risk > 1 - 1e-12:
        return tail ** (1 / n_known), 1.0
    error = standard_error(sample, sample.observed.influence)
    stretch = np.exp(ndtri(tail) * error / ((1 - risk) * np.log1p(-risk)))
    return 1 - (1 - risk) ** (1 / stretch), 1 - (1 - risk) ** stretch


def difference(
    sample: Sample, estimate: Estimate, reference: Estimate, level: float
) -> tuple[float, float, float, float]:
    """Return `DIFFERENCE` for two estimates on the same rows. The p-value is two-sided."""
    gap = estimate.value - reference.value
    error = standard_error(sample, estimate.influence - reference.influence)
    distance = reach(sample, level) * error
    if np.isnan(distance + gap) or (gap and not error):
        return gap, np.nan, np.nan, np.nan
    p_value = 2 * stdtr(sample.support - 1, -abs(gap) / error) if error else 1.0
    return gap, gap - distance, gap + distance, p_value
