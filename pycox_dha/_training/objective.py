"""What each neural model supplies: labels, a loss, and curves. Also the reading of users' rows."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from pycox_dha._curves.query import Source
from pycox_dha._curves.scope import Scope
from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.outcome import Outcome, Positions, as_outcome
from pycox_dha._maths.weights import Gamma, HarmonicWeights
from pycox_dha._torch.inputs import (
    Inputs,
    InputSpec,
    as_extras,
    count_rows,
    float_dtype,
    is_matrix,
    leaves,
    map_tensors,
    split_target,
    take_rows,
)
from pycox_dha._torch.modes import evaluating, plain
from pycox_dha._training.batches import Batch
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.reweighting import RunningStrength
from pycox_dha._training.trainer import Means
from pycox_dha._training.weights import PATIENCE_STEPS

_CHECKED_ROWS = 2**15  # of the validation rows, in judging whether the net overfits


class Rows(NamedTuple):
    """Checked rows on the CPU. `extras` are further targets, for a user's own loss."""

    inputs: Inputs
    outcome: Outcome
    extras: Inputs = ()

    def take(self, rows: Positions, outcome: Outcome | None = None) -> Rows:
        """Return these rows, with `outcome` if that has been taken already."""
        outcome = self.outcome.take(rows) if outcome is None else outcome
        return Rows(take_rows(self.inputs, rows), outcome, take_rows(self.extras, rows))


class Output(NamedTuple):
    """A net's `values` for a batch, the `clock` at which a hazard net was read, and any others."""

    values: Tensor
    clock: Tensor = torch.empty(0)
    extras: tuple[Any, ...] = ()


class Objective:
    """A net, its loss, and what it learns from the data besides its weights. It knows no host."""

    n_causes = 1
    takes_intervals = False
    default_batch_size = 64  # at least
    least_batch_size = 1

    def __init__(self, net: nn.Module, criterion: Any, gamma: Gamma) -> None:
        self.net, self.criterion = net, criterion
        self.strength = RunningStrength(gamma, criterion.reweighting.eps)
        self._device = torch.device("cpu")
        self.spec: InputSpec | None = None
        self.mean_weight, self.scope = 1.0, Scope()
        self.split_seed: int | None = None  # kept, so that a later fit validates on the same rows

    # What a subclass supplies.

    @property
    def module(self) -> nn.Module:
        """Everything that is trained."""
        return self.net

    @property
    def least_patience(self) -> int:
        """The fewest steps to wait for a gain. An unknown net may start on a long plateau."""
        return PATIENCE_STEPS

    def adapt(self, inputs: Inputs, outcome: Outcome) -> None:
        """Learn what must be known before training, from some inputs and the whole outcome."""
        self.mean_weight = float(outcome.weights_or_one.mean())
        weights = outcome.weights_or_one[outcome.events > 0]
        self.strength = self._strength(inputs, len(weights))
        self.criterion.reweighting = self.strength.supported(0 * weights, weights)

    def try_net(self, inputs: Inputs) -> None:
        """Run the user's net once."""
        plain(self.net)(*inputs)

    def labels(self, outcome: Outcome) -> Any:
        """Return the labels of a `Batch`, as arrays."""
        raise NotImplementedError

    def output(self, module: nn.Module, batch: Batch) -> Output:
        """Run `module`, which is this objective's or an earlier copy of it, on a batch."""
        raise NotImplementedError

    def loss(self, output: Output, labels: Any, weighting: Sequence[Output]) -> Tensor:
        """Return the loss of `output`, under the harmonic weights of the mean of `weighting`."""
        raise NotImplementedError

    def null_loss(self, batch: Batch) -> Tensor | float:
        """Return the part of a batch's loss that the outcome alone decides."""
        return 0.0

    def shown(self, output: Output) -> Tensor:
        """Return the part of `output` that users' metrics see."""
        return output.values

    def mass(self, batch: Batch) -> Tensor | float:
        """Return how much a batch's loss counts in a mean over batches."""
        return batch.size

    def calibrate(
        self, rows: Iterable[Rows], ranks: Ranks, held: Iterable[Batch] | None, final: bool = True
    ) -> None:
        """Fit what turns the net into curves, from this process's `rows` and `held`-out batches.

        The `final` call also settles `gamma`.
        """
        raise NotImplementedError

    def source(self, input: Any, batch_size: int | None = None, eval_: bool = True) -> Source:
        """Return the curves of a user's `input`."""
        raise NotImplementedError

    def learned(self) -> dict[str, Any]:
        """Return all that predictions need besides the weights, for the codec."""
        own = {"spec": self.spec, "mean_weight": self.mean_weight, "scope": self.scope}
        return own | {"gamma": self.reweighting.gamma}

    def restore(self, learned: dict[str, Any], weights: dict[str, Tensor]) -> None:
        """Undo `learned`, building any added layers that `weights` will fill."""
        self.spec, self.mean_weight = learned["spec"], learned["mean_weight"]
        self.scope = learned["scope"]
        if self.strength.gamma == "auto" and learned["gamma"] is not None:
            self.criterion.reweighting = HarmonicWeights(learned["gamma"], self.reweighting.eps)

    # What all objectives share.

    @property
    def device(self) -> torch.device:
        """Where the net is, which a user's own loop may have changed."""
        return next((p.device for p in self.module.parameters()), self._device)

    @torch.inference_mode(False)
    def move(self, device: torch.device) -> None:
        """Put everything that is trained on `device`."""
        self._device = device
        self.module.to(device)

    @property
    def reweighting(self) -> HarmonicWeights:
        """The harmonic weights in use."""
        return self.criterion.reweighting

    def review_gamma(self, ranks: Ranks) -> None:
        """Under ``"auto"``, set the next epoch's weights by the last epoch's log risks."""
        if self.strength.gamma == "auto":
            log_risk, events, weights = np.hstack(ranks.gather(self.strength.seen()))
            counted = (events > 0) & (weights > 0)
            self.criterion.reweighting = self.strength.supported(
                log_risk[counted], weights[counted]
            )

    def settle_gamma(
        self, inputs: Inputs, log_risk: np.ndarray, weights: np.ndarray, n_events: int, final: bool
    ) -> HarmonicWeights:
        """Return the weights that some of the `n_events` events allow, and keep them if `final`."""
        strength = self._strength(inputs, n_events)
        if not final:
            return strength.supported(log_risk, weights)
        self.criterion.reweighting = strength.settle(log_risk, weights)
        return self.reweighting

    def unweighted(self) -> Any:
        """Return the criterion without harmonic weights, in evaluation mode."""
        criterion = copy.copy(self.criterion).eval()
        criterion.reweighting = HarmonicWeights(1)
        return criterion

    def held_out_share(
        self,
        held: Iterable[Batch] | None,
        ranks: Ranks,
        loss_of: Callable[[Output, Batch], Callable[[float], Tensor]],
        wide: bool,
    ) -> float:
        """Return how much of each row's departure from the cohort to keep: 1, unless it overfits.

        It overfits if a smaller share gains over 2 of log-likelihood on the `held`-out rows, or
        anything at all on a `wide` table.
        `loss_of` gives a batch's loss as a function of the share.
        """
        losses, n_rows = [], 0
        with torch.no_grad(), evaluating(self.module):
            for batch in held or ():
                losses.append((loss_of(self.output(self.module, batch), batch), self.mass(batch)))
                if (n_rows := n_rows + batch.size) > _CHECKED_ROWS:
                    break

            def total(share: float) -> float:
                return sum(ranks.gather(sum(float(loss(share) * mass) for loss, mass in losses)))

            if (whole := total(1)) <= total(0.9):
                return 1.0
            least, share = min((total(tenths / 10), tenths / 10) for tenths in range(10))
        return share if least < whole - (0 if wide else 2) else 1.0

    def _strength(self, inputs: Inputs, n_events: int) -> RunningStrength:
        n_columns = sum(math.prod(tensor.shape[1:]) for tensor in leaves(inputs))
        return RunningStrength(self.strength.gamma, self.strength.eps, n_events, n_columns)

    def fitted_spec(self) -> InputSpec:
        """Return what the training inputs looked like."""
        if self.spec is None:
            raise NotFittedError(
                "This model is not fitted. Call `fit` first, or `prepare` for a loop of your own."
            )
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
            with (
                suppress(RuntimeError, TypeError, IndexError, AssertionError),
                torch.no_grad(),
                evaluating(self.net),
            ):
                # This also gives lazy layers their shapes.
                self.try_net(map_tensors(lambda x: x[:2].to(self.device), inputs))
                self.spec = spec
                return

    def read(self, data: Any, groups: ArrayLike | None = None) -> Rows:
        """Check a user's ``(input, target)``."""
        input, target = as_pair(data, "Each batch, and val_data,")
        inputs = self.fitted_spec().convert(input, float_dtype(self.net))
        check_aligned(*leaves(input), *leaves(target), groups)
        (y, extras), n_rows = split_target(target), count_rows(inputs)
        outcome = as_outcome(
            y,
            n_causes=self.n_causes,
            n_rows=n_rows,
            groups=groups,
            need_events=False,
            intervals=self.takes_intervals,
        )
        return Rows(inputs, outcome, as_extras(extras, n_rows, float_dtype(self.net)))

    def encode(self, rows: Rows) -> Batch:
        """Return checked rows on the device."""
        inputs, outcome, extras = rows
        labels = self.labels(outcome)
        table = torch.empty(len(labels), len(outcome), dtype=float_dtype(self.net))
        for row, values in zip(table.numpy(), labels, strict=True):
            row[:] = values
        device = self.device
        inputs, extras = (map_tensors(lambda x: x.to(device), part) for part in (inputs, extras))
        return Batch(inputs, labels._make(table.to(device)), extras)

    def batch(self, data: Any) -> Batch:
        """Return a user's ``(input, target)`` checked, on the device."""
        return data if isinstance(data, Batch) else self.encode(self.read(data))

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

    def loss(self, outputs: list[Output], batch: Batch) -> Tensor:
        """Return the running loss of a batch, given the `outputs` of each of `modules`."""
        loss, *earlier = (self.objective.loss(each, batch.labels, outputs) for each in outputs)
        if earlier:
            loss = loss - earlier[0] + self._running["loss"]
        self._means.add({"loss": loss}, batch.size, self.objective.mass(batch))
        return loss

    def end_epoch(self, ranks: Ranks) -> None:
        """Remember the mean loss and the weights."""
        self._running, self._means = self._means.result(ranks), Means()
        if len(self.modules) > 1:
            self.modules[1].load_state_dict(self.modules[0].state_dict())
        elif self.objective.strength.gamma != 1:
            self.modules.append(copy.deepcopy(self.modules[0]).eval())


def is_wide(inputs: Inputs, n_events: int) -> bool:
    """Return whether a net is sure to memorise this table: it has a column for every two events.

    Its outputs on the training rows then say too much of their outcomes to set an intercept by.
    """
    return is_matrix(inputs) and inputs[0].shape[1] >= max(n_events / 2, 30)


def unseen(inputs: Inputs, held: Iterable[Batch] | None) -> list[Inputs]:
    """Return rows of a table that the net has not memorised: `held` out, or with mixed columns."""
    if held is not None:
        return [batch.inputs for batch in islice(held, 64)]
    (x,) = inputs
    rows = torch.randint(len(x), (500, x.shape[1]), generator=torch.Generator().manual_seed(0))
    return [(x.gather(0, rows.to(x.device)),)]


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
