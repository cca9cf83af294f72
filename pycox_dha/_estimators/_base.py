"""What both estimators share: reading `X` and `y`, and scikit-survival's output conventions."""

from numbers import Integral
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator
from sklearn.utils import check_random_state
from sklearn.utils.validation import check_is_fitted
from sksurv.base import SurvivalAnalysisMixin
from sksurv.functions import StepFunction

from pycox_dha._data.checks import as_times, check_aligned, listed, per_row, remaining_times
from pycox_dha._data.subjects import repeat_counts
from pycox_dha._data.table import TableEncoder, as_frame
from pycox_dha._data.target import Target, as_target, subject_codes
from pycox_dha._maths.concordance import harrell


class AtTimes(StepFunction):
    """A curve that is known only at the times that were asked for."""

    def __call__(self, x: Any) -> Any:
        if not np.isin(x, self.x).all():
            raise ValueError(
                f"This curve was predicted at {listed(self.x)} only. Leave out `times` to get one "
                "that answers at any time."
            )
        return super().__call__(x)


class SurvivalEstimator(SurvivalAnalysisMixin, BaseEstimator):
    """A table encoder in front of a model. Subclasses supply the model."""

    random_state: Any
    device: Any
    encoder_: TableEncoder

    def fit(self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None) -> Self:
        """Fit the encoding and the model.

        Parameters
        ----------
        X : DataFrame or array of shape (n, columns)
            Numbers, booleans, text and categories, with or without gaps.
        y
            scikit-survival's structured array, or a DataFrame with ``duration``, ``event`` and
            optionally ``entry``.
        sample_weight : shape (n,), optional
            Non-negative weights. Only their ratios matter.
        groups : shape (n,), optional
            The subject of each start-stop row.
        """
        if y is None:
            raise ValueError("fit requires y to be passed, but the target y is None.")
        frame = as_frame(X)
        check_aligned(X, y, sample_weight, groups)
        target = as_target(y, n_causes=self._n_causes, n_rows=len(frame), weights=sample_weight)
        _refuse_outcome_columns(frame, target)
        subjects = None if groups is None else subject_codes(groups, target)
        if target.weights is not None and not (kept := target.weights > 0).all():
            frame, target = frame[kept], target.take(kept)
            subjects = None if subjects is None else pd.factorize(subjects[kept])[0]
        encoder = self._new_encoder().fit(frame)
        encoder.named_ = isinstance(X, pd.DataFrame)
        matrix = encoder.transform(frame)
        if subjects is None:
            matrix, target = repeat_counts(matrix, target)
        # Nothing is stored until the fit has succeeded, so a failure leaves an earlier one usable.
        self.__dict__.update(self._fit_model(matrix, target, subjects), encoder_=encoder)
        return self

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

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return Harrell's concordance of `predict`. A pair counts with both its weights."""
        check_aligned(X, y, sample_weight)
        risk = self.predict(X)
        target = as_target(y, n_rows=len(risk), weights=sample_weight)
        if target.entry is not None:
            raise ValueError("Harrell's concordance is not valid under delayed entry.")
        return harrell(target, risk)

    def predict_cumulative_hazard_function(
        self, X: Any, times: Any = None, return_array: bool = False, **options: Any
    ) -> np.ndarray:
        """Return the cumulative hazard. The arguments are as in `predict_survival_function`."""
        return self._curves(X, times, return_array, options, survival=False)

    def predict_survival_function(
        self, X: Any, times: Any = None, return_array: bool = False, **options: Any
    ) -> np.ndarray:
        """Return the probability of no event yet.

        Parameters
        ----------
        X : DataFrame or array of shape (n, columns)
        times
            The default is `unique_times_`.
        return_array
            Whether to return an array of shape (n, times), or else one callable a row.
        **options
            ``conditional_after``, the time that each row has survived, from which `times` then
            count. DHA also takes ``entry`` and ``groups``, which make the rows covariate paths.
        """
        return self._curves(X, times, return_array, options, survival=True)

    def predict_risk(self, X: Any, horizon: float, **options: Any) -> np.ndarray:
        """Return the probability of an event by `horizon`, shape (n,)."""
        times = per_row(horizon, 1, "horizon")
        return -np.expm1(-self.predict_cumulative_hazard_function(X, times, True, **options)[:, 0])

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.string = True
        return tags

    def _seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31 - 1))

    def _matrix(self, X: Any, options: dict[str, Any] | None = None) -> np.ndarray:
        check_is_fitted(self, "encoder_")
        check_aligned(X, *(options or {}).values())
        return self.encoder_.transform(X, type(self).__name__)

    def _curves(
        self, X: Any, times: Any, return_array: bool, options: dict[str, Any], survival: bool
    ) -> np.ndarray:
        if isinstance(times, bool):
            raise TypeError("The second argument is `times`. Write return_array=True.")
        matrix, after = self._matrix(X, options), options.get("conditional_after")

        def table(rows: Any, times: np.ndarray, **changed: Any) -> np.ndarray:
            values = self._cumulative_hazard(matrix[rows], times, options | changed)
            return np.exp(np.negative(values, out=values), out=values) if survival else values

        if times is None and after is not None:
            if return_array:
                raise ValueError("Give `times`, which count from conditional_after.")
            # Each curve gets the model's own times that its row has still to pass.
            after, functions = (
                per_row(after, len(matrix), "conditional_after"),
                np.empty(len(matrix), object),
            )
            for start, rows in pd.Series(after).groupby(after).indices.items():
                grid = remaining_times(self.unique_times_, start)
                functions[rows] = [
                    self._FUNCTION(grid, row) for row in table(rows, grid, conditional_after=start)
                ]
            return functions
        kind, grid = (
            (self._FUNCTION, self.unique_times_) if times is None else (AtTimes, as_times(times))
        )
        if return_array:
            return table(slice(None), grid)
        grid = np.unique(grid)
        return np.array([kind(grid, row) for row in table(slice(None), grid)], dtype=object)

    def _state(self) -> dict[str, Any]:
        check_is_fitted(self, "encoder_")
        parameters = self.get_params()
        if not isinstance(self.random_state, Integral):
            parameters["random_state"] = None
        parameters["device"] = None if self.device is None else str(self.device)
        return {"parameters": parameters, "encoder": self.encoder_.to_state()} | self._model_state()

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Self:
        parameters = {
            k: tuple(v) if isinstance(v, list) else v for k, v in state["parameters"].items()
        }
        estimator = cls(**parameters)
        estimator.encoder_ = TableEncoder.from_state(state["encoder"])
        estimator._set_model_state(state)
        return estimator

    # What a subclass supplies.

    _FUNCTION: type[StepFunction] = StepFunction

    @property
    def _n_causes(self) -> int:
        return 1

    def _new_encoder(self) -> TableEncoder:
        raise NotImplementedError

    def _fit_model(
        self,
        matrix: np.ndarray,
        target: Target,
        subjects: np.ndarray | None,
    ) -> dict[str, Any]:
        """Return the fitted attributes."""
        raise NotImplementedError

    def _cumulative_hazard(
        self, matrix: np.ndarray, times: np.ndarray, options: dict[str, Any]
    ) -> np.ndarray:
        """Return the cumulative hazard, shape (n, times)."""
        raise NotImplementedError

    def _model_state(self) -> dict[str, Any]:
        raise NotImplementedError

    def _set_model_state(self, state: dict[str, Any]) -> None:
        raise NotImplementedError


def _refuse_outcome_columns(frame: pd.DataFrame, target: Target) -> None:
    """Refuse a table from which the outcome was not dropped."""
    if len(frame) < 50:  # in so few rows a covariate can match by chance
        return
    for what, outcome in (("durations", target.durations), ("events", target.events)):
        varied = len(outcome) - np.count_nonzero(outcome == outcome[0]) >= 5
        for position in np.flatnonzero(
            (frame.iloc[:1] == outcome[0]).to_numpy(bool, na_value=False)
        ):
            column = frame.iloc[:, position]
            if varied and not column.hasnans and np.array_equal(column, outcome):
                raise ValueError(
                    f"Column {column.name!r} of X equals the {what} in y. Drop it from X."
                )
