"""Figures of a reweighted Cox model."""

from collections.abc import Hashable, Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import FuncFormatter, LogLocator, MaxNLocator, NullFormatter
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_vector, select_columns
from pycox_dha.evaluation._hosts import Model
from pycox_dha.plotting._axes import GUIDE, legend_on_top, new_axes, shifts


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
    ax, handles = new_axes(ax, height=max(3, 1.5 + 0.35 * len(columns))), []
    for shift, fit in zip(shifts(2), (fitter.unweighted_, fitter), strict=True):
        ratios = np.exp(fit.params_.loc[columns].to_numpy())
        errors = np.abs(np.exp(fit.confidence_intervals_.loc[columns].to_numpy().T) - ratios)
        positions = np.arange(len(columns)) + shift
        handles.append(ax.errorbar(ratios, positions, xerr=errors, fmt="o", markersize=4).lines[0])
    ax.axvline(1, **GUIDE)
    ax.set_xscale("log")
    decades = np.ptp(np.log10(ax.get_xlim()))
    multiples = (1,) if decades > 3 else (1, 2, 5) if decades > 1.5 else (1, 1.5, 2, 3, 5, 7)
    ax.xaxis.set_major_locator(LogLocator(subs=multiples) if decades > 0.5 else MaxNLocator(7))
    ax.xaxis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:g}"))
    ax.xaxis.set_minor_formatter(NullFormatter())
    ax.set_yticks(range(len(columns)), [str(name) for name in columns], parse_math=False)
    ax.set_ylim(len(columns) - 0.5, -0.5)
    ax.set_xlabel(f"Hazard ratio with {100 * (1 - fitter.alpha):g}% interval")
    legend_on_top(ax, handles, ["Plain Cox", "Reweighted"])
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
    ax = new_axes(ax)
    ax.hist(values, bins, range=(0, 1.02 * values.max()))
    ax.axvline(values.mean(), color="0.2", linestyle="--", linewidth=1)
    effective = getattr(weights, "effective_sample_size_", values.sum() ** 2 / np.sum(values**2))
    ax.set(xlabel="Weight (higher for lower risk; the line is the mean)", ylabel="Rows")
    ax.set_title(f"Effective sample size {effective:,.0f}, from {len(values):,} rows")
    return ax
