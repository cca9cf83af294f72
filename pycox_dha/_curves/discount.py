"""Time that is worth less the further off it is."""

from dataclasses import dataclass
from numbers import Real

import numpy as np


@dataclass(frozen=True)
class Discount:
    """A moment that lies ``t`` ahead is worth ``exp(-rate t)``."""

    rate: float = 0.0

    def __post_init__(self) -> None:
        if not isinstance(self.rate, Real) or not 0 <= float(self.rate) < np.inf:
            raise ValueError(
                f"discount must be one rate of at least 0, but is {self.rate!r}. It is continuous, "
                "and per unit of time: 8% a year on times in days is log(1.08) / 365.25."
            )

    def worth(self, ahead: np.ndarray) -> np.ndarray:
        """Return what all the time up to so far `ahead` is worth."""
        return -np.expm1(-self.rate * ahead) / self.rate if self.rate else ahead

    def ahead(self, worth: np.ndarray) -> np.ndarray:
        """Undo `worth`."""
        if not self.rate:
            return worth
        return -np.log1p(-(self.rate * worth).clip(max=1 - 1e-16)) / self.rate
