import subprocess
import sys
import tracemalloc

import lifelines
import numpy as np
import pandas as pd
import pytest
import torch
import torchtuples as tt
from lifelines import CoxPHFitter
from lifelines.datasets import load_gbsg2
from pycox_scores import uncompiled_evaluator
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sksurv import metrics as host
from sksurv.ensemble import GradientBoostingSurvivalAnalysis, RandomSurvivalForest
from sksurv.linear_model import CoxnetSurvivalAnalysis, CoxPHSurvivalAnalysis
from sksurv.nonparametric import cumulative_incidence_competing_risks
from sksurv.svm import FastSurvivalSVM
from sksurv.util import Surv

from pycox_dha import EvalSurv, ExtrapolationWarning, Target
from pycox_dha._pycox import pycox
from pycox_dha.evaluation import calibration, score

CALIBRATION = ["observed_expected", "calibration_slope", "ici"]
TIMES = np.array([2.0, 4.0, 7.0])


class Truth:
    """The model that `cohort` draws from: exponential times at rate exp(a) / 8."""

    def fit(self, X, y):
        return self

    def predict_survival_function(self, X, times):
        return np.exp(-np.outer(np.exp(np.asarray(X)[:, 0]) / 8, times))

    def log_likelihood(self, X, y):
        rate = np.exp(np.asarray(X)[:, 0]) / 8
        return y.events * np.log(rate) - rate * (y.durations - (0 if y.entry is None else y.entry))


def cohort(n=300, seed=0, tied=False):
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 2)).round(1 if tied else 9), columns=["a", "b"])
    times, ends = rng.exponential(8 * np.exp(-X["a"])), rng.uniform(0, 25, n)
    if tied:
        times, ends = np.ceil(times), np.ceil(ends)
    return X, Surv.from_arrays(times <= ends, np.minimum(times, ends))


def competing(n=400, seed=0):
    """Return two causes' outcome, their true incidences at TIMES, and the uncensored outcome."""
    rng = np.random.default_rng(seed)
    rates = np.exp(rng.normal(size=(n, 2))) / 12
    latent, ends = rng.exponential(1 / rates), rng.uniform(0, 15, n)
    times, causes, total = latent.min(axis=1), latent.argmin(axis=1) + 1, rates.sum(axis=1)
    incidence = (rates / total[:, None])[..., None] * -np.expm1(-np.outer(total, TIMES))[:, None]
    y = pd.DataFrame({"duration": np.minimum(times, ends), "event": causes * (times <= ends)})
    return y, incidence, (times, causes)


def values(table, metric):
    return table.loc[table["metric"] == metric, "value"].to_numpy()


def steps_at(surv, times):
    """Read a time x subject frame as steps, as subject x time."""
    return surv.reindex(surv.index.union(times)).ffill().fillna(1).loc[times].to_numpy(float).T


def assert_scores_of(table, surv, y):
    """Check a table at TIMES against the scores of the model's own full curves."""
    expected = score(steps_at(surv, TIMES), None, y, times=TIMES, metrics="brier")["value"]
    np.testing.assert_allclose(values(table, "brier"), expected, rtol=1e-5)
    antolini = EvalSurv(surv, y["time"], y["event"]).concordance_td("antolini")
    assert values(table, "antolini_c") == pytest.approx(antolini, abs=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_metrics_equal_the_hosts_where_censoring_ties_with_nothing(monkeypatch, tied):
    X, y = cohort(tied=tied)
    y["time"] = y["time"].clip(max=20) + 0.25 + 0.5 * ~y["event"]
    grid, predict = np.array([1.5, 2, 3, 8, 9]), Truth().predict_survival_function
    table = score(Truth(), X, y, times=TIMES, grid=grid)
    surv = predict(X, TIMES)
    expected = {
        "uno_c": [
            host.concordance_index_ipcw(y, y, 1 - s, t)[0]
            for s, t in zip(surv.T, TIMES, strict=True)
        ],
        "brier": host.brier_score(y, y, surv, TIMES)[1],
        "auc": host.cumulative_dynamic_auc(y, y, 1 - surv, TIMES)[0],
        "integrated_brier": host.integrated_brier_score(y, y, predict(X, grid), grid),
        "c_index": host.concordance_index_censored(y["event"], y["time"], X["a"])[0],
    }
    for metric, value in expected.items():
        np.testing.assert_allclose(values(table, metric), value, rtol=1e-12, err_msg=metric)
    exact = np.unique(y["time"])
    frame = pd.DataFrame(predict(X, exact).T, exact)
    host_ev = uncompiled_evaluator(monkeypatch)(
        frame, y["time"].copy(), y["event"].astype(np.int64)
    )
    antolini = host_ev.concordance_td("antolini")
    for source in (table, score(frame, None, y)):
        assert values(source, "antolini_c") == pytest.approx(antolini)


def test_default_horizons_are_the_event_quartiles_in_any_unit():
    X, y = cohort()
    index = np.linspace(0, 25, 60)
    surv = pd.DataFrame(Truth().predict_survival_function(X, index).T, index)
    days = score(surv, None, y)
    quartiles = np.quantile(y["time"][y["event"]], [0.25, 0.5, 0.75])
    np.testing.assert_allclose(days.query("metric == 'auc'")["time"], quartiles)
    seconds = score(surv.set_axis(index * 86400), None, (y["time"] * 86400, y["event"]))
    np.testing.assert_allclose(seconds["value"], days["value"])


def test_a_test_time_past_the_training_rows_is_kept():
    (X, y), (_, train) = cohort(), cohort(seed=1)
    train = train[train["time"] < 12]
    surv = Truth().predict_survival_function(X, TIMES)
    train["event"][train["time"].argmax()] = True
    with pytest.raises(ValueError, match="largest observed time"):
        host.brier_score(train, y, surv, TIMES)
    table = score(surv, None, y, y_train=train, times=TIMES)
    assert set(table["metric"]) == {"uno_c", "brier", "auc", "ipa", *CALIBRATION}
    expected = host.brier_score(y, y, surv, TIMES)[1]
    np.testing.assert_allclose(values(table, "brier"), expected)


def test_few_whole_durations_get_horizons_that_can_be_scored():
    X, y = cohort()
    durations = np.digitize(y["time"], [0.3, 1.5]).astype(float)
    table = score(Truth(), X, (durations, y["event"]), metrics=["brier", "auc", "uno_c"])
    assert set(table["time"]) == {1.0}
    assert table["value"].notna().all()


def test_row_order_and_the_order_of_times_do_not_matter():
    X, y = cohort(tied=True)
    surv, order = Truth().predict_survival_function(X, TIMES), np.argsort(X["b"]).to_numpy()
    frame = pd.DataFrame({"duration": y["time"], "event": y["event"] * 1.0}, index=[3] * 300)
    shuffled = score(surv[order][:, [2, 0, 1, 0]], None, frame.iloc[order], times=[7, 2, 4, 2])
    pd.testing.assert_frame_equal(shuffled, score(surv, None, y, times=TIMES))
    one = score(torch.tensor(surv[:, 1]), None, y, times=4)
    np.testing.assert_allclose(one["value"], shuffled.query("time == 4")["value"])


def test_predictions_only_at_times_give_only_what_they_can():
    X, y = cohort()
    surv = Truth().predict_survival_function(X, TIMES)
    table = score(pd.DataFrame(surv.T, TIMES), None, y, times=TIMES, metrics="integrated_brier")
    assert table["value"].item() == pytest.approx(host.integrated_brier_score(y, y, surv, TIMES))
    with pytest.raises(ValueError, match="whole curves"):
        score(surv, None, y, times=TIMES, metrics="c_index")
    with pytest.raises(ValueError, match="each time of `grid`"):
        score(surv, None, y, times=TIMES, grid=[1, 2], metrics="integrated_brier")


def test_a_float32_index_holds_its_own_times():
    surv = pd.DataFrame([[1, 1], [0, 1], [0, 1]], np.float32([0, 0.1, 0.3]))
    assert score(surv, None, ([0.1, 0.3], [1, 0]), times=0.1, metrics="brier")["value"][0] < 1e-9


@pytest.mark.parametrize(
    "model",
    [
        CoxPHSurvivalAnalysis(),
        CoxnetSurvivalAnalysis(alphas=[0.01], fit_baseline_model=True),
        GradientBoostingSurvivalAnalysis(n_estimators=5),
        RandomSurvivalForest(3, min_samples_leaf=20, random_state=0),
        make_pipeline(StandardScaler(), CoxPHSurvivalAnalysis()),
        GridSearchCV(CoxPHSurvivalAnalysis(), {"alpha": [1.0]}, cv=2),
    ],
    ids=lambda model: type(model).__name__,
)
def test_scikit_survival_models(model):
    X, y = cohort()
    model.fit(*cohort(seed=1))
    functions = getattr(model, "best_estimator_", model).predict_survival_function(X)
    surv = pd.DataFrame(np.transpose([f(f.x) for f in functions]), functions[0].x)
    assert_scores_of(score(model, X, y, times=TIMES), surv, y)


@pytest.mark.parametrize("strata", [None, "site"])
def test_lifelines_cox_is_read_as_steps_in_the_order_of_the_rows(strata):
    (X, y), (train, y_train) = cohort(), cohort(seed=1)
    X["site"], train["site"] = (X["b"] > 0) * 1, (train["b"] > 0) * 1
    rows = train.assign(time=np.ceil(y_train["time"] / 3) * 3, event=y_train["event"])
    fitter = lifelines.CoxPHFitter(strata=strata).fit(rows, "time", "event")
    surv = fitter.predict_survival_function(X)[X.index]
    assert_scores_of(score(fitter, X.set_axis([5] * 300), y, times=TIMES), surv, y)


def test_other_lifelines_models():
    X, y = cohort()
    rows = X.assign(time=y["time"], event=y["event"])
    weibull = lifelines.WeibullAFTFitter().fit(rows, "time", "event")
    surv = weibull.predict_survival_function(X, times=np.union1d(y["time"], TIMES))
    assert_scores_of(score(weibull, X, y, times=TIMES), surv, y)
    aalen = lifelines.AalenAdditiveFitter(coef_penalizer=1.0).fit(rows, "time", "event")
    surv = aalen.predict_survival_function(X).clip(upper=1)
    assert_scores_of(score(aalen, X, y, times=TIMES), surv, y)


def test_pycox_models_take_a_float64_frame():
    torch.manual_seed(0)
    X, y = cohort(tied=True)
    x, target = X.to_numpy("float32"), (y["time"].astype("float32"), y["event"].astype("float32"))
    cox = pycox.models.CoxPH(torch.nn.Linear(2, 1))
    with pytest.raises(ValueError, match="compute_baseline_hazards"):
        score(cox, X, y)
    cox.compute_baseline_hazards(x, target)
    discrete = pycox.models.LogisticHazard(torch.nn.Linear(2, 4))
    with pytest.raises(ValueError, match="indexed by bin"):
        score(discrete, X, y)
    discrete.duration_index = np.array([0, 3, 6, 25])
    for model in (cox, discrete, discrete.interpolate(5)):
        assert_scores_of(score(model, X, y, times=TIMES), model.predict_surv_df(x), y)
    with pytest.raises(ValueError, match="NaN"):
        score(discrete, X.mask(X > 2), y)


def test_pycox_models_take_a_tuple_with_embedding_codes():
    torch.manual_seed(0)
    X, y = cohort()
    x = X.to_numpy("float32"), (X[["b"]] > 0).to_numpy("int64")
    net = tt.practical.MixedInputMLP(2, [2], [2], [4], 3)
    model = pycox.models.LogisticHazard(net, duration_index=np.array([0, 3, 25]))
    assert_scores_of(score(model, x, y, times=TIMES), model.predict_surv_df(x), y)


def test_a_horizon_past_the_curves_warns():
    X, y = cohort()
    early = y["time"] < 5
    model = CoxPHSurvivalAnalysis().fit(X[early], y[early])
    with pytest.warns(ExtrapolationWarning, match="stay flat"):
        score(model, X, y, times=7)
    assert score(model, X, y, times=3)["value"].notna().all()


def test_many_rows_are_predicted_in_batches_on_few_times():
    X, y = cohort(30_000)
    model = CoxPHSurvivalAnalysis().fit(X[:1000], y[:1000])
    tracemalloc.start()
    table, peak = score(model, X, y, metrics="c_index"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500e6  # every row at every event time would take 4,400 MB
    expected = lifelines.utils.concordance_index(y["time"], -model.predict(X), y["event"])
    assert table["value"].item() == pytest.approx(expected, abs=1e-4)


def test_the_bootstrap_matches_the_standard_error_and_draws_whole_subjects():
    X, y = cohort(400)
    y["event"] = True
    options = {"times": 4, "metrics": "brier", "n_bootstrap": 600}
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    table = score(Truth(), X, y, **options)
    errors = (Truth().predict_survival_function(X, [4])[:, 0] - (y["time"] > 4)) ** 2
    width = (table["upper"] - table["lower"]).item()
    assert width == pytest.approx(2 * 1.96 * errors.std() / 20, rel=0.1)
    rows = np.arange(400).repeat(4)
    pd.testing.assert_frame_equal(
        score(Truth(), X.iloc[rows], y[rows], groups=rows, **options).iloc[:, :5], table.iloc[:, :5]
    )
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002
    every = score(Truth(), *cohort(), n_bootstrap=30).query("metric != 'ici'")
    assert ((every["lower"] < every["value"]) & (every["value"] < every["upper"])).all()


def test_brier_by_cause_estimates_the_uncensored_error():
    y, incidence, (times, causes) = competing(40_000)
    table = score(incidence, None, y, times=TIMES, metrics="brier")
    happened = (causes[:, None] == [1, 2])[..., None] & (times[:, None, None] <= TIMES)
    assert list(table["cause"]) == [1, 1, 1, 2, 2, 2]
    expected = ((incidence - happened) ** 2).mean(axis=0).ravel()
    np.testing.assert_allclose(table["value"], expected, atol=0.002)


def test_deephit_is_scored_by_cause():
    torch.manual_seed(0)
    y, x = competing()[0], cohort(400)[0].to_numpy("float32")
    net = torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Unflatten(1, (2, 4)))
    model = pycox.models.DeepHit(net, duration_index=np.array([0, 2, 5, 15]))
    incidence = model.predict_cif(x)[:, [1, 1, 2]].transpose(2, 0, 1)
    expected = score(incidence, None, y, times=TIMES, metrics="brier")
    pd.testing.assert_frame_equal(score(model, x, y, times=TIMES, metrics="brier"), expected)
    with pytest.raises(ValueError, match="only 0 and 1"):
        score(model, x, (y["duration"], y["event"] > 0))


def test_survival_boost_equals_its_own_brier_score():
    hazardous = pytest.importorskip("hazardous")
    from hazardous.metrics import brier_score_incidence

    y, X = competing()[0], cohort(400)[0].to_numpy()
    model = hazardous.SurvivalBoost(n_iter=2, show_progressbar=False, random_state=0).fit(X, y)
    predicted = model.predict_cumulative_incidence(X, TIMES)
    expected = [brier_score_incidence(y, y, predicted[:, k], TIMES, k) for k in (1, 2)]
    table = score(model, X, y, times=TIMES, metrics="brier")
    np.testing.assert_allclose(table["value"], np.ravel(expected), rtol=1e-6)
    with pytest.raises(ValueError, match="slot 0"):
        score(predicted, None, y, times=TIMES)


def test_start_stop_rows_get_the_likelihood_of_their_subjects():
    X, y = cohort()
    half, rows = y["time"] / 2, np.tile(np.arange(300), 2)
    split = Target(np.r_[half, y["time"]], np.r_[0 * half, y["event"]], np.r_[0 * half, half])
    table = score(Truth(), X.iloc[rows], split, groups=rows)
    expected = Truth().log_likelihood(X, Target(y["time"], y["event"])).mean()
    assert table[["metric", "value"]].values.tolist() == [
        ["log_likelihood", pytest.approx(expected)]
    ]
    assert list(score(Truth(), X.iloc[rows], split)["metric"]) == ["log_likelihood"]
    assert "auc" in set(score(Truth(), X.iloc[rows], split, groups=np.arange(600))["metric"])


@pytest.mark.parametrize(
    "metric", ["uno_c", "brier", "auc", "integrated_brier", "c_index", "antolini_c"]
)
def test_a_metric_that_is_not_valid_for_the_outcome_is_refused(metric):
    X, _ = cohort(400)
    split = np.tile([1.0, 2.0], 200), np.arange(400) % 4 == 1, np.tile([0.0, 1.0], 200)
    with pytest.raises(ValueError, match=r"not valid with start-stop rows.*landmark_table"):
        score(Truth(), X, split, groups=np.arange(400) // 2, metrics=metric)
    whole_curves = metric in ("c_index", "antolini_c")
    message = "not valid with competing" if whole_curves else "subtract 1.*competing risks"
    with pytest.raises(ValueError, match=message):
        score(Truth(), X, competing()[0], metrics=metric)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda X, y: {"times": 25}, "give earlier times"),
        (lambda X, y: {"times": -1}, "negative"),
        (lambda X, y: {"grid": [3]}, "two different times"),
        (lambda X, y: {"metrics": ["mse"]}, "must be among"),
        (lambda X, y: {"level": 95}, "between 0 and 1"),
        (lambda X, y: {"n_bootstrap": True}, "whole number"),
        (lambda X, y: {"y": y[1:]}, "299 rows"),
        (lambda X, y: {"y": (y["time"], 0 * y["time"])}, "no events"),
        (lambda X, y: {"censoring": "cox"}, "censoring must be"),
        (lambda X, y: {"censoring": y["time"] / 2}, "before the duration"),
        (lambda X, y: {"censoring": y["time"]}, "equals the duration of every event"),
        (lambda X, y: {"censoring": [30, 30]}, "2 ends of follow-up"),
        (lambda X, y: {"conditional_after": y["time"]}, "No row is followed past"),
        (lambda X, y: {"reference": "Cox"}, "left out for one model"),
        (lambda X, y: {"model": {"a": Truth()}, "reference": "b"}, "one of 'a'"),
        (lambda X, y: {"model": {}}, "empty"),
        (lambda X, y: {"y": (pd.Series(y["time"])[::-1], y["event"])}, "different orders"),
        (lambda X, y: {"X": X.mask(X > 2), "metrics": "brier"}, "NaN"),
        (lambda X, y: {"X": X.mask(X > 2)}, "NaN"),
        (lambda X, y: {"X": None}, "X must be"),
        (lambda X, y: {"model": "cox"}, "fitted survival model"),
        (lambda X, y: {"model": FastSurvivalSVM()}, "no survival curves"),
        (lambda X, y: {"model": FastSurvivalSVM(), "metrics": "log_likelihood"}, "has no `log_"),
        (lambda X, y: {"model": np.ones((300, 3))}, "needs `times`"),
        (lambda X, y: {"model": np.ones((3, 300)), "times": TIMES}, "shape is"),
        (lambda X, y: {"model": X["a"], "times": 2}, "probabilities"),
        (lambda X, y: {"model": np.tile([0.1, 0.2, 0.3], (300, 1)), "times": TIMES}, "wrong way"),
    ],
)
def test_bad_input_is_refused(change, message):
    X, y = cohort()
    with pytest.raises((TypeError, ValueError), match=message):
        score(**{"model": Truth(), "X": X, "y": y} | change(X, y))


def test_calibration_equals_kaplan_meier_in_each_group():
    X, y = cohort(600)
    y["time"] = y["time"].round()
    table = calibration(Truth(), X, y, 4, n_groups=3)
    assert list(table["risk_group"]) == ["0-33.3%", "33.3-66.7%", "66.7-100%"]
    risk = 1 - Truth().predict_survival_function(X, [4])[:, 0]
    for row, members in zip(table.itertuples(), np.split(np.argsort(risk), 3), strict=True):
        km = lifelines.KaplanMeierFitter().fit(y["time"][members], y["event"][members])
        expected = [km.predict(4), *km.confidence_interval_.loc[4]]
        np.testing.assert_allclose(1 - np.array([row.observed, row.upper, row.lower]), expected)
        assert (row.n, row.predicted) == (200, pytest.approx(risk[members].mean()))


def test_calibration_by_cause_equals_aalen_johansen():
    y, incidence, _ = competing()
    table = calibration(incidence, None, y, TIMES, n_groups=1)
    index, curves = cumulative_incidence_competing_risks(y["event"].to_numpy(), y["duration"])
    expected = curves[1:, np.searchsorted(index, TIMES) - 1]
    np.testing.assert_allclose(table["observed"], expected.ravel())
    fitter = lifelines.AalenJohansenFitter().fit(y["duration"], y["event"], 2)
    risk, error = expected[1, -1], np.sqrt(fitter.variance_.loc[:7].iloc[-1])
    stretch = np.exp(1.959964 * error / ((1 - risk) * -np.log1p(-risk)))
    assert table["upper"].iloc[-1] == pytest.approx(1 - (1 - risk) ** stretch, rel=1e-5)


def test_calibration_at_the_edges():
    surv = np.repeat([0.9, 0.5, 0.1], 10)
    y = np.repeat([9, 1, 1], 10), np.repeat([0, 0, 1], 10)
    table = calibration(surv, None, y, 5)
    assert list(table["n"]) == [10, 10, 10]
    bound = 0.025**0.1
    expected = [[0, 0, 1 - bound], [np.nan] * 3, [1, bound, 1]]
    np.testing.assert_allclose(table[["observed", "lower", "upper"]], expected)
    with pytest.raises(ValueError, match="follow-up in y ends at 9"):
        calibration(surv, None, y, 10)
    with pytest.raises(ValueError, match="not valid with interval censoring"):
        calibration(surv, None, pd.DataFrame({"lower": y[0], "upper": y[0] + 1}), 5)


def test_reports_do_not_import_torch():
    code = "import sys, pycox_dha.evaluation, pycox_dha.plotting; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_a_gap_in_a_lifelines_formula_is_named():
    trial = load_gbsg2()
    cox = CoxPHFitter().fit(trial, "time", "cens", formula="age + pnodes")
    X = trial[["age", "pnodes"]].assign(age=trial["age"].mask(trial.index % 9 == 1))
    with pytest.raises(ValueError, match=r"missing values.*'age'"):
        score(cox, X, (trial["time"], trial["cens"]), times=1000)
