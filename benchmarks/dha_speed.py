"""DHA(net) and HarmonicCoxPH beside pycox's models, in CPU seconds.

Run `OMP_NUM_THREADS=1 python benchmarks/dha_speed.py [PART ...]`, where the parts are
`whole_cohorts`, `small_cohorts`, `epochs` and `own_parts`.
"""

import warnings
from contextlib import nullcontext
from functools import partial
from unittest import mock

import cohorts
import numpy as np
import pandas as pd
import peers
import torch
import torchtuples as tt
from measure import run_parts, seconds, timed
from pycox.models import CoxPH
from simulated import kkbox_like
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

from pycox_dha import DHA, HarmonicCoxPH
from pycox_dha._training.weights import WeightAverage
from pycox_dha.nets import TwoTowerNet

COHORTS = ["support", "flchain", "dataDIVAT1", "rhc", "support2", "metabric", "gbsg"]


class DefaultDHA(peers.Peer):
    def fit_matrix(self, x: np.ndarray, y: np.ndarray) -> None:
        self.model_ = DHA(TwoTowerNet(x.shape[1]), random_state=0)
        self.model_.fit(x, y, verbose=False)

    def curves(self, x: np.ndarray) -> pd.DataFrame:
        return self.model_.predict_surv_df(x)

    def survival(self, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.model_.predict_surv(x, times)


def one_fold(
    X: pd.DataFrame, y: np.ndarray, train: np.ndarray, test: np.ndarray
) -> dict[str, float]:
    encoder = peers.Cox().fit(X.iloc[train], y[train])
    x, x_test = encoder.matrix(X.iloc[train]), encoder.matrix(X.iloc[test])
    models = {"DHA": DefaultDHA(), "PCHazard": peers.PCHazard(), "Cox-Time": peers.CoxTime()}
    row, horizons = {}, cohorts.horizons(y)
    for name, model in models.items():
        fitting = seconds(partial(model.fit_matrix, x, y[train]))
        curves, predicting = timed(model.curves, x_test)
        row[name] = fitting + predicting
    dha = models["DHA"]
    row["Cox-Time predict"] = predicting
    row["DHA predict"] = seconds(partial(dha.model_.predict_surv_df, x_test, curves.index))
    for name in ("DHA", "PCHazard"):
        row[f"{name} horizons"] = seconds(partial(models[name].survival, x_test, horizons), 5)
    return cohorts.fold_scores(dha.survival(x_test, horizons), y, train, test) | row


def side_by_side(n_rows: int | None = None) -> pd.DataFrame:
    """Return each cohort's mean over folds, on all its rows or on a sample of `n_rows`."""
    X, y = cohorts.load("gbsg")
    one_fold(X, y, *cohorts.folds(X)[0])  # imports and first calls are not counted
    rows = {}
    for name in COHORTS:
        X, y = cohorts.load(name)
        some = np.sort(np.random.default_rng(0).permutation(len(X))[:n_rows])
        X, y = X.iloc[some], y[some]
        folds = pd.DataFrame([one_fold(X, y, *fold) for fold in cohorts.folds(X)])
        rows[name] = {"rows": len(X), **folds.mean()}
    table = pd.DataFrame(rows).T
    print(table.round(4).to_string())
    return table


def print_ratios(label: str, table: pd.DataFrame) -> None:
    pairs = {"Cox-Time": "DHA", "PCHazard": "DHA", "Cox-Time predict": "DHA predict"}
    pairs["PCHazard horizons"] = "DHA horizons"
    ratios = [f"{a} {np.exp(np.log(table[a] / table[b]).mean()):.2f}x" for a, b in pairs.items()]
    print(f"Geometric mean of time over DHA's, {label}:", ", ".join(ratios))


def whole_cohorts() -> None:
    """Time each model from `fit` to test curves, and predictions alone."""
    print_ratios("4,000 rows or more", side_by_side().query("rows >= 4000"))


def small_cohorts() -> None:
    """The same, with 500 rows to train on."""
    print_ratios("500 training rows", side_by_side(625))


def epochs() -> None:
    """Time an epoch of 20,000 rows in batches of 256."""
    X, durations, events, _ = kkbox_like(20_000)
    x, durations = X.to_numpy("float32"), durations.astype("float32")
    causes = events * (1 + np.arange(len(x)) % 3)
    tower = partial(tt.practical.MLPVanilla, 18, out_features=1, **peers.NET)
    models = {
        "pycox CoxPH": (CoxPH(tower(), tt.optim.Adam), events.astype("float32")),
        "HarmonicCoxPH": (HarmonicCoxPH(tower(), tt.optim.Adam), events),
        "DHA, one cause": (DHA(TwoTowerNet(18)), events),
        "DHA, three causes": (DHA(TwoTowerNet(18), n_causes=3), causes),
        "DHA, gamma=10": (DHA(TwoTowerNet(18), gamma=10), events),
    }
    for name, (model, codes) in models.items():
        taken = seconds(partial(model.fit, x, (durations, codes), 256, 10, verbose=False), 3)
        print(f"{name}: {100 * taken:.0f} ms an epoch")


def own_parts() -> None:
    """Time ten epochs of 20,000 rows with torch's dropout or weight average in place of ours."""
    X, durations, events, _ = kkbox_like(20_000)

    def torch_mask(shape: tuple[int, ...], p: float, like: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.dropout(like.new_ones(shape), p)

    class TorchAverage(WeightAverage):
        def __init__(self, module: torch.nn.Module) -> None:
            super().__init__(module)
            average = AveragedModel(module, multi_avg_fn=get_ema_multi_avg_fn(0.9))
            self.update = partial(average.update_parameters, module)

    for name, swap in {
        "ours": nullcontext(),
        "torch's dropout": mock.patch("pycox_dha._torch.layers.dropout_mask", torch_mask),
        "torch's average": mock.patch("pycox_dha._training.trainer.WeightAverage", TorchAverage),
    }.items():
        with swap:
            fit = partial(
                DHA(TwoTowerNet(18)).fit, X, (durations, events), epochs=10, verbose=False
            )
            print(f"{name}: {seconds(fit, 5):.2f} s")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(whole_cohorts, small_cohorts, epochs, own_parts)
