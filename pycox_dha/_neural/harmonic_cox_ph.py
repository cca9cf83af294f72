"""DeepSurv with harmonic-mean reweighting, as a pycox model."""

import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import pandas as pd
import torch
from sklearn.exceptions import NotFittedError
from torch import Tensor, nn

from pycox_dha._data.checks import as_numbers, as_times, remaining_times
from pycox_dha._data.target import Target, as_target
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.risk_sets import RiskSets
from pycox_dha._neural.fitting import NeuralModel, join_targets
from pycox_dha._neural.scoring import Rows
from pycox_dha._pycox import pycox
from pycox_dha._torch.batches import Batch
from pycox_dha._torch.callbacks import finds_rate
from pycox_dha._torch.inputs import Inputs, InputSpec, row_labels, wants_numpy
from pycox_dha._torch.layers import weight_sum
from pycox_dha._torch.ranks import Ranks
from pycox_dha._torch.samples import StreamSample
from pycox_dha.losses import HarmonicCoxPHLoss


class HarmonicCoxPH(NeuralModel, pycox.models.CoxPH):
    """pycox's `CoxPH`, trained to attend to low-risk rows as much as to high-risk ones.

    `fit` also computes the weighted Breslow baseline, and keeps none of the training rows.

    Parameters
    ----------
    net
        A module with one output a row, the log risk.
    optimizer, device, average_weights, distributed, random_state
        As in `DHA`.
    gamma, eps
        A row's weight is ``1 / (exp(h) ** log10(gamma) + eps)``, where ``h`` is its log risk
        less the mean. ``gamma=1`` is plain DeepSurv.
    """

    _KIND = "HarmonicCoxPH"

    def __init__(
        self,
        net: Any,
        optimizer: Any = None,
        device: Any = None,
        *,
        gamma: float = 10.0,
        eps: float = 0.5,
        average_weights: bool = True,
        distributed: bool = True,
        random_state: int | None = None,
    ) -> None:
        self.average_weights, self.distributed = average_weights, distributed
        self._baseline: Baseline | None = None
        self._baseline_weights = 0.0
        self._source: tuple[Iterable[Rows], Ranks] | None = None
        super().__init__(net, HarmonicCoxPHLoss(gamma, eps), optimizer, device, random_state)

    @property
    def baseline_hazards_(self) -> pd.Series:
        """The baseline's steps, by time."""
        return _steps(self._fitted_baseline())

    @property
    def baseline_cumulative_hazards_(self) -> pd.Series:
        """The cumulative hazard at a score of 0, by time."""
        baseline = self._fitted_baseline()
        return _by_time(baseline.cumulative, baseline.times, "baseline_cumulative_hazards")

    def compute_baseline_hazards(
        self,
        input: Any = None,
        target: Any = None,
        max_duration: float | None = None,
        sample: float | None = None,
        batch_size: int = 8224,
        set_hazards: bool = True,
        eval_: bool = True,
        num_workers: int = 0,
    ) -> pd.Series:
        """Return the baseline that `fit` computed, or compute one from `input` and `target`.

        Every row is used, whatever `sample` says: the estimate is cheap.
        """
        if input is not None:
            self._spec = self._spec or InputSpec.of(input, self.net)
            baseline = self._baseline_of([self._read(input, target)], Ranks(False))
        elif self._source is not None:  # asked by a callback, during training
            baseline = self._baseline_of(*self._source)
        else:
            baseline = self._fitted_baseline()
        if set_hazards:
            self._set_baseline(baseline)
        return _steps(baseline).loc[:max_duration]

    def compute_baseline_cumulative_hazards(
        self, *args: Any, baseline_hazards_: pd.Series | None = None, **options: Any
    ) -> pd.Series:
        """Return the running sum of `compute_baseline_hazards`, or of `baseline_hazards_`."""
        if baseline_hazards_ is None:
            baseline_hazards_ = self.compute_baseline_hazards(*args, **options)
        elif options.get("set_hazards", True):
            self._set_baseline(_from_steps(baseline_hazards_))
        return baseline_hazards_.cumsum().rename("baseline_cumulative_hazards")

    def predict_cumulative_hazards(
        self,
        input: Any,
        max_duration: float | None = None,
        batch_size: int = 8224,
        verbose: bool = False,
        baseline_hazards_: pd.Series | None = None,
        eval_: bool = True,
        num_workers: int = 0,
        *,
        times: Any = None,
        conditional_after: Any = None,
    ) -> pd.DataFrame:
        """Return the cumulative hazard as a time x subject DataFrame.

        `times` defaults to the training durations, and counts from `conditional_after`, the time
        already survived, if that is given. The other arguments are pycox's.
        """
        baseline = (
            self._fitted_baseline() if baseline_hazards_ is None else _from_steps(baseline_hazards_)
        )
        if max_duration is not None and np.ndim(max_duration):
            raise TypeError("The second argument is max_duration. Pass the times as `times=`.")
        asked = times is not None
        if not asked:
            times = remaining_times(baseline.times, conditional_after)
            times = times if max_duration is None else times[times <= max_duration]
        scores = self._scores(input, batch_size, eval_)
        values = baseline.cumulative_hazard(scores, times, conditional_after, warn=asked)
        index = pd.Index(as_times(times), name="duration")
        return pd.DataFrame(values.T, index, row_labels(input), copy=False)

    def predict_surv_df(self, input: Any, *args: Any, **options: Any) -> pd.DataFrame:
        """Return survival, time x subject, with the arguments of `predict_cumulative_hazards`."""
        hazards = self.predict_cumulative_hazards(input, *args, **options)
        values = hazards.to_numpy()
        values.flags.writeable = True
        np.exp(np.negative(values, out=values), out=values)
        return pd.DataFrame(values, hazards.index, hazards.columns, copy=False)

    def predict_surv(
        self,
        input: Any,
        max_duration: float | None = None,
        batch_size: int = 8224,
        numpy: bool | None = None,
        *args: Any,
        **options: Any,
    ) -> Any:
        """Return survival with shape (subjects, times): a tensor if the input is one."""
        values = (
            self.predict_surv_df(input, max_duration, batch_size, *args, **options).to_numpy().T
        )
        return values if wants_numpy(input, numpy) else torch.from_numpy(values)

    def partial_log_likelihood(
        self, input: Any, target: Any, g_preds: Any = None, batch_size: int = 8224, **_: Any
    ) -> pd.Series:
        """Return each event's term of the unweighted partial log-likelihood, by row position."""
        scores = (
            self._scores(input, batch_size)
            if g_preds is None
            else as_numbers(g_preds, "g_preds").ravel()
        )
        target = as_target(target, n_rows=len(scores))
        risk_sets, events = RiskSets(target), np.flatnonzero(target.events)
        centred = scores - (scores.max() + scores.min()) / 2
        at_risk = risk_sets.at_risk(np.exp(centred, dtype=float))
        own = at_risk[np.searchsorted(risk_sets.times, target.durations[events])]
        return pd.Series(centred[events] - np.log(own), events, name="pll")

    def _fitted_baseline(self) -> Baseline:
        if self._baseline is None:
            raise NotFittedError(
                "There is no baseline. Call `fit`, or `compute_baseline_hazards(input, target)`."
            )
        if not math.isclose(weight_sum(self.net), self._baseline_weights, rel_tol=1e-12):
            raise ValueError(
                "The net's weights have changed since its baseline was computed. "
                "Call `compute_baseline_hazards(input, target)` with the training rows."
            )
        return self._baseline

    def _set_baseline(self, baseline: Baseline | None, weights: float | None = None) -> None:
        self._baseline = baseline
        self._baseline_weights = weight_sum(self.net) if weights is None else weights

    def _scores(self, input: Any, batch_size: int = 8224, eval_: bool = True) -> np.ndarray:
        scores = self.predict(input, batch_size, True, eval_)
        if scores.size != len(scores) or not np.isfinite(scores).all():
            raise ValueError(
                f"The net must give one finite score a row. Its shape is {scores.shape}."
            )
        return scores.reshape(-1).astype(float)

    def _baseline_of(self, source: Iterable[Rows], ranks: Ranks) -> Baseline:
        if isinstance(source, list):
            ((inputs, target),) = source
            mine = target, self._scores(inputs)
        else:
            sample = StreamSample()
            for inputs, target in source:
                sample.add(target, self._scores(inputs))
            mine = sample.result()
        targets, parts = zip(*ranks.gather(mine), strict=True)
        target, scores = as_target(join_targets(list(targets))), np.concatenate(parts)
        weights = self.loss.reweighting.of_scores(scores, target.weights)
        return Baseline.fit(
            target, scores, weights * (1 if target.weights is None else target.weights)
        )

    def _options(self) -> dict[str, Any]:
        names = ("gamma", "eps", "average_weights", "distributed", "random_state")
        return {name: getattr(self, name) for name in names}

    def _learned(self) -> dict[str, Any]:
        if self._source is not None:  # a checkpoint, which only one process may be writing
            self._set_baseline(self._baseline_of(self._source[0], Ranks(False)))
        baseline = self._baseline and dict(vars(self._baseline))
        return {"baseline": baseline, "weight_sum": self._baseline_weights}

    def _set_learned(self, learned: dict[str, Any]) -> None:
        self._set_baseline(
            learned["baseline"] and Baseline(**learned["baseline"]), learned["weight_sum"]
        )

    def _adapt(self, inputs: Inputs, target: Target) -> None:
        self._baseline = None

    def _derived_fields(self, target: Target) -> list[np.ndarray]:
        if target.entry is not None:
            raise ValueError("HarmonicCoxPH does not take `entry`. Use DHA or HarmonicCoxFitter.")
        # Ranks, because single precision could tie durations that differ.
        return [np.unique(target.durations, return_inverse=True)[1]]

    def _output(self, module: nn.Module, batch: Batch) -> Tensor:
        return module(*batch.inputs)

    def _loss_of(self, output: Tensor, batch: Batch, weighting: list[Any]) -> Tensor:
        _, events, weights, ranks = batch.fields.unbind(1)
        log_risk = None if len(weighting) == 1 else sum(weighting) / len(weighting)
        return self.loss(output, ranks, events, None, weights, log_risk=log_risk)

    def _loss_mass(self, batch: Batch) -> Tensor:
        return batch.fields[:, 1] @ batch.fields[:, 2]

    def _default_batch_size(self, n_rows: int) -> int:
        # Risk sets and the weights' reference come from the batch; small ones inflate effects.
        return max(256, super()._default_batch_size(n_rows))

    @contextmanager
    def _training_on(self, source: Iterable[Rows], ranks: Ranks) -> Iterator[None]:
        self._source = source, ranks
        try:
            yield
        except KeyboardInterrupt:
            self._set_baseline(self._baseline_of(source, ranks))
            raise
        finally:
            self._source = None
        if not finds_rate(self.callbacks):
            self._set_baseline(self._baseline_of(source, ranks))


def _by_time(values: np.ndarray, times: np.ndarray, name: str) -> pd.Series:
    return pd.Series(values, pd.Index(times, name="duration"), name=name, copy=True)


def _steps(baseline: Baseline) -> pd.Series:
    return _by_time(np.diff(baseline.cumulative, prepend=0), baseline.times, "baseline_hazards")


def _from_steps(steps: pd.Series) -> Baseline:
    steps = steps.sort_index()
    return Baseline(steps.index.to_numpy(float), steps.to_numpy(float).cumsum())
