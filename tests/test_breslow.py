import numpy as np
import pytest
from numpy.testing import assert_allclose

from pycox_dha import ExtrapolationWarning
from pycox_dha._curves.query import Query
from pycox_dha._curves.steps import step_source
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._maths.breslow import Baseline

STEPS = Baseline(np.array([1.0, 2, 4, 5]), np.array([0.1, 0.1, 0.6, 1.0]))
SCORES = np.log([1.0, 2.0])


def ask(scores=SCORES, after=None, baseline=STEPS):
    return Query(step_source(baseline, scores, baseline.times), after)


def test_fit_weighs_events_and_risk_sets_and_waits_for_entry():
    target = Outcome(np.array([1.0, 2, 3]), np.array([1, 1, 0]), np.array([0, 0, 1.5]))
    baseline = Baseline.fit(target, np.log([1.0, 2, 4]), np.array([3.0, 2, 1]))
    assert_allclose(baseline.cumulative, [3 / 7, 3 / 7 + 2 / 8, 3 / 7 + 2 / 8])


@pytest.mark.parametrize("gap", [40, 600, 5000])
def test_scores_far_apart_leave_the_other_risk_sets_exact(gap):
    target = Outcome(np.array([1.0, 2, 3]), np.array([1, 0, 1]), np.array([0, 0, 2.5]))
    baseline = Baseline.fit(target, np.array([0.0, 0, gap]), None)
    assert_allclose(baseline.cumulative, 0.5)
    assert_allclose(
        ask(np.array([0.0, -gap]), None, baseline).cumulative_hazard(3), [[0.5], [0]], atol=1e-15
    )


def test_scores_that_are_all_beyond_floating_point_are_refused():
    with pytest.raises(ValueError, match="Standardise"):
        Baseline.fit(Outcome(np.array([1.0, 2]), np.array([1, 1])), np.array([900.0, 901]), None)


def test_curves_are_steps_at_the_times_asked():
    hazard = ask().cumulative_hazard([4, 0, 3.9, 4, 1])
    assert_allclose(hazard, np.outer([1, 2], [0.6, 0, 0.1, 0.6, 0.1]))


def test_conditional_times_count_from_the_time_survived():
    assert_allclose(ask(after=[3, 4]).cumulative_hazard([0, 1]), [[0, 0.5], [0, 0.8]])
    at_point_eight = Baseline(np.array([0.8]), np.array([1.0]))
    assert_allclose(ask(SCORES, 0.7, at_point_eight).cumulative_hazard(0.1), [[1], [2]])


def test_curves_stay_flat_past_follow_up_with_a_warning():
    with pytest.warns(ExtrapolationWarning, match="flat"):
        assert_allclose(ask().cumulative_hazard(9), [[1], [2]])
    with pytest.warns(ExtrapolationWarning):
        assert_allclose(ask(after=4).cumulative_hazard(2), [[0.4], [0.8]])


def test_quantiles_are_the_first_time_that_the_risk_is_reached():
    assert ask(np.log([0.5, 1, 2, 9])).quantile(0.5).tolist() == [np.inf, 5, 4, 1]
    assert ask(np.array([0.0, 0, 90]), [1, 4, 1.5]).quantile(0.5).tolist() == [4, np.inf, 2.5]
    assert ask().quantile(0, ends=True).tolist() == [0, 0]
    assert ask().quantile(1, ends=True).tolist() == [np.inf, np.inf]
    with pytest.raises(ValueError, match="below 1"):
        ask().quantile(50)


def test_restricted_mean_is_the_area_under_the_steps():
    risk = np.linspace(0.1, 3, 70_000)
    area = 1 + 3 * np.exp(-0.1 * risk) + np.exp(-0.6 * risk)
    assert_allclose(ask(np.log(risk)).restricted_mean(), area)
    assert_allclose(ask(after=[3, 5]).restricted_mean([2, 0]), [1 + np.exp(-0.5), 0])


def test_when_half_die_at_once_half_are_predicted_to_survive():
    target = as_outcome((np.repeat([1, 2, 2], [50, 10, 40]), np.repeat([1, 1, 0], [50, 10, 40])))
    baseline = Baseline.fit(target, np.zeros(100), None)
    np.testing.assert_allclose(np.exp(-baseline.cumulative), [0.5, 0.4])


def test_coarse_times_give_each_risk_its_own_share_of_survivors():
    # Hazards of log 2 and log 4 leave a half and a quarter.
    events = np.repeat([1, 0, 1, 0], [50, 50, 75, 25])
    scores = np.repeat(np.log([1, 2]), 100)
    baseline = Baseline.fit(as_outcome((np.ones(200), events)), scores, None)
    np.testing.assert_allclose(baseline.cumulative, [np.log(2)])
