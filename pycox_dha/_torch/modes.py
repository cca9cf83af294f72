"""Blocks of code that run in one of torch's modes, and leave the modes as they were."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

_SHARED_WORK = 2e7  # below this a second thread gains nothing, and on busy cores costs threefold


@contextmanager
def evaluating(module: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Put a module in evaluation mode, and afterwards give every layer back its own mode."""
    active = [layer for layer in module.modules() if layer.training]
    for layer in active:
        layer.training = not enabled
    try:
        yield
    finally:
        for layer in active:
            layer.training = True


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draw torch's random numbers from `seed`, if given, and leave the global state as it was."""
    others = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(others, enabled=seed is not None, device_type=device.type):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for other in others:
                state = torch.Generator(other).manual_seed(seed).get_state()
                torch.get_device_module(other).set_rng_state(state, other)
        yield


def full_precision(device: torch.device) -> torch.autocast:
    """Switch off any `torch.autocast` of the caller's.

    Around a whole fit it would keep reading the first step's weights from its cache.
    """
    return torch.autocast(device.type, enabled=False)


@contextmanager
def training(seed: int | None, device: torch.device) -> Iterator[None]:
    """Enclose a fit: seeded, with gradients and in full precision, whatever the caller's mode."""
    with (
        seeded(seed, device),
        full_precision(device),
        torch.inference_mode(False),
        torch.enable_grad(),
    ):
        yield


@contextmanager
def threads_for(work: float) -> Iterator[None]:
    """Use one thread if each step's `work`, in rows times weights, is too little to share."""
    before = torch.get_num_threads()
    torch.set_num_threads(before if work > _SHARED_WORK else 1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def plain(net: nn.Module) -> Any:
    """Return the net inside `torch.compile`'s wrapper, or else `net` itself."""
    return getattr(net, "_orig_mod", net)


def plain_name(name: str) -> str:
    """Return the name that a weight would have if nothing were compiled."""
    return name.replace("_orig_mod.", "")
