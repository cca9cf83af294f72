"""Scores of censored, competing, delayed, weighted and conditional outcomes, against the truth."""

import lifelines
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import sparse
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from pycox_dha import DHASurvivalAnalysis, HarmonicCoxFitter, HarmonicCoxSurvivalAnalysis
from pycox_dha._scoring._predictions import Predictions
from pycox_dha.evaluation import calibration, compare, compare_risk_groups, score, summarize

SCORES = {"times": 3, "metrics": ["uno_c", "brier", "auc", "ipa", "integrated_brier"]}
QUICK = {"cv": 2, "n_repeats": 1, "verbose": False}


class Known:
    """Constant hazards, the first of which follows one column. For "a" they are the true ones."""

    def __init__(self, n_causes=1, column="a"):
        self.n_causes, self.column = n_causes, column

    def rates(self, X):
        both = [0.2 * np.exp(0.8 * X[self.column]), 0.1 * np.exp(0.6 * X["c"])]
        return np.transpose(both[: self.n_causes])

    def predict_cumulative_incidence(self, X, times):
        rates = self.rates(X)
        total = rates.sum(axis=1, keepdims=True)
        return (rates / total)[..., None] * -np.expm1(-total * times)[:, None]

    def predict_survival_function(self, X, times):
        return 1 - self.predict_cumulative_incidence(X, times)[:, 0]


def draw(n, n_causes=1, entry=False, slope=0.0):
    """Return X, and y as seen and whole. The log hazard of censoring rises with "a" by `slope`."""
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(n, 3)), columns=[*"abc"])
    X["b"] = 0.6 * X["a"] + 0.8 * X["b"]
    latent = rng.exponential(1 / Known(n_causes).rates(X))
    whole = pd.DataFrame({"duration": latent.min(axis=1), "event": latent.argmin(axis=1) + 1})
    late = (rng.uniform(-1, 2, n) + 0.4 * X["a"].clip(-1, 1)).clip(0) * entry
    y = seen(whole, late + rng.exponential(7 * np.exp(-slope * X["a"])))
    entered = whole["duration"] > late
    return X[entered], (y.assign(entry=late) if entry else y)[entered], whole


def seen(whole, ends):
    happened = whole["duration"] <= ends
    return pd.DataFrame(
        {"duration": np.minimum(whole["duration"], ends), "event": whole["event"] * happened}
    )


def assert_near(table, expected, atol):
    np.testing.assert_allclose(table["value"], expected["value"], atol=atol, equal_nan=False)


@pytest.mark.parametrize(("n_causes", "entry"), [(1, False), (2, False), (1, True)])
def test_censoring_and_entry_by_risk_leave_the_scores_of_everyone(n_causes, entry):
    X, y, whole = draw(40_000, n_causes, entry, slope=0.7)
    expected = score(Known(n_causes), draw(40_000)[0], whole, censoring="km", **SCORES)
    table = score(Known(n_causes), X, y, **SCORES)
    assert_near(table, expected, 0.007)
    assert "'a'" in table.attrs["censoring"]
    plain = score(Known(n_causes), X, y, censoring="km", times=3, metrics=SCORES["metrics"][:4])
    assert (plain["value"] - expected["value"]).abs().max() > 0.015
    groups = calibration(Known(n_causes), X, y, 3, n_groups=3)
    np.testing.assert_allclose(groups["observed"], groups["predicted"], atol=0.02)


def test_with_no_sign_of_predictors_the_weights_are_kaplan_meiers():
    X, y, _ = draw(2000)
    pd.testing.assert_frame_equal(score(Known(), X, y), score(Known(), X, y, censoring="km"))


@pytest.mark.parametrize("form", ["year", "text", "date", "known"])
def test_rows_that_could_never_be_followed_are_left_out_and_counted(form):
    X, _, whole = draw(6000)
    ends = 3.2 - X["b"].clip(-2.5, 2.5)
    ends = ends if form in ("date", "known") else np.ceil(ends)
    columns = {
        "year": 2030 - ends,
        "text": ends.map("cohort {:.0f}".format),
        "date": pd.Timestamp("2030") - pd.to_timedelta(ends * 365, "D"),
    }
    rows = X.assign(b=columns.get(form, 0))
    table = score(
        Known(), rows, seen(whole, ends), censoring=ends if form == "known" else "auto", **SCORES
    )
    followed = ends >= 3
    assert_near(table, score(Known(), X[followed], whole[followed], **SCORES), 0.004)
    np.testing.assert_allclose(
        table[["n", "excluded"]],
        [[followed.sum(), (~followed).sum()]] * 5,
        atol=20 * (form == "date"),
    )


def test_heavy_dropout_of_frail_rows_leaves_nobody_out():
    X, _, whole = draw(30_000)
    y = seen(whole, np.random.default_rng(1).exponential(3 * np.exp(-X["a"])))
    table = score(Known(), X, y, **SCORES)
    assert not table["excluded"].any()
    assert_near(table, score(Known(), X, whole, **SCORES), 0.025)


def test_a_cohort_censored_at_five_is_scored_at_five():
    X, _, whole = draw(1000)
    y = seen(whole, 5)
    options = SCORES | {"times": 5}
    pd.testing.assert_frame_equal(
        score(Known(), X, y, **options), score(Known(), X, whole, **options)
    )
    pd.testing.assert_frame_equal(calibration(Known(), X, y, 5), calibration(Known(), X, whole, 5))
    folds = compare({"Cox": HarmonicCoxFitter()}, X, y, times=5, metrics="auc", **QUICK)
    assert folds.query("metric == 'auc'")["value"].between(0.7, 0.85).all()


def test_no_form_of_the_outcome_reaches_the_censoring_model():
    X, y, _ = draw(3000, slope=0.7)
    rng, died = np.random.default_rng(1), y["event"] > 0
    start = pd.Timestamp("2020") + pd.to_timedelta(rng.uniform(0, 3000, 3000), "D")
    leaks = y.assign(
        months=(y["duration"] * 12).round(),
        status=np.where(died, "dead", "alive"),
        chapter=pd.Series(rng.choice([*"xyz"], 3000)).where(died),
        death_date=start.where(died),
        relapsed=died & (rng.random(3000) < 0.7),
        other_time=y["duration"] + died * (rng.random(3000) < 0.8) * rng.exponential(3, 3000),
        sorted_id=(y["event"] + rng.random(3000)).rank(),
        name=[f"person {i}" for i in X.index],
        notes=[[i] for i in X.index],
    )
    expected = score(Known(), X, y, **SCORES)
    for extra in [
        leaks,
        {"start": start, "end": start + pd.to_timedelta(y["duration"] * 365, "D")},
    ]:
        table = score(Known(), X.assign(**extra), y, **SCORES)
        assert table.attrs["censoring"].startswith("An additive model of 'a'. Left out")
        assert_near(table, expected, 1e-9)


@pytest.mark.parametrize("form", ["tuple", "images", "wide", "sparse"])
def test_any_kind_of_covariates_gives_weights(form):
    X, y, _ = draw(3000, slope=1)
    a, noise = X["a"].to_numpy()[:, None], np.random.default_rng(1).normal(size=(3000, 600))
    rows = {
        "tuple": (noise[:, :3], torch.tensor(a)),
        "images": (0.2 * noise + a * (np.arange(600) < 9)).reshape(-1, 2, 15, 20),
        "wide": np.hstack([noise, a]),
        "sparse": sparse.csr_array(np.hstack([noise * (noise > 2.5), a])),
    }[form]
    survival = Known().predict_survival_function(X, [3])
    expected, table, plain = (
        score(survival, x, y, times=3, metrics="auc") for x in (X, rows, None)
    )
    assert_near(table, expected, 0.004)
    assert abs(plain["value"] - expected["value"]).item() > 0.012


def test_a_censoring_model_may_be_fitted_or_not():
    X, y, whole = draw(8000, slope=0.7)
    rows = X.join(y)
    fitted = lifelines.CoxPHFitter().fit(X.assign(t=y["duration"], c=1 - y["event"]), "t", "c")
    expected = score(Known(), X, whole, **SCORES)
    for model in (fitted, lifelines.CoxPHFitter(), HarmonicCoxSurvivalAnalysis(gamma=1)):
        assert_near(score(Known(), rows, y, censoring=model, **SCORES), expected, 0.012)


def test_no_row_takes_over_the_weights():
    X, y, _ = draw(400)
    curves = pd.DataFrame(np.ones((2, 400)), [0, 1])
    curves.iloc[1, y["duration"].argmax()] = 1e-9
    table, plain = (score(Known(), X, y, censoring=c, **SCORES) for c in (curves, "km"))
    assert_near(table, plain, 0.03)


def test_whole_sample_weights_give_the_values_of_repeated_rows():
    X, y, _ = draw(300)
    counts = np.random.default_rng(0).integers(0, 4, 300)
    rows, model = np.arange(300).repeat(counts), DHASurvivalAnalysis(layers="additive").fit(X, y)
    weighted, options = y.assign(weights=counts / 7), {"times": 3, "censoring": "km"}
    table = score(model, X, weighted, **options).query("metric != 'ici'")
    expected = score(model, X.iloc[rows], y.iloc[rows], **options).query("metric != 'ici'")
    np.testing.assert_allclose(*(t[["value", "lower", "upper"]] for t in (table, expected)), 1e-4)


def test_delayed_entry_gives_the_left_truncated_kaplan_meier():
    X, y, _ = draw(500, entry=True)
    km = lifelines.KaplanMeierFitter().fit(y["duration"], y["event"], entry=y["entry"])
    [row] = calibration(Known(), X, y, 3, n_groups=1, censoring="km").itertuples()
    expected = [km.predict(3), *km.confidence_interval_.loc[:3].iloc[-1]]
    np.testing.assert_allclose(
        1 - np.array([row.observed, row.upper, row.lower]), expected, atol=1e-3
    )


def test_on_an_age_scale_risks_are_given_survival_to_the_first_entries():
    X, y, _ = draw(20_000)
    aged = y.assign(duration=y["duration"] + 4, entry=4)  # The hazards have no memory.
    table = score(Known(), X, aged, times=7, metrics=["brier", "observed_expected"])
    assert_near(table, score(Known(), X, y, times=3, metrics=["brier", "observed_expected"]), 1e-9)
    assert table.attrs["censoring"].endswith("from time 4")


@pytest.mark.parametrize("kind", ["ours", "fitter", "lifelines", "weibull", "forest", "frame"])
def test_active_rows_are_scored_given_their_survival_so_far(kind):
    X, y, _ = draw(400)
    after, target = (
        np.random.default_rng(1).uniform(0, 3, 400),
        Surv.from_arrays(y["event"], y["duration"]),
    )
    fitters = {"fitter": HarmonicCoxFitter, "weibull": lifelines.WeibullAFTFitter}
    if kind in ("ours", "forest"):
        model = (
            RandomSurvivalForest(3, min_samples_leaf=40)
            if kind == "forest"
            else DHASurvivalAnalysis(layers="additive")
        )
        model.fit(X, target)
    else:
        model = fitters.get(kind, lifelines.CoxPHFitter)().fit(X.join(y), "duration", "event")
    model = model.predict_survival_function(X) if kind == "frame" else model
    active = np.flatnonzero(y["duration"] > after)
    curves = Predictions(model, X).at(np.append(after, after + 2))[0]
    survival = (curves[400:].diagonal() / curves[:400].diagonal())[active]
    left = y.assign(duration=y["duration"] - after).iloc[active]
    expected = score(survival, None, left, times=2)
    table = score(model, X, y, times=2, conditional_after=after)
    assert {"c_index", "integrated_brier"} < set(table["metric"])
    assert_near(table[table["metric"].isin(expected["metric"])], expected, 1e-4)
    assert set(table["n"]) == {len(active)}


def test_an_out_of_time_test_by_cause_reaches_the_end_of_its_window():
    X, _, whole = draw(20_000, 2)
    after = np.random.default_rng(1).uniform(0, 2, 20_000)
    options = {"times": 0.7, "metrics": ["auc", "observed_expected"], "conditional_after": after}
    table = score(Known(2), X, seen(whole, after + 0.7), **options)
    pd.testing.assert_frame_equal(table, score(Known(2), X, whole, **options))
    ratios = table.query("metric == 'observed_expected'")
    assert ((ratios["lower"] < 1) & (ratios["upper"] > 1)).all()


def test_landmark_rows_are_scored_at_their_window_with_subjects_as_units():
    X, y, _ = draw(6000, slope=0.7)
    parts = [
        (X.assign(landmark=s), seen(y.assign(duration=y["duration"] - s), 3)) for s in (0, 0.5, 1)
    ]
    X, y = (pd.concat(part) for part in zip(*parts, strict=True))
    X, y = X[y["duration"].to_numpy() > 0], y[y["duration"] > 0]
    options = {"times": 3, "metrics": "observed_expected"}
    [row], [naive] = (
        score(Known(), X, y, groups=g, **options).itertuples() for g in (X.index, None)
    )
    assert row.lower < 1 < row.upper
    assert row.upper - row.lower > 1.3 * (naive.upper - naive.lower)


def test_models_of_one_event_are_fitted_for_each_cause():
    X, y, _ = draw(1500, 2)
    models = {
        "a": lifelines.CoxPHFitter(),
        "b": CoxPHSurvivalAnalysis(),
        "c": HarmonicCoxFitter(gamma=1),
    }
    train, test = np.arange(1000), np.arange(1000, 1500)
    options = {"cv": [(train, test)], "verbose": False}
    table = compare(models, X, y, **SCORES, **options).dropna(subset="cause")
    truth = score(Known(2), X.iloc[test], y.iloc[test], **SCORES)
    for _, part in table.groupby("model"):
        assert_near(part, truth, 0.02)
        assert list(part["events"]) == list(truth["events"])
    by_risk = compare_risk_groups({"a": models["a"]}, X, y, n_groups=2, times=3, **options)
    assert set(by_risk["metric"]) == {"uno_c", "brier", "integrated_brier"}


@pytest.mark.parametrize("after", [None, 1.0])
def test_compare_trains_with_entry_and_weights(after):
    X, y, _ = draw(3000, entry=True)
    # Half of the censored rows are sampled, and count twice.
    kept = (y["event"] > 0) | (np.arange(len(y)) % 2 == 0)
    X, y = X[kept], y.assign(weights=2.0 - y["event"])[kept]
    models = {"lifelines": lifelines.WeibullAFTFitter(), "fitter": HarmonicCoxFitter(gamma=1)}
    models["estimator"] = HarmonicCoxSurvivalAnalysis(gamma=1)
    folds = compare(models, X, y, times=3, conditional_after=after, **QUICK)
    summary = summarize(folds).set_index("metric")
    np.testing.assert_allclose(summary.loc["observed_expected", "mean"], 1, atol=0.04)
    assert summary.loc["c_index", "mean"].min() > 0.66
    assert summary.loc["brier", "at_risk"].min() > 50
