"""The net inside an estimator of format 1, for a file that holds its `model_` alone."""

import itertools

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pycox_dha._torch.layers import Features, plain_arguments


class Expert(nn.Module):
    """The mean of several perceptrons of one shape."""

    def __init__(self, sizes: list[int], n_members: int) -> None:
        super().__init__()
        shapes = list(itertools.pairwise(sizes))
        self.weights = nn.ParameterList(torch.zeros(n_members, *shape) for shape in shapes)
        self.biases = nn.ParameterList(torch.zeros(n_members, 1, size) for size in sizes[1:])
        self.gates = nn.Parameter(torch.zeros(n_members, sizes[0], 1)) if len(sizes) > 2 else None
        self.activation = F.relu if len(sizes) == 4 else F.silu

    def forward(self, features: Tensor) -> Tensor:
        first, *weights = self.weights
        first = first if self.gates is None else first * torch.exp(2.5 * self.gates)
        hidden = features @ first * min(1, (30 / features.shape[1]) ** 0.5) + self.biases[0]
        for weight, bias in zip(weights, list(self.biases)[1:], strict=True):
            hidden = self.activation(hidden) @ weight + bias
        return hidden.mean(dim=0)


class BlendNet(nn.Module):
    """``phi(x, t) = sum_r a_r(x) cos(r pi s(t))``, where ``a`` is a blend of three experts."""

    takes_many_times = True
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
        self.features = Features(in_features, 1)
        self.experts = nn.ModuleList(
            Expert([n_features, *[width] * depth, n_terms * n_causes], n_members)
            for depth in range(3)
        )
        sizes = {"frequencies": n_terms, "amplitudes": n_terms, "span": 2, "blend": 3}
        for name, size in (sizes | {"shift": n_causes}).items():
            self.register_buffer(name, torch.zeros(size))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        """Return shape (n, M, n_causes)."""
        features, place = self.features(x), (time - self.span[0]) / (self.span[1] - self.span[0])
        terms = torch.stack([expert(features) for expert in self.experts], dim=2) @ self.blend
        waves = torch.cos(place[..., None] * self.frequencies) * self.amplitudes
        return waves @ terms.view(len(x), len(self.shift), -1).mT + self.shift
