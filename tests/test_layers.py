"""The estimator finds what each kind of table holds, and keeps only the layers that earn it."""

import numpy as np
import pandas as pd
import pytest
import simulate
from sksurv.datasets import load_veterans_lung_cancer, load_whas500

from pycox_dha import DHASurvivalAnalysis, HarmonicCoxSurvivalAnalysis, load, save

PAIRS = ("additive", "pairs")
CHOICES = [
    "additive",
    PAIRS,
    "trees",
    "net",
    ("net", "trees"),
    ("additive", "net"),
    (*PAIRS, "net"),
]


def normal(n, p, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n, p))).add_prefix("x")


def outcome(log_rates, shape=1.0, seed=1):
    rng = np.random.default_rng(seed)
    times = (rng.exponential(size=len(log_rates)) / np.exp(np.asarray(log_rates))) ** (1 / shape)
    ends = rng.uniform(0.5, 3, len(times))
    return pd.DataFrame({"duration": np.minimum(times, ends), "event": times <= ends})


def fit(X, y, **options):
    return DHASurvivalAnalysis(random_state=0, **options).fit(X, y)


def error(model, X, log_rates):
    """The mean absolute error in the risk by time 1."""
    return np.abs(model.predict_risk(X, 1) + np.expm1(-np.exp(np.asarray(log_rates)))).mean()


def test_a_cox_model_costs_no_accuracy():
    def truth(X):
        return 0.8 * X.x0 - 0.5 * X.x1

    X, new, ours, cox = normal(500, 8), normal(1000, 8, 9), 0, 0
    for seed in range(1, 6):
        y = outcome(truth(X), seed=seed)
        ours += error(fit(X, y), new, truth(new))
        cox += error(HarmonicCoxSurvivalAnalysis(gamma=1).fit(X, y), new, truth(new))
    assert ours < cox


def test_noise_gives_the_cohorts_curve():
    X = normal(500, 20)
    spreads = [fit(X, outcome(0 * X.x0, seed=s)).predict_risk(X, 1).std() for s in range(1, 8)]
    assert np.median(spreads) < 0.006


def test_the_additive_layer_finds_curves_and_crossings_and_removes_the_rest():
    X = normal(4000, 12).assign(arm=np.tile(["drug", "surgery"], 2000))
    log_rates, shape = np.cos(1.5 * X.x0) - 0.5, np.where(X.arm == "drug", 2, 0.6)
    model = fit(X, outcome(log_rates, shape), layers="additive")
    assert error(model, X, log_rates) < 0.035
    drug, surgery = model.predict_hazard(X[:2].assign(x0=0), [0.1, 1.2])
    np.testing.assert_allclose(drug / surgery, 2 / 0.6 * np.array([0.1, 1.2]) ** 1.4, rtol=0.3)
    detail = model.layers_.detail["additive"]
    assert sorted(detail.split(", ")) == ["arm (changes with time)", "x0 (curved)"]
    same = [
        np.array_equal(model.predict(X[:9]), model.predict(X[:9].assign(**{c: 2})))
        for c in X[:0].columns[:12]
    ]
    assert any(same)


def test_an_additive_model_is_additive_and_has_no_seed():
    X = normal(2000, 2)
    y, corners = outcome(X.x0 * X.x1 + X.x0), X[:4].assign(x0=[0, 0, 1, 1], x1=[0, 1, 0, 1])
    for layers, expected in (("additive", 0), (PAIRS, 1)):
        first, second = (
            DHASurvivalAnalysis(layers=layers, random_state=s).fit(X, y) for s in (1, 2)
        )
        np.testing.assert_array_equal(first.predict(X), second.predict(X))
        product = np.log(first.predict_hazard(corners, 0.5))[:, 0] @ [1, -1, -1, 1]
        assert product == pytest.approx(expected, abs=0.01 + 0.12 * expected)


def test_trees_find_thresholds():
    def truth(X):
        return 1.5 * ((X.x0 > 0.3) & (X.x1 > 0)) - 1.2 * ((X.x2 > 0.5) ^ (X.x3 > 0))

    X, new = normal(6000, 8), normal(2000, 8, 9)
    model, additive = (fit(X, outcome(truth(X)), **o) for o in ({}, {"layers": "additive"}))
    assert model.layers_.share["trees"] > 0.7
    assert error(model, new, truth(new)) < min(0.05, error(additive, new, truth(new)) / 2)


def test_the_net_finds_smooth_interactions():
    def truth(X):
        return np.sin(X.x0 + X.x1) + np.tanh(X.x2 * (X.x0 - X.x3))

    X, new = normal(6000, 5), normal(2000, 5, 9)
    model, others = (fit(X, outcome(truth(X)), **o) for o in ({}, {"layers": PAIRS}))
    assert model.layers_.gain["net"] > 3 * model.layers_.error["net"]
    assert error(model, new, truth(new)) < 0.8 * error(others, new, truth(new))


def test_layers_that_cannot_gain_are_not_kept():
    X = normal(6000, 4)
    model = fit(X, y := outcome(X.x0))
    assert not model.layers_.kept[["trees", "net"]].any()
    assert model.layers_.detail["additive"] == "x0"
    assert "not tried: under 100 events" in fit(X[:100], y[:100]).summary()


def test_an_interaction_with_no_main_effects_is_found():
    X = normal(6000, 8) > 0
    log_rates = 2.0 * (X.x0 ^ X.x1 ^ X.x2) - 1
    assert error(fit(X, outcome(log_rates)), X, log_rates) < 0.04


def churn(risks, plan):
    lived = 1 + (
        np.cumprod(1 - risks, 1)[plan] > np.random.default_rng(1).random((len(plan), 1))
    ).sum(1)
    return pd.DataFrame({"duration": lived.clip(max=36), "event": lived <= 36})


@pytest.mark.parametrize("table", ["a plan of 1%", "60 plans"])
def test_small_plans_keep_their_spikes(table):
    risks, rows = (
        np.array([np.full(36, 0.04), 0.4 * (np.arange(1, 37) % 12 == 0)]),
        np.arange(20_000),
    )
    plan = rows % 60 if table == "60 plans" else 1 * (rows % 100 == 0)
    X = pd.DataFrame({"plan": pd.Categorical(plan)})
    model = fit(X, churn(risks, plan % 2), layers="additive")
    for month, annual in ((11, 0), (12, 0.4)):
        found = pd.Series(model.predict_risk(X, 1, conditional_after=month - 1)).groupby(plan % 2)
        np.testing.assert_allclose(found.mean(), [0.04, annual], atol=0.06)


def test_sampling_noise_in_a_case_cohort_is_not_taken_for_levels():
    X = normal(60_000, 2).assign(site=pd.Categorical(np.random.default_rng(5).choice(1000, 60_000)))
    y = outcome(log_rates := 0.7 * X.x0 - 5)
    kept = y.event | (np.arange(60_000) % 100 == 0)
    model = DHASurvivalAnalysis(random_state=0).fit(
        X[kept], y[kept], np.where(y.event, 1, 100)[kept]
    )
    assert model.predict_risk(X[kept], 1)[~y.event[kept]].mean() == pytest.approx(
        np.exp(log_rates).mean(), rel=0.3
    )


def test_the_mean_risk_holds_for_new_rows_under_many_strong_levels():
    effects, site = (
        np.random.default_rng(0).normal(0, 2, 2000),
        np.random.default_rng(2).choice(2000, 8000),
    )
    X = pd.DataFrame({"site": pd.Categorical(site)})
    risk = fit(X[:4000], outcome(effects[site[:4000]])).predict_risk(X[4000:], 2)
    assert risk.mean() == pytest.approx(-np.expm1(-2 * np.exp(effects[site])).mean(), abs=0.03)


@pytest.mark.parametrize("wild", [1e40, -1e200])
def test_one_wild_value_leaves_its_column_usable(wild):
    X = normal(1000, 2)
    y, spoilt = outcome(X.x0), X.copy()
    spoilt.loc[0, "x0"] = wild
    assert error(fit(spoilt, y), X, X.x0) < 0.03


def test_recurrent_events_under_frailty_do_not_overfit():
    rng, X = np.random.default_rng(0), normal(300, 8, 5)  # not the frailties' own draws
    counts = rng.poisson(10 * np.exp(0.5 * X.x0 + rng.normal(size=300) - 0.5))
    ids, cuts = np.repeat(np.arange(300), counts + 1), [np.sort(rng.random(n)) for n in counts]
    entry, stop = np.hstack([[0, *c] for c in cuts]), np.hstack([[*c, 1] for c in cuts])
    y, new = pd.DataFrame({"duration": stop, "event": stop < 1, "entry": entry}), normal(500, 8, 9)
    model = DHASurvivalAnalysis(random_state=0).fit(X.to_numpy()[ids], y, groups=ids)
    found = np.log(model.predict_expected_events(new.to_numpy(), 1).ravel() / 10)
    assert np.abs(found - 0.5 * new.x0).mean() < 0.2


@pytest.mark.parametrize("n_rows", [1500, 30_000])
def test_every_level_of_a_large_category_has_its_own_effect(n_rows):
    rng = np.random.default_rng(0)
    effects, site = rng.normal(0, 0.7, 3000), rng.choice(3000, n_rows)
    X = normal(n_rows, 1).assign(site=[f"s{s}" for s in site], region=[f"r{s % 50}" for s in site])
    model = fit(X, outcome(effects[site] + 0.5 * X.x0))
    rows = pd.DataFrame({"x0": 0, "site": [f"s{s}" for s in range(3000)], "region": "r0"})
    seen = np.bincount(site, minlength=3000)
    found = np.log(-np.log1p(-model.predict_risk(rows[seen > 1], 0.5)))
    assert np.corrcoef(found, effects[seen > 1])[0, 1] > (0.8 if n_rows > 1500 else 0.4)
    if n_rows > 1500:
        assert np.polyfit(found, effects[seen > 1], 1)[0] == pytest.approx(1, abs=0.1)
        unseen = model.predict_risk(pd.concat([rows[:1].assign(site="new"), rows]), 0.5)[0]
        assert np.log(-np.log1p(-unseen)) == pytest.approx(found.mean(), abs=0.1)
        assert "site (3,000 levels)" in model.summary()


def test_a_level_that_names_one_person_has_no_effect():
    x, (stop, events, entry), ids = simulate.recurrent(300, 0)
    X = pd.DataFrame({"x": x[:, 0], "person": [f"p{i}" for i in ids]})
    y = pd.DataFrame({"duration": stop, "event": events, "entry": entry})
    model = DHASurvivalAnalysis(random_state=0).fit(X, y, groups=ids)
    assert np.ptp(model.predict_risk(X.assign(x=0), 1)) < 1e-6


@pytest.mark.parametrize("signal", ["sparse", "dense"])
def test_wide_tables(signal):
    X, factor = normal(1400, 1500), normal(1400, 1, 5).x0
    log_rates = X.x0 - 0.8 * X.x700 + 0.7 * X.x1499 if signal == "sparse" else factor
    if signal == "dense":
        X = X + 0.2 * factor.to_numpy()[:, None]
    model = fit(X[:400], outcome(log_rates[:400]))
    assert error(model, X[400:], log_rates[400:]) < 0.06


@pytest.mark.parametrize("layers", [("additive", "pairs", "trees", "net"), "net"])
def test_a_renewal_spike_belongs_to_its_own_plan(layers):
    rng, month = np.random.default_rng(0), np.arange(1, 49)
    risks = np.array([np.where(month > 1, 0.03, 0.14), np.where(month % 12, 0, 0.3)])
    plan, ends = rng.integers(0, 2, 40_000), rng.integers(1, 49, 40_000)
    lived = 1 + (np.cumprod(1 - risks, axis=1)[plan] > rng.random((40_000, 1))).sum(axis=1)
    X = normal(40_000, 1).assign(plan=np.array(["monthly", "annual"])[plan])
    y = pd.DataFrame({"duration": np.minimum(lived, ends), "event": lived <= ends})
    model, rows = fit(X, y, layers=layers), pd.DataFrame({"x0": 0, "plan": ["monthly", "annual"]})
    survival = model.predict_survival_function(rows, np.arange(31), return_array=True)
    np.testing.assert_allclose(1 - survival[:, 1:] / survival[:, :-1], risks[:, :30], atol=0.025)


@pytest.mark.parametrize("load_cohort", [load_veterans_lung_cancer, load_whas500])
def test_seeds_hardly_move_a_small_cohorts_risks(load_cohort):
    X, y = load_cohort()
    first, second = (
        DHASurvivalAnalysis(random_state=s).fit(X, y).predict_risk(X, 300) for s in (1, 2)
    )
    assert np.abs(first - second).mean() < 0.015


def test_a_long_table_is_fitted_in_stages(monkeypatch):
    X = normal(12_000, 3)
    log_rates = X.x0 + X.x1.abs() * (X.x2 > 0)
    whole = fit(X, y := outcome(log_rates), layers="additive")
    small = {
        "newton._FIRST_ROWS": 400,
        "newton._FIRST_EVENTS": 100,
        "blocks._LEAST_ROWS": 200,
        "blocks._VALUES": 1,
        "blocks._KEPT_VALUES": 10**5,
        "blend._MOST_ROWS": 5000,
    }
    for name, value in small.items():
        monkeypatch.setattr(f"pycox_dha._layers.{name}", value)
    staged = fit(X, y, layers="additive")
    assert np.abs(staged.predict_risk(X, 1) - whole.predict_risk(X, 1)).mean() < 0.006
    assert error(fit(X, y), X, log_rates) < 0.6 * error(whole, X, log_rates)


def test_a_case_cohort_sample_keeps_its_effects():
    X = normal(30_000, 3)
    y = outcome(log_rates := 0.7 * X.x0 - 5)
    kept = y.event | (np.arange(30_000) % 20 == 0)
    model = DHASurvivalAnalysis(random_state=0).fit(
        X[kept], y[kept], np.where(y.event, 1, 20)[kept]
    )
    slope, intercept = np.polyfit(log_rates, np.log(model.predict_risk(X, 1)), 1)
    assert (slope, intercept - 5 * slope) == pytest.approx((1, -5), abs=0.17)


def test_frailty_within_subjects_is_not_taken_for_signal():
    rng, ids = np.random.default_rng(0), np.repeat(np.arange(100), 20)
    X, y = normal(100, 10).iloc[ids].reset_index(drop=True), outcome(rng.normal(size=100)[ids])
    grouped = DHASurvivalAnalysis(random_state=0).fit(X, y, groups=ids)
    assert grouped.predict_risk(normal(500, 10, 9), 1).std() < 0.04


@pytest.mark.parametrize("layers", CHOICES)
def test_every_choice_of_layers_takes_causes_visits_and_gamma_and_is_saved(layers, tmp_path):
    x, (durations, events), hazards = simulate.competing(3000, 0)
    lower, upper = durations * np.where(events, 0.9, 1), np.where(events, 1.1 * durations, np.inf)
    y = pd.DataFrame({"lower": lower, "upper": upper, "event": events})
    model, asked = fit(x, y, layers=layers, n_causes=2, gamma=2), {*np.atleast_1d(layers)}
    incidence = model.predict_cumulative_incidence(x, [2, 10])
    assert np.abs(incidence - simulate.incidence(hazards, [2, 10]).transpose(2, 0, 1)).mean() < 0.04
    assert set(model.layers_.index) == asked
    save(model, tmp_path / "model.dha")
    loaded = load(tmp_path / "model.dha")
    np.testing.assert_array_equal(loaded.predict_cumulative_incidence(x, [2, 10]), incidence)
    assert loaded.summary() == model.summary()


def test_reweighting_does_not_undo_shrinkage():
    X, weights = normal(600, 10), np.random.default_rng(3).lognormal(size=600)
    for seed in range(1, 6):
        model = DHASurvivalAnalysis(gamma=3, random_state=0)
        assert error(model.fit(X, outcome(0 * X.x0, seed=seed), weights), X, 0 * X.x0) < 0.07


def test_times_over_many_orders_of_magnitude():
    X = normal(1000, 1)
    assert error(fit(X, outcome(8 * X.x0, 0.5)), X, 8 * X.x0) < 0.04


def test_reweighting_moves_an_additive_models_attention_to_low_risk():
    X = normal(20_000, 1).assign(high=np.arange(20_000) % 10 < 3)
    y, low = outcome(np.where(X.high, 1 - 0.5 * X.x0, 0.5 * X.x0 - 3.5)), ~X.high
    plain, weighted = (fit(X, y, layers="additive", gamma=g, eps=0.1) for g in (1, 10))
    assert weighted.score(X[low], y[low]) > plain.score(X[low], y[low]) + 0.1


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        ("tree", "one or more of"),
        ((), "one or more of"),
        (3, "one or more"),
        (["pairs"], "Add 'additive'"),
    ],
)
def test_unknown_layers_are_refused(layers, message):
    with pytest.raises(ValueError, match=message):
        fit(X := normal(50, 1), outcome(X.x0), layers=layers)
