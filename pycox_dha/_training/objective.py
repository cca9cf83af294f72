"""What each neural model supplies: labels, a loss, and curves. Also the reading of users' rows."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from pycox_dha._curves.query import Source
from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._maths.weights import HarmonicWeights
from pycox_dha._torch.inputs import Inputs, InputSpec, count_rows, float_dtype, leaves, map_tensors
from pycox_dha._torch.modes import evaluating
from pycox_dha._training.batches import Batch
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.trainer import Means

Rows = tuple[Inputs, Outcome]


class Output(NamedTuple):
    """A net's `values` for a batch, and for a hazard net the `clock` at which it was read."""

    values: Tensor
    clock: Tensor = torch.empty(0)


class Objective:
    """A net, its loss, and what it learns from the data besides its weights. It knows no host."""

    n_causes = 1
    least_batch_size = 64  # by default

    def __init__(self, net: nn.Module, criterion: Any) -> None:
        self.net, self.criterion = net, criterion
        self._device = torch.device("cpu")
        self.spec: InputSpec | None = None
        self.mean_weight = 1.0
        self.split_seed: int | None = None  # kept, so that a later fit validates on the same rows

    # What a subclass supplies.

    @property
    def module(self) -> nn.Module:
        """Everything that is trained."""
        return self.net

    def adapt(self, inputs: Inputs, outcome: Outcome) -> None:
        """Learn what must be known before training, from some inputs and the whole outcome."""
        self.mean_weight = float(outcome.weights_or_one.mean())

    def try_net(self, inputs: Inputs) -> None:
        """Run the user's net once."""
        self.net(*inputs)

    def labels(self, outcome: Outcome) -> Any:
        """Return the labels of a `Batch`, as arrays."""
        raise NotImplementedError

    def output(self, module: nn.Module, batch: Batch) -> Output:
        """Run `module`, which is this objective's or an earlier copy of it, on a batch."""
        raise NotImplementedError

    def loss(self, output: Output, labels: Any, weighting: Sequence[Output]) -> Tensor:
        """Return the loss of `output`, under the harmonic weights of the mean of `weighting`."""
        raise NotImplementedError

    def shown(self, output: Output) -> Tensor:
        """Return the part of `output` that users' metrics see."""
        return output.values

    def mass(self, batch: Batch) -> Tensor | float:
        """Return how much a batch's loss counts in a mean over batches."""
        return batch.size

    def calibrate(self, rows: Iterable[Rows], ranks: Ranks) -> None:
        """Fit what turns the trained net into curves, from this process's `rows`."""
        raise NotImplementedError

    def source(self, input: Any, batch_size: int | None = None, eval_: bool = True) -> Source:
        """Return the curves of a user's `input`."""
        raise NotImplementedError

    def learned(self) -> dict[str, Any]:
        """Return all that predictions need besides the weights, for the codec."""
        return {"spec": self.spec, "mean_weight": self.mean_weight}

    def restore(self, learned: dict[str, Any]) -> None:
        """Undo `learned`, building any added layers."""
        self.spec, self.mean_weight = learned["spec"], learned["mean_weight"]

    # What all objectives share.

    @property
    def device(self) -> torch.device:
        """Where the net is, which a user's own loop may have changed."""
        return next((p.device for p in self.module.parameters()), self._device)

    def move(self, device: torch.device) -> None:
        """Put everything that is trained on `device`."""
        self._device = device
        self.module.to(device)

    @property
    def reweighting(self) -> HarmonicWeights:
        """The harmonic weights in use."""
        return self.criterion.reweighting

    def fitted_spec(self) -> InputSpec:
        """Return what the training inputs looked like."""
        if self.spec is None:
            raise NotFittedError("This model is not fitted. Call `fit` first.")
        return self.spec

    def describe(self, input: Any, one_batch: bool) -> None:
        """Record what the inputs look like, and read integers in the way that the net accepts."""
        specs = list(InputSpec.of(input, self.net, one_batch).retyped(input))
        self.spec = specs[0]
        lazy = any(map(nn.parameter.is_lazy, self.net.state_dict(keep_vars=True).values()))
        if len(specs) == 1 and not lazy:
            return
        for spec in specs:
            inputs = spec.convert(input, float_dtype(self.net))
            with suppress(RuntimeError), torch.no_grad(), evaluating(self.net):
                # This also gives lazy layers their shapes.
                self.try_net(map_tensors(lambda x: x[:2].to(self.device), inputs))
                self.spec = spec
                return

    def read(self, data: Any, groups: ArrayLike | None = None) -> Rows:
        """Check a user's ``(input, target)``."""
        input, target = as_pair(data, "Each batch, and val_data,")
        inputs = self.fitted_spec().convert(input, float_dtype(self.net))
        check_aligned(*leaves(input), *leaves(target), groups)
        n_rows = count_rows(inputs)
        return inputs, as_outcome(
            target, n_causes=self.n_causes, n_rows=n_rows, groups=groups, need_events=False
        )

    def encode(self, inputs: Inputs, outcome: Outcome) -> Batch:
        """Return checked rows on the device."""
        labels = self.labels(outcome)
        table = torch.empty(len(labels), len(outcome), dtype=float_dtype(self.net))
        for row, values in zip(table.numpy(), labels, strict=True):
            row[:] = values
        inputs = map_tensors(lambda x: x.to(self.device), inputs)
        return Batch(inputs, labels._make(table.to(self.device)))

    def batch(self, data: Any) -> Batch:
        """Return a user's ``(input, target)`` checked, on the device."""
        return data if isinstance(data, Batch) else self.encode(*self.read(data))

    def chunks(self, input: Any, size: int) -> Iterator[Inputs]:
        """Yield the checked covariates on the device, `size` rows at a time."""
        spec = self.spec or InputSpec.of(input, self.net, True)
        for inputs in spec.chunks(input, float_dtype(self.net), check_count(size, "batch_size")):
            yield map_tensors(lambda tensor: tensor.to(self.device, copy=True), inputs)


class RunningLoss:
    """Validation losses that compare across epochs, although harmonic weights move with the net.

    With ``w`` the weights of the mean of two epochs' outputs,
    ``running[t] = running[t - 1] + loss(net[t]; w) - loss(net[t - 1]; w)``.
    """

    def __init__(self, objective: Objective) -> None:
        self.objective, self.modules = objective, [objective.module]  # and then the last epoch's
        self._running, self._means = dict[str, float](), Means()

    def loss(self, outputs: list[Output], batch: Batch, name: str = "loss") -> Tensor:
        """Return the running loss of a batch, given the `outputs` of each of `modules`."""
        loss, *earlier = (self.objective.loss(each, batch.labels, outputs) for each in outputs)
        if earlier:
            loss = loss - earlier[0] + self._running[name]
        self._means.add({name: loss}, batch.size, self.objective.mass(batch))
        return loss

    def end_epoch(self, ranks: Ranks) -> dict[str, float]:
        """Return the mean of each loss, and remember the weights."""
        self._running, self._means = self._means.result(ranks), Means()
        if len(self.modules) > 1:
            self.modules[1].load_state_dict(self.modules[0].state_dict())
        elif self.objective.reweighting.power:
            self.modules.append(copy.deepcopy(self.modules[0]).eval())
        return self._running


def as_pair(data: Any, what: str, advice: str = "") -> tuple[Any, Any]:
    """Return `data` as ``(input, target)``, or refuse it."""
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{what} must be (input, (durations, events)).{advice}")
    return data[0], data[1]


def as_float64(values: Tensor) -> np.ndarray:
    """Return a net's output as an array, refusing what is not finite."""
    array = values.cpu().numpy().astype(float, order="C")
    if not np.isfinite(array).all():
        raise ValueError("The net's output is NaN or infinite. Check the covariates' scale.")
    return array
