"""The paper's solver: refit with lifelines, reweight, and repeat."""

import numpy as np
import pandas as pd
from lifelines.exceptions import ConvergenceError, ConvergenceWarning

from pycox_dha._data.checks import warn
from pycox_dha._fitter._equation import Equation, Point
from pycox_dha._fitter._host import optimise
from pycox_dha._fitter._progress import Progress
from pycox_dha._maths.weights import HarmonicWeights

PRECISION = 1e-6
_DAMPING = 0.5
_MEMORY = 5  # rounds that Anderson's acceleration looks back
_ZERO = 1e-7  # lifelines smooths the L1 penalty, so its zeros are only this small


def solve_harmonic(
    equation: Equation,
    coef: np.ndarray,
    harmonic: HarmonicWeights,
    progress: Progress,
    n_rounds: int | None,
) -> Point:
    """Go on from the unweighted `coef`, which is round 1, to the fixed point or to `n_rounds`."""
    guesses: list[np.ndarray] = []
    moves: list[np.ndarray] = []
    for _ in range(progress.max_steps if n_rounds is None else n_rounds - 1):
        point = _refit(Point(equation, coef, harmonic))
        move = point.coef - coef
        progress.record(harmonic.gamma, equation.length(move), point.likelihood.value)
        if equation.length(move) < progress.precision:
            return point
        guesses, moves = [*guesses[-_MEMORY:], coef], [*moves[-_MEMORY:], move]
        coef = _anderson(guesses, moves) if n_rounds is None else point.coef
    distance = f"the last moved the log risks by {equation.length(move):.2g}"
    if n_rounds is None:
        raise ConvergenceError(
            f"The weights found no fixed point in {progress.max_steps} rounds: {distance}. Lower "
            "`gamma`, raise `eps` or `penalizer`, or raise fit_options['max_steps']."
        )
    if equation.length(move) > 1e-4:
        warn(
            f"{n_rounds} rounds did not reach the fixed point: {distance}. The standard errors "
            "assume that they did. Leave out `n_rounds` to converge.",
            ConvergenceWarning,
        )
    return point


def _anderson(guesses: list[np.ndarray], moves: list[np.ndarray]) -> np.ndarray:
    """Take a damped step from the mix of recent guesses that would have moved least."""
    guess_changes, move_changes = np.diff(guesses, axis=0).T, np.diff(moves, axis=0).T
    mix = np.linalg.lstsq(move_changes, moves[-1], rcond=1e-8)[0]
    return guesses[-1] - guess_changes @ mix + _DAMPING * (moves[-1] - move_changes @ mix)


def _refit(point: Point) -> Point:
    """Run lifelines' optimiser with the weights of `point` held fixed."""
    equation = point.equation
    sample, sets = equation.sample, equation.sample.risk_sets
    order = sample.repeated()
    order = order[np.lexsort((sets.is_event[order], sets.last[order]))]
    columns = {
        "stratum": sample.strata,
        "duration": sets.last + 1.0,
        "event": sets.is_event,
        "weight": sample.outcome.weights_or_one * point.weights,
    } | ({} if sample.outcome.entry is None else {"entry": sets.first})
    coef = optimise(
        equation.X[order],
        pd.DataFrame({name: values[order] for name, values in columns.items()}),
        # lifelines multiplies the penalty by the number of rows, which splitting would change.
        (equation.ridge + equation.lasso) / len(order),
        equation.l1_ratio if equation.lasso.any() else 0,
    )
    coef[(equation.lasso > 0) & (np.abs(coef) < _ZERO)] = 0
    refitted = Point(equation, coef, point.harmonic, weighting=point.coef)
    if not refitted.error < 1e-4 * equation.n_events:
        raise ConvergenceError(
            "A lifelines refit stopped short of its optimum. Use solver='newton', or raise "
            "`penalizer`."
        )
    return refitted
