"""The one training loop."""

import copy
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torchtuples import callbacks as cb

from pycox_dha._torch.batches import Batch
from pycox_dha._torch.callbacks import Means, WeightAverage, checkpointers, finds_rate, is_loss
from pycox_dha._torch.ranks import Ranks

if TYPE_CHECKING:
    from pycox_dha._neural.fitting import NeuralModel


@contextmanager
def evaluating(*modules: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Put modules in evaluation mode, and afterwards give every layer back its own mode."""
    training = [layer for module in modules for layer in module.modules() if layer.training]
    for layer in training:
        layer.training = not enabled
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draw torch's random numbers from `seed`, if given, and leave the global state as it was."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None, device_type="cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
        yield


class Trainer:
    """Runs torchtuples' callback protocol over a model, with weight averaging and validation."""

    def __init__(
        self,
        model: "NeuralModel",
        ranks: Ranks,
        batches: Iterable[Batch],
        val_batches: Iterable[Batch] | None,
        n_batches: int,
    ) -> None:
        counts = ranks.gather(n_batches)
        if not min(counts):
            raise ValueError("There are too few rows to give every process a batch.")
        model.fit_info = {"batches_per_epoch": max(counts)}
        self.model, self.ranks = model, ranks
        self.batches, self.val_batches = batches, val_batches
        self._average = WeightAverage(model.module) if model.average_weights else None
        self._previous: nn.Module | None = None
        self._stop = False
        self._needs_two_rows = any(isinstance(m, nn.BatchNorm1d) for m in model.module.modules())

    def run(self, epochs: int, callbacks: dict[str, Any]) -> None:
        """Train for at most `epochs`. Raise `ValueError` if the loss diverges."""
        model = self.model
        hooks = model.callbacks = cb.TrainingCallbackHandler(
            model.optimizer, model.train_metrics, model.log, model.val_metrics, callbacks
        )
        hooks.give_model(model)
        together = self.ranks.wrap(model.module)
        self._stop = hooks.on_fit_start()
        loss = 0.0
        try:
            for _ in range(epochs):
                if self.ranks.any(self._stop or hooks.on_epoch_start()):
                    break
                scores = self._epoch(together, hooks)
                if self.ranks.any(self._stop):
                    break
                self._record(model.train_metrics, scores)
                self._record(model.val_metrics, self._validate())
                self._stop, loss = hooks.on_epoch_end(), scores["loss"]
        except KeyboardInterrupt:
            hooks.on_fit_end()
            raise
        hooks.on_fit_end()
        if not finds_rate(callbacks):
            finite = all(p.isfinite().all() for p in model.module.parameters())
            if not finite or abs(loss) > 1e6:
                raise self._diverged(loss if finite else math.nan)
            for watcher in checkpointers(callbacks):
                if watcher._iter_since_best and math.isinf(watcher.cur_best):
                    raise ValueError(
                        f"The score that {type(watcher).__name__} watches was NaN in every epoch, "
                        "so it has no best weights. Watch the loss, or mend the metric."
                    )

    def _epoch(self, together: nn.Module, hooks: Any) -> dict[str, float]:
        model, means = self.model, Means(self.model.metrics)
        self._show_average(False)
        model.module.train()
        model.loss.train()
        try:
            for batch, share in self.ranks.in_step(self.batches, lambda: self._stop):
                self._stop = hooks.on_batch_start()
                if self._stop and self.ranks.size == 1:
                    break
                model.optimizer.zero_grad()
                if self._needs_two_rows and len(batch.fields) == 1:
                    with evaluating(model.module):
                        model.batch_metrics = model._batch_metrics(together, batch, model.metrics)
                else:
                    model.batch_metrics = model._batch_metrics(together, batch, model.metrics)
                model.batch_loss = model.batch_metrics["loss"]
                (model.batch_loss if share == 1 else model.batch_loss * share).backward()
                self._stop |= hooks.before_step()
                if self._stop and self.ranks.size == 1:
                    break
                model.optimizer.step()
                if self._average:
                    self._average.update()
                if share:
                    means.add(model.batch_metrics, len(batch.fields), model._loss_mass(batch))
                self._stop |= hooks.on_batch_end()
        finally:
            self._show_average(True)
        self.ranks.share_buffers(model.module)
        return means.result(self.ranks)

    @torch.no_grad()
    def _validate(self) -> dict[str, float]:
        """Score the validation rows.

        Harmonic weights move with the model, so losses of different epochs do not compare. Each
        epoch is therefore scored against the one before, both under the same weights, and the
        loss recorded is the running sum of those differences.
        """
        model = self.model
        if self.val_batches is None:
            return dict.fromkeys(model.metrics, math.nan)
        means, n_rows = Means(model.metrics), 0
        with evaluating(model.module, model.loss):
            for batch in self.val_batches:
                scores = model._batch_metrics(model.module, batch, model.metrics, self._previous)
                means.add(scores, len(batch.fields), model._loss_mass(batch))
                n_rows += len(batch.fields)
            result = means.result(self.ranks)
            model.fit_info["val_rows"] = int(self.ranks.sum(torch.tensor(n_rows)))
            if not means.mass:
                raise ValueError(
                    "The validation data has no rows, or none of the events that a Cox loss needs. "
                    "Give other `val_data`, or `epochs` without it."
                )
            if self._previous is not None:
                for name in filter(is_loss, result):
                    result[name] += model.val_metrics.scores[name]["score"][-1]
                self._previous.load_state_dict(model.module.state_dict())
            elif model.gamma != 1:
                self._previous = copy.deepcopy(model.module)
        return result

    def _record(self, monitor: Any, scores: dict[str, float]) -> None:
        scored = monitor is self.model.train_metrics or self.val_batches is not None
        if scored and not math.isfinite(scores["loss"]) and not finds_rate(self.model.callbacks):
            raise self._diverged(scores["loss"])
        monitor.record(scores)

    def _show_average(self, average: bool) -> None:
        if self._average:
            self._average.show(average)

    def _diverged(self, loss: float) -> ValueError:
        rate = self.model.optimizer.param_groups[0]["lr"]
        return ValueError(
            f"Training diverged: the loss became {'NaN' if math.isnan(loss) else f'{loss:g}'} at a "
            f"learning rate of {rate:g}. Lower it with `model.optimizer.set_lr`, and check that "
            "the covariates are standardised."
        )


class EpochScores(cb.MonitorMetrics):
    """One side of the training log, filled in by the loop."""

    def on_epoch_end(self) -> None:
        pass

    def record(self, scores: dict[str, float]) -> None:
        """Append an epoch."""
        self.epoch += 1
        for name, score in scores.items():
            self.append_score(name, score)
