"""Awkward tables, formulas and options."""

import numpy as np
import pandas as pd
import pytest
from formulaic.errors import DataMismatchWarning
from lifelines import KaplanMeierFitter
from lifelines.datasets import load_rossi
from lifelines.exceptions import ConvergenceError, StatError, StatisticalWarning
from numpy.testing import assert_allclose

from pycox_dha import HarmonicCoxFitter

DF = load_rossi().rename(columns={"week": "duration", "arrest": "event"})
ROW = np.arange(len(DF))
TEXT = DF.assign(city=np.array(["b", "a", "c"])[ROW % 3])
FITTED = HarmonicCoxFitter().fit(DF)


def spoiled(column, value, df=None):
    df = DF.astype(float) if df is None else df
    return df.assign(**{column: df[column].where(ROW != 5, value)})


@pytest.mark.parametrize("dtype", ["float32", "int8", "uint8", "Int64", "Float64", object])
@pytest.mark.parametrize("formula", [None, "fin + I(age * age) + I(-prio) + C(race)"])
def test_numeric_types_give_the_same_fit(dtype, formula):
    typed = DF.astype(dtype).astype({"fin": bool, "event": bool})[::-1]
    fitter, plain = (HarmonicCoxFitter().fit(df, formula=formula) for df in (typed, DF))
    assert_allclose(fitter.summary, plain.summary)
    for rows in (typed, DF[::-1].astype(float)):
        assert_allclose(fitter.predict_partial_hazard(rows), plain.predict_partial_hazard(DF)[::-1])


@pytest.mark.parametrize(("unit", "origin"), [(1e-9, 0), (1e9, 0), (1, 1e12)])
def test_units_and_origins_change_no_prediction(unit, origin):
    df = DF.assign(age=DF.age * unit + origin, duration=DF.duration * 604_800)
    fitter = HarmonicCoxFitter().fit(df)
    expected = FITTED.predict_survival_function(DF, [10, 52])
    assert_allclose(fitter.predict_survival_function(df, [6_048_000, 31_449_600]), expected)
    assert_allclose(fitter.summary["z"], FITTED.summary["z"])


def test_durations_of_zero_count_as_the_earliest_time():
    df = DF.assign(duration=np.where(ROW < 12, 0, DF.duration))
    at_zero, later = (
        HarmonicCoxFitter().fit(df),
        HarmonicCoxFitter().fit(df.eval("duration = duration + 1")),
    )
    assert_allclose(at_zero.summary, later.summary)
    assert_allclose(at_zero.baseline_survival_, later.baseline_survival_)


def test_few_distinct_times_follow_kaplan_meier():
    df = DF.assign(duration=np.ceil(DF.duration / 13))
    mean = HarmonicCoxFitter().fit(df).predict_survival_function(df).mean(axis=1)
    assert_allclose(
        mean, KaplanMeierFitter().fit(df.duration, df.event).predict(mean.index), atol=0.02
    )


def test_two_percent_events_recover_the_effect():
    rng = np.random.default_rng(0)
    x = rng.normal(size=5000)
    times = rng.exponential(size=5000) / (0.015 * np.exp(0.7 * x))
    df = pd.DataFrame({"x": x, "duration": times.clip(0, 1), "event": times < 1})
    lower, upper = HarmonicCoxFitter().fit(df).confidence_intervals_.iloc[0]
    assert 0.3 < lower < 0.7 < upper < 1.1


@pytest.mark.parametrize("distance", [20, -20, 1000])
def test_an_outlier_does_not_take_over_the_weights(distance):
    df = DF.astype(float)
    df.loc[DF.event.idxmin(), "age"] = DF.age.mean() + distance * DF.age.std()
    fitter = HarmonicCoxFitter().fit(df)
    assert fitter.harmonic_weights_.max() / len(df) < 0.02
    assert fitter.params_["prio"] == pytest.approx(FITTED.params_["prio"], abs=0.03)


def test_a_row_that_takes_the_weight_is_named():
    with pytest.warns(StatisticalWarning, match="Row 5 holds 100% of the weight"):
        HarmonicCoxFitter().fit(spoiled("age", 99_999))


@pytest.mark.parametrize(
    ("df", "options", "message"),
    [
        (
            load_rossi(),
            {},
            "'duration', 'event' is missing. The columns found are 'week', 'arrest'",
        ),
        (load_rossi(), {"duration_col": "week"}, "'event' is missing"),
        (DF, {"event_col": None}, "has a column 'event'"),
        (DF.to_numpy(), {}, "must be a pandas DataFrame"),
        (DF[:0], {}, "length above 0"),
        (spoiled("duration", -1), {}, "'duration' is negative"),
        (spoiled("duration", np.nan), {}, "'duration' is NaN"),
        (spoiled("duration", np.inf), {}, "'duration' is NaN or infinite"),
        (DF.assign(e=30), {"entry_col": "e"}, "'e' is not before Column 'duration'"),
        (DF.assign(event=DF.event + 1), {}, "subtract 1.*competing risks"),
        (DF.assign(event=0), {}, "no events"),
        (DF.assign(v=-1), {"weights_col": "v"}, "'v' is negative"),
        (spoiled("age", np.nan), {}, "NaN values in column 'age'"),
        (spoiled("age", np.inf), {}, "infinite values in column 'age'"),
        (spoiled("age", pd.NA, DF.astype("Int64")), {}, "NaN values in column 'age'"),
        (spoiled("wexp", np.nan), {"strata": "wexp"}, "'wexp' is missing"),
        (spoiled("age", np.nan), {"cluster_col": "age"}, "'age' is missing"),
        (spoiled("age", np.nan), {"formula": "I(age > 30)"}, "'age' is NaN"),
        (spoiled("city", None, TEXT), {"formula": "city"}, "'city' is NaN"),
        (DF, {"formula": "np.log(prio - 1)"}, r"NaN values in column 'np.log\(prio - 1\)'"),
        (DF, {"formula": "age + height"}, "height"),
        (DF, {"formula": "age +* ("}, "formula"),
        (DF, {"formula": "age + event"}, "uses 'event'"),
        (DF, {"formula": "duration ~ age"}, "only covariates"),
        (DF, {"formula": "I(age - age.mean())"}, "depends on the other rows"),
        (DF, {"formula": "I(age >= age.median()) + prio"}, "depends on the other rows"),
        (TEXT, {}, "'city' holds text.*formula"),
        (DF.astype({"prio": "category"}), {}, "'prio' holds text or categories"),
        (DF.assign(day=pd.Timestamp("2020-01-01")), {}, "'day' must hold numbers"),
        (pd.concat([DF, DF.age], axis=1), {}, "'age' appears more than once"),
        (DF, {"robust": False}, "robust=False"),
        (DF, {"fit_options": {"step_size": 0.1}}, "'step_size' is not supported"),
        (DF, {"initial_point": np.zeros(2)}, "initial_point needs one"),
    ],
)
def test_bad_input_is_refused_by_name_and_leaves_the_earlier_fit(df, options, message):
    fitter = HarmonicCoxFitter().fit(DF, strata="mar")
    before = fitter.predict_survival_function(DF.head())
    with pytest.raises((ValueError, TypeError), match=message):
        fitter.fit(df, **options)
    pd.testing.assert_frame_equal(fitter.predict_survival_function(DF.head()), before)
    assert fitter.strata == "mar"


@pytest.mark.parametrize(
    "arguments",
    [
        {"gamma": 0.5},
        {"eps": -1},
        {"penalizer": -1},
        {"l1_ratio": 2},
        {"solver": "lbfgs"},
        {"n_rounds": 0},
        {"baseline_estimation_method": "spline"},
        {"n_rounds": 10, "solver": "newton"},
    ],
)
def test_bad_arguments_are_refused_by_name(arguments):
    with pytest.raises(ValueError, match=next(iter(arguments))):
        HarmonicCoxFitter(**arguments)


def test_a_penalty_in_first_place_is_told_where_to_go():
    with pytest.raises(ValueError, match=r"write penalizer=0\.1"):
        HarmonicCoxFitter(0.1)


@pytest.mark.parametrize("column", ["duration", "event", "age"])
def test_nan_is_lifelines_type_of_error_too(column):
    with pytest.raises(TypeError, match=column) as caught:
        HarmonicCoxFitter().fit(spoiled(column, np.nan))
    assert isinstance(caught.value, ValueError)


def test_an_unknown_stratum_is_lifelines_type_of_error_too():
    with pytest.raises(StatError, match="Stratum 7"):
        HarmonicCoxFitter().fit(DF, strata="mar").predict_median(DF.assign(mar=7))


def test_categories_of_0_and_1_need_no_formula():
    df = DF.astype({"fin": "category", "mar": bool}).astype({"mar": "category"})
    assert_allclose(HarmonicCoxFitter().fit(df).predict_risk(df, 30), FITTED.predict_risk(DF, 30))


@pytest.mark.parametrize("method", ["fit_left_censoring", "fit_interval_censoring"])
def test_other_kinds_of_censoring_are_refused_by_name(method):
    with pytest.raises(ValueError, match=method):
        getattr(HarmonicCoxFitter(), method)(DF, "duration", "event")


@pytest.mark.parametrize(
    ("extra", "strata", "named"),
    [(0.1, None, "'extra'"), (DF.age, None, "'age', 'extra'"), (DF.mar / 3, "mar", "'extra'")],
)
def test_columns_that_say_nothing_are_named_unless_penalised(extra, strata, named):
    df = DF.assign(extra=extra)
    with pytest.raises(ConvergenceError, match=f"Column {named} is constant"):
        HarmonicCoxFitter().fit(df, strata=strata)
    fitter = HarmonicCoxFitter(penalizer=0.1).fit(df, strata=strata)
    if "age" in named:
        assert fitter.params_["extra"] == pytest.approx(fitter.params_["age"])
    else:
        assert fitter.params_["extra"] == pytest.approx(0, abs=1e-12)
        assert np.isnan(fitter.standard_errors_["extra"])


@pytest.mark.parametrize("formula", [None, "1"])
def test_no_covariates_give_the_nelson_aalen_estimate(formula):
    df = pd.DataFrame({"duration": [1, 2, 3]})
    fitter = HarmonicCoxFitter().fit(df, event_col=None, formula=formula)
    assert_allclose(fitter.predict_cumulative_hazard(df)[0], np.cumsum([1 / 3, 1 / 2, 1]))


@pytest.mark.parametrize("formula", [None, "age * C(fin) + prio"])
def test_row_order_and_index_do_not_matter_and_the_table_is_not_changed(formula):
    order = np.random.default_rng(0).permutation(len(DF))
    df = DF.iloc[order].set_axis(pd.Index(ROW % 7, name="patient"))
    copy, state = df.copy(), np.random.get_state()[1].copy()  # noqa: NPY002
    ours, plain = (HarmonicCoxFitter().fit(d, strata="mar", formula=formula) for d in (df, DF))
    assert_allclose(ours.summary, plain.summary)
    assert ours.concordance_index_ == pytest.approx(plain.concordance_index_)
    for get in (
        lambda fitter, _: fitter.harmonic_weights_,
        lambda fitter, rows: fitter.predict_survival_function(rows).T,
        lambda fitter, rows: fitter.predict_percentile(rows, 0.9),
        lambda fitter, rows: fitter.predict_expectation(rows),
        lambda fitter, rows: fitter.compute_residuals(rows, "martingale")["martingale"],
        lambda fitter, rows: fitter.compute_residuals(rows, "delta_beta"),
    ):
        pd.testing.assert_index_equal(get(ours, df).index, df.index)
        assert_allclose(get(ours, df), get(plain, DF).iloc[order], atol=1e-10)
    pd.testing.assert_frame_equal(df, copy)
    assert (np.random.get_state()[1] == state).all()  # noqa: NPY002


def test_a_fit_repeats_exactly_writes_nothing_and_outlives_its_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    df = DF.astype(float)
    fitter = HarmonicCoxFitter().fit(df)
    df.iloc[:] = 0
    pd.testing.assert_frame_equal(fitter.summary, FITTED.summary, check_exact=True)
    assert fitter.concordance_index_ == FITTED.concordance_index_
    assert not list(tmp_path.iterdir())


def test_strata_given_to_fit_do_not_persist():
    fitter = HarmonicCoxFitter().fit(DF, strata="mar").fit(DF)
    assert fitter.strata is None
    assert_allclose(fitter.params_, FITTED.params_)
    assert HarmonicCoxFitter(strata=["mar"]).fit(DF, strata="fin").fit(DF).strata == "mar"


@pytest.mark.parametrize(
    "dtype", [object, "string", pd.CategoricalDtype(["a", "unused", "b", "c"])]
)
def test_the_training_levels_code_new_rows(dtype):
    df = TEXT.astype({"city": dtype})
    fitter = HarmonicCoxFitter().fit(df, formula="city + age")
    dummies = pd.get_dummies(TEXT[["city", "age", "duration", "event"]], drop_first=True)
    expected = HarmonicCoxFitter().fit(dummies).predict_partial_hazard(dummies)
    only_c = TEXT[TEXT.city == "c"].astype({"city": "category"})
    assert_allclose(fitter.predict_partial_hazard(only_c), expected[only_c.index])
    with pytest.warns(DataMismatchWarning, match="elsewhere"):
        new = fitter.predict_partial_hazard(only_c.assign(city="elsewhere"))
    assert_allclose(new, fitter.predict_partial_hazard(only_c.assign(city="a")))


def test_an_ordered_category_keeps_its_order_in_new_rows():
    df = TEXT.astype({"city": pd.CategoricalDtype(["c", "a", "b"], ordered=True)})
    fitter = HarmonicCoxFitter().fit(df, formula="I(city > 'a') + age")
    assert_allclose(fitter.predict_partial_hazard(TEXT), fitter.predict_partial_hazard(df))


@pytest.mark.parametrize("formula", [None, "age + prio"])
def test_new_rows_are_checked(formula):
    fitter = HarmonicCoxFitter().fit(DF, strata="mar", formula=formula)
    for rows, message in (
        (DF.drop(columns="age"), "'age' is missing"),
        (DF.drop(columns="mar"), "'mar' is missing"),
        (DF.assign(mar=7), "Stratum 7 of 'mar' was not in the training data"),
        (spoiled("age", np.nan), "NaN"),
        (DF.assign(age="old"), "'age'"),
    ):
        with pytest.raises((ValueError, TypeError), match=message):
            fitter.predict_survival_function(rows)
    shuffled = DF[DF.columns[::-1]].assign(note="unused")
    assert_allclose(fitter.predict_partial_hazard(shuffled), fitter.predict_partial_hazard(DF))


def test_column_names_need_not_be_text():
    names = [0, 1, ("a", 1), 2.5, "Intercept", "w", "a`b", pd.Timestamp("2020-01-01"), 7]
    df = DF.set_axis(pd.Index(names, tupleize_cols=False), axis=1)
    fitter = HarmonicCoxFitter().fit(df, 0, 1)
    assert fitter.params_.index.tolist() == names[2:]
    assert_allclose(fitter.summary, FITTED.summary)
    assert_allclose(fitter.predict_partial_hazard(df), FITTED.predict_partial_hazard(DF))
    assert len(fitter.plot(hazard_ratios=True).get_yticklabels()) == 7
    assert fitter.check_assumptions(df, advice=False) == []


def test_column_names_stay_text_in_a_formula():
    names = {"age": "cost $ <1>", "prio": "a`b", "fin": "fin.aid", "mar": "scale"}
    df = DF.rename(columns=names)
    fitter = HarmonicCoxFitter().fit(df, formula="scale(`cost $ <1>`) + Q('wexp') + fin.aid")
    plain = HarmonicCoxFitter().fit(DF, formula="age + wexp + fin")
    assert_allclose(fitter.predict_partial_hazard(df), plain.predict_partial_hazard(DF))
    assert_allclose(HarmonicCoxFitter().fit(df, formula="~ .").params_, FITTED.params_)


def test_counts_of_identical_rows_are_not_silently_taken_for_sampling_weights():
    rows = DF[["duration", "event", "fin", "mar"]]
    df = rows.value_counts().reset_index()
    with pytest.warns(StatisticalWarning, match=f"{len(df)} people, not 432.*frequency_col"):
        counted = HarmonicCoxFitter().fit(df, weights_col="count")
    repeated = df.iloc[np.repeat(range(len(df)), df["count"])].drop(columns="count")
    whole = HarmonicCoxFitter().fit(rows)
    assert_allclose(HarmonicCoxFitter().fit(repeated).summary, whole.summary)
    assert_allclose(counted.params_, whole.params_, atol=0.01)
    curves = [fitter.predict_survival_function(rows) for fitter in (counted, whole)]
    assert_allclose(*curves, atol=0.005)
    scaled = df.assign(count=df["count"] / df["count"].mean())
    assert_allclose(HarmonicCoxFitter().fit(scaled, weights_col="count").summary, counted.summary)
