"""The levels of the raw columns, with their people and events: summaries that outlive the rows."""

import math
from collections.abc import Hashable, Iterable
from typing import TypedDict

import numpy as np
import pandas as pd

from pycox_dha._data.checks import as_numbers
from pycox_dha._fitter._design import Design
from pycox_dha._fitter._sample import Sample
from pycox_dha._fitter._terms import thresholds

_QUANTILES = np.array([0.1, 0.25, 0.5, 0.75, 0.9]) + 1e-9  # off round values, which rows straddle
_MOST_CELLS = 4096  # of several columns; a finer table would come close to listing the rows


class Census(TypedDict):
    """Plain data, which a file holds as it is.

    Attributes
    ----------
    levels
        For each column that has levels, one value of each.
    ranges
        For a number that the formula cuts into classes, their bounds as text. `levels` then holds
        the smallest value of each.
    quantiles
        For a number with a curved effect or a partner, round values near its median and then
        near its other quantiles.
    counts
        For some tuples of columns, the people and the events in each cell, shape (2, *levels).
    """

    levels: dict[Hashable, list]
    ranges: dict[Hashable, list[str]]
    quantiles: dict[Hashable, list[float]]
    counts: dict[tuple[Hashable, ...], np.ndarray]


def without_rows(design: Design) -> Census:
    """Return what the design alone says, which is all that a file of format 1 has."""
    levels: dict[Hashable, list] = {}
    if (formula := design.formula) is not None:
        levels = {c: [False, True] for c, dtype in formula.dtypes.items() if dtype.kind == "b"}
        levels |= {column: found.tolist() for column, found in formula.levels.items()}
    return Census(levels=levels, ranges={}, quantiles={}, counts={})


def take_census(design: Design, sample: Sample) -> Census:
    """Summarise the training rows. A subject counts once in each cell that it was ever in."""
    census, codes = without_rows(design), {}
    levels = census["levels"]
    for column, use in design.uses.items():
        raw = sample.df[column]
        if column in levels:
            rows, found = raw.factorize()
            position = {level: i for i, level in enumerate(levels[column])}
            codes[column] = _small(np.array([position.get(value, -1) for value in found]))[rows]
            continue
        values = as_numbers(raw, repr(column))
        if (pair := _two_values(values)) is not None:
            levels[column], codes[column] = pair, values == pair[1]
        elif use.steps and design.formula is not None:
            cuts = [cut for cut in thresholds(use.steps) if values.min() < cut < values.max()]
            grid = np.union1d(values, cuts)
            starts = design.formula.step_starts(use.steps, pd.DataFrame({column: grid}))
            levels[column] = grid[starts].tolist()
            census["ranges"][column] = _ranges(grid[starts], grid[np.roll(starts, -1) - 1], cuts)
            codes[column] = _small(np.searchsorted(grid[starts], values, "right") - 1)
        elif use.partners or not use.is_linear:
            census["quantiles"][column] = _round_quantiles(values.astype(float), sample.shares)
    for column, use in design.uses.items():
        key = cell_columns([column, *use.partners], census)
        shape = [len(levels[name]) for name in key]
        if key and (len(key) == 1 or math.prod(shape) <= _MOST_CELLS):
            census["counts"][key] = _count(sample, [codes[name] for name in key], shape)
    return census


def cell_columns(columns: Iterable[Hashable], census: Census) -> tuple[Hashable, ...]:
    """Return the key in ``census["counts"]`` of the table that crosses `columns`."""
    return tuple(column for column in columns if column in census["levels"])


def _small(codes: np.ndarray) -> np.ndarray:
    return codes.astype(np.min_scalar_type(-2 - codes.max()))


def _two_values(values: np.ndarray) -> list | None:
    if len(np.unique(values[:20])) > 2:
        return None
    low, high = values.min(), values.max()
    is_pair = low != high and ((values == low) | (values == high)).all()
    return [low.item(), high.item()] if is_pair else None


def _ranges(firsts: np.ndarray, lasts: np.ndarray, cuts: list[float]) -> list[str]:
    """Bound each class by the formula's own thresholds, or else by the values seen in it."""
    texts = []
    for i, (first, last) in enumerate(zip(firsts, lasts, strict=True)):
        bounds = []
        if i:
            bounds += [f"> {lasts[i - 1]:.8g}" if lasts[i - 1] in cuts else f"≥ {first:.8g}"]
        if i + 1 < len(firsts):
            is_open = firsts[i + 1] in cuts and last not in cuts
            bounds += [f"< {firsts[i + 1]:.8g}" if is_open else f"≤ {last:.8g}"]
        texts.append(" and ".join(bounds) if first < last else f"{first:.8g}")
    return texts


def _round_quantiles(values: np.ndarray, shares: np.ndarray) -> list[float]:
    """Round each quantile by far less than its distance to the next, or to the end of the data."""
    found = np.quantile(values, _QUANTILES, weights=shares, method="inverted_cdf").tolist()
    if found[0] == found[-1] and len(others := values[values != found[0]]):
        found.append(float(np.quantile(others, 0.5, method="inverted_cdf")))
    ends = [float(values.min()), float(values.max())]
    marks, rounded = np.unique(found + ends), []
    for value in [found[2], *found]:
        if value not in ends:
            value = round(value, math.ceil(-math.log10(np.sort(abs(marks - value))[1] / 4))) + 0.0
        rounded.append(value)
    return list(dict.fromkeys(rounded))


def _count(sample: Sample, codes: list[np.ndarray], shape: list[int]) -> np.ndarray:
    size = math.prod(shape)
    cells = np.ravel_multi_index(codes, shape, mode="clip")
    cells[np.min(codes, axis=0) < 0] = size  # a value that ``C(levels=)`` leaves out
    events = np.bincount(cells, sample.people * sample.risk_sets.is_event, size + 1)
    if sample.subjects is not None:
        cells = pd.unique(sample.subjects * (size + 1) + cells) % (size + 1)
    people = np.bincount(cells, sample.counts, size + 1)
    return np.array([people, events], np.int64)[:, :size].reshape(2, *shape)
