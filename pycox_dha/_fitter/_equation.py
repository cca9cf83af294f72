"""The estimating equation, in which the case weights depend on the coefficients."""

from collections.abc import Hashable, Sequence
from functools import cached_property
from itertools import compress

import numpy as np
from lifelines.exceptions import ConvergenceError
from scipy import linalg

from pycox_dha._data.checks import listed
from pycox_dha._fitter._lasso import imbalance
from pycox_dha._fitter._sample import Sample
from pycox_dha._maths.chunks import chunks, weighted_product
from pycox_dha._maths.partial_likelihood import PartialLikelihood, Ties
from pycox_dha._maths.risk_sets import group_sums
from pycox_dha._maths.weights import HarmonicWeights

UNWEIGHTED = HarmonicWeights(gamma=1)
_SINGULAR = 1e-11  # the share of its information at which a direction counts as lost
_RARE = 0.05  # the share of the subjects in a level that can run off and leave the weights sound
_HOLDING_PENALIZER = 1e-7  # stops such a level near a hazard ratio of 1e-6


class SeparationError(ConvergenceError):
    """Some coefficients have no finite estimate. `rare` marks them if few rows are behind that."""

    rare: np.ndarray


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
        The sample's, kept because every step needs it.
    held : shape (p,)
        The coefficients that only `hold` keeps finite.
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
        self.sample, self.X, self.names = sample, X, names
        self.ties = Ties(sample.risk_sets, sample.counts)
        self.penalizer, self.l1_ratio = np.broadcast_to(penalizer, X.shape[1]), l1_ratio
        self.n_subjects = float(sample.shares.sum())
        self.ridge = self.n_subjects * self.penalizer * (1 - l1_ratio)
        self.lasso = self.n_subjects * self.penalizer * l1_ratio
        self.held = np.zeros(X.shape[1], bool)
        self.mass = sample.mass
        self.stratum_mass = np.bincount(sample.strata, self.mass)

        # Moving to a real row first makes a constant column exactly zero.
        origin = X[0].copy()
        X -= origin
        shift = sample.shares @ X / self.n_subjects
        squares = sum(
            (sample.shares[rows] @ (X[rows] - shift) ** 2 for rows in chunks(*X.shape)), start=0.0
        )
        self.means = origin + shift
        shift = self.means - origin  # as rounded, so that the baseline fits the predictions
        self.scales = np.where(squares, np.sqrt(squares / max(self.n_subjects - 1, 1)), 1)
        centres = self.by_stratum(self.mass, X) / self.stratum_mass[:, None]
        for rows in chunks(*X.shape):
            X[rows] -= centres.take(sample.strata[rows], axis=0)
            X[rows] /= self.scales
        self.stratum_means = (centres - shift) / self.scales

        null = Point(self, np.zeros(X.shape[1]), UNWEIGHTED).likelihood
        self.n_events = float(sample.weights @ sample.risk_sets.is_event)
        self.null_log_likelihood = null.value
        self.null_information = self._per_event(null.information)
        # Under a penalty, rounding noise in a silent column would get a coefficient and a p-value.
        X[:, null.information.diagonal() < _SINGULAR * self.n_events] = 0

    def _per_event(self, information: np.ndarray) -> np.ndarray:
        return (information + np.diag(self.ridge + self.lasso)) / self.n_events

    def by_stratum(self, values: np.ndarray, matrix: np.ndarray) -> np.ndarray:
        """Sum `matrix` (n, p) times `values` (n,) in each stratum."""
        return group_sums(self.sample.strata, len(self.stratum_mass), values, matrix)

    def length(self, step: np.ndarray) -> float:
        """Return the spread of the change in log risk that a step in the coefficients makes."""
        return float(np.sqrt(abs(step @ self.null_information @ step)))

    @cached_property
    def whitening(self) -> np.ndarray:
        """The inverse of the lower Cholesky factor of `null_information`."""
        root = np.linalg.cholesky(self.null_information)
        return linalg.solve_triangular(root, np.eye(len(root)), lower=True, check_finite=False)

    def hold(self, columns: np.ndarray) -> None:
        """Keep the coefficients marked in `columns` finite, by a ridge too weak to move others."""
        self.held |= columns
        self.ridge = self.ridge + columns * self.n_subjects * _HOLDING_PENALIZER

    def require_identified(self) -> None:
        """Refuse covariates that are constant or collinear among the rows at risk."""
        if self._penalty_suffices():
            return
        sizes, directions = np.linalg.eigh(self.null_information)
        if (lost := sizes < _SINGULAR).any():
            raise ConvergenceError(
                f"Column {self.quote(_involved(directions[:, lost], 1e-4))} is constant or a "
                "combination of other columns, within every stratum and risk set, so its "
                "coefficient is not defined. Drop a column, or set `penalizer` above 0."
            )

    def require_finite(self, point: Point) -> None:
        """Refuse a fit that has lost all its information in some direction."""
        if self._penalty_suffices():
            return
        information = self._per_event(point.likelihood.information)
        if not np.isfinite(information).all():
            raise self.separation(
                np.where(_involved(point.coef[:, None], 0.1), point.coef, 0)[:, None]
            )
        sizes, directions = linalg.eigh(information, self.null_information)
        if (lost := sizes < _SINGULAR).any():
            raise self.separation(directions[:, lost])

    def separation(self, directions: np.ndarray) -> SeparationError:
        """Return the error for coefficients that run off along `directions`, shape (p, k)."""
        columns = _involved(directions, 1e-3)
        error = SeparationError(
            f"The coefficient of {self.quote(columns)} grows without limit, because it "
            "separates the events from the rows that outlast them, as a level with no events "
            "does. Set `penalizer=0.01`, merge rare levels, or drop the column."
        )
        moves = self.X @ directions
        moves = np.abs(moves - np.median(moves, axis=0))
        moved = (moves > 0.1 * moves.max(axis=0)).any(axis=1)
        error.rare = columns & (self.mass @ moved <= _RARE * self.n_subjects)
        return error

    def quote(self, columns: np.ndarray) -> str:
        """List the covariates marked in `columns`."""
        return listed(compress(self.names, columns))

    def _penalty_suffices(self) -> bool:
        return bool((self.penalizer > 1e3 * _SINGULAR).all())


def _involved(directions: np.ndarray, least: float) -> np.ndarray:
    """Mark the covariates with at least that relative part in one of `directions`."""
    return (np.abs(directions) >= least * np.abs(directions).max(axis=0)).any(axis=1)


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
        given = equation.sample.weights
        if harmonic.power:
            self._log_weights = harmonic.log(self._log_risks)
            shifted = self._log_weights - self._log_weights.max()
            self.weights = np.exp(shifted)
            mean = equation.mass @ self.weights / equation.n_subjects
            self.weights /= mean
            shifted += scores
            weights, risks = given * self.weights, np.exp(shifted, out=shifted)
            risks /= mean
        else:
            self.weights = np.broadcast_to(1.0, len(scores))
            weights, risks = given, np.exp(scores)
        risks *= given  # in place, because at millions of rows fresh memory is most of the cost
        self.likelihood = PartialLikelihood(equation.ties, equation.X, scores, weights, risks)

    @cached_property
    def residual(self) -> np.ndarray:
        """The gradient of the ridge-penalised likelihood. At a solution only L1 is left of it."""
        return self.likelihood.gradient - self.equation.ridge * self.coef

    @cached_property
    def error(self) -> np.floating:
        """How far the equation is from holding, in standard deviations of one event's score."""
        left = imbalance(self.residual, self.coef, self.equation.lasso)
        return np.linalg.norm(self.equation.whitening @ left)

    @cached_property
    def objective(self) -> float:
        """The penalised likelihood, which only an unweighted fit maximises."""
        penalty = self.equation.ridge @ self.coef**2 / 2 + self.equation.lasso @ np.abs(self.coef)
        return self.likelihood.value - penalty

    @cached_property
    def jacobian(self) -> np.ndarray:
        """Minus the derivative of `residual`, through the weights too, shape (p, p)."""
        jacobian = self.likelihood.information + np.diag(self.equation.ridge)
        if self.harmonic.power:
            jacobian -= weighted_product(self._sensitivity, self._slopes, self.equation.X)
        return jacobian

    @cached_property
    def inverse_jacobian(self) -> np.ndarray:
        """How the coefficients follow the residual, shape (p, p), or NaN if that is undefined."""
        if self.equation.lasso.any():
            # What L1 holds at zero stays there, and it can share an effect among equal columns.
            free = (self.coef != 0) | (self.equation.lasso == 0)
            inverse = np.zeros_like(self.jacobian)
            inverse[np.ix_(free, free)] = np.linalg.pinv(self.jacobian[np.ix_(free, free)])
            return inverse
        try:
            return np.linalg.inv(self.jacobian)
        except np.linalg.LinAlgError:
            return np.full_like(self.jacobian, np.nan)

    def influence(self) -> np.ndarray:
        """Return the derivative of `residual` in the log of each row's own weight, (n, p).

        A row acts through its own terms, and through the mean score that its stratum's weights
        are relative to. This uses up a stored matrix, so read the Jacobian first.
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


def chi_squared(score: np.ndarray, variance: np.ndarray, noise: float) -> tuple[float, int]:
    """Return ``s' inv(V) s`` and its rank, over the directions with a variance above `noise`."""
    sizes, directions = np.linalg.eigh(variance)
    known = sizes > noise
    statistic = np.sum((score @ directions[:, known]) ** 2 / sizes[known])
    return float(statistic) if known.any() else np.nan, int(known.sum())
