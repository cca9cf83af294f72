"""Figures of the tables of `evaluation`."""

from collections.abc import Hashable, Mapping

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pycox_dha._data.checks import as_pandas, listed, select_columns
from pycox_dha.plotting._axes import GUIDE, add_legend, legend_on_top, new_axes, shifts

_METRIC_LABELS = {
    "c_index": "C-index (higher is better)",
    "brier": "Brier score (lower is better)",
    "integrated_brier": "Integrated Brier score (lower is better)",
}


def plot_calibration(
    tables: pd.DataFrame | Mapping[Hashable, pd.DataFrame], *, ax: Axes | None = None
) -> Axes:
    """Draw observed against predicted risk, with a line for each model, cause and horizon.

    Parameters
    ----------
    tables
        The result of `evaluation.calibration`, or a dict of model names and such results.
    ax : optional
        The axes to draw on.
    """
    named = tables if isinstance(tables, Mapping) else {"": tables}
    named = {name: as_pandas(table) for name, table in named.items()}
    for table in named.values():
        select_columns(table, ["time", "predicted", "observed", "lower", "upper"])
    horizons = np.unique(np.concatenate([table["time"] for table in named.values()]))
    ax, handles, labels = new_axes(ax), [], []
    for name, table in named.items():
        for key, part in table.groupby([key for key in ("cause", "time") if key in table]):
            words = [str(name), f"cause {key[0]}" * (len(key) > 1)]
            words.append(f"time {key[-1]:g}" * (len(horizons) > 1))
            errors = [part["observed"] - part["lower"], part["upper"] - part["observed"]]
            bars = ax.errorbar(
                part["predicted"], part["observed"], errors, fmt="o-", markersize=4, elinewidth=0.8
            )
            handles.append(bars.lines[0])
            labels.append(", ".join(filter(None, words)))
    top = min(1.05 * max(ax.dataLim.x1, ax.dataLim.y1), 1.02)
    ax.axline((0, 0), slope=1, **GUIDE)
    by = f" by time {horizons[0]:g}" * (len(horizons) == 1)
    ax.set(xlim=(0, top), ylim=(0, top), xlabel=f"Predicted risk{by}", ylabel=f"Observed risk{by}")
    ax.set_aspect("equal")
    if any(labels):
        add_legend(ax, handles, labels)
    return ax


def plot_risk_groups(
    scores: pd.DataFrame,
    metric: str = "c_index",
    *,
    time: float | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw each model's mean score in each risk group, with one standard deviation over folds.

    Parameters
    ----------
    scores
        The result of `evaluation.compare_risk_groups`.
    metric : {"c_index", "brier", "integrated_brier"}
        The score to draw.
    time : optional
        The horizon of ``"brier"``, if `scores` holds several.
    ax : optional
        The axes to draw on.
    """
    scores = select_columns(as_pandas(scores), ["model", "risk_group", "metric", "time", "value"])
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
    if metric == "c_index":
        ax.axhline(0.5, **GUIDE)
    ax.set_xticks(range(len(groups)), groups, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(xlabel="Risk group, from lowest risk", ylabel=_METRIC_LABELS.get(metric, metric))
    legend_on_top(ax, handles, [name for name, _ in models])
    return ax
