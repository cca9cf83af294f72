"""One fit from start to end: a DataFrame in, a record of the results out."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field, fields, replace
from datetime import UTC, datetime
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from lifelines.exceptions import StatisticalWarning
from numpy.typing import ArrayLike

from pycox_dha._curves.scope import Scope
from pycox_dha._data.checks import as_numbers, check_count, listed, warn, warn_if_counts
from pycox_dha._data.histories import usual_span
from pycox_dha._fitter import _newton, _refit
from pycox_dha._fitter._census import Census, take_census
from pycox_dha._fitter._design import Design
from pycox_dha._fitter._equation import UNWEIGHTED, Equation, Point
from pycox_dha._fitter._estimate import Estimate
from pycox_dha._fitter._progress import Progress
from pycox_dha._fitter._sample import Roles, Sample
from pycox_dha._fitter._strength import Support, solve_as_given, solve_as_supported
from pycox_dha._fitter._subjects import FEW_UNITS, warn_if_recurrent
from pycox_dha._maths.threads import one_blas_thread
from pycox_dha._maths.weights import Gamma, HarmonicWeights


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of `HarmonicCoxFitter` that shape a fit."""

    gamma: Gamma
    eps: float
    penalizer: float | np.ndarray
    l1_ratio: float
    solver: str
    n_rounds: int | None

    def __post_init__(self) -> None:
        HarmonicWeights.strongest(self.gamma, self.eps)
        penalizer = as_numbers(self.penalizer, "penalizer")
        if penalizer.ndim > 1 or not (np.isfinite(penalizer) & (penalizer >= 0)).all():
            raise ValueError(
                f"penalizer must be at least 0, for all covariates or each, but is {penalizer}."
            )
        if not isinstance(self.l1_ratio, Real) or not 0 <= float(self.l1_ratio) <= 1:
            raise ValueError(f"l1_ratio must be from 0 to 1, but is {self.l1_ratio!r}.")
        if self.solver not in ("auto", "newton", "refit"):
            raise ValueError(f"solver must be 'auto', 'newton' or 'refit', not {self.solver!r}.")
        if self.n_rounds is not None:
            check_count(self.n_rounds, "n_rounds", least=2)
        if self.solver == "newton" and self.refits:
            raise ValueError("solver='newton' has no n_rounds. Use solver='refit'.")

    @property
    def refits(self) -> bool:
        """Whether the fit is a loop of lifelines refits."""
        return self.solver == "refit" or self.n_rounds is not None


@dataclass(frozen=True, eq=False)
class Fit:
    """Everything that a fitted model knows. Only `weights` has an entry for each training row."""

    settings: Settings
    roles: Roles
    design: Design
    stratum_labels: list[Hashable]
    estimate: Estimate
    unweighted: Estimate
    timeline: np.ndarray | None
    time: str
    weights: pd.Series | None
    census: Census | None = None  # A file of format 1 has none.
    scope: Scope = field(default_factory=Scope)

    @cached_property
    def covariates(self) -> pd.Index:
        """The index of the coefficients."""
        return pd.Index(list(self.design.names), name="covariate", tupleize_cols=False)

    @cached_property
    def default_times(self) -> np.ndarray:
        """The times of a curve for which none are given."""
        return np.unique(self.estimate.times) if self.timeline is None else self.timeline

    @cached_property
    def stratum_codes(self) -> dict[Hashable, int]:
        """The position of each stratum's label."""
        return {label: code for code, label in enumerate(self.stratum_labels)}

    def levels(self, column: Hashable) -> list[Hashable] | None:
        """Return a raw column's training levels, as strata or in the formula, if it has any."""
        if column in (strata := self.roles.strata):
            labels: list[Any] = self.stratum_labels
            if len(strata) > 1:
                labels = [label[strata.index(column)] for label in labels]
            return list(dict.fromkeys(labels))
        known = {} if self.design.formula is None else self.design.formula.levels
        return list(known[column]) if column in known else None

    def without_reweighting(self) -> Fit:
        """Return the record of the ordinary Cox fit to the same rows."""
        return replace(
            self,
            settings=replace(self.settings, gamma=1),
            estimate=self.unweighted,
            scope=Scope(self.scope.span),
            weights=None if self.weights is None else (self.weights > 0).astype(float),
        )

    def _state(self) -> dict[str, Any]:
        stored = {each.name: getattr(self, each.name) for each in fields(self)}
        return stored | {"design": self.design.state(), "weights": None}

    @classmethod
    def _from_state(cls, state: dict[str, Any]) -> Fit:
        """Check the header against the arrays, whose size the file has paid for, then build."""
        n_covariates, n_strata = len(state["estimate"].params), len(state["stratum_labels"])
        for estimate in (state["estimate"], state["unweighted"]):
            shapes = estimate.variance.shape, estimate.bounds.shape
            if shapes != ((n_covariates, n_covariates), (n_strata + 1,)):
                raise ValueError("The stored coefficients, variance and strata differ in size.")
        state["design"] = Design.from_state(state["design"], n_covariates)
        return cls(**state)


@one_blas_thread()
def run_fit(
    df: pd.DataFrame,
    settings: Settings,
    roles: Roles,
    *,
    formula: str | None = None,
    robust: bool | None = None,
    initial_point: ArrayLike | None = None,
    timeline: np.ndarray | None = None,
    fit_options: Mapping[str, float] | None = None,
    show_progress: bool = False,
) -> Fit:
    """Validate `df`, then fit it without and with the weights."""
    started = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    harmonic = HarmonicWeights.strongest(settings.gamma, settings.eps)
    if harmonic.power and robust is not None and not robust:
        raise ValueError(
            "robust=False is invalid under estimated weights. Leave it out, or set gamma=1."
        )
    precision = _refit.PRECISION if settings.refits else _newton.PRECISION
    progress = Progress(fit_options, precision, show_progress)
    sample = Sample.read(df, roles)
    taken = roles.columns
    design = Design.fit(
        sample.df, [c for c in df.columns if c not in taken], formula, sample.counts
    )
    penalizer = _per_covariate(settings.penalizer, design, "penalizer")
    settings = replace(
        settings, penalizer=penalizer if np.ndim(settings.penalizer) else settings.penalizer
    )
    _check_units(sample, len(design.names))
    if roles.cluster is None:
        _check_independence(sample, roles, design)
    equation = build_equation(sample, design, settings)
    equation.require_identified()
    start = _start(equation, design, initial_point)
    estimate, unweighted, weights = _solve(equation, start, settings, robust, progress)
    outcome = replace(sample.outcome, subjects=sample.subjects)
    return Fit(
        settings=settings,
        roles=roles,
        design=design,
        stratum_labels=sample.stratum_labels,
        estimate=estimate,
        unweighted=unweighted,
        timeline=timeline,
        time=started,
        weights=pd.Series(weights, index=df.index, name="harmonic weight"),
        census=take_census(design, sample),
        scope=Scope(usual_span([equation.X], outcome)),
    )


def _solve(
    equation: Equation,
    start: np.ndarray,
    settings: Settings,
    robust: bool | None,
    progress: Progress,
) -> tuple[Estimate, Estimate, np.ndarray]:
    """Return the estimate, the unweighted one, and the harmonic weight of each given row."""
    sample, harmonic = equation.sample, HarmonicWeights.strongest(settings.gamma, settings.eps)
    plain = _newton.solve_unweighted(equation, start, progress)
    designed = sample.is_designed
    estimate = unweighted = Estimate.at(plain, progress.rows, sandwich=designed)
    point, reason, widening, coef = None, unweighted.reason, 1.0, plain.coef

    def solve(harmonic: HarmonicWeights) -> Point:
        if settings.refits:
            return _refit.solve_harmonic(equation, coef, harmonic, progress, settings.n_rounds)
        return _newton.solve_harmonic(equation, coef, harmonic, progress)

    if harmonic.power:
        support = Support(plain, unweighted.variance * np.outer(equation.scales, equation.scales))
        del plain  # It holds several columns' worth of memory.
        if settings.gamma == "auto":
            point, reason = solve_as_supported(support, settings.eps, solve)
            widening = support.widening(point)
        else:
            point = solve_as_given(support, harmonic, solve)
    # "auto" mostly comes to 1 when events are few, where model-based errors cover best.
    sandwich = settings.gamma != "auto" if robust is None else robust
    if point is None and sandwich and not designed:
        point = Point(equation, coef, UNWEIGHTED) if harmonic.power else plain
    weights = sample.kept.astype(float)
    if point is not None:
        estimate = Estimate.at(point, progress.rows, sandwich=True)
        weights[sample.kept] = point.weights
        _check_balance(point)
    if estimate.variance_units is not None:
        estimate = replace(estimate, variance=estimate.variance * widening**2, widening=widening)
    return replace(estimate, reason=reason), unweighted, weights


def build_equation(sample: Sample, design: Design, settings: Settings) -> Equation:
    """Set up the equation of a sample."""
    X = design.matrix(sample.df)
    return Equation(sample, X, design.names, settings.penalizer, settings.l1_ratio)


def _per_covariate(values: ArrayLike, design: Design, name: str) -> np.ndarray:
    """Return one finite number for each covariate. A Series is matched by name."""
    names = list(design.names)
    if isinstance(values, pd.Series) and not isinstance(values.index, pd.RangeIndex):
        values = [values.get(covariate, np.nan) for covariate in names]
    array = as_numbers(values, name).astype(float)
    if array.shape not in ((), (len(names),)) or not np.isfinite(array).all():
        raise ValueError(f"{name} needs one finite number for each of {listed(names)}: {array}.")
    return array


def _start(equation: Equation, design: Design, initial_point: ArrayLike | None) -> np.ndarray:
    """Return `initial_point` on the standardised scale, unless zero is a better start."""
    if initial_point is not None:
        coef = _per_covariate(initial_point, design, "initial_point") * equation.scales
        with np.errstate(all="ignore"):
            if equation.null_log_likelihood < Point(equation, coef, UNWEIGHTED).objective < np.inf:
                return coef
    return np.zeros(len(equation.scales))


def _check_balance(point: Point) -> None:
    equation, row = point.equation, int(point.weights.argmax())
    share = (
        point.weights[row] * equation.mass[row] / equation.sample.people[row] / equation.n_subjects
    )
    if share > 0.25 and point.weights[row] > 10:
        warn(
            f"Row {listed([equation.sample.df.index[row]])} holds {share:.0%} of the weight, "
            "because its risk is far below the rest. Check it for an extreme value, such as a "
            "code for a gap, or raise `eps`.",
            StatisticalWarning,
        )


def _check_independence(sample: Sample, roles: Roles, design: Design) -> None:
    """Warn of rows that look like one subject's, and of weights that look like counts."""
    warn_if_recurrent(sample.outcome, sample.people)
    if roles.weights is not None and roles.frequency is None:
        given = as_numbers(sample.df[roles.weights], "weights_col")
        warn_if_counts(given, sample.df[design.columns], "`frequency_col`", StatisticalWarning)


def _check_units(sample: Sample, n_covariates: int) -> None:
    if not sample.units:
        return
    n_units = sample.count_units()
    if n_units == 1:
        raise ValueError("cluster_col holds one value, so there is no variance between clusters.")
    if n_units < FEW_UNITS or n_units <= n_covariates:
        warn(
            f"The standard errors rest on {n_units} {' or '.join(sample.units)} for {n_covariates} "
            "covariates, so they are too small. Pass so few sites as `strata` instead.",
            StatisticalWarning,
        )
