"""polars and pyarrow tables give what pandas ones do."""

import lifelines
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import torch
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

from pycox_dha import HarmonicCoxFitter, HarmonicCoxSurvivalAnalysis, plotting
from pycox_dha._pycox import pycox
from pycox_dha.evaluation import calibration, compare, compare_risk_groups, score, summarize

RNG = np.random.default_rng(0)
X = pd.DataFrame({"a": RNG.normal(size=200), "b": RNG.normal(size=200)})
RAW = X.assign(b=X["b"].mask(X["b"] > 1.5), site=RNG.choice(["north", "south"], 200))
Y = pd.DataFrame({"duration": RNG.exponential(np.exp(-X["a"])), "event": RNG.random(200) < 0.8})
GROUPS = pd.DataFrame({"id": (np.arange(200) // 2).astype(str)})
KINDS = pl.from_pandas, pa.Table.from_pandas
QUICK = {"cv": 2, "n_repeats": 1, "verbose": False}


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


def linear_pycox(x, target):
    torch.manual_seed(0)
    model = pycox.models.CoxPH(torch.nn.Linear(x.shape[1], 1))
    model.compute_baseline_hazards(x, target)
    return model


def test_fitted_models_are_scored_calibrated_and_drawn_by_name():
    relabelled = Y.set_axis(RNG.permutation(200))  # With no labels on X, position decides.
    asked = {"times": 0.5, "n_bootstrap": 1}
    target = Y["duration"].to_numpy(), Y["event"].to_numpy()
    for model, columns in [
        (HarmonicCoxSurvivalAnalysis(gamma=1).fit(X, Y), ["b", "a"]),
        (HarmonicCoxFitter(gamma=1).fit(X.join(Y)), ["b", "a"]),
        (lifelines.CoxPHFitter().fit(X.join(Y), "duration", "event"), ["b", "a"]),
        (CoxPHSurvivalAnalysis().fit(X, Surv.from_arrays(*target[::-1])), ["a", "b"]),
        (linear_pycox(X.to_numpy("float32"), target), ["a", "b"]),
    ]:
        expected = score(model, X, Y, groups=GROUPS["id"], **asked)
        groups = calibration(model, X, Y, censoring="km")
        theirs = plotting.plot_survival(model, X[:2], conditional_after=[0.1, 0.2])
        for kind in KINDS:
            rows = kind(X[columns])
            table = score(model, rows, kind(Y), groups=kind(GROUPS)["id"], **asked)
            pd.testing.assert_frame_equal(table, expected)
            table = calibration(model, rows, relabelled, censoring="km")
            pd.testing.assert_frame_equal(table, groups)
            starts = pd.Series([0.1, 0.2], [1, 0])
            ours = plotting.plot_survival(model, rows[:2], conditional_after=starts)
            np.testing.assert_allclose(ours.lines[1].get_ydata(), theirs.lines[1].get_ydata())
    for kind in KINDS:
        plotting.plot_calibration(kind(groups))


@pytest.mark.parametrize("run", [compare, compare_risk_groups])
def test_comparisons_are_those_of_pandas(run):
    models = {
        "estimator": HarmonicCoxSurvivalAnalysis(gamma=1),
        "lifelines": lifelines.CoxPHFitter(strata="site"),
        "scikit-survival": CoxPHSurvivalAnalysis(),
        "pycox": linear_pycox,
    }
    asked = QUICK | {"times": 0.5} | ({} if run is compare else {"n_groups": 3})
    expected = run(models, RAW, Y, groups=GROUPS["id"], **asked)
    for kind in KINDS:
        table = run(models, kind(RAW), kind(Y), groups=kind(GROUPS)["id"], **asked)
        scored = ~table["metric"].str.endswith("seconds")
        pd.testing.assert_frame_equal(table[scored], expected[scored])
        pd.testing.assert_frame_equal(summarize(kind(table)), summarize(table))
        if run is compare_risk_groups:
            plotting.plot_risk_groups(kind(table))
        with pytest.raises(ValueError, match="'duration' of X equals the durations"):
            run(models, kind(RAW.join(Y)), Y, **QUICK)


def test_a_pipeline_written_for_polars_gets_polars():
    doubled = FunctionTransformer(lambda rows: rows.select(pl.col("a") * 2))
    models = {"doubled": make_pipeline(doubled, CoxPHSurvivalAnalysis())}
    table = compare(models, pl.from_pandas(RAW), Y, metrics="c_index", **QUICK)
    assert table["value"][0] > 0.65
    with pytest.raises(TypeError, match="collect"):
        compare(models, pl.from_pandas(RAW).lazy(), Y)


def test_scores_warn_of_miscoded_rows_but_not_of_one_odd_first_row():
    model = HarmonicCoxSurvivalAnalysis(gamma=1).fit(RAW, Y)
    score(model, RAW.assign(a=RAW["a"][1:]), Y)
    with pytest.warns(UserWarning, match="'site' holds 'North'"):
        score(model, RAW.replace("north", "North"), Y)
