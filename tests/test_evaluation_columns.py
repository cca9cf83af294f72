"""Tables as they come: which columns reach the weights, the subjects and the models."""

import lifelines
import numpy as np
import pandas as pd
import pytest
from sklearn.compose import ColumnTransformer
from sklearn.pipeline import make_pipeline
from test_evaluation_outcomes import QUICK, Known, assert_near, draw, seen

from pycox_dha import HarmonicCoxSurvivalAnalysis
from pycox_dha._data.outcome import as_outcome
from pycox_dha._scoring._folds import make_splits
from pycox_dha._scoring._validation import Validation
from pycox_dha.evaluation import compare, compare_risk_groups, score, summarize

SCORES = {"times": 3, "metrics": ["auc", "observed_expected"]}
N, RNG = 1500, np.random.default_rng(1)
X, _, WHOLE = draw(N)
SURVIVAL = Known().predict_survival_function(X, [3])
ENDS = RNG.uniform(0.1, 8, N)
Y = seen(WHOLE, ENDS)
OTHER = np.minimum(WHOLE["duration"] + RNG.exponential(2, N), ENDS)
LATER = {
    "other endpoint": OTHER,
    "its bands": pd.cut(OTHER, [0, 2, 4, 9]),
    "bands": pd.cut(Y["duration"], [0, 2, 9]),
    "visits": RNG.poisson(0.3 * Y["duration"]),
}
COX = HarmonicCoxSurvivalAnalysis(gamma=1)
# The riskier enrol later, by whole months.
MONTHS = np.ceil(12 * (3.2 - X["a"].clip(-2.5, 2.5))).astype(int)
START = pd.Series(pd.Period("2024-01", "M") - MONTHS.to_numpy()).dt.to_timestamp()
ENROLLED = seen(WHOLE, MONTHS / 12)


def picking(*columns):
    return make_pipeline(ColumnTransformer([("kept", "passthrough", list(columns))]), COX)


@pytest.mark.parametrize("name", LATER)
@pytest.mark.parametrize("kind", ["array", "formula", "pipeline", "unknown"])
def test_a_column_recorded_after_the_start_stays_out_of_the_weights(name, kind):
    rows = X.join(Y).assign(later=LATER[name])
    model = {
        "array": lambda: SURVIVAL,
        "formula": lambda: lifelines.CoxPHFitter().fit(rows[:200], *Y, formula="a"),
        "pipeline": lambda: picking("a").fit(rows, Y),
        "unknown": Known,
    }[kind]()
    with pytest.warns(UserWarning, match="leave out 'later'"):
        table = score(model, rows, Y, **SCORES)
    assert_near(table, score(model, rows, Y, censoring="km", **SCORES), 1e-12)
    assert "'later'" in table.attrs["censoring"].partition("Left out")[2]


def test_a_column_that_no_model_reads_can_be_named():
    X, y, _ = draw(N, slope=0.7)
    rival = Known(column="c")
    with pytest.warns(UserWarning, match="leave out 'a'.*censoring="):
        score(rival, X, y, **SCORES)
    together = score({"rival": rival, "true": Known()}, X, y, **SCORES)
    assert_near(score(rival, X, y, censoring=["a"], **SCORES), together[:2], 1e-12)
    with pytest.raises(ValueError, match="'z' is missing"):
        score(rival, X, y, censoring=["z"], **SCORES)


@pytest.mark.parametrize("form", ["%Y-%m-%d", "%m/%d/%Y", "%d.%m.%y", "%Y-%m", "%b %Y", "M", "end"])
def test_a_model_that_ignores_enrolment_gets_weights_that_allow_for_it(form):
    day = START + np.timedelta64(19, "D")
    columns = {"start": day.dt.to_period("M") if form == "M" else day.dt.strftime(form)}
    if form == "end":
        columns = {"start": day, "end": day + pd.to_timedelta(ENROLLED["duration"] * 365, "D")}
    model, followed = Known(column="c"), MONTHS >= 36
    table = score(model, X[["c"]].assign(**columns), ENROLLED, **SCORES)
    assert_near(table, score(model, X[followed], WHOLE[followed], **SCORES), 0.002)
    assert set(table["excluded"]) == {np.sum(~followed)}


def test_day_and_month_are_not_guessed():
    start = START + pd.to_timedelta(np.arange(N) % 12, "D")
    rows = X[["c"]].assign(start=start.dt.strftime("%m/%d/%Y"))
    with pytest.warns(UserWarning, match="'start', in whose dates the day cannot be told"):
        assert score(SURVIVAL, rows, ENROLLED, **SCORES).attrs["censoring"] == "Kaplan-Meier"


def test_a_smooth_tail_of_dropout_is_no_edge():
    rng = np.random.default_rng(5)
    for _ in range(6):
        x = rng.normal(size=(3000, 1))
        lived, left = (rng.exponential(np.exp(-0.8 * x[:, 0]) / rate) for rate in (0.15, 0.2))
        assert Validation(x, (np.minimum(lived, left), lived <= left)).weights_at(3)[1].all()


@pytest.mark.parametrize("extra", ["outcome", "days", "charges"])
def test_the_duration_is_not_taken_for_an_id(extra):
    y = Y.assign(duration=np.ceil(Y["duration"] * 12))
    rows = X.assign(
        **{
            "outcome": y,
            "days": {"days": np.ceil(Y["duration"] * 120)},
            "charges": {"charges": y["duration"] * (10 + np.pi * (np.arange(N) % 3))},
        }[extra]
    )
    assert Validation(rows, y).units.max() + 1 == N
    np.testing.assert_array_equal(
        *(make_splits(table, as_outcome(y), None, 2, 1, 0)[0][0] for table in (rows, X))
    )


def test_start_stop_rows_have_the_same_subjects_with_their_outcome_in_x():
    periods = np.ceil(Y["duration"]).astype(int)
    rows, last = X.loc[X.index.repeat(periods)], Y.loc[X.index.repeat(periods)]
    entry = rows.groupby(level=0).cumcount()
    y = seen(last, entry + 1).assign(entry=entry)
    np.testing.assert_array_equal(Validation(rows.assign(**y), y).units, Validation(rows, y).units)


def test_in_a_comparison_dates_serve_the_weights_alone():
    rows, models = X[["c"]].assign(start=START), {"a": COX, "b": lifelines.CoxPHFitter()}
    folds = compare(models, rows, ENROLLED, times=3, metrics="auc", **QUICK)
    known = compare(
        models, X[["c"]], ENROLLED, times=3, metrics="auc", censoring=MONTHS / 12, **QUICK
    )
    assert_near(*(table.query("metric == 'auc'") for table in (folds, known)), 0.002)
    by_risk = compare_risk_groups({"a": COX}, rows, ENROLLED, times=3, n_groups=2, **QUICK)
    assert "no dates: 'start'" in by_risk.attrs["censoring"]


def test_a_comparison_warns_of_a_leak_that_a_model_is_given():
    rows = X.assign(charges=Y["duration"] * np.linspace(40, 60, N))
    with pytest.warns(UserWarning, match="models are given 'charges'"):
        compare({"a": COX}, rows, Y, **SCORES, **QUICK)
    folds = compare({"a": picking("a")}, rows, Y, **SCORES, **QUICK)
    assert folds.query("metric == 'auc'")["value"].max() < 0.85


def test_a_summarys_limits_are_possible_values():
    folds = pd.DataFrame({"model": "a", "fold": range(3), "value": [0.999, 0.99, 0.9999]})
    [row] = summarize(folds.assign(metric="auc", n_train=2, n_test=1)).itertuples()
    assert 0 < row.lower < 0.99 < row.mean < row.upper < 1


def test_rows_that_happen_to_have_no_second_cause_are_scored():
    X, y, _ = draw(N, 2)
    X, y = X[y["event"] < 2], y[y["event"] < 2]
    table = score(Known(2), X[:30], y[:30], times=1, metrics="observed_expected")
    assert list(table["cause"]) == [1, 2]
    assert table["value"][0] > table["value"][1] == 0
    with pytest.warns(UserWarning, match="If 1 stands for any event"):
        score(Known(2), X, y, censoring="km")
    with pytest.raises(ValueError, match="only 0 and 1"):
        score(Known(2), X, y.astype({"event": bool}))
