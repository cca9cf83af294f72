"""The fitter's methods that predict."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._curves.interval_methods import IntervalMethods
from pycox_dha._curves.query import Query
from pycox_dha._fitter import (
    _predict,
)
from pycox_dha._fitter._fit import Fit


class PredictionMethods(IntervalMethods):
    """Baselines, curves, risks and times, in lifelines' shapes."""

    _fit: Fit

    @property
    def timeline(self) -> np.ndarray:
        """The default times of predicted curves, shape (T,)."""
        return self._fit.default_times.copy()

    @property
    def baseline_cumulative_hazard_(self) -> pd.DataFrame:
        """The cumulative hazard at the mean covariates, by time (rows) and stratum (columns)."""
        return _predict.baseline_table(self._fit, "baseline cumulative hazard")

    @property
    def baseline_hazard_(self) -> pd.DataFrame:
        """The steps of `baseline_cumulative_hazard_`, in the same shape."""
        cumulative = _predict.baseline_table(self._fit, "baseline hazard")
        return cumulative - cumulative.shift(fill_value=0)

    @property
    def baseline_survival_(self) -> pd.DataFrame:
        """The survival at the mean covariates, by time (rows) and stratum (columns)."""
        return np.exp(-_predict.baseline_table(self._fit, "baseline survival"))

    def predict_log_partial_hazard(self, X: object) -> pd.Series:
        """Predict the log of each row's hazard relative to the mean training subject's.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.

        Returns
        -------
        Series of shape (n,)
            Higher is riskier.
        """
        df = _predict.new_rows(self._fit, X)
        return pd.Series(_predict.log_risks(self._fit, df), index=df.index)

    def predict_partial_hazard(self, X: object) -> pd.Series:
        """Predict each row's hazard relative to the mean training subject's.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.

        Returns
        -------
        Series of shape (n,)
            Predicted curves keep this order. Under reweighting they are calibrated, so their
            hazards need not be in these ratios.
        """
        return np.exp(self.predict_log_partial_hazard(X))

    def predict_survival_function(
        self,
        X: object,
        times: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        *,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Predict the chance of being event-free at each time, as step functions.

        Past the end of follow-up a curve stays flat, with an `ExtrapolationWarning`.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `timeline`.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        entry : array of shape (n,), optional
            For covariates that change: when each row starts to hold. It holds until its subject's
            next row.
        groups : array of shape (n,), optional
            With `entry`, the subject of each row. There is then one result for each subject, in
            order of first appearance.

        Returns
        -------
        DataFrame of shape (T, n)
            A row for each time, and a column for each row of `X`, with its label.
        """
        asked = _predict.query(self._fit, X, conditional_after, entry, groups)
        return _predict.curves(self._fit, *asked, times, survival=True)

    def predict_cumulative_hazard(
        self,
        X: object,
        times: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        *,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Predict the cumulative hazard, which is minus the log of survival.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `timeline`.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        entry : array of shape (n,), optional
            For covariates that change: when each row starts to hold. It holds until its subject's
            next row.
        groups : array of shape (n,), optional
            With `entry`, the subject of each row. There is then one result for each subject, in
            order of first appearance.

        Returns
        -------
        DataFrame of shape (T, n)
            A row for each time, and a column for each row of `X`, with its label.
        """
        asked = _predict.query(self._fit, X, conditional_after, entry, groups)
        return _predict.curves(self._fit, *asked, times, survival=False)

    def predict_risk(
        self,
        X: object,
        horizon: ArrayLike,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.Series:
        """Predict the chance of an event by a horizon.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.
        horizon : float or array of shape (n,)
            How far ahead to look: one time for all rows, or one for each.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        entry : array of shape (n,), optional
            For covariates that change: when each row starts to hold. It holds until its subject's
            next row.
        groups : array of shape (n,), optional
            With `entry`, the subject of each row. There is then one result for each subject, in
            order of first appearance.

        Returns
        -------
        Series of shape (n,)
            The risks, with the labels of `X`.
        """
        query, labels = _predict.query(self._fit, X, conditional_after, entry, groups)
        return pd.Series(query.risk(horizon), labels)

    def predict_percentile(
        self, X: object, p: float = 0.5, conditional_after: ArrayLike | None = None
    ) -> pd.Series | float:
        """Predict the time at which survival falls to `p`.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.
        p : float
            A survival probability, from 0 to 1.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.

        Returns
        -------
        Series of shape (n,), or a float for one row
            The times, or ``inf`` where survival stays above `p` throughout follow-up.
        """
        if not 0 <= p <= 1:
            raise ValueError(f"p must be a survival probability from 0 to 1, but is {p!r}.")
        query, labels = _predict.query(self._fit, X, conditional_after)
        return pd.Series(query.quantile(1 - p, ends=True), labels, name=p).squeeze()

    def predict_median(
        self, X: object, conditional_after: ArrayLike | None = None
    ) -> pd.Series | float:
        """Predict the median time to an event.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.

        Returns
        -------
        Series of shape (n,), or a float for one row
            The times, or ``inf`` where survival stays above one half throughout follow-up.
        """
        return self.predict_percentile(X, 0.5, conditional_after)

    def predict_restricted_mean(
        self,
        X: object,
        horizon: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        discount: float = 0.0,
    ) -> pd.Series:
        """Predict the mean event-free time up to a horizon: the area under the survival curve.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.
        horizon : float or array of shape (n,), optional
            How far ahead to count. The default is the end of the stratum's follow-up, but with
            `conditional_after` it must be given.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        discount : float
            A continuous rate per unit of time: a moment ``t`` ahead counts ``exp(-discount * t)``.

        Returns
        -------
        Series of shape (n,)
            The mean times, with the labels of `X`.
        """
        query, labels = _predict.query(self._fit, X, conditional_after)
        return pd.Series(query.restricted_mean(horizon, discount=discount), labels)

    def predict_expectation(
        self, X: object, conditional_after: ArrayLike | None = None
    ) -> pd.Series:
        """Predict the mean event-free time up to the end of the stratum's follow-up.

        Parameters
        ----------
        X : table of n rows
            The covariates. One row may be a Series. With no formula, an array of shape (n, p) will
            do.
        conditional_after : float or array of shape (n,), optional
            Refused unless 0. Use `predict_restricted_mean` with a horizon instead.

        Returns
        -------
        Series of shape (n,)
            The mean times, with the labels of `X`.
        """
        return self.predict_restricted_mean(X, conditional_after=conditional_after)

    def _query(self, X: object, conditional_after: ArrayLike | None = None) -> Query:
        return _predict.query(self._fit, X, conditional_after)[0]
