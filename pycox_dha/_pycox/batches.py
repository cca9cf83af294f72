"""Batches in the shape that a pycox user's code expects: ``(input, target)``."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
import torchtuples as tt
from torch import Tensor
from torch.utils.data import DataLoader

from pycox_dha._data.checks import as_numbers, as_pandas
from pycox_dha._data.outcome import Target
from pycox_dha._torch.inputs import as_tuple, leaves
from pycox_dha._training.batches import Batch
from pycox_dha._training.objective import Objective, Output, as_pair


class _Labelled(tuple[Tensor, Tensor]):
    """``(durations, events)``, which also carries all the other `labels` of its rows."""

    labels: Any


def as_data(batch: Batch) -> tuple[Any, Any]:
    """Return a batch as torchtuples' loaders would."""
    outcome = _Labelled((batch.labels.durations, batch.labels.events))
    outcome.labels = batch.labels
    input = batch.inputs[0] if len(batch.inputs) == 1 else tt.TupleTree(batch.inputs)
    return input, (outcome, *batch.extras) if batch.extras else outcome


def as_batch(data: Any, objective: Objective) -> Batch:
    """Undo `as_data`, whose input a subclass may have changed, or check a batch of the user's."""
    input, target = as_pair(data, "A batch")
    if isinstance(target, _Labelled):
        return Batch(as_tuple(input), target.labels)
    if isinstance(target, tuple | list) and target and isinstance(target[0], _Labelled):
        return Batch(as_tuple(input), target[0].labels, tuple(target[1:]))
    return objective.batch(data)


def metric_arguments(first: Tensor, output: Output, batch: Batch) -> tuple[Any, ...]:
    """Return pycox's ``(*outputs, *target)``, with `first` for the net's first output."""
    return first, *output.extras, *as_data(batch)[1]


def loader(
    data: Any, batch_size: int, shuffle: bool, num_workers: int, **options: Any
) -> DataLoader:
    """Batch nested arrays, among which may be a `Target` or a table of outcomes."""

    def plain(part: Any) -> Any:
        if isinstance(part, Target):
            entry = np.zeros(len(part.durations)) if part.entry is None else part.entry
            part = (*part[:2], entry, *[part.weights] * (part.weights is not None))
        if isinstance(part, tuple | list):
            return tuple(map(plain, part))
        if isinstance(part, Tensor):
            return part
        return torch.from_numpy(np.require(as_numbers(part, "data"), None, ["C", "W"]))

    target = as_pandas(data[1]) if isinstance(data, tuple | list) and len(data) == 2 else None
    if isinstance(target, np.ndarray) and target.dtype.names:
        target = pd.DataFrame(target)
    if not isinstance(target, pd.DataFrame | Mapping) or not {"duration", "lower"} & {*target}:
        return tt.make_dataloader(plain(data), batch_size, shuffle, num_workers, **options)
    columns = plain((data[0], tuple(target[name] for name in target)))
    options["make_dataset"] = lambda *tensors: _Named([*target], *tensors)
    return tt.make_dataloader(columns, batch_size, shuffle, num_workers, **options)


class _Named(tt.data.DatasetTuple):
    """Gives the target's columns by name, since their order would say nothing."""

    def __init__(self, names: list[str], *data: Any) -> None:
        super().__init__(*data)
        self.names = names

    def __getitem__(self, rows: Any) -> tuple[Any, dict[str, Tensor]]:
        input, columns = super().__getitem__(rows)
        return input, dict(zip(self.names, leaves(columns), strict=True))
