"""The command's cold start, its memory on long files, and its risks against a known truth.

    python benchmarks/command.py [cold_start] [long_files] [subscriptions]

Times are CPU seconds of a new process, and memory is its peak resident size (Linux).
"""

import contextlib
import io
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet
from measure import run_parts

from pycox_dha.__main__ import main

CUTOFF = pd.Timestamp("2024-12-31")
DATES = ["--start", "start", "--end", "end", "--cutoff", f"{CUTOFF:%F}", "--id", "customer"]
COVARIATES = ["plan", "channel", "price", "age", "usage", "seats", "discount", "autopay"]
# The peer writes the same ids, and a score for each row. It needs no dates.
PEER = """
import sys, pandas as pd, xgboost as xgb
model = xgb.Booster(model_file=sys.argv[1])
rows = pd.read_csv(sys.argv[2], dtype={"customer": str, "plan": "category", "channel": "category"})
risk = model.predict(xgb.DMatrix(rows[model.feature_names], enable_categorical=True))
pd.DataFrame({"customer": rows["customer"], "risk": risk}).to_csv(sys.argv[3], index=False)
"""
# A child's peak starts at its parent's size, so a small process stands between.
METER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, capture_output=True)
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print(used.ru_utime + used.ru_stime, used.ru_maxrss * 1024 / 1e6)
"""


def export(n: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return four years' customers, and each one's true risk in the 90 days after the cut-off."""
    rng = np.random.default_rng(seed)
    rows = pd.DataFrame(
        {
            "customer": pd.Series(seed * n + np.arange(n)).astype(str).str.zfill(9),
            "plan": rng.choice(["basic", "plus", "pro"], n),
            "channel": rng.choice(["ad", "friend", "search", "shop"], n),
            "price": rng.uniform(5, 50, n).round(2),
            "age": rng.integers(18, 80, n),
            "usage": rng.normal(size=n).round(3),
            "seats": 1 + rng.poisson(1, n),
            "discount": rng.choice([0, 0.1, 0.25], n),
            "autopay": rng.integers(0, 2, n),
        }
    )
    effect = rows.eval("price / 50 - 0.6 * autopay + ((age - 45) / 30) ** 2 / 2")
    effect -= 0.5 * np.tanh(rows["usage"]) * (1 + (rows["channel"] == "ad"))
    rate, shape = np.exp(effect) / 900, np.where(rows["plan"] == "pro", 1.2, 0.7)
    tenure = rng.integers(0, 1461, n)
    days = np.ceil(rng.exponential(size=n) ** (1 / shape) / rate).clip(upper=9999)
    rows["start"] = CUTOFF - pd.to_timedelta(tenure, "D")
    rows["end"] = (rows["start"] + pd.to_timedelta(days, "D")).where(days <= tenure)
    return rows, -np.expm1((rate * tenure) ** shape - (rate * (tenure + 90)) ** shape).to_numpy()


def quietly(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        main([*map(str, arguments)])


def cost(*arguments: object) -> np.ndarray:
    """Return the CPU seconds and peak megabytes of Python with these arguments."""
    line = [sys.executable, "-c", METER, sys.executable, *map(str, arguments)]
    return np.array(subprocess.check_output(line, text=True).split(), float)


def predict(model: Path, data: Path, output: Path) -> list[object]:
    asked = ["--as-of", f"{CUTOFF:%F}", "--horizon", 90, "--output", output]
    return ["predict", model, data, *asked]


def fitted(folder: Path, rows: pd.DataFrame, *options: str) -> Path:
    rows.to_csv(folder / "train.csv", index=False)
    quietly("fit", folder / "train.csv", *DATES, *options, "--output", folder / "model.dha")
    return folder / "model.dha"


def cold_start() -> None:
    import xgboost as xgb

    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), export(10_000, 0)[0]
        days = (rows["end"].fillna(CUTOFF) - rows["start"]).dt.days + 0.5
        X = rows[COVARIATES].astype({"plan": "category", "channel": "category"})
        matrix = xgb.DMatrix(X, days.where(rows["end"].notna(), -days), enable_categorical=True)
        xgb.train({"objective": "survival:cox"}, matrix, 100).save_model(folder / "peer.ubj")
        new, out = folder / "new.csv", folder / "risks.csv"
        export(50_000, 1)[0].assign(end=None).to_csv(new, index=False)  # All are to be scored.
        ours = ["-m", "pycox_dha", *predict(fitted(folder, rows), new, out)]
        jobs = {"predict": ours, "XGBoost": ["-c", PEER, folder / "peer.ubj", new, out]}
        costs = np.array([[cost(*job) for job in jobs.values()] for _ in range(5)])
        for job, (seconds, megabytes) in zip(jobs, np.median(costs, axis=0), strict=True):
            print(f"{job}, 50,000 rows, median of 5: {seconds:.2f} s, {megabytes:.0f} MB")


def long_files(millions: tuple[int, ...] = (1, 10)) -> None:
    writers = {"csv": pyarrow.csv.CSVWriter, "parquet": pyarrow.parquet.ParquetWriter}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        model = fitted(folder, export(10_000, 0)[0])
        million = pa.table(export(10**6, 1)[0].assign(end=pd.NaT))
        dates = {"start": pa.date32(), "end": pa.date32()}
        million = million.cast(
            pa.schema([(f.name, dates.get(f.name, f.type)) for f in million.schema])
        )
        for kind, writer in writers.items():
            for size in millions:
                with writer(new := folder / f"new.{kind}", million.schema) as file:
                    for _ in range(size):
                        file.write_table(million)
                job = predict(model, new, folder / f"risks.{kind}")
                seconds, megabytes = cost("-m", "pycox_dha", *job)
                print(
                    f"{kind}, {size} million rows: {seconds:.1f} s, {megabytes:.0f} MB", flush=True
                )


def subscriptions() -> None:
    for options in [(), ("--observed-from", "2023-01-01")]:
        for seed in range(5):
            rows, truth = export(20_000, seed)
            if options:
                kept = ~(rows["end"] < options[1])
                rows, truth = rows[kept], truth[kept]
            with tempfile.TemporaryDirectory() as name:
                folder = Path(name)
                model = fitted(folder, rows, *options)
                quietly(*predict(model, folder / "train.csv", folder / "risks.csv"))
                risk = pd.read_csv(folder / "risks.csv")["risk_90"].dropna().to_numpy()
            truth = truth[rows["end"].isna()]
            print(
                f"{' '.join(options) or 'whole export'}, seed {seed}: mean risk {risk.mean():.4f}, "
                f"truth {truth.mean():.4f} ({risk.mean() / truth.mean() - 1:+.1%}), "
                f"correlation {np.corrcoef(risk, truth)[0, 1]:.3f}",
                flush=True,
            )


if __name__ == "__main__":
    run_parts(cold_start, long_files, subscriptions)
