"""Fitting and scoring, as both neural models do it."""

import hashlib
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import torchtuples as tt
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pycox_dha import _callbacks
from pycox_dha._batches import Batch, MemoryBatches, StreamBatches, StreamSample, assign_folds
from pycox_dha._checks import check_aligned, check_count
from pycox_dha._inputs import (
    Inputs,
    InputSpec,
    count_rows,
    float_dtype,
    leaves,
    map_tensors,
    take_rows,
    wants_numpy,
)
from pycox_dha._neural_state import NeuralState
from pycox_dha._ranks import Ranks
from pycox_dha._target import Target, as_target, subject_codes
from pycox_dha._training import Trainer, evaluating, seeded

MAX_EPOCHS = 1000
Rows = tuple[Inputs, Target]
Metrics = Mapping[str, Callable[..., Any]]


class NeuralModel(NeuralState):
    """torchtuples' training interface, on checked data. Subclasses supply the likelihood."""

    n_causes = 1
    average_weights = True
    distributed = True
    _EPOCH_ROWS: int | None = None  # if set, an epoch is a random draw of at most this many rows
    _mean_weight = 1.0
    _split_seed: int | None = None

    @property
    def gamma(self) -> float:
        """The strength of the harmonic-mean reweighting. 1 is none."""
        return self.loss.reweighting.gamma  # type: ignore[union-attr, return-value]

    @property
    def eps(self) -> float:
        """The term that bounds the harmonic weights."""
        return self.loss.reweighting.eps  # type: ignore[union-attr, return-value]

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
            input, target = _pair(input, "`input`, when there is no `target`,")
        callbacks, ranks = _callbacks.as_named(callbacks), Ranks(self.distributed)
        with self._fitting(ranks):
            self._spec = InputSpec.of(input, self.net)
            inputs, outcome = rows = self._read(input, target)
            check_aligned(*leaves(input), groups)
            subjects = None if groups is None else subject_codes(groups, outcome)
            validation = (
                None if val_data is None or _is_loader(val_data) else self._read_pair(val_data)
            )
            # Under torchrun, rows that every process holds are shared out; otherwise each keeps its own.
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
        callbacks, ranks = _callbacks.as_named(callbacks), Ranks(self.distributed)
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
            sample, first = StreamSample(), []
            for batch in dataloader:
                if not sample.n_batches:
                    self._spec = InputSpec.of(_pair(batch, "A batch")[0], self.net, one_batch=True)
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

    @staticmethod
    def make_dataloader(
        data: Any, batch_size: int, shuffle: bool, num_workers: int = 0, **kwargs: Any
    ) -> DataLoader:
        """Batch arrays as torchtuples does. A `Target` may be among them."""

        def plain(part: Any) -> Any:
            if isinstance(part, Target):
                zeros = np.zeros(len(part.durations))
                optional = (zeros if part.entry is None else part.entry, part.weights)
                part = (*part[:2], *(field for field in optional if field is not None))
            if isinstance(part, tuple | list):
                return tuple(map(plain, part))
            return (
                part if isinstance(part, Tensor) else torch.from_numpy(np.require(part, None, "CW"))
            )

        return tt.make_dataloader(plain(data), batch_size, shuffle, num_workers, **kwargs)

    def compute_metrics(self, data: Any, metrics: Metrics | None = None) -> dict[str, Tensor]:
        """Return the loss and other metrics of one ``(input, target)`` batch."""
        with evaluating(self.loss, enabled=not self.net.training):
            return self._batch_metrics(self.module, self._as_batch(data), metrics or self.metrics)

    def score_in_batches(
        self,
        input: Any,
        target: Any = None,
        score_func: None = None,
        batch_size: int = 8224,
        *args: Any,
        **options: Any,
    ) -> dict[str, Any]:
        """Return the loss and other metrics, averaged over rows and not over batches."""
        data = self._as_batch(input if target is None else (input, target))
        batches = MemoryBatches(data, torch.arange(len(data.fields)), batch_size, False)
        options = {name: options[name] for name in ("eval_", "mean", "numpy") if name in options}
        return self.score_in_batches_dataloader(batches, score_func, *args[:2], **options)

    def score_in_batches_dataloader(
        self,
        dataloader: Iterable[Any],
        score_func: None = None,
        eval_: bool = True,
        mean: bool = True,
        numpy: bool = True,
    ) -> dict[str, Any]:
        """`score_in_batches` for a stream. With ``mean=False``, one score a batch."""
        if score_func is not None:
            raise ValueError("score_func is not supported. Pass `metrics=` to `fit`.")
        means, each = _callbacks.Means(self.metrics), []
        with torch.no_grad(), evaluating(self.module, self.loss, enabled=eval_):
            for batch in map(self._as_batch, dataloader):
                scores = self._batch_metrics(self.module, batch, self.metrics)
                means.add(scores, len(batch.fields), self._loss_mass(batch))
                each += [] if mean else [scores]
        result: dict[str, Any] = means.result(Ranks(False))
        if not mean:
            result = {name: np.array([float(scores[name]) for scores in each]) for name in result}
        return result if numpy else {name: torch.tensor(value) for name, value in result.items()}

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
        hooks = self.optimizer.callbacks
        self.optimizer.callbacks = {name: c for name, c in hooks.items() if name != "lr_scheduler"}
        try:
            with self._undone_on_error(always=True):
                yield finder
        finally:
            self.optimizer.callbacks = hooks
            for group, rate in zip(groups, rates, strict=True):
                group.pop("initial_lr", None)
                group.update(rate)
        finder.batch_loss = list(itertools.takewhile(math.isfinite, finder.batch_loss))
        self.optimizer.set_lr(float(finder.get_best_lr(lr_min, lr_max)))

    def _predict_func(
        self, func: Any, input: Any, batch_size: int = 8224, numpy: bool | None = None,
        eval_: bool = True, grads: bool = False, to_cpu: bool = False, *_: Any, **__: Any,
    ) -> Any:  # fmt: skip
        """Serve torchtuples' `predict` and `predict_net`, with checked inputs."""
        with torch.set_grad_enabled(grads), evaluating(self.module, enabled=eval_):
            outputs = [tt.tuplefy(func(*x)) for x in self._net_inputs(input, batch_size)]
        result = tt.tuplefy(outputs).cat()
        if wants_numpy(input, numpy):
            return result.to_numpy().val_if_single()
        return (result.to_device("cpu") if to_cpu else result).val_if_single()

    def _net_inputs(self, input: Any, batch_size: int) -> Iterator[Inputs]:
        """Yield the checked covariates on the device, `batch_size` rows at a time."""
        spec = self._spec
        if spec is None:
            spec = InputSpec.of(next(iter(input)) if _is_loader(input) else input, self.net, True)
        size = check_count(batch_size, "batch_size")
        for inputs in spec.chunks(input, float_dtype(self.net), size):
            yield map_tensors(lambda tensor: tensor.to(self.device, copy=True), inputs)

    # What a subclass supplies.

    def _adapt(self, inputs: Inputs, target: Target) -> None:
        """Learn what must be known before training, from some inputs and the whole target."""
        raise NotImplementedError

    def _derived_fields(self, target: Target) -> list[np.ndarray]:
        """Return the columns that follow duration, event and weight in a `Batch`."""
        raise NotImplementedError

    def _output(self, module: nn.Module, batch: Batch) -> Any:
        """Run the net on a batch."""
        raise NotImplementedError

    def _loss_of(self, output: Any, batch: Batch, weighting: list[Any]) -> Tensor:
        """Return the loss of `output`, under the harmonic weights of the mean of `weighting`."""
        raise NotImplementedError

    def _metric_output(self, output: Any) -> Tensor:
        """Return the part of `output` that users' metrics see."""
        return output

    def _loss_mass(self, batch: Batch) -> Any:
        """Return how much a batch's loss counts in a mean over batches."""
        return len(batch.fields)

    @contextmanager
    def _training_on(self, source: Iterable[Rows], ranks: Ranks) -> Iterator[None]:
        """Enclose the epochs. `source` yields this process's rows."""
        yield

    # From users' data to batches.

    def _read(self, input: Any, target: Any) -> Rows:
        inputs = self._fitted_spec().convert(input, float_dtype(self.net))
        check_aligned(*leaves(input), *leaves(target))
        return inputs, as_target(
            target, n_causes=self.n_causes, n_rows=count_rows(inputs), need_events=False
        )

    def _read_pair(self, data: Any) -> Rows:
        return self._read(*_pair(data, "Each batch, and val_data,"))

    def _as_batch(self, data: Any) -> Batch:
        return data if isinstance(data, Batch) else self._encode(*self._read_pair(data))

    def _encode(self, inputs: Inputs, target: Target) -> Batch:
        weights = 1.0 if target.weights is None else target.weights / self._mean_weight
        columns = [target.durations, target.events, weights, *self._derived_fields(target)]
        fields = torch.empty(len(target.durations), len(columns), dtype=float_dtype(self.net))
        for position, column in enumerate(columns):
            fields.numpy()[:, position] = column
        return Batch(map_tensors(lambda x: x.to(self.device), inputs), fields.to(self.device))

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

    # Around the loop.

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
        watchers = _callbacks.checkpointers(callbacks)
        if val_batches is not None and not watchers:
            callbacks = callbacks | {"stop_when_stalled": self._stopper(val_batches)}
        # Checkpoints that a callback would delete at the end need never reach the disk.
        self._checkpoints = {
            c.file_path: _callbacks.copy_weights(self.module)
            for c in watchers
            if c.rm_file or ranks.rank
        }
        _callbacks.forget_earlier_fits(callbacks)
        try:
            with self._training_on(source, ranks):
                Trainer(self, ranks, batches, val_batches).run(epochs, callbacks)
        finally:
            self._checkpoints = {}
            self.module.eval()
            self.module.zero_grad()

    def _stopper(self, val_batches: Iterable[Batch]) -> Any:
        return _callbacks.StopWhenStalled(self.module)

    def _batch_metrics(
        self, module: nn.Module, batch: Batch, metrics: Metrics, previous: nn.Module | None = None
    ) -> dict[str, Tensor]:
        """Score a batch. With `previous`, the loss is the change from that module's."""
        outputs = [self._output(m, batch) for m in (module, previous) if m is not None]
        scores = {"loss": self._loss_or_change(outputs, batch)}
        for name, metric in metrics.items():
            if name != "loss":
                scores[name] = metric(self._metric_output(outputs[0]), *batch.fields.T[:2])
        return scores

    def _loss_or_change(self, outputs: list[Any], batch: Batch) -> Tensor:
        losses = [self._loss_of(output, batch, outputs) for output in outputs]
        return losses[0] if len(losses) == 1 else losses[0] - losses[1]


def join_targets(targets: list[Target]) -> Target:
    """Concatenate targets, of which only some may have entries or weights."""
    if len(targets) == 1:
        return targets[0]
    filled = [
        (d, e, np.zeros(len(d)) if entry is None else entry, np.ones(len(d)) if w is None else w)
        for d, e, entry, w in targets
    ]
    return Target(*map(np.concatenate, zip(*filled, strict=True)))


def _pair(data: Any, what: str) -> tuple[Any, Any]:
    if not isinstance(data, tuple | list) or len(data) != 2:
        raise TypeError(f"{what} must be (input, (durations, events)).")
    return data[0], data[1]


def _is_loader(data: Any) -> bool:
    return isinstance(data, DataLoader)


def _watches_validation(callbacks: Mapping[str, Any]) -> bool:
    return any(
        c.dataset == "val" and not _callbacks.has_own_score(c)
        for c in _callbacks.checkpointers(callbacks)
    )


def _digest(rows: Rows) -> bytes:
    inputs, target = rows
    digest = hashlib.sha256(np.ascontiguousarray(target.durations))
    for tensor in leaves(take_rows(inputs, slice(None, None, 1 + len(target.durations) // 64))):
        digest.update(tensor.contiguous().numpy())
    return digest.digest()


def _shard(rows: Rows, ranks: Ranks) -> Rows:
    mine = slice(ranks.rank, None, ranks.size)
    return take_rows(rows[0], mine), rows[1].take(mine)
