"""Fits the layers in turn, and keeps those that earn their place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import logsumexp
from tqdm import tqdm

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.table import Layout
from pycox_dha._layers.blend import Blend, Start, Verdict
from pycox_dha._layers.model import Layer, LayeredHazard
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.perceptrons import Ramps
from pycox_dha._layers.shapes import Shapes
from pycox_dha._layers.summary import Record, describe_pairs, describe_terms
from pycox_dha._layers.terms import Terms
from pycox_dha._layers.trees import Trees, grow
from pycox_dha._maths.time_scale import TimeScale
from pycox_dha._maths.weights import Gamma, Strength

LAYERS = ("additive", "pairs", "trees", "net")
T = dict(tev=100, nev=100, z=0.0, zt=0.0, zp=0.0, rl=1, first=3)


@dataclass(frozen=True)
class Options:
    """The estimator's parameters, checked."""

    layers: tuple[str, ...]
    n_causes: int
    gamma: Gamma
    eps: float
    n_time_samples: int
    device: str | None
    verbose: bool
    seed: int


def fit_layers(
    matrix: np.ndarray, layout: Layout, outcome: Outcome, options: Options
) -> tuple[LayeredHazard, list[Record], float]:
    """Return the model, a record of each layer, and the `gamma` that was used.

    Reweighting fits everything again, with each row weighted by its risk under the first fit.
    """
    shapes = Shapes.on(TimeScale.fit(outcome, "marginal", options.n_causes), outcome)
    fit = _Fit(matrix, layout, outcome, shapes, options)
    if options.gamma == 1:
        return fit.model, fit.records, 1.0
    usual = fit.model.baseline[
        :, np.searchsorted(shapes.scale.nodes[:-1], shapes.scale.median), None
    ]
    log_risk = logsumexp(fit.model.effects(matrix)[:, 0] + usual, axis=0) - logsumexp(shapes.cohort)
    is_event, weights = outcome.events > 0, outcome.weights_or_one
    strength = Strength(options.gamma, options.eps, int(is_event.sum()), len(layout.owners))
    harmonic = strength.settle(log_risk[is_event], weights[is_event])
    if not harmonic.power:
        return fit.model, fit.records, 1.0
    logs = harmonic.log(log_risk.astype(float))
    fit = _Fit(
        matrix,
        layout,
        replace(outcome, weights=weights * np.exp(logs - logs.max())),
        shapes,
        options,
    )
    return _linked(fit.model, matrix, outcome), fit.records, harmonic.gamma


class _Fit:
    """One pass through the layers, which leaves a `model` and its `records`."""

    def __init__(
        self, matrix: np.ndarray, layout: Layout, outcome: Outcome, shapes: Shapes, options: Options
    ) -> None:
        self.options, self.records = options, list[Record]()
        self.n_events = int(np.count_nonzero(outcome.events))
        self.terms = Terms(matrix, layout, shapes, self.n_events)
        learners = [
            (name, fit)
            for name, fit in (("trees", self._trees), ("net", self._net))
            if name in options.layers
        ]
        with tqdm(total=1 + len(learners), desc="Layers", disable=not options.verbose) as bar:
            self._additive(matrix, layout, _as_counts(outcome, shapes), shapes)
            n_layers = len(self.model.layers)
            bar.update()
            for name, fit in learners:
                if self.n_events < T[name[0] + "ev"] and "additive" in options.layers:
                    self.records.append(
                        Record(
                            name,
                            False,
                            0.0,
                            np.nan,
                            np.nan,
                            f"not tried on under {T['tev']} events",
                        )
                    )
                else:
                    fit()
                bar.update()
        if len(self.model.layers) > n_layers and T["rl"]:
            blend, nothing = self.blend, self.terms.design.none()
            newton = Newton(
                blend.matrix,
                blend.outcome,
                shapes,
                nothing,
                layout.n_levels[:0],
                self.model.effects(blend.matrix),
                self.model.baseline,
            )
            newton.run()
            self.model = replace(self.model, baseline=newton.model().baseline)

    def _additive(
        self, matrix: np.ndarray, layout: Layout, outcome: Outcome, shapes: Shapes
    ) -> None:
        """Fit the baseline, the levels of large categories, and any additive terms and pairs."""
        terms, layers = self.terms, self.options.layers
        design = terms.design if "additive" in layers else terms.design.none()
        newton, self.inputs = (
            Newton(matrix, outcome, shapes, design, layout.n_levels),
            terms.design.used,
        )
        if "additive" in layers:
            newton.offer(terms.straight(), design, solve=len(design.used) <= 100)
            newton.run(T["first"], rough=True)
            newton.discount_clusters()
            kinds = terms.flexible(newton.regressions)
            kinds += terms.pairs(newton.regressions) if "pairs" in layers else []
            newton.offer(kinds, terms.design)
        newton.run()
        if "additive" in layers:
            self.inputs = terms.inputs(newton.regressions)
        share = newton.chance_of_signal() if "additive" in layers else 1.0
        self.model, self.blend = newton.model().shrunk(share), Blend(matrix, newton.outcome, shapes)
        plain = newton.less("pairs")
        main = self.blend.take_additive(plain, share)
        pairs = Verdict(0, 0, 0) if plain is newton else self.blend.take_additive(newton, share)
        if "additive" in layers or len(layout.n_levels):
            detail = describe_terms(newton.regressions, newton.design, layout, share)
            self.records.append(
                Record("additive" if "additive" in layers else "levels", True, *main, detail)
            )
        if "pairs" in layers:
            kept = plain is not newton
            self.records.append(
                Record(
                    "pairs",
                    kept,
                    *pairs,
                    describe_pairs(newton.regressions, newton.design, layout, share),
                )
            )

    def _trees(self) -> None:
        blend, starts, members = self.blend, list[Start](), list[Trees]()
        x, last = blend.matrix[:, self.inputs], len(blend.members) - 1
        for k in range(last + 1):
            starts.append(blend.start(k, 1))
            members.append(
                grow(x, self.inputs, starts[k].residual, blend.folds == k, self.options.seed)
            )
            if k in (0, last):  # no time goes on the other members unless the first one gains
                verdict = blend.judge(starts, members)
                if verdict.gain <= T["zp"] * verdict.error and "additive" in self.options.layers:
                    break
        trees = Trees.mean(members)
        self._settle("trees", starts, members, trees, verdict, f"{len(trees.values)} trees")

    def _net(self) -> None:
        from pycox_dha._layers.net_training import train

        blend, options = self.blend, self.options
        if sum(max(r.gain, 0) for r in self.records[1:]) < (T.get("gate") or -1):
            return
        starts = [blend.start(k, 1 + blend.shapes.n_smooth) for k in range(len(blend.members))]
        ramps = Ramps.of(self.terms.design.columns, self.inputs)
        residuals, how = (
            [start.residual for start in starts],
            (options.n_time_samples, options.seed, options.device),
        )
        nets = train(blend.matrix, ramps, residuals, blend.folds, blend.shapes, *how)
        members = [nets.member(k) for k in range(len(starts))]
        self._settle(
            "net", starts, members, nets, blend.judge(starts, members), f"{len(members)} nets"
        )

    def _settle(
        self,
        name: str,
        starts: list[Start],
        members: Sequence[Layer],
        layer: Layer,
        verdict: Verdict,
        detail: str,
    ) -> None:
        """Keep a layer if it gains on held-out rows."""
        kept = verdict.gain > T["z" if name == "net" else "zt"] * verdict.error and len(
            members
        ) == len(self.blend.members)
        if kept:
            self.model = self.blend.accept(self.model, layer, starts, members, verdict.share)
        self.records.append(
            Record(
                name,
                kept,
                verdict.share * kept,
                verdict.gain,
                verdict.error,
                detail if kept else "",
            )
        )


def _as_counts(outcome: Outcome, shapes: Shapes) -> Outcome:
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


def _linked(model: LayeredHazard, matrix: np.ndarray, outcome: Outcome) -> LayeredHazard:
    """Fit a smooth function of a reweighted model's scores without the weights.

    Expected and observed events then agree at every risk.
    """
    shapes, scores = model.shapes, np.ascontiguousarray(model.effects(matrix)[:, 0].T)
    none, causes = np.empty(0, int), np.arange(scores.shape[1])
    terms = Terms(
        scores,
        Layout([], causes, len(causes), none, none),
        shapes,
        int(np.count_nonzero(outcome.events)),
    )
    newton = Newton(
        scores,
        _as_counts(outcome, shapes),
        shapes,
        terms.design,
        none,
        model.effects(matrix),
        model.baseline,
    )
    newton.offer([*terms.straight(), terms.curved()], terms.design, solve=True)
    newton.run()
    link = newton.model()
    return replace(model, baseline=link.baseline, link=next(iter(link.layers), None))
