"""The rising function that turns a model's scores into log risks which match the events.

Reweighting leaves a score that ranks well, but whose scale suits the low risks only. So an
unweighted Cox model is fitted on a linear spline of it.
"""

import numpy as np
from scipy import optimize, special

from pycox_dha._maths.hazard_steps import HazardSteps
from pycox_dha._maths.partial_likelihood import PartialLikelihood, Ties
from pycox_dha._maths.risk_sets import RiskSets

# Quantiles of the scores. Off round values, so that rounding does not pick between two rows.
_FENCES, _KNOTS = np.array([0.02, 0.98]) + 1e-9, np.array([0.15, 0.35, 0.55, 0.75, 0.9]) + 1e-9
_LEAST_MARGIN = 2.5  # in log risk, from the outer quantiles to where a score counts as an outlier
_PRIOR = 4.0  # the precision with which a slope is expected to be 1, the model's own
_CHANCE = 0.002  # how often a straight line is bent by chance
_WIDEST, _FARTHEST = 200.0, 300.0  # log risks in and beyond the data, such that exp holds them


def fit_link(
    risk_sets: RiskSets,
    scores: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray | None = None,
    penalty: tuple[float, float] = (0.0, 0.0),
    bends: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the link ``g``, and the log risks that it was fitted to, shape (n,).

    The link has shape (2, k): scores and their log risks, for `numpy.interp`. ``g(0)`` is 0.

    ``g`` is the best straight line unless the score statistic ``T`` for bends passes its critical
    value ``c``. Then it is ``line + (1 - c / T) (spline - line)``, so that a true Cox model pays
    nothing for the spline's freedom. Every slope is above 0.

    Parameters
    ----------
    scores, weights, counts
        As in `HazardSteps`. The scale of `weights` does not matter.
    penalty
        The ridge and the L1 penalty that the scores' coefficients paid, on the scale of `weights`.
        A steeper line pays more, or else it would undo the shrinkage.
    bends
        Whether to consider more than a straight line.
    """
    events = weights * risk_sets.is_event
    worth = _worth(events, counts)
    # Half for the events, and half for the rows that they were compared with.
    compared = weights * risk_sets.while_at_risk(risk_sets.events(weights))
    mass = events / events.sum() + compared / compared.sum()
    low, high, *inner = np.quantile(
        scores, [*_FENCES, *_KNOTS], weights=mass, method="inverted_cdf"
    )
    # One wild score that outlives its risk would flatten the line, and then the baseline.
    margin, centre = max(0.75 * (high - low), _LEAST_MARGIN), inner[len(inner) // 2]
    scores = scores.clip(low - margin, high + margin)
    knots = np.unique([low - margin, *(k for k in inner if low < k < high), high + margin])

    start = np.array([min(1, 10 / (knots[-1] - knots[0]))])
    model = _Model(risk_sets, worth * weights, counts, 1e-3 * start[0])
    line = (scores - centre)[:, None]
    slope = model.maximise(line, start)
    if HazardSteps(risk_sets, line @ slope, weights, counts).is_grouped:
        model.is_grouped = True
        slope = model.maximise(line, slope)
    slopes = np.repeat(slope, len(knots) - 1)
    if bends and len(slopes) > 1:
        basis = _basis(scores, knots) - _basis(centre, knots)
        statistic = model.evidence_of_bends(basis, slopes)
        if statistic > (critical := special.chdtri(len(slopes) - 1, _CHANCE)):
            slopes += (1 - critical / statistic) * (model.maximise(basis, slopes) - slopes)
    if any(penalty):
        slopes *= model.maximise(line, start, worth * penalty[0], worth * penalty[1]) / slope
    link = _extended(knots, slopes, centre)
    link = link if np.ptp(slopes) else link[:, [0, -1]]  # a line, which is quicker to read
    return link, np.interp(scores, *link)


def bend_errors(
    risk_sets: RiskSets,
    scores: np.ndarray,
    weights: np.ndarray,
    counts: np.ndarray | None,
    link: np.ndarray | None,
) -> np.ndarray | None:
    """Return the errors that its bends give `link` at its k scores, (b, k), or None for a line.

    They are multiples of b standard normal variables, and leave out the error of a common slope.
    """
    if link is None or link.shape[1] == 2:
        return None
    events, knots = weights * risk_sets.is_event, np.delete(link[0], [1, -2])
    basis = _basis(scores.clip(*link[0, [1, -2]]), knots)
    centre = events @ basis / events.sum()
    model = _Model(risk_sets, _worth(events, counts) * weights, counts, 0.0)
    slopes = np.diff(np.interp(knots, *link)) / np.diff(knots)
    information = model.at(basis - centre, slopes)[2] + _PRIOR / len(slopes) * np.eye(len(slopes))
    sizes, directions = np.linalg.eigh(np.linalg.inv(information) - 1 / information.sum())
    return (directions * np.sqrt(sizes.clip(0))).T @ (_basis(link[0], knots) - centre).T


def _basis(scores: np.ndarray, knots: np.ndarray) -> np.ndarray:
    return np.expand_dims(scores, -1).clip(knots[:-1], knots[1:])


def _worth(events: np.ndarray, counts: np.ndarray | None) -> float:
    """Return the scale of the events' weights at which they hold as much evidence as they count."""
    return events.sum() / (events @ (events if counts is None else events / counts))


class _Model:
    """Cox models on bases of one score, with slopes of at least `floor`."""

    def __init__(
        self, risk_sets: RiskSets, weights: np.ndarray, counts: np.ndarray | None, floor: float
    ) -> None:
        self.ties, self.weights, self.counts = Ties(risk_sets, counts), weights, counts
        self.floor, self.is_grouped = floor, False

    @np.errstate(all="ignore")  # A step that overflows is shortened like any other bad step.
    def at(self, basis: np.ndarray, slopes: np.ndarray) -> tuple[float, np.ndarray, np.ndarray]:
        """Return the log-likelihood, its gradient and the information."""
        scores = basis @ slopes
        efron = PartialLikelihood(
            self.ties, basis, scores, self.weights, self.weights * np.exp(scores)
        )
        if not self.is_grouped:
            return efron.value, efron.gradient, efron.information
        # On coarse times Efron's rule shrinks effects. Its information still sizes the steps.
        steps = HazardSteps(self.ties.risk_sets, scores, self.weights, self.counts)
        value, by_score = steps.grouped_likelihood()
        return value, by_score @ basis, efron.information

    def maximise(
        self, basis: np.ndarray, slopes: np.ndarray, ridge: float = 0.0, lasso: float = 0.0
    ) -> np.ndarray:
        """Maximise ``likelihood - prior - ridge slopes² / 2 - lasso slopes`` from `slopes`."""
        prior, best, trial = _PRIOR / len(slopes), -np.inf, slopes
        for _ in range(60):
            value, gradient, information = self.at(basis, trial)
            value -= np.sum(prior * (trial - 1) ** 2 / 2 + ridge * trial**2 / 2 + lasso * trial)
            if not (best < value < np.inf and np.isfinite(information).all()):
                trial = (slopes + trial) / 2
                continue
            best, slopes = value, trial
            gradient = gradient - prior * (slopes - 1) - ridge * slopes - lasso
            sizes, directions = np.linalg.eigh(information)
            root = np.sqrt(sizes.clip(0) + prior + ridge)[:, None] * directions.T
            aim = root @ (slopes - self.floor) + np.linalg.solve(root.T, gradient)
            trial = self.floor + optimize.nnls(root, aim)[0]
            if gradient @ (trial - slopes) < 1e-3:  # within a thirtieth of a standard error
                return trial
        return slopes

    def evidence_of_bends(self, basis: np.ndarray, slopes: np.ndarray) -> float:
        """Return the score statistic for unequal slopes, ``U' inv(I) U`` less the line's part."""
        _, gradient, information = self.at(basis, slopes)
        information = information + _PRIOR / len(slopes) * np.eye(len(slopes))
        whole = gradient @ np.linalg.pinv(information, hermitian=True) @ gradient
        return float(whole - gradient.sum() ** 2 / information.sum())


def _extended(knots: np.ndarray, slopes: np.ndarray, centre: float) -> np.ndarray:
    """Carry the outer lines on as far as floating point allows, and put log risk 0 at score 0."""
    values = np.append(0, np.cumsum(slopes * np.diff(knots)))
    values -= np.interp(centre, knots, values)
    scale = min(1, _WIDEST / np.abs(values).max())
    ends, values = np.array([-_FARTHEST, _FARTHEST]), scale * values
    first, last = knots[[0, -1]] + (ends - values[[0, -1]]) / (scale * slopes[[0, -1]])
    knots, values = np.r_[first, knots, last], np.r_[ends[0], values, ends[1]]
    return np.array([knots, values - np.interp(0, knots, values)])
