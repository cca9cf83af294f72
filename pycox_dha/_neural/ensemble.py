"""How the estimator trains its `BlendNet`, so that nobody has to tune it.

Each member holds out its own fold. That gives every row a held-out prediction from every expert,
which decides when each expert stops, and how much each counts.
"""

import math
from collections.abc import Iterable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.subjects import assign_folds
from pycox_dha._neural.blend_net import BlendNet
from pycox_dha._neural.calibration import fit_terms
from pycox_dha._neural.hazard_objective import HazardLabels, HazardObjective
from pycox_dha._torch.layers import Features
from pycox_dha._torch.modes import evaluating, seeded, training
from pycox_dha._training.batches import Batch, MemoryBatches
from pycox_dha._training.feeds import default_batch_size, hold_out
from pycox_dha._training.objective import Output, Rows, RunningLoss
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.trainer import Scores, Task, Trainer
from pycox_dha._training.weights import BestWeights

_LARGE = 50_000  # from this many rows, one member an expert is as good as five
_EPOCH_ROWS = 2**18  # an epoch is a random draw of at most this many rows
_LASSO = 0.3  # the additive expert's group penalty, per square root of the number of events
_BLEND_PRIOR = 30.0  # precision of the pull towards equal shares


@torch.inference_mode(False)
def sized_net(matrix: np.ndarray, outcome: Outcome, n_causes: int, seed: int) -> BlendNet:
    """Return an untrained net that suits these rows."""
    n_rows, n_columns = matrix.shape
    n_subjects = n_rows if outcome.subjects is None else int(outcome.subjects.max()) + 1
    if n_subjects < 5:
        raise ValueError(f"DHA needs at least 5 subjects, but n_samples={n_subjects}.")
    features = Features(n_columns, 8 if n_columns <= 500 else 1)
    features.adapt(matrix)
    with seeded(seed, torch.device("cpu")):
        net = BlendNet(
            n_columns,
            features.out_features,
            width=128 if n_rows >= _LARGE else 64,
            n_members=1 if n_rows >= _LARGE else 5,
            n_terms=16 if np.count_nonzero(outcome.events) >= 20_000 else 8,
            n_causes=n_causes,
        )
    net.features = features
    return net


@torch.inference_mode(False)
def fit_blend(
    objective: HazardObjective, matrix: np.ndarray, outcome: Outcome, seed: int, verbose: bool
) -> None:
    """Train the objective's `BlendNet`, and set its experts' shares."""
    net = cast(BlendNet, objective.net)
    objective.describe(matrix, one_batch=False)
    inputs = objective.read((matrix, outcome)).inputs
    objective.adapt(inputs, outcome)
    net.span = net.span.new_tensor(objective.scale.net_time(objective.scale.levels[[0, -1]]))
    if net.n_members == 1:
        train, held = hold_out(objective, outcome)
        folds = torch.ones(len(outcome), dtype=torch.long).index_fill_(0, held, 0)
    else:
        folds = torch.from_numpy(assign_folds(outcome, net.n_members, seed))
        train, held = torch.arange(len(folds)), folds.argsort(stable=True)
    data = objective.encode(Rows(inputs, outcome, (folds,)))
    size = default_batch_size(objective, len(outcome))
    batches = MemoryBatches(data, train, size, True, _EPOCH_ROWS)
    optimizer = torch.optim.AdamW(net.parameters(), lr=0.01, weight_decay=0.05, fused=True)
    lasso = _LASSO * math.sqrt(np.count_nonzero(outcome.events)) / len(outcome)
    with training(seed, objective.device), tqdm(None, "Training", disable=not verbose) as bar:
        task = _Blend(objective, MemoryBatches(data, held, 8224, False), len(batches), lasso, bar)
        Trainer(objective.module, optimizer, task, Ranks(False)).run(batches)
        task.finish(int(np.count_nonzero(outcome.events)))
        bar.total = bar.n  # known only now


class _Blend(Task):
    """Trains all members side by side. A batch's one extra target is its rows' folds."""

    def __init__(
        self, objective: HazardObjective, held: MemoryBatches, steps: int, lasso: float, bar: tqdm
    ) -> None:
        self.objective, self.held, self.lasso, self.bar = objective, held, lasso, bar
        self.net = net = cast(BlendNet, objective.net)
        self.best = [BestWeights(expert, steps) for expert in net.experts]
        self.going = list(range(len(self.best)))  # the experts that have not stopped
        self.running = RunningLoss(objective)

    def score(self, batch: Batch) -> Scores:
        """Score every member on the rows outside its fold, as one long batch."""
        net, clock = self.net, self.objective.clock(batch.labels)
        (x,), (folds,) = batch.inputs, batch.extras
        features = net.features(x)
        terms = torch.cat([net.experts[expert](features) for expert in self.going])
        values = net.at_times(terms, self.objective.net_time(clock)).flatten(0, 1)
        member = torch.arange(len(terms), device=x.device)[:, None] % net.n_members
        labels = HazardLabels._make(torch.stack(batch.labels).repeat(1, len(terms)))
        labels = labels._replace(weights=labels.weights * (folds != member).flatten())
        output = Output(values, clock.repeat(len(terms), 1))
        loss = self.objective.loss(output, labels, [output]) * len(terms)
        if 0 in self.going:
            weights = net.get_parameter("experts.0.weights.0")
            loss = loss + self.lasso * (weights.square().sum(dim=2) + 1e-6).sqrt().sum()
        return {"loss": loss}

    def on_scores(self, scores: dict[str, float]) -> bool:
        """Stop each expert on its own held-out loss."""
        self.objective.review_gamma(Ranks(False))
        with torch.no_grad(), evaluating(self.net):
            for batch in self.held:
                by_epoch = [self._held_out(m.net, batch, self.going) for m in self.running.modules]
                for expert, *outputs in zip(self.going, *by_epoch, strict=True):
                    self.running.loss(outputs, batch, str(expert))
        losses = self.running.end_epoch(Ranks(False))
        self.bar.set_postfix(validation_loss=f"{min(losses.values()):.4f}", refresh=False)
        self.bar.update()
        self.going = [
            e for e in self.going if not self.best[e].stalled(losses[str(e)], self.held.size)
        ]
        return not self.going

    def finish(self, n_events: int) -> None:
        """Set the experts' shares and each cause's level by held-out likelihood."""
        for best in self.best:
            best.restore()
        net, objective, batches = self.net, self.objective, list(self.held)
        with torch.no_grad():
            outputs = [self._held_out(net, batch, range(len(self.best))) for batch in batches]
        labels = HazardLabels(*torch.cat([torch.stack(b.labels) for b in batches], dim=1).cpu())
        clock = torch.cat([each[0].clock for each in outputs]).cpu()
        experts = torch.cat([torch.stack([e.values for e in each], 3) for each in outputs]).cpu()
        equal, ones = [Output(experts.mean(dim=3), clock)], torch.ones_like(clock)[..., None]

        def loss(values: Tensor) -> Tensor:
            return objective.loss(Output(values, clock), labels, equal) * len(clock)

        start = np.full(len(self.best), 1 / len(self.best))
        shares, (shift,) = fit_terms(
            loss, 0 * equal[0].values, experts, ones, start, _BLEND_PRIOR, 0, 2
        )
        net.blend, net.shift = net.blend.new_tensor(shares), net.shift.new_tensor(shift)
        if objective.strength.gamma != 1:
            blended = Output(experts @ net.blend.cpu() + net.shift.cpu(), clock)
            objective.calibrate_to(batches[0].inputs, blended, labels, n_events, None, Ranks(False))

    def _held_out(self, net: Any, batch: Batch, experts: Iterable[int]) -> list[Output]:
        """Return each expert's output from the members that never saw these rows."""
        (x,), (folds,), clock = batch.inputs, batch.extras, self.objective.clock(batch.labels)
        parts = net.features(x).split(folds.bincount().tolist())  # they are sorted by fold
        terms: Tensor = torch.cat(
            [
                torch.cat([net.experts[e](part, fold) for fold, part in enumerate(parts)], dim=1)
                for e in experts
            ]
        )
        return [Output(v, clock) for v in net.at_times(terms, self.objective.net_time(clock))]
