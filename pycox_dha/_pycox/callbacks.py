"""torchtuples' callbacks and log, driven by our trainer.

This is the only file that touches private parts of torchtuples.
"""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
import torchtuples as tt
from torch import Tensor
from torchtuples import callbacks as cb

from pycox_dha._torch.inputs import wants_numpy
from pycox_dha._torch.modes import evaluating
from pycox_dha._training.batches import Batch
from pycox_dha._training.feeds import Feed
from pycox_dha._training.objective import Objective, RunningLoss
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.trainer import Means, Scores, Task
from pycox_dha._training.weights import BestWeights


class Callbacks:
    """A user's list or mapping of callbacks, and what it implies for a fit."""

    def __init__(self, callbacks: Any) -> None:
        self.named = dict(cb.CallbackHandler(callbacks or []).items())
        every = self.named.values()
        # `EarlyStopping`, `BestWeights` and their kin watch a score, and keep its best weights.
        self.watchers = [c for c in every if isinstance(c, cb._ActionOnBestMetric)]
        self.stop = any(isinstance(c, cb.EarlyStopping | cb.EarlyStoppingCycle) for c in every)
        self.find_rate = any(isinstance(c, cb.LRFinder) for c in every)
        self.need_validation = any(c.dataset == "val" and not _own_score(c) for c in self.watchers)


class Session(Task):
    """One fit of a torchtuples `model`: its callbacks, its log and its validation."""

    def __init__(
        self,
        model: Any,
        objective: Objective,
        feed: Feed,
        ranks: Ranks,
        callbacks: Callbacks,
        score: Callable[[Batch], Scores],
        stop_when_stalled: bool,
    ) -> None:
        self.model, self.objective, self.feed, self.ranks = model, objective, feed, ranks
        self.callbacks, self._score = callbacks, score
        best = BestWeights(objective.module, feed.steps, objective.least_patience)
        self.best = best if stop_when_stalled else None
        self.running, self.validating, self.loss = RunningLoss(objective), False, 0.0
        # Checkpoints that a callback would delete at the end need never reach the disk.
        self.checkpoints: dict[Any, Any] = {
            c.file_path: None for c in callbacks.watchers if c.rm_file or ranks.rank
        }
        for watcher in callbacks.watchers:  # which may still be watching an earlier fit
            watcher.get_score = watcher.get_score if _own_score(watcher) else None
            watcher.cur_best = math.inf if watcher.minimize else -math.inf
            watcher._iter_since_best = 0
        named = {
            name: _StopIfTrainingExplodes(c.threshold, c.metric)
            if type(c) is cb.StopIfExplodeOrNan and feed.val is None
            else c
            for name, c in callbacks.named.items()
        }
        model.fit_info = {"batches_per_epoch": feed.steps}
        model.callbacks = cb.TrainingCallbackHandler(
            model.optimizer, model.train_metrics, model.log, model.val_metrics, named
        )
        model.callbacks.give_model(model)

    def score(self, batch: Batch) -> Scores:
        scores = self.model.batch_metrics = self._score(batch)
        self.model.batch_loss = scores["loss"]
        if self.callbacks.find_rate:  # whose `tolerance` must not depend on the unit of time
            self.model.batch_loss = scores["loss"] - self.objective.null_loss(batch)
        return scores

    def mass(self, batch: Batch) -> Tensor | float:
        return self.objective.mass(batch)

    def on(self, moment: str) -> bool:
        return bool(getattr(self.model.callbacks, moment)())

    def on_scores(self, scores: dict[str, float]) -> bool:
        self.loss = scores.get("loss", math.nan)
        self.objective.review_gamma(self.ranks)
        held, n_rows = dict.fromkeys(scores, math.nan), 0
        if self.feed.val is not None:
            held, n_rows = self._validate()
        for loss in [self.loss, held["loss"]][: 1 + bool(n_rows)]:
            if not math.isfinite(loss) and not self.callbacks.find_rate:
                raise self._diverged(loss)
        self.model.train_metrics.record(scores)
        self.model.val_metrics.record(held)
        stalled = self.best is not None and self.best.stalled(held["loss"], n_rows)
        return self.on("on_epoch_end") or stalled

    def end(self) -> None:
        """Restore the best weights, and raise `ValueError` if there are no usable ones."""
        if self.best is not None:
            self.best.restore()
        self.on("on_fit_end")
        if self.callbacks.find_rate:  # which diverges on purpose
            return
        finite = all(p.isfinite().all() for p in self.objective.module.parameters())
        if not finite or abs(self.loss) > 1e6:
            raise self._diverged(self.loss if finite else math.nan)
        for watcher in self.callbacks.watchers:
            if watcher._iter_since_best and math.isinf(watcher.cur_best):
                raise ValueError(
                    f"The score that {type(watcher).__name__} watches was NaN in every epoch, "
                    "so it has no best weights. Watch the loss, or mend the metric."
                )

    @torch.no_grad()
    def _validate(self) -> tuple[dict[str, float], int]:
        means, n_rows, self.validating = Means(), 0, True
        with evaluating(self.objective.module):
            for batch in self.feed.val or ():
                means.add(self._score(batch), batch.size, self.mass(batch))
                n_rows += batch.size
        self.validating, scores = False, means.result(self.ranks)
        if "loss" not in scores:
            raise ValueError(
                "The validation data has no rows, or none of the events that a Cox loss needs. "
                "Give other `val_data`, or `epochs` without it."
            )
        self.running.end_epoch(self.ranks)
        return scores, sum(self.ranks.gather(n_rows))

    def _diverged(self, loss: float) -> ValueError:
        rate = self.model.optimizer.param_groups[0]["lr"]
        return ValueError(
            f"Training diverged: the loss became {'NaN' if math.isnan(loss) else f'{loss:g}'} at a "
            f"learning rate of {rate:g}. Lower it with `model.optimizer.set_lr`, and check that "
            "the covariates are standardised."
        )


class PrivateMethods:
    """Our versions of the private methods that torchtuples' public ones, and subclasses, call."""

    _objective: Any

    def _check_raw_output(self) -> None:
        """Refuse, if the net's own output would mislead."""

    def _to_device(self, data: Any) -> Any:
        return (
            data if hasattr(data, "labels") else tt.tuplefy(data).to_device(self._objective.device)
        )

    def _predict_func(
        self, func: Any, input: Any, batch_size: int, numpy: bool | None, eval_: bool,
        grads: bool, to_cpu: bool, *_: object, **__: object,
    ) -> Any:  # fmt: skip
        self._check_raw_output()
        with torch.set_grad_enabled(grads), evaluating(self._objective.module, eval_):
            outputs = [tt.tuplefy(func(*x)) for x in self._objective.chunks(input, batch_size)]
        result = tt.tuplefy(outputs).cat()
        if wants_numpy(input, numpy):
            return result.to_numpy().val_if_single()
        return (result.to_device("cpu") if to_cpu else result).val_if_single()


def start_log(model: Any) -> None:
    """Give a torchtuples model an empty log, which a `Session` fills."""
    model.log, model.callbacks = cb.TrainingLogger(), None
    model.train_metrics, model.val_metrics = _EpochScores(), _EpochScores()
    model.log.monitors = OrderedDict(train_=model.train_metrics, val_=model.val_metrics)


def named_metrics(model: Any, metrics: Any) -> dict[str, Any]:
    """Return the model's loss and the user's `metrics` by name, as torchtuples names them."""
    return model._setup_metrics(metrics)


class _EpochScores(cb.MonitorMetrics):
    """One side of the training log."""

    def on_epoch_end(self) -> None:
        pass

    def record(self, scores: dict[str, float]) -> None:
        self.epoch += 1
        for name, score in scores.items():
            self.append_score(name, score)


class _StopIfTrainingExplodes(cb.StopIfExplodeOrNan):
    """Does not read a missing validation loss as a NaN one."""

    def on_epoch_end(self) -> bool:
        return self._update_cur_best("train_")


def _own_score(watcher: Any) -> bool:
    """Tell a `get_score` of the user's from one that an earlier fit left behind."""
    score = watcher.get_score
    return score is not None and getattr(score, "__module__", None) != cb.__name__
