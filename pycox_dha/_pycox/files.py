"""A pycox model's state, in torchtuples' files and in the package's own."""

import copy
from typing import Any, Self

import torch
from torch import nn

from pycox_dha._neural import net_files
from pycox_dha._neural.net_files import File
from pycox_dha._pycox import optimizers
from pycox_dha._pycox.arguments import with_shared_arguments
from pycox_dha._pycox.callbacks import Session
from pycox_dha._torch.modes import (
    plain,
    plain_name,
)
from pycox_dha._training.objective import Objective
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.weights import copy_weights


@with_shared_arguments
class Files:
    """Saves and loads an objective. A failed load leaves the model as it was."""

    _KIND: str
    _objective: Objective
    _session: Session | None
    optimizer: Any

    def _options(self) -> dict[str, Any]:
        """Return the constructor's keywords."""
        raise NotImplementedError

    def save_model_weights(self, path: File, **kwargs: Any) -> None:
        """Save the weights and all else that predictions need.

        Parameters
        ----------
        **kwargs
            Passed to `torch.save`.
        """
        if self._session is not None and path in self._session.checkpoints:
            self._session.checkpoints[path] = copy_weights(self._objective.module)
        else:
            net_files.write(path, self._KIND, self._state(), **kwargs)

    def load_model_weights(self, path: File, **kwargs: Any) -> None:
        """Load a file of `save_model_weights`.

        Parameters
        ----------
        **kwargs
            Passed to `torch.load`.
        """
        if self._session is None or path not in self._session.checkpoints:
            self._load(net_files.read(path, self._KIND, **kwargs), path)
        elif self._session.checkpoints[path] is not None:
            self._objective.module.load_state_dict(self._session.checkpoints[path])

    def save_net(self, path: File, **kwargs: Any) -> None:
        """Save the net itself too, so that `load_net` needs no net of the same shape.

        Parameters
        ----------
        **kwargs
            Passed to `torch.save`.
        """
        net_files.write(
            path, self._KIND, self._state() | {"net": plain(self._objective.net)}, **kwargs
        )

    def load_net(self, path: File, **kwargs: Any) -> nn.Module:
        """Load a file of `save_net`, and train its net from now on.

        Parameters
        ----------
        **kwargs
            Passed to `torch.load`.
        """
        state = net_files.read(path, self._KIND, **kwargs)
        if not isinstance(state.get("net"), nn.Module):
            raise ValueError(f"{path} was not written by {type(self).__name__}.save_net.")
        self._load(state, path, state["net"])
        return self._objective.net

    def _state(self) -> dict[str, Any]:
        objective = self._objective
        if self._session is not None:  # a checkpoint, which only one process may be writing
            objective, feed = copy.copy(objective), self._session.feed
            objective.calibrate(feed.rows, Ranks(False), feed.val, final=False)
        weights = {
            plain_name(name): value for name, value in copy_weights(self._objective.module).items()
        }
        return {"learned": objective.learned(), "weights": weights}

    def _to_file(self) -> dict[str, Any]:
        self._objective.fitted_spec()
        state = self._state()
        state["weights"] = {name: value.cpu().numpy() for name, value in state["weights"].items()}
        return state | {"options": self._options(), "net": net_files.describe(self._objective.net)}

    @classmethod
    def _from_file(cls, state: dict[str, Any], device: Any, net: nn.Module | None) -> Self:
        weights = {name: torch.tensor(array) for name, array in state["weights"].items()}
        net = net_files.rebuild(state["net"], weights) if net is None else net
        build: Any = cls
        model = build(net, device=device, **state["options"])
        model._load(state | {"weights": weights}, "The file")
        return model

    def _load(self, state: dict[str, Any], source: File, net: nn.Module | None = None) -> None:
        objective, device = self._objective, self._objective.device
        with optimizers.undone_on_error(self, objective), torch.random.fork_rng([]):
            objective.net = objective.net if net is None else net
            try:
                objective.restore(state["learned"], state["weights"])
                objective.move(device)
                names = {plain_name(name): name for name in objective.module.state_dict()}
                weights = {names.get(plain_name(k), k): v for k, v in state["weights"].items()}
                objective.module.load_state_dict(weights)
            except (RuntimeError, KeyError, TypeError) as error:
                raise ValueError(f"{source} does not match this model's net: {error}") from error
        objective.module.eval()
        self.optimizer.optimizer.state.clear()
        optimizers.track(self.optimizer.optimizer, objective, replaced=net is not None)
