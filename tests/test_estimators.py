import pickle

import numpy as np
import pandas as pd
import pytest
import simulate
import sklearn
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.inspection import permutation_importance
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks
from sksurv.functions import StepFunction
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.metrics import (
    as_concordance_index_ipcw_scorer,
    as_cumulative_dynamic_auc_scorer,
    as_integrated_brier_score_scorer,
    concordance_index_censored,
)
from sksurv.nonparametric import cumulative_incidence_competing_risks
from sksurv.util import Surv

from pycox_dha import DHASurvivalAnalysis, HarmonicCoxFitter, HarmonicCoxSurvivalAnalysis

ARRAY, (DURATIONS, EVENTS) = simulate.exponential(400)
Y = Surv.from_arrays(EVENTS, DURATIONS, "dead", "days")
X = pd.DataFrame(
    {
        "age": np.where(np.arange(400) % 9, 60 + 10 * ARRAY[:, 0].astype(float), np.nan),
        "stage": np.where(ARRAY[:, 1] > 0.5, "I", np.where(ARRAY[:, 1] > -0.5, "II", "III")),
        "smoker": ARRAY[:, 2] > 0,
    }
)
ESTIMATORS = {
    "dha": DHASurvivalAnalysis(random_state=0),
    "linear": HarmonicCoxSurvivalAnalysis(),
    "deep": HarmonicCoxSurvivalAnalysis((8,), random_state=0),
}


@pytest.fixture(scope="module", params=ESTIMATORS)
def fitted(request):
    return clone(ESTIMATORS[request.param]).fit(X, Y)


def test_score_is_harrells_concordance_of_predict(fitted):
    expected = concordance_index_censored(Y["dead"], Y["days"], fitted.predict(X))[0]
    assert fitted.score(X, Y) == pytest.approx(expected)
    assert expected > 0.68
    assert list(fitted.feature_names_in_) == list(X.columns)


def test_callables_arrays_risks_and_medians_agree(fitted):
    rows, times = X[:5], [3, 7.7]
    table = fitted.predict_survival_function(rows, times=times, return_array=True)
    functions = fitted.predict_survival_function(rows)
    assert isinstance(functions[0], StepFunction)
    np.testing.assert_array_equal(functions[0].x, fitted.unique_times_)
    np.testing.assert_allclose([f(times) for f in functions], table, atol=1e-4)
    hazards = fitted.predict_cumulative_hazard_function(rows, times[::-1])
    np.testing.assert_allclose([h(3) for h in hazards], -np.log(table[:, 0]))
    np.testing.assert_allclose(fitted.predict_risk(rows, 3), 1 - table[:, 0])
    given = fitted.predict_risk(rows, 4.7, conditional_after=3)
    np.testing.assert_allclose(given, 1 - table[:, 1] / table[:, 0], atol=1e-6)
    at_median = [
        f(t) for f, t in zip(functions, fitted.predict_median(rows), strict=True) if t < 30
    ]
    np.testing.assert_allclose(
        at_median, np.full(max(len(at_median), 1), 0.475), atol=0.0251
    )  # a step
    with pytest.raises(ValueError, match="within"):
        functions[0](1000)
    with pytest.raises(ValueError, match="Leave out `times`"):
        hazards[0](5)


def test_a_weighted_score_counts_rows_that_many_times(fitted):
    counts = np.arange(400) % 3
    rows = np.repeat(np.arange(400), counts)
    assert fitted.score(X, Y, counts) == pytest.approx(fitted.score(X.iloc[rows], Y[rows]))


def test_a_pickle_holds_no_training_rows(fitted):
    stored, row = pickle.dumps(fitted), fitted.encoder_.transform(X)[7]
    assert row.tobytes() not in stored
    assert len(stored) < 400_000


def test_permutation_importance_finds_the_signal(fitted):
    importance = permutation_importance(fitted, X, Y, n_repeats=2, random_state=0).importances_mean
    assert importance[0] > 0.08 > 0.03 > importance[2]


@pytest.mark.parametrize("name", ["dha", "linear"])
@pytest.mark.parametrize(
    ("wrap", "low", "high"),
    [
        (lambda e: as_concordance_index_ipcw_scorer(e, tau=15), 0.68, 0.85),
        (lambda e: as_cumulative_dynamic_auc_scorer(e, times=[3, 9]), 0.7, 0.9),
        (lambda e: as_integrated_brier_score_scorer(e, times=[3, 6, 9]), -0.2, -0.1),
    ],
)
def test_scikit_survivals_scorers(name, wrap, low, high):
    assert low < wrap(clone(ESTIMATORS[name])).fit(X, Y).score(X, Y) < high


def test_pipelines_and_parallel_searches():
    pipeline = make_pipeline(StandardScaler(), DHASurvivalAnalysis(random_state=0))
    grid = {"dhasurvivalanalysis__gamma": [1, 10]}
    search = GridSearchCV(pipeline, grid, cv=2, n_jobs=2, error_score="raise").fit(ARRAY, Y)
    assert search.cv_results_["mean_test_score"].min() > 0.68
    assert cross_val_score(HarmonicCoxSurvivalAnalysis(), X, Y, cv=3).mean() > 0.65


def test_the_linear_model_is_the_fitters_in_the_users_units():
    x = pd.DataFrame(ARRAY * [10, 1, 0.1] + 5, columns=list("abc"))
    entry, weights = DURATIONS * np.linspace(0, 0.5, 400), np.arange(400) % 3 + 1
    y = pd.DataFrame({"duration": DURATIONS, "event": EVENTS, "entry": entry})
    estimator = HarmonicCoxSurvivalAnalysis(penalizer=0).fit(x, y, sample_weight=weights)
    fitter = HarmonicCoxFitter().fit(
        x.join(y).assign(w=weights), entry_col="entry", weights_col="w"
    )
    np.testing.assert_allclose(estimator.coef_, fitter.params_, rtol=1e-6)
    expected = fitter.predict_survival_function(x, times=[4]).T
    np.testing.assert_allclose(estimator.predict_survival_function(x, 4, True), expected, atol=1e-7)
    with pytest.raises(ValueError, match="not valid under delayed entry"):
        estimator.score(x, y)


def test_splitting_a_subjects_row_leaves_the_linear_model_unchanged():
    whole = pd.DataFrame({"duration": DURATIONS, "event": EVENTS, "entry": 0.0})
    early, late = whole[:100].assign(event=0), whole.copy()
    early["duration"] = late.loc[:99, "entry"] = DURATIONS[:100] / 2
    ids = np.r_[np.arange(100), np.arange(400)]
    split = HarmonicCoxSurvivalAnalysis().fit(ARRAY[ids], pd.concat([early, late]), groups=ids)
    expected = HarmonicCoxSurvivalAnalysis().fit(ARRAY, whole).predict_risk(ARRAY, 5)
    np.testing.assert_allclose(split.predict_risk(ARRAY, 5), expected, atol=1e-7)


def test_without_reweighting_the_linear_model_is_scikit_survivals():
    ours, theirs = (
        m.fit(ARRAY, Y) for m in (HarmonicCoxSurvivalAnalysis(gamma=1), CoxPHSurvivalAnalysis())
    )
    np.testing.assert_allclose(ours.coef_, theirs.coef_, atol=1e-3)


def test_a_level_without_events_does_not_stop_the_linear_model():
    x = X.assign(clinic=np.where((EVENTS == 0) & (np.arange(400) < 30), "quiet", "busy"))
    assert HarmonicCoxSurvivalAnalysis().fit(x, Y).coef_["clinic=quiet"] < -2


@pytest.mark.parametrize("name", ["dha", "linear"])
def test_rows_of_weight_zero_are_as_if_dropped(name):
    kept = np.arange(400) % 4 > 0
    weighted = clone(ESTIMATORS[name]).fit(X, Y, sample_weight=kept * 7)
    dropped = clone(ESTIMATORS[name]).fit(X[kept], Y[kept])
    np.testing.assert_allclose(weighted.predict(X), dropped.predict(X), atol=1e-6)


def test_more_columns_than_rows():
    rng = np.random.default_rng(0)
    factor = rng.normal(size=600)
    x = rng.normal(size=(600, 800)) + np.outer(factor, np.arange(800) < 60)
    y = Surv.from_arrays(*simulate.censor(rng, rng.exponential(np.exp(-factor)), 4)[::-1])
    assert DHASurvivalAnalysis(random_state=0).fit(x[:200], y[:200]).score(x[200:], y[200:]) > 0.64
    with pytest.raises(ValueError, match="Set penalizer"):
        HarmonicCoxSurvivalAnalysis().fit(x[:200], y[:200])


@pytest.mark.parametrize("name", ESTIMATORS)
def test_a_table_that_says_nothing_gives_the_cohorts_curve(name):
    x = pd.DataFrame({"site": ["A"] * 400})
    risk = clone(ESTIMATORS[name]).fit(x, Y).predict_risk(x, 1)
    np.testing.assert_allclose(risk, np.mean((DURATIONS <= 1) & (EVENTS > 0)), atol=0.03)


def test_causes_entry_weights_and_gamma_combine():
    x, (durations, events), hazards = simulate.competing(6000, 0)
    entry = np.random.default_rng(1).uniform(-3, 3, 6000).clip(0)
    y = pd.DataFrame({"duration": durations, "event": events, "entry": entry})
    seen = durations > entry
    estimator = DHASurvivalAnalysis(n_causes=2, gamma=3, random_state=0)
    estimator.fit(x[seen], y[seen], sample_weight=1 + (x[seen, 2] > 0))
    incidence = estimator.predict_cumulative_incidence(x, times=[2, 10])
    assert (
        np.abs(incidence - simulate.incidence(hazards, [2, 10]).transpose(2, 0, 1)).mean() < 0.025
    )
    np.testing.assert_allclose(incidence[:, :, 1].sum(axis=1), estimator.predict_risk(x, 10))
    assert estimator.score(x[seen], y[seen]) == estimator.log_likelihood(x[seen], y[seen]).mean()


def test_start_stop_rows_in_cross_validation_and_along_a_path():
    x, (stop, events, entry), ids = simulate.recurrent(400, 0)
    y = pd.DataFrame({"duration": stop, "event": events, "entry": entry})
    with sklearn.config_context(enable_metadata_routing=True):
        estimator = DHASurvivalAnalysis(random_state=0).set_fit_request(groups=True)
        scores = cross_val_score(estimator, x, y, cv=GroupKFold(2), params={"groups": ids})
    rate = 0.5 * np.exp(0.5 * x[:, 0])
    assert scores.mean() == pytest.approx(
        np.mean(events * np.log(rate) - rate * (stop - entry)), abs=0.02
    )
    estimator.fit(x, y, groups=ids)
    count = estimator.predict_expected_events([[-1], [1]], 4, entry=[0, 2], groups=[7, 7])
    np.testing.assert_allclose(count, [[[np.exp(-0.5) + np.exp(0.5)]]], rtol=0.12)


def test_mgus2_follows_aalen_johansen(r_survival):
    df = r_survival("mgus2")
    y = pd.DataFrame({"duration": df.ptime, "event": np.where(df.pstat, 1, 2 * df.death)})
    x = df[["age", "sex", "hgb", "creat", "mspike"]]
    times, expected = cumulative_incidence_competing_risks(
        y.event.to_numpy(), y.duration.to_numpy()
    )
    asked = times <= 180
    estimator = DHASurvivalAnalysis(n_causes=2, random_state=0).fit(x, y)
    mean = estimator.predict_cumulative_incidence(x, times[asked]).mean(axis=0)
    np.testing.assert_allclose(mean, expected[1:, asked], atol=0.025)


@pytest.mark.parametrize("name", ["dha", "linear"])
@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda e: e.predict(X), NotFittedError, "not fitted"),
        (
            lambda e: e.fit(X.assign(days=DURATIONS), Y),
            ValueError,
            "'days' of X equals the durations",
        ),
        (
            lambda e: e.fit(X.assign(died=np.where(EVENTS, DURATIONS, np.nan)), Y),
            ValueError,
            "'died' of X equals the durations",
        ),
        (lambda e: e.fit(X.assign(dead=EVENTS), Y), ValueError, "'dead' of X equals the events"),
        (lambda e: e.fit(X, DURATIONS), TypeError, "structured array"),
        (lambda e: e.fit(X, Y[:-1]), ValueError, "399 rows"),
        (lambda e: e.fit(X, Y, sample_weight=-EVENTS), ValueError, "sample_weight is negative"),
        (lambda e: e.set_params(gamma=0).fit(X, Y), ValueError, "gamma"),
        (
            lambda e: e.fit(X[::-1], pd.DataFrame({"duration": DURATIONS, "event": EVENTS})),
            ValueError,
            "different orders",
        ),
    ],
)
def test_mistakes_are_refused(name, call, error, message):
    with pytest.raises(error, match=message):
        call(clone(ESTIMATORS[name]))


class OnNumbers:
    """scikit-learn's checks pass a numeric `y`. This reads it as uncensored durations."""

    def fit(self, X, y, sample_weight=None):
        return super().fit(X, y if y is None else self._outcome(y), sample_weight)

    def score(self, X, y):
        return super().score(X, self._outcome(y))

    @staticmethod
    def _outcome(y):
        y = np.asarray(y).real.astype(float)
        return np.exp(np.tanh(y / 10)), np.ones(len(y))


class CheckedDHA(OnNumbers, DHASurvivalAnalysis):
    pass


class CheckedCox(OnNumbers, HarmonicCoxSurvivalAnalysis):
    pass


def not_applicable(estimator):
    if isinstance(estimator, CheckedDHA):
        return {}
    repeats = "a row repeated is a tie, which a weight of 2 is not"
    return {"check_sample_weight_equivalence_on_dense_data": repeats}


@estimator_checks.parametrize_with_checks(
    [CheckedDHA(random_state=0), CheckedCox(penalizer=0.01)], expected_failed_checks=not_applicable
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)
