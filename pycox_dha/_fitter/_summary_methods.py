"""The fitter's methods that describe its coefficients, and need no rows."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from lifelines.exceptions import StatError
from lifelines.statistics import StatisticalResult
from numpy.typing import ArrayLike

from pycox_dha._fitter import (
    _host,
    _plots,
    _ratios,
    _report,
)
from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._sample import Columns

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class SummaryMethods:
    """Tables, tests and plots of the coefficients."""

    _fit: Fit
    alpha: float
    log_likelihood_: float
    params_: pd.Series
    standard_errors_: pd.Series

    @property
    def hazard_ratios_(self) -> pd.Series:
        """The exponential of each coefficient, shape (p,)."""
        return np.exp(self.params_).rename("exp(coef)")

    @property
    def confidence_intervals_(self) -> pd.DataFrame:
        """The Wald limits of the coefficients, shape (p, 2)."""
        return _report.wald_limits(self.params_, self.standard_errors_, self.alpha)

    @property
    def summary(self) -> pd.DataFrame:
        """A row for each coefficient, with its hazard ratio, Wald interval and p-value."""
        return _report.coefficient_table(self.params_, self.standard_errors_, self.alpha)

    def print_summary(
        self,
        decimals: int = 2,
        style: str | None = None,
        columns: Sequence[Hashable] | None = None,
        **kwargs: object,
    ) -> None:
        """Print the coefficients, with the strength of reweighting and why it was chosen.

        Parameters
        ----------
        decimals : int
            How many decimals to show.
        style : str, optional
            ``"ascii"``, ``"html"`` or ``"latex"``. The default is HTML in a notebook, and ASCII
            elsewhere.
        columns : list, optional
            The columns of `summary` to show. The default is all.
        **kwargs
            Further lines for the header, as ``name=value``.
        """
        lines = _report.headers(self._fit, decimals), _report.footers(self._fit, decimals)
        _host.SummaryPrinter(self, *lines, decimals, columns, kwargs).print(style=style)

    def hazard_ratio_table(
        self,
        columns: Columns = None,
        *,
        labels: Mapping[Hashable, str] | None = None,
        value_labels: Mapping[Hashable, Mapping[Any, str]] | None = None,
        units: Mapping[Hashable, _ratios.Unit] | None = None,
        values: Mapping[Hashable, Sequence[Any]] | None = None,
        reference: Mapping[Hashable, Any] | None = None,
        level: float | None = None,
    ) -> pd.DataFrame:
        """Return hazard ratios in your own columns and levels, as a paper reports them.

        Each compares two people who differ in one column, so the formula's coding changes no ratio.

        Parameters
        ----------
        columns : column name or list, optional
            The columns to show, in order. The default is all.
        labels : dict, optional
            Other names for columns, such as ``{"fin": "Aid"}``.
        value_labels : dict, optional
            Other names for levels, such as ``{"fin": {0: "No", 1: "Yes"}}``.
        units : dict, optional
            A step, a unit's name, or both, such as ``{"age": (10, "years")}``.
        values : dict, optional
            The levels or numbers to show, such as ``{"age": [50, 40, 70]}``. The first is the
            reference, unless `reference` names another.
        reference : dict, optional
            What the others are compared with, such as ``{"stage": "II"}``.
        level : float, optional
            The confidence of the intervals. The default is ``1 - alpha``.

        Returns
        -------
        DataFrame
            ``column``, its ``label``, the ``value`` as text, the values of interacting columns that
            are ``given``, ``n`` people and their ``events``, ``hazard_ratio``, ``lower``,
            ``upper``, ``p``, and a ``note`` that says why a row has no interval.
        """
        choices = _ratios.Choices(labels, value_labels, units, values, reference)
        level = 1 - self.alpha if level is None else level
        return _ratios.ratio_table(self._fit, columns, choices, level)

    def wald_test(self, columns: Columns = None) -> StatisticalResult:
        """Test that some columns have no effect, by their levels, splines and interactions.

        Coefficients that have no standard error are left out.

        Parameters
        ----------
        columns : column name or list, optional
            The columns to test together. The default is all.

        Returns
        -------
        lifelines.statistics.StatisticalResult
            With ``test_statistic``, ``degrees_freedom`` and ``p_value``.
        """
        return _report.wald_test(self._fit, columns)

    def log_likelihood_ratio_test(self) -> StatisticalResult:
        """Test that every coefficient is zero, by the likelihood ratio.

        Returns
        -------
        lifelines.statistics.StatisticalResult
            With ``test_statistic``, ``degrees_freedom`` and ``p_value``.

        Raises
        ------
        lifelines.exceptions.StatError
            With weights, clusters, a penalty or `gamma_` above 1. Use `wald_test` then.
        """
        self._require_likelihood("The likelihood-ratio test", "`wald_test()`")
        statistic = 2 * (self.log_likelihood_ - self._fit.estimate.null_log_likelihood)
        return _report.chi_squared_result(statistic, len(self.params_), "log-likelihood ratio test")

    @property
    def AIC_partial_(self) -> float:
        """The AIC, for a fit with `gamma_` 1 and no weights, clusters or penalty."""
        self._require_likelihood("The AIC", "`score` on held-out rows")
        return 2 * (len(self.params_) - self.log_likelihood_)

    def plot(
        self,
        columns: Sequence[Hashable] | None = None,
        hazard_ratios: bool = False,
        ax: "Axes | None" = None,
        **style: object,
    ) -> "Axes":
        """Draw lifelines' forest plot of the coefficients and their intervals.

        Parameters
        ----------
        columns : list, optional
            The covariates to show, as `params_` names them. The default is all.
        hazard_ratios : bool
            Whether to show the ratios, rather than their logs.
        ax : Axes, optional
            Where to draw. The default is the current axes.
        **style
            Passed to matplotlib's ``errorbar``.

        Returns
        -------
        Axes
            The axes that were drawn on.
        """
        drawn = _host.forest_plot(self, columns, hazard_ratios, ax, **style)
        for text in drawn.get_yticklabels():
            text.set_parse_math(False)
        return drawn

    def plot_partial_effects_on_outcome(
        self,
        covariates: Columns,
        values: ArrayLike,
        plot_baseline: bool = True,
        y: str = "survival_function",
        **kwargs: object,
    ) -> "Axes | list[Axes]":
        """Draw curves for chosen values of some columns, with the rest at their median or mode.

        Parameters
        ----------
        covariates : column name or list of k
            The columns to vary.
        values : array of shape (n_curves,) or (n_curves, k)
            Their values for each curve.
        plot_baseline : bool
            Whether to add the curve with every column at its median or mode.
        y : str
            ``"survival_function"`` or ``"cumulative_hazard"``.
        **kwargs
            Passed to pandas' ``DataFrame.plot``.

        Returns
        -------
        Axes or list of Axes
            The axes that were drawn on: with strata, those of each.
        """
        return _plots.plot_partial_effects(self._fit, covariates, values, plot_baseline, y, kwargs)

    def _coefficient_labels(self) -> dict[Hashable, str]:
        return _ratios.coefficient_labels(self._fit)

    def _require_likelihood(self, statistic: str, instead: str) -> None:
        fit = self._fit
        if fit.estimate.gamma > 1 or fit.roles.is_designed or np.any(fit.settings.penalizer):
            raise StatError(
                f"{statistic} is not valid with weights, clusters or a penalty, and gamma_ is "
                f"{fit.estimate.gamma:.3g}. Use {instead}, or `unweighted_` if gamma is the only "
                "obstacle."
            )
