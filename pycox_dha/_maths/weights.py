"""The harmonic-mean weight, for NumPy arrays and torch tensors alike."""

import math
from dataclasses import dataclass
from numbers import Real
from types import ModuleType
from typing import Any

import numpy as np


@dataclass(frozen=True)
class HarmonicWeights:
    """The weight ``1 / (exp(h) ** log10(gamma) + eps)`` of a relative log risk ``h``."""

    gamma: float = 10.0
    eps: float = 0.5

    def __post_init__(self) -> None:
        for name, value, least in (("gamma", self.gamma, 1), ("eps", self.eps, 0)):
            if not isinstance(value, Real) or not least <= float(value) < math.inf:
                raise ValueError(f"{name} must be a number of at least {least}, but is {value!r}.")

    @property
    def power(self) -> float:
        """The exponent of the risk. It is 0 when there is no reweighting."""
        return math.log10(self.gamma)

    def log(self, log_risk: Any, xp: ModuleType = np) -> Any:
        """Return the unscaled log weights. `xp` is the array library, NumPy or torch."""
        log_eps = math.log(self.eps) if self.eps else -math.inf
        return -xp.logaddexp(self.power * log_risk, xp.full_like(log_risk, log_eps))

    def log_slope(self, log_weights: np.ndarray) -> np.ndarray:
        """Return the derivative of `log` in the log risk, given the output of `log`."""
        if not self.eps:
            return np.full_like(log_weights, -self.power)
        return -self.power * (1 - self.eps * np.exp(log_weights))

    def of_scores(self, scores: np.ndarray, sample_weights: np.ndarray | None = None) -> np.ndarray:
        """Return mean-1 weights of Cox scores, shape (n,), taken relative to their mean."""
        log_weights = self.log(scores - np.average(scores, weights=sample_weights))
        weights = np.exp(log_weights - log_weights.max())
        return weights / np.average(weights, weights=sample_weights)
