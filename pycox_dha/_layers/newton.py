"""Newton's method for the additive layer."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import numpy as np
from scipy.special import expit

from pycox_dha._layers.additive import Additive, Design, Levels
from pycox_dha._layers.blocks import Block, Blocks
from pycox_dha._layers.likelihood import Agreement
from pycox_dha._layers.model import LayeredHazard
from pycox_dha._layers.quadratic import Quadratic, Sums
from pycox_dha._layers.regression import Kind, Regression
from pycox_dha._layers.shapes import Shapes

_FIRST_ROWS, _FIRST_EVENTS = 40_000, 8_000  # on a longer table, the first steps use so many
_SAFE_STEP = 0.02  # in any coefficient, within which the quadratic needs no checking
_ODDS = 30.0  # that a table's covariates matter at all

LogRates = Callable[[slice | np.ndarray], np.ndarray]


class Newton:
    """Fits every cause's `Regression` to some blocks of rows.

    Parameters
    ----------
    others
        Gives some rows' log rates under a model to correct. The default is the cohort's hazard.

    Attributes
    ----------
    quadratics, information
        Each cause's, as of the end of the last `run`.
    """

    def __init__(self, blocks: Blocks, shapes: Shapes, others: LogRates | None = None) -> None:
        self.blocks, self.shapes, self._others = blocks, shapes, others
        self.regressions = [Regression.of_baseline(shapes, blocks.category)] * len(shapes.cohort)
        self.quadratics, self.information = list[Quadratic](), list[np.ndarray]()

    def offer(self, kinds: list[Kind], design: Design, solve: bool = False) -> None:
        """Add candidates for every cause, on a `design` whose first features are as before."""
        self.regressions = [r.offered(kinds, solve) for r in self.regressions]
        if design is not self.blocks.design:
            self.blocks = self.blocks.but(design=design)

    def run(self, most: int = 15, rough: bool = False) -> None:
        """Step until little is left to gain, on ever more rows. A `rough` fit stays with a few."""
        outcome = self.blocks.outcome
        share = max(
            _FIRST_ROWS / len(outcome), _FIRST_EVENTS / (1 + np.count_nonzero(outcome.events))
        )
        for part in [part for part in (share, 8 * share) if part < 0.3] + [1.0]:
            self._iterate(math.ceil(part * len(self.blocks)), most)
            if rough:
                return

    def discount_clusters(self) -> None:
        """Lower the weights as far as a subject's rows repeat what each other say.

        That is by the sum of ``(a subject's residuals)**2`` over what it would be for independent
        rows: the rows' own squares, or under recurrent events the events' squared weights.
        """
        outcome = self.blocks.outcome
        if outcome.subjects is None:
            return
        residuals = np.empty(len(outcome))
        for block, fit in self.fits():
            residuals[block.rows] = fit.slope.sum(axis=(0, 1))
        is_event, alone = outcome.events > 0, residuals @ residuals
        if np.bincount(outcome.subjects, is_event).max() > 1:
            alone = min(alone, np.square(outcome.weights_or_one[is_event]).sum())
        ratio = np.square(np.bincount(outcome.subjects, residuals)).sum() / (alone + 1e-30)
        if ratio > 1.1:
            outcome = replace(outcome, weights=outcome.weights_or_one / ratio)
            self.blocks = self.blocks.but(outcome=outcome)

    def model(self) -> LayeredHazard:
        """Return the baseline with the additive layer and the levels."""
        table, levels, baseline = self._arrays()
        model = replace(LayeredHazard.of_cohort(self.shapes), baseline=baseline)
        model = model.plus(Additive(self.blocks.design, table).pruned()) if table.any() else model
        return model.plus(Levels(self.blocks.firsts, levels)) if levels.any() else model

    def without(self, rows: np.ndarray) -> LayeredHazard:
        """Return the `model` that leaves out `rows`, by one step from the end of a `run`.

        They should lose about a fifth of the free coefficients in log-likelihood. If they lose far
        more, the step may have gone wild, and the other rows are fitted in earnest.
        """
        other, (value, sums) = copy.copy(self), self._sweep(self.blocks.of(rows))
        parts = zip(self.regressions, self.quadratics, sums, strict=True)
        other.regressions = [r.at_top(whole.without(r.quadratic(own))) for r, whole, own in parts]
        loss = value - sum(fit.values.sum() for _, fit in other.fits(self.blocks.of(rows)))
        if not loss < 10 + 2 * sum(r.freedom for r in self.regressions):
            other.regressions = self.regressions
            other.blocks = self.blocks.but(rows=np.delete(np.arange(len(self.blocks.matrix)), rows))
            other.run(4)
        return other.model()

    def less(self, name: str) -> Newton:
        """Return the fit without the kinds of this `name`, which is this one if they are all 0."""
        if not any(r.values[r.names == name].any() for r in self.regressions):
            return self
        other = copy.copy(self)
        other.regressions = [r.less(name) for r in self.regressions]
        other.run(6)
        return other

    def chance_of_signal(self) -> float:
        """Return the posterior chance that the covariates matter at all."""
        log_odds = math.log(_ODDS) - sum(r.penalty(r) + r.complexity for r in self.regressions)
        for block, fit in self.fits():
            log_odds += (
                fit.values - block.likelihood(0 * fit.slope + self.shapes.cohort[..., None]).values
            ).sum()
            if log_odds > 100:
                break
        return float(expit(log_odds))

    def _iterate(self, n_blocks: int, most: int) -> None:
        """Take up to `most` steps, each cut back until the penalised likelihood holds up."""
        (value, sums), best = self._sweep(self.blocks.first(n_blocks)), -np.inf
        for count in range(most + 1):
            earlier = self.regressions
            steps = list(map(Regression.step, earlier, sums, strict=True))
            self.quadratics = [s.quadratic for s in steps]
            self.information, freedom = (
                [s.information for s in sums],
                sum(s.top.freedom for s in steps),
            )
            gain, waiting = sum(s.gain for s in steps), sum(s.waiting for s in steps)
            slight = 0.05 + 0.01 * freedom
            if waiting < slight and max(s.size for s in steps) < _SAFE_STEP:
                self.regressions = [s.top for s in steps]
                return
            if (
                gain + waiting < slight
                or count == most
                or (count > 3 and value - freedom < best + slight)
            ):
                break
            self.regressions, best, before = [s.following for s in steps], value - freedom, value
            for _ in range(10):
                value, sums = self._sweep(self.blocks.first(n_blocks))
                saved = sum(
                    b.penalty(a) - b.penalty(b)
                    for a, b in zip(earlier, self.regressions, strict=True)
                )
                if value - before + saved > -1 - 3 * slight:
                    break
                self.regressions = list(
                    map(Regression.towards, self.regressions, earlier, strict=True)
                )
            else:
                break
        self.regressions = [
            replace(r, complexity=s.top.complexity) for r, s in zip(earlier, steps, strict=True)
        ]

    def _sweep(self, blocks: Iterable[Block]) -> tuple[float, list[Sums]]:
        """Return the log-likelihood of these blocks, and each cause's sums over them."""
        sums = [r.sums(len(self.blocks.design)) for r in self.regressions]
        return self.add_to(sums, blocks), sums

    def add_to(self, sums: list[Sums], blocks: Iterable[Block] | None = None) -> float:
        """Add some `blocks`, or all, to each cause's `sums`, and return their log-likelihood."""
        value = 0.0
        for block, fit in self.fits(blocks):
            value += fit.values.sum()
            for own, slope, curvature in zip(sums, fit.slope, fit.curvature, strict=True):
                own.add(block.features, block.levels, slope, curvature)
        return value

    def fits(self, blocks: Iterable[Block] | None = None) -> Iterator[tuple[Block, Agreement]]:
        """Yield some `blocks`, or all, with how well the coefficients fit them."""
        table, levels, baseline = self._arrays()
        for block in self.blocks.first(len(self.blocks)) if blocks is None else blocks:
            effects = table @ block.features
            if block.levels is not None:
                effects[:, 0] += levels @ block.levels
            log_rates = self.shapes.log_rates(effects, baseline)
            if self._others is not None:
                log_rates += self._others(block.rows)
            yield block, block.likelihood(log_rates)

    def _arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each cause's table of coefficients, its levels and its baseline."""
        regressions = self.regressions
        table = np.stack([r.table(len(self.blocks.design)) for r in regressions])
        levels = np.array([r.levels for r in regressions], np.float32)
        baseline = np.array([r.baseline() for r in regressions], np.float32)
        return table, levels, baseline if self._others else baseline + self.shapes.cohort
