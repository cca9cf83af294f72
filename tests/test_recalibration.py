"""A model that is adjusted to a new cohort, on simulations with a known truth."""

import numpy as np
import pandas as pd
import pytest
import simulate
from adapters import ADAPTERS, outcome_frame
from lifelines import CoxPHFitter
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pycox_dha import DHASurvivalAnalysis, HarmonicCoxFitter, inspection, load, save
from pycox_dha.evaluation import recalibrate

TIMES = np.array([1.0, 4, 12])
ARRAY, TARGET = simulate.exponential(2000)
X = pd.DataFrame(ARRAY).add_prefix("x")


def elsewhere(n, seed):
    """A cohort with weaker effects, and a hazard that is higher at first and then falls."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 3)).astype("float32")
    rate = simulate.rate(0.6 * x) * 3
    y = outcome_frame(*simulate.censor(rng, rng.exponential(1 / rate) ** (1 / 0.8), 25), None)
    return pd.DataFrame(x).add_prefix("x"), y, np.exp(-np.outer(rate, TIMES**0.8))


@pytest.fixture(scope="module")
def model():
    return DHASurvivalAnalysis(layers="additive").fit(X, outcome_frame(*TARGET, None))


@pytest.mark.parametrize("kind", ADAPTERS)
def test_every_model_is_mended_saved_and_left_as_it_was(kind, tmp_path):
    adapter, (new, y, truth) = kind().fit(X, *TARGET), elsewhere(4000, 1)
    old, before = adapter.model, adapter.survival(new, TIMES)
    adapter.model = recalibrate(old, new, y)
    after = adapter.survival(new, TIMES)
    assert type(adapter.model) is type(old)
    assert np.abs(after - truth).mean() < 0.025 < 0.1 < np.abs(before - truth).mean()
    assert np.abs((after - truth).mean(axis=0)).max() < 0.02
    np.testing.assert_allclose(adapter.model.predict_risk(new, 4), 1 - after[:, 1])
    save(adapter.model, tmp_path / "model.dha")
    needs_net = {"net": kind().model.net} if kind.__name__ == "PycoxCox" else {}
    adapter.model = load(tmp_path / "model.dha", **needs_net)
    np.testing.assert_array_equal(adapter.survival(new, TIMES), after)
    adapter.fit(X, *TARGET)  # which forgets it
    assert np.abs(adapter.survival(new, TIMES) - before).mean() < 0.04
    adapter.model = old
    np.testing.assert_array_equal(adapter.survival(new, TIMES), before)


@pytest.mark.parametrize("form", ["months", "visits", "entry", "weights", "twice"])
def test_any_outcome_gives_the_same(model, form):
    new, y, truth = elsewhere(12_000, 2)
    rng, times = np.random.default_rng(0), TIMES
    if form in ("months", "visits"):
        ends = np.where(y["event"], np.ceil(y["duration"]), np.floor(y["duration"]))
        # Whoever has the event in a period was going to be followed to its end.
        kept = (y["event"] == 0) | (rng.random(len(y)) < (25 - ends) / (25 - y["duration"]))
        y = pd.DataFrame({"duration": ends - ~kept, "event": y["event"] * kept})
        if form == "visits":
            upper = np.where(y["event"], y["duration"], np.inf)
            y = pd.DataFrame({"lower": y["duration"] - y["event"], "upper": upper})
    elif form == "entry":
        y["entry"] = rng.uniform(-3, 3, len(y)).clip(0)
    elif form == "weights":
        y["weights"] = np.where(y["duration"] > 3, 4.0 * (rng.random(len(y)) < 0.25), 1)
    else:
        model = recalibrate(model, *elsewhere(100, 3)[:2])
    seen = (y["entry"] < y["duration"]) if form == "entry" else slice(None)
    mended = recalibrate(model, new[seen], y[seen])
    error = mended.predict_survival_function(new, times, True) - truth
    assert np.abs(error).mean() < 0.02


def test_each_cause_has_its_own_factors():
    x, target, hazards = simulate.competing(4000, 0)
    model = DHASurvivalAnalysis(layers="additive", n_causes=2).fit(x, outcome_frame(*target, None))
    rng, hazards = np.random.default_rng(1), hazards * [0.5, 3]
    times = rng.exponential(1 / hazards)
    durations, seen = simulate.censor(rng, times.min(axis=1), 30)
    mended = recalibrate(model, x, (durations, seen * (1 + times.argmin(axis=1))))
    truth = simulate.incidence(hazards, TIMES)
    for k in (0, 1):
        risk, lower, upper = mended.predict_risk_interval(x, TIMES, cause=k + 1)
        assert np.abs(risk - truth[k].T).mean() < 0.02
        assert np.mean((lower < truth[k].T) & (upper > truth[k].T)) > 0.9


def test_intervals_allow_for_a_small_new_cohort(model):
    shares, means = [], []
    for seed in range(20):
        new, y, truth = elsewhere(120, seed + 10)
        mended = recalibrate(model, new, y)
        _, lower, upper = mended.predict_risk_interval(new, TIMES)
        shares.append(np.mean((lower < 1 - truth) & (1 - truth < upper)))
        mean = inspection.partial_effect(mended, new, "x2", [0], times=4).iloc[0]
        means.append(mean["lower"] < 1 - truth[:, 1].mean() < mean["upper"])
    assert 0.9 < np.mean(shares) < 0.995
    assert np.mean(means) >= 0.85
    _, least, most = mended.predict_restricted_mean_interval(new, 12)
    assert np.mean(most - least) > 1.5 * np.mean(
        np.diff(model.predict_restricted_mean_interval(new, 12)[1:], axis=0)
    )


def test_a_useless_model_keeps_its_order(model):
    new, y, _ = elsewhere(3000, 4)
    risks = [m.predict_risk(new, 4) for m in (model, recalibrate(model, -new, y))]
    assert pd.Series(risks[0]).corr(pd.Series(risks[1]), "spearman") > 0.99
    assert risks[1].std() < 0.03


def test_a_pipeline_and_the_fitters_baseline_follow():
    new, y, truth = elsewhere(3000, 5)
    pipeline = make_pipeline(StandardScaler(), DHASurvivalAnalysis(layers="additive"))
    mended = recalibrate(pipeline.fit(X, outcome_frame(*TARGET, None)), new, y)
    assert (
        np.abs(mended[-1].predict_risk(mended[0].transform(new), 4) + truth[:, 1] - 1).mean() < 0.03
    )
    df = X.join(outcome_frame(*TARGET, None))
    fitter = recalibrate(HarmonicCoxFitter().fit(df), new, y)
    at_mean = fitter.predict_survival_function(X.mean().to_frame().T)
    np.testing.assert_allclose(fitter.baseline_survival_, at_mean, rtol=1e-5)
    with pytest.raises(TypeError, match="this package's models"):
        recalibrate(CoxPHFitter().fit(df, "duration", "event"), new, y)
    with pytest.raises(ValueError, match="unit of time"):
        recalibrate(fitter, new, y.assign(duration=y["duration"] + 100))
