"""How far curves may be from the truth, and the intervals that follow."""

from collections.abc import Hashable
from typing import NamedTuple, Protocol

import numpy as np
from scipy.special import ndtri

_TINY = 1e-300


class Interval(NamedTuple):
    """Estimates with their confidence limits, all of one shape."""

    estimate: np.ndarray
    lower: np.ndarray
    upper: np.ndarray


class Error(dict[Hashable, np.ndarray]):
    """The errors of T estimates, as multiples of independent standard normal variables.

    A key names some of those variables, and its value has shape (T, variables).
    """

    def __add__(self, other: Error) -> Error:
        both = {key: self[key] + other[key] for key in self.keys() & other.keys()}
        return Error(self | other | both)

    def __sub__(self, other: Error) -> Error:
        return self + Error({key: -value for key, value in other.items()})

    def combined(self, matrix: np.ndarray) -> Error:
        """Return the errors of ``matrix @ estimates``."""
        return Error({key: matrix @ value for key, value in self.items()})

    def deviation(self) -> np.ndarray:
        """Return each estimate's standard error, shape (T,)."""
        return np.sqrt(sum(np.vecdot(value, value) for value in self.values()))


class Errors(Protocol):
    """The errors of some rows' curves, to first order.

    They are those of ``G = -log(1 - risk)``, where the risk counts from `start`. With no `cause`
    that is the cumulative hazard. Shapes are as in `Curves`.

    Attributes
    ----------
    peers
        How many people a flexible model can average over for one row, or else `inf`. It cannot
        tell a risk from 0, or from 1, more finely than their outcomes could.
    """

    peers: float

    def variance(
        self, times: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        """Return the variance of each ``G``, shape (T, n)."""

    def variance_over_time(
        self, times: np.ndarray, weights: np.ndarray, start: np.ndarray | None, cause: int | None
    ) -> np.ndarray:
        """Return that of each row's ``sum(weights G)`` over ascending `times`, shape (1, n)."""

    def over_rows(
        self, times: np.ndarray, weights: np.ndarray, cause: int | None, specific: bool
    ) -> Error:
        """Return the error of ``sum(weights G)`` over the rows, at each of `times`, shape (T, 1).

        `times` are in any order and may repeat, and `weights` has shape (T, n). If `specific`, the
        cause's own cumulative hazard takes the place of ``G``. For the same `times`, a key means
        the same variables whichever rows are asked about.
        """


def normal_quantile(level: float) -> float:
    """Return how many standard errors an interval of confidence `level` reaches to each side."""
    return float(ndtri((1 + level) / 2))


def risk_interval(
    hazard: np.ndarray, deviation: np.ndarray, level: float, peers: float = np.inf
) -> Interval:
    """Return ``1 - exp(-hazard)`` with limits that are symmetric in ``log(hazard)``.

    `deviation` is the standard error of `hazard`. Towards 0 and 1, the limits reach at least as far
    as those of a binomial share of `peers` people do on the scale ``arcsin(sqrt(risk))``.
    """
    z = normal_quantile(level)
    factor = np.exp((z * deviation / (hazard + _TINY)).clip(max=100))
    # With no event yet, `deviation` is the hazard that one would add, and the limit is Poisson's.
    highest = np.where(hazard > 0, hazard * factor, -np.log((1 - level) / 2) * deviation)
    risk, lower, upper = (-np.expm1(-h) for h in (hazard, hazard / factor, highest))
    if peers == np.inf:
        return Interval(risk, lower, upper)
    angle, reach = np.arcsin(np.sqrt(risk)), z / 2 / np.sqrt(peers)
    least, most = (
        np.sin(at.clip(0, np.pi / 2)) ** 2
        for at in (angle - reach * (1 - risk), angle + reach * risk)
    )
    return Interval(risk, np.minimum(lower, least), np.maximum(upper, most))


def share_interval(share: np.ndarray, deviation: np.ndarray, level: float) -> Interval:
    """Return `risk_interval` for a `share` from 0 to 1 with this standard error."""
    share = share.clip(0, 1)
    bounded = share.clip(max=1 - 1e-12)
    _, lower, upper = risk_interval(-np.log1p(-bounded), deviation / (1 - bounded), level)
    return Interval(share, np.minimum(lower, share), np.maximum(upper, share))
