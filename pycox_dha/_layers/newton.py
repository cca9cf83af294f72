"""Newton's method for the additive layer, over the rows in blocks."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import expit

from pycox_dha._data.outcome import Outcome
from pycox_dha._layers.additive import Additive, Design, Levels, level_positions
from pycox_dha._layers.likelihood import Fit, Likelihood
from pycox_dha._layers.model import LayeredHazard
from pycox_dha._layers.quadratic import Sums
from pycox_dha._layers.regression import Kind, Regression
from pycox_dha._layers.shapes import Shapes

T = dict(tol=0.05, rt=0.01, odds=30.0, most=15)
_BLOCK_ROWS, _BLOCK_VALUES = 2**13, 2**22
_KEPT_VALUES = 2**26  # blocks are kept between passes until they hold this many numbers
_FIRST_ROWS, _FIRST_EVENTS = 50_000, 10_000  # on a longer table, the first steps use so many


class Block(NamedTuple):
    """Some rows' features, sparse indicators of their levels or None, and their likelihood."""

    rows: slice
    features: np.ndarray
    levels: Any
    likelihood: Likelihood


class Newton:
    """Fits every cause's `Regression` to a matrix, beside any fixed effects.

    Parameters
    ----------
    n_levels
        The size of each category whose level numbers end the matrix, or none to ignore them.
    effects, baseline : shapes (n_causes, shapes, n) and (n_causes, nodes), optional
        Those of a model to correct. The default is the cohort's hazard.
    """

    def __init__(
        self,
        matrix: np.ndarray,
        outcome: Outcome,
        shapes: Shapes,
        design: Design,
        n_levels: np.ndarray,
        effects: np.ndarray | None = None,
        baseline: np.ndarray | None = None,
    ) -> None:
        self.matrix, self.outcome, self.shapes, self.design = matrix, outcome, shapes, design
        self._fixed = effects
        self._baseline = shapes.cohort if baseline is None else baseline
        category = np.repeat(np.arange(len(n_levels)), n_levels + 1)
        self.regressions = [Regression.of_baseline(shapes, category)] * len(shapes.scale.shares)
        self._firsts = np.cumsum(n_levels + 1) - n_levels
        self._is_shared = self._shared_levels()
        n_blocks = 1 + max(len(matrix) // _BLOCK_ROWS, len(matrix) * len(design) // _BLOCK_VALUES)
        # Interleaved, so that each block has its share of every time.
        self._rows = [slice(i, None, n_blocks) for i in range(min(n_blocks, len(matrix)))]
        self._blocks: dict[int, Block] = {}
        self._sums: list[Sums] = []
        self._value = self._null_value = 0.0

    def offer(self, kinds: list[Kind], design: Design, solve: bool = False) -> None:
        """Add candidates for every cause, on a `design` whose first features are as before."""
        self.regressions = [r.offered(kinds, solve) for r in self.regressions]
        if design is not self.design:
            self.design = design
            self._blocks = {
                i: b._replace(features=design(self.matrix[b.rows])) for i, b in self._blocks.items()
            }

    def run(self, most: int = 0, rough: bool = False) -> None:
        """Step until little is left to gain. A `rough` fit may leave out rows of a long table."""
        share = max(
            _FIRST_ROWS / len(self.matrix), _FIRST_EVENTS / np.count_nonzero(self.outcome.events)
        )
        most = most or T["most"]
        if share < 0.4:
            self._iterate(int(np.ceil(share * len(self._rows))), most)
        if share >= 0.4 or not rough:
            self._iterate(len(self._rows), most)

    def discount_clusters(self) -> None:
        """Lower the weights as far as a subject's rows repeat what each other say."""
        subjects, residuals = self.outcome.subjects, np.empty(len(self.matrix))
        if subjects is None:
            return
        for block, fit in self._fits(len(self._rows)):
            residuals[block.rows] = fit.slope.sum(axis=(0, 1))
        ratio = np.square(np.bincount(subjects, residuals)).sum() / (residuals @ residuals + 1e-30)
        if ratio > 1.1:
            self.outcome = replace(self.outcome, weights=self.outcome.weights_or_one / ratio)
            self._blocks, self._null_value = {}, self._null_value / ratio

    def model(self, regressions: list[Regression] | None = None) -> LayeredHazard:
        """Return the baseline with the additive layer and the levels."""
        table, levels, baseline = self._arrays(regressions or self.regressions)
        model = replace(LayeredHazard.of_cohort(self.shapes), baseline=baseline)
        model = model.plus(Additive(self.design, table).pruned()) if table.any() else model
        return model.plus(Levels(self._firsts, levels)) if levels.any() else model

    def without(
        self, rows: np.ndarray, likelihood: Likelihood, log_rates: np.ndarray
    ) -> LayeredHazard:
        """Return the `model` that leaves out `rows`, by one Newton step from the end of a `run`."""
        fit, sums = likelihood(log_rates), [r.sums(len(self.design)) for r in self.regressions]
        for part in np.array_split(
            np.arange(len(rows)), 1 + len(rows) * len(self._rows) // len(self.matrix)
        ):
            own = slice(part[0], part[-1] + 1)
            matrix = self.matrix[rows[own]]
            features, levels = self.design(matrix), self._indicators(matrix)
            for each, slope, curvature in zip(sums, fit.slope, fit.curvature, strict=True):
                each.add(features, levels, slope[:, own], curvature[:, own])
        parts = zip(self.regressions, self._sums, sums, strict=True)
        return self.model([r.at_top(r.quadratic(a).without(r.quadratic(b))) for r, a, b in parts])

    def less(self, name: str) -> "Newton":
        """Return the fit without the kinds of this `name`, and leave this one as it is."""
        if not any(r.values[r.names == name].any() for r in self.regressions):
            return self
        other = copy.copy(self)
        other.regressions = [r.less(name) for r in self.regressions]
        other.run(6)
        return other

    def chance_of_signal(self) -> float:
        """Return the posterior chance, from even odds, that the covariates matter at all."""
        cost = sum(r.penalty(r) + r.complexity for r in self.regressions)
        return float(expit(np.log(T["odds"]) + self._value - self._null_value - cost))

    def _iterate(self, n_blocks: int, most: int) -> None:
        """End at a point whose likelihood and sums are known, and not on an untried step."""
        self._sweep(n_blocks)
        best = -np.inf
        for count in range(most):
            earlier, value, sums = self.regressions, self._value, self._sums
            later, gains = zip(*map(Regression.stepped, earlier, sums), strict=True)
            freedom = sum(r.freedom for r in later)
            enough = T["tol"] + T["rt"] * freedom
            if T.get("v"):
                print(
                    count,
                    round(value, 1),
                    round(sum(gains), 2),
                    len(earlier[0].active),
                    round(freedom, 1),
                )
            if sum(gains) < enough or (count > 3 and value - freedom < best + enough):
                self.regressions = [
                    replace(a, freedom=b.freedom, complexity=b.complexity)
                    for a, b in zip(earlier, later, strict=True)
                ]
                return
            best, self.regressions = value - freedom, list(later)
            for _ in range(10):
                self._sweep(n_blocks)
                saved = sum(
                    b.penalty(a) - b.penalty(b)
                    for a, b in zip(earlier, self.regressions, strict=True)
                )
                if self._value - value + saved > -1 - 3 * enough:
                    break
                self.regressions = list(map(Regression.towards, self.regressions, earlier))
            else:
                self.regressions, self._value, self._sums = earlier, value, sums
                return

    def _sweep(self, n_blocks: int) -> None:
        self._value, self._sums = 0.0, [r.sums(len(self.design)) for r in self.regressions]
        for block, fit in self._fits(n_blocks):
            self._value += fit.values.sum()
            for sums, slope, curvature in zip(self._sums, fit.slope, fit.curvature, strict=True):
                sums.add(block.features, block.levels, slope, curvature)
        if not self._null_value:
            self._null_value = self._value * len(self._rows) / n_blocks

    def _fits(self, n_blocks: int) -> Iterator[tuple[Block, Fit]]:
        table, levels, baseline = self._arrays(self.regressions)
        for block in map(self._block, range(n_blocks)):
            effects = table @ block.features
            if block.levels is not None:
                effects[:, 0] += levels @ block.levels
            if self._fixed is not None:
                effects += self._fixed[..., block.rows]
            yield block, block.likelihood(self.shapes.log_rates(effects, baseline))

    def _arrays(self, regressions: list[Regression]) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each cause's table of coefficients, its levels and its baseline."""
        parts = [(r.table(len(self.design)), r.levels, r.baseline()) for r in regressions]
        table, levels, baseline = (
            np.stack(part, dtype=np.float32) for part in zip(*parts, strict=True)
        )
        return table, levels, self._baseline + baseline

    def _block(self, i: int) -> Block:
        if i in self._blocks:
            return self._blocks[i]
        rows = self._rows[i]
        matrix, likelihood = (
            np.ascontiguousarray(self.matrix[rows]),
            Likelihood(self.shapes.scale, self.outcome.take(rows)),
        )
        block = Block(rows, self.design(matrix), self._indicators(matrix), likelihood)
        if (i + 1) * (block.features.size + likelihood.exposure.size) <= _KEPT_VALUES:
            self._blocks[i] = block
        return block

    def _indicators(self, matrix: np.ndarray) -> Any:
        if not len(self._firsts):
            return None
        at = level_positions(matrix, self._firsts)
        starts, shape = np.arange(0, at.size + 1, at.shape[1]), (len(self._is_shared), len(at))
        return sparse.csc_array((self._is_shared[at.ravel()], at.ravel(), starts), shape)

    def _shared_levels(self) -> np.ndarray:
        """Return 1 for each level that two subjects have. Any other would only name a person."""
        size, subjects = len(self.regressions[0].levels), self.outcome.subjects
        subjects = np.arange(len(self.matrix)) if subjects is None else subjects
        at, someone = level_positions(self.matrix, self._firsts), np.zeros(size, int)
        someone[at] = subjects[:, None]
        return np.float32(np.bincount(at[someone[at] != subjects[:, None]], minlength=size) > 0)
