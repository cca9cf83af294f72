"""The printed summary, and the tests that it may show."""

import numpy as np
import pandas as pd
from lifelines.statistics import StatisticalResult
from lifelines.utils import format_p_value
from scipy import special, stats

from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._sample import Columns


def wald_limits(params: pd.Series, errors: pd.Series, alpha: float) -> pd.DataFrame:
    """Return the limits of the coefficients, under lifelines' column names."""
    margins = _margins(errors, alpha)
    names = [f"{100 * (1 - alpha):g}% {side}-bound" for side in ("lower", "upper")]
    return pd.DataFrame(
        params.to_numpy()[:, None] + np.outer(margins, [-1, 1]), params.index, names
    )


@np.errstate(all="ignore")  # A coefficient may have no error, and a p-value may round to 0.
def coefficient_table(params: pd.Series, errors: pd.Series, alpha: float) -> pd.DataFrame:
    """Return lifelines' table of the coefficients."""
    coef, se, percent = params.to_numpy(), errors.to_numpy(), f"{100 * (1 - alpha):g}%"
    margins, p = _margins(errors, alpha), special.chdtrc(1, (coef / se) ** 2)
    columns = {
        "coef": coef,
        "exp(coef)": np.exp(coef),
        "se(coef)": se,
        f"coef lower {percent}": coef - margins,
        f"coef upper {percent}": coef + margins,
        f"exp(coef) lower {percent}": np.exp(coef) * np.exp(-margins),
        f"exp(coef) upper {percent}": np.exp(coef) * np.exp(margins),
        "cmp to": np.zeros_like(coef),
        "z": coef / se,
        "p": p,
        "-log2(p)": -np.log2(p),
    }
    return pd.DataFrame(columns, params.index)


def _margins(errors: pd.Series, alpha: float) -> np.ndarray:
    return special.ndtri(1 - alpha / 2) * errors.to_numpy()


def chi_squared_result(statistic: float, degrees: int, name: str) -> StatisticalResult:
    """Return lifelines' record of a chi-squared test."""
    return StatisticalResult(
        stats.chi2.sf(statistic, degrees),
        statistic,
        test_name=name,
        null_distribution="chi squared",
        degrees_freedom=degrees,
    )


def wald_test(fit: Fit, columns: Columns = None) -> StatisticalResult:
    """Test that the coefficients of `columns` are zero. NaN says their variance is singular."""
    estimate, uses = fit.estimate, fit.design.uses
    errors = np.sqrt(estimate.variance.diagonal())
    positions = [i for column in fit.design.select(columns) for i in uses[column].positions]
    known = np.isfinite(errors) & np.isin(np.arange(len(errors)), positions)
    z = (estimate.params / errors)[known]
    correlation = (estimate.variance / np.outer(errors, errors))[np.ix_(known, known)]
    statistic = np.nan
    if len(z) and np.linalg.eigvalsh(correlation)[0] > 1e-12:
        statistic = z @ np.linalg.solve(correlation, z)
    return chi_squared_result(statistic, len(z), "Wald test")


def headers(fit: Fit, decimals: int) -> list[tuple[str, object]]:
    """Return the lines above the table of coefficients."""
    estimate, roles, settings = fit.estimate, fit.roles, fit.settings
    lines: list[tuple[str, object]] = [(f"{k} col", repr(v)) for k, v in roles.named.items()]
    if roles.strata:
        lines.append(("strata", ", ".join(map(repr, roles.strata))))
    if np.any(settings.penalizer):
        lines += [("penalizer", str(settings.penalizer)), ("l1 ratio", settings.l1_ratio)]
    if settings.n_rounds is not None and estimate.gamma > 1:
        n_rounds = 1 + (estimate.history[:, 0] == estimate.gamma).sum()
        lines.append(
            ("rounds", f"{n_rounds}, the last with a step of {estimate.history[-1, 1]:.2g}")
        )
    lines.append(("gamma", f"{estimate.gamma:g}"))
    if settings.gamma == "auto":
        lines.append(("chosen because", estimate.reason))
    errors = "model-based"
    if estimate.variance_units is not None:
        errors = f"sandwich over {estimate.n_units} {estimate.variance_units}"
    if estimate.widening > 1:
        errors += f", times {estimate.widening:.3f} for a small sample"
    baseline = "calibrated breslow" if estimate.gamma > 1 else "breslow"
    return [
        *lines,
        ("eps", f"{estimate.eps:g}"),
        ("standard errors", errors),
        ("baseline estimation", "weighted breslow" if estimate.reason is None else baseline),
        ("number of observations", estimate.n_rows),
        ("number of subjects", estimate.n_subjects),
        ("number of events observed", estimate.n_events),
        ("effective sample size", f"{estimate.effective_sample_size:.{decimals}f}"),
        ("time fit was run", fit.time),
    ]


def footers(fit: Fit, decimals: int) -> list[tuple[str, str]]:
    """Return the lines below it, with only what is valid under estimated weights."""
    lines = [("Concordance", f"{fit.estimate.concordance():.{decimals}f}")]
    if fit.roles.weights is not None:
        lines.append(("Weights", "sampling weights, not counts of identical rows"))
    wald = wald_test(fit)
    if np.any(fit.settings.penalizer):
        lines.append(("Intervals", "for the penalised coefficients, which are shrunk to 0"))
    elif np.isfinite(wald.test_statistic):
        lines += [
            ("Wald test", f"{wald.test_statistic:.{decimals}f} on {wald.degrees_freedom} df"),
            ("p of Wald test", format_p_value(decimals)(wald.p_value)),
        ]
    return lines
