"""Every public operation through every interface, beside the fastest peer, in CPU seconds.

Run `OMP_NUM_THREADS=1 python benchmarks/interfaces.py [start_up] [small] [medium] [large]`.
Each line gives our time, the peer's, and the peer's over ours. Predictions are for one row and for
all rows at three horizons, and for the whole curves of up to 1,000 rows. A peer that would need
hours or more than the machine's memory at a size is left out.
"""

import pickle
import resource
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peers
import torchtuples as tt
from lifelines import CoxPHFitter
from measure import run_parts, seconds, timed
from pycox.evaluation import EvalSurv as PycoxEvalSurv
from simulated import kkbox_like
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv import metrics
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import pycox_dha as ours
from pycox_dha.nets import TwoTowerNet

TIMES = np.array([30.0, 180.0, 365.0])
Job = Callable[[], Any]
Pairs = Iterator[tuple[str, Job, Job | None]]


def storing(model: Any, peer: Any, path: Path, net: Any = None) -> Pairs:
    """The peers have no format of their own that holds a whole model, so they are pickled."""
    other = path.with_suffix(".pickle")
    yield (
        "save",
        partial(ours.save, model, path),
        peer and (lambda: other.write_bytes(pickle.dumps(peer))),
    )
    yield "load", partial(ours.load, path, net), peer and (lambda: pickle.loads(other.read_bytes()))


def through_pycox(X: pd.DataFrame, y: np.ndarray, path: Path, dha: bool) -> Pairs:
    """DHA against PCHazard, and HarmonicCoxPH against DeepSurv on the same net."""
    x, peer = X.to_numpy("float32"), peers.PCHazard() if dha else peers.DeepSurv()
    tower = partial(tt.practical.MLPVanilla, x.shape[1], out_features=1, **peers.NET)
    model = ours.DHA(TwoTowerNet(x.shape[1])) if dha else ours.HarmonicCoxPH(tower())
    yield "fit", partial(model.fit, x, y, verbose=False), partial(peer.fit_matrix, x, y)

    def in_batches(rows: np.ndarray) -> None:
        for start in range(0, len(rows), 2000):
            peer.survival(rows[start : start + 2000], TIMES)

    for name, rows in (("one row", x[:1]), ("horizons", x)):
        feasible = dha or len(rows) * len(np.unique(y["time"])) < 1e9
        yield (
            name,
            partial(model.predict_surv_df, rows, times=TIMES),
            partial(in_batches, rows) if feasible else None,
        )
    few = x[: min(1000, 10**8 // len(x))]
    index = peer.curves(x[:1]).index
    yield "curves", partial(model.predict_surv_df, few, times=index), partial(peer.curves, few)
    if dha:
        yield (
            "hazard",
            partial(model.predict_hazard, few, peer.model_.duration_index[1:]),
            partial(peer.model_.predict_hazard, few),
        )
        for method in ("median", "restricted_mean"):
            yield method, partial(getattr(model, f"predict_{method}"), few), None
        yield "log_likelihood", partial(model.log_likelihood, few, y[: len(few)]), None
    peer.model_.callbacks = peer.model_.batch_loss = peer.model_.batch_metrics = None
    yield from storing(model, peer.model_, path, None if dha else tower())


def through_lifelines(X: pd.DataFrame, y: np.ndarray, path: Path) -> Pairs:
    df = X.assign(duration=y["time"], event=y["event"])
    both = ours.HarmonicCoxFitter(), CoxPHFitter()

    def call(name: str, method: str, *args: Any) -> tuple[str, Job, Job]:
        return name, *(partial(getattr(model, method), *args) for model in both)

    few = df[: min(1000, 10**8 // len(df))]
    yield call("fit", "fit", df, "duration", "event")
    yield call("one row", "predict_survival_function", df[:1], TIMES)
    yield call("horizons", "predict_survival_function", df, TIMES)
    yield call("curves", "predict_survival_function", few)
    yield call("median", "predict_median", few)
    yield call("expectation", "predict_expectation", few)
    yield call("score", "score", df, "concordance_index")
    yield from storing(*both, path)


def through_sklearn(X: pd.DataFrame, y: np.ndarray, path: Path, dha: bool) -> Pairs:
    """DHA against the forest, and the linear model against scikit-survival's Cox."""
    model = ours.DHASurvivalAnalysis() if dha else ours.HarmonicCoxSurvivalAnalysis()
    final = peers.Forest().build() if dha else CoxPHSurvivalAnalysis(alpha=0.01)
    feasible = len(X) <= 500 or (
        len(X) <= 20_000 and (not dha or X.shape[1] * len(np.unique(y["time"])) < 2e4)
    )
    peer = make_pipeline(StandardScaler(), final) if feasible else None

    def call(name: str, method: str, *args: Any, **options: Any) -> tuple[str, Job, Job | None]:
        shared = {key: value for key, value in options.items() if key != "times"}
        theirs = peer and partial(getattr(peer, method), *args, **shared)
        return name, partial(getattr(model, method), *args, **options), theirs

    few = X[: min(1000, 10**8 // len(X))]
    yield call("fit", "fit", X, y)
    yield call("predict", "predict", X)
    yield call("one row", "predict_survival_function", X[:1], times=TIMES, return_array=True)
    yield call("horizons", "predict_survival_function", X, times=TIMES, return_array=True)
    yield call("curves", "predict_survival_function", few)
    yield call("score", "score", X, y)
    yield from storing(model, peer, path)


def scoring(X: pd.DataFrame, y: np.ndarray, path: Path) -> Pairs:
    grid = np.linspace(0, 700, 50)
    risk = np.exp(X.x0.to_numpy()) / 300
    survival, quadratic = np.exp(-np.outer(risk, TIMES)), len(y) <= 20_000
    score = partial(ours.evaluation.score, survival, None, y, times=TIMES, censoring="km")
    uno = lambda: [metrics.concordance_index_ipcw(y, y, risk, tau) for tau in TIMES]  # noqa: E731
    yield "Uno's C", partial(score, metrics="uno_c"), uno if quadratic else None
    yield (
        "Brier",
        partial(score, metrics="brier"),
        partial(metrics.brier_score, y, y, survival, TIMES),
    )
    early = Surv.from_arrays(y["event"] & (y["time"] < 700), y["time"].clip(max=700))
    yield (
        "AUC",
        partial(score, metrics="auc"),
        partial(metrics.cumulative_dynamic_auc, y, early, risk, TIMES),
    )
    data = (
        pd.DataFrame(np.exp(-np.outer(grid, risk)), grid),
        y["time"].copy(),
        y["event"].astype(int),
    )
    mine, theirs = (
        lambda kind=kind: kind(*data).concordance_td("antolini")
        for kind in (ours.EvalSurv, PycoxEvalSurv)
    )
    yield "concordance_td", mine, theirs if quadratic else None


INTERFACES = {
    "DHA": partial(through_pycox, dha=True),
    "HarmonicCoxPH": partial(through_pycox, dha=False),
    "HarmonicCoxFitter": through_lifelines,
    "DHASurvivalAnalysis": partial(through_sklearn, dha=True),
    "HarmonicCoxSurvivalAnalysis": partial(through_sklearn, dha=False),
    "evaluation": scoring,
}


def time_of(name: str, job: Job | None) -> float:
    if job is None:
        return np.nan
    first = timed(job)[1]
    return first if name == "fit" or first > 2 else min(first, seconds(job, 2))


def table(n_rows: int, n_columns: int, tied: bool, show: bool = True) -> None:
    X, durations, events, _ = kkbox_like(n_rows, n_columns, tied, seed=7)
    y = Surv.from_arrays(events, durations)
    for interface, pairs in INTERFACES.items():
        with tempfile.TemporaryDirectory() as folder:
            for name, *jobs in pairs(X, y, Path(folder, "model.dha")):
                mine, theirs = (time_of(name, job) for job in jobs)
                shape = f"{n_rows} x {n_columns}, {'tied' if tied else 'continuous'}"
                if show:
                    figures = f"{mine:.4f}", f"{theirs:.4f}", f"{theirs / mine:.1f}"
                    print(shape, interface, name, *figures, sep=" | ", flush=True)


def tables(n_rows: int, widths: tuple[int, ...]) -> None:
    table(200, 5, True, show=False)  # imports and compilation are not counted
    for n_columns in widths:
        for tied in (True, False):
            table(n_rows, n_columns, tied)


def small() -> None:
    tables(500, (10, 100))


def medium() -> None:
    tables(20_000, (10, 100))


def large() -> None:
    tables(1_000_000, (10,))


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


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(start_up, small, medium, large)
