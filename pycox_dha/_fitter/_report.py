"""The printed summary, and the tests that it may show."""

from typing import Any

import numpy as np
from lifelines import CoxPHFitter
from lifelines.statistics import StatisticalResult
from lifelines.utils import format_p_value, string_rjustify
from lifelines.utils.printer import Printer
from scipy import stats

from pycox_dha._fitter._estimate import Estimate
from pycox_dha._fitter._fit import Fit


def chi_squared_result(statistic: float, degrees: int, name: str) -> StatisticalResult:
    """Return lifelines' record of a chi-squared test."""
    return StatisticalResult(
        stats.chi2.sf(statistic, degrees),
        statistic,
        test_name=name,
        null_distribution="chi squared",
        degrees_freedom=degrees,
    )


def wald_test(estimate: Estimate) -> StatisticalResult:
    """Test that all coefficients are zero. The result is NaN if their variance is singular."""
    errors = np.sqrt(estimate.variance.diagonal())
    known = np.isfinite(errors)
    z = (estimate.params / errors)[known]
    correlation = (estimate.variance / np.outer(errors, errors))[np.ix_(known, known)]
    statistic = np.nan
    if len(z) and np.linalg.eigvalsh(correlation)[0] > 1e-12:
        statistic = z @ np.linalg.solve(correlation, z)
    return chi_squared_result(statistic, len(z), "Wald test")


class SummaryPrinter(Printer):
    """lifelines' summary layout, with only what is valid under estimated weights."""

    def __init__(
        self, model: CoxPHFitter, fit: Fit, decimals: int, columns: Any, extra: dict
    ) -> None:
        estimate, roles, settings = fit.estimate, fit.roles, fit.settings
        headers: list[tuple[str, object]] = [(f"{k} col", repr(v)) for k, v in roles.named.items()]
        if roles.strata:
            headers.append(("strata", ", ".join(map(repr, roles.strata))))
        if np.any(settings.penalizer):
            headers += [("penalizer", str(settings.penalizer)), ("l1 ratio", settings.l1_ratio)]
        if settings.n_rounds is not None and estimate.gamma > 1:
            n_rounds, step = 1 + (estimate.history[:, 0] > 1).sum(), estimate.history[-1, 1]
            headers.append(("rounds", f"{n_rounds}, the last with a step of {step:.2g}"))
        errors = "model-based"
        if estimate.variance_units is not None:
            errors = f"sandwich over {estimate.n_units} {estimate.variance_units}"
        headers += [
            ("gamma", f"{estimate.gamma:g}"),
            ("eps", f"{estimate.eps:g}"),
            ("standard errors", errors),
            ("baseline estimation", "weighted breslow"),
            ("number of observations", estimate.n_rows),
            ("number of subjects", estimate.n_subjects),
            ("number of events observed", estimate.n_events),
            ("effective sample size", f"{estimate.effective_sample_size:.{decimals}f}"),
            ("time fit was run", fit.time),
        ]
        footers = [("Concordance", f"{estimate.concordance():.{decimals}f}")]
        if roles.weights is not None:
            footers.append(("Weights", "sampling weights, not counts of identical rows"))
        wald = wald_test(estimate)
        if np.any(settings.penalizer):
            footers.append(("Intervals", "for the penalised coefficients, which are shrunk to 0"))
        elif np.isfinite(wald.test_statistic):
            footers += [
                ("Wald test", f"{wald.test_statistic:.{decimals}f} on {wald.degrees_freedom} df"),
                ("p of Wald test", format_p_value(decimals)(wald.p_value)),
            ]
        super().__init__(model, headers, footers, string_rjustify(25), extra, decimals, columns)

    def to_latex(self) -> str:
        """Return the table of coefficients, with every label escaped."""
        table = self.model.summary.rename(index=str)
        if self.columns is not None:
            table = table[table.columns.intersection(self.columns)]
        style = table.style.format(precision=self.decimals)
        return style.format_index(escape="latex").format_index(escape="latex", axis=1).to_latex()
