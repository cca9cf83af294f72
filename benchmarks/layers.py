"""Renewal spikes, the effect of the seed, and how the estimator's cost grows.

Run `OMP_NUM_THREADS=1 python benchmarks/layers.py [renewals] [seeds] [cost]`.
"""

import itertools
from functools import partial

import numpy as np
import pandas as pd
from measure import run_parts, seconds
from simulated import kkbox_like
from sksurv import datasets

from pycox_dha import DHA, DHASurvivalAnalysis
from pycox_dha.nets import TwoTowerNet


def renewals() -> None:
    """40,000 customers on two plans, of which one leaves only at its yearly renewals."""
    month, plans = np.arange(1, 49), np.array([[0], [1]], "float32")
    risks = np.array([np.where(month > 1, 0.03, 0.14), np.where(month % 12, 0, 0.26)])
    for seed in range(5):
        rng = np.random.default_rng(seed)
        plan, ends = rng.integers(0, 2, 40_000), rng.integers(1, 73, 40_000).clip(max=48)
        lived = 1 + (np.cumprod(1 - risks, axis=1)[plan] > rng.random((40_000, 1))).sum(axis=1)
        x, y = plans[plan], (np.minimum(lived, ends), lived <= ends)
        net = DHA(TwoTowerNet(1), random_state=seed)
        net.fit(x, y, verbose=False)
        models = {"estimator": DHASurvivalAnalysis(random_state=seed).fit(x, y), "DHA(net)": net}
        for name, model in models.items():
            found = [model.predict_risk(plans, 1, conditional_after=m) for m in range(30)]
            print(
                f"seed {seed}, {name}: worst monthly error {np.abs(found - risks.T[:30]).max():.4f}"
            )


def seeds() -> None:
    """The mean change in a person's risk at the median event, between two of five seeds."""
    X, y = datasets.load_gbsg2()
    cohorts = {"veterans": datasets.load_veterans_lung_cancer(), "gbsg2": (X[:450], y[:450])}
    cohorts |= {"breast cancer": datasets.load_breast_cancer(), "whas500": datasets.load_whas500()}
    for name, (X, y) in cohorts.items():
        events, durations = (y[field] for field in y.dtype.names)
        models = [DHASurvivalAnalysis(random_state=seed).fit(X, y) for seed in range(5)]
        risks = [model.predict_risk(X, np.median(durations[events])) for model in models]
        change = np.mean([np.abs(a - b).mean() for a, b in itertools.combinations(risks, 2)])
        print(f"{name}, {len(X)} rows: {change:.4f}")


def cost() -> None:
    """Seconds for a fit as the columns, the levels and the rows grow."""
    sizes = [(5000, p, 0) for p in (10, 100, 500, 501, 2000)]
    sizes += [(50_000, 10, levels) for levels in (0, 30, 300, 3000, 30_000)]
    for n_rows, n_columns, n_levels in [(500, 10, 0), *sizes]:
        X, durations, events, _ = kkbox_like(n_rows, n_columns)
        if n_levels:
            X["site"] = pd.Categorical(np.random.default_rng(0).integers(n_levels, size=n_rows))
        fit = partial(DHASurvivalAnalysis(random_state=0).fit, X, (durations, events))
        print(f"{n_rows:,} rows, {n_columns} columns, {n_levels:,} levels: {seconds(fit, 2):.2f} s")


if __name__ == "__main__":
    run_parts(renewals, seeds, cost)
