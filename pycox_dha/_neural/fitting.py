"""Fitting, as both neural models do it."""

import hashlib
import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import Any

import numpy as np
import torch
import torchtuples as tt
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.subjects import assign_folds, repeat_counts
from pycox_dha._data.target import Target, as_target, subject_codes
from pycox_dha._neural.scoring import NeuralScoring, Rows, as_pair
from pycox_dha._neural.trainer import Trainer, evaluating, seeded
from pycox_dha._torch import callbacks as hooks
from pycox_dha._torch.batches import Batch, MemoryBatches, StreamBatches
from pycox_dha._torch.inputs import (
    Inputs,
    InputSpec,
    float_dtype,
    is_matrix,
    leaves,
    map_tensors,
    take_rows,
)
from pycox_dha._torch.ranks import Ranks
from pycox_dha._torch.samples import StreamSample, sample_inputs

MAX_EPOCHS = 1000
_STOPPER = "stop_when_stalled"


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
        early_stopping: bool = True,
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
            ``(input, target)`` or a DataLoader. Unless a callback is for stopping, training
            ends when the loss on these rows stalls, and the best weights are kept.
        groups : shape (n,), optional
            The subject of each row. No subject is split between training and validation.
        early_stopping
            False leaves stopping, and the choice of weights, to `epochs` and your callbacks.

        Returns
        -------
        torchtuples.callbacks.TrainingLogger
        """
        if target is None:
            input, target = as_pair(input, "Without `target`, `input`", " Or use `fit_dataloader`.")
        callbacks, ranks = hooks.as_named(callbacks), Ranks(self.distributed)
        with self._fitting(ranks):
            self._describe(input, one_batch=False)
            inputs, outcome = self._read(input, target)
            check_aligned(*leaves(input), groups)
            subjects = None if groups is None else subject_codes(groups, outcome)
            if subjects is None and is_matrix(inputs):
                matrix, outcome = repeat_counts(inputs[0].numpy(), outcome)
                inputs = (torch.from_numpy(matrix),)
            rows = inputs, outcome
            # Under torchrun, rows that every process holds are shared out among them.
            shared = ranks.size == 1 or len(set(ranks.gather(_digest(rows)))) == 1
            mine = slice(ranks.rank, None, ranks.size) if shared else slice(None)
            parts = [rows] if shared else ranks.gather((sample_inputs([inputs]), outcome))
            n_rows = self._prepare(parts, ranks)

            def cut(data: Batch, rows: Tensor, size: int, shuffle: bool) -> MemoryBatches:
                limit = self._EPOCH_ROWS if shuffle else None
                return MemoryBatches(
                    data, rows[mine], check_count(size, "batch_size"), shuffle, limit
                )

            data, train = self._encode(*rows), torch.arange(len(outcome.events))
            val_batches: Iterable[Batch] | None = None
            if isinstance(val_data, DataLoader):
                val_batches = StreamBatches(val_data, self._as_batch)
            elif val_data is not None:
                held = self._as_batch(val_data)
                val_batches = cut(held, torch.arange(len(held.fields)), val_batch_size, False)
            elif epochs is None or _watches_validation(callbacks):
                data, train, val = self._hold_out(data, outcome, subjects)
                val_batches = cut(data, val, val_batch_size, False)
            size = self._default_batch_size(n_rows) if batch_size is None else batch_size
            batches = cut(data, train, -(-check_count(size, "batch_size") // ranks.size), shuffle)
            trainer = Trainer(self, ranks, batches, val_batches, len(batches))
            source = [(take_rows(inputs, mine), outcome.take(mine))]
            self._train(trainer, source, epochs, callbacks, verbose, metrics, early_stopping)
            if _STOPPER in self.callbacks.callbacks and not hooks.finds_rate(callbacks):
                self._calibrate(cut(data, torch.arange(len(data.fields)), 2048, False), ranks)
        return self.log

    def fit_dataloader(
        self,
        dataloader: Iterable[Any],
        epochs: int | None = None,
        callbacks: Any = None,
        verbose: Any = True,
        metrics: Any = None,
        val_dataloader: Iterable[Any] | None = None,
        *,
        early_stopping: bool = True,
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
            targets = StreamSample()

            def first_pass() -> Iterator[Inputs]:
                for batch in dataloader:
                    if not targets.n_batches:
                        self._describe(as_pair(batch, "A batch")[0], one_batch=True)
                    inputs, target = self._read_pair(batch)
                    targets.add(target)
                    yield inputs

            inputs = sample_inputs(first_pass())
            if ranks.any(not inputs):
                raise ValueError("The DataLoader yields no batches. Every process needs one.")
            self._prepare(ranks.gather((inputs, targets.result()[0])), ranks)
            trainer = Trainer(self, ranks, batches, val_batches, targets.n_batches)
            source = StreamBatches(dataloader, self._read_pair)
            self._train(trainer, source, epochs, callbacks, verbose, metrics, early_stopping)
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
        own, self.optimizer.callbacks = self.optimizer.callbacks, {}  # its schedule and decay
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

    def _calibrate(self, batches: Iterable[Batch], ranks: Ranks) -> None:
        """Mend what stopping early leaves unfitted, from this process's rows."""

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

    def _describe(self, input: Any, one_batch: bool) -> None:
        """Record what the inputs look like, and read integers in the way that the net accepts."""
        specs = list(InputSpec.of(input, self.net, one_batch).retyped(input))
        self._spec = specs[0]
        lazy = any(map(nn.parameter.is_lazy, self.net.state_dict(keep_vars=True).values()))
        if len(specs) == 1 and not lazy:
            return
        for spec in specs:
            rows = map_tensors(
                lambda x: x[:2].to(self.device), spec.convert(input, float_dtype(self.net))
            )
            with suppress(RuntimeError), torch.no_grad(), evaluating(self.net):
                self._try_net(rows)  # which also gives lazy layers their shapes
                self._spec = spec
                return

    def _try_net(self, inputs: Inputs) -> None:
        self.net(*inputs)

    def _prepare(self, parts: list[Rows], ranks: Ranks) -> int:
        """Adapt to all processes' `parts`, identically in each, and count their rows."""
        inputs = parts[0][0] if len(parts) == 1 else sample_inputs(x for x, _ in parts)
        whole = as_target(join_targets([target for _, target in parts]), n_causes=self.n_causes)
        self._mean_weight = 1.0 if whole.weights is None else float(whole.weights.mean())
        self._adapt(inputs, whole)
        if ranks.size > 1:
            weights = {name: value.cpu() for name, value in self.module.state_dict().items()}
            self.module.load_state_dict(ranks.gather(None if ranks.rank else weights)[0] or {})
        self._track_parameters()
        return len(whole.durations)

    def _train(
        self,
        trainer: Trainer,
        source: Iterable[Rows],
        epochs: int | None,
        callbacks: dict[str, Any],
        verbose: Any,
        metrics: Any,
        early_stopping: bool,
    ) -> None:
        self.metrics = self._setup_metrics(metrics)
        self.log.verbose = verbose if trainer.ranks.rank == 0 else False
        watchers = hooks.checkpointers(callbacks)
        # A callback that only picks the best epoch is in charge if `epochs` says when to stop.
        theirs = hooks.stops(callbacks) or (watchers and epochs is not None)
        if trainer.val_batches is None:
            callbacks = hooks.without_validation(callbacks)
        elif early_stopping and not theirs:
            callbacks = {_STOPPER: self._stopper(trainer.val_batches)} | callbacks
        # Checkpoints that a callback would delete at the end need never reach the disk.
        self._checkpoints = {
            c.file_path: hooks.copy_weights(self.module)
            for c in watchers
            if c.rm_file or trainer.ranks.rank
        }
        hooks.forget_earlier_fits(callbacks)
        try:
            with self._training_on(source, trainer.ranks):
                trainer.run(
                    MAX_EPOCHS if epochs is None else check_count(epochs, "epochs"), callbacks
                )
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
