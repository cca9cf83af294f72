"""Figures of the results of `inspection`."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import MaxNLocator

from pycox_dha._data.checks import as_pandas, check_count, listed, select_columns
from pycox_dha.plotting._axes import (
    GUIDE,
    add_band,
    add_legend,
    as_ratios,
    legend_on_top,
    new_axes,
    shifts,
    with_confidence,
    wrap,
)

_MOST_LINES = 10  # as many as there are colours
_FEWEST_POINTS = 5  # of a line with a band. Fewer are drawn as points with bars.
_LOSSES = {
    "brier": "Rise in Brier score",
    "auc": "Fall in AUC",
    "uno_c": "Fall in Uno's C",
    "log_likelihood": "Fall in log-likelihood",
}
_MEASURES = {
    "risk_difference": "Difference in risk",
    "hazard_ratio": "Hazard ratio",
    "restricted_mean_difference": "Event-free time gained",
}


def plot_importance(table: pd.DataFrame, *, most: int = 20, ax: Axes | None = None) -> Axes:
    """Draw the score that is lost by shuffling each column, with its interval.

    Parameters
    ----------
    table
        The result of `inspection.importance`.
    most
        How many of the most important columns to draw.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    notes, table = _read(table, ["column", "value", "lower", "upper"])
    shown = table.sort_values("value", ascending=False, kind="stable")[: check_count(most, "most")]
    ax = _rows(ax, [str(name) for name in shown["column"]])
    errors = _errors(shown, "value")
    ax.errorbar(shown["value"], range(len(shown)), xerr=errors, fmt="o", markersize=4)
    ax.axvline(0, **GUIDE)
    _plain_numbers(ax)
    lost = _LOSSES.get(notes.get("metric", ""), "Score lost") + _of_cause(notes, "for")
    lost += " when the column is shuffled"
    more = f"\nThe first {len(shown)} of {len(table):,} columns" * (len(shown) < len(table))
    ax.set_xlabel(wrap(lost + _confidence(notes, shown), 36) + more)
    return ax


def plot_partial_effect(
    table: pd.DataFrame, *, survival: bool = False, ax: Axes | None = None
) -> Axes:
    """Draw the mean risk at each value of a column.

    With more than four times, each value has a curve over time, for up to ten values. Otherwise
    each time has a series over the values.

    Parameters
    ----------
    table
        The result of `inspection.partial_effect`.
    survival
        Whether to draw one minus the risk, which is standardised survival.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    notes, table = _read(table, ["value", "time", "risk", "lower", "upper"])
    column, times = str(notes.get("column", "Value")), table["time"].unique()
    if table["value"].dtype.kind == "m":
        table, column = (
            table.assign(value=table["value"].dt.total_seconds() / 86400),
            f"{column} (days)",
        )
    name = f"Mean risk{_of_cause(notes)}"
    if survival:
        if notes.get("cause") is not None:
            raise ValueError("Survival is from every cause at once. Draw the risk of one cause.")
        name = "Standardised survival"
        table = table.assign(
            risk=1 - table["risk"], lower=1 - table["upper"], upper=1 - table["lower"]
        )
    values = table["value"].drop_duplicates()
    if len(times) >= _FEWEST_POINTS:
        ax = new_axes(ax)
        numeric = values.dtype.kind in "iuf"
        count = min(len(values), 5 if numeric else _MOST_LINES)
        chosen = values.iloc[np.linspace(0, len(values) - 1, count).round().astype(int)]
        parts = [table[table["value"].isin([value])] for value in chosen]
        lines = [_series(ax, part, "time", "risk") for part in parts]
        title = wrap(column, 60) + f" ({count} of {len(values)} values)" * (count < len(values))
        ax.set_title(title, parse_math=False, fontsize="medium")
        add_legend(ax, lines, [wrap(_text(value), 30) for value in chosen])
        ax.set(xlabel="Time", ylabel=name + _confidence(notes, table))
        ax.set_xlim(left=0)
        ax.set_ylim(0, 1.02 if survival else None)
        return ax
    name += f" at time {times[0]:g}" * (len(times) == 1) + _confidence(notes, table)
    parts, labels = [table[table["time"] == t] for t in times], [f"Time {t:g}" for t in times]
    if values.dtype.kind in "iuf" and values.notna().all() and len(values) > 2:
        ax = new_axes(ax)
        lines = [_series(ax, part, "value", "risk") for part in parts]
        ax.set_xlabel(wrap(column, 70), parse_math=False)
        ax.set_ylabel(name)
        ax.set_ylim(bottom=0)
        if len(times) > 1:
            add_legend(ax, lines, labels)
        return ax
    ax, lines = _rows(ax, [_text(value) for value in values]), []
    for shift, part in zip(shifts(len(times)), parts, strict=True):
        part = part.drop_duplicates("value")
        at, errors = np.arange(len(part)) + shift, _errors(part, "risk")
        lines.append(ax.errorbar(part["risk"], at, xerr=errors, fmt="o", markersize=4).lines[0])
    ax.set_title(wrap(column, 50), parse_math=False, fontsize="medium")
    ax.set_xlabel(wrap(name, 36))
    ax.set_xlim(left=0)
    if len(times) > 1:
        legend_on_top(ax, lines, labels)
    return ax


def plot_contrast(
    table: pd.DataFrame, measure: str = "hazard_ratio", *, ax: Axes | None = None
) -> Axes:
    """Draw how two values of a column compare over time, with the interval.

    Parameters
    ----------
    table
        The result of `inspection.contrast`.
    measure : {"hazard_ratio", "risk_difference", "restricted_mean_difference"}
        The measure to draw.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    notes, table = _read(table, ["measure", "time", "value", "lower", "upper"])
    rows = table[table["measure"] == measure]
    if rows.empty:
        found = listed(table["measure"].unique())
        raise ValueError(f"measure must be one of {found}, but is {measure!r}.")
    ax = new_axes(ax)
    _series(ax, rows, "time", "value")
    ax.axhline(int(measure == "hazard_ratio"), **GUIDE)
    if rows["value"].isna().all():
        ax.text(0.5, 0.6, "Not estimable", ha="center", transform=ax.transAxes)
    elif measure == "hazard_ratio":
        as_ratios(ax, "y")
    name = _MEASURES.get(measure, measure) + _of_cause(notes, "for") + _confidence(notes, rows)
    ax.set(xlabel="Time", ylabel=name)
    ax.set_xlim(left=0)
    if "values" in notes:
        first, second = map(_text, notes["values"])
        title = wrap(f"{notes['column']}: {second} against {first}", 70)
        ax.set_title(title, parse_math=False, fontsize="medium")
    return ax


def plot_contributions(
    explanation: Any, row: int | None = None, *, most: int = 10, ax: Axes | None = None
) -> Axes:
    """Draw how each column takes the mean risk to one person's.

    For many rows at once, use shap's own plots.

    Parameters
    ----------
    explanation : shap.Explanation
        The result of `inspection.contributions`.
    row : optional
        The person's position in it. An explanation of one row needs none.
    most
        How many of the largest contributions to name. The rest are added up.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    values, data = np.atleast_2d(explanation.values), np.atleast_2d(explanation.data)
    if row is None and len(values) > 1:
        raise ValueError(f"The explanation has {len(values)} rows. Give the position of one `row`.")
    values, data, base = values[row or 0], data[row or 0], np.ravel(explanation.base_values)[0]
    order = np.argsort(-np.abs(values), kind="stable")
    shown, rest = np.split(order, [check_count(most, "most")])
    names = [
        f"{explanation.feature_names[k]} = {_text(data[k])}".removesuffix(" = ") for k in shown
    ]
    names += [f"{len(rest)} more"] * (len(rest) > 0)
    steps = np.append(values[shown], values[rest].sum())[: len(names)]
    ax, risk = _rows(ax, names, 2), base + steps.sum()
    colours = np.where(steps > 0, "C3", "C0")
    ax.barh(range(len(steps)), steps, 0.6, base + steps.cumsum() - steps, color=colours)
    decimals = int(np.clip(2 - np.floor(np.log10(np.abs(steps).max() + 1e-12)), 3, 7))
    texts = [f"{step:+.{decimals}f}" for step in steps]
    ax.secondary_yaxis("right").set_ticks(range(len(steps)), texts)
    ax.use_sticky_edges = False
    _plain_numbers(ax)
    lines = [ax.axvline(base, **GUIDE), ax.axvline(risk, color="0.1", linewidth=1, zorder=0)]
    ax.set_xlabel(explanation.output_names if isinstance(explanation.output_names, str) else "Risk")
    labels = [f"Mean: {base:.{decimals}f}", f"This person: {risk:.{decimals}f}"]
    add_legend(ax, lines, labels, loc="lower right", bbox_to_anchor=(1, 1), ncols=2, frameon=False)
    return ax


def _read(table: pd.DataFrame, columns: list[str]) -> tuple[dict[Any, Any], pd.DataFrame]:
    """Return what the table says of itself, and its `columns`."""
    table = as_pandas(table)
    return table.attrs, select_columns(table, columns)


def _rows(ax: Axes | None, names: list[str], spare: int = 0) -> Axes:
    """Return axes with a labelled row for each name, from the top."""
    names = [wrap(name, 30) for name in names]
    depth = 0.14 + 0.15 * max(name.count("\n") + 1 for name in names)
    ax = new_axes(ax, height=max(2.6, 1.2 + depth * len(names) + 0.2 * spare))
    ax.set_yticks(range(len(names)), names, parse_math=False)
    ax.set_ylim(len(names) - 0.5, -0.5)
    return ax


def _plain_numbers(ax: Axes) -> None:
    """Label a few ticks in full, so that no common factor hides under the axis's name."""
    ax.xaxis.set_major_locator(MaxNLocator(4))
    ax.xaxis.set_major_formatter(lambda value, _: f"{value:zg}")


def _series(ax: Axes, rows: pd.DataFrame, x: str, y: str) -> Any:
    """Draw a line with its band, or a few points with their bars, and return the line."""
    rows = rows[rows[y].notna()].sort_values(x)
    if len(rows) < _FEWEST_POINTS:
        return ax.errorbar(rows[x], rows[y], _errors(rows, y), fmt="o", markersize=4).lines[0]
    [line] = ax.plot(rows[x].to_numpy(float), rows[y])
    add_band(ax, line, rows["lower"], rows["upper"])
    return line


def _errors(rows: pd.DataFrame, value: str) -> np.ndarray:
    return np.abs(rows[["lower", "upper"]].to_numpy().T - rows[value].to_numpy())


def _confidence(notes: dict[Any, Any], rows: pd.DataFrame) -> str:
    return with_confidence(notes.get("level")) * bool(rows["lower"].notna().any())


def _of_cause(notes: dict[Any, Any], word: str = "of") -> str:
    return f" {word} cause {notes.get('cause')}" * (notes.get("cause") is not None)


def _text(value: Any) -> str:
    if pd.isna(value):
        return "missing"
    if isinstance(value, float | np.floating):
        return f"{value:,.0f}" if 1e4 <= abs(float(value)) < 1e15 else f"{value:.4g}"
    return str(value)
