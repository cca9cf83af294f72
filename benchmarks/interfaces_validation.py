"""The scores and explanations of `interfaces.py`.

`evaluation` and `inspection` always work out intervals. A peer does so only where it is said to.
"""

from contextlib import redirect_stdout
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pandas as pd
import shap
from interfaces_cases import TIMES, Case, Cases, Cohort, rendered
from lifelines import KaplanMeierFitter
from lifelines.calibration import survival_probability_calibration
from pycox.evaluation import EvalSurv as PycoxEvalSurv
from sklearn.inspection import permutation_importance
from sksurv import metrics
from sksurv.util import Surv

from pycox_dha import EvalSurv, evaluation, inspection, plotting

HORIZON = TIMES[-1]
GRID = np.linspace(10, 700, 50)
THRESHOLDS = np.arange(1, 20) / 20
EXPLAINED_ROWS, BACKGROUND_ROWS = 20, 48
QUADRATIC_ROWS = 10_000  # at most, for a peer that forms every pair


def survival_at(cohort: Cohort, times: np.ndarray) -> np.ndarray:
    """Return ready-made predictions, shape (n, times)."""
    return np.exp(-np.outer(np.exp(cohort.log_risk) / 300, times))


def scores(cohort: Cohort) -> Cases:
    y, risk, survival = cohort.y, cohort.log_risk, survival_at(cohort, TIMES)
    score = partial(evaluation.score, survival, None, y, times=TIMES, censoring="km")
    # scikit-survival needs every event to come before the last censoring.
    early = Surv.from_arrays(y["event"] & (y["time"] < 400), y["time"].clip(max=400))

    def uno() -> list[Any]:
        return [metrics.concordance_index_ipcw(y, early, risk, tau) for tau in TIMES]

    for operation, metric, theirs in (
        ("Uno's C", "uno_c", uno if len(y) <= QUADRATIC_ROWS else None),
        ("Brier score", "brier", partial(metrics.brier_score, y, y, survival, TIMES)),
        ("AUC", "auc", partial(metrics.cumulative_dynamic_auc, y, early, risk, TIMES)),
    ):
        mine = partial(score, metrics=metric)
        yield Case(f"{operation} with intervals", mine, "scikit-survival, with none", theirs)


def calibrations(cohort: Cohort) -> Cases:
    y, survival = cohort.y, survival_at(cohort, TIMES[-1:])
    risk = 1 - survival[:, 0]

    def deciles() -> None:
        for _, rows in cohort.df[["duration", "event"]].groupby(pd.qcut(risk, 10, labels=False)):
            KaplanMeierFitter().fit(rows["duration"], rows["event"], timeline=[HORIZON])

    mine = partial(evaluation.calibration, survival, None, y, HORIZON)
    yield Case("Calibration by decile", mine, "lifelines, with intervals", deciles)

    model = cohort.lifelines_cox

    def curve() -> None:
        plotting.plot_calibration(evaluation.calibration(model, cohort.X, y, HORIZON, smooth=True))

    def drawn() -> None:
        with redirect_stdout(None):
            survival_probability_calibration(model, cohort.df, HORIZON)

    theirs = rendered(drawn) if len(y) <= 10_000 else None
    yield Case("Calibration curve, drawn", rendered(curve), "lifelines", theirs)
    theirs = None
    if find_spec("dcurves") and len(y) <= 10_000:
        from dcurves import dca

        table = cohort.df[["duration", "event"]].assign(risk=risk)
        options = {"time": HORIZON, "time_to_outcome_col": "duration"}
        theirs = partial(dca, table, "event", ["risk"], list(THRESHOLDS), **options)
    mine = partial(evaluation.net_benefit, survival, None, y, HORIZON, thresholds=THRESHOLDS)
    yield Case("Net benefit", mine, "dcurves", theirs)


def validation(cohort: Cohort) -> Cases:
    yield from scores(cohort)
    yield from calibrations(cohort)
    rows, models = (cohort.X, cohort.y), {"DHA": cohort.dha, "Cox": cohort.cox}
    yield Case("Every score of two models", partial(evaluation.score, models, *rows))
    yield Case("Recalibration", partial(evaluation.recalibrate, cohort.dha, *rows))
    report = partial(evaluation.report, models, *rows, cohort.folder / "report.html")
    yield Case("Report on two models", report)


def pycox_scores(cohort: Cohort) -> Cases:
    """Neither side has intervals here, and each time includes reading the input."""
    y, survival = cohort.y, survival_at(cohort, GRID)
    data = pd.DataFrame(survival.T, GRID), y["time"].copy(), y["event"].astype(int)
    mine, theirs = (
        lambda kind=kind: kind(*data).concordance_td("antolini")
        for kind in (EvalSurv, PycoxEvalSurv)
    )
    yield Case("Antolini's C", mine, "pycox", theirs if len(y) <= QUADRATIC_ROWS else None)
    yield Case(
        "Brier score at 50 times",
        lambda: EvalSurv(*data, censor_surv="km").brier_score(GRID),
        "scikit-survival",
        partial(metrics.brier_score, y, y, survival, GRID),
    )


def explanations(cohort: Cohort) -> Cases:
    """scikit-learn and shap explain our own model, with as many predictions as we make."""
    X, y, model = cohort.X, cohort.y, cohort.dha
    n_repeats = int(np.clip(2000 // len(X), 1, 10))

    def brier(model: Any, X: pd.DataFrame, y: np.ndarray) -> float:
        survival = model.predict_survival_function(X, TIMES, return_array=True)
        return -metrics.brier_score(y, y, survival, TIMES)[1].mean()

    yield Case(
        "Importance",
        partial(inspection.importance, model, X, y, times=TIMES, n_repeats=n_repeats),
        "scikit-learn",
        partial(permutation_importance, model, X, y, scoring=brier, n_repeats=n_repeats),
    )

    def risk(rows: np.ndarray) -> np.ndarray:
        return model.predict_risk(pd.DataFrame(rows, columns=X.columns), HORIZON)

    def permutations() -> None:
        explainer = shap.PermutationExplainer(risk, X[:BACKGROUND_ROWS].to_numpy())
        explainer(X[:EXPLAINED_ROWS].to_numpy(), max_evals=2 * X.shape[1] + 1, silent=True)

    options = {"background": X, "n_samples": BACKGROUND_ROWS}
    mine = partial(inspection.contributions, model, X[:EXPLAINED_ROWS], HORIZON, **options)
    yield Case(f"Contributions for {EXPLAINED_ROWS} rows", mine, "shap", permutations)

    values, peer = np.linspace(-2, 2, 9), cohort.lifelines_cox

    def standardised() -> list[pd.Series]:
        return [peer.predict_survival_function(X.assign(x0=v), TIMES).mean(axis=1) for v in values]

    mine = partial(inspection.partial_effect, cohort.cox, X, "x0", values, times=TIMES)
    yield Case("Partial effect, Cox", mine, "lifelines", standardised)
    mine = partial(inspection.partial_effect, model, X, "x0", values, times=TIMES)
    yield Case("Partial effect, DHA", mine)
    yield Case("Contrast, DHA", partial(inspection.contrast, model, X, "x2", 0, 1, times=TIMES))


INTERFACES = {"evaluation": validation, "EvalSurv": pycox_scores, "inspection": explanations}
