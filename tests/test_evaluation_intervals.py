"""Influence functions, intervals and differences, against R, dcurves and finite differences."""

import numpy as np
import pandas as pd
import pytest
from test_evaluation_outcomes import Known, draw

from pycox_dha._scoring._forecast import Forecast
from pycox_dha._scoring._metrics import METRICS
from pycox_dha._scoring._plan import make_plan
from pycox_dha._scoring._validation import Validation, prepare
from pycox_dha.evaluation import calibration, net_benefit, score

I = np.arange(1, 201)  # noqa: E741
DURATIONS, CAUSES = 1 + I * 7 % 11 // 2, I % 7 % 3
A = np.outer((I * 13 % 17 + 14 - 2 * DURATIONS) / 100, [1, 2, 3])
B = np.outer((I * 5 % 13 + 9 - DURATIONS) / 100, [1, 2, 3])
# The Brier score, AUC and IPA of a; the errors of the first two; and those of their differences.
ONE_CAUSE = (
    [0.095550655488, 0.194560833149, 0.236670731058, 0.757953340403, 0.768773169023,
     0.791891513349, 0.061157892530, 0.146377568448, -0.082134698235],
    [0.01413, 0.01399, 0.01598, 0.04813, 0.03722, 0.05375],
    [0.003653, 0.01011, 0.01893, 0.07667, 0.05574, 0.0838],
)  # fmt: skip
SECOND_CAUSE = (
    [0.062350655488, 0.146987499176, 0.227261297117, 0.746597150147, 0.692387173561,
     0.624733001154, -0.105508076025, -0.020726465147, -0.011699110683],
    [0.01051, 0.01137, 0.01518, 0.06956, 0.04769, 0.05158],
    [0.002669, 0.008455, 0.01801, 0.103, 0.07009, 0.07178],
)  # fmt: skip


@pytest.mark.parametrize(("cause", "expected"), [(1, ONE_CAUSE), (2, SECOND_CAUSE)])
def test_scores_and_errors_are_rs(cause, expected):
    """The numbers are from riskRegression 2022.11.28, with d, a and b as above.

    Score(list(a = a, b = b), Hist(time, cause > 0) ~ 1, d, times = c(1, 3, 5), summary = "ipa")
    and the same with Hist(time, cause) and cause = 2. There, R's error of the difference in AUC at
    time 1 is 0.118, on 12 tied cases. The deviation of 3,000 resamples, 0.103, takes its place.
    """
    rows = Validation(None, (DURATIONS, CAUSES if cause == 2 else CAUSES > 0), censoring="km")
    a, b = (
        [
            METRICS[metric].compute(rows.sample(time, cause), risk[:, i])
            for metric in ("brier", "auc", "ipa")
            for i, time in enumerate([1, 3, 5])
        ]
        for risk in (A, B)
    )
    values, errors, paired = expected
    np.testing.assert_allclose([each.value for each in a], values, rtol=1e-9)
    np.testing.assert_allclose([np.linalg.norm(x.influence) for x in a[:6]], errors, rtol=0.1)
    gaps = [np.linalg.norm(x.influence - y.influence) for x, y in zip(a, b, strict=True)]
    np.testing.assert_allclose(gaps[:6], paired, rtol=0.1)


def test_net_benefit_is_that_of_dcurves():
    """dcurves 1.1.7: dca(d, "event", ["a"], thresholds, time=3, time_to_outcome_col="time")."""
    table = net_benefit(
        1 - A[:, 1], None, (DURATIONS, CAUSES > 0), 3, thresholds=[0.105, 0.305, 0.405]
    )
    np.testing.assert_allclose(table["net_benefit"], [0.2821601490, 0.1346621333, 0.0931070890])
    np.testing.assert_allclose(table["treat_all"], [0.2753287635, 0.0667902782, -0.0900516919])
    assert list(table["n"]) == [np.sum(A[:, 1] >= q) for q in table["threshold"]]


@pytest.mark.parametrize(("n_causes", "entry"), [(1, False), (2, False), (1, True), (2, True)])
def test_every_influence_is_the_derivative_by_the_log_of_a_rows_weight(n_causes, entry):
    X, y, _ = draw(700, n_causes, entry=entry, slope=1)
    y["weights"] = np.random.default_rng(0).uniform(0.5, 2, len(y))
    rows, sources = prepare(Known(n_causes, "b"), X, y, None, censoring=["a", "b"])
    assert "additive" in rows.note
    plan = make_plan(rows.outcome, [rows.outcome], None, [3], None, n_causes, None)
    forecast = Forecast(sources[None], plan, rows.outcome, rows.given)
    direction = np.random.default_rng(1).normal(size=len(y))
    up, down = (forecast.scores(rows.repeated(np.exp(h * direction))) for h in (1e-7, -1e-7))
    for (key, _, estimate), above, below in zip(
        forecast.scores(rows.sample), up, down, strict=True
    ):
        slope = (above[2].value - below[2].value) / 2e-7
        assert estimate.influence @ direction == pytest.approx(slope, rel=1e-3, abs=1e-5), key


def test_a_dict_gives_paired_differences_that_the_bootstrap_confirms():
    X, y, _ = draw(500)
    models, options = {"rival": Known(1, "b"), "true": Known()}, {"times": 3, "reference": "true"}
    options["metrics"] = ["brier", "auc", "uno_c"]
    table, drawn = (score(models, X, y, n_bootstrap=n, **options) for n in (0, 300))
    rival, true = table[:3], table[3:]
    assert list(rival["model"]) == ["rival"] * 3
    np.testing.assert_allclose(rival["difference"], rival["value"] - true["value"].to_numpy())
    assert true["difference"].isna().all()
    assert (rival["p_value"] < 0.01).all()
    for low, high in (("lower", "upper"), ("difference_lower", "difference_upper")):
        np.testing.assert_allclose(table[high] - table[low], drawn[high] - drawn[low], rtol=0.2)
    alone = score(Known(), X, y, times=3, metrics=options["metrics"])
    pd.testing.assert_frame_equal(alone, true[list(alone)].reset_index(drop=True))


def test_copies_and_a_subjects_rows_count_once_in_an_interval():
    X, y, _ = draw(300)
    rows, limits = np.arange(300).repeat(4), ["value", "lower", "upper"]
    once = score(Known(), X, y, times=3)[limits]
    pd.testing.assert_frame_equal(score(Known(), X.iloc[rows], y.iloc[rows], times=3)[limits], once)
    visits = X.iloc[rows].assign(noise=np.random.default_rng(0).normal(size=1200))
    grouped = calibration(Known(), visits, y.iloc[rows], 3, groups=rows)
    np.testing.assert_allclose(grouped["upper"], calibration(Known(), X, y, 3)["upper"])


@pytest.mark.parametrize("n_bootstrap", [0, 20])
def test_one_row_at_risk_gives_no_interval(n_bootstrap):
    X, y, _ = draw(300)
    time = np.sort(y["duration"])[-2] + 1e-9
    metrics = ["auc", "brier", "ipa", "observed_expected"]
    table = score(Known(), X, y, times=time, metrics=metrics, n_bootstrap=n_bootstrap)
    assert table["value"].notna().all()
    assert table[["lower", "upper"]].isna().all(axis=None)
    assert (
        table[["n", "events", "at_risk"]].values.tolist()
        == [[300, y["event"].sum() - y["event"][y["duration"].idxmax()], 1]] * 4
    )


def test_calibration_scores_measure_a_known_distortion():
    X, y, _ = draw(30_000, slope=0.7)
    true = Known().predict_survival_function(X, [3])[:, 0]
    overfitted, high = np.exp(-(np.log(true) ** 2)), true**1.5
    models = {"true": true, "overfitted": overfitted, "high": high}
    table = score(models, X, y, times=3).set_index(["model", "metric"])
    expected = {
        ("true", "observed_expected"): 1,
        ("true", "calibration_slope"): 1,
        ("true", "ici"): 0,
        ("overfitted", "calibration_slope"): 0.5,
        ("overfitted", "ici"): np.abs(true - overfitted).mean(),
        ("high", "observed_expected"): (1 - true).mean() / (1 - high).mean(),
    }
    for key, value in expected.items():
        lower, upper = table.loc[key, ["lower", "upper"]]
        assert lower <= value <= upper < lower + 0.08, key
    curve = calibration(high, X, y, 3, smooth=True)
    truth = 1 - (1 - curve["predicted"]) ** (1 / 1.5)
    np.testing.assert_allclose(curve["observed"], truth, atol=0.02)
    assert truth.between(curve["lower"], curve["upper"]).mean() > 0.8
    assert (curve["n"].sum(), curve["events"].sum()) == (30_000, table["events"].iloc[0])


def test_a_constant_risk_has_no_slope_and_a_curve_of_one_point():
    _, y, _ = draw(300)
    table = score(np.full(300, 0.6), None, y, times=3).set_index("metric")["value"]
    [point] = calibration(np.full(300, 0.6), None, y, 3, smooth=True).itertuples()
    assert np.isnan(table["calibration_slope"])
    assert (table["auc"], table["uno_c"]) == pytest.approx((0.5, 0.5))
    assert table["ici"] == pytest.approx(abs(point.observed - 0.4), abs=1e-6)
    assert point.observed == pytest.approx(0.4 * table["observed_expected"], abs=1e-6)


def test_net_benefit_by_cause_under_censoring_by_risk_is_that_of_the_whole_rows():
    X, y, whole = draw(30_000, 2, slope=0.7)
    models = {"true": Known(2), "rival": Known(2, "b")}
    table = net_benefit(models, X, y, 3, thresholds=[0.1, 0.3])
    risks = Known(2).predict_cumulative_incidence(X, [3])[..., 0]
    for row in table.query("model == 'true'").itertuples():
        is_case = (whole["duration"] <= 3) & (whole["event"] == row.cause)
        gains = np.where(is_case, 1, -row.threshold / (1 - row.threshold))
        expected = np.mean(gains * (risks[:, row.cause - 1] >= row.threshold))
        assert row.net_benefit == pytest.approx(expected, abs=0.004)
    assert table.query("model == 'rival' and cause == 1")["difference_upper"].iloc[1] < 0
    with pytest.raises(ValueError, match="risks below 1"):
        net_benefit(models, X, y, 3, thresholds=[10, 20])
    with pytest.raises(ValueError, match="one horizon"):
        net_benefit(models, X, y, [1, 3])
