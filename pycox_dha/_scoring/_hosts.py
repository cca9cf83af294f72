"""Recognise, unwrap and feed other packages' models without importing those packages."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy.sparse import issparse

from pycox_dha._data.checks import as_numbers, as_pandas, check_aligned

# The hosts' models share no class or method, and neither do the inputs that they take.
type Model = Any  # a fitted or unfitted model of any package, or its predictions
type Rows = Any  # a table, an array, a tensor, or a tuple of them

PYCOX_PROPORTIONAL = ("CoxPH", "CoxPHSorted", "CoxCC")
SKSURV_SCORERS = (
    "as_concordance_index_ipcw_scorer",
    "as_cumulative_dynamic_auc_scorer",
    "as_integrated_brier_score_scorer",
)
_LIFELINES_ROLES = ("duration", "event", "entry", "weights", "cluster")


class Encoded(NamedTuple):
    """A fitted model, and the function that turns raw rows into its input."""

    encode: Callable[[Rows], Rows]
    model: Model


def comes_from(model: object, package: str, *names: str) -> bool:
    """Tell whether `model` inherits from any class of `package`, or from one of these `names`."""
    return any(
        base.__module__.partition(".")[0] == package and (not names or base.__name__ in names)
        for base in type(model).__mro__
    )


def accepts(function: Callable[..., object], keyword: str) -> bool:
    """Tell whether `function` has a parameter called `keyword`."""
    return keyword in inspect.signature(function, annotation_format=Format.STRING).parameters


def unwrap(model: Model, X: Rows) -> tuple[Model, Rows]:
    """Return the model inside fitted pipelines and searches, and `X` as it reaches that model."""
    if isinstance(model, Encoded):
        return unwrap(model.model, model.encode(X))
    if comes_from(model, "sklearn", "Pipeline"):
        for _, step in model.steps[:-1]:
            X = X if step in (None, "passthrough") else step.transform(X)
        return unwrap(model[-1], X)
    if comes_from(model, "sklearn", "BaseSearchCV"):
        if not hasattr(model, "best_estimator_"):
            raise ValueError("The search has no best_estimator_. Fit it with `refit=True`.")
        return unwrap(model.best_estimator_, X)
    if comes_from(model, "sksurv", *SKSURV_SCORERS):
        return unwrap(model.estimator_, X)
    return model, X


def columns_read(model: Model, frame: pd.DataFrame) -> list[Hashable]:
    """Return the columns of `frame` that a model reads, in its own order, or none if unknown."""
    model = getattr(model, "best_estimator_", model)
    if comes_from(model, "pycox_dha", "HarmonicCoxFitter"):
        names = list(dict.fromkeys([*model._fit.design.columns, *model._fit.roles.strata]))
    elif comes_from(model, "lifelines"):
        terms = getattr(getattr(model, "regressors", None), "mappings", {}).values()
        used = {name for term in terms for name in getattr(term, "required_variables", term)}
        strata = getattr(model, "strata", None)
        used.update(strata if isinstance(strata, list | tuple) else [strata])
        roles = [getattr(model, f"{role}_col", None) for role in _LIFELINES_ROLES]
        names = [column for column in frame.columns if column in used and column not in roles]
    elif comes_from(model, "pycox_dha", "SurvivalEstimator"):
        names = model.encoder_.columns_ if model.encoder_.named_ else list(frame.columns)
    elif comes_from(model, "sklearn", "Pipeline"):
        names = columns_selected(model, frame)
    else:
        reads_all = hasattr(model, "predict_surv_df") or comes_from(model, "sksurv")
        names = list(getattr(model, "feature_names_in_", frame.columns if reads_all else []))
    return names if set(names) <= set(frame.columns) else []


def columns_selected(model: Model, frame: pd.DataFrame) -> list[Hashable]:
    """Return the columns that a pipeline's leading `ColumnTransformer` keeps, if it has one."""
    first: Model = model[0] if comes_from(model, "sklearn", "Pipeline") else None
    if not comes_from(first, "sklearn", "ColumnTransformer"):
        return []
    kept = dict.fromkeys(frame.columns, first.remainder != "drop")
    chosen: set[Hashable] = set()
    for _, step, key in first.transformers:
        key = key(frame) if callable(key) else key
        ends = [key.start, key.stop] if isinstance(key, slice) else np.ravel(key)
        by_name = any(isinstance(end, str) for end in ends)
        labels = frame.columns.to_series()
        names = np.ravel(labels.loc[key] if by_name else labels.iloc[key]).tolist()
        kept |= dict.fromkeys(names, False)
        chosen.update(names * (step != "drop"))
    return [name for name in frame.columns if kept[name] or name in chosen]


def count_rows(X: Rows) -> int:
    """Return the number of rows of a table, array, tensor or tuple of them."""
    if isinstance(X, tuple):
        return count_rows(X[0])
    if not isinstance(X, list) and not getattr(X, "shape", ()):
        as_pandas(X)  # which has the better message for a lazy table
        raise TypeError(
            "X must be a DataFrame, an array, a tensor or a tuple of them, but is a "
            f"{type(X).__name__}. For a DataLoader, predict the curves and pass those as the model."
        )
    return len(X) if isinstance(X, list) else X.shape[0]


def take_rows(X: Rows, rows: slice | np.ndarray) -> Rows:
    """Return the `rows` of `X` by position, in its own type, which a pipeline may depend on."""
    if isinstance(X, tuple):
        return tuple(take_rows(part, rows) for part in X)
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[rows]
    if comes_from(X, "pyarrow") and not isinstance(rows, slice):
        return X.take(rows)
    return (np.asarray(X) if isinstance(X, list) else X)[rows]


def check_same_rows(X: Rows, y: object, *others: ArrayLike | None) -> None:
    """Refuse covariates, outcomes and `others` whose row labels are in different orders."""
    check_aligned(X, *(y if isinstance(y, tuple) else [y]), *others)


def as_arrays(X: Rows) -> list[np.ndarray]:
    """Return covariates as finite numbers that are equal just where the covariates are."""
    if isinstance(X, tuple):
        return [array for part in X for array in as_arrays(part)]
    X = X @ np.random.default_rng(0).random((X.shape[1], 1)) if issparse(X) else as_pandas(X)
    if not isinstance(X, pd.DataFrame) and (
        hasattr(X, "detach") or np.asarray(X).dtype.kind in "biuf"
    ):
        values = as_numbers(X, "X")
        if not np.isfinite(values).all():
            values = np.nan_to_num(values, nan=-np.pi, posinf=np.pi, neginf=-np.e)
        return [values[:, None] if values.ndim == 1 else values]
    columns = [c if c.dtype.kind in "fiu" else _codes(c) for _, c in pd.DataFrame(X).items()]
    return as_arrays(np.column_stack([np.asarray(c.astype(float)) for c in columns]))


def _codes(column: pd.Series) -> np.ndarray:
    return pd.factorize(column.astype(str), sort=True)[0]
