"""Nets to and from files, without running code from the files."""

import pickle
import sys
from typing import Any

import numpy as np
import torch
from torch import nn

from pycox_dha import nets
from pycox_dha._torch.inputs import float_dtype
from pycox_dha._torch.layers import ACTIVATIONS

# Layers keep their sizes, which are often NumPy's numbers.
_NUMBERS: list[Any] = [
    np.int64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(code)) for code in "?ilqfd"),
]
_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64)}


def describe(net: nn.Module) -> dict[str, Any] | None:
    """Return how to build one of this package's nets again, or None for any other."""
    own = type(net).__module__.startswith("pycox_dha.")
    if not own or (arguments := vars(net)["arguments"]) is None:
        return None
    return {"class": type(net).__name__, "arguments": arguments, "dtype": str(float_dtype(net))}


def rebuild(description: dict[str, Any]) -> nn.Module:
    """Undo `describe`."""
    kind = {name: getattr(nets, name) for name in nets.__all__}[description["class"]]
    arguments = dict(description["arguments"])
    if "activation" in arguments:
        arguments["activation"] = ACTIVATIONS[arguments["activation"]]
    return kind(**arguments).to(_DTYPES[description["dtype"]])


def to_torch(state: Any) -> Any:
    """Turn the arrays in a nested state into tensors, which torch loads without pickle."""
    return _convert(state, np.ndarray, lambda array: torch.tensor(array))


def to_numpy(state: Any) -> Any:
    """Undo `to_torch`."""
    return _convert(state, torch.Tensor, lambda tensor: tensor.cpu().numpy())


def read(path: Any, **options: Any) -> Any:
    """`torch.load`, which may also build layers whose classes this program has imported."""
    try:
        names = []
        options.setdefault("map_location", "cpu")
        if options.setdefault("weights_only", True):
            position = path.tell() if hasattr(path, "tell") else None
            names = torch.serialization.get_unsafe_globals_in_checkpoint(path)
            if position is not None:
                path.seek(position)
        with torch.serialization.safe_globals([*_NUMBERS, *filter(None, map(_known_layer, names))]):
            return torch.load(path, **options)
    except (pickle.UnpicklingError, RuntimeError, ValueError, EOFError, OSError) as error:
        if isinstance(error, FileNotFoundError | PermissionError | IsADirectoryError):
            raise
        raise ValueError(
            f"{path} is damaged, or holds more than weights and layers of imported classes. "
            "Import the net's class first. If you trust the file, pass weights_only=False."
        ) from error


def _known_layer(name: str) -> Any:
    module, _, attribute = name.rpartition(".")
    found = getattr(sys.modules.get(module), attribute, None)
    if module == "torch.nn.functional" and attribute in dir(nn.functional):
        return found if getattr(found, "__module__", None) == module else None
    # Parts of torch outside torch.nn build modules by running source code.
    plain = module.split(".")[0] != "torch" or module.startswith("torch.nn.modules.")
    if plain and isinstance(found, type) and issubclass(found, nn.Module):
        return found if found.__module__ == module else None
    return None


def _convert(state: Any, kind: type, convert: Any) -> Any:
    if isinstance(state, dict):
        return {key: _convert(value, kind, convert) for key, value in state.items()}
    return convert(state) if isinstance(state, kind) else state
