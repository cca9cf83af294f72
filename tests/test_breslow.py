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
    return Query(step_source(baseline, scores, lambda: baseline.times), after)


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


def calibrated_risks(outcome, scores, asked=None):
    asked = scores if asked is None else asked
    return ask(asked, None, Baseline.calibrated(outcome, scores)).risk(outcome.durations.max())


def cohort(n=2000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=n)
    times = rng.exponential(size=n) / np.exp(x - 1)
    return x, as_outcome((times.clip(0, 1), times < 1)), -np.expm1(-np.exp(x - 1))


@pytest.mark.parametrize(
    "distort",
    [
        lambda x: 2 * x,
        lambda x: x + 5000,
        lambda x: 1e4 * x,
        lambda x: np.where(x < 0, x / 3, 3 * x),
        lambda x: np.round(3 * x),
    ],
)
def test_calibration_recovers_risks_from_scores_that_only_rank(distort):
    x, outcome, truth = cohort()
    assert np.abs(calibrated_risks(outcome, distort(x)) - truth).mean() < 0.04


@pytest.mark.parametrize("n", [3, 12, 2000])
@pytest.mark.parametrize("kind", ["constant", "reversed", "perfect", "two levels", "far apart"])
def test_calibration_keeps_the_order_and_the_level_of_awkward_scores(n, kind):
    x, outcome, _ = cohort(n)
    outcome.events[outcome.durations.argmin()] = 1
    scores = {
        "constant": np.full(n, 900.0),
        "reversed": -x,
        "perfect": -1e3 * outcome.durations,
        "two levels": 1.0 * (x > 0),
        "far apart": 1e6 * x**3,
    }[kind]
    risks = calibrated_risks(outcome, scores, np.sort(np.r_[scores, -1e12, 1e12]))
    assert (np.diff(risks) >= 0).all()
    assert risks[1:-1].mean() == pytest.approx(outcome.events.mean(), abs=0.03 + 1 / n)


def test_calibration_follows_weights_and_counts():
    x, outcome, _ = cohort(500)
    counts, scores = np.arange(500) % 3, x + np.abs(x) * 0.9
    rows = np.repeat(np.arange(500), counts)
    repeated = Baseline.calibrated(outcome.take(rows), scores[rows])
    expected = ask(scores, None, repeated).risk(1)
    assert_allclose(
        ask(scores, None, Baseline.calibrated(outcome, scores, counts)).risk(1), expected
    )
    weighted = as_outcome(outcome, weights=1e-9 * counts)
    assert_allclose(calibrated_risks(weighted, scores), expected, atol=0.05)


@pytest.mark.parametrize("offset", [-3.0, 40.0])
def test_a_shifted_baseline_predicts_the_same_for_shifted_scores(offset):
    x, outcome, _ = cohort(300)
    for baseline in (Baseline.calibrated(outcome, 2 * x), Baseline.fit(outcome, x, None)):
        moved = baseline.shifted(offset)
        assert_allclose(ask(x + offset, None, moved).risk(1), ask(x, None, baseline).risk(1))
        assert_allclose(ask(np.zeros(1), None, moved).cumulative_hazard()[0], moved.cumulative)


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


@pytest.mark.parametrize("entry", [None, np.repeat([0, 1.5], [101, 20])])
def test_one_huge_risk_among_the_dying_does_not_hide_the_survivors(entry):
    n = 101 if entry is None else 121
    durations, events = np.repeat([1.0, 2], [51, n - 51]), np.repeat([1, 0], [51, n - 51])
    baseline = Baseline.fit(Outcome(durations, events, entry), 40.0 * (np.arange(n) == 0), None)
    assert_allclose(baseline.cumulative, np.log(2))


def test_coarse_times_give_each_risk_its_own_share_of_survivors():
    # Hazards of log 2 and log 4 leave a half and a quarter.
    events = np.repeat([1, 0, 1, 0], [50, 50, 75, 25])
    scores = np.repeat(np.log([1, 2]), 100)
    baseline = Baseline.fit(as_outcome((np.ones(200), events)), scores, None)
    np.testing.assert_allclose(baseline.cumulative, [np.log(2)])
