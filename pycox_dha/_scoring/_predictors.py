"""Which columns of any `X` predict leaving or joining a study, and which give its outcome away."""

from collections.abc import Hashable, Iterator

import numpy as np
import pandas as pd
from scipy.sparse import issparse
from scipy.special import ndtri
from scipy.stats import rankdata

from pycox_dha._data.checks import NUMBER_KINDS, as_numbers, as_pandas
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets
from pycox_dha._scoring._hosts import Rows

_FALSE_ALARMS = 0.01  # the chance that a table of noise is taken to predict anything
_MOST_COLUMNS = 32  # that a censoring model gets
_MOST_VALUES = 256  # taken from an image, a sequence or a sparse row
_MOST_LEVELS, _LEAST_LEVEL_ROWS = 50, 10
_PROBED_ROWS = 5000  # in which to look for a leak
_SAME_ORDER = 0.9  # the rank correlation from which a column is taken for a time
_IMPOSSIBLE = 10  # expected exits, of which a value known at entry would not see none


class Predictors:
    """The columns of `X`, for the rows of an outcome, less those that give that outcome away.

    Parameters
    ----------
    X
        Any covariates, or None. Dates are read as numbers. Text with no common level is not read.
    rows : shape (n,)
        The positions in `X` of the rows of `outcome`.
    after : shape (n,), optional
        The time already survived, which is one more column.
    """

    def __init__(
        self, X: Rows, rows: np.ndarray, outcome: Outcome, after: np.ndarray | None = None
    ) -> None:
        self._X, self._rows, self._outcome, self._after = X, rows, outcome, after

    def of(self, process: Outcome, units: np.ndarray) -> dict[Hashable, np.ndarray]:
        """Return the features, each (n, k), of the columns that predict the events of `process`.

        A feature x and its size |x| each get a score test, ``sum(x * (events - expected))`` over
        its standard error. There are none unless the best passes Bonferroni's bound.
        """
        weights = process.weights_or_one
        expected = weights * expected_events(process)
        residuals, variances = weights * process.events - expected, weights * expected
        clustered = units.max() + 1 < len(units)

        def strength(x: np.ndarray) -> float:
            x = x - x @ expected / expected.sum()
            scores = np.bincount(units, x * residuals) if clustered else x * residuals
            return abs(scores.sum()) / np.sqrt(max(scores @ scores, x**2 @ variances, 1e-300))

        tests = {
            i: [strength(x) for z in map(_standard, features) for x in (z, np.abs(z))]
            for i, (_, features) in enumerate(self._columns())
        }
        n_tests = max(sum(map(len, tests.values())), 1)
        best = {i: max(values, default=0) for i, values in tests.items()}
        needed, useful = -ndtri(_FALSE_ALARMS / 2 / n_tests), np.sqrt(2 * np.log(n_tests))
        if max(best.values(), default=0) < needed:
            return {}
        ranked = sorted((i for i in best if best[i] > useful), key=best.__getitem__, reverse=True)
        found = self._safe(set(ranked[: 2 * _MOST_COLUMNS]))
        kept = [i for i in ranked if i in found][:_MOST_COLUMNS]
        if not kept or best[kept[0]] < needed:
            return {}
        return {found[i][0]: np.column_stack(found[i][1]) for i in sorted(kept)}

    def leaks(self) -> list[Hashable]:
        """Name every column that gives the outcome away."""
        names = [name for name, _ in self._columns()]
        safe = self._safe(set(range(len(names))))
        return [name for i, name in enumerate(names) if i not in safe]

    def _safe(self, wanted: set[int]) -> dict[int, tuple[Hashable, list[np.ndarray]]]:
        """Return the name and features of the `wanted` columns that do not leak, by position."""
        probe = np.random.default_rng(0).permutation(len(self._outcome))[:_PROBED_ROWS]
        outcome = self._outcome.take(probe)
        is_event = outcome.events > 0
        exits = Outcome(outcome.durations, ~is_event, outcome.entry)
        expected = expected_events(outcome), expected_events(exits)
        found: dict[int, tuple[Hashable, list[np.ndarray]]] = {}
        numbers: dict[int, np.ndarray] = {}
        for i, (name, features) in enumerate(self._columns()):
            if i in wanted and any(_leaks(x[probe], outcome, *expected) for x in features):
                continue
            if i in wanted:
                found[i] = name, features
            if features and (i in wanted or len(numbers) < _MOST_VALUES):
                numbers[i] = features[0][probe][is_event]
        for i in _adding_up_to(outcome.durations[is_event], numbers):
            found.pop(i, None)
        return found

    def _columns(self) -> Iterator[tuple[Hashable, list[np.ndarray]]]:
        for name, column in _raw_columns(self._X):
            yield (
                name,
                _features(column.iloc[self._rows] if len(column) > len(self._rows) else column),
            )
        if self._after is not None:
            yield "conditional_after", _features(pd.Series(self._after))


def _raw_columns(X: Rows) -> Iterator[tuple[Hashable, pd.Series]]:
    if isinstance(X, tuple):
        for i, part in enumerate(X):
            yield from (((i, name), column) for name, column in _raw_columns(part))
    elif issparse(X):
        X = X.tocsc()
        for i in np.argsort(-np.diff(X.indptr), kind="stable")[:_MOST_VALUES]:
            yield int(i), pd.Series(X[:, [i]].toarray()[:, 0])
    elif X is not None:
        X = as_numbers(X, "X") if hasattr(X, "detach") else as_pandas(X)
        if np.ndim(X) > 2:  # Neighbouring values of an image or a sequence are added up.
            flat = np.reshape(X, (len(X), -1))
            firsts = np.arange(0, flat.shape[1], -(-flat.shape[1] // _MOST_VALUES))
            X = np.add.reduceat(flat, firsts, axis=1, dtype=np.float32)
        yield from pd.DataFrame(X).items()


def _features(column: pd.Series) -> list[np.ndarray]:
    """Return a number and a flag for its gaps, or a flag for each common level, if they vary."""
    kind = pd.api.types.infer_dtype(column)
    if kind in ("date", "datetime", "datetime64"):
        column = pd.to_datetime(column, utc=True, errors="coerce") - pd.Timestamp(0, tz="UTC")
    if column.dtype.kind == "m":
        column, kind = column / pd.Timedelta(days=1), "floating"
    if kind in NUMBER_KINDS:
        values = as_numbers(column, "X").astype(float)
        features, gaps = [values], ~np.isfinite(values)
        if gaps.any():
            features = [np.where(gaps, 0 if gaps.all() else np.median(values[~gaps]), values)]
            features.append(gaps * 1.0)
    else:
        codes = pd.factorize(column.astype(str), sort=True)[0]
        counts = np.bincount(codes)
        common = np.argsort(-counts, kind="stable")[:_MOST_LEVELS]
        features = [(codes == code) * 1.0 for code in common if counts[code] >= _LEAST_LEVEL_ROWS]
    return [x for x in features if x.min() < x.max()]


def _standard(x: np.ndarray) -> np.ndarray:
    """Centre and scale by the bulk of the values, so that a wild one hides nothing."""
    low, high = np.quantile(x[:: 1 + len(x) // _PROBED_ROWS], [0.02, 0.98])
    x = x.clip(low, high) if low < high else x
    return (x - x.mean()) / np.ptp(x)


def expected_events(outcome: Outcome) -> np.ndarray:
    """Return each row's Nelson-Aalen hazard over its time at risk, shape (n,)."""
    sets, weights = RiskSets(outcome), outcome.weights_or_one
    return sets.while_at_risk(sets.events(weights) / sets.at_risk(weights).clip(1e-300))


def _leaks(x: np.ndarray, outcome: Outcome, events: np.ndarray, censorings: np.ndarray) -> bool:
    """Tell whether `x` says more of the outcome than anything that is known at the start can.

    `events` and `censorings` are how many of each the cohort's hazards expect of each row.
    """
    is_event, times = outcome.events > 0, outcome.durations
    if is_event.all() or not is_event.any():
        return False
    # A year of enrolment fixes the times of censoring, but nothing fixes those of events.
    if _correlation(x[is_event], times[is_event]) > _SAME_ORDER:
        return True
    if outcome.entry is not None and _correlation(x, outcome.entry) > _SAME_ORDER:
        return True
    if x[is_event].max() < x[~is_event].min() or x[is_event].min() > x[~is_event].max():
        return True
    # The time of another endpoint ends with the follow-up, and with some of the events.
    shares = np.unique(times[is_event], return_counts=True)[1] / is_event.sum()
    same = x == times
    if same[~is_event].mean() > 0.5 and same[is_event].mean() > 0.01 + 5 * shares @ shares:
        return True
    values = np.unique(x, return_inverse=True)[1]

    def rules_out(seen: np.ndarray, expected: np.ndarray) -> bool:
        never = np.bincount(values, seen) == 0
        return bool((np.bincount(values, expected)[never] > _IMPOSSIBLE).any())

    # A status or a cause of death has a value that no event has, or a flag that only events have.
    return rules_out(is_event, events) or (values.max() == 1 and rules_out(~is_event, censorings))


def _correlation(a: np.ndarray, b: np.ndarray) -> float:
    if a.min() == a.max() or b.min() == b.max():
        return 0.0
    return abs(np.corrcoef(rankdata(a), rankdata(b))[0, 1])


def _adding_up_to(times: np.ndarray, columns: dict[int, np.ndarray]) -> list[int]:
    """Return the columns of which `times` is a linear function, such as a first and a last date."""
    columns = {i: x for i, x in columns.items() if x.min() < x.max()}
    if not columns or len(times) < 2 * len(columns) + 10 or not np.ptp(times):
        return []
    z = np.column_stack([*columns.values(), times])
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    slopes = np.linalg.lstsq(z[:, :-1], z[:, -1])[0]
    if np.var(z[:, -1] - z[:, :-1] @ slopes) > 0.02:
        return []
    return [i for i, slope in zip(columns, slopes, strict=True) if abs(slope) > 0.1]
