"""Nets to and from files, without running code from the files."""

import io
import math
import pickle
import sys
import zipfile
from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch import Tensor, nn
from torch.serialization import get_unsafe_globals_in_checkpoint, safe_globals

from pycox_dha._neural.blend_net import BlendNet
from pycox_dha._storage import format_1
from pycox_dha._storage.codec import decode, encode
from pycox_dha._storage.files import FORMAT, check_format, replacing
from pycox_dha._torch.inputs import float_dtype
from pycox_dha._torch.layers import ACTIVATIONS
from pycox_dha._torch.modes import plain
from pycox_dha.nets import ConcatNet, SequenceEncoder, TwoTowerNet

File = str | PathLike[str] | BinaryIO
# Layers keep their sizes, which are often NumPy's numbers.
_NUMBERS: list[Any] = [
    np.int64(0).__reduce__()[0],
    np.dtype,
    *(type(np.dtype(code)) for code in "?ilqfd"),
]
_UNREADABLE = (
    pickle.UnpicklingError,
    zipfile.BadZipFile,
    RuntimeError,
    ValueError,
    EOFError,
    OSError,
)
_NETS = {kind.__name__: kind for kind in (BlendNet, ConcatNet, SequenceEncoder, TwoTowerNet)}
_DTYPES = {str(dtype): dtype for dtype in (torch.float32, torch.float64)}


def describe(net: nn.Module) -> dict[str, Any] | None:
    """Return how to build one of this package's nets again, or None for any other."""
    net = plain(net)
    own = type(net).__module__.startswith("pycox_dha.")
    if not own or (arguments := vars(net)["arguments"]) is None:
        return None
    return {"class": type(net).__name__, "arguments": arguments, "dtype": str(float_dtype(net))}


def rebuild(description: dict[str, Any] | None, weights: dict[str, Tensor]) -> nn.Module:
    """Undo `describe`, for a net that is to receive `weights`."""
    if description is None:
        raise ValueError(
            "This model has a net of your own, whose code is not in the file. Build a net of "
            "the same shape, and call `load(path, net=net)`."
        )
    arguments = dict(description["arguments"])
    if "activation" in arguments:
        arguments["activation"] = ACTIVATIONS[arguments["activation"]]
    kind, dtype = _NETS[description["class"]], _DTYPES[description["dtype"]]
    return build_for(weights, lambda: kind(**arguments).to(dtype), arguments.get("depth", 0))


def build_for[Net: nn.Module](
    weights: Mapping[str, Any], build: Callable[[], Net], depth: int
) -> Net:
    """Call `build`, once a trial without memory shows that `weights` fill its `depth` layers."""
    needed = math.inf
    if depth <= len(weights):
        with suppress(RuntimeError, OverflowError), torch.device("meta"):  # past any tensor's size
            needed = sum(tensor.numel() for tensor in build().state_dict().values())
    if needed > sum(math.prod(array.shape) for array in weights.values()):
        raise ValueError("The file is damaged: it describes a larger net than its weights fill.")
    with torch.random.fork_rng([]):
        return build()


def write(path: File, kind: str, state: dict[str, Any], **options: Any) -> None:
    """`torch.save` a model's `state`. An earlier file is replaced only by a complete one."""
    arrays: dict[str, np.ndarray] = {}
    stored = state | {"format": FORMAT, "model": kind, "learned": encode(state["learned"], arrays)}
    stored["arrays"] = {name: torch.tensor(array) for name, array in arrays.items()}
    with replacing(path) if isinstance(path, str | PathLike) else nullcontext(path) as file:
        torch.save(stored, file, **options)


def read(path: File, kind: str, **options: Any) -> dict[str, Any]:
    """Undo `write`. Besides weights, it builds only layers of classes that have been imported."""
    file = io.BytesIO(Path(path).read_bytes() if isinstance(path, str | PathLike) else path.read())
    options = {"map_location": "cpu", "weights_only": True, **options}
    try:
        # torch writes a checksum for each part of the file, and does not read it.
        if zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip():
            raise ValueError("A checksum does not match.")
        file.seek(0)
        names = get_unsafe_globals_in_checkpoint(file) if options["weights_only"] else []
        file.seek(0)
        with safe_globals([*_NUMBERS, *filter(None, map(_known_layer, names))]):
            stored = torch.load(file, **options)
    except _UNREADABLE as error:
        raise ValueError(
            f"{path} is damaged, or holds more than weights and layers of imported classes. "
            "Import the net's class first. If you trust the file, pass weights_only=False."
        ) from error
    if not isinstance(stored, dict) or stored.get("model") != kind:
        raise ValueError(
            f"{path} was not saved by a {kind}. To start from another model's weights, load them "
            "into the net before you fit."
        )
    if "format" not in stored:
        return format_1.upgrade(kind, stored | {"learned": _as_arrays(stored["learned"])})
    check_format(stored["format"], path)
    return stored | {"learned": decode(stored["learned"], _as_arrays(stored["arrays"]))}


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


def _as_arrays(state: Any) -> Any:
    if isinstance(state, dict):
        return {key: _as_arrays(value) for key, value in state.items()}
    return state.cpu().numpy() if isinstance(state, Tensor) else state
