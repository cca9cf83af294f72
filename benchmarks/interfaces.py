"""Every public operation through every interface, beside the fastest peer, in CPU seconds.

Run `OMP_NUM_THREADS=1 python benchmarks/interfaces.py [start_up] [small] [medium] [large]`, with
`--only TEXT` for the interfaces whose names hold that text. Each line gives our time, the peer's,
and the peer's over ours, and a Markdown table ends the run.

Each size has a narrow table with whole days, and a wide one with continuous times. Whole curves,
hazards, medians, means and likelihoods are for at most 1,000 of its rows, and 200 at the largest
size. Models that are validated or explained were fitted to at most 5,000 other rows.

A peer that would need long or gigabytes at a size is left out. So is dcurves, unless it is there.
It pins an older lifelines, so install it with `pip install --no-deps dcurves statsmodels patsy`.
"""

import argparse
import resource
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path

import interfaces_models
import interfaces_validation
import matplotlib
import numpy as np
import pandas as pd
from interfaces_cases import Cohort, Job
from measure import seconds

# The rows, then the columns of the narrow table and of the wide one.
SIZES = {"small": (500, 10, 100), "medium": (10_000, 10, 40), "large": (100_000, 10, 20)}
INTERFACES = interfaces_models.INTERFACES | interfaces_validation.INTERFACES
QUICK = 0.3  # seconds, below which a job gets the best of three runs

type Record = dict[str, object]


def time_of(job: Job | None, once: bool) -> float:
    if job is None:
        return np.nan
    first = seconds(job)
    return first if once or first > QUICK else min(first, seconds(job, 2))


def measure(n_rows: int, n_columns: int, tied: bool, only: str) -> Iterator[Record]:
    with tempfile.TemporaryDirectory() as folder:
        cohort = Cohort(n_rows, n_columns, tied, Path(folder))
        for interface in (name for name in INTERFACES if only in name):
            for case in INTERFACES[interface](cohort):
                yield {
                    "rows": n_rows,
                    "shape": f"{n_columns} columns, {'tied' if tied else 'continuous'}",
                    "interface": interface,
                    "operation": case.operation,
                    "peer": case.peer,
                    "ours": time_of(case.ours, case.once),
                    "theirs": time_of(case.theirs, case.once),
                }


def span(values: pd.Series, unit: str = "") -> str:
    """Write the range of `values` to two digits."""
    ends = (f"{float(f'{end:.2g}'):,g}" for end in (values.min(), values.max()))
    return " to ".join(dict.fromkeys(ends)) + unit if len(values) else ""


def cell(times: pd.DataFrame) -> str:
    ratios, alone = times["theirs"] / times["ours"], times["ours"][times["theirs"].isna()]
    return "; ".join(filter(None, [span(ratios.dropna(), "x"), span(alone, " s")]))


def markdown(records: list[Record]) -> str:
    times, previous = pd.DataFrame(records), None
    sizes = times["rows"].unique()
    lines = [["Ours", "Operation", "Peer", *(f"{n:,} rows" for n in sizes)]]
    lines.append(["---"] * len(lines[0]))
    keys = ["interface", "operation", "peer"]
    for (interface, operation, peer), own in times.groupby(keys, sort=False):
        name, previous = f"`{interface}`" * (interface != previous), interface
        lines.append([name, operation, peer, *(cell(own[own["rows"] == n]) for n in sizes)])
    legend = "With x, the peer's time over ours. With s, our seconds where no peer was run."
    return "\n".join([legend, "", *("| " + " | ".join(line) + " |" for line in lines)])


def start_up() -> None:
    def run(*arguments: str) -> float:
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        subprocess.run([sys.executable, *arguments], check=True, capture_output=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    for name, host in (("DHA", "pycox.models"), ("DHASurvivalAnalysis", "sksurv.ensemble")):
        mine, theirs = (
            min(run("-c", code) for _ in range(3))
            for code in (f"from pycox_dha import {name}", f"import {host}")
        )
        print(f"import {name}: {mine:.2f}, {host}: {theirs:.2f}")
    print(f"python -m pycox_dha: {run('-m', 'pycox_dha'):.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["start_up", *SIZES])
    parser.add_argument("--only", default="")
    arguments = parser.parse_args()
    parts, records = arguments.parts or ["start_up", *SIZES], []
    if "start_up" in parts:
        start_up()
    if not (sizes := [SIZES[name] for name in SIZES if name in parts]):
        return
    list(measure(300, 4, True, arguments.only))  # Imports and compilation are not counted.
    for n_rows, narrow, wide in sizes:
        for n_columns, tied in ((narrow, True), (wide, False)):
            for record in measure(n_rows, n_columns, tied, arguments.only):
                *labels, mine, theirs = record.values()
                figures = f"{mine:.4f}", f"{theirs:.4f}", f"{theirs / mine:.2f}"
                print(*labels, *figures, sep=" | ", flush=True)
                records.append(record)
    print("\n" + markdown(records))


if __name__ == "__main__":
    matplotlib.use("agg")
    warnings.simplefilter("ignore")
    main()
