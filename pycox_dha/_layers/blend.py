"""Judges each layer on held-out rows, and finds the share that it earns there."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.subjects import assign_folds
from pycox_dha._layers.additive import Levels
from pycox_dha._layers.likelihood import Likelihood, Residual
from pycox_dha._layers.model import Layer, LayeredHazard
from pycox_dha._layers.newton import Newton
from pycox_dha._layers.shapes import Shapes

_FOLDS = 5
_MOST_ROWS = 2**19
_MEMBER_ROWS = 60_000  # over all members: a long table needs fewer of them
_USUAL_SHARE, _PULL = 0.35, 20.0  # the mean and the precision of a new layer's share
_SHARES = np.array([0, 0.1, 0.2, 0.3, 0.4, 0.55, 0.7, 0.85, 1, 1.15], np.float32)


class Verdict(NamedTuple):
    """A layer's share, and its held-out gain in log-likelihood with a standard error."""

    share: float
    gain: float
    error: float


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

    def __init__(self, matrix: np.ndarray, outcome: Outcome, shapes: Shapes) -> None:
        self._n_rows = n = len(matrix)
        self._rows = np.linspace(0, n - 1, min(n, _MOST_ROWS)).round().astype(int)
        self.matrix = matrix if n <= _MOST_ROWS else matrix[self._rows]
        self.outcome, self.shapes = outcome.take(self._rows), shapes
        self.folds = assign_folds(self.outcome, _FOLDS, 0)
        n_members = int(np.clip(round(_MEMBER_ROWS / n), 1, _FOLDS))
        self._held = [np.flatnonzero(self.folds == k) for k in range(n_members)]
        self._likelihoods = [Likelihood(shapes.scale, self.outcome.take(h)) for h in self._held]
        self._everyone: Likelihood | None = None
        self.members = [LayeredHazard.of_cohort(shapes)] * n_members
        self._log_rates = self._held_out(self.members)

    def take_additive(self, newton: Newton, share: float) -> Verdict:
        """Make the members this `share` of an additive fit, and judge it against those before."""
        before = self._values(self._log_rates)
        self.members = [newton.without(self._rows[held]).shrunk(share) for held in self._held]
        self._log_rates = self._held_out(self.members)
        return self._verdict(float(share), self._values(self._log_rates) - before)

    def start(self, k: int, n_shapes: int) -> Start:
        """Return where member k of a layer with `n_shapes` starts, with its level set right."""
        self._everyone = self._everyone or Likelihood(self.shapes.scale, self.outcome)
        member = self.members[k].yielded(n_shapes)
        events, expected = self._everyone(member.log_rates(self.matrix)).residual()
        factor = (events.sum(axis=(1, 2)).clip(0) + 0.1) / (expected.sum(axis=(1, 2)) + 0.1)
        expected *= factor[:, None, None]
        member = replace(member, baseline=member.baseline + np.log(factor)[:, None])
        return Start(n_shapes, member, Residual(events, expected))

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
        start = replace(
            model.yielded(starts[0].n_shapes), baseline=model.baseline + np.mean(shifts, axis=0)
        )
        self.members = [
            member.towards(own.member.plus(new), share)
            for member, own, new in zip(self.members, starts, layers, strict=True)
        ]
        self._log_rates = self._held_out(self.members)
        return model.towards(start.plus(layer), share)

    def _held_out(self, members: Sequence[LayeredHazard]) -> list[np.ndarray]:
        return [
            m.log_rates(self.matrix[held]) for m, held in zip(members, self._held, strict=False)
        ]

    def _values(self, log_rates: Sequence[np.ndarray]) -> np.ndarray:
        pairs = zip(self._likelihoods, log_rates, strict=False)
        return np.concatenate([likelihood(logs.copy()).values for likelihood, logs in pairs])

    def _verdict(self, share: float, by_row: np.ndarray) -> Verdict:
        rows, subjects = np.concatenate(self._held)[: len(by_row)], self.outcome.subjects
        by_subject = np.bincount(
            np.unique(rows if subjects is None else subjects[rows], return_inverse=True)[1], by_row
        )
        factor = self._n_rows / len(rows)
        return Verdict(
            share,
            float(factor * by_row.sum()),
            float(factor * by_subject.std() * np.sqrt(len(by_subject))),
        )
