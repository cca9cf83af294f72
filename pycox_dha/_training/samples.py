"""Uniform samples of data that is seen batch by batch, in bounded memory."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import torch

from pycox_dha._data.outcome import Outcome
from pycox_dha._torch.inputs import Inputs, is_matrix, map_tensors
from pycox_dha._training.objective import Rows

SAMPLE_SIZE = 2**18  # rows of a stream that its time scale or baseline is estimated from
_INPUT_VALUES = 2**20
_THINNED = 2**15


def sample_inputs(batches: Iterable[Inputs]) -> Inputs:
    """Return rows from which a net can learn its covariates' scales, or () if there are none.

    For one matrix, that is a sample and each column's extremes. Other inputs need no scales, and
    give two rows that show their shape.
    """
    random, keys = np.random.default_rng(0), np.empty(0)
    kept: Inputs = ()
    result: Inputs = ()
    for inputs in batches:
        if not is_matrix(inputs) or (kept and kept[0].shape[1] != inputs[0].shape[1]):
            result = result or map_tensors(lambda x: x[:2].clone(), inputs)
            continue
        (x,) = inputs
        rows, extremes = kept or (x[:0], x[:1])
        extremes = torch.stack(torch.cat([extremes, torch.stack(x.aminmax(dim=0))]).aminmax(dim=0))
        size, drawn = max(256, _INPUT_VALUES // max(x.shape[1], 1)), random.random(len(x))
        new = drawn < (keys.max() if len(keys) >= size else 1)
        if new.any():
            rows, keys = torch.cat([rows, x[new]]), np.append(keys, drawn[new])
        if len(keys) > 1.25 * size:
            lowest = np.argpartition(keys, size)[:size]
            rows, keys = rows[lowest], keys[lowest]
        kept = rows, extremes
    if not kept:
        return result
    return (torch.cat(kept) if len(keys) >= size else kept[0],)


class StreamSample:
    """A uniform sample of a stream's outcomes, and of one number a row, in bounded memory."""

    def __init__(self) -> None:
        self.n_rows = self.n_batches = self._held = 0
        self._parts: list[tuple[Outcome, np.ndarray, np.ndarray]] = []  # with values and keys
        self._random = np.random.default_rng(0)

    def add(self, outcome: Outcome, values: np.ndarray | None = None) -> None:
        """Offer a batch."""
        n = len(outcome)
        # A copy, because a loader may fill the same memory again.
        copy, keys = outcome.take(np.arange(n)), self._random.random(n)
        self._parts.append((copy, keys if values is None else values, keys))
        self.n_rows += n
        self.n_batches += 1
        self._held += n
        if self._held > 1.25 * SAMPLE_SIZE:
            self._thin()

    def result(self) -> tuple[Outcome, np.ndarray]:
        """Return the sample, weighted to stand for the whole stream, and its values."""
        outcome, values, _ = self._thin()
        return replace(outcome, weights=outcome.weights_or_one * self.n_rows / self._held), values

    def _thin(self) -> tuple[Outcome, np.ndarray, np.ndarray]:
        outcomes, *numbers = zip(*self._parts, strict=True)
        outcome, (values, keys) = Outcome.join(list(outcomes)), map(np.concatenate, numbers)
        if len(keys) > SAMPLE_SIZE:
            order = keys.copy()
            order[[outcome.exits.argmax(), outcome.entry_or_zero.argmin()]] = -1  # ends stay
            rows = np.argpartition(order, SAMPLE_SIZE)[:SAMPLE_SIZE]
            outcome, values, keys = outcome.take(rows), values[rows], keys[rows]
        self._parts, self._held = [(outcome, values, keys)], len(keys)
        return self._parts[0]


def thinned(parts: Iterable[Rows]) -> Iterator[Rows]:
    """Yield about 2**15 events and as many other rows, weighted to stand for all of them.

    Of a longer stream, that many more come each time its length grows e-fold.
    """
    random, seen = np.random.default_rng(0), np.zeros(2)
    for rows in parts:
        is_event = (rows.outcome.events > 0).astype(int)
        seen += np.bincount(is_event, minlength=2)
        if seen.max() <= _THINNED:
            yield rows
            continue
        chance = (_THINNED / seen.clip(_THINNED))[is_event]
        kept = np.flatnonzero(random.random(len(chance)) < chance)
        outcome = rows.outcome.take(kept)
        if len(kept):
            yield rows.take(kept, replace(outcome, weights=outcome.weights_or_one / chance[kept]))
