"""A pycox user's own losses, loops, modes and leftover lines."""

import numpy as np
import pytest
import simulate
import torch
import torchtuples as tt
from pycox.models import LogisticHazard, PCHazard
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from pycox_dha import DHA, DHASurvivalAnalysis, HarmonicCoxPH, Target, load, save
from pycox_dha.nets import TwoTowerNet

X, TARGET = simulate.exponential(1000)
NEW, NEW_TARGET = simulate.exponential(1000, 1)
TRUTH = -np.expm1(-5 * simulate.rate(NEW))
both_nets = pytest.mark.parametrize("kind", [DHA, HarmonicCoxPH])


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def error(model):
    return np.abs(model.predict_risk(NEW, 5) - TRUTH).mean()


class Autoencoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder, self.risk = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 1)

    def forward(self, x):
        code = self.encoder(x)
        return self.risk(code), self.decoder(code)


class TimedAutoencoder(Autoencoder):
    def forward(self, x, time):
        risk, rebuilt = super().forward(x)
        return risk + 0 * time, rebuilt


def rebuilding_error(net):
    x = torch.from_numpy(NEW)
    return F.mse_loss(net.decoder(net.encoder(x)), x).item()


@pytest.mark.parametrize(
    ("kind", "net"), [(DHA, Autoencoder), (DHA, TimedAutoencoder), (HarmonicCoxPH, Autoencoder)]
)
def test_a_loss_of_ones_own_sees_extra_outputs_and_targets(kind, net):
    def joint(survival, rebuilt, outcome, x):
        _, events = outcome
        assert len(events) == len(x)
        return survival + F.mse_loss(rebuilt, x)

    model = kind(net(), tt.optim.Adam(0.05), loss=joint)
    train, val = (X, (TARGET, X)), (NEW, (NEW_TARGET, NEW))
    batch = next(iter(model.make_dataloader(train, 5, False)))
    assert model.prepare(*train).compute_metrics(batch)["loss"].requires_grad
    metrics = {"survival": lambda survival, *_: survival}
    log = model.fit(*train, 100, 15, verbose=False, val_data=val, metrics=metrics).to_pandas()
    assert rebuilding_error(model.net) < 0.05
    assert 0 < log.val_loss.iloc[-1] - log.val_survival.iloc[-1] < 0.05
    assert error(model) < 0.04


@both_nets
def test_overriding_compute_metrics_changes_training(kind):
    class Rebuilding(kind):
        def compute_metrics(self, data, metrics=None):
            x, target = data
            scores = super().compute_metrics((x + 0.01 * torch.randn_like(x), target), metrics)
            scores["rebuilt"] = F.mse_loss(self.net(x)[1], x)
            return scores | {"loss": scores["loss"] + scores["rebuilt"]}

    models = [each(Autoencoder(), tt.optim.Adam(0.05)) for each in (kind, Rebuilding)]
    logs = [model.fit(X, TARGET, 100, verbose=False).to_pandas() for model in models]
    assert rebuilding_error(models[1].net) < 0.1 < rebuilding_error(models[0].net)
    assert logs[1].val_rebuilt.iloc[-1] < 0.1
    assert error(models[1]) < 0.04


def test_an_overridden_step_keeps_entry_and_weights():
    class Same(DHA):
        def compute_metrics(self, data, metrics=None):
            return super().compute_metrics(tuple(map(self._to_device, data)), metrics)

    target = Target(*TARGET, TARGET[0] / 3, np.linspace(0.5, 2, len(X)))
    models = [kind(TwoTowerNet(3), random_state=0) for kind in (DHA, Same)]
    for model in models:
        model.fit(X, target, epochs=2, verbose=False)
    np.testing.assert_array_equal(*(model.predict_risk(X, 5) for model in models))


@pytest.mark.parametrize("precision", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("kind", "net"),
    [
        (DHA, lambda: TwoTowerNet(3)),
        (DHA, lambda: nn.Linear(3, 4)),
        (HarmonicCoxPH, lambda: nn.Linear(3, 1)),
    ],
)
def test_a_plain_loop_needs_no_fit(kind, net, precision, tmp_path):
    model = kind(net()).prepare(X, TARGET)
    optimizer = torch.optim.Adam(model.module.parameters(), 0.01)
    loader = DataLoader(TensorDataset(*map(torch.from_numpy, (X, *TARGET))), 100, shuffle=True)
    for _ in range(10):
        for x, durations, events in loader:
            optimizer.zero_grad()
            with torch.autocast("cpu", enabled=precision == torch.bfloat16):
                loss = model.compute_metrics((x, (durations, events)))["loss"]
            loss.backward()
            optimizer.step()
    assert error(model.calibrate(X, TARGET)) < 0.05
    save(model, tmp_path / "model.dha")
    loaded = load(tmp_path / "model.dha", net())
    np.testing.assert_array_equal(loaded.predict_surv(NEW[:5]), model.predict_surv(NEW[:5]))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from within torch's compiler
@pytest.mark.parametrize(
    ("kind", "net"),
    [
        (DHA, lambda: TwoTowerNet(3)),
        (DHA, Autoencoder),
        (DHA, TimedAutoencoder),
        (HarmonicCoxPH, lambda: nn.Linear(3, 1)),
    ],
)
def test_a_compiled_net_fits_and_its_files_load_into_the_plain_one(kind, net, tmp_path):
    model = kind(torch.compile(net(), backend="eager"), random_state=0)
    model.fit(X, TARGET, 500, 2, verbose=False)
    save(model, path := tmp_path / "model.dha")
    model.save_model_weights(tmp_path / "weights.pt")
    (other := kind(net())).load_model_weights(tmp_path / "weights.pt")
    model.save_net(tmp_path / "net.pt")
    compiled = load(path, torch.compile(net(), backend="eager"))
    for loaded in (load(path, net()), other, kind(tmp_path / "net.pt"), compiled):
        np.testing.assert_allclose(loaded.predict_risk(X, 5), model.predict_risk(X, 5), atol=1e-6)


@pytest.mark.parametrize(
    "mode", [lambda: torch.autocast("cpu"), torch.inference_mode, torch.no_grad]
)
@pytest.mark.parametrize("kind", [DHA, HarmonicCoxPH, DHASurvivalAnalysis])
def test_the_callers_mode_changes_nothing(kind, mode):
    def risks(mode):
        torch.manual_seed(0)
        is_table = kind is DHASurvivalAnalysis
        model = kind(random_state=0) if is_table else kind(nn.Linear(3, 1), random_state=0)
        with mode():
            rows = X[:200], Target(*TARGET).take(slice(200))
            model.fit(*rows, **{} if is_table else {"epochs": 3, "verbose": False})
            return model.predict_risk(X, 5)

    np.testing.assert_array_equal(risks(mode), risks(torch.enable_grad))


@both_nets
def test_a_callbacks_name_means_nothing(kind):
    epochs = []
    for name in ("Timer", "Stopwatch"):
        torch.manual_seed(0)
        callback, model = type(name, (tt.cb.Callback,), {})(), kind(nn.Linear(3, 1), random_state=0)
        epochs.append(model.fit(X, TARGET, callbacks=[callback], verbose=False).epoch)
    assert epochs[0] == epochs[1] < 500


def test_the_rate_finders_tolerance_does_not_depend_on_the_unit_of_time():
    rates = []
    for unit in (1, 1e4):
        torch.manual_seed(0)
        model = DHA(tt.practical.MLPVanilla(3, [32, 32], 1), tt.optim.Adam)
        rates.append(model.lr_finder(X, (TARGET[0] * unit, TARGET[1]), tolerance=2).get_best_lr())
    assert rates[0] == pytest.approx(rates[1])
    assert 0.003 < rates[0] < 0.5


@both_nets
def test_a_mask_reaches_the_net_as_booleans_and_a_flag_as_a_number(kind):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.flags = nn.Linear(3, 1), nn.Linear(2, 1)

        def forward(self, x, hidden, flags):
            return self.linear(x.masked_fill(hidden, 0)) + self.flags(flags)

    hidden, flags = X[:, ::-1] > 1, X[:, :2] > 0
    model = kind(Masked())
    model.fit((X, hidden, flags), TARGET, epochs=1, verbose=False)
    expected = model.predict_risk((X, hidden, flags), 5)
    np.testing.assert_array_equal(model.predict_risk((X + hidden, 1 * hidden, flags), 5), expected)
    with pytest.raises(ValueError, match="held booleans"):
        model.predict_risk((X, 2 * hidden, flags), 5)


def test_cox_batches_of_one_row_are_refused():
    model = HarmonicCoxPH(nn.Linear(3, 1))
    for call in (
        lambda: model.fit(X, TARGET, 1, 1),
        lambda: model.fit(X, TARGET, val_batch_size=1),
        lambda: model.fit_dataloader(model.make_dataloader((X, TARGET), 1, False), 1),
    ):
        with pytest.raises(ValueError, match="batch_size"):
            call()


def test_cox_gradients_reach_the_input_and_max_duration_ends_the_curves():
    model, x = HarmonicCoxPH(nn.Linear(3, 1)), torch.ones(2, 3, requires_grad=True)
    model.fit(X, TARGET, epochs=1, verbose=False)
    model.predict(x, grads=True).sum().backward()
    torch.testing.assert_close(x.grad, model.net.weight.expand(2, 3))
    model.compute_baseline_hazards(max_duration=3)
    assert 2.9 < model.predict_surv_df(X).index.max() == model.baseline_hazards_.index.max() <= 3


def test_leftovers_of_a_discrete_model_get_one_message():
    labtrans = LogisticHazard.label_transform(10)
    bins = labtrans.fit_transform(*TARGET)
    fractions = PCHazard.label_transform(10).fit_transform(*TARGET)
    for call in (
        lambda: DHA(nn.Linear(3, 10), duration_index=labtrans.cuts),
        lambda: setattr(DHA(nn.Linear(3, 10)), "duration_index", labtrans.cuts),
        lambda: DHA(nn.Linear(3, 10)).fit(X, bins),
        lambda: DHA(TwoTowerNet(3)).fit(X, fractions),
    ):
        with pytest.raises(
            (TypeError, ValueError), match="Delete the lines with `label_transform`"
        ):
            call()
    with pytest.warns(UserWarning, match="Delete the lines with `label_transform`"):
        DHA(TwoTowerNet(3)).fit(X, bins, epochs=1, verbose=False)
    assert DHA(nn.Linear(3, 1)).fit(X, bins, epochs=1, verbose=False).epoch == 1
