"""Models of one event each, as one model of competing risks."""

import numpy as np

from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha._scoring._predictions import Predictions

_MOST_STEPS = 512


class ByCause:
    """A fitted model of each cause's hazard, for which the other causes were censoring.

    In a step in which the cumulative hazards rise by ``dH_k``, with the sum ``dH``, cause k gains

        S(before) * (1 - exp(-dH)) * dH_k / dH.

    The steps end at the training `event_times`, or at 512 of their quantiles.
    """

    def __init__(self, models: list[Model], event_times: np.ndarray) -> None:
        self.models, self.steps = models, np.unique(event_times)
        if len(self.steps) > _MOST_STEPS:
            shares = np.linspace(0, 1, _MOST_STEPS)
            self.steps = np.unique(np.quantile(event_times, shares, method="inverted_cdf"))

    def predict_cumulative_incidence(self, X: Rows, times: np.ndarray) -> np.ndarray:
        """Return each cause's incidence, shape (n, causes, times)."""
        grid = np.union1d(self.steps[self.steps < times.max()], times)
        survival = np.concatenate([Predictions(model, X).at(grid) for model in self.models])
        rises = np.diff(-np.log(survival.clip(1e-300), dtype=float), axis=1, prepend=0).clip(0)
        total = rises.sum(axis=0)
        ending = -np.diff(np.exp(-total.cumsum(axis=0)), axis=0, prepend=1)
        incidence = np.cumsum(rises * (ending / total.clip(1e-300)), axis=1)
        return incidence[:, np.searchsorted(grid, times)].transpose(2, 0, 1)
