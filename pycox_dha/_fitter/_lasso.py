"""The Newton step under an L1 penalty."""

import numpy as np

_SWEEPS = 200


def imbalance(residual: np.ndarray, coef: np.ndarray, lasso: np.ndarray) -> np.ndarray:
    """Return the part of `residual` that an L1 penalty at `coef` cannot offset, shape (p,)."""
    return residual - np.where(coef, lasso * np.sign(coef), np.clip(residual, -lasso, lasso))


def lasso_step(
    jacobian: np.ndarray, residual: np.ndarray, coef: np.ndarray, lasso: np.ndarray
) -> np.ndarray:
    """Return the step, shape (p,), that leaves the linearised equation with no `imbalance`.

    Coordinate descent finds the signs. It would crawl through correlated columns, so after each
    sweep one linear solve tries to finish with the signs found so far.
    """
    new, left, curvature = coef.copy(), residual.copy(), jacobian.diagonal()
    for _ in range(_SWEEPS):
        for j in np.flatnonzero(curvature > 0):
            pull = left[j] + curvature[j] * new[j]
            value = np.sign(pull) * max(abs(pull) - lasso[j], 0) / curvature[j]
            left -= jacobian[:, j] * (value - new[j])
            new[j] = value
        if not np.isfinite(left).all():
            break
        free = new != 0
        change = np.zeros_like(new)
        change[free] = np.linalg.lstsq(
            jacobian[np.ix_(free, free)], imbalance(left, new, lasso)[free], rcond=1e-12
        )[0]
        # Go as far as the first penalised coefficient that would change sign.
        crosses = (lasso > 0) & (new * (new + change) < 0)
        reach = np.divide(-new, change, out=np.full_like(new, np.inf), where=crosses)
        change *= min(reach.min(), 1)
        new = np.where(crosses & (reach == reach.min()), 0, new + change)
        left -= jacobian @ change
        if np.abs(imbalance(left, new, lasso)).max() < 1e-9 * lasso.max():
            break
    return new - coef
