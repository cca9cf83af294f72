"""The estimator's net: a blend of three experts, each a batch of members trained side by side."""

import itertools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pycox_dha._torch.layers import Features, dropout_mask, plain_arguments

_DROPOUT = 0.2


class Expert(nn.Module):
    """Perceptrons of one shape, stacked so that one matrix product serves them all.

    With no hidden layer the expert is additive in the covariates, and starts at zero. With one it
    is smooth (SiLU). With two it can draw sharp interactions (ReLU).
    """

    def __init__(self, sizes: list[int], n_members: int) -> None:
        super().__init__()
        depth = len(sizes) - 2
        gains = [[0.0], [1.0, 0.3], [2.0, 1.0, 0.3]][depth]
        self.weights = nn.ParameterList(
            torch.empty(n_members, fan_in, fan_out).uniform_(-1, 1) * gain / max(fan_in, 1) ** 0.5
            for (fan_in, fan_out), gain in zip(itertools.pairwise(sizes), gains, strict=True)
        )
        self.biases = nn.ParameterList(torch.zeros(n_members, 1, size) for size in sizes[1:])
        # One log scale a feature lets a member turn a useless one down as a whole.
        self.gates = nn.Parameter(torch.zeros(n_members, sizes[0], 1)) if depth else None
        self.activation = F.relu if depth == 2 else F.silu
        # Adam moves every weight at one speed, so more features would mean bolder steps.
        self.damping = min(1.0, math.sqrt(30 / max(sizes[0], 1)))

    def forward(self, features: Tensor, member: int | None = None) -> Tensor:
        """Return the output of every member, or of one, with shape (members, n, outputs)."""
        weights, biases = list(self.weights), list(self.biases)
        gates: Tensor | None = self.gates
        if member is not None:
            weights, biases = ([p[member : member + 1] for p in ps] for ps in (weights, biases))
            gates = None if gates is None else gates[member : member + 1]
        first = weights[0] if gates is None else weights[0] * torch.exp(2.5 * gates)
        hidden = torch.baddbmm(
            biases[0], features.expand(len(first), -1, -1), first, alpha=self.damping
        )
        for weight, bias in zip(weights[1:], biases[1:], strict=True):
            hidden = self.activation(hidden)
            if self.training:
                hidden = hidden * dropout_mask(hidden.shape[1:], _DROPOUT, hidden)
            hidden = torch.baddbmm(bias, hidden, weight)
        return hidden


class BlendNet(nn.Module):
    """``phi(x, t) = sum_r a_r(x) cos(r pi s(t))``, where `s` runs from 0 to 1 over the follow-up.

    The term r = 0 is a proportional hazard, and the others are damped by 1 / 2r. More times cost
    almost nothing, because the experts see the covariates alone.
    """

    takes_many_times = True
    rows_per_prediction = 1024
    span: Tensor
    blend: Tensor
    shift: Tensor
    frequencies: Tensor
    amplitudes: Tensor

    def __init__(
        self,
        in_features: int,
        n_features: int,
        width: int,
        n_members: int,
        n_terms: int,
        n_causes: int,
    ) -> None:
        super().__init__()
        self.arguments = plain_arguments(locals())
        self.n_members, self.n_causes = n_members, n_causes
        self.features = Features(in_features, 1)
        self.experts = nn.ModuleList(
            Expert([n_features, *[width] * depth, n_terms * n_causes], n_members)
            for depth in range(3)
        )
        terms = torch.arange(float(n_terms))
        self.register_buffer("frequencies", math.pi * terms)
        self.register_buffer("amplitudes", 1 / (2 * terms).clamp(min=1))
        self.register_buffer("span", torch.tensor([0.0, 1.0]))  # the first and last time input
        self.register_buffer("blend", torch.full((3,), 1 / 3))
        self.register_buffer("shift", torch.zeros(n_causes))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        """Return the blend of the members' means, shape (n, M, n_causes)."""
        features = self.features(x)
        means = torch.stack([expert(features).mean(dim=0) for expert in self.experts], dim=2)
        return self.at_times((means @ self.blend)[None], time)[0] + self.shift

    def at_times(self, coefficients: Tensor, time: Tensor) -> Tensor:
        """Turn experts' outputs, (members, n, outputs), into shape (members, n, M, n_causes)."""
        position = (time - self.span[0]) / (self.span[1] - self.span[0])
        basis = torch.cos(position[..., None] * self.frequencies) * self.amplitudes
        members, n, _ = coefficients.shape
        by_row = coefficients.transpose(0, 1).reshape(n, members * self.n_causes, -1)
        values = by_row @ (basis[0].T if len(basis) == 1 else basis.mT)
        return values.view(n, members, self.n_causes, -1).permute(1, 0, 3, 2)
