"""A module's weights over the course of training: copied, averaged, and kept when best."""

import math

import torch
from torch import Tensor, nn

PATIENCE_STEPS = 100
_GAIN = 0.3  # of log-likelihood over all validation rows: less than this is no gain
_LEAST_GAIN = 1e-4  # a row


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a state dict that later training leaves alone."""
    return {
        name: tensor.clone()
        for name, tensor in module.state_dict().items()
        if not nn.parameter.is_lazy(tensor)
    }


class WeightAverage:
    """A moving average of the weights, which stands in for them between epochs.

    Step t gets the share ``9 / (t + 8)``, so it remembers about the last tenth of the steps.
    """

    def __init__(self, module: nn.Module) -> None:
        statistics = [
            buffer
            for name, buffer in module.named_buffers()
            if name.endswith(("running_mean", "running_var"))
        ]
        self._live: list[Tensor] = [p for p in module.parameters() if p.requires_grad] + statistics
        self._other = [tensor.detach().clone() for tensor in self._live]
        self._steps, self._shown = 0, False

    @torch.no_grad()
    def update(self) -> None:
        """Take in the weights after a step."""
        self._steps += 1
        torch._foreach_lerp_(self._other, self._live, 9 / (self._steps + 8))

    @torch.no_grad()
    def show(self, average: bool) -> None:
        """Put the average, or else the optimiser's own weights, into the module."""
        if average != self._shown:
            current = [tensor.clone() for tensor in self._live]
            torch._foreach_copy_(self._live, self._other)
            self._other, self._shown = current, average


class BestWeights:
    """Keeps the weights with the least validation loss, and tells when that loss has stalled.

    It has stalled once it has gone without a gain for half as long as its last gain took to reach,
    but for at least `least_patience` steps (2 to 15 epochs) and at most 100 (2 to 30 epochs).
    """

    def __init__(self, module: nn.Module, steps_per_epoch: int, least_patience: int) -> None:
        self._module, self._weights = module, dict[str, Tensor]()
        self._least = min(max(math.ceil(least_patience / steps_per_epoch), 2), 15)
        self._most = min(max(math.ceil(PATIENCE_STEPS / steps_per_epoch), 2), 30)
        self._best = self._last_gain = math.inf
        self._epoch = self._gained_at = 0

    def stalled(self, loss: float, n_rows: int) -> bool:
        """Take in an epoch's mean `loss` over `n_rows`, and return whether to stop."""
        if loss < self._best:
            self._best, self._weights = loss, copy_weights(self._module)
        self._epoch += 1
        if loss < self._last_gain - max(_GAIN / n_rows, _LEAST_GAIN):
            self._last_gain, self._gained_at = loss, self._epoch
        return self._epoch - self._gained_at >= min(
            max(self._gained_at / 2, self._least), self._most
        )

    def restore(self) -> None:
        """Put the best weights back."""
        if self._weights:
            self._module.load_state_dict(self._weights)
