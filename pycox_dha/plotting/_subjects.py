"""The curves of a few subjects, from the start, given survival so far, or along paths."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._curves.paths import Paths
from pycox_dha._data.checks import (
    ExtrapolationWarning,
    as_numbers,
    as_times,
    check_aligned,
    per_row,
    refuse_rows,
)
from pycox_dha._data.outcome import group_codes
from pycox_dha._scoring._host_curves import predict_curves
from pycox_dha._scoring._hosts import Model, Rows, comes_from
from pycox_dha._scoring._predictions import Predictions

_EVEN_TIMES = 600
_MOST_CURVES = 500


class Subjects:
    """What the curve plots draw. The parameters are those of `plotting.plot_survival`.

    Attributes
    ----------
    times : shape (T,)
        Ascending. They count from `after`.
    names : one for each curve
    after : shape (subjects,), or None
        The time already survived.
    follows_paths : bool
    """

    def __init__(
        self,
        model: Model,
        X: Rows,
        times: ArrayLike | None,
        conditional_after: ArrayLike | None,
        entry: ArrayLike | None,
        groups: ArrayLike | None,
    ) -> None:
        check_aligned(X, conditional_after, entry, groups)
        times = None if times is None else as_times(times)
        self._source = source = Predictions(model, X, times=times)
        self._is_ours, n_rows = comes_from(source.model, "pycox_dha"), source.n_rows
        self.names: Sequence[object] = range(n_rows)
        if isinstance(model, pd.DataFrame) or isinstance(X, pd.DataFrame):
            self.names = model.columns if isinstance(model, pd.DataFrame) else X.index
        self.after, self._asked = None, {}
        self._first: float | np.ndarray = 0.0  # where each curve begins, and ends
        self._last: float | np.ndarray = np.inf
        if conditional_after is not None:
            if source.table is not None and not isinstance(model, pd.DataFrame):
                raise ValueError(
                    "conditional_after needs whole curves, but an array holds predictions only at "
                    "`times`. Give the model, or a time x subject DataFrame."
                )
            self.after = per_row(conditional_after, n_rows, "conditional_after")
            self._asked["conditional_after"] = self.after
        self.follows_paths = entry is not None or groups is not None
        if self.follows_paths:
            if not self._is_ours:
                raise TypeError(
                    "entry= and groups= need a model of this package, which can follow covariates "
                    "that change. For a late start alone, give conditional_after=."
                )
            paths = Paths(entry, groups)
            codes = group_codes(np.asarray(groups), n_rows)[0]
            self._asked |= {"entry": paths.start, "groups": codes}
            self.names = paths.subjects
            self._first = pd.Series(paths.start).groupby(codes).min().to_numpy()
        if not 0 < len(self.names) <= _MOST_CURVES:
            raise ValueError(f"Pick 1 to {_MOST_CURVES} subjects to draw, not {len(self.names):,}.")
        self._is_default = times is None
        self.times = self._default_times() if times is None else np.unique(times)

    def incidence(self) -> np.ndarray:
        """Return the cumulative incidence, shape (causes, T, subjects)."""
        return self._within_follow_up(lambda: 1 - self._free())

    def limits(self, level: float, cause: int | None) -> np.ndarray | None:
        """Return the lower and upper limits of the risk, (2, T, subjects), if the model has any."""
        with warnings.catch_warnings(action="ignore"):  # The same rows and times have just warned.
            query = self._source.query_with_errors(self.after)
            if query is None or self.follows_paths:
                return None
            return self._within_follow_up(
                lambda: np.array(query.risk_interval(self.times, level, cause)[1:]).swapaxes(1, 2)
            )

    def rate(self, method: str, cause: int | None) -> np.ndarray:
        """Return what the model's `method` gives, or the part of it due to `cause`: (T, subjects).

        A cause has the same share of the density as of the hazard.
        """
        model = self._source.model
        if not (hasattr(model, "predict_density") and hasattr(model, method)):
            raise TypeError(
                "Hazard and density curves need a DHA model. For other models use `plot_survival`."
            )
        if self._is_default:
            # Events recorded at 0 make a spike too thin to see and tall enough to flatten the rest.
            self.times = self.times[self.times >= self.times[-1] / _EVEN_TIMES]
        values = self._within_follow_up(lambda: self._ask(method))
        if cause is None:
            return values
        with warnings.catch_warnings(action="ignore"):  # The same rows and times have just warned.
            own, total = (self._ask("predict_hazard", cause=k) for k in (cause, None))
        return values * own / np.where(total > 0, total, 1)

    def _ask(self, method: str, **options: int | None) -> np.ndarray:
        predict = getattr(self._source.model, method)
        values = predict(self._source.X, times=self.times, **self._asked, **options)
        return as_numbers(values, method).T

    def _free(self) -> np.ndarray:
        """Return the chance of being free of each cause, shape (causes, T, subjects)."""
        source = self._source
        if self._is_ours and self._asked:
            return predict_curves(source.model, source.X, self.times, **self._asked).values
        if self.after is not None:
            rows = np.arange(source.n_rows)
            free = source.at(self.after)[:, rows, rows]
            doomed, advice = 1 - (1 - free).sum(axis=0) < 1e-12, "Give an earlier one."
            refuse_rows(
                doomed, self.after, "There is no chance of surviving to conditional_after", advice
            )
        return source.given(self.after).at(self.times)

    def _within_follow_up(self, predict: Callable[[], np.ndarray]) -> np.ndarray:
        """Return `predict()`, shape (..., T, subjects), with NaN outside each subject's span."""
        with warnings.catch_warnings():
            if np.isfinite(self._last).all():  # What lies past the follow-up is not drawn.
                warnings.simplefilter("ignore", ExtrapolationWarning)
            values = predict()
        times = self.times[:, None]
        return np.where((times >= self._first) & (times <= self._last), values, np.nan)

    def _default_times(self) -> np.ndarray:
        """Space times evenly over follow-up, with more where the model's own times are dense."""
        if not len(own := self._source.own_times()):
            raise ValueError("The model does not say how long its follow-up is. Give `times`.")
        if (latest := np.max(self._first if self.after is None else self.after)) > own.max():
            raise ValueError(
                f"A curve begins at {latest:g}, but the model's follow-up ends at {own.max():g}. "
                "Give an earlier conditional_after or entry, or give `times` to extrapolate."
            )
        if self.after is not None:
            self._last = own.max() - self.after
            own = own[own >= self.after.min()] - self.after.min()
        return np.union1d(
            np.linspace(0, own.max(), _EVEN_TIMES), np.quantile(own, np.linspace(0, 1, 200))
        )
