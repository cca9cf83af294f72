"""DeepSurv: a net's log risk, its reweighted partial likelihood and its baseline."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy.special import logsumexp
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from pycox_dha._curves.query import Source
from pycox_dha._curves.scope import Scope
from pycox_dha._curves.steps import StepCurves, step_source
from pycox_dha._data.outcome import Outcome, require_events
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.hazard_steps import MAX_SCORE, HazardSteps, relative_risk
from pycox_dha._maths.risk_sets import RiskSets
from pycox_dha._torch.inputs import Inputs, split_outputs
from pycox_dha._torch.layers import weight_sum
from pycox_dha._torch.modes import evaluating, full_precision
from pycox_dha._training.batches import Batch
from pycox_dha._training.objective import Objective, Output, Rows, as_float64, is_wide, unseen
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.samples import StreamSample


class CoxLabels(NamedTuple):
    """`ranks` orders the durations, which single precision could tie."""

    durations: Any
    events: Any
    weights: Any
    ranks: Any


class CoxObjective(Objective):
    """``H(x, t) = exp(g(net(x))) H(t | 0)``, where the `Baseline` holds ``g`` and ``H``."""

    # Risk sets and the weights' reference come from the batch, and small ones inflate effects.
    default_batch_size, least_batch_size = 256, 2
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
        scores, extras = split_outputs(module(*batch.inputs))
        return Output(scores.to(batch.labels.weights.dtype), extras=extras)

    def loss(self, output: Output, labels: CoxLabels, weighting: Sequence[Output]) -> Tensor:
        risk = None if len(weighting) == 1 else sum(o.values for o in weighting) / len(weighting)
        loss = self.criterion(
            output.values, labels.ranks, labels.events, weights=labels.weights, log_risk=risk
        )
        if self.net.training and self.strength.gamma == "auto":
            scores = output.values.detach().reshape(-1)
            mean = scores @ labels.weights / labels.weights.sum().clamp(min=1e-30)
            self.strength.show(scores - mean, labels.events, labels.weights)
        return loss

    def mass(self, batch: Batch) -> Tensor:
        return batch.labels.events @ batch.labels.weights

    def calibrate(
        self, rows: Iterable[Rows], ranks: Ranks, held: Iterable[Batch] | None, final: bool = True
    ) -> None:
        """Fit the baseline, without the harmonic weights."""
        if isinstance(rows, list):
            ((inputs, outcome, _),) = rows
            mine = outcome, self.scores(inputs)
        else:
            sample = StreamSample()
            for inputs, outcome, _ in rows:
                sample.add(outcome, self.scores(inputs))
            mine = sample.result()
        outcomes, parts = zip(*ranks.gather(mine), strict=True)
        outcome, scores = require_events(Outcome.join(list(outcomes))), np.concatenate(parts)
        is_event = outcome.events > 0
        log_risk = scores[is_event] - np.average(scores, weights=outcome.weights)
        weights, n_events = outcome.weights_or_one, len(log_risk)
        harmonic = self.settle_gamma(inputs, log_risk, weights[is_event], n_events, final)
        # Reweighting suits a score's scale to the low risks, and large ties shrink it.
        grouped = HazardSteps(RiskSets(outcome), scores, weights).is_grouped
        wide = is_wide(inputs, n_events)
        if (harmonic.power or grouped) and not wide:
            baseline = Baseline.calibrated(outcome, scores)
        else:
            baseline = Baseline.fit(outcome, scores, outcome.weights)
        criterion = self.unweighted()

        def loss_of(output: Output, batch: Batch) -> Callable[[float], Tensor]:
            _, events, weights, order = batch.labels
            values = output.values.new_tensor(baseline.log_risk(as_float64(output.values)))
            return lambda share: criterion(share * values, order, events, weights=weights)

        # Large ties would shrink the held-out rows' share too.
        share = self.held_out_share(None if grouped and not wide else held, ranks, loss_of, wide)
        link = np.array([[-MAX_SCORE, MAX_SCORE]] * 2) if baseline.link is None else baseline.link
        if wide:
            fresh = [self.scores(rows) for rows in unseen(inputs, held)]
            baseline = _through_cohort(
                outcome, share * np.concatenate([*chain(*ranks.gather(fresh))])
            )
        elif share < 1:
            baseline = Baseline.fit(outcome, share * baseline.log_risk(scores), outcome.weights)
        self.baseline = baseline if share == 1 else replace(baseline, link=link * [[1], [share]])
        self.scope = Scope(self.scope.span)

    @torch.no_grad()
    def scores(self, input: Any, batch_size: int | None = None, eval_: bool = True) -> np.ndarray:
        """Return the log risks of a user's `input`, shape (n,)."""
        predict = getattr(self.net, "predict", self.net)  # as torchtuples does
        with evaluating(self.net, enabled=eval_), full_precision(self.device):
            chunks = self.chunks(input, 8224 if batch_size is None else batch_size)
            scores = torch.cat([split_outputs(predict(*inputs))[0] for inputs in chunks])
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
        source = step_source(baseline, self.scores(input, batch_size, eval_), lambda: times)
        return self.scope.applied(source)

    def learned(self) -> dict[str, Any]:
        return super().learned() | {
            "baseline": self._baseline,
            "weight_sum": self._weight_sum,
        }

    def restore(self, learned: dict[str, Any], weights: dict[str, Tensor]) -> None:
        super().restore(learned, weights)
        self._baseline, self._weight_sum = learned["baseline"], learned["weight_sum"]
        self.latest = None


def _through_cohort(outcome: Outcome, scores: np.ndarray) -> Baseline:
    """Return the ``H`` for which ``mean(exp(-H exp(scores)))`` is the cohort's survival."""
    cohort = Baseline.fit(outcome, np.zeros(len(outcome)), outcome.weights)
    scores = np.quantile(scores, np.linspace(0.002, 0.998, 250))
    logs = np.linspace(-scores[-1] - 16, -scores[0] + 4, 2000)
    mean = -logsumexp(-relative_risk(logs[:, None] + scores), axis=1, b=1 / len(scores))
    found = np.interp(np.log(cohort.cumulative.clip(1e-300)), np.log(mean), logs)
    return replace(cohort, cumulative=np.exp(found) * (cohort.cumulative > 0))
