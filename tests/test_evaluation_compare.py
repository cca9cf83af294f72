import lifelines
import numpy as np
import pandas as pd
import pytest
import torch
import torchtuples as tt
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.model_selection import GridSearchCV, GroupKFold, KFold
from sklearn.pipeline import Pipeline
from sksurv.ensemble import RandomSurvivalForest
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import brier_score, concordance_index_censored
from sksurv.svm import FastSurvivalSVM
from sksurv.util import Surv

from pycox_dha import (
    DHA,
    DHASurvivalAnalysis,
    ExtrapolationWarning,
    HarmonicCoxFitter,
    HarmonicCoxPH,
    HarmonicCoxSurvivalAnalysis,
    Target,
)
from pycox_dha._pycox import pycox
from pycox_dha.evaluation import compare, compare_risk_groups, score, summarize
from pycox_dha.nets import TwoTowerNet

QUICK = {"cv": 2, "n_repeats": 1, "verbose": False}
COUNTS = ["n", "events", "at_risk", "excluded"]
ONE_SPLIT = [(np.arange(200), np.arange(200, 300))]


def cohort(n=300, seed=0):
    """A raw table, with a gap, text, a category of one row, a constant and a duplicated index."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"a": rng.normal(size=n), "b": rng.normal(5e6, 1e3, n), "fixed": 1})
    X["site"] = ["rare", *rng.choice(["north", "south"], n - 1)]
    times, ends = rng.exponential(8 * np.exp(-X["a"])), rng.uniform(0, 25, n)
    X.loc[::9, "b"] = np.nan
    return X.set_axis(np.arange(n) // 2), Surv.from_arrays(times <= ends, np.minimum(times, ends))


class Known(BaseEstimator):
    """A third-party estimator that knows the hazard's form, and records what it is given."""

    calls: list = []  # noqa: RUF012

    def __init__(self, column="a", random_state=None):
        self.column, self.random_state = column, random_state

    def fit(self, X, y, groups=None):
        self.calls.append((X, y, groups, self.random_state))
        self.fitted_ = True
        return self

    def predict_survival_function(self, X, times, return_array=False):
        assert return_array
        return np.exp(-np.outer(np.exp(X[self.column]) / 8, times))

    def score(self, X, y):
        return 0.0


@pytest.fixture
def calls():
    Known.calls.clear()
    return Known.calls


def means(scores, metric):
    return scores[scores["metric"] == metric].groupby("model", sort=False)["value"].mean()


def linear_pycox(x, target):
    torch.manual_seed(0)
    model = pycox.models.CoxPH(torch.nn.Linear(x.shape[1], 1, bias=False), tt.optim.Adam(0.1))
    model.fit(x, target, epochs=40, verbose=False)
    return model


def test_every_kind_of_cox_model_agrees_on_a_raw_table():
    X, y = cohort()
    before, fitter = X.copy(), lifelines.CoxPHFitter(penalizer=0.01)
    models = {
        "scikit-survival": CoxPHSurvivalAnalysis(alpha=1.0),
        "search": GridSearchCV(CoxPHSurvivalAnalysis(), {"alpha": [1.0]}, cv=2),
        "lifelines": fitter,
        "fitter": HarmonicCoxFitter(gamma=1, penalizer=0.01),
        "estimator": HarmonicCoxSurvivalAnalysis(gamma=1, penalizer=0.01),
        "pycox": linear_pycox,
    }
    scores = compare(models, X, y, **QUICK)
    assert list(scores) == [
        "model",
        "fold",
        "metric",
        "time",
        "value",
        "n_train",
        "n_test",
        *COUNTS,
    ]
    assert scores["value"].notna().all()
    assert means(scores, "c_index").min() > 0.7
    for metric in ("uno_c", "brier", "auc", "integrated_brier", "c_index", "antolini_c"):
        assert np.ptp(means(scores, metric)) < 0.01, metric
    assert (means(scores, "fit_seconds") > 0).all()
    pd.testing.assert_frame_equal(X, before)
    assert not hasattr(fitter, "params_")


def test_a_fitters_strata_stay_as_they_are():
    X, y = cohort()
    X = X[["a", "site"]].replace("rare", "north").reset_index(drop=True)
    rows, split = X.assign(time=y["time"], event=y["event"]), (np.arange(200), np.arange(200, 300))
    fitter = lifelines.CoxPHFitter(strata="site")
    scores = compare({"Cox": fitter}, X, y, cv=[split], times=3, metrics="brier", verbose=False)
    fitter.fit(rows[:200], "time", "event")
    expected = score(fitter, X[200:], y[200:], times=3, metrics="brier")
    assert scores["value"][0] == pytest.approx(expected["value"][0])


def test_folds_are_shared_repeated_seeded_and_scored_with_their_own_censoring(calls, capsys):
    X, y = cohort()
    X = X.reset_index(drop=True)
    scores = compare({"one": Known(), "two": Known(random_state=9)}, X, y, times=3, random_state=4)
    assert "20/20" in capsys.readouterr().err
    trains = [tuple(call[0].index) for call in calls]
    assert trains[::2] == trains[1::2]
    assert len(set(trains)) == 10
    assert [call[3] for call in calls[:2]] == [4, 9]
    assert np.ptp([call[1]["event"].sum() for call in calls]) <= 1
    test = X.index.difference(trains[0])
    surv = Known().predict_survival_function(X.loc[test], [3], True)
    expected = brier_score(y[test], y[test], surv, 3)[1]
    assert scores.query("metric == 'brier'")["value"].iloc[0] == pytest.approx(expected.item())


@pytest.mark.filterwarnings("ignore:Column .a. lies outside its training range")
def test_preprocessing_sees_only_the_training_rows():
    X, y = cohort()
    seen = []

    def fit(x, target):
        seen.append(x)
        return linear_pycox(x, target)

    split = [(np.arange(1, 200), np.arange(200, 300))]
    for shift in (0, 50):
        moved = X.assign(a=X["a"] + shift * (np.arange(300) >= 200) / 10)
        compare({"net": fit}, moved, y, cv=split, verbose=False)
    np.testing.assert_allclose(*seen, atol=1e-6)
    assert seen[0].dtype == np.float32


def test_processes_and_reruns_give_the_same_scores():
    X, y = cohort()
    models = {"forest": RandomSurvivalForest(3, min_samples_leaf=20)}
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    serial, parallel = (compare(models, X, y, n_jobs=n, **QUICK) for n in (1, 2))
    scored = ~serial["metric"].str.endswith("seconds")
    pd.testing.assert_frame_equal(serial[scored], parallel[scored])
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_a_subject_is_never_split(calls):
    X, y = cohort()
    search = GridSearchCV(Pipeline([("model", Known())]), {}, cv=GroupKFold(2))
    models = {"plain": Known(), "pipeline": Pipeline([("model", Known())]), "search": search}
    compare(models, X, y, groups=X.index.astype(str), **QUICK)
    assert len(calls) == 10
    for rows, _, groups, _ in calls:
        assert set(rows.index.value_counts()) == {2}
        np.testing.assert_array_equal(groups, rows.index)
    with pytest.raises(ValueError, match="subject in both"):
        compare(models, X, y, groups=X.index, cv=KFold(2, shuffle=True, random_state=0))


def test_rare_events_and_few_distinct_times_are_scored_in_every_fold():
    X, y = cohort(500)
    rare = y["event"] & (np.arange(500) % 32 == 0)
    for outcome in [(y["time"], rare), (np.ceil(y["time"]).clip(max=3), y["event"])]:
        scores = compare(
            {"known": Known()}, X, outcome, verbose=False, metrics=["brier", "c_index"]
        )
        assert scores["value"].notna().all()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: {"models": [Known()]}, "dict of names"),
        (lambda X, y: {"models": {"a": Known(), "b": Known}}, "'b' must be an estimator"),
        (lambda X, y: {"models": {"a": DHA(TwoTowerNet(2))}}, "each fold needs afresh"),
        (lambda X, y: {"models": {"a": Known(), "b": FastSurvivalSVM()}}, "no survival curves"),
        (lambda X, y: {"models": {"a": lambda x, target: None}}, "must return the trained"),
        (lambda X, y: {"X": X.assign(t=y["time"], e=y["event"])}, "'t' of X equals the durations"),
        (lambda X, y: {"X": X[1:]}, "covariates have 299"),
        (lambda X, y: {"y": (y["time"], y["event"] + 1)}, "subtract 1.*competing risks"),
        (lambda X, y: {"metrics": "log_likelihood"}, "no `log_likelihood`"),
        (
            lambda X, y: {
                "y": (y["time"], y["event"], y["time"] / 2),
                "models": {"a": CoxPHSurvivalAnalysis()},
            },
            "with delayed entry",
        ),
        (lambda X, y: {"y": (y["time"], y["event"], y["time"] / 2), "groups": X.index}, "overlap"),
        (lambda X, y: {"times": y["time"].max() - 1e-6}, "give earlier times"),
        (lambda X, y: {"cv": 1}, "cv must be"),
        (lambda X, y: {"cv": []}, "no splits"),
    ],
)
def test_bad_input_is_refused_before_training(change, message, calls):
    X, y = cohort()
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**{"models": {"a": Known()}, "X": X, "y": y} | QUICK | change(X, y))
    assert not calls


def test_the_corrected_t_test_in_closed_form():
    # The differences 1, 2, 3, 6 have mean 3 and variance 14/3, and 1/4 + 25/75 is 7/12.
    scores = pd.DataFrame({
        "model": np.repeat(["a", "b", "same"], 5), "fold": [*range(5)] * 3,
        "metric": "calibration_slope",
        "time": np.nan, "value": [5, 7, 5, 7, np.nan, 6, 9, 8, 13, np.nan, 5, 7, 5, 7, np.nan],
        "n_train": 75, "n_test": 25,
    })  # fmt: skip
    a, b, same = summarize(scores.sample(frac=1, random_state=0), "a").sort_values("model").iloc
    t = 3 / np.sqrt(14 / 3 * 7 / 12)
    angle = np.arctan(t / np.sqrt(3))  # Student's distribution with 3 degrees of freedom
    p_value = 1 - 2 / np.pi * (angle + np.sin(angle) * np.cos(angle))
    assert [b["difference"], b["t"], b["p_value"]] == pytest.approx([3, t, p_value])
    assert [a["mean"], a["std"], a["n_folds"]] == pytest.approx([6, np.sqrt(4 / 3), 4])
    assert a["upper"] == pytest.approx(6 + stats.t.ppf(0.975, 3) * np.sqrt(4 / 3 * 7 / 12))
    reach = stats.t.ppf(0.975, 3) * 3 / t
    assert [b["difference_lower"], b["difference_upper"]] == pytest.approx([3 - reach, 3 + reach])
    assert np.isnan(a["p_value"])
    assert same["p_value"] == pytest.approx(1)
    with pytest.raises(ValueError, match="reference must be one of 'a', 'b', 'same'"):
        summarize(scores, "c")
    with pytest.raises(ValueError, match="repeats a model and fold"):
        summarize(pd.concat([scores, scores]))


def test_a_named_model_sets_the_same_risk_groups_for_all():
    X, y = cohort(400)
    X = X.assign(noisy=X["a"] + np.random.default_rng(1).normal(size=400))
    models, test = {"true": Known(), "noisy": Known("noisy")}, np.arange(200, 400)
    options = {"cv": [(np.arange(200), test)], "n_groups": 4, "times": 3, "verbose": False}
    scores = compare_risk_groups(models, X, y, group_by="noisy", **options)
    scores = scores.set_index(["model", "metric", "risk_group"])["value"]
    lowest = test[np.argsort(X["noisy"].to_numpy()[test])[:50]]
    for name, model in models.items():
        risk = X[model.column].iloc[lowest]
        expected = concordance_index_censored(y["event"][lowest], y["time"][lowest], risk)[0]
        assert scores[name, "c_index", "0-25%"] == pytest.approx(expected)
        alone = score(model, X.iloc[lowest], y[lowest], times=3, metrics="brier")
        assert scores[name, "brier", "0-25%"] == pytest.approx(alone["value"].item(), rel=1e-5)
    with pytest.raises(ValueError, match="group_by must be"):
        compare_risk_groups(models, X, y, group_by="other", **options)


def test_boosted_risk_groups_follow_the_risk_and_favour_neither_model():
    X, y = cohort(3000)
    noise = np.random.default_rng(1).normal(0, 0.7, (2, 3000))
    X = X.assign(left=X["a"] + noise[0], right=X["a"] + noise[1])
    models = {"left": Known("left"), "right": Known("right")}
    gaps = {}
    for group_by in (None, "left"):
        scores = compare_risk_groups(models, X, y, group_by=group_by, n_groups=5, times=1, **QUICK)
        summary = summarize(scores).query("model == 'right' and risk_group != 'all'")
        gaps[group_by] = summary.query("metric == 'c_index'")["difference"].mean()
        assert summary.query("metric == 'brier'")["mean"].is_monotonic_increasing
    assert abs(gaps[None]) < 0.02 < 0.05 < gaps["left"]


def test_our_neural_models_are_read_at_the_exact_times():
    X, y = cohort()
    x, target, times = X[["a"]].to_numpy("float32"), (y["time"], y["event"]), [1.0, 4.0]
    early = y["time"] < 15
    torch.manual_seed(0)
    for model in (DHA(TwoTowerNet(1), random_state=0), HarmonicCoxPH(torch.nn.Linear(1, 1))):
        model.fit(x[early], (y["time"][early], y["event"][early]), epochs=3, verbose=False)
        table = score(model, x, target, times=times)
        surv = model.predict_surv_df(x, times=times).to_numpy().T
        expected = brier_score(y, y, surv, times)[1]
        np.testing.assert_allclose(table.query("metric == 'brier'")["value"], expected, rtol=1e-5)
        assert ("log_likelihood" in set(table["metric"])) == isinstance(model, DHA)
        with pytest.warns(ExtrapolationWarning):
            score(model, x, target, times=17)


def test_competing_risks_through_both_dha_interfaces():
    X, y = cohort()
    y = pd.DataFrame({"duration": y["time"], "event": y["event"] * (1 + (X["site"] == "north"))})

    def fit(x, target):
        model = DHA(TwoTowerNet(x.shape[1]), n_causes=2, random_state=0)
        model.fit(x, target, epochs=40, verbose=False)
        return model

    models = {"net": fit, "raw": DHASurvivalAnalysis(n_causes=2)}
    summary = summarize(compare(models, X, y, cv=ONE_SPLIT, verbose=False))
    brier = summary.query("metric == 'integrated_brier'")
    assert list(brier["cause"]) == [1, 2, 1, 2]
    assert brier["mean"].max() < 0.11  # swapped causes score about 0.25
    rate = np.exp(X["a"]) / 8  # The site tells the cause, which so adds nothing to the likelihood.
    truth = ((y["event"] > 0) * np.log(rate) - rate * y["duration"])[200:].mean()
    likelihoods = summary.query("metric == 'log_likelihood'")["mean"]
    np.testing.assert_allclose(likelihoods, [truth] * 2, atol=0.25)


def test_start_stop_rows_are_compared_by_likelihood_a_subject():
    X, y = cohort()
    half, rows = y["time"] / 2, np.tile(np.arange(300), 2)
    split = Target(np.r_[half, y["time"]], np.r_[0 * half, y["event"]], np.r_[0 * half, half])
    options = {"groups": rows, "cv": [(rows < 200, rows >= 200)], "verbose": False}
    scores = compare({"DHA": DHASurvivalAnalysis()}, X.iloc[rows], split, **options)
    assert {m for m in scores["metric"] if "seconds" not in m} == {"log_likelihood"}
    rate = np.exp(X["a"].to_numpy()) / 8
    truth = np.mean((y["event"] * np.log(rate) - rate * y["time"])[200:])
    assert means(scores, "log_likelihood").item() == pytest.approx(truth, abs=0.15)


@pytest.mark.parametrize("kind", [lifelines.CoxPHFitter, HarmonicCoxFitter])
@pytest.mark.parametrize(
    ("penalizer", "options"),
    [
        (0, {"formula": "site * np.abs(a)"}),
        (0, {"strata": ["site"]}),
        (np.array([0.0, 50.0]), {}),
    ],
)
def test_a_fitter_is_compared_as_the_model_that_it_is(kind, penalizer, options):
    X, y = cohort()
    X = X[["site", "a"]].assign(site=(X["site"] == "north") * 1).reset_index(drop=True)
    rows = X.assign(time=y["time"], event=y["event"])
    fitter = kind(penalizer=penalizer).fit(rows[:200], "time", "event", **options)
    scores = compare({"Cox": fitter}, X, y, cv=ONE_SPLIT, times=3, metrics="brier", verbose=False)
    expected = score(fitter, X[200:], y[200:], times=3, metrics="brier")
    assert scores["value"][0] == pytest.approx(expected["value"][0])


@pytest.mark.parametrize("run", [compare, compare_risk_groups])
@pytest.mark.parametrize(("strata", "action"), [("site", "scoring"), ("absent", "fitting")])
def test_a_failure_names_its_model_and_fold(run, strata, action):
    X, y = cohort()
    models = {"sound": HarmonicCoxFitter(), "split": HarmonicCoxFitter(strata=strata)}
    cv = [ONE_SPLIT[0][::-1]]  # The rare site is among the test rows only.
    with pytest.raises((ValueError, KeyError), match=f"{action} model 'split' on fold 0"):
        run(models, X[["a", "site"]], y, cv=cv, verbose=False)


def test_a_formula_that_cannot_be_repeated_is_refused():
    X, y = cohort()
    X = X[["a"]].reset_index(drop=True)
    rows = X.assign(time=y["time"], event=y["event"])
    fitter = lifelines.WeibullAFTFitter().fit(rows, "time", "event")
    assert compare({"AFT": fitter}, X, y, metrics="c_index", **QUICK)["value"][0] > 0.65
    with pytest.raises(ValueError, match="'AFT' was fitted with a formula"):
        compare({"AFT": fitter.fit(rows, "time", "event", formula="I(a**2)")}, X, y, **QUICK)
