"""The public cohorts that the benchmarks use, each as a raw frame and a survival target."""

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold
from sksurv.util import Surv

from pycox_dha import evaluation

CATEGORICAL = {
    "support": ["x1", "x2", "x4", "x5", "x6"],
    "metabric": ["x4", "x5", "x6", "x7"],
    "flchain": ["flc.grp", "mgus", "sex"],
    "gbsg": ["x0", "x1", "x2"],
}
SURVSET = [
    "colon", "actg", "grace", "acath", "scania", "rdata", "dataDIVAT1", "dataOvarian1",
    "rhc", "support2", "hdfail",
]  # fmt: skip
ALL = [*CATEGORICAL, *SURVSET]


def load(name: str) -> tuple[pd.DataFrame, np.ndarray]:
    """Return covariates, with categorical columns as categories, and a structured target."""
    if name in CATEGORICAL:
        from pycox import datasets

        loader = getattr(datasets, name)
        df = loader.read_df().astype(float)
        durations, events = df.pop(loader.col_duration), df.pop(loader.col_event)
        categorical = CATEGORICAL[name]
    else:
        from SurvSet.data import SurvLoader

        df = SurvLoader().load_dataset(ds_name=name)["df"].drop(columns="pid")
        durations, events = df.pop("time"), df.pop("event")
        categorical = [column for column in df if column.startswith("fac_")]
    X = df.astype(dict.fromkeys(categorical, "category")).reset_index(drop=True)
    return X, Surv.from_arrays(events.astype(bool), durations.astype(float))


def folds(X: pd.DataFrame) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return the five splits that every model is scored on."""
    return list(KFold(5, shuffle=True, random_state=0).split(X))


def horizons(y: np.ndarray) -> np.ndarray:
    """Return the 25, 50 and 75% quantiles of the event times."""
    return np.quantile(y["time"][y["event"]], [0.25, 0.5, 0.75])


def fold_scores(
    survival: np.ndarray, y: np.ndarray, train: np.ndarray, test: np.ndarray
) -> dict[str, float]:
    """Score the test rows' survival at `horizons`: Uno's C and Brier score, averaged over them."""
    options = {"y_train": y[train], "times": horizons(y), "metrics": ["uno_c", "brier"]}
    scores = evaluation.score(survival, None, y[test], censoring="km", **options)
    return scores.groupby("metric", sort=False, observed=True)["value"].mean().to_dict()
