"""The paper's solver: refit with lifelines, reweight, and repeat."""

import warnings

import numpy as np
import pandas as pd
from lifelines.exceptions import ConvergenceError, ConvergenceWarning
from lifelines.fitters.coxph_fitter import SemiParametricPHFitter

from pycox_dha._checks import warn
from pycox_dha._fitter._equation import UNWEIGHTED, Equation, Point
from pycox_dha._fitter._progress import Progress
from pycox_dha._weights import HarmonicWeights

PRECISION = 1e-6
_DAMPING = 0.5
_MEMORY = 5  # rounds that Anderson's acceleration looks back
_ZERO = 1e-7  # lifelines smooths the L1 penalty, so its zeros are only this small


def solve_unweighted(equation: Equation, progress: Progress) -> Point:
    """Run the first round, in which every harmonic weight is 1."""
    point = _refit(Point(equation, np.zeros(equation.X.shape[1]), UNWEIGHTED))
    progress.record(1, equation.length(point.coef), point.likelihood.value)
    return point


def solve_harmonic(
    equation: Equation,
    coef: np.ndarray,
    harmonic: HarmonicWeights,
    progress: Progress,
    n_rounds: int | None,
) -> Point:
    """Go on from the first round's `coef`: to the fixed point, or as in the paper to `n_rounds`."""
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
    order = np.lexsort((sets.is_event, sets.last))
    stratified = len(sample.stratum_labels) > 1
    index = pd.Index(sample.strata[order], name="stratum") if stratified else None

    def column(values: np.ndarray) -> pd.Series:
        return pd.Series(values[order], index=index)

    model = SemiParametricPHFitter(
        # lifelines multiplies the penalty by the number of rows, which splitting would change.
        penalizer=equation.penalizer * equation.n_subjects / len(order),
        l1_ratio=equation.l1_ratio,
        strata="stratum" if stratified else None,
    )
    model._batch_mode, model.event_col = None, "event"
    # Its advice is about its own arguments. The result is checked below instead.
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        coef, _, _ = model._newton_raphson_for_efron_model(
            pd.DataFrame(equation.X[order], index=index),
            column(sets.last + 1.0),
            column(sets.is_event),
            column(sample.target.weights * point.weights),
            None if sample.target.entry is None else column(sets.first),
            show_progress=False,
            precision=1e-16,
            r_precision=1e-16,
            max_steps=200,
        )
    lasso = equation.n_subjects * equation.penalizer * equation.l1_ratio
    coef[(lasso > 0) & (np.abs(coef) < _ZERO)] = 0
    refitted = Point(equation, coef, point.harmonic, weighting=point.coef)
    _require_optimal(refitted, lasso)
    return refitted


def _require_optimal(point: Point, lasso: np.ndarray) -> None:
    """Refuse a refit whose gradient is not balanced by the penalty."""
    equation, gradient = point.equation, point.residual
    excess = np.where(
        point.coef, gradient - lasso * np.sign(point.coef), np.maximum(abs(gradient) - lasso, 0)
    )
    if not np.abs(excess).max(initial=0) < 1e-4 * equation.n_events:
        raise ConvergenceError(
            "A lifelines refit stopped short of its optimum. Raise `penalizer`, lower `l1_ratio`, "
            "or drop correlated columns."
        )
    if not lasso.any():
        curvature = point.likelihood.information + np.diag(equation.ridge)
        step = np.linalg.lstsq(curvature, gradient, rcond=0)[0]
        if equation.length(step) > 1e-3:
            raise equation.separation(step[:, None])
    equation.require_finite(point)
