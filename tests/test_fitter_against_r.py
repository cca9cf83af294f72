"""HarmonicCoxFitter against R's survival 3.5-3. Each number stands under the call that gave it."""

import numpy as np
import pytest
from lifelines.datasets import load_rossi
from numpy.testing import assert_allclose

from pycox_dha import HarmonicCoxFitter

OPTIONS = {"strata": "wexp", "entry_col": "entry", "cluster_col": "site", "formula": "fin+age+prio"}


def rossi():
    """Return Rossi's tied data with late entry, sites and weights. In R it is `d`."""
    df = load_rossi()
    row = np.arange(len(df))
    return df.assign(entry=df["week"] * (row % 4) // 5, site=row % 37, v=1 + row % 5 / 2)


@pytest.fixture(scope="module")
def fitter():
    return HarmonicCoxFitter(gamma=10).fit(rossi(), "week", "arrest", weights_col="v", **OPTIONS)


@pytest.fixture(scope="module")
def frozen(fitter):
    """The ordinary fit with the harmonic weights held fixed, which is what R can repeat."""
    df = rossi().assign(w=rossi()["v"] * fitter.harmonic_weights_)
    return HarmonicCoxFitter(gamma=1).fit(df, "week", "arrest", weights_col="w", **OPTIONS)


# f <- coxph(Surv(entry, week, arrest) ~ fin + age + prio + strata(wexp), d,
#            weights = v * harmonic_weights, cluster = site, eps = 1e-12)
def test_coefficients_with_ties_strata_entry_weights_and_clusters(fitter):
    # coef(f)
    assert_allclose(fitter.params_, [-0.29798418249, -0.05047677784, 0.06640878405], rtol=1e-7)


def test_fixed_weight_sandwich(frozen):
    # vcov(f)
    expected = [
        [0.0312251466017, -0.0006799052231, 0.0003064897062],
        [-0.0006799052231, 0.0005312668438, -0.0002222583585],
        [0.0003064897062, -0.0002222583585, 0.0011457890679],
    ]
    assert_allclose(frozen.variance_matrix_, expected, rtol=1e-7)


def test_baseline_allows_for_entry(frozen):
    # summary(survfit(f, data.frame(fin = 1, age = 25, prio = 3), ctype = 1), c(10, 30, 52))$cumhaz
    expected = [
        [0.09806389618, 0.28060916651, 0.42179253402],
        [0.08273024667, 0.17036253296, 0.27894629338],
    ]
    rows = rossi().head(2).assign(fin=1, age=25, prio=3, wexp=[0, 1])
    assert_allclose(frozen.predict_cumulative_hazard(rows, [10, 30, 52]).T, expected, rtol=1e-7)


def test_residuals(fitter):
    # residuals(f, "score", weighted = TRUE)[1:2, ]
    expected = np.array(
        [[-0.3521837616, 4.5618372634, -0.4200983857], [-0.2700868470, -1.6454599977, 2.5984511746]]
    )
    scores = fitter.compute_residuals(rossi(), "score")
    assert_allclose(scores.head(2), expected / rossi()["v"].mean(), rtol=1e-7)
    # colSums(residuals(f, "schoenfeld")^2)
    squares = (fitter.compute_residuals(rossi(), "schoenfeld") ** 2).sum()
    assert_allclose(squares, [28.03186706, 3069.62726507, 1379.06789310], rtol=1e-7)


def test_concordance_allows_for_entry_strata_and_weights(fitter):
    # concordance(coxph(Surv(entry, week, arrest) ~ predict(f) + strata(wexp), d, weights = v))
    assert fitter.concordance_index_ == pytest.approx(0.6147360313, abs=1e-9)


def test_heart(r_survival):
    # coxph(Surv(start, stop, event) ~ age + year + surgery + transplant, heart, cluster = id)
    fit = HarmonicCoxFitter(gamma=1).fit(
        r_survival("heart"), "stop", entry_col="start", cluster_col="id"
    )
    expected = [
        [0.02716664096, -0.14634634567, -0.63720988997, -0.01025077241],
        [0.01389189292, 0.07307985924, 0.35821020238, 0.31688234906],
    ]
    assert_allclose([fit.params_, fit.standard_errors_], expected, atol=1e-8, rtol=0)
    assert_allclose([fit.concordance_index_, fit.log_likelihood_], [0.6357601239, -290.5656162])


def test_cgd(r_survival):
    # coxph(Surv(tstart, tstop, status) ~ treat + age + steroids + strata(hos.cat), cgd,
    #       cluster = id)
    fit = HarmonicCoxFitter(gamma=1, strata="hos.cat").fit(
        r_survival("cgd"),
        "tstop",
        "status",
        entry_col="tstart",
        cluster_col="id",
        formula="treat + age + steroids",
    )
    expected = [
        [-1.14093245138, -0.03045497975, 1.19592539525],
        [0.31455148914, 0.01539620959, 0.66480199519],
    ]
    assert_allclose([fit.params_, fit.standard_errors_], expected, atol=1e-8, rtol=0)
    assert_allclose([fit.concordance_index_, fit.log_likelihood_], [0.6816827997, -246.5347857])
