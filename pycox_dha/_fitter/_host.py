"""Every use of lifelines' private parts, so that a new release of it is met in one file."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import pandas as pd
from lifelines import CoxPHFitter
from lifelines.exceptions import StatError
from lifelines.fitters.coxph_fitter import SemiParametricPHFitter
from lifelines.fitters.mixins import ProportionalHazardMixin
from lifelines.utils import CensoringType, string_rjustify
from lifelines.utils.printer import Printer

forest_plot = SemiParametricPHFitter.plot


class CoxHost(CoxPHFitter):
    """A `CoxPHFitter` with no inner model, which refuses what a Breslow baseline cannot give."""

    _censoring_type = CensoringType.RIGHT
    predict_hazard = SemiParametricPHFitter.predict_hazard
    AIC_ = SemiParametricPHFitter.AIC_


class NotFiniteError(ValueError, TypeError):
    """A NaN or an infinity in the table: a `TypeError` in lifelines, a `ValueError` elsewhere."""


class UnknownStratumError(ValueError, StatError):
    """A stratum with no baseline: a `StatError` in lifelines, a `ValueError` elsewhere."""


@contextmanager
def error_types() -> Iterator[None]:
    """Let code that was written for lifelines catch the shared checks' errors about gaps."""
    try:
        yield
    except ValueError as error:
        if type(error) is ValueError and ("NaN" in str(error) or "infinite" in str(error)):
            raise NotFiniteError(*error.args) from None
        raise


@dataclass(frozen=True)
class Regressors:
    """Stands in for lifelines' map from raw columns to covariates."""

    matrix: Callable[[pd.DataFrame], np.ndarray]
    names: pd.Index

    def keys(self) -> list[str]:
        """Return the name of the one block of coefficients."""
        return ["beta_"]

    def transform_df(self, df: pd.DataFrame) -> pd.DataFrame:
        """Return the covariates of `df`, with the columns ``(param, covariate)``."""
        covariates = pd.DataFrame(self.matrix(df), df.index, self.names)
        return pd.concat({"beta_": covariates}, axis=1, names=("param", "covariate"))


class HazardCheck(ProportionalHazardMixin):
    """A fit in the form that lifelines' proportional-hazards test reads, sorted by time.

    Parameters
    ----------
    durations, is_event : shape (n,)
    covariates : shape (n, p)
    scaled : shape (n_events, p)
        The scaled Schoenfeld residuals.
    params, errors : shape (p,)
    """

    def __init__(
        self,
        durations: np.ndarray,
        is_event: np.ndarray,
        covariates: np.ndarray,
        scaled: np.ndarray,
        params: pd.Series,
        errors: np.ndarray,
    ) -> None:
        self.params_ = params.set_axis([str(name) for name in params.index])
        names, order = self.params_.index, np.lexsort((is_event, durations))
        self.standard_errors_ = pd.Series(errors, index=names)
        self.duration_col = ("duration",)  # equal to no covariate's name
        self.durations = pd.Series(durations[order])
        self.event_observed = pd.Series(is_event[order])
        self.weights = pd.Series(np.ones(len(order)))  # They would only reshape the time axis.
        self.rows = self.durations.to_frame(self.duration_col)
        self.regressors = Regressors(lambda _: covariates[order], names)
        by_time = (np.cumsum(is_event) - 1)[order][is_event[order]]
        self._scaled = pd.DataFrame(scaled[by_time], np.flatnonzero(is_event[order]), names)

    def compute_residuals(self, training_df: pd.DataFrame, kind: str) -> pd.DataFrame:
        """Return the scaled Schoenfeld residuals."""
        return self._scaled

    def __repr__(self) -> str:
        return "<the unweighted Cox fit>"


class SummaryPrinter(Printer):
    """lifelines' summary layout."""

    def __init__(
        self,
        model: CoxPHFitter,
        headers: list[tuple[str, object]],
        footers: list[tuple[str, str]],
        decimals: int,
        columns: Sequence[Hashable] | None,
        extra: dict[str, object],
    ) -> None:
        super().__init__(model, headers, footers, string_rjustify(25), extra, decimals, columns)

    def to_latex(self) -> str:
        """Return the table of coefficients, with every label escaped."""
        table = self.model.summary.rename(index=str)
        if self.columns is not None:
            table = table[table.columns.intersection(self.columns)]
        style = table.style.format(precision=self.decimals)
        return style.format_index(escape="latex").format_index(escape="latex", axis=1).to_latex()


def optimise(
    X: np.ndarray, rows: pd.DataFrame, penalizer: np.ndarray, l1_ratio: float
) -> np.ndarray:
    """Run lifelines' optimiser on `X`, (n, p), and return the coefficients.

    `rows` has ``stratum``, ``duration``, ``event``, ``weight`` and optionally ``entry``, and is
    sorted by the first three.
    """
    strata = "stratum" if rows["stratum"].any() else None
    rows = rows.set_index(strata) if strata else rows
    model = SemiParametricPHFitter(penalizer=penalizer, l1_ratio=l1_ratio, strata=strata)
    model._batch_mode, model.event_col = None, "event"
    # Its advice is about its own arguments. The caller checks the result instead.
    with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
        return model._newton_raphson_for_efron_model(
            pd.DataFrame(X, index=rows.index),
            *(rows.get(column) for column in ("duration", "event", "weight", "entry")),
            show_progress=False,
            step_size=0.5,  # Its default overshoots on skewed covariates.
            precision=1e-16,
            r_precision=1e-16,
            max_steps=200,
        )[0]
