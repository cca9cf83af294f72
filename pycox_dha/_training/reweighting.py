"""The log risks of an epoch, from which the next one's `gamma` is chosen."""

import numpy as np
import torch
from torch import Tensor

from pycox_dha._maths.weights import Gamma, Strength

_MOST_ROWS = 2**16


class RunningStrength(Strength):
    """A `Strength` that keeps the log risks of the batches that it is shown."""

    def __init__(self, gamma: Gamma, eps: float, n_events: int = 0, n_columns: int = 0) -> None:
        super().__init__(gamma, eps, n_events, n_columns)
        self._seen: list[Tensor] = []
        self._held = 0

    def show(self, log_risk: Tensor, events: Tensor, weights: Tensor) -> None:
        """Take note of a training batch, without waiting for the device."""
        if self.gamma == "auto" and self._held < _MOST_ROWS:
            self._held += len(events)
            self._seen.append(torch.stack([log_risk.detach().flatten(), events, weights]))

    def seen(self) -> np.ndarray:
        """Return and forget what was shown, shape (3, n)."""
        seen, self._seen, self._held = self._seen, [], 0
        return torch.cat(seen, dim=1).cpu().numpy().astype(float) if seen else np.empty((3, 0))
