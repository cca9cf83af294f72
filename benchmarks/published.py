"""DHASurvivalAnalysis's defaults against tuned peers, on 17 cohorts of Burk et al.'s benchmark.

Run `OMP_NUM_THREADS=1 python benchmarks/published.py FOLDER [cohort ...] [--peers-only]`. FOLDER is
a checkout of github.com/slds-lmu/paper_2023_survival_benchmark at 68e5563, whose folds are used.
The peers' scores are kept in benchmarks/output/published: delete it to fit them again.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import contest
import numpy as np
import pandas as pd
from measure import timed
from scores import brier_times, harrell_c, integrated_brier
from sksurv.util import Surv

# Each cohort's categories that the CSV files store as numbers.
CODED = {
    "bladder0": ["Center"],
    "CarpenterFdaData": [],
    "check_times": [],
    "flchain": ["flc.grp", "mgus"],
    "gbsg": [],
    "grace": [],
    "hdfail": [],
    "lung": ["inst"],
    "metabric": [],
    "mgus": [],
    "nwtco": ["stage"],
    "rdata": ["year"],
    "support": [],
    "tumor": ["charlson_score"],
    "veteran": ["trt", "prior"],
    "wa_churn": [],
    "whas": ["mitype", "year"],
}


def load(folder: Path, name: str) -> tuple[pd.DataFrame, np.ndarray, list[np.ndarray]]:
    """Return a cohort, and the test rows of its first six folds, or three from 3,000 rows."""
    X = pd.read_csv(folder / "datasets" / f"{name}.csv")
    y = Surv.from_arrays(X.pop("status"), X.pop("time"))
    X = X.astype(dict.fromkeys([*CODED[name], *X.select_dtypes(object)], "category"))
    folds = pd.read_csv(folder / "resamplings" / "repeated_cv" / f"{name}.csv")
    tests = folds[folds["set"] == "test"].groupby("iteration")["row_id"]
    masks = [np.isin(np.arange(1, len(X) + 1), rows) for _, rows in tests]
    return X, y, masks[: 6 if len(X) < 3000 else 3]


def score(folder: Path, name: str, build: Callable[[], Any]) -> list[dict[str, float]]:
    X, y, tests = load(folder, name)
    rows = []
    for test in tests:
        model, seconds = timed(build().fit, X[~test], y[~test])
        survival = model.predict_survival_function(X[test], brier_times(y[test]), return_array=True)
        c = harrell_c(model.predict(X[test]), y[test])
        brier = integrated_brier(survival, y[test], y[~test])
        rows.append({"C": float(c), "Brier": float(brier), "seconds": seconds})
    return rows


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    args = contest.parse(parser, CODED)
    contest.report(contest.run(partial(score, args.folder), args, "published"), higher=["C"])
