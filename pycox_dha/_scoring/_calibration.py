"""Predicted against observed risk at a horizon."""

from collections.abc import Hashable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, check_count, check_level
from pycox_dha._scoring._cohort import Sample
from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha._scoring._intervals import observed_interval, reach
from pycox_dha._scoring._plan import event_times
from pycox_dha._scoring._predictions import Predictions
from pycox_dha._scoring._results import Record, as_table
from pycox_dha._scoring._smooth import CalibrationCurve, inverse_cloglog
from pycox_dha._scoring._validation import CensoringChoice, Validation, prepare

_CURVE_POINTS = 50
_TAIL = 0.005  # of the rows at either end, over which the curve is not drawn


def calibration(
    model: Model | Mapping[Any, Model],
    X: Rows,
    y: object,
    times: ArrayLike | None = None,
    *,
    n_groups: int = 10,
    smooth: bool = False,
    censoring: CensoringChoice = "auto",
    conditional_after: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Compare predicted with observed risk, in groups of the predicted risk or along a curve.

    A group's observed risk is 1 minus Kaplan-Meier, or with competing risks each cause's
    Aalen-Johansen incidence, under the censoring weights.

    Parameters
    ----------
    model
        A fitted model, its predictions, or a dict of names and either, as in `score`.
    X : n rows, or None
        The held-out covariates, as the model takes them. Predictions need them only for the
        censoring weights.
    y : n rows
        The held-out outcome, in any form that `score` takes but start-stop rows and visits.
    times : optional
        One or more horizons. The default is the median event time in `y`.
    n_groups
        The number of groups, of equal size. Equal predictions stay together, so there may be fewer.
    smooth
        Whether to give, in place of the groups, a spline of observed on predicted risk at the
        middles of 50 equal bins. Their ``n`` is a histogram of the risks, whose end bins also hold
        the outermost 0.5% of rows.
    censoring
        Where the censoring weights come from, as in `score`. ``"km"`` is Kaplan-Meier, and
        ``"auto"`` also allows for columns of `X` that predict censoring.
    conditional_after : scalar or shape (n,), optional
        The time already survived. Only rows still followed then are scored, and horizons count from
        there.
    groups : shape (n,), optional
        The subject of each row. Intervals count a subject's rows as one.
    level
        The confidence of the observed risk's interval, between 0 and 1.

    Returns
    -------
    DataFrame
        Columns ``model`` (for a dict), ``cause`` (with competing risks), ``time``, ``risk_group``
        (unless `smooth`), ``n``, ``predicted``, ``observed``, ``lower``, ``upper``, ``events``,
        ``at_risk`` and ``excluded``. The last is of all rows. Observed risk is NaN where follow-up
        ends before the horizon.
    """
    check_count(n_groups, "n_groups")
    check_level(level)
    times = None if times is None else as_times(times)
    options = {"censoring": censoring, "groups": groups, "conditional_after": conditional_after}
    rows, sources = prepare(model, X, y, times, **options)
    times = np.median(event_times(rows.outcome), keepdims=True) if times is None else times
    return calibration_table(rows, sources, times, level, None if smooth else n_groups)


def calibration_table(
    rows: Validation,
    sources: Mapping[Hashable, Predictions],
    times: np.ndarray,
    level: float,
    n_groups: int | None,
) -> pd.DataFrame:
    """Return the table of `calibration`: in groups, or with no `n_groups` along the curve."""
    records = [
        {"model": name, "cause": sample.cause, "time": sample.time} | record
        for name, source in sources.items()
        for sample, risk in rows.risks(source, times)
        for record in (
            _groups(sample, risk, n_groups, level) if n_groups else _curve(sample, risk, level)
        )
    ]
    return as_table(records, rows.n_causes, rows.note)


def quantile_groups(risk: np.ndarray, n_groups: int, mass: np.ndarray) -> dict[str, np.ndarray]:
    """Flag the rows of each group of equal `mass`, lowest risk first, under labels like "0-10%".

    Equal risks share a group, so that the order of the rows never matters.
    """
    ranks = np.unique(risk, return_inverse=True)[1]
    totals = np.bincount(ranks, mass)
    codes = ((2 * totals.cumsum() - totals) * n_groups // (2 * totals.sum()))[ranks]
    return {
        f"{100 * code / n_groups:.3g}-{100 * (code + 1) / n_groups:.3g}%": codes == code
        for code in np.unique(codes[mass > 0])
    }


def _groups(sample: Sample, risk: np.ndarray, n_groups: int, level: float) -> Iterator[Record]:
    for label, rows in quantile_groups(risk, n_groups, sample.mass).items():
        group = sample.within(rows)
        predicted = np.average(risk, weights=group.population if group.is_known else group.mass)
        observed = min(group.observed.value, 1), *observed_interval(group, level)
        yield {"risk_group": label} | _record(predicted, observed, *group.counts)


def _curve(sample: Sample, risk: np.ndarray, level: float) -> Iterator[Record]:
    low, high = np.quantile(risk[sample.mass > 0], [_TAIL, 1 - _TAIL])
    edges = np.linspace(low, high, 1 + (_CURVE_POINTS if high - low > 1e-9 else 1))
    middles, bins = (edges[:-1] + edges[1:]) / 2, np.searchsorted(edges[1:-1], risk, "right")
    band = np.full((len(middles), 3), np.nan)
    if sample.support:
        curve = CalibrationCurve(sample, risk, bends=True)
        basis = curve.basis(middles)
        by_unit = [np.bincount(sample.study.units, curve.influence(d)) for d in np.eye(len(basis))]
        errors = np.sqrt(np.sum(basis * (np.inner(by_unit, by_unit) @ basis), axis=0).clip(0))
        distances = np.outer(errors * reach(sample, level), [0, -1, 1])
        distances[:, 0] = 0
        band = inverse_cloglog((curve.coefficients @ basis)[:, None] + distances)
    for i, middle in enumerate(middles):
        yield _record(middle, tuple(band[i]), *sample.count(bins == i))


def _record(predicted: float, observed: tuple[float, ...], n: int, *counts: float) -> Record:
    names = "n", "predicted", "observed", "lower", "upper", "events", "at_risk", "excluded"
    return dict(zip(names, (n, predicted, *observed, *counts), strict=True))
