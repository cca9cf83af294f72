"""Training batches, from rows in memory or from a stream."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from pycox_dha._data.target import Target
from pycox_dha._torch.inputs import Inputs, map_tensors

T = TypeVar("T")
SAMPLE_SIZE = 2**18  # rows of a stream that its time scale or baseline is estimated from


class Batch(NamedTuple):
    """Checked rows on the model's device.

    `fields` has shape (n, 3 + k): duration, event, weight, and what the model derives from them.
    """

    inputs: Inputs
    fields: Tensor

    def take(self, rows: Tensor | slice) -> "Batch":
        """Return these rows."""

        def pick(tensor: Tensor) -> Tensor:
            return tensor[rows] if isinstance(rows, slice) else tensor.index_select(0, rows)

        return Batch(map_tensors(pick, self.inputs), pick(self.fields))


class MemoryBatches:
    """Batches of the `rows` of `data`, cut on its device, with at most `limit` rows an epoch."""

    def __init__(
        self, data: Batch, rows: Tensor, batch_size: int, shuffle: bool, limit: int | None = None
    ) -> None:
        self.data, self.rows, self.shuffle = data, rows.to(data.fields.device), shuffle
        self.size = len(rows[:limit])
        # A last batch of one row joins the one before, because batch norm needs two.
        self.cuts = list(range(batch_size, self.size - (batch_size > 1), batch_size))

    def __len__(self) -> int:
        return len(self.cuts) + 1

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows
        if self.shuffle:
            rows = rows[torch.randperm(len(rows), device=rows.device)[: self.size]]
        if len(rows):
            yield from map(self.data.take, rows.tensor_split(self.cuts))


class StreamBatches(Generic[T]):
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


class StreamSample:
    """A uniform sample of a stream's targets, and of one number a row, in bounded memory."""

    def __init__(self) -> None:
        self.n_rows = self.n_batches = self._held = 0
        self._parts: list[np.ndarray] = []
        self._random = np.random.default_rng(0)

    def add(self, target: Target, values: np.ndarray | float = 0.0) -> None:
        """Offer a batch."""
        n = len(target.durations)
        entry = 0.0 if target.entry is None else target.entry
        weights = 1.0 if target.weights is None else target.weights
        columns = (target.durations, target.events, entry, weights, values, self._random.random(n))
        self._parts.append(np.stack(np.broadcast_arrays(*columns)))
        self.n_rows, self.n_batches, self._held = (
            self.n_rows + n,
            self.n_batches + 1,
            self._held + n,
        )
        if self._held > 1.25 * SAMPLE_SIZE:
            self._thin()

    def result(self) -> tuple[Target, np.ndarray]:
        """Return the sample, weighted to stand for the whole stream, and its values."""
        durations, events, entry, weights, values, _ = self._thin()
        weights = weights * self.n_rows / max(self._held, 1)
        return Target(durations, events, entry, weights), values

    def _thin(self) -> np.ndarray:
        table = np.concatenate([np.empty((6, 0)), *self._parts], axis=1)
        if table.shape[1] > SAMPLE_SIZE:
            keys = table[-1].copy()
            keys[[table[0].argmax(), table[2].argmin()]] = -1  # the ends of the follow-up stay
            table = table[:, np.argpartition(keys, SAMPLE_SIZE)[:SAMPLE_SIZE]]
        self._parts, self._held = [table], table.shape[1]
        return table


def assign_folds(
    target: Target, subjects: np.ndarray | None, n_folds: int, seed: int
) -> np.ndarray:
    """Deal whole subjects into folds, so that each has its share of early and late events.

    Subjects are lined up by outcome, and each run of `n_folds` is shuffled over the folds.
    """
    subjects = np.arange(len(target.events)) if subjects is None else subjects
    order = np.lexsort([np.bincount(subjects, v) for v in (target.durations, -target.events)])
    runs = np.tile(np.arange(n_folds), (-(-len(order) // n_folds), 1))
    runs = np.random.default_rng(seed).permuted(runs, axis=1)
    runs[0] = np.roll(np.arange(n_folds), -1)  # fold 0 never takes the only event
    folds = np.empty(len(order), np.int64)
    folds[order] = runs.ravel()[: len(order)]
    return folds[subjects]
