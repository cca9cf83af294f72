"""Awkward inputs, swept over every public model through one adapter each."""

import copy
import pickle
import random

import numpy as np
import pandas as pd
import pytest
import simulate
import torch
from adapters import ADAPTERS
from hypothesis import given
from hypothesis import strategies as st
from lifelines import KaplanMeierFitter

from pycox_dha import ExtrapolationWarning

ARRAY, (DURATIONS, EVENTS) = simulate.exponential(300)
X = pd.DataFrame((ARRAY * 8).round(), columns=["age", "dose", "noise"])  # exact in every dtype
TIMES = [2.0, 6.0, 12.0]
REFUSAL = (ValueError, TypeError)


@pytest.fixture(scope="module", params=ADAPTERS, ids=lambda adapter: adapter.__name__)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def fitted(kind):
    return kind().fit(X, DURATIONS, EVENTS)


@pytest.fixture(scope="module")
def expected(fitted):
    return fitted.survival(X, TIMES)


def changed(values, position, value):
    values = np.array(values, float)
    values[position] = value
    return values


def test_other_dtypes_and_shapes_give_the_same_fit(kind, expected):
    reversed_view = np.ascontiguousarray(DURATIONS[::-1])[::-1]
    x = X.astype({"age": "int16", "dose": "Int64", "noise": "float64"})
    model = kind().fit(x, reversed_view[:, None], EVENTS.astype(bool)[:, None])
    np.testing.assert_allclose(model.survival(X, TIMES), expected, atol=1e-9)


def test_the_same_seed_gives_the_same_fit_and_touches_nothing(
    kind, expected, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    model, data = kind(), (X.copy(), pd.Series(DURATIONS, copy=True), EVENTS.astype(float))

    def global_states():
        _, keys, position, *_ = np.random.get_state()  # noqa: NPY002
        return keys.tolist(), position, random.getstate(), torch.get_rng_state().tolist()

    before, modified = global_states(), tmp_path.stat().st_mtime_ns
    np.testing.assert_array_equal(model.fit(*data).survival(data[0], TIMES), expected)
    assert global_states() == before
    assert tmp_path.stat().st_mtime_ns == modified
    pd.testing.assert_frame_equal(data[0], X)
    np.testing.assert_array_equal(data[1:], [DURATIONS, EVENTS])


def test_other_dtypes_and_column_orders_give_the_same_prediction(fitted, expected):
    for x in (X.astype(int), X.astype(object), X[["noise", "dose", "age"]].assign(extra="a")):
        np.testing.assert_allclose(fitted.survival(x, TIMES), expected, atol=1e-9)
    view = X.to_numpy()[::-1]
    np.testing.assert_allclose(fitted.survival(view, TIMES), expected[::-1], atol=1e-6)


def test_covariates_in_other_units_and_origins(kind, expected):
    if not kind.scales:
        pytest.skip("takes covariates that are already scaled")
    x = X.astype(float) * [1e-6, 1e6, 1] + [0, 0, 1e9]
    np.testing.assert_allclose(
        kind().fit(x, DURATIONS, EVENTS).survival(x, TIMES),
        expected,
        atol=max(kind.noise / 40, 1e-7),
    )


@pytest.mark.parametrize("unit", [1 / 365.25, 7, 86_400])
def test_the_time_unit_only_rescales_the_axis(kind, expected, unit):
    model = kind().fit(X, DURATIONS * unit, EVENTS)
    np.testing.assert_allclose(model.survival(X, np.multiply(TIMES, unit)), expected, atol=2e-3)


@pytest.mark.parametrize("seed", range(3))
def test_row_order_and_labels_do_not_matter(kind, expected, seed):
    order = np.random.default_rng(seed).permutation(len(X))
    x = X.iloc[order].set_axis(pd.Index(order % 7, name="ward"))
    survival = kind().fit(x, DURATIONS[order], EVENTS[order]).survival(x, TIMES)
    np.testing.assert_allclose(survival, expected[order], atol=1e-4 if kind.has_net else 1e-8)


@given(
    times=st.lists(st.floats(0, 20), min_size=2, max_size=30),
    row=st.tuples(*[st.integers(-100, 100)] * 3),
)
def test_curves_are_probabilities_that_never_rise(fitted, times, row):
    survival = fitted.survival(pd.DataFrame([row], columns=X.columns), np.sort(times))
    assert ((survival >= 0) & (survival <= 1)).all()
    assert (np.diff(survival) <= 0).all()


def test_labelled_output_keeps_the_inputs_order_and_labels(fitted):
    x = X.iloc[[5, 1, 3]].set_axis(["b", "a", "b"])
    output = fitted.raw_survival(x, TIMES)
    if isinstance(output, pd.DataFrame):
        assert list(output.columns) == ["b", "a", "b"]
    np.testing.assert_allclose(
        fitted.survival(x, TIMES), fitted.survival(X, TIMES)[[5, 1, 3]], atol=1e-6
    )


def test_a_single_row_is_as_in_a_batch(fitted, expected):
    np.testing.assert_allclose(fitted.survival(X.iloc[[17]], TIMES), expected[[17]], atol=1e-6)


def test_times_are_answered_as_asked(fitted, expected):
    survival = fitted.survival(X, [12, 0, 2, 12])
    np.testing.assert_array_equal(survival[:, [0, 2, 3]], expected[:, [2, 0, 2]])
    assert (survival[:, 1] == 1).all()
    np.testing.assert_array_equal(fitted.survival(X, 6), expected[:, [1]])


def test_conditional_survival_is_a_ratio(fitted, expected):
    after = np.where(np.arange(len(X)) % 2, 2.0, 8.0)
    survival = fitted.survival(X, [4], conditional_after=after)
    np.testing.assert_allclose(survival[1::2, 0], expected[1::2, 1] / expected[1::2, 0], atol=1e-6)


def test_every_model_answers_the_same_questions(fitted):
    model, x, grid = fitted.model, X[:20], np.linspace(0, 12, 6001)
    curves, horizons = fitted.survival(x, grid), np.linspace(1, 10, 20)
    at = np.array([fitted.survival(x, horizon)[row, 0] for row, horizon in enumerate(horizons)])
    np.testing.assert_allclose(model.predict_risk(x, horizons), 1 - at, atol=1e-6)
    areas = np.trapezoid(curves, grid)
    np.testing.assert_allclose(model.predict_restricted_mean(x, 12), areas, atol=2e-3)
    medians = np.where(curves[:, -1] <= 0.5, grid[(curves <= 0.5).argmax(axis=1)], 12)
    np.testing.assert_allclose(fitted.median(x).clip(max=12), medians, atol=2e-3)
    with pytest.raises(ValueError, match="one for each row"):
        model.predict_risk(x, [1, 2])
    for ask in (model.predict_risk, model.predict_restricted_mean):
        with pytest.raises(ValueError, match="different orders"):
            ask(x, pd.Series(horizons)[::-1])


def test_a_path_multiplies_the_survival_of_its_rows(fitted):
    first, second = fitted.survival(X[:1], 4), fitted.survival(X[1:2], 5, conditional_after=4)
    path = fitted.survival(X[:2], 9, entry=[0, 4], groups=["a", "a"])
    np.testing.assert_allclose(path, first * second, atol=1e-6)


def test_time_left_until_follow_up_ends_does_not_pass_for_remaining_lifetime(fitted):
    with pytest.raises(ValueError, match="`horizon`"):
        fitted.model.predict_restricted_mean(X, conditional_after=20)
    ahead = fitted.model.predict_restricted_mean(X, 3, conditional_after=4)
    grid = np.linspace(0, 3, 1501)
    area = np.trapezoid(fitted.survival(X, grid, conditional_after=4), grid)
    np.testing.assert_allclose(ahead, area, atol=2e-3)


def test_a_time_past_the_follow_up_warns_with_the_rule(fitted, expected):
    with pytest.warns(
        ExtrapolationWarning, match="past the longest training follow-up.*(held|flat)"
    ):
        assert (fitted.survival(X, 1000) <= expected).all()


def test_durations_of_zero(kind):
    model = kind().fit(X, changed(DURATIONS, slice(30), 0), EVENTS)
    at_zero, soon = model.survival(X, [0, 0.01]).mean(axis=0)
    assert soon == pytest.approx(1 - EVENTS[:30].sum() / 300, abs=0.03)
    assert at_zero == 1 or not kind.is_dha


@pytest.mark.parametrize("interval", [2, 6])
def test_a_few_whole_numbers_follow_kaplan_meier(kind, interval):
    x, (durations, events) = simulate.exponential(2000)
    durations = np.ceil(durations / interval).astype("int64")
    durations, events = durations.clip(max=4), events * (durations <= 4)
    survival = (
        kind(gamma=1)
        .fit(pd.DataFrame(x), durations, events)
        .survival(pd.DataFrame(x), [1, 2, 3, 4])
    )
    km = KaplanMeierFitter().fit(durations, events).predict([1, 2, 3, 4])
    np.testing.assert_allclose(survival.mean(axis=0), km, atol=0.02)


def test_rare_events_and_an_endless_median(kind):
    x, (durations, _) = simulate.exponential(1500)
    x, events = pd.DataFrame(x), np.arange(1500) % 50 == 0
    model = kind().fit(x, durations, events)
    km = KaplanMeierFitter().fit(durations, events).predict(6)
    assert model.survival(x, 6).mean() == pytest.approx(km, abs=0.02)
    endless = np.isinf(model.median(x))
    np.testing.assert_array_equal(endless, model.survival(x, durations.max())[:, 0] > 0.5)
    assert endless.any()


def test_a_wild_covariate_does_not_take_over(kind, expected):
    x = X.assign(age=changed(X.age, np.argmin(EVENTS), -20 * X.age.std()))
    assert np.abs(kind().fit(x, DURATIONS, EVENTS).survival(X, TIMES) - expected).mean() < max(
        kind.noise, 0.04
    )


def test_columns_that_say_nothing(kind, expected):
    x = X.assign(constant=3.0, twin=X.age)
    if kind.needs_full_rank:
        with pytest.raises(ValueError, match="constant"):
            kind().fit(x, DURATIONS, EVENTS)
    else:
        assert np.abs(kind(5).fit(x, DURATIONS, EVENTS).survival(x, TIMES) - expected).mean() < max(
            kind.noise, 0.04
        )


@pytest.mark.parametrize(
    ("x", "durations", "events", "message"),
    [
        (X, changed(DURATIONS, 3, -1), EVENTS, "duration.* is negative .* position 3"),
        (X, changed(DURATIONS, 3, np.nan), EVENTS, "duration.* is NaN or infinite"),
        (X, changed(DURATIONS, 3, np.inf), EVENTS, "duration.* is NaN or infinite"),
        (X, pd.to_timedelta(DURATIONS, "D"), EVENTS, "number of days"),
        (X, DURATIONS, EVENTS + 1, "as in R.*competing risks"),
        (X, DURATIONS, changed(EVENTS, 3, 2), "n_causes=2"),
        (X, DURATIONS, 0 * EVENTS, "no events"),
        (X, EVENTS, DURATIONS, "not a whole number"),
        (X.assign(dose=changed(X.dose, 3, np.inf)), DURATIONS, EVENTS, "dose"),
        (X.assign(dose=pd.date_range("2020", periods=300)), DURATIONS, EVENTS, "dose"),
    ],
)
def test_bad_input_is_refused_and_leaves_the_earlier_fit(
    fitted, expected, x, durations, events, message
):
    model = copy.deepcopy(fitted)
    with pytest.raises(REFUSAL, match=message):
        model.fit(x, durations, events)
    np.testing.assert_array_equal(model.survival(X, TIMES), expected)


def test_entry_after_exit_is_refused(kind):
    with pytest.raises(ValueError, match=r"entry.* is not before"):
        kind().fit(X, DURATIONS, EVENTS, entry=DURATIONS + 1)


def test_gaps_are_imputed_or_refused(kind, fitted):
    x = X.assign(dose=changed(X.dose, 3, np.nan))
    if kind.imputes:
        filled = x.fillna(X.dose.median())
        np.testing.assert_allclose(fitted.survival(x, TIMES), fitted.survival(filled, TIMES))
        assert np.isfinite(kind().fit(x, DURATIONS, EVENTS).survival(x, TIMES)).all()
    else:
        for call in (lambda: kind().fit(x, DURATIONS, EVENTS), lambda: fitted.survival(x, TIMES)):
            with pytest.raises(ValueError, match=r"NaN.*dose"):
                call()


def test_new_rows_that_lack_a_column_are_refused(fitted):
    with pytest.raises(ValueError, match="'dose' is missing"):
        fitted.survival(X.drop(columns="dose"), TIMES)


def test_a_prediction_too_large_is_refused(fitted):
    x = pd.DataFrame(np.zeros((100_000, 3)), columns=X.columns)
    with pytest.raises(ValueError, match=r"times=.*batches"):
        fitted.survival(x, np.linspace(0, 10, 100_000))


def test_a_pickle_predicts_the_same(fitted, expected):
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(fitted)).survival(X, TIMES), expected)
