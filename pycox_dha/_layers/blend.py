"""Judges each layer on held-out rows, and finds the share that it earns there."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.subjects import assign_folds
from pycox_dha._layers.additive import Additive, Design, Levels
from pycox_dha._layers.blocks import Blocks
from pycox_dha._layers.likelihood import Likelihood, Residual
from pycox_dha._layers.model import Layer, LayeredHazard
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.shapes import Shapes

_FOLDS = 5
_MOST_ROWS = 300_000
_MEMBER_ROWS = 60_000  # over all members: a long table needs fewer of them
_USUAL_SHARE, _PULL = 0.35, 20.0  # the mean and the precision of a new layer's share
_FACTORS = (0.85, 0.7, 0.55, 0.4, 0.25, 0.1, 0.01)  # the last keeps only a ranking
_SHARES = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1, 1.15], np.float32)


class Verdict(NamedTuple):
    """A layer's share, and its held-out gain in log-likelihood with a standard error."""

    share: float
    gain: float
    error: float


class Trial(NamedTuple):
    """An additive fit as judged: the model, its members, and what its levels were shrunk by."""

    model: LayeredHazard
    members: list[LayeredHazard]
    verdict: Verdict
    level_share: float


class Start(NamedTuple):
    """Where a layer with `n_shapes` starts: a member that has yielded to it, and what is left."""

    n_shapes: int
    member: LayeredHazard
    residual: Residual


class Blend:
    """The layers so far, as each of up to five members has them. Member k never saw fold k.

    Attributes
    ----------
    matrix, outcome, folds
        The rows that trees and nets see: all, or evenly spaced ones of a very long table.
    members
    """

    def __init__(
        self, matrix: np.ndarray, outcome: Outcome, shapes: Shapes, every_fold: bool
    ) -> None:
        self._n_rows = n = len(matrix)
        self._rows = np.linspace(0, n - 1, min(n, _MOST_ROWS)).round().astype(int)
        self.matrix = matrix if n <= _MOST_ROWS else matrix[self._rows]
        self.outcome, self.shapes = outcome.take(self._rows), shapes
        self.folds = assign_folds(self.outcome, _FOLDS, 0)
        n_members = _FOLDS if every_fold else int(np.clip(round(_MEMBER_ROWS / n), 1, _FOLDS))
        self._held = [np.flatnonzero(self.folds == k) for k in range(n_members)]
        self._likelihoods = [Likelihood(shapes.scale, self.outcome.take(h)) for h in self._held]
        self._everyone: Likelihood | None = None
        self.members = [LayeredHazard.of_cohort(shapes)] * n_members
        self._log_rates = self._held_out(self.members)

    def additive(self, newton: Newton, share: float) -> Trial:
        """Judge this `share` of an additive fit against the members so far.

        Its levels, and then its other terms, are shrunk further if they overfit: if that gains
        over 2 of log-likelihood on the held-out rows.
        """
        model = newton.model().shrunk(share)
        members = [newton.without(self._rows[held]).shrunk(share) for held in self._held]
        log_rates = self._held_out(members)
        value, kept = self._with_best_intercepts(log_rates)[0], {Levels: 1.0, Additive: 1.0}
        for kind in {type(layer): None for layer in reversed(model.layers)}:
            without = self._held_out([member.scaled(kind, 0) for member in members])
            best = value, 1.0, np.zeros(0)
            for factor in _FACTORS:
                trial, shift = self._with_best_intercepts(
                    [b + factor * (a - b) for a, b in zip(log_rates, without, strict=True)]
                )
                if trial <= best[0]:
                    break
                best = trial, factor, shift
            if best[0] > value + 2:
                value, kept[kind], shift = best
                model, *members = (
                    m.scaled(kind, kept[kind]).shifted(shift) for m in (model, *members)
                )
                log_rates = self._held_out(members)
        gains = self._values(log_rates) - self._values(self._log_rates)
        verdict = self._verdict(share * kept[Additive], gains)
        return Trial(model, members, verdict, kept[Levels])

    def adopt(self, members: list[LayeredHazard]) -> None:
        """Make these the members."""
        self.members, self._log_rates = members, self._held_out(members)

    def unseen(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the held-out rows of the whole table, and their members' effects and log rates."""
        pairs = zip(self.members, self._held, strict=True)
        effects = np.dstack([member.effects(self.matrix[held]) for member, held in pairs])
        return self._rows[np.concatenate(self._held)], effects, np.dstack(self._log_rates)

    def calibrated(self, model: LayeredHazard, design: Design) -> LayeredHazard:
        """Return `model` with a baseline for rows that it has not seen. `design` has no features.

        Effects that were fitted to a row know something of its outcome, so a baseline that suits
        the training rows is too high for new ones late in the follow-up.
        """

        def correction(rows: np.ndarray, log_rates: np.ndarray) -> np.ndarray:
            blocks = Blocks(
                self.matrix[rows, :0],
                self.outcome.take(rows),
                self.shapes.scale,
                design,
                design.used,
            )
            newton = Newton(blocks, self.shapes, lambda own: log_rates[..., own])
            newton.run()
            return newton.model().baseline

        held, everyone = np.concatenate(self._held), np.arange(len(self.matrix))
        change = correction(held, np.dstack(self._log_rates))
        if len(held) < len(everyone):  # held-out rows give the bias, and all rows the intercept
            seen = model.log_rates(self.matrix)
            change += correction(everyone, seen) - correction(held, seen[..., held])
        return model.shifted(change)

    def start(self, k: int, n_shapes: int) -> Start:
        """Return where member k of a layer with `n_shapes` starts, with its intercept set right."""
        self._everyone = self._everyone or Likelihood(self.shapes.scale, self.outcome)
        member = self.members[k].yielded(n_shapes)
        events, expected = self._everyone(member.log_rates(self.matrix)).residual()
        factor = (events.sum(axis=(1, 2)).clip(0) + 0.1) / (expected.sum(axis=(1, 2)) + 0.1)
        expected *= factor[:, None, None]
        return Start(n_shapes, member.shifted(np.log(factor)[:, None]), Residual(events, expected))

    def judge(self, starts: Sequence[Start], layers: Sequence[Layer]) -> Verdict:
        """Return how far to go towards the first few members' new `layers`, and what that gains.

        A pull towards a third of the way stands for what averaging gains and few rows cannot show.
        """
        ends = self._held_out(
            [s.member.plus(layer) for s, layer in zip(starts, layers, strict=True)]
        )
        values = np.array(
            [
                self._values(
                    [a + share * (b - a) for a, b in zip(self._log_rates, ends, strict=False)]
                )
                for share in _SHARES
            ]
        )
        pull = _PULL * any(not isinstance(each, Levels) for each in self.members[0].layers)
        best = np.argmax(values.sum(axis=1) - pull * (_SHARES - _USUAL_SHARE) ** 2 / 2)
        return self._verdict(round(float(_SHARES[best]), 2), values[best] - values[0])

    def accept(
        self,
        model: LayeredHazard,
        layer: Layer,
        starts: Sequence[Start],
        layers: Sequence[Layer],
        share: float,
    ) -> LayeredHazard:
        """Move each member by a `share` towards its new layer, and `model` towards their mean."""
        shifts = [s.member.baseline - m.baseline for s, m in zip(starts, self.members, strict=True)]
        start = model.yielded(starts[0].n_shapes).shifted(np.mean(shifts, axis=0))
        parts = zip(self.members, starts, layers, strict=True)
        self.adopt([member.towards(own.member.plus(new), share) for member, own, new in parts])
        return model.towards(start.plus(layer), share)

    def _held_out(self, members: Sequence[LayeredHazard]) -> list[np.ndarray]:
        return [
            m.log_rates(self.matrix[held]) for m, held in zip(members, self._held, strict=False)
        ]

    def _values(self, log_rates: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self._likelihoods, log_rates, strict=False)
        return np.concatenate([likelihood(logs.copy()).values for likelihood, logs in pairs])

    def _with_best_intercepts(self, log_rates: Sequence[np.ndarray]) -> tuple[float, np.ndarray]:
        """Return about the best likelihood that a shift of each cause gives, and those shifts."""
        fits = [own(logs.copy()) for own, logs in zip(self._likelihoods, log_rates, strict=True)]
        events, expected = (
            np.sum([np.sum(fit.residual(), (2, 3), float) for fit in fits], 0).clip(0) + 0.1
        )
        shift = np.log(events / expected)
        gain = events @ shift + np.sum(expected - events)
        return sum(fit.values.sum() for fit in fits) + gain, shift[:, None]

    def _verdict(self, share: float, by_row: np.ndarray) -> Verdict:
        rows = np.concatenate(self._held)[: len(by_row)]
        subjects = np.unique(self.outcome.subjects_or_rows[rows], return_inverse=True)[1]
        by_subject = np.bincount(subjects, by_row)
        factor = self._n_rows / len(rows)
        return Verdict(
            share,
            float(factor * by_row.sum()),
            float(factor * by_subject.std() * np.sqrt(len(by_subject))),
        )
