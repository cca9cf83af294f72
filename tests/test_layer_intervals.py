"""The layered estimator's intervals, against closed forms and simulations with a known truth."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import simulate
from adapters import outcome_frame
from lifelines import KaplanMeierFitter

from pycox_dha import DHASurvivalAnalysis, load, save
from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.query import log_free
from pycox_dha._curves.slopes import slopes

TIMES = np.array([1.0, 4, 12])


def fit(x, durations, events, entry=None, layers="additive", n_causes=1, **options):
    model = DHASurvivalAnalysis(layers=layers, n_causes=n_causes, random_state=0)
    return model.fit(x, outcome_frame(durations, events, entry), **options)


def covers(interval, truth):
    return np.mean((interval.lower <= truth) & (truth <= interval.upper))


def log_width(interval):
    return np.log(np.log1p(-interval.upper) / np.log1p(-interval.lower))


@pytest.fixture(scope="module")
def table():
    x, target = simulate.exponential(1500)
    X = pd.DataFrame(x, columns=["a", "b", "c"])
    X["site"] = np.where(x[:, 2] > 2.2, "small", np.where(x[:, 2] > 0, "east", "west"))
    return X, fit(X, *target)


@pytest.fixture(scope="module")
def two_causes():
    x, target, _ = simulate.competing(800, 0)
    return x, fit(x, *target, n_causes=2)


@pytest.mark.parametrize("cause", [None, 1, 2])
@pytest.mark.parametrize("start", [None, np.array([[0.0, 2, 5]])])
def test_slopes_are_the_derivatives(two_causes, cause, start):
    x, model = two_causes
    [(_, curves)] = model.model_.source(model._matrix(x[:3])).chunks(1)
    times = np.array([[6.0], [15], [40]])
    step = np.linspace(0.5, 1.5, len(curves.rates))[:, None, None] * np.array([1, -0.6])
    moved = HazardCurves(curves.scale, curves.rates * np.exp(1e-5 * step))
    change = log_free(moved, times, start, cause) - log_free(curves, times, start, cause)
    derivative = np.einsum("cktn,knc->tn", slopes(curves, times, start, cause), step)
    np.testing.assert_allclose(derivative, change / 1e-5, rtol=0.02, atol=2e-3)


def test_without_covariates_the_width_is_greenwoods():
    _, (durations, events) = simulate.exponential(2000)
    interval = fit(np.ones((2000, 1)), durations, events).predict_risk_interval([[1]], TIMES)
    limits = KaplanMeierFitter().fit(durations, events).confidence_interval_.asof(TIMES)
    expected = np.ptp(limits.to_numpy(), axis=1)
    np.testing.assert_allclose((interval.upper - interval.lower)[0], expected, rtol=0.12)


@pytest.mark.parametrize(("n", "strength"), [(50, 1), (400, 1), (400, 3)])
def test_risks_and_restricted_means_are_covered(n, strength):
    shares = []
    for seed in range(15):
        rng = np.random.default_rng(seed)
        x, new = rng.normal(size=(n, 3)), rng.normal(size=(200, 3))
        rate = simulate.rate(strength * new)
        model = fit(x, *simulate.censor(rng, rng.exponential(1 / simulate.rate(strength * x)), 30))
        risks = -np.expm1(-np.outer(rate, TIMES))
        means = model.predict_restricted_mean_interval(new, 12)
        later = model.predict_risk_interval(new, TIMES[:2], conditional_after=3)
        shares.append(
            [
                covers(model.predict_risk_interval(new, TIMES), risks),
                covers(means, risks[:, 2] / rate),
                covers(later, risks[:, :2]),
                covers(model.predict_risk_interval(new, TIMES, 0.5), risks),
            ]
        )
    *usual, half = np.mean(shares, axis=0)
    assert min(usual) > 0.9
    assert 0.4 < half < 0.7


def test_each_cause_is_covered():
    shares = []
    for seed in range(10):
        x, target, hazards = simulate.competing(700, seed)
        model, truth = fit(x, *target, n_causes=2), simulate.incidence(hazards, TIMES)
        total = hazards.sum(axis=1)
        lost = hazards[:, 1] / total * (12 + np.expm1(-12 * total) / total)
        shares.append(
            [covers(model.predict_risk_interval(x, TIMES, cause=k + 1), truth[k].T) for k in (0, 1)]
            + [covers(model.predict_restricted_mean_interval(x, 12, cause=2), 12 - lost)]
        )
    assert np.mean(shares, axis=0).min() > 0.9


def test_delayed_entry_and_visits_are_covered():
    late, visits = [], []
    for seed in range(10):
        x, target = simulate.delayed(600, seed)
        truth = 1 - simulate.weibull_survival(x, [2, 5])
        late.append(covers(fit(x, *target).predict_risk_interval(x, [2, 5]), truth))
        lower = np.floor(np.random.default_rng(50 + seed).exponential(1 / simulate.rate(x)) / 4) * 4
        y = pd.DataFrame({"lower": lower.clip(max=16), "upper": lower + 4})
        y.loc[lower >= 16, "upper"] = np.inf
        interval = DHASurvivalAnalysis(layers="additive").fit(x, y).predict_risk_interval(x, [4, 8])
        visits.append(covers(interval, -np.expm1(-np.outer(simulate.rate(x), [4, 8]))))
    assert min(np.mean(late), np.mean(visits)) > 0.88


def test_the_shape_between_shared_visits_is_not_taken_as_known():
    rng, times = np.random.default_rng(0), np.array([1, 3, 6, 9, 12])
    x = rng.normal(size=(3000, 1))
    found = np.ceil(20 * np.sqrt(rng.exponential(np.exp(-x[:, 0] / 2))) / 6) * 6
    y = pd.DataFrame(
        {"lower": (found - 6).clip(max=30), "upper": np.where(found > 30, np.inf, found)}
    )
    interval = DHASurvivalAnalysis(layers="additive").fit(x, y).predict_risk_interval(x, times)
    assert covers(interval, -np.expm1(-np.outer(np.exp(x / 2), (times / 20) ** 2))) > 0.9
    width = log_width(interval).mean(axis=0)
    assert width[0] > 4 * width[2]
    assert width[4] < 0.45


def test_interactions_that_are_learnt_in_part_are_covered():
    rng = np.random.default_rng(0)
    x = rng.normal(size=(4000, 5))
    rate = 0.1 * np.exp(1.5 * ((x[:, 0] > 0) ^ (x[:, 1] > 0.5)) + np.sin(2 * x[:, 2] * x[:, 3]))
    target = simulate.censor(rng, rng.exponential(1 / rate[:3000]), 30)
    model = fit(x[:3000], *target, layers=DHASurvivalAnalysis().layers)
    interval = model.predict_risk_interval(x[3000:], TIMES)
    truth = -np.expm1(-np.outer(rate[3000:], TIMES))
    assert covers(interval, truth) > 0.85
    assert np.mean(interval.upper - interval.lower) < 8 * np.abs(interval.estimate - truth).mean()


def test_a_level_is_as_sure_as_its_own_rows_make_it():
    rng = np.random.default_rng(0)
    sizes = np.r_[2000, np.full(60, 20)]
    level, effects = np.repeat(np.arange(61), sizes), rng.normal(0, 0.6, 61)
    X, rate = pd.DataFrame({"shop": pd.Categorical(level)}), 0.1 * np.exp(effects)
    durations, events = simulate.censor(rng, rng.exponential(1 / rate[level]), 30)
    interval = fit(X, durations, events).predict_risk_interval(X.drop_duplicates(), 12)
    assert covers(interval, -np.expm1(-12 * rate)[:, None]) > 0.88
    own = 2 * 1.96 / np.sqrt(events[(level == 0) & (durations < 12)].sum())
    assert own * 0.8 < log_width(interval)[0] < own * 2.5 < log_width(interval)[1:].min()


def test_weights_and_repeated_rows_do_not_add_precision():
    x, (durations, events) = simulate.exponential(1000)

    def width(*args, **options):
        return log_width(fit(*args, **options).predict_risk_interval(x, 4)).mean()

    plain, rows = width(x, durations, events), np.repeat(np.arange(1000), 2)
    assert width(x, durations, events, sample_weight=np.full(1000, 50.5)) == pytest.approx(
        plain, 0.1
    )
    entry = np.c_[0 * durations, durations / 2].ravel()
    split = np.c_[durations / 2, durations].ravel(), np.c_[0 * events, events].ravel(), entry
    assert width(x[rows], *split, groups=rows) == pytest.approx(plain, 0.12)


def test_counts_are_people():
    x, (durations, events) = simulate.exponential(8000)
    people = pd.DataFrame({"old": x[:, 0] > 0, "duration": np.ceil(durations / 3), "event": events})
    counts = people.value_counts().reset_index()
    model = fit(counts[["old"]], counts["duration"], counts["event"], frequency=counts["count"])
    own = 2 * 1.96 / np.sqrt(people.query("old and duration <= 3")["event"].sum())
    width = log_width(model.predict_risk_interval(pd.DataFrame({"old": [True]}), 3))
    assert width[0, 0] == pytest.approx(own, 0.2)


def test_a_few_heavy_rows_are_worth_no_more_than_they_are_many():
    shares = []
    for seed in range(25):
        rng = np.random.default_rng(seed)
        heavy = np.arange(1200) < 60
        X, rate = pd.DataFrame({"heavy": heavy}), 0.1 * np.exp(heavy)
        target = simulate.censor(rng, rng.exponential(1 / rate), 30)
        model = fit(X, *target, sample_weight=1.5 + 30 * heavy)
        shares.append(covers(model.predict_risk_interval(X[:1], 4), -np.expm1(-4 * rate[0])))
    assert np.mean(shares) >= 0.88


def test_intervals_widen_where_data_are_thin_or_absent(table):
    X, model = table
    usual = {"a": 0.0, "b": 0.0, "c": 0.0, "site": "east"}
    changes = [{}, {"a": -2.5}, {"a": -5}, {"a": -9}, {"a": np.nan}, {"site": "small"}]
    rows = pd.DataFrame([usual | change for change in [*changes, {"site": "new"}]])
    rows = pd.concat([rows, X], ignore_index=True)
    width = log_width(model.predict_risk_interval(rows, 4))[:, 0]
    assert width[0] < width[1] < width[2] < width[3]
    assert width[4] > 5 * width[0]
    assert width[5] > width[0]
    assert width[6] > 1.2 * width[0]
    far = model.predict_risk_interval(rows[:4], 4)
    assert far.lower[3] < -np.expm1(-4 * simulate.rate(np.array([[-9, 0]])))
    wild = model.predict_risk_interval(rows[:1].assign(a=1e30), 4)
    assert (wild.lower, wild.upper) == (pytest.approx(0), pytest.approx(1))


def test_the_estimates_are_the_models_own_predictions(two_causes):
    x, model = two_causes
    after = np.linspace(0, 5, len(x))
    incidence = model.predict_cumulative_incidence(x, [4, 0, 1], conditional_after=after)
    for cause, expected in {None: incidence.sum(axis=1), 2: incidence[:, 1]}.items():
        asked = {"cause": cause, "conditional_after": after}
        risk, lower, upper = model.predict_risk_interval(x, [4, 0, 1], **asked)
        np.testing.assert_allclose(risk, expected, atol=1e-12)
        np.testing.assert_allclose(risk[:, 0], model.predict_risk(x, 4, **asked), atol=1e-12)
        assert ((lower >= 0) & (lower <= risk) & (risk <= upper) & (upper <= 1)).all()
        assert not upper[:, 1].any()
        mean, least, most = model.predict_restricted_mean_interval(x, 6, **asked)
        np.testing.assert_allclose(mean, model.predict_restricted_mean(x, 6, **asked))
        assert ((least > 0) & (least < mean) & (mean < most) & (most < 6)).all()
        alone = model.predict_risk_interval(x[7:8], 4, cause=cause, conditional_after=after[7])
        assert alone.upper[0, 0] == pytest.approx(upper[7, 0], 1e-4)


def test_the_causes_add_up(two_causes):
    x, model = two_causes
    for predict, argument in (
        (model.predict_hazard, TIMES),
        (model.predict_risk, x[:, 0] ** 2 / 2),
    ):
        parts = predict(x, argument, cause=1) + predict(x, argument, cause=2)
        np.testing.assert_allclose(parts, predict(x, argument), rtol=1e-9)
    lost = [9 - model.predict_restricted_mean(x, 9, cause=cause) for cause in (1, 2, None)]
    np.testing.assert_allclose(lost[0] + lost[1], lost[2], rtol=1e-9)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"level": 95}, "level must"), ({"cause": 3}, "from 1 to 2"), ({"cause": 0}, "from 1 to 2")],
)
def test_bad_arguments_are_refused(two_causes, options, message):
    x, model = two_causes
    with pytest.raises(ValueError, match=message):
        model.predict_risk_interval(x, TIMES, **options)


def test_intervals_survive_saving_and_a_format_1_file_says_to_refit(table, tmp_path):
    X, model = table
    save(model, tmp_path / "model.dha")
    loaded = load(tmp_path / "model.dha")
    np.testing.assert_array_equal(*(m.predict_risk_interval(X, TIMES) for m in (model, loaded)))
    save(load(Path(__file__).parent / "format-1" / "dha_estimator.dha"), tmp_path / "old.dha")
    old = load(tmp_path / "old.dha")
    rows = np.zeros((2, old.n_features_in_))
    with pytest.raises(ValueError, match="Fit it again"), warnings.catch_warnings(action="ignore"):
        old.predict_risk_interval(rows, 1)
