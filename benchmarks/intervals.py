"""How often DHASurvivalAnalysis's 95% intervals hold the true risk, and what they cost.

Run `OMP_NUM_THREADS=1 python benchmarks/intervals.py [design ...] [--seeds 10]`. The designs are
those of known_truth.py, read on 1,000 new rows at eight times.
"""

import argparse
from unittest import mock

import numpy as np
import pandas as pd
from known_truth import DESIGNS, draw
from measure import timed

from pycox_dha import DHASurvivalAnalysis
from pycox_dha._layers.errors import Uncertainty


def score(X: pd.DataFrame, y: object, new: pd.DataFrame, times: np.ndarray, truth: np.ndarray):
    """Fit to `X` and `y`, and compare the intervals of the `new` rows with their true survival."""
    describe, spent = Uncertainty.of, []

    def timed_description(*args: object) -> Uncertainty:
        result, seconds = timed(describe, *args)
        spent.append(seconds)
        return result

    with mock.patch.object(Uncertainty, "of", timed_description):
        model, seconds = timed(DHASurvivalAnalysis(random_state=0).fit, X, y)
    risk, lower, upper = model.predict_risk_interval(new, times)
    return {
        "covers": np.mean((lower <= 1 - truth) & (1 - truth <= upper)),
        "width": np.mean(upper - lower),
        "error": np.abs(1 - truth - risk).mean(),
        "added to the fit": spent[0] / (seconds - spent[0]),
        "seconds at three times": timed(model.predict_risk_interval, new, times[:3])[1],
    }


def report(scores: dict[str, list[dict[str, float]]]) -> None:
    table = pd.DataFrame({name: pd.DataFrame(rows).mean() for name, rows in scores.items()}).T
    table.insert(1, "width over error", table.pop("width") / table["error"])
    table.loc["mean"] = table.mean()
    print(table.round(3).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("designs", nargs="*", default=list(DESIGNS))
    parser.add_argument("--seeds", type=int, default=10)
    args, scores = parser.parse_args(), {}
    for name in args.designs:
        for seed in range(args.seeds):
            X, y, times, truth = draw(name, seed)
            new = X[-1000:], times[1::3], truth[-1000:, 1::3]
            scores.setdefault(name, []).append(score(X[:-2000], y[:-2000], *new))
    report(scores)
