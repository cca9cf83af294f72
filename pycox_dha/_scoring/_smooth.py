"""The risk that is observed at a horizon, as a smooth function of the risk that was predicted."""

import numpy as np

from pycox_dha._scoring._cohort import Sample

_EXTREME = 1e-6  # predictions are held this far from 0 and 1
_RIDGE = 1e-9  # keeps the fit finite where some range of risks has no events
_KNOTS = {3: (0.1, 0.9), 4: (0.05, 0.95), 5: (0.05, 0.95)}  # the outer quantiles


def cloglog(risk: np.ndarray) -> np.ndarray:
    """Return ``log(-log(1 - risk))``, on which proportional hazards are a shift."""
    return np.log(-np.log1p(-risk.clip(_EXTREME, 1 - _EXTREME)))


def inverse_cloglog(values: np.ndarray) -> np.ndarray:
    """Return the risk whose `cloglog` is `values`."""
    return -np.expm1(-np.exp(values.clip(-30, 5)))


class CalibrationCurve:
    """A weighted binomial regression, ``cloglog(observed) = f(cloglog(predicted))``.

    f is a straight line, or if `bends` a natural cubic spline: with 3 knots, 4 from 100 events and
    5 from 1,000.

    Attributes
    ----------
    coefficients : shape (k,)
        Of `basis`: 1, the line if `risk` varies, and the bends.
    """

    def __init__(self, sample: Sample, risk: np.ndarray, bends: bool) -> None:
        self._sample, known = sample, np.flatnonzero(sample.weights)
        x, weights = cloglog(risk[known]), sample.weights[known]
        self._centre, self._varies = weights @ x, np.ptp(x) > 1e-6
        self._knots = np.empty(0)
        if bends and self._varies:
            n_knots = 3 + (sample.support >= 100) + (sample.support >= 1000)
            # Half of the knots' spacing follows the rows, and half where the events are expected.
            spread = weights * (risk[known] * (1 - risk[known])).clip(_EXTREME)
            shares = np.linspace(*_KNOTS[n_knots], n_knots)
            spacing = weights + spread / spread.sum()
            self._knots = np.unique(np.quantile(x, shares, weights=spacing, method="inverted_cdf"))
        design = self.basis(risk[known])
        self.coefficients, scores, information = _fit(design, sample.is_case[known], weights)
        self._slopes = np.zeros((len(design), len(risk)))
        self._slopes[:, known] = np.linalg.solve(information, design) * scores

    def basis(self, risk: np.ndarray) -> np.ndarray:
        """Return the features of predicted risks, shape (k, n)."""
        x, knots = cloglog(risk), self._knots
        features = [np.ones_like(x), *[x - self._centre] * int(self._varies)]
        if len(knots) > 2:
            past = np.maximum(x - knots[:, None], 0)
            past *= past * past
            cubics = (past[:-1] - past[-1]) / (knots[-1] - knots[:-1, None])
            features += list((cubics[:-1] - cubics[-1]) / (knots[-1] - knots[0]))
        return np.array(features)

    def influence(self, direction: np.ndarray) -> np.ndarray:
        """Return each row's influence on ``direction @ coefficients``, shape (n,)."""
        return self._sample.influence(direction @ self._slopes)


def _fit(
    design: np.ndarray, is_case: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the coefficients, each row's score and the information, by Newton's method."""
    cases = np.flatnonzero(is_case)

    def evaluate(coefficients: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        hazard = np.exp((coefficients @ design).clip(-30, 5))
        logs, scores, curvature = -hazard, -hazard, hazard
        own = hazard[cases]
        risk = -np.expm1(-own)
        logs[cases], scores[cases] = np.log(risk), own * (1 - risk) / risk
        curvature[cases] = scores[cases] * (own / risk - 1)
        return weights @ logs - _RIDGE / 2 * coefficients @ coefficients, scores, curvature

    coefficients = np.zeros(len(design))
    coefficients[0] = cloglog(weights[cases].sum())
    likelihood, scores, curvature = evaluate(coefficients)
    for _ in range(50):
        information = design * (weights * curvature) @ design.T + _RIDGE * np.eye(len(design))
        gradient = design @ (weights * scores) - _RIDGE * coefficients
        step = np.linalg.solve(information, gradient)
        if step @ gradient < 1e-15:
            break
        while (trial := evaluate(coefficients + step))[0] < likelihood - 1e-14:
            step /= 2
        coefficients, (likelihood, scores, curvature) = coefficients + step, trial
    return coefficients, scores, information
