"""How sure the additive layer is of its coefficients, by Laplace's approximation."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import sparse

from pycox_dha._layers.likelihood import exposure_until
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.quadratic import Quadratic, Sums
from pycox_dha._layers.regression import Regression
from pycox_dha._layers.shapes import Shapes

_INTERCEPT, _NODE = 100.0, 2.0  # prior variances of the intercept, and at each node
_SHAPE, _NEARLY_ALL = 1.0, 0.85  # that of a node between visits, and the information then lacking
_WARY = 8.0  # times a kind's usual variance, below which a wary prior never goes
_MOST_STRAIGHT, _MOST_OTHERS = 300, 60  # unsolved coefficients whose covariances are kept
_LEAST_SHARE = 0.05  # of the priors, where the fit doubts that any column matters
_TIE_VALUES = 2**18
_BUCKETS = 4096


@dataclass(frozen=True, eq=False)
class Normal:
    """A normal distribution of one cause's errors.

    Attributes
    ----------
    root : shape (k, m)
        ``root' root`` is the covariance of the baseline's terms and the joint coefficients.
    rest : shape (shapes, features)
        The deviation of each other coefficient, which is taken as independent.
    """

    root: np.ndarray
    rest: np.ndarray


@dataclass(frozen=True, eq=False)
class Posterior:
    """The errors of one cause's additive terms, levels and baseline.

    The baseline has an intercept and a term for each node, with wide priors, because the clock
    has followed the events' noise.

    Attributes
    ----------
    features, which : shape (joint,)
        The feature and the shape of each coefficient whose covariances are kept.
    fitted
        Under the priors that the fit chose, which are right on average over the columns.
    wary
        Under priors that let every term be large, for questions about one column.
    bias, baseline_bias : shapes (shapes, features) and (1 + nodes,)
        How far those priors would move the terms.
    level_deviations : shape (levels,)
        Of each level's effect, given the coefficients.
    tied, ties : shapes (k,) and (levels, k)
        The terms that the levels make up for most, and how far each level falls as they rise.
    """

    features: np.ndarray
    which: np.ndarray
    fitted: Normal
    wary: Normal
    bias: np.ndarray
    baseline_bias: np.ndarray
    level_deviations: np.ndarray
    tied: np.ndarray
    ties: np.ndarray


def signed_buckets(codes: np.ndarray) -> sparse.csc_array:
    """Return a matrix that sums rows by `codes`, into a bounded number of buckets.

    Codes that share a bucket get signs that look random, so sums of squares stay unbiased.
    """
    mixed = (codes.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(20)
    signs = 1 - 2 * (np.bitwise_count(mixed) % 2).astype(np.float32)
    shape = _BUCKETS, len(codes)
    return sparse.csc_array((signs, codes % _BUCKETS, np.arange(len(codes) + 1)), shape)


class _Joint(NamedTuple):
    """One cause's fit, with the positions of its joint coefficients and their sums."""

    regression: Regression
    chosen: np.ndarray
    wary: np.ndarray
    sums: Sums


def posteriors(newton: Newton, share: float) -> list[Posterior]:
    """Return each cause's, from one more pass over the rows. The model has this `share` of it."""
    n_nodes, n_features = newton.shapes.effects.shape[1], len(newton.blocks.design)
    shapes = replace(newton.shapes, baseline=np.eye(n_nodes + 1, n_nodes, -1, np.float32))
    shapes.baseline[0] = 1
    joints = []
    for r, information in zip(newton.regressions, newton.information, strict=True):
        usual = np.concatenate([[0], *(kind.usual * kind.sizes for kind in r.kinds)])
        wary = np.maximum(r.variances, _WARY * usual)
        chosen = _chosen(r, wary, information)
        sums = Sums(shapes, r.features[chosen], r.which[chosen], n_features, len(r.levels))
        joints.append(_Joint(r, chosen, wary, sums))
    newton.add_to([joint.sums for joint in joints])
    quadratics = [
        joint.sums.quadratic(np.zeros(n_nodes + 1 + len(joint.chosen)), joint.regression.levels)
        for joint in joints
    ]
    return [
        _posterior(
            joint,
            quadratic,
            _scatter(newton, shapes, joint, quadratic, k),
            _between_visits(newton, quadratic, k),
            share,
        )
        for k, (joint, quadratic) in enumerate(zip(joints, quadratics, strict=True))
    ]


def _chosen(r: Regression, variances: np.ndarray, information: np.ndarray) -> np.ndarray:
    """Return the solved coefficients, the straight ones and the best informed others, by shape."""
    rest = np.delete(np.arange(len(r.values)), r.solved)
    leverage = variances[rest] * information[r.features[rest], r.which[rest]]
    ranked = rest[np.argsort(-leverage, kind="stable")]
    is_straight = r.names[ranked] == "straight"
    chosen = np.r_[
        r.active, ranked[is_straight][:_MOST_STRAIGHT], ranked[~is_straight][:_MOST_OTHERS]
    ]
    return chosen[np.argsort(r.which[chosen], kind="stable")]


def _level_precisions(r: Regression, quadratic: Quadratic) -> np.ndarray:
    return (quadratic.level_hessian.diagonal() if len(r.levels) else 0) + 1 / r.level_variances


def _ties(r: Regression, quadratic: Quadratic) -> np.ndarray:
    """Return how each level follows each term. As in `Quadratic.root`, categories share that."""
    return quadratic.cross / (r.n_categories * _level_precisions(r, quadratic))[:, None]


def _scatter(
    newton: Newton, shapes: Shapes, joint: _Joint, quadratic: Quadratic, cause: int
) -> np.ndarray | None:
    """Return the variance of the score over subjects, if weights or repeated rows may raise it."""
    outcome, (r, chosen, *_) = newton.blocks.outcome, joint
    if outcome.weights is None and outcome.subjects is None:
        return None
    subjects = outcome.subjects_or_rows
    totals, ties = np.zeros((_BUCKETS, len(quadratic.pull)), np.float32), _ties(r, quadratic)
    for block, fit in newton.fits():
        slope = fit.slope[cause]
        own = block.features[r.features[chosen]] * (shapes.effects @ slope)[r.which[chosen]]
        scores = np.vstack([shapes.baseline @ slope, own]).T
        if block.levels is not None:
            scores -= (block.levels.T @ ties) * scores[:, :1]
        totals += signed_buckets(subjects[block.rows]) @ scores
    totals = totals[totals.any(axis=1)]
    return totals.T @ totals


def _between_visits(newton: Newton, quadratic: Quadratic, cause: int) -> np.ndarray:
    """Return further errors of the terms, shape (k, m): the baseline's shape between visits.

    The curvature takes each event's time as known. One whose interval has the shares ``p`` of the
    nodes lacks the information ``diag(p) - p p'``. Where nearly all is lacking, a prior remains.
    """
    outcome, nodes = newton.blocks.outcome, newton.shapes.scale.nodes
    rows = np.flatnonzero(outcome.is_interval & (outcome.events == cause + 1))
    if not len(rows):
        return np.empty((0, len(quadratic.pull)))
    start, width = newton.shapes.scale.spans(outcome := outcome.take(rows))[1:3]
    shares = exposure_until(start + width, nodes) - exposure_until(start, nodes)
    shares /= shares.sum(axis=0) + 1e-30
    weighted = shares * outcome.weights_or_one
    lacking = np.diag(weighted.sum(axis=1)) - weighted @ shares.T
    scales = (quadratic.hessian.diagonal()[1 : 1 + len(nodes)] + 1 / _NODE) ** -0.5
    parts, axes = np.linalg.eigh(lacking * np.outer(scales, scales))
    axes = axes.T * scales
    left = np.where(parts < _NEARLY_ALL, 1 - parts, 0) + np.vecdot(axes, axes) / _SHAPE
    errors = axes * np.sqrt((1 / left - 1).clip(0))[:, None]
    return np.pad(errors, [(0, 0), (1, len(quadratic.pull) - 1 - len(nodes))])


def _posterior(
    joint: _Joint,
    quadratic: Quadratic,
    scatter: np.ndarray | None,
    between: np.ndarray,
    share: float,
) -> Posterior:
    r, chosen, wary, sums = joint
    n_base = len(quadratic.pull) - len(chosen)
    others = np.delete(np.arange(len(r.values)), np.append(r.solved, chosen))
    at, rest = ((r.which[own], r.features[own]) for own in (chosen, others))
    ties = _ties(r, quadratic)

    def table(values: np.ndarray) -> np.ndarray:
        result = np.zeros(sums.score.T.shape, np.float32)
        result[rest] = values
        return result

    def solve(variances: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        priors = np.r_[_INTERCEPT, np.full(n_base - 1, _NODE), variances[chosen]]
        root = quadratic.root(priors, r.level_variances, r.n_categories)
        return root, 1 / (1 / variances[others] + sums.information.T[rest])

    def normal(root: np.ndarray, variances: np.ndarray) -> Normal:
        if scatter is not None:  # the sandwich, in each direction in which it is the wider
            known = ties.T @ (ties * (r.n_categories / r.level_variances)[:, None])
            known += ties.T @ quadratic.cross
            excess, axes = np.linalg.eigh(root @ (scatter - quadratic.hessian + known) @ root.T)
            root = (axes * np.sqrt(1 + excess.clip(0))).T @ root
        root = np.vstack([root, between])
        return Normal(root.astype(np.float32, order="C"), table(np.sqrt(variances)))

    fitted, (root, variances) = solve(max(share, _LEAST_SHARE) * r.variances), solve(wary)
    pull = sums.score.T[at] - r.values[chosen] / wary[chosen]
    change = (root[:, n_base:] @ pull) @ root
    bias = table(sums.score.T[rest] * variances)
    bias[at] = change[n_base:] + (1 - share) * r.values[chosen]
    precisions = _level_precisions(r, quadratic)
    sizes = (precisions @ ties**2) * np.vecdot(root.T, root.T)
    tied = np.argsort(-sizes, kind="stable")[: len(r.levels) and 1 + _TIE_VALUES // len(r.levels)]
    return Posterior(
        at[1],
        at[0],
        normal(*fitted),
        normal(root, variances),
        bias,
        change[:n_base].astype(np.float32),
        (precisions**-0.5).astype(np.float32),
        tied,
        ties[:, tied].astype(np.float32),
    )
