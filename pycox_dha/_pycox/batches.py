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
from pycox_dha._data.outcome import Target, as_outcome
from pycox_dha._torch.inputs import as_tuple, split_target
from pycox_dha._training.batches import Batch
from pycox_dha._training.objective import Objective, Output, as_pair


class _Labelled(tuple[Tensor, Tensor]):
    """``(durations, events)``, which also carries all the other `labels` of its rows."""

    labels: Any

    def to(self, device: object) -> _Labelled:
        return self  # torchtuples moves a batch in this way, and this one is in place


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

    is_pair = isinstance(data, tuple | list) and len(data) == 2
    y, extras = split_target(data[1]) if is_pair else (None, ())
    names = getattr(getattr(y, "dtype", None), "names", None)
    table = as_pandas(y)
    if not names and not (
        isinstance(table, pd.DataFrame | Mapping) and {"duration", "lower"} & {*table}
    ):
        return tt.make_dataloader(plain(data), batch_size, shuffle, num_workers, **options)
    columns = as_outcome(y, n_causes=None, need_events=False, intervals=True).as_columns()
    options["make_dataset"] = lambda *tensors: _Named([*columns], *tensors)
    parts = plain((data[0], tuple(columns.values()), *extras))
    return tt.make_dataloader(parts, batch_size, shuffle, num_workers, **options)


class _Named(tt.data.DatasetTuple):
    """Gives the outcome's columns by name, since their order would say nothing."""

    def __init__(self, names: list[str], *data: Any) -> None:
        super().__init__(*data)
        self.names = names

    def __getitem__(self, rows: Any) -> tuple[Any, Any]:
        input, columns, *extras = super().__getitem__(rows)
        y = dict(zip(self.names, columns, strict=True))
        return input, (y, *extras) if extras else y
