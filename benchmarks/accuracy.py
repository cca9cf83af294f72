"""DHASurvivalAnalysis's defaults against the best of six untuned peers, cohort by cohort.

Run `OMP_NUM_THREADS=1 python benchmarks/accuracy.py [cohort ...]`, or with `speed` to time the fit
beside the forest's. The peers take hours, so their predictions are kept in benchmarks/output.
"""

import sys
import warnings
from functools import partial
from pathlib import Path

import cohorts
import numpy as np
import pandas as pd
import peers
from lifelines import KaplanMeierFitter
from measure import seconds

from pycox_dha import DHASurvivalAnalysis

KEPT = Path(__file__).parent / "output" / "predictions"
PEERS = ["Cox", "Forest", "CoxTime", "PCHazard", "DeepHit", "SurvivalBoost"]


def predictions(cohort: str, name: str, X: pd.DataFrame, y: np.ndarray) -> list[np.ndarray]:
    """Return each fold's survival at the horizons."""
    results = []
    for k, (train, test) in enumerate(cohorts.folds(X)):
        path = KEPT / f"{cohort}-{name}-{k}.npy"
        if name == "DHA" or not path.exists():
            model = DHASurvivalAnalysis(random_state=0) if name == "DHA" else getattr(peers, name)()
            model.fit(X.iloc[train], y[train])
            np.save(path, model.predict_survival_function(X.iloc[test], cohorts.horizons(y), True))
        results.append(np.load(path))
    return results


def compare(cohort: str) -> dict[str, object]:
    X, y = cohorts.load(cohort)
    km = KaplanMeierFitter().fit(y["time"], y["event"]).predict(cohorts.horizons(y)).to_numpy()
    scores = {}
    for name in ["DHA", *PEERS]:
        try:
            survival = predictions(cohort, name, X, y)
        except ValueError as error:
            print(f"{name} failed on {cohort}: {error}")
            continue
        by_fold = zip(survival, cohorts.folds(X), strict=True)
        scores[name] = pd.DataFrame([cohorts.fold_scores(s, y, *f) for s, f in by_fold]).mean()
        # A model can win on the Brier score with curves that are far from the cohort's, when
        # covariates predict censoring. This shows when.
        scores[name]["off_km"] = np.abs(np.vstack(survival).mean(axis=0) - km).max()
    table = pd.DataFrame(scores).T
    ours, others = table.loc["DHA"], table.drop("DHA")
    by_c, by_brier = others.uno_c.idxmax(), others.brier.idxmin()
    return {
        "rows": len(X),
        "C": ours.uno_c,
        "best C": by_c,
        "C lead": ours.uno_c - others.uno_c[by_c],
        "Brier": ours.brier,
        "best Brier": by_brier,
        "Brier lead %": 100 * (1 - ours.brier / others.brier[by_brier]),
        "off KM": ours.off_km,
        "best's off KM": others.off_km[by_brier],
    }


def speed() -> None:
    for cohort in ("support", "flchain"):
        X, y = cohorts.load(cohort)
        DHASurvivalAnalysis().fit(X[::20], y[::20])  # imports are not counted
        ours, forest = (
            np.mean([seconds(partial(model.fit, X.iloc[t], y[t])) for t, _ in cohorts.folds(X)])
            for model in (DHASurvivalAnalysis(random_state=0), peers.Forest())
        )
        print(f"{cohort}: DHA {ours:.2f} s, forest {forest:.2f} s ({forest / ours:.1f}x)")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    if sys.argv[1:] == ["speed"]:
        speed()
    else:
        KEPT.mkdir(parents=True, exist_ok=True)
        names = sys.argv[1:] or cohorts.ALL
        results = pd.DataFrame([compare(name) for name in names], names)
        print(results.round(4).to_string())
        print(results[["C lead", "Brier lead %"]].mean().round(4).to_string())
