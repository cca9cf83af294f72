"""DeepSurv: a net's log risk, its reweighted partial likelihood and its baseline."""

import math
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from pycox_dha._curves.query import Source
from pycox_dha._curves.steps import StepCurves, step_source
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._maths.breslow import Baseline
from pycox_dha._torch.inputs import Inputs
from pycox_dha._torch.layers import weight_sum
from pycox_dha._torch.modes import evaluating
from pycox_dha._training.batches import Batch
from pycox_dha._training.objective import Objective, Output, Rows, as_float64
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.samples import StreamSample


class CoxLabels(NamedTuple):
    """`ranks` orders the durations, which single precision could tie."""

    durations: Any
    events: Any
    weights: Any
    ranks: Any


class CoxObjective(Objective):
    """``H(x, t) = exp(net(x)) baseline(t)``."""

    # Risk sets and the weights' reference come from the batch, and small ones inflate effects.
    least_batch_size = 256
    latest: float | None = None  # where the default times end, if not with the follow-up
    _baseline: Baseline | None = None
    _weight_sum = 0.0  # of the net that the baseline belongs to

    @property
    def baseline(self) -> Baseline:
        """The cumulative hazard at a score of 0."""
        if self._baseline is None:
            raise NotFittedError(
                "There is no baseline. Call `fit`, or `compute_baseline_hazards(input, target)`."
            )
        if not math.isclose(weight_sum(self.net), self._weight_sum, rel_tol=1e-12):
            raise ValueError(
                "The net's weights have changed since its baseline was computed. "
                "Call `compute_baseline_hazards(input, target)` with the training rows."
            )
        return self._baseline

    @baseline.setter
    def baseline(self, baseline: Baseline) -> None:
        self._baseline, self._weight_sum = baseline, weight_sum(self.net)

    def adapt(self, inputs: Inputs, outcome: Outcome) -> None:
        super().adapt(inputs, outcome)
        self._baseline = self.latest = None

    def labels(self, outcome: Outcome) -> CoxLabels:
        if outcome.entry is not None:
            raise ValueError("HarmonicCoxPH does not take `entry`. Use DHA or HarmonicCoxFitter.")
        ranks = np.unique(outcome.durations, return_inverse=True)[1]
        weights = outcome.weights_or_one / self.mean_weight
        return CoxLabels(outcome.durations, outcome.events, weights, ranks)

    def output(self, module: nn.Module, batch: Batch) -> Output:
        return Output(module(*batch.inputs))

    def loss(self, output: Output, labels: CoxLabels, weighting: Sequence[Output]) -> Tensor:
        risk = None if len(weighting) == 1 else sum(o.values for o in weighting) / len(weighting)
        return self.criterion(
            output.values, labels.ranks, labels.events, weights=labels.weights, log_risk=risk
        )

    def mass(self, batch: Batch) -> Tensor:
        return batch.labels.events @ batch.labels.weights

    def calibrate(self, rows: Iterable[Rows], ranks: Ranks) -> None:
        if isinstance(rows, list):
            ((inputs, outcome),) = rows
            mine = outcome, self.scores(inputs)
        else:
            sample = StreamSample()
            for inputs, outcome in rows:
                sample.add(outcome, self.scores(inputs))
            mine = sample.result()
        outcomes, parts = zip(*ranks.gather(mine), strict=True)
        outcome, scores = as_outcome(Outcome.join(list(outcomes))), np.concatenate(parts)
        weights = self.reweighting.of_scores(scores, outcome.weights) * outcome.weights_or_one
        self.baseline = Baseline.fit(outcome, scores, weights)

    @torch.no_grad()
    def scores(self, input: Any, batch_size: int | None = None, eval_: bool = True) -> np.ndarray:
        """Return the log risks of a user's `input`, shape (n,)."""
        predict = getattr(self.net, "predict", self.net)  # as torchtuples does
        with evaluating(self.net, enabled=eval_):
            chunks = self.chunks(input, 8224 if batch_size is None else batch_size)
            scores = torch.cat([predict(*inputs) for inputs in chunks])
        if scores.numel() != len(scores):
            raise ValueError(f"The net must give one score a row, not {tuple(scores.shape)}.")
        return as_float64(scores).reshape(-1)

    def source(
        self,
        input: Any,
        batch_size: int | None = None,
        eval_: bool = True,
        baseline: Baseline | None = None,
    ) -> Source[StepCurves]:
        times = (baseline := baseline or self.baseline).times
        times = times if self.latest is None else times[times <= self.latest]
        return step_source(baseline, self.scores(input, batch_size, eval_), times)

    def learned(self) -> dict[str, Any]:
        return super().learned() | {"baseline": self._baseline, "weight_sum": self._weight_sum}

    def restore(self, learned: dict[str, Any]) -> None:
        super().restore(learned)
        self._baseline, self._weight_sum = learned["baseline"], learned["weight_sum"]
