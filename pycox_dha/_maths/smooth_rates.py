"""Poisson rates in cells of time, as a smooth curve plus the steps and spikes that it misses."""

from typing import NamedTuple

import numpy as np

TILT = 0.02  # precision of the log hazard's slope in log time, which few events leave open
_FREE = 1e-3  # precision of the intercept, and of each step
_LEAST_STEP = 0.1  # in log hazard: millions of rows would find steps in any cell's rounding
_CHANCE = 2.0  # of twice the log-likelihood: a slope or bends that add less are left out
_PENALTIES = np.exp(np.arange(-26, 6, 0.5))[:, None]  # over the best-measured bend's information


class Rates(NamedTuple):
    """``log rate = smooth + steps`` in each cell, and the `gains` of the columns that were kept.

    `cost` is minus twice the log marginal likelihood.
    """

    smooth: np.ndarray
    steps: np.ndarray
    gains: np.ndarray
    cost: float


def bend_basis(at: np.ndarray) -> np.ndarray:
    """Return columns ``1``, ``at`` and a hinge at each inner point of `at`, shape (k, k).

    The hinges' squared coefficients sum to half the curve's roughness, ``integral of f''(at)**2``.
    In log time that is 0 for a Weibull hazard.
    """
    hinges = np.maximum(at[:, None] - at[1:-1], 0) * np.sqrt(at[2:] - at[:-2])
    return np.column_stack([np.ones_like(at), at, hinges])


def fit_rates(
    events: np.ndarray,
    exposure: np.ndarray,
    at: np.ndarray,
    columns: np.ndarray,
    needed: np.ndarray,
) -> Rates:
    """Fit ``log rate = f(at) + columns @ b``, with ``f`` penalised by `lam` times its roughness.

    A column stays if it adds `needed` to twice the log-likelihood. Otherwise its gain is 0.
    """
    bends = _bends(at - events @ at / events.sum(), events.sum())
    fit = _newton(events, exposure, bends, columns, needed, np.arange(len(needed)))
    # A step that stands for a sharp bend keeps the curve stiff, and so looks needed. The doubtful
    # ones are tried against a curve that is fitted without them.
    for doubt in (8, 2):
        clear = fit.gains > doubt * needed
        if fit.gains[~clear].any():
            without = _newton(events, exposure, bends, columns, needed, np.flatnonzero(clear))
            if without.cost - fit.cost < needed[(fit.gains > 0) & (without.gains == 0)].sum():
                return without
    return fit


def _newton(
    events: np.ndarray,
    exposure: np.ndarray,
    bends: np.ndarray,
    columns: np.ndarray,
    needed: np.ndarray,
    kept: np.ndarray,
) -> Rates:
    """Fit from the columns `kept`. Each step sets ``lam`` anew, and drops those that add little."""
    n_smooth, gains = bends.shape[1], np.zeros(len(needed))
    x, centre = np.hstack([bends, columns[:, kept]]), np.log(events.sum() / exposure.sum())
    prior = np.r_[_FREE, TILT, np.zeros(n_smooth - 2), np.full(len(kept), _FREE)]
    exposure = exposure * np.exp(centre)
    # The start is the data, each cell helped by its neighbours.
    near = [np.convolve(a, [0.1, 1, 0.1])[1:-1] + 0.1 for a in (events, exposure)]
    logs = np.log(near[0] / near[1])
    for step in range(30):
        mean = exposure * np.exp(logs)
        information, score = x.T @ (mean[:, None] * x), x.T @ (mean * logs + events - mean)
        if step < 12:  # after which it could only be swinging between two values
            prior[2:n_smooth] = 0
            prior[2:n_smooth] = _penalty(information + np.diag(prior), score, n_smooth)
        covariance = np.linalg.inv(information + np.diag(prior))
        b = covariance @ score
        change, dropped = x @ b - logs, False
        settled = mean @ change**2 < 2 + 1e-4 * events.sum() and change.max() < 1
        while settled and len(kept):
            # Wald's test would miss a step from no events, so the likelihood itself is compared.
            without = b[:, None] - covariance[:, n_smooth:] * (b / covariance.diagonal())[n_smooth:]
            both = np.column_stack([b, without])
            fits = np.minimum(x @ both, 50)
            costs = 2 * (exposure @ np.exp(fits) - events @ fits) + prior @ both**2
            gains[kept] = (costs[1:] - costs[0]) * (np.abs(b[n_smooth:]) > _LEAST_STEP)
            weakest = (gains[kept] / needed[kept]).argmin()
            if gains[kept[weakest]] > needed[kept[weakest]]:
                break
            rest, own = np.arange(len(b)) != n_smooth + weakest, covariance[n_smooth + weakest]
            covariance = (covariance - np.outer(own, own / own[~rest]))[rest][:, rest]
            b, x, prior, dropped = without[rest, weakest], x[:, rest], prior[rest], True
            gains[kept[weakest]], kept = 0, kept[rest[n_smooth:]]
        logs = (logs + np.minimum(x @ b - logs, 2)).clip(-40, 40)
        if settled and not dropped and mean @ change**2 < 0.3:
            break
    cost = 2 * (exposure @ np.exp(logs) - events @ logs) + prior @ b**2
    own = slice(2, n_smooth)
    cost -= np.linalg.slogdet(covariance[own, own] * prior[own])[1]
    # The slope keeps the share 1 - (_CHANCE / z**2)**2, so a constant hazard mostly stays so.
    shrink = covariance[1] * b[1] / covariance[1, 1]
    shrink *= (_CHANCE / max(b[1] * shrink[1] / covariance[1, 1], _CHANCE)) ** 2
    logs, steps = logs - x @ shrink, x[:, n_smooth:] @ (b - shrink)[n_smooth:]
    return Rates(centre + logs - steps, steps, gains, cost)


def _bends(at: np.ndarray, n_events: float) -> np.ndarray:
    """Return `bend_basis`, more flexible where cells are dense, in as many waves as events show."""
    basis, inner = bend_basis(at), np.arange(1, len(at) - 1)
    low, high = np.maximum(inner - 3, 0), np.minimum(inner + 3, len(at) - 1)
    density = (high - low) / (at[high] - at[low])
    orders = np.arange(min(len(inner), int(1.6 * n_events**0.4)))
    waves = np.cos(np.outer((inner - 0.5) / max(len(inner), 1), np.pi * orders))
    return np.hstack([basis[:, :2], (basis[:, 2:] * density) @ waves])


def _penalty(information: np.ndarray, score: np.ndarray, n_smooth: int) -> float:
    """Return the ``lam`` that maximises ``sum(z**2 / (d + lam) - log(1 + d / lam))``.

    ``d`` are the eigenvalues of the bends' information given the other terms, with scores ``z``.
    """
    if n_smooth == 2:
        return 1.0
    free, own = np.r_[:2, n_smooth : len(score)], slice(2, n_smooth)
    cross = information[free, own]
    explained = np.linalg.solve(information[free][:, free], cross).T
    sizes, directions = np.linalg.eigh(information[own, own] - explained @ cross)
    sizes, z = np.maximum(sizes, 0), (score[own] - explained @ score[free]) @ directions
    lam = max(sizes[-1], 1e-6 * information[own, own].max(), 1e-9) * _PENALTIES
    evidence = (z**2 / (sizes + lam) - np.log1p(sizes / lam)).sum(axis=1)
    return float(lam[evidence.argmax() if evidence.max() > _CHANCE else -1, 0])
