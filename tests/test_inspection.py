"""Explanations, against closed forms, the hosts and simulations with a known truth."""

import warnings
from functools import partial

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import shap
import simulate
import torch
from adapters import outcome_frame
from lifelines import CoxPHFitter
from scipy.special import expit
from sklearn.compose import make_column_transformer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder
from sksurv.datasets import load_gbsg2
from sksurv.linear_model import CoxPHSurvivalAnalysis

from pycox_dha import (
    DHA,
    DHASurvivalAnalysis,
    ExtrapolationWarning,
    HarmonicCoxFitter,
    HarmonicCoxSurvivalAnalysis,
    evaluation,
    inspection,
    plotting,
)
from pycox_dha.nets import TwoTowerNet

X, Y = load_gbsg2()
DF = X.assign(duration=Y["time"], event=Y["cens"]).astype({"menostat": object})
FORMULA = "age + horTh + tgrade + pnodes"
TIMES = [400.0, 1200]


@pytest.fixture(scope="module")
def model():
    return DHASurvivalAnalysis(random_state=0).fit(X, Y)


@pytest.fixture(scope="module")
def effects(model):
    return {c: inspection.partial_effect(model, X, c, times=TIMES) for c in ("tgrade", "age")}


def confounded(n, seed):
    """The sicker are treated more, and the hazard ratio, 0.5 / t**0.7, is 1 at 0.37."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 6))
    treated, rate = (
        rng.random(n) < expit(x[:, 0] + x[:, 1] / 2),
        np.exp(0.6 * x[:, 0] + x[:, 1] / 3),
    )
    times = (rng.exponential(size=n) / rate) ** (1 / (1.4 - 0.7 * treated))
    table = pd.DataFrame(x).add_prefix("x").assign(arm=np.where(treated, "new", "old"))
    return table, outcome_frame(*simulate.censor(rng, times, 4), None), rate


def test_a_confounded_treatment_is_recovered():
    times, errors, covered = np.array([0.1, 0.5, 1.5]), [], []
    for seed in range(8):
        table, y, rate = confounded(6000, seed)
        fitted = DHASurvivalAnalysis(layers="additive").fit(table, y)
        result = inspection.contrast(fitted, table[:1000], "arm", "old", "new", times=times)

        def gap(t, rate=rate[:1000]):
            return (np.exp(-np.outer(t**1.4, rate)) - np.exp(-np.outer(t**0.7, rate))).mean(axis=1)

        areas = [-t * gap(t * np.arange(0.005, 1, 0.01)).mean() for t in times]
        truth = np.r_[gap(times), 0.5 / times**0.7, areas]
        errors.append(np.abs(result["value"] - truth)[:3])
        covered.append((result["lower"] <= truth) & (truth <= result["upper"]))
        assert result["lower"][3] > 1 > result["upper"][5]
    assert np.mean(errors) < 0.015
    assert np.mean(covered) >= 0.9


def test_an_effect_that_is_shrunk_away_is_still_covered():
    covered = []
    for seed in range(12):
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(800, 30))
        x[:, 1] = 0.9 * x[:, 0] + 0.44 * x[:, 1]
        rate = np.exp(0.8 * x[:, 0] + 0.15 * x[:, 1])
        y = outcome_frame(*simulate.censor(rng, rng.exponential(1 / rate), 4), None)
        fitted = DHASurvivalAnalysis(layers="additive").fit(x, y)
        ratio = inspection.contrast(fitted, x[:200], 1, 0, 1, times=0.5).iloc[1]
        covered.append(ratio["lower"] < np.exp(0.15) < ratio["upper"])
    assert np.mean(covered) > 0.9


def test_results_are_means_of_the_models_own_predictions(model):
    weights = np.arange(len(X)) % 3
    asked = {"times": TIMES, "sample_weight": weights}
    effect = inspection.partial_effect(model, X, "horTh", **asked)
    assert list(effect) == ["value", "time", "risk", "lower", "upper"]
    for value, time, risk, lower, upper in effect.itertuples(index=False):
        expected = np.average(model.predict_risk(X.assign(horTh=value), time), weights=weights)
        assert lower < risk < upper
        assert risk == pytest.approx(expected)
    result = inspection.contrast(model, X, "horTh", "no", "yes", **asked)
    assert list(result) == ["measure", "time", "value", "lower", "upper"]
    values, risks = result["value"].to_numpy(), effect["risk"].to_numpy()
    np.testing.assert_allclose(values[:2], risks[2:] - risks[:2])
    no, yes = (model.predict_restricted_mean(X.assign(horTh=v), 1200) for v in ("no", "yes"))
    assert values[5] == pytest.approx(np.average(yes - no, weights=weights), 1e-3)


@pytest.mark.parametrize("build", [CoxPHFitter, lambda: HarmonicCoxFitter(gamma=1)])
@pytest.mark.parametrize("strata", [None, "menostat"])
def test_a_cox_models_hazard_ratio_is_its_coefficients(build, strata):
    fitter = build().fit(DF, "duration", "event", formula=FORMULA, strata=strata)
    result = inspection.contrast(fitter, DF, "horTh", "no", "yes", times=[0, 5, *TIMES, 2500])
    ratios = result[result["measure"] == "hazard_ratio"][["value", "lower", "upper"]]
    expected = fitter.summary.loc["horTh[T.yes]"].filter(like="exp(coef)").to_numpy(float)
    if build is CoxPHFitter:
        expected[1:] = np.nan
    np.testing.assert_allclose(ratios, np.tile(expected, (5, 1)), rtol=3e-3)


def test_one_cause_has_its_own_effects():
    x, target, _ = simulate.competing(6000, 0)
    fitted = DHASurvivalAnalysis(layers="additive", n_causes=2).fit(x, outcome_frame(*target, None))
    for cause, coefficient in {1: 0.7, 2: -0.4}.items():
        result = inspection.contrast(fitted, x[:500], 0, -0.5, 0.5, times=[2, 6], cause=cause)
        ratios = result[result["measure"] == "hazard_ratio"]
        assert (ratios["lower"] < np.exp(coefficient)).all()
        assert (ratios["upper"] > np.exp(coefficient)).all()
        assert (ratios["upper"] / ratios["lower"] < 2).all()
        assert np.sign(result["value"][0]) == np.sign(coefficient) == -np.sign(result["value"][4])
        parts = inspection.contributions(fitted, x[:20], 5, cause=cause)
        risk = fitted.predict_risk(x[:20], 5, cause=cause)
        np.testing.assert_allclose(parts.values.sum(axis=1) + parts.base_values, risk, atol=1e-7)
    with pytest.raises(ValueError, match="from 1 to 2"):
        inspection.partial_effect(fitted, x, 0, cause=3)


def test_a_pipeline_is_explained_in_its_raw_columns():
    levels = ["horTh", "menostat", "tgrade"]
    encode = make_column_transformer((OneHotEncoder(drop="first"), levels), remainder="passthrough")
    pipeline = make_pipeline(encode, CoxPHSurvivalAnalysis()).fit(X, Y)
    result = inspection.contrast(pipeline, X, "horTh", "no", "yes", times=TIMES)
    np.testing.assert_allclose(result["value"][2:4], np.exp(pipeline[-1].coef_[0]))
    assert result["lower"].isna().all()
    assert inspection.contributions(pipeline, X[:9], 900).feature_names == list(X)
    with pytest.raises(ValueError, match=r"no level 'IV'.*'I', 'II', 'III'"):
        inspection.partial_effect(pipeline, X, "tgrade", ["IV"])


def test_a_net_is_explained_by_position():
    x, target = simulate.exponential(2000)
    net = DHA(TwoTowerNet(3), random_state=0)
    net.fit(x, target, verbose=False)
    result = inspection.contrast(net, x, 0, 0, 1, times=5)
    assert result["value"][1] == pytest.approx(np.exp(0.8), 0.2)
    pd.testing.assert_frame_equal(
        inspection.contrast(net, torch.tensor(x), 0, 0, 1, times=5), result
    )


@pytest.mark.parametrize(
    "convert",
    [
        lambda X: pl.from_pandas(X.astype({"tgrade": object})),
        pa.Table.from_pandas,
        lambda X: X.astype({"tgrade": object, "age": "Int64"}),
        lambda X: X.iloc[::-1, ::-1].assign(id=range(len(X))).set_axis([0] * len(X)),
    ],
)
def test_other_forms_of_a_table_give_the_same(model, effects, convert):
    before = X.copy()
    for column, expected in effects.items():
        result = inspection.partial_effect(model, convert(X), column, times=TIMES)
        pd.testing.assert_frame_equal(expected, result, check_dtype=False, rtol=1e-4)
    pd.testing.assert_frame_equal(X, before)


@pytest.mark.parametrize("is_dha", [True, False])
def test_unknown_columns_and_levels_are_refused_with_the_choices(model, is_dha):
    fitted = model if is_dha else HarmonicCoxSurvivalAnalysis().fit(X, Y)
    treated = DF[DF["horTh"] == "yes"].astype({"horTh": object})
    assert len(inspection.contrast(fitted, treated, "horTh", "no", "yes", times=900)) == 3
    for arguments, message in [
        (("hormon", "no", "yes"), r"no column 'hormon'.*'horTh'"),
        (("duration", 1, 2), "no column 'duration'"),
        (("horTh", "No", "yes"), r"no level 'No'.*'no', 'yes'"),
        (("age", "young", "old"), "holds numbers"),
    ]:
        with pytest.raises(ValueError, match=message):
            inspection.contrast(fitted, treated, *arguments)


def test_the_fitter_lists_its_levels():
    fitter = HarmonicCoxFitter().fit(DF, formula=FORMULA)
    with pytest.raises(ValueError, match=r"(?s)'IV'.*'III'"):
        inspection.contrast(fitter, DF, "tgrade", "I", "IV")
    with pytest.raises(ValueError, match="no column 'tsize'"):
        inspection.partial_effect(fitter, DF, "tsize")
    fitter.fit(DF, formula="age", strata=["menostat", "horTh"])
    assert len(
        inspection.contrast(fitter, DF[DF["horTh"] == "no"], "horTh", "no", "yes", times=900)
    )
    with pytest.raises(ValueError, match=r"no level 'maybe'.*'no', 'yes'"):
        inspection.contrast(fitter, DF, "horTh", "no", "maybe")


def test_a_late_time_warns_once(model):
    with pytest.warns(ExtrapolationWarning) as caught:
        inspection.partial_effect(model, X, "age", times=9000)
    assert len(caught) == 1


def test_contributions_are_shaps_exact_values():
    x, target = simulate.exponential(1500)
    x = np.c_[x, x[:, 0] * x[:, 2]]
    fitted = DHASurvivalAnalysis(layers="additive").fit(x, outcome_frame(*target, None))
    masker = shap.maskers.Independent(x[:400], 400)
    exact = shap.ExactExplainer(lambda rows: fitted.predict_risk(rows, 5), masker)(x[:10])
    ours = inspection.contributions(fitted, x[:10], 5, background=x[:400])
    np.testing.assert_allclose(ours.base_values, exact.base_values, atol=1e-6)
    np.testing.assert_allclose(ours.values, exact.values, atol=0.015)


def test_contributions_take_text_and_gaps_and_add_up():
    table = X.assign(age=X["age"].mask(X.index % 5 == 0), horTh=X["horTh"].mask(X.index % 7 == 0))
    fitted = DHASurvivalAnalysis(random_state=0).fit(table.assign(constant=1), Y)
    rows, state = table.assign(constant=1, id=X.index)[:30], np.random.get_state()[1]  # noqa: NPY002
    parts = inspection.contributions(fitted, rows, 1000)
    assert isinstance(parts, shap.Explanation)
    risk = fitted.predict_risk(rows, 1000)
    np.testing.assert_allclose(parts.values.sum(axis=1) + parts.base_values, risk, atol=1e-9)
    assert parts.base_values[0] == pytest.approx(risk.mean())
    assert np.abs(parts[:, "constant"].values).max() < 1e-6
    assert list(parts[1].data[:3]) == list(rows.iloc[1, :3])
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002
    alone = inspection.contributions(fitted, rows[3:4], 1000, background=rows.drop(columns="id"))
    np.testing.assert_allclose(alone.values[0], parts.values[3], atol=1e-6)
    sets = {"receptors": ["estrec", "progrec"], "nodes": "pnodes"}
    grouped = inspection.contributions(fitted, rows, 1000, columns=sets)
    assert grouped.feature_names == ["receptors", "nodes", "all other columns"]
    np.testing.assert_allclose(grouped.values.sum(axis=1), parts.values.sum(axis=1), atol=1e-9)


def test_jobs_with_no_answer_are_refused(model):
    with pytest.raises(ValueError, match="background"):
        inspection.contributions(model, X[:1], 1000)
    with pytest.raises(ValueError, match="past the limit"):
        inspection.contributions(model, X, 1000, n_samples=10**7)
    with pytest.raises(TypeError, match="fitted model"):
        inspection.partial_effect(np.ones((len(X), 1)), X, "age", times=5)


def test_importance_puts_every_true_column_above_the_noise():
    table, y, _ = confounded(6000, 0)
    fitted = DHASurvivalAnalysis(random_state=0).fit(table[:3000], y[:3000])
    result = inspection.importance(fitted, table[3000:].assign(id=range(3000)), y[3000:])
    assert list(result) == ["column", "value", "lower", "upper"]
    assert set(result["column"][:3]) == {"x0", "x1", "arm"}
    assert len(result) == 7
    assert result["lower"][:3].min() > result["upper"][3:].max()


@pytest.mark.parametrize("metric", ["brier", "auc", "uno_c", "log_likelihood"])
def test_importance_is_the_score_that_is_lost(model, metric):
    asked = {"times": 1000, "censoring": "km"}
    rng, both = np.random.default_rng(1), ["pnodes", "progrec"]
    tables = [X] + [
        X.assign(**X[both].sample(frac=1, random_state=rng, ignore_index=True)) for _ in range(10)
    ]
    whole, *rest = (
        evaluation.score(model, t, Y, metrics=metric, **asked)["value"][0] for t in tables
    )
    result = inspection.importance(model, X, Y, columns={"both": both}, metric=metric, **asked)
    assert result["value"][0] == pytest.approx(abs(whole - np.mean(rest)), 0.2)


def test_importances_intervals_cover_its_value_on_other_rows():
    x, target = simulate.exponential(1000)
    fitter = HarmonicCoxSurvivalAnalysis(gamma=1).fit(x, target)
    truth = inspection.importance(fitter, *simulate.exponential(100_000, 1), times=5)["value"][:2]
    covered = []
    for seed in range(2, 62):
        result = inspection.importance(
            fitter, *simulate.exponential(500, seed), times=5, columns=[0, 1], n_repeats=2
        )
        result = result.sort_values("column", ignore_index=True)
        covered.append((result["lower"] < truth) & (truth < result["upper"]))
    assert 0.88 < np.mean(covered) < 1


def test_importance_takes_causes_visits_and_a_lifelines_table():
    x, (durations, events), _ = simulate.competing(3000, 0)
    fitted = DHASurvivalAnalysis(layers="additive", n_causes=2).fit(x, (durations, events))
    shuffle = partial(inspection.importance, n_repeats=1)
    firsts = [shuffle(fitted, x, (durations, events), cause=k) for k in (1, 2, None)]
    assert [result["column"][0] for result in firsts] == [0, 1, 0]
    y = pd.DataFrame(
        {"lower": np.floor(durations), "upper": np.where(events, np.ceil(durations), np.inf)}
    )
    result = shuffle(DHASurvivalAnalysis(layers="additive").fit(x, y), x, y)
    assert (result.attrs["metric"], result["column"].iloc[-1]) == ("log_likelihood", 2)
    fitter = CoxPHFitter().fit(DF, "duration", "event", formula=FORMULA)
    result = shuffle(fitter, DF, Y).set_index("column")
    assert set(result.index) == set(FORMULA.split(" + "))


def test_every_figure_shows_names_as_they_are():
    name, level = "$a_{ very long name " * 3, "_$\\bad$"
    table = X.rename(columns={"horTh": name}).assign(
        **{name: np.where(X["horTh"] == "no", "no", level)}
    )
    fitted = HarmonicCoxSurvivalAnalysis().fit(table, Y)
    effect = inspection.partial_effect(fitted, table, name)
    contrast = inspection.contrast(fitted, table, name, "no", level)
    parts = inspection.contributions(fitted, table[:9], 900)
    for ax in [
        plotting.plot_importance(inspection.importance(fitted, table, Y, n_repeats=1)),
        plotting.plot_partial_effect(effect, survival=True),
        plotting.plot_partial_effect(effect[effect["time"] == effect["time"].max()]),
        plotting.plot_contrast(contrast),
        plotting.plot_contrast(contrast, "risk_difference"),
        plotting.plot_contributions(parts, 0),
    ]:
        ax.figure.draw_without_rendering()
        texts = [text for text in ax.figure.findobj(plt.Text) if "$a_{" in text.get_text()]
        assert texts
        assert not any(text.get_parse_math() for text in texts)
        plt.close(ax.figure)


def test_curves_are_drawn_with_their_bands(model):
    _, lower, upper = model.predict_risk_interval(X[:1], TIMES, 0.8, conditional_after=100)
    for plot, limits in {
        plotting.plot_incidence: [lower, upper],
        plotting.plot_survival: [1 - lower, 1 - upper],
    }.items():
        ax = plot(model, X[:1], TIMES, conditional_after=100, level=0.8)
        heights = np.unique(ax.collections[0].get_paths()[0].vertices[:, 1])
        np.testing.assert_allclose(heights, np.sort(np.ravel(limits)))
        assert "80% interval" in ax.get_ylabel()
        assert not plot(model, X[:1], level=None).collections
    plt.close("all")


@pytest.mark.parametrize("dtype", [bool, "boolean"])
def test_a_flag_has_two_levels(dtype):
    table = X.assign(horTh=(X["horTh"] == "yes").astype(dtype))
    fitted, by_text = (HarmonicCoxSurvivalAnalysis().fit(rows, Y) for rows in (table, X))
    result = inspection.contrast(fitted, table, "horTh", False, True, times=TIMES)
    expected = inspection.contrast(by_text, X, "horTh", "no", "yes", times=TIMES)
    pd.testing.assert_frame_equal(result, expected, rtol=1e-3)
    assert list(inspection.partial_effect(fitted, table, "horTh", times=900)["value"]) == [
        False,
        True,
    ]


def test_a_level_with_no_events_is_not_found_to_protect():
    table = X.assign(ward=np.where(~Y["cens"] & (X.index < 25), "small", "large"))
    fitted = HarmonicCoxSurvivalAnalysis().fit(table, Y)
    result = inspection.contrast(fitted, table, "ward", "large", "small", times=[1, 1200])
    early, risk, _, ratio, _, time = (row for _, row in result.iterrows())
    assert np.isnan([early["lower"], ratio["value"]]).all()
    assert (ratio["lower"], ratio["upper"]) == (0, np.inf)
    assert risk["lower"] < 0 < risk["upper"]
    assert time["lower"] < 0 < time["upper"]
    plt.close(plotting.plot_contrast(result).figure)


def test_rare_levels_that_share_an_effect_are_not_taken_as_known():
    rng = np.random.default_rng(0)
    site, effects = np.repeat(np.arange(320), [100] * 20 + [3] * 300), rng.normal(0, 0.6, 320)
    table, rate = pd.DataFrame({"site": pd.Categorical(site)}), np.exp(effects)
    fitted = HarmonicCoxSurvivalAnalysis().fit(
        table, simulate.censor(rng, rng.exponential(1 / rate[site]), 3)
    )
    _, lower, upper = fitted.predict_risk_interval(table.drop_duplicates()[20:], 0.5)
    truth = -np.expm1(-0.5 * rate[20:, None])
    assert np.mean((lower < truth) & (truth < upper)) > 0.85
    assert inspection.contrast(fitted, table, "site", 30, 31, times=1)["lower"].isna().all()


def test_a_host_is_asked_about_levels_that_the_rows_lack():
    df = DF.astype({"horTh": object}).assign(stage=DF["tgrade"].cat.codes + 1)
    fitter = CoxPHFitter().fit(df, "duration", "event", formula="horTh + C(stage)")
    treated = df[df["horTh"] == "yes"]
    ratio = inspection.contrast(fitter, treated, "horTh", "no", "yes", times=900)["value"][1]
    assert ratio == pytest.approx(fitter.hazard_ratios_["horTh[T.yes]"])
    for arguments in (("horTh", "No", "yes"), ("stage", 1, 4)):
        with pytest.raises(ValueError, match="has no level"):
            inspection.contrast(fitter, treated, *arguments, times=900)


def test_a_rare_strong_factor_has_its_share_of_everyones_risk():
    x, _ = simulate.exponential(3000)
    x[:, 2] = np.arange(3000) % 100 == 50
    rng = np.random.default_rng(1)
    target = simulate.censor(rng, rng.exponential(10 * np.exp(-3 * x[:, 2]) / simulate.rate(x)), 30)
    fitted = HarmonicCoxSurvivalAnalysis(gamma=1).fit(x, target)
    few, exact = (
        inspection.contributions(fitted, x[:1], 12, background=x, n_samples=n) for n in (48, 1500)
    )
    assert few.values[0, 2] == pytest.approx(exact.values[0, 2], 0.3)


def test_time_spans_and_gaps_suit_every_figure():
    table = X.assign(wait=pd.to_timedelta(X["tsize"], "D"), horTh=X["horTh"].mask(X.index % 7 == 0))
    fitted = HarmonicCoxSurvivalAnalysis().fit(table.drop(columns="tsize"), Y)
    effect = inspection.partial_effect(
        fitted, table.astype({"wait": "duration[ns][pyarrow]"}), "wait", times=900
    )
    assert plotting.plot_partial_effect(effect).get_xlabel() == "wait (days)"
    parts = inspection.contributions(fitted, table[:30], 900)
    assert plotting.plot_contributions(parts[2]).get_xlabel() == "Risk by time 900"
    with warnings.catch_warnings(action="ignore"):  # shap's own
        for column in ("wait", "horTh"):
            shap.plots.scatter(parts[:, column], show=False)
        for plot in (shap.plots.beeswarm, shap.plots.bar):
            plt.figure()
            plot(parts, show=False)
        shap.plots.waterfall(parts[0], show=False)
    plt.close("all")
