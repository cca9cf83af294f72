"""Curves for chosen values of the covariates."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._predict import curves, query
from pycox_dha._fitter._sample import Columns, as_columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_FIGURES = 20


def plot_partial_effects(
    fit: Fit,
    covariates: Columns,
    values: ArrayLike,
    plot_baseline: bool,
    y: str,
    style: dict[str, Any],
) -> Axes | list[Axes]:
    """Draw a curve for each row of `values`, with the other columns at their typical values."""
    from matplotlib import pyplot as plt

    if y not in ("survival_function", "cumulative_hazard"):
        raise ValueError(f"y must be 'survival_function' or 'cumulative_hazard', but is {y!r}.")
    names = fit.design.select(covariates)
    grid = np.array(values, dtype=object)
    grid = grid[:, None] if grid.ndim == 1 else grid
    if grid.shape[1:] != (len(names),):
        raise ValueError(f"values needs {len(names)} in each row, but has shape {grid.shape}.")
    if len(fit.stratum_labels) > _MOST_FIGURES:
        raise ValueError(
            f"{len(fit.stratum_labels)} strata would need a plot each. "
            "Plot `predict_survival_function` for the rows that matter."
        )

    rows = fit.design.typical_rows(len(grid) + plot_baseline)
    for name, column in zip(names, grid.T, strict=True):
        rows[name] = [*column, fit.design.typical[name]][: len(rows)]
    labels = [", ".join(f"{n}={v}" for n, v in zip(names, row, strict=True)) for row in grid]
    labels += ["baseline"] * plot_baseline
    given_ax, figsize = style.pop("ax", None), style.pop("figsize", None)
    style.setdefault("drawstyle", "steps-post")
    axes = []
    for stratum in fit.stratum_labels:
        ax = given_ax or plt.figure(figsize=figsize).add_subplot()
        keys = as_columns(stratum) if len(fit.roles.strata) > 1 else (stratum,)
        for name, key in zip(fit.roles.strata, keys, strict=False):
            rows[name] = [key] * len(rows)
        table = curves(fit, *query(fit, rows), None, survival=y == "survival_function")
        n_earlier, earlier = len(ax.lines), ax.get_legend_handles_labels()[0]
        table.iloc[:, : len(grid)].plot(ax=ax, legend=False, **style)
        if plot_baseline:
            ax.plot(table.index, table.iloc[:, -1], ":k", drawstyle=style["drawstyle"])
        for line, label in zip(ax.lines[n_earlier:], labels, strict=True):
            line.set_label(f"stratum {stratum}: {label}" if fit.roles.strata else label)
        # Passing the lines shows labels that start with an underscore too.
        for text in ax.legend(handles=[*earlier, *ax.lines[n_earlier:]]).get_texts():
            text.set_parse_math(False)
        axes.append(ax)
    return axes if fit.roles.strata else axes[0]
