"""DHASurvivalAnalysis's defaults against tuned peers, on simulations whose curves are known.

Run `OMP_NUM_THREADS=1 python benchmarks/known_truth.py [design ...] [--peers-only]`. The error is
the mean absolute error in survival, on 2,000 new rows at 25 times, over three seeds. The peers'
scores are kept in benchmarks/output/known_truth: delete it to fit them again.
"""

import argparse
from collections.abc import Callable
from typing import Any

import contest
import numpy as np
import pandas as pd
from designs import TRAINING_ROWS, Survival
from measure import timed
from sksurv.util import Surv

DESIGNS = {design.__name__: design for design in TRAINING_ROWS}


def observe(rng: np.random.Generator, survival: Survival, exits: np.ndarray) -> np.ndarray:
    """Draw each row's outcome: bisect for the time at which its curve passes a random level."""
    level, early, late = rng.random(len(exits)), np.zeros(len(exits)), exits
    for _ in range(50):
        middle = (early + late) / 2
        alive = survival(middle) > level
        early, late = np.where(alive, middle, early), np.where(alive, late, middle)
    # Rounding makes ties of the events at a step in the curve.
    return Surv.from_arrays(survival(exits) <= level, late.round(9).clip(1e-9))


def draw(name: str, seed: int) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]:
    """Return a table, its outcomes, times within follow-up, and the true survival at them."""
    rng = np.random.default_rng(seed)
    X, survival, exits = DESIGNS[name](rng, TRAINING_ROWS[DESIGNS[name]] + 2000)
    X = X.astype(dict.fromkeys(X.select_dtypes(object), "category"))
    times = np.linspace(0, np.quantile(exits, 0.9), 26)[1:]
    return X, observe(rng, survival, exits), times, survival(times[:, None]).T


def score(name: str, build: Callable[[], Any]) -> list[dict[str, float]]:
    rows, n = [], TRAINING_ROWS[DESIGNS[name]]
    for seed in range(3):
        X, y, times, truth = draw(name, seed)
        model, seconds = timed(build().fit, X[:n], y[:n])
        survival = model.predict_survival_function(X[n:], times, return_array=True)
        rows.append({"error": np.abs(survival - truth[n:]).mean(), "seconds": seconds})
    return rows


if __name__ == "__main__":
    args = contest.parse(argparse.ArgumentParser(description=__doc__), DESIGNS)
    scores = contest.run(score, args, "known_truth")
    contest.report(scores)
    errors = scores["error"].unstack()
    ratios = errors.div(errors.drop(columns=contest.OURS, errors="ignore").min(axis=1), axis=0)
    summary = {"geometric mean": np.exp(np.log(ratios).mean(skipna=False)), "worst": ratios.max()}
    print("\nError over the best peer's", pd.DataFrame(summary).round(2).to_string(), sep="\n")
