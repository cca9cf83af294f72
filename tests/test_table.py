import datetime
import decimal

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from sklearn.impute import SimpleImputer
from sklearn.model_selection import KFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from pycox_dha._data import table as _table
from pycox_dha._data.table import TableEncoder

N = 60
X = pd.DataFrame(
    {
        "age": np.where(np.arange(N) % 7, np.arange(N) ** 1.5, np.nan),
        "stage": np.resize(["I", "II", "III", None], N),
        "grade": pd.Categorical(np.resize([3, 1, 2], N), [3, 2, 1, 9]),
    }
)
ENCODER = TableEncoder(drop_first=False).fit(X)


def test_numbers_are_scikit_learns_and_gaps_are_flagged():
    expected = make_pipeline(SimpleImputer(strategy="median"), StandardScaler()).fit_transform(
        X[["age"]]
    )
    table = pd.DataFrame(ENCODER.transform(X), columns=ENCODER.get_feature_names_out())
    np.testing.assert_allclose(table[["age"]] - table.age.mean(), expected)
    for name, rows in {
        "age (missing)": X.age.isna(),
        "stage=II": X.stage == "II",
        "stage=(missing)": X.stage.isna(),
        "grade=3": X.grade == 3,
    }.items():
        np.testing.assert_allclose(table[name], rows - rows.mean())
    assert table.shape[1] == 2 + 4 + 3


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.astype({"age": "Float64", "stage": "string"}),
        lambda x: x.astype({"age": object, "stage": "category"}),
        lambda x: x.assign(grade=x.grade.astype(str)),
        lambda x: x.assign(age=pd.to_timedelta(x.age, "h")),
        lambda x: x.convert_dtypes(dtype_backend="pyarrow"),
    ],
)
def test_other_dtypes_encode_the_same(change):
    np.testing.assert_allclose(
        TableEncoder(False).fit(change(X)).transform(change(X)), ENCODER.transform(X), atol=1e-9
    )


def test_a_category_is_recognised_whatever_its_type_in_new_rows():
    for grade in (X.grade.astype(float), X.grade.astype(int), X.grade.astype(str)):
        np.testing.assert_allclose(ENCODER.transform(X.assign(grade=grade)), ENCODER.transform(X))


def test_new_rows_reuse_the_training_encoding():
    np.testing.assert_allclose(ENCODER.transform(X[5:6]), ENCODER.transform(X)[5:6])
    with pytest.warns(UserWarning, match="'stage'|'grade'"):
        row = ENCODER.transform(pd.DataFrame({"grade": [None], "stage": ["IV"], "age": [None]}))[0]
    np.testing.assert_allclose(row[2:], 0, atol=1e-12)  # an unseen level reads as the average
    assert row[1] == pytest.approx(1 - X.age.isna().mean())


def test_rare_levels_share_a_column():
    x = pd.DataFrame({"town": ["a"] * 30 + ["b"] * 25 + list("cdeff")})
    assert list(TableEncoder(False).fit(x).get_feature_names_out()) == [
        "town=a",
        "town=b",
        "town=(rare)",
    ]


def test_columns_that_say_nothing_encode_as_zero():
    x = pd.DataFrame({"same": [0.1] * N, "empty": np.nan, "none": None, "one": "a"})
    later = x.assign(same=9, empty=4, none=2, one="b")
    np.testing.assert_allclose(TableEncoder().fit(x).transform(later), 0, atol=1e-12)


def test_a_long_table_is_encoded_in_blocks(monkeypatch):
    expected = ENCODER.transform(X)
    monkeypatch.setattr(_table, "_BLOCK_VALUES", 20)
    np.testing.assert_allclose(ENCODER.transform(X), expected)


DATES = pd.date_range("2020-01-01", periods=6).repeat(10)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (DATES, "dates"),
        (DATES.tz_localize("UTC"), "dates"),
        (DATES.to_period("D"), "dates"),
        (pd.Categorical(DATES), "dates"),
        ([datetime.date(2020, 1, 1)] * N, "dates"),
        *[
            (DATES.strftime(form), "dates")
            for form in (
                "%Y-%m-%d",
                "%d/%m/%Y",
                "%d%b%Y",
                "%d %B %Y",
                "%b %d, %Y",
                "%Y-%m-%dT%H:%M",
            )
        ],
        ([f"P{i}" for i in range(N)], "an id"),
        (pd.Categorical([f"P{i}" for i in range(N)]), "an id"),
        ([f"{i % 25}.5" for i in range(N - 1)] + ["n/a"], "numbers as text, such as 'n/a'"),
        ([[1]] * N, "lists"),
        ([np.inf] * N, "infinite"),
    ],
)
def test_a_misleading_column_is_named(column, message):
    with pytest.raises((TypeError, ValueError), match=f"'odd'.*{message}"):
        TableEncoder().fit(X.assign(odd=column))


def test_text_in_a_column_that_held_numbers_is_named():
    with pytest.raises(TypeError, match="'age' must hold numbers"):
        ENCODER.transform(X.assign(age="old"))


KINDS = [pl.DataFrame, pa.table, pa.record_batch]
COLUMNS = {
    "count": [1, None, 3, 8] * 15,
    "price": [decimal.Decimal("1.25"), None, decimal.Decimal("9.5")] * 20,
    "flag": [True, False, None] * 20,
    "sure": [True, False] * 30,
    "plan": ["a", "b", None, "c", "a"] * 12,
    "wait": [datetime.timedelta(hours=5), None, datetime.timedelta(days=2)] * 20,
    "nothing": [None] * 60,
}


@pytest.mark.parametrize("kind", KINDS)
def test_other_tables_encode_as_pandas_does_and_are_matched_by_name(kind):
    expected = TableEncoder().fit(pd.DataFrame(COLUMNS))
    encoder, matrix = TableEncoder().fit(kind(COLUMNS)), expected.transform(pd.DataFrame(COLUMNS))
    assert list(encoder.get_feature_names_out()) == list(expected.get_feature_names_out())
    shuffled = dict(reversed(COLUMNS.items())) | {"extra": list(range(60))}
    for fitted, rows in [(encoder, kind), (expected, kind), (encoder, pd.DataFrame)]:
        np.testing.assert_allclose(fitted.transform(rows(shuffled)), matrix)
    with pytest.raises(ValueError, match=r"'price'.* is missing"):
        encoder.transform(kind({"count": [1]}))
    for odd, message in [
        (datetime.date(2020, 1, 1), "dates"),
        (datetime.datetime(2020, 1, 1), "dates"),
        ([1], "lists"),
        (np.inf, "infinite"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"'odd'.*{message}"):
            TableEncoder().fit(kind(COLUMNS | {"odd": [odd] * 60}))


def test_other_tables_categories_are_levels():
    plan = {"plan": COLUMNS["plan"]}
    expected = TableEncoder().fit(pd.DataFrame(plan)).transform(pd.DataFrame(plan))
    for rows in (
        pl.DataFrame(plan, {"plan": pl.Categorical}),
        pl.DataFrame(plan, {"plan": pl.Enum(["z", "c", "b", "a"])}),
        pa.table({"plan": pa.array(plan["plan"]).dictionary_encode()}),
    ):
        np.testing.assert_allclose(TableEncoder().fit(rows).transform(rows), expected)
    with pytest.raises(TypeError, match="collect"):
        TableEncoder().fit(pl.LazyFrame(plan))


def customers(n, seed=0):
    """A complete number and text, some gaps in two more, and a long tail of towns."""
    rng = np.random.default_rng(seed)
    return pd.DataFrame(
        {
            "spend": rng.normal(size=n),
            "plan": rng.choice(["basic", "pro", "team"], n, p=[0.6, 0.3, 0.1]),
            "lab": np.where(rng.random(n) < 0.03, np.nan, rng.normal(size=n)),
            "smokes": rng.choice(["yes", "no", None], n, p=[0.3, 0.6, 0.1]),
            "town": [f"t{i}" for i in rng.zipf(1.6, n)],
        }
    )


@pytest.mark.parametrize("older_file", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.replace("yes", "Yes"), "'smokes' holds 'Yes' in"),
        (lambda x: x.replace("team", "team "), "'plan' holds 'team ' in"),
        (lambda x: x.replace("team", "business"), "'plan' holds 'business' in"),
        (lambda x: x.replace("team", "business").astype({"plan": "category"}), "'business'"),
        (lambda x: x.replace("t3", "Leeds"), "'town' holds 'Leeds'"),
        (lambda x: x[:1].assign(plan="gold"), "'plan' holds none of its training levels"),
        (lambda x: x.assign(spend=np.nan), "'spend' is empty in 400 of 400 rows, but in none"),
        (lambda x: x.assign(spend=x.spend[:20]), "'spend' is empty in 380 of 400"),
        (lambda x: x.assign(plan=None), "'plan' is empty"),
        (lambda x: x.assign(plan=np.nan), "'plan' is empty"),
        (lambda x: x.assign(plan=""), "'plan' holds none"),
        (lambda x: x.assign(lab=None), "'lab' is empty in 400 of 400 rows, but in 4.8%"),
        (lambda x: x[:1].assign(spend=np.nan), "'spend' is empty in 1 of 1"),
    ],
)
def test_miscoded_new_rows_are_named(change, message, older_file):
    state = TableEncoder().fit(customers(600))._state()
    if older_file:
        del state["n_rows_"]
        for column in state["levels_"]:
            del column["n_alone"], column["gap_share"]
    with pytest.warns(UserWarning, match="Column") as caught:
        TableEncoder._from_state(state).transform(change(customers(600)[:400]))
    assert [warning.filename for warning in caught] == [__file__]
    assert message in str(caught[0].message)


@pytest.mark.parametrize("n", [60, 300, 3000])
def test_sound_rows_with_rare_levels_and_gaps_get_no_warning(n):
    rows = customers(n)
    for train, test in KFold(5, shuffle=True, random_state=0).split(rows):
        encoder = TableEncoder().fit(rows.iloc[train])
        encoder.transform(rows.iloc[test])
    encoder.transform(customers(20_000, seed=1))
    encoder.transform(rows[:1].assign(smokes=None))


@pytest.mark.parametrize("factor", [1000, -1])
def test_a_number_in_another_unit_is_named(factor):
    rows = customers(600).assign(age=np.arange(600) % 60 + 20)
    encoder = TableEncoder(dtype="float32").fit(rows)
    with pytest.warns(UserWarning, match="'age' lies outside its training range, 20 to 79"):
        encoder.transform(rows.assign(age=rows["age"] * factor))
    for end in (20, 79):
        encoder.transform(rows.assign(age=end))


def test_a_column_that_had_some_gaps_is_named_when_it_is_all_gaps():
    with pytest.warns(UserWarning, match="'smokes' is empty in 50 of 50"):
        TableEncoder().fit(customers(600)).transform(customers(50).assign(smokes=None))
