"""Fits the layers in turn, and keeps those that earn their place."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from tqdm import tqdm

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.table import Layout
from pycox_dha._layers.blend import Blend, Start, Verdict
from pycox_dha._layers.blocks import Blocks
from pycox_dha._layers.errors import Uncertainty
from pycox_dha._layers.model import Layer, LayeredHazard
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.perceptrons import Ramps
from pycox_dha._layers.shapes import Shapes
from pycox_dha._layers.spikes import with_group_spikes
from pycox_dha._layers.summary import Record, describe_pairs, describe_terms
from pycox_dha._layers.terms import Terms
from pycox_dha._layers.trees import Trees, grow
from pycox_dha._layers.weighting import harmonic_weights, linked, with_honest_weights
from pycox_dha._maths.time_scale import TimeScale
from pycox_dha._maths.weights import Gamma

LAYERS = ("additive", "pairs", "trees", "net")
_LEAST_EVENTS = 100  # for trees and nets beside the additive layer
_MANY_EVENTS = 3000  # from which averaging gains nothing, and what is left to learn shows
_LEAST_SIGNAL = 50.0  # the additive layer's gain, below which averaging gains nothing
_LEAST_LEVEL_SHARE = 0.25  # at or below which the levels are taken for noise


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
    intervals: bool


def fit_layers(
    matrix: np.ndarray, layout: Layout, outcome: Outcome, options: Options
) -> tuple[LayeredHazard, Uncertainty | None, list[Record], float]:
    """Return the model, how sure it is, a record of each layer, and the `gamma` that was used.

    Reweighting fits everything again, with each row weighted by its risk under the first fit.
    """
    scale = TimeScale.fit(outcome, "marginal", options.n_causes)
    shapes = Shapes.on(with_group_spikes(scale, matrix, outcome), outcome)
    fit, gamma = _Pass(matrix, layout, outcome, shapes, options), 1.0
    if options.gamma != 1:
        weights, gamma = harmonic_weights(fit.model, matrix, outcome, options.gamma, options.eps)
    if gamma == 1:
        model = fit.blend.calibrated(fit.model, fit.terms.design.none())
    else:
        fit = _Pass(matrix, layout, replace(outcome, weights=weights), shapes, options)
        model = linked(fit.model, fit.blend, outcome)
    return model, fit.uncertainty(layout) if options.intervals else None, fit.records, gamma


class _Pass:
    """One pass through the layers, which leaves a `model` and its `records`."""

    model: LayeredHazard

    def __init__(
        self, matrix: np.ndarray, layout: Layout, outcome: Outcome, shapes: Shapes, options: Options
    ) -> None:
        self.options, self.records = options, list[Record]()
        self.n_events = int(np.count_nonzero(outcome.events))
        self.is_additive = "additive" in options.layers
        learners = {"trees": self._trees, "net": self._net}
        names = [name for name in learners if name in options.layers]
        with tqdm(total=1 + len(names), desc="Layers", disable=not options.verbose) as bar:
            self._additive(matrix, layout, with_honest_weights(outcome, shapes), shapes)
            bar.update()
            for name in names:
                if reason := self._reason_to_skip(name):
                    self.records.append(
                        Record(name, False, 0.0, np.nan, np.nan, f"not tried: {reason}")
                    )
                else:
                    learners[name]()
                bar.update()

    def uncertainty(self, layout: Layout) -> Uncertainty:
        """Return how sure the `model` is."""
        gain = sum(r.gain for r in self.records if r.kept and r.layer in LAYERS[1:])
        squares = self.terms.squares(self.newton.regressions)
        return Uncertainty.of(self.newton, self.share, gain, self.terms.design, squares, layout)

    def _additive(
        self, matrix: np.ndarray, layout: Layout, outcome: Outcome, shapes: Shapes
    ) -> None:
        """Fit the baseline, the levels of large categories, and any additive terms and pairs."""
        self.terms = terms = Terms(matrix, layout, shapes, self.n_events)
        design = terms.design if self.is_additive else terms.design.none()
        newton = Newton(Blocks(matrix, outcome, shapes.scale, design, layout.n_levels), shapes)
        if self.is_additive:
            newton.offer([terms.shared()], design, solve=True)
            newton.offer([terms.straight()], design, solve=len(design.used) <= 100)
            newton.run(3, rough=True)
            newton.discount_clusters()
            kinds = terms.flexible(newton.regressions)
            kinds += terms.pairs(newton.regressions) if "pairs" in self.options.layers else []
            newton.offer(kinds, terms.design)
        newton.run()
        self.inputs = terms.inputs(newton.regressions if self.is_additive else None)
        self.blend = Blend(matrix, newton.blocks.outcome, shapes, self.options.gamma != 1)
        if self._judge_additive(newton, layout) <= _LEAST_LEVEL_SHARE and len(layout.n_levels):
            # Levels that fit noise have bent the other terms too.
            self.records.clear()
            self._additive(matrix, layout._replace(n_levels=layout.n_levels[:0]), outcome, shapes)

    def _judge_additive(self, whole: Newton, layout: Layout) -> float:
        """Take the additive fit, with its pairs if they gain, and return its levels' share."""
        share = max(whole.chance_of_signal(), 0.01) if self.is_additive else 1.0
        newton = whole.less("pairs")
        taken = plain = self.blend.additive(newton, share)
        self.blend.adopt(plain.members)
        pairs = Record("pairs", False, 0.0, 0.0, 0.0, "")
        if newton is not whole:
            trial = self.blend.additive(whole, share)
            pairs = replace(pairs, gain=trial.verdict.gain, error=trial.verdict.error)
            if pairs.gain > 0.5:
                newton, taken = whole, trial
                self.blend.adopt(trial.members)
                pairs = Record("pairs", True, *trial.verdict, describe_pairs(whole, layout))
        self.model, self.newton, self.share = taken.model, newton, taken.verdict.share
        if self.is_additive or len(layout.n_levels):
            name, (_, gain, error) = "additive" if self.is_additive else "levels", plain.verdict
            detail = describe_terms(newton, layout)
            self.records.append(
                Record(name, bool(self.model.layers), taken.verdict.share, gain, error, detail)
            )
        self.records += [pairs] * ("pairs" in self.options.layers)
        return taken.level_share

    def _reason_to_skip(self, name: str) -> str:
        """Say why a layer will not earn its place beside the additive one, if that is plain."""
        if not len(self.inputs):
            return "no column varies"
        if self.is_additive and self.n_events < _LEAST_EVENTS:
            return f"under {_LEAST_EVENTS} events"
        return ""

    @property
    def _averages(self) -> bool:
        """Whether any decent second opinion helps: on a strong signal in few events, it does."""
        is_small = self.n_events < _MANY_EVENTS
        return not self.is_additive or (is_small and self.records[0].gain > _LEAST_SIGNAL)

    @property
    def _has_interactions(self) -> bool:
        """Whether a layer after the additive one has clearly gained."""
        return any(map(_is_clear, self.records[1:]))

    def _trees(self) -> None:
        blend, starts, members = self.blend, list[Start](), list[Trees]()
        x, last = blend.matrix[:, self.inputs], len(blend.members) - 1
        if self.is_additive and self.n_events >= _MANY_EVENTS and not self._has_interactions:
            # Learning again what the additive layer yields is slow, so first look at what it left.
            start = blend.start(0, 0)
            verdict = blend.judge([start], [grow(x, self.inputs, start.residual, blend.folds == 0)])
            if not _is_clear(verdict):
                return self.records.append(
                    Record("trees", False, 0.0, verdict.gain, verdict.error, "")
                )
        for k in range(last + 1):
            starts.append(blend.start(k, 1))
            members.append(grow(x, self.inputs, starts[k].residual, blend.folds == k))
            if k in (0, last):
                verdict = blend.judge(starts, members)
                if verdict.gain <= 0 and self.is_additive:
                    break
        trees = Trees.mean(members)
        self._settle("trees", starts, members, trees, verdict, f"{len(trees.values)} trees")

    def _net(self) -> None:
        from pycox_dha._layers.net_training import train

        blend, options = self.blend, self.options
        ramps = Ramps.of(self.terms.design.columns, self.inputs)
        how = options.n_time_samples, options.seed, options.device
        # With no sign of an interaction, one member first looks at the bare residual.
        is_hopeful, n_members = self._averages or self._has_interactions, len(blend.members)
        n_shapes = (1 + blend.shapes.n_smooth) * is_hopeful
        for count in sorted({n_members if is_hopeful else 1, n_members}):
            starts = [blend.start(k, n_shapes) for k in range(count)]
            residuals = [start.residual for start in starts]
            nets = train(blend.matrix, ramps, residuals, blend.folds, blend.shapes, *how)
            members = [nets.member(k) for k in range(count)]
            verdict = blend.judge(starts, members)
            if verdict.gain <= max(verdict.error, 1):
                break
        detail = f"the mean of {len(members)}" if len(members) > 1 else ""
        self._settle("net", starts, members, nets, verdict, detail)

    def _settle(
        self,
        name: str,
        starts: list[Start],
        members: Sequence[Layer],
        layer: Layer,
        verdict: Verdict,
        detail: str,
    ) -> None:
        """Keep a layer that gains on held-out rows, by a standard error unless averaging helps."""
        share, gain, error = verdict
        if kept := gain > (0 if self._averages else max(error, 1)):
            self.model = self.blend.accept(self.model, layer, starts, members, share)
        self.records.append(Record(name, kept, share * kept, gain, error, detail * kept))


def _is_clear(result: Verdict | Record) -> bool:
    """Tell whether a gain is more than chance and stopping at the best moment would give."""
    return result.gain > 2 + 2 * result.error
