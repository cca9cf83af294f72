"""Counts, other libraries' tables, and rows that belong together."""

import tracemalloc

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import simulate
from formulaic.errors import DataMismatchWarning
from lifelines.datasets import load_rossi
from lifelines.exceptions import StatisticalWarning
from numpy.testing import assert_allclose

from pycox_dha import HarmonicCoxFitter

DF = load_rossi().rename(columns={"week": "duration", "arrest": "event"})
ROW = np.arange(len(DF))
EXTRA = {"weights_col": 1 + ROW % 5 / 2, "entry_col": DF.duration // (2 + ROW % 3)}
EXTRA |= {"cluster_col": ROW % 41, "strata": ROW % 3}


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        ({}, {}),
        ({"gamma": 1}, {"duration_col": "quarter"}),
        ({"penalizer": 0.02, "l1_ratio": 0.5}, {"weights_col": "weights_col"}),
        ({}, {"formula": "bs(age, df=4, extrapolation='clip') + center(prio) + C(fin)"}),
        ({}, {"strata": "set"}),
        ({}, {role: role for role in EXTRA}),
        ({"solver": "refit"}, {"formula": "age + prio"}),
    ],
)
def test_counts_give_the_results_of_the_repeated_rows(arguments, options, capsys):
    extra = EXTRA | {"set": ROW // 3, "quarter": np.ceil(DF.duration / 26)}
    df = DF.assign(**{name: values for name, values in extra.items() if name in options.values()})
    df = df.drop(columns="duration") if "duration_col" in options else df
    df, rows = df.assign(n=ROW % 4), df.iloc[np.repeat(ROW, ROW % 4)]
    counted = HarmonicCoxFitter(**arguments).fit(df, frequency_col="n", **options)
    repeated = HarmonicCoxFitter(**arguments).fit(rows, **options)
    kept = df[df.n > 0]
    for get in (
        lambda f, _: f.summary,
        lambda f, _: f.unweighted_.summary,
        lambda f, _: f.predict_survival_function(kept),
        lambda f, _: [f.gamma_, f.concordance_index_, f.log_likelihood_, f.effective_sample_size_],
        lambda f, table: [f.score(table), f.score(table, "concordance_index")],
    ):
        assert_allclose(get(counted, df), get(repeated, rows), rtol=1e-5)
    assert_allclose(counted.harmonic_weights_[rows.index], repeated.harmonic_weights_, rtol=1e-5)
    for kind in ("martingale", "scaled_schoenfeld", "score", "delta_beta"):
        theirs = repeated.compute_residuals(rows, kind).astype(float)
        ours = counted.compute_residuals(df, kind).astype(float)
        assert_allclose(ours.loc[theirs.index], theirs, atol=1e-5)
    texts = []
    for fitter, table in ((counted, df), (repeated, rows)):
        fitter.print_summary()
        fitter.check_assumptions(table, advice=False, p_value_threshold=1)
        lines = capsys.readouterr().out.splitlines()
        texts.append([line for line in lines if "frequency" not in line and "UTC" not in line])
    assert texts[0] == texts[1]


def test_censored_people_cost_no_memory():
    tracemalloc.start()
    fitter = HarmonicCoxFitter().fit(DF.assign(n=np.where(DF.event, 5, 10**9)), frequency_col="n")
    fitter.predict_risk(DF, 52)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 5e6


@pytest.mark.parametrize(
    ("counts", "message"),
    [(0.5, "whole"), (-1, "negative"), (1 - DF.event, "no events"), (10**9, "memory")],
)
def test_bad_counts_are_refused(counts, message):
    with pytest.raises(ValueError, match=message):
        HarmonicCoxFitter().fit(DF.assign(n=counts), frequency_col="n")


@pytest.mark.parametrize("convert", [pl.from_pandas, pa.Table.from_pandas])
@pytest.mark.parametrize("formula", [None, "city + age"])
def test_other_tables_are_matched_by_name(convert, formula):
    df = DF.assign(city=np.array(["b", "a", "c"])[ROW % 3]) if formula else DF
    ours, theirs = (
        HarmonicCoxFitter().fit(t, strata="mar", formula=formula) for t in (convert(df), df)
    )
    for get in (
        lambda f, t: f.predict_survival_function(t, [9, 40], ROW % 3),
        lambda f, t: f.predict_partial_hazard(t),
        lambda f, t: f.predict_expectation(t),
        lambda f, t: f.predict_risk(t, 30),
        lambda f, t: f.score(t),
        lambda f, t: f.compute_residuals(t, "schoenfeld"),
        lambda f, t: f.compute_followup_hazard_ratios(t, [40]),
        lambda f, t: f.check_assumptions(t, advice=False),
    ):
        assert_allclose(get(ours, convert(df[df.columns[::-1]])), get(theirs, df))
    for bad in (df.drop(columns="age"), df.assign(age=df.age.astype("Int64").where(ROW > 0))):
        with pytest.raises(ValueError, match="'age'"):
            ours.predict_median(convert(bad))


@pytest.mark.parametrize(
    ("formula", "column", "level"),
    [("city", "city", "A"), ("I(city == 'a')", "city", "A"), ("C(fin) + age", "fin", 2)],
)
def test_an_unknown_level_is_named_with_its_column(formula, column, level):
    df = DF.assign(city=np.array(["b", "a"])[ROW % 2])
    fitter = HarmonicCoxFitter().fit(df, formula=formula)
    with pytest.warns(DataMismatchWarning, match=f"'{column}' has the unknown level {level!r}"):
        fitter.predict_risk(df.assign(**{column: level}), 10)


def recurrent():
    x, (stop, events, entry), ids = simulate.recurrent(150, 0)
    df = pd.DataFrame({"x": x[:, 0], "entry": entry, "duration": stop, "event": events, "id": ids})
    return df.sample(frac=1, random_state=0)


def test_recurrent_events_without_ids_ask_for_them_in_any_order():
    df = recurrent()
    with pytest.warns(StatisticalWarning, match="recurrent.*cluster_col"):
        HarmonicCoxFitter().fit(df.drop(columns="id"), entry_col="entry")
    fits = [
        HarmonicCoxFitter().fit(t, entry_col="entry", cluster_col="id")
        for t in (df, df.sort_index())
    ]
    assert_allclose(fits[0].summary, fits[1].summary)
    assert_allclose(*(fit.predict_risk(df, 2) for fit in fits))


@pytest.mark.parametrize("unit", [1, 12, 365])
@pytest.mark.parametrize("size", [1, 2, 50])
def test_ordinary_late_entry_is_quiet_and_clusters_leave_its_coefficients(unit, size):
    x, (durations, events, entry) = simulate.delayed(1500, 0)
    df = pd.DataFrame(x).assign(duration=np.ceil(durations * unit), event=events)
    df["entry"] = np.floor(entry * unit)
    alone = HarmonicCoxFitter().fit(df, entry_col="entry")
    df["family"] = df.index // size
    assert_allclose(alone.params_, alone.fit(df, entry_col="entry", cluster_col="family").params_)


def test_one_overlap_among_rows_with_gaps_is_named():
    df = recurrent().sort_index()
    df["entry"] += (df.duration - df.entry) / 10
    df.loc[df.index[df.id.duplicated()][0], "entry"] = 0
    with pytest.warns(StatisticalWarning, match="'id' 0 overlap in time"):
        HarmonicCoxFitter().fit(df, entry_col="entry", cluster_col="id")


@pytest.mark.parametrize("design", ["clusters across pairs", "pairs beside a large stratum"])
def test_matched_sets_keep_their_intervals_in_mixed_designs(design):
    rng, row, z = np.random.default_rng(0), np.arange(600), []
    for _ in range(100):
        df = pd.DataFrame({"x": rng.normal(size=600), "duration": rng.random(600), "event": 1})
        if design == "clusters across pairs":
            df, options = df.assign(s=row // 2, c=rng.permutation(row) // 3), {"cluster_col": "c"}
        else:
            df, options = df.assign(s=np.maximum(row // 2, 25)), {}
        z.append(HarmonicCoxFitter().fit(df, strata="s", **options).summary["z"].iloc[0])
    assert np.std(z) == pytest.approx(1, abs=0.17)
