from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sksurv.metrics import concordance_index_censored

from pycox_dha._data.outcome import as_outcome
from pycox_dha._maths.concordance import curve_pairs, harrell
from pycox_dha._scoring._pairs import pair_sums


def outlives(target):
    """Flag every comparable pair (i, j), the slow way."""
    t, event = target.durations, target.events > 0
    return event[:, None] & ((t > t[:, None]) | ((t == t[:, None]) & ~event))


@given(st.integers(0, 999), st.sampled_from([3, 40, 10**6]), st.sampled_from([1, 5, 10**6]))
def test_harrell_equals_scikit_survival(seed, n_times, n_risks):
    rng = np.random.default_rng(seed)
    durations, events = rng.integers(0, n_times, 256), rng.random(256) < 0.6
    risk = rng.integers(0, n_risks, 256) + rng.choice([0, 4e-9, 1.2e-8, 3e-8], 256)
    expected = concordance_index_censored(events, durations, risk)[0]
    assert harrell(as_outcome((durations, events)), risk) == pytest.approx(expected, abs=1e-12)


@given(st.integers(0, 999))
def test_harrell_compares_only_rows_at_risk_and_multiplies_weights(seed):
    rng = np.random.default_rng(seed)
    entry = rng.integers(0, 4, 90)
    durations = entry + rng.integers(0, 6, 90)
    events = (rng.random(90) < 0.6) & ((durations > entry) | (entry == 0))
    weights, risk = rng.random(90), rng.integers(0, 9, 90)
    target = as_outcome((durations, events, entry, weights))
    at_risk = (entry < durations[:, None]) | (entry == 0)
    pairs = outlives(target) * at_risk * np.outer(weights, weights)
    credit = (risk[:, None] > risk) + 0.5 * (risk[:, None] == risk)
    assert harrell(target, risk) == pytest.approx((pairs * credit).sum() / pairs.sum())


@pytest.mark.parametrize(
    ("risk", "message"),
    [([1, 2], "2 values for 3 rows"), ([1, np.nan, 2], "NaN"), ([1, 2, 3], "no comparable")],
)
def test_harrell_refuses(risk, message):
    with pytest.raises(ValueError, match=message):
        harrell(as_outcome(([1, 2, 3], [0, 0, 1])), risk)


@settings(max_examples=40)
@given(st.integers(0, 999), st.sampled_from([1, 4, 25, 300]), st.sampled_from([3, 10**6]))
def test_curve_pairs_equal_a_count_of_every_pair(seed, n_steps, n_values):
    rng = np.random.default_rng(seed)
    target = as_outcome((rng.integers(0, 300, 400) ** 2 // 300, rng.random(400) < 0.6))
    curves = rng.integers(0, n_values, (n_steps, 400)) / n_values
    steps = (target.durations * n_steps // 300).astype(int)
    others = curves[steps]
    own, comparable = others.diagonal()[:, None], outlives(target)
    expected = [comparable & (others > own), comparable & (others == own), comparable]
    for few in (0, np.inf):  # by sorting where steps are crowded, and by comparing alone
        with patch("pycox_dha._maths.concordance._FEW_PAIRS", few):
            cases, pairs = curve_pairs(target, curves, steps)
        np.testing.assert_array_equal(pairs, np.sum(expected, axis=2)[:, cases])
        np.testing.assert_array_equal(np.sort(cases), np.flatnonzero(target.events))


@settings(max_examples=40, deadline=None)
@given(
    st.integers(0, 999), st.sampled_from([1, 7, 200]), st.sampled_from([4, 10**6]), st.booleans()
)
def test_pair_sums_equal_a_sum_over_every_pair(seed, n_steps, n_values, delayed):
    rng = np.random.default_rng(seed)
    entry = rng.integers(0, 100, 500) * (rng.random(500) < 0.7) * delayed
    durations = entry + rng.integers(0, 100, 500)
    events = (rng.random(500) < 0.6) & ((durations > entry) | (entry == 0))
    target, steps = as_outcome((durations, events, entry)), durations * n_steps // 200
    survival, factors = rng.integers(0, n_values, (n_steps, 500)), rng.random((n_steps, 500))
    cases, mass = rng.random(500) * events, rng.integers(0, 3, 500)
    at_risk = (entry < durations[:, None]) | (entry == 0)
    weights = outlives(target) * at_risk * np.outer(cases, mass) * factors[steps]
    others = survival[steps]
    own = others.diagonal()[:, None]
    pairs = np.array([weights * (others > own), weights * (others == own), weights])
    sums = pair_sums(target, cases, mass, survival, steps, factors)
    np.testing.assert_allclose(sums, [pairs.sum(axis=2), pairs.sum(axis=1)], atol=1e-9)
