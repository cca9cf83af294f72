"""Newton's method on the joint equation."""

import numpy as np
from lifelines.exceptions import ConvergenceError

from pycox_dha._fitter._equation import UNWEIGHTED, Equation, Point
from pycox_dha._fitter._progress import Progress
from pycox_dha._weights import HarmonicWeights

PRECISION = 1e-9
_LONGEST_STEP = 2.0  # in log risk; a longer one can land by another root
_HALVINGS = 20
_SHORTEST_STRIDE = 1 / 64  # of the way from no reweighting to gamma


def solve_unweighted(equation: Equation, start: np.ndarray, progress: Progress) -> Point:
    """Maximise the ordinary partial likelihood."""
    point, converged = _newton(equation, start, UNWEIGHTED, progress)
    equation.require_finite(point)
    if not converged:
        raise ConvergenceError(
            f"The unweighted fit did not converge in {progress.max_steps} steps, with the largest "
            f"coefficient at {equation.involved(point.coef[:, None], 1)}. Look for extreme values "
            "or separation there, set `penalizer=0.01`, or raise fit_options['max_steps']."
        )
    return point


def solve_harmonic(
    equation: Equation, start: np.ndarray, harmonic: HarmonicWeights, progress: Progress
) -> Point:
    """Find the fixed point from the unweighted fit `start`, by way of smaller gammas if need be."""
    reached, stride = 0.0, 1.0
    while stride >= _SHORTEST_STRIDE:
        aim = min(reached + stride, 1)
        stage = HarmonicWeights(harmonic.gamma**aim, harmonic.eps)
        point, converged = _newton(equation, start, stage, progress)
        # The determinant is positive without reweighting, and changes sign only on another branch.
        if not converged or np.linalg.slogdet(point.jacobian).sign <= 0:
            stride /= 2
        elif aim == 1:
            return point
        else:
            reached, start = aim, point.coef
        del point
    raise ConvergenceError(
        f"The weights found no fixed point past gamma={harmonic.gamma**reached:.3g}. Lower "
        "`gamma`, raise `eps`, set `penalizer=0.01`, or raise fit_options['max_steps']."
    )


@np.errstate(all="ignore")  # A step that overflows is shortened like any other bad step.
def _newton(
    equation: Equation, coef: np.ndarray, harmonic: HarmonicWeights, progress: Progress
) -> tuple[Point, bool]:
    """Return the last point, and whether the exact Jacobian there asks for no further step.

    A Jacobian costs several times what a residual does, so Broyden's update stands in for it for
    as long as the residual falls quickly.
    """
    point = Point(equation, coef, harmonic)
    jacobian, exact, n_steps = point.jacobian, True, 0
    while np.isfinite(jacobian).all() and np.linalg.slogdet(jacobian).sign:
        step = np.linalg.solve(jacobian, point.residual)
        length = equation.length(step)
        converged = length < progress.precision
        trial = None
        if not converged and n_steps < progress.max_steps:
            trial = _advance(point, step * min(1, _LONGEST_STEP / length), exact)
        if trial is None and not exact:
            jacobian, exact = point.jacobian, True
            continue
        progress.record(harmonic.gamma, length, point.likelihood.value)
        if trial is None:
            return point, converged
        step = trial.coef - point.coef
        surprise = point.residual - trial.residual - jacobian @ step
        direction = equation.null_information @ step
        jacobian = jacobian + np.outer(surprise, direction) / (direction @ step)
        point, exact, n_steps = trial, False, n_steps + 1
    return point, False


def _advance(point: Point, step: np.ndarray, exact: bool) -> Point | None:
    """Return a better point along `step`. An inexact step gets one try, and has to do well."""
    size = _residual_size(point)
    for halvings in range(_HALVINGS if exact else 1):
        trial = Point(point.equation, point.coef + step / 2**halvings, point.harmonic)
        ratio = _residual_size(trial) / size
        if point.harmonic.power:
            better = ratio < 1
        else:
            better = ratio < np.inf and trial.objective > point.objective * (1 + 1e-12) - 1e-12
        if better and (exact or ratio < 0.4):
            return trial
    return None


def _residual_size(point: Point) -> float:
    scaled = np.linalg.solve(point.equation.null_information, point.residual)
    return np.sqrt(point.residual @ scaled)
