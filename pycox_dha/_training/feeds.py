"""From a user's arrays or stream to the batches of one fit, with the objective adapted to them."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pycox_dha._curves.scope import Scope
from pycox_dha._data.checks import check_aligned, check_count, warn_if_counts
from pycox_dha._data.histories import usual_span
from pycox_dha._data.outcome import Outcome, require_events
from pycox_dha._data.subjects import arrange, assign_folds, fingerprints, repeat
from pycox_dha._torch.inputs import Inputs, leaves, take_rows
from pycox_dha._training.batches import Batch, MemoryBatches, StreamBatches
from pycox_dha._training.objective import Objective, Rows, as_pair
from pycox_dha._training.ranks import Ranks
from pycox_dha._training.samples import StreamSample, sample_inputs


class Feed(NamedTuple):
    """This process's part of one fit: `rows` holds its training and any held-out rows."""

    train: Iterable[Batch]
    val: Iterable[Batch] | None
    rows: Iterable[Rows]
    steps: int  # in an epoch
    work: float  # of a step, in rows times weights


@torch.no_grad()
def from_memory(
    objective: Objective,
    ranks: Ranks,
    data: tuple[Any, Any],
    *,
    groups: ArrayLike | None = None,
    frequency: ArrayLike | None = None,
    batch_size: int | None = None,
    shuffle: bool = True,
    val_data: Any = None,
    val_batch_size: int = 8224,
    needs_validation: bool = False,
) -> Feed:
    """Batch ``(input, target)``. Without `val_data`, `needs_validation` holds rows out."""
    objective.describe(data[0], one_batch=False)
    check_aligned(*leaves(data[0]), *leaves(data[1]), frequency)
    rows = people(
        objective.read(data, groups), frequency, shuffle, needs_validation and val_data is None
    )
    inputs, outcome, _ = rows
    # Under torchrun, rows that every process holds are shared out among them.
    shared = ranks.size == 1 or len(set(ranks.gather(_digest(inputs, outcome)))) == 1
    mine = slice(ranks.rank, None, ranks.size) if shared else slice(None)
    parts = [(inputs, outcome)] if shared else ranks.gather((sample_inputs([inputs]), outcome))
    n_rows = _adapt(objective, parts, ranks)
    objective.scope = Scope(usual_span([x.detach().numpy() for x in leaves(inputs)], outcome))
    encoded, train = objective.encode(rows), torch.arange(len(outcome))

    val: Iterable[Batch] | None = None
    check_count(val_batch_size, "val_batch_size", objective.least_batch_size)
    if isinstance(val_data, DataLoader):
        val = StreamBatches(val_data, objective.batch)
    elif val_data is not None:
        given = objective.batch(val_data)
        val = MemoryBatches(given, torch.arange(given.size)[mine], val_batch_size, False)
    elif needs_validation:
        train, held = hold_out(objective, outcome)
        val = MemoryBatches(encoded, held[mine], val_batch_size, False)
    size = default_batch_size(objective, n_rows) if batch_size is None else batch_size
    least = (objective.least_batch_size - 1) * ranks.size + 1
    size = math.ceil(check_count(size, "batch_size", least) / ranks.size)
    batches = MemoryBatches(encoded, train[mine], size, shuffle)
    own = [rows if ranks.size == 1 else rows.take(mine)]
    return Feed(batches, val, own, _steps(len(batches), ranks), _work(objective, inputs, size))


def from_stream(
    objective: Objective, ranks: Ranks, loader: Iterable[Any], val_loader: Iterable[Any] | None
) -> Feed:
    """Read a stream once, to check it and to adapt the objective to a sample of it."""
    batches, outcomes = StreamBatches(loader, objective.batch), StreamSample()
    val = None if val_loader is None else StreamBatches(val_loader, objective.batch)

    def first_pass() -> Iterator[Inputs]:
        for data in loader:
            if not outcomes.n_batches:
                objective.describe(as_pair(data, "A batch")[0], one_batch=True)
            inputs, outcome, _ = objective.read(data)
            outcomes.add(outcome)
            yield inputs

    inputs = sample_inputs(first_pass())
    if ranks.any(not inputs):
        raise ValueError("The DataLoader yields no batches. Every process needs one.")
    if ranks.any(outcomes.n_rows == outcomes.n_batches and objective.least_batch_size > 1):
        raise ValueError(
            "Each batch holds one row, and a Cox loss compares rows. Raise batch_size."
        )
    _adapt(objective, ranks.gather((inputs, outcomes.result()[0])), ranks)
    rows = StreamBatches(loader, objective.read)
    work = _work(objective, inputs, outcomes.n_rows / outcomes.n_batches)
    return Feed(batches, val, rows, _steps(outcomes.n_batches, ranks), work)


def people(
    rows: Rows, frequency: ArrayLike | None, any_order: bool = True, to_split: bool = False
) -> Rows:
    """Return a row for each person, without copies, and if `any_order` in an order of its own."""
    arrays = [tensor.detach().numpy() for tensor in leaves(rows.inputs)]
    if (weights := rows.outcome.weights) is not None and rows.outcome.subjects is None:
        patterns = pd.DataFrame(fingerprints([array[:10_000] for array in arrays]))
        warn_if_counts(weights, patterns, "`frequency=`", UserWarning)
    arrays += [
        np.nan_to_num(t.numpy(), posinf=0, neginf=0) for t in leaves(rows.extras) if rows.extras
    ]
    repeated, outcome = repeat(rows.outcome, frequency)
    order, outcome = arrange(
        arrays if outcome is rows.outcome else [a[repeated] for a in arrays], outcome, to_split
    )
    if not any_order:
        order, outcome = np.sort(order), outcome.take(np.argsort(order))
    return rows.take(repeated[order], outcome)


def hold_out(objective: Objective, outcome: Outcome) -> tuple[Tensor, Tensor]:
    """Return the positions of the training rows, and of an eighth of the subjects."""
    if objective.split_seed is None:
        objective.split_seed = int(torch.randint(2**31, ()))
    n_folds = max(8, len(outcome) // 50_000)
    held = torch.from_numpy(assign_folds(outcome, n_folds, objective.split_seed) == 0)
    if not held.any():
        raise ValueError("Validation needs at least 8 subjects. Give `epochs` or `val_data`.")
    return torch.nonzero(~held)[:, 0], torch.nonzero(held)[:, 0]


def default_batch_size(objective: Objective, n_rows: int) -> int:
    """Return the power of two nearest to ``4 sqrt(n_rows)``, within limits."""
    size = 2 ** round(math.log2(4 * math.sqrt(n_rows)))
    return int(np.clip(size, objective.default_batch_size, 4096))


def _adapt(objective: Objective, parts: list[tuple[Inputs, Outcome]], ranks: Ranks) -> int:
    """Adapt to all processes' `parts`, identically in each, and count their rows."""
    inputs = parts[0][0] if len(parts) == 1 else sample_inputs(x for x, _ in parts)
    whole = Outcome.join([outcome for _, outcome in parts])
    objective.adapt(inputs, require_events(whole))
    if ranks.size > 1:
        weights = {name: value.cpu() for name, value in objective.module.state_dict().items()}
        objective.module.load_state_dict(ranks.gather(None if ranks.rank else weights)[0] or {})
    return len(whole)


def _steps(n_batches: int, ranks: Ranks) -> int:
    counts = ranks.gather(n_batches)
    if not min(counts):
        raise ValueError("There are too few rows to give every process a batch.")
    return max(counts)


def _work(objective: Objective, inputs: Inputs, batch_size: float) -> float:
    if any(x.ndim > 2 or (x.ndim == 2 and not x.is_floating_point()) for x in leaves(inputs)):
        return math.inf  # an image or a sequence meets each weight many times
    weights = objective.module.parameters()
    return batch_size * sum(p.numel() for p in weights if not nn.parameter.is_lazy(p))


def _digest(inputs: Inputs, outcome: Outcome) -> bytes:
    digest = hashlib.sha256(outcome.durations.tobytes())
    for tensor in leaves(take_rows(inputs, slice(None, None, 1 + len(outcome) // 64))):
        digest.update(tensor.numpy().tobytes())
    return digest.digest()
