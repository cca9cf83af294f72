"""Hazard ratios on a log axis, and the table of text that a journal sets around them."""

import math
import textwrap
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties
from matplotlib.patches import ConnectionPatch
from matplotlib.textpath import text_to_path
from matplotlib.transforms import offset_copy

from pycox_dha._scoring._hosts import Model
from pycox_dha.plotting._axes import GUIDE, add_legend, as_ratios, shifts, wrap

MODELS = ["Plain Cox", "Reweighted"]
_FONT, _LINE, _GAP, _INDENT, _PLOT = 9, 15, 14, 10, 200  # in points
_FARTHEST = 1e3  # the ratio past which an interval ends in an arrow, so that the rest stay legible


class _Line(NamedTuple):
    """A line of the figure: a heading at `depth` 0, and the position of any row that it shows."""

    text: str
    depth: int
    row: int | None = None


def plot_forest(
    fitter: Model, *, unweighted: bool = False, ax: Axes | None = None, **options: Any
) -> Axes:
    """Draw a fitter's `hazard_ratio_table` as a journal's forest plot.

    Parameters
    ----------
    fitter : HarmonicCoxFitter
        A fitted model.
    unweighted
        Whether to set the plain Cox fit beside the reweighted one.
    ax : optional
        The axes for the intervals. The text lies outside them, so their figure needs
        ``layout="constrained"`` and room. The default is a new figure that fits the text.
    **options
        Passed to `hazard_ratio_table`, such as `columns`, `labels` and `units`.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    require_fitter(fitter)
    fits = [fitter.unweighted_, fitter] if unweighted else [fitter]
    tables = [fit.hazard_ratio_table(**options) for fit in fits]
    table, lines = tables[-1], list(_lines(tables[-1]))
    heights = np.array([1 + 0.75 * line.text.count("\n") for line in lines])
    ys = heights.cumsum() - heights / 2
    at = ys[[line.row is not None for line in lines]]

    left = [
        [title, *("" if pd.isna(count) else f"{count:,}" for count in table[name])]
        for name, title in (("n", "N"), ("events", "Events"))
        if table[name].notna().any()
    ]
    right = []
    for name, part in zip(MODELS if unweighted else [""], tables, strict=True):
        title = f"{name}\nHazard ratio ({interval_name(part)})".strip()
        right += [[title, *map(_ratio_text, part.itertuples())], ["P", *map(_p_text, part["p"])]]
    label_width = max(_width(line.text, not line.depth) + _INDENT * line.depth for line in lines)
    lefts, rights = (
        np.cumsum([_GAP, *(_GAP + _column_width(cells) for cells in side)])
        for side in (left[::-1], right)
    )
    start, end = -lefts[-1] - label_width, rights[-1] - _GAP
    footnote = textwrap.fill(_footnote(fitter, table), int((end - start + _PLOT) / 4.6))
    if ax is None:
        top, bottom = 26 + 12 * unweighted, 58 + 10 * footnote.count("\n")
        box = np.array([_GAP - start, bottom, _PLOT, _LINE * heights.sum()])
        size = box[:2] + box[2:] + [end + _GAP, top]
        ax = plt.figure(figsize=size / 72).add_axes(tuple(box / np.tile(size, 2)))

    for line, y in zip(lines, ys, strict=True):
        weight = "normal" if line.depth else "bold"
        _write(ax, line.text, (0, y), (start + _INDENT * line.depth, 0), weight=weight)
    places = [(0, -x, "right") for x in lefts[:-1][::-1]] + [(1, x, "left") for x in rights[:-1]]
    for (title, *cells), (side, x, align) in zip(left + right, places, strict=True):
        _write(ax, title, (side, 0), (x, 4), ha=align, va="bottom", weight="bold")
        for cell, y in zip(cells, at, strict=True):
            _write(ax, cell, (side, y), (x, 0), ha=align)
    _write(ax, footnote, (0, heights.sum()), (start, -40), va="top", size=_FONT - 1)
    ends = [
        offset_copy(ax.transAxes, ax.get_figure(root=True), x, units="points") for x in (start, end)
    ]
    for y in (0, 1):
        ax.add_artist(ConnectionPatch((0, y), (1, y), *ends, linewidth=0.8, in_layout=False))

    series = np.array([part[["hazard_ratio", "lower", "upper"]] for part in tables])
    handles = draw_ratios(ax, at, series, ["0.55", "black"][-len(tables) :])
    ax.set(ylim=(heights.sum(), 0), yticks=[])
    ax.spines[:].set_visible(False)
    ax.tick_params(labelsize=_FONT)
    ax.set_xlabel("Hazard ratio (log scale)", size=_FONT)
    if unweighted:
        style = {"frameon": False, "fontsize": _FONT, "handletextpad": 0, "borderaxespad": 0}
        add_legend(
            ax, handles, MODELS, loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, **style
        )
    return ax


def draw_ratios(
    ax: Axes, positions: np.ndarray, series: np.ndarray, colors: Sequence[str]
) -> list[Artist]:
    """Draw `series` of a ratio and its limits, shape (k, n, 3), and return a handle for each.

    A ratio with no interval is hollow, and one that leaves the axis ends in an arrow.
    """
    with np.errstate(divide="ignore"):
        logs = np.log(series)
    has_limits = ~np.isnan(series[..., 1])
    reach = max(math.log(_FARTHEST), abs(logs[has_limits, 0].clip(-50, 50)).max(initial=0) + 1)
    shown = logs[has_limits].clip(-reach, reach)
    low, high = shown.min(initial=-0.1), shown.max(initial=0.1)
    low, high = np.exp([low - 0.05 * (high - low), high + 0.05 * (high - low)])
    handles: list[Artist] = []
    looks = zip(shifts(len(series)) * 1.2, colors, "os"[-len(series) :], strict=True)
    for ratios, solid, (shift, color, marker) in zip(series, has_limits, looks, strict=True):
        y, (x, *limits) = positions + shift, ratios.clip(low, high).T
        style: dict[str, Any] = {"color": color, "markersize": 4, "linewidth": 1}
        bars = ax.errorbar(x[solid], y[solid], xerr=abs(limits - x)[:, solid], fmt=marker, **style)
        handles.append(bars.lines[0])
        inside = ~solid & (x == ratios[:, 0])
        ax.plot(x[inside], y[inside], marker, markerfacecolor="white", **style)
        for past, edge, arrow in ((ratios < low, low, "<"), (ratios > high, high, ">")):
            cut = y[past.any(axis=1)]
            if len(cut):
                ax.plot(np.full(len(cut), edge), cut, arrow, clip_on=False, **style)
    ax.axvline(1, **GUIDE)
    ax.set_xlim(low, high)
    as_ratios(ax, "x")
    return handles


def require_fitter(fitter: Model) -> None:
    """Refuse anything but a fitted `HarmonicCoxFitter`."""
    if not hasattr(fitter, "unweighted_"):
        raise TypeError(f"fitter must be a fitted HarmonicCoxFitter, not {type(fitter).__name__}.")


def interval_name(table: pd.DataFrame) -> str:
    """Name the intervals of a table, by their confidence if it has kept that."""
    return f"{100 * table.attrs['level']:g}% CI" if "level" in table.attrs else "CI"


def _lines(table: pd.DataFrame) -> Iterator[_Line]:
    """Put a column's label over its rows, and each setting of other columns over its own."""
    for _, group in groupby(table.itertuples(), lambda row: row.column):
        rows = list(group)
        settings = [(given, list(part)) for given, part in groupby(rows, lambda row: row.given)]
        heading = rows[0].label
        if len(rows) == len(settings):  # A slope's unit belongs in its heading.
            heading = ", ".join(filter(None, [heading, rows[0].value]))
        if len(rows) == 1 and not rows[0].given:
            yield _Line(wrap(heading), 0, rows[0].Index)
            continue
        yield _Line(wrap(heading), 0)
        for given, part in settings:
            if given:
                yield _Line(wrap(f"at {given}"), 1, part[0].Index if len(part) == 1 else None)
            if len(part) > 1:
                yield from (_Line(wrap(row.value), 1 + bool(given), row.Index) for row in part)


def _ratio_text(row: Any) -> str:
    if row.note or np.isnan(row.lower):
        return row.note.capitalize() or f"{row.hazard_ratio:.3g}"
    numbers = row.hazard_ratio, row.lower, row.upper
    # Enough decimals that a narrow interval's limits differ.
    decimals = int(np.clip(np.ceil(-np.log10(max(row.upper - row.lower, 1e-9))), 2, 6))
    texts = [f"{x:.{decimals}f}" if 0.01 <= x < 1e3 else f"{x:.2g}" for x in numbers]
    return "{} ({}\N{EN DASH}{})".format(*texts)


def _p_text(p: float) -> str:
    return "" if np.isnan(p) else "<0.001" if p < 0.001 else f"{p:.{3 if p < 0.1 else 2}f}"


def _footnote(fitter: Model, table: pd.DataFrame) -> str:
    facts = table.attrs
    model = f"Reweighted Cox (gamma = {fitter.gamma_:.3g})" if fitter.gamma_ > 1 else "Plain Cox"
    model += ", penalised" * facts["penalised"]
    model += f", stratified by {', '.join(facts['strata'])}" * bool(facts["strata"])
    return f"{model}. N = {facts['n']:,}, with {facts['events']:,} events."


def _write(
    ax: Axes, text: str, at: tuple[float, float], offset: tuple[float, float], **style: Any
) -> None:
    """Write `text` as it is, some points away from a side of the axes and a height in the data."""
    if text:
        place = offset_copy(ax.get_yaxis_transform(), ax.get_figure(root=True), *offset, "points")
        style = {"va": "center", "size": _FONT, **style}
        ax.text(*at, text, transform=place, parse_math=False, **style)


def _column_width(cells: list[str]) -> float:
    return max(_width(cells[0], True), *(_width(cell, False) for cell in set(cells[1:])))


def _width(text: str, bold: bool) -> float:
    font = FontProperties(size=_FONT, weight="bold" if bold else "normal")
    measure = text_to_path.get_text_width_height_descent
    return 1.03 * max(measure(line, font, ismath=False)[0] for line in text.split("\n"))
