"""Where a fitted model applies: how far ahead, and to which cohort."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from pycox_dha._curves.query import Source
from pycox_dha._curves.recalibration import Recalibration


@dataclass(frozen=True, eq=False)
class Scope:
    """What every model keeps beside its fit.

    Attributes
    ----------
    span
        How long the training rows' covariates usually held before they changed.
    recalibrations
        In the order in which they were made.
    """

    span: float = math.inf
    recalibrations: tuple[Recalibration, ...] = ()

    def applied(self, source: Source[Any]) -> Source[Any]:
        """Return the `source` of the fit, as it holds within this scope."""
        for step in self.recalibrations:
            source = step.applied(source)
        return replace(source, span=self.span)

    def plus(self, step: Recalibration) -> Self:
        """Return this with one more recalibration."""
        return replace(self, recalibrations=(*self.recalibrations, step))
