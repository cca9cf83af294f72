import numpy as np
import pandas as pd
import pytest
import simulate
import torch
import torchtuples as tt
from pycox.models import CoxPH
from torch import nn

from pycox_dha import HarmonicCoxFitter, HarmonicCoxPH, Target
from pycox_dha._data.outcome import as_outcome
from pycox_dha._maths.concordance import harrell

X, TARGET = simulate.exponential()


def linear(optimizer=None, **options):
    torch.manual_seed(0)
    return HarmonicCoxPH(nn.Linear(3, 1, bias=False), optimizer, random_state=0, **options)


def test_a_linear_net_on_full_batches_matches_the_fitter():
    model = linear(tt.optim.SGD(1.0))
    model.fit(X, TARGET, len(X), 150, verbose=False)
    df = pd.DataFrame(X, columns=list("abc")).assign(duration=TARGET[0], event=TARGET[1])
    fitter = HarmonicCoxFitter().fit(df)
    np.testing.assert_allclose(model.net.weight.detach()[0], fitter.params_, atol=1e-4)
    expected = fitter.predict_survival_function(df, times=[2, 9])
    np.testing.assert_allclose(model.predict_surv_df(X, times=[2, 9]), expected, atol=1e-4)


@pytest.mark.parametrize("callbacks", [list, lambda: [tt.callbacks.EarlyStopping()]])
def test_early_stopping_keeps_the_low_risk_gain(callbacks):
    x, target, _ = simulate.two_populations(5000, 0)
    new, outcome, _ = simulate.two_populations(20_000, 1)
    low, scores = new[:, 0] == 0, []
    for gamma in (1, 10):
        model = linear(tt.optim.Adam(0.03), gamma=gamma)
        model.fit(x, target, callbacks=callbacks(), verbose=False)
        scores.append(harrell(as_outcome(outcome).take(low), model.predict(new[low])[:, 0]))
    assert scores[1] - scores[0] >= 0.14


def test_without_reweighting_it_predicts_as_pycox_does():
    target = (TARGET[0].round(1).astype("float32"), TARGET[1].astype("float32"))
    model = linear(gamma=1)
    model.fit(X, target, epochs=2, verbose=False)
    host = CoxPH(model.net)
    assert isinstance(model, CoxPH)
    np.testing.assert_allclose(
        model.compute_baseline_hazards(), host.compute_baseline_hazards(X, target), rtol=1e-4
    )
    np.testing.assert_allclose(model.predict_surv_df(X), host.predict_surv_df(X), atol=1e-5)
    np.testing.assert_allclose(model.predict_surv(X, 10), host.predict_surv(X, 10), atol=1e-5)
    expected = host.partial_log_likelihood(X, target).sort_index()
    np.testing.assert_allclose(model.partial_log_likelihood(X, target), expected, atol=1e-4)


def test_the_baseline_can_be_recomputed_and_read_by_callbacks():
    class Watch(tt.callbacks.Callback):
        def on_epoch_end(self):
            self.seen = self.model.compute_baseline_hazards()

    model, watch = linear(), Watch()
    model.fit(X, TARGET, 256, 2, [watch], verbose=False)
    pd.testing.assert_series_equal(watch.seen, model.baseline_hazards_)
    before = model.baseline_cumulative_hazards_
    after = model.compute_baseline_cumulative_hazards(X, (TARGET[0] * 2, TARGET[1]))
    np.testing.assert_allclose(after, before)
    np.testing.assert_allclose(model.predict_surv_df(X).index, 2 * before.index)


def test_arrays_tensors_and_loaders_give_identical_values():
    model = linear()
    model.fit(X, TARGET, epochs=1, verbose=False)
    expected, from_tensor = model.predict_surv(X), model.predict_surv(torch.from_numpy(X))
    assert isinstance(from_tensor, torch.Tensor)
    np.testing.assert_array_equal(from_tensor, expected)
    np.testing.assert_array_equal(
        model.predict_surv(tt.tuplefy(X).make_dataloader(37, False)), expected
    )


def test_delayed_entry_and_several_outputs_are_refused():
    with pytest.raises(ValueError, match="does not take `entry`"):
        linear().fit(X, Target(*TARGET, TARGET[0] / 2))
    with pytest.raises(ValueError, match="one score a row"):
        HarmonicCoxPH(nn.Linear(3, 2)).fit(X, TARGET)


def test_a_baseline_never_outlives_the_weights_that_it_was_computed_for():
    model = linear()
    model.fit(X, TARGET, epochs=1, verbose=False)
    assert model.compute_baseline_hazards(max_duration=3).index.max() <= 3
    assert model.compute_baseline_hazards().index.max() == TARGET[0].max()
    nn.init.ones_(model.net.weight)
    for call in (model.compute_baseline_hazards, lambda: model.predict_surv_df(X)):
        with pytest.raises(ValueError, match="weights have changed"):
            call()
    model.compute_baseline_hazards(X, TARGET)
    assert model.predict_surv(X).shape == (600, 600)


def test_validation_rows_without_events_are_refused():
    with pytest.raises(ValueError, match="none of the events"):
        linear().fit(X, TARGET, val_data=(X, (TARGET[0], 0 * TARGET[1])))


def test_a_net_may_keep_a_cache_that_changes_shape():
    class Caching(nn.Linear):
        def __init__(self):
            super().__init__(3, 1)
            self.register_buffer("cache", torch.zeros(0), persistent=False)

        def forward(self, x):
            self.cache = torch.zeros(len(self.cache) + 1)
            return super().forward(x)

    model = HarmonicCoxPH(Caching(), random_state=0)
    log = model.fit(X, TARGET, epochs=3, val_data=(X, TARGET), verbose=False)
    assert len(log.epochs) == 3
