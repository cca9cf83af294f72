"""Trains the net layer's members side by side, on DHA's sampled likelihood."""

import itertools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from pycox_dha._layers.likelihood import Residual
from pycox_dha._layers.perceptrons import Perceptrons, Ramps, forward
from pycox_dha._layers.shapes import Shapes
from pycox_dha._torch.layers import dropout_mask
from pycox_dha._torch.modes import threads_for, training
from pycox_dha._training.ranks import default_device

_WIDTH, _DROPOUT = 64, 0.2
_CHECK_STEPS, _PATIENCE_STEPS, _MOST_STEPS = 10, 40, 5000
_PLATEAU_STEPS = 120
_HELD_ROWS = 2**14


class _Rows(NamedTuple):
    """Each member's rows: inputs, events summed over each shape, and hazard at each node."""

    x: Tensor
    events: Tensor
    expected: Tensor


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
    """Fit member k to residual k outside fold k, until the folds' rows stop gaining."""
    where = default_device() if device is None else torch.device(device)
    n_members, n_causes, rng = len(residuals), len(residuals[0].events), np.random.default_rng(seed)
    amplitudes = np.r_[1, 0.5 / shapes.smooth, 0.5 + 0 * shapes.local].astype(np.float32)
    waves = shapes.effects * amplitudes[:, None]

    def tensor(array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, device=where).contiguous()

    basis, member, table = tensor(waves), tensor(np.arange(n_members)[:, None]), tensor(matrix)
    columns, numbers = tensor(ramps.columns), tensor(ramps.numbers)
    events = tensor(np.stack([(waves @ r.events).transpose(2, 0, 1) for r in residuals]))
    expected = tensor(np.stack([r.expected.transpose(2, 0, 1) for r in residuals]))

    def take(rows: Tensor) -> _Rows:
        x = Ramps(columns, numbers)(table[rows])
        return _Rows(x, events[member, rows], expected[member, rows])

    taught = [np.flatnonzero(folds != k) for k in range(n_members)]
    untaught = [np.flatnonzero(folds == k) for k in range(n_members)]
    n_held = min(*map(len, untaught), _HELD_ROWS // n_members)
    held = take(tensor(np.stack([own[np.arange(n_held) * len(own) // n_held] for own in untaught])))
    size = int(np.clip(3 * np.sqrt(len(matrix)), 64, 2048))
    work = n_members * size * (len(columns) + _WIDTH) * _WIDTH
    with training(seed, where), threads_for(work):
        live = _initial(n_members, len(columns), n_causes * len(waves), where)
        optimizer = torch.optim.AdamW(live, 0.007, weight_decay=0.05, fused=True)
        average, best = ([p.detach().clone() for p in live] for _ in range(2))
        highest, last_gain, step = 0.0, 0.0, 0
        # An interaction with no main effects shows only after a plateau.
        last_step = min(int(residuals[0].events.sum()) // 12, _PLATEAU_STEPS)
        while step - last_step < max(_PATIENCE_STEPS, last_step // 4) and step < _MOST_STEPS:
            draws = [rng.choice(own, (_CHECK_STEPS, size)) for own in taught]
            for batch in map(take, tensor(np.stack(draws, 1))):
                optimizer.zero_grad()
                (_sampled_loss(live, batch, basis, n_time_samples) / size).backward()
                optimizer.step()
                step += 1
                with torch.no_grad():  # remembers about the last tenth of the steps
                    torch._foreach_lerp_(average, live, 9 / (step + 8))
            if (gain := _gain(average, held, basis)) > highest:
                highest, best = gain, [p.clone() for p in average]
            if gain > last_gain + (max(0.5, gain / 200) if last_gain else 3):
                last_gain, last_step = gain, step
    weights, biases = ([p.cpu().numpy() for p in part] for part in _gated(best))
    for last in (weights[-1], biases[-1]):
        last *= np.tile(amplitudes, n_causes)
    return Perceptrons(ramps, weights, biases, "silu", n_causes)


def _sampled_loss(parameters: list[Tensor], rows: _Rows, basis: Tensor, n_draws: int) -> Tensor:
    """Return the sum over rows of ``C mean(exp(g(t_j))) - sum(events g)``, with dropout.

    ``g`` is the net's log hazard ratio, and ``C`` the cumulative hazard under the other layers.
    The times ``t_j`` are stratified draws from that hazard.
    """

    def activation(hidden: Tensor) -> Tensor:
        return F.silu(hidden) * dropout_mask(hidden.shape[1:], _DROPOUT, hidden)

    effects = forward(rows.x, *_gated(parameters), activation).view_as(rows.events)
    passed = rows.expected.cumsum(3)
    part = passed[..., -1:] / n_draws
    draws = (torch.rand_like(part) + torch.arange(n_draws, device=part.device)) * part
    nodes = torch.searchsorted(passed, draws).clamp_(max=basis.shape[1] - 1)
    ratios = (effects @ basis).gather(3, nodes).clamp(max=15).exp()
    return (part * ratios).sum() - (effects * rows.events).sum()


def _gain(parameters: list[Tensor], rows: _Rows, basis: Tensor) -> float:
    """Return what the nets add to the `Residual` likelihood, with no sampling."""
    effects = forward(rows.x, *_gated(parameters), F.silu).view_as(rows.events)
    return float((effects * rows.events).sum() - (rows.expected * (effects @ basis).expm1()).sum())


def _initial(n_members: int, n_inputs: int, n_outputs: int, device: torch.device) -> list[Tensor]:
    """Return the weights, the biases and the gates of nets whose output is 0."""
    sizes = [n_inputs, _WIDTH, _WIDTH, n_outputs]
    weights = [
        torch.empty(n_members, fan_in, fan_out).uniform_(-1, 1) * gain / fan_in**0.5
        for (fan_in, fan_out), gain in zip(itertools.pairwise(sizes), (2.5, 1.7, 0), strict=True)
    ]
    biases = [torch.zeros(n_members, 1, size) for size in sizes[1:]]
    biases[0].uniform_(-0.5, 0.5)
    gates = torch.zeros(n_members, n_inputs, 1)
    return [p.to(device).requires_grad_() for p in (*weights, *biases, gates)]


def _gated(parameters: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the weights and biases. One log scale an input can turn a useless one down whole."""
    first, second, last, *biases, gates = parameters
    return [first * torch.exp(2.5 * gates), second, last], biases
