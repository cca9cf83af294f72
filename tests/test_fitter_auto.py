"""The choice of gamma, and the default's coefficients, intervals and curves."""

import copy

import numpy as np
import pandas as pd
import pytest
from lifelines import KaplanMeierFitter
from lifelines.exceptions import StatisticalWarning
from numpy.testing import assert_allclose

from pycox_dha import HarmonicCoxFitter, load, save
from pycox_dha._fitter import _newton


def cohort(rng, n, truth, rate):
    x = rng.normal(size=(n, len(truth)))
    times, exits = rng.exponential(size=n) / (rate * np.exp(x @ truth)), rng.uniform(0, 2, n)
    return pd.DataFrame(x).assign(duration=np.minimum(times, exits), event=times <= exits)


def two_groups(rng, n):
    z, x1, x2 = rng.random(n) < 0.3, *rng.normal(size=(2, n))
    rate = 0.05 * np.exp(4 * z + np.where(z, x1, x2))
    times = rng.exponential(size=n) / rate
    df = pd.DataFrame({"z": z, "a": x1, "b": x2, "duration": times.clip(0, 1), "event": times < 1})
    return df, -np.expm1(-rate)


FEW = cohort(np.random.default_rng(0), 600, [1, 0, 0], 0.025)
MANY = cohort(np.random.default_rng(0), 1500, [0.8, -0.5, 0], 1)


def summary(fitter, capsys):
    fitter.print_summary()
    return capsys.readouterr().out


def test_plentiful_events_get_the_whole_reweighting(capsys):
    fitter = HarmonicCoxFitter().fit(MANY)
    assert (fitter.gamma, fitter.gamma_) == ("auto", 10)
    assert_allclose(fitter.summary, HarmonicCoxFitter(gamma=10).fit(MANY).summary)
    assert "because = the events support it" in summary(fitter, capsys)


@pytest.mark.parametrize("arguments", [{}, {"solver": "refit"}, {"n_rounds": 10}])
def test_few_events_get_the_ordinary_fit_and_its_tests(arguments, capsys):
    fitter = HarmonicCoxFitter(**arguments).fit(FEW)
    assert fitter.gamma_ == 1
    assert_allclose(fitter.summary, fitter.unweighted_.summary)
    assert fitter.log_likelihood_ratio_test().p_value < 0.01
    assert "45 are needed" in summary(fitter, capsys)
    assert HarmonicCoxFitter(**arguments).fit(FEW, robust=True).robust


def test_an_explicit_gamma_is_obeyed_with_a_warning():
    with pytest.warns(StatisticalWarning, match="too few for gamma=10"):
        assert HarmonicCoxFitter(gamma=10).fit(FEW).gamma_ == 10


def test_weights_that_cost_precision_must_change_something(capsys):
    rng = np.random.default_rng(0)
    fitter = HarmonicCoxFitter().fit(cohort(rng, 2000, [2, 2], 0.3))
    assert fitter.gamma_ < 4
    assert "cost precision" in summary(fitter, capsys)
    assert HarmonicCoxFitter().fit(two_groups(rng, 2000)[0]).gamma_ == 10


def test_the_default_steps_down_where_a_solve_fails(monkeypatch, capsys):
    def newton(equation, coef, harmonic, progress, original=_newton._newton):
        point, converged = original(equation, coef, harmonic, progress)
        return point, converged and harmonic.gamma < 4

    monkeypatch.setattr(_newton, "_newton", newton)
    fitter = HarmonicCoxFitter().fit(MANY)
    assert fitter.gamma_ == pytest.approx(10**0.5)
    assert "no fixed point" in summary(fitter, capsys)


def test_events_count_for_what_they_are_worth():
    def gamma(df, penalizer=0.0, **options):
        return HarmonicCoxFitter(penalizer=penalizer).fit(df, **options).gamma_

    copies = pd.concat([FEW.assign(id=FEW.index)] * 10)
    assert gamma(FEW.assign(n=10), frequency_col="n") == gamma(copies.drop(columns="id")) > 1
    assert gamma(copies, cluster_col="id") == gamma(FEW.assign(v=10), weights_col="v") == 1
    assert gamma(MANY.assign(site=MANY.index % 20), cluster_col="site") == 10
    assert gamma(MANY.assign(v=np.where(MANY.index < 30, 1, 1e-3)), weights_col="v") == 1
    assert gamma(MANY.assign(s=np.maximum(MANY.index, 40)), strata="s") == 1
    wide = cohort(np.random.default_rng(0), 300, [0.5] + [0] * 59, 1)
    assert gamma(wide) == 1 < gamma(wide, penalizer=5.0)


def test_copies_keep_the_choice_and_choose_again(tmp_path, capsys):
    fitter = HarmonicCoxFitter().fit(FEW)
    save(fitter, tmp_path / "model")
    for other in (copy.deepcopy(fitter), load(tmp_path / "model")):
        assert summary(other, capsys) == summary(fitter, capsys)
        assert (other.gamma_, other.fit(MANY).gamma_) == (1, 10)


def test_each_cut_of_follow_up_gets_its_own_gamma():
    ratios = HarmonicCoxFitter().fit(MANY).compute_followup_hazard_ratios(MANY, [0.01, 2])
    assert ratios.attrs["gamma"] == {0.01: 1, 2: 10}


@pytest.mark.parametrize(("n_columns", "rate"), [(3, 0.012), (3, 0.06), (8, 0.11)])
def test_few_events_leave_effects_unbiased_and_covered(n_columns, rate):
    rng, truth, rows = np.random.default_rng(0), np.eye(n_columns)[0], []
    for _ in range(150):
        fitter = HarmonicCoxFitter().fit(cohort(rng, 800, truth, rate))
        lower, upper = fitter.confidence_intervals_.to_numpy().T
        rows.append([fitter.params_[0], np.mean((lower < truth) & (truth < upper))])
    mean, covered = np.mean(rows, axis=0)
    assert mean == pytest.approx(1, abs=0.07)
    assert covered >= 0.92


def test_a_dozen_clusters_are_enough_for_the_default():
    rng, covered = np.random.default_rng(0), []
    for _ in range(150):
        df = cohort(rng, 600, [0.5, 0], 1).assign(site=np.arange(600) % 12)
        lower, upper = (
            HarmonicCoxFitter().fit(df, cluster_col="site").confidence_intervals_.T.values
        )
        covered.append((lower < [0.5, 0]) & (upper > [0.5, 0]))
    assert np.mean(covered) >= 0.92


@pytest.mark.parametrize(("truth", "gamma"), [([3.0], 10), ([0.5] * 3, 10), ([0.7] * 8, "auto")])
def test_risks_are_about_as_good_as_plain_cox_in_every_fifth(truth, gamma):
    rng, squares = np.random.default_rng(0), 0
    new = rng.normal(size=(500, len(truth)))
    new = new[np.argsort(new @ truth)]
    for _ in range(20):
        fitter = HarmonicCoxFitter(gamma=gamma).fit(cohort(rng, 1500, truth, 0.4))
        risk = -np.expm1(-0.04 * np.exp(new @ truth))
        errors = [m.predict_risk(new, 0.1) - risk for m in (fitter, fitter.unweighted_)]
        squares += np.square(errors).reshape(2, 5, -1).mean(axis=2)
    assert np.sqrt(squares[0] / squares[1]).max() < 1.3


def test_low_risks_gain_and_curves_keep_the_order_of_the_scores():
    rng = np.random.default_rng(0)
    fitter, (new, risk) = HarmonicCoxFitter().fit(two_groups(rng, 5000)[0]), two_groups(rng, 5000)
    ours, plain = (m.predict_risk(new, 1) - risk for m in (fitter, fitter.unweighted_))
    assert np.linalg.norm(ours[~new.z]) < 0.6 * np.linalg.norm(plain[~new.z])
    assert abs(ours[new.z].mean()) < 0.02
    far = new.assign(b=new.b * 10)
    hazard = fitter.predict_cumulative_hazard(far, 1).iloc[0]
    assert (np.diff(hazard[fitter.predict_partial_hazard(far).argsort()]) > 0).all()


def test_calibration_does_not_undo_a_penalty():
    df = cohort(np.random.default_rng(0), 400, np.zeros(80), 1)
    fitter = HarmonicCoxFitter(gamma=10, penalizer=2.0).fit(df)
    assert fitter.predict_risk(df, 1).std() < 1.3 * fitter.unweighted_.predict_risk(df, 1).std()


def test_a_wild_row_that_survives_leaves_the_other_curves_alone():
    wild = MANY.copy()
    wild.loc[wild.duration.mask(wild.event).idxmax(), 0] = 20
    ours, clean = (HarmonicCoxFitter().fit(df).predict_risk(MANY, 1) for df in (wild, MANY))
    assert np.abs(ours - clean).mean() < 0.06


def test_small_tied_strata_keep_the_partial_likelihoods_effect():
    df = MANY.assign(duration=np.ceil(MANY.duration), pair=MANY.index // 2)
    fitter = HarmonicCoxFitter(gamma=1).fit(df, strata="pair")
    hazard = fitter.predict_cumulative_hazard(df.assign(pair=0), 1).iloc[0]
    assert_allclose(
        hazard, fitter.baseline_cumulative_hazard_[0][1] * fitter.predict_partial_hazard(df)
    )


@pytest.mark.parametrize("gamma", ["auto", 1])
def test_when_half_die_at_once_curves_follow_kaplan_meier(gamma):
    rng = np.random.default_rng(0)
    x = rng.normal(size=4000)
    times = rng.exponential(size=4000) / (0.7 * np.exp(1.5 * x))
    df = pd.DataFrame({0: x, "duration": np.ceil(times).clip(0, 4), "event": times <= 4})
    fitter = HarmonicCoxFitter(gamma=gamma).fit(df)
    curves = fitter.predict_survival_function(df)
    marginal = KaplanMeierFitter().fit(df.duration, df.event).predict(curves.index)
    assert_allclose(curves.mean(axis=1), marginal, atol=0.005)
    assert_allclose(curves.iloc[0], np.exp(-0.7 * np.exp(1.5 * x)), atol=0.03)
    assert_allclose(fitter.baseline_survival_, fitter.predict_survival_function(df[[0]].mean()))
