"""Deep Hazard Analysis as a pycox model."""

from collections.abc import Callable, Iterable
from dataclasses import fields
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pycox_dha._data.checks import check_count
from pycox_dha._data.target import Target
from pycox_dha._maths.curves import Curves
from pycox_dha._maths.time_scale import KINDS, TimeScale
from pycox_dha._neural.dha_predictions import Predictions
from pycox_dha._neural.fitting import NeuralModel
from pycox_dha._neural.hazard_module import HazardModule, Head, takes_time, tower_output
from pycox_dha._neural.trainer import evaluating
from pycox_dha._torch.batches import Batch
from pycox_dha._torch.inputs import Inputs, count_rows, float_dtype, map_tensors
from pycox_dha._torch.ranks import Ranks
from pycox_dha.losses import DHALoss
from pycox_dha.nets import _SplitNet

_NO_LABEL_TRANSFORM = (
    "DHA takes raw durations. Delete the lines with `label_transform` and `labtrans`, and pass "
    "the durations and events as they are."
)


class DHA(Predictions, NeuralModel):
    """A net that gives the hazard at any time, trained on the full likelihood.

    Parameters
    ----------
    net
        A hazard net, ``net(x, time)`` with one output for each cause, or a covariate tower,
        ``net(x)`` of any output width, to which DHA adds the layers that take time.
    optimizer
        A torchtuples or torch optimiser. It also trains the added layers. The default is AdamW.
    device
        As in torchtuples.
    n_causes
        The number of competing causes. Events are coded from 0 (censored) to `n_causes`.
    gamma, eps
        Harmonic-mean reweighting. ``gamma=1`` is none, and 10 is the paper's.
    n_time_samples
        Times drawn for each row in each step.
    sampler
        "stratified", or the paper's "uniform".
    time_scale
        "marginal" models the hazard relative to the cohort's. "linear" is the paper's plain time.
    net_takes_time
        Whether `net` is a hazard net. By default its `forward` arguments decide.
    average_weights
        Whether to validate and keep a moving average of the weights.
    distributed
        Whether processes started by torchrun train one model together.
    random_state
        Seeds the fit, and leaves the global random state alone.

    Examples
    --------
    >>> model = DHA(TwoTowerNet(x.shape[1]))
    >>> log = model.fit(x, (durations, events))
    >>> model.predict_surv_df(x_new, times=[365])
    """

    _KIND = "DHA"

    def __init__(
        self,
        net: Any,
        optimizer: Any = None,
        device: Any = None,
        *,
        n_causes: int = 1,
        gamma: float = 1.0,
        eps: float = 0.5,
        n_time_samples: int = 3,
        sampler: str = "stratified",
        time_scale: str = "marginal",
        net_takes_time: bool | None = None,
        average_weights: bool = True,
        distributed: bool = True,
        random_state: int | None = None,
        labtrans: None = None,
    ) -> None:
        if labtrans is not None:
            raise TypeError(_NO_LABEL_TRANSFORM)
        if time_scale not in KINDS:
            raise ValueError(f"time_scale must be one of {KINDS}, but is {time_scale!r}.")
        self.n_causes = check_count(n_causes, "n_causes")
        self.time_scale, self.net_takes_time = time_scale, net_takes_time
        self.average_weights, self.distributed = average_weights, distributed
        self.head: Head | None = None
        self._module: HazardModule | None = None
        self._time: TimeScale | None = None
        self._correction: np.ndarray | None = None
        n_nodes = 6 if time_scale == "marginal" else 64
        loss = DHALoss(n_time_samples, sampler, gamma, eps, n_nodes)
        super().__init__(net, loss, optimizer, device, random_state)

    @property
    def module(self) -> HazardModule:
        """Everything that is trained: `net`, and `head` if DHA added one."""
        held = self._module
        if held is None or held.net is not self.net or held.head is not self.head:
            held = self._module = HazardModule(self.net, self.head, self.n_causes)
            held.training = self.net.training
        return held

    @staticmethod
    def label_transform(*args: Any, **kwargs: Any) -> None:
        """Refuse: DHA has no label transform."""
        raise TypeError(_NO_LABEL_TRANSFORM)

    def compute_baseline_hazards(self, *args: Any, **kwargs: Any) -> None:
        """Do nothing: DHA has no baseline to compute, so a line kept from Cox-Time is harmless."""

    def predict_net(self, *args: Any, **kwargs: Any) -> Any:
        """Refuse: a hazard net's raw output is no prediction."""
        raise TypeError(
            "DHA has no single risk score. Use predict_surv, predict_hazard or predict_median, "
            "or minus predict_restricted_mean to rank subjects."
        )

    predict = predict_net

    def partial_log_likelihood(self, *args: Any, **kwargs: Any) -> None:
        """Refuse: DHA has the full likelihood."""
        raise TypeError("DHA has no partial likelihood. Use log_likelihood(input, target).")

    def predict_cumulative_hazards(self, *args: Any, **kwargs: Any) -> None:
        """Refuse: DHA's method has another name and shape."""
        raise TypeError("Use predict_cumulative_hazard(input, times), which is subject x time.")

    @property
    def _scale(self) -> TimeScale:
        self._fitted_spec()
        assert self._time is not None
        return self._time

    def _options(self) -> dict[str, Any]:
        names = ("n_causes", "gamma", "eps", "time_scale", "net_takes_time", "average_weights")
        options = {name: getattr(self, name) for name in (*names, "distributed", "random_state")}
        return options | {name: getattr(self.loss, name) for name in ("n_time_samples", "sampler")}

    def _learned(self) -> dict[str, Any]:
        scale = self._time and {f.name: getattr(self._time, f.name) for f in fields(self._time)}
        head = self.head and self.head.proportional.in_features
        return {"time_scale": scale, "head_inputs": head, "correction": self._correction}

    def _set_learned(self, learned: dict[str, Any]) -> None:
        self._time, self.head, self._correction = None, None, learned["correction"]
        if learned["time_scale"] is not None:
            self._use_scale(TimeScale(**learned["time_scale"]))
        if learned["head_inputs"] is not None:
            self.head = Head(learned["head_inputs"], self.n_causes).to(float_dtype(self.net))

    def _use_scale(self, scale: TimeScale) -> None:
        self._time, self.time_scale = scale, scale.kind
        if len(scale.shares) != self.n_causes:
            self.n_causes, self._module = len(scale.shares), None
        self._constants: dict[Any, tuple[Tensor, Tensor, Tensor]] = {}

    def _adapt(self, inputs: Inputs, target: Target) -> None:
        self._use_scale(TimeScale.fit(target, self.time_scale, self.n_causes))
        self._correction = None
        if isinstance(self.net, _SplitNet):
            self.net.adapt(inputs[0], self.n_causes)
        elif not self._takes_time(inputs) and self.head is None:
            with torch.no_grad(), evaluating(self.net):
                output = tower_output(
                    self.net, map_tensors(lambda x: x[:2].to(self.device), inputs)
                )
            self.head = Head(output.shape[1], self.n_causes).to(output)

    def _takes_time(self, inputs: Inputs) -> bool:
        given = self.net_takes_time
        return takes_time(self.net, len(inputs)) if given is None else given

    def _try_net(self, inputs: Inputs) -> None:
        time = torch.zeros(count_rows(inputs), 1, dtype=float_dtype(self.net), device=self.device)
        self.net(*inputs, *[time] * self._takes_time(inputs))

    def _derived_fields(self, target: Target) -> list[np.ndarray]:
        start, stop, width, speed = self._scale.spans(target)
        # The last field turns the likelihood on the clock into one in the user's time unit.
        return [start, stop, width, np.log(speed) * (target.events > 0)]

    def _output(self, module: nn.Module, batch: Batch) -> tuple[Tensor, Tensor]:
        clock = self._clock(batch)
        return self._phi(module, batch.inputs, clock), clock

    def _clock(self, batch: Batch) -> Tensor:
        """Return where on the clock the loss evaluates the net, shape (n, 1 + M)."""
        start, stop, width = batch.fields.unbind(1)[3:6]
        return self.loss.times(stop, start, width if self._scale.ties.size else None)

    def _loss_of(self, output: Any, batch: Batch, weighting: list[Any]) -> Tensor:
        _, events, weights, start, stop, width, log_speed = batch.fields.unbind(1)[:7]
        phi, clock = output
        log_risk = None
        if self.gamma != 1:
            with torch.no_grad():
                _, edges, log_relative_speed = self._on_device(phi)
                rates = F.softplus(torch.stack([o[0] for o in weighting]).mean(dim=0)).sum(dim=2)
                log_risk = (
                    torch.log(rates + 1e-30) + log_relative_speed[torch.bucketize(clock, edges)]
                )
        widths = width if self._scale.ties.size else None
        loss = self.loss(phi, stop, events, start, weights, widths=widths, log_risk=log_risk)
        return loss - (weights @ log_speed) / len(weights)

    def _calibrate(self, batches: Iterable[Batch], ranks: Ranks) -> None:
        """Match expected to observed events over time, as a Cox model's baseline does.

        A net that is stopped early can rank well before its level is right. One Newton step on
        the likelihood sets a quadratic in time for each cause, which predictions add to the net.
        """
        if self.time_scale != "marginal":
            return
        sums = torch.zeros(self.n_causes, 3, 4, dtype=torch.float64)  # the Hessian, then gradient
        self.loss.train()  # draws cover a tied event's interval, where quadrature takes its middle
        with evaluating(self.module):
            for batch in batches:
                with torch.no_grad():
                    phi, clock = self._output(self.module, batch)
                output = phi.requires_grad_(), clock
                loss = self._loss_of(output, batch, [output]) * len(phi)
                (slope,) = torch.autograd.grad(loss, phi, create_graph=True)
                curvature = torch.autograd.grad(slope.sum(), phi)[0].clamp(min=0)
                powers = self._powers(clock).flatten(0, 1)
                slope, curvature = (
                    v.detach().flatten(0, 1).T[..., None] for v in (slope, curvature)
                )
                sums += (powers.T @ torch.cat([curvature * powers, slope], dim=2)).cpu()
        hessian, gradient = ranks.sum(sums).split([3, 1], dim=2)
        prior = torch.diag(sums.new_tensor([1, 5, 5]))
        self._correction = -torch.linalg.solve(hessian + prior, gradient)[..., 0].T.numpy()

    def _powers(self, clock: Tensor) -> Tensor:
        time = self._scale.net_time(clock) / 2
        return torch.stack([torch.ones_like(time), time, time.square()], dim=-1)

    def _metric_output(self, output: Any) -> Tensor:
        return output[0][:, 0] - self._on_device(output[0])[0]

    def _phi(self, module: Callable[..., Tensor], inputs: Inputs, clock: Tensor) -> Tensor:
        """Return what the softplus turns into hazards on the clock, shape (n, M, n_causes)."""
        seen = self._scale.net_time(clock.clamp(max=self._scale.levels[-1]))
        return module(inputs, seen) + self._on_device(clock)[0]

    def _on_device(self, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the causes' offsets, and a table of the clock's log speed over the event rate."""
        key, scale = (like.device, like.dtype), self._scale
        if key not in self._constants:
            times = scale.breaks[scale.breaks >= scale.origin]
            clock = scale.clock(times)
            speed = np.log(scale.speed((times[1:] + times[:-1]) / 2) / scale.rate)
            arrays = (scale.offsets, clock[1:-1], speed)
            self._constants[key] = tuple(like.new_tensor(a) for a in arrays)  # type: ignore[assignment]
        return self._constants[key]

    @torch.no_grad()
    def _rates(self, inputs: Inputs, clock: Tensor) -> np.ndarray:
        """Return hazards per unit of the clock, shape (M, n, n_causes)."""
        clock = clock.to(self.device, float_dtype(self.net)).clamp(max=self._scale.levels[-1])
        phi = self._phi(self.module, inputs, clock)
        if self._correction is not None:
            phi += self._powers(clock) @ phi.new_tensor(self._correction)
        rates = F.softplus(phi).add_(1e-30).transpose(0, 1).cpu().numpy().astype(float, order="C")
        if not np.isfinite(rates).all():
            raise ValueError("The net's output is NaN or infinite. Check the covariates' scale.")
        return rates

    def _curves(self, inputs: Inputs) -> Curves:
        return Curves(self._scale, self._rates(inputs, torch.from_numpy(self._scale.nodes[None])))
