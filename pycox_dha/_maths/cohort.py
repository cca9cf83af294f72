"""The whole cohort's events and exposure over time."""

from typing import Any

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets


class Cohort:
    """Running totals of an `outcome` with exact times, scaled to (0, 1], and weights of mean 1.

    `ties` are the recording intervals, if their events have been placed inside them already.

    Attributes
    ----------
    times : shape (t,)
        0, and then each distinct exit time.
    events, exposure : shape (t,)
        The totals up to each time.
    ties : shape (2, m)
        Start and end of each recording interval whose end many events share.
    worth
        What a weight of 1 is worth in independent events.
    """

    def __init__(self, outcome: Outcome, ties: np.ndarray | None = None) -> None:
        risk_sets, weights = RiskSets(outcome), outcome.weights_or_one
        self.times = np.append(0, risk_sets.times)
        events, at_risk = risk_sets.events(weights), risk_sets.at_risk(weights)
        jumps = np.log1p(events / np.maximum(at_risk - events, 0.5))  # of -log KM
        tied = (risk_sets.events(1.0) > 1) & (jumps > jumps.sum() / 1000) & (ties is None)
        self.ties = (
            np.stack([self.times[:-1][tied], self.times[1:][tied]]) if ties is None else ties
        )
        # Tied events leave, on average, this share of their recording interval before its end.
        # With that much less exposure, events over exposure equals the jump in -log KM.
        at_risk[tied] -= events[tied] * (1 - 1 / jumps[tied] + 1 / np.expm1(jumps[tied]))
        widths = np.diff(self.times)
        exposure = at_risk * widths
        if outcome.entry is not None:
            late = weights * (outcome.entry - self.times[risk_sets.first])
            exposure -= np.bincount(
                risk_sets.first, late * (risk_sets.first <= risk_sets.last), len(self.times)
            )[:-1]
        self.events = np.append(0, events.cumsum())
        self.exposure = np.append(0, np.maximum(exposure, 1e-3 * widths).cumsum())
        self.worth = float(self.events[-1] / (weights**2 @ risk_sets.is_event))

    @property
    def rate(self) -> float:
        """Events per unit of exposure."""
        return float(self.events[-1] / self.exposure[-1])

    def quantiles(self, q: Any) -> np.ndarray:
        """Return the event times at the quantiles `q`."""
        return self.times[np.searchsorted(self.events, q * self.events[-1] * (1 - 1e-12))]

    def between(self, knots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the events and the exposure between consecutive `knots`, down the first axis."""
        events = self.events[np.searchsorted(self.times, knots, "right") - 1]
        exposure = np.interp(knots, self.times, self.exposure)
        return events[1:] - events[:-1], np.maximum(exposure[1:] - exposure[:-1], 1e-100)
