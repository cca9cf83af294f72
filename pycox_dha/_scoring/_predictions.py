"""Any fitted model, or table of predictions, as probabilities at chosen times."""

import copy
import math
import warnings
from collections.abc import Iterator
from typing import Self

import numpy as np
import pandas as pd

from pycox_dha._curves.query import Query
from pycox_dha._data.checks import as_numbers, as_pandas, warn_past_follow_up
from pycox_dha._data.unfamiliar import UnfamiliarRowsWarning
from pycox_dha._scoring._host_curves import (
    EventFree,
    can_condition,
    predict_curves,
    stated_times,
    step_at,
    values_per_row,
)
from pycox_dha._scoring._hosts import (
    Encoded,
    Model,
    Rows,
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
_TAKE_PANDAS = ("pycox_dha", "pycox", "lifelines", "sksurv", "hazardous")
_MODEL_METHODS = (
    "fit",
    "predict_surv_df",
    "predict_survival_function",
    "predict_cumulative_incidence",
)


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
    table : EventFree or None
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
            self.table = EventFree(values[None], model.index.to_numpy())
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

    def batches(self, times: np.ndarray) -> Iterator[tuple[slice, EventFree]]:
        """Yield rows with curves that can be read at the ascending, distinct `times`."""
        width = (
            len(times) if self.table is not None else max(len(times), values_per_row(self.model))
        )
        # Small batches of ready-made values stay in the processor's cache.
        size = max((BATCH_VALUES if self.table is None else BATCH_VALUES // 64) // width, 64)
        shifts = self.after is not None and self.table is None and not can_condition(self.model)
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

    def first_row(self, time: float) -> EventFree:
        """Predict the first row at `time`, which warns if that is past the model's follow-up."""
        # Whether the rows are unfamiliar is judged on all of them.
        with warnings.catch_warnings(action="ignore", category=UnfamiliarRowsWarning):
            curves = self.take(slice(1))._curves(np.array([time]))
        _check_reach(curves, time)
        return curves

    def own_times(self) -> np.ndarray:
        """Return the times on which the model works, or none if it does not say."""
        steps = self.first_row(0.0).breaks
        return stated_times(self.model) if steps is None else steps.astype(float)

    def query_with_errors(self, after: np.ndarray | None = None) -> Query | None:
        """Return the model's own query, given survival until `after`, if it has intervals."""
        if not (
            comes_from(self.model, "pycox_dha") and hasattr(self.model, "predict_risk_interval")
        ):
            return None
        query = self.model._query(self.X, after)
        return None if query.source.errors is None else query

    def warn_past(self, times: np.ndarray) -> None:
        """Warn if any of `times` takes some row past the model's follow-up."""
        if len(times):
            latest = 0 if self.after is None else int(self.after.argmax())
            self.take(slice(latest, latest + 1)).first_row(times.max())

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

    def _curves(self, times: np.ndarray) -> EventFree:
        if self.after is None:
            return predict_curves(self.model, self.X, times) if self.table is None else self.table
        ahead = (times - self._start).clip(0)
        if can_condition(self.model):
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
        return EventFree(1 - np.where(survival > 1e-12, risks, 1 / len(free)).clip(0, 1))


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


def _check_reach(curves: EventFree, time: float) -> None:
    if curves.breaks is not None:
        check_time_index(curves.breaks, "the model's curves")
        warn_past_follow_up(time, float(curves.breaks[-1]), "The curves stay flat from there.")


def _array_curves(values: np.ndarray, times: np.ndarray | None) -> EventFree:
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
    return EventFree(free, index)
