"""Every neural model on a GPU. These skip without one."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
import simulate
import torch
from adapters import ADAPTERS
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pycox_dha import (
    DHA,
    DHASurvivalAnalysis,
    HarmonicCoxPH,
    HarmonicCoxSurvivalAnalysis,
    load,
    save,
)
from pycox_dha.evaluation import recalibrate
from pycox_dha.nets import SequenceEncoder, TwoTowerNet

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
ARRAY, TARGET = simulate.exponential(1000)
X = pd.DataFrame(ARRAY)
every_net = pytest.mark.parametrize("kind", [kind for kind in ADAPTERS if kind.has_net])


class SinglePrecisionOnly(TorchDispatchMode):
    """Makes a CUDA device refuse float64, as Apple's does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [t for t in tree_leaves(result) if isinstance(t, torch.Tensor)]
        assert not any(t.is_cuda and t.dtype == torch.float64 for t in tensors), function
        return result


@every_net
@pytest.mark.parametrize("gamma", [1, "auto"])
def test_a_gpu_fit_is_accurate_and_loads_on_the_cpu(kind, gamma, tmp_path):
    with SinglePrecisionOnly():
        adapter = kind(device="cuda", gamma=gamma).fit(X, np.ceil(TARGET[0]), TARGET[1])
        risk = adapter.model.predict_risk(X, 5)
    assert np.abs(risk + np.expm1(-5 * simulate.rate(ARRAY))).mean() < 0.06
    save(adapter.model, tmp_path / "model.dha")
    net = kind().model.net if isinstance(adapter.model, HarmonicCoxPH) else None
    on_cpu = load(tmp_path / "model.dha", net, device="cpu")
    np.testing.assert_allclose(on_cpu.predict_risk(X, 5), risk, atol=1e-4)


@every_net
def test_a_seed_decides_a_gpu_fit_and_leaves_the_generator_alone(kind):
    before = torch.cuda.get_rng_state()
    first = kind(device="cuda").fit(X, *TARGET).survival(X, 5)
    assert torch.equal(torch.cuda.get_rng_state(), before)
    torch.rand(3, device="cuda")
    with torch.autocast("cuda"):
        second = kind(device="cuda").fit(X, *TARGET).survival(X, 5)
    np.testing.assert_allclose(first, second, atol=1e-4)


def test_a_loop_that_moves_the_module_takes_the_model_along():
    upper = np.where(TARGET[1], 4 * np.ceil(TARGET[0] / 4), np.inf)
    y = pd.DataFrame({"lower": 4 * np.floor(TARGET[0] / 4), "upper": upper})
    model = DHA(TwoTowerNet(3), device="cpu").prepare(X, y)
    model.module.cuda()
    assert model.compute_metrics((torch.from_numpy(ARRAY).cuda(), y))["loss"].is_cuda
    assert model.calibrate(X, y).predict_surv(torch.from_numpy(ARRAY), 5).is_cuda


def test_lengths_are_checked_on_a_gpu():
    with pytest.raises(ValueError, match="lengths must be"):
        SequenceEncoder(1).cuda()(torch.zeros(2, 3, 1).cuda(), torch.tensor([1, -1]).cuda())


@pytest.mark.parametrize(
    "build",
    [partial(DHASurvivalAnalysis, layers="net"), partial(HarmonicCoxSurvivalAnalysis, (16,))],
)
def test_a_gpu_fit_has_intervals_and_can_be_recalibrated(build):
    model, truth = build(device="cuda", random_state=0).fit(X, TARGET), simulate.rate(ARRAY)
    for fitted, rate in (
        (model, truth),
        (recalibrate(model, X, (TARGET[0] / 2, TARGET[1])), 2 * truth),
    ):
        _, lower, upper = fitted.predict_risk_interval(X, 3)
        risk = -np.expm1(-3 * rate[:, None])
        assert np.mean((lower < risk) & (risk < upper)) > 0.85
