"""Predicted risk is right on average: reweighted, however training ended, and past the end."""

import numpy as np
import pandas as pd
import pytest
import simulate
import torch
import torchtuples as tt
from adapters import ADAPTERS, EstimatorDeepSurv, EstimatorDHA, PycoxDHA
from lifelines import KaplanMeierFitter

from pycox_dha import DHA, ExtrapolationWarning, HarmonicCoxPH, load, save
from pycox_dha.losses import HarmonicCoxPHLoss

every_model = pytest.mark.parametrize("kind", ADAPTERS)
both_nets = pytest.mark.parametrize("kind", [DHA, HarmonicCoxPH])


def cohort(n, rate, effect, columns=3, seed=0):
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(n, columns)))
    rates = rate * np.exp(effect * x[0].to_numpy())
    return x, simulate.censor(rng, rng.exponential(1 / rates), 3), rates


def mlp(columns):
    torch.manual_seed(0)
    return tt.practical.MLPVanilla(columns, [32, 32], 1, True, 0.1, output_bias=False)


@every_model
def test_auto_follows_the_events(kind, tmp_path, monkeypatch):
    monkeypatch.setattr("pycox_dha._training.trainer.MAX_EPOCHS", 10)
    few, many = cohort(2000, 0.004, 1)[:2], cohort(1500, 1, 0.5)[:2]
    for (x, target), gamma in ((few, 1), (many, 10)):
        model = kind(gamma="auto").fit(x, *target).model
        assert (model.gamma, model.gamma_) == ("auto", pytest.approx(gamma))
        save(model, tmp_path / "model.dha")
        net = model.net if isinstance(model, HarmonicCoxPH) else None
        assert load(tmp_path / "model.dha", net).gamma_ == model.gamma_
    with pytest.warns(Warning, match="too few for gamma=3"):
        assert kind(gamma=3).fit(few[0], *few[1]).model.gamma_ == 3
    with pytest.raises(ValueError, match="'auto' or a number"):
        kind(gamma="Auto").fit(few[0], *few[1])


@every_model
def test_only_dha_is_unweighted_by_default(kind):
    assert kind().model.gamma == (1 if kind.is_dha else "auto")


def test_the_loss_alone_follows_the_events_of_its_batch():
    torch.manual_seed(0)
    scores, durations = torch.randn(2, 200)
    for n_events, gamma in ((10, 1), (200, 10)):
        batch = scores, durations, torch.arange(200) < n_events
        torch.testing.assert_close(HarmonicCoxPHLoss()(*batch), HarmonicCoxPHLoss(gamma)(*batch))


@every_model
def test_reweighted_curves_are_right_in_every_fifth_of_risk(kind):
    x, target, _ = cohort(3000, 1, 2)
    model, (new, _, rates) = kind(gamma=10).fit(x, *target), cohort(1000, 1, 2, seed=1)
    for rows in np.array_split(np.argsort(rates), 5):
        time = min(0.7 / np.median(rates[rows]), 2)  # at which this fifth's risk is worth knowing
        predicted = model.survival(new.iloc[rows], time).mean()
        assert predicted == pytest.approx(np.exp(-time * rates[rows]).mean(), abs=0.05)


@every_model
def test_rare_events_keep_their_mean_risk(kind):
    x, target, _ = cohort(5000, 0.0025, 1)
    new, _, rates = cohort(2000, 0.0025, 1, seed=1)
    risk = 1 - kind(gamma="auto").fit(x, *target).survival(new, 2)
    assert 0.6 < risk.mean() / -np.expm1(-2 * rates).mean() < 1.6


@both_nets
@pytest.mark.parametrize("ending", ["epochs", "stream", "rule"])
def test_the_mean_risk_is_right_however_training_ended(kind, ending):
    x, target, _ = cohort(2000, 0.05, 0.8)
    model = kind(mlp(3), tt.optim.Adam(0.01), random_state=0)
    if ending == "stream":
        model.fit_dataloader(model.make_dataloader((x, target), 256, True), 3, verbose=False)
    elif ending == "epochs":
        model.fit(x, target, epochs=1, verbose=False)
    else:
        model.fit(x, target, callbacks=[tt.cb.EarlyStopping(patience=1)], verbose=False)
    hazard = model.predict_cumulative_hazard(x, times=np.linspace(0, 2.9, 30))
    expected = [
        np.interp(t, np.linspace(0, 2.9, 30), h) for t, h in zip(target[0], hazard, strict=True)
    ]
    assert np.sum(expected) == pytest.approx(target[1].sum(), rel=0.03)


def test_a_large_table_gets_its_intercept_from_a_weighted_sample(monkeypatch):
    monkeypatch.setattr("pycox_dha._training.samples._THINNED", 1000)
    x, target, rates = cohort(20_000, 0.03, 0.5)
    model = DHA(mlp(3), random_state=0)
    model.fit(x, target, epochs=1, verbose=False)
    assert model.predict_risk(x, 2).mean() == pytest.approx(-np.expm1(-2 * rates).mean(), rel=0.1)


@pytest.mark.parametrize("kind", [DHA, HarmonicCoxPH, PycoxDHA, EstimatorDeepSurv, EstimatorDHA])
def test_the_mean_risk_holds_for_new_rows_of_a_wide_table(kind):
    x, target, _ = cohort(300, 1, 0, columns=600)
    new = cohort(300, 1, 0, columns=600, seed=1)[0]
    if kind in (DHA, HarmonicCoxPH):
        model = kind(mlp(600), random_state=0)
        model.fit(x, target, verbose=False)
        survival = 1 - model.predict_risk(new, 1)
    else:
        survival = kind(600).fit(x, *target).survival(new, 1)
    assert survival.mean() == pytest.approx(np.exp(-1), abs=0.06)


@both_nets
def test_the_mean_risk_holds_on_a_wide_table_with_nothing_held_out(kind):
    x, target, _ = cohort(200, 1, 0, columns=300)
    model = kind(mlp(300), random_state=0)
    model.fit(x, target, epochs=20, verbose=False)
    risk = model.predict_risk(cohort(1000, 1, 0, columns=300, seed=1)[0], 1).mean()
    assert risk == pytest.approx(1 - KaplanMeierFitter().fit(*target).predict(1), abs=0.04)


@pytest.mark.parametrize("kind", [PycoxDHA, EstimatorDHA])
@pytest.mark.parametrize("end", [12, 24])
def test_a_last_spike_is_not_held(kind, end):
    rng, month = np.random.default_rng(0), np.arange(1, 30)
    alive = np.cumprod(1 - np.where(month % 12, 0.01, 0.25))
    lived, x = 1 + (alive > rng.random((3000, 1))).sum(axis=1), noise_rows(3000)
    model = kind(1).fit(x, np.minimum(lived, end), lived <= end)
    assert 1 - model.survival(x, 1, conditional_after=end - 1).mean() == pytest.approx(
        0.25, abs=0.03
    )
    with pytest.warns(ExtrapolationWarning):
        risk = 1 - model.survival(x, [3, 12], conditional_after=end).mean(axis=0)
    assert risk[0] < 0.12
    assert risk[1] == pytest.approx(1 - alive[11], abs=0.05)


def test_a_hazard_that_rises_smoothly_is_held_at_its_last_value():
    times = 10 * np.random.default_rng(0).weibull(3, 5000)
    model = PycoxDHA(1).fit(noise_rows(5000), np.minimum(times, 12), times < 12).model
    with pytest.warns(ExtrapolationWarning):
        last, later = model.predict_hazard(noise_rows(1), [12, 20])[0]
    assert later == pytest.approx(last)


def noise_rows(n):
    return pd.DataFrame(np.random.default_rng(1).normal(size=n))
