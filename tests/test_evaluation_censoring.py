"""Censoring weights, against R and against the same rows with no censoring."""

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator

from pycox_dha import EvalSurv
from pycox_dha.evaluation import compare, compare_risk_groups, score

WEIGHTED = ["uno_c", "brier", "auc", "integrated_brier"]


class Truth(BaseEstimator):
    def fit(self, X, y):
        return self

    def predict_survival_function(self, X, times):
        return np.exp(-np.outer(X["rate"], times))


def yearly(n, seed=0):
    """Return covariates, the year of each event, and the last year in which it would be seen."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame({"rate": 0.25 * np.exp(0.7 * rng.normal(size=n))})
    return X, np.ceil(rng.exponential(1 / X["rate"])), rng.integers(1, 6, n)


def seen(lived, exits):
    return np.minimum(lived, exits), lived <= exits


def test_tied_rows_get_rs_scores():
    """The numbers are from riskRegression 2026.3.11 and survival 3.8.12.

    i <- 1:200
    d <- data.frame(time = 1 + (i * 7) %% 11 %/% 2, cause = (i %% 7) %% 3)
    risk <- outer(((i * 13) %% 17 + 14 - 2 * d$time) / 100, 1:3)
    Score(list(risk), Hist(time, cause > 0) ~ 1, d, times = c(1, 3, 5))
    Score(list(risk), Hist(time, cause) ~ 1, d, times = c(1, 3, 5), cause = k)
    concordance(Surv(time, cause > 0) ~ risk[, 1], d, reverse = TRUE, timewt = "n/G2", ymax = t)
    """
    i, times = np.arange(1, 201), [1, 3, 5]
    durations, causes = 1 + i * 7 % 11 // 2, i % 7 % 3
    risk = np.outer((i * 13 % 17 + 14 - 2 * durations) / 100, [1, 2, 3])
    uno_c = [0.740604274134, 0.703133090483, 0.681248968579]
    brier = [0.0955506554878, 0.1945608331494, 0.2366707310578]
    auc = [0.757953340403, 0.768773169023, 0.791891513349]
    options = {"times": times, "metrics": WEIGHTED[:3]}
    table = score(1 - risk, None, (durations, causes > 0), n_bootstrap=500, **options)
    np.testing.assert_allclose(table["value"], uno_c + brier + auc, rtol=1e-10)
    errors = [0.01413, 0.01399, 0.01598, 0.04813, 0.03722, 0.05375]
    np.testing.assert_allclose((table["upper"] - table["lower"])[3:] / 3.92, errors, rtol=0.15)
    ev = EvalSurv(pd.DataFrame(1 - risk.T, times), durations, causes > 0, "km")
    np.testing.assert_allclose(ev.brier_score(times), brier, rtol=1e-10)
    options["metrics"] = "brier"
    by_cause = score(np.stack([risk, risk], axis=1), None, (durations, causes), **options)
    first = [0.0595506554878, 0.1432227786074, 0.2164046153894]
    second = [0.0623506554878, 0.1469874991759, 0.2272612971175]
    np.testing.assert_allclose(by_cause["value"], first + second, rtol=1e-10)


@pytest.mark.parametrize("first_year", [0, 1])
def test_tied_censoring_leaves_every_score_as_it_is_without(first_year):
    X, lived, exits = yearly(60_000)
    lived, exits, grid = lived - 1 + first_year, exits - 1 + first_year, np.arange(4.0)
    surv = pd.DataFrame(Truth().predict_survival_function(X, grid + 1 - first_year).T, grid)
    options = {"times": [first_year, 3], "grid": grid, "metrics": WEIGHTED}
    expected = score(surv, None, (lived, lived >= 0), **options)["value"]
    table = score(surv, None, seen(lived, exits), **options)
    np.testing.assert_allclose(table["value"], expected, atol=0.005, equal_nan=False)
    for steps in ("post", "pre"):
        ev = EvalSurv(surv, *seen(lived, exits)).add_km_censor(steps)
        np.testing.assert_allclose(ev.brier_score([first_year, 3]), table["value"][2:4])


def test_a_risk_of_one_half_scores_a_quarter_in_any_cohort_and_resample():
    (_, lived, exits), (_, long_lived, _) = yearly(300), yearly(300, 1)
    options = {"times": [1, 3], "metrics": ["brier", "integrated_brier"], "n_bootstrap": 20}
    y, y_train = seen(lived, exits), seen(long_lived, 40)
    table = score(np.full((300, 2), 0.5), None, y, y_train=y_train, **options)
    np.testing.assert_allclose(table[["value", "lower", "upper"]], 0.25)


def test_a_resample_is_scored_as_its_own_rows_are():
    X, lived, exits = yearly(200)
    rows, options = np.random.default_rng(0).integers(200, size=200), {"metrics": WEIGHTED}
    drawn = score(Truth(), X, seen(lived, exits), times=3, n_bootstrap=1, **options)
    alone = score(Truth(), X.iloc[rows], seen(lived[rows], exits[rows]), times=3, **options)
    np.testing.assert_allclose(drawn["lower"], alone["value"], rtol=1e-5)


def test_training_rows_only_limit_the_horizons():
    X, lived, exits = yearly(300)
    y, short = seen(lived, exits), seen(lived, 2)
    assert set(score(Truth(), X, y, y_train=short, metrics="brier")["time"]) == {1}
    with pytest.raises(ValueError, match="nobody is followed past 2"):
        score(Truth(), X, y, y_train=short, times=3)
    late = score(Truth(), X, y, y_train=(*y, y[0] / 2), metrics=WEIGHTED)
    pd.testing.assert_frame_equal(late, score(Truth(), X, y, metrics=WEIGHTED))


def test_a_fold_and_a_risk_group_are_weighted_by_their_own_censoring():
    X, lived, exits = yearly(4000)
    train, test = np.arange(2000), np.arange(2000, 4000)
    rank = X["rate"].iloc[test].rank().to_numpy()
    exits[train], exits[test[rank > 1500]] = 40, 2
    options = {"times": 3, "censoring": "km", "cv": [(train, test)], "verbose": False}
    y = seen(lived, exits)

    def alone(rows):
        table = score(
            Truth(),
            X.iloc[rows],
            seen(lived[rows], exits[rows]),
            times=3,
            metrics="brier",
            censoring="km",
        )
        return pytest.approx(table["value"].item(), rel=1e-5)

    assert compare({"a": Truth()}, X, y, metrics="brier", **options)["value"][0] == alone(test)
    table = compare_risk_groups({"a": Truth()}, X, y, group_by="a", n_groups=4, **options)
    brier = table.query("metric == 'brier'").set_index("risk_group")["value"]
    assert (brier["0-25%"], brier["all"]) == (alone(test[rank <= 500]), alone(test))
    assert np.isnan(brier["75-100%"])  # Nobody in this group could be followed to the horizon.
