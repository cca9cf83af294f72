"""Fit a fresh copy of any kind of model on raw rows."""

import copy
import warnings
from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np
import pandas as pd
from pandas.api.types import is_list_like
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted

from pycox_dha._data.checks import as_pandas, select_columns
from pycox_dha._data.outcome import Outcome
from pycox_dha._data.table import TableEncoder
from pycox_dha._scoring._by_cause import ByCause
from pycox_dha._scoring._forecast import no_likelihood
from pycox_dha._scoring._hosts import (
    PYCOX_PROPORTIONAL,
    SKSURV_SCORERS,
    Encoded,
    Model,
    Rows,
    accepts,
    columns_read,
    columns_selected,
    comes_from,
)
from pycox_dha._scoring._plan import Plan


def check_model(name: Hashable, model: Model, plan: Plan, outcome: Outcome) -> None:
    """Refuse, before any training, a model that cannot be fitted or give the scores of `plan`."""
    if hasattr(model, "predict_surv_df"):
        raise TypeError(
            f"Model {name!r} holds a net, which each fold needs afresh. Give a function "
            "`fit(x, target)` that builds the model, trains it and returns it."
        )
    if isinstance(model, type) or not (callable(model) or hasattr(model, "fit")):
        raise TypeError(
            f"Model {name!r} must be an estimator, a lifelines fitter or a function "
            f"`fit(x, target)`, but is {model!r}."
        )
    if not hasattr(model, "fit"):
        return
    # Of lifelines' fitters, only Cox's keeps the text of its formula.
    terms = getattr(getattr(model, "regressors", None), "mappings", {}).values()
    has_formula = any(str(getattr(term, "formula", 1)) != "1" for term in terms)
    if has_formula and not getattr(model, "formula", None):
        raise ValueError(
            f"Model {name!r} was fitted with a formula, which only a Cox fitter can repeat in each "
            "fold. Give an unfitted one, and the formula's terms as the columns of X."
        )
    inner = _innermost(model)
    needs_likelihood = plan.metrics == ("log_likelihood",) or (
        "log_likelihood" in plan.metrics and not plan.optional
    )
    is_split = plan.n_causes > 1 and _has_one_cause(model)
    if needs_likelihood and (is_split or not hasattr(inner, "log_likelihood")):
        raise no_likelihood(f"Model {name!r}")
    if is_split and plan.n_causes == 2 and outcome.events.all():
        raise ValueError(
            f"Model {name!r} has one cause, but the events are coded 1 and 2. If 1 means censored "
            "and 2 the event, as in R, subtract 1. If the codes are competing risks and no row is "
            "censored, compare models that predict cumulative incidence."
        )
    if comes_from(inner, "sksurv") or comes_from(inner, "hazardous"):
        takes_weights = inner is model and accepts(model.fit, "sample_weight")
        unfit = outcome.entry is not None or (outcome.weights is not None and not takes_weights)
        if unfit and not comes_from(inner, "pycox_dha"):
            what = "sample weights" if outcome.entry is None else "delayed entry"
            raise ValueError(
                f"Model {name!r} cannot be fitted with {what}. This package's models and "
                "lifelines' can."
            )
    # lifelines' Cox fitter gains its prediction methods only when it is fitted.
    is_regression = comes_from(inner, "lifelines", "RegressionFitter")
    if _has_one_cause(model) and not (is_regression or hasattr(inner, "predict_survival_function")):
        raise TypeError(f"Model {name!r} predicts no survival curves from covariates.")


def is_unfitted(model: Model) -> bool:
    """Tell an estimator or a function that is yet to be fitted from what can predict already."""
    if comes_from(model, "lifelines"):
        return not (hasattr(model, "params_") or hasattr(model, "hazards_"))
    if not comes_from(model, "sklearn", "BaseEstimator"):
        return callable(model) and not hasattr(model, "fit")
    try:
        check_is_fitted(model)
    except NotFittedError:
        return True
    return False


def columns_named(model: Model, frame: pd.DataFrame) -> list[Hashable]:
    """Return the columns to which a formula or a pipeline confines a fresh fit, if either does."""
    if comes_from(model, "lifelines") and getattr(model, "formula", None):
        return columns_read(model, frame)
    if comes_from(model, "sklearn", "BaseSearchCV"):
        return columns_named(model.estimator, frame)
    return columns_selected(model, frame)


def may_read_dates(model: Model) -> bool:
    """Tell whether a model gets the raw rows in code of the user's own."""
    if comes_from(model, "sklearn", "BaseSearchCV"):
        return may_read_dates(model.estimator)
    if comes_from(model, "lifelines"):
        return bool(getattr(model, "formula", None))
    return hasattr(model, "fit") and _takes_raw_rows(model) and not comes_from(model, "pycox_dha")


def fit_model(
    model: Model,
    X: Rows,
    outcome: Outcome,
    groups: np.ndarray | None = None,
    seed: int | None = None,
) -> Model:
    """Fit a copy of `model`, encoding `X` first for a model that needs a numeric matrix.

    Under competing risks, a model of one event is fitted once for each cause.
    """
    if outcome.events.max() > 1 and _has_one_cause(model):
        causes = range(1, outcome.events.max() + 1)
        alone = (replace(outcome, events=(outcome.events == cause) * 1) for cause in causes)
        models = [fit_model(model, X, each, groups, seed) for each in alone]
        return ByCause(models, outcome.durations[outcome.events > 0])
    if comes_from(model, "lifelines"):
        return _fit_lifelines(copy.deepcopy(model), X, outcome)
    if not hasattr(model, "fit"):
        return _fit_function(model, X, outcome, groups)
    model = clone(model)
    unseeded = [
        key
        for key, value in model.get_params().items()
        if key.rpartition("__")[2] == "random_state" and value is None
    ]
    model.set_params(**dict.fromkeys(unseeded, seed))
    inner = _innermost(model)
    options = {} if groups is None else dict.fromkeys(_group_keywords(model), groups)
    if outcome.weights is not None and accepts(model.fit, "sample_weight"):
        options["sample_weight"], outcome = outcome.weights, replace(outcome, weights=None)
    if _is_plain(outcome) and outcome.events.max() <= 1 and not comes_from(inner, "hazardous"):
        y = np.empty(len(outcome), dtype=[("event", bool), ("time", float)])
        y["event"], y["time"] = outcome.events, outcome.durations
    else:
        y = pd.DataFrame(
            outcome.as_columns(), index=X.index if isinstance(X, pd.DataFrame) else None
        )
    if _takes_raw_rows(model):
        model.fit(X, y, **options)
        return model
    encode = Matrix(X)
    return Encoded(encode, model.fit(encode(X), y, **options))


def _has_one_cause(model: Model) -> bool:
    return hasattr(model, "fit") and not hasattr(_innermost(model), "predict_cumulative_incidence")


def _is_plain(outcome: Outcome) -> bool:
    """Tell whether durations and events say everything."""
    return len(outcome.as_columns()) == 2 and outcome.upper is None


class Matrix:
    """Imputes, encodes and scales as the training rows dictate, without their constant columns."""

    def __init__(self, X: Rows, dtype: type = float) -> None:
        self.encoder, self.dtype = TableEncoder().fit(X), dtype
        self.varies = np.ptp(self.encoder.transform(X), axis=0) > 0

    def __call__(self, X: Rows) -> np.ndarray:
        return np.ascontiguousarray(self.encoder.transform(X)[:, self.varies], dtype=self.dtype)


def _wrapped(model: Model) -> Model:
    """Return the estimator directly inside a pipeline, search or scorer, or None."""
    if comes_from(model, "sklearn", "Pipeline"):
        return model[-1]
    wraps = comes_from(model, "sklearn", "BaseSearchCV")
    return model.estimator if wraps or comes_from(model, "sksurv", *SKSURV_SCORERS) else None


def _innermost(model: Model) -> Model:
    return model if _wrapped(model) is None else _innermost(_wrapped(model))


def _takes_raw_rows(model: Model) -> bool:
    if comes_from(model, "sklearn", "Pipeline") or comes_from(model, "pycox_dha"):
        return True
    if _wrapped(model) is not None:
        return _takes_raw_rows(_wrapped(model))
    return not (comes_from(model, "sksurv") or comes_from(model, "hazardous"))


def _group_keywords(model: Model) -> list[str]:
    """Return the keywords under which `model.fit` passes subjects to the parts that split rows."""
    if _wrapped(model) is None:
        return ["groups"] if accepts(model.fit, "groups") else []
    inner = _group_keywords(_wrapped(model))
    if comes_from(model, "sklearn", "Pipeline"):
        return [f"{model.steps[-1][0]}__{keyword}" for keyword in inner]
    if comes_from(model, "sklearn", "BaseSearchCV"):
        # A search keeps the plain keyword for its own splitter.
        splits_by_group = comes_from(model.cv, "sklearn", "GroupsConsumerMixin")
        return [keyword for keyword in inner if keyword != "groups"] + ["groups"] * splits_by_group
    return inner


def _fit_lifelines(fitter: Model, X: Rows, outcome: Outcome) -> Encoded:
    strata = getattr(fitter, "strata", None)
    strata = [] if strata is None else list(strata) if is_list_like(strata) else [strata]
    formula = getattr(fitter, "formula", None)
    options = {key: value for key, value in (("strata", strata), ("formula", formula)) if value}
    # A formula, or a penalty for each column, refers to the columns as they are.
    keeps_columns = formula or np.ndim(getattr(fitter, "penalizer", 0))
    covariates = pd.DataFrame(as_pandas(X)).drop(columns=strata, errors="ignore")
    matrix = None if keeps_columns else Matrix(covariates)

    def encode(rows: Rows) -> pd.DataFrame:
        rows = pd.DataFrame(as_pandas(rows)).reset_index(drop=True)
        if matrix is None:
            return rows
        kept = select_columns(rows, strata)
        return pd.DataFrame(matrix(rows.drop(columns=strata))).add_prefix("_x").join(kept)

    rows = encode(X).assign(_duration=outcome.durations, _event=outcome.events)
    if outcome.entry is not None:
        rows["_entry"], options["entry_col"] = outcome.entry, "_entry"
    if outcome.weights is not None:
        rows["_weight"] = outcome.weights / outcome.weights.mean()
        options["weights_col"] = "_weight"
        rows = rows[outcome.weights > 0]
    with warnings.catch_warnings():  # about standard errors, which are not read
        warnings.filterwarnings("ignore", "(?s).*weights (are not integers|look like counts)")
        fitter.fit(rows, "_duration", "_event", **options)
    return Encoded(encode, fitter)


def _fit_function(
    fit: Callable[..., Model], X: Rows, outcome: Outcome, groups: np.ndarray | None
) -> Encoded:
    X = as_pandas(X)
    is_table = isinstance(X, pd.DataFrame) or (isinstance(X, np.ndarray) and X.ndim == 2)
    encode = Matrix(X, np.float32) if is_table else lambda rows: rows
    x = encode(X)
    # These are the types that pycox's models and label transforms train on.
    events = outcome.events.astype(np.float32) if outcome.events.max() <= 1 else outcome.events
    labels: object = (outcome.durations.astype(np.float32), events)
    if not _is_plain(outcome):
        labels = outcome.as_given()
    options = {"groups": groups} if groups is not None and accepts(fit, "groups") else {}
    model = fit(x, labels, **options)
    if not hasattr(model, "predict_surv_df") and not hasattr(model, "fit"):
        raise TypeError(
            f"`fit(x, target)` must return the trained model, but returned a "
            f"{type(model).__name__}. A pycox model's own `fit` returns its log."
        )
    is_cox = comes_from(model, "pycox", *PYCOX_PROPORTIONAL, "CoxTime")
    if is_cox and not hasattr(model, "baseline_hazards_"):
        model.compute_baseline_hazards()
    return Encoded(encode, model)
