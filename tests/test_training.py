"""torchtuples' training interface, on both neural models."""

import copy
import os
import pickle

import numpy as np
import pytest
import simulate
import torch
import torchtuples as tt
from lifelines import KaplanMeierFitter
from torch.utils.data import IterableDataset

from pycox_dha import DHA, HarmonicCoxPH, Target
from pycox_dha._data.outcome import Outcome
from pycox_dha._training import samples
from pycox_dha.nets import TwoTowerNet

X, TARGET = simulate.exponential()
VAL = simulate.exponential(200, 1)
QUIET = {"verbose": False}


@pytest.fixture(params=[DHA, HarmonicCoxPH])
def new(request):
    def build(optimizer=None, seed=0, **options):
        torch.manual_seed(seed)
        net = tt.practical.MLPVanilla(3, [8], 1, batch_norm=True, dropout=0.1)
        return request.param(net, optimizer, **options)

    return build


@pytest.fixture
def model(new):
    model = new(random_state=0)
    model.fit(X, TARGET, epochs=2, **QUIET)
    return model


@pytest.fixture(autouse=True)
def nothing_is_written(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("working")
    monkeypatch.chdir(folder)
    os.utime(folder, (0, 0))
    yield
    assert folder.stat().st_mtime == 0


def curves(model):
    return model.predict_surv_df(X[:20], times=[1, 5, 10]).to_numpy()


def test_epochs_without_validation_runs_exactly_that_many(new, capsys):
    log = new().fit(X, TARGET, 256, 7)
    assert len(log.to_pandas()) == capsys.readouterr().out.count("train_loss") == 7
    assert len(log.plot().lines) == 2


@pytest.mark.parametrize("callbacks", [list, lambda: [tt.callbacks.EarlyStopping(patience=3)]])
def test_training_stops_and_keeps_the_best_weights(new, callbacks):
    model = new(tt.optim.Adam(0.05), gamma=1)
    losses = model.fit(X, TARGET, 64, 500, callbacks(), val_data=VAL, **QUIET).to_pandas().val_loss
    assert losses.argmin() < len(losses) - 1 < 200
    assert model.score_in_batches(*VAL)["loss"] == pytest.approx(losses.min(), abs=1e-6)


def test_early_stopping_without_validation_data_gets_a_split(new):
    log = new().fit(X, TARGET, 64, 3, [tt.callbacks.EarlyStopping()], **QUIET)
    assert log.to_pandas().val_loss.notna().all()
    loader = DHA.make_dataloader((X, TARGET), 64, True)
    with pytest.raises(ValueError, match="val_dataloader"):
        new().fit_dataloader(loader, 3, [tt.callbacks.EarlyStopping()])


def test_a_reused_callback_watches_the_new_model(new):
    stopping, results = tt.callbacks.EarlyStopping(patience=2), []
    for _ in range(2):
        model = new(random_state=0)
        model.fit(X, TARGET, 64, 6, [stopping], val_data=VAL, **QUIET)
        results.append(curves(model))
    np.testing.assert_array_equal(*results)


def test_a_checkpoint_that_the_user_keeps_is_written(new, tmp_path):
    keep = tt.callbacks.BestWeights(file_path=tmp_path / "best.pt", rm_file=False)
    model, other = new(), new(seed=1)
    model.fit(X, TARGET, 64, 3, [keep], val_data=VAL, **QUIET)
    other.load_model_weights(tmp_path / "best.pt")
    np.testing.assert_array_equal(curves(other), curves(model))


def test_metrics_and_other_callbacks(new):
    def mean_duration(output, durations, events):
        assert output.shape == (len(events), 1)
        return durations.mean()

    model = new()
    callbacks = [tt.callbacks.ClipGradNorm(model.net, 1), tt.callbacks.LRCosineAnnealing(2)]
    options = {"metrics": [mean_duration], "val_data": VAL, "val_batch_size": 190}
    scores = model.fit(X, TARGET, 256, 2, callbacks, **options, **QUIET).to_pandas()
    np.testing.assert_allclose(scores.train_mean_duration, TARGET[0].mean(), rtol=1e-5)
    np.testing.assert_allclose(scores.val_mean_duration, VAL[1][0].mean(), rtol=1e-5)
    assert callbacks[1].get_etas()[5] < 0.2


def test_the_loss_does_not_depend_on_uneven_batches():
    model = DHA(torch.nn.Linear(3, 2))
    model.fit(X, TARGET, epochs=1, **QUIET)
    whole, uneven = (model.score_in_batches(*VAL, batch_size=size)["loss"] for size in (200, 190))
    assert uneven == pytest.approx(whole, abs=1e-5)
    assert model.score_in_batches(*VAL, batch_size=190, mean=False)["loss"].shape == (2,)


@pytest.mark.parametrize("optimizer", [lambda: None, tt.optim.Adam, tt.optim.AdamWR, tt.optim.SGD])
def test_the_rate_finder_sets_a_rate_and_changes_nothing_else(new, optimizer):
    model = new(optimizer())
    model.fit(X, TARGET, epochs=1, **QUIET)
    before = curves(model)
    finder = model.lr_finder(X, TARGET, 64, n_steps=30, lr_range=(1e-5, 1e4))
    assert model.optimizer.param_groups[0]["lr"] == pytest.approx(finder.get_best_lr())
    np.testing.assert_array_equal(curves(model), before)
    assert len(model.fit(X, TARGET, epochs=1, **QUIET).to_pandas()) == 2


def test_the_rate_finder_works_before_any_fit(new):
    model = new(tt.optim.AdamWR(decoupled_weight_decay=0.01))
    assert len(model.lr_finder(X, TARGET, 64, n_steps=20, tolerance=50).plot().lines) == 1
    model.fit(X, TARGET, epochs=1, **QUIET)
    assert len(model.optimizer.param_groups[0]["params"]) == len(list(model.module.parameters()))
    assert np.isfinite(curves(model)).all()


@pytest.mark.parametrize("kind", ["net", "model_weights"])
def test_a_reloaded_model_predicts_the_same_and_trains_on(model, new, kind, tmp_path):
    getattr(model, f"save_{kind}")(tmp_path / "file.pt")
    other = new(seed=1)
    getattr(other, f"load_{kind}")(tmp_path / "file.pt")
    np.testing.assert_array_equal(other.predict_surv(X), model.predict_surv(X))
    other.fit(X, TARGET, epochs=1, **QUIET)
    assert not any(
        map(torch.equal, model.module.parameters(), other.module.parameters(), strict=True)
    )


def test_a_path_can_stand_for_the_net(model, tmp_path):
    model.save_net(tmp_path / "net.pt")
    np.testing.assert_array_equal(curves(type(model)(str(tmp_path / "net.pt"))), curves(model))


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("load", ["load_net", "load_model_weights"])
def test_damaged_and_foreign_files_are_refused_and_run_no_code(model, load, tmp_path):
    path, before = tmp_path / "file.pt", curves(model)
    model.save_net(path)
    for write in (
        lambda: path.write_bytes(path.read_bytes()[:500]),
        lambda: torch.save({"net": Intruder(str(tmp_path / "ran"))}, path),
        lambda: torch.save(model.net.state_dict(), path),
    ):
        write()
        with pytest.raises(ValueError, match=r"file\.pt"):
            getattr(model, load)(path)
    assert not (tmp_path / "ran").exists()
    np.testing.assert_array_equal(curves(model), before)


def test_a_fitted_model_copies_and_pickles_without_its_rows(new):
    model = new()
    model.fit(X, TARGET, 64, 2, [tt.callbacks.EarlyStopping()], val_data=VAL, **QUIET)
    stored = pickle.dumps(model)
    assert X[0].tobytes() not in stored
    assert VAL[0][0].tobytes() not in stored
    for other in (copy.deepcopy(model), pickle.loads(stored)):
        np.testing.assert_array_equal(curves(other), curves(model))
        other.fit(X, TARGET, epochs=1, **QUIET)
        assert (curves(other) != curves(model)).any()


def test_prediction_keeps_the_nets_mode_and_fit_trains_in_training_mode(model):
    for mode in (True, False):
        model.net.train(mode)
        np.testing.assert_array_equal(curves(model), curves(model))
        assert all(layer.training == mode for layer in model.net.modules())
    modes = []
    model.net.register_forward_pre_hook(lambda net, _: modes.append(net.training))
    model.fit(X, TARGET, 200, 1, **QUIET)
    assert modes[:3] == [True] * 3


def test_a_last_batch_of_one_row_fits_with_batch_norm(new):
    rows = (X[:257], Target(*TARGET).take(slice(257)))
    from_arrays = new().fit(*rows, 256, 2, **QUIET)
    from_loader = new().fit_dataloader(DHA.make_dataloader(rows, 256, True), 2, **QUIET)
    assert all(np.isfinite(log.to_pandas().train_loss).all() for log in (from_arrays, from_loader))


@pytest.mark.parametrize("callbacks", [list, lambda: [tt.callbacks.EarlyStopping()]])
def test_divergence_is_an_error_that_leaves_the_earlier_fit(model, callbacks):
    before = curves(model)
    model.optimizer.set_lr(1e12)
    with pytest.raises(ValueError, match="learning rate of 1e"):
        model.fit(X, (2 * TARGET[0], TARGET[1]), 64, 3, callbacks(), **QUIET)
    np.testing.assert_array_equal(curves(model), before)
    model.optimizer.set_lr(0.01)
    assert len(model.fit(X, TARGET, epochs=1, **QUIET).to_pandas()) == 3


def test_an_interrupted_fit_keeps_what_it_learned(new):
    class Interrupt(tt.callbacks.Callback):
        def on_epoch_end(self):
            raise KeyboardInterrupt

    interrupted, whole = new(random_state=0), new(random_state=0)
    with pytest.raises(KeyboardInterrupt):
        interrupted.fit(X, TARGET, 64, 5, [Interrupt()], **QUIET)
    whole.fit(X, TARGET, 64, 1, **QUIET)
    np.testing.assert_array_equal(curves(interrupted), curves(whole))


def test_a_refit_in_another_unit_leaves_nothing_stale(model):
    model.fit(X, (TARGET[0] * 24, TARGET[1]), epochs=1, **QUIET)
    assert model.predict_surv_df(X).index[-1] == TARGET[0].max() * 24
    assert model.predict_surv_df(X, times=24).mean(axis=None) == pytest.approx(0.87, abs=0.04)


class Stream(IterableDataset):
    def __init__(self, x, target):
        self.x, self.target = x, Target(*target)

    def __iter__(self):
        for start in range(0, len(self.x), 100):
            yield self.x[start : start + 100], self.target.take(slice(start, start + 100))[:2]


def test_a_stream_without_a_length_trains_as_arrays_do(new):
    streamed, direct = new(random_state=0), new(random_state=0)
    streamed.fit_dataloader(Stream(X, TARGET), 3, **QUIET)
    direct.fit(X, TARGET, 100, 3, shuffle=False, **QUIET)
    np.testing.assert_allclose(curves(streamed), curves(direct), atol=1e-6)
    log = streamed.fit_dataloader(Stream(X, TARGET), val_dataloader=Stream(*VAL), **QUIET)
    assert 3 < log.to_pandas().val_loss.count() < 500


def test_a_stream_is_checked_as_it_is_read(new):
    x = X.copy()
    x[550, 1] = np.nan
    with pytest.raises(ValueError, match="NaN values in column 1"):
        new().fit_dataloader(Stream(x, TARGET), 1)
    with pytest.raises(TypeError, match="read only once"):
        new().fit_dataloader(iter(Stream(X, TARGET)), 1)


def test_a_streams_sample_is_bounded_uniform_and_keeps_the_last_time(monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_SIZE", 1000)
    sample = samples.StreamSample()
    for durations in np.arange(50_000.0).reshape(-1, 100):
        sample.add(Outcome(durations, np.ones(100)))
        assert sum(len(part[0]) for part in sample._parts) <= 1250
    target, _ = sample.result()
    assert (len(target.durations), target.durations.max()) == (1000, 49_999)
    assert target.durations.mean() == pytest.approx(25_000, abs=1500)
    assert target.weights.sum() == pytest.approx(50_000)


def test_weights_act_as_counts_whatever_their_scale(new):
    x, (durations, events) = simulate.exponential(2000)
    weights = np.where(events, 1e-3, 4e-3)
    model = new(gamma=1, random_state=0)
    model.fit(x, Target(durations, events, weights=weights), **QUIET)
    km = KaplanMeierFitter().fit(durations, events, weights=(weights * 1000).round()).predict(8)
    assert np.average(model.predict_surv_df(x, times=8).iloc[0], weights=weights) == pytest.approx(
        km, abs=0.02
    )


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_gpu_fit_predicts_the_same_on_the_cpu(new):
    model = new(device="cuda", gamma=10, random_state=0)
    model.fit(X, TARGET, **QUIET)
    on_gpu = curves(model)
    assert all(p.is_cuda for p in model.module.parameters())
    model.set_device("cpu")
    np.testing.assert_allclose(curves(model), on_gpu, atol=1e-4)


@pytest.mark.parametrize(
    "net", [lambda: TwoTowerNet(3), lambda: tt.practical.MLPVanilla(3, [np.int64(4)], 2)]
)
def test_save_net_reloads_our_nets_and_numpy_sizes(net, tmp_path):
    model, weighted = DHA(net()), Target(*TARGET, weights=np.full(len(X), 50))
    model.fit(X, weighted, epochs=1, **QUIET)
    model.save_net(tmp_path / "net.pt")
    other = DHA(tmp_path / "net.pt")
    np.testing.assert_array_equal(curves(other), curves(model))
    assert other.score_in_batches(X, weighted) == model.score_in_batches(X, weighted)


def test_stopping_on_a_metric_that_is_never_a_number_is_an_error(new):
    stopping, metrics = tt.callbacks.EarlyStopping("odd"), {"odd": lambda *_: torch.tensor(np.nan)}
    with pytest.raises(ValueError, match="NaN in every epoch"):
        new().fit(X, TARGET, 256, 2, [stopping], metrics=metrics, **QUIET)


def test_a_stopping_rule_of_the_users_is_left_in_charge(new):
    class StopAtSixty(tt.callbacks.Callback):
        def on_epoch_end(self):
            return self.model.log.epoch == 59

    for options in ({"callbacks": [StopAtSixty()]}, {"epochs": 60}):
        options["early_stopping"] = False
        assert (
            new(tt.optim.SGD(0.0)).fit(X, TARGET, 600, val_data=VAL, **options, **QUIET).epoch == 60
        )


def test_callbacks_that_are_no_stopping_rule_do_not_act_as_one(new):
    assert new().fit(X, TARGET, 256, 3, [tt.callbacks.StopIfExplodeOrNan()], **QUIET).epoch == 3
    assert (
        new(tt.optim.Adam(0.05))
        .fit(X, TARGET, callbacks=[tt.callbacks.BestWeights()], **QUIET)
        .epoch
        < 300
    )


@pytest.mark.parametrize("kind", [DHA, HarmonicCoxPH])
def test_lazy_layers_and_integers_beside_codes(kind):
    class Mixed(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.embedding = torch.nn.LazyLinear(1), torch.nn.Embedding(2, 1)

        def forward(self, numbers, codes):
            return self.linear(numbers) + self.embedding(codes)

    results = []
    for dtype in ("int64", "float32"):
        inputs = X.round().astype(dtype), np.arange(len(X)) % 2
        torch.manual_seed(0)
        model = kind(Mixed(), random_state=0)
        model.fit(inputs, TARGET, epochs=1, **QUIET)
        results.append(model.predict_surv(inputs))
    np.testing.assert_array_equal(*results)


def test_compute_metrics_scores_one_raw_batch(model):
    loss = model.compute_metrics(VAL)["loss"]
    assert loss.requires_grad
    assert loss.item() == pytest.approx(model.score_in_batches(*VAL)["loss"], abs=1e-6)
