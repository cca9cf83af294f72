"""The parts of the layered hazard, each against a direct computation."""

import lightgbm
import numpy as np
import pandas as pd
import pytest
import simulate
from scipy import integrate, stats

from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._data.outcome import as_outcome
from pycox_dha._data.table import TableEncoder
from pycox_dha._layers import shrinkage, trees
from pycox_dha._layers.additive import Additive
from pycox_dha._layers.blocks import Blocks
from pycox_dha._layers.likelihood import Likelihood, Residual
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.shapes import Shapes
from pycox_dha._layers.terms import Terms
from pycox_dha._maths.time_scale import TimeScale


def outcome_of(kind, n=300):
    rng = np.random.default_rng(0)
    times, causes = rng.weibull(1.3, n) * 4, rng.integers(0, 3, n)
    y = pd.DataFrame({"duration": times, "event": causes})
    if kind == "ties":
        y["duration"] = np.ceil(times)
    if kind == "entry":
        y = y.assign(entry=times * rng.random(n), weights=rng.uniform(0.5, 2, n))
    if kind == "visits":
        upper = np.where(causes, times + 2 * rng.random(n), np.inf)
        y = pd.DataFrame({"lower": times * rng.random(n), "upper": upper, "event": causes})
    return as_outcome(y, n_causes=2, intervals=True)


def shapes_of(outcome, n_causes):
    return Shapes.on(TimeScale.fit(outcome, "marginal", n_causes), outcome)


def smooth_log_rates(shapes, n, seed):
    effects = np.random.default_rng(seed).normal(0, 0.3, (2, 2, n))
    return shapes.log_rates(effects, shapes.cohort.astype(float))


@pytest.mark.parametrize("kind", ["exact", "ties", "entry", "visits"])
def test_the_likelihood_that_is_fitted_is_that_of_the_curves(kind):
    outcome = outcome_of(kind)
    shapes = shapes_of(outcome, 2)
    likelihood, ours, exact = Likelihood(shapes.scale, outcome), [], []
    for seed in range(2):  # up to a constant, so two sets of rates are compared
        logs = smooth_log_rates(shapes, 300, seed)
        curves = HazardCurves(shapes.scale, np.exp(logs).transpose(1, 2, 0))
        exact.append(curves.log_likelihood(outcome)[0] * outcome.weights_or_one)
        ours.append(likelihood(logs).values)
    gaps = np.abs(ours[0] - ours[1] - exact[0] + exact[1])
    # Within an interval, the two cut the causes' shares into different slices.
    assert gaps.max() < 1e-4 if kind in ("exact", "entry") else gaps.mean() < 0.003


@pytest.mark.parametrize("kind", ["exact", "ties", "entry", "visits"])
def test_the_slope_is_the_likelihoods_derivative(kind):
    outcome = outcome_of(kind)
    shapes = shapes_of(outcome, 2)
    likelihood, logs = Likelihood(shapes.scale, outcome), smooth_log_rates(shapes, 300, 0)
    step = 1e-5 * np.random.default_rng(1).normal(size=logs.shape)
    expected = (likelihood(logs + step).values - likelihood(logs - step).values) / 2
    found = (likelihood(logs.copy()).slope * step).sum(axis=(0, 1))
    np.testing.assert_allclose(found, expected, atol=1e-9)


@pytest.fixture(scope="module")
def newton():
    x, (durations, events) = simulate.exponential(1500)
    rng = np.random.default_rng(0)
    table = pd.DataFrame(x).assign(a=rng.choice(40, 1500).astype(str), b=rng.choice(30, 1500))
    table = table.astype({"a": "category", "b": "category"})
    durations = durations * np.exp(rng.normal(0, 0.5, 40))[table.a.cat.codes] * (1 + x[:, 2] ** 2)
    encoder = TableEncoder(False, "float32", codes=True).fit(table)
    matrix, outcome = encoder.transform(table), as_outcome((durations, events))
    shapes, layout = shapes_of(outcome, 1), encoder.layout()
    terms = Terms(matrix, layout, shapes, int(events.sum()))
    newton = Newton(Blocks(matrix, outcome, shapes.scale, terms.design, layout.n_levels), shapes)
    newton.offer([terms.straight()], terms.design, solve=True)
    newton.run()
    newton.offer(terms.flexible(newton.regressions) + terms.pairs(newton.regressions), terms.design)
    newton.run()
    return newton


def test_the_quadratic_is_that_of_the_whole_design(newton):
    (r,), shapes = newton.regressions, newton.shapes
    ((block, fit),) = newton.fits([newton.blocks._block(slice(None))])
    by_row = np.vstack(
        [np.ones((len(shapes.baseline), 1500)), block.features[r.features[r.active]]]
    )
    by_row = np.vstack([by_row, block.levels.toarray()])
    in_time = np.vstack([shapes.baseline, shapes.effects[r.which[r.active]]])
    in_time = np.vstack([in_time, np.ones((len(r.levels), in_time.shape[1]))])
    design = (in_time[:, :, None] * by_row[:, None]).reshape(len(by_row), -1)
    prior = np.r_[r.variances[r.solved], r.level_variances]
    hessian, values = design * fit.curvature.ravel() @ design.T, np.r_[r.values[r.solved], r.levels]
    top = np.linalg.solve(
        hessian + np.diag(1 / prior), design @ fit.slope.ravel() + hessian @ values
    )
    found = r.at_top(r.quadratic(newton._sweep([block])[1][0]))
    assert len(set(r.which[r.active])) > 1
    np.testing.assert_allclose(np.r_[found.values[r.solved], found.levels], top, atol=2e-4)
    np.testing.assert_allclose(values, top, atol=0.03)


def test_leaving_rows_out_is_close_to_fitting_without_them(newton):
    blocks, kept = newton.blocks, np.arange(1500) % 5 > 0
    rest = Blocks(
        blocks.matrix[kept], blocks.outcome.take(kept), blocks.scale, blocks.design, blocks.n_levels
    )
    refit = Newton(rest, newton.shapes)
    refit.regressions = newton.regressions
    for _ in range(5):  # with the priors held
        (r,), (sums,) = refit.regressions, refit._sweep(rest.first(len(rest)))[1]
        refit.regressions = [r.at_top(r.quadratic(sums))]
    models = newton.model(), newton.without(np.flatnonzero(~kept)), refit.model()
    whole, one_step, exact = (model.log_rates(blocks.matrix) for model in models)
    assert np.abs(one_step - exact).mean() < np.abs(whole - exact).mean() / 4


def test_pruning_changes_no_effect(newton):
    design, matrix = newton.blocks.design, newton.blocks.matrix
    whole = Additive(design, newton.regressions[0].table(len(design))[None])
    assert len(whole.pruned().design) < len(design)
    np.testing.assert_allclose(whole.pruned()(matrix), whole(matrix), atol=1e-5)


def test_the_evidence_is_the_integral_over_the_prior():
    def integrand(b):
        return np.exp(7 * b - 20 * b**2 / 2) * stats.norm.pdf(b, 0, 0.3**0.5)

    expected = np.log(integrate.quad(integrand, -5, 5)[0])
    assert shrinkage.log_evidence(7, 20, 0.3) == pytest.approx(expected)


@pytest.mark.parametrize("truth", ["none", "sparse", "dense"])
def test_shrinkage_follows_the_effects(truth):
    rng, information = np.random.default_rng(0), np.full(400, 100.0)
    effects = {"none": 0, "sparse": 0.8 * (np.arange(400) < 5), "dense": rng.normal(0, 0.1, 400)}
    score = 100 * effects[truth] + rng.normal(0, 10, 400)
    variances, _ = shrinkage.shrunk_variances(
        score, information, np.ones(400), np.arange(400), 0.003, 0.1
    )
    kept = 1 - 1 / (1 + 100 * variances)
    assert np.median(kept) == pytest.approx(0.5 * (truth == "dense"), abs=0.12)
    assert truth != "sparse" or kept[:5].min() > 0.9


def test_the_trees_are_lightgbms(monkeypatch):
    boosters, train = [], lightgbm.train
    monkeypatch.setattr(
        lightgbm, "train", lambda *a, **k: boosters.append(train(*a, **k)) or boosters[-1]
    )
    rng = np.random.default_rng(0)
    matrix = np.c_[rng.normal(size=(3000, 3)), rng.integers(0, 3, 3000) / 7].astype(np.float32)
    rates = np.exp([(matrix[:, 1] > 0) * (matrix[:, 3] == 0), np.sin(2 * matrix[:, 2])])
    residual = Residual(rng.poisson(rates)[:, None].astype(float), np.ones((2, 1, 3000)))
    grown = trees.grow(matrix[:, 1:], np.arange(1, 4), residual, np.arange(3000) % 5 == 0)
    expected = [booster.predict(matrix[:, 1:], raw_score=True) for booster in boosters]
    np.testing.assert_allclose(grown(matrix)[:, 0], expected, atol=1e-5)
    assert np.abs(grown(matrix)[:, 0] - np.log(rates)).mean() < 0.12
