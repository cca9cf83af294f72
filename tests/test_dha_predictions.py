import copy
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import simulate
import torch
import torchtuples as tt
from scipy.integrate import cumulative_trapezoid
from sklearn.exceptions import NotFittedError
from torch.utils.data import DataLoader, TensorDataset

from pycox_dha import DHA, EvalSurv, ExtrapolationWarning, Target
from pycox_dha._neural.interpolation import Interpolation
from pycox_dha.nets import TwoTowerNet

X, TARGET, _ = simulate.competing(1500, 0)
NEW, NEW_TARGET, _ = simulate.competing(300, 1)
FEW = NEW[:7]


@pytest.fixture(scope="module", params=["marginal", "linear"])
def model(request):
    model = DHA(TwoTowerNet(3), n_causes=2, time_scale=request.param, random_state=0)
    model.fit(X, TARGET, epochs=8, verbose=False)
    return model


@pytest.fixture
def grid(model):
    return np.linspace(0, model.duration_index[-1], 20_001)


def test_survival_is_the_integral_of_the_hazard(model, grid):
    integral = cumulative_trapezoid(model.predict_hazard(FEW, grid), grid, initial=0)
    np.testing.assert_allclose(model.predict_surv(FEW, grid), np.exp(-integral), atol=1e-5)
    np.testing.assert_allclose(model.predict_cumulative_hazard(FEW, grid), integral, atol=1e-4)
    mass = cumulative_trapezoid(model.predict_density(FEW, grid), grid, initial=0)
    np.testing.assert_allclose(mass, 1 - np.exp(-integral), atol=1e-5)


def test_curves_follow_the_net_between_nodes(model, grid):
    clock = model._objective.scale.clock(grid)
    rates = model._objective.rates((torch.from_numpy(FEW),), torch.from_numpy(clock[None]))
    cumulative = cumulative_trapezoid(rates, clock, axis=0, initial=0)
    survival = np.exp(-cumulative.sum(axis=2))
    np.testing.assert_allclose(model.predict_surv_df(FEW, grid), survival, atol=1e-3)
    cif = cumulative_trapezoid(rates * survival[..., None], clock, axis=0, initial=0)
    np.testing.assert_allclose(model.predict_cif(FEW, grid), cif.transpose(2, 0, 1), atol=1e-3)
    counts = model.predict_expected_events(FEW, grid)
    np.testing.assert_allclose(counts, cumulative.transpose(2, 0, 1), atol=2e-3, rtol=2e-3)
    alive = np.exp(-cumulative[..., 1])
    until_death = cumulative_trapezoid(rates[..., 0] * alive, clock, axis=0, initial=0)
    counts = model.predict_expected_events(FEW, grid, terminal=[2])
    np.testing.assert_allclose(counts[0], until_death, atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("net", [TwoTowerNet(3), torch.nn.Linear(3, 4)], ids=["own", "tower"])
def test_a_smooth_net_is_read_at_a_few_times_and_its_hazards_stay(net):
    model = DHA(net, n_causes=2, random_state=0)
    model.fit(X, TARGET, verbose=False)
    objective, times = model._objective, model.duration_index[1:]
    assert 0 < objective.calibration.n_points <= 11
    quick = model.predict_hazard(NEW, times, cause=1)
    objective.calibration = replace(objective.calibration, n_points=0)
    exact = model.predict_hazard(NEW, times, cause=1)
    assert (quick != exact).any()
    np.testing.assert_allclose(quick, exact, rtol=0.01)


def test_a_net_that_turns_sharply_in_time_is_read_at_every_node():
    model = DHA(TwoTowerNet(3), n_causes=2, random_state=0).prepare(X, TARGET)
    with torch.no_grad():
        model.net.time_tower[0].weight.mul_(100)
    assert model.calibrate(X, TARGET)._objective.calibration.n_points == 0


def test_interpolation_is_exact_for_a_polynomial():
    grid = torch.linspace(-2.5, 1.7, 49, dtype=torch.float64)[None]
    way = Interpolation.onto(grid, 5)

    def quartics(time):
        return torch.stack([time**4 - time, 2 - time**3], dim=2).expand(3, -1, -1)

    torch.testing.assert_close(way(quartics(way.points)), quartics(grid))


def test_sampled_predictions_scatter_around_the_exact_ones(model):
    exact, sampled = (model.predict_surv(FEW, [3, 9], n_time_samples=n) for n in (None, 512))
    np.testing.assert_allclose(sampled, exact, atol=2e-3)
    assert (model.predict_surv(FEW, [3, 9], n_time_samples=1) != exact).all()


def test_curves_never_rise_and_start_at_one(model, grid):
    survival = model.predict_surv(NEW, np.sort(np.r_[grid[::10], model._objective.scale.breaks]))
    assert (survival[:, 0] == 1).all()
    assert (np.diff(survival) <= 0).all()
    assert (np.diff(model.predict_cif(FEW, grid), axis=1) >= -1e-15).all()


def test_a_value_does_not_depend_on_the_other_times(model):
    together = model.predict_surv_df(FEW, times=[9, 2, 9, 0])
    assert list(together.index) == [9, 2, 9, 0]
    for row, time in enumerate(together.index):
        np.testing.assert_array_equal(model.predict_surv(FEW, time)[:, 0], together.iloc[row])


def test_quantiles_invert_the_curve(model):
    quantiles = model.predict_quantile(FEW, [0.1, 0.3])
    for row, times in zip(FEW, quantiles, strict=True):
        np.testing.assert_allclose(model.predict_surv(row[None], times), [[0.9, 0.7]], atol=1e-6)
    np.testing.assert_array_equal(model.predict_median(FEW), model.predict_quantile(FEW, 0.5))
    assert np.isinf(model.predict_quantile(FEW, 1 - 1e-12)).all()


def test_restricted_mean_is_the_area_under_the_curve(model, grid):
    area = cumulative_trapezoid(model.predict_surv(FEW, grid), grid, initial=0)
    np.testing.assert_allclose(model.predict_restricted_mean(FEW), area[:, -1], rtol=1e-4)
    np.testing.assert_allclose(
        model.predict_restricted_mean(FEW, grid[5000]), area[:, 5000], rtol=1e-4
    )


def test_conditioning_on_each_rows_own_time(model):
    after = np.linspace(0, 6, 7)
    options = {"conditional_after": after, "batch_size": 3}
    survival, cif = model.predict_surv(FEW, [0, 4], **options), model.predict_cif(FEW, 4, **options)
    quantile, mean = (
        model.predict_quantile(FEW, 0.2, **options),
        model.predict_restricted_mean(FEW, 4, **options),
    )
    for i, (row, start) in enumerate(zip(FEW[:, None], after, strict=True)):
        then, later, fifth = model.predict_surv(row, start + np.array([0, 4, quantile[i]]))[0]
        np.testing.assert_allclose([*survival[i], 0.8], [1, later / then, fifth / then], atol=1e-5)
        gained = np.diff(model.predict_cif(row, [start, start + 4])[..., 0])[:, 0]
        np.testing.assert_allclose(cif[:, 0, i], gained / then, atol=1e-5)
        areas = [model.predict_restricted_mean(row, horizon)[0] for horizon in (start, start + 4)]
        assert mean[i] == pytest.approx((areas[1] - areas[0]) / then, rel=1e-4)


def test_past_the_follow_up_the_hazard_is_held_with_a_warning(model):
    end = model.duration_index[-1]
    with pytest.warns(ExtrapolationWarning):
        cif = model.predict_cif(FEW, 2 * end)
    with pytest.warns(ExtrapolationWarning, match="held at its value") as caught:
        late = model.predict_cumulative_hazard(FEW, [end, 2 * end])
    assert caught[0].filename == __file__
    np.testing.assert_allclose(np.diff(late), end * model.predict_hazard(FEW, end), rtol=1e-5)
    np.testing.assert_allclose(cif.sum(axis=0)[0], -np.expm1(-late[:, 1]))


def test_log_likelihood_is_in_the_users_unit_and_agrees_with_the_loss(model):
    seen = NEW_TARGET[0] < 20
    x, target = NEW[seen], Target(*NEW_TARGET).take(seen)
    values = model.log_likelihood(x, target)
    raw = copy.deepcopy(model)
    raw._objective.calibration = None  # which enters predictions, and not the loss
    expected = -raw.log_likelihood(x, target).mean()
    assert model.score_in_batches(x, target)["loss"] == pytest.approx(expected, abs=1e-3)
    for row, duration, event, value in list(zip(x[:, None], *target[:2], values, strict=False))[
        :10
    ]:
        around = duration + np.array([-0.01, 0.01])
        slope = np.diff(model.predict_cif(row, around)[event - 1, :, 0])[0] / 0.02
        expected = slope if event else model.predict_surv(row, duration)[0, 0]
        assert value == pytest.approx(np.log(expected), abs=0.03)


def test_splitting_a_row_leaves_the_log_likelihood_unchanged(model):
    durations, events = NEW_TARGET
    cut = durations * np.random.default_rng(0).random(len(durations))
    parts = model.log_likelihood(NEW, (cut, 0 * events)) + model.log_likelihood(
        NEW, (durations, events, cut)
    )
    np.testing.assert_allclose(parts, model.log_likelihood(NEW, NEW_TARGET), atol=1e-12)


def test_paths_join_rows_in_any_order(model):
    path = {"entry": [5, 0, 0, 2], "groups": ["b", "a", "b", "a"]}
    x, times = FEW[[1, 2, 0, 2]], [1, 5, 8]
    survival, cif = model.predict_surv_df(x, times, **path), model.predict_cif(x, times, **path)
    plain = model.predict_surv(FEW[:3], times)
    assert list(survival.columns) == ["b", "a"]
    np.testing.assert_allclose(survival["a"], plain[2], atol=1e-6)
    expected = [*plain[0, :2], plain[0, 1] * plain[1, 2] / plain[1, 1]]
    np.testing.assert_allclose(survival["b"], expected, atol=1e-6)
    np.testing.assert_allclose(cif[..., 1], model.predict_cif(FEW[2:3], times)[..., 0], atol=1e-6)
    np.testing.assert_allclose(cif.sum(axis=0) + survival, 1, atol=1e-9)
    hazards = model.predict_hazard(FEW[:2], [1, 8]).diagonal()
    np.testing.assert_allclose(model.predict_hazard(x, [1, 8], **path)[0], hazards, rtol=1e-5)


def test_default_index_is_fine_enough_for_concordance():
    x, target = simulate.exponential(3000)
    model = DHA(TwoTowerNet(3), random_state=0)
    model.fit(x[:2000], tuple(v[:2000] for v in target), epochs=8, verbose=False)
    durations, events = np.minimum(target[0][2000:], 25), target[1][2000:]
    default, exact = (model.predict_surv_df(x[2000:], t) for t in (None, np.unique(durations)))
    for method in ("adj_antolini", "antolini"):
        scores = [EvalSurv(s, durations, events).concordance_td(method) for s in (default, exact)]
        assert scores[0] == pytest.approx(scores[1], abs=0.002)


def test_arrays_tensors_and_loaders_give_identical_values(model):
    tensor = torch.from_numpy(NEW)
    from_array, from_tensor = model.predict_surv(NEW), model.predict_surv(tensor)
    assert isinstance(from_array, np.ndarray)
    assert isinstance(from_tensor, torch.Tensor)
    assert isinstance(model.predict_surv(NEW, numpy=False), torch.Tensor)
    np.testing.assert_array_equal(from_tensor, from_array)
    for loader in (
        tt.tuplefy(NEW).make_dataloader(37, False),
        DataLoader(TensorDataset(tensor), 5),
    ):
        np.testing.assert_array_equal(model.predict_surv(loader), from_array)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: m.predict_surv(DataLoader(FEW, 2, shuffle=True)), "shuffle=False"),
        (
            lambda m: m.predict_surv(m.make_dataloader((NEW, NEW_TARGET), 9, False)),
            "leave out the target",
        ),
        (lambda m: m.predict_surv(FEW, -1), "times is negative"),
        (lambda m: m.predict_surv(FEW, 1, conditional_after=[1, 2]), "2 rows"),
        (lambda m: m.predict_surv(FEW, 1, horizon=3), "unexpected keyword argument 'horizon'"),
        (lambda m: m.predict_surv(FEW[:2], 1, entry=[0, 0], groups=["z", "z"]), "Subject 'z'"),
        (lambda m: m.predict_surv(FEW[:2], 1, groups=[0, 1]), "needs entry"),
        (lambda m: m.predict_median(FEW[:2], entry=[0, 1], groups=[1, 1]), "along a path"),
        (lambda m: m.predict_quantile(FEW, 50), "below 1"),
        (lambda m: m.predict_expected_events(FEW, 1, terminal=[3]), "causes are 1, 2"),
        (lambda m: m.predict(FEW), "no single risk score"),
        (lambda m: m.predict_surv(pd.DataFrame(FEW).iloc[:, :2]), "rows, 3"),
    ],
)
def test_bad_requests_are_refused(model, call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)


def test_an_unfitted_model_says_so():
    with pytest.raises(NotFittedError, match="Call `fit`"):
        DHA(TwoTowerNet(3)).predict_surv_df(FEW)
