"""Seconds on the clock for each neural model, on a GPU and on four CPU threads of its machine.

Run `python benchmarks/gpu.py`.
"""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import nn

from pycox_dha import DHA, DHASurvivalAnalysis, HarmonicCoxPH
from pycox_dha.nets import SequenceEncoder, TwoTowerNet


def deep_surv(device: str) -> HarmonicCoxPH:
    net = nn.Sequential(nn.Linear(20, 64), nn.SiLU(), nn.Linear(64, 1, bias=False))
    return HarmonicCoxPH(net, device=device, random_state=0)


MODELS: dict[str, Callable[[str], Any]] = {
    "DHA": lambda device: DHA(TwoTowerNet(20), device=device, random_state=0),
    "HarmonicCoxPH": deep_surv,
    "DHASurvivalAnalysis": lambda device: DHASurvivalAnalysis(device=device, random_state=0),
    "DHA on sequences": lambda device: DHA(SequenceEncoder(20), device=device, random_state=0),
}


def run(name: str, n: int, device: str) -> str:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 20)).astype("float32")
    rate = np.exp(0.6 * x[:, 0] + np.tanh(x[:, 1] * x[:, 2]))
    times, exits = rng.exponential(1 / rate), rng.uniform(0, 3, n)
    y, inputs = (np.minimum(times, exits), times <= exits), x
    if "sequences" in name:
        inputs = x[:, None] + rng.normal(0, 0.3, (n, 24, 20)).astype("float32"), np.full(n, 24)
    torch.manual_seed(0)
    model, start = MODELS[name](device), time.perf_counter()
    model.fit(inputs, y, **({} if name == "DHASurvivalAnalysis" else {"verbose": False}))
    fitted = time.perf_counter()
    error = np.abs(model.predict_risk(inputs, 1) + np.expm1(-rate)).mean()
    return (
        f"fit {fitted - start:.2f}, predict {time.perf_counter() - fitted:.2f}, error {error:.3f}"
    )


if __name__ == "__main__":
    torch.set_num_threads(4)
    print(torch.cuda.get_device_name(), "with torch", torch.__version__)
    for name in MODELS:
        for device in ("cpu", "cuda"):
            run(name, 500, device)  # starts the libraries
        for n in (5000, 50_000 if "sequences" in name else 500_000):
            print(name, n, *(f"| {d}: {run(name, n, d)}" for d in ("cpu", "cuda")), flush=True)
