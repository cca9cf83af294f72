"""Spikes and steps that only some subjects have."""

import numpy as np
import pytest
import simulate
import torch
from torch import nn

from pycox_dha import DHA, load, save
from pycox_dha.nets import ConcatNet, TwoTowerNet

PLANS = np.array([[0], [1]], "float32")
MONTHS = np.arange(1, 15)
RATES = np.stack([np.full(14, 0.04), np.where(MONTHS % 6, 0.001, 0.3)])
NETS = {"towers": lambda: TwoTowerNet(1), "concat": lambda: ConcatNet(1), "tower": nn.Identity}


def renewals(n, seed=0):
    """Monthly records of two plans, of which the second leaves almost only at renewals."""
    rng = np.random.default_rng(seed)
    plan = rng.integers(2, size=n)
    month = 1 + (RATES.cumsum(axis=1)[plan] < rng.exponential(size=(n, 1))).sum(axis=1)
    return PLANS[plan], (np.minimum(month, 14), month <= 14)


@pytest.fixture(scope="module", params=NETS)
def fitted(request):
    model = DHA(NETS[request.param](), random_state=0)
    model.fit(*renewals(8000), verbose=False)
    return model, NETS[request.param]


def test_each_plan_gets_its_own_monthly_risks(fitted):
    survival = fitted[0].predict_surv(PLANS, np.arange(15))
    np.testing.assert_allclose(survival[:, 1:] / survival[:, :-1], np.exp(-RATES), atol=0.025)


def test_the_validation_loss_is_the_likelihood_of_the_curves(fitted):
    x, (months, events) = renewals(2000, 1)
    target = months, events, np.floor(months * np.random.default_rng(0).random(2000))
    model = DHA(fitted[1](), random_state=0)
    model.fit(x, target, epochs=40, verbose=False)
    model._objective.calibration = None
    loss = model.score_in_batches(x, target)["loss"]
    assert loss == pytest.approx(-model.log_likelihood(x, target).mean(), abs=2e-3)


def test_the_stretches_are_saved(fitted, tmp_path):
    (model, make), data = fitted, renewals(100)
    save(model, tmp_path / "model.dha")
    model.save_model_weights(tmp_path / "weights.pt")
    (fresh := DHA(make())).load_model_weights(tmp_path / "weights.pt")
    for other in (load(tmp_path / "model.dha", net=make()), fresh):
        np.testing.assert_array_equal(other.predict_surv(PLANS), model.predict_surv(PLANS))
        assert other.score_in_batches(*data) == model.score_in_batches(*data)


def test_a_loop_of_the_users_own_trains_them():
    x, target = renewals(3000)
    model = DHA(TwoTowerNet(1), random_state=0).prepare(x, target)
    optimizer = torch.optim.Adam(model.module.parameters(), 0.03)
    torch.manual_seed(0)
    for _ in range(60):
        optimizer.zero_grad()
        model.compute_metrics((x, target))["loss"].backward()
        optimizer.step()
    hazard = model.calibrate(x, target).predict_hazard(PLANS, [6])
    np.testing.assert_allclose(hazard[:, 0], RATES[:, 5], rtol=0.3)


def test_a_step_in_continuous_time_is_one_plans_alone():
    rng = np.random.default_rng(0)
    plan = rng.integers(2, size=4000)
    times = rng.exponential(size=4000) + 0.5 * plan  # the second plan is locked in
    model = DHA(TwoTowerNet(1), random_state=0)
    model.fit(PLANS[plan], (times, np.ones(4000)), verbose=False)
    hazard = model.predict_hazard(PLANS, [0.47, 0.53])
    np.testing.assert_allclose(hazard, [[1, 1], [0, 1]], atol=0.2)


def test_a_smooth_hazard_adds_no_weights():
    model = DHA(TwoTowerNet(3)).prepare(*simulate.exponential())
    assert set(model.module.parameters()) == set(model.net.parameters())
