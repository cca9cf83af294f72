"""What `DHA` and `HarmonicCoxPH` share: torchtuples' interface over an `Objective`."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from os import PathLike
from typing import Any, Self

import numpy as np
import torch
import torchtuples as tt
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader

from pycox_dha._data.checks import check_count
from pycox_dha._maths.threads import one_blas_thread
from pycox_dha._maths.weights import Gamma
from pycox_dha._pycox import optimizers, pycox
from pycox_dha._pycox.arguments import with_shared_arguments
from pycox_dha._pycox.batches import as_batch, as_data, loader, metric_arguments
from pycox_dha._pycox.callbacks import Callbacks, Session, named_metrics, start_log
from pycox_dha._pycox.files import Files
from pycox_dha._pycox.predictions import Predictions
from pycox_dha._torch.modes import (
    evaluating,
    full_precision,
    threads_for,
    training,
)
from pycox_dha._training import feeds
from pycox_dha._training.batches import Batch, MemoryBatches, StreamBatches
from pycox_dha._training.objective import Objective, as_pair
from pycox_dha._training.ranks import Ranks, default_device
from pycox_dha._training.trainer import Means, Scores, Trainer

Device = torch.device | str | int | None
Hooks = Sequence[tt.cb.Callback] | Mapping[str, tt.cb.Callback] | None
Metrics = Mapping[str, Callable[..., Tensor]] | Sequence[Callable[..., Tensor]] | None


@with_shared_arguments
class NeuralModel(Predictions, Files, pycox.models.base.SurvBase):
    """Trains and scores an objective, in pycox's terms."""

    _objective: Objective
    _session: Session | None = None  # during a fit

    def __init__(
        self,
        objective: Callable[[nn.Module], Objective],
        net: nn.Module | str | PathLike[str],
        optimizer: Any,
        device: Device,
        loss: Callable[..., Tensor] | None,
        average_weights: bool,
        distributed: bool,
        random_state: int | None,
    ) -> None:
        if not isinstance(net, nn.Module | str | PathLike):
            raise TypeError(f"net must be a torch module, but is a {type(net).__name__}.")
        self._objective = objective(net if isinstance(net, nn.Module) else nn.Identity())
        if random_state is not None:
            self._objective.split_seed = random_state = check_count(random_state, "random_state", 0)
        self.average_weights, self.distributed = average_weights, distributed
        if isinstance(loss, type(self._objective.criterion)):
            raise TypeError(
                "The model applies that loss itself. `loss` is for adding your own to it."
            )
        self.random_state = random_state
        self.loss = self._objective.criterion if loss is None else loss
        self._objective.move(default_device() if device is None else torch.device(device))
        self.optimizer = optimizer
        self.metrics = named_metrics(self, None)
        start_log(self)
        if not isinstance(net, nn.Module):
            self.load_net(net)

    @property
    def net(self) -> nn.Module:
        """The user's net."""
        return self._objective.net

    @net.setter
    def net(self, net: nn.Module) -> None:
        self._objective.net = net

    @property
    def optimizer(self) -> Any:
        """The optimiser, in torchtuples' wrapper."""
        return self._wrapped

    @optimizer.setter
    def optimizer(self, optimizer: Any) -> None:
        self._wrapped = optimizers.build(optimizer, self.net)

    @property
    def module(self) -> nn.Module:
        """Everything that is trained, which is `net` and any layers that the model added."""
        return self._objective.module

    @property
    def gamma(self) -> Gamma:
        """The strength of the harmonic-mean reweighting that was asked for. 1 is none."""
        return self._objective.strength.gamma

    @property
    def gamma_(self) -> float:
        """The strength that was used, which under ``"auto"`` depends on the events."""
        self._objective.fitted_spec()
        return self._objective.reweighting.gamma

    @property
    def eps(self) -> float:
        """The term that bounds the harmonic weights."""
        return self._objective.reweighting.eps

    @property
    def device(self) -> torch.device:
        """Where the net is."""
        return self._objective.device

    def set_device(self, device: Device) -> None:
        """Move the model to a device.

        Parameters
        ----------
        device
            Such as "cpu" or "cuda". None is the GPU if there is one.
        """
        self._objective.move(default_device() if device is None else torch.device(device))
        if self.optimizer.optimizer.state:
            self.optimizer.load_state_dict(self.optimizer.state_dict())  # which moves it too

    # Training

    def fit(
        self,
        input: Any,
        target: object = None,
        batch_size: int | None = None,
        epochs: int | None = None,
        callbacks: Hooks = None,
        verbose: bool = True,
        num_workers: int = 0,
        shuffle: bool = True,
        metrics: Metrics = None,
        val_data: object = None,
        val_batch_size: int = 8224,
        *,
        groups: ArrayLike | None = None,
        frequency: ArrayLike | None = None,
        early_stopping: bool = True,
    ) -> tt.cb.TrainingLogger:
        """Train on rows in memory. A second call continues from the current weights.

        Parameters
        ----------
        input : shape (n, ...), or a tuple of such arrays
            Arrays, tensors or DataFrames of numbers.
        target
            ``(durations, events)``, a `Target` or a table, with raw times in any unit. For `DHA`
            the table may have ``lower`` and ``upper``. ``(outcome, *others)`` adds targets for a
            `loss` of your own.
        batch_size
            By default it grows with the number of rows.
        epochs
            With validation rows, the most epochs to run, and otherwise the exact number. If it
            and `val_data` are both None, an eighth of the subjects are held out to stop on.
        val_batch_size
            How many validation rows the net sees at once.
        val_data
            ``(input, target)`` or a DataLoader. Unless a callback is an `EarlyStopping`, training
            ends when the loss on these rows stalls, and the best weights are kept.
        groups : shape (n,), optional
            The subject of each row. No subject is split between training and validation.
        frequency : shape (n,), optional
            How many identical people each row stands for. Weights never mean that.
        """
        if target is None:
            input, target = as_pair(input, "Without `target`, `input`", " Or use `fit_dataloader`.")
        hooks, ranks = Callbacks(callbacks), Ranks(self.distributed, self.device)
        with self._fitting(ranks):
            self._check_target(target)
            feed = feeds.from_memory(
                self._objective,
                ranks,
                (input, target),
                groups=groups,
                frequency=frequency,
                batch_size=batch_size,
                shuffle=shuffle,
                val_data=val_data,
                val_batch_size=val_batch_size,
                needs_validation=epochs is None or hooks.need_validation,
            )
            self._check_target(target, adapted=True)
            return self._train(feed, ranks, epochs, hooks, verbose, metrics, early_stopping)

    def fit_dataloader(
        self,
        dataloader: Iterable[Any],
        epochs: int | None = None,
        callbacks: Hooks = None,
        verbose: bool = True,
        metrics: Metrics = None,
        val_dataloader: Iterable[Any] | None = None,
        *,
        early_stopping: bool = True,
    ) -> tt.cb.TrainingLogger:
        """Train on a stream of ``(input, target)`` batches, in memory that does not grow with it.

        The stream is read once before training, to check it and to learn its time scale. It needs
        `epochs`, or a `val_dataloader` to stop on.

        Parameters
        ----------
        val_dataloader
            A stream of validation batches.
        """
        hooks, ranks = Callbacks(callbacks), Ranks(self.distributed, self.device)
        if val_dataloader is None and (epochs is None or hooks.need_validation):
            raise ValueError(
                "A stream cannot be split for validation. Give val_dataloader= to stop on, or "
                "give epochs= and no callback that watches the validation loss."
            )
        with self._fitting(ranks):
            feed = feeds.from_stream(self._objective, ranks, dataloader, val_dataloader)
            return self._train(feed, ranks, epochs, hooks, verbose, metrics, early_stopping)

    def lr_finder(
        self,
        input: Any,
        target: object,
        batch_size: int = 256,
        lr_min: float = 1e-4,
        lr_max: float = 1.0,
        lr_range: tuple[float, float] = (1e-7, 10.0),
        n_steps: int = 100,
        tolerance: float = math.inf,
        callbacks: Sequence[tt.cb.Callback] | None = None,
        verbose: bool = False,
        num_workers: int = 0,
        shuffle: bool = True,
    ) -> tt.cb.LRFinder:
        """Run torchtuples' learning-rate finder. It sets the rate and changes no weights."""
        finder = tt.cb.LRFinder(*lr_range, n_steps, tolerance)
        with optimizers.finding_rate(self, self._objective, finder, lr_min, lr_max):
            hooks = [*(callbacks or []), finder]
            self.fit(input, target, batch_size, n_steps, hooks, verbose, shuffle=shuffle)
        return finder

    def lr_finder_dataloader(
        self,
        dataloader: Iterable[Any],
        lr_min: float = 1e-4,
        lr_max: float = 1.0,
        lr_range: tuple[float, float] = (1e-7, 10.0),
        n_steps: int = 100,
        tolerance: float = math.inf,
        callbacks: Sequence[tt.cb.Callback] | None = None,
        verbose: bool = False,
    ) -> tt.cb.LRFinder:
        """`lr_finder` for a stream."""
        finder = tt.cb.LRFinder(*lr_range, n_steps, tolerance)
        with optimizers.finding_rate(self, self._objective, finder, lr_min, lr_max):
            self.fit_dataloader(dataloader, n_steps, [*(callbacks or []), finder], verbose)
        return finder

    def _check_target(self, target: object, adapted: bool = False) -> None:
        """Refuse what another model's script left in `target`, before and after adapting to it."""

    @contextmanager
    def _fitting(self, ranks: Ranks) -> Iterator[None]:
        seed, objective = self.random_state, self._objective
        if ranks.size > 1:
            first = ranks.gather(int(torch.randint(2**31, ())) if seed is None else seed)[0]
            objective.split_seed = first if objective.split_seed is None else objective.split_seed
            seed = first + ranks.rank
        undone = optimizers.undone_on_error(self, objective)
        with undone, training(seed, self.device), one_blas_thread():
            yield

    def _train(
        self,
        feed: feeds.Feed,
        ranks: Ranks,
        epochs: int | None,
        hooks: Callbacks,
        verbose: bool,
        metrics: Metrics,
        early_stopping: bool,
    ) -> tt.cb.TrainingLogger:
        epochs = None if epochs is None else check_count(epochs, "epochs")
        optimizers.track(self.optimizer.optimizer, self._objective)
        self.metrics, self.log.verbose = named_metrics(self, metrics), not ranks.rank and verbose
        # A callback that only picks the best epoch is in charge if `epochs` says when to stop.
        theirs = hooks.stop or (hooks.watchers and epochs is not None)
        ours = early_stopping and not theirs and feed.val is not None
        session = Session(self, self._objective, feed, ranks, hooks, self._score, ours)
        trainer = Trainer(self.module, self.optimizer, session, ranks, self.average_weights)
        self._session = session
        with threads_for(feed.work):
            try:
                trainer.run(feed.train, 0 if ranks.any(session.on("on_fit_start")) else epochs)
            except KeyboardInterrupt:  # keeps what was learned
                session.end()
                self._objective.calibrate(feed.rows, ranks, feed.val)
                raise
            else:
                session.end()
                if not hooks.find_rate:
                    self._objective.calibrate(feed.rows, ranks, feed.val)
            finally:
                self._session = None
        return self.log

    # A loop of the user's own

    def prepare(
        self,
        input: Any,
        target: object = None,
        *,
        groups: ArrayLike | None = None,
        frequency: ArrayLike | None = None,
    ) -> Self:
        """Do what `fit` does before it trains: learn the clock and the scales, and add any layers.

        Then train `module` on ``compute_metrics(batch)["loss"]`` in a loop of your own, and end
        with `calibrate`.

        Parameters
        ----------
        input, target
            As in `fit`. Without `target`, `input` is a stream of ``(input, target)`` batches.
        groups
            The subject of each row, shape (n,).
        """
        with self._fitting(ranks := Ranks(self.distributed, self.device)):
            if target is None:
                feeds.from_stream(self._objective, ranks, input, None)
            else:
                data = input, target
                feeds.from_memory(self._objective, ranks, data, groups=groups, frequency=frequency)
            optimizers.track(self.optimizer.optimizer, self._objective)
        self.module.train()
        return self

    def calibrate(
        self,
        input: Any,
        target: object = None,
        *,
        groups: ArrayLike | None = None,
        frequency: ArrayLike | None = None,
    ) -> Self:
        """Do what `fit` does after it trains: match predicted to observed events on these rows.

        Parameters
        ----------
        input, target
            As in `fit`. Without `target`, `input` is a stream of ``(input, target)`` batches.
        groups
            The subject of each row, shape (n,).
        """
        objective, ranks = self._objective, Ranks(self.distributed, self.device)
        with self._fitting(ranks), torch.no_grad():
            if target is None:
                objective.calibrate(StreamBatches(input, objective.read), ranks, None)
            else:
                rows = feeds.people(objective.read((input, target), groups), frequency)
                objective.calibrate([rows], ranks, None)
        return self

    # Scoring

    @staticmethod
    def make_dataloader(
        data: Any, batch_size: int, shuffle: bool, num_workers: int = 0, **kwargs: Any
    ) -> DataLoader:
        """Batch arrays, and a `Target` or table among them.

        Parameters
        ----------
        data
            ``(input, target)``, or any nested tuple of arrays.
        num_workers, **kwargs
            Passed to torchtuples' `make_dataloader`.
        """
        return loader(data, batch_size, shuffle, num_workers, **kwargs)

    def compute_metrics(
        self, data: Any, metrics: Mapping[str, Callable[..., Tensor]] | None = None
    ) -> Scores:
        """Return the ``"loss"`` and other metrics of one ``(input, target)`` batch.

        Training minimises what this returns, so a subclass can add to it. The `target` that it is
        then given unpacks as ``(durations, events)``, and holds the rest of the outcome too: pass
        it on whole.

        Parameters
        ----------
        data
            One batch, as ``(input, target)``.
        """
        objective, session = self._objective, self._session
        batch = as_batch(data, objective)
        running = session and session.validating and session.running
        modules = running.modules if running else [objective.module]
        outputs = [objective.output(module, batch) for module in modules]
        with full_precision(batch.labels.events.device):
            loss = (
                running.loss(outputs, batch)
                if running
                else objective.loss(outputs[0], batch.labels, outputs)
            )
        scores, own = {"loss": loss}, self.loss is not objective.criterion
        wanted = {
            name: metric for name, metric in (metrics or self.metrics).items() if name != "loss"
        }
        if own or wanted:
            arguments = metric_arguments(
                loss if own else objective.shown(outputs[0]), outputs[0], batch
            )
            wanted = {"loss": self.loss} | wanted if own else wanted
            scores |= {name: metric(*arguments) for name, metric in wanted.items()}
        return scores

    def _score(self, batch: Batch) -> Scores:
        return self.compute_metrics(as_data(batch), self.metrics)

    def score_in_batches(
        self,
        input: Any,
        target: object = None,
        score_func: None = None,
        batch_size: int = 8224,
        eval_: bool = True,
        mean: bool = True,
        num_workers: int = 0,
        shuffle: bool = False,
        *,
        numpy: bool = True,
    ) -> dict[str, Any]:
        """Return the loss and other metrics, averaged over rows and not over batches."""
        data = self._objective.batch(input if target is None else (input, target))
        batches = MemoryBatches(data, torch.arange(data.size), batch_size, shuffle)
        return self.score_in_batches_dataloader(batches, score_func, eval_, mean, numpy)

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
        means, each = Means(), []
        with torch.no_grad(), evaluating(self.module, enabled=eval_):
            for batch in map(self._objective.batch, dataloader):
                each.append(self._score(batch))
                means.add(each[-1], batch.size, self._objective.mass(batch))
        result: dict[str, Any] = dict.fromkeys(self.metrics, 0.0) | means.result(Ranks(False))
        if not mean:
            result = {name: np.array([float(scores[name]) for scores in each]) for name in result}
        return result if numpy else {name: torch.tensor(value) for name, value in result.items()}

    def __getstate__(self) -> dict[str, Any]:
        """Leave out what belongs to one fit: callbacks, and the last batch's graph."""
        passing = ("batch_loss", "batch_metrics", "_session")
        return {k: v for k, v in vars(self).items() if k not in passing} | {"callbacks": None}

    def _options(self) -> dict[str, Any]:
        names = ("gamma", "eps", "average_weights", "distributed", "random_state")
        return {name: getattr(self, name) for name in names}
