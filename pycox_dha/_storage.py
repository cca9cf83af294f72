"""One file a model: safetensors arrays, with JSON in the header and nothing that can run."""

import json
import os
import secrets
import shutil
from importlib import import_module
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

import pycox_dha

FORMAT = 1
_KEY = "pycox_dha"
_NEURAL = ("DHA", "HarmonicCoxPH")
_ESTIMATORS = ("DHASurvivalAnalysis", "HarmonicCoxSurvivalAnalysis")
_FITTER = "HarmonicCoxFitter"


def save(model: Any, path: str | PathLike[str]) -> None:
    """Write a fitted model of this package to one file.

    The file holds no pickle and no training rows. It replaces an earlier one at `path` only once
    it is complete.
    """
    kind = type(model).__name__
    if kind not in (*_NEURAL, *_ESTIMATORS, _FITTER) or type(model) is not getattr(pycox_dha, kind):
        raise TypeError(
            f"save takes this package's own models, not a {kind}. From a search, save "
            "`best_estimator_`. A Pipeline or a subclass can only be pickled."
        )
    if kind == _FITTER:
        state = _fitter_state().to_state(model)
    else:
        state = model._stored() if kind in _NEURAL else model._state()
    arrays: dict[str, np.ndarray] = {}
    header = json.dumps({"format": FORMAT, "model": kind, "state": _pack(state, arrays)})
    _write_atomically(Path(path), safetensors.numpy.save(arrays, {_KEY: header}))


def load(path: str | PathLike[str], net: Any = None) -> Any:
    """Read a model that `save` wrote. No code from the file runs.

    Parameters
    ----------
    path
        The file.
    net
        For a `DHA` or `HarmonicCoxPH` on a net of your own, a net of the same shape. It receives
        the stored weights. The nets in `pycox_dha.nets` are rebuilt without this.
    """
    Path(path).open("rb").close()  # a missing file raises Python's own error
    try:
        with safetensors.safe_open(path, "numpy") as file:
            header = json.loads(file.metadata()[_KEY])
            version, kind = int(header["format"]), header["model"]
            if version <= FORMAT:
                state = _unpack(header["state"], file)
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError) as error:
        raise ValueError(f"{path} is damaged, or was not written by pycox_dha.save.") from error
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this version of pycox-dha reads up to {FORMAT}. "
            "Upgrade pycox-dha to open it."
        )
    if net is not None and kind not in _NEURAL:
        raise TypeError(f"{path} holds a {kind}, which takes no net.")
    try:
        if kind in _NEURAL:
            return getattr(pycox_dha, kind)._from_stored(state, net)
        if kind in _ESTIMATORS:
            return getattr(pycox_dha, kind)._from_state(state)
        if kind == _FITTER:
            return _fitter_state().from_state(state)
        raise KeyError(kind)
    except (KeyError, IndexError, TypeError, AttributeError) as error:
        raise ValueError(f"{path} is damaged: it does not describe a whole model.") from error


def _fitter_state() -> Any:
    return import_module("pycox_dha._fitter._state")


def _pack(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON, moving its arrays to `arrays`.

    Every object in the result is a tag, so that users' labels cannot be mistaken for one.
    """
    if isinstance(value, dict):
        return {"dict": {key: _pack(item, arrays) for key, item in value.items()}}
    if isinstance(value, list | tuple):
        return [_pack(item, arrays) for item in value]
    if isinstance(value, np.ndarray):
        arrays[name := str(len(arrays))] = np.require(value, requirements="C")
        return {"array": name}
    return value.item() if isinstance(value, np.generic) else value


def _unpack(value: Any, file: Any) -> Any:
    if isinstance(value, list):
        return [_unpack(item, file) for item in value]
    if not isinstance(value, dict):
        return value
    if "array" in value:
        return file.get_tensor(value["array"])
    return {key: _unpack(item, file) for key, item in dict(value["dict"]).items()}


def _write_atomically(path: Path, content: bytes) -> None:
    path = path.resolve()  # write through a link, not over it
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
