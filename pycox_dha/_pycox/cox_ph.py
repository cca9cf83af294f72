"""DeepSurv with harmonic-mean reweighting, as a pycox model."""

import copy
from collections.abc import Callable
from functools import partial
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import nn

from pycox_dha._curves.query import Query
from pycox_dha._data.checks import as_numbers
from pycox_dha._data.outcome import as_outcome
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.risk_sets import RiskSets
from pycox_dha._maths.weights import Gamma, HarmonicWeights
from pycox_dha._neural.cox_objective import CoxObjective
from pycox_dha._pycox import pycox
from pycox_dha._pycox.arguments import with_shared_arguments
from pycox_dha._pycox.callbacks import PrivateMethods
from pycox_dha._pycox.model import Device, NeuralModel
from pycox_dha._pycox.predictions import Values, curve_frame
from pycox_dha._torch.inputs import InputSpec, leaves
from pycox_dha._training.ranks import Ranks
from pycox_dha.losses import HarmonicCoxPHLoss


@with_shared_arguments
class HarmonicCoxPH(PrivateMethods, NeuralModel, pycox.models.CoxPH):
    """pycox's `CoxPH`, trained to attend to low-risk rows as much as to high-risk ones.

    `fit` also computes the baseline, and keeps none of the training rows.

    Parameters
    ----------
    net
        A module with one output a row, the log risk.
    optimizer, device, loss, average_weights, distributed, random_state
        As in `DHA`.
    gamma, eps
        A row's weight is ``1 / (exp(h) ** log10(gamma) + eps)``, where ``h`` is its log risk
        less the mean. ``gamma=1`` is plain DeepSurv. ``"auto"`` is 10 if the events support it,
        and less if they do not: see `gamma_`.
    """

    _KIND = "HarmonicCoxPH"
    _objective: CoxObjective

    def __init__(
        self,
        net: nn.Module | str | PathLike[str],
        optimizer: Any = None,
        device: Device = None,
        loss: Callable[..., torch.Tensor] | None = None,
        *,
        gamma: Gamma = "auto",
        eps: float = 0.5,
        average_weights: bool = True,
        distributed: bool = True,
        random_state: int | None = None,
    ) -> None:
        criterion = HarmonicCoxPHLoss(HarmonicWeights.strongest(gamma, eps).gamma, eps)
        objective = partial(CoxObjective, criterion=criterion, gamma=gamma)
        super().__init__(
            objective, net, optimizer, device, loss, average_weights, distributed, random_state
        )

    @property
    def baseline_hazards_(self) -> pd.Series:
        """The steps of `baseline_cumulative_hazards_`."""
        return _steps(self._objective.baseline).loc[: self._objective.latest]

    @property
    def baseline_cumulative_hazards_(self) -> pd.Series:
        """The cumulative hazard that is predicted for a score of 0, by time."""
        return self.baseline_hazards_.cumsum().rename("baseline_cumulative_hazards")

    def compute_baseline_hazards(
        self,
        input: Any = None,
        target: object = None,
        max_duration: float | None = None,
        sample: float | None = None,
        batch_size: int = 8224,
        set_hazards: bool = True,
        eval_: bool = True,
        num_workers: int = 0,
    ) -> pd.Series:
        """Return the baseline that `fit` computed, or compute one from `input` and `target`."""
        objective = self._objective if set_hazards else copy.copy(self._objective)
        if input is not None:
            objective.spec = objective.spec or InputSpec.of(input, self.net)
            objective.calibrate([objective.read((input, target))], Ranks(False), None, final=False)
        elif self._session is not None:  # asked by a callback, during training
            feed = self._session.feed
            objective.calibrate(feed.rows, self._session.ranks, feed.val, final=False)
        objective.latest = max_duration
        return _steps(objective.baseline).loc[:max_duration]

    def compute_baseline_cumulative_hazards(
        self,
        input: Any = None,
        target: object = None,
        max_duration: float | None = None,
        sample: float | None = None,
        batch_size: int = 8224,
        set_hazards: bool = True,
        baseline_hazards_: pd.Series | None = None,
        eval_: bool = True,
        num_workers: int = 0,
    ) -> pd.Series:
        """Return the running sum of `compute_baseline_hazards`, or of `baseline_hazards_`."""
        steps = baseline_hazards_
        if steps is None:
            steps = self.compute_baseline_hazards(
                input, target, max_duration, set_hazards=set_hazards
            )
        elif set_hazards:
            self._objective.baseline, self._objective.latest = _from_steps(steps), None
        return steps.cumsum().rename("baseline_cumulative_hazards")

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
        times: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Return the cumulative hazard as a time x subject DataFrame."""
        asked = conditional_after, entry, groups, batch_size, eval_, baseline_hazards_
        return self._frame(Query.cumulative_hazard, input, times, max_duration, *asked)

    def predict_surv_df(
        self,
        input: Any,
        max_duration: float | None = None,
        batch_size: int = 8224,
        verbose: bool = False,
        baseline_hazards_: pd.Series | None = None,
        eval_: bool = True,
        num_workers: int = 0,
        *,
        times: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Return survival as a time x subject DataFrame, by default at the training durations."""
        asked = conditional_after, entry, groups, batch_size, eval_, baseline_hazards_
        return self._frame(Query.survival, input, times, max_duration, *asked)

    def predict_surv(
        self,
        input: Any,
        max_duration: float | None = None,
        batch_size: int = 8224,
        numpy: bool | None = None,
        verbose: bool = False,
        baseline_hazards_: pd.Series | None = None,
        eval_: bool = True,
        num_workers: int = 0,
        *,
        times: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> Values:
        """Return survival with shape (subjects, times): a tensor if the input is one."""
        asked = conditional_after, entry, groups, batch_size, eval_, baseline_hazards_
        values = self._frame(Query.survival, input, times, max_duration, *asked).to_numpy()
        return self._like(input, values.T, numpy, to_cpu=True)

    def partial_log_likelihood(
        self,
        input: Any,
        target: object,
        g_preds: ArrayLike | None = None,
        batch_size: int = 8224,
        eps: float = 0.0,
        eval_: bool = True,
        num_workers: int = 0,
    ) -> pd.Series:
        """Return each event's term of the unweighted partial log-likelihood, by row position.

        Parameters
        ----------
        g_preds
            The rows' log risks, if they are at hand already.
        eps
            Accepted so that a pycox script runs, and unused.
        """
        given = self._objective.scores(input, batch_size, eval_) if g_preds is None else g_preds
        scores = as_numbers(given, "g_preds").ravel()
        outcome = as_outcome(target, n_rows=len(scores))
        risk_sets, events = RiskSets(outcome), np.flatnonzero(outcome.events)
        centred = scores - (scores.max() + scores.min()) / 2
        at_risk = risk_sets.at_risk(np.exp(centred, dtype=float))[risk_sets.last[events]]
        return pd.Series(centred[events] - np.log(at_risk), events, name="pll")

    def _frame(
        self,
        ask: Callable[[Query, np.ndarray], np.ndarray],
        input: Any,
        times: ArrayLike | None,
        max_duration: float | None,
        conditional_after: ArrayLike | None,
        entry: ArrayLike | None,
        groups: ArrayLike | None,
        batch_size: int,
        eval_: bool,
        steps: pd.Series | None,
    ) -> pd.DataFrame:
        if max_duration is not None and np.ndim(max_duration):
            raise TypeError("The second argument is max_duration. Pass the times as `times=`.")
        baseline = None if steps is None else _from_steps(steps)
        source = self._objective.source(input, batch_size, eval_, baseline)
        query = Query(source, conditional_after, entry, groups, covariates=leaves(input))
        return curve_frame(query, partial(ask, query), input, times, max_duration)


def _steps(baseline: Baseline) -> pd.Series:
    index = pd.Index(baseline.times, name="duration")
    return pd.Series(np.diff(baseline.cumulative, prepend=0), index, name="baseline_hazards")


def _from_steps(steps: pd.Series) -> Baseline:
    steps = steps.sort_index()
    return Baseline(steps.index.to_numpy(float), steps.to_numpy(float).cumsum())
