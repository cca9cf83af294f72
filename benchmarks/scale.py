"""DHA on millions of rows, on a stream, and in two processes.

Run `OMP_NUM_THREADS=1 python benchmarks/scale.py [in_memory] [streamed] [two_processes]`.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from measure import in_new_process, run_parts, timed
from pyarrow import parquet
from simulated import kkbox_like
from torch import nn

from pycox_dha import DHA, DHASurvivalAnalysis, Target
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.concordance import harrell
from pycox_dha.nets import TwoTowerNet


def fit_and_predict(n_rows: int) -> dict[str, float]:
    X, durations, events, _ = kkbox_like(n_rows)
    DHASurvivalAnalysis().fit(X[:500], (durations[:500], events[:500]))  # imports are not counted
    model, fitting = timed(DHASurvivalAnalysis(random_state=0).fit, X, (durations, events))
    _, predicting = timed(model.predict_survival_function, X, [30, 180, 365], True)
    X, durations, events, risk = kkbox_like(100_000, seed=1)
    true = harrell(Outcome(durations, events), risk)
    return {
        "fit": fitting,
        "predict": predicting,
        "C": model.score(X, (durations, events)),
        "true C": true,
    }


def in_memory() -> None:
    for n_rows in (280_000, 2_800_000):
        result, peak = in_new_process(fit_and_predict, n_rows)
        print(f"{n_rows:,} rows: peak {peak:.2f} GB,", {k: round(v, 4) for k, v in result.items()})


class ParquetBatches:
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __iter__(self) -> Iterator[tuple[pd.DataFrame, pd.DataFrame]]:
        for path in self.paths:
            for batch in parquet.ParquetFile(path).iter_batches(2048):
                df = batch.to_pandas()
                yield df.drop(columns=["duration", "event"]), df[["duration", "event"]]


def one_epoch(paths: list[Path]) -> float:
    return timed(DHA(TwoTowerNet(18)).fit_dataloader, ParquetBatches(paths), 1, None, False)[1]


def streamed() -> None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, f"{part}.parquet") for part in range(50)]
        for seed, path in enumerate(paths):
            X, durations, events, _ = kkbox_like(100_000, seed=seed)
            X.astype("float32").assign(duration=durations, event=events).to_parquet(path)
        for n_files in (5, 50):
            taken, peak = in_new_process(one_epoch, paths[:n_files])
            print(f"{n_files * 100_000:,} rows from Parquet: {taken:.1f} s, peak {peak:.3f} GB")


def worker() -> None:
    """The one script that runs both alone and under torchrun."""
    X, durations, events, _ = kkbox_like(60_000)
    x, target = X.to_numpy("float32"), Target(durations, events)
    train, test, results = slice(40_000), slice(40_000, None), {}
    for name in ("default net", "heavy encoder"):
        for seed in range(3 if name == "default net" else 1):
            torch.manual_seed(seed)
            layers = [
                nn.Linear(18, 1024),
                nn.SiLU(),
                nn.Linear(1024, 1024),
                nn.SiLU(),
                nn.Linear(1024, 16),
            ]
            model = DHA(
                TwoTowerNet(18) if name == "default net" else nn.Sequential(*layers),
                random_state=seed,
            )
            if name == "heavy encoder":
                model.optimizer.set_lr(1e-3)
            start = time.perf_counter()
            model.fit(x[train], target.take(train), 2048, 8, verbose=False)
            taken = time.perf_counter() - start
            likelihood = model.log_likelihood(x[test], target.take(test)).mean()
            results[f"{name}, seed {seed}"] = f"{taken:.2f} s, held-out {likelihood:.4f}"
    if os.environ.get("RANK", "0") == "0":
        print(json.dumps(results, indent=1))


def two_processes() -> None:
    """Wall seconds for eight epochs of 40,000 rows."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    for name, launcher in (("One process", []), ("Two processes", torchrun)):
        print(name, flush=True)
        subprocess.run([sys.executable, *launcher, __file__, "worker"], check=True)


if __name__ == "__main__":
    if sys.argv[1:] == ["worker"]:
        worker()
    else:
        run_parts(in_memory, streamed, two_processes)
