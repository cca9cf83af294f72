"""Predictions for new rows, in their order and with their labels."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from typing import cast

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._curves.query import Query, Source
from pycox_dha._curves.step_errors import StepErrors
from pycox_dha._curves.steps import StepCurves, step_chunks, step_source
from pycox_dha._data.checks import as_pandas, check_prediction_size, listed
from pycox_dha._data.outcome import Positions
from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._host import UnknownStratumError
from pycox_dha._fitter._sample import column_codes
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.spread import Spread


def new_rows(fit: Fit, X: object) -> pd.DataFrame:
    """Return a DataFrame, one row as a Series, or an array of the raw columns, as a DataFrame."""
    if isinstance(X := as_pandas(X), pd.DataFrame):
        return X
    columns = fit.design.columns
    if isinstance(X, pd.Series):
        if columns == [X.name] and X.name not in X.index:
            return X.to_frame()
        return X.to_frame().T.infer_objects()
    array = np.atleast_2d(np.asarray(X))
    if fit.design.formula is not None or array.shape[1:] != (len(columns),):
        raise ValueError(
            f"X must be a DataFrame with the columns {listed(columns)}, or an array of them for a "
            f"fit with no formula, but has shape {array.shape}."
        )
    return pd.DataFrame(array, columns=fit.covariates)


def log_risks(fit: Fit, df: pd.DataFrame) -> np.ndarray:
    """Return the log risk of each row relative to the mean training subject, shape (n,)."""
    return np.vecdot(_centred(fit, df), fit.estimate.params)


def _centred(fit: Fit, df: pd.DataFrame) -> np.ndarray:
    X = fit.design.matrix(df)
    X -= fit.estimate.means
    return X


def spread(fit: Fit) -> Spread:
    """Return what the intervals of the fit's curves need, for covariates less their means."""
    estimate, ordinary = fit.estimate, cast(Spread, fit.unweighted.spread)
    if estimate.gamma == 1:
        return ordinary
    # On grouped times the ordinary coefficients and their errors are shrunk, which its link undoes.
    plain, own = (e.baseline(0).slope(np.zeros(1))[0] for e in (fit.unweighted, estimate))
    ordinary = replace(ordinary, root=ordinary.root * max(1, plain / max(1, own)))
    return ordinary.reweighted(estimate.params, estimate.variance)


def by_stratum(
    fit: Fit, df: pd.DataFrame, predictive: bool = True
) -> Iterator[tuple[Baseline, np.ndarray]]:
    """Yield the baseline of each stratum in `df`, with the positions of its rows."""
    for code, rows in _strata(fit, df):
        yield fit.estimate.baseline(code, predictive), rows


def _strata(fit: Fit, df: pd.DataFrame) -> Iterator[tuple[int, np.ndarray]]:
    codes, labels = column_codes(df, fit.roles.strata)
    if unknown := [label for label in labels if label not in fit.stratum_codes]:
        raise UnknownStratumError(
            f"Stratum {listed(unknown)} of {listed(fit.roles.strata)} was not in the training "
            f"data, so it has no baseline. The strata are {listed(fit.stratum_labels)}."
        )
    groups = np.split(np.argsort(codes, kind="stable"), np.bincount(codes).cumsum()[:-1])
    for label, rows in zip(labels, groups, strict=False):
        yield fit.stratum_codes[label], rows


def query(
    fit: Fit,
    X: object,
    conditional_after: ArrayLike | None = None,
    entry: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> tuple[Query[StepCurves], pd.Index]:
    """Return the predictions for `X`, and the labels of their subjects."""
    df = new_rows(fit, X)
    labelled = [df] if isinstance(X, pd.DataFrame | pd.Series) else []
    covariates = _centred(fit, df)
    scores, strata = np.vecdot(covariates, fit.estimate.params), np.zeros(len(df), int)
    whole = cache(lambda: spread(fit))

    def chunks(row_size: int) -> Iterator[tuple[Positions, StepCurves]]:
        if not fit.roles.strata or df.empty:
            yield from step_chunks(fit.estimate.baseline(0), scores, row_size)
            return
        for code, rows in _strata(fit, df):
            strata[rows] = code
            for part, curves in step_chunks(fit.estimate.baseline(code), scores[rows], row_size):
                yield rows[part], curves

    def errors(rows: Positions, curves: StepCurves) -> StepErrors:
        code = int(strata[rows].max(initial=0))
        own = whole().within(*fit.estimate.bounds[code : code + 2])
        return StepErrors(curves, own, covariates[rows], code)

    known = None if fit.unweighted.spread is None else errors
    source = fit.scope.applied(Source(chunks, len(df), lambda: fit.default_times, errors=known))
    asked = Query(source, conditional_after, entry, groups, covariates=labelled)
    return asked, df.index if asked.paths is None else asked.paths.subjects


def curves(
    fit: Fit, asked: Query, labels: pd.Index, times: ArrayLike | None, survival: bool
) -> pd.DataFrame:
    """Return the cumulative hazard, or the survival, with shape (T, n)."""
    if times is None and fit.timeline is not None:
        times = fit.timeline.copy()
    elif times is None and asked.after is not None:  # lifelines' times, as far as any is followed
        own = fit.default_times
        times = np.union1d(0, own[own + asked.after.min() <= own[-1]])
    values = asked.survival(times) if survival else asked.cumulative_hazard(times)
    return pd.DataFrame(values.T, index=asked.times(times), columns=labels, copy=False)


def baseline_table(fit: Fit, name: str) -> pd.DataFrame:
    """Return the mean subject's cumulative hazard at every training time, a column a stratum."""
    times, labels = np.unique(fit.estimate.times), fit.stratum_labels
    check_prediction_size(len(labels), len(times))

    def of_stratum(code: int) -> np.ndarray:
        source = step_source(fit.estimate.baseline(code), np.zeros(1), lambda: times)
        return Query(fit.scope.applied(source)).cumulative_hazard()[0]

    table = np.column_stack([*map(of_stratum, range(len(labels)))])
    columns = pd.Index(labels if fit.roles.strata else [name], tupleize_cols=False)
    return pd.DataFrame(table, index=times, columns=columns)
