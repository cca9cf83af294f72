"""Recognise, unwrap and feed other packages' models without importing those packages."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from pycox_dha._data.checks import check_aligned


class Encoded(NamedTuple):
    """A fitted model, and the function that turns raw rows into its input."""

    encode: Callable[[Any], Any]
    model: Any


def comes_from(model: Any, package: str, name: str | None = None) -> bool:
    """Tell whether `model` inherits from any class of `package`, or from the one called `name`."""
    return any(
        base.__module__.partition(".")[0] == package and name in (None, base.__name__)
        for base in type(model).__mro__
    )


def accepts(function: Callable[..., Any], keyword: str) -> bool:
    """Tell whether `function` has a parameter called `keyword`."""
    return keyword in inspect.signature(function).parameters


def unwrap(model: Any, X: Any) -> tuple[Any, Any]:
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
    if comes_from(model, "sksurv", "_ScoreOverrideMixin"):
        return unwrap(model.estimator_, X)
    return model, X


def count_rows(X: Any) -> int:
    """Return the number of rows of a table, array, tensor or tuple of them."""
    if isinstance(X, tuple):
        return count_rows(X[0])
    if not isinstance(X, list) and not getattr(X, "shape", ()):
        raise TypeError(
            "X must be a DataFrame, an array, a tensor or a tuple of them, but is a "
            f"{type(X).__name__}. For a DataLoader, predict the curves and pass those as the model."
        )
    return len(X) if isinstance(X, list) else X.shape[0]


def take_rows(X: Any, rows: slice | np.ndarray) -> Any:
    """Return the `rows` of `X` by position."""
    if isinstance(X, tuple):
        return tuple(take_rows(part, rows) for part in X)
    if isinstance(X, pd.DataFrame | pd.Series):
        return X.iloc[rows]
    return (np.asarray(X) if isinstance(X, list) else X)[rows]


def check_same_rows(X: Any, y: Any, groups: Any = None) -> None:
    """Refuse covariates, outcomes and groups whose row labels are in different orders."""
    check_aligned(X, *(y if isinstance(y, tuple) else [y]), groups)
