"""Deep Hazard Analysis: a hazard net on the clock, its likelihood and its curves."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.query import Source
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.time_scale import TimeScale
from pycox_dha._neural.hazard_module import HazardModule, Head, takes_time, tower_output
from pycox_dha._torch.inputs import Inputs, count_rows, float_dtype, known_rows, map_tensors
from pycox_dha._torch.modes import evaluating
from pycox_dha._training.batches import Batch, MemoryBatches
from pycox_dha._training.objective import Objective, Output, Rows, as_float64
from pycox_dha._training.ranks import Ranks
from pycox_dha.losses import DHALoss
from pycox_dha.nets import SplitNet


class HazardLabels(NamedTuple):
    """A row is event-free over ``(start, stop]`` on the clock, with any event in the next `width`.

    `log_speed` turns a likelihood per unit of the clock into one in the user's unit of time.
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

    def __init__(
        self, net: nn.Module, loss: DHALoss, n_causes: int, kind: str, net_takes_time: bool | None
    ) -> None:
        super().__init__(net, loss)
        self.n_causes, self.kind, self.net_takes_time = n_causes, kind, net_takes_time
        self.head: Head | None = None
        self.correction: np.ndarray | None = None
        self._module: HazardModule | None = None
        self._scale: TimeScale | None = None
        self._constants: dict[Any, list[Tensor]] = {}

    @property
    def module(self) -> HazardModule:
        """The net, and the head if one was added."""
        held, parts = self._module, (self.net, self.head, self.n_causes)
        if held is None or (held.net, held.head, held.n_causes) != parts:
            held = self._module = HazardModule(*parts)
            held.training = self.net.training
        return held

    @property
    def scale(self) -> TimeScale:
        """The clock."""
        self.fitted_spec()
        assert self._scale is not None
        return self._scale

    def adapt(self, inputs: Inputs, outcome: Outcome) -> None:
        super().adapt(inputs, outcome)
        self._scale = TimeScale.fit(outcome, self.kind, self.n_causes)
        self.correction, self._constants = None, {}
        if isinstance(self.net, SplitNet):
            self.net.adapt(inputs[0], self.n_causes)
        elif not self._takes_time(inputs) and self.head is None:
            with torch.no_grad(), evaluating(self.net):
                tower = tower_output(self.net, map_tensors(lambda x: x[:2].to(self.device), inputs))
            self.head = Head(tower.shape[1], self.n_causes).to(tower)

    def try_net(self, inputs: Inputs) -> None:
        time = torch.zeros(count_rows(inputs), 1, dtype=float_dtype(self.net), device=self.device)
        self.net(*inputs, *[time] * self._takes_time(inputs))

    def labels(self, outcome: Outcome) -> HazardLabels:
        start, stop, width, speed = self.scale.spans(outcome)
        weights = 1.0 if outcome.weights is None else outcome.weights / self.mean_weight
        log_speed = np.log(speed) * (outcome.events > 0)
        return HazardLabels(
            outcome.durations, outcome.events, weights, start, stop, width, log_speed
        )

    def clock(self, labels: HazardLabels) -> Tensor:
        """Return where on the clock the loss reads the net, shape (n, 1 + M)."""
        self.criterion.training = self.net.training
        return self.criterion.times(labels.stop, labels.start, self._widths(labels))

    def phi(self, net: Callable[[Tensor], Tensor], clock: Tensor) -> Tensor:
        """Return what the softplus turns into hazards, given `net` as a function of its time."""
        time = self.scale.net_time(clock.clamp(max=self.scale.levels[-1]))
        return net(time) + self.offsets(clock)

    def offsets(self, like: Tensor) -> Tensor:
        """Return the `phi` of the cohort's own hazard, shape (n_causes,)."""
        return self._on_device(like)[0]

    def output(self, module: nn.Module, batch: Batch) -> Output:
        clock = self.clock(batch.labels)
        return Output(self.phi(lambda time: module(batch.inputs, time), clock), clock)

    def loss(self, output: Output, labels: HazardLabels, weighting: Sequence[Output]) -> Tensor:
        log_risk = None
        if self.reweighting.power:
            with torch.no_grad():
                _, edges, log_relative_speed = self._on_device(output.values)
                rates = F.softplus(torch.stack([o.values for o in weighting]).mean(dim=0))
                log_risk = torch.log(rates.sum(dim=2) + 1e-30)
                log_risk += log_relative_speed[torch.bucketize(output.clock, edges)]
        _, events, weights, start, stop, _, log_speed = labels
        loss = self.criterion(
            output.values, stop, events, start, weights,
            widths=self._widths(labels), log_risk=log_risk,
        )  # fmt: skip
        return loss - (weights @ log_speed) / len(weights)

    def shown(self, output: Output) -> Tensor:
        return output.values[:, 0] - self.offsets(output.values)

    def calibrate(self, rows: Iterable[Rows], ranks: Ranks) -> None:
        """Match expected to observed events over time, as a Cox model's baseline does.

        With ``P`` the powers of time, and ``g`` and ``c`` the loss's slope and curvature in
        `phi`, each cause's correction is one Newton step, ``-inv(P' c P + prior) P' g``.
        """
        if self.kind != "marginal":
            return
        sums = torch.zeros(self.n_causes, 3, 4, dtype=torch.float64)  # the Hessian, then gradient
        with evaluating(self.module):
            for data in (self.encode(*part) for part in rows):
                for batch in MemoryBatches(data, torch.arange(data.size), 2048, False):
                    labels, self.criterion.training = batch.labels, True
                    clock = self.criterion.times(labels.stop, labels.start, self._widths(labels))
                    with torch.no_grad():
                        phi = self.phi(lambda t: self.module(batch.inputs, t), clock)  # noqa: B023
                    output = Output(phi.requires_grad_(), clock)
                    loss = self.loss(output, labels, [output]) * len(phi)
                    (slope,) = torch.autograd.grad(loss, phi, create_graph=True)
                    curvature = torch.autograd.grad(slope.sum(), phi)[0].clamp(min=0)
                    powers = self._powers(clock).flatten(0, 1)
                    g, c = (v.detach().flatten(0, 1).T[..., None] for v in (slope, curvature))
                    sums += (powers.T @ torch.cat([c * powers, g], dim=2)).cpu()
        hessian, gradient = ranks.sum(sums).split([3, 1], dim=2)
        prior = torch.diag(sums.new_tensor([1, 5, 5]))
        self.correction = -torch.linalg.solve(hessian + prior, gradient)[..., 0].T.numpy()

    def source(
        self,
        input: Any,
        batch_size: int | None = None,
        eval_: bool = True,
        n_draws: int | None = None,
    ) -> Source[Any]:
        scale, most = self.scale, getattr(self.net, "rows_per_prediction", 512)

        def chunks(row_size: int) -> Iterator[tuple[slice, Any]]:
            size = max(1, min(most, 2**22 // row_size)) if batch_size is None else batch_size
            done, nodes = 0, torch.from_numpy(scale.nodes[None])
            with evaluating(self.module, enabled=eval_):
                for inputs in self.chunks(input, size):
                    rows = slice(done, done := done + count_rows(inputs))
                    if n_draws is None:
                        yield rows, HazardCurves(scale, self.rates(inputs, nodes))
                    else:
                        yield rows, _SampledCurves(self, inputs, n_draws)

        return Source(chunks, known_rows(input), scale.index, self.n_causes)

    @torch.no_grad()
    def rates(self, inputs: Inputs, clock: Tensor) -> np.ndarray:
        """Return the calibrated hazards per unit of the clock, shape (M, n, n_causes)."""
        clock = clock.to(float_dtype(self.net)).to(self.device).clamp(max=self.scale.levels[-1])
        phi = self.phi(lambda time: self.module(inputs, time), clock)
        if self.correction is not None:
            phi += self._powers(clock) @ phi.new_tensor(self.correction)
        return as_float64(F.softplus(phi).add_(1e-30).transpose(0, 1))

    def learned(self) -> dict[str, Any]:
        head = self.head and self.head.proportional.in_features
        own = {"scale": self._scale, "head_inputs": head, "correction": self.correction}
        return super().learned() | own

    def restore(self, learned: dict[str, Any]) -> None:
        super().restore(learned)
        self._scale, self.correction = learned["scale"], learned["correction"]
        self.head, self._constants = None, {}
        if self._scale is not None:
            self.kind, self.n_causes = self._scale.kind, len(self._scale.shares)
        if learned["head_inputs"] is not None:
            self.head = Head(learned["head_inputs"], self.n_causes).to(float_dtype(self.net))

    def _takes_time(self, inputs: Inputs) -> bool:
        given = self.net_takes_time
        return takes_time(self.net, len(inputs)) if given is None else given

    def _widths(self, labels: HazardLabels) -> Tensor | None:
        return labels.width if self.scale.ties.size else None

    def _powers(self, clock: Tensor) -> Tensor:
        time = self.scale.net_time(clock) / 2
        return torch.stack([torch.ones_like(time), time, time.square()], dim=-1)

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
