"""The fits and predictions of `interfaces.py`."""

import pickle
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import peers
import polars as pl
import torch
import torchtuples as tt
from interfaces_cases import TIMES, Case, Cases, Cohort, rendered
from lifelines import CoxPHFitter, WeibullAFTFitter
from lifelines.statistics import proportional_hazard_test
from pycox.models import DeepHit, DeepHitSingle
from sklearn.model_selection import train_test_split
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv.linear_model import CoxPHSurvivalAnalysis

import pycox_dha as ours
from pycox_dha.nets import TwoTowerNet

DISCOUNT = 0.1 / 365


def storing(model: Any, peer: Any, folder: Path, net: Any = None) -> Cases:
    """The peers have no format of their own that holds a whole model, so they are pickled.

    Only the first save counts, since a model may have put off some work until then.
    """
    path, other = folder / "model.dha", folder / "model.pickle"
    dump = peer and (lambda: other.write_bytes(pickle.dumps(peer)))
    yield Case("Save", partial(ours.save, model, path), "pickle", dump, once=True)
    load = peer and (lambda: pickle.loads(other.read_bytes()))
    yield Case("Load", partial(ours.load, path, net), "pickle", load)


def through_pycox(cohort: Cohort, dha: bool) -> Cases:
    """DHA against PCHazard, and HarmonicCoxPH against DeepSurv on the same net."""
    x, y = cohort.X.to_numpy("float32"), cohort.y
    peer, few = peers.PCHazard() if dha else peers.DeepSurv(), x[cohort.few]
    tower = partial(tt.practical.MLPVanilla, x.shape[1], out_features=1, **peers.NET)
    model = ours.DHA(TwoTowerNet(x.shape[1])) if dha else ours.HarmonicCoxPH(tower())
    name = type(peer).__name__
    fit = partial(model.fit, x, y, verbose=False)
    yield Case("Fit", fit, name, partial(peer.fit_matrix, x, y), once=True)

    def in_batches(rows: np.ndarray) -> None:
        for start in range(0, len(rows), 2000):
            peer.survival(rows[start : start + 2000], TIMES)

    for operation, rows in (("One row", x[:1]), ("Three horizons", x)):
        theirs = partial(in_batches, rows) if dha or len(rows) * cohort.n_times < 5e8 else None
        yield Case(operation, partial(model.predict_surv_df, rows, times=TIMES), name, theirs)
    curves = partial(model.predict_surv_df, few, times=peer.curves(x[:1]).index)
    yield Case("Whole curves", curves, name, partial(peer.curves, few))
    if dha:
        hazard = partial(model.predict_hazard, few, peer.model_.duration_index[1:])
        yield Case("Hazards", hazard, name, partial(peer.model_.predict_hazard, few))
        yield Case("Medians", partial(model.predict_median, few))
        yield Case("Restricted means", partial(model.predict_restricted_mean, few))
        yield Case("Log-likelihood", partial(model.log_likelihood, few, y[cohort.few]))
    peer.model_.callbacks = peer.model_.batch_loss = peer.model_.batch_metrics = None
    yield from storing(model, peer.model_, cohort.folder, None if dha else tower())


def through_lifelines(cohort: Cohort) -> Cases:
    df, few = cohort.df, cohort.df[cohort.few]
    both = model, peer = ours.HarmonicCoxFitter(), CoxPHFitter()

    def call(operation: str, method: str, *args: Any) -> Case:
        mine, theirs = (partial(getattr(each, method), *args) for each in both)
        return Case(operation, mine, "lifelines", theirs)

    def fit(fitter: Any, rows: pd.DataFrame = df, **options: str) -> None:
        # Our baseline waits for the first curve.
        fitter.fit(rows, "duration", "event", **options).predict_survival_function(df[:1], TIMES)

    yield Case("Fit and first curve", partial(fit, model), "lifelines", partial(fit, peer), True)
    yield call("One row", "predict_survival_function", df[:1], TIMES)
    yield call("Three horizons", "predict_survival_function", df, TIMES)
    yield call("Whole curves", "predict_survival_function", few)
    yield call("Medians", "predict_median", few)
    yield call("Restricted means", "predict_expectation", few)
    yield call("Harrell's C", "score", df, "concordance_index")
    yield from intervals(model, cohort)
    yield from storing(model, peer, cohort.folder)
    yield Case(
        "Table of hazard ratios", model.hazard_ratio_table, "lifelines", lambda: peer.summary
    )
    forest = rendered(partial(ours.plotting.plot_forest, model))
    yield Case("Forest plot", forest, "lifelines, with no text", rendered(peer.plot))
    yield Case("Wald test", partial(model.wald_test, ["x0", "x1"]))
    theirs = partial(proportional_hazard_test, peer, df, "km") if len(df) <= 10_000 else None
    mine = partial(model.proportional_hazard_test, df)
    yield Case("Test of proportional hazards", mine, "lifelines", theirs)
    if model.gamma_ == 1:  # The events are too few for "auto" to reweight.
        model = ours.HarmonicCoxFitter(gamma=2).fit(df, "duration", "event")
    yield Case("Reweighting test", partial(model.reweighting_test, df))
    yield Case("Gamma path", partial(model.gamma_path, df))
    counted = df.assign(n=cohort.rng.integers(1, 4, len(df)))
    mine = partial(fit, ours.HarmonicCoxFitter(), counted, frequency_col="n")
    theirs = partial(fit, CoxPHFitter(), counted, weights_col="n")
    feasible = cohort.n_times <= 10_000
    yield Case("Fit to counts", mine, "lifelines", theirs if feasible else None, once=True)


def intervals(model: Any, cohort: Cohort) -> Cases:
    yield Case(
        "Three horizons with intervals", partial(model.predict_risk_interval, cohort.X, TIMES)
    )
    mean = partial(model.predict_restricted_mean_interval, cohort.X[cohort.few], TIMES[-1])
    yield Case("Restricted means with intervals", mean)


def through_sklearn(cohort: Cohort, dha: bool) -> Cases:
    """DHA against the forest, and the linear model against scikit-survival's Cox."""
    X, y, few = cohort.X, cohort.y, cohort.X[cohort.few]
    model = ours.DHASurvivalAnalysis(random_state=0) if dha else ours.HarmonicCoxSurvivalAnalysis()
    final = peers.Forest().build() if dha else CoxPHSurvivalAnalysis(alpha=0.01)
    name = "Random survival forest" if dha else "scikit-survival"
    peer = None if dha and len(X) > 500 else make_pipeline(StandardScaler(), final)

    def call(
        operation: str, method: str, *args: Any, quadratic: bool = False, **options: Any
    ) -> Case:
        shared = {key: value for key, value in options.items() if key != "times"}
        is_run = peer is not None and not (quadratic and len(X) > 10_000)
        theirs = partial(getattr(peer, method), *args, **shared) if is_run else None
        mine = partial(getattr(model, method), *args, **options)
        return Case(operation, mine, name, theirs, once=method == "fit")

    at_horizons = {"times": TIMES, "return_array": True}
    yield call("Fit", "fit", X, y)
    yield call("Risk scores", "predict", X)
    yield call("One row", "predict_survival_function", X[:1], **at_horizons)
    yield call("Three horizons", "predict_survival_function", X, quadratic=True, **at_horizons)
    yield call("Whole curves", "predict_survival_function", few)
    yield call("Harrell's C", "score", X, y, quadratic=True)
    yield from intervals(model, cohort)
    tenure = cohort.rng.uniform(0, 300, len(few))
    options = {"conditional_after": tenure, "discount": DISCOUNT}
    yield Case("Discounted means", partial(model.predict_restricted_mean, few, 365, **options))
    yield from storing(model, peer, cohort.folder)
    if dha:
        mine, theirs = (partial(model.predict_risk, rows, 365) for rows in (pl.from_pandas(X), X))
        yield Case("Risks from polars", mine, "Ours, from pandas", theirs)
        yield from other_outcomes(cohort)


def other_outcomes(cohort: Cohort) -> Cases:
    X, durations, events = cohort.X, cohort.y["time"], cohort.y["event"]
    lower = np.where(events, np.ceil(durations / 90 - 1) * 90, durations)  # quarterly visits
    bounds = pd.DataFrame({"lower": lower, "upper": np.where(events, lower + 90, np.inf)})
    table = X.join(bounds.clip(lower=1e-6))
    weibull = partial(WeibullAFTFitter().fit_interval_censoring, table, "lower", "upper")
    mine = partial(ours.DHASurvivalAnalysis(random_state=0).fit, X, bounds)
    yield Case("Fit to visit intervals", mine, "lifelines' Weibull", weibull, once=True)

    causes = events * (1 + (X["x1"] + cohort.rng.normal(size=len(X)) > 0))
    y = pd.DataFrame({"event": causes, "duration": durations})
    model = ours.DHASurvivalAnalysis(n_causes=2, random_state=0)
    peer, x = CompetingDeepHit(), X.to_numpy("float32")
    fit = partial(peer.fit, x[:10_000], durations[:10_000], causes.to_numpy()[:10_000])
    theirs = fit if len(X) <= 10_000 else None
    yield Case("Fit to two causes", partial(model.fit, X, y), "DeepHit", theirs, once=True)
    if theirs is None:  # What it predicts costs the same, however few rows it was fitted to.
        fit()
    mine = partial(model.predict_cumulative_incidence, X, times=TIMES)
    theirs = partial(peer.incidences, x, TIMES)
    yield Case("Incidences at three horizons", mine, "DeepHit", theirs)


class CompetingDeepHit:
    """DeepHit for two causes, on 20 bins, with the net and the stopping of the other peers."""

    def fit(self, x: np.ndarray, durations: np.ndarray, causes: np.ndarray) -> None:
        torch.manual_seed(0)
        labels = DeepHitSingle.label_transform(20, "quantiles")
        bins, seen = labels.fit_transform(durations, (causes > 0).astype("float32"))
        data = tt.tuplefy(x, (bins, causes * seen.astype("int64")))
        train, val = train_test_split(np.arange(len(x)), test_size=1 / 8, random_state=0)
        net = tt.practical.MLPVanilla(x.shape[1], out_features=2 * labels.out_features, **peers.NET)
        net = torch.nn.Sequential(net, torch.nn.Unflatten(1, (2, -1)))
        self.model = DeepHit(net, tt.optim.Adam(0.005), duration_index=labels.cuts)
        peers.fit_until_stalled(self.model, data.iloc[train], data.iloc[val])

    def incidences(self, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        steps = np.searchsorted(self.model.duration_index, times, "right") - 1
        return self.model.predict_cif(x)[:, steps]


def landmarks(cohort: Cohort) -> Cases:
    """Take the rows as visits, five to a subject."""
    subjects = np.arange(cohort.n_rows) // 5
    stops = pd.Series(cohort.y["time"] / 5).groupby(subjects).cumsum()
    ends = cohort.y["event"] & (np.arange(cohort.n_rows) % 5 == 4)
    entry = stops.groupby(subjects).shift(fill_value=0)
    y = pd.DataFrame({"entry": entry, "duration": stops, "event": ends})
    table = partial(ours.landmark_table, cohort.X, y, subjects, [0, 60, 120], window=365)
    yield Case("Three landmarks", table)


INTERFACES = {
    "DHA": partial(through_pycox, dha=True),
    "HarmonicCoxPH": partial(through_pycox, dha=False),
    "HarmonicCoxFitter": through_lifelines,
    "DHASurvivalAnalysis": partial(through_sklearn, dha=True),
    "HarmonicCoxSurvivalAnalysis": partial(through_sklearn, dha=False),
    "landmark_table": landmarks,
}
