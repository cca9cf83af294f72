"""How strongly a net is reweighted: as asked, or as far as its events allow."""

import numpy as np
import torch
from torch import Tensor

from pycox_dha._data.checks import warn
from pycox_dha._maths.weights import (
    AUTO_GAMMAS,
    Gamma,
    HarmonicWeights,
    effective_number,
    needed_events,
    too_few_events,
)

_MOST_COLUMNS = 40  # a net is stopped early, so its need for events does not grow for ever
_MOST_ROWS = 2**16


class Strength:
    """Chooses `gamma` from the log risks of the rows that it is shown.

    ``"auto"`` is the largest of `AUTO_GAMMAS` under whose weights the events are worth at least
    `needed_events`.
    """

    def __init__(self, gamma: Gamma, eps: float, n_events: int = 0, n_columns: int = 0) -> None:
        self.gamma, self.eps, self.n_events = gamma, eps, n_events
        self.needed = needed_events(min(n_columns, _MOST_COLUMNS))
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

    def supported(self, log_risk: np.ndarray, weights: np.ndarray) -> HarmonicWeights:
        """Return the weights to use, given the relative log risks and weights of some events."""
        if self.gamma != "auto":
            return HarmonicWeights(self.gamma, self.eps)
        candidates = [HarmonicWeights(gamma, self.eps) for gamma in AUTO_GAMMAS]
        enough = (h for h in candidates if self._worth(h, log_risk, weights) >= self.needed)
        return next(enough, candidates[-1])

    def settle(self, log_risk: np.ndarray, weights: np.ndarray) -> HarmonicWeights:
        """Return `supported` for the final net, with a warning if it was asked for too much."""
        harmonic = self.supported(log_risk, weights)
        worth = self._worth(harmonic, log_risk, weights)
        if harmonic.power and self.n_events and worth < self.needed:
            warn(too_few_events(harmonic.gamma, worth, self.needed), UserWarning)
        return harmonic

    def _worth(self, harmonic: HarmonicWeights, log_risk: np.ndarray, weights: np.ndarray) -> float:
        if not len(weights) or not np.isfinite(log_risk).all():
            return 0.0
        logs = harmonic.log(log_risk)
        return effective_number(weights * np.exp(logs - logs.max())) / len(weights) * self.n_events
