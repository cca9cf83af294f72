"""The harmonic-mean weight, for arrays and tensors alike, and how strong the events let it be."""

import math
from dataclasses import dataclass
from numbers import Real
from types import ModuleType
from typing import Any, Literal

import numpy as np

from pycox_dha._data.checks import warn

Gamma = float | Literal["auto"]
AUTO_GAMMAS = tuple(10 ** (quarter / 4) for quarter in (4, 3, 2, 1, 0))  # strongest first
_MOST_COLUMNS = 40  # a flexible model is shrunk, so its need for events does not grow for ever


@dataclass(frozen=True)
class HarmonicWeights:
    """The weight ``1 / (exp(h) ** log10(gamma) + eps)`` of a relative log risk ``h``."""

    gamma: float = 10.0
    eps: float = 0.5

    def __post_init__(self) -> None:
        for name, value, least in (("gamma", self.gamma, 1), ("eps", self.eps, 0)):
            if not isinstance(value, Real) or not least <= float(value) < math.inf:
                raise ValueError(f"{name} must be a number of at least {least}, but is {value!r}.")

    @classmethod
    def strongest(cls, gamma: Gamma, eps: float) -> HarmonicWeights:
        """Check a user's arguments, and return the weights that enough events would give."""
        if isinstance(gamma, str) and gamma != "auto":
            raise ValueError(f"gamma must be 'auto' or a number of at least 1, but is {gamma!r}.")
        return cls(AUTO_GAMMAS[0] if gamma == "auto" else gamma, eps)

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


class Strength:
    """Chooses `gamma` from the log risks of some events.

    ``"auto"`` is the largest of `AUTO_GAMMAS` under whose weights the events are worth at least
    `needed_events`.
    """

    def __init__(self, gamma: Gamma, eps: float, n_events: int = 0, n_columns: int = 0) -> None:
        self.gamma, self.eps, self.n_events = gamma, eps, n_events
        self.needed = needed_events(min(n_columns, _MOST_COLUMNS))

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


def effective_number(weights: np.ndarray, counts: np.ndarray | None = None) -> float:
    """Return Kish's ``sum(w)**2 / sum(w**2)``: how many equal weights would be as precise.

    Each weight is taken as often as `counts` says.
    """
    totals = weights if counts is None else counts * weights
    return float(totals.sum() ** 2 / max(totals @ weights, 1e-300))


def needed_events(n_columns: int) -> int:
    """Return the effective number of events below which reweighting inflates effects."""
    return 30 + 5 * n_columns


def too_few_events(gamma: float, effective: float, needed: int) -> str:
    """Return the warning for an explicit `gamma` that the events do not support."""
    return (
        f"The events are too few for gamma={gamma:g}: under its weights they are worth "
        f"{effective:.0f}, and {needed} are needed. Expect inflated effects. Use gamma='auto'."
    )
