"""The methods for confidence intervals that the fitter and both estimators offer."""

from numpy.typing import ArrayLike

from pycox_dha._curves.errors import Interval
from pycox_dha._curves.query import Query


class IntervalMethods:
    """Predictions with confidence limits, for a model that supplies `_query`."""

    def predict_risk_interval(
        self,
        X: object,
        times: ArrayLike,
        level: float = 0.95,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
    ) -> Interval:
        """Predict the chance of an event by each time, with confidence limits.

        The limits are for the true risk among people with these covariates, at one time. They allow
        for the estimated effects, the baseline and any harmonic weights.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        times : float or array of shape (T,)
            The times to predict at.
        level : float
            The confidence of the limits.
        cause : int, optional
            One of the competing causes, counted from 1. The default is any event.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.

        Returns
        -------
        estimate : ndarray of shape (n, T)
            The risk of each row by each time.
        lower : ndarray of shape (n, T)
            Its lower limit.
        upper : ndarray of shape (n, T)
            Its upper limit.
        """
        return self._query(X, conditional_after).risk_interval(times, level, cause)

    def predict_restricted_mean_interval(
        self,
        X: object,
        horizon: ArrayLike | None = None,
        level: float = 0.95,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
        discount: float = 0.0,
    ) -> Interval:
        """Predict the mean event-free time up to a horizon, with confidence limits.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        horizon : float or array of shape (n,), optional
            How far ahead to count. The default is the end of follow-up, but with
            `conditional_after` it must be given.
        level : float
            The confidence of the limits.
        cause : int, optional
            One of the competing causes, counted from 1. The default is any event.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        discount : float
            A continuous rate per unit of time: a moment ``t`` ahead counts ``exp(-discount * t)``.

        Returns
        -------
        estimate : ndarray of shape (n,)
            The values of `predict_restricted_mean`.
        lower : ndarray of shape (n,)
            Their lower limits.
        upper : ndarray of shape (n,)
            Their upper limits.
        """
        return self._query(X, conditional_after).restricted_mean_interval(
            horizon, level, cause, discount
        )

    def _query(self, X: object, conditional_after: ArrayLike | None = None) -> Query:
        raise NotImplementedError
