"""The last few numbers of a hazard net, fitted by Newton's method once its weights are fixed."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.optimize import lsq_linear
from torch import Tensor
from torch.nn import functional as F

Loss = Callable[[Tensor], Tensor]  # of outputs with shape (n, M, n_causes), summed over rows
_TIME_PRIOR = (1.0, 5.0, 5.0)  # precision of the intercept, and of its slope and bend in time
_SLOPE_PRIOR = 10.0


@dataclass(frozen=True, eq=False)
class Calibration:
    """``link(f) + [1, v / 2, (v / 2)**2] @ by_time``, for a net's output ``f`` at its time ``v``.

    The link rises, is 0 at 0, and is linear between `knots`, shape (k,), with `slopes`, (k + 1,).
    `by_time` has shape (3, n_causes). Predictions interpolate ``f`` from `n_points` times, or with
    0, read it at every node.
    """

    by_time: np.ndarray
    knots: np.ndarray
    slopes: np.ndarray
    n_points: int = 0

    @classmethod
    def none(cls, n_causes: int) -> Calibration:
        """Return the calibration that changes nothing."""
        return cls(np.zeros((3, n_causes)), np.empty(0), np.ones(1))

    def __call__(self, f: Tensor, time: Tensor) -> Tensor:
        return self.link(f) + _powers(time) @ f.new_tensor(self.by_time)

    def link(self, f: Tensor) -> Tensor:
        """Return the part that depends on `f`."""
        if len(self.knots):
            return self._pieces(f) @ f.new_tensor(self.slopes)
        return f if self.slopes[0] == 1 else f * self.slopes[0]

    def scaled(self, factor: float) -> Calibration:
        """Return the calibration that keeps this share of each departure from the cohort."""
        return replace(self, by_time=self.by_time * factor, slopes=self.slopes * factor)

    def matched(self, loss: Loss, f: Tensor, time: Tensor) -> Calibration:
        """Fit `by_time`, so that expected and observed events agree over time."""
        terms = f.new_empty(*f.shape, 0)
        _, by_time = fit_terms(loss, self.link(f), terms, _powers(time), np.empty(0), 0)
        return replace(self, by_time=by_time)

    def linked(self, loss: Loss, f: Tensor, time: Tensor, knots: np.ndarray) -> Calibration:
        """Fit everything, so that expected and observed events also agree at every risk."""
        terms, start = replace(self, knots=knots)._pieces(f), np.ones(len(knots) + 1)
        slopes, by_time = fit_terms(loss, 0 * f, terms, _powers(time), start, _SLOPE_PRIOR, 0.05, 3)
        return Calibration(by_time, knots, slopes)

    def through_cohort(
        self, f: Tensor, time: Tensor, clock: Tensor, offsets: Tensor
    ) -> Calibration:
        """Fit `by_time`, so that the survivors among these rows have the cohort's mean hazard.

        `f`, shape (n, M, n_causes), is the net's output at the `clock` readings, shape (M,).
        """
        fitted, cohort, steps = self, F.softplus(offsets), clock.diff(prepend=clock[:1])
        mass = (steps * torch.exp(-clock * cohort.sum())).sqrt()[:, None]  # where events fall
        for _ in range(8):
            rates = F.softplus(fitted(f, time) + offsets)
            spent = rates.sum(dim=2) * steps
            alive = (spent / 2 - spent.cumsum(dim=1)).softmax(dim=0)[..., None]
            gap = torch.log(cohort / (alive * rates).sum(dim=0).clamp(min=1e-30))
            change = np.linalg.lstsq((mass * _powers(time[0])).numpy(), (mass * gap).numpy(), 1e-4)[
                0
            ]
            fitted = replace(fitted, by_time=fitted.by_time + change)
        return fitted

    def _pieces(self, f: Tensor) -> Tensor:
        edges = f.new_tensor(np.r_[-np.inf, self.knots, np.inf])
        low, high = edges[:-1], edges[1:]
        return f[..., None].clamp(low, high) - torch.zeros_like(low).clamp(low, high)


def fit_terms(
    loss: Loss,
    base: Tensor,
    terms: Tensor,
    powers: Tensor,
    start: np.ndarray,
    prior: float,
    least: float = 0.0,
    most: float = np.inf,
) -> tuple[np.ndarray, np.ndarray]:
    """Minimise ``loss(base + terms @ a + powers @ b)``, pulling ``a`` to `start` and ``b`` to 0.

    With ``X`` both kinds of column, and ``g`` and ``c`` the loss's slope and curvature in its
    input, each step solves ``(X' c X + priors) step = -X' g - pull``, within the bounds on ``a``.

    Parameters
    ----------
    base, terms, powers : shapes (n, M, n_causes), (n, M, n_causes, A) and (n, M, B)

    Returns
    -------
    a, b : shapes (A,) and (B, n_causes)
    """
    n_terms, n_powers, n_causes = len(start), powers.shape[2], base.shape[2]
    centre = np.r_[start, np.zeros(n_powers * n_causes)]
    priors = np.r_[np.full(n_terms, prior), np.repeat(_TIME_PRIOR[:n_powers], n_causes)]
    low, high = (
        np.r_[np.full(n_terms, x), centre[n_terms:] + y] for x, y in ((least, -30), (most, 30))
    )
    columns = [torch.cat([terms[:, :, k], powers], 2).flatten(0, 1) for k in range(n_causes)]
    point, step, lowest = centre, 0 * centre, np.inf
    for _ in range(40):
        a, b = base.new_tensor(point + step).split([n_terms, n_powers * n_causes])
        with torch.enable_grad():
            values = (base + terms @ a + powers @ b.view(n_powers, n_causes)).requires_grad_()
            total = loss(values)
            (slope,) = torch.autograd.grad(total, values, create_graph=True)
            curvature = torch.autograd.grad(slope.sum(), values)[0].clamp(min=0)
        value = total.item() + priors @ (point + step - centre) ** 2 / 2
        if not value < lowest + 1e-6 * abs(lowest):
            step = step / 3
            continue
        point, lowest = point + step, value
        gradient, hessian = priors * (point - centre), np.diag(priors)
        for k, x in enumerate(columns):
            own = np.r_[:n_terms, n_terms + k : len(point) : n_causes]
            gradient[own] += (slope.detach()[..., k].flatten() @ x).numpy()
            hessian[np.ix_(own, own)] += (x.T @ (curvature[..., k].reshape(-1, 1) * x)).numpy()
        root = np.linalg.cholesky(hessian + 1e-6 * np.diag(hessian.diagonal()))
        goal = -np.linalg.solve(root, gradient)
        step = lsq_linear(root.T, goal, (low - point, high - point), "bvls").x
        size = np.sqrt(step @ hessian @ step / (curvature.sum().item() + 1))  # in log hazard
        step = step / max(size, 1)
        if size < 0.1:  # after which a step leaves an error of about its square
            point = point + step
            break
    return point[:n_terms], point[n_terms:].reshape(n_powers, n_causes)


def _powers(time: Tensor) -> Tensor:
    return torch.stack([torch.ones_like(time), time / 2, (time / 2).square()], dim=-1)
