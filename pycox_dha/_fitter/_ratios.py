"""Hazard ratios in the user's own columns and levels.

Each is a comparison of two made-up rows that differ in one raw column. With ``c`` the difference
of their covariates, its log is ``c' b`` with variance ``c' V c``, whatever the formula's coding.
"""

import itertools
import math
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from pycox_dha._data.checks import check_level, listed
from pycox_dha._fitter._census import cell_columns, without_rows
from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._sample import Columns, as_columns

Unit = float | str | tuple[float, str]
Values = dict[Hashable, Any]  # the columns in which a made-up row departs from the typical one
_MOST_CROSSED = 32  # combinations of the partners, past which they are varied one at a time


class Choices(NamedTuple):
    """The arguments of `hazard_ratio_table` that are keyed by column."""

    labels: Mapping[Hashable, str] | None = None
    value_labels: Mapping[Hashable, Mapping[Any, str]] | None = None
    units: Mapping[Hashable, Unit] | None = None
    values: Mapping[Hashable, Sequence[Any]] | None = None
    reference: Mapping[Hashable, Any] | None = None


@dataclass
class _Shown:
    """How the table shows one column: as `values` against `reference`, or else `per` a step."""

    label: str
    reference: Any
    values: list
    texts: dict[Any, str]
    unit: str
    per: float | None

    def text(self, value: Any) -> str:
        return self.texts.get(value, f"{_text(value)} {self.unit}" if self.unit else _text(value))


class _Row(NamedTuple):
    """The log ratio is `scale` times that of the row `given` with `value` and with `base`."""

    column: Hashable
    text: str
    given: Values
    value: Any
    base: Any
    scale: float = 1.0


def ratio_table(fit: Fit, columns: Columns, choices: Choices, level: float) -> pd.DataFrame:
    """Return the table that `HarmonicCoxFitter.hazard_ratio_table` describes."""
    check_level(level)
    compared, estimate = _Comparisons(fit, choices), fit.estimate
    rows = [row for column in fit.design.select(columns) for row in compared.rows(column)]
    if not rows:
        raise ValueError("The model has no covariates, so it has no hazard ratios.")
    contrasts = compared.contrasts(rows)
    # What L1 holds at zero is taken as fixed.
    variances = np.vecdot(contrasts @ np.nan_to_num(estimate.variance), contrasts)
    notes = {
        "needs values": np.array([row.value is None for row in rows]),
        "reference": np.array([row.value == row.base for row in rows]),
        "not estimable": contrasts[:, estimate.held].any(axis=1),
        "1 by the formula": ~contrasts.any(axis=1),
        "1 by the penalty": ~contrasts[:, estimate.params != 0].any(axis=1),
    }
    logs = np.where(
        notes["needs values"] | notes["not estimable"], np.nan, contrasts @ estimate.params
    )
    errors = np.sqrt(np.where(variances > 0, variances, np.nan))
    margins = errors * special.ndtri((1 + level) / 2)
    people, events = zip(*map(compared.count, rows), strict=True)
    with np.errstate(over="ignore"):
        table = pd.DataFrame(
            {
                "column": pd.Series([row.column for row in rows], dtype=object),
                "label": [compared.shown[row.column].label for row in rows],
                "value": [row.text for row in rows],
                "given": [compared.describe(row.given) for row in rows],
                "n": pd.array(people, "Int64"),
                "events": pd.array(events, "Int64"),
                "hazard_ratio": np.exp(logs),
                "lower": np.exp(logs - margins),
                "upper": np.exp(logs + margins),
                "p": 2 * special.ndtr(-abs(logs / errors)),
                "note": np.select(list(notes.values()), list(notes), ""),
            }
        )
    table.attrs = {"level": level, "n": estimate.n_subjects, "events": estimate.n_events}
    table.attrs["strata"] = [compared.labels.get(c, str(c)) for c in fit.roles.strata]
    table.attrs["penalised"] = bool(np.any(fit.settings.penalizer))
    return table


def coefficient_labels(fit: Fit) -> dict[Hashable, str]:
    """Name each coefficient by the comparison that it is. One that is none keeps its name."""
    labels = {name: str(name) for name in fit.covariates}
    if fit.design.formula is None:
        return labels
    compared = _Comparisons(fit, Choices())
    rows = [row for column in compared.shown for row in compared.rows(column)]
    for row, contrast in zip(rows, compared.contrasts(rows), strict=True):
        shown, name = compared.shown[row.column], fit.covariates[abs(contrast).argmax()]
        is_it = np.count_nonzero(contrast) == 1 and contrast.sum() == 1
        if is_it and shown.per is None and name != row.column:
            given = f", {compared.describe(row.given)}" if row.given else ""
            labels[name] = f"{shown.label}: {row.text} vs {shown.text(row.base)}{given}"
    return labels


class _Comparisons:
    """The comparisons that a table makes, given the user's choices."""

    def __init__(self, fit: Fit, choices: Choices) -> None:
        self.fit, self.design = fit, fit.design
        self.census = fit.census or without_rows(fit.design)
        self.categorical = set(fit.design.formula.levels if fit.design.formula else ())
        given: dict[str, Mapping] = {}
        for name, mapping in choices._asdict().items():
            given[name] = _as_mapping({} if mapping is None else mapping, name)
            also = fit.roles.strata if name == "labels" else ()
            if named := [column for column in given[name] if column not in also]:
                self.design.select(named)
        self.labels = {column: str(label) for column, label in given["labels"].items()}
        self.listed = given["values"]
        bases = self._coded_bases()
        self.shown = {
            column: self._show(
                column,
                bases.get(column),
                {name: mapping[column] for name, mapping in given.items() if column in mapping},
            )
            for column in self.design.uses
        }

    def rows(self, column: Hashable) -> Iterator[_Row]:
        """Yield the comparisons of one column, at each setting of those it interacts with."""
        shown, base = self.shown[column], self.shown[column].reference
        for given in self._settings(self.design.uses[column].partners):
            if shown.per is not None:
                stride = 2.0 ** math.frexp(abs(base) + 1)[1]  # not lost beside a large base
                size = _text(shown.per) if shown.per != 1 or shown.unit else "unit"
                text = f"per {size} {shown.unit}".rstrip()
                yield _Row(column, text, given, base + stride, base, shown.per / stride)
            elif not shown.values:
                yield _Row(column, "", given, None, base)
            for value in shown.values if shown.per is None else ():
                yield _Row(column, shown.text(value), given, value, base)

    def contrasts(self, rows: list[_Row]) -> np.ndarray:
        """Return the difference in the covariates that each row stands for, shape (rows, p)."""
        new = [r.given | {r.column: r.base if r.value is None else r.value} for r in rows]
        after, before = np.split(self._coded(new + [r.given | {r.column: r.base} for r in rows]), 2)
        moved = abs(after - before) > 1e-14 * abs(before)
        return moved * (after - before) * np.array([[row.scale] for row in rows])

    def count(self, row: _Row) -> tuple[int | None, int | None]:
        """Return the people and events at a row's level. A point on a curve has none of its own."""
        levels, is_slope = self.census["levels"], self.shown[row.column].per is not None
        key = cell_columns([row.column, *row.given], self.census)
        if is_slope and key in ((), (row.column,)):
            return self.fit.estimate.n_subjects, self.fit.estimate.n_events
        if key not in self.census["counts"] or is_slope == (row.column in levels):
            return None, None
        at = row.given | {row.column: row.value}
        cell = tuple(levels[c].index(at[c]) for c in key)
        people, events = self.census["counts"][key]
        return people[cell], events[cell]

    def describe(self, given: Values) -> str:
        """Say at which values of other columns a ratio holds."""
        return ", ".join(
            f"{self.shown[c].label} = {self.shown[c].text(v)}" for c, v in given.items()
        )

    def _settings(self, partners: list[Hashable]) -> list[Values]:
        bases = {c: self.shown[c].reference for c in partners}
        options = {
            c: self.shown[c].values if c in self.census["levels"] or c in self.listed else [base]
            for c, base in bases.items()
        }
        if len(options) < 2 or math.prod(map(len, options.values())) <= _MOST_CROSSED:
            return [
                dict(zip(options, v, strict=True)) for v in itertools.product(*options.values())
            ]
        return [bases, *(bases | {c: v} for c in options for v in options[c] if v != bases[c])]

    def _coded(self, rows: list[Values]) -> np.ndarray:
        typical = self.design.typical | {c: found[0] for c, found in self.census["levels"].items()}
        table: dict[Hashable, list] = {
            column: [value] * len(rows) for column, value in typical.items()
        }
        for i, row in enumerate(rows):
            for column, value in row.items():
                table[column][i] = value
        for column in table.keys() - self.categorical:
            table[column] = list(map(float, table[column]))
        return self.design.matrix(pd.DataFrame(table))

    def _coded_bases(self) -> Values:
        """Return the first level of each column that the formula codes as all zeros, if any."""
        cases = [(c, value) for c, found in self.census["levels"].items() for value in found]
        if self.design.formula is None or not cases:
            return {}
        coded = zip(cases, self._coded([{c: value} for c, value in cases]), strict=True)
        return dict(
            reversed([case for case, x in coded if not x[self.design.uses[case[0]].own].any()])
        )

    def _show(self, column: Hashable, base: Any, asked: dict[str, Any]) -> _Shown:
        levels = self.census["levels"].get(column)
        per, unit = _as_unit(asked.get("units", ""), column)
        ranges = dict(zip(levels or [], self.census["ranges"].get(column, []), strict=False))

        def checked(value: Any) -> Any:
            if levels is None:
                if isinstance(value, Real) and math.isfinite(value):
                    return float(value)
                raise ValueError(f"Column {column!r} takes finite numbers, not {value!r}.")
            names = [ranges.get(level, level) for level in levels]
            if value not in names:
                raise ValueError(
                    f"Column {column!r} has no level {value!r}. The levels are {listed(names, 40)}."
                )
            return levels[names.index(value)]

        values = levels or self.census["quantiles"].get(column, [])
        if base is None:
            base = values[0] if values else self.design.typical[column]
        if "values" in asked:
            values = [checked(value) for value in as_columns(asked["values"])]
            if not values:
                raise ValueError(f"values is empty for column {column!r}.")
            base = values[0]
        base = checked(asked["reference"]) if "reference" in asked else base
        if values and base not in values:
            values = [base, *values]
        named = _as_mapping(asked.get("value_labels", {}), f"value_labels[{column!r}]")
        texts = {value: f"{text} {unit}".rstrip() for value, text in ranges.items()}
        texts |= {checked(value): str(text) for value, text in named.items()}

        is_category = column in self.categorical
        has_slope = self.design.uses[column].is_linear and not is_category and "values" not in asked
        if per is not None and not has_slope:
            raise ValueError(
                f"Column {column!r} is shown at chosen values, so it has no ratio per {per:g}. "
                "Give only the unit's name in `units`, and the points to compare in `values`."
            )
        if per is None and has_slope and levels is None:
            per = 1.0
        values = list(dict.fromkeys(values if levels else sorted(values)))
        return _Shown(self.labels.get(column, str(column)), base, values, texts, unit, per)


def _as_mapping(given: Any, name: str) -> Mapping:
    if not isinstance(given, Mapping):
        raise TypeError(f"{name} must be a dict, but is {given!r}.")
    return given


def _as_unit(unit: Any, column: Hashable) -> tuple[float | None, str]:
    match (unit, "") if isinstance(unit, Real) else unit:
        case str():
            return None, unit
        case (Real() as size, str(name)) if 0 < abs(float(size)) < math.inf:
            return float(size), name
    raise ValueError(
        f"The unit of column {column!r} must be a size other than 0, a name, or both, as in "
        f"(10, 'years'), but is {unit!r}."
    )


def _text(value: Any) -> str:
    if isinstance(value, float):  # Past eight digits float32 shows its noise.
        return f"{value:.{15 if value.is_integer() else 8}g}"
    return str(value)
