"""pycox's evaluator, with checked input and scores that need no n x n table."""

from collections.abc import Callable
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.integrate import simpson

from pycox_dha._data.checks import as_times, as_vector, check_aligned, listed, refuse_rows, warn
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._maths.concordance import (
    Pairs,
    curve_pairs,
    first_distinct_step,
    require_pairs,
    same_time_pairs,
)
from pycox_dha._pycox import pycox
from pycox_dha._scoring._tables import frame_values, is_one_curve

_METHODS = ("half_ties", "antolini", "adj_antolini")
_CACHED_VALUES = 2**16
_LEAST_PROBABILITY = 1e-7  # pycox's floor under the logarithm
# Takes predicted survival, which it may overwrite, and whether each row survived.
Loss = Callable[[np.ndarray, np.ndarray], np.ndarray]


class EvalSurv(pycox.evaluation.EvalSurv):
    """Score survival curves. A drop-in replacement for ``pycox.evaluation.EvalSurv``.

    The scores are pycox's, except for the default `method` of `concordance_td`, and for ``"km"``
    where censoring ties with events.

    Parameters
    ----------
    surv : DataFrame of shape (times, n)
        Survival curves, indexed by ascending time. They stay flat outside that index.
    durations, events : shape (n,)
        The outcome, as arrays, tensors or Series, with 1 for an event and 0 for censoring.
    censor_surv : "km", DataFrame or EvalSurv, optional
        The chance of being uncensored, which `brier_score` and `nbll` need. ``"km"`` estimates
        it from `durations` and `events`.
    censor_durations : shape (n,), optional
        Every subject's administrative censoring time, which the ``_admin`` scores need.
    steps : {"post", "pre"}
        Between two times of the index, read the earlier one ("post") or the later one ("pre").
    """

    def __init__(
        self,
        surv: pd.DataFrame,
        durations: ArrayLike,
        events: ArrayLike,
        censor_surv: str | pd.DataFrame | pycox.evaluation.EvalSurv | None = None,
        censor_durations: ArrayLike | None = None,
        steps: str = "post",
    ) -> None:
        outcome = as_outcome((durations, events), need_events=False)
        values = frame_values(surv, len(outcome), (durations, events), "surv")
        if values.dtype != np.asarray(surv).dtype:
            surv = pd.DataFrame(values, surv.index, surv.columns)
        check_aligned(durations, censor_durations)
        self.surv, self.durations, self.events = surv, outcome.durations, outcome.events
        self.censor_surv: pycox.evaluation.EvalSurv | None = censor_surv
        self.censor_durations = censor_durations
        self.steps = steps

    @property
    def censor_durations(self) -> np.ndarray | None:
        """Administrative censoring times, shape (n,), or None."""
        return self._censor_durations

    @censor_durations.setter
    def censor_durations(self, values: ArrayLike | None) -> None:
        if values is not None:
            values = as_vector(values, "censor_durations")
            if len(values) != len(self.durations):
                raise ValueError(
                    f"censor_durations has {len(values)} values for {len(self.durations)} rows."
                )
            refuse_rows(
                np.where(self.events, values < self.durations, values != self.durations),
                values,
                "censor_durations contradicts durations",
                "It equals the duration of a censored row, and is at least that of an event.",
            )
            if self.events.any() and (values == self.durations).all():
                warn(
                    "censor_durations equals durations in every row. For an event it should be "
                    "the time at which follow-up would have ended.",
                    UserWarning,
                )
        self._censor_durations = values

    def add_censor_est(
        self, censor_surv: pd.DataFrame | pycox.evaluation.EvalSurv, steps: str = "post"
    ) -> Self:
        """Take the censoring curves that `brier_score` and `nbll` weigh by.

        Parameters
        ----------
        censor_surv : DataFrame of shape (times, n), or EvalSurv
            Each subject's chance of being uncensored, laid out as `surv` is.
        steps : {"post", "pre"}
            Between two times of its index, read the earlier one or the later one.

        Returns
        -------
        EvalSurv
            This evaluator.
        """
        if not isinstance(censor_surv, pycox.evaluation.EvalSurv):
            censor_surv = EvalSurv(censor_surv, self.durations, 1 - self.events, steps=steps)
        return super().add_censor_est(censor_surv)

    def add_km_censor(self, steps: str = "post") -> Self:
        """Estimate censoring by Kaplan-Meier, with events leaving before tied censorings.

        Parameters
        ----------
        steps
            Has no effect, since the curve is exact at every time. pycox has this argument.

        Returns
        -------
        EvalSurv
            This evaluator.
        """
        times, exits = np.unique(np.append(self.durations, 0.0), return_inverse=True)
        lost, ended = (np.bincount(exits[:-1], w, len(times)) for w in (self.events == 0, None))
        curve = np.cumprod(1 - lost / np.maximum(lost + len(self.durations) - ended.cumsum(), 1))
        return self.add_censor_est(_shared(curve, times, len(self.durations)))

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> EvalSurv:
        """Return the evaluator of the subjects at the positions `index`."""
        rows = np.atleast_1d(np.arange(len(self.durations))[index])
        values = self.surv.to_numpy()
        if is_one_curve(values):
            surv = _shared(values[:, 0], self.surv.index, len(rows))
        else:
            surv = self.surv.iloc[:, index if isinstance(index, slice) else rows]
        part = EvalSurv(surv, self.durations[rows], self.events[rows], steps=self.steps)
        if self.censor_surv is not None:
            part.censor_surv = self.censor_surv[rows]
        if self.censor_durations is not None:
            part._censor_durations = self.censor_durations[rows]
        return part

    def concordance_td(self, method: str = "half_ties") -> float:
        """Return Antolini's time-dependent concordance.

        Parameters
        ----------
        method : {"half_ties", "antolini", "adj_antolini"}
            ``"half_ties"`` gives a tied prediction half credit, so that a constant scores 0.5. It
            reads an event that comes before the curves part at the first time where they do, so
            that under proportional hazards it is Harrell's C on an index of any fineness. The other
            two give pycox's values: ``"antolini"`` gives a tie no credit, and ``"adj_antolini"``
            also gives full credit to a tie between simultaneous events.

        Returns
        -------
        float
            The share of comparable pairs that are ordered rightly. Higher is better.
        """
        if method not in _METHODS:
            raise ValueError(f"method must be one of {listed(_METHODS)}, but is {method!r}.")
        outcome, curves = Outcome(self.durations, self.events), self.surv.to_numpy()
        steps = self.idx_at_times(self.durations)
        if method == "half_ties":
            steps = np.maximum(steps, first_distinct_step(curves))
        pairs = curve_pairs(outcome, curves, steps)[1]
        if method == "adj_antolini":
            # pycox counts pairs with equal durations in both orders.
            censored, events = same_time_pairs(outcome, curves[steps, np.arange(len(steps))])
            events = events._replace(concordant=events.tied, tied=events.comparable - events.tied)
            pairs = Pairs(*np.concatenate([pairs, censored, events], axis=1))
        return require_pairs(pairs.share(tie=0.0 if method == "antolini" else 0.5))

    def brier_score(self, time_grid: ArrayLike, max_weight: float = np.inf) -> pd.Series:
        """Return the Brier score at each time, with inverse-probability-of-censoring weights.

        Parameters
        ----------
        time_grid : shape (times,)
            The times at which to score.
        max_weight
            The largest censoring weight that a subject may have.

        Returns
        -------
        Series
            The score, indexed by `time_grid`. Lower is better.
        """
        return self._weighted(_squared_error, time_grid, max_weight).rename("brier_score")

    def nbll(self, time_grid: ArrayLike, max_weight: float = np.inf) -> pd.Series:
        """Return the negative binomial log-likelihood at each time, weighted as `brier_score`.

        Parameters
        ----------
        time_grid : shape (times,)
            The times at which to score.
        max_weight
            The largest censoring weight that a subject may have.

        Returns
        -------
        Series
            The score, indexed by `time_grid`. Lower is better.
        """
        return self._weighted(_log_loss, time_grid, max_weight).rename("nbll")

    def brier_score_admin(self, time_grid: ArrayLike) -> pd.Series:
        """Return the Brier score at each time, among those whose `censor_durations` reach it.

        Parameters
        ----------
        time_grid : shape (times,)
            The times at which to score.

        Returns
        -------
        Series
            The score, indexed by `time_grid`. Lower is better.
        """
        return self._administrative(_squared_error, time_grid).rename("brier_score")

    def nbll_admin(self, time_grid: ArrayLike) -> pd.Series:
        """Return the negative binomial log-likelihood, among the same as `brier_score_admin`.

        Parameters
        ----------
        time_grid : shape (times,)
            The times at which to score.

        Returns
        -------
        Series
            The score, indexed by `time_grid`. Lower is better.
        """
        return self._administrative(_log_loss, time_grid).rename("nbll")

    def integrated_brier_score(self, time_grid: ArrayLike, max_weight: float = np.inf) -> float:
        """Return the time average of `brier_score` over `time_grid`.

        Parameters
        ----------
        time_grid : shape (times,)
            Two or more times to average over.
        max_weight
            The largest censoring weight that a subject may have.

        Returns
        -------
        float
            The mean score. Lower is better.
        """
        return _time_average(self.brier_score(time_grid, max_weight))

    def integrated_nbll(self, time_grid: ArrayLike, max_weight: float = np.inf) -> float:
        """Return the time average of `nbll` over `time_grid`.

        Parameters
        ----------
        time_grid : shape (times,)
            Two or more times to average over.
        max_weight
            The largest censoring weight that a subject may have.

        Returns
        -------
        float
            The mean score. Lower is better.
        """
        return _time_average(self.nbll(time_grid, max_weight))

    def integrated_brier_score_admin(self, time_grid: ArrayLike) -> float:
        """Return the time average of `brier_score_admin` over `time_grid`.

        Parameters
        ----------
        time_grid : shape (times,)
            Two or more times to average over.

        Returns
        -------
        float
            The mean score. Lower is better.
        """
        return _time_average(self.brier_score_admin(time_grid))

    def integrated_nbll_admin(self, time_grid: ArrayLike) -> float:
        """Return the time average of `nbll_admin` over `time_grid`.

        Parameters
        ----------
        time_grid : shape (times,)
            Two or more times to average over.

        Returns
        -------
        float
            The mean score. Lower is better.
        """
        return _time_average(self.nbll_admin(time_grid))

    def _weighted(self, loss: Loss, time_grid: ArrayLike, max_weight: float) -> pd.Series:
        censoring, n = self.censor_surv, len(self.durations)
        if censoring is None:
            raise ValueError("This score needs the censoring curve. Give `censor_surv='km'`.")
        if not max_weight > 0:
            raise ValueError(f"max_weight must be above 0, but is {max_weight!r}.")
        uncensored = censoring.surv.to_numpy()
        if uncensored.shape[1] != n:
            raise ValueError(f"censor_surv has {uncensored.shape[1]} columns for {n} durations.")
        times = as_times(time_grid, "time_grid")
        # The tiny floor keeps 0 * (1 / 0) out of rows that carry no weight.
        floor = max(1 / max_weight, 1e-200)
        just_before = np.searchsorted(censoring.index_surv, self.durations)
        just_before = np.clip(just_before - (censoring.steps == "post"), 0, len(uncensored) - 1)
        # Nobody is censored before time 0, which no index can show.
        before = np.where(self.durations > 0, uncensored[just_before, np.arange(n)], 1)
        at_event = self.events / np.maximum(before, floor, dtype=float)
        steps, shared = censoring.idx_at_times(times), is_one_curve(uncensored)

        def weigh(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            at_time = uncensored[steps, slice(1) if shared else rows]
            return 1 / np.maximum(at_time, floor, dtype=float), at_event[rows]

        scores, totals = self._mean_loss(loss, times, self.durations, weigh)
        if totals.max() > 1e100:
            raise ValueError(
                "censor_surv is 0 for a subject still followed at time "
                f"{times[totals > 1e100][0]:g}, whose weight is then infinite. Give `max_weight`, "
                "or end `time_grid` earlier."
            )
        return scores

    def _administrative(self, loss: Loss, time_grid: ArrayLike) -> pd.Series:
        if self.censor_durations is None:
            raise ValueError("This score needs every subject's `censor_durations`.")
        times = as_times(time_grid, "time_grid")
        ends = self.censor_durations

        def weigh(rows: slice) -> tuple[np.ndarray, np.ndarray]:
            followed = (ends[rows] >= times[:, None]).astype(float)
            return followed, followed

        return self._mean_loss(loss, times, np.where(self.events, self.durations, np.inf), weigh)[0]

    def _mean_loss(
        self,
        loss: Loss,
        times: np.ndarray,
        durations: np.ndarray,
        weigh: Callable[[slice], tuple[np.ndarray, np.ndarray]],
    ) -> tuple[pd.Series, np.ndarray]:
        """Return the weighted mean loss at each time (NaN if nobody counts), and the weight.

        `weigh` gives the weights of rows that outlive each time, and of those that have ended.
        """
        curves, steps = self.surv.to_numpy(), self.idx_at_times(times)
        sums, totals = np.zeros((2, len(times)))
        size = max(_CACHED_VALUES // len(times), 64)
        for first in range(0, curves.shape[1], size):
            rows = slice(first, first + size)
            alive = durations[rows] > times[:, None]
            losses = loss(np.asarray(curves[steps, rows], float, "C"), alive)
            weights = np.where(alive, *weigh(rows))
            sums += np.vecdot(losses, weights)
            totals += weights.sum(axis=1)
        return pd.Series(sums / np.where(totals > 0, totals, np.nan), times), totals


def _shared(curve: np.ndarray, times: np.ndarray | pd.Index, n_subjects: int) -> pd.DataFrame:
    views = np.broadcast_to(curve[:, None], (len(curve), n_subjects))
    return pd.DataFrame(views, times, copy=False)


def _squared_error(survival: np.ndarray, alive: np.ndarray) -> np.ndarray:
    survival -= alive
    return np.square(survival, out=survival)


def _log_loss(survival: np.ndarray, alive: np.ndarray) -> np.ndarray:
    return -np.log(np.abs(survival.clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY) - ~alive))


def _time_average(scores: pd.Series) -> float:
    times, firsts = np.unique(scores.index, return_index=True)
    values, gaps = scores.to_numpy()[firsts], np.diff(times)
    if len(times) < 2:
        raise ValueError("time_grid needs at least two different times to integrate over.")
    if np.isnan(values).any():
        raise ValueError(
            f"No subject is followed at time {times[np.isnan(values)][0]:g}. End time_grid earlier."
        )
    # pycox uses Simpson's rule, whose weights turn negative on an uneven grid.
    rule = simpson if gaps.max() < 1.5 * gaps.min() else np.trapezoid
    return float(rule(values, x=times) / (times[-1] - times[0]))
