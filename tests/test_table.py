import datetime

import numpy as np
import pandas as pd
import pytest
from sklearn.impute import SimpleImputer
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
        TableEncoder(False).fit_transform(change(X)), ENCODER.transform(X), atol=1e-9
    )


def test_a_category_is_recognised_whatever_its_type_in_new_rows():
    for grade in (X.grade.astype(float), X.grade.astype(int), X.grade.astype(str)):
        np.testing.assert_array_equal(
            ENCODER.transform(X.assign(grade=grade)), ENCODER.transform(X)
        )


def test_new_rows_reuse_the_training_encoding():
    np.testing.assert_array_equal(ENCODER.transform(X[5:6]), ENCODER.transform(X)[5:6])
    row = ENCODER.transform(pd.DataFrame({"grade": [None], "stage": ["IV"], "age": [None]}))[0]
    assert not row[2:].any()  # an unseen level reads as the average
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
    assert not TableEncoder().fit(x).transform(later).any()


def test_a_long_table_is_encoded_in_blocks(monkeypatch):
    expected = ENCODER.transform(X)
    monkeypatch.setattr(_table, "_BLOCK_VALUES", 20)
    np.testing.assert_array_equal(ENCODER.transform(X), expected)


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
