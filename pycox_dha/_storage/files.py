"""One file a model: safetensors arrays, with JSON in the header and nothing that can run."""

import hashlib
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
import safetensors
import safetensors.numpy

from pycox_dha._storage import format_1
from pycox_dha._storage.codec import decode, encode

if TYPE_CHECKING:
    import torch

FORMAT = 2
_KEY, _CHECKSUM, _BLANK = "pycox_dha", "sha256", b"0" * 64
_INCOMPLETE = "is damaged: it does not describe a whole model."
_NEURAL = ("DHA", "HarmonicCoxPH")
_MODELS = (*_NEURAL, "DHASurvivalAnalysis", "HarmonicCoxSurvivalAnalysis", "HarmonicCoxFitter")


def save(model: object, path: str | os.PathLike[str]) -> None:
    """Write a fitted model to one file, which holds no pickle and no training rows.

    Parameters
    ----------
    model : fitted model
        A `DHA`, `HarmonicCoxPH`, `HarmonicCoxFitter`, `DHASurvivalAnalysis` or
        `HarmonicCoxSurvivalAnalysis`. A subclass or a ``Pipeline`` can only be pickled.
    path : str or path
        The file to write. An earlier one is replaced only once the new one is complete.
    """
    save_with_roles(model, path, None)


def save_with_roles(model: object, path: str | os.PathLike[str], roles: dict | None) -> None:
    """Do `save`, adding what the command knows of the columns, as plain JSON values."""
    kind = type(model).__name__
    if kind not in _MODELS or type(model) is not _model_class(kind):
        raise TypeError(
            f"save takes this package's own models, not a {kind}. From a search, save "
            "`best_estimator_`. A Pipeline or a subclass can only be pickled."
        )
    arrays: dict[str, np.ndarray] = {}
    state = encode(_model_class(kind)._to_file(model), arrays)
    extra = {} if roles is None else {"roles": roles}
    header = json.dumps({"format": FORMAT, "model": kind, "state": state} | extra)
    content = safetensors.numpy.save(arrays, {_KEY: header, _CHECKSUM: _BLANK.decode()})
    with replacing(path) as file:
        file.write(_with_checksum(content, _BLANK, hashlib.sha256(content).hexdigest().encode()))


def load(
    path: str | os.PathLike[str],
    net: "torch.nn.Module | None" = None,
    *,
    device: "torch.device | str | None" = None,
) -> Any:
    """Read a model that `save` wrote. No code from the file runs.

    Parameters
    ----------
    path : str or path
        The file to read.
    net : torch.nn.Module, optional
        For a `DHA` or `HarmonicCoxPH` on a net of your own, a net of the same shape. It receives
        the stored weights. The nets in `pycox_dha.nets` are rebuilt without this.
    device : torch.device or str, optional
        Where a net is to run, wherever it was trained. The default is the GPU if there is one.

    Returns
    -------
    fitted model
        Of the class that was saved.

    Raises
    ------
    ValueError
        If the file is damaged, or was written by a later release.
    """
    kind, state, _ = read(path)
    if net is not None and kind not in _NEURAL:
        raise TypeError(f"{path} holds a {kind}, which takes no net.")
    with _damaged(f"{path} {_INCOMPLETE}"):
        return _model_class(kind)._from_file(state, device, *[net] * (kind in _NEURAL))


def read(path: str | os.PathLike[str]) -> tuple[str, dict[str, Any], dict[str, Any]]:
    """Return a file's class name, state and any roles of columns, without importing that class."""
    content = Path(path).read_bytes()
    with _damaged(f"{path} is damaged, or was not written by pycox_dha.save.", ValueError):
        arrays = safetensors.numpy.load(content)
        metadata = json.loads(content[8 : 8 + int.from_bytes(content[:8], "little")])[
            "__metadata__"
        ]
        header = json.loads(metadata[_KEY])
        version, kind = int(header["format"]), _MODELS[_MODELS.index(header["model"])]
    check_format(version, path)
    if version > 1 or _CHECKSUM in metadata:
        stored = metadata.get(_CHECKSUM, "")
        if hashlib.sha256(_with_checksum(content, stored.encode(), _BLANK)).hexdigest() != stored:
            raise ValueError(f"{path} is damaged: it does not match its checksum.")
    with _damaged(f"{path} {_INCOMPLETE}"):
        state = decode(header["state"], arrays)
        state = format_1.upgrade(kind, state) if version == 1 else state
        return kind, state, dict(header.get("roles", {}))


def check_format(version: int, path: object) -> None:
    """Refuse a file from a later release."""
    if version > FORMAT:
        raise ValueError(
            f"{path} has format {version}, and this version of pycox-dha reads up to {FORMAT}. "
            "Upgrade pycox-dha to open it."
        )


@contextmanager
def replacing(path: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Yield a file that takes the place of `path` only if the block succeeds."""
    path = Path(path).resolve()  # write through a link, not over it
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        with partial.open("xb") as file:
            if path.exists():
                shutil.copymode(path, partial)
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _model_class(kind: str) -> Any:
    return getattr(import_module("pycox_dha"), kind)


def _with_checksum(content: bytes, old: bytes, new: bytes) -> bytes:
    field = b'"' + _CHECKSUM.encode() + b'":"'
    return content.replace(field + old, field + new, 1)


@contextmanager
def _damaged(message: str, *also: type[Exception]) -> Iterator[None]:
    kinds: Any = (safetensors.SafetensorError, LookupError, TypeError, AttributeError, *also)
    try:
        yield
    except kinds as error:
        raise ValueError(message) from error
