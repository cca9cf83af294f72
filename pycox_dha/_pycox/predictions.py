"""The predictions that `DHA` and `HarmonicCoxPH` share."""

from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from pycox_dha._curves.query import Query
from pycox_dha._curves.scope import Scope
from pycox_dha._pycox.arguments import with_shared_arguments
from pycox_dha._torch.inputs import leaves, row_labels, wants_numpy

Values = np.ndarray | Tensor


@with_shared_arguments
class Predictions:
    """Puts a `Query` to an objective, and returns the answer in the type of the input."""

    _objective: Any

    def predict_cumulative_hazard(
        self,
        input: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
    ) -> Values:
        """Return the cumulative hazard of any cause, shape (subjects, times)."""
        query = self._query(input, conditional_after, entry, groups, batch_size)
        return self._like(input, query.cumulative_hazard(times), numpy)

    def predict_risk(
        self,
        input: Any,
        horizon: ArrayLike,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
    ) -> Values:
        """Return the chance of an event by one `horizon`, or by each row's, shape (subjects,).

        With a `cause`, that is its cumulative incidence.
        """
        query = self._query(input, conditional_after, entry, groups, batch_size)
        return self._like(input, query.risk(horizon, cause), numpy)

    def predict_quantile(
        self,
        input: Any,
        q: ArrayLike = 0.5,
        *,
        conditional_after: ArrayLike | None = None,
        entry: None = None,
        groups: None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
    ) -> Values:
        """Return when the risk reaches `q`, by default the median, or `inf` if not in follow-up.

        The shape is (subjects,) for one `q`, and otherwise (subjects, len(q)).

        Parameters
        ----------
        q
            One risk or several, each between 0 and 1.
        entry, groups
            Must be None: this is not available along a covariate path.
        """
        query = self._query(input, conditional_after, entry, groups, batch_size)
        return self._like(input, query.quantile(q), numpy)

    predict_median = predict_quantile

    def predict_restricted_mean(
        self,
        input: Any,
        horizon: ArrayLike | None = None,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
        discount: float = 0.0,
        entry: None = None,
        groups: None = None,
        batch_size: int | None = None,
        numpy: bool | None = None,
    ) -> Values:
        """Return the mean event-free time up to one `horizon`, or each row's, shape (subjects,).

        Parameters
        ----------
        horizon
            How far to count, by default to the end of follow-up. `conditional_after` needs one.
        cause
            Counts only this cause's events, so the rest of the horizon is the time lost to it.
        discount
            A continuous rate per unit of time: a moment t ahead counts ``exp(-discount * t)``.
        entry, groups
            Must be None: this is not available along a covariate path.
        """
        query = self._query(input, conditional_after, entry, groups, batch_size)
        return self._like(input, query.restricted_mean(horizon, cause, discount), numpy)

    @property
    def _scope(self) -> Scope:
        return self._objective.scope

    @_scope.setter
    def _scope(self, scope: Scope) -> None:
        self._objective.scope = scope

    def _query(
        self,
        input: Any,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        batch_size: int | None = None,
        eval_: bool = True,
    ) -> Query:
        source = self._objective.source(input, batch_size, eval_)
        return Query(source, conditional_after, entry, groups, covariates=leaves(input))

    def _like(
        self, input: Any, values: np.ndarray, numpy: bool | None, to_cpu: bool = False
    ) -> Values:
        if wants_numpy(input, numpy):
            return values
        device = self._objective.device  # of which Apple's has no double precision
        return torch.from_numpy(values).to("cpu" if to_cpu or device.type == "mps" else device)


def curve_frame(
    query: Query,
    ask: Callable[[np.ndarray], np.ndarray],
    input: Any,
    times: ArrayLike | None,
    max_duration: float | None,
) -> pd.DataFrame:
    """Return ``ask(times)``, of shape (subjects, times), as pycox's time x subject DataFrame."""
    index = pd.Index(query.times(times, max_duration), name="duration")
    values = ask(index.to_numpy())
    columns = row_labels(input) if query.paths is None else query.paths.subjects
    return pd.DataFrame(values.T, index, columns, copy=False)
