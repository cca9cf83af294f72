import tracemalloc

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from pycox_scores import uncompiled_evaluator
from scipy.integrate import simpson
from sksurv.metrics import concordance_index_censored

from pycox_dha import EvalSurv
from pycox_dha._pycox import pycox

GRID = np.linspace(0, 9, 19)


def cohort(n=200, n_steps=25, tied=True, seed=0):
    """Crossing Weibull curves, with administrative censoring times."""
    rng = np.random.default_rng(seed)
    scale, shape = rng.choice([3, 6, 9, 14], n), rng.choice([0.7, 1, 2], n)
    times, ends = scale * rng.weibull(shape), rng.uniform(0, 14, n)
    if tied:
        times, ends = times.round(), ends.round()
    index = np.linspace(0, 14, n_steps)
    surv = pd.DataFrame(np.exp(-((index[:, None] / scale) ** shape)), index)
    return surv, np.minimum(times, ends), (times <= ends).astype(np.int64), ends


@pytest.mark.parametrize("steps", ["post", "pre"])
@pytest.mark.parametrize("tied", [True, False])
def test_scores_equal_pycox(tied, steps, monkeypatch):
    surv, durations, events, ends = cohort(100, tied=tied)
    durations, ends = durations + tied, ends + tied  # pycox takes G(0) for G just before 0
    ours = EvalSurv(surv, durations, events, "km", ends, steps)
    host = uncompiled_evaluator(monkeypatch)(surv, durations, events, "km", ends, steps)
    assert isinstance(ours, pycox.evaluation.EvalSurv)
    for method in ("antolini", "adj_antolini"):
        assert ours.concordance_td(method) == pytest.approx(host.concordance_td(method), abs=1e-12)
    if tied:  # pycox's Kaplan-Meier counts an event as at risk of a censoring at its own time.
        host.add_censor_est(ours.censor_surv.surv.copy())
    for name in ("brier_score", "nbll", "brier_score_admin", "nbll_admin"):
        expected = getattr(host, name)(GRID)
        pd.testing.assert_series_equal(getattr(ours, name)(GRID), expected, rtol=1e-10)
        integral = getattr(ours, f"integrated_{name}")(GRID)
        assert integral == pytest.approx(simpson(expected, x=GRID) / 9)
    np.testing.assert_allclose(ours.brier_score(GRID, 1.5), host.brier_score(GRID, 1.5))
    censoring = cohort(100, seed=1)[0]
    ours.add_censor_est(censoring, steps), host.add_censor_est(censoring, steps)
    np.testing.assert_allclose(ours.brier_score(GRID), host.brier_score(GRID))
    np.testing.assert_allclose(ours[20:90].nbll(GRID), host[20:90].nbll(GRID))


def test_a_constant_prediction_scores_one_half_under_heavy_ties():
    surv, durations, events, _ = cohort()
    ev = EvalSurv(surv[[0] * 200].set_axis(range(200), axis=1), durations // 6, events)
    assert ev.concordance_td() == pytest.approx(0.5)
    assert ev.concordance_td("adj_antolini") > 0.6


@pytest.mark.parametrize("n_steps", [2, 10, 1000])
def test_proportional_hazards_score_harrells_c_on_any_index(n_steps):
    rng = np.random.default_rng(0)
    risk = rng.normal(size=300)
    durations, events = rng.exponential(np.exp(-risk)), rng.random(300) < 0.7
    index = np.linspace(0, durations.max(), n_steps)
    surv = pd.DataFrame(np.exp(-np.outer(index, np.exp(risk))), index)
    expected = concordance_index_censored(events, durations, risk)[0]
    assert EvalSurv(surv, durations, events).concordance_td() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "convert",
    [
        pd.Series,
        list,
        torch.tensor,
        lambda v: v[:, None],
        lambda v: v.astype("float32"),
        lambda v: v[::-1].copy()[::-1],
        lambda v: pd.Series(v, np.random.default_rng(0).permutation(len(v))),
        lambda v: pd.Series(v, [7] * len(v)),
    ],
)
def test_other_containers_give_the_same_scores(convert):
    surv, durations, events, ends = cohort()
    before = surv.copy()
    plain = EvalSurv(surv, durations, events, "km", ends)
    other = EvalSurv(surv, convert(durations), convert(events > 0), "km", convert(ends))
    assert other.concordance_td() == pytest.approx(plain.concordance_td())
    assert other.integrated_nbll(GRID) == pytest.approx(plain.integrated_nbll(list(GRID)))
    np.testing.assert_allclose(other.brier_score_admin(GRID), plain.brier_score_admin(GRID))
    pd.testing.assert_frame_equal(surv, before)


def test_times_are_answered_as_asked():
    ev = EvalSurv(*cohort()[:3], "km")
    scores = ev.brier_score(GRID)
    pd.testing.assert_series_equal(ev.brier_score([5, 0, 5]), scores.loc[[5.0, 0.0, 5.0]])
    assert ev.brier_score(5).item() == pytest.approx(scores[5.0])
    shuffled = np.r_[GRID[::-1], GRID[3]]
    assert ev.integrated_brier_score(shuffled) == pytest.approx(ev.integrated_brier_score(GRID))


def test_an_uneven_grid_averages_within_the_range_of_the_scores():
    ev, grid = EvalSurv(*cohort()[:3], "km"), [0.9999, 1, 9]
    scores = ev.brier_score(grid)
    assert not scores.min() <= simpson(scores, x=grid) / 8 <= scores.max()
    assert scores.min() <= ev.integrated_brier_score(grid) <= scores.max()


def test_memory_is_linear_in_the_rows():
    surv, durations, events, _ = cohort(20_000, tied=False)
    tracemalloc.start()
    ev = EvalSurv(surv, durations, events, "km")
    part = ev[np.arange(0, 20_000, 2)]
    scores = ev.integrated_brier_score(GRID), part.integrated_brier_score(GRID)
    concordance, peak = ev.concordance_td(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 30e6  # pycox's censoring table alone takes 3,200 MB
    assert scores[0] == pytest.approx(scores[1], abs=0.005)
    assert concordance > 0.65


def test_a_selection_keeps_its_class_and_censoring_times():
    surv, durations, events, ends = cohort()
    ev = EvalSurv(surv, durations, events, "km", ends)
    alone = EvalSurv(surv.iloc[:, :50], durations[:50], events[:50], None, ends[:50])
    assert ev[:50].integrated_nbll_admin(GRID) == pytest.approx(alone.integrated_nbll_admin(GRID))
    np.testing.assert_array_equal(ev[3].plot_surv().lines[0].get_ydata(), surv[3])
    plt.close()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda s, d, e: (s.mask(s < 0.01), d, e), "NaN"),
        (lambda s, d, e: (s, d[:-1], e[:-1]), "200 columns for 199"),
        (lambda s, d, e: (s.T, d, e), "25 columns for 200"),
        (lambda s, d, e: (s.to_numpy(), d, e), "must be a DataFrame"),
        (lambda s, d, e: (s[::-1], d, e), "ascending"),
        (lambda s, d, e: (s.set_axis(s.index - 1), d, e), "negative"),
        (lambda s, d, e: (1 - s, d, e), "wrong way"),
        (lambda s, d, e: (100 * s, d, e), "probabilities"),
        (lambda s, d, e: (s, d - 1, e), "negative"),
        (lambda s, d, e: (s, np.where(d > 9, np.inf, d), e), "infinite"),
        (lambda s, d, e: (s, d, e + 1), "subtract 1.*competing risks"),
        (lambda s, d, e: (s, d, 0 * e), "no comparable pairs"),
        (lambda s, d, e: (s[list(np.argsort(d))], pd.Series(d), e), "different orders"),
        (lambda s, d, e: (s, d, e, None, d + 1), "contradicts"),
        (lambda s, d, e: (s, d, e, None, d[1:]), "199 values"),
    ],
)
def test_bad_input_is_refused(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        EvalSurv(*change(*cohort()[:3])).concordance_td()


def test_impossible_scores_are_refused():
    surv, durations, events, ends = cohort()
    with pytest.warns(UserWarning, match="equals durations"):
        EvalSurv(surv, durations, events, None, durations)
    ev = EvalSurv(surv, durations, events)
    for call, message in [
        (lambda: ev.concordance_td("uno"), "method must be"),
        (lambda: ev.brier_score(GRID), "censor_surv='km'"),
        (lambda: ev.nbll_admin(GRID), "censor_durations"),
        (lambda: ev.add_km_censor().integrated_nbll([3, 3]), "two different times"),
        (lambda: ev.add_censor_est(surv.round()).brier_score(GRID), "max_weight"),
        (
            lambda: EvalSurv(surv, durations, events, None, ends).integrated_nbll_admin([1, 99]),
            "99",
        ),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
