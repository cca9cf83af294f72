"""Wall time of each model's fit with two threads allowed, over that with one.

Run `python benchmarks/second_core.py` on an idle machine, with `OMP_NUM_THREADS` unset.
"""

import time
import warnings
from collections.abc import Callable

import pandas as pd
import torch
import torchtuples as tt
from simulated import kkbox_like
from sksurv.util import Surv
from threadpoolctl import threadpool_limits

import pycox_dha as ours
from pycox_dha.nets import TwoTowerNet


def fits(n_rows: int) -> dict[str, Callable[[], object]]:
    X, durations, events, _ = kkbox_like(n_rows, 20, seed=11)
    y, table = Surv.from_arrays(events, durations), X.assign(duration=durations, event=events)
    seed, quiet = {"random_state": 0}, {"verbose": False}

    def deep_surv() -> object:
        torch.manual_seed(0)
        net = tt.practical.MLPVanilla(20, [64, 64], 1)
        return ours.HarmonicCoxPH(net, **seed).fit(X, y, **quiet)

    return {
        "DHA": lambda: ours.DHA(TwoTowerNet(20), **seed).fit(X, y, **quiet),
        "DHA, 256 wide": lambda: ours.DHA(TwoTowerNet(20, 256), **seed).fit(
            X, y, epochs=3, **quiet
        ),
        "HarmonicCoxPH": deep_surv,
        "DHASurvivalAnalysis": lambda: ours.DHASurvivalAnalysis(**seed).fit(X, y),
        "HarmonicCoxSurvivalAnalysis": lambda: ours.HarmonicCoxSurvivalAnalysis().fit(X, y),
        "HarmonicCoxFitter": lambda: ours.HarmonicCoxFitter().fit(table),
    }


def wall_time(fit: Callable[[], object], threads: int) -> float:
    torch.set_num_threads(threads)
    with threadpool_limits(threads):
        time.sleep(0.2)  # until the last fit's threads have stopped spinning
        start = time.perf_counter()
        fit()
        return time.perf_counter() - start


def ratio(fit: Callable[[], object]) -> float:
    one, two = pd.DataFrame([[wall_time(fit, 1), wall_time(fit, 2)] for _ in range(3)]).min()
    return two / one


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    table = {n: {name: ratio(fit) for name, fit in fits(n).items()} for n in (500, 10_000, 100_000)}
    print(pd.DataFrame(table).round(2))
