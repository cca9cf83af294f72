"""The public fitter: its arguments, `fit`, and what a fit leaves on it."""

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import asdict, replace
from typing import Any, NoReturn, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._curves.scope import Scope
from pycox_dha._data.checks import as_times, listed
from pycox_dha._data.outcome import NO_INTERVALS
from pycox_dha._fitter import (
    _host,
)
from pycox_dha._fitter._check_methods import CheckMethods
from pycox_dha._fitter._fit import Fit, Settings, run_fit
from pycox_dha._fitter._prediction_methods import PredictionMethods
from pycox_dha._fitter._progress import HISTORY_COLUMNS
from pycox_dha._fitter._sample import Columns, Roles, as_columns, as_table
from pycox_dha._fitter._summary_methods import SummaryMethods
from pycox_dha._maths.weights import Gamma


class HarmonicCoxFitter(PredictionMethods, SummaryMethods, CheckMethods, _host.CoxHost):
    """A Cox model that gives low-risk subjects as much attention as high-risk ones.

    Each row gets the harmonic weight ``1 / (exp(h) ** log10(gamma) + eps)``, where ``h`` is its own
    fitted log risk relative to the mean subject of its stratum. A Cox fit with those weights
    returns the very coefficients that set them. Use it as you would lifelines' ``CoxPHFitter``.

    Parameters
    ----------
    baseline_estimation_method : str
        Only ``"breslow"``. It comes first, as in lifelines.
    penalizer : float or array of shape (p,)
        The size of lifelines' penalty on the p standardised covariates: one for all, or one each.
    strata : column name or list, optional
        The columns whose values each get their own baseline hazard, unless `fit` is given others.
    l1_ratio : float
        How much of the penalty is lasso, from 0 (all ridge) to 1 (all lasso).
    gamma : float or "auto"
        The strength of the reweighting, at least 1. At 1 this is the ordinary Cox model. ``"auto"``
        is 10 if the events support that, and less if they do not.
    eps : float
        Caps the harmonic weight of the lowest risks. At 0 one outlier can take most of the weight.
    solver : str
        ``"newton"`` solves for coefficients and weights together. ``"refit"`` is the paper's slower
        loop of lifelines fits. ``"auto"`` is Newton unless `n_rounds` is given.
    n_rounds : int, optional
        Run at most this many rounds of the paper's loop, converged or not. The paper runs 10.
    alpha : float
        One minus the confidence of the intervals.
    label : str, optional
        A name for the model.

    Attributes
    ----------
    gamma_ : float
        The strength of reweighting that was used. `print_summary` says why.
    params_ : Series of shape (p,)
        The coefficients, which are log hazard ratios.
    standard_errors_ : Series of shape (p,)
        Their standard errors.
    variance_matrix_ : DataFrame of shape (p, p)
        Their covariance. Under reweighting it is a sandwich that allows for the estimated weights.
    robust : bool
        Whether the covariance is a sandwich.
    effective_sample_size_ : float
        How many equally weighted subjects would be as precise, by Kish's formula.
    convergence_history_ : DataFrame
        For each iteration its ``gamma``, ``step`` in log risk and weighted ``log_likelihood``.
    log_likelihood_ : float
        The weighted log partial likelihood, less the penalty. Each fit has its own weights, so
        compare models by `score`.
    formula : str or None
        As given to `fit`. So are ``duration_col``, ``event_col``, ``entry_col``, ``weights_col``,
        ``frequency_col`` and ``cluster_col``.

    Examples
    --------
    >>> from lifelines.datasets import load_rossi
    >>> fitter = HarmonicCoxFitter().fit(load_rossi(), "week", "arrest")
    >>> fitter.predict_survival_function(load_rossi().head(3), times=[26, 52]).shape
    (2, 3)
    """

    _fit: Fit

    def __init__(
        self,
        baseline_estimation_method: str = "breslow",
        penalizer: float | np.ndarray = 0.0,
        strata: Columns = None,
        l1_ratio: float = 0.0,
        *,
        gamma: Gamma = "auto",
        eps: float = 0.5,
        solver: str = "auto",
        n_rounds: int | None = None,
        alpha: float = 0.05,
        label: str | None = None,
    ) -> None:
        Settings(gamma, eps, penalizer, l1_ratio, solver, n_rounds)
        if not isinstance(baseline_estimation_method, str):
            raise ValueError(
                "As in lifelines, the first argument is baseline_estimation_method. For a penalty, "
                f"write penalizer={baseline_estimation_method!r}."
            )
        if baseline_estimation_method != "breslow":
            raise ValueError(
                f"baseline_estimation_method={baseline_estimation_method!r} is not supported: the "
                "weights are defined for the partial likelihood, which is 'breslow'."
            )
        super().__init__(penalizer=penalizer, l1_ratio=l1_ratio, alpha=alpha, label=label)
        self.strata = strata
        self.gamma, self.eps, self.solver, self.n_rounds = gamma, eps, solver, n_rounds

    def fit(
        self,
        df: object,
        duration_col: Hashable = "duration",
        event_col: Hashable = "event",
        show_progress: bool = False,
        initial_point: ArrayLike | None = None,
        strata: Columns = None,
        weights_col: Hashable = None,
        cluster_col: Hashable = None,
        robust: bool | None = None,
        batch_mode: bool | None = None,
        timeline: Iterable[float] | None = None,
        formula: str | None = None,
        entry_col: Hashable = None,
        fit_options: Mapping[str, float] | None = None,
        *,
        frequency_col: Hashable = None,
    ) -> Self:
        """Fit the model. A fit that fails leaves the earlier one in place.

        Parameters
        ----------
        df : table
            From pandas, polars or pyarrow. Without a `formula`, every column that no argument names
            is a covariate.
        duration_col : column name
            The time of the event or of censoring.
        event_col : column name or None
            1 for an event and 0 for censoring. None says that every row is an event.
        show_progress : bool
            Whether to print each iteration.
        initial_point : array of shape (p,), optional
            Where the solver starts, on the scale of `params_`.
        strata : column name or list, optional
            The columns whose values each get their own baseline hazard, for this fit only.
        weights_col : column name, optional
            Sampling weights, multiplied with the harmonic ones. Their scale does not matter. They
            are never counts: see `frequency_col`.
        cluster_col : column name, optional
            Marks rows that are not independent, such as the start-stop rows of one subject.
        robust : bool, optional
            Whether to use sandwich standard errors. False needs ``gamma=1``. The default uses them
            unless ``"auto"`` comes to 1. Weights or clusters always get them.
        batch_mode : bool, optional
            Accepted as in lifelines, with no effect: one algorithm serves tied and untied times.
        timeline : array of shape (T,), optional
            The default times of predicted curves, in place of the training durations.
        formula : str, optional
            The covariates in formulaic's notation, such as ``"age + C(stage) * treated"``.
        entry_col : column name, optional
            The time of delayed entry. A row is at risk over ``(entry, duration]``.
        fit_options : dict, optional
            ``precision``, the step in log risk at which to stop, and ``max_steps``.
        frequency_col : column name, optional
            How many people each row stands for. The results are those of the repeated rows.

        Returns
        -------
        self
            The fitted model.

        Raises
        ------
        lifelines.exceptions.ConvergenceError
            If there is no finite solution, or none was found. The message gives a remedy.
        """
        table = as_table(df)
        if event_col is None and "event" in table:
            raise ValueError(
                "event_col=None says that no row is censored, but df has a column 'event'. "
                "Pass event_col='event', or drop that column."
            )
        strata = self._default_strata if strata is None else as_columns(strata)
        duration_col = "duration" if duration_col is None else duration_col
        roles = Roles(
            duration_col, event_col, entry_col, weights_col, cluster_col, strata, frequency_col
        )
        settings = Settings(
            self.gamma, self.eps, self.penalizer, self.l1_ratio, self.solver, self.n_rounds
        )
        timeline = None if timeline is None else as_times(list(timeline), "timeline")
        with _host.error_types():
            fit = run_fit(
                table,
                settings,
                roles,
                formula=formula,
                robust=robust,
                initial_point=initial_point,
                timeline=timeline,
                fit_options=fit_options,
                show_progress=show_progress,
            )
        return self._adopt(fit)

    def _adopt(self, fit: Fit) -> Self:
        """Take on the results of a fit, under the names that lifelines gives them."""
        estimate, names = fit.estimate, fit.covariates
        self._fit = fit
        self.gamma_ = estimate.gamma
        for role in ("duration", "event", "entry", "weights", "cluster", "frequency"):
            setattr(self, f"{role}_col", getattr(fit.roles, role))
        self.formula = fit.design.text
        self.robust = estimate.variance_units is not None
        self.params_ = pd.Series(estimate.params, index=names, name="coef", copy=True)
        self.variance_matrix_ = pd.DataFrame(estimate.variance, names, names, copy=True)
        self.standard_errors_ = pd.Series(np.sqrt(estimate.variance.diagonal()), names, name="se")
        self.log_likelihood_ = estimate.objective or estimate.log_likelihood
        self.effective_sample_size_ = estimate.effective_sample_size
        self.convergence_history_ = pd.DataFrame(estimate.history, columns=HISTORY_COLUMNS)
        return self

    def _to_file(self) -> dict[str, Any]:
        if "_fit" not in vars(self):
            raise ValueError("This HarmonicCoxFitter is not fitted. Call `fit` before saving it.")
        arguments = {"strata": self._default_strata, "alpha": self.alpha, "label": self.label}
        return {"fit": self._fit, "arguments": arguments}

    @classmethod
    def _from_file(cls, state: dict[str, Any], device: object) -> Self:
        return cls(**asdict(state["fit"].settings), **state["arguments"])._adopt(state["fit"])

    @property
    def strata(self) -> Columns:
        """The strata of the last fit, or else the constructor's, as None, a column or a list."""
        columns = self._fit.roles.strata if "_fit" in vars(self) else self._default_strata
        return list(columns) if len(columns) > 1 else next(iter(columns), None)

    @strata.setter
    def strata(self, columns: Columns) -> None:
        self._default_strata = as_columns(columns)

    @property
    def regressors(self) -> _host.Regressors:
        """What turns raw columns into covariates, through its ``transform_df``."""
        return _host.Regressors(self._fit.design.matrix, self._fit.covariates)

    @property
    def harmonic_weights_(self) -> pd.Series:
        """The harmonic weight of each training row, as a Series in their order.

        They have mean 1 and leave out the sampling weights. A loaded model has none.
        """
        if self._fit.weights is None:
            raise ValueError(
                "harmonic_weights_ belongs to the training rows, which a saved model does not "
                "hold. Fit again to get it."
            )
        return self._fit.weights

    @property
    def unweighted_(self) -> Self:
        """The ordinary Cox fit to the same rows, as another fitted `HarmonicCoxFitter`."""
        fit = self._fit.without_reweighting()
        return type(self)(**asdict(fit.settings), alpha=self.alpha, label=self.label)._adopt(fit)

    @property
    def concordance_index_(self) -> float:
        """Harrell's C on the training rows, among pairs that were at risk together."""
        return self._fit.estimate.concordance()

    @property
    def _scope(self) -> Scope:
        return self._fit.scope

    @_scope.setter
    def _scope(self, scope: Scope) -> None:
        self._fit = replace(self._fit, scope=scope)

    def fit_left_censoring(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse left censoring, which needs `DHASurvivalAnalysis` or `DHA`.

        Parameters
        ----------
        *args
            Ignored.
        **kwargs
            Ignored.

        Raises
        ------
        ValueError
            Always.
        """
        raise ValueError(f"fit_left_censoring is not supported. {NO_INTERVALS}")

    def fit_interval_censoring(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse interval censoring, which needs `DHASurvivalAnalysis` or `DHA`.

        Parameters
        ----------
        *args
            Ignored.
        **kwargs
            Ignored.

        Raises
        ------
        ValueError
            Always.
        """
        raise ValueError(f"fit_interval_censoring is not supported. {NO_INTERVALS}")

    def __getattr__(self, name: str) -> NoReturn:
        # Python comes here when a property raises AttributeError too.
        if "_fit" not in vars(self):
            raise AttributeError(f"{name!r} is not available. Must call `fit` first.")
        if name in ("durations", "event_observed", "weights", "entries"):
            raise AttributeError(
                f"HarmonicCoxFitter keeps no training rows, so it has no {name!r}. To test "
                "proportional hazards, call `proportional_hazard_test(df)` or "
                "`check_assumptions(df)`."
            )
        raise AttributeError(f"{type(self).__name__} has no attribute {listed([name])}.")

    def __dir__(self) -> Iterable[str]:
        return object.__dir__(self)

    def __repr__(self) -> str:
        text = type(self).__name__ + (f" {self.label!r}" if self.label else "")
        if "_fit" in vars(self):
            estimate = self._fit.estimate
            text += f": fitted with {estimate.n_rows} observations, {estimate.n_events} events"
        return f"<pycox_dha.{text}>"
