"""From users' data to batches, and from batches to losses and metrics."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
import torchtuples as tt
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.target import Target, as_target
from pycox_dha._neural.state import NeuralState
from pycox_dha._neural.trainer import evaluating
from pycox_dha._torch import callbacks as hooks
from pycox_dha._torch.batches import Batch, MemoryBatches
from pycox_dha._torch.inputs import (
    Inputs,
    InputSpec,
    count_rows,
    float_dtype,
    leaves,
    map_tensors,
    wants_numpy,
)
from pycox_dha._torch.ranks import Ranks

Rows = tuple[Inputs, Target]
Metrics = Mapping[str, Callable[..., Any]]


class NeuralScoring(NeuralState):
    """torchtuples' scoring interface, on checked data. Subclasses supply the likelihood."""

    n_causes = 1

    @property
    def gamma(self) -> float:
        """The strength of the harmonic-mean reweighting. 1 is none."""
        return self.loss.reweighting.gamma

    @property
    def eps(self) -> float:
        """The term that bounds the harmonic weights."""
        return self.loss.reweighting.eps

    @staticmethod
    def make_dataloader(
        data: Any, batch_size: int, shuffle: bool, num_workers: int = 0, **kwargs: Any
    ) -> DataLoader:
        """Batch arrays as torchtuples does. A `Target` may be among them."""

        def plain(part: Any) -> Any:
            if isinstance(part, Target):
                zeros = np.zeros(len(part.durations))
                optional = (zeros if part.entry is None else part.entry, part.weights)
                part = (*part[:2], *(field for field in optional if field is not None))
            if isinstance(part, tuple | list):
                return tuple(map(plain, part))
            return (
                part
                if isinstance(part, Tensor)
                else torch.from_numpy(np.require(part, None, ["C", "W"]))
            )

        return tt.make_dataloader(plain(data), batch_size, shuffle, num_workers, **kwargs)

    def compute_metrics(self, data: Any, metrics: Metrics | None = None) -> dict[str, Tensor]:
        """Return the loss and other metrics of one ``(input, target)`` batch."""
        with evaluating(self.loss, enabled=not self.net.training):
            return self._batch_metrics(self.module, self._as_batch(data), metrics or self.metrics)

    def score_in_batches(
        self,
        input: Any,
        target: Any = None,
        score_func: None = None,
        batch_size: int = 8224,
        *args: Any,
        **options: Any,
    ) -> dict[str, Any]:
        """Return the loss and other metrics, averaged over rows and not over batches."""
        data = self._as_batch(input if target is None else (input, target))
        batches = MemoryBatches(data, torch.arange(len(data.fields)), batch_size, False)
        options = {name: options[name] for name in ("eval_", "mean", "numpy") if name in options}
        return self.score_in_batches_dataloader(batches, score_func, *args[:2], **options)

    def score_in_batches_dataloader(
        self,
        dataloader: Iterable[Any],
        score_func: None = None,
        eval_: bool = True,
        mean: bool = True,
        numpy: bool = True,
    ) -> dict[str, Any]:
        """`score_in_batches` for a stream. With ``mean=False``, one score a batch."""
        if score_func is not None:
            raise ValueError("score_func is not supported. Pass `metrics=` to `fit`.")
        means, each = hooks.Means(self.metrics), []
        with torch.no_grad(), evaluating(self.module, self.loss, enabled=eval_):
            for batch in map(self._as_batch, dataloader):
                scores = self._batch_metrics(self.module, batch, self.metrics)
                means.add(scores, len(batch.fields), self._loss_mass(batch))
                each += [] if mean else [scores]
        result: dict[str, Any] = means.result(Ranks(False))
        if not mean:
            result = {name: np.array([float(scores[name]) for scores in each]) for name in result}
        return result if numpy else {name: torch.tensor(value) for name, value in result.items()}

    def _predict_func(
        self, func: Any, input: Any, batch_size: int = 8224, numpy: bool | None = None,
        eval_: bool = True, grads: bool = False, to_cpu: bool = False, *_: Any, **__: Any,
    ) -> Any:  # fmt: skip
        """Serve torchtuples' `predict` and `predict_net`, with checked inputs."""
        with torch.set_grad_enabled(grads), evaluating(self.module, enabled=eval_):
            outputs = [tt.tuplefy(func(*x)) for x in self._net_inputs(input, batch_size)]
        result = tt.tuplefy(outputs).cat()
        if wants_numpy(input, numpy):
            return result.to_numpy().val_if_single()
        return (result.to_device("cpu") if to_cpu else result).val_if_single()

    def _net_inputs(self, input: Any, batch_size: int) -> Iterator[Inputs]:
        """Yield the checked covariates on the device, `batch_size` rows at a time."""
        spec = self._spec
        if spec is None:
            spec = InputSpec.of(
                next(iter(input)) if isinstance(input, DataLoader) else input, self.net, True
            )
        size = check_count(batch_size, "batch_size")
        for inputs in spec.chunks(input, float_dtype(self.net), size):
            yield map_tensors(lambda tensor: tensor.to(self.device, copy=True), inputs)

    def _read(self, input: Any, target: Any) -> Rows:
        inputs = self._fitted_spec().convert(input, float_dtype(self.net))
        check_aligned(*leaves(input), *leaves(target))
        return inputs, as_target(
            target, n_causes=self.n_causes, n_rows=count_rows(inputs), need_events=False
        )

    def _read_pair(self, data: Any) -> Rows:
        return self._read(*as_pair(data, "Each batch, and val_data,"))

    def _as_batch(self, data: Any) -> Batch:
        return data if isinstance(data, Batch) else self._encode(*self._read_pair(data))

    def _encode(self, inputs: Inputs, target: Target) -> Batch:
        weights = 1.0 if target.weights is None else target.weights / self._mean_weight
        columns = [target.durations, target.events, weights, *self._derived_fields(target)]
        fields = torch.empty(len(target.durations), len(columns), dtype=float_dtype(self.net))
        for position, column in enumerate(columns):
            fields.numpy()[:, position] = column
        return Batch(map_tensors(lambda x: x.to(self.device), inputs), fields.to(self.device))

    def _batch_metrics(
        self, module: nn.Module, batch: Batch, metrics: Metrics, previous: nn.Module | None = None
    ) -> dict[str, Tensor]:
        """Score a batch. With `previous`, the loss is the change from that module's."""
        outputs = [self._output(m, batch) for m in (module, previous) if m is not None]
        scores = {"loss": self._loss_or_change(outputs, batch)}
        for name, metric in metrics.items():
            if name != "loss":
                scores[name] = metric(self._metric_output(outputs[0]), *batch.fields.T[:2])
        return scores

    def _loss_or_change(self, outputs: list[Any], batch: Batch) -> Tensor:
        losses = [self._loss_of(output, batch, outputs) for output in outputs]
        return losses[0] if len(losses) == 1 else losses[0] - losses[1]

    # What a subclass supplies.

    def _derived_fields(self, target: Target) -> list[np.ndarray]:
        """Return the columns that follow duration, event and weight in a `Batch`."""
        raise NotImplementedError

    def _output(self, module: nn.Module, batch: Batch) -> Any:
        """Run the net on a batch."""
        raise NotImplementedError

    def _loss_of(self, output: Any, batch: Batch, weighting: list[Any]) -> Tensor:
        """Return the loss of `output`, under the harmonic weights of the mean of `weighting`."""
        raise NotImplementedError

    def _metric_output(self, output: Any) -> Tensor:
        """Return the part of `output` that users' metrics see."""
        return output

    def _loss_mass(self, batch: Batch) -> Any:
        """Return how much a batch's loss counts in a mean over batches."""
        return len(batch.fields)


def as_pair(data: Any, what: str, advice: str = "") -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{what} must be (input, (durations, events)).{advice}")
    return data[0], data[1]
