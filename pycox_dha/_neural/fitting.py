"""Fitting, as both neural models do it."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torchtuples as tt
from torch import Tensor
from torch.utils.data import DataLoader

from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.target import Target, as_target, subject_codes
from pycox_dha._neural.scoring import NeuralScoring, Rows, as_pair
from pycox_dha._neural.trainer import Trainer, seeded
from pycox_dha._torch import callbacks as hooks
from pycox_dha._torch.batches import Batch, MemoryBatches, StreamBatches, StreamSample, assign_folds
from pycox_dha._torch.inputs import (
    Inputs,
    InputSpec,
    leaves,
    map_tensors,
    take_rows,
)
from pycox_dha._torch.ranks import Ranks

MAX_EPOCHS = 1000


class NeuralModel(NeuralScoring):
    """torchtuples' training interface, with a validation split and a stopping rule of its own."""

    average_weights = True
    distributed = True
    _EPOCH_ROWS: int | None = None  # if set, an epoch is a random draw of at most this many rows
    _split_seed: int | None = None

    def fit(
        self,
        input: Any,
        target: Any = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        callbacks: Any = None,
        verbose: Any = True,
        num_workers: int = 0,
        shuffle: bool = True,
        metrics: Any = None,
        val_data: Any = None,
        val_batch_size: int = 8224,
        *,
        groups: Any = None,
    ) -> Any:
        """Train on rows in memory. A second call continues from the current weights.

        Parameters
        ----------
        input : shape (n, ...), or a tuple of such arrays
            Arrays, tensors or DataFrames of numbers.
        target
            ``(durations, events)`` or a `Target`, with raw durations in any unit.
        batch_size
            By default it grows with the number of rows.
        epochs
            With validation rows, the most epochs to run, and otherwise the exact number. If it
            and `val_data` are both None, an eighth of the subjects are held out to stop on.
        callbacks, verbose, shuffle, metrics, val_batch_size
            As in torchtuples. A metric is called as ``metric(output, durations, events)``.
        num_workers
            Unused: batches are cut on the model's device.
        val_data
            ``(input, target)`` or a DataLoader. Unless a callback stops on a metric, training
            ends when the loss on these rows stalls, and the best weights are kept.
        groups : shape (n,), optional
            The subject of each row. No subject is split between training and validation.

        Returns
        -------
        torchtuples.callbacks.TrainingLogger
        """
        if target is None:
            input, target = as_pair(input, "`input`, when there is no `target`,")
        callbacks, ranks = hooks.as_named(callbacks), Ranks(self.distributed)
        with self._fitting(ranks):
            self._spec = InputSpec.of(input, self.net)
            inputs, outcome = rows = self._read(input, target)
            check_aligned(*leaves(input), groups)
            subjects = None if groups is None else subject_codes(groups, outcome)
            validation = (
                None
                if val_data is None or isinstance(val_data, DataLoader)
                else self._read_pair(val_data)
            )
            # Under torchrun, rows that every process holds are shared out among them.
            shared = ranks.size == 1 or len(set(ranks.gather(_digest(rows)))) == 1
            whole = self._prepare(inputs, [outcome] if shared else ranks.gather(outcome), ranks)
            data = self._encode(*rows)
            train = torch.arange(len(data.fields))
            val_batches: Iterable[Batch] | None = None

            def cut(data: Batch, rows: Tensor, size: int, shuffle: bool) -> MemoryBatches:
                mine = rows[ranks.rank :: ranks.size] if shared else rows
                return MemoryBatches(
                    data,
                    mine,
                    check_count(size, "batch_size"),
                    shuffle,
                    self._EPOCH_ROWS if shuffle else None,
                )

            if validation is not None:
                held = self._encode(*validation)
                val_batches = cut(held, torch.arange(len(held.fields)), val_batch_size, False)
            elif val_data is not None:
                val_batches = StreamBatches(val_data, self._as_batch)
            elif epochs is None or _watches_validation(callbacks):
                data, train, val = self._hold_out(data, outcome, subjects)
                val_batches = cut(data, val, val_batch_size, False)
            if batch_size is None:
                batch_size = self._default_batch_size(len(whole.durations))
            size = math.ceil(check_count(batch_size, "batch_size") / ranks.size)
            batches = cut(data, train, size, shuffle)
            n_batches = len(batches) if len(batches.rows) else 0
            source = [rows] if ranks.size == 1 or not shared else [_shard(rows, ranks)]
            self._train(
                ranks, batches, val_batches, n_batches, epochs, callbacks, verbose, metrics, source
            )
        return self.log

    def fit_dataloader(
        self,
        dataloader: Iterable[Any],
        epochs: int | None = None,
        callbacks: Any = None,
        verbose: Any = True,
        metrics: Any = None,
        val_dataloader: Iterable[Any] | None = None,
    ) -> Any:
        """Train on a stream of ``(input, target)`` batches, in memory that does not grow with it.

        The stream is read once before training, to check it and to learn its time scale. It needs
        `epochs`, or a `val_dataloader` to stop on. The other arguments are as in `fit`.
        """
        callbacks, ranks = hooks.as_named(callbacks), Ranks(self.distributed)
        if val_dataloader is None and (epochs is None or _watches_validation(callbacks)):
            raise ValueError(
                "A stream cannot be split for validation. Give val_dataloader= to stop on, or "
                "give epochs= and no callback that watches the validation loss."
            )
        batches = StreamBatches(dataloader, self._as_batch)
        val_batches = (
            None if val_dataloader is None else StreamBatches(val_dataloader, self._as_batch)
        )
        with self._fitting(ranks):
            sample = StreamSample()
            first: list[Inputs] = []
            for batch in dataloader:
                if not sample.n_batches:
                    self._spec = InputSpec.of(
                        as_pair(batch, "A batch")[0], self.net, one_batch=True
                    )
                inputs, target = self._read_pair(batch)
                if not first or (sample.n_rows < 4096 and [x.ndim for x in leaves(inputs)] == [2]):
                    first.append(inputs)
                sample.add(target)
            if ranks.any(not first):
                raise ValueError("The DataLoader yields no batches. Every process needs one.")
            if len({leaves(x)[0].shape[1:] for x in first}) == 1:
                first = [map_tensors(lambda *parts: torch.cat(parts), *first)]
            self._prepare(first[0], ranks.gather(sample.result()[0]), ranks)
            source = StreamBatches(dataloader, self._read_pair)
            self._train(
                ranks,
                batches,
                val_batches,
                sample.n_batches,
                epochs,
                callbacks,
                verbose,
                metrics,
                source,
            )
        return self.log

    def lr_finder(self, *args: Any, callbacks: Any = None, **options: Any) -> Any:
        """Run torchtuples' learning-rate finder. It sets the rate and changes no weights."""
        return super().lr_finder(*args, callbacks=list(callbacks or []), **options)

    @contextmanager
    def _lr_finder(
        self,
        lr_min: float,
        lr_max: float,
        lr_range: Any,
        n_steps: int,
        tolerance: float,
        verbose: Any,
    ) -> Iterator[Any]:
        finder = tt.callbacks.LRFinder(*lr_range, n_steps, tolerance)
        groups = self.optimizer.param_groups
        rates = [{key: g[key] for key in ("lr", "initial_lr") if key in g} for g in groups]
        own = self.optimizer.callbacks
        self.optimizer.callbacks = {name: c for name, c in own.items() if name != "lr_scheduler"}
        try:
            with self._undone_on_error(always=True):
                yield finder
        finally:
            self.optimizer.callbacks = own
            for group, rate in zip(groups, rates, strict=True):
                group.pop("initial_lr", None)
                group.update(rate)
        finder.batch_loss = list(itertools.takewhile(math.isfinite, finder.batch_loss))
        self.optimizer.set_lr(float(finder.get_best_lr(lr_min, lr_max)))

    def _adapt(self, inputs: Inputs, target: Target) -> None:
        """Learn what must be known before training, from some inputs and the whole target."""
        raise NotImplementedError

    @contextmanager
    def _training_on(self, source: Iterable[Rows], ranks: Ranks) -> Iterator[None]:
        """Enclose the epochs. `source` yields this process's rows."""
        yield

    def _hold_out(
        self, data: Batch, target: Target, subjects: np.ndarray | None
    ) -> tuple[Batch, Tensor, Tensor]:
        """Return the data, and the positions of its training and validation rows."""
        if self._split_seed is None:  # kept, so that a later fit validates on the same rows
            self._split_seed = (
                int(torch.randint(2**31, ())) if self.random_state is None else self.random_state
            )
        n_folds = max(8, len(target.events) // 50_000)
        held = torch.from_numpy(assign_folds(target, subjects, n_folds, self._split_seed) == 0)
        if not held.any():
            raise ValueError("Validation needs at least 8 subjects. Give `epochs` or `val_data`.")
        return data, torch.nonzero(~held)[:, 0], torch.nonzero(held)[:, 0]

    def _default_batch_size(self, n_rows: int) -> int:
        return int(np.clip(2 ** round(math.log2(4 * math.sqrt(n_rows))), 64, 4096))

    @contextmanager
    def _fitting(self, ranks: Ranks) -> Iterator[None]:
        seed = self.random_state
        if ranks.size > 1:
            first = ranks.gather(int(torch.randint(2**31, ())) if seed is None else seed)[0]
            self._split_seed = first if self._split_seed is None else self._split_seed
            seed = first + ranks.rank
        with self._undone_on_error(), seeded(seed, self.device), torch.enable_grad():
            yield

    def _prepare(self, inputs: Inputs, targets: list[Target], ranks: Ranks) -> Target:
        """Adapt to all processes' `targets`, identically in each, and return them joined."""
        whole = as_target(join_targets(targets), n_causes=self.n_causes)
        self._mean_weight = 1.0 if whole.weights is None else float(whole.weights.mean())
        self._adapt(inputs, whole)
        if ranks.size > 1:
            weights = {name: value.cpu() for name, value in self.module.state_dict().items()}
            self.module.load_state_dict(ranks.gather(None if ranks.rank else weights)[0] or {})
        self._track_parameters()
        return whole

    def _train(
        self,
        ranks: Ranks,
        batches: Iterable[Batch],
        val_batches: Iterable[Batch] | None,
        n_batches: int,
        epochs: int | None,
        callbacks: dict[str, Any],
        verbose: Any,
        metrics: Any,
        source: Iterable[Rows],
    ) -> None:
        epochs = MAX_EPOCHS if epochs is None else check_count(epochs, "epochs")
        counts = ranks.gather(n_batches)
        if not min(counts):
            raise ValueError("There are too few rows to give every process a batch.")
        self.fit_info = {"batches_per_epoch": max(counts)}
        self.metrics = self._setup_metrics(metrics)
        self.log.verbose = verbose if ranks.rank == 0 else False
        watchers = hooks.checkpointers(callbacks)
        if val_batches is not None and not watchers:
            callbacks = callbacks | {"stop_when_stalled": self._stopper(val_batches)}
        # Checkpoints that a callback would delete at the end need never reach the disk.
        self._checkpoints = {
            c.file_path: hooks.copy_weights(self.module)
            for c in watchers
            if c.rm_file or ranks.rank
        }
        hooks.forget_earlier_fits(callbacks)
        try:
            with self._training_on(source, ranks):
                Trainer(self, ranks, batches, val_batches).run(epochs, callbacks)
        finally:
            self._checkpoints = {}
            self.module.eval()
            self.module.zero_grad()

    def _stopper(self, val_batches: Iterable[Batch]) -> Any:
        return hooks.StopWhenStalled(self.module)


def join_targets(targets: list[Target]) -> Target:
    """Concatenate targets, of which only some may have entries or weights."""
    if len(targets) == 1:
        return targets[0]
    filled = [
        (d, e, np.zeros(len(d)) if entry is None else entry, np.ones(len(d)) if w is None else w)
        for d, e, entry, w in targets
    ]
    return Target(*map(np.concatenate, zip(*filled, strict=True)))


def _watches_validation(callbacks: Mapping[str, Any]) -> bool:
    return any(
        c.dataset == "val" and not hooks.has_own_score(c) for c in hooks.checkpointers(callbacks)
    )


def _digest(rows: Rows) -> bytes:
    inputs, target = rows
    digest = hashlib.sha256(target.durations.tobytes())
    for tensor in leaves(take_rows(inputs, slice(None, None, 1 + len(target.durations) // 64))):
        digest.update(tensor.numpy().tobytes())
    return digest.digest()


def _shard(rows: Rows, ranks: Ranks) -> Rows:
    mine = slice(ranks.rank, None, ranks.size)
    return take_rows(rows[0], mine), rows[1].take(mine)
