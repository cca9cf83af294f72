"""Mean predictions with one column set to the same value for everyone."""

from collections.abc import Hashable, Iterator, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._curves.errors import Error, normal_quantile, share_interval
from pycox_dha._data.checks import as_numbers, as_times, as_vector, check_aligned, check_level
from pycox_dha._scoring._hosts import Model, Rows, comes_from
from pycox_dha.inspection._table import Table, as_list

_MOST_VALUES, _DEFAULT_TIMES = 20, 40
_AREA_TIMES, _AREA_ERROR_TIMES = 200, 24
_CHUNK_VALUES = 2**22
_ROUNDING, _UNKNOWN = 1e-7, 8.0  # errors of a log that count as none, and as no estimate at all
_INSTANT = 1e-5  # of a time, over which a model with a hazard is read
_WINDOW = 0.05  # of all the risk, to each side of a time, over which other models are read


class _Scenario:
    """Some rows with one value throughout a column."""

    def __init__(self, table: Table, column: Hashable, value: object, rows: slice) -> None:
        self._table, self._source = table, table.predictions(table.with_value(column, value, rows))
        self._query = self._source.query_with_errors()

    def incidences(self, times: np.ndarray) -> np.ndarray:
        """Return shape (causes, T, n)."""
        if self._query is not None and self._query.source.n_causes == 1:
            return 1 - self._query.survival(times).T[None]  # which has read the rows already
        return 1 - self._source.at(times).astype(float, copy=False)

    def mean_risk(self, times: np.ndarray, shares: np.ndarray) -> tuple[np.ndarray, Error]:
        """Return the sum of the rows' risks times their `shares`, shape (T,), and its error."""
        risk = self._table.risk(self.incidences(times))
        return risk @ shares, self.error(times, (1 - risk) * shares, False)

    def hazard(self, opens: np.ndarray, closes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the hazard that falls within each window, and the survival there: each (T, n)."""
        early, late = np.split(self.incidences(np.append(opens, closes)), 2, axis=1)
        before, after = ((1 - own.sum(axis=0)).clip(1e-12) for own in (early, late))
        model, survival = self._source.model, np.sqrt(before * after) * (after > 1e-8)
        if _has_hazard(model):
            rate = model.predict_hazard(
                self._source.X, (opens + closes) / 2, cause=self._table.cause
            )
            return as_numbers(rate, "The hazard").T * (closes - opens)[:, None], survival
        share = self._table.risk(late - early) / (before - after).clip(1e-300)
        return np.log(before / after).clip(0) * share.clip(0, 1), survival

    def error(self, times: np.ndarray, weights: np.ndarray, specific: bool) -> Error:
        """Return `Query.error_of_sum`, which is NaN if the model has no intervals."""
        if self._query is None:
            return Error({"unknown": np.full((len(times), 1), np.nan)})
        return self._query.error_of_sum(times, weights, self._table.cause, specific)


def partial_effect(
    model: Model,
    X: Rows,
    column: Hashable,
    values: Sequence[object] | None = None,
    *,
    times: ArrayLike | None = None,
    cause: int | None = None,
    level: float = 0.95,
    sample_weight: ArrayLike | None = None,
) -> pd.DataFrame:
    """Return the mean risk of the rows of `X`, with a `column` set to each of some `values`.

    That is ``mean_i risk(t | x_i with the column = value)``. For a treatment, one minus it is the
    standardised survival curve.

    Parameters
    ----------
    model
        A fitted model of this package or of its hosts, also inside a pipeline or a search.
    X : n rows
        The table or matrix of the rows to average over.
    column
        The column's name, or its position in a matrix.
    values : optional
        The values to try. The default is the column's levels in `X`, up to the 20 commonest, or its
        numbers: all if there are at most 20, and else 20 that span its middle 95%.
    times : optional
        The horizons. The default divides the model's follow-up into 40 equal parts.
    cause : optional
        One of the competing causes, counted from 1. The default is any event.
    level
        The confidence of the intervals, which are for the mean over these very rows.
    sample_weight : shape (n,), optional
        The rows' weights in the mean.

    Returns
    -------
    DataFrame
        A row for each value and time, with the columns ``value``, ``time``, ``risk``, ``lower`` and
        ``upper``. The limits are NaN for a model that has no intervals.
    """
    check_level(level)
    table = Table(model, X, cause)
    table.check(column)
    chosen = _usual_values(table, column) if values is None else as_list(values)
    if not chosen:
        raise ValueError(f"There are no values of {column!r} to try. Give some as `values`.")
    table.check_values(column, chosen)
    times, shares, parts = _times(table, times), _shares(table, X, sample_weight), []
    with table.quietly(times.max()):
        for value in chosen:
            risk, error = np.zeros(len(times)), Error()
            for rows in _chunks(table, len(times)):
                own = _Scenario(table, column, value, rows).mean_risk(times, shares[rows])
                risk, error = risk + own[0], error + own[1]
            parts.append(np.array(share_interval(risk, error.deviation(), level)))
    labels = pd.Series(chosen, dtype=None if table.levels(column) is None else object)
    result = pd.DataFrame(np.hstack(parts).T, columns=["risk", "lower", "upper"])
    result.insert(0, "value", labels.repeat(len(times)).reset_index(drop=True))
    result.insert(1, "time", np.tile(times, len(chosen)))
    result.attrs = {"column": column, "cause": cause, "level": level}
    return result


def contrast(
    model: Model,
    X: Rows,
    column: Hashable,
    first: object,
    second: object,
    *,
    times: ArrayLike | None = None,
    cause: int | None = None,
    level: float = 0.95,
    sample_weight: ArrayLike | None = None,
) -> pd.DataFrame:
    """Compare everyone at the `second` value of a `column` with everyone at the `first`.

    With ``F`` the mean risk of `partial_effect`, the measures at time ``t`` are:

    - ``risk_difference``: ``F_second(t) - F_first(t)``.
    - ``hazard_ratio``: ``sum_i w_i h_i,second(t) / sum_i w_i h_i,first(t)``. Both sides have the
      same people, each weighted by ``w_i = sqrt(S_i,first(t) S_i,second(t))``, their chance of
      being at risk. For a Cox model that is ``exp(coef)``. A model with step curves is read over
      the tenth of its risk that lies around ``t``.
    - ``restricted_mean_difference``: the event-free time that is gained up to ``t``, which is minus
      the area under the risk difference.

    Parameters
    ----------
    model
        A fitted model of this package or of its hosts, also inside a pipeline or a search.
    X : n rows
        The table or matrix of the rows to average over.
    column
        The column's name, or its position in a matrix.
    first
        The value to compare with, such as no treatment.
    second
        The value of interest, such as the treatment.
    times : optional
        The horizons. The default divides the model's follow-up into 40 equal parts.
    cause : optional
        One of the competing causes, whose own risk and hazard are then compared. The default is any
        event.
    level
        The confidence of the intervals, which are for the mean over these very rows.
    sample_weight : shape (n,), optional
        The rows' weights in the mean.

    Returns
    -------
    DataFrame
        A row for each measure and time, with the columns ``measure``, ``time``, ``value``,
        ``lower`` and ``upper``. The limits are NaN for a model that has no intervals.
    """
    check_level(level)
    table = Table(model, X, cause)
    table.check(column)
    table.check_values(column, [first, second])
    times = _times(table, None)[1:] if times is None else as_times(times)
    shares = _shares(table, X, sample_weight)
    own = table.own_times if len(table.own_times) else times
    steps = np.quantile(own, np.linspace(0, 1, _AREA_TIMES), method="inverted_cdf")
    edges = np.unique(np.r_[times, steps, np.linspace(0, times.max(), _AREA_TIMES)])

    def scenarios(width: int) -> Iterator[tuple[list[_Scenario], np.ndarray]]:
        for rows in _chunks(table, width):
            yield [_Scenario(table, column, v, rows) for v in (first, second)], shares[rows]

    with table.quietly(times.max()):
        middles, areas = _midpoint_rule(edges, times)
        curves = np.zeros((2, len(middles)))
        for pair, part in scenarios(len(middles)):
            curves += [table.risk(side.incidences(middles)) @ part for side in pair]
        if _has_hazard(table.source.model):
            closes = np.maximum(times, _INSTANT * own.max())
            opens = closes * (1 - _INSTANT)
        else:
            opens, closes = _windows(middles, curves.mean(axis=0), times)

        rough = np.union1d(times, times.max() * np.linspace(0, 1, _AREA_ERROR_TIMES) ** 2)
        nodes, rough_areas = _midpoint_rule(rough, times)
        nodes, n, eye = np.append(times, nodes), len(times), np.eye(len(times))
        risks, risk_errors = np.zeros((2, len(nodes))), [Error(), Error()]
        hazards, hazard_errors = np.zeros((2, n)), [Error(), Error()]
        for pair, part in scenarios(len(nodes) + 2 * n):
            gains, survivals = zip(*(side.hazard(opens, closes) for side in pair), strict=True)
            weights = np.sqrt(survivals[0] * survivals[1])
            for k, side in enumerate(pair):
                risk, error = side.mean_risk(nodes, part)
                risks[k], risk_errors[k] = risks[k] + risk, risk_errors[k] + error
                hazards[k] += (gains[k] * weights) @ part
                error = side.error(np.append(opens, closes), np.tile(weights * part, (2, 1)), True)
                hazard_errors[k] += error.combined(np.c_[-eye, eye])

    now, so_far = np.eye(n, len(nodes)), np.c_[0 * eye, rough_areas] / times.clip(1e-300)[:, None]
    lost = curves @ areas.T / times.clip(1e-300)  # the share of the time
    measures = {
        "risk_difference": _difference(risks[:, :n], [e.combined(now) for e in risk_errors], level),
        "hazard_ratio": _ratio(hazards, hazard_errors, level),
        "restricted_mean_difference": times
        * _difference(lost[::-1], [e.combined(so_far) for e in risk_errors[::-1]], level),
    }
    result = pd.DataFrame(np.hstack([*measures.values()]).T, columns=["value", "lower", "upper"])
    result.insert(0, "measure", np.repeat([*measures], n))
    result.insert(1, "time", np.tile(times, len(measures)))
    result.attrs = {"column": column, "values": (first, second), "cause": cause, "level": level}
    return result


def _difference(shares: np.ndarray, errors: list[Error], level: float) -> np.ndarray:
    """Return the second of two `shares` less the first, with limits, shape (3, T).

    Each limit joins the two shares' own distances to theirs, ``a`` and ``b``, as
    ``sqrt(a**2 + b**2 - 2 r a b)`` for the correlation ``r`` (Zou and Donner's method of variance
    recovery). That holds near a share of 0, where a standard error says nothing.
    """
    first, second = (error.deviation() for error in errors)
    apart = (errors[1] - errors[0]).deviation()
    correlation = ((first**2 + second**2 - apart**2) / (2 * first * second + 1e-300)).clip(-1, 1)
    old, new = share_interval(shares[0], first, level), share_interval(shares[1], second, level)
    a = np.array([new.estimate - new.lower, new.upper - new.estimate])
    b = np.array([old.upper - old.estimate, old.estimate - old.lower])
    reach = np.sqrt((a**2 + b**2 - 2 * correlation * a * b).clip(0)) * [[-1], [1]]
    # A model that cannot tell the two apart has not found them equal.
    is_free = apart > _ROUNDING * (first + second)
    value = shares[1] - shares[0]
    return np.vstack([value, np.where(is_free, value + reach, np.nan).clip(-1, 1)])


def _ratio(hazards: np.ndarray, errors: list[Error], level: float) -> np.ndarray:
    """Return the second of two `hazards` over the first, with limits, shape (3, T)."""
    hazards = np.where((hazards > 0).all(axis=0), hazards, np.nan)
    first, second = (e.combined(np.diag(1 / h)) for e, h in zip(errors, hazards, strict=True))
    value, deviation = hazards[1] / hazards[0], (second - first).deviation()
    factor = np.exp(normal_quantile(level) * deviation.clip(max=_UNKNOWN))
    limits = np.where(deviation > _ROUNDING, [value / factor, value * factor], np.nan)
    return np.where(deviation > _UNKNOWN, np.c_[[np.nan, 0, np.inf]], np.vstack([value, limits]))


def _has_hazard(model: Model) -> bool:
    return comes_from(model, "pycox_dha") and hasattr(model, "predict_density")


def _midpoint_rule(edges: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the middles between `edges`, and their weights in the area up to each of `ends`."""
    edges = edges if len(edges) > 1 else np.append(edges, edges)
    return (edges[1:] + edges[:-1]) / 2, np.diff(edges) * (edges[1:] <= ends[:, None])


def _windows(
    grid: np.ndarray, risk: np.ndarray, times: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return times around each of `times`, between which the mean `risk` on a `grid` rises."""
    risk, reach = np.maximum.accumulate(risk), _WINDOW * risk.max()
    now = np.interp(times, grid, risk)
    first, last = np.searchsorted(risk, now - reach, "right"), np.searchsorted(risk, now + reach)
    return np.append(0, grid)[first], grid[last.clip(max=len(grid) - 1)]


def _usual_values(table: Table, column: Hashable) -> list[object]:
    values, levels = table.frame[column].dropna(), table.levels(column)
    if levels is not None:
        commonest = values.value_counts().loc[lambda counts: counts > 0].nlargest(_MOST_VALUES)
        return [own for own in levels if own in commonest.index and table.knows(column, own)]
    ordered = values.infer_objects().sort_values()
    ordered = ordered.astype("timedelta64[ns]") if ordered.dtype.kind == "m" else ordered
    if ordered.nunique() > _MOST_VALUES:
        # Half by rank and half by size, so that a skewed column is traced all along.
        ranks = np.linspace(0.025, 0.975, _MOST_VALUES // 2 + 1) * (len(ordered) - 1)
        low, high = ordered.iloc[ranks[[0, -1]].astype(int)]
        even = ordered.searchsorted(low + (high - low) * np.linspace(0, 1, _MOST_VALUES // 2 + 1))
        ordered = ordered.iloc[np.union1d(ranks.astype(int), even[1:-1])]
        if ordered.dtype.kind == "f" and high > low and (ordered % 1).any():
            ordered = ordered.round(int(2 - np.log10(high - low) + 0.5)) + 0.0
    return ordered.drop_duplicates().tolist()


def _times(table: Table, times: ArrayLike | None) -> np.ndarray:
    if times is not None:
        return as_times(times)
    if not len(own := table.own_times):
        raise ValueError("The model does not say how long its follow-up is. Give `times`.")
    return np.linspace(0, own.max(), _DEFAULT_TIMES + 1)


def _shares(table: Table, X: Rows, sample_weight: ArrayLike | None) -> np.ndarray:
    check_aligned(X, sample_weight)
    n = len(table.frame)
    weights = np.ones(n) if sample_weight is None else as_vector(sample_weight, "sample_weight")
    if len(weights) != n or not weights.any():
        raise ValueError(f"sample_weight needs a value for each of the {n} rows, not all 0.")
    return weights / weights.sum()


def _chunks(table: Table, n_times: int) -> Iterator[slice]:
    size = 1 + _CHUNK_VALUES // n_times
    return (slice(start, start + size) for start in range(0, len(table.frame), size))
