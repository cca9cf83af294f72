"""Deep Hazard Analysis: a hazard net on the clock, its likelihood and its curves."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.query import Source
from pycox_dha._curves.scope import Scope
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.time_scale import TimeScale
from pycox_dha._maths.weights import Gamma
from pycox_dha._neural import interpolation
from pycox_dha._neural.calibration import Calibration
from pycox_dha._neural.hazard_module import HazardModule, Head, Stretches, takes_time
from pycox_dha._neural.interpolation import Interpolation
from pycox_dha._neural.net_files import build_for
from pycox_dha._torch.inputs import (
    Inputs,
    count_rows,
    float_dtype,
    known_rows,
    map_tensors,
    split_outputs,
    take_rows,
)
from pycox_dha._torch.modes import evaluating, full_precision, plain
from pycox_dha._training.batches import Batch, MemoryBatches
from pycox_dha._training.objective import Objective, Output, Rows, as_float64, is_wide, unseen
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.samples import thinned
from pycox_dha.losses import DHALoss
from pycox_dha.nets import SplitNet

_SLICE = 0.4  # the most of the net's time, which spans about 4, that one slice of an interval takes
_NODE = 0.35  # and that one quadrature node stands for, between jumps
_PROBED_ROWS = 256  # on which an interpolation must agree with the net


class HazardLabels(NamedTuple):
    """A row is event-free over ``(start, stop]`` on the clock, with any event in the next `width`.

    `log_speed` turns a likelihood per unit of the clock into one in the user's unit of time, or for
    an interval that the user gave, into a chance.
    """

    durations: Any
    events: Any
    weights: Any
    start: Any
    stop: Any
    width: Any
    log_speed: Any


class HazardObjective(Objective):
    """``hazard_k(x, t) = u'(t) softplus(net_k(x, u(t)) + offset_k)``, where ``u`` is the clock."""

    criterion: DHALoss
    takes_intervals = True

    def __init__(
        self,
        net: nn.Module,
        loss: DHALoss,
        gamma: Gamma,
        n_causes: int,
        kind: str,
        net_takes_time: bool | None,
    ) -> None:
        super().__init__(net, loss, gamma)
        self.n_causes, self.kind, self.net_takes_time = n_causes, kind, net_takes_time
        self.head: Head | None = None
        self.stretches: Stretches | None = None
        self.calibration: Calibration | None = None
        # Of an event's interval: enough for the widest yet, and 0 while there is none.
        self.n_slices = 0
        self._module: HazardModule | None = None
        self._scale: TimeScale | None = None
        self._constants: dict[Any, Any] = {}

    @property
    def module(self) -> HazardModule:
        """The net, and the layers that were added."""
        held, parts = self._module, (self.net, self.head, self.stretches, self.n_causes)
        if held is None or (held.net, held.head, held.stretches, held.n_causes) != parts:
            held = self._module = HazardModule(*parts)
            held.training = self.net.training
        return held

    @property
    def scale(self) -> TimeScale:
        """The clock."""
        self.fitted_spec()
        assert self._scale is not None
        return self._scale

    @property
    def least_patience(self) -> int:
        return super().least_patience // (2 if isinstance(plain(self.net), SplitNet) else 1)

    def adapt(self, inputs: Inputs, outcome: Outcome) -> None:
        super().adapt(inputs, outcome)
        self._scale = TimeScale.fit(outcome, self.kind, self.n_causes)
        self.calibration, self.n_slices, self._constants = None, 0, {}
        if isinstance(net := plain(self.net), SplitNet):
            net.adapt(inputs[0], self.n_causes)
        elif not self._takes_time(inputs) and self.head is None:
            with torch.no_grad(), evaluating(net):
                tower = split_outputs(net(*map_tensors(lambda x: x[:2].to(self.device), inputs)))[0]
            self.head = Head(tower[0].numel(), self.n_causes).to(tower)
        self._add_stretches()

    def _add_stretches(self, weights: dict[str, Tensor] | None = None) -> None:
        """Let the hazard jump with the clock, if there is a layer that describes the subject.

        Stored `weights` say whether there were stretches, and size them.
        """
        self.stretches, self.criterion.pieces = None, None
        first = self.module.subject_weights
        if weights is not None:
            first = weights.get("stretches.hidden.weight")
        if first is None or not (scale := self.scale).jumps.size:
            return
        build = partial(Stretches, first.shape[-1], scale.net_jumps, self.n_causes)
        stretches = build() if weights is None else build_for(weights, build, 0)
        self.stretches = stretches.to(self.device, float_dtype(self.net))
        spans = np.diff(scale.net_time(np.r_[0, scale.jumps, scale.readings[-1]]))
        self.criterion.pieces = tuple(scale.jumps), tuple(math.ceil(x / _NODE) for x in spans)

    def try_net(self, inputs: Inputs) -> None:
        time = torch.zeros(count_rows(inputs), 1, dtype=float_dtype(self.net), device=self.device)
        plain(self.net)(*inputs, *[time] * self._takes_time(inputs))

    def labels(self, outcome: Outcome) -> HazardLabels:
        start, stop, width, speed = self.scale.spans(outcome)
        weights = 1.0 if outcome.weights is None else outcome.weights / self.mean_weight
        if width.any():
            widest = np.max(self.scale.net_time(stop + width) - self.scale.net_time(stop))
            slices = 1 if widest <= _SLICE else min(2 * math.ceil(widest / _SLICE / 2), 6)
            self.n_slices = max(self.n_slices, slices)
        if outcome.upper is not None:
            speed = speed * np.where(outcome.is_interval, outcome.exits - outcome.durations, 1)
        log_speed = np.log(speed) * (outcome.events > 0)
        return HazardLabels(
            outcome.durations, outcome.events, weights, start, stop, width, log_speed
        )

    def clock(self, labels: HazardLabels) -> Tensor:
        """Return where on the clock the loss reads the net, and last where `_pins` does."""
        if self.criterion.training != self.net.training:
            self.criterion.train(self.net.training)
        widths = self._widths(labels)
        clock = self.criterion.times(labels.stop, labels.start, widths, n_slices=self.n_slices or 1)
        return F.pad(clock, (0, 1), value=self.scale.median) if self._pins else clock

    @property
    def _pins(self) -> bool:
        """Whether each row has one harmonic weight, set by its risk at the median event.

        One that moved within a wide interval would count events and survivors differently.
        """
        return self.n_slices > 1 and self.strength.gamma != 1

    def net_time(self, clock: Tensor) -> Tensor:
        """Return what the net sees of the `clock`, which stands still after the follow-up."""
        return self.scale.net_time(clock.clamp(max=self.scale.readings[-1]))

    def _offsets(self, like: Tensor) -> Tensor:
        """Return what makes an output of 0 the cohort's hazard, shape (n_causes,)."""
        return self._on_device(like)[0]

    def output(self, module: nn.Module, batch: Batch) -> Output:
        if self.net.training and torch.is_grad_enabled():
            self.calibration = None  # it belongs to weights that are about to change
        clock = self.clock(batch.labels)
        values, extras = module(batch.inputs, self.net_time(clock))
        return Output(values.to(clock.dtype), clock, extras)

    def loss(self, output: Output, labels: HazardLabels, weighting: Sequence[Output]) -> Tensor:
        log_risk = None
        if self.strength.gamma != 1:
            mean = torch.stack([each.values.detach() for each in weighting]).mean(dim=0)
            log_risk = self._log_risk(mean, output.clock)
            if self.net.training:
                self.strength.show(log_risk[:, 0], labels.events, labels.weights)
        loss = self._loss(self.criterion, output.values, labels, log_risk)
        return loss - (labels.weights @ labels.log_speed) / len(labels.weights)

    def null_loss(self, batch: Batch) -> Tensor:
        clock = self.clock(batch.labels)
        cohort = Output(clock.new_zeros(*clock.shape, self.n_causes), clock)
        return self.loss(cohort, batch.labels, [cohort])

    def shown(self, output: Output) -> Tensor:
        return output.values[:, 0]

    def calibrate(
        self, rows: Iterable[Rows], ranks: Ranks, held: Iterable[Batch] | None, final: bool = True
    ) -> None:
        """Match expected to observed events over time, as a Cox model's baseline does."""
        parts: list[list[Tensor]] = []
        inputs: Inputs = ()
        probes: list[Inputs] = []
        slices = self.n_slices = max(ranks.gather(self.n_slices))
        with torch.no_grad(), evaluating(self.module), full_precision(self.device):
            for data in map(self.encode, thinned(rows)):
                for batch in MemoryBatches(data, torch.arange(data.size), 2048, False):
                    values, clock, _ = self.output(self.module, batch)
                    parts.append([torch.stack(batch.labels, 1).cpu(), values.cpu(), clock.cpu()])
                inputs = data.inputs
                if len(probes) < 16 and sum(map(count_rows, probes)) < _PROBED_ROWS // 2:
                    step = math.ceil(data.size / _PROBED_ROWS)
                    probes.append(take_rows(inputs, slice(None, None, step)))
        if ranks.any(self.n_slices != slices):  # these rows have wider intervals than any before
            return self.calibrate(rows, ranks, held, final)
        everyone = [part for each in ranks.gather(parts) for part in each]
        table, values, clock = map(torch.cat, zip(*everyone, strict=True))
        labels, output = HazardLabels(*table.T), Output(values, clock)
        n_events = int(labels.events.count_nonzero())
        self._calibrate_to(inputs, output, labels, n_events, held, ranks, final)
        # A user's own hazard net may jump in time, and for rows too rare to be probed.
        if self.calibration is not None and self.module.subject_weights is not None:
            self.calibration = replace(self.calibration, n_points=self._n_points(probes, ranks))

    @torch.no_grad()
    def _n_points(self, probes: list[Inputs], ranks: Ranks) -> int:
        """Return from how few times the net's output can be interpolated for all these rows."""
        grid, module = self._grid()[0], self.module
        with evaluating(module), full_precision(self.device):
            mine = [interpolation.errors(partial(module.smooth, x), grid) for x in probes]
        return interpolation.fewest_points(np.max([*chain(*ranks.gather(mine))], axis=0))

    def _calibrate_to(
        self,
        inputs: Inputs,
        output: Output,
        labels: HazardLabels,
        n_events: int,
        held: Iterable[Batch] | None,
        ranks: Ranks,
        final: bool = True,
    ) -> None:
        """Calibrate to an `output` on the CPU, and by risk too if the net is reweighted."""
        (values, clock, _), is_event = output, (labels.events > 0) & (labels.weights > 0)
        log_risk = self._log_risk(values[is_event], clock[is_event])[:, 0]
        risks = as_float64(log_risk), as_float64(labels.weights[is_event])
        harmonic = self.settle_gamma(inputs, *risks, n_events, final)
        self.scope = Scope(self.scope.span)
        if self.kind == "linear":  # the paper's model has no such step
            return
        criterion, time = self.unweighted(), self.net_time(clock)

        def loss(values: Tensor) -> Tensor:
            return self._loss(criterion, values, labels) * len(values)

        def loss_of(output: Output, batch: Batch) -> Callable[[float], Tensor]:
            values = fitted(output.values, self.net_time(output.clock))
            return lambda share: self._loss(criterion, share * values, batch.labels)

        fitted = Calibration.none(self.n_causes)
        if harmonic.power:
            cause = labels.events[is_event].long() - 1
            knots = np.r_[
                values[is_event, 0, cause].quantile(values.new_tensor([0.1, 0.5, 0.9])),
                values.median(),
            ]
            fitted = fitted.linked(loss, values, time, np.unique(knots))
        else:
            fitted = fitted.matched(loss, values, time)
        share = self.held_out_share(held, ranks, loss_of, wide := is_wide(inputs, n_events))
        if wide and not labels.start.any():
            fitted = self._through_cohort(fitted.scaled(share), unseen(inputs, held), ranks)
        elif share < 1:
            fitted = fitted.scaled(share).matched(loss, values, time)
        self.calibration = fitted

    @torch.no_grad()
    def _through_cohort(self, fitted: Calibration, rows: list[Inputs], ranks: Ranks) -> Calibration:
        """Set the intercept by the covariates of unseen `rows`, and the whole cohort's outcomes."""
        nodes = torch.from_numpy(self.scale.nodes).to(float_dtype(self.net))
        time = self.net_time(nodes[None])
        with evaluating(self.module):
            mine = [self.module(x, time.to(self.device))[0].cpu() for x in rows]
        values = torch.cat([*chain(*ranks.gather(mine))])
        return fitted.through_cohort(values, time, nodes, self._offsets(values))

    def source(
        self,
        input: Any,
        batch_size: int | None = None,
        eval_: bool = True,
        n_draws: int | None = None,
    ) -> Source[Any]:
        scale = self.scale

        def chunks(row_size: int) -> Iterator[tuple[slice, Any]]:
            done, grid = 0, self._grid()
            most = 4096 if grid[1] and self.head is None else 512
            size = max(1, min(most, 2**22 // row_size)) if batch_size is None else batch_size
            with evaluating(self.module, enabled=eval_):
                for inputs in self.chunks(input, size):
                    rows = slice(done, done := done + count_rows(inputs))
                    if n_draws is None:
                        yield rows, HazardCurves(scale, self._rates(inputs, *grid))
                    else:
                        yield rows, _SampledCurves(self, inputs, n_draws)

        if n_draws is not None and self.scope.recalibrations:
            raise ValueError("A recalibrated model's curves are exact. Leave out the sampling.")
        source = Source(chunks, known_rows(input), lambda: scale.index, self.n_causes)
        return self.scope.applied(source)

    def rates(self, inputs: Inputs, clock: Tensor) -> np.ndarray:
        """Return the calibrated hazards per unit of the clock, shape (M, n, n_causes)."""
        return self._rates(inputs, self.net_time(clock.to(float_dtype(self.net)).to(self.device)))

    def _grid(self) -> tuple[Tensor, Interpolation | None]:
        """Return the net's time at the nodes, shape (1, M), and any shortcut to its output."""
        n_points = 0 if self.calibration is None else self.calibration.n_points
        device, dtype = self.device, float_dtype(self.net)
        if (key := (device, dtype, n_points)) not in self._constants:
            time = self.net_time(torch.from_numpy(self.scale.nodes[None]).to(dtype).to(device))
            self._constants[key] = time, Interpolation.onto(time, n_points) if n_points else None
        return self._constants[key]

    @torch.no_grad()
    def _rates(self, inputs: Inputs, time: Tensor, way: Interpolation | None = None) -> np.ndarray:
        with full_precision(time.device):
            values = self.module(inputs, time, way)[0]
            phi = values if self.calibration is None else self.calibration(values, time)
        phi = phi + self._offsets(phi)
        return as_float64(F.softplus(phi).add_(1e-30).transpose(0, 1))

    def learned(self) -> dict[str, Any]:
        own = {"scale": self._scale, "calibration": self.calibration}
        return super().learned() | own

    def restore(self, learned: dict[str, Any], weights: dict[str, Tensor]) -> None:
        super().restore(learned, weights)
        self._scale, self.calibration = learned["scale"], learned["calibration"]
        self.head, self._constants = None, {}
        if self._scale is not None:
            self.kind, self.n_causes = self._scale.kind, len(self._scale.shares)
        if "head.proportional.weight" in weights:  # a file's arrays size it, and not its header
            self.head = Head.shaped_as(weights).to(float_dtype(self.net))
        self._add_stretches(weights)

    def _takes_time(self, inputs: Inputs) -> bool:
        given = self.net_takes_time
        return takes_time(plain(self.net), len(inputs)) if given is None else given

    def _widths(self, labels: HazardLabels) -> Tensor | None:
        return labels.width if self.n_slices else None

    def _loss(
        self,
        criterion: DHALoss,
        values: Tensor,
        labels: HazardLabels,
        log_risk: Tensor | None = None,
    ) -> Tensor:
        if self._pins:
            values, log_risk = values[:, :-1], None if log_risk is None else log_risk[:, :-1]
        phi, widths = values + self._offsets(values), self._widths(labels)
        fields = labels.stop, labels.events, labels.start, labels.weights
        return criterion(phi, *fields, widths=widths, log_risk=log_risk)

    def _log_risk(self, values: Tensor, clock: Tensor) -> Tensor:
        """Return the log of the hazard over the cohort's events per unit of exposure."""
        offsets, edges, log_relative_speed = self._on_device(values)
        rates = F.softplus(values + offsets).sum(dim=2)
        if self._pins:
            return torch.log(rates[:, -1:] / F.softplus(offsets).sum() + 1e-30).expand_as(rates)
        return (
            torch.log(rates + 1e-30)
            + log_relative_speed[torch.bucketize(clock.contiguous(), edges)]
        )

    def _on_device(self, like: Tensor) -> list[Tensor]:
        """Return the causes' offsets, and a table of the clock's log speed over the event rate."""
        key, scale = (like.device, like.dtype), self.scale
        if key not in self._constants:
            times = scale.breaks[scale.breaks >= scale.origin]
            speed = np.log(scale.speed((times[1:] + times[:-1]) / 2) / scale.rate)
            arrays = (scale.offsets, scale.clock(times)[1:-1], speed)
            self._constants[key] = [like.new_tensor(array) for array in arrays]
        return self._constants[key]


class _SampledCurves:
    """The paper's prediction: ``H(t) = u(t) mean(rate at fresh draws up to u(t))``."""

    rule = HazardCurves.rule

    def __init__(self, objective: HazardObjective, inputs: Inputs, n_draws: int) -> None:
        self.objective, self.inputs = objective, inputs
        self.sampler = DHALoss(n_draws, objective.criterion.sampler)
        self.origin, self.follow_up = objective.scale.origin, objective.scale.follow_up

    def cumulative_hazard(self, times: np.ndarray, start: None) -> np.ndarray:
        stops, n = self.objective.scale.clock(times), count_rows(self.inputs)
        draws = (self.sampler.times(torch.full((n,), stop))[:, 1:] for stop in stops[:, 0])
        return stops * [self.objective.rates(self.inputs, d).sum(2).mean(0) for d in draws]
