"""Newton's method on the joint equation."""

import numpy as np
from lifelines.exceptions import ConvergenceError, ConvergenceWarning

from pycox_dha._data.checks import warn
from pycox_dha._fitter._equation import UNWEIGHTED, Equation, Point, SeparationError
from pycox_dha._fitter._lasso import lasso_step
from pycox_dha._fitter._progress import Progress
from pycox_dha._maths.weights import HarmonicWeights

PRECISION = 1e-9
_LONG_STEP = 2.0  # in log risk; a leap from near zero can land by another root
_HALVINGS = 20
_SHORTEST_STRIDE = 1 / 64  # of the way from no reweighting to gamma


def solve_unweighted(equation: Equation, start: np.ndarray, progress: Progress) -> Point:
    """Maximise the ordinary partial likelihood, holding back a rare level that has no events."""
    try:
        point, converged = _newton(equation, start, UNWEIGHTED, progress)
        equation.require_finite(point)
    except SeparationError as error:
        if not (error.rare & ~equation.held).any():
            raise
        equation.hold(error.rare)
        return solve_unweighted(equation, start, progress)
    if equation.held.any():
        warn(
            f"The coefficient of {equation.quote(equation.held)} has no finite estimate, as when "
            "a rare level has no events. It is held at an arbitrary large value, with no "
            "standard error. Merge rare levels, or set `penalizer=0.01`.",
            ConvergenceWarning,
        )
    if not converged:
        largest = equation.quote(abs(point.coef) == abs(point.coef).max())
        raise ConvergenceError(
            f"The unweighted fit did not converge, with the largest coefficient at {largest}. Look "
            "for extreme values or separation there, set `penalizer=0.01`, or raise "
            "fit_options['max_steps']."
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
        # L1 can leave the Jacobian singular, so there it says nothing.
        if not converged or not (
            equation.lasso.any() or np.linalg.slogdet(point.jacobian).sign > 0
        ):
            stride /= 2
        elif aim == 1:
            return point
        else:
            reached, start = aim, point.coef
        del point
    raise ConvergenceError(
        f"The weights found no fixed point past gamma={harmonic.gamma**reached:.3g}. There is none "
        "when the events are few and all among the highest risks. Set `penalizer=0.01`, lower "
        "`gamma`, raise `eps`, or raise fit_options['max_steps']."
    )


@np.errstate(all="ignore")  # A step that overflows is shortened like any other bad step.
def _newton(
    equation: Equation, coef: np.ndarray, harmonic: HarmonicWeights, progress: Progress
) -> tuple[Point, bool]:
    """Return the last point, and whether the exact Jacobian there asks for no further step.

    A Jacobian costs several times what a residual does, so Broyden's update stands in for it for
    as long as the residual falls quickly. An L1 step always has the exact one.
    """
    point = Point(equation, coef, harmonic)
    if harmonic.power or coef.any():
        inverse, exact = point.inverse_jacobian, True
    else:
        inverse, exact = np.linalg.inv(equation.null_information) / equation.n_events, False
    n_steps = 0
    while True:
        if equation.lasso.any():
            step, exact = (
                lasso_step(point.jacobian, point.residual, point.coef, equation.lasso),
                True,
            )
        else:
            step = inverse @ point.residual
        length = equation.length(step)
        converged = length < progress.precision
        trial = None
        if progress.precision <= length < np.inf and n_steps < progress.max_steps:
            longest = max(_LONG_STEP, equation.length(point.coef))
            trial = _advance(point, step * min(1, longest / length), exact)
        if trial is None and not exact:
            if not harmonic.power:
                equation.require_finite(point)
            inverse, exact = point.inverse_jacobian, True
            continue
        progress.record(harmonic.gamma, length, point.likelihood.value)
        if trial is None:
            return point, converged
        step, foreseen = trial.coef - point.coef, inverse @ (point.residual - trial.residual)
        direction = equation.null_information @ step
        inverse = inverse + np.outer(step - foreseen, direction @ inverse) / (direction @ foreseen)
        point, exact, n_steps = trial, False, n_steps + 1


def _advance(point: Point, step: np.ndarray, exact: bool) -> Point | None:
    """Return a better point along `step`. An inexact step gets one try, and has to do well."""
    for halvings in range(_HALVINGS if exact else 1):
        trial = Point(point.equation, point.coef + step / 2**halvings, point.harmonic)
        ratio = trial.error / point.error
        if point.harmonic.power:
            better = bool(ratio < 1)
        else:
            floor = point.objective * (1 + 1e-12) - 1e-12  # allows for rounding
            better = bool(ratio < np.inf and trial.objective > floor)
        if better and (exact or ratio < 0.4):
            return trial
    return None
