"""Which columns of any `X` predict leaving or joining a study, and may be trusted to."""

import warnings
from collections.abc import Collection, Hashable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import ndtri

from pycox_dha._data.checks import listed, warn
from pycox_dha._data.outcome import Outcome
from pycox_dha._data.subjects import SAME_ORDER, rank_correlation
from pycox_dha._scoring._baseline import (
    adding_up_to,
    behind,
    ends_follow_up,
    expected_events,
    leaks,
)
from pycox_dha._scoring._columns import MOST_VALUES, features, raw_columns, read, standard
from pycox_dha._scoring._hosts import Rows
from pycox_dha._scoring._predictions import Predictions

_FALSE_ALARMS = 0.01  # the chance that a table of noise is taken to predict anything
_MOST_COLUMNS = 32  # that a censoring model gets
_PROBED_ROWS = 5000  # in which to judge a column
_MATTERS = 0.03  # the product of a column's log hazard ratios, for events and for censoring


class _Probed(NamedTuple):
    """A column in the probed rows: what `read` and `features` make of it."""

    name: Hashable
    values: np.ndarray
    are_levels: bool
    features: list[np.ndarray]


class Predictors:
    """The columns of `X` that were known at the start, for the rows of an outcome.

    They are those that a model reads or the user names, unless they plainly give the outcome away,
    and those that end the follow-up as a date of enrolment does.

    Parameters
    ----------
    X
        Any covariates, or None. Dates are read as numbers. Text with no common level is not read.
    rows : shape (n,)
        The positions in `X` of the rows of `outcome`.
    after : shape (n,), or None
        The time already survived, which is one more column.
    named
        The columns that are said to be known at the start. None stands for all.
    sources
        Predictions for all rows of `X`, whose columns count as `named`.
    only
        Whether to use just the `named` columns.

    Attributes
    ----------
    left_out
        The columns that predicted some process, but were not trusted, as the keys.
    """

    def __init__(
        self,
        X: Rows,
        rows: np.ndarray,
        outcome: Outcome,
        after: np.ndarray | None,
        named: Collection[Hashable] | None,
        sources: Sequence[Predictions] = (),
        only: bool = False,
    ) -> None:
        self._X, self._rows, self._after = X, rows, after
        self._named, self._sources, self._only = named, sources, only
        self._probe = np.sort(np.random.default_rng(0).permutation(len(rows))[:_PROBED_ROWS])
        self._outcome = outcome.take(self._probe)
        self._parsed: dict[int, tuple[np.ndarray, bool]] = {}
        self._leaking: dict[int, bool] = {}
        self.left_out: dict[Hashable, None] = {}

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
            i: [strength(x) for z in map(standard, features(*column)) for x in (z, np.abs(z))]
            for i, _, column in self._columns()
        }
        n_tests = max(sum(map(len, tests.values())), 1)
        best = {i: max(values, default=0) for i, values in tests.items()}
        needed, useful = -ndtri(_FALSE_ALARMS / 2 / n_tests), np.sqrt(2 * np.log(n_tests))
        if max(best.values(), default=0) < needed:
            return {}
        ranked = sorted((i for i in best if best[i] > useful), key=best.__getitem__, reverse=True)
        ranked = ranked[: 2 * _MOST_COLUMNS]
        trusted = self._trusted(ranked)
        others = [i for i in ranked if i not in trusted and best[i] > needed]
        self._leave_out(others, trusted, process)
        if not trusted or best[trusted[0]] < needed:
            return {}
        chosen = self._columns(trusted[:_MOST_COLUMNS])
        return {name: np.column_stack(features(*column)) for _, name, column in chosen}

    def leaks(self, read: Collection[Hashable] | None = None) -> list[Hashable]:
        """Name the columns that plainly give the outcome away, to a model that is to `read` them.

        Such a model may know the time of entry. None stands for all columns.
        """
        among = [i for i, c in self._probed.items() if i >= 0 and (read is None or c.name in read)]
        among = [i for i in among if not self._is_entry(i)]
        sums = self._adding_up([i for i in among if not self._leaks(i)])
        return [self._probed[i].name for i in among if self._leaks(i) or i in sums]

    def _trusted(self, columns: list[int]) -> list[int]:
        """Return those of `columns` that were known at the start, in their order."""
        columns = [i for i in columns if not self._leaks(i)]
        columns = [i for i in columns if i in self._vouched or self._is_enrolment(i)]
        sums = self._adding_up(columns)
        return [i for i in columns if i not in sums or self._is_enrolment(i)]

    def _leave_out(self, columns: list[int], trusted: list[int], process: Outcome) -> None:
        """Record `columns`, and warn of those that may be known at the start and would matter."""
        columns = [i for i in columns if self._probed[i].name not in self.left_out]
        self.left_out |= dict.fromkeys(self._probed[i].name for i in columns)
        if not (columns := [i for i in columns if not self._leaks(i)]):
            return
        sums = self._adding_up([i for i in self._probed if not self._leaks(i)])
        both = self._outcome, process.take(self._probe)
        unclear = [
            self._probed[i].name
            for i in columns
            if i not in sums and np.prod([self._effect(i, trusted, o) for o in both]) > _MATTERS
        ]
        if unclear:
            names = [self._probed[i].name for i in trusted if i >= 0]
            warn(
                f"The censoring weights leave out {listed(unclear)}, which predict both censoring "
                "and events, since no model is seen to read them and they may have been recorded "
                "after the start. Drop those that were from X. To use any that was known at the "
                f"start, add it to `censoring={names!r}`.",
                UserWarning,
            )

    @cached_property
    def _vouched(self) -> set[int]:
        """The columns that the user says were known at the start, by name or by using them."""
        named = {i for i, c in self._probed.items() if self._named is None or c.name in self._named}
        found, outcome = named | {-1}, self._outcome
        parts = [(i, standard(x)) for i, c in self._probed.items() for x in c.features]
        if not self._sources or not (parts := parts[: 4 * MOST_VALUES]):
            return found
        x = np.column_stack([shape for _, z in parts for shape in (z, z**2)])
        for source in self._sources:
            breaks = None if source.table is None else source.table.breaks
            time = np.median(outcome.durations[outcome.events > 0], keepdims=True)
            time = time if breaks is None else time.clip(breaks[min(1, len(breaks) - 1)])
            with warnings.catch_warnings(action="ignore"):  # Scoring gives them.
                free = source.take(self._rows[self._probe]).at(time)[:, 0].astype(float)
            found |= {parts[j // 2][0] for risk in 1 - free for j in behind(risk, x, outcome)}
        return found

    def _is_enrolment(self, i: int) -> bool:
        """Tell whether a column fixes when follow-up ends, and does not merely record it."""
        (_, x, are_levels, _), outcome = self._probed[i], self._outcome
        time_axes, is_event = [outcome.durations], outcome.events > 0
        if outcome.entry is not None:
            time_axes.append(outcome.durations - outcome.entry)
        for times in time_axes:
            if np.any((x != 0) & (x != 1) & ~np.isnan(x)) and ends_follow_up(x, times, is_event):
                return True
            # A flag, or what grows with the follow-up as the time since enrolment does, may come
            # from a later endpoint. It differs from one only in saying nothing of the events.
            longest = pd.Series(times).groupby(x).transform("max").to_numpy()
            orders = [-longest] if are_levels else [-x, x]
            if any(ends_follow_up(order, times, is_event) for order in orders):
                return not self._effect(i, self._vouched - {i}, outcome, 2)
        return False

    def _effect(self, i: int, given: Collection[int], process: Outcome, least: float = 3) -> float:
        """Return a column's log hazard ratio for a deviation, beyond the `given` columns.

        It is one Newton step from 0, and is 0 unless it has so many standard errors at `least`.
        """
        expected, events = expected_events(process), process.events > 0
        root = np.sqrt(expected * process.weights_or_one)[:, None]
        known = [standard(x) for j in given if j in self._probed for x in self._probed[j].features]
        z = np.column_stack([np.ones(len(root)), *known, *map(np.square, known)])
        x = np.column_stack([standard(x) for x in self._probed[i].features])
        x -= z @ np.linalg.lstsq(z * root, x * root)[0]
        weights = process.weights_or_one
        scores, information = (weights * (events - expected)) @ x, (weights * expected) @ x**2
        is_clear = scores**2 > least**2 * (weights**2 * expected) @ x**2 + 1e-12
        return float(np.max(is_clear * abs(scores) * x.std(axis=0) / information.clip(1e-300)))

    def _leaks(self, i: int) -> bool:
        if i not in self._leaking:
            found = self._probed[i].features
            self._leaking[i] = any(leaks(x, self._outcome, *self._expected) for x in found)
        return self._leaking[i] or self._is_entry(i)

    def _is_entry(self, i: int) -> bool:
        entry, found = self._outcome.entry, self._probed[i].features
        return entry is not None and any(rank_correlation(x, entry) > SAME_ORDER for x in found)

    def _adding_up(self, columns: list[int]) -> set[int]:
        is_event, columns = self._outcome.events > 0, columns[:MOST_VALUES]
        found = {i: x[is_event] for i in columns for x in self._probed[i].features[:1]}
        return adding_up_to(self._outcome.durations[is_event], found)

    @cached_property
    def _expected(self) -> tuple[np.ndarray, np.ndarray]:
        outcome = self._outcome
        exits = Outcome(outcome.durations, outcome.events == 0, outcome.entry)
        return expected_events(outcome), expected_events(exits)

    @cached_property
    def _probed(self) -> dict[int, _Probed]:
        rows = self._probe
        return {
            i: _Probed(name, values[rows], levels, [x[rows] for x in features(values, levels)])
            for i, name, (values, levels) in self._columns()
        }

    def _columns(
        self, wanted: Collection[int] | None = None
    ) -> Iterator[tuple[int, Hashable, tuple[np.ndarray, bool]]]:
        """Yield positions, names and values. The time already survived is at -1."""
        for i, (name, column) in enumerate(raw_columns(self._X)):
            is_allowed = not self._only or name in (self._named or ())
            if is_allowed and (wanted is None or i in wanted):
                is_part = len(column) > len(self._rows)
                values = self._parsed.get(i) or read(column.iloc[self._rows] if is_part else column)
                if column.dtype.kind == "O":  # which is slow to read
                    self._parsed[i] = values
                yield i, name, values
        if self._after is not None and (wanted is None or -1 in wanted):
            yield -1, "conditional_after", (self._after, False)
