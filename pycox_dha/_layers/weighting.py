"""Sampling weights and harmonic weights, as the layers take them."""

from dataclasses import replace

import numpy as np
from scipy.special import logsumexp

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.table import Layout
from pycox_dha._layers.blend import Blend
from pycox_dha._layers.blocks import Blocks
from pycox_dha._layers.model import LayeredHazard
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.shapes import Shapes
from pycox_dha._layers.terms import Terms
from pycox_dha._maths.weights import Gamma, Strength


def with_honest_weights(outcome: Outcome, shapes: Shapes) -> Outcome:
    """Scale the weights so that the likelihood claims no more precision than the rows have.

    With ``r`` a row's martingale residual under the cohort's hazard, the score's variance
    ``sum(w**2 r**2)`` is made to equal ``sum(w r**2)``.
    """
    if outcome.weights is None:
        return outcome
    clock, weights = shapes.scale.clock, outcome.weights
    expected = (clock(outcome.exits) - clock(outcome.entry_or_zero)) * np.exp(shapes.cohort).sum()
    squares = weights * (((outcome.events > 0) - expected) ** 2 + 1e-9)
    return replace(outcome, weights=weights * (squares.sum() / (squares @ weights)))


def harmonic_weights(
    model: LayeredHazard, matrix: np.ndarray, outcome: Outcome, gamma: Gamma, eps: float
) -> tuple[np.ndarray, float]:
    """Return the rows' weights times their harmonic weights, and the `gamma` of those.

    A row's risk is its constant effect on the baseline at the median event, over the cohort's.
    """
    scale, is_event, weights = model.shapes.scale, outcome.events > 0, outcome.weights_or_one
    baseline = model.baseline[:, np.searchsorted(scale.nodes[:-1], scale.median), None]
    log_rates = logsumexp(model.effects(matrix)[:, 0] + baseline, axis=0)
    log_risk = log_rates.astype(float) - logsumexp(model.shapes.cohort)
    strength = Strength(gamma, eps, int(is_event.sum()), matrix.shape[1])
    harmonic = strength.settle(log_risk[is_event], weights[is_event])
    logs = harmonic.log(log_risk)
    return weights * np.exp(logs - logs.max()), harmonic.gamma


def linked(model: LayeredHazard, blend: Blend, outcome: Outcome) -> LayeredHazard:
    """Add a smooth function of a reweighted model's constant effects, fitted without its weights.

    Expected and observed events then agree at every risk. It is fitted to the `blend`'s held-out
    effects, because the model's own would ask for its shrinkage to be undone.
    """
    shapes, (rows, effects, log_rates) = model.shapes, blend.unseen()
    scores, causes = np.ascontiguousarray(effects[:, 0].T), np.arange(len(effects))
    outcome = outcome.take(rows)
    layout = Layout([], causes, len(causes), causes[:0], causes[:0])
    terms = Terms(scores, layout, shapes, int(np.count_nonzero(outcome.events)))
    blocks = Blocks(
        scores, with_honest_weights(outcome, shapes), shapes.scale, terms.design, layout.n_levels
    )
    newton = Newton(blocks, shapes, lambda own: log_rates[..., own])
    newton.offer([terms.straight(), terms.curved()], terms.design, solve=True)
    newton.run()
    link = newton.model()
    return replace(
        model, baseline=model.baseline + link.baseline, link=next(iter(link.layers), None)
    )
