"""Figures of a reweighted Cox model."""

from collections.abc import Hashable, Sequence
from itertools import cycle

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_vector, require_columns
from pycox_dha._scoring._hosts import Model
from pycox_dha.plotting._axes import GUIDE, legend_on_top, new_axes, shifts, wrap
from pycox_dha.plotting._forest import MODELS, draw_ratios, interval_name, require_fitter

_GROUPS = {"low": "Low risk", "high": "High risk", "all": "Everyone"}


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
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    require_fitter(fitter)
    columns = list(fitter.params_.index if columns is None else columns)
    require_columns(fitter.params_.to_frame().T, columns)
    ax = new_axes(ax, height=max(3, 1.5 + 0.35 * len(columns)))
    series = [
        np.c_[fit.params_.loc[columns], fit.confidence_intervals_.loc[columns]]
        for fit in (fitter.unweighted_, fitter)
    ]
    with np.errstate(over="ignore"):
        handles = draw_ratios(ax, np.arange(len(columns)), np.exp(series), ["C0", "C1"])
    labels = fitter._coefficient_labels()
    ax.set_yticks(range(len(columns)), [wrap(labels[name]) for name in columns], parse_math=False)
    ax.set_ylim(len(columns) - 0.5, -0.5)
    ax.set_xlabel(f"Hazard ratio with {100 * (1 - fitter.alpha):g}% interval")
    legend_on_top(ax, handles, MODELS)
    return ax


def plot_gamma_path(path: pd.DataFrame, *, ax: Axes | None = None) -> Axes:
    """Draw the held-out gain over plain Cox at each gamma, with intervals, by risk group.

    Parameters
    ----------
    path
        The result of `HarmonicCoxFitter.gamma_path`.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    if not isinstance(path, pd.DataFrame):
        raise TypeError(f"path must be the table from `gamma_path`, not {type(path).__name__}.")
    require_columns(path, ["risk_group", "gamma", "events", "gain", "lower", "upper"])
    ax, handles, labels = new_axes(ax), [], []
    groups, gammas = path.groupby("risk_group", sort=False), np.unique(path["gamma"])
    spread = np.diff(np.log(gammas)).min(initial=1) / 4
    for shift, marker, (name, rows) in zip(shifts(len(groups)), cycle("os^"), groups):
        errors = np.abs(rows[["lower", "upper"]].to_numpy().T - rows["gain"].to_numpy())
        at = rows["gamma"] * np.exp(shift * spread * (rows["gamma"] > 1))
        handles.append(ax.errorbar(at, rows["gain"], errors, marker=marker, markersize=5).lines[0])
        labels.append(f"{_GROUPS.get(name, name)}\n{rows['events'].iloc[0]:,} events")
    ax.axhline(0, **GUIDE)
    ax.set_xscale("log")
    ax.set_xticks(gammas, [f"{gamma:.3g}" for gamma in gammas])
    ax.minorticks_off()
    ax.set_xlabel("Strength of reweighting, gamma (1 is plain Cox)")
    ax.set_ylabel(f"Held-out gain in log-likelihood per event\n({interval_name(path)})")
    legend_on_top(ax, handles, labels)
    return ax


def plot_weights(weights: Model | ArrayLike, *, bins: int = 40, ax: Axes | None = None) -> Axes:
    """Draw the distribution of harmonic weights, and state their effective sample size.

    Parameters
    ----------
    weights
        A fitted model that has ``harmonic_weights_``, or any weights of shape (n,).
    bins
        The number of bars.
    ax : optional
        The axes to draw on. The default is those of a new figure.

    Returns
    -------
    matplotlib.axes.Axes
        The axes that were drawn on.
    """
    given = getattr(weights, "harmonic_weights_", weights)
    if hasattr(given, "fit"):
        raise TypeError(f"{type(given).__name__} has no harmonic_weights_. Fit a reweighted model.")
    values = as_vector(given, "weights")
    if not values.any():
        raise ValueError("weights has no value above 0.")
    ax = new_axes(ax)
    ax.hist(values, bins, range=(0, 1.02 * values.max()))
    ax.axvline(values.mean(), color="0.2", linestyle="--", linewidth=1)
    effective = getattr(weights, "effective_sample_size_", values.sum() ** 2 / np.sum(values**2))
    ax.set(xlabel="Weight (higher for lower risk; the line is the mean)", ylabel="Rows")
    ax.set_title(f"Effective sample size {effective:,.0f}, from {len(values):,} rows")
    return ax
