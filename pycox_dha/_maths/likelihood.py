"""The likelihood of an event that is known to lie in an interval, for arrays and tensors alike."""

from types import ModuleType
from typing import Any

import numpy as np


def event_density(own: Any, hazard: Any, xp: ModuleType = np) -> Any:
    """Return the chance of a cause's event in an interval, per unit of its width, shape (n,).

    The interval is cut into J slices, in each of which the causes keep their shares. With ``h``
    the `hazard` of all causes integrated over each slice, shape (n, J), and `own` that of the one
    cause over the interval's width,

    ``density = sum_j own[j] exp(-(h[0] + ... + h[j - 1])) (1 - exp(-h[j])) / h[j]``.

    At an exact time ``h`` is 0, and this is the cause's hazard.
    """
    lost = -1e-7 - hazard  # keeps 0 / 0 and its gradient out
    terms = own * (xp.expm1(lost) / lost)
    if terms.shape[1] == 1:
        return terms[:, 0]
    return (terms * xp.exp(hazard - xp.cumsum(hazard, 1))).sum(1)
