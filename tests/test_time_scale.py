import numpy as np
import pytest
import simulate
from hypothesis import given
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter

from pycox_dha._data.outcome import as_outcome
from pycox_dha._maths.time_scale import _PACE, TimeScale


def fitted(*fields):
    return TimeScale.fit(as_outcome(fields), "marginal", 1)


def survival(scale, times):
    return np.exp(-scale.clock(np.asarray(times, float)) / _PACE)


def test_it_follows_kaplan_meier_when_half_die_at_once():
    scale = fitted(
        np.repeat([1, 2, 2, 5], [50, 10, 15, 25]), np.repeat([1, 1, 0, 0], [50, 10, 15, 25])
    )
    np.testing.assert_allclose(survival(scale, [0, 1, 2]), [1, 0.5, 0.4], atol=1e-6)


def test_it_allows_for_delayed_entry():
    _, (durations, events, entry) = simulate.delayed(5000, 0)
    km = KaplanMeierFitter().fit(durations, events, entry=entry).predict([2, 4, 6, 8])
    np.testing.assert_allclose(survival(fitted(durations, events, entry), km.index), km, atol=0.04)
    assert survival(fitted(durations, events), [4]) > km[4] + 0.2


def test_a_weight_of_two_is_two_rows():
    durations, events, weights = [1, 1, 2, 2, 3, 3], [1, 1, 1, 1, 0, 0], [2, 1, 1, 1, 2, 1]
    doubled = fitted(np.repeat(durations, weights), np.repeat(events, weights))
    weighted = fitted(durations, events, None, weights)
    np.testing.assert_allclose(survival(weighted, [1, 2]), survival(doubled, [1, 2]))


def test_times_that_differ_by_rounding_are_one_time():
    exact, summed = (
        fitted([0.3] * 9 + [t] * 9 + [1] * 9, [1] * 18 + [0] * 9) for t in (0.3, 0.1 + 0.2)
    )
    np.testing.assert_array_equal(exact.levels, summed.levels)


@given(st.integers(0, 10**6), st.integers(2, 300), st.sampled_from([0, 1, 9]), st.booleans())
def test_the_clock_always_runs_and_can_be_read_back(seed, n, decimals, late):
    rng = np.random.default_rng(seed)
    durations = np.append(rng.lognormal(0, 2, n - 1).round(decimals), 1)
    events = np.append(rng.random(n - 1) < rng.random(), True)
    scale = fitted(durations, events, durations * rng.random(n) * late)
    times = np.linspace(scale.origin, scale.follow_up, 500)
    assert (scale.speed(np.append(times, 2 * scale.follow_up)) > 0).all()
    assert (np.diff(scale.clock(times)) > 0).all()
    np.testing.assert_allclose(scale.time(scale.clock(times)), times, atol=1e-5 * scale.follow_up)


def test_no_follow_up_is_refused():
    with pytest.raises(ValueError, match="Every duration is 0"):
        fitted([0, 0], [1, 0])


@pytest.mark.parametrize("n", [300, 3000])
def test_a_constant_hazard_seldom_gets_a_bump(n):
    worst = []
    for rng in map(np.random.default_rng, range(40)):
        scale = fitted(*simulate.censor(rng, rng.exponential(1, n), 3))
        worst.append(np.abs(np.log(scale.speed(np.linspace(0, 2.5, 2000)) / _PACE)).max())
    assert np.quantile(worst, 0.85) < 0.4
