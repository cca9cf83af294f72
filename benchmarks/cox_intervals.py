"""Check how often the Cox models' 95% intervals hold the true curves, and what they cost.

Run `python benchmarks/cox_intervals.py [PART ...]`. The parts are coverage, nets and cost.
"""

import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import numpy as np
import pandas as pd
from measure import run_parts, seconds, timed

from pycox_dha import HarmonicCoxFitter, HarmonicCoxSurvivalAnalysis, save

TRUTH, COLUMNS = np.array([0.8, -0.5, 0.3, 0.0]), list("abcd")
TIMES = np.array([0.25, 0.5, 1.0])
# Rows, the factor on the effects, the baseline hazard, and the arguments of `fit`.
DESIGNS: dict[str, tuple[int, float, float, dict]] = {
    "plain": (1000, 1, 1, {}),
    "25 events": (300, 1, 0.1, {}),
    "100 events": (1000, 1, 0.12, {}),
    "strong effects": (1000, 2.5, 1, {}),
    "strong effects, 45 events": (300, 2.5, 0.1, {}),
    "delayed entry": (1000, 1, 1, {"entry_col": "entry"}),
    "strata of 100": (1000, 1, 1, {"strata": "group"}),
    "four periods": (1000, 1, 1, {}),
    "four periods, strong effects": (1000, 2.5, 1, {}),
    "ridge 0.01": (1000, 1, 1, {}),
    "ridge 0.1": (1000, 1, 1, {}),
    "lasso 0.01": (1000, 1, 1, {}),
    "weights by a covariate": (2000, 1, 1, {"weights_col": "weight"}),
    "case-cohort weights": (5000, 1, 0.1, {"weights_col": "weight"}),
    "clusters of 4": (1000, 1, 1, {"cluster_col": "group"}),
    "clusters of 40": (1000, 1, 1, {"cluster_col": "group"}),
}


def covariates(rng: np.random.Generator, n: int) -> pd.DataFrame:
    return pd.DataFrame(rng.normal(size=(n, 4)), columns=COLUMNS).assign(b=rng.integers(0, 2, n))


def cohort(design: str, rng: np.random.Generator) -> pd.DataFrame:
    """Draw rows whose hazard is constant, and proportional to ``exp(x @ TRUTH * factor)``."""
    n, factor, base, options = DESIGNS[design]
    df, draws = covariates(rng, n), rng.exponential(size=n)
    group = np.arange(n) // (int(design.split()[-1]) if "group" in options.values() else 1)
    if "cluster_col" in options:  # A shared frailty would change the marginal hazard ratios.
        df["c"] = df["c"].to_numpy()[group]
        noise = (rng.normal(size=(n, 2)) + 1.5 * rng.normal(size=(n, 2))[group]) ** 2
        draws = noise.sum(axis=1) / 6.5
    entry = rng.uniform(-0.3, 0.7, n).clip(0) * ("entry_col" in options)
    event = entry + draws / (base * np.exp(df.to_numpy() @ TRUTH * factor))
    censoring = np.minimum(entry + rng.exponential(2, n), 1.25)
    if "periods" in design:
        event, censoring = np.ceil(4 * event) / 4, np.minimum(np.ceil(4 * censoring) / 4, 1)
    df["duration"], df["event"] = np.minimum(event, censoring), event <= censoring
    chance = np.ones(n)
    if "weights_col" in options:
        chance = np.where(df["event"] if "case" in design else df["a"] < 0, 1, 0.15)
    extra = {"entry": entry, "weight": 1 / chance, "group": group}
    return df.assign(**{name: extra[name] for name in options.values()})[rng.random(n) < chance]


def holds(interval: tuple, truth: np.ndarray) -> np.ndarray:
    return (interval[1] <= truth) & (truth <= interval[2])


def covered(model: HarmonicCoxFitter, X: pd.DataFrame, rates: np.ndarray, steps: bool) -> list:
    """Return how often each kind of interval holds the truth, for rows in order of risk."""
    risks = holds(model.predict_risk_interval(X, TIMES), -np.expm1(-np.outer(rates, TIMES)))
    later = model.predict_risk_interval(X, 0.5, conditional_after=0.5)
    mean = -np.expm1(-rates) / (-4 * np.expm1(-rates / 4) if steps else rates)
    fifth = len(X) // 5
    return [
        *(part.mean() for part in (risks, risks[:fifth], risks[-fifth:])),
        holds(later, -np.expm1(-rates / 2)[:, None]).mean(),
        holds(model.predict_restricted_mean_interval(X, 1), mean).mean(),
    ]


def coverage(n_cohorts: int = 500) -> None:
    print(f"Coverage in % over {n_cohorts} cohorts, by default and then for `unweighted_`:")
    print("risk, in the lowest and highest fifth, conditional risk, restricted mean")
    X = covariates(np.random.default_rng(1), 50).assign(group=np.arange(50) % 2)
    X = X.iloc[np.argsort(X[COLUMNS] @ TRUTH)]
    warnings.simplefilter("ignore")  # about times past the follow-up of a small stratum
    for design, (_, factor, base, options) in DESIGNS.items():
        rng, results = np.random.default_rng(0), []
        rates = base * np.exp(X[COLUMNS].to_numpy() @ TRUTH * factor)
        kind, *size = design.split()
        penalty = {"ridge": 0.0, "lasso": 1.0}.get(kind)
        settings = {} if penalty is None else {"penalizer": float(size[0]), "l1_ratio": penalty}
        for _ in range(n_cohorts):
            model = HarmonicCoxFitter(**settings).fit(cohort(design, rng), **options)
            both = [covered(m, X, rates, "periods" in design) for m in (model, model.unweighted_)]
            results.append([model.gamma_ / 100, *both[0], *both[1]])
        gamma, *shares = 100 * np.mean(results, axis=0)
        print(f"  {design:30} gamma {gamma:4.1f}", *np.round(shares, 1).reshape(2, -1), flush=True)


SHAPES: dict[str, Callable[[np.ndarray], np.ndarray]] = {
    "linear": lambda x: x[:, :4] @ TRUTH,
    "curved": lambda x: np.sin(2 * x[:, 0]) + 0.4 * (x[:, 1] ** 2 - 1) + 0.5 * x[:, 2],
    "products": lambda x: 0.7 * x[:, 0] * x[:, 1] + 0.5 * x[:, 2],
    "steps": lambda x: 1.2 * (x[:, 0] > 0.5) - 1.0 * ((x[:, 1] > 0) & (x[:, 2] > 0)),
    "no effect": lambda x: 0 * x[:, 0],
}
SIZES = [(500, 8, (32, 32)), (600, 200, (32,)), (2000, 20, (64,)), (6000, 8, (32, 32))]


def net_cohort(shape: str, n: int, p: int, rng: np.random.Generator) -> tuple:
    x = rng.normal(size=(n, p))
    rates = 0.7 * np.exp(SHAPES[shape](x))
    event, censoring = rng.exponential(1 / rates), rng.exponential(2, n)
    y = pd.DataFrame({"duration": np.minimum(event, censoring), "event": event <= censoring})
    return x, y, -np.expm1(-np.outer(rates, TIMES))


def nets(seeds: range = range(10, 15)) -> None:
    print(f"Coverage in %, and mean width over mean absolute error, in {len(seeds)} cohorts each")
    for n, p, widths in SIZES:
        for shape in SHAPES:
            results = []
            for seed in seeds:
                rng = np.random.default_rng(seed)
                model = HarmonicCoxSurvivalAnalysis(widths, random_state=seed)
                model.fit(*net_cohort(shape, n, p, rng)[:2])
                x, _, truth = net_cohort(shape, 1000, p, rng)
                risk, lower, upper = interval = model.predict_risk_interval(x, TIMES)
                results.append([holds(interval, truth), upper - lower, abs(risk - truth)])
            share, width, error = np.mean(results, axis=(0, 2, 3))
            print(f"  {n} x {p}, {widths}, {shape}: {100 * share:.1f}, {width / error:.1f}")


def cost() -> None:
    print("CPU seconds with 20 columns: fit, first prediction, intervals of 1,000 rows at 3 times")
    for n, options in [
        (100_000, {}),
        (100_000, {"strata": "group"}),
        (100_000, {"cluster_col": "group"}),
        (1_000_000, {}),
    ]:
        x, y, _ = net_cohort("linear", n, 20, np.random.default_rng(0))
        df = y.join(pd.DataFrame(x)).assign(**dict.fromkeys(options.values(), y.index // 50))
        model, fit = timed(lambda df=df, options=options: HarmonicCoxFitter().fit(df, **options))
        rows = df.sample(1000, random_state=0)
        first = timed(model.predict_risk, rows[:1], 0.1)[1]
        asked = seconds(lambda m=model, rows=rows: m.predict_risk_interval(rows, TIMES / 2), 3)
        with tempfile.TemporaryDirectory() as folder:
            save(model, path := Path(folder, "model.dha"))
            size = path.stat().st_size / 1e6
        print(f"  {n:,} rows {options}: {fit:.2f}, {first:.2f}, {asked:.3f}; file {size:.1f} MB")


if __name__ == "__main__":
    run_parts(coverage, nets, cost)
