"""One cause's coefficients, their prior variances, and which of them are worth solving for."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from pycox_dha._layers.quadratic import Quadratic, Sums
from pycox_dha._layers.shapes import Shapes
from pycox_dha._layers.shrinkage import level_variance, log_evidence, shrunk_variances

_MOST_SOLVED, _MOST_NEW = 1500, 120  # in a step, unless more than that are solved already
_INHERITED = 1.0  # of a column's squared changes over time: its straight term's least variance
_FREE = 100.0  # the variance of the intercept


class Kind(NamedTuple):
    """Coefficients that share a prior. Each multiplies one feature and one shape in time.

    Attributes
    ----------
    name
    features, shapes, terms, sizes : shape (m,)
        `terms` numbers the groups that stay or go together, and `sizes` scales their variance.
    usual, absent
        As in `shrunk_variances`.
    """

    name: str
    features: np.ndarray
    shapes: np.ndarray
    terms: np.ndarray
    sizes: np.ndarray
    usual: float
    absent: float


@dataclass(frozen=True, eq=False)
class Regression:
    """Coefficients with normal priors: the baseline's, and then each kind's.

    Attributes
    ----------
    kinds
        The first is the baseline, less its intercept.
    features, which, values, variances : shape (coefficients,)
        Each one's feature and shape, its value and its prior variance.
    active
        The positions of those outside the baseline that are solved, by shape. The rest are 0.
    category, levels, level_variances : shape (levels,)
        For each level of the large categories, which one it is of, its effect and its prior.
    freedom
        The effective number of coefficients and levels.
    complexity
        What the penalised gain in log-likelihood must be cut by to give the log evidence.
    """

    shapes: Shapes
    kinds: tuple[Kind, ...]
    features: np.ndarray
    which: np.ndarray
    values: np.ndarray
    variances: np.ndarray
    active: np.ndarray
    category: np.ndarray
    levels: np.ndarray
    level_variances: np.ndarray
    freedom: float = 0.0
    complexity: float = 0.0

    @classmethod
    def of_baseline(cls, shapes: Shapes, category: np.ndarray) -> Self:
        """Return the cohort's own hazard, with room for a baseline and for levels."""
        which, n_local = np.arange(len(shapes.baseline)), len(shapes.local)
        is_local = which[1:] >= len(which) - n_local
        sizes = np.where(is_local, 0.3, which[1:] ** -3.0)
        kind = Kind("baseline", 0 * which[1:], which[1:], 1 * is_local, sizes, 0.03, 0.2)
        priors, levels = np.append(_FREE, 0.1 * sizes), np.zeros(len(category))
        none = which[:0]
        return cls(
            shapes,
            (kind,),
            0 * which,
            which,
            0.0 * which,
            priors,
            none,
            category,
            levels,
            levels + 0.05,
        )

    def offered(self, kinds: list[Kind], solve: bool = False) -> Self:
        """Return this with more candidates, which are solved at once if asked."""
        kinds = [kind for kind in kinds if len(kind.terms)]
        which = np.concatenate([self.which, *(kind.shapes for kind in kinds)])
        active = np.append(self.active, np.arange(len(self.which), len(which) * solve))
        return replace(
            self,
            kinds=(*self.kinds, *kinds),
            features=np.concatenate([self.features, *(kind.features for kind in kinds)]),
            which=which,
            values=np.append(self.values, np.zeros(len(which) - len(self.which))),
            variances=np.concatenate([self.variances, *(k.usual * k.sizes for k in kinds)]),
        )._solving(active)

    @property
    def solved(self) -> np.ndarray:
        """The positions of the baseline's coefficients and the active ones."""
        return np.append(np.arange(len(self.shapes.baseline)), self.active)

    def table(self, n_features: int) -> np.ndarray:
        """Return the coefficients outside the baseline, shape (shapes, features)."""
        table = np.zeros((len(self.shapes.effects), n_features), np.float32)
        table[self.which[self.active], self.features[self.active]] = self.values[self.active]
        return table

    def baseline(self) -> np.ndarray:
        """Return the log of the baseline over the cohort's hazard, shape (nodes,)."""
        return self.values[: len(self.shapes.baseline)] @ self.shapes.baseline

    def sums(self, n_features: int) -> Sums:
        """Return empty sums for the solved coefficients."""
        solved = self.features[self.active], self.which[self.active]
        return Sums(self.shapes, *solved, n_features, len(self.levels))

    def quadratic(self, sums: Sums) -> Quadratic:
        """Return the quadratic of `sums` that were taken at these values."""
        return sums.quadratic(self.values[self.solved], self.levels)

    def penalty(self, other: Regression) -> float:
        """Return minus the log of this one's prior at the `other`'s values."""
        own, levels = other.values**2 / self.variances, other.levels**2 / self.level_variances
        return (own.sum() + levels.sum()) / 2

    def towards(self, earlier: Regression) -> Self:
        """Return this with a third of the step that led here from `earlier`."""
        values, levels = self.values + 2 * earlier.values, self.levels + 2 * earlier.levels
        active = np.union1d(self.active, earlier.active)
        return replace(self, values=values / 3, levels=levels / 3)._solving(active)

    def less(self, name: str) -> Self:
        """Return this without the kinds of this `name`."""
        kept = self.names != name
        arrays = {
            part: getattr(self, part)[kept] for part in ("features", "which", "values", "variances")
        }
        kinds = tuple(kind for kind in self.kinds if kind.name != name)
        active = (np.cumsum(kept) - 1)[self.active[kept[self.active]]]
        return replace(self, kinds=kinds, active=active, **arrays)

    @property
    def names(self) -> np.ndarray:
        """The name of each coefficient's kind."""
        return np.repeat(["baseline", *(kind.name for kind in self.kinds)], self._counts)

    @property
    def n_categories(self) -> int:
        """The number of large categories."""
        return int(self.category.max(initial=-1)) + 1

    @property
    def _counts(self) -> list[int]:
        return [1, *(len(kind.terms) for kind in self.kinds)]

    def at_top(self, quadratic: Quadratic) -> Self:
        """Return this with the values that are likeliest under its priors."""
        values, solved = np.zeros_like(self.values), self.solved
        values[solved], levels = quadratic.top(self.variances[solved], self.level_variances)
        return replace(self, values=values, levels=levels)

    def step(self, sums: Sums) -> Step:
        """Return Newton's step from `sums` at these values, with the priors set again."""
        quadratic, solved, new = self.quadratic(sums), self.solved, self
        score, curvature = np.zeros((2, len(self.values)))
        rest = slice(len(self.shapes.baseline), None)
        score[rest] = sums.score[self.features[rest], self.which[rest]]
        curvature[rest] = sums.information[self.features[rest], self.which[rest]]
        for _ in range(2):
            new = new.at_top(quadratic)._with_new_priors(quadratic, score.copy(), curvature.copy())
        new = new.at_top(quadratic)
        change, shift = (new.values - self.values)[solved], new.levels - self.levels
        gain = change @ quadratic.hessian @ change / 2
        if len(shift):
            gain += shift @ (quadratic.cross @ change + quadratic.level_hessian @ shift / 2)
        # What each candidate does for the likelihood, or would do if it were solved.
        values = score * new.variances / (1 + new.variances * curvature)
        values[solved] = 1.5 * new.values[solved]  # a margin, so that none goes in and out by turns
        worth = values**2 * curvature / 2
        # Among many alike, to keep only those that look large would be to select on noise.
        most = int(min(_MOST_NEW + 2 * quadratic.hessian[0, 0], _MOST_SOLVED))  # twice the events
        is_many = [k.name == "straight" and 50 < len(k.terms) < most for k in self.kinds]
        ratio = (new.variances * curvature).clip(max=1) * np.repeat([0, *is_many], self._counts)
        active = _worth_solving(np.maximum(worth, ratio**2 / (1 + ratio) / 2), self.active)[:most]
        kept = np.zeros(len(worth), bool)
        kept[: rest.start] = kept[active] = True
        waiting = worth[active][new.values[active] == 0].sum()
        following = replace(new, values=new.values * kept)._solving(active)
        return Step(quadratic, new, following, gain, waiting, np.abs(np.r_[change, shift]).max())

    def _solving(self, active: np.ndarray) -> Self:
        return replace(self, active=active[np.argsort(self.which[active], kind="stable")])

    def _with_new_priors(
        self, quadratic: Quadratic, score: np.ndarray, information: np.ndarray
    ) -> Self:
        """Set the variances, given the `score` and `information` of the unsolved candidates.

        A solved coefficient ``b`` with posterior variance ``V`` and prior variance ``a`` has the
        score ``b / V`` and the information ``1 / V - 1 / a``.
        """
        solved, n_base = self.solved, len(self.shapes.baseline)
        prior = self.variances[solved]
        root = quadratic.root(prior, self.level_variances, self.n_categories)
        spread = np.einsum("ij,ij->j", root, root)
        score[solved], information[solved] = (
            self.values[solved] / spread,
            (1 / spread - 1 / prior).clip(0),
        )
        parts, evidences, start = [np.array([_FREE])], [], 1
        for kind in self.kinds:
            own = slice(start, start := start + len(kind.terms))
            part, evidence = shrunk_variances(
                score[own], information[own], kind.sizes, kind.terms, kind.usual, kind.absent
            )
            parts.append(part)
            evidences.append(evidence)
        variances = np.concatenate(parts).clip(1e-12)
        # An effect that changes over time is not likely to average 0.
        changing, straight = (self.names == name for name in ("changing", "straight"))
        sizes = np.bincount(self.features, changing * self.values**2)[self.features]
        variances = np.maximum(variances, _INHERITED * straight * sizes)
        variances[solved] = prior * (variances[solved] / prior) ** 0.7  # damped
        # The normal priors' Occam factor, and what the true priors' evidence differs by.
        active = self.active
        complexity = np.log(np.sqrt(prior) / root.diagonal())[n_base:].sum() - sum(evidences[1:])
        complexity += log_evidence(score[active], information[active], prior[n_base:]).sum()
        freedom, level_variances = np.sum(1 - spread / prior), self.level_variances.copy()
        for category in range(self.n_categories):
            mine = self.category == category
            known, variance = quadratic.level_hessian.diagonal()[mine], level_variances[mine]
            level_variances[mine] = level_variance(
                self.levels[mine] * (known + 1 / variance), known
            )
            freedom += np.sum(1 - 1 / (1 + variance * known))
            complexity += np.log1p(variance * known).sum() / 2
        return replace(
            self,
            variances=variances,
            level_variances=level_variances,
            freedom=freedom,
            complexity=complexity,
        )


class Step(NamedTuple):
    """One step of Newton's method.

    Attributes
    ----------
    top, following
        The `quadratic`'s top, and the same with the candidates that are worth solving next.
    gain, waiting
        The log-likelihood that the step should gain, and that the new candidates should.
    size
        The most that a coefficient moves.
    """

    quadratic: Quadratic
    top: Regression
    following: Regression
    gain: float
    waiting: float
    size: float


def _worth_solving(worth: np.ndarray, active: np.ndarray) -> np.ndarray:
    """Return all candidates but those whose total `worth` is slight, the best first.

    Their number can double.
    """
    ranked = np.argsort(worth, kind="stable")
    slight = 0.01 + 0.003 * np.minimum(worth, 3).sum()
    ranked = ranked[worth[ranked].cumsum() > slight][::-1]
    is_new = np.ones(len(worth), bool)
    is_new[active] = False
    is_new = is_new[ranked]
    return ranked[~is_new | (is_new.cumsum() <= max(_MOST_NEW, len(active)))]
