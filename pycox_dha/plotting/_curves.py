"""Subjects' curves."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pycox_dha._data.checks import check_cause
from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha.plotting._axes import add_band, add_legend, new_axes, with_confidence
from pycox_dha.plotting._subjects import Subjects

_MOST_LEGEND_ENTRIES = 10


def plot_survival(
    model: Model,
    X: Rows = None,
    times: ArrayLike | None = None,
    *,
    conditional_after: ArrayLike | None = None,
    entry: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    level: float | None = 0.95,
    labels: Sequence[object] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the survival curve of each row of `X`. With competing risks it is of any event.

    Parameters
    ----------
    model
        A fitted model or its predictions, as in `evaluation.score`.
    X : up to 500 rows
        The covariates of the subjects to draw. Predictions need none.
    times : optional
        Where to evaluate the curves. The default spans the model's follow-up.
    conditional_after : scalar or shape (n,), optional
        The time already survived, from which `times` then count.
    entry : shape (n,), optional
        For covariates that change, with a model of this package: the time from which each row
        holds, until its subject's next row.
    groups : shape (n,), optional
        With `entry`, the subject of each row. Each subject has one curve, from its first entry.
    level
        The confidence of a band around each of up to ten curves, for a model that has intervals and
        without `entry`. None draws no bands.
    labels : optional
        A legend entry for each curve. The default is the index of `X`, or the subjects in `groups`,
        for up to ten curves.
    ax : optional
        The axes to draw on. The default is those of a new figure.
    **style
        Passed to ``Axes.plot``, such as ``linestyle``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if "cause" in style:
        raise TypeError(
            "Survival is from every cause at once, so plot_survival takes no `cause`. For the "
            "risk of one cause use `plot_incidence`."
        )
    subjects = Subjects(model, X, times, conditional_after, entry, groups)
    survival = 1 - subjects.incidence().sum(axis=0)
    limits = _limits(subjects, level, None)
    band = None if limits is None else (1 - limits[0], limits[1])
    ax = _draw_curves(subjects, survival, "Survival probability", labels, ax, style, band)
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
    level: float | None = 0.95,
    labels: Sequence[object] | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Draw the cumulative incidence of one cause for each row of `X`.

    Parameters
    ----------
    model
        A fitted model or its predictions, as in `evaluation.score`.
    X : up to 500 rows
        The covariates of the subjects to draw. Predictions need none.
    times : optional
        Where to evaluate the curves. The default spans the model's follow-up.
    cause
        The cause to draw, counted from 1.
    conditional_after : scalar or shape (n,), optional
        The time already survived, from which `times` then count.
    entry : shape (n,), optional
        For covariates that change, with a model of this package: the time from which each row
        holds, until its subject's next row.
    groups : shape (n,), optional
        With `entry`, the subject of each row. Each subject has one curve, from its first entry.
    level
        The confidence of a band around each of up to ten curves, for a model that has intervals and
        without `entry`. None draws no bands.
    labels : optional
        A legend entry for each curve. The default is the index of `X`, or the subjects in `groups`,
        for up to ten curves.
    ax : optional
        The axes to draw on. The default is those of a new figure.
    **style
        Passed to ``Axes.plot``, such as ``linestyle``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    subjects = Subjects(model, X, times, conditional_after, entry, groups)
    incidence = subjects.incidence()
    name = "Cumulative incidence" + f" of cause {cause}" * (len(incidence) > 1)
    values = incidence[check_cause(cause, len(incidence)) - 1]
    band = _limits(subjects, level, cause)
    return _draw_curves(subjects, values, name, labels, ax, style, band)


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
    """Draw the hazard of each row of `X`, in events per unit of time.

    Parameters
    ----------
    model
        A fitted `DHA` or `DHASurvivalAnalysis`.
    X : up to 500 rows
        The covariates of the subjects to draw.
    times : optional
        Where to evaluate the curves. The default spans the model's follow-up.
    cause : optional
        One of the competing causes, counted from 1. The default is any event.
    conditional_after : scalar or shape (n,), optional
        The time already survived, from which `times` then count.
    entry : shape (n,), optional
        For covariates that change: the time from which each row holds, until its subject's next.
    groups : shape (n,), optional
        With `entry`, the subject of each row. Each subject has one curve, from its first entry.
    labels : optional
        A legend entry for each curve. The default is the index of `X`, or the subjects in `groups`,
        for up to ten curves.
    ax : optional
        The axes to draw on. The default is those of a new figure.
    **style
        Passed to ``Axes.plot``, such as ``linestyle``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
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
    """Draw the density of each row's event time. That of a cause is the slope of its incidence.

    Parameters
    ----------
    model
        A fitted `DHA` or `DHASurvivalAnalysis`.
    X : up to 500 rows
        The covariates of the subjects to draw.
    times : optional
        Where to evaluate the curves. The default spans the model's follow-up.
    cause : optional
        One of the competing causes, counted from 1. The default is any event.
    conditional_after : scalar or shape (n,), optional
        The time already survived, from which `times` then count.
    entry : shape (n,), optional
        For covariates that change: the time from which each row holds, until its subject's next.
    groups : shape (n,), optional
        With `entry`, the subject of each row. Each subject has one curve, from its first entry.
    labels : optional
        A legend entry for each curve. The default is the index of `X`, or the subjects in `groups`,
        for up to ten curves.
    ax : optional
        The axes to draw on. The default is those of a new figure.
    **style
        Passed to ``Axes.plot``, such as ``linestyle``.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    subjects = Subjects(model, X, times, conditional_after, entry, groups)
    name = "Density of the event time" + f" for cause {cause}" * (cause is not None)
    return _draw_curves(subjects, subjects.rate("predict_density", cause), name, labels, ax, style)


def _limits(
    subjects: Subjects, level: float | None, cause: int | None
) -> tuple[np.ndarray, float] | None:
    """Return the limits of the risk with their confidence, if they are to be drawn."""
    if level is None or len(subjects.names) > _MOST_LEGEND_ENTRIES:
        return None
    limits = subjects.limits(level, cause)
    return None if limits is None else (limits, level)


def _draw_curves(
    subjects: Subjects,
    values: np.ndarray,
    name: str,
    labels: Sequence[object] | None,
    ax: Axes | None,
    style: dict[str, Any],
    band: tuple[np.ndarray, float] | None = None,
) -> Axes:
    """Draw `values`, shape (times, subjects), on axes that say what they are conditional on."""
    n_curves, after, time_name = len(subjects.names), subjects.after, "Time"
    if labels is None and n_curves <= _MOST_LEGEND_ENTRIES:
        labels = subjects.names
    if labels is not None and (isinstance(labels, str) or len(labels) != n_curves):
        raise ValueError(f"labels must be a list with an entry for each of the {n_curves} curves.")
    if after is not None:
        start = "each subject's own start" if np.ptp(after) else f"time {after[0]:g}"
        name, time_name = f"{name},\ngiven no event by {start}", f"Time since {start}"
    elif subjects.follows_paths:
        name += ",\nalong each subject's path from its first entry"
    ax = new_axes(ax)
    lines = ax.plot(subjects.times, values, **style)
    if band is not None:
        name += with_confidence(band[1])
        for line, limits in zip(lines, band[0].transpose(2, 0, 1), strict=True):
            add_band(ax, line, *limits)
    for line in lines:
        line.sticky_edges.y.append(0)
    ax.update_datalim([(subjects.times[0], 0)])
    ax.margins(x=0)
    ax.set(xlabel=time_name, ylabel=name)
    if labels is not None:
        add_legend(ax, lines, labels)
    return ax
