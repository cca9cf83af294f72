"""The fixed point, its solvers and its standard errors."""

import inspect

import numpy as np
import pandas as pd
import pytest
from lifelines import CoxPHFitter
from lifelines.datasets import load_rossi
from lifelines.exceptions import ConvergenceError, ConvergenceWarning, StatError, StatisticalWarning
from lifelines.fitters.coxph_fitter import SemiParametricPHFitter
from numpy.testing import assert_allclose
from sksurv.datasets import load_whas500

from pycox_dha import HarmonicCoxFitter

ROSSI = load_rossi().rename(columns={"week": "duration", "arrest": "event"})
ROW = np.arange(len(ROSSI))
FEW_EVENTS = pytest.mark.filterwarnings("ignore:The events are too few")
pytestmark = pytest.mark.filterwarnings("ignore:It appears your weights are not integers")


def whas500():
    X, y = load_whas500()
    return X.astype(float).assign(duration=y["lenfol"], event=y["fstat"])


def lifelines_fit(df, weights=1.0, arguments=None, **options):
    return CoxPHFitter(**arguments or {}).fit(
        df.assign(w=weights),
        "duration",
        "event",
        weights_col="w",
        fit_options={"precision": 1e-13, "r_precision": 1e-16},
        **options,
    )


def simulate(rng, n, truth=(0.8, -0.5)):
    x = rng.normal(size=(n, len(truth)))
    times, censoring = rng.exponential(size=n) / np.exp(x @ truth), rng.exponential(3, n)
    return pd.DataFrame(x).assign(duration=np.minimum(times, censoring), event=times <= censoring)


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {}),
        ({"penalizer": 0.1}, {}),
        ({"penalizer": np.linspace(0, 0.2, 7)}, {}),
        ({"penalizer": 0.05, "l1_ratio": 0.5}, {}),
        ({}, {"strata": ["wexp", "race"], "formula": "fin * age + prio"}),
    ],
)
def test_one_more_lifelines_round_moves_nothing(arguments, options):
    fitter = HarmonicCoxFitter(**arguments).fit(ROSSI, **options)
    again = lifelines_fit(ROSSI, fitter.harmonic_weights_, arguments, **options)
    assert_allclose(fitter.params_, again.params_, atol=1e-5)
    plain = lifelines_fit(ROSSI, 1.0, arguments, **options)
    assert_allclose(fitter.unweighted_.params_, plain.params_, atol=1e-5)
    assert np.abs(fitter.params_ - plain.params_).max() > 1e-3


@pytest.mark.parametrize(("gamma", "eps"), [(10, 0.5), (10, 0), (3, 0.1), (100, 0.5)])
def test_weights_are_the_formula_relative_to_the_stratum_mean(gamma, eps):
    df = ROSSI.assign(v=1 + ROW % 3)
    fitter = HarmonicCoxFitter(gamma=gamma, eps=eps).fit(df, strata="wexp", weights_col="v")
    h = df[fitter.params_.index] @ fitter.params_
    h -= (h * df.v).groupby(df.wexp).transform("sum") / df.v.groupby(df.wexp).transform("sum")
    weights = 1 / (np.exp(h) ** np.log10(gamma) + eps)
    assert_allclose(fitter.harmonic_weights_, weights / np.average(weights, weights=df.v))
    whole = weights * df.v
    assert fitter.effective_sample_size_ == pytest.approx(whole.sum() ** 2 / (whole**2).sum())


def test_gamma_one_is_lifelines():
    ours, theirs = HarmonicCoxFitter(gamma=1).fit(ROSSI, robust=False), lifelines_fit(ROSSI)
    pd.testing.assert_frame_equal(ours.summary, theirs.summary, rtol=1e-5)
    pd.testing.assert_frame_equal(HarmonicCoxFitter().fit(ROSSI).unweighted_.summary, ours.summary)
    for name in ("baseline_hazard_", "baseline_cumulative_hazard_", "baseline_survival_"):
        pd.testing.assert_frame_equal(getattr(ours, name), getattr(theirs, name))
    for name in ("AIC_partial_", "concordance_index_", "log_likelihood_"):
        assert getattr(ours, name) == pytest.approx(getattr(theirs, name))
    test = theirs.log_likelihood_ratio_test()
    assert ours.log_likelihood_ratio_test().p_value == pytest.approx(test.p_value)
    assert_allclose(ours.harmonic_weights_, 1)


@pytest.mark.parametrize(("penalizer", "weights"), [(0.1, 1.0), (0, 0.5 + ROW % 4)])
def test_the_log_likelihood_is_lifelines_under_a_penalty_or_weights(penalizer, weights):
    ours = HarmonicCoxFitter(gamma=1, penalizer=penalizer)
    ours.fit(ROSSI.assign(w=weights), weights_col="w")
    theirs = lifelines_fit(ROSSI, weights, {"penalizer": penalizer})
    assert ours.log_likelihood_ == pytest.approx(theirs.log_likelihood_)
    assert_allclose(*(fit.regressors.transform_df(ROSSI)["beta_"] for fit in (ours, theirs)))


@FEW_EVENTS
def test_both_solvers_converge_where_the_papers_loop_oscillates():
    df = whas500()
    newton, refit = (
        HarmonicCoxFitter(gamma=10, eps=0, solver=s).fit(df) for s in ("newton", "refit")
    )
    assert_allclose(refit.params_, newton.params_, atol=1e-4)
    assert_allclose(refit.standard_errors_, newton.standard_errors_, rtol=1e-3)
    assert newton.convergence_history_["step"].iloc[-1] < 1e-9


def test_the_refit_solver_takes_strata_entry_and_split_rows():
    options = {"strata": "wexp", "entry_col": "entry", "cluster_col": "id"}
    df = split(ROSSI.head(120).assign(id=ROW[:120]), 20)
    newton, refit = (
        HarmonicCoxFitter(penalizer=0.1, solver=s).fit(df, **options) for s in ("newton", "refit")
    )
    assert_allclose(refit.params_, newton.params_, atol=1e-5)


@FEW_EVENTS
def test_ten_rounds_are_the_papers_loop():
    df, weights = whas500(), 1.0
    for _ in range(10):
        used, model = weights, lifelines_fit(df, weights)
        weights = 1 / model.predict_partial_hazard(df)
        weights /= weights.mean()
    with pytest.warns(ConvergenceWarning, match="10 rounds did not reach"):
        fitter = HarmonicCoxFitter(gamma=10, eps=0, n_rounds=10).fit(df)
    assert_allclose(fitter.params_, model.params_, atol=1e-4)
    assert_allclose(fitter.harmonic_weights_, used, rtol=1e-3)
    assert (fitter.convergence_history_["gamma"] == 10).sum() == 9
    assert_allclose(fitter.compute_residuals(df, "score").sum(), 0, atol=1e-3)


@FEW_EVENTS
def test_a_hard_case_is_reached_through_smaller_gammas():
    df = whas500()
    fitter = HarmonicCoxFitter(gamma=1e6).fit(df)
    assert fitter.convergence_history_["gamma"].nunique() > 2
    assert_allclose(fitter.params_, lifelines_fit(df, fitter.harmonic_weights_).params_, atol=1e-5)


def test_l1_gives_exact_zeros_with_no_standard_error():
    fitter = HarmonicCoxFitter(penalizer=0.02, l1_ratio=1).fit(ROSSI)
    # The solver sets these to 0, so no rounding is involved.
    assert fitter.params_.index[fitter.params_ == 0].tolist() == ["paro"]
    assert fitter.standard_errors_.isna().tolist() == (fitter.params_ == 0).tolist()


def test_both_solvers_agree_under_l1():
    df = ROSSI[["duration", "event", "age", "prio", "paro"]]
    newton, refit = (
        HarmonicCoxFitter(penalizer=0.03, l1_ratio=1, solver=s).fit(df) for s in ("newton", "refit")
    )
    assert_allclose(refit.summary, newton.summary, atol=1e-4)
    assert refit.params_["paro"] == pytest.approx(0, abs=1e-12)


def test_l1_picks_the_signal_from_more_columns_than_rows():
    df = simulate(np.random.default_rng(0), 100, [1.5, -1.5] + [0] * 148)
    params = HarmonicCoxFitter(penalizer=0.15, l1_ratio=1).fit(df).params_
    assert params[0] > 0.3 > params[2:].abs().max()
    assert params[1] < -0.3
    assert (params == 0).mean() > 0.9


@FEW_EVENTS
@pytest.mark.parametrize("penalizer", [0, 0.1])
def test_the_sandwich_is_the_infinitesimal_jackknife_of_the_whole_fit(penalizer):
    df = ROSSI.assign(entry=ROSSI.duration * (ROW % 3) // 4, site=ROW % 12, v=1.0 + ROW % 5)
    options = {"strata": "wexp", "entry_col": "entry", "cluster_col": "site", "weights_col": "v"}

    def fit(site=-1, nudge=0.0):
        nudged = df.assign(v=df.v * (1 + nudge * (df.site == site)))
        model = HarmonicCoxFitter(gamma=10, penalizer=penalizer)
        return model.fit(nudged, **options, fit_options={"precision": 1e-12})

    slopes = np.array([fit(s, 1e-4).params_ - fit(s, -1e-4).params_ for s in range(12)]) / 2e-4
    fitter = fit()
    assert_allclose(fitter.variance_matrix_, slopes.T @ slopes, rtol=1e-5, atol=1e-10)
    assert_allclose(fitter.standard_errors_**2, np.diag(fitter.variance_matrix_))
    by_site = fitter.compute_residuals(df, "delta_beta").groupby(df.site).sum()
    assert_allclose(by_site, slopes, atol=1e-7)


def test_intervals_cover_the_truth_in_matched_pairs():
    rng, covered = np.random.default_rng(0), []
    for _ in range(200):
        df = simulate(rng, 1000).assign(pair=np.arange(1000) // 2)
        lower, upper = HarmonicCoxFitter().fit(df, strata="pair").confidence_intervals_.values.T
        covered.append((lower < [0.8, -0.5]) & (upper > [0.8, -0.5]))
    assert 0.93 <= np.mean(covered) <= 0.97


def test_reweighting_moves_concordance_to_the_low_risk_group():
    rng, n = np.random.default_rng(0), 20_000
    z, x1, x2 = rng.random(n) < 0.3, rng.normal(size=n), rng.normal(size=n)
    times = rng.exponential(size=n) / (0.05 * np.exp(4 * z + np.where(z, x1, x2)))
    df = pd.DataFrame({"z": z, "a": x1, "b": x2, "duration": times.clip(0, 1), "event": times < 1})
    fitter = HarmonicCoxFitter().fit(df[: n // 2])
    low, high = (
        fitter.score(rows, "concordance_index")
        - fitter.unweighted_.score(rows, "concordance_index")
        for _, rows in df[n // 2 :].groupby("z")
    )
    assert low > 0.14
    assert high < 0


def split(df, time):
    """Cut each row that spans `time` in two."""
    df = df if "entry" in df else df.assign(entry=0)
    spans = (df.entry < time) & (time < df.duration)
    early, late = df[spans].assign(duration=time, event=0), df[spans].assign(entry=time)
    return pd.concat([late, df[~spans], early])


@pytest.mark.parametrize("penalizer", [0, 0.1])
def test_splitting_rows_changes_nothing(penalizer):
    df = ROSSI.assign(id=ROW, v=1 + ROW % 3)
    pieces = pd.concat([split(split(df[df.age < 24], 20), 30.5), split(df[df.age >= 24], 99)])
    options = {"strata": "wexp", "cluster_col": "id", "weights_col": "v"}
    whole = HarmonicCoxFitter(penalizer=penalizer).fit(df, **options)
    cut = HarmonicCoxFitter(penalizer=penalizer).fit(pieces, entry_col="entry", **options)
    assert_allclose(cut.summary, whole.summary, rtol=1e-7)
    assert_allclose(cut.harmonic_weights_, whole.harmonic_weights_[pieces.index])
    assert_allclose(cut.predict_survival_function(df, 40), whole.predict_survival_function(df, 40))
    assert cut.effective_sample_size_ == pytest.approx(whole.effective_sample_size_)
    assert cut.concordance_index_ == pytest.approx(whole.concordance_index_)
    assert cut.score(pieces) == pytest.approx(whole.score(df))


def test_overlapping_rows_of_a_subject_are_refused_by_name():
    pieces = split(ROSSI.assign(id=[f"p{i}" for i in ROW]), 20)
    pieces.loc[(pieces.id == "p7") & (pieces.entry > 0), "entry"] = 15
    with pytest.raises(ValueError, match="Subject 'p7' has overlapping"):
        HarmonicCoxFitter().fit(pieces, entry_col="entry", cluster_col="id")


@pytest.mark.parametrize("scale", [1e-200, 1 / 864, 1e6])
def test_the_scale_of_the_weights_does_not_matter(scale):
    first, second = (
        HarmonicCoxFitter(penalizer=0.1).fit(ROSSI.assign(v=(1 + ROW % 3) * s), weights_col="v")
        for s in (1, scale)
    )
    assert_allclose(first.summary, second.summary)
    assert_allclose(first.baseline_survival_, second.baseline_survival_)


def test_a_weight_of_zero_drops_the_row():
    fitter = HarmonicCoxFitter().fit(ROSSI.assign(v=ROW % 3 > 0), weights_col="v")
    without = HarmonicCoxFitter().fit(ROSSI[ROW % 3 > 0])
    assert_allclose(fitter.summary, without.summary)
    assert_allclose(fitter.harmonic_weights_, without.harmonic_weights_.reindex(ROW, fill_value=0))


def test_initial_point_is_on_the_coefficient_scale_and_changes_no_result():
    first = HarmonicCoxFitter(gamma=1).fit(ROSSI)
    for start, n_steps in ((first.params_[::-1], 1), (np.full(7, 50.0), 9)):
        copy = start.copy()
        second = HarmonicCoxFitter(gamma=1).fit(ROSSI, initial_point=start)
        assert (start == copy).all()
        assert len(second.convergence_history_) <= n_steps
        assert second.log_likelihood_ratio_test().p_value == pytest.approx(
            first.log_likelihood_ratio_test().p_value
        )


@pytest.mark.parametrize("solver", ["newton", "refit"])
@pytest.mark.parametrize("leak", [ROSSI.event, -ROSSI.duration])
def test_separation_is_an_error_that_a_penalty_cures(leak, solver):
    df = ROSSI.assign(leak=leak)
    with pytest.raises(ConvergenceError, match=r"'leak' grows without limit.*penalizer=0.01"):
        HarmonicCoxFitter(solver=solver).fit(df)
    assert HarmonicCoxFitter(penalizer=0.01).fit(df).params_["leak"] > 0


def test_a_rare_level_with_no_events_is_named_and_leaves_the_rest_alone():
    rare = np.isin(ROW, ROW[ROSSI.event == 0][:4])
    with pytest.warns(ConvergenceWarning, match="'rare' has no finite estimate"):
        fitter = HarmonicCoxFitter().fit(ROSSI.assign(rare=rare))
    without = HarmonicCoxFitter().fit(ROSSI[~rare])
    assert fitter.summary.loc["rare", ["se(coef)", "p"]].isna().all()
    assert_allclose(fitter.unweighted_.params_[:-1], without.unweighted_.params_, atol=1e-5)
    assert_allclose(fitter.summary["z"][:-1], without.summary["z"], atol=0.05)
    influence = fitter.compute_residuals(ROSSI.assign(rare=rare), "delta_beta")
    assert_allclose(np.linalg.norm(influence, axis=0)[:-1], fitter.standard_errors_[:-1])


@pytest.mark.parametrize("solver", ["newton", "refit"])
def test_no_convergence_is_an_error_with_a_remedy(solver):
    with pytest.raises(ConvergenceError, match="max_steps"):
        HarmonicCoxFitter(solver=solver).fit(ROSSI, fit_options={"max_steps": 1})


@FEW_EVENTS
def test_a_few_events_all_at_high_risk_have_no_fixed_point():
    df = pd.DataFrame({"x": np.arange(40), "duration": 9, "event": 0})
    df.loc[[39, 36, 37], ["duration", "event"]] = [[1, 1], [2, 1], [3, 1]]
    assert HarmonicCoxFitter().fit(df).params_["x"] > 0
    with pytest.raises(ConvergenceError, match=r"no fixed point.*penalizer=0.01"):
        HarmonicCoxFitter(gamma=10).fit(df)
    assert HarmonicCoxFitter(gamma=10, penalizer=0.01).fit(df).params_["x"] > 0


def test_invalid_statistics_are_refused_and_not_printed(capsys):
    fitter = HarmonicCoxFitter().fit(ROSSI)
    for statistic in (fitter.log_likelihood_ratio_test, lambda: fitter.AIC_partial_):
        with pytest.raises(StatError, match="not valid"):
            statistic()
    wald = fitter.params_ @ np.linalg.solve(fitter.variance_matrix_, fitter.params_)
    fitter.print_summary()
    text = capsys.readouterr().out
    assert f"Wald test = {wald:.2f} on 7 df" in text
    assert f"effective sample size = {fitter.effective_sample_size_:.2f}" in text
    assert "AIC" not in text
    assert "likelihood" not in text


def test_too_few_clusters_for_a_sandwich_are_reported():
    with pytest.warns(StatisticalWarning, match="rest on 3 clusters"):
        fitter = HarmonicCoxFitter().fit(ROSSI.assign(site=ROW % 3), cluster_col="site")
    assert np.isnan(fitter.wald_test().p_value)
    with pytest.raises(ValueError, match="cluster_col holds one value"):
        HarmonicCoxFitter().fit(ROSSI.assign(site=1), cluster_col="site")


def test_the_private_parts_of_lifelines_that_we_use_have_not_moved():
    optimiser = inspect.signature(SemiParametricPHFitter._newton_raphson_for_efron_model)
    assert list(optimiser.parameters)[:6] == ["self", "X", "T", "E", "weights", "entries"]
    ours, theirs = (inspect.signature(c.fit).parameters for c in (HarmonicCoxFitter, CoxPHFitter))
    assert list(ours) == [*theirs, "frequency_col"]
    public = {name for name in dir(lifelines_fit(ROSSI)) if not name.startswith("_")}
    missing = public - set(dir(HarmonicCoxFitter().fit(ROSSI)))
    assert missing == {"durations", "entries", "event_observed", "model", "weights"}
