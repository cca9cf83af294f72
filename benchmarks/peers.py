"""Other packages' models behind one interface: `fit(X, y)` and survival at given times.

None is tuned. Each gets dummies (first level dropped, and any with under 10 training rows),
median imputation and standard scaling. The neural ones stop on an eighth of their rows.
"""

import tempfile
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
import torchtuples as tt
from pycox import models
from pycox.models.cox_time import MLPVanillaCoxTime
from sklearn.base import BaseEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis

NET = {"num_nodes": [64, 64], "batch_norm": True, "dropout": 0.1}


def step_lookup(curves: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    """Read time x subject step curves at `times`, as subject x time."""
    padded = np.vstack([np.ones(curves.shape[1]), curves.to_numpy()])
    return padded[np.searchsorted(curves.index, times, side="right")].T


def fit_until_stalled(model: tt.Model, data: tuple, val_data: tuple) -> None:
    """Train a pycox model in batches of 256 with the default early stopping."""
    with tempfile.TemporaryDirectory() as folder:
        stopping = tt.callbacks.EarlyStopping(file_path=Path(folder) / "best.pt")
        model.fit(*data, 256, 512, [stopping], False, val_data=val_data)


class Peer(BaseEstimator):
    """Shared preprocessing. Subclasses give `fit_matrix`, and `curves` or `survival`."""

    def fit(self, X: pd.DataFrame, y: np.ndarray) -> Self:
        dummies = pd.get_dummies(X, drop_first=True)
        self.columns_ = [c for c in dummies if c in X or dummies[c].sum() >= 10]
        self.scaler_ = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
        self.scaler_.fit(dummies[self.columns_].to_numpy(float))
        self.fit_matrix(self.matrix(X), y)
        return self

    def matrix(self, X: pd.DataFrame) -> np.ndarray:
        dummies = pd.get_dummies(X, drop_first=True)[self.columns_]
        return self.scaler_.transform(dummies.to_numpy(float)).astype("float32")

    def predict_survival_function(
        self, X: pd.DataFrame, times: np.ndarray, return_array: bool = True
    ) -> np.ndarray:
        return self.survival(self.matrix(X), np.asarray(times))

    def survival(self, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        return step_lookup(self.curves(x), times)


class ScikitSurvivalPeer(Peer):
    def curves(self, x: np.ndarray) -> pd.DataFrame:
        values = self.model_.predict_survival_function(x, return_array=True)
        return pd.DataFrame(values.T, index=self.model_.unique_times_)


class Cox(ScikitSurvivalPeer):
    def fit_matrix(self, x: np.ndarray, y: np.ndarray) -> None:
        self.model_ = CoxPHSurvivalAnalysis(alpha=0.01).fit(x.astype(float), y)


class Forest(ScikitSurvivalPeer):
    def build(self) -> RandomSurvivalForest:
        return RandomSurvivalForest(100, min_samples_split=50, min_samples_leaf=20, random_state=0)

    def fit_matrix(self, x: np.ndarray, y: np.ndarray) -> None:
        self.model_ = self.build().fit(x, y)

    def survival(self, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        """Average the leaves at `times` alone. The forest's own method does so at every time."""
        steps = np.searchsorted(self.model_.unique_times_, times, side="right") - 1
        trees = [tree.tree_ for tree in self.model_.estimators_]
        values = np.mean([tree.value[:, steps, 1][tree.apply(x)] for tree in trees], axis=0)
        return np.where(steps < 0, 1, values)


class PycoxPeer(Peer):
    """64 x 64 with batch norm and dropout 0.1, Adam at 0.005, batch 256, default stopping."""

    def fit_matrix(self, x: np.ndarray, y: np.ndarray) -> None:
        torch.manual_seed(0)
        np.random.seed(0)  # noqa: NPY002 (pycox samples its controls from the global state)
        train, val = train_test_split(np.arange(len(x)), test_size=1 / 8, random_state=0)
        train = train[: len(train) - (len(train) % 256 == 1)]  # batch norm needs two rows
        durations, events = y["time"].astype("float32"), y["event"].astype("float32")
        self.model_, labels = self.build(x.shape[1], durations[train], events[train])
        val_data = self.validation(tt.tuplefy(x[val], labels(durations[val], events[val])))
        fit_until_stalled(
            self.model_, (x[train], labels(durations[train], events[train])), val_data
        )
        if hasattr(self.model_, "compute_baseline_hazards"):
            self.model_.compute_baseline_hazards()

    def validation(self, data: tt.TupleTree) -> tt.TupleTree:
        return data

    def curves(self, x: np.ndarray) -> pd.DataFrame:
        return self.model_.predict_surv_df(x)


class DeepSurv(PycoxPeer):
    def build(self, width: int, durations: np.ndarray, events: np.ndarray) -> tuple[Any, Any]:
        net = tt.practical.MLPVanilla(width, out_features=1, output_bias=False, **NET)
        return models.CoxPH(net, tt.optim.Adam(0.005)), lambda *target: target


class CoxTime(PycoxPeer):
    def build(self, width: int, durations: np.ndarray, events: np.ndarray) -> tuple[Any, Any]:
        labels = models.CoxTime.label_transform(log_duration=True).fit(durations, events)
        net = MLPVanillaCoxTime(width, **NET)
        return models.CoxTime(net, tt.optim.Adam(0.005), labtrans=labels), labels.transform

    def validation(self, data: tt.TupleTree) -> tt.TupleTree:
        return data.repeat(10).cat()  # as in pycox's tutorial: its loss is sampled


class PCHazard(PycoxPeer):
    def build(self, width: int, durations: np.ndarray, events: np.ndarray) -> tuple[Any, Any]:
        labels = models.PCHazard.label_transform(20, "quantiles").fit(durations, events)
        net = tt.practical.MLPVanilla(width, out_features=labels.out_features, **NET)
        model = models.PCHazard(net, tt.optim.Adam(0.005), duration_index=labels.cuts, sub=10)
        return model, labels.transform


class DeepHit(PycoxPeer):
    def __init__(self, bins: int = 20) -> None:
        self.bins = bins

    def build(self, width: int, durations: np.ndarray, events: np.ndarray) -> tuple[Any, Any]:
        labels = models.DeepHitSingle.label_transform(self.bins, "quantiles").fit(durations, events)
        net = tt.practical.MLPVanilla(width, out_features=labels.out_features, **NET)
        model = models.DeepHitSingle(net, tt.optim.Adam(0.005), duration_index=labels.cuts)
        return model, labels.transform

    def curves(self, x: np.ndarray) -> pd.DataFrame:
        return self.model_.interpolate(10).predict_surv_df(x)
