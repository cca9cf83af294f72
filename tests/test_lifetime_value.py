"""Discounted restricted means, against each model's own curves and a closed form."""

import numpy as np
import pandas as pd
import pytest
import simulate
from adapters import ADAPTERS

from pycox_dha import DHASurvivalAnalysis

ARRAY, TARGET = simulate.exponential(1500)
X = pd.DataFrame(ARRAY)
HORIZONS, AFTER = np.array([3.0, 12, 20]), np.array([0, 6.5, 2])


@pytest.mark.parametrize("kind", ADAPTERS)
def test_it_is_the_area_under_the_discounted_curve(kind):
    adapter = kind().fit(X, *TARGET)
    for rate in (0, 0.1, 50):
        asked = {"conditional_after": AFTER, "discount": rate}
        values = adapter.model.predict_restricted_mean(X[:3], HORIZONS, **asked)
        for row, value in enumerate(np.asarray(values)):
            edges = HORIZONS[row] * np.linspace(0, 1, 8001) ** 2
            times = (edges[1:] + edges[:-1]) / 2
            survival = adapter.survival(X[row : row + 1], times, conditional_after=AFTER[row])[0]
            assert value == pytest.approx(survival * np.exp(-rate * times) @ np.diff(edges), 2e-3)
    with pytest.raises(ValueError, match="discount must be"):
        adapter.model.predict_restricted_mean(X, 5, discount=-0.1)


def test_its_intervals_hold_the_closed_form():
    shares = []
    for seed in range(10):
        x, target = simulate.exponential(500, seed)
        model, total = DHASurvivalAnalysis(layers="additive").fit(x, target), simulate.rate(x) + 0.2
        asked = {"conditional_after": 2, "discount": 0.2}
        mean, lower, upper = model.predict_restricted_mean_interval(x, 15, **asked)
        np.testing.assert_allclose(mean, model.predict_restricted_mean(x, 15, **asked))
        truth = -np.expm1(-15 * total) / total
        shares.append(np.mean((lower < truth) & (truth < upper)))
        assert np.mean(upper - lower) < 0.3 * truth.mean()
    assert np.mean(shares) > 0.9
