"""Predictions, scores, residuals, summaries and plots."""

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from lifelines.datasets import load_rossi
from lifelines.exceptions import ProportionalHazardAssumptionError
from lifelines.statistics import proportional_hazard_test
from lifelines.utils import k_fold_cross_validation
from matplotlib import pyplot as plt
from numpy.testing import assert_allclose

from pycox_dha import ExtrapolationWarning, HarmonicCoxFitter
from pycox_dha._fitter._diagnostics import hazard_check

DF = load_rossi().rename(columns={"week": "duration", "arrest": "event"})
ROW = np.arange(len(DF))
FITTED = HarmonicCoxFitter().fit(DF)
STRATIFIED = HarmonicCoxFitter().fit(DF, strata=["wexp", "fin"])
PLAIN = CoxPHFitter().fit(
    DF, "duration", "event", fit_options={"precision": 1e-14, "r_precision": 0}
)


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


def test_without_reweighting_predictions_and_scores_are_lifelines():
    ours, after = FITTED.unweighted_, ROW % 3 * 4.0
    for method in ("predict_log_partial_hazard", "predict_partial_hazard", "predict_median"):
        expected = getattr(PLAIN, method)(DF)
        pd.testing.assert_series_equal(getattr(ours, method)(DF), expected, check_index_type=False)
    for method in ("predict_survival_function", "predict_cumulative_hazard"):
        assert_allclose(getattr(ours, method)(DF), getattr(PLAIN, method)(DF), rtol=1e-6)
    rows, after = DF[after > 0], after[after > 0]
    expected = PLAIN.predict_survival_function(rows, [1, 7], after)
    assert_allclose(ours.predict_survival_function(rows, [1, 7], after), expected)
    for method in ("log_likelihood", "concordance_index"):
        assert ours.score(rows, method) == pytest.approx(PLAIN.score(rows, method))


def test_predictions_are_an_ordinary_cox_fit_on_the_weighted_score():
    score = FITTED.predict_log_partial_hazard(DF)
    assert_allclose(score, (DF - DF.mean())[FITTED.params_.index] @ FITTED.params_)
    rows = DF[["duration", "event"]].assign(score=score)
    expected = CoxPHFitter().fit(rows, "duration", "event").predict_survival_function(rows)
    assert_allclose(FITTED.predict_survival_function(DF), expected, atol=0.005)
    assert_allclose(FITTED.baseline_survival_, FITTED.predict_survival_function(DF.mean()))


def test_times_are_answered_as_asked_with_true_steps():
    curves = STRATIFIED.predict_survival_function(DF, [30.9, 0, 30, 30, 0.99])
    assert curves.index.tolist() == [30.9, 0, 30, 30, 0.99]
    at_30 = STRATIFIED.predict_survival_function(DF, 30).iloc[0]
    assert_allclose(curves, [at_30, np.ones(len(DF)), at_30, at_30, np.ones(len(DF))])
    chosen = HarmonicCoxFitter().fit(DF, timeline=range(0, 50, 10))
    assert chosen.predict_survival_function(DF).index.tolist() == [0, 10, 20, 30, 40]
    assert_allclose(chosen.predict_percentile(DF, 0.9), FITTED.predict_percentile(DF, 0.9))


def test_past_follow_up_curves_stay_flat_and_the_median_is_infinite():
    with pytest.warns(ExtrapolationWarning, match="stay flat") as caught:
        curves = FITTED.predict_survival_function(DF, [52, 100])
    assert caught[0].filename == __file__
    assert_allclose(curves.loc[100], curves.loc[52])
    assert (np.isinf(FITTED.predict_median(DF)) == (curves.loc[52] > 0.5)).all()


@pytest.mark.parametrize("fitter", [FITTED, STRATIFIED])
def test_conditional_predictions_are_ratios_of_the_whole_curve(fitter):
    after = ROW % 20
    whole = fitter.predict_survival_function(DF, range(53)).to_numpy()
    ratios = np.where(np.arange(53)[:, None] >= after, whole / whole[after, ROW], np.nan)
    assert_allclose(fitter.predict_survival_function(DF, 9, after).iloc[0], ratios[after + 9, ROW])
    means = fitter.predict_restricted_mean(DF, 52 - after, conditional_after=after)
    assert_allclose(means, np.nansum(ratios[:-1], axis=0))
    first = np.where((ratios <= 0.8).any(axis=0), (ratios <= 0.8).argmax(axis=0), np.inf)
    assert_allclose(fitter.predict_percentile(DF, 0.8, after), first - after)
    with pytest.raises(ValueError, match="different orders"):
        fitter.predict_median(DF, pd.Series(after)[::-1])


def test_one_row_is_predicted_as_in_a_batch():
    for row in (DF.iloc[[9]], DF.iloc[9]):
        alone, together = (STRATIFIED.predict_survival_function(rows)[9] for rows in (row, DF))
        pd.testing.assert_series_equal(alone, together, rtol=1e-12)
        assert STRATIFIED.predict_percentile(row, 0.9) == STRATIFIED.predict_percentile(DF, 0.9)[9]
    array = DF[FITTED.params_.index].to_numpy()
    pd.testing.assert_series_equal(*map(FITTED.predict_partial_hazard, (array, DF)), rtol=1e-12)
    assert FITTED.predict_survival_function(DF[:0], [1, 2]).shape == (2, 0)


def test_a_prediction_too_large_for_memory_is_refused():
    with pytest.raises(ValueError, match="times="):
        FITTED.predict_survival_function(DF, np.zeros(2_000_000))


def test_each_stratum_has_its_own_baseline():
    table = STRATIFIED.baseline_cumulative_hazard_
    assert table.columns.tolist() == [(0, 0), (0, 1), (1, 0), (1, 1)]
    rows = pd.DataFrame(table.columns.tolist(), columns=["wexp", "fin"])
    rows = rows.assign(**DF.mean()[STRATIFIED.params_.index])
    assert_allclose(STRATIFIED.predict_cumulative_hazard(rows), table)


def test_cross_validation_runs_beside_lifelines():
    fitters = [HarmonicCoxFitter(gamma=1), CoxPHFitter(), HarmonicCoxFitter()]
    one, plain, ten = k_fold_cross_validation(fitters, DF, "duration", "event", k=3, seed=0)
    assert_allclose(one, plain, rtol=1e-4)
    assert_allclose(ten, plain, rtol=0.02)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # lifelines takes the log of 0
@pytest.mark.parametrize("kind", ["martingale", "deviance", "schoenfeld", "scaled_schoenfeld"])
def test_residuals_without_reweighting_are_lifelines_in_the_input_order(kind):
    expected = PLAIN.compute_residuals(DF, kind).sort_index()
    ours = FITTED.unweighted_.compute_residuals(DF, kind)
    pd.testing.assert_frame_equal(ours, expected, atol=1e-6, check_index_type=False)


def test_weighted_residuals_balance_under_entry():
    df = DF.assign(entry=DF.duration // 3)
    fitter = HarmonicCoxFitter().fit(df, entry_col="entry", strata="mar")
    residuals = fitter.compute_residuals(df, "schoenfeld")
    assert_allclose(fitter.harmonic_weights_[residuals.index] @ residuals, 0, atol=1e-5)
    assert_allclose(fitter.compute_residuals(df, "scaled_schoenfeld").mean(), 0, atol=1e-6)
    martingale = fitter.compute_residuals(df, "martingale")["martingale"]
    risk = fitter.predict_risk(df, df.duration - df.entry, conditional_after=df.entry)
    assert_allclose(martingale, df.event + np.log1p(-risk), atol=1e-12)
    assert martingale.sum() == pytest.approx(0, abs=1e-9)
    with pytest.raises(ValueError, match="needs the 432 training rows"):
        fitter.compute_residuals(df[1:], "schoenfeld")


def test_the_hazard_check_is_lifelines_on_the_unweighted_fit(capsys):
    FITTED.check_assumptions(DF.set_axis(ROW % 5))
    ours = capsys.readouterr().out
    PLAIN.check_assumptions(DF)
    assert "Variable 'age' failed" in ours
    assert ours[ours.index("1. Variable") :] in capsys.readouterr().out
    with pytest.raises(ProportionalHazardAssumptionError):
        FITTED.check_assumptions(DF, raise_on_fail=True)
    axes = FITTED.check_assumptions(DF, show_plots=True, plot_n_bootstraps=0, columns=["age"])
    assert len(axes[0][0].collections[0].get_offsets()) == DF.event.sum()
    with pytest.raises(AttributeError, match="check_assumptions"):
        proportional_hazard_test(FITTED, DF)


def test_the_hazard_check_keeps_its_size_with_weights_strata_and_entry():
    rng, statistics = np.random.default_rng(0), []
    for _ in range(40):
        x, entry, stratum = rng.normal(size=(300, 5)), rng.random(300), np.arange(300) % 3
        df = pd.DataFrame(x).assign(entry=entry, s=stratum, v=rng.lognormal(0, 0.7, 300))
        df["duration"] = entry + rng.exponential(size=300) * np.exp(stratum - 0.5 * x[:, 0])
        fitter = HarmonicCoxFitter(strata="s").fit(
            df, event_col=None, entry_col="entry", weights_col="v"
        )
        check = hazard_check(fitter._fit, df)
        statistics.append(proportional_hazard_test(check, check.rows, "km").test_statistic)
    assert np.mean(statistics) == pytest.approx(1, abs=0.3)


def test_followup_hazard_ratios_keep_the_settings_and_formula():
    fitter = HarmonicCoxFitter(gamma=30).fit(DF, strata="mar", formula="age + C(fin)")
    ratios = fitter.compute_followup_hazard_ratios(DF, [52, 30])
    assert_allclose(ratios.loc[52], fitter.hazard_ratios_)
    cut = DF.assign(duration=DF.duration.clip(0, 30), event=DF.event * (DF.duration <= 30))
    assert_allclose(
        ratios.loc[30], fitter.fit(cut, strata="mar", formula="age + C(fin)").hazard_ratios_
    )


def test_the_forest_plot_shows_the_sandwich_intervals():
    bars = FITTED.plot(columns=["prio"]).containers[0][2][0].get_segments()
    assert_allclose(bars[0][:, 0], FITTED.confidence_intervals_.loc["prio"])


def test_partial_effects_are_predictions_at_the_typical_row():
    df = DF.assign(city=np.where(ROW % 3, "a", "b"))
    fitter = HarmonicCoxFitter().fit(df, strata="mar", formula="age + city + prio")
    axes = fitter.plot_partial_effects_on_outcome(["age", "city"], [[20.5, "b"], [40, "a"]])
    rows = pd.DataFrame({"age": [20.5, 40, 23], "city": ["b", "a", "a"], "prio": 2})
    for stratum, ax in enumerate(axes):
        expected = fitter.predict_survival_function(rows.assign(mar=stratum))
        assert_allclose([line.get_ydata() for line in ax.lines], expected.T)
    assert len(axes) == 2


def test_users_text_stays_text(capsys):
    name = r"_cost $\bad{$ <b>&"
    fitter = HarmonicCoxFitter().fit(DF.rename(columns={"age": name, "duration": "<i>"}), "<i>")
    fitter.print_summary(style="html")
    html = capsys.readouterr().out
    assert "&lt;b&gt;&amp;" in html
    assert "<b>" not in html
    assert "<i>" not in html
    fitter.print_summary(style="latex")
    latex = capsys.readouterr().out
    assert r"\_cost \$\textbackslash bad\{\$ <b>\&" in latex
    assert r"95\%" in latex
    forest, effects = fitter.plot(), fitter.plot_partial_effects_on_outcome(name, [20, 30])
    for ax in (forest, effects):
        ax.figure.canvas.draw()
    assert name in [text.get_text() for text in forest.get_yticklabels()]
    assert effects.get_legend().get_texts()[0].get_text() == f"{name}=20"


def test_an_unfitted_model_says_so():
    with pytest.raises(AttributeError, match="call `fit` first"):
        HarmonicCoxFitter().predict_median(DF)
    assert repr(HarmonicCoxFitter()) == "<pycox_dha.HarmonicCoxFitter>"


@pytest.mark.parametrize("fitter", [FITTED, STRATIFIED])
def test_conditional_curves_are_right_at_their_default_times(fitter):
    curves = fitter.predict_survival_function(DF, conditional_after=20.5)
    later = fitter.predict_survival_function(DF, np.minimum(curves.index + 20.5, 52))
    assert_allclose(curves, later / fitter.predict_survival_function(DF, 20.5).iloc[0])


@pytest.mark.parametrize("kind", [list, tuple, pd.Index, np.array])
def test_partial_effects_take_any_sequence_of_columns(kind):
    ax = FITTED.plot_partial_effects_on_outcome(kind(["fin", "mar"]), np.eye(2, dtype=int))
    assert [line.get_label() for line in ax.lines] == ["fin=1, mar=0", "fin=0, mar=1", "baseline"]
    plt.close(ax.figure)
