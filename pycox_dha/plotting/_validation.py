"""Figures of the tables of `evaluation`."""

from collections.abc import Hashable, Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes

from pycox_dha._data.checks import as_pandas, listed, require_columns, select_columns
from pycox_dha.plotting._axes import (
    GUIDE,
    add_band,
    add_legend,
    legend_on_top,
    new_axes,
    shifts,
    wrap,
)

type Tables = pd.DataFrame | Mapping[Hashable, pd.DataFrame]
_HISTOGRAM = 0.16  # of the axes' height
_LINES = ("-", "--", "-.", ":")  # so that the series can be told apart in grey print
_MARKERS = "os^D"
_LABEL_WIDTH = 60
_METRIC_LABELS = {
    "c_index": "C-index (higher is better)",
    "uno_c": "Uno's C (higher is better)",
    "brier": "Brier score (lower is better)",
    "integrated_brier": "Integrated Brier score (lower is better)",
}


def plot_calibration(tables: Tables, *, cause: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw observed against predicted risk, for each model, cause and horizon.

    Groups are points with their intervals. A smooth curve has its band, and under it a histogram
    of the predicted risks.

    Parameters
    ----------
    tables
        A result of `evaluation.calibration`, or a dict of model names and such results. To draw
        groups and a curve together, join their tables with `pandas.concat`.
    cause : optional
        One cause to draw, on a scale of its own. The default is all.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    series, by = _series(tables, ["n", "predicted", "observed", "lower", "upper"], cause)
    ax, handles, histograms, reach = new_axes(ax, 6), list[Artist](), [], [1e-9]
    for i, (_, part) in enumerate(series):
        is_group = part.reindex(columns=["risk_group"])["risk_group"].notna()
        groups, curve, color = part[is_group], part[~is_group], None
        if len(curve):
            x = curve["predicted"]
            [line] = ax.plot(x, curve["observed"], linestyle=_LINES[i % 4])
            color = line.get_color()
            add_band(ax, line, curve["lower"], curve["upper"])
            histograms.append((x.to_numpy(), curve["n"].to_numpy() / curve["n"].sum(), color))
        if len(groups):
            x, y, *limits = groups[["predicted", "observed", "lower", "upper"]].to_numpy(float).T
            style = {"fmt": _MARKERS[i % 4] + "-" * curve.empty, "markersize": 4, "color": color}
            bars = ax.errorbar(x, y, np.abs(limits - y), elinewidth=0.8, **style)
        handles.append(line if len(curve) else bars.lines[0])
        reach += [part["predicted"].max(), part["observed"].max(), groups["upper"].max()]
    top = min(1.05 * np.nanmax(reach), 1.02)
    ax.plot([0, top], [0, top], **GUIDE)
    ax.set(xlim=(0, top), ylim=(0, top), xlabel=f"Predicted risk{by}", ylabel=f"Observed risk{by}")
    if histograms:
        _histograms(ax, histograms, top)
    ax.set_aspect("equal")
    if any(label for label, _ in series):
        _legend_above(ax, handles, [label for label, _ in series])
    return ax


def plot_net_benefit(tables: Tables, *, cause: int | None = None, ax: Axes | None = None) -> Axes:
    """Draw each model's decision curve with its band, beside treating all and treating none.

    Parameters
    ----------
    tables
        A result of `evaluation.net_benefit`, or a dict of model names and such results.
    cause : optional
        The cause to draw, with competing risks. The default is the first.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    columns = ["threshold", "net_benefit", "lower", "upper", "treat_all"]
    series, by = _series(tables, columns, cause, one_cause=True)
    ax, handles = new_axes(ax, 5.4), list[Artist]()
    for i, (_, part) in enumerate(series):
        [line] = ax.plot(part["threshold"], part["net_benefit"], linestyle=_LINES[i % 4])
        add_band(ax, line, part["lower"], part["upper"])
        handles.append(line)
    rows = pd.concat([part for _, part in series])
    for _, part in (
        rows.drop_duplicates(["time", "threshold"]).sort_values("threshold").groupby("time")
    ):
        [everyone] = ax.plot(part["threshold"], part["treat_all"], color="0.5", linewidth=1)
    handles += [everyone, ax.axhline(0, color="black", linewidth=1, linestyle=":")]
    # Far below 0 a curve says only that treating nobody is better.
    top = 1.05 * np.nanmax([*rows[["net_benefit", "upper", "treat_all"]].max(), 1e-4])
    ax.set(xlim=(0, rows["threshold"].max() or 1), ylim=(-top / 5, top))
    ax.set(xlabel=f"Threshold: the risk{by} at which to treat", ylabel="Net benefit")
    labels = [label or "Model" for label, _ in series]
    _legend_above(ax, handles, [*labels, "Treat all", "Treat none"])
    return ax


def plot_risk_groups(
    scores: pd.DataFrame,
    metric: str = "c_index",
    *,
    time: float | None = None,
    cause: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each model's mean score in each risk group, with one standard deviation over folds.

    Parameters
    ----------
    scores
        The result of `evaluation.compare_risk_groups`.
    metric : {"c_index", "uno_c", "brier", "integrated_brier"}
        The score to draw.
    time : optional
        The horizon of ``"brier"``, if `scores` holds several.
    cause : optional
        The cause to draw, with competing risks. The default is the first.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    scores = as_pandas(scores)
    if "cause" in scores:
        scores = _of_cause(scores, cause)
    scores = select_columns(scores, ["model", "risk_group", "metric", "time", "value"])
    rows = scores[scores["metric"] == metric]
    if rows.empty:
        found = listed(scores["metric"].unique())
        raise ValueError(f"metric must be one of {found}, but is {metric!r}.")
    horizons = rows["time"].unique()
    if time is not None:
        rows = rows[np.isclose(rows["time"], time, rtol=1e-5, atol=0)]
    if rows["time"].nunique(dropna=False) != 1:
        raise ValueError(f"{metric} was scored at {listed(horizons)}. Give one of them as `time`.")
    # Ties can empty a group in the first fold, so the order of appearance will not do.
    groups = sorted(
        rows["risk_group"].unique(),
        key=lambda label: np.inf if label == "all" else float(label.partition("-")[0]),
    )
    ax, models, handles = new_axes(ax), rows.groupby("model", sort=False), []
    for shift, (_, part) in zip(shifts(len(models)), models, strict=True):
        folds = part.groupby("risk_group")["value"].agg(["mean", "std"]).reindex(groups)
        positions = np.arange(len(groups)) + shift
        handles.append(ax.errorbar(positions, folds["mean"], folds["std"], fmt="o").lines[0])
    if metric in ("c_index", "uno_c"):
        ax.axhline(0.5, **GUIDE)
    ax.set_xticks(range(len(groups)), groups, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(xlabel="Risk group, from lowest risk", ylabel=_METRIC_LABELS.get(metric, metric))
    legend_on_top(ax, handles, [name for name, _ in models])
    return ax


def _series(
    tables: Tables, columns: list[str], cause: int | None, one_cause: bool = False
) -> tuple[list[tuple[str, pd.DataFrame]], str]:
    """Return each model, cause and horizon's label and rows, and words for what they all share."""
    named = tables if isinstance(tables, Mapping) else {"": tables}
    parts = []
    for name, given in named.items():
        table = as_pandas(given)
        require_columns(table, ["time", *columns])
        if "cause" in table and (one_cause or cause is not None):
            table = _of_cause(table, cause)
        keys = [key for key in ("model", "cause", "time") if key in table]
        for values, part in table.groupby(keys, sort=False, observed=True):
            parts.append(({"name": name} | dict(zip(keys, values, strict=True)), part))
    labels, shared = [[str(key["name"]), str(key.get("model", ""))] for key, _ in parts], ""
    for column, link in (("cause", "of"), ("time", "by")):
        words = [f"{column} {key[column]:g}" if column in key else "" for key, _ in parts]
        if len(set(words)) > 1:
            labels = [[*label, word] for label, word in zip(labels, words, strict=True)]
        elif words[0]:
            shared += f" {link} {words[0]}"
    texts = (", ".join(filter(None, label)) for label in labels)
    return [(text, part) for text, (_, part) in zip(texts, parts, strict=True)], shared


def _of_cause(table: pd.DataFrame, cause: int | None) -> pd.DataFrame:
    """Return the rows of one cause, by default the first."""
    causes = np.unique(table["cause"].dropna().astype(int))
    if cause is not None and cause not in causes:
        raise ValueError(f"cause must be one of {listed(causes)}, but is {cause!r}.")
    return table[table["cause"] == (cause or causes[0])]


def _histograms(
    ax: Axes, histograms: Sequence[tuple[np.ndarray, np.ndarray, object]], top: float
) -> None:
    """Draw the shares of rows at some evenly spaced risks, in a strip below the other marks."""
    floor, ticks = -_HISTOGRAM * top, ax.get_yticks()
    widths = [x[1] - x[0] if len(x) > 1 else top / 50 for x, _, _ in histograms]
    tallest = max(shares.max() / w for (_, shares, _), w in zip(histograms, widths, strict=True))
    for (x, shares, color), width in zip(histograms, widths, strict=True):
        heights = floor * (1 - 0.85 * shares / width / tallest)
        edges = np.append(x - width / 2, x[-1] + width / 2)
        ax.stairs(heights, edges, baseline=floor, fill=True, color=color, alpha=0.4)
    ax.axhline(0, color="0.8", linewidth=0.8, zorder=0)
    ax.text(0.98 * top, floor / 4, "Distribution of risks", ha="right", va="center", size="small")
    ax.set(yticks=ticks[(ticks >= 0) & (ticks <= top)], ylim=(floor, top))


def _legend_above(ax: Axes, handles: Sequence[Artist], labels: Iterable[str]) -> None:
    """Set the legend over the axes, where no name, however long, hides a curve."""
    texts = [wrap(label, _LABEL_WIDTH) for label in labels]
    n_columns = min(max(_LABEL_WIDTH // (max(map(len, texts)) + 6), 1), 4)
    placing = {"loc": "lower left", "bbox_to_anchor": (0, 1), "borderaxespad": 0.2}
    add_legend(ax, handles, texts, ncols=n_columns, frameon=False, **placing)
