"""The one training loop. It knows a module and a function that scores a batch, and no model."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from pycox_dha._torch.modes import evaluating
from pycox_dha._training.batches import Batch
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.weights import WeightAverage

MAX_EPOCHS = 1000
Scores = dict[str, Tensor]


class Means:
    """Weighted means of batch scores, summed on the device."""

    def __init__(self) -> None:
        self._totals: dict[str, list[Any]] = {}

    def add(self, scores: Scores, rows: float, mass: Tensor | float) -> None:
        """Count a batch: the ``"loss"`` by its `mass`, and other scores by its `rows`."""
        for name, score in scores.items():
            weight = mass if name == "loss" else rows
            total = self._totals.setdefault(name, [0.0, 0.0])
            total[0] += torch.as_tensor(score).detach() * weight
            total[1] += weight

    def result(self, ranks: Ranks) -> dict[str, float]:
        """Return the means over all processes. A score that had no weight is left out."""
        parts = ranks.gather({name: np.array([*map(float, t)]) for name, t in self._totals.items()})
        sums: dict[str, Any] = {
            name: sum(p[name] for p in parts if name in p) for part in parts for name in part
        }
        return {name: float(total / weight) for name, (total, weight) in sums.items() if weight}


class Task:
    """What a `Trainer` is to do. Each ``on_`` method may return True to stop."""

    def score(self, batch: Batch) -> Scores:
        """Return a training batch's ``"loss"``, and any other scores."""
        raise NotImplementedError

    def mass(self, batch: Batch) -> Tensor | float:
        """Return how much a batch's loss counts in a mean over batches."""
        return batch.size

    def on(self, moment: str) -> bool:
        """React to ``on_epoch_start``, ``on_batch_start``, ``before_step`` or ``on_batch_end``."""
        return False

    def on_scores(self, scores: dict[str, float]) -> bool:
        """React to the end of an epoch, given its mean scores. The module holds the average."""
        return False


class Trainer:
    """Minimises a task's loss over a module's weights, in step with any other processes."""

    def __init__(
        self, module: nn.Module, optimizer: Any, task: Task, ranks: Ranks, average: bool = True
    ) -> None:
        self.module, self.optimizer, self.task, self.ranks = module, optimizer, task, ranks
        self._average = WeightAverage(module) if average else None
        self._score: Callable[[Batch], Scores] = ranks.together(module, task.score)
        self._has_batch_norm = any(isinstance(m, nn.BatchNorm1d) for m in module.modules())
        self._stop = False

    def run(self, batches: Iterable[Batch], epochs: int | None = None) -> None:
        """Train until the task says stop, for at most `epochs`, and end in evaluation mode."""
        try:
            for _ in range(MAX_EPOCHS if epochs is None else epochs):
                if self.ranks.any(self._stop or self.task.on("on_epoch_start")):
                    break
                scores = self._epoch(batches)
                if self.ranks.any(self._stop):
                    break
                self._stop = self.task.on_scores(scores)
        finally:
            self.module.eval()
            self.module.zero_grad()

    def _epoch(self, batches: Iterable[Batch]) -> dict[str, float]:
        task, means, alone = self.task, Means(), self.ranks.size == 1
        self._show_average(False)
        self.module.train()
        try:
            # Processes learn of a stop together, at the next batch.
            for batch, share in self.ranks.in_step(batches, lambda: self._stop):
                self._stop = task.on("on_batch_start")
                if self._stop and alone:
                    break
                self.optimizer.zero_grad()
                if self._has_batch_norm and batch.size == 1:
                    with evaluating(self.module):
                        scores = self._score(batch)
                else:
                    scores = self._score(batch)
                (scores["loss"] if share == 1 else scores["loss"] * share).backward()
                self._stop |= task.on("before_step")
                if self._stop and alone:
                    break
                self.optimizer.step()
                if self._average:
                    self._average.update()
                if share:
                    means.add(scores, batch.size, task.mass(batch))
                self._stop |= task.on("on_batch_end")
        finally:
            self._show_average(True)
        self.ranks.share_buffers(self.module)
        return means.result(self.ranks)

    def _show_average(self, average: bool) -> None:
        if self._average:
            self._average.show(average)
