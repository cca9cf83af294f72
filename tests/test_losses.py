import numpy as np
import pytest
import torch
from pycox.models.loss import CoxPHLoss
from torch.nn import functional as F

from pycox_dha._torch.layers import dropout_mask
from pycox_dha.losses import DHALoss, HarmonicCoxPHLoss

DURATIONS = torch.tensor([0.5, 1.0, 2.0], dtype=torch.float64)
EVENTS = torch.tensor([1, 0, 1])
ENTRY = torch.tensor([0.0, 0.25, 1.0], dtype=torch.float64)


def inverse_softplus(rate):
    return torch.log(torch.expm1(rate))


def weibull_loss(loss, theta, copies=1):
    """The loss of the hazard a + b t^2."""
    durations, events, entry = (v.repeat(copies) for v in (DURATIONS, EVENTS, ENTRY))
    phi = inverse_softplus(theta[0] + theta[1] * loss.times(durations, entry) ** 2)
    return loss(phi, durations, events, entry)


def exact_loss(theta):
    integral = theta[0] * (DURATIONS - ENTRY) + theta[1] * (DURATIONS**3 - ENTRY**3) / 3
    return (integral - EVENTS * torch.log(theta[0] + theta[1] * DURATIONS**2)).mean()


@pytest.mark.parametrize("sampler", ["stratified", "uniform"])
@pytest.mark.parametrize("n_time_samples", [1, 4])
def test_loss_and_gradient_are_unbiased(sampler, n_time_samples):
    torch.manual_seed(0)
    theta = torch.tensor([0.3, 0.8], dtype=torch.float64, requires_grad=True)
    loss = DHALoss(n_time_samples, sampler)
    values = [weibull_loss(loss, theta, 5000) for _ in range(20)] + [exact_loss(theta)]
    table = torch.stack([torch.cat([v[None], *torch.autograd.grad(v, theta)]) for v in values])
    draws, exact = table[:-1].detach(), table[-1].detach()
    assert ((draws.mean(0) - exact).abs() <= 4 * draws.std(0) / 20**0.5 + 1e-12).all()
    assert draws[:, 0].std() > 0


def test_stratified_samples_vary_less():
    torch.manual_seed(0)
    theta = torch.tensor([0.3, 0.8], dtype=torch.float64)
    uniform, stratified = (
        torch.stack([weibull_loss(DHALoss(8, name), theta) for _ in range(100)]).std()
        for name in ("uniform", "stratified")
    )
    assert stratified < uniform / 4


def test_quadrature_is_exact_for_a_polynomial_hazard():
    theta = torch.tensor([0.3, 0.8], dtype=torch.float64)
    assert weibull_loss(DHALoss().eval(), theta).item() == pytest.approx(exact_loss(theta).item())


def test_causes_weights_and_intervals_have_their_closed_form():
    rates = torch.tensor([0.2, 0.6], dtype=torch.float64)
    loss = DHALoss()
    phi = inverse_softplus(rates).expand(3, 4, 2)
    weights, widths = torch.tensor([1.0, 2.0, 3.0]), torch.tensor([0.0, 0.0, 1.5])
    value = loss(phi, DURATIONS, torch.tensor([1, 0, 2]), None, weights, widths=widths)
    interval = 0.6 / 0.8 * (1 - np.exp(-0.8 * 1.5)) / 1.5
    rows = 0.8 * DURATIONS.numpy() - np.log([0.2, 1, interval])
    assert value.item() == pytest.approx(rows @ [1, 2, 3] / 3)


def test_oracle_weights_give_the_harmonic_mean_and_own_weights_the_arithmetic():
    # Expected counts over a unit of time, for hidden rates of 0.2 and 2.
    hidden = torch.tensor([0.2, 2.0])
    durations, events = torch.tensor([0.0, 0.0, 1.0, 1.0]), torch.tensor([1, 1, 0, 0])
    weights, loss = torch.cat([hidden, torch.ones(2)]), DHALoss(gamma=10, eps=0)
    oracle = hidden.repeat(2).log()[:, None].expand(4, 4)
    for log_risk, rate in ((oracle, 2 / (1 / 0.2 + 1 / 2)), (None, 1.1)):
        phi = inverse_softplus(torch.tensor(rate)).requires_grad_()
        loss(phi.expand(4, 4), durations, events, None, weights, log_risk=log_risk).backward()
        assert abs(phi.grad) < 1e-5
        assert F.softplus(phi).item() == pytest.approx(rate)


def test_loss_refuses_output_at_other_times():
    with pytest.raises(ValueError, match=r"loss\.times"):
        DHALoss()(torch.zeros(3, 1), DURATIONS, EVENTS)


def cox_by_hand(scores, durations, events, given, gamma=10, eps=0.5):
    h = scores.detach() - (scores.detach() * given).sum() / given.sum()
    w = given / (h.exp() ** np.log10(gamma) + eps)
    w = w / w.mean()
    at_risk = (durations[None] >= durations[:, None]) * w * scores.exp()
    return (w * events * (at_risk.sum(1).log() - scores)).sum() / (w * events).sum()


@pytest.fixture
def tied():
    generator = torch.Generator().manual_seed(0)
    scores = torch.randn(40, generator=generator, dtype=torch.float64, requires_grad=True)
    durations, events = (torch.randint(k, (40,), generator=generator) for k in (5, 2))
    return scores, durations, events


def test_cox_loss_and_gradient_use_true_risk_sets_under_ties(tied):
    scores, durations, events = tied
    given = torch.linspace(0.5, 2, 40, dtype=torch.float64)
    ours = HarmonicCoxPHLoss(10)(scores, durations, events, None, given)
    expected = cox_by_hand(scores, durations, events, given)
    torch.testing.assert_close(ours, expected)
    torch.testing.assert_close(*(torch.autograd.grad(v, scores) for v in (ours, expected)))


def test_cox_loss_ignores_row_order_and_column_shapes(tied):
    loss = HarmonicCoxPHLoss()
    torch.testing.assert_close(loss(*tied), loss(*(v.flip(0)[:, None] for v in tied)))


def test_cox_loss_without_reweighting_is_pycoxs_on_untied_times(tied):
    scores, _, events = tied
    durations = torch.arange(40.0)
    expected = CoxPHLoss()(scores, durations, events)
    torch.testing.assert_close(
        HarmonicCoxPHLoss(1)(scores, durations, events), expected, atol=1e-5, rtol=0
    )


def test_cox_loss_is_zero_for_a_batch_without_events(tied):
    scores, durations, events = tied
    value = HarmonicCoxPHLoss()(scores, durations, 0 * events)
    assert value == 0
    assert not torch.autograd.grad(value, scores)[0].any()


def test_cox_loss_is_right_for_scores_far_apart():
    scores = torch.tensor([200.0, 0.0, -1.0], requires_grad=True)
    value = HarmonicCoxPHLoss(1)(scores, torch.tensor([1, 2, 3]), torch.tensor([1, 1, 0]))
    assert value.item() == pytest.approx(np.log1p(np.exp(-1)) / 2)
    assert torch.autograd.grad(value, scores)[0].isfinite().all()


def test_dropout_mask_drops_its_share_and_has_mean_one():
    torch.manual_seed(0)
    mask = dropout_mask((999, 201), 0.25, torch.zeros(1))
    assert (mask == 0).float().mean() == pytest.approx(0.25, abs=0.005)
    assert mask.mean() == pytest.approx(1, abs=0.005)
