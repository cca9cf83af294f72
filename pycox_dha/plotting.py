"""Figures of predictions, calibration and reweighting. Each takes `ax` and returns the axes."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.legend import Legend
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_pandas, as_vector, listed, select_columns
from pycox_dha.evaluation._hosts import Model, Rows
from pycox_dha.evaluation._subjects import Subjects, check_cause

__all__ = [
    "plot_calibration",
    "plot_density",
    "plot_hazard",
    "plot_hazard_ratios",
    "plot_incidence",
    "plot_risk_groups",
    "plot_survival",
    "plot_weights",
]

_MOST_LEGEND_ENTRIES = 10
_GUIDE: dict[str, Any] = {"color": "0.5", "linestyle": "--", "linewidth": 1, "zorder": 0}
_METRIC_LABELS = {
    "c_index": "C-index (higher is better)",
    "brier": "Brier score (lower is better)",
    "integrated_brier": "Integrated Brier score (lower is better)",
}


def plot_survival(
    model: Model,
    X: Rows = None,
    times: ArrayLike | None = None,
    *,
    conditional_after: ArrayLike | None = None,
    entry: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    labels: Sequence[object] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the survival curve of each row of `X`. With competing risks it is of any event.

    Parameters
    ----------
    model, X
        A fitted model and a few rows, or predictions, as in `evaluation.score`.
    times : optional
        Where to evaluate the curves. The default spans the model's follow-up.
    conditional_after : scalar or shape (n,), optional
        The time already survived, from which `times` then count.
    entry, groups : shape (n,), optional
        Make the rows covariate paths, for a model of this package: a row holds from its `entry`
        until its subject's next row. Each subject has one curve, from its first entry.
    labels : optional
        A legend entry for each curve. The default is the index of `X`, or the subjects in
        `groups`, for up to ten curves.
    ax : optional
        The axes to draw on. The default is those of a new figure.
    **style
        Passed to ``Axes.plot``.
    """
    if "cause" in style:
        raise TypeError(
            "Survival is from every cause at once, so plot_survival takes no `cause`. For the "
            "risk of one cause use `plot_incidence`."
        )
    subjects = Subjects(model, X, times, conditional_after, entry, groups)
    survival = 1 - subjects.incidence().sum(axis=0)
    ax = _draw_curves(subjects, survival, "Survival probability", labels, ax, style)
    ax.set_ylim(0, 1.02)
    return ax


def plot_incidence(
    model: Model,
    X: Rows = None,
    times: ArrayLike | None = None,
    *,
    cause: int = 1,
    conditional_after: ArrayLike | None = None,
    entry: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    labels: Sequence[object] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw each row's cumulative incidence of `cause`. The rest is as in `plot_survival`."""
    subjects = Subjects(model, X, times, conditional_after, entry, groups)
    incidence = subjects.incidence()
    name = "Cumulative incidence" + f" of cause {cause}" * (len(incidence) > 1)
    values = incidence[check_cause(cause, len(incidence)) - 1]
    return _draw_curves(subjects, values, name, labels, ax, style)


def plot_hazard(
    model: Model,
    X: Rows,
    times: ArrayLike | None = None,
    *,
    cause: int | None = None,
    conditional_after: ArrayLike | None = None,
    entry: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    labels: Sequence[object] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw each row's hazard under a DHA model, of any event or of one `cause`.

    The rest is as in `plot_survival`.
    """
    subjects = Subjects(model, X, times, conditional_after, entry, groups)
    name = "Hazard" + f" of cause {cause}" * (cause is not None) + " (events per unit of time)"
    return _draw_curves(subjects, subjects.rate("predict_hazard", cause), name, labels, ax, style)


def plot_density(
    model: Model,
    X: Rows,
    times: ArrayLike | None = None,
    *,
    cause: int | None = None,
    conditional_after: ArrayLike | None = None,
    entry: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    labels: Sequence[object] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw each row's density under a DHA model. That of a `cause` is the slope of its incidence.

    The rest is as in `plot_survival`.
    """
    subjects = Subjects(model, X, times, conditional_after, entry, groups)
    name = "Density of the event time" + f" for cause {cause}" * (cause is not None)
    return _draw_curves(subjects, subjects.rate("predict_density", cause), name, labels, ax, style)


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
    ax, handles, labels = _axes(ax), [], []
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
    ax.axline((0, 0), slope=1, **_GUIDE)
    by = f" by time {horizons[0]:g}" * (len(horizons) == 1)
    ax.set(xlim=(0, top), ylim=(0, top), xlabel=f"Predicted risk{by}", ylabel=f"Observed risk{by}")
    ax.set_aspect("equal")
    if any(labels):
        _legend(ax, handles, labels)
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
    ax, models, handles = _axes(ax), rows.groupby("model", sort=False), []
    for shift, (_, part) in zip(_shifts(len(models)), models, strict=True):
        folds = part.groupby("risk_group")["value"].agg(["mean", "std"]).reindex(groups)
        positions = np.arange(len(groups)) + shift
        handles.append(ax.errorbar(positions, folds["mean"], folds["std"], fmt="o").lines[0])
    if metric == "c_index":
        ax.axhline(0.5, **_GUIDE)
    ax.set_xticks(range(len(groups)), groups, rotation=45, ha="right", rotation_mode="anchor")
    ax.set(xlabel="Risk group, from lowest risk", ylabel=_METRIC_LABELS.get(metric, metric))
    _legend_on_top(ax, handles, [name for name, _ in models])
    return ax


def plot_hazard_ratios(
    fitter: Model, columns: Sequence[Hashable] | None = None, *, ax: Axes | None = None
) -> Axes:
    """Draw hazard ratios with their confidence intervals, before and after reweighting.

    Parameters
    ----------
    fitter : HarmonicCoxFitter
        A fitted model.
    columns : optional
        The covariates to draw, from top to bottom. The default is all.
    ax : optional
        The axes to draw on.
    """
    if not hasattr(fitter, "unweighted_"):
        raise TypeError(f"fitter must be a fitted HarmonicCoxFitter, not {type(fitter).__name__}.")
    columns = list(fitter.params_.index if columns is None else columns)
    select_columns(fitter.params_.to_frame().T, columns)
    ax, handles = _axes(ax, height=max(3, 1.5 + 0.35 * len(columns))), []
    for shift, fit in zip(_shifts(2), (fitter.unweighted_, fitter), strict=True):
        ratios = np.exp(fit.params_.loc[columns].to_numpy())
        errors = np.abs(np.exp(fit.confidence_intervals_.loc[columns].to_numpy().T) - ratios)
        positions = np.arange(len(columns)) + shift
        handles.append(ax.errorbar(ratios, positions, xerr=errors, fmt="o", markersize=4).lines[0])
    ax.axvline(1, **_GUIDE)
    ax.set_xscale("log")
    decades = np.ptp(np.log10(ax.get_xlim()))
    multiples = (1,) if decades > 3 else (1, 2, 5) if decades > 1.5 else (1, 1.5, 2, 3, 5, 7)
    ax.xaxis.set_major_locator(LogLocator(subs=multiples) if decades > 0.5 else MaxNLocator(7))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_yticks(range(len(columns)), [str(name) for name in columns], parse_math=False)
    ax.set_ylim(len(columns) - 0.5, -0.5)
    ax.set_xlabel(f"Hazard ratio with {100 * (1 - fitter.alpha):g}% interval")
    _legend_on_top(ax, handles, ["Plain Cox", "Reweighted"])
    return ax


def plot_weights(weights: Model | ArrayLike, *, bins: int = 40, ax: Axes | None = None) -> Axes:
    """Draw the distribution of harmonic weights, and state their effective sample size.

    Parameters
    ----------
    weights : a fitted model with ``harmonic_weights_``, or shape (n,)
        The weights.
    bins
        The number of bars.
    ax : optional
        The axes to draw on.
    """
    given = getattr(weights, "harmonic_weights_", weights)
    if hasattr(given, "fit"):
        raise TypeError(f"{type(given).__name__} has no harmonic_weights_. Fit a reweighted model.")
    values = as_vector(given, "weights")
    if not values.any():
        raise ValueError("weights has no value above 0.")
    ax = _axes(ax)
    ax.hist(values, bins, range=(0, 1.02 * values.max()))
    ax.axvline(values.mean(), color="0.2", linestyle="--", linewidth=1)
    effective = getattr(weights, "effective_sample_size_", values.sum() ** 2 / np.sum(values**2))
    ax.set(xlabel="Weight (higher for lower risk; the line is the mean)", ylabel="Rows")
    ax.set_title(f"Effective sample size {effective:,.0f}, from {len(values):,} rows")
    return ax


def _axes(ax: Axes | None, height: float = 4.8) -> Axes:
    return plt.subplots(figsize=(6.4, height), layout="constrained")[1] if ax is None else ax


def _shifts(n_series: int) -> np.ndarray:
    """Return offsets that set the series side by side around a tick."""
    return (np.arange(n_series) - (n_series - 1) / 2) * 0.6 / n_series


def _legend(
    ax: Axes, handles: Sequence[Artist], labels: Iterable[object], **placing: Any
) -> Legend:
    """Add to the legend of `ax`, showing labels as they are, with any ``$`` or leading ``_``."""
    texts, earlier = [str(label) for label in labels], ax.get_legend()
    for handle, text in zip(handles, texts, strict=True):
        handle.set_label(text)
    if earlier is not None:
        handles = [*filter(None, earlier.legend_handles), *handles]
        texts = [text.get_text() for text in earlier.get_texts()] + texts
    legend = ax.legend(handles, texts, **placing)
    for entry in legend.get_texts():
        entry.set_parse_math(False)
    return legend


def _legend_on_top(ax: Axes, handles: Sequence[Artist], labels: Iterable[object]) -> None:
    """Give the legend room of its own: an automatic one avoids markers, but not error bars."""
    legend = _legend(ax, handles, labels, loc="upper center", ncols=2 if len(handles) == 4 else 3)
    figure: Any = ax.get_figure(root=True)
    figure.draw_without_rendering()  # The layout decides what share of the axes the legend takes.
    box = legend.get_window_extent().transformed(ax.transAxes.inverted())
    bottom, top = ax.get_ylim()
    ax.set_ylim(bottom, bottom + (top - bottom) / max(box.y0, 0.2))


def _draw_curves(
    subjects: Subjects,
    values: np.ndarray,
    name: str,
    labels: Sequence[object] | None,
    ax: Axes | None,
    style: dict[str, Any],
) -> Axes:
    """Draw `values`, shape (times, subjects), on axes that say what they are conditional on."""
    n_curves, after, clock = len(subjects.names), subjects.after, "Time"
    if labels is None and n_curves <= _MOST_LEGEND_ENTRIES:
        labels = subjects.names
    if labels is not None and (isinstance(labels, str) or len(labels) != n_curves):
        raise ValueError(f"labels must be a list with an entry for each of the {n_curves} curves.")
    if after is not None:
        start = "each subject's own start" if np.ptp(after) else f"time {after[0]:g}"
        name, clock = f"{name},\ngiven no event by {start}", f"Time since {start}"
    elif subjects.follows_paths:
        name += ",\nalong each subject's path from its first entry"
    ax = _axes(ax)
    lines = ax.plot(subjects.times, values, **style)
    for line in lines:
        line.sticky_edges.y.append(0)
    ax.update_datalim([(subjects.times[0], 0)])
    ax.margins(x=0)
    ax.set(xlabel=clock, ylabel=name)
    if labels is not None:
        _legend(ax, lines, labels)
    return ax
