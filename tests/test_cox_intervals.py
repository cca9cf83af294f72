"""Intervals on the Cox models' curves. R's numbers are from survival 3.5-3, under their calls."""

import pickle

import numpy as np
import pandas as pd
import pytest
from lifelines.exceptions import ConvergenceWarning
from numpy.testing import assert_allclose, assert_array_equal
from simulate import two_populations
from test_fitter_against_r import rossi
from test_storage import FORMAT_1, MODELS

from pycox_dha import (
    ExtrapolationWarning,
    HarmonicCoxFitter,
    HarmonicCoxSurvivalAnalysis,
    load,
    save,
)
from pycox_dha._curves import steps
from pycox_dha._estimators import _cox_errors

NEW = pd.DataFrame({"fin": [0, 1], "age": [20, 40], "prio": [10, 0], "wexp": [0, 1]})
WEEKS, TIMES = [10, 30, 52], np.array([0.25, 0.5, 1.0])
TRUTH, COLUMNS = np.array([0.8, -0.5]), ["a", "b"]


def on_rossi(df=None, gamma=1, **options):
    df = rossi() if df is None else df
    return HarmonicCoxFitter(gamma=gamma).fit(
        df, "week", "arrest", formula="fin+age+prio", **options
    )


def cohort(n, seed, log_rate=lambda x: x @ TRUTH):
    rng = np.random.default_rng(seed)
    x, censoring = rng.normal(size=(n, 2)), np.minimum(rng.exponential(2, n), 1.25)
    event = rng.exponential(np.exp(-log_rate(x)))
    outcome = {"duration": np.minimum(event, censoring), "event": event <= censoring}
    return pd.DataFrame(x, columns=COLUMNS).assign(**outcome)


def estimator(df, *layers, **options):
    model = HarmonicCoxSurvivalAnalysis(layers, random_state=0)
    return model.fit(df.drop(columns=["duration", "event"]), df[["duration", "event"]], **options)


def holds(interval, truth):
    return (interval.lower <= truth) & (truth <= interval.upper)


def log_width(interval):
    return np.log(np.log1p(-interval.estimate) / np.log1p(-interval.lower))


def mean_risk_error(model, X, times):
    query = model._query(X)
    return query.error_of_sum(times, query.survival(times).T / len(X), None)


def test_limits_are_those_of_r():
    # summary(survfit(coxph(Surv(week, arrest) ~ fin + age + prio, d), new,
    #                 conf.type = "log-log", ctype = 1), c(10, 30, 52))
    _, lower, upper = on_rossi().predict_risk_interval(NEW, WEEKS)
    assert_allclose(lower, [[0.050983, 0.235386, 0.439], [0.002726, 0.013254, 0.028455]], 1e-3)
    assert_allclose(upper, [[0.164714, 0.482899, 0.742004], [0.016806, 0.06309, 0.124767]], 1e-3)


def test_limits_are_those_of_r_with_strata_entry_and_a_start():
    # The same for coxph(Surv(entry, week, arrest) ~ fin + age + prio + strata(wexp), d)
    fitter = on_rossi(strata="wexp", entry_col="entry")
    _, lower, upper = fitter.predict_risk_interval(NEW, WEEKS)
    assert_allclose(lower, [[0.125368, 0.405662, 0.551356], [0.009335, 0.027101, 0.049493]], 3e-3)
    assert_allclose(upper, [[0.424079, 0.729654, 0.843705], [0.079223, 0.138437, 0.209447]], 3e-3)
    # The same with start.time = 20.5, at c(30, 52)
    _, lower, upper = fitter.predict_risk_interval(NEW, [9.5, 31.5], conditional_after=20.5)
    assert_allclose(lower, [[0.060122, 0.276736], [0.008989, 0.031223]], 1e-3)
    assert_allclose(upper, [[0.254393, 0.579286], [0.054, 0.134266]], 1e-3)


@pytest.mark.parametrize(
    ("column", "expected"),
    [
        ("fin", [[0.016833, 0.028396], [0.014562, 0.027132], [0.01522, 0.037374]]),
        ("wexp", [[0.023159, 0.03233], [0.015858, 0.029713], [0.028398, 0.046405]]),
    ],
)
def test_errors_of_mean_risks_and_their_difference_are_near_those_of_r(column, expected):
    # riskRegression::ate(coxph(Surv(week, arrest) ~ fin + age + prio + strata(wexp), d, x = TRUE,
    #     ties = "breslow"), treatment = column, data = d, times = c(20, 50)), which is a sandwich
    fitter, times = on_rossi(strata="wexp"), np.array([20.0, 50])
    without, with_it = (
        mean_risk_error(fitter, rossi().assign(**{column: v}), times) for v in (0, 1)
    )
    errors = without, with_it, with_it + without.combined(-np.eye(2))
    assert_allclose([error.deviation() for error in errors], expected, rtol=0.07)


def test_the_three_kinds_of_error_agree_whatever_the_chunks(monkeypatch):
    fitter = on_rossi(gamma=3, strata="wexp", cluster_col="site")
    times, weights = np.array([[10.0], [10], [30], [52]]), np.array([[1.0], [-2], [3], [1]])
    source = fitter._query(NEW[:1]).source
    errors = source.errors(*next(iter(source.chunks(1))))
    each = errors.over_rows(times[::-1], np.ones((4, 1)), None, False)
    assert_allclose(each.deviation()[::-1] ** 2, errors.variance(times, None, None)[:, 0])
    summed = errors.variance_over_time(times, weights, None, None)[0]
    assert_allclose(each.combined(weights[::-1].T).deviation() ** 2, summed)
    whole = mean_risk_error(fitter, rossi(), times[:, 0]).deviation()
    monkeypatch.setattr(steps, "_CURVE_VALUES", 5000)
    assert_allclose(mean_risk_error(fitter, rossi(), times[:, 0]).deviation(), whole)


def test_each_row_may_have_its_own_start():
    fitter, rows, starts = on_rossi(strata="wexp"), rossi()[:5], [0, 3.5, 20, 8, 31]
    together = fitter.predict_risk_interval(rows, [10, 20], conditional_after=starts)
    for i, start in enumerate(starts):
        alone = fitter.predict_risk_interval(rows[i : i + 1], [10, 20], conditional_after=start)
        assert_allclose(np.array(together)[:, i], np.array(alone)[:, 0])


@pytest.mark.parametrize("options", [{}, {"weights_col": "v"}, {"cluster_col": "site"}])
def test_counts_are_repeated_rows(options):
    df = rossi().assign(k=1 + np.arange(432) % 3)
    counted = on_rossi(df, 10, frequency_col="k", **options)
    repeated = on_rossi(df.loc[df.index.repeat(df.k)], 10, **options)
    assert_allclose(*(f.predict_risk_interval(NEW, WEEKS) for f in (counted, repeated)), rtol=1e-6)


def test_neither_the_weights_scale_nor_copies_in_a_cluster_narrow_the_limits():
    scaled = [on_rossi(rossi().eval(f"v = v * {k}"), weights_col="v") for k in (1, 10.1)]
    assert_allclose(*(f.predict_risk_interval(NEW, WEEKS) for f in scaled), rtol=1e-6)
    copied = [on_rossi(pd.concat([rossi()] * k).reset_index(), cluster_col="index") for k in (1, 4)]
    assert_allclose(*(log_width(f.predict_risk_interval(NEW, WEEKS)) for f in copied), rtol=0.04)


@pytest.mark.parametrize(
    "design", ["plain", "few events", "strong", "grouped", "lasso", "case-cohort", "clusters"]
)
def test_the_default_fit_covers_a_true_cox_model(design):
    def log_rate(x):
        return x @ TRUTH * (2.5 if design == "strong" else 1) - 2.3 * (design in rare)

    rare, X, shares = ("few events", "case-cohort"), cohort(20, 999)[COLUMNS], []
    rates = np.exp(log_rate(X.to_numpy()))
    mean = -np.expm1(-rates) / (-4 * np.expm1(-rates / 4) if design == "grouped" else rates)
    coefficients = []
    for seed in range(150):
        df, options = cohort(1500 if design == "case-cohort" else 400, seed, log_rate), {}
        if design == "grouped":  # Those who leave within a period are not seen in it.
            periods = np.where(df.event, np.ceil(4 * df.duration), np.floor(4 * df.duration))
            df = df.assign(duration=periods / 4)
        elif design == "case-cohort":
            df = df[df.event | (df.index % 8 == 0)].assign(w=lambda d: np.where(d.event, 0.1, 0.8))
            options = {"weights_col": "w"}
        elif design == "clusters":
            df, options = df.loc[df.index.repeat(1 + 3 * (df.a > 0))], {"cluster_col": "index"}
            df = df.reset_index()
        fitter = HarmonicCoxFitter(penalizer=0.02 * (design == "lasso"), l1_ratio=1)
        fitter.fit(df, **options)
        if design == "plain":
            lower, upper = fitter.confidence_intervals_.to_numpy().T
            coefficients.append((lower < TRUTH) & (upper > TRUTH))
        risks = holds(fitter.predict_risk_interval(X, TIMES), -np.expm1(-np.outer(rates, TIMES)))
        shares.append(
            [risks.mean(), holds(fitter.predict_restricted_mean_interval(X, 1), mean).mean()]
        )
    assert_allclose(np.mean(shares, axis=0), 0.95, atol=0.03)
    if design == "plain":
        assert 0.93 <= np.mean(coefficients) <= 0.97


def test_errors_through_a_bent_link_are_near_the_spread_of_repeated_fits():
    X, logs, errors = pd.DataFrame(two_populations(100, 999)[0]), [], []
    for seed in range(60):
        x, (durations, events), _ = two_populations(3000, seed)
        fitter = HarmonicCoxFitter().fit(pd.DataFrame(x).assign(duration=durations, event=events))
        interval = fitter.predict_risk_interval(X, 0.2)
        logs.append(np.log(-np.log1p(-interval.estimate)))
        errors.append(log_width(interval) / 1.96)
    assert fitter._fit.estimate.baseline(0).bends is not None
    assert 0.92 < np.mean(abs(logs - np.mean(logs, axis=0)) < 1.96 * np.array(errors)) < 0.99


@pytest.mark.parametrize("options", [{}, {"weights_col": "v"}])
@pytest.mark.parametrize("penalizer", [0, 1e-4])
def test_a_level_without_events_is_not_taken_as_safe(penalizer, options):
    df = cohort(600, 0).assign(v=np.linspace(1, 2, 600))
    df["rare"] = ~df.event & (df.index < 30)
    fitter = HarmonicCoxFitter(penalizer=penalizer)
    if penalizer:
        fitter.fit(df, formula="a + b + rare", **options)
    else:
        with pytest.warns(ConvergenceWarning, match="no finite estimate"):
            fitter.fit(df, formula="a + b + rare", **options)
    risk, _, upper = fitter.predict_risk_interval(df[df.rare], 1)
    assert np.median(upper) > 0.2 > risk.max()
    assert log_width(fitter.predict_risk_interval(df[~df.rare], 0.2)).max() < 1


@pytest.mark.parametrize("layers", [(), (16,)])
def test_limits_widen_where_the_data_are_thin(layers):
    df = cohort(800, 0).assign(city=lambda d: np.where(d.duration < 0.3, "x", "y"))
    df["city"] = df.city.where(df.index % 2 == 0, np.array(["x", "y", "z"])[df.index % 3])
    model = estimator(df, *layers)
    rows = pd.DataFrame({"a": [0, -5, -20, 0], "b": 0, "city": ["y", "y", "y", "new"]})
    with pytest.warns(UserWarning, match="unknown level"):
        usual, far, farther, unseen = log_width(model.predict_risk_interval(rows, 0.5))
    assert farther > 2 * far > 3 * usual
    assert unseen > 2 * usual
    with pytest.warns(ExtrapolationWarning):
        end, past = log_width(model.predict_risk_interval(rows[:1], [1.25, 2]))[0]
    assert past > 2 * end


def test_wild_rows_empty_strata_and_no_rows_give_ordered_limits():
    df = cohort(600, 0).assign(site=np.arange(600) // 100)
    df.loc[df.site == 0, "event"] = False
    fitter = HarmonicCoxFitter().fit(df, strata="site")
    rows = pd.DataFrame({"a": [0, 1e6, -1e6, 300], "b": 0, "site": [0, 1, 1, 2]})
    for estimate, lower, upper in (
        fitter.predict_risk_interval(rows, [0, 1e-9, 1]),
        fitter.predict_restricted_mean_interval(rows, 1),
    ):
        assert ((lower >= 0) & (lower <= estimate) & (estimate <= upper) & (upper <= 1)).all()
    assert fitter.predict_risk_interval(rows[:0], TIMES).upper.shape == (0, 3)


def test_before_the_first_event_the_error_is_that_of_one_event():
    model = estimator(cohort(200, 0).assign(a=1, b=1))
    source, times = model._query(np.ones((1, 2))).source, np.array([[0], [1e-9]])
    variance = source.errors(*next(iter(source.chunks(1)))).variance(times, None, None)
    assert_allclose(np.sqrt(variance[:, 0]), [0, 1 / 200], rtol=0.02)


def test_the_linear_estimator_has_the_fitters_limits():
    df = cohort(600, 0).eval("a = 50 + 10 * a")
    model, fitter = estimator(df.assign(same=1)), HarmonicCoxFitter(penalizer=0.01 / 600).fit(df)
    limits = model.predict_risk_interval(df.assign(same=1), TIMES)
    assert_allclose(limits, fitter.predict_risk_interval(df, TIMES), rtol=1e-6)


@pytest.mark.parametrize("most_rows", [10_000, 400])
def test_a_nets_limits_hold_a_curved_truth(most_rows, monkeypatch):
    def log_rate(x):
        return np.sin(2 * x[:, 0]) + 0.4 * x[:, 1] ** 2 - 0.7

    monkeypatch.setattr(_cox_errors, "_MOST_ROWS", most_rows)
    X = cohort(500, 9)[COLUMNS]
    truth = -np.expm1(-np.outer(np.exp(log_rate(X.to_numpy())), TIMES))
    interval = estimator(cohort(1500, 0, log_rate), 32, 32).predict_risk_interval(X, TIMES)
    assert holds(interval, truth).mean() > 0.9
    assert np.mean(interval.upper - interval.lower) < 0.3


@pytest.mark.parametrize(
    "fit",
    [HarmonicCoxFitter().fit, estimator, lambda df: estimator(df, 8)],
    ids=["fitter", "linear", "net"],
)
def test_a_copy_has_the_same_limits(fit, tmp_path):
    model, X = fit(cohort(500, 0)), cohort(20, 1)[COLUMNS]
    save(model, tmp_path / "model")
    for copy in (load(tmp_path / "model"), pickle.loads(pickle.dumps(model))):
        assert_array_equal(*(m.predict_risk_interval(X, TIMES) for m in (copy, model)))


@pytest.mark.parametrize("name", ["fitter", "linear_estimator", "deep_estimator"])
def test_a_model_of_format_1_asks_to_be_fitted_again(name, tmp_path):
    save(load(FORMAT_1 / f"{name}.dha"), tmp_path / "model")
    with pytest.raises(ValueError, match="format 1"):
        load(tmp_path / "model").predict_risk_interval(MODELS[name][1], 1)


def test_what_is_kept_does_not_grow_with_the_rows_or_with_matched_sets():
    df = cohort(20_000, 0).assign(pair=np.arange(20_000) // 2)
    for options, most in (({"formula": "a + b"}, 48), ({"strata": "pair"}, 0)):
        assert len(HarmonicCoxFitter().fit(df, **options)._fit.unweighted.spread.means) == most
