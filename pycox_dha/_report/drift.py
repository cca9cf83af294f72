"""Each column of a cohort beside the training rows: its usual values and its gaps."""

from collections.abc import Hashable
from typing import NamedTuple

import numpy as np
import pandas as pd

from pycox_dha._data.columns import as_floats, holds_numbers, level_shares
from pycox_dha._data.table import TableEncoder
from pycox_dha._report.blocks import Cell, Grid, number, percent
from pycox_dha._scoring._hosts import Model, comes_from

LEAST_ROWS = 10  # with a level, for it to be named
_MOST_COLUMNS, _MOST_LEVELS, _FEW_VALUES = 60, 4, 20
_SHIFTED = 0.25  # deviations


class Profile(NamedTuple):
    """A column's share of gaps, and its median and mean, or each level's share of all rows."""

    gaps: float
    median: float = np.nan
    mean: float = np.nan
    shares: dict[str, float] | None = None

    @classmethod
    def of(cls, column: pd.Series, has_levels: bool) -> Profile:
        """Describe some rows."""
        if has_levels:
            return cls(column.isna().mean(), shares=level_shares(column))
        values = _finite(column)
        return cls(values.isna().mean(), values.median(), values.mean())


def has_levels(column: pd.Series) -> bool:
    """Tell categories from numbers and dates."""
    try:
        return column.dtype.kind != "M" and not holds_numbers(column)
    except TypeError:
        return True


def remembered(model: Model, columns: list[Hashable]) -> dict[Hashable, Profile]:
    """Return what a model of this package has kept of its training rows' `columns`."""
    model = getattr(model, "best_estimator_", model)
    if comes_from(model, "pycox_dha", "SurvivalEstimator"):
        encoder: TableEncoder = model.encoder_
        return {name: Profile(*encoder.profile(k)) for k, name in enumerate(columns)}
    if not comes_from(model, "pycox_dha", "HarmonicCoxFitter") or model._fit.census is None:
        return {}
    fit, profiles = model._fit, {}
    for name, typical in fit.design.typical.items():
        if (name,) in fit.census["counts"] and name not in fit.census["ranges"]:
            levels = pd.Series(fit.census["levels"][name], dtype=object)
            profiles[name] = Profile(0, shares=level_shares(levels, fit.census["counts"][name,][0]))
        elif isinstance(typical, float):
            profiles[name] = Profile(0, typical)
    return profiles


def drift_grid(frame: pd.DataFrame, training: dict[Hashable, Profile]) -> tuple[Grid, list[str]]:
    """Return a line for each column, or for those that have drifted most, and remarks."""
    lines = [_line(column, training.get(name)) for name, column in frame.items()]
    shifted = [cells[0].text for _, cells in lines if any(cell.flagged for cell in cells)]
    remarks = ["Shifted: " + ", ".join(shifted[:_MOST_COLUMNS]) + "."] * bool(shifted)
    if len(lines) > _MOST_COLUMNS:
        remarks.append(f"These are {_MOST_COLUMNS} of {len(lines):,} columns, by drift and gaps.")
        lines = sorted(lines, key=lambda line: -line[0])[:_MOST_COLUMNS]
    header = ["Column", "Here", "Missing here", "In training", "Missing in training", "Drift"]
    if not training:
        remarks.append("Nothing is known of the training rows. Give them as X_train to see drift.")
    width = len(header) if training else 3
    return Grid("", header[:width], [cells[:width] for _, cells in lines]), remarks


def _line(column: pd.Series, then: Profile | None) -> tuple[float, list[Cell]]:
    """Return how much a column calls for attention, and its cells."""
    by_level = has_levels(column) if then is None else then.shares is not None
    is_flag = not by_level and column.dropna().isin([0, 1]).all()
    if is_flag and then is not None and 0 <= then.mean <= 1:  # whose median says little
        shares = (1 - then.gaps) * np.array([1 - then.mean, then.mean])
        then = then._replace(shares=dict(zip("01", shares, strict=True)))
    now = Profile.of(column, by_level or (is_flag and (then is None or then.shares is not None)))
    here, there, drift = (_numbers if now.shares is None else _categories)(column, now, then)
    least = max(_SHIFTED, 3 / np.sqrt(len(column)))
    gaps = _shift(now.gaps, then.gaps) if then else 0
    return max(np.nan_to_num(drift), gaps, now.gaps / 100), [
        Cell(str(column.name)),
        here,
        Cell(percent(now.gaps), flagged=gaps > least),
        there if then else Cell("not known"),
        Cell(percent(then.gaps) if then else "not known"),
        Cell("" if np.isnan(drift) else f"{min(drift, 999):.2f}", flagged=drift > least),
    ]


def _numbers(column: pd.Series, now: Profile, then: Profile | None) -> tuple[Cell, Cell, float]:
    """Return the cells of the cohort and of the training rows, and the drift."""
    values, then = _finite(column), then or Profile(0)
    if values.count() < LEAST_ROWS:
        return Cell("too few"), Cell(number(then.median)), np.nan
    # The median of a few codes jumps a whole step at the least shift.
    new, old = (p.median if values.nunique() > _FEW_VALUES else p.mean for p in (now, then))
    drift = abs(new - old) / max(values.std(), 1e-3 * abs(old), 1e-300)
    middle = " to ".join(map(number, values.quantile([0.25, 0.75])))
    return Cell(number(now.median), middle), Cell(number(then.median)), drift


def _categories(column: pd.Series, now: Profile, then: Profile | None) -> tuple[Cell, Cell, float]:
    """Return the same for levels. The drift is that of the level, or of all others, with most."""
    new, old = pd.Series(now.shares, dtype=float), pd.Series(then and then.shares, dtype=float)
    shown = new[(new * len(column)).round() >= LEAST_ROWS].nlargest(_MOST_LEVELS).index
    names = {"0": "False", "1": "True"} if column.dtype.kind == "b" else {}
    here, there = (
        "\n".join(f"{names.get(key, key)}: {percent(shares.get(key, 0))}" for key in shown)
        for shares in (new, old)
    )
    drift, new = np.nan, new.reindex(old.index, fill_value=0)
    if then is not None:
        others = 1 - now.gaps - new.sum(), 1 - then.gaps - old.sum()
        drift = max([_shift(*others), *map(_shift, new, old, strict=True)])
    return Cell(here or "only rare levels"), Cell(there), drift


def _finite(column: pd.Series) -> pd.Series:
    """Return a column's numbers, or its dates in years, with NaN for anything else."""
    if column.dtype.kind == "M":
        column = column.dt.year + column.dt.dayofyear / 367 - 0.5  # which rounds to its own year
    return pd.Series(as_floats(column, column.name)).replace([np.inf, -np.inf], np.nan)


def _shift(first: float, second: float) -> float:
    """Return the difference between two shares, in deviations of their mean."""
    middle = np.clip((first + second) / 2, 1e-6, 1 - 1e-6)
    return abs(first - second) / np.sqrt(middle * (1 - middle))
