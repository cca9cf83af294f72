"""The parts of a neural model that outlive a fit: its net, optimiser and fitted state."""

import copy
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from typing import Any, Self

import torch
from sklearn.exceptions import NotFittedError
from torch import nn
from torchtuples import callbacks as cb
from torchtuples.optim import OptimWrap

from pycox_dha._data.checks import check_count
from pycox_dha._data.labels import decode_labels, encode_labels
from pycox_dha._neural import net_files
from pycox_dha._neural.net_files import describe, rebuild
from pycox_dha._neural.trainer import EpochScores
from pycox_dha._pycox import pycox
from pycox_dha._torch.callbacks import copy_weights
from pycox_dha._torch.inputs import InputSpec
from pycox_dha._torch.ranks import default_device


class NeuralState(pycox.models.base.SurvBase):
    """Keeps the net, the optimiser and what was learned from the data consistent."""

    def __init__(
        self,
        net: Any,
        loss: nn.Module,
        optimizer: Any,
        device: Any,
        random_state: int | None,
    ) -> None:
        if not isinstance(net, nn.Module | str | PathLike):
            raise TypeError(f"net must be a torch module, but is a {type(net).__name__}.")
        if isinstance(optimizer, nn.Module):
            raise TypeError("The second argument is the optimizer. This model has its own loss.")
        self.random_state = None
        if random_state is not None:
            self.random_state = check_count(random_state, "random_state", 0)
        self.loss: Any = loss
        self._spec: InputSpec | None = None
        self._mean_weight = 1.0
        self._checkpoints: dict[Any, Any] = {}
        self.net = net if isinstance(net, nn.Module) else nn.Identity()
        self.set_device(default_device() if device is None else device)
        if optimizer is None:
            group = {"params": list(self.net.parameters())}
            optimizer = torch.optim.AdamW([group], lr=7e-3, weight_decay=0.05, fused=True)
        elif callable(optimizer):
            optimizer = optimizer(params=[{"params": list(self.net.parameters())}])
        self._optimizer = optimizer if isinstance(optimizer, OptimWrap) else OptimWrap(optimizer)
        self._init_train_log()
        self.metrics = self._setup_metrics()
        if not isinstance(net, nn.Module):
            self.load_net(net)

    @property
    def module(self) -> nn.Module:
        """Everything that is trained: the user's net, and any layers that the model adds."""
        return self.net

    def set_device(self, device: Any) -> None:
        """Move the model to a device."""
        super().set_device(device)
        self.module.to(self.device)
        if hasattr(self, "_optimizer") and self.optimizer.optimizer.state:
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # which moves it too

    def save_model_weights(self, path: Any, **kwargs: Any) -> None:
        """Save the weights and all else that predictions need. `kwargs` go to `torch.save`."""
        if path in self._checkpoints:
            self._checkpoints[path] = copy_weights(self.module)
        else:
            torch.save(net_files.to_torch(self._state()), path, **kwargs)

    def load_model_weights(self, path: Any, **kwargs: Any) -> None:
        """Load a file of `save_model_weights`. `kwargs` go to `torch.load`."""
        if path in self._checkpoints:
            self.module.load_state_dict(self._checkpoints[path])
        else:
            self._load(net_files.read(path, **kwargs), path)

    def save_net(self, path: Any, **kwargs: Any) -> None:
        """Save the net itself too, so that `load_net` needs no net of the same shape."""
        torch.save(net_files.to_torch(self._state()) | {"net": self.net}, path, **kwargs)

    def load_net(self, path: Any, **kwargs: Any) -> nn.Module:
        """Load a file of `save_net`, and train its net from now on."""
        stored = net_files.read(path, **kwargs)
        if not isinstance(stored, dict) or not isinstance(stored.get("net"), nn.Module):
            raise ValueError(f"{path} was not written by {type(self).__name__}.save_net.")
        self._load(stored, path, stored["net"])
        return self.net

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to one fit: callbacks, and the last batch's graph."""
        passing = ("batch_loss", "batch_metrics")
        kept = {name: value for name, value in vars(self).items() if name not in passing}
        return kept | {"callbacks": None}

    def _init_train_log(self) -> None:
        self.log = cb.TrainingLogger()
        self.train_metrics, self.val_metrics = EpochScores(), EpochScores()
        self.log.monitors = OrderedDict(train_=self.train_metrics, val_=self.val_metrics)
        self.callbacks: Any = None

    def _fitted_spec(self) -> InputSpec:
        if self._spec is None:
            raise NotFittedError(f"This {type(self).__name__} is not fitted. Call `fit` first.")
        return self._spec

    def _learned(self) -> dict[str, Any]:
        """Return what the model knows besides its weights, as plain values and arrays."""
        raise NotImplementedError

    def _set_learned(self, learned: dict[str, Any]) -> None:
        """Undo `_learned`, building any added layers."""
        raise NotImplementedError

    def _state(self) -> dict[str, Any]:
        spec = None
        if self._spec is not None:
            columns = [None if c is None else encode_labels(c) for c in self._spec.columns]
            spec = vars(self._spec) | {"columns": columns}
        weights = copy_weights(self.module)
        return {
            "model": self._KIND,
            "inputs": spec,
            "mean_weight": self._mean_weight,
            "learned": self._learned(),
            "weights": weights,
        }

    def _set_state(self, state: dict[str, Any]) -> None:
        spec = state["inputs"]
        if spec is not None:
            columns = [None if c is None else decode_labels(c) for c in spec["columns"]]
            spec = InputSpec(**(spec | {"columns": columns}))
        self._spec, self._mean_weight = spec, state["mean_weight"]
        self._set_learned(net_files.to_numpy(state["learned"]))
        self.module.to(self.device).load_state_dict(net_files.to_torch(state["weights"]))

    def _stored(self) -> dict[str, Any]:
        """Return the whole model for `save`."""
        self._fitted_spec()
        described = {"options": self._options(), "net": describe(self.net)}
        return net_files.to_numpy(self._state()) | described

    @classmethod
    def _from_stored(
        cls, stored: dict[str, Any], net: nn.Module | None = None, device: Any = None
    ) -> Self:
        """Undo `_stored`, on the user's `net` if given."""
        if net is None and stored["net"] is None:
            raise ValueError(
                "This model has a net of your own, whose code is not in the file. Build a net of "
                "the same shape, and call `load(path, net=net)`."
            )
        with torch.random.fork_rng([]):
            net = cls._rebuild(stored["net"]) if net is None else net
        model = cls(net, device=device, **stored["options"])
        model._load(stored, "The file")
        return model

    _rebuild = staticmethod(rebuild)

    def _options(self) -> dict[str, Any]:
        """Return the constructor's keywords."""
        raise NotImplementedError

    def _load(self, stored: Any, source: Any, net: nn.Module | None = None) -> None:
        if not isinstance(stored, dict) or stored.get("model") != self._KIND:
            raise ValueError(
                f"{source} was not saved by a {self._KIND}. To start from another model's "
                "weights, load them into the net before you fit."
            )
        with self._undone_on_error(), torch.random.fork_rng([]):
            self.net = self.net if net is None else net
            try:
                self._set_state(stored)
            except (RuntimeError, KeyError, TypeError) as error:
                raise ValueError(f"{source} does not match this model's net: {error}") from error
        self.module.eval()
        self.optimizer.optimizer.state.clear()
        self._track_parameters(replaced=net is not None)

    def _track_parameters(self, replaced: bool = False) -> None:
        """Have the optimiser train the layers that the model added, or a `replaced` net."""
        optimizer = self.optimizer.optimizer
        for group in optimizer.param_groups if replaced else []:
            group["params"].clear()
        known = {p for group in optimizer.param_groups for p in group["params"]}
        # What the user left out of their own net stays out: they may mean it to be frozen.
        theirs = set(self.net.parameters()) if known else set()
        added = [p for p in self.module.parameters() if p not in known and p not in theirs]
        # Schedulers count the groups, so the new parameters join the first one.
        optimizer.param_groups[0]["params"].extend(added)
        if isinstance(optimizer, torch.optim.Adagrad):  # the one that fills its state up front
            fresh = type(optimizer)(optimizer.param_groups)
            optimizer.state.update(
                {p: s for p, s in fresh.state.items() if p not in optimizer.state}
            )

    @contextmanager
    def _undone_on_error(self, always: bool = False) -> Iterator[None]:
        """Put the model back as it was if the block fails, or `always`."""
        attributes, weights = dict(vars(self)), copy_weights(self.module)
        log = copy.deepcopy([(m.scores, m.epoch) for m in self.log.monitors.values()])
        epoch, trained = self.log.epoch, [list(g["params"]) for g in self.optimizer.param_groups]
        try:
            yield
        except Exception:
            always = True
            raise
        finally:
            if always:
                self.__dict__.clear()
                self.__dict__.update(attributes)
                self.module.load_state_dict(weights, strict=False)  # less any lazy layers
                self.module.zero_grad()
                self.optimizer.optimizer.state.clear()
                for group, parameters in zip(self.optimizer.param_groups, trained, strict=False):
                    group["params"][:] = parameters
                self.log.epoch, self.log.epochs = epoch, self.log.epochs[:epoch]
                for monitor, saved in zip(self.log.monitors.values(), log, strict=True):
                    monitor.scores, monitor.epoch = saved
