"""Training batches, from rows in memory or from a stream."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pycox_dha._torch.inputs import Inputs, map_tensors


class Batch(NamedTuple):
    """Checked rows on the model's device.

    `labels` is the objective's own named tuple of tensors, each of shape (n,). It has at least
    ``durations``, ``events`` and ``weights``. `extras` are further targets, for a user's own loss.
    """

    inputs: Inputs
    labels: Any
    extras: Inputs = ()

    @property
    def size(self) -> int:
        """The number of rows."""
        return len(self.labels.events)


class MemoryBatches:
    """Batches of the `rows` of `data`, cut on its device."""

    def __init__(self, data: Batch, rows: Tensor, batch_size: int, shuffle: bool) -> None:
        self.data, self.rows, self.shuffle = data, rows.to(data.labels.events.device), shuffle
        self.size = len(rows)
        self._labels = torch.stack(data.labels, dim=1)  # so that one look-up serves them all
        # A last batch of one row joins the one before, because batch norm needs two.
        self._cuts = list(range(batch_size, self.size - (batch_size > 1), batch_size))

    def __len__(self) -> int:
        return len(self._cuts) + 1 if self.size else 0

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows
        if self.shuffle:
            rows = rows[torch.randperm(len(rows), device=rows.device)]
        if len(rows):
            yield from map(self._take, rows.tensor_split(self._cuts))

    def _take(self, rows: Tensor) -> Batch:
        def pick(tensor: Tensor) -> Tensor:
            return tensor.index_select(0, rows)

        inputs, labels, extras = self.data
        labels = labels._make(pick(self._labels).unbind(1))
        return Batch(map_tensors(pick, inputs), labels, map_tensors(pick, extras))


class StreamBatches[T]:
    """A user's loader, each batch checked and moved by `prepare` as it is read."""

    def __init__(self, loader: Iterable[Any], prepare: Callable[[Any], T]) -> None:
        if isinstance(loader, Iterator):
            raise TypeError(
                "A generator can be read only once, but training reads its data every epoch. "
                "Give a DataLoader, or another object whose __iter__ starts again."
            )
        self.loader, self.prepare = loader, prepare

    def __iter__(self) -> Iterator[T]:
        return map(self.prepare, self.loader)
