"""Training batches, from rows in memory or from a stream."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from pycox_dha._inputs import Inputs, map_tensors
from pycox_dha._target import Target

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
    """Batches of the `rows` of `data`, cut on its device."""

    def __init__(self, data: Batch, rows: Tensor, batch_size: int, shuffle: bool) -> None:
        self.data, self.rows, self.shuffle = data, rows.to(data.fields.device), shuffle
        # A last batch of one row joins the one before, because batch norm needs two.
        self.cuts = list(range(batch_size, len(rows) - (batch_size > 1), batch_size))

    def __len__(self) -> int:
        return len(self.cuts) + 1

    def __iter__(self) -> Iterator[Batch]:
        rows = self.rows
        if self.shuffle:
            rows = rows[torch.randperm(len(rows), device=rows.device)]
        if len(rows):
            yield from map(self.data.take, rows.tensor_split(self.cuts))


class StreamBatches:
    """A user's loader, each batch checked and moved by `prepare` as it is read."""

    def __init__(self, loader: Iterable[Any], prepare: Callable[[Any], Batch]) -> None:
        if isinstance(loader, Iterator):
            raise TypeError(
                "A generator can be read only once, but training reads its data every epoch. "
                "Give a DataLoader, or another object whose __iter__ starts again."
            )
        self.loader, self.prepare = loader, prepare

    def __iter__(self) -> Iterator[Batch]:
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
    events: np.ndarray, subjects: np.ndarray | None, n_folds: int, seed: int
) -> np.ndarray:
    """Deal whole subjects into folds, those with events first, so that each has its share."""
    subjects = np.arange(len(events)) if subjects is None else subjects
    has_event = np.bincount(subjects, events) > 0
    shuffled = np.random.default_rng(seed).permutation(len(has_event))
    order = shuffled[np.argsort(~has_event[shuffled], kind="stable")]
    folds = np.empty(len(order), np.int64)
    folds[order] = np.arange(1, len(order) + 1) % n_folds  # fold 0 never takes the only event
    return folds[subjects]
