"""Building blocks of the nets."""

from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

ACTIVATIONS = {name: getattr(nn, name) for name in nn.modules.activation.__all__}
_LIMIT = 6  # standard deviations


class Resizable(nn.Module):
    """A module whose own tensors take their shapes from the data, and so from a loaded state."""

    def _load_from_state_dict(
        self, state_dict: Any, prefix: str, *args: Any, **kwargs: Any
    ) -> None:
        own = [*self.named_parameters(recurse=False), *self.named_buffers(recurse=False)]
        for name, tensor in own:
            if prefix + name in state_dict and tensor.shape != state_dict[prefix + name].shape:
                tensor.data = tensor.new_empty(state_dict[prefix + name].shape)
                tensor.grad = None
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


class Features(Resizable):
    """Standardised columns, then ramps between the quantiles of each continuous one.

    The ramps let one linear layer draw any piecewise-linear effect. Until `adapt` has seen data,
    the columns pass unchanged.
    """

    center: Tensor
    scale: Tensor
    column: Tensor
    ramp: Tensor

    def __init__(self, in_features: int, n_quantiles: int) -> None:
        super().__init__()
        self.n_quantiles = n_quantiles
        self.register_buffer("center", torch.zeros(in_features))
        self.register_buffer("scale", torch.ones(in_features))
        self.register_buffer("column", torch.zeros(0, dtype=torch.long))
        self.register_buffer("ramp", torch.zeros(4, 0))  # slope, intercept, floor, ceiling

    @property
    def out_features(self) -> int:
        """The number of columns and ramps."""
        return len(self.center) + len(self.column)

    def adapt(self, x: Any) -> None:
        """Learn the scales and quantiles from rows of shape (n, in_features)."""
        ordered, self.center, self.scale = self._sample_and_scales(torch.as_tensor(x))
        z = (ordered - self.center) * self.scale
        ranks = torch.linspace(0, len(z) - 1, self.n_quantiles + 1).long()
        edges = z[ranks].T
        rises = edges.diff(dim=1) > 1e-4
        column, piece = torch.nonzero(rises & (rises.sum(dim=1, keepdim=True) > 1), as_tuple=True)
        low, high = edges[column, piece], edges[column, piece + 1]
        mean = z.index_select(1, column).sub_(low).div_(high - low).clamp_(0, 1).mean(dim=0)
        self.column = column
        self.ramp = torch.stack([1 / (high - low), -low / (high - low) - mean, -mean, 1 - mean])

    def readapt(self, x: Tensor) -> None:
        """Learn again the scale of any column that these rows would leave clamped or ignored."""
        x, center, scale = self._sample_and_scales(x)
        stale = self.scale == 0
        clamped = ((x - self.center) * self.scale).abs().median(dim=0).values > _LIMIT
        stale[self.column] = clamped[self.column]
        self.center, self.scale = center.where(stale, self.center), scale.where(stale, self.scale)

    def _sample_and_scales(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each column's sorted sample, and its mean and inverse deviation, less tails."""
        self._check(x)
        if len(x) > 20_000:
            rows = torch.randperm(len(x), generator=torch.Generator().manual_seed(0))[:20_000]
            x = torch.cat([x[rows], torch.stack(x.aminmax(dim=0))])  # a rare value still counts
        # NumPy sorts several times as fast as torch.
        x = torch.from_numpy(np.sort(x.detach().cpu().numpy(), axis=0)).to(self.center)
        tail = -(-len(x) // 100) * (len(x) > 10)
        low, high = x[tail], x[-1 - tail]
        trimmed = torch.where(high > low, x.clamp(low, high), x)
        center = trimmed.mean(dim=0)
        inverse = (trimmed - center).square().mean(dim=0).rsqrt()
        return x, center, torch.where(x[-1] > x[0], inverse, 0).nan_to_num(posinf=0)

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        z = (x - self.center) * self.scale
        slope, intercept, floor, ceiling = self.ramp
        ramps = torch.addcmul(intercept, z.index_select(1, self.column), slope)
        # The clamp keeps one wild value from deciding a row's hazard.
        return torch.cat([z.clamp(-_LIMIT, _LIMIT), ramps.clamp(floor, ceiling)], dim=1)

    def _check(self, x: Tensor) -> None:
        if x.shape[1:] != self.center.shape:
            raise ValueError(
                f"The net was built with in_features={len(self.center)}, but the covariates have "
                f"shape {tuple(x.shape)}."
            )


class ResizableLinear(Resizable, nn.Linear):
    """A linear layer whose size the data decides, and whose parameters optimisers keep track of."""

    def resize(self, in_features: int, out_features: int) -> None:
        """Take this size. Existing weights stay, added inputs get none, added outputs repeat."""
        rows = torch.arange(out_features) % len(self.weight)
        padding = (0, in_features - self.weight.shape[1])
        self.weight.data = nn.functional.pad(self.weight.data[rows], padding)
        self.bias.data = self.bias.data[rows]
        self.out_features, self.in_features = out_features, in_features
        self.zero_grad()


class SubjectDropout(nn.Module):
    """Dropout with one mask a subject, shared by all of that subject's times."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = p

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.training:
            return hidden
        shape = (len(hidden), *(1,) * (hidden.ndim - 2), hidden.shape[-1])
        return hidden * dropout_mask(shape, self.p, hidden)


def dropout_mask(shape: tuple[int, ...], p: float, like: Tensor) -> Tensor:
    """Return a mask with mean 1, of which a share `p`, rounded to 1/256, is zero."""
    if torch.compiler.is_compiling():  # which cannot trace the faster way
        return nn.functional.dropout(like.new_ones(shape), p)
    # Eight mask entries a draw: torch's own dropout costs as much as the rest of a small layer.
    size, dropped = torch.Size(shape).numel(), min(round(256 * p), 255)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=like.device).random_(
        -(2**63), None
    )
    octets = words.view(torch.uint8)[:size].view(shape).to(like.dtype)
    return octets.sub_(dropped - 1).clamp_(0, 1).mul_(256 / (256 - dropped))


def weight_sum(net: nn.Module) -> float:
    """Return a number that changes whenever the net's parameters do."""
    norms = [
        torch.linalg.vector_norm(p.detach().cpu() - 0.5, 1, dtype=torch.float64)
        for p in net.parameters()
        if not p.is_meta
    ]
    return float(sum(norms))


def plain_arguments(given: dict[str, Any]) -> dict[str, Any] | None:
    """Return a constructor's `locals()` as plain values, or None if they hold the user's code."""
    arguments = {name: value for name, value in given.items() if name not in ("self", "__class__")}
    if "activation" in arguments:
        arguments["activation"] = getattr(given["activation"], "__name__", "")
        if ACTIVATIONS.get(arguments["activation"]) is not given["activation"]:
            return None
    return arguments
