"""Tables as people lay them out: paired, sorted, aggregated, coarse, or with a code for a gap."""

import io

import numpy as np
import pandas as pd
import pytest
import simulate

from pycox_dha import DHA, DHASurvivalAnalysis, ExtrapolationWarning, HarmonicCoxSurvivalAnalysis
from pycox_dha._data import table
from pycox_dha._data.outcome import as_outcome
from pycox_dha.nets import TwoTowerNet

ARMS = np.array([[0.0], [1.0]])


@pytest.fixture(params=["dha", "linear", "deep"])
def estimator(request):
    if request.param == "dha":
        return DHASurvivalAnalysis(random_state=0)
    return HarmonicCoxSurvivalAnalysis((8,) * (request.param == "deep"), gamma=1, random_state=0)


def two_arms(arm):
    """Hazards of 1 and 1/4."""
    times = np.random.default_rng(0).exponential(4.0**arm)
    return arm[:, None].astype(float), (np.minimum(times, 3), times < 3)


def test_alternating_rows_are_sampled_fairly(monkeypatch):
    monkeypatch.setattr(table, "_MEDIAN_ROWS", 20_000)
    x, target = two_arms(np.arange(24_000) % 2)
    assert np.ptp(table.TableEncoder().fit(x).transform(x)) == pytest.approx(2)
    model = DHA(TwoTowerNet(1), random_state=0)
    model.fit(x, target, epochs=2, verbose=False)
    np.testing.assert_allclose(model.predict_surv(ARMS, 1)[:, 0], np.exp([-1, -0.25]), atol=0.03)


def test_a_stream_learns_scales_from_all_of_its_rows(monkeypatch):
    monkeypatch.setattr("pycox_dha._training.samples._INPUT_VALUES", 600)
    x, target = two_arms(np.arange(6000) // 3000)
    x = np.c_[x, np.arange(6000) == 5000]
    model = DHA(TwoTowerNet(2))
    model.fit_dataloader(model.make_dataloader((x, target), 200, False), 1, verbose=False)
    assert model.net.features.scale[0] == pytest.approx(2, abs=0.05)
    assert model.net.features.scale[1] > 0


def test_a_refit_takes_up_columns_in_a_new_unit_or_newly_varying():
    x, target = simulate.exponential(1500)
    model = DHA(TwoTowerNet(3), random_state=0)
    model.fit(x * [10, 0, 1] + [600, 0, 0], target, epochs=1, verbose=False)
    model.fit(x, target, verbose=False)
    assert (
        np.corrcoef(np.log(model.predict_hazard(x, 3)[:, 0]), np.log(simulate.rate(x)))[0, 1] > 0.95
    )


@pytest.mark.parametrize("estimator", ["dha", "deep"], indirect=True)
def test_one_code_for_a_gap_does_not_erase_a_column(estimator):
    x, target = simulate.exponential(800)
    coded = x.copy()
    coded[5, 0] = 999_999
    assert estimator.fit(coded, target).score(x, target) > 0.71


def test_an_aggregated_table_gives_the_curves_of_its_rows(estimator):
    x, (durations, events) = two_arms(np.arange(3000) % 2)
    rows = pd.DataFrame({"arm": x[:, 0], "duration": np.ceil(2 * durations) / 2, "event": events})
    cells = rows.value_counts().reset_index()
    estimator.fit(cells[["arm"]], cells[["duration", "event"]], frequency=cells["count"])
    np.testing.assert_allclose(1 - estimator.predict_risk(ARMS, 1), np.exp([-1, -0.25]), atol=0.035)


def test_levels_survive_a_round_trip_through_csv():
    x = pd.DataFrame(
        {"site": np.resize(["01", "02"], 40), "flag": np.repeat(["True", "False"], 20)}
    )
    encoder = table.TableEncoder().fit(x)
    read = pd.read_csv(io.StringIO(x.to_csv(index=False)))
    np.testing.assert_array_equal(encoder.transform(read), encoder.transform(x))
    with pytest.warns(UserWarning, match="'site' holds none of its training levels"):
        encoder.transform(x.assign(site="S" + x.site))


@pytest.mark.parametrize("estimator", ["dha", "linear"], indirect=True)
def test_age_as_the_time_axis(estimator):
    x, (years, events) = two_arms(np.arange(2000) % 2)
    entry = np.random.default_rng(1).uniform(50, 70, 2000)
    estimator.fit(x, (entry + 10 * years, events, entry))
    curves = estimator.predict_survival_function(ARMS, conditional_after=[60, 65.5])
    exact = estimator.predict_survival_function(ARMS, [10], True, conditional_after=[60, 65.5])
    np.testing.assert_allclose([[curve(10)] for curve in curves], exact, atol=1e-3)
    np.testing.assert_allclose(exact[:, 0], np.exp([-1, -0.25]), atol=0.04)
    if isinstance(estimator, DHASurvivalAnalysis):
        with pytest.warns(ExtrapolationWarning, match="before the first training entry"):
            estimator.predict_risk(ARMS, 10)
        with pytest.raises(ValueError, match="conditional_after="):
            estimator.predict_risk(ARMS, 80, entry=[60, 65])


@pytest.fixture(scope="module")
def monthly():
    """Ten months a subject, each with an event or not: an expected 3 or 1 events."""
    rng = np.random.default_rng(0)
    ids, month = np.divmod(np.arange(8000), 10)
    x = (ids % 2)[:, None].astype(float)
    target = as_outcome((month + 1, rng.random(8000) < 0.3 - 0.2 * x[:, 0], month))
    model = DHA(TwoTowerNet(1), random_state=0)
    model.fit(x, target, verbose=False, groups=ids)
    return model, x, target


def test_monthly_records_count_at_most_one_event_a_month(monthly):
    model, x, target = monthly
    counts = model.predict_expected_events(ARMS, [5, 10])[0]
    observed = np.bincount(x[:, 0].astype(int), target.events) / 400
    np.testing.assert_allclose(counts, [observed / 2, observed], rtol=0.07)
    later = model.predict_expected_events(ARMS, 5, conditional_after=[5, 5])[0, 0]
    np.testing.assert_allclose(later, counts[1] - counts[0])


def test_the_likelihood_of_a_coarse_time_is_its_intervals_however_the_row_is_split(monthly):
    model, x, target = monthly
    x, stop, events, entry = (v[:200] for v in (x, target.durations, target.events, target.entry))
    survives = model.predict_surv(x, 1, conditional_after=entry)[:, 0]
    values = model.log_likelihood(x, (stop, events, entry))
    np.testing.assert_allclose(values, np.log(np.where(events, 1 - survives, survives)), atol=1e-6)
    cut = entry + 0.3
    parts = model.log_likelihood(x, (cut, 0 * events, entry)) + model.log_likelihood(
        x, (stop, events, cut)
    )
    np.testing.assert_allclose(parts, values, atol=1e-12)
