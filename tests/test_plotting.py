import io

import lifelines
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from sksurv.linear_model import CoxPHSurvivalAnalysis
from sksurv.util import Surv

import pycox_dha
from pycox_dha import DHA, DHASurvivalAnalysis, ExtrapolationWarning, HarmonicCoxFitter, plotting
from pycox_dha.evaluation import calibration, compare_risk_groups
from pycox_dha.nets import TwoTowerNet

AWKWARD = ["_first", r"$\oops$ 5"]  # hidden from legends, and invalid mathematics


@pytest.fixture(autouse=True)
def _close_figures():
    yield
    plt.close("all")


@pytest.fixture(scope="module")
def data():
    rng = np.random.default_rng(0)
    X = pd.DataFrame(rng.normal(size=(300, 2)), columns=AWKWARD)
    times, ends = rng.exponential(8 * np.exp(-X["_first"])), rng.uniform(0, 25, 300)
    return X, Surv.from_arrays(times <= ends, np.minimum(times, ends))


def legend(ax):
    ax.figure.savefig(io.BytesIO(), dpi=20)
    return [text.get_text() for text in ax.get_legend().get_texts()]


def drawn(ax):
    return ax.lines[0].get_xdata(), np.array([line.get_ydata() for line in ax.lines])


def test_curves_are_the_models_predictions(data):
    X, y = data
    model = DHASurvivalAnalysis(random_state=0).fit(X, y)
    rows = X[:2].set_axis(AWKWARD)
    for plot, predict in [
        (plotting.plot_survival, lambda *a: model.predict_survival_function(*a, return_array=True)),
        (plotting.plot_hazard, model.predict_hazard),
        (plotting.plot_density, model.predict_density),
    ]:
        ax = plt.subplots()[1]
        assert plot(model, rows, ax=ax) is ax
        times, values = drawn(ax)
        assert (times[0], times[-1]) == pytest.approx((0, y["time"].max()), abs=0.05)
        np.testing.assert_allclose(values, predict(rows, times), atol=1e-6)
        assert legend(ax) == AWKWARD


def test_incidences_and_survival_add_up(data):
    X, y = data
    x, model = X.to_numpy("float32"), DHA(TwoTowerNet(2), n_causes=2, random_state=0)
    model.fit(x, (y["time"], y["event"] * (1 + (x[:, 1] > 0))), epochs=2, verbose=False)
    ax = plotting.plot_survival(model, x[:1], [5, 0, 2], labels=["none"])
    for cause in (1, 2):
        plotting.plot_incidence(model, x[:1], [5, 0, 2], cause=cause, labels=[cause], ax=ax)
    times, values = drawn(ax)
    np.testing.assert_allclose(values[1:], model.predict_cif(x[:1], times)[..., 0], atol=1e-6)
    np.testing.assert_allclose(values.sum(axis=0), 1, atol=1e-5)
    assert legend(ax) == ["none", "1", "2"]
    with pytest.raises(ValueError, match="from 1 to 2"):
        plotting.plot_incidence(model, x[:1], cause=0)


def test_host_models_and_tables_are_drawn(data):
    X, y = data
    cox = CoxPHSurvivalAnalysis().fit(X, y)
    times, values = drawn(plotting.plot_survival(cox, X[:1]))
    np.testing.assert_allclose(values[0, 1:], cox.predict_survival_function(X[:1])[0](times[1:]))
    surv = pd.DataFrame([[1, 1], [0.5, 0.8]], [0, 4], AWKWARD)
    ax = plotting.plot_survival(surv)
    np.testing.assert_allclose(drawn(ax)[1][:, -2:], [[1, 0.5], [1, 0.8]])
    assert legend(ax) == AWKWARD
    for call, message in [
        (lambda: plotting.plot_hazard(cox, X[:2]), "need a DHA model"),
        (lambda: plotting.plot_survival(cox, pd.concat([X, X])), "not 600"),
        (lambda: plotting.plot_survival(cox, X[:2], labels=["one"]), "each of the 2 curves"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@pytest.fixture(scope="module")
def models(data):
    """Every model of this package, fitted, with its survival as subject x time."""
    X, y = data
    torch.manual_seed(0)
    causes = pd.DataFrame({"duration": y["time"], "event": y["event"] * (1 + (X.iloc[:, 1] > 0))})
    net, deep = (
        DHA(TwoTowerNet(2), n_causes=2),
        pycox_dha.HarmonicCoxPH(torch.nn.Linear(2, 1), gamma=1),
    )
    net.fit(X, causes, epochs=5, verbose=False)
    deep.fit(X, y, epochs=2, verbose=False)
    return {
        "net": net,
        "deep": deep,
        "layers": DHASurvivalAnalysis(n_causes=2, random_state=0).fit(X, causes),
        "linear": pycox_dha.HarmonicCoxSurvivalAnalysis(gamma=1).fit(X, y),
        "fitter": HarmonicCoxFitter(gamma=1).fit(X.assign(duration=y["time"], event=y["event"])),
    }


def survival_of(model, rows, times, **asked):
    if hasattr(model, "predict_surv_df"):
        return model.predict_surv_df(rows, times=times, **asked).T
    if isinstance(model, HarmonicCoxFitter):
        return model.predict_survival_function(rows, times, **asked).T
    return model.predict_survival_function(rows, times, True, **asked)


PATHS = {"entry": [0, 2, 5], "groups": [AWKWARD[1], AWKWARD[0], AWKWARD[1]]}


@pytest.mark.parametrize("name", ["net", "deep", "layers", "linear", "fitter"])
def test_curves_start_later_and_follow_paths(name, models, data):
    model, rows, times = models[name], data[0][:3], [1, 3, 8]
    ax = plotting.plot_survival(model, rows, times, conditional_after=4)
    expected = survival_of(model, rows, times, conditional_after=4)
    np.testing.assert_allclose(drawn(ax)[1], expected, atol=1e-5)
    assert ax.get_xlabel() == "Time since time 4"
    assert "given no event by time 4" in ax.get_ylabel()

    ax = plotting.plot_survival(model, rows, times, **PATHS)
    expected = np.array(survival_of(model, rows, times, **PATHS))
    expected[1, 0] = np.nan  # before the second subject's entry
    np.testing.assert_allclose(drawn(ax)[1], expected, atol=1e-5)
    assert legend(ax) == AWKWARD[::-1]
    assert "path" in ax.get_ylabel()

    # By default each curve stops where the follow-up does, and nothing is extrapolated.
    starts, end = np.array([2, 5, 11]), data[1]["time"].max()
    times, values = drawn(plotting.plot_incidence(model, rows, conditional_after=starts))
    np.testing.assert_allclose([times[v >= -1e-6][-1] for v in values], end - starts, atol=0.05)
    with pytest.warns(ExtrapolationWarning):
        plotting.plot_survival(model, rows, [20], conditional_after=starts)


@pytest.mark.parametrize("asked", [{}, {"conditional_after": [2, 5, 0]}, PATHS])
@pytest.mark.parametrize("name", ["net", "layers"])
def test_a_causes_density_is_the_slope_of_its_incidence(name, asked, models, data):
    model, rows, times = models[name], data[0][:3], np.array([2.5, 4, 9])
    ax = plt.subplots()[1]

    def values(plot, at=times, **options):
        for artist in filter(None, [*ax.lines, ax.get_legend()]):
            artist.remove()
        return drawn(plot(model, rows, at, ax=ax, **asked, **options))[1]

    for cause in (1, 2):
        low, high = (values(plotting.plot_incidence, times + d, cause=cause) for d in (-0.01, 0.01))
        density = values(plotting.plot_density, cause=cause)
        np.testing.assert_allclose(density, (high - low) / 0.02, rtol=0.03, atol=1e-4)
        hazard = values(plotting.plot_hazard, cause=cause)
        np.testing.assert_allclose(hazard * values(plotting.plot_survival), density, atol=1e-6)
    assert "cause 2" in plotting.plot_hazard(model, rows, cause=2, **asked).get_ylabel()


def test_other_models_and_tables_are_conditioned_too(data):
    X, y = data
    cox = CoxPHSurvivalAnalysis().fit(X, y)
    curves = zip(cox.predict_survival_function(X[:2]), [1, 5], strict=True)
    expected = [curve(start + np.array([0, 3])) / curve(start) for curve, start in curves]
    ax = plotting.plot_survival(cox, X[:2], [0, 3], conditional_after=[1, 5])
    np.testing.assert_allclose(drawn(ax)[1], expected)
    surv = pd.DataFrame([1, 0.8, 0.2, 0], [0, 0.7, 0.8, 1])
    ax = plotting.plot_incidence(surv, times=[0.1], conditional_after=0.7)
    assert drawn(ax)[1].item() == pytest.approx(0.75)
    with pytest.raises(ValueError, match="no chance of surviving to conditional_after"):
        plotting.plot_survival(surv, conditional_after=1)
    with pytest.raises(TypeError, match="need a model of this package"):
        plotting.plot_survival(cox, X[:3], **PATHS)
    with pytest.raises(ValueError, match="only at `times`"):
        plotting.plot_survival(np.array([[0.9, 0.5]]), times=[1, 2], conditional_after=0.5)


@pytest.mark.parametrize(
    ("plot", "options", "message"),
    [
        (plotting.plot_survival, {"cause": 1}, "use `plot_incidence`"),
        (plotting.plot_hazard, {"cause": 3}, "from 1 to 2"),
        (plotting.plot_density, {"entry": [0, 1, 2]}, "needs groups="),
        (plotting.plot_survival, {"conditional_after": 1, **PATHS}, "Leave out conditional_after"),
        (plotting.plot_survival, {"conditional_after": [1, 2]}, "2 values for 3 rows"),
        (plotting.plot_survival, {"conditional_after": 99}, "follow-up ends at"),
        (plotting.plot_hazard, {"conditional_after": pd.Series([1, 2, 3])[::-1]}, "orders"),
    ],
)
def test_a_curve_that_means_nothing_is_refused(plot, options, message, models, data):
    with pytest.raises((TypeError, ValueError), match=message):
        plot(models["net"], data[0][:3], **options)
    assert not plt.get_fignums()


def test_calibration(data):
    X, y = data
    table = calibration(CoxPHSurvivalAnalysis().fit(X, y), X, y, [2, 4], n_groups=3)
    ax = plotting.plot_calibration(dict.fromkeys(AWKWARD, table))
    assert legend(ax) == [f"{name}, time {time}" for name in AWKWARD for time in (2, 4)]
    points = ax.containers[1].lines[0].get_xydata()
    np.testing.assert_allclose(points, table[["predicted", "observed"]][3:])
    assert plotting.plot_calibration(table[:3]).get_xlabel() == "Predicted risk by time 2"


def test_risk_groups(data):
    models = dict(zip(AWKWARD, [CoxPHSurvivalAnalysis(), lifelines.CoxPHFitter()], strict=True))
    options = {"n_groups": 2, "times": [2, 4], "cv": 3, "n_repeats": 1, "verbose": False}
    scores = compare_risk_groups(models, *data, **options)
    ax = plotting.plot_risk_groups(scores, "brier", time=4)
    assert legend(ax) == AWKWARD
    assert [tick.get_text() for tick in ax.get_xticklabels()] == ["0-50%", "50-100%", "all"]
    folds = scores.query("model == '_first' and metric == 'brier' and time == 4")
    expected = folds.groupby("risk_group")["value"].agg(["mean", "std"])
    bars = np.array(ax.containers[0].lines[2][0].get_segments())[..., 1]
    np.testing.assert_allclose(np.c_[bars.mean(axis=1), np.ptp(bars, axis=1) / 2], expected)
    with pytest.raises(ValueError, match="Give one of them as `time`"):
        plotting.plot_risk_groups(scores, "brier")
    with pytest.raises(ValueError, match="metric must be one of"):
        plotting.plot_risk_groups(scores, "auc")


def test_hazard_ratios_and_weights(data):
    X, y = data
    fitter = HarmonicCoxFitter().fit(X.assign(duration=y["time"], event=y["event"]))
    ax = plotting.plot_hazard_ratios(fitter)
    assert legend(ax) == ["Plain Cox", "Reweighted"]
    assert [tick.get_text() for tick in ax.get_yticklabels()] == AWKWARD
    for bars, fit in zip(ax.containers, (fitter.unweighted_, fitter), strict=True):
        ends = np.array(bars.lines[2][0].get_segments())[..., 0]
        np.testing.assert_allclose(ends, np.exp(fit.confidence_intervals_))
    with pytest.raises(ValueError, match="'age' is missing"):
        plotting.plot_hazard_ratios(fitter, ["age"])
    with pytest.raises(TypeError, match="fitted HarmonicCoxFitter"):
        plotting.plot_hazard_ratios(lifelines.CoxPHFitter())
    ax = plotting.plot_weights(fitter)
    assert sum(bar.get_height() for bar in ax.patches) == 300
    assert f"size {fitter.effective_sample_size_:.0f}, from 300" in ax.get_title()
    assert "size 2, from 3" in plotting.plot_weights([4, 4, 0]).get_title()


@pytest.mark.parametrize(("n_models", "height"), [(2, 3), (4, 3.8), (7, 3.8)])
def test_the_legend_clears_the_error_bars(n_models, height):
    index = pd.MultiIndex.from_product(
        [range(n_models), ["0-50%", "50-100%", "all"], [0.5, 0.7]],
        names=["model", "risk_group", "value"],
    )
    scores = index.to_frame(index=False).assign(metric="c_index", time=np.nan)
    figure, ax = plt.subplots(figsize=(6, height), layout="constrained")
    plotting.plot_risk_groups(scores, ax=ax)
    figure.draw_without_rendering()
    assert ax.transData.transform(ax.dataLim.max)[1] < ax.get_legend().get_window_extent().y0


def test_a_harmonic_fitter_is_drawn_and_calibrated_as_it_predicts(data):
    X, y = data
    site = np.arange(300) % 2  # One site's follow-up is shorter, and all times are coarse.
    ends = 2 + 3 * site
    durations = np.ceil(y["time"] / 4)
    outcome = pd.DataFrame(
        {"duration": np.minimum(durations, ends), "event": y["event"] & (durations <= ends)}
    )
    X = X.assign(site=site)
    fitter = HarmonicCoxFitter().fit(X.join(outcome), strata="site")
    expected = fitter.predict_survival_function(X, [0, 1, 1.5])
    ax = plotting.plot_survival(fitter, X[:2], [0, 1, 1.5])
    np.testing.assert_allclose([line.get_ydata() for line in ax.lines], expected.T[:2])
    table = calibration(fitter, X, outcome, 1, n_groups=1)
    assert table["predicted"][0] == pytest.approx(1 - expected.loc[1].mean())
    assert table["predicted"][0] == pytest.approx(table["observed"][0], abs=0.02)
