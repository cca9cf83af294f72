"""The public fitter."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np
import pandas as pd
from lifelines.exceptions import StatError
from lifelines.statistics import StatisticalResult
from numpy.typing import ArrayLike

from pycox_dha._curves.errors import Interval
from pycox_dha._curves.query import Query
from pycox_dha._curves.scope import Scope
from pycox_dha._data.checks import as_times, listed, select_columns
from pycox_dha._data.outcome import NO_INTERVALS
from pycox_dha._fitter import (
    _diagnostics,
    _gamma_path,
    _host,
    _plots,
    _predict,
    _ratios,
    _report,
    _significance,
)
from pycox_dha._fitter._fit import Fit, Settings, run_fit
from pycox_dha._fitter._progress import HISTORY_COLUMNS
from pycox_dha._fitter._sample import Columns, Roles, Sample, as_columns, as_table
from pycox_dha._maths.weights import Gamma

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class HarmonicCoxFitter(_host.CoxHost):
    """A Cox model that gives low-risk subjects as much attention as high-risk ones.

    Each row is weighted by ``1 / (exp(h) ** log10(gamma) + eps)``, where ``h`` is its own fitted
    log risk relative to the mean subject of its stratum. The result is the fixed point: a Cox fit
    with those weights returns the coefficients that set them. Use it as lifelines' `CoxPHFitter`.

    Parameters
    ----------
    baseline_estimation_method
        Only ``"breslow"``.
    penalizer, l1_ratio
        lifelines' elastic net on standardised covariates. `penalizer` may have shape (p,).
    strata
        The columns that split the baseline hazard, unless `fit` is given others.
    gamma
        The strength of the reweighting, at least 1. At 1 this is the ordinary Cox model.
        ``"auto"`` is 10 if the events support that, and less if they do not.
    eps
        Bounds the weight of the lowest risks. The paper's Cox experiment has 0.
    solver
        ``"newton"`` solves for coefficients and weights together. ``"refit"`` is the paper's loop
        of lifelines fits, made to converge. ``"auto"`` is Newton unless `n_rounds` is given.
    n_rounds
        Run at most this many plain rounds of the loop, converged or not. The paper runs 10.
    alpha, label
        One minus the level of the intervals, and a name for the model.

    Attributes
    ----------
    gamma_ : float
        The strength that was used. `print_summary` says why.
    params_, hazard_ratios_, standard_errors_ : Series of shape (p,)
    variance_matrix_ : DataFrame of shape (p, p)
        The sandwich estimate that allows for the weights being estimated.
    confidence_intervals_, summary : DataFrame
        Wald intervals and tests.
    effective_sample_size_ : float
        Kish's number of equally weighted subjects that would be as precise.
    convergence_history_ : DataFrame
        For each iteration its ``gamma``, ``step`` in log risk and weighted ``log_likelihood``.
    log_likelihood_ : float
        The weighted log partial likelihood, less the penalty. Each fit has its own weights, so
        compare models by `score`.
    duration_col, event_col, entry_col, weights_col, frequency_col, cluster_col, formula
        As given to `fit`.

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
        df
            A pandas, polars or pyarrow table. Without a `formula`, every column that no argument
            names is a covariate.
        duration_col, event_col
            The time of exit, and 1 for an event or 0 for censoring. ``event_col=None`` says that
            every row is an event.
        show_progress
            Print each iteration.
        initial_point : shape (p,), optional
            Where Newton's method starts, on the scale of `params_`.
        strata
            One column or a list, for this fit only.
        weights_col
            Sampling weights, multiplied with the harmonic ones. Their scale does not matter.
            They are never counts: see `frequency_col`.
        cluster_col
            Marks rows that are not independent, such as the start-stop rows of one subject.
        robust
            Whether the standard errors are the sandwich's. False needs ``gamma=1``. By default they
            are, unless ``"auto"`` comes to 1. Weights or clusters always get the sandwich.
        batch_mode
            Has no effect: one algorithm serves tied and untied times.
        timeline
            The default times of predicted curves, in place of the training durations.
        formula
            The covariates in formulaic's notation, such as ``"age + C(stage) * treated"``.
        entry_col
            The time of entry. A row is at risk over ``(entry, duration]``.
        fit_options
            ``precision``, the step in log risk at which to stop, and ``max_steps``.
        frequency_col
            How many people each row stands for. The results are those of the repeated rows.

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
        self.formula = fit.design.formula.text if fit.design.formula else None
        self.robust = estimate.variance_units is not None
        self.params_ = pd.Series(estimate.params, index=names, name="coef", copy=True)
        self.variance_matrix_ = pd.DataFrame(estimate.variance, names, names, copy=True)
        self.standard_errors_ = pd.Series(np.sqrt(estimate.variance.diagonal()), names, name="se")
        self.log_likelihood_ = estimate.objective or estimate.log_likelihood
        self.effective_sample_size_ = estimate.effective_sample_size
        self.convergence_history_ = pd.DataFrame(estimate.history, columns=HISTORY_COLUMNS)
        return self

    def _like(self, settings: Settings) -> Self:
        """Return an unfitted model with `settings` and this one's other arguments."""
        return type(self)(**asdict(settings), alpha=self.alpha, label=self.label)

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
        """The strata of the last fit, or else the constructor's: None, a column or a list."""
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
        """The weights in the order of `df`, shape (n,), with mean 1 and without `weights_col`."""
        if self._fit.weights is None:
            raise ValueError(
                "harmonic_weights_ belongs to the training rows, which a saved model does not "
                "hold. Fit again to get it."
            )
        return self._fit.weights

    @property
    def unweighted_(self) -> Self:
        """The ordinary Cox fit to the same rows, with lifelines' kind of standard errors."""
        fit = self._fit.without_reweighting()
        return self._like(fit.settings)._adopt(fit)

    @property
    def concordance_index_(self) -> float:
        """Harrell's C on the training rows, among pairs that were at risk together."""
        return self._fit.estimate.concordance()

    @property
    def timeline(self) -> np.ndarray:
        """The default times of predicted curves."""
        return self._fit.default_times.copy()

    @property
    def baseline_cumulative_hazard_(self) -> pd.DataFrame:
        """The cumulative hazard that is predicted at the mean covariates, time x stratum."""
        return _predict.baseline_table(self._fit, "baseline cumulative hazard")

    @property
    def baseline_hazard_(self) -> pd.DataFrame:
        """The steps of `baseline_cumulative_hazard_`."""
        cumulative = _predict.baseline_table(self._fit, "baseline hazard")
        return cumulative - cumulative.shift(fill_value=0)

    @property
    def baseline_survival_(self) -> pd.DataFrame:
        """The survival that is predicted at the mean covariates, time x stratum."""
        return np.exp(-_predict.baseline_table(self._fit, "baseline survival"))

    def predict_log_partial_hazard(self, X: object) -> pd.Series:
        """Return the log risk relative to the mean training subject, shape (n,)."""
        df = _predict.as_frame(self._fit, X)
        return pd.Series(_predict.log_risks(self._fit, df), index=df.index)

    def predict_partial_hazard(self, X: object) -> pd.Series:
        """Return ``exp`` of that, shape (n,). Curves keep its order, but are calibrated."""
        return np.exp(self.predict_log_partial_hazard(X))

    def predict_cumulative_hazard(
        self,
        X: object,
        times: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        *,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Return minus the log of `predict_survival_function`, shape (T, n)."""
        asked = _predict.query(self._fit, X, conditional_after, entry, groups)
        return _predict.curves(self._fit, *asked, times, survival=False)

    def predict_survival_function(
        self,
        X: object,
        times: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        *,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.DataFrame:
        """Return survival curves as step functions, shape (T, n), with the labels of `X`.

        Parameters
        ----------
        X
            A table, one row as a Series, or an array of shape (n, p).
        times : shape (T,), optional
            In any order. Past the follow-up a curve stays flat, with an `ExtrapolationWarning`.
        conditional_after : scalar or shape (n,), optional
            The time already survived. `times` then count from there.
        entry, groups : shape (n,), optional
            Make the rows covariate paths, each holding from its `entry` until its subject's next
            row. There is then one curve for each subject in `groups`.
        """
        asked = _predict.query(self._fit, X, conditional_after, entry, groups)
        return _predict.curves(self._fit, *asked, times, survival=True)

    def predict_percentile(
        self, X: object, p: float = 0.5, conditional_after: ArrayLike | None = None
    ) -> pd.Series | float:
        """Return when survival falls to `p`, or `inf`: shape (n,), or a float for one row."""
        if not 0 <= p <= 1:
            raise ValueError(f"p must be a survival probability from 0 to 1, but is {p!r}.")
        query, labels = _predict.query(self._fit, X, conditional_after)
        return pd.Series(query.quantile(1 - p, ends=True), labels, name=p).squeeze()

    def predict_median(
        self, X: object, conditional_after: ArrayLike | None = None
    ) -> pd.Series | float:
        """Return `predict_percentile` at 0.5."""
        return self.predict_percentile(X, 0.5, conditional_after)

    def predict_risk(
        self,
        X: object,
        horizon: ArrayLike,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> pd.Series:
        """Return the chance of an event by one `horizon`, or by each row's, shape (n,)."""
        query, labels = _predict.query(self._fit, X, conditional_after, entry, groups)
        return pd.Series(query.risk(horizon), labels)

    def predict_restricted_mean(
        self,
        X: object,
        horizon: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        discount: float = 0.0,
    ) -> pd.Series:
        """Return the mean event-free time up to one `horizon`, or each row's, shape (n,).

        The default is the end of the stratum's follow-up. With `conditional_after` there is none.
        `discount` is a continuous rate per unit of time: a moment t ahead counts exp(-discount t).
        """
        query, labels = _predict.query(self._fit, X, conditional_after)
        return pd.Series(query.restricted_mean(horizon, discount=discount), labels)

    def predict_risk_interval(
        self,
        X: object,
        times: ArrayLike,
        level: float = 0.95,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
    ) -> Interval:
        """Return the risk by each of `times`, and its lower and upper limits: each (n, times).

        The limits allow for the coefficients, the baseline and the estimated weights. At `gamma_` 1
        they are those of R's ``survfit`` with ``conf.type="log-log"``. `cause` can only be 1.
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
        """Return `predict_restricted_mean`, and its lower and upper limits: each of shape (n,)."""
        return self._query(X, conditional_after).restricted_mean_interval(
            horizon, level, cause, discount
        )

    @property
    def _scope(self) -> Scope:
        return self._fit.scope

    @_scope.setter
    def _scope(self, scope: Scope) -> None:
        self._fit = replace(self._fit, scope=scope)

    def _query(self, X: object, conditional_after: ArrayLike | None = None) -> Query:
        return _predict.query(self._fit, X, conditional_after)[0]

    def predict_expectation(
        self, X: object, conditional_after: ArrayLike | None = None
    ) -> pd.Series:
        """Return `predict_restricted_mean` over the whole follow-up."""
        return self.predict_restricted_mean(X, conditional_after=conditional_after)

    def score(self, df: object, scoring_method: str = "log_likelihood") -> float:
        """Return the ``"log_likelihood"`` per subject or the ``"concordance_index"`` of `df`.

        Neither uses the harmonic weights, so models of any `gamma` can be compared.
        """
        return _diagnostics.score(self._fit, as_table(df), scoring_method)

    def compute_residuals(self, training_dataframe: object, kind: str) -> pd.DataFrame:
        """Return residuals in the order of the rows given, with their labels.

        `kind` is ``"martingale"`` or ``"deviance"``, for any rows, or ``"schoenfeld"``,
        ``"scaled_schoenfeld"``, ``"score"`` or ``"delta_beta"``, for the training rows.
        """
        return _diagnostics.residuals(self._fit, as_table(training_dataframe), kind)

    def check_assumptions(
        self,
        training_df: object,
        advice: bool = True,
        show_plots: bool = False,
        p_value_threshold: float = 0.01,
        plot_n_bootstraps: int = 15,
        columns: Iterable[Hashable] | None = None,
        raise_on_fail: bool = False,
    ) -> list[list[Axes]]:
        """Run lifelines' proportional-hazards check, with its arguments, on the unweighted fit.

        Under the harmonic weights that test would reject too often.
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
        """Return the hazard ratios of the same model with follow-up cut at each time, (T, p).

        Under ``"auto"`` each cut gets the gamma that its events support. ``attrs["gamma"]`` of the
        result lists them.
        """
        roles = self._fit.roles
        sample = Sample.read(as_table(training_df), roles)
        outcome = sample.outcome
        ratios: dict[float, pd.Series] = {}
        gammas: dict[float, float] = {}
        event_col = object() if roles.event is None else roles.event
        for time in np.sort(as_times(list(followup_times), "followup_times")):
            df = select_columns(sample.df, [*self._fit.design.columns, *roles.columns]).copy()
            df[roles.duration] = np.minimum(outcome.durations, time)
            df[event_col] = outcome.events * (outcome.durations <= time)
            model = self._like(self._fit.settings).fit(
                df if outcome.entry is None else df[outcome.entry < time],
                roles.duration,
                event_col,
                strata=list(roles.strata),
                weights_col=roles.weights,
                cluster_col=roles.cluster,
                entry_col=roles.entry,
                formula=self.formula,
                frequency_col=roles.frequency,
            )
            ratios[time], gammas[float(time)] = model.hazard_ratios_, model.gamma_
        table = pd.DataFrame(ratios).T
        table.attrs["gamma"] = gammas
        return table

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
        """Return hazard ratios in the raw columns and levels, as a paper reports them.

        A ratio compares two people who differ in one column. With ``c`` the difference of their
        covariates it is ``exp(c' b)``, and its log has the variance ``c' V c``.

        Parameters
        ----------
        columns
            The raw columns to show, in order. The default is all.
        labels, value_labels
            Other names, such as ``{"fin": "Aid"}`` and ``{"fin": {0: "No", 1: "Yes"}}``.
        units
            A step, a unit's name, or both, such as ``{"age": (10, "years")}``.
        values
            The levels or numbers to show, such as ``{"age": [50, 40, 70]}``. The first is the
            reference, unless `reference` names another.
        reference
            What the others are compared with, such as ``{"stage": "II"}``.
        level
            Of the intervals. The default is ``1 - alpha``.

        Returns
        -------
        DataFrame
            ``column``, its ``label``, the ``value`` as text, the values of interacting columns
            that are ``given``, ``n`` people and their ``events``, ``hazard_ratio``, ``lower``,
            ``upper``, ``p``, and a ``note`` that says why a row has no interval.
        """
        choices = _ratios.Choices(labels, value_labels, units, values, reference)
        return _ratios.ratio_table(self._fit, columns, choices, self._level(level))

    def _coefficient_labels(self) -> dict[Hashable, str]:
        return _ratios.coefficient_labels(self._fit)

    def _level(self, level: float | None) -> float:
        return 1 - self.alpha if level is None else level

    def proportional_hazard_test(
        self, training_df: object, time_transform: str = "km", *, robust: bool | None = None
    ) -> pd.DataFrame:
        """Test whether each raw column's effect drifts with time, as R's ``cox.zph`` does.

        Like `check_assumptions`, this tests the unweighted fit.

        Parameters
        ----------
        training_df
            The rows that were fitted, in any order.
        time_transform
            The clock along which an effect may drift: "km", "rank", "identity" or "log".
        robust
            Whether to take the variance from the residuals, as is the default with sampling
            weights, or if a cluster has several events. R never does.

        Returns
        -------
        DataFrame
            ``statistic``, ``df`` and ``p`` for each column, and last for ``"(global)"``.
        """
        df = as_table(training_df)
        return _significance.proportional_hazards(self._fit, df, time_transform, robust)

    def reweighting_test(self, training_df: object) -> pd.DataFrame:
        """Test whether reweighting changed the coefficients by more than chance.

        Both fits estimate the same coefficients if the Cox model is true, so a small ``p`` says
        that it lacks a term. This needs the rows that were fitted, and ``gamma_`` above 1.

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

        The gain is ``(L(gamma) - L(1)) / events``, with ``L`` the held-out log partial likelihood
        within a risk group, without the harmonic weights. Low and high risk lie either side of
        the median of the plain Cox score that the other folds gave.

        Parameters
        ----------
        df
            Rows with the columns that `fit` used.
        gammas : shape (G,), optional
            The default is those that ``"auto"`` chooses from. 1 is always included.
        cv
            The number of folds. Clusters, matched sets and likely copies stay in one.
        groups : shape (n,), optional
            Marks further rows that belong in one fold.
        level
            Of the intervals. The default is ``1 - alpha``.
        random_state
            Seeds the folds.

        Returns
        -------
        DataFrame
            For each ``risk_group`` ("low", "high", "all") and ``gamma``: the held-out ``events``,
            and the ``gain`` with its ``se``, ``lower`` and ``upper``.
        """
        options = gammas, cv, groups, self._level(level), random_state
        return _gamma_path.gamma_path(self._fit, as_table(df), *options)

    def wald_test(self, columns: Columns = None) -> StatisticalResult:
        """Test that the coefficients from one raw column or several are zero, by default all.

        That takes in a column's levels, spline terms and interactions. The statistic is
        ``b' inv(V) b``, over the coefficients that have a standard error.
        """
        return _report.wald_test(self._fit, columns)

    def log_likelihood_ratio_test(self) -> StatisticalResult:
        """Test that every coefficient is zero. Only a plain Cox fit, at ``gamma_`` 1, allows it."""
        self._require_likelihood("The likelihood-ratio test", "`wald_test()`")
        statistic = 2 * (self.log_likelihood_ - self._fit.estimate.null_log_likelihood)
        return _report.chi_squared_result(statistic, len(self.params_), "log-likelihood ratio test")

    @property
    def AIC_partial_(self) -> float:
        """The AIC of the partial likelihood. Only a plain Cox fit has one."""
        self._require_likelihood("The AIC", "`score` on held-out rows")
        return 2 * (len(self.params_) - self.log_likelihood_)

    def _require_likelihood(self, statistic: str, instead: str) -> None:
        fit = self._fit
        designed = fit.roles.weights is not None or fit.roles.cluster is not None
        if fit.estimate.gamma > 1 or designed or np.any(fit.settings.penalizer):
            raise StatError(
                f"{statistic} is not valid with weights, clusters or a penalty, and gamma_ is "
                f"{self.gamma_:.3g}. Use {instead}, or `unweighted_` if gamma is the only obstacle."
            )

    def print_summary(
        self,
        decimals: int = 2,
        style: str | None = None,
        columns: Sequence[Hashable] | None = None,
        **kwargs: object,
    ) -> None:
        """Print the fit as ``"ascii"``, ``"html"`` or ``"latex"``. `kwargs` join the header."""
        lines = _report.headers(self._fit, decimals), _report.footers(self._fit, decimals)
        _host.SummaryPrinter(self, *lines, decimals, columns, kwargs).print(style=style)

    def plot(
        self,
        columns: Sequence[Hashable] | None = None,
        hazard_ratios: bool = False,
        ax: Axes | None = None,
        **style: object,
    ) -> Axes:
        """Draw lifelines' forest plot of the coefficients and their intervals. Return the axes."""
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
    ) -> Axes | list[Axes]:
        """Draw curves for `values` of some raw columns, with the rest at their median or mode.

        Parameters
        ----------
        covariates
            One column or a list of k.
        values : shape (n_curves,) or (n_curves, k)
        plot_baseline
            Add the curve with every column at its median or mode.
        y
            ``"survival_function"`` or ``"cumulative_hazard"``.
        **kwargs
            For `pandas.DataFrame.plot`.

        Returns
        -------
        The axes, or with strata a list of them.
        """
        return _plots.plot_partial_effects(self._fit, covariates, values, plot_baseline, y, kwargs)

    def fit_left_censoring(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse: the partial likelihood needs right censoring."""
        raise ValueError(f"fit_left_censoring is not supported. {NO_INTERVALS}")

    def fit_interval_censoring(self, *args: object, **kwargs: object) -> NoReturn:
        """Refuse: the partial likelihood needs right censoring."""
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
