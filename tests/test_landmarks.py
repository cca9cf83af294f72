"""Forecasts from covariates that change."""

import os
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
import simulate
from adapters import ADAPTERS, outcome_frame
from lifelines import KaplanMeierFitter
from sklearn.model_selection import GroupKFold

from pycox_dha import DHASurvivalAnalysis, ExtrapolationWarning, HarmonicCoxFitter, landmark_table

ROWS = pd.DataFrame(
    [
        ("ann", 0, 2, 0, 1.0),
        ("ann", 2, 3, 0, 2.0),
        ("ann", 3, 9, 2, 3.0),
        ("bob", 1, 2, 1, 4.0),  # enters late, and has an event that recurs
        ("bob", 2, 7, 1, 5.0),
        ("cy", 0, 3, 0, 6.0),  # is not seen from 3 to 4
        ("cy", 4, 6, 1, 7.0),
    ],
    columns=["id", "entry", "duration", "event", "lab"],
)


def stack(rows, *args, **options):
    X, y, ids = landmark_table(
        rows[["lab"]], rows[["entry", "duration", "event"]], rows["id"], *args, **options
    )
    return sorted(pd.concat([ids, X, y], axis=1).itertuples(index=False, name=None))


@pytest.mark.parametrize("rows", [ROWS, ROWS[::-1], pl.from_pandas(ROWS)])
def test_each_row_has_what_was_known_and_what_followed(rows):
    assert stack(rows, [4, 0, 2], window=5) == [
        ("ann", 1, 0, 5, 0),
        ("ann", 2, 2, 5, 0),
        ("ann", 3, 4, 5, 2),
        ("bob", 5, 2, 5, 1),
        ("bob", 5, 4, 3, 1),
        ("cy", 6, 0, 3, 0),
        ("cy", 6, 2, 1, 0),
        ("cy", 7, 4, 2, 1),
    ]


def test_by_default_every_visit_is_a_landmark():
    assert [row[2:] for row in stack(ROWS)[:4]] == [(0, 9, 2), (2, 7, 2), (3, 6, 2), (1, 1, 1)]


@pytest.mark.parametrize(
    ("rows", "options", "message"),
    [
        (ROWS, {"landmarks": [0, 365]}, "Nobody is at risk after landmark 365"),
        (ROWS, {"window": 0}, "window"),
        (ROWS.assign(entry=0), {}, "needs each row's 'entry'"),
        (ROWS.assign(id="all"), {}, "overlapping"),
    ],
)
def test_what_is_unclear_is_refused(rows, options, message):
    with pytest.raises(ValueError, match=message):
        stack(rows, **options)


def worsening(n, seed):
    """A lab that rises by about 0.3 a year, and is measured about that often."""
    rng = np.random.default_rng(seed)
    labs = rng.normal(size=(n, 1)) + rng.normal(0.3, 0.3, (n, 10)).cumsum(axis=1)
    stops = rng.uniform(0.8, 1.2, (n, 10)).cumsum(axis=1)
    starts = np.c_[np.zeros(n), stops[:, :-1]]
    times = starts + rng.exponential(30 * np.exp(-labs))
    events = times < stops
    seen = events.cumsum(axis=1) - events == 0
    y = outcome_frame(np.minimum(times, stops)[seen], events[seen], starts[seen])
    return pd.DataFrame({"lab": labs[seen]}), y, np.nonzero(seen)[0]


def test_a_landmark_model_forecasts_where_frozen_covariates_do_not():
    X, y, ids = worsening(3000, 0)
    observed = y.query("duration <= 5")["event"].sum() / 3000
    first, frozen = X[y["entry"] == 0], DHASurvivalAnalysis(layers="additive").fit(X, y, groups=ids)
    with pytest.warns(ExtrapolationWarning, match="landmark_table"):
        assert frozen.predict_risk(first, 5).mean() < observed - 0.08
    X, y, ids = landmark_table(X, y, ids, [0, 2, 4], window=5)
    model = DHASurvivalAnalysis(layers="additive").fit(X, y, groups=ids)
    assert model.predict_risk(first.assign(landmark=0), 5).mean() == pytest.approx(
        observed, abs=0.015
    )


@pytest.mark.parametrize("kind", [kind for kind in ADAPTERS if kind.is_dha or not kind.has_net])
def test_every_start_stop_model_warns_far_ahead_and_only_there(kind):
    X, y, _ = worsening(300, 1)
    model = kind(1).fit(X, y["duration"], y["event"], y["entry"]).model
    model.predict_risk(X[:2], 1, conditional_after=4)
    model.predict_risk(X[:2], 5, entry=[0, 2], groups=["a", "a"])
    with pytest.warns(ExtrapolationWarning, match="landmark_table"):
        model.predict_risk(X[:2], 5)


def test_constant_covariates_and_late_entry_do_not_warn():
    x, (stops, events, entry), ids = simulate.recurrent(300, 0)
    model = DHASurvivalAnalysis(layers="additive").fit(x, (stops, events, entry), groups=ids)
    assert model.predict_expected_events(x[:1], 4).shape == (1, 1, 1)
    x, (stops, events, entry) = simulate.delayed(2000, 0)
    df = pd.DataFrame(x).assign(duration=np.ceil(stops), event=events, entry=np.floor(entry))
    assert len(HarmonicCoxFitter().fit(df, entry_col="entry").predict_risk(df, 12)) == 2000


def test_forecasts_on_pbcseq_are_inside_the_observed_intervals():
    if not (path := Path(os.environ.get("R_SURVIVAL_DATA_DIR", "")) / "pbcseq.csv").exists():
        pytest.skip("needs pbcseq.csv in R_SURVIVAL_DATA_DIR")
    visits = pd.read_csv(path).sort_values(["id", "day"])
    following = visits.groupby("id")["day"].shift(-1)
    died = following.isna() & (visits["status"] == 2)
    y = outcome_frame(following.fillna(visits["futime"]) / 365.25, died, visits["day"] / 365.25)
    X = visits[["age", "sex", "edema", "bili", "albumin", "protime", "ast", "stage"]]
    X, y, ids = landmark_table(X.reset_index(drop=True), y, visits["id"].to_numpy(), [0, 2, 4], 5)
    risk = np.empty(len(X))
    for train, test in GroupKFold(5).split(X, groups=ids):
        model = DHASurvivalAnalysis(random_state=0)
        model.fit(X.iloc[train], y.iloc[train], groups=ids.iloc[train])
        risk[test] = model.predict_risk(X.iloc[test], 5)
    for landmark, rows in X.groupby("landmark").indices.items():
        limits = KaplanMeierFitter().fit(*y.iloc[rows].T.to_numpy()).confidence_interval_.iloc[-1]
        print(landmark, risk[rows].mean(), 1 - limits.to_numpy())
        assert limits.min() < 1 - risk[rows].mean() < limits.max()
