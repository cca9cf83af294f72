"""Blocks of code that run in one of torch's modes, and leave the modes as they were."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


@contextmanager
def evaluating(module: nn.Module, enabled: bool = True) -> Iterator[None]:
    """Put a module in evaluation mode, and afterwards give every layer back its own mode."""
    training = [layer for layer in module.modules() if layer.training]
    for layer in training:
        layer.training = not enabled
    try:
        yield
    finally:
        for layer in training:
            layer.training = True


@contextmanager
def seeded(seed: int | None, device: torch.device) -> Iterator[None]:
    """Draw torch's random numbers from `seed`, if given, and leave the global state as it was."""
    gpus = [device] if device.type == "cuda" else []
    with torch.random.fork_rng(gpus, enabled=seed is not None, device_type="cuda"):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                with torch.cuda.device(gpu):
                    torch.cuda.manual_seed(seed)
        yield
