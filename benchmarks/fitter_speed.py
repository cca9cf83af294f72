"""Time HarmonicCoxFitter beside lifelines, the paper's loop and R, in CPU seconds.

Run `OMP_NUM_THREADS=1 python benchmarks/fitter_speed.py [peers] [scale] [small] [imports]`.
`peers` times R too if it finds `Rscript`, which then needs the `survival` package.
"""

import shutil
import subprocess
import sys
import tempfile
import warnings
from functools import partial

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from lifelines.exceptions import StatisticalWarning
from measure import in_new_process, run_parts, seconds
from simulated import kkbox_like

from pycox_dha import HarmonicCoxFitter

FITTERS = {"harmonic": HarmonicCoxFitter, "lifelines": CoxPHFitter}
R_FIT = """
df <- read.csv(commandArgs(TRUE)[1]); library(survival)
cat(min(replicate(3, sum(system.time(coxph(Surv(duration, event) ~ ., df))[1:2]))))
"""


def table(n_rows: int, tied: bool = True, n_columns: int = 18) -> pd.DataFrame:
    df, durations, events, _ = kkbox_like(n_rows, n_columns, tied)
    df["duration"], df["event"] = durations, events
    return df


def fit(name: str, df: pd.DataFrame, **options: object) -> CoxPHFitter:
    return FITTERS[name]().fit(df, "duration", "event", **options)


def first_curve(df: pd.DataFrame) -> None:
    """Fit and predict, since the baseline is calibrated when it is first needed."""
    fit("harmonic", df).predict_survival_function(df.head(1))


def papers_loop(df: pd.DataFrame) -> None:
    """Run ten lifelines fits, each weighted by the reciprocal of the last one's risks."""
    weights = 1.0
    with warnings.catch_warnings(action="ignore", category=StatisticalWarning):
        for _ in range(10):
            model = fit("lifelines", df.assign(weight=weights), weights_col="weight")
            weights = 1 / model.predict_partial_hazard(df)
            weights /= weights.mean()


def peers() -> None:
    print("100,000 rows, 18 covariates: seconds, and how many times the harmonic fit that is")
    for tied in (False, True):
        df = table(100_000, tied)
        ours = seconds(partial(fit, "harmonic", df), 3)
        others = {
            "with its first curve": seconds(partial(first_curve, df), 3),
            "one lifelines fit": seconds(partial(fit, "lifelines", df)),
            "the paper's loop": seconds(partial(papers_loop, df)),
        }
        if shutil.which("Rscript"):
            with tempfile.NamedTemporaryFile(suffix=".csv") as file:
                df.to_csv(file.name, index=False)
                command = ["Rscript", "-e", R_FIT, file.name]
                others["one R fit"] = float(subprocess.check_output(command))
        print(f"  {'whole days' if tied else 'continuous'}: harmonic {ours:.2f}", end="")
        print("".join(f", {name} {t:.2f} ({t / ours:.1f}x)" for name, t in others.items()))


def timed_fit(name: str, n_rows: int) -> float:
    return seconds(partial(fit, name, table(n_rows)), 3)


def scale() -> None:
    print("Whole days, 18 covariates, a process each, the least of three fits")
    taken = {}
    for name, n_rows in (("harmonic", 280_000), ("harmonic", 2_800_000), ("lifelines", 2_800_000)):
        taken[name, n_rows], peak = in_new_process(timed_fit, name, n_rows)
        print(f"  {name}, {n_rows:,} rows: {taken[name, n_rows]:.2f} s, peak {peak:.2f} GB")
    growth = taken["harmonic", 2_800_000] / taken["harmonic", 280_000]
    print(f"  ten times the rows: {growth:.1f} times the time")


def small() -> None:
    print("500 training rows: milliseconds for harmonic / lifelines")
    narrow = table(500).assign(site=np.arange(500) % 4)
    cases = {
        "18 columns": (narrow, {}),
        "100 columns": (table(500, tied=False, n_columns=100), {}),
        "strata": (narrow, {"strata": "site"}),
        "formula": (narrow, {"formula": "bs(x0, df=4) + x1 * x2 + C(site)"}),
    }
    for case, (df, options) in cases.items():
        results: dict[str, list[str]] = {}
        for name in FITTERS:
            model = fit(name, df, **options)
            jobs = {"fit": partial(fit, name, df, **options), "score": partial(model.score, df)}
            for method in ("partial_hazard", "survival_function", "median", "expectation"):
                for rows in (df.iloc[:1], df):
                    predict = getattr(model, f"predict_{method}")
                    jobs[f"{method}[{len(rows)}]"] = partial(predict, rows)
            for job_name, job in jobs.items():
                results.setdefault(job_name, []).append(f"{1000 * seconds(job, 5):.1f}")
        print(f"  {case}: " + ", ".join(f"{job} {' / '.join(t)}" for job, t in results.items()))


def imports() -> None:
    statements = ["from pycox_dha import HarmonicCoxFitter", "import lifelines"]
    script = "import time; t = time.process_time(); {}; print(time.process_time() - t)"
    runs = [
        [
            float(subprocess.check_output([sys.executable, "-c", script.format(s)]))
            for s in statements
        ]
        for _ in range(5)
    ]
    ours, theirs = np.min(runs, axis=0)
    print(f"Import: {ours:.2f} s against lifelines' {theirs:.2f} s ({ours / theirs:.2f}x)")


if __name__ == "__main__":
    run_parts(peers, scale, small, imports)
