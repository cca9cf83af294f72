"""Building blocks of the nets."""

from typing import Any

import torch
from torch import Tensor, nn

ACTIVATIONS = {name: getattr(nn, name) for name in nn.modules.activation.__all__}


class Features(nn.Module):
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
        self.register_load_state_dict_pre_hook(take_stored_shapes)

    @property
    def out_features(self) -> int:
        """The number of columns and ramps."""
        return len(self.center) + len(self.column)

    def adapt(self, x: Tensor) -> None:
        """Learn the scales and quantiles from rows of shape (n, in_features)."""
        self._check(x)
        x = x[:: 1 + len(x) // 20_000].to(self.center)
        spread = x.std(dim=0, correction=0)
        self.center = x.mean(dim=0)
        self.scale = torch.where(x.amax(dim=0) > x.amin(dim=0), 1 / spread, 0)
        z = (x - self.center) * self.scale
        ranks = torch.linspace(0, len(z) - 1, self.n_quantiles + 1).long()
        edges = z.T.sort().values[:, ranks]
        rises = edges.diff(dim=1) > 1e-4
        column, piece = torch.nonzero(rises & (rises.sum(dim=1, keepdim=True) > 1), as_tuple=True)
        low, high = edges[column, piece], edges[column, piece + 1]
        mean = ((z[:, column] - low) / (high - low)).clamp(0, 1).mean(dim=0)
        self.column = column
        self.ramp = torch.stack([1 / (high - low), -low / (high - low) - mean, -mean, 1 - mean])

    def forward(self, x: Tensor) -> Tensor:
        self._check(x)
        z = (x - self.center) * self.scale
        slope, intercept, floor, ceiling = self.ramp
        ramps = torch.addcmul(intercept, z.index_select(1, self.column), slope)
        # The clamp keeps one wild value from deciding a row's hazard.
        return torch.cat([z.clamp(-6, 6), ramps.clamp(floor, ceiling)], dim=1)

    def _check(self, x: Tensor) -> None:
        if x.shape[1:] != self.center.shape:
            raise ValueError(
                f"The net was built with in_features={len(self.center)}, but the covariates have "
                f"shape {tuple(x.shape)}."
            )


class ResizableLinear(nn.Linear):
    """A linear layer whose size the data decides, and whose parameters optimisers keep track of."""

    def __init__(self, in_features: int, out_features: int) -> None:
        super().__init__(in_features, out_features)
        self.register_load_state_dict_pre_hook(take_stored_shapes)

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
    # Eight mask entries a draw: torch's own dropout costs as much as the rest of a small layer.
    size, dropped = torch.Size(shape).numel(), min(round(256 * p), 255)
    words = torch.empty(-(-size // 8), dtype=torch.int64, device=like.device).random_(
        -(2**63), None
    )
    octets = words.view(torch.uint8)[:size].view(shape).to(like.dtype)
    return octets.sub_(dropped - 1).clamp_(0, 1).mul_(256 / (256 - dropped))


def take_stored_shapes(module: nn.Module, state: dict[str, Tensor], prefix: str, *_: Any) -> None:
    """Before loading `state`, give the module's own tensors the stored shapes."""
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]
    for name, tensor in own:
        if prefix + name in state and tensor.shape != state[prefix + name].shape:
            tensor.data = tensor.new_empty(state[prefix + name].shape)
            tensor.grad = None
