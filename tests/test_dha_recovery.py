"""DHA against hazards that are known."""

import numpy as np
import pytest
import simulate
import torch
from lifelines import KaplanMeierFitter
from scipy.stats import norm
from sklearn.datasets import load_digits
from torch import nn

from pycox_dha import DHA, Target
from pycox_dha._data.outcome import as_outcome
from pycox_dha._maths.concordance import harrell
from pycox_dha.nets import ConcatNet, SequenceEncoder, TwoTowerNet


def fit(x, target, net=None, groups=None, **options):
    model = DHA(net or TwoTowerNet(x.shape[1]), random_state=0, **options)
    model.fit(x, target, verbose=False, groups=groups)
    return model


@pytest.mark.parametrize("net", [ConcatNet, TwoTowerNet])
def test_constant_hazards(net):
    x, target = simulate.exponential(4000)
    hazard = fit(x, target, net(3)).predict_hazard(x, [1, 4, 8])
    assert np.median(np.abs(np.log(hazard / simulate.rate(x)[:, None]))) < 0.12


def test_weibull_hazards_under_heavy_delayed_entry():
    x, target = simulate.delayed(6000, 0)
    new, times = np.random.default_rng(1).normal(size=(500, 2)), np.linspace(0.5, 10, 20)
    error = fit(x, Target(*target)).predict_surv(new, times) - simulate.weibull_survival(new, times)
    assert np.abs(error).mean() < 0.02


@pytest.mark.parametrize(
    "options", [{}, {"time_scale": "linear", "sampler": "uniform", "n_time_samples": 8}]
)
def test_crossing_weibull_hazards(options):
    rng = np.random.default_rng(0)
    x = rng.integers(2, size=(4000, 1))
    shapes = np.array([0.8, 2.5])
    model = fit(x, simulate.censor(rng, rng.weibull(shapes[x[:, 0]]), 6), **options)
    times = np.linspace(0.1, 1.5, 15)
    truth = np.exp(-(times ** shapes[:, None]))
    assert np.abs(model.predict_surv([[0], [1]], times) - truth).max() < 0.04
    falling, rising = model.predict_hazard([[0], [1]], [0.15, 1.2])
    assert falling[0] > 2 * rising[0]
    assert rising[1] > 2 * falling[1]


def test_three_mode_density():
    rng = np.random.default_rng(0)
    x = rng.normal(0, 0.1, (5000, 1))
    durations = rng.normal(10 * rng.integers(1, 4, 5000) + x[:, 0])
    times = np.linspace(0, durations.max(), 2000)
    density = fit(x, (durations, np.ones(5000))).predict_density([[0]], times)[0]
    truth = norm.pdf(times[:, None], [10, 20, 30]).mean(axis=1)
    assert np.trapezoid(np.abs(density - truth), times) < 0.12


def test_competing_risks():
    x, target, _ = simulate.competing(6000, 0)
    new, _, hazards = simulate.competing(500, 1)
    model, times = fit(x, target, n_causes=2), np.linspace(1, 20, 20)
    cif = model.predict_cif(new, times)
    assert np.abs(cif - simulate.incidence(hazards, times)).mean() < 0.025
    np.testing.assert_allclose(cif.sum(axis=0) + model.predict_surv_df(new, times), 1, atol=1e-9)


def test_mean_number_of_recurrent_events():
    x, target, ids = simulate.recurrent(1850, 0)
    new = np.random.default_rng(1).normal(size=(2000, 1))
    counts = fit(x, target, groups=ids).predict_expected_events(new, [2, 4])[0].mean(axis=1)
    np.testing.assert_allclose(counts, np.array([1, 2]) * np.exp(0.5 * new).mean(), rtol=0.05)


def test_a_covariate_that_changes():
    # The hazard is 0.1 until a subject's switch, and 0.4 after it.
    rng = np.random.default_rng(0)
    switch, before, after = rng.uniform(0, 8, 3000), *rng.exponential([[10], [2.5]], (2, 3000))
    late = before > switch
    stop = np.r_[np.minimum(before, switch), (switch + after)[late]]
    entry, ids = np.r_[np.zeros(3000), switch[late]], np.r_[np.arange(3000), np.flatnonzero(late)]
    x, events = (entry > 0)[:, None], np.r_[~late, np.ones(late.sum())]
    model = fit(x, Target(stop, events, entry), groups=ids)
    curve = model.predict_surv([[0], [1]], [2, 4, 6], entry=[0, 3], groups=[1, 1])
    np.testing.assert_allclose(curve, np.exp([[-0.2, -0.7, -1.5]]), atol=0.03)


class Proportional(nn.Module):
    """A net too limited for two populations: one linear score, whatever the time."""

    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 1)

    def forward(self, x, time):
        return self.linear(x) + 0 * time


def test_reweighting_fits_the_low_risk_rate_better_with_a_limited_net():
    x, target, _ = simulate.two_populations(5000, 0)
    new, _, hazard = simulate.two_populations(2000, 1)
    low, errors = new[:, 0] == 0, []
    for gamma in (1, 10):
        torch.manual_seed(0)
        predicted = fit(x, target, Proportional(), gamma=gamma).predict_hazard(new[low], 0.5)[:, 0]
        errors.append(np.abs(np.log(predicted / hazard[low])).mean())
    assert errors[1] < 0.7 * errors[0]


def held_out_concordance(net, inputs, risk):
    rng = np.random.default_rng(0)
    target = as_outcome(simulate.censor(rng, rng.exponential(np.exp(-risk)), 5))
    train, test = slice(400, None), slice(400)
    model = fit(tuple(x[train] for x in inputs), target.take(train), net)
    predicted = model.predict_restricted_mean(tuple(x[test] for x in inputs))
    return harrell(target.take(test), -predicted)


def test_a_cnn_learns_from_images():
    torch.manual_seed(0)
    digits = load_digits()
    images, risk = digits.images[:, None] / 16, (digits.target - 4.5) / 2.5
    cnn = nn.Sequential(nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Flatten(), nn.Linear(288, 16))
    ink = images.mean(axis=(1, 2, 3))[:, None]
    assert held_out_concordance(cnn, [images], risk) > 0.66
    assert held_out_concordance(TwoTowerNet(1), [ink], risk) < 0.57


def test_a_sequence_encoder_learns_a_trend_that_the_last_value_hides():
    torch.manual_seed(0)
    rng = np.random.default_rng(1)
    lengths, (trend, last) = rng.integers(3, 9, 1600), rng.normal(size=(2, 1600))
    steps = np.arange(8) - lengths[:, None] + 1
    histories = np.where(steps <= 0, last[:, None] + trend[:, None] * steps / 3, 99)[..., None]
    assert held_out_concordance(SequenceEncoder(1, 16), [histories, lengths], 1.2 * trend) > 0.7
    assert held_out_concordance(TwoTowerNet(1), [last[:, None]], 1.2 * trend) < 0.57


@pytest.mark.parametrize("seed", range(4))
def test_a_net_that_stops_early_is_still_calibrated(seed):
    rng, x = np.random.default_rng(seed), simulate.exponential(2000, seed + 1)[0]
    times, exits = np.ceil(rng.exponential(1 / simulate.rate(x)) / 6), rng.integers(1, 6, 2000)
    durations, events = np.minimum(times, exits), times <= exits
    km = KaplanMeierFitter().fit(durations, events).predict([1, 2, 3])
    mean = fit(x, (durations, events)).predict_surv(x, [1, 2, 3]).mean(axis=0)
    np.testing.assert_allclose(mean, km, atol=0.015)
