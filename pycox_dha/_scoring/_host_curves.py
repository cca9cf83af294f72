"""How to ask each package's models for their curves."""

from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pycox_dha._data.checks import as_numbers, check_finite, listed
from pycox_dha._scoring._hosts import (
    PYCOX_PROPORTIONAL,
    Model,
    Rows,
    accepts,
    comes_from,
    take_rows,
)

_UNKNOWN_TIMES = 2048  # assumed for a model that does not say how many times it works on
_SKSURV_PROPORTIONAL = (
    "CoxPHSurvivalAnalysis",
    "CoxnetSurvivalAnalysis",
    "GradientBoostingSurvivalAnalysis",
    "ComponentwiseGradientBoostingSurvivalAnalysis",
)
_IGNORES_TIMES = "AalenAdditiveFitter"
_TIME_ATTRIBUTES = ("unique_times_", "duration_index", "time_grid_", "timeline")


class EventFree(NamedTuple):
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


def stated_times(model: Model) -> np.ndarray:
    """Return the times on which a fitted model works, or none if it does not say."""
    for name in _TIME_ATTRIBUTES:
        if getattr(model, name, None) is not None:
            return np.asarray(getattr(model, name), dtype=float)
    baseline = getattr(model, "baseline_hazards_", None)
    return np.empty(0) if baseline is None else baseline.index.to_numpy(float)


def can_condition(model: Model) -> bool:
    """Tell whether a model is of this package, and takes a `conditional_after` for each row."""
    predict = _survival_method(model)
    return comes_from(model, "pycox_dha") and predict and accepts(predict, "conditional_after")


def values_per_row(model: Model) -> int:
    """Return how many times a model may predict for each row, whatever it is asked for."""
    predict = _survival_method(model)
    obeys = predict is not None and accepts(predict, "times")
    if _is_proportional(model) or (obeys and not comes_from(model, "lifelines", _IGNORES_TIMES)):
        return _UNKNOWN_TIMES
    return max(len(stated_times(model)), _UNKNOWN_TIMES)


def predict_curves(model: Model, X: Rows, times: np.ndarray, **asked: np.ndarray) -> EventFree:
    """Predict at ascending `times`. This package's models can be `asked` about later starts."""
    if comes_from(model, "lifelines"):
        return _from_lifelines(model, X, times, **asked)
    if hasattr(model, "predict_surv_df"):
        return _from_pycox(model, X, times, **asked)
    if hasattr(model, "predict_cumulative_incidence") and getattr(model, "n_causes", None) != 1:
        incidence = np.asarray(model.predict_cumulative_incidence(X, times=times, **asked))
        survival_slots = int(comes_from(model, "hazardous"))
        return EventFree(1 - incidence[:, survival_slots:].transpose(1, 2, 0))
    if not hasattr(model, "predict_survival_function"):
        raise TypeError(
            f"{type(model).__name__} predicts no survival curves: it has neither "
            "`predict_survival_function` nor `predict_surv_df`."
        )
    predict = model.predict_survival_function
    options = {"return_array": True} if accepts(predict, "return_array") else {}
    if accepts(predict, "times"):
        return EventFree(np.asarray(predict(X, times=times, **options, **asked)).T[None])
    if _is_proportional(model):
        log_risk = model.predict(X)
        typical = int(np.argsort(log_risk)[len(log_risk) // 2])
        [hazard] = model.predict_cumulative_hazard_function(take_rows(X, np.array([typical])))
        return _proportional(hazard.x, hazard(hazard.x), log_risk - log_risk[typical], times)
    if options:
        return EventFree(predict(X, **options).T[None], np.asarray(model.unique_times_))
    functions = predict(X)
    return EventFree(np.stack([f(f.x) for f in functions], axis=1)[None], functions[0].x)


def _survival_method(model: Model) -> Any:
    return getattr(model, "predict_surv_df", getattr(model, "predict_survival_function", None))


def _is_proportional(model: Model) -> bool:
    """Tell whether a host model that takes no `times` has one baseline and a log risk a row."""
    if comes_from(model, "pycox", *PYCOX_PROPORTIONAL):
        return not accepts(model.predict_surv_df, "times")
    return comes_from(model, "sksurv", *_SKSURV_PROPORTIONAL)


def _proportional(
    index: np.ndarray, baseline: np.ndarray, log_risk: np.ndarray, times: np.ndarray
) -> EventFree:
    """Build only the needed steps of the curves, where a host would build them all."""
    steps = np.unique(np.r_[0, step_at(index, times).clip(0), len(index) - 1])
    values = np.outer(-np.atleast_1d(baseline)[steps], np.exp(log_risk.astype(float)))
    return EventFree(np.exp(values, out=values)[None], index[steps])


def _from_pycox(model: Model, x: Rows, times: np.ndarray, **asked: np.ndarray) -> EventFree:
    if accepts(model.predict_surv_df, "times"):
        if getattr(model, "n_causes", 1) > 1:
            incidence = model.predict_cif(x, times=times, **asked)
            return EventFree(1 - as_numbers(incidence, "The incidence"))
        return EventFree(model.predict_surv_df(x, times=times, **asked).to_numpy()[None])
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
        return EventFree(1 - model.predict_cif(x, numpy=True), np.asarray(model.duration_index))
    surv = model.predict_surv_df(x)
    return EventFree(surv.to_numpy()[None], surv.index.to_numpy())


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


def _from_lifelines(model: Model, X: Rows, times: np.ndarray, **asked: np.ndarray) -> EventFree:
    if not isinstance(X, pd.DataFrame):
        raise TypeError(f"A lifelines model needs X as a DataFrame, not a {type(X).__name__}.")
    index = None
    is_breslow = getattr(model, "baseline_estimation_method", None) == "breslow"
    if is_breslow and not comes_from(model, "pycox_dha"):
        # Between its baseline's steps lifelines interpolates, which anticipates the next event.
        steps = model.baseline_cumulative_hazard_.index.to_numpy(float)
        times = index = np.unique(steps[np.r_[0, step_at(steps, times).clip(0), -1]])
    # Fresh labels undo the regrouping by stratum, also where the user's are duplicated.
    try:
        surv = model.predict_survival_function(X.reset_index(drop=True), times=times, **asked)
    except ValueError as error:
        # A formula drops rows with a gap, and lifelines then fails on the lengths.
        if "Length of values" not in str(error) or not (gaps := X.isna().any()).any():
            raise
        raise ValueError(
            f"{type(model).__name__} cannot predict rows with missing values, and X has some in "
            f"{listed(X.columns[gaps])}. Fill them in, or leave those rows out."
        ) from error
    values = surv.sort_index(axis=1).to_numpy()
    if comes_from(model, "lifelines", _IGNORES_TIMES):
        # An additive hazard can be negative.
        values, index = values.clip(max=1), surv.index.to_numpy(float)
    return EventFree(values[None], index)
