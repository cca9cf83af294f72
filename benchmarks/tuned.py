"""Peers that choose their settings on inner folds of the training rows.

Each has DHASurvivalAnalysis's `fit`, `predict` and `predict_survival_function`. A category of over
100 levels becomes its levels' shrunken mean martingale residuals, cross-fitted. LightGBM does
better with the levels themselves.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from itertools import product
from typing import Any, Self

import lightgbm
import numpy as np
import pandas as pd
import xgboost
from peers import step_lookup
from scipy.special import logit
from scores import brier_times, integrated_brier
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold, StratifiedKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder, StandardScaler, TargetEncoder
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.util import Surv

MAX_ROUNDS, PATIENCE = 1500, 25


class UnsuitableError(Exception):
    """The model cannot be fitted to a table of this shape."""


def inner_folds(y: np.ndarray, held_out: int = 1500) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return five folds, or as many of them as it takes to hold out `held_out` rows."""
    folds = StratifiedKFold(5, shuffle=True, random_state=0).split(y, y["event"])
    return list(folds)[: int(np.ceil(5 * held_out / len(y)))]


def search(trial: Callable[..., tuple[float, Any]], **axes: list) -> tuple[dict[str, Any], Any]:
    """Return the settings of the least loss that was found, and what else their trial gave.

    Each setting starts at the middle of its axis. In turn, each moves for as long as that helps.
    """
    trial = cache(trial)
    best = {name: values[(len(values) - 1) // 2] for name, values in axes.items()}
    for name, values in axes.items():
        start = values.index(best[name])
        for direction in (values[start + 1 :], values[:start][::-1]):
            for value in direction:
                if trial(**best | {name: value})[0] >= trial(**best)[0]:
                    break
                best[name] = value
            if best[name] != values[start]:
                break
    return best, trial(**best)[1]


def learning_rate(x: pd.DataFrame) -> float:
    """A small table can afford more and shorter steps."""
    return 0.05 if x.size < 8000 else 0.12


def breslow(y: np.ndarray, risk: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the baseline cumulative hazard at `times`, given each row's log relative risk."""
    steps, index = np.unique(y["time"], return_inverse=True)
    at_risk = np.bincount(index, np.exp(risk))[::-1].cumsum()[::-1]
    hazard = np.r_[0, np.cumsum(np.bincount(index, y["event"]) / at_risk)]
    return hazard[np.searchsorted(steps, times, "right")]


def nelson_aalen(y: np.ndarray, times: np.ndarray) -> np.ndarray:
    return breslow(y, np.zeros(len(y)), times)


def partial_likelihood(y: np.ndarray, risk: np.ndarray) -> float:
    """Return the log of Cox's partial likelihood, with Breslow's ties."""
    order = np.argsort(y["time"])
    times, events, risk = y["time"][order], y["event"][order], risk[order]
    at_risk = np.logaddexp.accumulate(risk[::-1])[::-1][np.searchsorted(times, times)]
    return (risk - at_risk)[events].sum()


def period_ends(y: np.ndarray, count: int) -> np.ndarray:
    """Cut time at the events' quantiles. A time that has 2% of the events is a period by itself."""
    events = y["time"][y["event"]]
    times, counts = np.unique(events, return_counts=True)
    before_spikes = times[:-1][counts[1:] >= max(0.02 * len(events), 20)]
    quantiles = np.quantile(events, np.arange(1, count + 1) / count, method="inverted_cdf")
    return np.union1d(quantiles, before_spikes)


class Tuned:
    """Shared encoding, and a Cox model's curves. Subclasses give `fit_encoded` and `risk`."""

    takes_frames = False  # with their categories and gaps; the others get a standardized matrix
    most_levels: float = 100

    def fit(self, X: pd.DataFrame, y: np.ndarray) -> Self:
        categories = X.select_dtypes("category")
        large = [name for name in categories if X[name].nunique() > self.most_levels]
        means = TargetEncoder(target_type="continuous", cv=KFold(10, shuffle=True, random_state=0))
        columns = make_column_transformer((means, large), remainder="passthrough")
        steps = [columns.set_output(transform="pandas")]
        if not self.takes_frames:
            dummies = OneHotEncoder(drop="if_binary", handle_unknown="ignore", sparse_output=False)
            numbers = SimpleImputer(strategy="median", add_indicator=True)
            steps.append(
                make_column_transformer(
                    (dummies, make_column_selector(dtype_include="category")),
                    remainder=make_pipeline(numbers, StandardScaler()),
                )
            )
        self.encoder_, self.y_ = make_pipeline(*steps), y
        self.x_ = self.encoder_.fit_transform(X, y["event"] - nelson_aalen(y, y["time"]))
        self.fit_encoded(self.x_, y)
        return self

    def predict(self, X: pd.DataFrame) -> np.ndarray:
        return self.risk(self.encoder_.transform(X))

    def predict_survival_function(
        self, X: pd.DataFrame, times: np.ndarray, return_array: bool = True
    ) -> np.ndarray:
        return self.survival(self.encoder_.transform(X), times)

    def risk(self, x: np.ndarray) -> np.ndarray:
        return self.model_.predict(x)

    def survival(self, x: Any, times: np.ndarray) -> np.ndarray:
        return np.exp(-np.outer(np.exp(self.risk(x)), breslow(self.y_, self.risk(self.x_), times)))


class Cox(Tuned):
    """Not tuned. Its slight ridge only keeps dummies and separated levels finite."""

    def fit_encoded(self, x: np.ndarray, y: np.ndarray) -> None:
        if x.shape[1] > len(x) / 2:
            raise UnsuitableError
        self.model_ = CoxPHSurvivalAnalysis(alpha=0.1, tol=1e-6).fit(x, y)


class ElasticNet(Tuned):
    """Three mixes from nearly ridge to lasso, 30 penalties each, with dummies scaled or not."""

    def fit_encoded(self, x: np.ndarray, y: np.ndarray) -> None:
        lowest, trials = 0.1 if x.shape[1] > len(x) else 0.002, []
        for l1_ratio, scale in product([0.01, 0.3, 1.0], [1, StandardScaler().fit(x).scale_]):
            for depth in np.geomspace(lowest * l1_ratio**0.5, 0.9, 6):
                with suppress(ArithmeticError):  # Coxnet diverged, so try a shorter path
                    loss, coef = self.best_on_path(x / scale, y, l1_ratio, depth)
                    trials.append((loss, coef / scale))
                    break
        self.coef_ = min(trials, key=lambda trial: trial[0])[1]

    def best_on_path(
        self, x: np.ndarray, y: np.ndarray, l1_ratio: float, depth: float
    ) -> tuple[float, np.ndarray]:
        """Return the least cross-validated loss of partial likelihood, and its coefficients."""
        build = partial(CoxnetSurvivalAnalysis, l1_ratio=l1_ratio, tol=1e-6)
        path = build(n_alphas=30, alpha_min_ratio=depth).fit(x, y)
        loss = np.zeros(len(path.alphas_))
        for train, _ in inner_folds(y):
            coef = build(alphas=path.alphas_).fit(x[train], y[train]).coef_
            # A path may stop early, once it has converged: its last fit stands for the rest.
            coef = np.pad(coef, [(0, 0), (0, len(loss) - coef.shape[1])], "edge")
            for k, risk in enumerate((x @ coef).T):
                loss[k] += partial_likelihood(y[train], risk[train]) - partial_likelihood(y, risk)
        return loss.min(), path.coef_[:, loss.argmin()]

    def risk(self, x: np.ndarray) -> np.ndarray:
        return x @ self.coef_


class Forest(Tuned):
    """150 trees of at most 2,000 rows. The Brier score picks the leaf size and columns to try."""

    def fit_encoded(self, x: np.ndarray, y: np.ndarray) -> None:
        # Times move to the nearest of about 30, as a tree's cost grows with their number.
        ends = np.union1d(period_ends(y, 30), y["time"].max())
        nearest = ends[np.digitize(y["time"], (ends[1:] + ends[:-1]) / 2)]
        coarse = Surv.from_arrays(y["event"], nearest)

        def grow(trees: int, rows: np.ndarray, **settings: Any) -> None:
            self.model_ = RandomSurvivalForest(
                trees, max_samples=min(len(rows), 2000), random_state=0, **settings
            ).fit(x[rows], coarse[rows])

        def trial(**settings: Any) -> tuple[float, None]:
            loss = 0
            for train, test in inner_folds(y, held_out=400):
                grow(25, train, **settings)
                survival = self.survival(x[test], brier_times(y[test]))
                loss += integrated_brier(survival, y[test], y[train])
            return loss, None

        many = 0.5 if x.shape[1] < 100 else 0.1
        best, _ = search(trial, min_samples_leaf=[3, 8, 20, 50, 120], max_features=["sqrt", many])
        grow(150, np.arange(len(x)), **best)

    def survival(self, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        curves = self.model_.predict_survival_function(x, return_array=True)
        return step_lookup(pd.DataFrame(curves.T, self.model_.unique_times_), times)


class XGBoost(Tuned):
    """Cox's objective. The depth, the ridge and the number of rounds are tuned."""

    takes_frames = True

    def fit_encoded(self, x: pd.DataFrame, y: np.ndarray) -> None:
        labels = np.where(y["event"], y["time"], -y["time"])
        data = xgboost.DMatrix(x, labels, enable_categorical=True)
        fixed = {
            "objective": "survival:cox",
            "eta": learning_rate(x),
            "subsample": 0.7,
            "colsample_bynode": 0.6 if x.shape[1] < 100 else 0.2,
            "max_bin": 256 if len(x) > 2000 else 32,
            "min_child_weight": 3,
            "nthread": 1,
        }

        def trial(**settings: float) -> tuple[float, int]:
            losses = xgboost.cv(
                fixed | settings,
                data,
                MAX_ROUNDS,
                folds=inner_folds(y),
                early_stopping_rounds=PATIENCE,
            )["test-cox-nloglik-mean"]
            return losses.min(), len(losses)

        best, rounds = search(trial, max_depth=[1, 2, 3, 5, 7], reg_lambda=[1, 20, 200])
        self.model_ = xgboost.train(fixed | best, data, rounds)

    def risk(self, x: pd.DataFrame) -> np.ndarray:
        data = xgboost.DMatrix(x, enable_categorical=True)
        return self.model_.predict(data, output_margin=True).astype(float)


class LightGBM(Tuned):
    """A discrete-time hazard that starts from the life table's, with the period as a feature.

    The number of leaves, the ridge, random thresholds and the number of rounds are tuned. Within a
    period, the hazard has the shape of the cohort's.
    """

    takes_frames = True
    most_levels = np.inf

    def fit_encoded(self, x: pd.DataFrame, y: np.ndarray) -> None:
        self.ends_ = period_ends(y, int(np.clip(np.sqrt(y["event"].sum()) / 2, 5, 20)))
        passed = self.shares_passed(y["time"])
        rows, periods = np.nonzero(passed)
        events = y["event"][rows] & (y["time"][rows] <= self.ends_[periods])
        weights = np.where(events, 1, passed[rows, periods])  # a censored row counts in part
        rates = np.bincount(periods, events) / (np.bincount(periods, weights) + 0.5)
        self.offsets_ = logit(rates)
        fixed = {
            "objective": "binary",
            "learning_rate": learning_rate(x),
            "bagging_fraction": 0.7,
            "bagging_freq": 1,
            "feature_fraction": 0.8 if x.shape[1] < 100 else 0.2,
            "max_bin": 255 if len(x) > 2000 else 31,
            "min_sum_hessian_in_leaf": 3,
            "force_col_wise": True,
            "num_threads": 1,
            "verbose": -1,
        }
        data = lightgbm.Dataset(
            self.long(x, rows, periods),
            events,
            weight=weights,
            init_score=self.offsets_[periods],
            params=fixed,
        )
        folds = [[np.flatnonzero(np.isin(rows, part)) for part in fold] for fold in inner_folds(y)]

        def trial(**settings: float) -> tuple[float, int]:
            stopping = lightgbm.early_stopping(PATIENCE, verbose=False)
            results = lightgbm.cv(fixed | settings, data, MAX_ROUNDS, folds, callbacks=[stopping])
            losses = results["valid binary_logloss-mean"]
            return min(losses), len(losses)

        best, rounds = search(
            trial, num_leaves=[2, 4, 8, 16, 40], extra_trees=[False, True], lambda_l2=[1, 20, 200]
        )
        self.model_ = lightgbm.train(fixed | best, data, rounds)

    def shares_passed(self, times: np.ndarray) -> np.ndarray:
        """Return the share of each period's hazard that each time has passed, as time x period."""
        edges = np.r_[0, nelson_aalen(self.y_, self.ends_)]
        return np.clip((nelson_aalen(self.y_, times)[:, None] - edges[:-1]) / np.diff(edges), 0, 1)

    def long(self, x: pd.DataFrame, rows: np.ndarray, periods: np.ndarray) -> pd.DataFrame:
        return x.iloc[rows].set_axis(range(x.shape[1]), axis=1).assign(period=periods)

    def survival(self, x: pd.DataFrame, times: np.ndarray) -> np.ndarray:
        rows, periods = np.indices((len(x), len(self.ends_))).reshape(2, -1)
        scores = self.model_.predict(self.long(x, rows, periods), raw_score=True, num_threads=1)
        hazards = np.logaddexp(0, scores.reshape(len(x), -1) + self.offsets_)
        return np.exp(-hazards @ self.shares_passed(times).T)

    def risk(self, x: pd.DataFrame) -> np.ndarray:
        """Return the mean risk over the ends of the periods."""
        return 1 - self.survival(x, self.ends_).mean(axis=1)


PEERS = [Cox, ElasticNet, Forest, XGBoost, LightGBM]
