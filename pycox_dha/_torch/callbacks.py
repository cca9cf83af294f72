"""The callbacks that both neural models train with."""

import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torchtuples import callbacks as cb
from tqdm import tqdm

from pycox_dha._torch.ranks import Ranks

_PATIENCE_STEPS = 100  # training stops after this long without a gain, but within 2 to 30 epochs
_GAIN = 0.3  # of log-likelihood over all validation rows: less than this is no gain
_LEAST_GAIN = 1e-4  # a row


def is_loss(name: str) -> bool:
    """Tell the loss, and the losses of an ensemble's parts, from users' metrics."""
    return name == "loss" or name.startswith("_loss")


class Means:
    """Weighted means of batch scores, summed on the device."""

    def __init__(self, names: Iterable[str]) -> None:
        self._totals: dict[str, list[Any]] = {name: [0.0, 0.0] for name in names}

    def add(self, scores: Mapping[str, Any], rows: float, mass: Any) -> None:
        """Count a batch: the loss by its `mass`, and other scores by its `rows`."""
        for name, score in scores.items():
            weight = mass if is_loss(name) else rows
            total = self._totals[name]
            total[0] += torch.as_tensor(score).detach() * weight
            total[1] += weight

    def result(self, ranks: Ranks) -> dict[str, float]:
        """Return the means over all processes, and set `mass` to that of the loss."""
        pairs = [[float(value) for value in pair] for pair in self._totals.values()]
        sums = ranks.sum(torch.tensor(pairs, dtype=torch.float64))
        self.mass = float(sums[0, 1])
        return dict(
            zip(self._totals, (sums[:, 0] / sums[:, 1].clamp(min=1e-30)).tolist(), strict=True)
        )


class WeightAverage:
    """A moving average of the weights, which stands in for them between epochs.

    It remembers about the last tenth of the steps taken, so short runs do not lag.
    """

    def __init__(self, module: nn.Module) -> None:
        statistics = [
            buffer
            for name, buffer in module.named_buffers()
            if name.endswith(("running_mean", "running_var"))
        ]
        self._live: list[Tensor] = [p for p in module.parameters() if p.requires_grad] + statistics
        self._other = [tensor.detach().clone() for tensor in self._live]
        self._steps, self._shown = 0, False

    @torch.no_grad()
    def update(self) -> None:
        """Take in the weights after a step."""
        self._steps += 1
        torch._foreach_lerp_(self._other, self._live, 9 / (self._steps + 8))

    @torch.no_grad()
    def show(self, average: bool) -> None:
        """Put the average, or else the optimiser's own weights, into the module."""
        if average != self._shown:
            current = [tensor.clone() for tensor in self._live]
            torch._foreach_copy_(self._live, self._other)
            self._other, self._shown = current, average


class StopWhenStalled(cb.Callback):
    """Stop when the validation loss has stalled, and restore the best weights, from memory."""

    def __init__(self, module: nn.Module, loss: str = "loss") -> None:
        self.module, self.loss = module, loss

    def on_fit_start(self) -> None:
        steps = self.model.fit_info["batches_per_epoch"]
        self._patience = min(max(math.ceil(_PATIENCE_STEPS / steps), 2), 30)
        self._best = self._last_gain = math.inf
        self._weights: dict[str, Tensor] | None = None
        self._waited = 0

    def on_epoch_end(self) -> bool:
        loss = self.model.val_metrics.scores[self.loss]["score"][-1]
        if loss < self._best:
            self._best, self._weights = loss, copy_weights(self.module)
        self._waited += 1
        if loss < self._last_gain - max(_GAIN / self.model.fit_info["val_rows"], _LEAST_GAIN):
            self._last_gain, self._waited = loss, 0
        return self._waited >= self._patience

    def on_fit_end(self) -> None:
        if self._weights is not None:
            self.module.load_state_dict(self._weights)


class ProgressBar(cb.Callback):
    """Count epochs in a tqdm bar, with the validation loss beside them."""

    def on_fit_start(self) -> None:
        self._bar = tqdm(desc="Training", unit=" epochs")

    def on_epoch_end(self) -> None:
        loss = self.model.val_metrics.scores["loss"]["score"][-1]
        self._bar.set_postfix(validation_loss=f"{loss:.4f}", refresh=False)
        self._bar.update()

    def on_fit_end(self) -> None:
        self._bar.total = self._bar.n  # known only now
        self._bar.close()


def copy_weights(module: nn.Module) -> dict[str, Tensor]:
    """Return a state dict that later training leaves alone."""
    return {
        name: tensor.clone()
        for name, tensor in module.state_dict().items()
        if not nn.parameter.is_lazy(tensor)
    }


def as_named(callbacks: Any) -> dict[str, Any]:
    """Return a list or a mapping of callbacks as a new dict."""
    return dict(cb.CallbackHandler(callbacks or []).items())


def checkpointers(callbacks: Mapping[str, Any]) -> list[Any]:
    """Return the callbacks that watch a metric: `EarlyStopping`, `BestWeights` and their kin."""
    return [c for c in callbacks.values() if isinstance(c, cb._ActionOnBestMetric)]


def stops(callbacks: Mapping[str, Any]) -> bool:
    """Return whether the user has a stopping rule: `EarlyStopping`, or a class named like it."""
    return any(
        not isinstance(callback, cb.StopIfExplodeOrNan)
        and any("stop" in kind.__name__.lower() for kind in type(callback).__mro__)
        for callback in callbacks.values()
    )


class _StopIfTrainingExplodes(cb.StopIfExplodeOrNan):
    def on_epoch_end(self) -> bool:
        return self._update_cur_best("train_")


def without_validation(callbacks: Mapping[str, Any]) -> dict[str, Any]:
    """Keep `StopIfExplodeOrNan` from reading a missing validation loss as a NaN one."""
    return {
        name: _StopIfTrainingExplodes(c.threshold, c.metric)
        if type(c) is cb.StopIfExplodeOrNan
        else c
        for name, c in callbacks.items()
    }


def finds_rate(callbacks: Any) -> bool:
    """Return whether this is a run of the learning-rate finder, which diverges on purpose."""
    return any(isinstance(callback, cb.LRFinder) for callback in callbacks.values())


def has_own_score(callback: Any) -> bool:
    """Tell a `get_score` of the user's from one that an earlier fit left behind."""
    score = callback.get_score
    return score is not None and getattr(score, "__module__", None) != cb.__name__


def forget_earlier_fits(callbacks: Mapping[str, Any]) -> None:
    """Make checkpointing callbacks watch the coming fit, and not the one they last saw."""
    for callback in checkpointers(callbacks):
        callback.get_score = callback.get_score if has_own_score(callback) else None
        callback.cur_best = math.inf if callback.minimize else -math.inf
        callback._iter_since_best = 0
