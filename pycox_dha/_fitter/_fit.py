"""One fit from start to end: a DataFrame in, a record of the results out."""

from collections.abc import Hashable, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np
import pandas as pd
from lifelines.exceptions import StatisticalWarning

from pycox_dha._data.checks import as_numbers, check_count, listed, select_columns, warn
from pycox_dha._fitter import _newton, _refit
from pycox_dha._fitter._design import Design
from pycox_dha._fitter._equation import UNWEIGHTED, Equation, Point
from pycox_dha._fitter._estimate import Estimate
from pycox_dha._fitter._progress import Progress
from pycox_dha._fitter._sample import FEW_UNITS, Roles, Sample
from pycox_dha._maths.weights import HarmonicWeights

_PROBED_ROWS = 10_000


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of `HarmonicCoxFitter` that shape a fit."""

    gamma: float
    eps: float
    penalizer: Any
    l1_ratio: float
    solver: str
    n_rounds: int | None

    def __post_init__(self) -> None:
        HarmonicWeights(self.gamma, self.eps)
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
    stratum_labels: list[Any]
    estimate: Estimate
    unweighted: Estimate
    timeline: np.ndarray | None
    time: str
    weights: pd.Series | None

    @cached_property
    def covariates(self) -> pd.Index:
        """The index of the coefficients."""
        return pd.Index(list(self.design.names), name="covariate", tupleize_cols=False)

    @cached_property
    def default_times(self) -> np.ndarray:
        """The times of a curve for which none are given."""
        return np.unique(self.estimate.times) if self.timeline is None else self.timeline

    @cached_property
    def stratum_codes(self) -> dict[Any, int]:
        """The position of each stratum's label."""
        return {label: code for code, label in enumerate(self.stratum_labels)}

    def without_reweighting(self) -> "Fit":
        """Return the record of the ordinary Cox fit to the same rows."""
        return replace(
            self,
            settings=replace(self.settings, gamma=1),
            estimate=self.unweighted,
            weights=None if self.weights is None else (self.weights > 0).astype(float),
        )


def run_fit(
    df: pd.DataFrame,
    settings: Settings,
    roles: Roles,
    *,
    formula: str | None,
    robust: bool,
    initial_point: Any,
    timeline: np.ndarray | None,
    fit_options: Mapping[str, Any] | None,
    show_progress: bool,
) -> Fit:
    """Validate `df`, then fit it without and with the weights."""
    started = datetime.now(UTC).strftime("%Y-%m-%d %H:%M:%S UTC")
    harmonic = HarmonicWeights(settings.gamma, settings.eps)
    if harmonic.power and not robust:
        raise ValueError("robust=False is invalid under estimated weights. Leave it out.")
    precision = _refit.PRECISION if settings.refits else _newton.PRECISION
    progress = Progress(fit_options, precision, show_progress)
    sample = Sample.read(df, roles)
    taken = roles.columns
    design = Design.fit(sample.df, [c for c in df.columns if c not in taken], formula)
    penalizer = _per_covariate(settings.penalizer, design, "penalizer")
    settings = replace(
        settings, penalizer=penalizer if np.ndim(settings.penalizer) else settings.penalizer
    )
    _check_units(sample, len(design.names))
    if roles.weights is not None and roles.cluster is None:
        _check_not_counts(sample.df, roles.weights, design.columns)
    equation = build_equation(sample, design, settings)
    equation.require_identified()
    start = _start(equation, design, initial_point)

    point = _newton.solve_unweighted(equation, start, progress)
    designed = roles.cluster is not None or roles.weights is not None
    estimate = unweighted = Estimate.at(point, progress.rows, sandwich=designed)
    if harmonic.power:
        coef = point.coef
        del point  # It holds several columns' worth of memory.
        if settings.refits:
            point = _refit.solve_harmonic(equation, coef, harmonic, progress, settings.n_rounds)
        else:
            point = _newton.solve_harmonic(equation, coef, harmonic, progress)
    if harmonic.power or (robust and not designed):
        estimate = Estimate.at(point, progress.rows, sandwich=True)

    _check_balance(point)
    weights = np.zeros(len(df))
    weights[sample.kept] = point.weights
    by_row = pd.Series(weights, index=df.index, name="harmonic weight")
    labels = sample.stratum_labels
    return Fit(settings, roles, design, labels, estimate, unweighted, timeline, started, by_row)


def build_equation(sample: Sample, design: Design, settings: Settings) -> Equation:
    """Set up the equation of a sample."""
    X = design.matrix(sample.df)
    return Equation(sample, X, design.names, settings.penalizer, settings.l1_ratio)


def _per_covariate(values: Any, design: Design, name: str) -> np.ndarray:
    """Return one finite number for each covariate. A Series is matched by name."""
    names = list(design.names)
    if isinstance(values, pd.Series) and not isinstance(values.index, pd.RangeIndex):
        values = [values.get(covariate, np.nan) for covariate in names]
    array = as_numbers(values, name).astype(float)
    if array.shape not in ((), (len(names),)) or not np.isfinite(array).all():
        raise ValueError(f"{name} needs one finite number for each of {listed(names)}: {array}.")
    return array


def _start(equation: Equation, design: Design, initial_point: Any) -> np.ndarray:
    """Return `initial_point` on the standardised scale, unless zero is a better start."""
    if initial_point is not None:
        coef = _per_covariate(initial_point, design, "initial_point") * equation.scales
        with np.errstate(all="ignore"):
            if equation.null_log_likelihood < Point(equation, coef, UNWEIGHTED).objective < np.inf:
                return coef
    return np.zeros(len(equation.scales))


def _check_balance(point: Point) -> None:
    equation, row = point.equation, int(point.weights.argmax())
    share = point.weights[row] * equation.mass[row] / equation.n_subjects
    if share > 0.25 and point.weights[row] > 10:
        warn(
            f"Row {listed([equation.sample.df.index[row]])} holds {share:.0%} of the weight, "
            "because its risk is far below the rest. Check it for an extreme value, such as a "
            "code for a gap, or raise `eps`.",
            StatisticalWarning,
        )


def _check_not_counts(df: pd.DataFrame, column: Hashable, covariates: list[Hashable]) -> None:
    """Warn of an aggregated table: whole weights, on rows that mostly share their covariates."""
    weights = as_numbers(df[column], "weights_col")
    if weights.max() <= 1 or (weights % 1).any():
        return
    if select_columns(df.iloc[:_PROBED_ROWS], covariates).duplicated().mean() >= 0.5:
        warn(
            f"Column {column!r} looks like counts, but weights are read as sampling weights: the "
            f"standard errors are those of {len(df):,} subjects, not {weights.sum():,.0f}. If "
            "they count identical rows, repeat each row, as in `df.iloc[np.repeat(range(len(df)), "
            f"df[{column!r}])]`, and drop the column. If not, divide them by their mean.",
            StatisticalWarning,
        )


def _check_units(sample: Sample, n_covariates: int) -> None:
    if sample.units is None:
        return
    n_units = sample.units.max() + 1
    if n_units == 1:
        raise ValueError("cluster_col holds one value, so there is no variance between clusters.")
    if n_units < FEW_UNITS or n_units <= n_covariates:
        warn(
            f"The standard errors rest on {n_units} {sample.unit_name} for {n_covariates} "
            "covariates, so they are too small. Pass so few sites as `strata` instead.",
            StatisticalWarning,
        )
