"""Pickles, the stored state and its labels."""

import datetime
import json
import pickle

import numpy as np
import pandas as pd
import pytest
from lifelines.datasets import load_rossi
from matplotlib import pyplot as plt

from pycox_dha import HarmonicCoxFitter
from pycox_dha._storage.codec import decode, encode

ROW = np.arange(432)
DF = load_rossi().rename(columns={"week": "duration", "arrest": "event", "paro": "on parole"})
DF["dose"] = np.random.default_rng(0).lognormal(size=432)
MIXED = DF.assign(
    city=np.array(["b", "a", "c"])[ROW % 3],
    band=pd.cut(DF.age, [0, 21, 28, 99]),
    day=pd.to_datetime(ROW % 2, unit="D"),
    flag=ROW % 5 == 0,
)


def to_state(fitter):
    """Pass the state through strict JSON, as a file would."""
    arrays = {}
    return json.dumps(encode(fitter._to_file(), arrays), allow_nan=False), arrays


def from_state(state):
    return HarmonicCoxFitter._from_file(decode(json.loads(state[0]), state[1]), None)


COPIES = [lambda f: from_state(to_state(f)), lambda f: pickle.loads(pickle.dumps(f))]


@pytest.mark.parametrize("copy", COPIES)
@pytest.mark.parametrize(
    ("df", "options"),
    [
        (DF.rename(columns={"age": 0, "fin": ("a", 1)}), {"strata": "mar", "timeline": [1, 9]}),
        (MIXED, {"strata": ["day", "band"], "formula": "city * center(age) + C(flag)"}),
        (MIXED, {"formula": "bs(dose, df=4) + poly(age, 2) + scale(`on parole`) + C(fin, Sum)"}),
        (MIXED, {"formula": "band + cr(dose, df=3, constraints='center') + np.log1p(Q('prio'))"}),
        (MIXED, {"formula": "C(city, contr.treatment('b')):dose + I((age > 25) * 2) + flag"}),
        (DF, {"formula": ". - age"}),
        (MIXED, {"formula": "(age + fin + city)**2 + I((city == 'a') * age**2 / 10**3)"}),
        (MIXED, {"formula": "np.where(city == 'a', age, 0) + I(2 * center(dose)) + C(prio > 2)"}),
    ],
)
def test_a_copy_predicts_and_reports_exactly_the_same(df, options, copy, capsys):
    fitter = HarmonicCoxFitter(penalizer=0.01, alpha=0.1, label="trial").fit(df, **options)
    loaded = copy(copy(fitter))
    for get in (
        lambda f: f.predict_survival_function(df),
        lambda f: f.summary,
        lambda f: f.unweighted_.summary,
        lambda f: f.baseline_survival_,
        lambda f: f.compute_residuals(df, "schoenfeld"),
    ):
        pd.testing.assert_frame_equal(get(loaded), get(fitter), check_exact=True)
    fitter.print_summary()
    text = capsys.readouterr().out
    loaded.print_summary()
    assert capsys.readouterr().out == text


def test_a_loaded_model_plots_and_says_what_it_lacks():
    fitter = HarmonicCoxFitter(penalizer=np.array([0.1, 0, 0])).fit(MIXED, formula="age + city")
    loaded = from_state(to_state(fitter))
    ours, theirs = (f.plot_partial_effects_on_outcome("city", ["b"]) for f in (loaded, fitter))
    np.testing.assert_array_equal(ours.lines[0].get_ydata(), theirs.lines[0].get_ydata())
    plt.close("all")
    with pytest.raises(ValueError, match="training rows"):
        _ = loaded.harmonic_weights_
    with pytest.raises(ValueError, match="not fitted"):
        to_state(HarmonicCoxFitter())


@pytest.mark.parametrize("formula", [None, "bs(dose, df=4) + age"])
def test_only_a_pickles_weights_grow_with_the_training_rows(formula):
    small, large = (
        HarmonicCoxFitter().fit(pd.concat([DF] * copies, ignore_index=True), formula=formula)
        for copies in (1, 11)
    )
    # More events fill more of the 48 periods that intervals keep.
    assert len(pickle.dumps(to_state(large))) - len(pickle.dumps(to_state(small))) < 2000
    assert len(pickle.dumps(large)) - len(pickle.dumps(small)) < 8 * 10 * len(DF) + 2000
    assert pickle.loads(pickle.dumps(large)).harmonic_weights_.equals(large.harmonic_weights_)


def test_an_unlisted_transform_fits_but_is_not_stored():
    fitter = HarmonicCoxFitter().fit(DF, formula="{age.clip(20, 30)}")
    with pytest.raises(ValueError, match=r"age.clip\(20, 30\)' cannot be saved"):
        to_state(fitter)


@pytest.mark.parametrize(
    "text",
    [
        "I(open('made', 'w'))",
        "np.save('made', age)",
        "{age.to_csv('made')}",
        "I([open('made', 'w') for _ in age])",
        "{open('made', 'w').close()} ~ .",
        """center(age, "it's")""",
    ],
)
def test_an_edited_formula_is_refused_before_any_of_it_runs(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    header, arrays = to_state(HarmonicCoxFitter().fit(DF, formula="age"))
    state = header.replace('"text": "age"', f'"text": {json.dumps(text)}'), arrays
    with pytest.raises(ValueError, match=r"cannot be saved or loaded|only covariates"):
        from_state(state)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "text",
    [
        "bs(age, df=1000000000)",
        "bs(age, df=10**9)",
        "bs(age, None, None, 100000)",
        "cr(age, df=prio)",
        "poly(age, 10**8)",
        "I(9**9**9)",
        "I(abs(9) ** I(9) ** abs(9) * age)",
        "I(1 << 10**12)",
        "I('a' * 10**12)",
        "I([0] * 10**12)",
        "I(np.where(age, city, 'a') * 10**12)",
        "np.maximum([[1], [1]], [1, 1])",
        "(age + prio + city)**30",
        "age**1000000000",
        "*".join(f"I(age + {i})" for i in range(40)),
        ":".join(f"C(city, levels=['a', 'b', '{i}'])" for i in range(40)),
        ":".join(f"poly(age + {i}, 9)" for i in range(12)),
    ],
)
def test_an_edited_formula_cannot_make_loading_costly(text):
    header, arrays = to_state(HarmonicCoxFitter().fit(MIXED, formula="age + prio + city"))
    state = header.replace('"text": "age + prio + city"', f'"text": {json.dumps(text)}'), arrays
    with pytest.raises(ValueError, match="cannot be saved or loaded"):
        from_state(state)


@pytest.mark.parametrize("field", ["names", "knots", "city", "stratum_labels"])
def test_stored_sizes_are_checked_against_the_arrays(field):
    header, arrays = to_state(HarmonicCoxFitter().fit(MIXED, formula="bs(age, df=4) + city"))
    assert f'"{field}": [' in header
    padding = "".join(f"{i}, " for i in range(30_000))
    with pytest.raises(ValueError, match=r"cannot be saved or loaded|differ in"):
        from_state((header.replace(f'"{field}": [', f'"{field}": [{padding}'), arrays))


def test_labels_keep_their_types():
    day = pd.Timestamp("2020-03-01 12:00:00.000000001")
    labels = ["1", 1, 1.0, True, None, np.inf, ("a", (2,)), day, day.tz_localize("Europe/Oslo")]
    labels += [pd.Interval(0, 1.5, "left"), pd.Timedelta(1, "ns") * 10**14, pd.Period("2020Q1")]
    labels += [datetime.date(2020, 1, 2), pd.NaT, np.nan]
    back = decode(json.loads(json.dumps(encode(labels, {}), allow_nan=False)), {})
    assert list(map(repr, back)) == list(map(repr, labels))
    assert encode([np.int8(1), np.str_("a"), np.float32(0.5)], {}) == [1, "a", 0.5]
    with pytest.raises(TypeError, match="cannot be saved"):
        encode([object()], {})
    with pytest.raises(KeyError, match="module"):
        decode([{"module": "os"}], {})
