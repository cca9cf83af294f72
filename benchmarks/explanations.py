"""Whether `inspection` finds known effects, and how long it takes beside the survshap package.

Run `OMP_NUM_THREADS=1 python benchmarks/explanations.py [--seeds 25]`.
"""

import argparse
import warnings
from collections.abc import Callable

import numpy as np
import pandas as pd
from measure import timed
from scipy.special import expit
from sksurv.util import Surv

from pycox_dha import DHASurvivalAnalysis, inspection

TIMES = np.array([0.25, 0.75, 1.5])
Hazard = Callable[[pd.DataFrame, np.ndarray], np.ndarray]


def log_risk(X: pd.DataFrame, interacts: bool) -> np.ndarray:
    straight = 0.6 * X["x0"] + 0.4 * X["x1"] + 0.3 * (X["x2"] ** 2).clip(upper=4) + 0.25 * X["x3"]
    return (straight + interacts * 0.5 * np.tanh(2 * X["x0"] * X["x1"]) - 0.8).to_numpy()[:, None]


# Each gives the cumulative hazard, shape (n, times). In the last, two confounders interact.
CASES: dict[str, Hazard] = {
    "crossing": lambda X, t: np.exp(log_risk(X, False)) * t ** (1.4 - 0.7 * treated(X)),
    "small effect": lambda X, t: np.exp(log_risk(X, False) - 0.08 * treated(X)) * t**1.2,
    "no effect": lambda X, t: np.exp(log_risk(X, False)) * t**1.2,
    "interactions": lambda X, t: np.exp(log_risk(X, True) - 0.4 * treated(X)) * t**1.2,
}


def treated(X: pd.DataFrame) -> np.ndarray:
    return (X["arm"] == "new").to_numpy()[:, None]


def draw(case: str, n: int, seed: int) -> tuple[pd.DataFrame, np.ndarray]:
    """Return 20 columns, five of which matter, where the sicker are likelier to be treated."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(rng.normal(size=(n, 19))).add_prefix("x")
    odds = X["x0"] + 0.7 * X["x1"] + (case == "interactions") * np.tanh(2 * X["x0"] * X["x1"])
    X["arm"] = np.where(rng.random(n) < expit(odds), "new", "old")
    at_1, at_e = np.log(CASES[case](X, np.exp([0, 1]))).T  # each is a Weibull's
    times = np.exp((np.log(rng.exponential(size=n)) - at_1) / (at_e - at_1))
    exits = np.minimum(rng.uniform(0, 4, n), 2.5)
    return X, Surv.from_arrays(times <= exits, np.minimum(times, exits))


def truths(case: str, X: pd.DataFrame) -> np.ndarray:
    """Return the three measures at `TIMES`, in the order of `contrast`."""
    arms = [lambda t, arm=arm: CASES[case](X.assign(arm=arm), t) for arm in ("old", "new")]

    def difference(t: np.ndarray) -> np.ndarray:
        return (np.exp(-arms[0](t)) - np.exp(-arms[1](t))).mean(axis=0)

    old, new = (arm(TIMES + 1e-6)[0] - arm(TIMES)[0] for arm in arms)
    areas = [-t * difference(t * (np.arange(100) + 0.5) / 100).mean() for t in TIMES]
    return np.r_[difference(TIMES), new / old, areas]


def accuracy(case: str, seed: int) -> pd.DataFrame:
    X, y = draw(case, 6000, seed)
    model = DHASurvivalAnalysis(random_state=seed).fit(X, y)
    table = inspection.contrast(model, X, "arm", "old", "new", times=TIMES)
    values = [-1.5, 0.0, 1.5]
    effect = inspection.partial_effect(model, X, "x2", values, times=TIMES)
    effect = effect.assign(measure="partial_effect", value=effect["risk"])
    risks = [1 - np.exp(-CASES[case](X.assign(x2=v), TIMES)).mean(axis=0) for v in values]
    table, truth = pd.concat([table, effect]), np.concatenate([truths(case, X), *risks])
    return table.assign(
        case=case,
        error=np.abs(table["value"] - truth),
        covers=(table["lower"] <= truth) & (truth <= table["upper"]),
        width=table["upper"] - table["lower"],
    )


def ranks_all(seed: int) -> bool:
    """Tell whether `importance` puts every true column above every other."""
    X, y = draw("crossing", 11_000, seed)
    model = DHASurvivalAnalysis(random_state=seed).fit(X[:6000], y[:6000])
    table = inspection.importance(model, X[6000:], y[6000:])
    return set(table["column"][:5]) == {"x0", "x1", "x2", "x3", "arm"}


def speed() -> None:
    import shap  # noqa: F401, so that its import is not timed
    from survshap import PredictSurvSHAP, SurvivalModelExplainer

    X, y = draw("interactions", 5000, 0)
    X["arm"] = treated(X).astype(float)  # survshap takes only numbers
    model = DHASurvivalAnalysis(random_state=0).fit(X, y)
    print(model.summary())
    for name, arguments in {
        "importance": (X, y),
        "partial_effect": (X, "x0"),
        "contrast": (X, "arm", 0, 1),
        "contributions": (X[:100], 1.0),
    }.items():
        print(f"{name}: {timed(getattr(inspection, name), model, *arguments)[1]:.2f} s")

    def curves(model: DHASurvivalAnalysis, rows: pd.DataFrame) -> np.ndarray:
        return model.predict_survival_function(rows, [1.0, 1.5])

    explainer = SurvivalModelExplainer(model, X[:100], y[:100], predict_survival_function=curves)
    peer = PredictSurvSHAP(calculation_method="sampling", random_state=0)
    with warnings.catch_warnings(action="ignore"):
        seconds = [timed(peer.fit, explainer, X[i : i + 1], [1.0, 1.5])[1] for i in range(3)]
    print(f"survshap by sampling, on the same background: {np.mean(seconds):.2f} s a row")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=25)
    seeds = range(parser.parse_args().seeds)
    results = pd.concat(accuracy(case, seed) for case in CASES for seed in seeds)
    summary = {"error": ["mean", "max"], "covers": "mean", "width": "mean"}
    print(results.groupby(["case", "measure"], sort=False).agg(summary).round(3))
    print("True columns all on top:", np.mean([ranks_all(seed) for seed in seeds[:10]]))
    speed()
