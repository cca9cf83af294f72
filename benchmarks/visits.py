"""Interval censoring on simulated visits: error against the truth, the shortcuts, and the cost.

Run `OMP_NUM_THREADS=1 python benchmarks/visits.py [schedules] [turnbull] [sampling]`.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import pandas as pd
import torch
from lifelines import WeibullAFTFitter
from measure import run_parts, timed
from scipy import stats

from pycox_dha import DHA, DHASurvivalAnalysis
from pycox_dha.losses import DHALoss
from pycox_dha.nets import TwoTowerNet

N_ROWS, TIMES = 5000, np.linspace(0.5, 5, 10)
Visits = Callable[[np.random.Generator, np.ndarray], np.ndarray]
SCHEDULES: dict[str, Visits] = {
    "three visits, by risk": lambda rng, x: (
        rng.gamma(3, 0.7, (len(x), 3)) * np.exp(-0.3 * x[:, :1])
    ).cumsum(axis=1),
    "three visits, irregular": lambda rng, x: rng.uniform(0.3, 3.5, (len(x), 3)).cumsum(axis=1),
    "years 1, 3 and 6": lambda rng, x: np.tile([1.0, 3, 6], (len(x), 1)),
    "one visit": lambda rng, x: rng.uniform(0.1, 6, (len(x), 1)),
}


def survival(truth: str, x: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the true survival, subject x time."""
    a, b = x[:, :1], x[:, 1:2]
    if truth == "Weibull":
        return np.exp(-((times / 4) ** 1.5) * np.exp(0.7 * a - 0.4 * b))
    early = 1 / (1 + np.exp(0.5 - a))  # an early wave and a late one
    late = stats.lognorm.sf(times, 0.35, scale=5 * np.exp(0.25 * b))
    return early * stats.lognorm.sf(times, 0.6, scale=1.2) + (1 - early) * late


def draw(truth: str, visits: Visits, seed: int) -> tuple[np.ndarray, np.ndarray, pd.DataFrame]:
    """Return covariates, the exact times, and their bounds."""
    rng, grid = np.random.default_rng(seed), np.geomspace(0.01, 60, 2000)
    x = rng.normal(size=(N_ROWS, 4))
    times = grid[(survival(truth, x, grid[:-1]) > rng.random((N_ROWS, 1))).sum(axis=1)]
    edges = np.c_[np.zeros(N_ROWS), visits(rng, x), np.full(N_ROWS, np.inf)]
    rows, after = np.arange(N_ROWS), (edges < times[:, None]).sum(axis=1)
    bounds = pd.DataFrame({"lower": edges[rows, after - 1], "upper": edges[rows, after]})
    return x, times * rng.uniform(0.996, 1, N_ROWS), bounds


def fit_net(x: np.ndarray, y: object) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    model = DHA(TwoTowerNet(x.shape[1]), random_state=0)
    model.fit(x, y, verbose=False)
    return model.predict_surv


def fit_estimator(x: np.ndarray, y: object) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    model = DHASurvivalAnalysis(random_state=0).fit(x, y)
    return partial(model.predict_survival_function, return_array=True)


def schedules(n_seeds: int = 2) -> None:
    print("Mean absolute error in survival; and seconds over those of a fit to the exact times")
    for truth in ("Weibull", "two waves"):
        for name, visits in SCHEDULES.items():
            rows = []
            for seed in range(n_seeds):
                x, times, y = draw(truth, visits, seed)
                seen, new = np.isfinite(y["upper"]), np.random.default_rng(9).normal(size=(1000, 4))
                curves, row = {}, {}
                for label, fit in (("net", fit_net), ("estimator", fit_estimator)):
                    predict, cost = timed(fit, x, y)
                    curves[label] = predict(new, TIMES)
                    row[f"{label} cost"] = (
                        cost / timed(fit, x, (np.where(seen, times, y["lower"]), seen))[1]
                    )
                for label, time in (("midpoint", y.mean(axis=1)), ("right end", y["upper"])):
                    curves[label] = fit_estimator(x, (time.where(seen, y["lower"]), seen))(
                        new, TIMES
                    )
                table = pd.DataFrame(x).add_prefix("x").join(y.clip(lower=1e-6))
                weibull = WeibullAFTFitter().fit_interval_censoring(table, "lower", "upper")
                new_rows = pd.DataFrame(new).add_prefix("x")
                curves["Weibull"] = weibull.predict_survival_function(new_rows, TIMES).T.to_numpy()
                true = survival(truth, new, TIMES)
                rows.append({k: np.abs(v - true).mean() for k, v in curves.items()} | row)
            means = pd.DataFrame(rows).mean()
            print(
                f"  {truth}, {name}: " + ", ".join(f"{k} {v:.3f}" for k, v in means.items()),
                flush=True,
            )


def turnbull_estimate(y: pd.DataFrame) -> pd.Series:
    """Return Turnbull's survival at each visit time, by his self-consistency iteration."""
    cells = y.value_counts().reset_index()
    ends = np.unique(y["upper"])
    inside = (cells[["lower"]].to_numpy() < ends) & (ends <= cells[["upper"]].to_numpy())
    mass = np.full(len(ends), 1 / len(ends))
    for _ in range(5000):
        mass *= (cells["count"].to_numpy() / (inside @ mass)) @ inside / len(y)
    return pd.Series(1 - mass.cumsum(), ends).iloc[:-1]


def turnbull(n_seeds: int = 3) -> None:
    print("With no covariates, the largest distance from Turnbull's estimate at a visit time")
    grids: dict[str, Visits] = {
        "years 1, 3 and 6": SCHEDULES["years 1, 3 and 6"],
        "three visits in whole years": lambda rng, x: rng.integers(1, 4, (len(x), 3)).cumsum(1),
        "one visit in whole years": lambda rng, x: rng.integers(1, 7, (len(x), 1)),
    }
    for name, visits in grids.items():
        gaps = []
        for seed in range(n_seeds):
            y, none = draw("two waves", visits, seed)[2], np.zeros((N_ROWS, 1))
            estimate = turnbull_estimate(y)
            curves = (fit(none, y)(none[:1], estimate.index) for fit in (fit_net, fit_estimator))
            gaps.append([np.abs(curve[0] - estimate).max() for curve in curves])
        print(f"  {name}: net, estimator {np.max(gaps, axis=0).round(4)}")


def sampling() -> None:
    print("Bias of the sampled log chance of (0, 1], where the hazard grows by a factor across it")
    lower, upper, loss = torch.zeros(400_000), torch.ones(400_000), DHALoss()
    for factor in (3, 30, 1000):
        growth, row = np.log(factor), []
        for n_slices in (2, 4, 6):
            rates = (
                0.5
                * growth
                / (factor - 1)
                * torch.exp(growth * loss.times(lower, upper=upper, n_slices=n_slices))
            )
            sampled = -loss(torch.log(torch.expm1(rates)), lower, upper=upper).item()
            row.append(f"{n_slices} slices {sampled - np.log(-np.expm1(-0.5)):+.5f}")
        print(f"  x{factor}: " + ", ".join(row))


if __name__ == "__main__":
    run_parts(schedules, turnbull, sampling)
