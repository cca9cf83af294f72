"""The fitter's methods that judge a fit against rows that the caller brings."""

from collections.abc import Hashable, Iterable
from typing import TYPE_CHECKING

import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times
from pycox_dha._fitter import (
    _diagnostics,
    _gamma_path,
    _host,
    _significance,
)
from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._sample import as_table

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class CheckMethods:
    """Scores, residuals, and tests of proportional hazards and of reweighting."""

    _fit: Fit
    alpha: float

    def score(self, df: object, scoring_method: str = "log_likelihood") -> float:
        """Score the model without the harmonic weights, so that any two fits can be compared.

        Parameters
        ----------
        df : table
            Rows with the columns that `fit` used.
        scoring_method : str
            ``"log_likelihood"`` for the log partial likelihood per subject, or
            ``"concordance_index"`` for Harrell's C.

        Returns
        -------
        float
            Higher is better.
        """
        return _diagnostics.score(self._fit, as_table(df), scoring_method)

    def compute_residuals(self, training_dataframe: object, kind: str) -> pd.DataFrame:
        """Return residuals in the order of the rows given, with their labels.

        Parameters
        ----------
        training_dataframe : table of n rows
            The rows that were fitted, in any order. Martingale and deviance residuals take any
            rows.
        kind : str
            ``"martingale"``, ``"deviance"``, ``"schoenfeld"``, ``"scaled_schoenfeld"``, ``"score"``
            or ``"delta_beta"``.

        Returns
        -------
        DataFrame
            Martingale and deviance residuals stand beside the outcome, shape (n, 3). The others
            have shape (n, p), but Schoenfeld's have a row for each event only.
        """
        return _diagnostics.residuals(self._fit, as_table(training_dataframe), kind)

    def proportional_hazard_test(
        self, training_df: object, time_transform: str = "km", *, robust: bool | None = None
    ) -> pd.DataFrame:
        """Test whether each column's effect drifts with time, as R's ``cox.zph`` does.

        Like `check_assumptions`, this tests the unweighted fit.

        Parameters
        ----------
        training_df : table
            The rows that were fitted, in any order.
        time_transform : str
            The function of time along which an effect may drift: ``"km"``, ``"rank"``,
            ``"identity"`` or ``"log"``.
        robust : bool, optional
            Whether to take the variance from the residuals, which R never does. The default does
            with sampling weights, or if a cluster has several events.

        Returns
        -------
        DataFrame
            ``statistic``, ``df`` and ``p`` for each column, and last for ``"(global)"``.
        """
        df = as_table(training_df)
        return _significance.proportional_hazards(self._fit, df, time_transform, robust)

    def check_assumptions(
        self,
        training_df: object,
        advice: bool = True,
        show_plots: bool = False,
        p_value_threshold: float = 0.01,
        plot_n_bootstraps: int = 15,
        columns: Iterable[Hashable] | None = None,
        raise_on_fail: bool = False,
    ) -> "list[list[Axes]]":
        """Print lifelines' check of proportional hazards, for the unweighted fit.

        Under the harmonic weights that test would reject too often.

        Parameters
        ----------
        training_df : table
            The rows that were fitted, in any order.
        advice : bool
            Whether to print advice on each covariate that fails.
        show_plots : bool
            Whether to plot the scaled Schoenfeld residuals against time.
        p_value_threshold : float
            The p-value below which a covariate fails.
        plot_n_bootstraps : int
            How many resampled trend lines each plot has.
        columns : list, optional
            The covariates to check, as `params_` names them. The default is all.
        raise_on_fail : bool
            Whether to raise an error if a covariate fails.

        Returns
        -------
        list of lists of Axes
            Those of each figure that was drawn.
        """
        from matplotlib import rc_context

        check = _diagnostics.hazard_check(self._fit, as_table(training_df))
        names = None if columns is None else [str(name) for name in columns]
        options = advice, show_plots, p_value_threshold, plot_n_bootstraps, names, raise_on_fail
        with rc_context({"text.parse_math": False}):
            return check.check_assumptions(check.rows, *options)

    def compute_followup_hazard_ratios(
        self, training_df: object, followup_times: Iterable[float]
    ) -> pd.DataFrame:
        """Fit the model again with follow-up cut at each time, to see how the ratios move.

        Parameters
        ----------
        training_df : table
            The rows that were fitted, in any order.
        followup_times : array of shape (T,)
            The times at which to cut.

        Returns
        -------
        DataFrame of shape (T, p)
            The hazard ratios. Under ``gamma="auto"`` each cut gets the strength that its events
            support, which ``attrs["gamma"]`` lists.
        """
        times = as_times(list(followup_times), "followup_times")
        with _host.error_types():
            return _diagnostics.followup_ratios(self._fit, as_table(training_df), times)

    def reweighting_test(self, training_df: object) -> pd.DataFrame:
        """Test whether reweighting changed the coefficients by more than chance.

        Both fits estimate the same coefficients if the Cox model is true, so a small ``p`` says
        that it lacks a term. This needs `gamma_` above 1.

        Parameters
        ----------
        training_df : table
            The rows that were fitted, in any order.

        Returns
        -------
        DataFrame
            For each coefficient its ``unweighted`` and ``reweighted`` values and their
            ``difference``. Then ``statistic``, ``df`` and ``p``, also for ``"(global)"``.
        """
        return _significance.reweighting(self._fit, as_table(training_df))

    def gamma_path(
        self,
        df: object,
        gammas: ArrayLike | None = None,
        *,
        cv: int = 5,
        groups: ArrayLike | None = None,
        level: float | None = None,
        random_state: int | None = 0,
    ) -> pd.DataFrame:
        """Cross-validate this model at several `gammas`, to see whether reweighting pays.

        The gain is in held-out log partial likelihood per event, over the ordinary Cox fit, and
        without the harmonic weights. Low and high risk lie either side of the median score of the
        ordinary fit to the other folds.

        Parameters
        ----------
        df : table
            Rows with the columns that `fit` used.
        gammas : array, optional
            The strengths to try. The default is those that ``"auto"`` chooses from. 1 is always
            included.
        cv : int
            The number of folds. Clusters, matched sets and likely copies stay in one.
        groups : array of shape (n,), optional
            Marks further rows that belong in one fold.
        level : float, optional
            The confidence of the intervals. The default is ``1 - alpha``.
        random_state : int, optional
            Seeds the folds.

        Returns
        -------
        DataFrame
            For each ``risk_group`` (``"low"``, ``"high"``, ``"all"``) and ``gamma``: the held-out
            ``events``, and the ``gain`` with its ``se``, ``lower`` and ``upper``.
        """
        level = 1 - self.alpha if level is None else level
        options = gammas, cv, groups, level, random_state
        return _gamma_path.gamma_path(self._fit, as_table(df), *options)
