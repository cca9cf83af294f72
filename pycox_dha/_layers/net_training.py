"""Trains the net layer's members side by side, on DHA's sampled likelihood."""

import itertools

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pycox_dha._layers.likelihood import Residual
from pycox_dha._layers.perceptrons import Perceptrons, Ramps, forward
from pycox_dha._layers.shapes import Shapes
from pycox_dha._torch.layers import dropout_mask
from pycox_dha._torch.modes import training
from pycox_dha._training.ranks import default_device

T = dict(
    w=64,
    depth=2,
    g0=2.5,
    lr=0.007,
    wd=0.05,
    do=0.2,
    ev=10,
    pt=40,
    bs=3,
    amp=0.5,
    gate=2.5,
    act="silu",
    exact=0,
    rel=0.005,
    b0=0.5,
)


@torch.inference_mode(False)
def train(
    matrix: np.ndarray,
    ramps: Ramps,
    residuals: list[Residual],
    folds: np.ndarray,
    shapes: Shapes,
    n_time_samples: int,
    seed: int,
    device: str | None,
) -> Perceptrons:
    """Fit member k to residual k outside fold k, until the folds' rows stop gaining.

    A row's loss is ``C mean(exp(g(t_j))) - sum(events g)``, where ``C`` is its cumulative hazard
    under the other layers. The times ``t_j`` are stratified draws from that hazard.
    """
    where = default_device() if device is None else torch.device(device)
    n_members, n_causes, rng = len(residuals), len(residuals[0].events), np.random.default_rng(seed)
    amplitudes = np.r_[1, T["amp"] / shapes.smooth, np.full(len(shapes.local), 0.5)].astype(
        np.float32
    )
    waves = shapes.effects * amplitudes[:, None]

    def tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=where).contiguous()

    x, basis = tensor(ramps(matrix)), tensor(waves)
    events = tensor(np.stack([(waves @ r.events).transpose(2, 0, 1) for r in residuals]))
    expected = tensor(np.stack([r.expected.transpose(2, 0, 1) for r in residuals]))
    member = tensor(np.arange(n_members)[:, None])
    taught, held = (
        [np.flatnonzero((folds == k) == out) for k in range(n_members)] for out in (False, True)
    )
    n_held = min(*map(len, held), 2**15 // n_members)
    rows = tensor(np.stack([own[np.linspace(0, len(own) - 1, n_held).astype(int)] for own in held]))
    held_x, held_events, held_expected = x[rows], events[member, rows], expected[member, rows]
    size = int(np.clip(T["bs"] * np.sqrt(len(matrix)), 64, 2048))
    act = getattr(F, T["act"])

    def effects(parameters: list[Tensor], x: Tensor, dropout: float) -> Tensor:
        def activation(hidden: Tensor) -> Tensor:
            hidden = act(hidden)
            return hidden * dropout_mask(hidden.shape[1:], dropout, hidden) if dropout else hidden

        return forward(x, *_gated(parameters), activation).unflatten(2, (n_causes, -1))

    with training(seed, where):
        live = _initial(n_members, x.shape[1], n_causes * len(waves), where)
        optimizer = torch.optim.AdamW(live, T["lr"], weight_decay=T["wd"], fused=True)
        average, best = ([p.detach().clone() for p in live] for _ in range(2))
        highest = last_gain = 0.0
        step = last_step = 0
        dropout = T["do"] * min(1, (T.get("dn") or 1e9) / len(matrix))
        while step - last_step < max(T["pt"], last_step // 4) and step < 5000:
            for rows in tensor(np.stack([rng.choice(own, (T["ev"], size)) for own in taught], 1)):
                outputs = effects(live, x[rows], dropout)
                if T["exact"]:
                    loss = (expected[member, rows] * (outputs @ basis).clamp(max=15).exp()).sum()
                else:
                    passed = expected[member, rows].cumsum(3)
                    total = passed[..., -1:] / n_time_samples
                    draws = (
                        torch.rand_like(total) + torch.arange(n_time_samples, device=where)
                    ) * total
                    nodes = torch.searchsorted(passed, draws).clamp_(max=basis.shape[1] - 1)
                    loss = (total * (outputs @ basis).gather(3, nodes).clamp(max=15).exp()).sum()
                optimizer.zero_grad()
                ((loss - (outputs * events[member, rows]).sum()) / size).backward()
                optimizer.step()
                step += 1
                with torch.no_grad():  # remembers about the last tenth of the steps
                    torch._foreach_lerp_(average, live, 9 / (step + 8))
            outputs = effects(average, held_x, 0)
            gain = float(
                (outputs * held_events).sum() - (held_expected * (outputs @ basis).expm1()).sum()
            )
            if gain > highest:
                highest, best = gain, [p.clone() for p in average]
            if gain > last_gain + max(0.5, T["rel"] * gain):
                last_gain, last_step = gain, step
    if T.get("v"):
        print("net", step, last_step, highest)
    weights, biases = ([p.cpu().numpy() for p in part] for part in _gated(best))
    for last in (weights[-1], biases[-1]):
        last *= np.tile(amplitudes, n_causes)
    return Perceptrons(ramps, weights, biases, T["act"], n_causes)


def _initial(n_members: int, n_inputs: int, n_outputs: int, device: torch.device) -> list[Tensor]:
    """Return the weights, the biases and the gates of nets whose output is 0."""
    sizes, gains = (
        [n_inputs, *[T["w"]] * T["depth"], n_outputs],
        (T["g0"], *[1.7] * (T["depth"] - 1), 0.0),
    )
    weights = [
        torch.empty(n_members, fan_in, fan_out).uniform_(-1, 1) * gain / fan_in**0.5
        for (fan_in, fan_out), gain in zip(itertools.pairwise(sizes), gains, strict=True)
    ]
    biases = [torch.zeros(n_members, 1, size) for size in sizes[1:]]
    biases[0].uniform_(-T["b0"], T["b0"])
    gates = torch.zeros(n_members, n_inputs, 1)
    return [p.to(device).requires_grad_() for p in (*weights, *biases, gates)]


def _gated(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the weights and biases. One log scale an input can turn a useless one down whole."""
    first, *rest, gates = parameters
    return [first * torch.exp(T["gate"] * gates), *rest[: len(rest) // 2]], rest[len(rest) // 2 :]
