"""The estimating equation, in which the case weights depend on the coefficients."""

from collections.abc import Hashable, Sequence
from functools import cached_property

import numpy as np
from lifelines.exceptions import ConvergenceError
from scipy import linalg

from pycox_dha._checks import listed
from pycox_dha._fitter._chunks import chunks, weighted_product
from pycox_dha._fitter._likelihood import PartialLikelihood, Ties
from pycox_dha._fitter._sample import Sample
from pycox_dha._risk_sets import group_sums
from pycox_dha._weights import HarmonicWeights

UNWEIGHTED = HarmonicWeights(gamma=1)
_SINGULAR = 1e-11  # the share of its information at which a direction counts as lost


class Equation:
    """A sample with standardised covariates and lifelines' elastic-net penalty.

    The covariates are centred in each stratum, which leaves the likelihood as it is and makes a
    row's score its log risk relative to the stratum's mean subject.

    Parameters
    ----------
    X : shape (n, p)
        Raw covariates. They are overwritten, to save a copy.

    Attributes
    ----------
    means, scales : shape (p,)
        What was subtracted from the covariates and what they were then divided by.
    stratum_means : shape (n_strata, p)
        What was subtracted after that.
    mass : shape (n,)
        How much of a subject each row is, under the user's weights.
    null_information : shape (p, p)
        The penalised information per event at zero, which measures steps in log risk.
    """

    def __init__(
        self,
        sample: Sample,
        X: np.ndarray,
        names: Sequence[Hashable],
        penalizer: float | np.ndarray = 0.0,
        l1_ratio: float = 0.0,
    ) -> None:
        self.sample, self.X, self.names, self.ties = sample, X, names, Ties(sample.risk_sets)
        self.penalizer, self.l1_ratio = np.broadcast_to(penalizer, X.shape[1]), l1_ratio
        self.n_subjects = float(sample.shares.sum())
        self.ridge = self.n_subjects * self.penalizer * (1 - l1_ratio)
        self.mass = sample.shares * sample.target.weights
        self.stratum_mass = np.bincount(sample.strata, self.mass)

        # Moving to a real row first makes a constant column exactly zero.
        origin = X[0].copy()
        X -= origin
        shift = sample.shares @ X / self.n_subjects
        squares = sum(
            (sample.shares[rows] @ (X[rows] - shift) ** 2 for rows in chunks(*X.shape)), start=0.0
        )
        self.means = origin + shift
        self.scales = np.where(squares, np.sqrt(squares / max(self.n_subjects - 1, 1)), 1)
        centres = self.by_stratum(self.mass, X) / self.stratum_mass[:, None]
        for rows in chunks(*X.shape):
            X[rows] -= centres.take(sample.strata[rows], axis=0)
            X[rows] /= self.scales
        self.stratum_means = (centres - shift) / self.scales

        null = Point(self, np.zeros(X.shape[1]), UNWEIGHTED).likelihood
        self.n_events = float(sample.target.weights @ sample.risk_sets.is_event)
        self.null_log_likelihood = null.value
        self.null_information = self._per_event(null.information)

    def _per_event(self, information: np.ndarray) -> np.ndarray:
        return (information + np.diag(self.n_subjects * self.penalizer)) / self.n_events

    def by_stratum(self, values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Sum `matrix` (n, p) times `values` (n,) in each stratum."""
        return group_sums(self.sample.strata, len(self.stratum_mass), values, matrix)

    def length(self, step: np.ndarray) -> float:
        """Return the spread of the change in log risk that a step in the coefficients makes."""
        return float(np.sqrt(abs(step @ self.null_information @ step)))

    def require_identified(self) -> None:
        """Refuse covariates that are constant or collinear among the rows at risk."""
        sizes, directions = np.linalg.eigh(self.null_information)
        if (lost := sizes < _SINGULAR).any():
            raise ConvergenceError(
                f"Column {self.involved(directions[:, lost], 1e-4)} is constant or a combination "
                "of other columns, within every stratum and risk set, so its coefficient is not "
                "defined. Drop a column, or set `penalizer` above 0."
            )

    def require_finite(self, point: "Point") -> None:
        """Refuse an unweighted fit that has lost all its information in some direction."""
        information = self._per_event(point.likelihood.information)
        sizes, directions = linalg.eigh(information, self.null_information)
        if (lost := sizes < _SINGULAR).any():
            raise self.separation(directions[:, lost])

    def separation(self, directions: np.ndarray) -> ConvergenceError:
        """Return the error for coefficients that run off along `directions`, shape (p, k)."""
        return ConvergenceError(
            f"The coefficient of {self.involved(directions, 0.05)} grows without limit, because it "
            "separates the events from the rows that outlast them, as a level with no events "
            "does. Set `penalizer=0.01`, merge rare levels, or drop the column."
        )

    def involved(self, directions: np.ndarray, least: float) -> str:
        """List the covariates with at least that relative part in one of `directions`."""
        parts = np.abs(directions) / np.abs(directions).max(axis=0)
        return listed(self.names[i] for i in np.flatnonzero((parts >= least).any(axis=1)))


class Point:
    """The equation at standardised coefficients `coef`, shape (p,).

    Parameters
    ----------
    weighting : shape (p,), optional
        The coefficients that set the weights, if they are not `coef` itself.

    Attributes
    ----------
    weights : shape (n,)
        The harmonic weights, with mean 1 over subjects.
    """

    def __init__(
        self,
        equation: Equation,
        coef: np.ndarray,
        harmonic: HarmonicWeights,
        weighting: np.ndarray | None = None,
    ) -> None:
        self.equation, self.coef, self.harmonic = equation, coef, harmonic
        self.weighting = coef if weighting is None else weighting
        scores = equation.X @ coef
        self._log_risks = scores if weighting is None else equation.X @ weighting
        given = equation.sample.target.weights
        if harmonic.power:
            self._log_weights = harmonic.log(self._log_risks)
            shifted = self._log_weights - self._log_weights.max()
            self.weights = np.exp(shifted)
            mean = equation.mass @ self.weights / equation.n_subjects
            self.weights /= mean
            weights, risks = given * self.weights, given * np.exp(shifted + scores) / mean
        else:
            self.weights = np.broadcast_to(1.0, len(scores))
            weights, risks = given, given * np.exp(scores)
        self.likelihood = PartialLikelihood(equation.ties, equation.X, scores, weights, risks)

    @cached_property
    def residual(self) -> np.ndarray:
        """The gradient of the ridge-penalised likelihood, which is zero at the fixed point."""
        return self.likelihood.gradient - self.equation.ridge * self.coef

    @cached_property
    def objective(self) -> float:
        """The ridge-penalised likelihood, which only an unweighted fit maximises."""
        return self.likelihood.value - self.equation.ridge @ self.coef**2 / 2

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Minus the derivative of `residual`, through the weights too, shape (p, p)."""
        jacobian = self.likelihood.information + np.diag(self.equation.ridge)
        if self.harmonic.power:
            jacobian -= weighted_product(self._sensitivity, self._slopes, self.equation.X)
        return jacobian

    def influence(self) -> np.ndarray:
        """Return the derivative of `residual` in the log of each row's own weight, (n, p).

        A row acts through its own terms, and through the mean score that its stratum's weights
        are relative to. This uses up a stored matrix, so read `jacobian` first.
        """
        equation, influence = self.equation, self._sensitivity
        del self._sensitivity
        if self.harmonic.power:
            per_score = equation.by_stratum(self._slopes, influence)
            per_score /= equation.stratum_mass[:, None]
            pull = equation.mass * self._log_risks
            for rows in chunks(*influence.shape):
                influence[rows] -= pull[rows, None] * per_score[equation.sample.strata[rows]]
        return influence

    @cached_property
    def _slopes(self) -> np.ndarray:
        return self.harmonic.log_slope(self._log_weights)

    @cached_property
    def _sensitivity(self) -> np.ndarray:
        """The derivative of `residual` in each log weight before the scaling to mean 1."""
        equation, residuals = self.equation, self.likelihood.score_residuals()
        share = equation.mass * self.weights / equation.n_subjects
        for rows in chunks(*residuals.shape):
            residuals[rows] -= share[rows, None] * self.likelihood.gradient
        return residuals
