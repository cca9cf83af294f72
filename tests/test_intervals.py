"""Events that are known only to lie between two visits."""

import numpy as np
import pandas as pd
import pytest
import simulate
import torch
from adapters import ADAPTERS
from scipy.integrate import quad
from torch import nn

from pycox_dha import DHA, DHASurvivalAnalysis, HarmonicCoxFitter, evaluation, load, save
from pycox_dha.losses import DHALoss
from pycox_dha.nets import TwoTowerNet

TIMES = np.linspace(0.5, 8, 8)


def bounds(times, visits):
    edges = np.c_[np.zeros(len(times)), visits, np.full(len(times), np.inf)]
    rows, after = np.arange(len(times)), (edges < times[:, None]).sum(axis=1)
    return pd.DataFrame({"lower": edges[rows, after - 1], "upper": edges[rows, after]})


def visited(n, n_visits=3, seed=0):
    """Weibull times, and visits that come sooner for those at higher risk."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    times = 5 * (rng.exponential(size=n) / np.exp(0.7 * x[:, 0])) ** (1 / 1.5)
    gaps = rng.uniform(0.2, 18 / (n_visits + 1), (n, n_visits)) * np.exp(-0.2 * x[:, :1])
    return x, bounds(times, gaps.cumsum(axis=1)), times


def fit_net(x, y, **options):
    model = DHA(TwoTowerNet(x.shape[1]), random_state=0, **options)
    model.fit(x, y, verbose=False)
    return model


def fit_estimator(x, y, **options):
    return DHASurvivalAnalysis(random_state=0, **options).fit(x, y)


def survival(model, x, times=TIMES):
    if isinstance(model, DHA):
        return model.predict_surv(x, times)
    return model.predict_survival_function(x, times, True)


X, Y, _ = visited(300)
both = pytest.mark.parametrize("fit", [fit_net, fit_estimator])


@both
@pytest.mark.parametrize(("n_visits", "tolerance"), [(3, 0.02), (1, 0.04)])
def test_survival_is_recovered_better_than_from_the_midpoint(fit, n_visits, tolerance):
    x, y, _ = visited(5000, n_visits)
    seen, truth = np.isfinite(y.upper), simulate.weibull_survival(x[:500], TIMES[:6])
    ours = fit(x, y)
    midpoint = fit_net(x, (y.mean(axis=1).where(seen, y.lower), seen))
    errors = [np.abs(survival(m, x[:500], TIMES[:6]) - truth).mean() for m in (ours, midpoint)]
    assert errors[0] < min(tolerance, errors[1])


@both
def test_without_covariates_one_visit_gives_each_times_share(fit):
    rng = np.random.default_rng(0)
    times = np.where(rng.random(3000) < 0.4, rng.exponential(size=3000), rng.gamma(9, 0.5, 3000))
    visit, none = rng.choice([1.0, 3, 5, 6], 3000), np.zeros((3000, 1))
    turnbull = pd.Series(times > visit).groupby(visit).mean()  # which falls, so needs no pooling
    curve = survival(fit(none, bounds(times, visit)), none[:1], turnbull.index)[0]
    np.testing.assert_allclose(curve, turnbull, atol=0.02)


@both
def test_intervals_mix_with_exact_times_causes_entry_and_weights(fit):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(7000, 1))
    hazards = np.c_[0.15 * np.exp(0.7 * x), np.full(len(x), 0.1)]
    each = rng.exponential(1 / hazards)
    times, entry = each.min(axis=1), rng.uniform(-1, 2, len(x)).clip(0)
    y = bounds(times, entry[:, None] + rng.uniform(1, 4, (len(x), 3)).cumsum(axis=1))
    y["event"], y["entry"] = (1 + each.argmin(axis=1)) * np.isfinite(y.upper), entry
    y.loc[y.event == 2, "lower"] = y.loc[y.event == 2, "upper"] = times[y.event == 2]
    y["weights"] = np.where(y.event == 0, 2.0, 1)
    kept = (times > entry) & ((y.event > 0) | (rng.random(len(x)) < 0.5))
    model = fit(x[kept], y[kept], n_causes=2)
    if isinstance(model, DHA):
        incidence = model.predict_cif(x[:300], TIMES)
    else:
        incidence = model.predict_cumulative_incidence(x[:300], TIMES).transpose(1, 2, 0)
    assert np.abs(incidence - simulate.incidence(hazards[:300], TIMES)).mean() < 0.02


@both
def test_tied_exact_times_mix_with_intervals(fit):
    rng = np.random.default_rng(0)
    x, months = rng.normal(size=(1000, 2)), np.ceil(rng.exponential(6, 1000))
    y = pd.DataFrame(
        {"lower": months.clip(max=12), "upper": np.where(months <= 12, months, np.inf)}
    )
    y["lower"] -= 2 * ((y.index < 100) & (months <= 12) & (months >= 2))
    curve = survival(fit(x, y), x, [1, 3, 6, 12]).mean(axis=0)
    np.testing.assert_allclose(curve, np.exp(-np.array([1, 3, 6, 12]) / 6), atol=0.025)


@both
def test_cases_at_baseline_stay_apart_from_left_censored_ones(fit):
    rng = np.random.default_rng(0)
    x, times = rng.normal(size=(2000, 2)), rng.exponential(size=2000) * (rng.random(2000) > 0.2)
    y = bounds(times, rng.uniform(0.2, 0.8, (2000, 4)).cumsum(axis=1))
    y[times == 0] = 0
    at = np.array([0.05, 0.2, 1])
    np.testing.assert_allclose(
        survival(fit(x, y), x, at).mean(axis=0), 0.8 * np.exp(-at), atol=0.03
    )


def test_a_reweighted_fit_to_visits_recovers_survival():
    x, y, _ = visited(3000)
    curves = survival(fit_estimator(x, y, gamma=10), x[:500], TIMES[:6])
    assert np.abs(curves - simulate.weibull_survival(x[:500], TIMES[:6])).mean() < 0.025


def test_a_loader_batches_any_outcome_beside_other_targets():
    sksurv = np.rec.fromarrays([np.isfinite(Y.upper), Y.lower + 1], names=["dead", "days"])
    for y in (Y, sksurv):
        model = DHA(TwoTowerNet(2), loss=lambda loss, _, x: loss + 0 * x.sum()).prepare(X, (y, X))
        batch = next(iter(model.make_dataloader((X, (y, X)), 300, False)))
        model.module.eval()
        expected = model.score_in_batches(X, (y, X))["loss"]
        assert model.compute_metrics(batch)["loss"].item() == pytest.approx(expected)


def test_reweighting_leaves_the_true_hazard_a_root_of_the_gradient():
    torch.manual_seed(0)
    x, y, _ = visited(200_000)
    lower, upper = torch.from_numpy(y.to_numpy().T)
    loss, shift = DHALoss(8, gamma=10), torch.zeros((), requires_grad=True)
    times = loss.times(lower, upper=upper)
    rates = 0.3 * (times / 5 + 1e-9) ** 0.5 * torch.exp(0.7 * torch.from_numpy(x[:, :1]) + shift)
    loss(rates.expm1().log(), lower, upper=upper).backward()
    assert abs(shift.grad) < 0.005  # where a hazard 10% too high gives about 0.05


@both
def test_equal_bounds_are_exact_times(fit):
    x, (durations, events) = simulate.exponential(200)
    y = pd.DataFrame({"lower": durations, "upper": np.where(events, durations, np.inf)})
    np.testing.assert_array_equal(*(survival(fit(x, v), x) for v in (y, (durations, events))))


@both
def test_the_likelihood_is_the_chance_of_the_interval_and_survives_saving(fit, tmp_path):
    save(fit(X, Y), tmp_path / "model.dha")
    model, y = load(tmp_path / "model.dha"), Y[:40]
    low, high = (np.diag(survival(model, X[:40], t)) for t in (y.lower, y.upper.replace(np.inf, 0)))
    expected = np.log(low - high * np.isfinite(y.upper))
    np.testing.assert_allclose(model.log_likelihood(X[:40], y), expected, atol=1e-5)
    scores = evaluation.score(model, X[:40], y)
    assert scores.set_index("metric").value.to_dict() == pytest.approx(
        {"log_likelihood": expected.mean()}, abs=1e-5
    )


@pytest.mark.parametrize("coarse", [False, True])
def test_the_training_loss_is_that_likelihood(coarse):
    y = (np.ceil(visited(300)[2] / 3), np.arange(300) % 3) if coarse else Y
    model = fit_net(X, y, n_causes=1 + coarse)
    model._objective.calibration = None  # which enters predictions, and not the loss
    expected = -model.log_likelihood(X, y).mean()
    assert model.score_in_batches(X, y)["loss"] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("training", [True, False])
def test_the_loss_integrates_a_steep_hazard_with_next_to_no_bias(training):
    def rates(t):
        return np.array([0.05 * np.exp(t), 0.4 / (1 + t)])

    def spent(t):
        return 0.05 * np.expm1(t) + 0.4 * np.log1p(t)

    torch.manual_seed(0)
    loss, lower, upper = (
        DHALoss().train(training),
        torch.full((20_000,), 0.5),
        torch.full((20_000,), 3.5),
    )
    both = torch.from_numpy(rates(loss.times(lower, upper=upper).numpy())).movedim(0, 2).float()
    value = loss(both.expm1().log(), lower, torch.full_like(lower, 2), upper=upper)
    chance = quad(lambda t: rates(t)[1] * np.exp(-spent(t)), 0.5, 3.5)[0]
    assert -value.item() == pytest.approx(np.log(chance), abs=0.01)
    value = loss(both.sum(dim=2).expm1().log(), lower, upper=upper)
    chance = np.exp(-spent(0.5)) - np.exp(-spent(3.5))
    assert -value.item() == pytest.approx(np.log(chance), abs=5e-4)


def test_the_loss_mixes_every_kind_of_row():
    lower, upper = torch.tensor([[0, 1, 2, 3.0], [2, 4, 2, np.inf]])
    loss = DHALoss()
    phi = torch.full_like(loss.times(lower, upper=upper), np.log(np.expm1(0.5)))
    chances = [1 - np.exp(-1), np.exp(-0.5) - np.exp(-2), 0.5 * np.exp(-1), np.exp(-1.5)]
    assert loss(phi, lower, upper=upper).item() == pytest.approx(-np.log(chances).mean(), abs=1e-6)
    with pytest.raises(ValueError, match="Row 1 has bounds that are missing, negative or reversed"):
        loss.times(lower, upper=torch.tensor([1, 0.5, 2, 3]))


def test_a_stream_of_intervals_trains_as_arrays_do():
    models = [DHA(TwoTowerNet(2), random_state=0) for _ in range(2)]
    models[0].fit(X, Y, 100, 3, verbose=False, shuffle=False)
    models[1].fit_dataloader(DHA.make_dataloader((X, Y), 100, False), 3, verbose=False)
    np.testing.assert_allclose(*(model.duration_index for model in models))
    assert np.abs(survival(models[0], X) - survival(models[1], X)).mean() < 0.02


def test_compare_scores_intervals_by_likelihood():
    def blind(x, target):
        model = DHA(nn.Dropout(1.0))
        model.fit(0 * x, target, epochs=1, verbose=False)
        return model

    x, y, _ = visited(600)
    models = {"DHA": DHASurvivalAnalysis(), "blind": blind}
    folds = evaluation.compare(models, x, y, cv=2, n_repeats=1, verbose=False)
    means = folds.query("metric == 'log_likelihood'").groupby("model").value.mean()
    assert means["DHA"] > means["blind"] + 0.05
    with pytest.raises(ValueError, match="'brier' is not valid with interval censoring"):
        evaluation.compare(models, x, y, metrics="brier")
    with pytest.raises(ValueError, match="no `log_likelihood`"):
        evaluation.compare({"Cox": HarmonicCoxFitter()}, x, y)


@pytest.mark.parametrize("kind", [kind for kind in ADAPTERS if not kind.is_dha])
def test_the_cox_models_refuse_intervals_by_name(kind):
    model, x = kind(2).model, pd.DataFrame(X)
    with pytest.raises(ValueError, match=r"interval.*DHA"):
        model.fit(x.join(Y)) if isinstance(model, HarmonicCoxFitter) else model.fit(x, Y)


def changed(column, value):
    y = Y.assign(lower=Y.lower.mask(Y.index == 7, 1), upper=Y.upper.mask(Y.index == 7, 2))
    y = y.assign(event=np.isfinite(y.upper).astype(int), entry=0.0)
    return y.assign(**{column: y[column].mask(y.index == 7, value)})


@both
@pytest.mark.parametrize(
    ("y", "message"),
    [
        (changed("upper", 0.5), "upper is below lower .* position 7"),
        (changed("upper", np.nan), "upper is missing .* position 7"),
        (changed("lower", np.nan), "lower is missing .* position 7"),
        (changed("lower", -1), "lower is negative .* position 7"),
        (changed("event", 0), "event contradicts upper .* position 7"),
        (changed("entry", 2), "upper is not after entry .* position 7"),
        (changed("upper", 1e30), "upper is far past every visit .* position 7"),
        (Y[["lower"]], "'upper' is missing"),
        (Y.assign(duration=1), "unknown column 'duration'"),
        (Y.assign(upper=np.inf), "no events"),
    ],
)
def test_bad_bounds_name_their_row(fit, y, message):
    with pytest.raises(ValueError, match=message):
        fit(X, y)


@pytest.mark.parametrize("no_event", [np.inf, np.nan, 9999])
def test_an_upper_bound_left_among_the_covariates_is_refused(no_event):
    rng = np.random.default_rng(0)
    y = bounds(rng.exponential(4, 200), rng.uniform(0.5, 2, (200, 3)).cumsum(axis=1))
    X = pd.DataFrame({"age": rng.normal(size=200), "found": y["upper"].replace(np.inf, no_event)})
    with pytest.raises(ValueError, match="'found' of X equals the upper bounds"):
        DHASurvivalAnalysis().fit(X, y)
