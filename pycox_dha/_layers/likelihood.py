"""DHA's likelihood for hazards that are linear on the clock between nodes, with its slopes."""

from typing import NamedTuple

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.time_scale import TimeScale

LOG_RATE_LIMITS = (-60.0, 20.0)  # on the clock, where the cohort's is about -3


class Residual(NamedTuple):
    """Adding ``g`` to the log rates gains about ``sum(events g - expected (exp(g) - 1))``.

    Both have shape (n_causes, nodes, n). For exact times and one ``g`` a row, this is exact.
    """

    events: np.ndarray
    expected: np.ndarray


class Agreement(NamedTuple):
    """How well some log rates fit. The last two have shape (n_causes, nodes, n).

    Attributes
    ----------
    values : shape (n,)
        Each row's weighted log-likelihood, up to a constant.
    slope, curvature
        Its derivative in each log rate, and minus its second derivative.
    """

    values: np.ndarray
    slope: np.ndarray
    curvature: np.ndarray

    def residual(self) -> Residual:
        """Return the Poisson likelihood with this slope and curvature."""
        return Residual(self.slope + self.curvature, self.curvature)


class Likelihood:
    """The likelihood of some rows, as a function of their log rates at the clock's nodes.

    With ``r`` the rates and ``E`` a row's event-free exposure to each node,

    ``log L = log event_density(I r) - sum(E r)``,

    where ``I`` is the exposure of the event's interval, which for an exact time is an instant.
    """

    def __init__(self, scale: TimeScale, outcome: Outcome) -> None:
        nodes, (start, stop, width, _) = scale.nodes, scale.spans(outcome)
        self.weights = outcome.weights_or_one.astype(np.float32)
        self.exposure = exposure_until(stop, nodes)
        if start.any():
            self.exposure -= exposure_until(start, nodes)
        self.exposure *= self.weights
        self._rows = np.flatnonzero(outcome.events)
        self._cause = outcome.events[self._rows] - 1
        close = (stop + width)[self._rows].clip(1e-9 * nodes[-1], nodes[-1])
        opens = np.minimum(stop[self._rows], close * (1 - 1e-9))
        # Each event touches a short band of nodes.
        first = np.searchsorted(nodes[1:-1], opens, "right")
        size = np.max(np.searchsorted(nodes[1:-1], close) - first, initial=0) + 1
        band = np.minimum(first, len(nodes) - 1 - size) + np.arange(size + 1)[:, None]
        low, steps = nodes[band[:-1]], np.diff(nodes)[band[:-1]]
        a, b = (((at - low) / steps).clip(0, 1) for at in (opens, close))
        self._inside = np.zeros(band.shape)
        self._inside[:-1] = steps * (b - a) * (1 - (a + b) / 2)
        self._inside[1:] += steps * (b - a) * (a + b) / 2
        self._cells = band * len(outcome) + self._rows
        self._exact = not width.any()

    def __call__(self, log_rates: np.ndarray) -> Agreement:
        """Return the fit of `log_rates`, shape (n_causes, nodes, n), which it overwrites.

        The slope is the events less the hazard that each node is expected to have had, given the
        interval. Of an interval with hazard ``h``, the curvature keeps the share
        ``g (g + h - 1) / (1 - g)``, where ``g = h / (exp(h) - 1)``: what is known of its size.
        """
        rates = np.exp(np.clip(log_rates, *LOG_RATE_LIMITS, out=log_rates), out=log_rates)
        causes, weights = len(rates), self.weights[self._rows]
        inside = rates.reshape(causes, -1).take(self._cells, axis=1) * self._inside
        chances = np.take_along_axis(inside, self._cause[None, None], 0)[0]
        curvature = np.multiply(rates, self.exposure, out=rates)
        values, slope = -curvature.sum(axis=(0, 1)).astype(float), -curvature
        if not self._exact:
            hazard = inside.sum(axis=0) + 1e-7
            kept = -np.expm1(-hazard) / hazard
            before = hazard.cumsum(axis=0) - hazard
            chances = chances * kept * np.exp(-before.clip(max=500)) + 1e-300
        total = chances.sum(axis=0)
        values[self._rows] += weights * np.log(total)
        events = chances * (weights / total)
        slope.reshape(-1)[self._cells + self._cause * rates[0].size] += events
        if not self._exact:
            passed = (1 - np.exp(-hazard) / kept) / hazard  # of the slice that holds the event
            spent = inside * (weights - events.cumsum(axis=0) + events * passed).clip(0)
            whole = (before[-1] + hazard[-1]).clip(1e-4, 50)
            g = whole / np.expm1(whole)
            slope.reshape(causes, -1)[:, self._cells] -= spent
            curvature.reshape(causes, -1)[:, self._cells] += spent * (g * (g + whole - 1) / (1 - g))
        return Agreement(values, slope, curvature)


def exposure_until(clock: np.ndarray, nodes: np.ndarray) -> np.ndarray:
    """Return what multiplies each node's rate in the hazard up to `clock`, shape (nodes, n)."""
    half, size = np.diff(nodes) / 2, len(nodes)
    whole = np.triu(np.ones((size, size - 1)), 1) * np.append(half, 0)[:, None]
    whole += np.triu(np.ones((size, size - 1))) * np.append(0, half)[:, None]
    cell, rows = np.searchsorted(nodes[1:-1], clock), np.arange(len(clock))
    part = ((clock - nodes[cell]) / (2 * half[cell])).clip(0, 1)
    exposure = whole.astype(np.float32).take(cell, axis=1)
    exposure[cell, rows] += half[cell] * part * (2 - part)
    exposure[cell + 1, rows] += half[cell] * part**2
    return exposure
