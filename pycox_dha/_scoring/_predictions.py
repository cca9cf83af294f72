"""Any fitted model, or table of predictions, as probabilities at chosen times."""

import copy
import math
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from pycox_dha._data.checks import as_numbers, as_pandas, check_finite, warn_past_follow_up
from pycox_dha._data.table import UnfamiliarRowsWarning
from pycox_dha._scoring._hosts import (
    PYCOX_PROPORTIONAL,
    Encoded,
    Model,
    Rows,
    accepts,
    comes_from,
    count_rows,
    take_rows,
    unwrap,
)
from pycox_dha._scoring._tables import (
    check_falling,
    check_probabilities,
    check_time_index,
    frame_values,
)

BATCH_VALUES = 2**24
_SHIFTED_VALUES = 2**19  # asked of a model at once, when each row has times of its own
_UNKNOWN_TIMES = 2048  # assumed for a model that does not say how many times it works on
_SKSURV_PROPORTIONAL = (
    "CoxPHSurvivalAnalysis",
    "CoxnetSurvivalAnalysis",
    "GradientBoostingSurvivalAnalysis",
    "ComponentwiseGradientBoostingSurvivalAnalysis",
)
_IGNORES_TIMES = "AalenAdditiveFitter"
_TAKE_PANDAS = ("pycox_dha", "pycox", "lifelines", "sksurv", "hazardous")
_MODEL_METHODS = (
    "fit",
    "predict_surv_df",
    "predict_survival_function",
    "predict_cumulative_incidence",
)
_TIME_ATTRIBUTES = ("unique_times_", "duration_index", "time_grid_", "timeline")


class Curves(NamedTuple):
    """The chance of being free of each cause, which with one cause is survival.

    Attributes
    ----------
    values : shape (causes, times, subjects)
    breaks : shape (times,), or None
        Where step curves change. None if `values` are at exactly the times that were asked for.
    """

    values: np.ndarray
    breaks: np.ndarray | None = None

    def at(self, times: np.ndarray, asked: np.ndarray, *, start_at_one: bool = True) -> np.ndarray:
        """Read the curves at `times`, which are among the ascending times that were `asked`."""
        if self.breaks is None:
            return self.values[:, np.searchsorted(asked, times)]
        steps = step_at(self.breaks, times)
        values = self.values[:, steps.clip(0)]
        if start_at_one:
            values[:, steps < 0] = 1
        return values


def step_at(index: np.ndarray, times: np.ndarray) -> np.ndarray:
    """Return the position in `index` of the step that holds at each time, or -1 before any."""
    # A time recorded in float32 can lie just above the same time in float64.
    times = times.astype(np.float32) if index.dtype == np.float32 else times
    return np.searchsorted(index, times, "right") - 1


def own_times(model: Model) -> np.ndarray:
    """Return the times on which a fitted model works, or none if it does not say."""
    for name in _TIME_ATTRIBUTES:
        if getattr(model, name, None) is not None:
            return np.asarray(getattr(model, name), dtype=float)
    baseline = getattr(model, "baseline_hazards_", None)
    return np.empty(0) if baseline is None else baseline.index.to_numpy(float)


class Predictions:
    """One source of predictions for the rows of `X`.

    Attributes
    ----------
    whole
        The model as it was given.
    model
        The innermost model, or None for ready-made predictions.
    X
        The covariates as that model takes them.
    table : Curves or None
        Ready-made predictions.
    after : shape (n,), or None
        The time that each row is known to have survived, as `given` sets it.
    """

    def __init__(
        self, model: Model, X: Rows, y: object = None, times: np.ndarray | None = None
    ) -> None:
        self.whole = model
        self.model: Model = None
        self.X: Rows = None
        self.after: np.ndarray | None = None
        self.table, self._start = None, 0.0
        self._is_array = hasattr(model, "shape") and not isinstance(model, pd.DataFrame)
        if isinstance(model, pd.DataFrame):
            values = frame_values(model, model.shape[1], y, "surv")
            self.table = Curves(values[None], model.index.to_numpy())
        elif self._is_array:
            self.table = _array_curves(as_numbers(model, "The predictions"), times)
        elif isinstance(model, Encoded) or any(hasattr(model, name) for name in _MODEL_METHODS):
            count_rows(X)
            self.model, self.X = unwrap(model, X)
            # Any other package's model gets the kind of table that the user chose for it.
            if any(comes_from(self.model, host) for host in _TAKE_PANDAS):
                self.X = as_pandas(self.X)
        else:
            raise TypeError(
                "model must be a fitted survival model, a time x subject DataFrame or an array of "
                f"predictions, but is a {type(model).__name__}."
            )
        self.n_rows = count_rows(self.X) if self.table is None else self.table.values.shape[2]

    def batches(self, times: np.ndarray) -> Iterator[tuple[slice, Curves]]:
        """Yield rows with curves that can be read at the ascending, distinct `times`."""
        width = len(times) if self.table is not None else max(len(times), _width(self.model))
        # Small batches of ready-made values stay in the processor's cache.
        size = max((BATCH_VALUES if self.table is None else BATCH_VALUES // 64) // width, 64)
        shifts = self.after is not None and self.table is None and not _conditions(self.model)
        if shifts and len(np.unique(np.asarray(self.after))) * len(times) > 2 * width:
            size = min(size, max(math.isqrt(_SHIFTED_VALUES // (len(times) + 1)), 8))
        for first in range(0, self.n_rows, size):
            rows = slice(first, first + size)
            curves = self.take(rows)._curves(times)
            if self.table is None:
                check_probabilities(curves.values, "The model's prediction")
            if not first:
                _check_reach(curves, times[-1])
            yield rows, curves

    def first_row(self, time: float) -> Curves:
        """Predict the first row at `time`, which warns if that is past the model's follow-up."""
        # Whether the rows are unfamiliar is judged on all of them.
        with warnings.catch_warnings(action="ignore", category=UnfamiliarRowsWarning):
            curves = self.take(slice(1))._curves(np.array([time]))
        _check_reach(curves, time)
        return curves

    def warn_past(self, time: float) -> None:
        """Warn if `time` takes some row past the model's follow-up."""
        latest = 0 if self.after is None else int(self.after.argmax())
        self.take(slice(latest, latest + 1)).first_row(time)

    def take(self, rows: slice | np.ndarray) -> Self:
        """Return the source of these rows alone."""
        part = copy.copy(self)
        part.n_rows = len(range(self.n_rows)[rows] if isinstance(rows, slice) else rows)
        part.after = None if self.after is None else self.after[rows]
        if self.table is None:
            part.X = take_rows(self.X, rows)
        else:
            part.table = self.table._replace(values=self.table.values[:, :, rows])
        return part

    def given(self, after: np.ndarray | None, start: float = 0.0) -> Self:
        """Return the source given survival to ``after + start``, with times counted from `after`.

        An array of predictions is taken to be so already.
        """
        if self._is_array or (after is None and not start):
            return self
        part = copy.copy(self)
        part.after = np.full(self.n_rows, start) + (0 if after is None else after)
        part._start = start
        return part

    def at(self, times: np.ndarray) -> np.ndarray:
        """Return the chance of being free of each cause, shape (causes, times, subjects)."""
        asked = np.unique(times)
        return np.concatenate([c.at(times, asked) for _, c in self.batches(asked)], axis=2)

    def _curves(self, times: np.ndarray) -> Curves:
        if self.after is None:
            return predict_curves(self.model, self.X, times) if self.table is None else self.table
        ahead = (times - self._start).clip(0)
        if _conditions(self.model):
            return predict_curves(self.model, self.X, ahead, conditional_after=self.after)
        # Rounding must not leave a sum such as 0.7 + 0.1 short of a step at 0.8.
        at = np.vstack([self.after, (self.after + ahead[:, None]) * (1 + 4 * np.finfo(float).eps)])
        curves = self.table or predict_curves(self.model, self.X, np.unique(at))
        _check_reach(curves, at.max())
        steps = step_at(np.unique(at) if curves.breaks is None else curves.breaks, at)
        steps[0, self.after == 0] = -1  # As with an entry at 0, events at 0 are still to come.
        free = np.where(steps < 0, 1.0, curves.values[:, steps, np.arange(self.n_rows)])
        # A cause has the incidence (F(a + t) - F(a)) / S(a). A row with S(a) = 0 is doomed.
        survival = 1 - (1 - free[:, 0]).sum(axis=0)
        risks = (free[:, :1] - free[:, 1:]) / survival.clip(1e-12)
        return Curves(1 - np.where(survival > 1e-12, risks, 1 / len(free)).clip(0, 1))


def _conditions(model: Model) -> bool:
    """Tell whether a model is of this package, and takes a `conditional_after` for each row."""
    predict = _survival_method(model)
    return comes_from(model, "pycox_dha") and predict and accepts(predict, "conditional_after")


def _survival_method(model: Model) -> Any:
    return getattr(model, "predict_surv_df", getattr(model, "predict_survival_function", None))


def check_causes(predicted: int, observed: int) -> None:
    """Refuse predictions whose causes are not those of the outcome."""
    if predicted < observed:
        raise ValueError(
            f"The events are coded up to {observed}, but the predictions have {predicted} "
            "cause(s). If 1 means censored and 2 the event, as in R, subtract 1. If the codes are "
            f"competing risks, use a model with n_causes={observed}."
        )
    if predicted > 1 and observed == 1:
        raise ValueError(
            f"The predictions have {predicted} causes, but the events are only 0 and 1. Code each "
            "event by its cause, as a number. An array of incidences has no slot for survival."
        )


def _check_reach(curves: Curves, time: float) -> None:
    if curves.breaks is not None:
        check_time_index(curves.breaks, "the model's curves")
        warn_past_follow_up(time, float(curves.breaks[-1]), "The curves are held level from there.")


def _array_curves(values: np.ndarray, times: np.ndarray | None) -> Curves:
    if times is None:
        raise ValueError("An array of predictions needs `times`, the time of each of its columns.")
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim not in (2, 3) or values.shape[-1] != len(times):
        raise ValueError(
            f"For {len(times)} times, give survival shaped (subjects, {len(times)}) or incidences "
            f"shaped (subjects, causes, {len(times)}), but the shape is {values.shape}."
        )
    check_probabilities(values, "The array of predictions")
    if values.ndim == 3 and values.shape[1] > 1 and np.abs(values.sum(axis=1) - 1).max() < 1e-6:
        raise ValueError(
            "The incidences sum to 1 at every time, so one slot holds survival, as hazardous' "
            "slot 0 does. Give `incidences[:, 1:]`."
        )
    index, columns = np.unique(times, return_index=True)
    free = values.T[None] if values.ndim == 2 else 1 - values.transpose(1, 2, 0)
    free = np.asarray(free if np.array_equal(index, times) else free[:, columns], dtype=float)
    for cause in free:
        check_falling(cause, "The array of predictions")
    return Curves(free, index)


def _width(model: Model) -> int:
    """Return how many times a model may predict for each row, whatever it is asked for."""
    predict = _survival_method(model)
    obeys = predict is not None and accepts(predict, "times")
    if _is_proportional(model) or (obeys and not comes_from(model, "lifelines", _IGNORES_TIMES)):
        return _UNKNOWN_TIMES
    return max(len(own_times(model)), _UNKNOWN_TIMES)


def _is_proportional(model: Model) -> bool:
    """Tell whether a host model that takes no `times` has one baseline and a log risk a row."""
    if comes_from(model, "pycox", *PYCOX_PROPORTIONAL):
        return not accepts(model.predict_surv_df, "times")
    return comes_from(model, "sksurv", *_SKSURV_PROPORTIONAL)


def predict_curves(model: Model, X: Rows, times: np.ndarray, **asked: np.ndarray) -> Curves:
    """Predict at ascending `times`. This package's models can be `asked` about later starts."""
    if comes_from(model, "lifelines"):
        return _from_lifelines(model, X, times, **asked)
    if hasattr(model, "predict_surv_df"):
        return _from_pycox(model, X, times, **asked)
    if hasattr(model, "predict_cumulative_incidence") and getattr(model, "n_causes", None) != 1:
        incidence = np.asarray(model.predict_cumulative_incidence(X, times=times, **asked))
        survival_slots = int(comes_from(model, "hazardous"))
        return Curves(1 - incidence[:, survival_slots:].transpose(1, 2, 0))
    if not hasattr(model, "predict_survival_function"):
        raise TypeError(
            f"{type(model).__name__} predicts no survival curves: it has neither "
            "`predict_survival_function` nor `predict_surv_df`."
        )
    predict = model.predict_survival_function
    options = {"return_array": True} if accepts(predict, "return_array") else {}
    if accepts(predict, "times"):
        return Curves(np.asarray(predict(X, times=times, **options, **asked)).T[None])
    if _is_proportional(model):
        log_risk = model.predict(X)
        typical = int(np.argsort(log_risk)[len(log_risk) // 2])
        [hazard] = model.predict_cumulative_hazard_function(take_rows(X, np.array([typical])))
        return _proportional(hazard.x, hazard(hazard.x), log_risk - log_risk[typical], times)
    if options:
        return Curves(predict(X, **options).T[None], np.asarray(model.unique_times_))
    functions = predict(X)
    return Curves(np.stack([f(f.x) for f in functions], axis=1)[None], functions[0].x)


def _proportional(
    index: np.ndarray, baseline: np.ndarray, log_risk: np.ndarray, times: np.ndarray
) -> Curves:
    """Build only the needed steps of the curves, where a host would build them all."""
    steps = np.unique(np.r_[0, step_at(index, times).clip(0), len(index) - 1])
    values = np.outer(-np.atleast_1d(baseline)[steps], np.exp(log_risk.astype(float)))
    return Curves(np.exp(values, out=values)[None], index[steps])


def _from_pycox(model: Model, x: Rows, times: np.ndarray, **asked: np.ndarray) -> Curves:
    if accepts(model.predict_surv_df, "times"):
        if getattr(model, "n_causes", 1) > 1:
            incidence = model.predict_cif(x, times=times, **asked)
            return Curves(1 - as_numbers(incidence, "The incidence"))
        return Curves(model.predict_surv_df(x, times=times, **asked).to_numpy()[None])
    x = _as_float32(x)
    if _is_proportional(model):
        if not hasattr(model, "baseline_cumulative_hazards_"):
            raise ValueError("The model has no baseline. Call `compute_baseline_hazards()`.")
        baseline = model.baseline_cumulative_hazards_
        log_risk = model.predict(x, numpy=True).reshape(-1)
        return _proportional(baseline.index.to_numpy(), baseline.to_numpy(float), log_risk, times)
    if getattr(model, "duration_index", ()) is None:
        raise ValueError(
            "The model's curves are indexed by bin, not by time. Set `model.duration_index` to "
            "the label transform's `cuts`."
        )
    if hasattr(model, "predict_cif"):
        return Curves(1 - model.predict_cif(x, numpy=True), np.asarray(model.duration_index))
    surv = model.predict_surv_df(x)
    return Curves(surv.to_numpy()[None], surv.index.to_numpy())


def _as_float32(x: Rows) -> Rows:
    """Give pycox's models the one type they take. Integers in a tuple are embedding codes."""
    if isinstance(x, tuple):
        is_code = [as_numbers(part, "X").dtype.kind in "iu" for part in x]
        return tuple(p if code else _as_float32(p) for p, code in zip(x, is_code, strict=True))
    if hasattr(x, "detach"):
        return x.float() if x.is_floating_point() else x
    x = np.ascontiguousarray(as_numbers(x, "X"), dtype=np.float32)
    check_finite(x)
    return x


def _from_lifelines(model: Model, X: Rows, times: np.ndarray, **asked: np.ndarray) -> Curves:
    if not isinstance(X, pd.DataFrame):
        raise TypeError(f"A lifelines model needs X as a DataFrame, not a {type(X).__name__}.")
    index = None
    is_breslow = getattr(model, "baseline_estimation_method", None) == "breslow"
    if is_breslow and not comes_from(model, "pycox_dha"):
        # Between its baseline's steps lifelines interpolates, which anticipates the next event.
        steps = model.baseline_cumulative_hazard_.index.to_numpy(float)
        times = index = np.unique(steps[np.r_[0, step_at(steps, times).clip(0), -1]])
    # Fresh labels undo the regrouping by stratum, also where the user's are duplicated.
    surv = model.predict_survival_function(X.reset_index(drop=True), times=times, **asked)
    values = surv.sort_index(axis=1).to_numpy()
    if comes_from(model, "lifelines", _IGNORES_TIMES):
        # An additive hazard can be negative.
        values, index = values.clip(max=1), surv.index.to_numpy(float)
    return Curves(values[None], index)
