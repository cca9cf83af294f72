"""Deep Hazard Analysis as a pycox model."""

from collections.abc import Callable, Iterable
from functools import partial
from os import PathLike
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from torch import Tensor, nn

from pycox_dha._curves.query import Query
from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.outcome import as_outcome
from pycox_dha._maths.time_scale import KINDS
from pycox_dha._maths.weights import Gamma, HarmonicWeights
from pycox_dha._neural.hazard_objective import HazardObjective
from pycox_dha._pycox.arguments import with_shared_arguments
from pycox_dha._pycox.callbacks import PrivateMethods
from pycox_dha._pycox.leftovers import NO_LABEL_TRANSFORM, check_not_binned, refusal
from pycox_dha._pycox.model import Device, NeuralModel
from pycox_dha._pycox.predictions import Values, curve_frame
from pycox_dha._torch.inputs import known_rows, leaves
from pycox_dha._torch.modes import seeded
from pycox_dha.losses import DHALoss


@with_shared_arguments
class DHA(PrivateMethods, NeuralModel):
    """A net that gives the hazard at any time, trained on the full likelihood.

    Parameters
    ----------
    net
        A hazard net, ``net(x, time)`` with one output for each cause, or a covariate tower,
        ``net(x)`` of any output width, to which DHA adds the layers that take time.
    optimizer
        A torchtuples or torch optimiser. It also trains the added layers. The default is AdamW.
    device
        Where the net runs, such as "cpu". The default is the GPU if there is one.
    n_causes
        The number of competing causes. Events are coded from 0 (censored) to `n_causes`.
    gamma
        The strength of harmonic-mean reweighting. 1 is none, 10 is the paper's, and ``"auto"`` is
        as much of that as the events support.
    eps
        The term that bounds the harmonic weights.
    n_time_samples
        Times drawn for each row in each step.
    sampler
        "stratified", or the paper's "uniform".
    time_scale
        "marginal" models the hazard relative to the cohort's. "linear" is the paper's plain time.
    net_takes_time
        Whether `net` is a hazard net. By default its `forward` arguments decide.
    average_weights
        Whether to validate and keep a moving average of the weights.
    distributed
        Whether processes started by torchrun train one model together.
    random_state
        Seeds the fit, and leaves the global random state alone.
    loss
        Adds a loss of your own. As in pycox it is called as ``loss(*outputs, *target)``, but with
        the survival loss in place of the net's first output. Metrics are then called alike.
    labtrans, duration_index
        Must be None. DHA takes raw durations, and refuses these with a message that says so.

    Examples
    --------
    >>> from sksurv.datasets import load_whas500
    >>> from pycox_dha.nets import TwoTowerNet
    >>> X, y = load_whas500()
    >>> x = X.to_numpy("float32")
    >>> model = DHA(TwoTowerNet(x.shape[1]), random_state=0)
    >>> log = model.fit(x, (y["lenfol"], y["fstat"]), verbose=False)
    >>> model.predict_surv_df(x[:5], times=[365, 730]).shape
    (2, 5)
    """

    _KIND = "DHA"
    _objective: HazardObjective

    def __init__(
        self,
        net: nn.Module | str | PathLike[str],
        optimizer: Any = None,
        device: Device = None,
        *,
        n_causes: int = 1,
        gamma: Gamma = 1.0,
        eps: float = 0.5,
        n_time_samples: int = 3,
        sampler: str = "stratified",
        time_scale: str = "marginal",
        net_takes_time: bool | None = None,
        average_weights: bool = True,
        distributed: bool = True,
        random_state: int | None = None,
        loss: Callable[..., Tensor] | None = None,
        labtrans: None = None,
        duration_index: None = None,
    ) -> None:
        if labtrans is not None or duration_index is not None:
            raise TypeError(NO_LABEL_TRANSFORM)
        if time_scale not in KINDS:
            raise ValueError(f"time_scale must be one of {KINDS}, but is {time_scale!r}.")
        strongest = HarmonicWeights.strongest(gamma, eps).gamma
        objective = partial(
            HazardObjective,
            loss=DHALoss(
                n_time_samples, sampler, strongest, eps, 64 if time_scale == "linear" else 6
            ),
            gamma=gamma,
            n_causes=check_count(n_causes, "n_causes"),
            kind=time_scale,
            net_takes_time=net_takes_time,
        )
        super().__init__(
            objective, net, optimizer, device, loss, average_weights, distributed, random_state
        )

    @property
    def head(self) -> nn.Module | None:
        """The layers that take time, if DHA added them to a covariate tower."""
        return self._objective.head

    @property
    def n_causes(self) -> int:
        """The number of competing causes."""
        return self._objective.n_causes

    @property
    def time_scale(self) -> str:
        """``"marginal"`` or ``"linear"``."""
        return self._objective.kind

    @property
    def duration_index(self) -> np.ndarray:
        """The default times, from 0 to the end of follow-up, closest where events are dense."""
        return self._objective.scale.index.copy()

    @duration_index.setter
    def duration_index(self, cuts: object) -> NoReturn:
        raise TypeError(NO_LABEL_TRANSFORM)

    def predict_surv_df(
        self,
        input: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        n_time_samples: int | None = None,
        max_duration: float | None = None,
        batch_size: int | None = None,
        verbose: bool = False,
        eval_: bool = True,
        num_workers: int = 0,
    ) -> pd.DataFrame:
        """Return survival as a time x subject DataFrame.

        Parameters
        ----------
        n_time_samples
            Makes each value the paper's Monte Carlo estimate from this many draws, which is noisy
            and may rise with time.
        """
        query = self._query(input, conditional_after, entry, groups, batch_size, eval_)
        ask = partial(self._survival, query, input, n_draws=n_time_samples, size=batch_size)
        return curve_frame(query, ask, input, times, max_duration)

    def predict_surv(
        self,
        input: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        n_time_samples: int | None = None,
        max_duration: float | None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
        verbose: bool = False,
        eval_: bool = True,
        to_cpu: bool = False,
        num_workers: int = 0,
    ) -> Values:
        """Return the probability of no event of any cause, shape (subjects, times).

        Parameters
        ----------
        n_time_samples
            Makes each value the paper's Monte Carlo estimate from this many draws, which is noisy
            and may rise with time.
        """
        query = self._query(input, conditional_after, entry, groups, batch_size, eval_)
        times = query.times(times, max_duration)
        values = self._survival(query, input, times, n_time_samples, batch_size)
        return self._like(input, values, numpy, to_cpu)

    def predict_hazard(
        self,
        input: Any,
        times: ArrayLike | None = None,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
        eval_: bool = True,
        to_cpu: bool = False,
        num_workers: int = 0,
    ) -> Values:
        """Return the hazard of one `cause` or of any, per unit of time: (subjects, times)."""
        query = self._query(input, conditional_after, entry, groups, batch_size, eval_)
        return self._like(input, query.hazard(times, cause), numpy, to_cpu)

    def predict_density(
        self,
        input: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
    ) -> Values:
        """Return the density of the time to the first event, shape (subjects, times)."""
        query = self._query(input, conditional_after, entry, groups, batch_size)
        return self._like(input, query.density(times), numpy)

    def predict_cif(
        self,
        input: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
        eval_: bool = True,
        to_cpu: bool = False,
        num_workers: int = 0,
    ) -> Values:
        """Return cumulative incidences, shaped as DeepHit's: (causes, times, subjects)."""
        query = self._query(input, conditional_after, entry, groups, batch_size, eval_)
        incidence = query.expected_events(times, None).transpose(1, 2, 0)
        return self._like(input, incidence, numpy, to_cpu)

    def predict_expected_events(
        self,
        input: Any,
        times: ArrayLike | None = None,
        *,
        terminal: Iterable[int] = (),
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
    ) -> Values:
        """Return the expected number of recurrent events, shape (causes, times, subjects).

        Parameters
        ----------
        terminal
            The causes, such as death, after which nothing more can happen.
        """
        query = self._query(input, conditional_after, entry, groups, batch_size)
        return self._like(input, query.expected_events(times, terminal).transpose(1, 2, 0), numpy)

    def log_likelihood(self, input: Any, target: object, batch_size: int = 512) -> np.ndarray:
        """Return each row's log-likelihood, shape (n,), in the unit of the durations.

        That is the log hazard of its cause at its event, less the cumulative hazard over
        ``(entry, duration]``. An event at a time that many training rows share gets its mean
        density over the recording interval, and one between `lower` and `upper` its chance. The
        target's weights are not applied.
        """
        check_aligned(*leaves(input), *leaves(target))
        outcome = as_outcome(
            target,
            n_causes=self.n_causes,
            n_rows=known_rows(input),
            need_events=False,
            intervals=True,
        )
        return Query(self._objective.source(input, batch_size)).log_likelihood(outcome)

    def compute_baseline_hazards(self, *args: object, **kwargs: object) -> None:
        """Do nothing: DHA has no baseline to compute, so a line kept from Cox-Time is harmless.

        Parameters
        ----------
        *args, **kwargs
            Unused.
        """

    def interpolate(self, sub: int = 10, scheme: str = "", duration_index: None = None) -> Self:
        """Return this model, whose curves are continuous already.

        Parameters
        ----------
        sub, scheme, duration_index
            Accepted so that a pycox script runs, and unused.
        """
        return self

    label_transform = refusal(NO_LABEL_TRANSFORM)
    partial_log_likelihood = refusal(
        "DHA has no partial likelihood. Use log_likelihood(input, target)."
    )
    predict_cumulative_hazards = refusal(
        "Use predict_cumulative_hazard(input, times), which is subject x time."
    )

    def _check_raw_output(self) -> None:
        if self.head is None or self.loss is self._objective.criterion:  # else it has other outputs
            raise TypeError(
                "DHA has no single risk score. Use predict_surv, predict_hazard or predict_median, "
                "or minus predict_restricted_mean to rank subjects."
            )

    def _check_target(self, target: object, adapted: bool = False) -> None:
        head = self._objective.head
        check_not_binned(target, head.proportional.in_features if head else None, adapted)

    def _survival(
        self, query: Query, input: Any, times: np.ndarray, n_draws: int | None, size: int | None
    ) -> np.ndarray:
        if n_draws is None:
            return query.survival(times)
        if query.after is not None or query.paths is not None:
            raise ValueError("n_time_samples cannot be combined with conditional_after or a path.")
        with seeded(self.random_state, self.device):
            return Query(self._objective.source(input, size, n_draws=n_draws)).survival(times)

    def _options(self) -> dict[str, Any]:
        loss = self._objective.criterion
        return super()._options() | {
            "n_causes": self.n_causes,
            "n_time_samples": loss.n_time_samples,
            "sampler": loss.sampler,
            "time_scale": self.time_scale,
            "net_takes_time": self._objective.net_takes_time,
        }
