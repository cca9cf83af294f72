"""How the estimator trains its `BlendNet`, so that nobody has to tune it.

Each member holds out its own fold. That gives every row a held-out prediction from every expert,
which decides when each expert stops, and how much each counts.
"""

import math
from typing import Any, Self

import numpy as np
import torch
from scipy.optimize import minimize
from torch import Tensor, nn
from torchtuples import callbacks as cb

from pycox_dha._data.subjects import assign_folds
from pycox_dha._data.target import Target
from pycox_dha._neural.dha import DHA
from pycox_dha._neural.trainer import evaluating, seeded
from pycox_dha._torch.batches import Batch
from pycox_dha._torch.blend_net import BlendNet
from pycox_dha._torch.callbacks import ProgressBar, StopWhenStalled
from pycox_dha._torch.inputs import Inputs
from pycox_dha._torch.layers import Features

_LARGE = 50_000  # from this many rows, one member an expert is as good as five
_LASSO = 0.3  # the additive expert's group penalty, per square root of the number of events
_BLEND_PRIOR = 30.0  # precision of the pull towards equal shares


class Ensemble(DHA):
    """A `DHA` whose net is a `BlendNet`."""

    net: BlendNet
    _CHUNK = 1024
    _EPOCH_ROWS = 2**18
    _training_experts: tuple[int, ...] = ()  # those still being trained, during a fit

    @classmethod
    def fitted(
        cls,
        matrix: np.ndarray,
        target: Target,
        subjects: np.ndarray | None,
        verbose: bool,
        **options: Any,
    ) -> Self:
        """Size a net to the data, and fit it."""
        n_rows, n_columns = matrix.shape
        n_subjects = n_rows if subjects is None else int(subjects.max()) + 1
        if n_subjects < 5:
            raise ValueError(f"DHA needs at least 5 subjects, but n_samples={n_subjects}.")
        features = Features(n_columns, 8 if n_columns <= 500 else 1)
        features.adapt(matrix)
        large, n_events = n_rows >= _LARGE, np.count_nonzero(target.events)
        with seeded(options["random_state"], torch.device("cpu")):
            net = BlendNet(
                n_columns,
                features.out_features,
                width=128 if large else 64,
                n_members=1 if large else 5,
                n_terms=16 if n_events >= 20_000 else 8,
                n_causes=options["n_causes"],
            )
        net.features = features
        model = cls(net, distributed=False, **options)
        model.optimizer.set_lr(0.01)
        model._lasso = _LASSO * math.sqrt(n_events) / n_rows
        names: dict[str, Any] = dict.fromkeys(f"_loss_{e}" for e in range(len(net.experts)))
        callbacks = [ProgressBar()] if verbose else []
        model.fit(
            matrix, target, callbacks=callbacks, verbose=False, metrics=names, groups=subjects
        )
        model.metrics = model._setup_metrics()
        model.optimizer.optimizer.state.clear()
        return model

    @staticmethod
    def _rebuild(description: dict[str, Any]) -> nn.Module:
        return BlendNet(**description["arguments"])

    def _adapt(self, inputs: Inputs, target: Target) -> None:
        super()._adapt(inputs, target)
        self.net.span.copy_(torch.from_numpy(self._scale.net_time(self._scale.levels[[0, -1]])))

    def _hold_out(
        self, data: Batch, target: Target, subjects: np.ndarray | None
    ) -> tuple[Batch, Tensor, Tensor]:
        members = self.net.n_members
        if members == 1:
            _, train, val = super()._hold_out(data, target, subjects)
            folds = torch.ones(len(data.fields)).index_fill_(0, val, 0)
        else:
            folds = torch.from_numpy(
                assign_folds(target, subjects, members, self.random_state or 0)
            )
            train, val = torch.arange(len(folds)), folds.argsort(stable=True)
        fields = torch.column_stack([data.fields, folds.to(data.fields)])
        return Batch(data.inputs, fields), train, val

    def _calibrate(self, batches: Any, ranks: Any) -> None:
        """Do nothing: the blend sets the level, from held-out predictions."""

    def _stopper(self, val_batches: Any) -> Any:
        return _StopAndBlend(val_batches)

    def _batch_metrics(
        self, module: nn.Module, batch: Batch, metrics: Any, previous: nn.Module | None = None
    ) -> dict[str, Tensor]:
        if not self._training_experts:
            return super()._batch_metrics(module, batch, metrics, previous)
        if self.net.training:
            return {"loss": self._training_loss(batch)}
        outputs = [self._held_out(m.net, batch) for m in (module, previous) if m is not None]
        scores = {
            f"_loss_{expert}": self._loss_or_change([output[i] for output in outputs], batch)
            for i, expert in enumerate(self._training_experts)
        }
        return scores | {"loss": torch.stack(list(scores.values())).mean()}

    def _training_loss(self, batch: Batch) -> Tensor:
        """Score every member on the rows outside its fold, as one long batch."""
        net, clock = self.net, self._clock(batch)
        features = net.features(batch.inputs[0])
        outputs = torch.cat([net.experts[expert](features) for expert in self._training_experts])
        phi = self._phi(lambda _, time: net.at_times(outputs, time), (), clock).flatten(0, 1)
        fields = batch.fields.repeat(len(outputs), 1, 1)
        member = torch.arange(len(outputs), device=fields.device) % net.n_members
        fields[..., 2] *= fields[..., -1] != member[:, None]
        output = phi, clock.repeat(len(outputs), 1)
        loss = self._loss_of(output, Batch((), fields.flatten(0, 1)), [output]) * len(outputs)
        if 0 in self._training_experts:
            weights = net.get_parameter("experts.0.weights.0")
            loss = loss + self._lasso * (weights.square().sum(dim=2) + 1e-6).sqrt().sum()
        return loss

    def _held_out(self, net: Any, batch: Batch) -> list[tuple[Tensor, Tensor]]:
        """Return each expert's output from the members that never saw these rows."""
        clock, folds = self._clock(batch), batch.fields[:, -1].long()
        parts = net.features(batch.inputs[0]).split(folds.bincount().tolist())  # sorted by fold
        outputs = torch.cat(
            [
                torch.cat([net.experts[e](part, fold) for fold, part in enumerate(parts)], dim=1)
                for e in self._training_experts
            ]
        )
        return [(phi, clock) for phi in self._phi(lambda _, t: net.at_times(outputs, t), (), clock)]

    def _fit_blend(self, val_batches: Any) -> None:
        """Set the experts' shares and each cause's level by held-out likelihood."""
        with torch.no_grad():
            outputs = [self._held_out(self.net, batch) for batch in val_batches]
        batch = Batch((), torch.cat([batch.fields for batch in val_batches]))
        clock = torch.cat([output[0][1] for output in outputs])
        offsets = self._on_device(clock)[0]
        phis = torch.cat([torch.stack([phi - offsets for phi, _ in o], dim=3) for o in outputs])
        n_experts, equal = phis.shape[3], [(phis.mean(dim=3) + offsets, clock)]
        start = torch.cat([self.net.blend, self.net.shift])

        def objective(values: np.ndarray) -> tuple[float, np.ndarray]:
            point = start.new_tensor(values).requires_grad_()
            output = phis @ point[:n_experts] + point[n_experts:] + offsets, clock
            moved = (point - start).square()
            prior = _BLEND_PRIOR * moved[:n_experts].sum() + moved[n_experts:].sum()
            loss = self._loss_of(output, batch, equal) * len(clock) + prior / 2
            return loss.item(), torch.autograd.grad(loss, point)[0].double().cpu().numpy()

        bounds = [(0, 2)] * n_experts + [(-5, 5)] * self.n_causes
        options = {"maxiter": 25, "ftol": 1e-6}
        best = minimize(objective, start.tolist(), jac=True, bounds=bounds, options=options).x
        self.net.blend, self.net.shift = (
            start.new_tensor(best[:n_experts]),
            start.new_tensor(best[n_experts:]),
        )


class _StopAndBlend(cb.Callback):
    """Stop each expert on its own held-out loss, and blend them at the end."""

    def __init__(self, val_batches: Any) -> None:
        self._val_batches = val_batches

    def on_fit_start(self) -> None:
        experts = self.model.net.experts
        self._stoppers = [StopWhenStalled(net, f"_loss_{e}") for e, net in enumerate(experts)]
        for stopper in self._stoppers:
            stopper.give_model(self.model)
            stopper.on_fit_start()
        self.model._training_experts = tuple(range(len(experts)))

    def on_epoch_end(self) -> bool:
        going = tuple(
            e for e in self.model._training_experts if not self._stoppers[e].on_epoch_end()
        )
        self.model._training_experts = going
        return not going

    def on_fit_end(self) -> None:
        for stopper in self._stoppers:
            stopper.on_fit_end()
        self.model._training_experts = tuple(range(len(self._stoppers)))
        with evaluating(self.model.module, self.model.loss):
            self.model._fit_blend(self._val_batches)
        self.model._training_experts = ()
