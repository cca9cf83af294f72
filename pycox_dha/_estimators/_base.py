"""What both estimators share: reading `X` and `y`, and scikit-survival's output conventions."""

from collections.abc import Callable
from dataclasses import replace
from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from sksurv.base import SurvivalAnalysisMixin
from sksurv.functions import StepFunction

from pycox_dha._curves.interval_methods import IntervalMethods
from pycox_dha._curves.query import Query
from pycox_dha._curves.scope import Scope
from pycox_dha._data.checks import as_pandas, check_aligned, listed, per_row, warn_if_counts
from pycox_dha._data.histories import usual_span
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._data.subjects import repeat
from pycox_dha._data.table import TableEncoder, as_frame, refuse_outcome_columns
from pycox_dha._estimators._fitted import TableModel
from pycox_dha._maths.concordance import harrell
from pycox_dha._maths.threads import one_blas_thread

Seed = int | np.random.RandomState | None


class AtTimes(StepFunction):
    """A curve that is known only at the times that were asked for."""

    def __call__(self, x: Any) -> Any:
        if not np.isin(x, self.x).all():
            raise ValueError(
                f"This curve was predicted at {listed(self.x)} only. Leave out `times` to get one "
                "that answers at any time."
            )
        return super().__call__(x)


class SurvivalEstimator(IntervalMethods, SurvivalAnalysisMixin, BaseEstimator):
    """A table encoder in front of a model. Subclasses supply the model."""

    random_state: Seed
    device: str | None
    gamma_: float
    _fitted: TableModel

    @one_blas_thread()
    def fit(
        self,
        X: Any,
        y: object,
        sample_weight: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        frequency: ArrayLike | None = None,
    ) -> Self:
        """Fit the model. A fit that fails leaves the earlier one in place.

        Parameters
        ----------
        X : table or array of n rows
            The covariates: numbers, booleans, text and categories, with or without missing values.
            A table may be from pandas, polars or pyarrow.
        y : structured array or table of n rows
            scikit-survival's array, or a table with ``duration``, ``event`` and optionally
            ``entry``. `DHASurvivalAnalysis` also takes the bounds ``lower`` and ``upper`` in place
            of ``duration``.
        sample_weight : array of shape (n,), optional
            Sampling weights. Only their ratios matter, and 0 drops a row.
        groups : array of shape (n,), optional
            The subject of each row, if some subjects have several rows.
        frequency : array of shape (n,), optional
            How many identical people each row stands for. The fit is that of the repeated rows.

        Returns
        -------
        self
            The fitted estimator.
        """
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None.")
        frame = as_frame(X)
        check_aligned(X, y, sample_weight, groups, frequency)
        outcome = as_outcome(
            y,
            n_causes=self._n_causes,
            n_rows=len(frame),
            weights=sample_weight,
            groups=groups,
            intervals=self._INTERVALS,
        )
        refuse_outcome_columns(frame, outcome)
        if (weights := outcome.weights) is not None:
            if groups is None:
                warn_if_counts(weights, frame, "`frequency=`", UserWarning)
            # As fractions, which the model inside cannot take for counts.
            outcome = replace(outcome, weights=weights / (2 * weights.max()))
        rows, people = repeat(outcome, frequency)
        frame = frame if people is outcome else frame.iloc[rows]
        encoder = self._new_encoder().fit(frame, subjects=people.subjects)
        encoder.named_ = isinstance(as_pandas(X), pd.DataFrame)
        matrix = encoder.transform(frame)
        # Nothing is stored until the fit has succeeded, so a failure leaves an earlier one usable.
        model, others = self._fit_model(matrix, people, encoder)
        fitted = TableModel(encoder, model, Scope(usual_span([matrix], people)))
        self.__dict__.update(others, _fitted=fitted)
        return self

    @property
    def encoder_(self) -> TableEncoder:
        """What turns a table into the model's matrix, by imputing, scaling and coding levels."""
        return self._fitted.encoder

    @property
    def n_features_in_(self) -> int:
        """The number of columns of `X`."""
        return len(self.encoder_.columns_)

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The names of the columns of `X`, if it was a DataFrame with text names."""
        if not all(isinstance(name, str) for name in self.encoder_.columns_):
            raise AttributeError("X had no column names.")
        return np.array(self.encoder_.columns_, dtype=object)

    def score(self, X: Any, y: object, sample_weight: ArrayLike | None = None) -> float:
        """Return Harrell's concordance between `predict` and the outcome.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        y : structured array or table of n rows
            The outcome, as for `fit`.
        sample_weight : array of shape (n,), optional
            Sampling weights. A pair of rows counts with the product of its two.

        Returns
        -------
        float
            From 0 to 1, where 0.5 is chance.
        """
        check_aligned(X, y, sample_weight)
        risk = self.predict(X)
        outcome = as_outcome(y, n_rows=len(risk), weights=sample_weight)
        if outcome.entry is not None:
            raise ValueError("Harrell's concordance is not valid under delayed entry.")
        return harrell(outcome, risk)

    def predict_cumulative_hazard_function(
        self,
        X: Any,
        times: ArrayLike | None = None,
        return_array: bool = False,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Predict the cumulative hazard, which is minus the log of survival.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `unique_times_`.
        return_array : bool
            Whether to return an array of values, rather than a function for each row.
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
        ndarray
            n functions of time, or with `return_array` values of shape (n, T).
        """
        asked = conditional_after, entry, groups
        return self._curves(Query.cumulative_hazard, X, times, return_array, *asked)

    def predict_survival_function(
        self,
        X: Any,
        times: ArrayLike | None = None,
        return_array: bool = False,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Predict the chance of being free of any event at each time.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `unique_times_`.
        return_array : bool
            Whether to return an array of values, rather than a function for each row.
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
        ndarray
            n functions of time, or with `return_array` values of shape (n, T). Given `times`, a
            function answers at those times only.
        """
        asked = conditional_after, entry, groups
        return self._curves(Query.survival, X, times, return_array, *asked)

    def predict_risk(
        self,
        X: Any,
        horizon: ArrayLike,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Predict the chance of an event by a horizon.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        horizon : float or array of shape (n,)
            How far ahead to look: one time for all rows, or one for each.
        cause : int, optional
            One of the competing causes, counted from 1. The default is any event.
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
        ndarray of shape (n,)
            The risks. With a `cause`, they are its cumulative incidence.
        """
        return self._query(X, conditional_after, entry, groups).risk(horizon, cause)

    def predict_quantile(
        self, X: Any, q: ArrayLike, *, conditional_after: ArrayLike | None = None
    ) -> np.ndarray:
        """Predict the time by which the risk of an event reaches `q`.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        q : float or array of shape (Q,)
            Risks above 0 and below 1.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.

        Returns
        -------
        ndarray of shape (n,) or (n, Q)
            The times, or ``inf`` where the risk stays below `q` throughout follow-up.
        """
        return self._query(X, conditional_after).quantile(q)

    def predict_median(self, X: Any, conditional_after: ArrayLike | None = None) -> np.ndarray:
        """Predict the median time to an event.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.

        Returns
        -------
        ndarray of shape (n,)
            The times, or ``inf`` where survival stays above one half throughout follow-up.
        """
        return self._query(X, conditional_after).quantile(0.5)

    def predict_restricted_mean(
        self,
        X: Any,
        horizon: ArrayLike | None = None,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
        discount: float = 0.0,
    ) -> np.ndarray:
        """Predict the mean event-free time up to a horizon: the area under the survival curve.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        horizon : float or array of shape (n,), optional
            How far ahead to count. The default is the end of follow-up, but with
            `conditional_after` it must be given.
        cause : int, optional
            One of the competing causes, counted from 1. The default is any event.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        discount : float
            A continuous rate per unit of time: a moment ``t`` ahead counts ``exp(-discount * t)``.

        Returns
        -------
        ndarray of shape (n,)
            The mean times. With a `cause`, each is the horizon less the time lost to that cause.
        """
        return self._query(X, conditional_after).restricted_mean(horizon, cause, discount)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _matrix(self, X: Any) -> np.ndarray:
        check_is_fitted(self, "encoder_")
        return self.encoder_.transform(X, type(self).__name__)

    def _query(self, X: Any, *asked: ArrayLike | None) -> Query:
        check_is_fitted(self, "encoder_")
        return self._fitted.query(X, *asked, owner=type(self).__name__)

    @property
    def _scope(self) -> Scope:
        return self._fitted.scope

    @_scope.setter
    def _scope(self, scope: Scope) -> None:
        self._fitted = replace(self._fitted, scope=scope)

    def _curves(
        self,
        ask: Callable[[Query, np.ndarray], np.ndarray],
        X: Any,
        times: ArrayLike | None,
        return_array: bool,
        after: ArrayLike | None,
        entry: ArrayLike | None,
        groups: ArrayLike | None,
    ) -> np.ndarray:
        if isinstance(times, bool):
            raise TypeError("The second argument is `times`. Write return_array=True.")
        if times is not None or after is None:
            query = self._query(X, after, entry, groups)
            if return_array:
                return ask(query, query.times(times))
            kind, grid = self._FUNCTION if times is None else AtTimes, np.unique(query.times(times))
            return np.array([kind(grid, row) for row in ask(query, grid)], dtype=object)
        if return_array:
            raise ValueError("Give `times`, which count from conditional_after.")
        # Each curve gets the model's own times that its row has still to pass.
        check_aligned(X, after)
        matrix = self._matrix(X)
        starts = per_row(after, len(matrix), "conditional_after")
        curves = np.empty(len(matrix), object)
        for start, rows in pd.Series(starts).groupby(starts).indices.items():
            query = Query(self._fitted.source(matrix[rows]), start, entry, groups)
            grid = query.times(None)
            curves[rows] = [self._FUNCTION(grid, row) for row in ask(query, grid)]
        return curves

    def _to_file(self) -> dict[str, Any]:
        check_is_fitted(self, "encoder_")
        parameters = self.get_params() | {"device": None}  # `load` chooses the device
        if not isinstance(self.random_state, Integral):
            parameters["random_state"] = None
        others = {name: getattr(self, name) for name in self._SAVED}
        return {"parameters": parameters, "fitted": self._fitted, "others": others}

    @classmethod
    def _from_file(cls, state: dict[str, Any], device: str | None) -> Self:
        estimator = cls(**state["parameters"] | {"device": device})
        estimator.__dict__.update({name: state["others"][name] for name in cls._SAVED})
        estimator._fitted = state["fitted"]
        return estimator

    # What a subclass supplies.

    _FUNCTION: type[StepFunction] = StepFunction
    _SAVED: tuple[str, ...] = ("gamma_",)  # the attributes that `_fit_model` gives
    _INTERVALS = False  # whether it takes interval censoring

    @property
    def _n_causes(self) -> int:
        return 1

    def _new_encoder(self) -> TableEncoder:
        raise NotImplementedError

    def _fit_model(
        self, matrix: np.ndarray, outcome: Outcome, encoder: TableEncoder
    ) -> tuple[Any, dict[str, Any]]:
        """Return the model of a `TableModel`, and the other fitted attributes."""
        raise NotImplementedError
