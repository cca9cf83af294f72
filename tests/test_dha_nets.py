"""The nets and habits that pycox users bring to DHA."""

import numpy as np
import pytest
import simulate
import torch
import torchtuples as tt
from pycox.models import CoxTime
from pycox.models.base import SurvBase
from pycox.models.cox_time import MixedInputMLPCoxTime, MLPVanillaCoxTime
from torch import nn

from pycox_dha import DHA, Target
from pycox_dha._data.outcome import as_outcome
from pycox_dha._data.subjects import assign_folds
from pycox_dha.nets import ConcatNet, SequenceEncoder, TwoTowerNet

X, TARGET = simulate.exponential()
CODES = (X[:, :1] > 0).astype("int32")
PAPER = {"activation": nn.SELU, "layer_norm": True, "dropout": 0.4, "n_quantiles": None}


@pytest.mark.parametrize(
    ("make", "input", "has_head"),
    [
        (lambda: MLPVanillaCoxTime(3, [16]), X, False),
        (lambda: tt.practical.MLPVanilla(3, [16], 1, output_bias=False), X, True),
        (lambda: tt.practical.MLPVanilla(3, [16], 20), X, True),
        (nn.Identity, X, True),
        (lambda: MixedInputMLPCoxTime(2, [2], [2], [16]), (X[:, 1:], CODES), False),
        (lambda: tt.practical.MixedInputMLP(2, [2], [2], [16], 1), (X[:, 1:], CODES), True),
        (lambda: TwoTowerNet(3, 32, 2, time_width=32, **PAPER), X, False),
        (lambda: ConcatNet(3, 32, 2, **PAPER).double(), X, False),
    ],
)
def test_any_pycox_net_learns(make, input, has_head):
    torch.manual_seed(0)
    model = DHA(make(), tt.optim.Adam(0.01))
    model.fit(input, TARGET, 128, 15, verbose=False)
    assert isinstance(model, SurvBase)
    assert (model.head is not None) == has_head
    hazard = model.predict_hazard(input, 3)[:, 0]
    assert np.corrcoef(np.log(hazard), np.log(simulate.rate(X)))[0, 1] > 0.75


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda net: None,
        lambda net: tt.optim.AdamWR(0.01, decoupled_weight_decay=0.01),
        lambda net: torch.optim.Adam,
        lambda net: torch.optim.SGD(net.parameters(), 0.01),
        lambda net: torch.optim.Adagrad(net.parameters()),
    ],
)
def test_the_users_optimiser_trains_the_added_layers(optimizer):
    net = nn.Linear(3, 4)
    model = DHA(net, optimizer(net))
    model.fit(X, TARGET, epochs=1, verbose=False)
    before = [p.clone() for p in model.module.parameters()]
    model.fit(X, TARGET, epochs=1, verbose=False)
    assert len(before) > 2
    assert not any(map(torch.equal, before, model.module.parameters(), strict=True))


def test_layers_left_out_of_the_users_optimiser_stay_frozen():
    net = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 4))
    frozen = net[0].weight.clone()
    DHA(net, torch.optim.Adam(net[1].parameters())).fit(X, TARGET, epochs=2, verbose=False)
    assert torch.equal(net[0].weight, frozen)


def test_a_nets_annotations_are_not_evaluated():
    class Typed(nn.Linear):
        def forward(self, x: OnlyForTypeChecking):  # noqa: F821
            return super().forward(x)

    model = DHA(Typed(3, 4))
    model.fit(X, TARGET, epochs=1, verbose=False)
    assert model.head is not None


def test_a_tower_runs_once_a_subject():
    net, rows = nn.Linear(3, 4), []
    model = DHA(net, n_time_samples=16)
    model.fit(X, TARGET, epochs=1, verbose=False)
    net.register_forward_hook(lambda _, inputs, __: rows.append(len(inputs[0])))
    model.fit(X, TARGET, epochs=1, verbose=False)
    model.predict_surv(X)
    # To train, to calibrate and to predict, and for a third of the rows to try interpolation.
    assert sum(rows) == 3 * len(X) + len(X) // 3


def test_a_keyword_settles_an_unclear_forward():
    class Flexible(nn.Linear):
        def forward(self, *inputs):
            return super().forward(torch.cat(inputs, dim=1))

    with pytest.raises(TypeError, match="net_takes_time=True"):
        DHA(Flexible(4, 1)).fit(X, TARGET)
    model = DHA(Flexible(4, 1), net_takes_time=True)
    model.fit(X, TARGET, epochs=1, verbose=False)
    assert model.head is None


def test_a_hazard_net_needs_an_output_for_each_cause():
    x, target, _ = simulate.competing(100, 0)
    with pytest.raises(ValueError, match="must give 2 output"):
        DHA(MLPVanillaCoxTime(3, [4]), n_causes=2).fit(x, target)


def test_cox_time_habits_work_or_say_what_to_delete():
    labtrans = CoxTime.label_transform()
    with pytest.raises(TypeError, match="Delete the lines"):
        DHA(TwoTowerNet(3), tt.optim.Adam, labtrans=labtrans)
    with pytest.raises(TypeError, match="Delete the lines"):
        DHA.label_transform()
    model = DHA(TwoTowerNet(3), tt.optim.Adam)
    with pytest.raises(ValueError, match="raw values, not standardised"):
        model.fit(X, labtrans.fit_transform(*TARGET))
    model.fit(X, TARGET, 256, 1, verbose=False)
    before = model.predict_surv(X)
    model.compute_baseline_hazards()
    np.testing.assert_array_equal(model.predict_surv(X), before)
    assert model.predict_surv_df(X, max_duration=5).index.max() <= 5


def test_our_nets_keep_weights_that_were_set_elsewhere():
    net = TwoTowerNet(3)
    nn.init.constant_(net.first.weight, 0.25)
    DHA(net, tt.optim.SGD(0.0)).fit(X, TARGET, epochs=1, verbose=False)
    assert (net.first.weight == 0.25).all()


def test_our_nets_take_covariates_in_any_unit():
    curves = []
    for x in (X, X * [1000, 0.001, 1] + [50, 0, -7]):
        model = DHA(TwoTowerNet(3), random_state=0)
        model.fit(x, TARGET, epochs=3, verbose=False)
        curves.append(model.predict_surv(x, 5))
    np.testing.assert_allclose(*curves, atol=1e-3)


def test_the_sequence_encoder_ignores_padding():
    encoder, histories = SequenceEncoder(2), torch.randn(3, 5, 2)
    states = encoder(histories, torch.tensor([5, 2, 0]), torch.ones(3, 1))
    torch.testing.assert_close(states[1, :-1], encoder(histories[1:2, :2])[0])
    assert states[2].tolist() == [0] * 32 + [1]
    with pytest.raises(ValueError, match="lengths"):
        encoder(histories, torch.tensor([6, 1, 1]))


def test_validation_never_splits_a_subject():
    _, target, ids = simulate.recurrent(200, 0)
    folds = assign_folds(as_outcome(target, groups=ids), 8, 0)
    assert len(set(zip(ids, folds, strict=True))) == 200
    assert np.ptp(np.bincount(folds[np.unique(ids, return_index=True)[1]])) == 0


def test_overlapping_rows_name_their_subject():
    target = Target([5, 9, 4], [0, 1, 1], [0, 4, 0])
    with pytest.raises(ValueError, match="Subject 'ann' has overlapping"):
        DHA(TwoTowerNet(3)).fit(X[:3], target, groups=["ann", "ann", "bo"])
