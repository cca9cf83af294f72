"""Rows that are copies, counts, or one person's history, swept over every model."""

import warnings

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import simulate
from adapters import ADAPTERS, EstimatorDHA, EstimatorLinear, PycoxDHA

from pycox_dha import DHA, DHASurvivalAnalysis, HarmonicCoxFitter, evaluation
from pycox_dha._data import subjects
from pycox_dha._data.outcome import as_outcome
from pycox_dha._scoring._folds import make_splits
from pycox_dha.nets import TwoTowerNet

NETS = [kind for kind in ADAPTERS if kind.has_net]
every_model = pytest.mark.parametrize("kind", ADAPTERS)
briefly = pytest.mark.usefixtures("few_epochs")


@pytest.fixture
def few_epochs(monkeypatch):
    """Two fits that should be the same need not be finished to show it."""
    monkeypatch.setattr("pycox_dha._training.trainer.MAX_EPOCHS", 10)


def noise(n, columns, seed=0):
    """Covariates that say nothing of a hazard of 1."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame(rng.normal(size=(n, columns)))
    return x, *simulate.censor(rng, rng.exponential(size=n), 3)


def coarse(n, seed=0):
    """Two arms, three sites and whole months, so that many people have one record."""
    rng = np.random.default_rng(seed)
    x = pd.DataFrame({"arm": rng.integers(0, 2, n), "site": rng.integers(0, 3, n)})
    months = np.ceil(rng.exponential(4 * 3.0**x.arm))
    return x, np.minimum(months, 8), (months <= 8).astype(int)


def person_months(varying, n=150, seed=0):
    rng = np.random.default_rng(seed)
    ids, month = np.divmod(np.arange(8 * n), 8)
    x = rng.normal(size=(n, 3))[ids]
    lab = {"none": 0 * x, "drift": x + 0.05 * rng.normal(size=x.shape)}
    lab["fresh"] = np.c_[x[:, 0], rng.normal(size=(len(x), 5))]
    x = x if varying == "none" else lab[varying]
    return x, as_outcome((month + 1, rng.random(len(x)) < 0.2, month)), ids


@pytest.mark.parametrize("kind", NETS)
@pytest.mark.parametrize("copied", ["bootstrap", "join"])
def test_copies_give_the_fit_of_their_weights(kind, copied):
    x, durations, events = noise(300, 8)
    rng = np.random.default_rng(1)
    rows = rng.integers(0, 300, 300) if copied == "bootstrap" else np.tile(np.arange(300), 6)
    copies = kind(8).fit(x.iloc[rows], durations[rows], events[rows])
    weighted = kind(8).fit(x, durations, events, weights=np.bincount(rows, minlength=300))
    new = noise(500, 8, 2)[0]
    assert np.abs(copies.survival(new, 1) - np.exp(-1)).mean() < 0.1
    assert np.abs(copies.survival(new, 1) - weighted.survival(new, 1)).mean() < 0.02


@pytest.mark.parametrize(("n", "columns"), [(400, 8), (25, 8)])
def test_copies_that_a_join_left_different_share_a_fold(n, columns):
    x, *target = noise(n, columns)
    rows = np.repeat(np.arange(n), 10_000 // n)
    outcome, extra = as_outcome(target).take(rows), np.random.default_rng(1).random(len(rows))
    for table in (x.to_numpy()[rows], np.c_[extra, x.to_numpy()[rows]])[: 1 + (n > 25)]:
        np.testing.assert_array_equal(subjects.likely_subjects([table], outcome), rows)


def test_copies_of_a_subject_under_a_new_id_are_one_subject():
    x, target, ids = simulate.recurrent(100, 0)
    twice = as_outcome([np.tile(field, 2) for field in target], groups=np.r_[ids, ids + 100])
    found = subjects.likely_subjects([np.tile(x, (2, 1))], twice)
    np.testing.assert_array_equal(found, np.tile(ids, 2))


@pytest.mark.parametrize("n", [400, 20_000])
def test_people_with_one_coarse_record_stay_apart(n):
    x, *target = coarse(n)
    assert len(subjects.arrange([x.to_numpy()], as_outcome(target))[0]) == n


def test_a_plans_own_renewal_days_are_no_copies():
    rng = np.random.default_rng(0)
    plan = rng.integers(0, 4, 4000)
    days = rng.geometric(0.3, 4000).clip(max=6) * np.array([7, 30, 91, 365])[plan]
    kept = subjects.arrange([plan], as_outcome((days, np.ones(4000))))[0]
    assert len(kept) > 0.9 * 4000


@every_model
@briefly
def test_frequency_gives_the_fit_of_the_repeated_rows(kind):
    x, durations, events = coarse(900)
    cells = x.assign(duration=durations, event=events).value_counts().reset_index()
    counted = kind(2).fit(cells[[*x]], cells.duration, cells.event, frequency=cells["count"])
    repeated = kind(2).fit(x, durations, events)
    np.testing.assert_allclose(counted.survival(x, [2, 6]), repeated.survival(x, [2, 6]), atol=1e-4)


def test_counts_of_millions_take_the_memory_of_thousands():
    outcome = as_outcome(([1, 2, 3], [1, 0, 1]), weights=[1, 2, 1])
    rows, people = subjects.repeat(outcome, [4e9, 1, 0])
    assert len(rows) < 2**18 + 3
    np.testing.assert_allclose(np.bincount(rows, people.weights), [4e9, 2])


def test_a_frequency_counts_whole_subjects():
    outcome = as_outcome(([1, 2, 3], [0, 1, 1], [0, 1, 0]), groups=["a", "a", "b"])
    assert subjects.repeat(outcome, [2, 2, 1])[1].subjects.tolist() == [0, 1, 0, 1, 2]
    with pytest.raises(ValueError, match="differs within a subject"):
        subjects.repeat(outcome, [2, 1, 1])


@every_model
@pytest.mark.parametrize("bad", [0.5, -1, np.nan])
def test_a_frequency_is_a_count(kind, bad):
    x, durations, events = noise(60, 3)
    with pytest.raises(ValueError, match="position 59"):
        kind().fit(x, durations, events, frequency=np.r_[np.ones(59), bad])


@every_model
@briefly
def test_whole_weights_are_sampling_weights_with_one_warning(kind):
    x, durations, events = coarse(400)
    weights = np.random.default_rng(0).integers(5, 30, 400)
    with warnings.catch_warnings(record=True, action="always") as caught:
        whole = kind(2).fit(x, durations, events, weights=weights)
    assert ["frequency" in str(warning.message) for warning in caught] == [True]
    scaled = kind(2).fit(x, durations, events, weights=weights / weights.mean())
    np.testing.assert_allclose(whole.survival(x, 4), scaled.survival(x, 4), atol=1e-3)


@pytest.mark.parametrize("varying", ["drift", "fresh"])
def test_person_months_with_changing_covariates_are_linked_in_any_order(varying):
    x, outcome, ids = person_months(varying)
    order = np.random.default_rng(0).permutation(len(ids))
    found = subjects.likely_subjects([x[order]], outcome.take(order))
    assert len(set(zip(ids[order], found, strict=True))) < 1.25 * 150
    assert found.max() > 0.9 * 150


def test_recurrent_events_are_linked_across_gaps():
    x, (stops, events, entry), ids = simulate.recurrent(200, 0)
    for starts in (entry, entry + (stops - entry) * 0.1):
        found = subjects.likely_subjects([x], as_outcome((stops, events, starts)))
        np.testing.assert_array_equal(found, ids)


@pytest.mark.parametrize("kind", [PycoxDHA, EstimatorDHA, EstimatorLinear])
@briefly
def test_start_stop_rows_give_one_fit_in_any_order(kind):
    x, outcome, _ = person_months("drift", 60)
    x, curves = pd.DataFrame(x), []
    for rows in (np.arange(len(x)), np.argsort(outcome.entry, kind="stable")):
        part = outcome.take(rows)
        model = kind().fit(x.iloc[rows], part.durations, part.events, part.entry)
        curves.append(model.survival(x, 2, conditional_after=1))
    np.testing.assert_allclose(*curves, atol=1e-4)


@briefly
def test_person_months_with_fixed_covariates_need_groups_to_be_split():
    x, outcome, ids = person_months("none")
    y = outcome.as_given()
    for call in (
        lambda: DHA(TwoTowerNet(3)).fit(x, y),
        lambda: DHASurvivalAnalysis().fit(x, y),
        lambda: evaluation.compare({"DHA": DHASurvivalAnalysis()}, x, y),
    ):
        with pytest.raises(ValueError, match="groups="):
            call()
    for options in ({"epochs": 1}, {"groups": ids}):
        assert DHA(TwoTowerNet(3)).fit(x, y, verbose=False, **options).epoch > 0


@pytest.mark.parametrize("covariates", ["none", "coarse", "levels", "continuous"])
@pytest.mark.parametrize("years", [1, 10])
def test_ordinary_entry_in_whole_years_is_never_refused(covariates, years):
    rng = np.random.default_rng(0)
    x = {
        "none": np.zeros(2000),
        "coarse": rng.integers(0, 2, (2000, 3)),
        "levels": rng.integers(0, 700, 2000),
        "continuous": rng.normal(size=(2000, 3)),
    }[covariates]
    entry = rng.integers(50, 70, 2000)
    outcome = as_outcome((entry + rng.integers(1, years + 1, 2000), rng.random(2000) < 0.3, entry))
    assert np.bincount(subjects.likely_subjects([x], outcome)).max() < 100


def test_cross_validation_keeps_copies_in_one_fold():
    x, durations, events = noise(100, 3)
    rows = np.random.default_rng(0).integers(0, 100, 300)
    table = x.assign(site=np.resize(["a", None, "b"], 100)).mask(x > 2).iloc[rows]
    for train, test in make_splits(
        table, as_outcome((durations, events)).take(rows), None, 5, 1, 0
    ):
        assert not set(rows[train]) & set(rows[test])


@every_model
@pytest.mark.parametrize(
    "convert", [pl.from_pandas, pa.Table.from_pandas, pa.RecordBatch.from_pandas]
)
@briefly
def test_other_tables_are_matched_by_name_and_checked(kind, convert):
    x, (durations, events) = simulate.exponential(200)
    x = pd.DataFrame(x, columns=["age", "dose", "lab"])
    y, model = pd.DataFrame({"event": events, "duration": durations}), kind(gamma=1)
    if isinstance(model.model, HarmonicCoxFitter):
        model.model.fit(convert(x.join(y)))
    else:
        options = {} if kind.imputes else {"verbose": False}
        model.model.fit(convert(x), convert(y), **options)
    expected = kind(gamma=1).fit(x, durations, events).survival(x, [2, 8])
    found = model.survival(convert(x.iloc[:, ::-1]), [2, 8])
    np.testing.assert_allclose(found, expected, atol=1e-6)
    with pytest.raises(ValueError, match="'dose' is missing"):
        model.survival(convert(x.rename(columns={"dose": "mg"})), 2)
    # As `groupby().agg` leaves them. pandas finds 'age' among these, but no column has that name.
    paired = x.set_axis(pd.MultiIndex.from_product([x.columns, ["mean"]]), axis=1)
    with pytest.raises(ValueError, match="'lab' is missing"):
        model.survival(paired, 2)
