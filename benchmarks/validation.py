"""Scores against a known truth, and against R's riskRegression and dcurves.

python benchmarks/validation.py [accuracy] [coverage] [agreement] [speed]

`agreement` and `speed` need Rscript with riskRegression, and `agreement` the package dcurves.
That pins an older lifelines, so install it with `pip install --no-deps dcurves statsmodels patsy`.
"""

import subprocess
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from measure import run_parts, seconds

from pycox_dha import evaluation

TIMES = [1.0, 3.0]
SCORES = ["uno_c", "brier", "auc", "ipa", "integrated_brier"]
CALIBRATION = ["observed_expected", "calibration_slope", "ici"]
# The mean time to dropout, and the log hazard ratio of x0 for it.
DROPOUT = {
    "independent": (6, 0),
    "high risk leaves": (6, 0.7),
    "low risk leaves": (6, -0.7),
    "high risk leaves fast": (3, 1),
    "low risk leaves fast": (3, -1),
}
KEYS = ["model", "metric", "cause", "time"]


class Known:
    """Constant hazards. The `rival` of the true model misses the year of enrolment and x1."""

    def __init__(self, n_causes: int, rival: bool = False) -> None:
        self.n_causes, self.rival = n_causes, rival

    def rates(self, X: pd.DataFrame) -> np.ndarray:
        rest = 0.15 if self.rival else 0.4 * X["x1"] + 0.3 * (X["year"] - 2.5)
        both = [0.15 * np.exp(0.7 * X["x0"] + rest), 0.08 * np.exp(0.6 * X["x2"] - 0.3 * X["x0"])]
        return np.transpose(both[: self.n_causes])

    def predict_cumulative_incidence(self, X: pd.DataFrame, times: np.ndarray) -> np.ndarray:
        rates = self.rates(X)
        total = rates.sum(axis=1, keepdims=True)
        return (rates / total)[..., None] * -np.expm1(-total * times)[:, None]

    def predict_survival_function(self, X: pd.DataFrame, times: np.ndarray) -> np.ndarray:
        return 1 - self.predict_cumulative_incidence(X, times)[:, 0]


def simulate(
    n: int, censoring: str, n_causes: int, entry: str | None, seed: int
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, np.ndarray]:
    """Return X, y as seen and uncensored, and the time to which each row could be followed."""
    rng, size = np.random.default_rng(seed), 2 * n if entry else n
    X = pd.DataFrame(rng.normal(size=(size, 9))).add_prefix("x")
    X["year"] = rng.uniform(0, 5, size) if censoring == "date" else rng.integers(0, 5, size) + 0.5
    latent = rng.exponential(1 / Known(n_causes).rates(X))
    times, causes, limit = latent.min(axis=1), latent.argmin(axis=1) + 1, np.full(size, np.inf)
    late = np.zeros(size)
    if entry:
        late = rng.uniform(-0.5, 2, size) + (0.3 * X["x0"].clip(-1, 1) if entry == "by risk" else 0)
        late = np.asarray(late).clip(0)
    if censoring == "tied":
        times, late = np.ceil(times), np.floor(late)
        ends = late + rng.integers(1, 7, size)
    elif censoring in ("year", "date"):
        ends = limit = 5.6 - X["year"].to_numpy() + 1.5 * bool(entry)
    else:
        mean, slope = DROPOUT[censoring]
        ends = late + rng.exponential(mean * np.exp(-slope * X["x0"]))
    rows = np.flatnonzero((times > late) & (ends > late))[:n]
    whole = pd.DataFrame({"duration": times, "event": causes, "entry": late})
    seen = whole.assign(duration=np.minimum(times, ends), event=causes * (times <= ends))
    return X.iloc[rows], seen.iloc[rows], whole.iloc[rows], limit[rows]


def models(n_causes: int) -> dict[str, Known]:
    return {"true": Known(n_causes), "rival": Known(n_causes, rival=True)}


def uncensored(
    n_causes: int, X: pd.DataFrame, y: pd.DataFrame, limit: np.ndarray, metrics: list[str]
) -> pd.DataFrame:
    """Score, at each horizon, the rows that could be followed so long."""
    tables = []
    for time in TIMES:
        names = [name for name in metrics if name != "integrated_brier" or time == TIMES[-1]]
        rows = limit >= time
        tables.append(
            evaluation.score(models(n_causes), X[rows], y[rows], times=time, metrics=names)
        )
    return keyed(pd.concat(tables))


def keyed(table: pd.DataFrame) -> pd.DataFrame:
    return table.assign(cause=table.get("cause", 1)).set_index(KEYS).sort_index()


def accuracy() -> None:
    """The largest gap between any score of 100,000 rows and that of the same rows uncensored."""
    kinds = ["independent", "tied", "high risk leaves", "low risk leaves", "year", "date"]
    cases = [(kind, *rest) for rest in ((1, None), (2, None), (1, "independent")) for kind in kinds]
    print("censoring, causes, entry | largest gap: default (which), km | O/E, slope | true wins")
    cases += [("high risk leaves", 1, "by risk"), *((kind, 1, None) for kind in [*DROPOUT][-2:])]
    for seed, case in enumerate(cases):
        X, y, whole, limit = simulate(100_000, *case, seed)
        score = partial(evaluation.score, models(case[1]), X, y, times=TIMES)
        truth = uncensored(case[1], X, whole, limit, SCORES)["value"]
        ours = keyed(score(metrics=SCORES + CALIBRATION[:2]))
        gaps = (ours["value"] - truth).abs()
        km = (keyed(score(metrics=SCORES, censoring="km"))["value"] - truth).abs()
        first = ours.xs(1, level="cause")
        losses = first.loc["rival", "difference"]
        wins = (losses[["brier", "integrated_brier"]] > 0).all() and (
            losses[["auc", "uno_c", "ipa"]] < 0
        ).all()
        ratios = [first.loc["true", "value"][name][TIMES[-1]] for name in CALIBRATION[:2]]
        print(
            f"{case} | {gaps.max():.4f} ({gaps.idxmax()[1]}), {km.max():.4f} | "
            f"{ratios[0]:.3f}, {ratios[1]:.3f} | {wins} | excluded {ours['excluded'].max()} "
            f"of {np.sum(limit < TIMES[-1])}",
            flush=True,
        )


def coverage(n: int = 1000, n_draws: int = 400) -> None:
    """How often 95% intervals hold the score of 400,000 uncensored rows, by metric."""
    cases = [
        ("independent", 1, None),
        ("high risk leaves", 1, None),
        ("year", 1, None),
        ("high risk leaves", 2, None),
        ("independent", 1, "independent"),
    ]
    for case in cases:
        X, _, whole, limit = simulate(400_000, *case, n_draws)
        truth = uncensored(case[1], X, whole, limit, SCORES + CALIBRATION)
        gap = truth["value"] - truth["value"].groupby(KEYS[1:]).transform("last")
        for name, value in zip(CALIBRATION, (1, 1, 0), strict=True):
            truth.loc[("true", name), "value"] = value
        value, hits = truth["value"], []
        for seed in range(n_draws):
            X, y, *_ = simulate(n, *case, seed)
            table = keyed(
                evaluation.score(models(case[1]), X, y, times=TIMES, metrics=SCORES + CALIBRATION)
            )
            paired = table["difference_lower"].le(gap) & table["difference_upper"].ge(gap)
            inside = table["lower"].le(value) & table["upper"].ge(value)
            hits.append(pd.DataFrame({"score": inside, "difference": paired.loc[["rival"]]}))
        shares = pd.concat(hits).astype(float).groupby("metric", sort=False).mean()
        print(case, shares.T.round(3).to_string(), sep="\n", flush=True)


def in_r(X: pd.DataFrame, y: pd.DataFrame, n_causes: int) -> pd.DataFrame:
    """Run validation.R on the first cause's risks."""
    risks = {
        f"{name}{i}": risk
        for name, model in models(n_causes).items()
        for i, risk in enumerate(model.predict_cumulative_incidence(X, np.array(TIMES))[:, 0].T)
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "rows.csv")
        y.join(X).assign(**risks).to_csv(path, index=False)
        script = Path(__file__).with_suffix(".R")
        subprocess.run(["Rscript", script, path, *map(str, TIMES)], check=True)
        return pd.read_csv(path)


def agreement() -> None:
    """Values and standard errors against riskRegression's, and net benefit against dcurves'."""
    from dcurves import dca

    for case in [(kind, k, None) for kind in ("independent", "tied") for k in (1, 2)]:
        X, y, *_ = simulate(2000, *case, 0)
        options = {"times": TIMES, "metrics": ["auc", "brier", "ipa"], "censoring": "km"}
        ours = keyed(evaluation.score(models(case[1]), X, y, **options)).xs(1, level="cause")
        theirs = in_r(X, y, case[1]).set_index(["model", "metric", "time"])
        ratios = (ours["difference_upper"] - ours["difference"]) / 1.96 / theirs["difference_se"]
        gap = (ours["value"] - theirs["value"]).abs().max()
        print(
            f"{case}: values {gap:.1e}, errors of differences "
            f"x {ratios.min():.3f} to {ratios.max():.3f}"
        )
        if case[1] == 1:
            ours = evaluation.net_benefit(Known(1), X, y, 3, censoring="km")
            rows = y.assign(risk=1 - Known(1).predict_survival_function(X, np.array([3]))[:, 0])
            options = {
                "time": 3,
                "time_to_outcome_col": "duration",
                "thresholds": list(ours["threshold"]),
            }
            theirs = dca(rows, "event", ["risk"], **options).query("model == 'risk'")["net_benefit"]
            gaps = np.abs(ours["net_benefit"] - theirs.to_numpy(float))
            counts = f"{ours['net_benefit'].count()} and {theirs.count()} of {len(gaps)}"
            print(f"  net benefit {gaps.max():.1e}; defined here and there at {counts} thresholds")


def speed() -> None:
    """CPU seconds for AUC, Brier score and IPA of two models with intervals, on 100,000 rows."""
    for censoring, n_causes in [
        ("independent", 1),
        ("high risk leaves", 1),
        ("high risk leaves", 2),
    ]:
        X, y, *_ = simulate(100_000, censoring, n_causes, None, 0)
        risks = {
            k: m.predict_cumulative_incidence(X, np.array(TIMES))
            for k, m in models(n_causes).items()
        }
        job = partial(evaluation.score, risks, X, y, times=TIMES, metrics=["auc", "brier", "ipa"])
        km, default = seconds(partial(job, censoring="km"), 3), seconds(job, 3)
        every = seconds(partial(evaluation.score, models(n_causes), X, y, times=TIMES))
        theirs = in_r(X, y, n_causes)["seconds"][0]
        print(
            f"{censoring}, {n_causes} cause(s): km {km:.2f}, default {default:.2f}, every metric "
            f"{every:.2f}; riskRegression with Kaplan-Meier, one cause {theirs:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    run_parts(accuracy, coverage, agreement, speed)
