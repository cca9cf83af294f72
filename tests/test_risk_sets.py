import numpy as np
import pytest

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets


def membership(risk_sets, target, strata):
    """Return the (m, n) table of who is at risk when, straight from the definition."""
    times = risk_sets.times[:, None]
    stratum = np.repeat(np.arange(len(risk_sets.bounds) - 1), np.diff(risk_sets.bounds))
    entry = np.zeros(len(strata)) if target.entry is None else target.entry
    entered = (entry < times) | (entry == 0)
    return entered & (times <= target.durations) & (stratum[:, None] == strata)


@pytest.mark.parametrize("n_strata", [1, 3, 60])
@pytest.mark.parametrize("delayed", [False, True])
@pytest.mark.parametrize("spread", [1, 100])
def test_sums_match_the_definition_however_far_apart_the_values(n_strata, delayed, spread):
    rng = np.random.default_rng(0)
    durations = rng.integers(0, 70, 200).astype(float)
    entry = np.round(durations * rng.random(200)) if delayed else None
    target = Outcome(durations, rng.integers(0, 2, 200), entry)
    strata = np.arange(200) % n_strata
    risk_sets = RiskSets(target, strata)
    table = membership(risk_sets, target, strata)
    values, matrix = np.exp(spread * rng.normal(size=200)), rng.random((200, 3))
    by_time = np.exp(spread * rng.normal(size=(len(table), 2)))

    np.testing.assert_array_equal(risk_sets.times[risk_sets.last], durations)
    np.testing.assert_allclose(risk_sets.at_risk(values), table @ values, rtol=1e-12)
    np.testing.assert_allclose(
        risk_sets.at_risk(values, matrix), (table * values) @ matrix, rtol=1e-12
    )
    np.testing.assert_allclose(risk_sets.while_at_risk(by_time), table.T @ by_time, rtol=1e-12)


def test_an_entry_of_zero_is_at_risk_for_an_event_at_zero():
    target = Outcome(np.array([0.0, 2, 2, 3]), np.array([1, 1, 0, 1]), np.array([0.0, 0, 1, 2]))
    risk_sets = RiskSets(target)
    assert risk_sets.times.tolist() == [0, 2, 3]
    assert risk_sets.at_risk(np.ones(4)).tolist() == [2, 2, 1]
    assert risk_sets.events(np.array([1.0, 2, 4, 8])).tolist() == [1, 2, 8]
