"""Competing risks, delayed entry, changing covariates, recurrent events and reweighted nets.

Run `OMP_NUM_THREADS=1 python benchmarks/extensions.py`, or name parts: `simulations`,
`reweighting`, `mgus2`, `pbcseq`. The last two read R's `survival` data as CSV files from the
folder in R_SURVIVAL_DATA_DIR.
"""

import os
import sys
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peers
import torch
import torchtuples as tt
from measure import run_parts, timed
from pycox.models import DeepHit, DeepHitSingle
from sklearn.model_selection import GroupKFold, KFold, train_test_split
from sksurv.nonparametric import cumulative_incidence_competing_risks

from pycox_dha import DHA, DHASurvivalAnalysis, HarmonicCoxPH, evaluation
from pycox_dha._data.table import TableEncoder
from pycox_dha.nets import TwoTowerNet

sys.path.append(str(Path(__file__).parents[1] / "tests"))
import simulate  # the cohorts with a known truth that the tests use


def read(name: str) -> pd.DataFrame:
    return pd.read_csv(Path(os.environ["R_SURVIVAL_DATA_DIR"], f"{name}.csv"))


def simulations() -> None:
    """Errors against the truth with about 6,000 training rows: the worst of five seeds."""

    def both(x: np.ndarray, target: tuple, groups: object = None, **options: int) -> dict:
        model = DHA(TwoTowerNet(x.shape[1]), random_state=seed, **options)
        model.fit(x, target, verbose=False, groups=groups)
        estimator = DHASurvivalAnalysis(random_state=seed, **options).fit(x, target, groups=groups)
        return {"DHA": model, "estimator": estimator}

    def by_cause(model: Any, question: str, x: np.ndarray, times: object) -> np.ndarray:
        """Return shape (causes, times, subjects)."""
        if isinstance(model, DHA):
            return getattr(model, question.replace("cumulative_incidence", "cif"))(x, times)
        return getattr(model, question)(x, times).transpose(1, 2, 0)

    def survival(model: Any, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        return 1 - np.transpose([model.predict_risk(x, time) for time in times])

    rows = []
    for seed in range(5):
        new, _, hazards = simulate.competing(2000, 100)
        times = np.linspace(0.5, 20, 40)
        for name, model in both(*simulate.competing(6000, seed)[:2], n_causes=2).items():
            cif = by_cause(model, "predict_cumulative_incidence", new, times)
            total = cif.sum(axis=0) + survival(model, new, times).T
            rows += [(name, "incidence", np.abs(cif - simulate.incidence(hazards, times)).mean())]
            rows += [(name, "sum to 1", np.abs(total - 1).max())]
        for name, model in both(*simulate.delayed(6000, seed)).items():
            error = survival(model, new[:, :2], times / 2) - simulate.weibull_survival(
                new, times / 2
            )
            rows += [(name, "survival under delayed entry", np.abs(error).mean())]
        for name, model in both(*simulate.recurrent(1850, seed)).items():
            count = by_cause(model, "predict_expected_events", new[:, :1], 4).mean()
            error = count / (2 * np.exp(new[:, 0] / 2)).mean() - 1
            rows += [(name, "recurrent count, relative", abs(error))]
    table = pd.DataFrame(rows, columns=["model", "error", "value"])
    print(table.pivot_table("value", "error", "model", "max").to_string(float_format="%.2g"))


class OneScore(torch.nn.Linear):
    """A hazard net that is too limited for two populations."""

    def forward(self, x: torch.Tensor, time: torch.Tensor) -> torch.Tensor:
        return super().forward(x)


def reweighting() -> None:
    """Linear nets on two populations, with default stopping, on five seeds."""
    new, (durations, events), hazard = simulate.two_populations(50_000, 100)
    low, rows = new[:, 0] == 0, []
    for seed in range(5):
        x, target, _ = simulate.two_populations(5000, seed)
        for gamma in (1, 10):
            torch.manual_seed(seed)
            cox, dha = (
                HarmonicCoxPH(torch.nn.Linear(3, 1), gamma=gamma),
                DHA(OneScore(3, 1), gamma=gamma),
            )
            for model in (cox, dha):
                model.fit(x, target, verbose=False)
            scores = evaluation.score(
                cox, new[low], (durations[low], events[low]), metrics="c_index"
            )
            error = np.abs(np.log(dha.predict_hazard(new[low], 0.5)[:, 0] / hazard[low])).mean()
            rows.append((seed, gamma, scores.value.item(), error))
    names = ["seed", "gamma", "HarmonicCoxPH low-risk C", "DHA low-risk log-rate error"]
    table = pd.DataFrame(rows, columns=names).set_index(["gamma", "seed"])
    print(table.groupby("gamma").mean().round(3).to_string())
    print((table.loc[10] - table.loc[1]).agg(["min", "max"]).round(3).to_string())


class ByCause(tt.practical.MLPVanilla):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return super().forward(x).view(len(x), 2, -1)


def deep_hit(X: pd.DataFrame, y: pd.DataFrame, new: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    torch.manual_seed(0)
    encoder = TableEncoder(dtype="float32").fit(X)
    x, durations, causes = encoder.transform(X), y.duration.to_numpy("float32"), y.event.to_numpy()
    labels = DeepHitSingle.label_transform(20, "quantiles")
    bins, observed = labels.fit_transform(durations, (causes > 0).astype("float32"))
    data = tt.tuplefy(x, (bins, causes * observed.astype("int64")))
    train, val = train_test_split(np.arange(len(x)), test_size=1 / 8, random_state=0)
    net = ByCause(x.shape[1], out_features=2 * labels.out_features, **peers.NET)
    model = DeepHit(net, tt.optim.Adam(0.005))
    peers.fit_until_stalled(model, data.iloc[train], data.iloc[val])
    cif = model.predict_cif(encoder.transform(new))
    return np.apply_along_axis(
        lambda curve: np.interp(times, labels.cuts, curve), 1, cif
    ).transpose(2, 0, 1)


def survival_boost(
    X: pd.DataFrame, y: pd.DataFrame, new: pd.DataFrame, times: np.ndarray
) -> np.ndarray:
    from hazardous import SurvivalBoost

    encoder = TableEncoder().fit(X)
    model = SurvivalBoost(show_progressbar=False, random_state=0).fit(encoder.transform(X), y)
    return model.predict_cumulative_incidence(encoder.transform(new), times)[:, 1:]


def dha(X: pd.DataFrame, y: pd.DataFrame, new: pd.DataFrame, times: np.ndarray) -> np.ndarray:
    return (
        DHASurvivalAnalysis(n_causes=2, random_state=0)
        .fit(X, y)
        .predict_cumulative_incidence(new, times)
    )


def mgus2() -> None:
    """Progression against death: Brier score by cause, over five folds and three horizons."""
    df = read("mgus2")
    X = df[["age", "sex", "hgb", "creat", "mspike"]]
    y = pd.DataFrame({"duration": df.ptime, "event": np.where(df.pstat, 1, 2 * df.death)})
    grid, observed = cumulative_incidence_competing_risks(y.event.to_numpy(), y.duration.to_numpy())
    gaps = np.abs(dha(X, y, X, grid).mean(axis=0) - observed[1:])[:, grid <= 240].max(axis=1)
    print(f"Largest gap to Aalen-Johansen within 20 years, by cause: {gaps.round(4)}")
    times = y.duration[y.event > 0].quantile([0.25, 0.5, 0.75]).to_numpy()
    for model in (dha, deep_hit, survival_boost):
        rows = []
        for train, test in KFold(5, shuffle=True, random_state=0).split(X):
            cif, taken = timed(model, X.iloc[train], y.iloc[train], X.iloc[test], times)
            options = {"y_train": y.iloc[train], "times": times, "metrics": "brier"}
            scores = evaluation.score(cif, None, y.iloc[test], censoring="km", **options)
            rows.append([*scores.groupby("cause").value.mean(), taken])
        print(
            "{}: Brier {:.4f} and {:.4f}, {:.1f} s a fold".format(
                model.__name__, *np.mean(rows, axis=0)
            )
        )


def pbcseq() -> None:
    """Held-out log-likelihood a patient. A visit's labs hold only from that visit to the next."""
    df = read("pbcseq").sort_values(["id", "day"])
    following = df.groupby("id").day.shift(-1)
    y = pd.DataFrame(
        {
            "entry": df.day,
            "duration": following.fillna(df.futime),
            "event": following.isna() & (df.status == 2),
        }
    )
    visits = df.drop(columns=["id", "futime", "status", "day"])
    # A gap takes the patient's last earlier value, and never a later one.
    updated = visits.groupby(df.id).ffill()
    baseline = visits.groupby(df.id).transform("first", skipna=False)
    totals = {}
    for name, X in (("baseline labs", baseline), ("updated labs", updated)):
        values = pd.Series(0.0, df.index)
        for train, test in GroupKFold(5, shuffle=True, random_state=0).split(X, groups=df.id):
            model = DHASurvivalAnalysis(random_state=0).fit(
                X.iloc[train], y.iloc[train], groups=df.id.iloc[train]
            )
            values.iloc[test] = model.log_likelihood(X.iloc[test], y.iloc[test])
        totals[name] = values.groupby(df.id).sum()
        print(f"{name}: {totals[name].mean():.3f}")
    gain = totals["updated labs"] - totals["baseline labs"]
    print(f"gain {gain.mean():.3f}, standard error {gain.sem():.3f}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    run_parts(simulations, reweighting, mgus2, pbcseq)
