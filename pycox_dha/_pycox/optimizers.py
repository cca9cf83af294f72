"""A model's optimiser: built, told of added layers, and rolled back with the model."""

import copy
import itertools
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torchtuples.callbacks import LRFinder
from torchtuples.optim import OptimWrap

from pycox_dha._torch.modes import plain
from pycox_dha._training.objective import Objective
from pycox_dha._training.weights import copy_weights
from pycox_dha.nets import SplitNet


def build(optimizer: Any, net: nn.Module) -> OptimWrap:
    """Return the user's optimiser on `net`, or the default. The net may have no parameters."""
    if isinstance(optimizer, nn.Module):
        raise TypeError("The second argument is the optimizer. This model has its own loss.")
    groups = [{"params": list(net.parameters())}]
    if optimizer is None:
        # Our own nets scale their inputs, and can take longer steps with a shorter memory.
        lr, betas = (
            (0.011, (0.7, 0.95)) if isinstance(plain(net), SplitNet) else (0.007, (0.9, 0.999))
        )
        optimizer = torch.optim.AdamW(groups, lr, betas, weight_decay=0.05, fused=True)
    elif callable(optimizer):
        optimizer = optimizer(params=groups)
    return optimizer if isinstance(optimizer, OptimWrap) else OptimWrap(optimizer)


def track(optimizer: torch.optim.Optimizer, objective: Objective, replaced: bool = False) -> None:
    """Have `optimizer` train the layers that the objective added, or a `replaced` net."""
    for group in optimizer.param_groups if replaced else []:
        group["params"].clear()
    known = {p for group in optimizer.param_groups for p in group["params"]}
    # What the user left out of their own net stays out: they may mean it to be frozen.
    theirs = set(objective.net.parameters()) if known else set()
    added = [p for p in objective.module.parameters() if p not in known and p not in theirs]
    # Schedulers count the groups, so the new parameters join the first one.
    optimizer.param_groups[0]["params"].extend(added)
    if isinstance(optimizer, torch.optim.Adagrad):  # the one that fills its state up front
        fresh = type(optimizer)(optimizer.param_groups)
        optimizer.state.update({p: s for p, s in fresh.state.items() if p not in optimizer.state})


@contextmanager
def undone_on_error(model: Any, objective: Objective, always: bool = False) -> Iterator[None]:
    """Put a torchtuples model back as it was if the block fails, or `always`."""
    owners = [model, objective, objective.criterion, model.log, *model.log.monitors.values()]
    attributes, weights = [dict(vars(owner)) for owner in owners], copy_weights(objective.module)
    for saved in attributes[3:]:
        saved.update(copy.deepcopy({k: saved[k] for k in ("epochs", "scores") if k in saved}))
    trained = [list(group["params"]) for group in model.optimizer.param_groups]
    try:
        yield
    except Exception:
        always = True
        raise
    finally:
        if always:
            for owner, saved in zip(owners, attributes, strict=True):
                vars(owner).clear()
                vars(owner).update(saved)
            objective.module.load_state_dict(weights, strict=False)  # less any lazy layers
            objective.module.zero_grad()
            model.optimizer.optimizer.state.clear()
            for group, parameters in zip(model.optimizer.param_groups, trained, strict=False):
                group["params"][:] = parameters


@contextmanager
def finding_rate(
    model: Any, objective: Objective, finder: LRFinder, lr_min: float, lr_max: float
) -> Iterator[None]:
    """Enclose a fit that `finder` watches, undo it, and set the rate that it suggests."""
    groups = model.optimizer.param_groups
    rates = [{key: g[key] for key in ("lr", "initial_lr") if key in g} for g in groups]
    own, model.optimizer.callbacks = model.optimizer.callbacks, {}  # its schedule and decay
    try:
        with undone_on_error(model, objective, always=True):
            yield
    finally:
        model.optimizer.callbacks = own
        for group, rate in zip(groups, rates, strict=True):
            group.pop("initial_lr", None)
            group.update(rate)
    finder.batch_loss = list(itertools.takewhile(math.isfinite, finder.batch_loss))
    model.optimizer.set_lr(float(finder.get_best_lr(lr_min, lr_max)))
