import numpy as np
import pytest
import simulate
from hypothesis import given
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter

from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._data.outcome import as_outcome
from pycox_dha._maths.time_scale import _PACE, TimeScale
from pycox_dha._storage.codec import decode, encode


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
    np.testing.assert_array_equal(exact.readings, summed.readings)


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


def daily(n, period, days, seed=0, spike=0.05):
    """A hazard of 0.002 a day, and `spike` on every `period`-th day."""
    rng, rates = np.random.default_rng(seed), np.full(days, 0.002)
    rates[period - 1 :: period] = spike
    day = 1 + np.searchsorted(rates.cumsum(), rng.exponential(size=n))
    return fitted(np.minimum(day, days), day <= days)


@pytest.mark.parametrize("shape", [0.5, 2, 5])
def test_a_weibull_hazard_has_no_kinks(shape):
    scale = fitted(np.random.default_rng(0).weibull(shape, 2000), np.ones(2000))
    times = np.geomspace(0.02, 3, 2000) ** (1 / shape)
    error = np.log(scale.speed(times) / (_PACE * shape * times ** (shape - 1)))
    assert not scale.jumps.size
    assert np.abs(error).max() < 0.1
    assert np.abs(np.diff(error)).sum() < 0.6  # a staircase would go up and down


def test_a_step_is_found_where_it_is():
    spent = np.random.default_rng(0).exponential(size=5000)
    scale = fitted(np.where(spent < 0.3, spent, 0.3 + (spent - 0.3) / 3), np.ones(5000))
    np.testing.assert_allclose(scale.time(scale.jumps), [0.3], atol=0.005)
    np.testing.assert_allclose(scale.speed(np.array([0.29, 0.31])) / _PACE, [1, 3], rtol=0.1)


def test_small_spikes_in_daily_records_each_have_two_jumps():
    scale, renewals = daily(20_000, 30, 400, spike=0.008), np.arange(30.0, 400, 30)
    expected = np.sort(np.r_[renewals - 1, renewals])
    np.testing.assert_allclose(scale.time(scale.jumps), expected, atol=1e-3)
    np.testing.assert_allclose(scale.speed(renewals) / _PACE, 0.008, rtol=0.3)
    np.testing.assert_allclose(scale.speed(renewals - 1) / _PACE, 0.002, rtol=0.1)


def test_only_the_main_jumps_are_listed():
    scale = daily(20_000, 7, 300)
    assert len(scale.jumps) == 48
    assert scale.speed(np.array([294.0])) > 10 * scale.speed(np.array([293.0]))


def test_a_few_whole_number_times_follow_kaplan_meier():
    times = np.random.default_rng(0).choice(6, 400, p=[0.2, 0.1, 0.25, 0.1, 0.15, 0.2]) + 1
    km = KaplanMeierFitter().fit(times, times < 6).predict([1, 2, 3, 4, 5])
    np.testing.assert_allclose(survival(fitted(times, times < 6), km.index), km, atol=1e-6)


def test_a_time_on_a_jump_belongs_to_the_stretch_that_ends_there():
    arrays, own = {}, daily(5000, 30, 100).with_nodes(np.array([1.0, 5.0]))
    scale = decode(encode(own, arrays), arrays)
    assert len(scale.nodes) == 4 + 2 * 6
    assert (np.diff(scale.net_time(scale.nodes.astype(np.float32))) > 0).all()
    rates = 1.0 + np.searchsorted(scale.jumps, scale.nodes)[:, None, None]
    times = np.array([[29], [29.5], [30], [30.5]])
    hazard = HazardCurves(scale, rates).hazard(times)[..., 0]
    np.testing.assert_allclose(hazard / scale.speed(times), [[1], [2], [2], [3]])
