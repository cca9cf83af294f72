"""Check HarmonicCoxFitter's intervals, its convergence, and what it gains at low risk.

Run `python benchmarks/fitter_validity.py [PART ...]`. The parts are coverage, few_events,
risk_error, coarse_times, convergence, low_risk and rejections.
"""

import itertools
import warnings
from collections.abc import Iterator
from contextlib import suppress

import cohorts
import numpy as np
import pandas as pd
from lifelines import CoxPHFitter, KaplanMeierFitter
from lifelines import datasets as lifelines_data
from lifelines.exceptions import ConvergenceError
from lifelines.utils import concordance_index
from measure import run_parts
from scipy import optimize
from sksurv import datasets as sksurv_data

from pycox_dha import HarmonicCoxFitter

TRUTH = np.array([0.8, -0.5, 0.0])
DESIGNS = {
    "plain": {},
    "whole-number times": {},
    "delayed entry": {"entry_col": "entry"},
    "sampling weights": {"weights_col": "weight"},
    "strata of 50": {"strata": "group"},
    "strata of 20": {"strata": "group"},
    "matched pairs": {"strata": "group"},
    "clusters of 4": {"cluster_col": "group"},
}


def cox_cohort(design: str, rng: np.random.Generator, n: int = 1000) -> pd.DataFrame:
    """Draw `n` rows in which the hazard of each is proportional to ``exp(x @ TRUTH)``."""
    size = {"strata of 50": 50, "strata of 20": 20, "matched pairs": 2, "clusters of 4": 4}
    group = np.arange(n) // size.get(design, 1)
    df = pd.DataFrame(
        {"a": rng.normal(size=n), "b": rng.integers(0, 2, n), "c": rng.normal(size=n)}
    )
    draws, rate = rng.exponential(size=n), np.exp(df.to_numpy() @ TRUTH)
    if design == "clusters of 4":
        df["c"] = df["c"].to_numpy()[group]
        draws = np.where(rng.random(n) < 0.7, rng.exponential(size=n)[group], draws)
    elif design in size:
        rate *= rng.lognormal(size=n)[group]
    entry = rng.random(n) if design == "delayed entry" else 0
    event, censoring = entry + draws / rate, entry + rng.exponential(3, n)
    df["duration"], df["event"] = np.minimum(event, censoring), event <= censoring
    if design == "whole-number times":
        df["duration"] = np.ceil(30 * df["duration"])
    extra = {"entry": entry, "weight": rng.uniform(0.2, 3, n), "group": group}
    return df.assign(**{name: extra[name] for name in DESIGNS[design].values()})


def coverage(n_cohorts: int = 1000) -> None:
    print(f"Coverage of 95% intervals, n=1,000, {n_cohorts:,} cohorts, coefficients {TRUTH}")
    for design, options in DESIGNS.items():
        rng, covered = np.random.default_rng(0), []
        for _ in range(n_cohorts):
            model = HarmonicCoxFitter().fit(cox_cohort(design, rng), **options)
            lower, upper = model.confidence_intervals_.to_numpy().T
            covered.append((lower < TRUTH) & (upper > TRUTH))
        print(f"  {design}: {np.round(100 * np.mean(covered, axis=0), 1)}")


def true_cox(
    rng: np.random.Generator, n: int, truth: np.ndarray, n_events: int
) -> tuple[pd.DataFrame, float]:
    """Draw `n` rows, censored uniformly up to 2, and the base rate that gives about `n_events`."""
    scores = np.linalg.norm(truth) * np.random.default_rng(0).normal(size=5000)

    def surplus(log_rate: float) -> float:
        most = 2 * np.exp(log_rate + scores)
        return n * np.mean(1 + np.expm1(-most) / most) - n_events

    rate = np.exp(optimize.brentq(surplus, -20, 10, xtol=1e-3))
    x = rng.normal(size=(n, len(truth)))
    times, exits = rng.exponential(size=n) / (rate * np.exp(x @ truth)), rng.uniform(0, 2, n)
    return pd.DataFrame(x).assign(duration=np.minimum(times, exits), event=times <= exits), rate


def few_events(n_cohorts: int = 400) -> None:
    print(f"A true coefficient of 1 beside null ones, n=2,000, {n_cohorts} cohorts")
    print("  columns, events: mean, its coverage, all columns' coverage, mean gamma_, share at 10")
    for p, n_events in itertools.product((3, 8), (15, 30, 60, 100, 200, 400)):
        rng, truth, rows = np.random.default_rng(n_events), np.eye(p)[0], []
        for _ in range(n_cohorts):
            model = HarmonicCoxFitter().fit(true_cox(rng, 2000, truth, n_events)[0])
            lower, upper = model.confidence_intervals_.to_numpy().T
            covered, gamma = (lower < truth) & (truth < upper), model.gamma_
            rows.append([model.params_[0], covered[0], covered.mean(), gamma, gamma == 10])
        print(f"  {p}, {n_events}: {np.mean(rows, axis=0).round(3)}")


def risk_error(n_cohorts: int = 100) -> None:
    print(f"RMSE of risk by time 1 over plain Cox's, in fifths of true risk, {n_cohorts} cohorts")
    sizes = ((2000, 30), (2000, 120), (2000, 400), (2000, 1200))
    for spread, p, (n, n_events) in itertools.product((0.8, 1.2, 1.8, 3.2), (1, 3, 8), sizes):
        rng, squares, notes = np.random.default_rng(p), np.zeros((2, 5)), []
        truth = np.full(p, spread / np.sqrt(p))
        new = rng.normal(size=(1000, p))
        new = new[np.argsort(new @ truth)]
        for _ in range(n_cohorts):
            df, rate = true_cox(rng, n, truth, n_events)
            model, risk = HarmonicCoxFitter().fit(df), -np.expm1(-rate * np.exp(new @ truth))
            errors = [m.predict_risk(new, 1) - risk for m in (model, model.unweighted_)]
            squares += np.square(errors).reshape(2, 5, -1).mean(axis=2)
            notes.append([model.unweighted_.concordance_index_, model.gamma_])
        (c, gamma), ratios = np.mean(notes, axis=0), np.sqrt(squares[0] / squares[1])
        worst = np.sqrt(squares[0, ratios.argmax()] / n_cohorts)
        print(f"  C {c:.2f}, {p} columns, {n_events} events, gamma_ {gamma:.1f}: ", end="")
        print(f"{ratios.round(2)}, the worst with an RMSE of {worst:.1e}")


def coarse_times(n: int = 20_000) -> None:
    print(f"Five recorded times, n={n:,}: mean survival's largest gap from Kaplan-Meier, and")
    print("the mean error of each row's survival at the first time")
    for spread, rate in itertools.product((0.5, 1, 2), (0.2, 0.7, 1.5)):
        rng = np.random.default_rng(0)
        x = rng.normal(size=n)
        hazard = rate * np.exp(spread * x)
        times = np.ceil(rng.exponential(size=n) / hazard)
        df = pd.DataFrame({"x": x, "duration": times.clip(0, 5), "event": times <= 5})
        model, results = HarmonicCoxFitter().fit(df), []
        marginal = KaplanMeierFitter().fit(df["duration"], df["event"]).predict(model.timeline)
        for m in (model, model.unweighted_):
            curves = m.predict_survival_function(df)
            gap = (curves.mean(axis=1) - marginal).abs().max()
            results.append(f"{gap:.3f}, {(curves.iloc[0] - np.exp(-hazard)).abs().mean():.3f}")
        print(
            f"  coefficient {spread}, {np.mean(times == 1):.0%} die at once: "
            f"default {results[0]}; gamma=1 {results[1]}"
        )


def tuning_sets() -> Iterator[tuple[str, pd.DataFrame]]:
    """Yield each data set with dummy-coded levels and median-filled gaps."""
    raw = {name: cohorts.load(name) for name in cohorts.ALL}
    for name in ("whas500", "gbsg2", "veterans_lung_cancer", "aids", "breast_cancer"):
        raw[name] = getattr(sksurv_data, f"load_{name}")()
    outcomes = {name: (X, *(y[f] for f in y.dtype.names)) for name, (X, y) in raw.items()}
    for name, event, duration in (
        ("rossi", "arrest", "week"),
        ("lung", "status", "time"),
        ("larynx", "death", "time"),
        ("leukemia", "status", "t"),
        ("kidney_transplant", "death", "time"),
        ("regression_dataset", "E", "T"),
        ("waltons", "E", "T"),
    ):
        df = getattr(lifelines_data, f"load_{name}")()
        outcomes[name] = df, df.pop(event), df.pop(duration)
    for name, (X, events, durations) in outcomes.items():
        X = pd.get_dummies(X, drop_first=True).astype(float)
        X = X.fillna(X.median()).loc[:, X.std() > 0]
        # Some sets code one variable twice.
        X = X.loc[:, abs(np.linalg.qr((X - X.mean()) / X.std(), "r").diagonal()) > 1e-6]
        yield name, X.assign(duration=np.asarray(durations), event=np.asarray(events))


def lifelines_verdict(df: pd.DataFrame) -> str:
    with warnings.catch_warnings(record=True, action="always") as caught:
        try:
            CoxPHFitter().fit(df, "duration", "event")
        except ConvergenceError:
            return "fails"
    return "warns of no convergence" if any("Newton" in str(w.message) for w in caught) else "fits"


def moved(model: HarmonicCoxFitter, df: pd.DataFrame) -> float:
    # With its default step lifelines diverges on flchain.
    options = {"precision": 1e-12, "r_precision": 1e-14, "step_size": 0.5}
    df = df.assign(weight=model.harmonic_weights_)
    with warnings.catch_warnings(action="ignore"):
        again = CoxPHFitter().fit(
            df, "duration", "event", weights_col="weight", fit_options=options
        )
    return (again.params_ - model.params_).abs().max()


def convergence() -> None:
    print("Default settings. `moved` is the largest change in one more lifelines round.")
    for name, df in tuning_sets():
        print(f"  {name} {df.shape[0]} x {df.shape[1] - 2}: ", end="")
        try:
            with warnings.catch_warnings(record=True, action="always") as caught:
                model = HarmonicCoxFitter().fit(df)
        except ConvergenceError as error:
            print(f"plain lifelines {lifelines_verdict(df)}; refused: {str(error)[:60]}...")
            continue
        check = (
            str(caught[0].message).split(", as")[0] if caught else f"moved {moved(model, df):.0e}"
        )
        size = model.effective_sample_size_ / len(df)
        print(f"{len(model.convergence_history_)} iterations, ", end="")
        print(f"gamma_ {model.gamma_:.3g}, effective size {size:.0%}, {check}")


def two_group_cohort(n: int, rng: np.random.Generator) -> pd.DataFrame:
    """Draw a cohort whose risk follows `x1` in the high-risk 30% and `x2` in the rest."""
    z, (x1, x2) = rng.random(n) < 0.3, rng.normal(size=(2, n))
    times = rng.exponential(size=n) / (0.05 * np.exp(4 * z + np.where(z, x1, x2)))
    return pd.DataFrame(
        {"z": z, "x1": x1, "x2": x2, "duration": times.clip(0, 1), "event": times < 1}
    )


def low_risk(n_seeds: int = 10, n: int = 10_000) -> None:
    scores, squares = np.empty((2, n_seeds, 2, 2))
    for seed in range(n_seeds):
        rng = np.random.default_rng(seed)
        model, test = (
            HarmonicCoxFitter().fit(two_group_cohort(n, rng)),
            two_group_cohort(20_000, rng),
        )
        for z, rows in test.groupby("z"):
            risk = -np.expm1(-0.05 * np.exp(4 * z + rows["x1" if z else "x2"]))
            for i, m in enumerate((model.unweighted_, model)):
                ranks = -m.predict_partial_hazard(rows)
                scores[seed, int(z), i] = concordance_index(rows["duration"], ranks, rows["event"])
                squares[seed, int(z), i] = np.mean((m.predict_risk(rows, 1) - risk) ** 2)
    print(f"Held-out C and RMSE of risk without and with reweighting, n={n:,}, {n_seeds} seeds")
    for z, group in enumerate(("low", "high")):
        (before, after), errors = scores[:, z].T, np.sqrt(squares[:, z].mean(axis=0))
        change = after - before
        print(
            f"  {group} risk: C {before.mean():.3f} to {after.mean():.3f}, "
            f"change from {change.min():+.3f} to {change.max():+.3f}; "
            f"RMSE {errors[0]:.3f} to {errors[1]:.3f} ({errors[1] / errors[0]:.2f}x)"
        )


def rejections() -> None:
    """Print how often each test rejects at 5%, and how often the path finds a gain at low risk."""

    def cox(seed: int, n: int, effects: list[float], share: float, flags: bool) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        x = rng.normal(size=(n, len(effects)))
        if flags:
            x[:, ::2] = rng.random(x[:, ::2].shape) < 0.25
        times = rng.exponential(np.exp(-x @ effects))
        end = np.quantile(times, share)
        return (
            pd.DataFrame(x).add_prefix("x").assign(duration=times.clip(0, end), event=times <= end)
        )

    def two_groups(seed: int) -> pd.DataFrame:
        rng = np.random.default_rng(seed)
        z, x1, x2 = rng.random(400) < 0.3, *rng.normal(size=(2, 400))
        times = rng.exponential(1 / (0.05 * np.exp(4 * z + z * x1 + (1 - z) * x2)))
        outcome = {"duration": np.minimum(times, 1), "event": times <= 1}
        return pd.DataFrame({"z": z, "x1": x1, "x2": x2} | outcome)

    mild, strong, ten = [0.5, -0.5, 0.3, 0], [1.5, -1, 1, 0], [0.7, 0.5, -0.5, 0.3] + [0] * 6
    for name, draw in {
        "500 events": lambda seed: cox(seed, 1000, mild, 0.5, False),
        "40 events": lambda seed: cox(seed, 400, mild, 0.1, False),
        "strong, 300 events": lambda seed: cox(seed, 1000, strong, 0.3, False),
        "strong, 60 events": lambda seed: cox(seed, 600, strong, 0.1, False),
        "10 columns": lambda seed: cox(seed, 600, ten, 0.25, True),
        "other factors at low risk": two_groups,
    }.items():
        rejects, gains = [], []
        for df in map(draw, range(1000, 1300 if draw is two_groups else 2000)):
            with warnings.catch_warnings(action="ignore"), suppress(ConvergenceError):
                fitter = HarmonicCoxFitter(gamma=10).fit(df)
                *each, whole = fitter.reweighting_test(df)["p"] < 0.05
                changes = fitter.proportional_hazard_test(df)["p"].iloc[-1] < 0.05
                rejects.append([whole, np.mean(each), changes])
        for df in map(draw, range(200)):
            with warnings.catch_warnings(action="ignore"):
                path = HarmonicCoxFitter().fit(df).gamma_path(df)
            gains.append((path.loc[path["risk_group"] == "low", "lower"] > 0).any())
        print(name, np.mean(rejects, axis=0).round(3), np.mean(gains))


if __name__ == "__main__":
    run_parts(coverage, few_events, risk_error, coarse_times, convergence, low_risk, rejections)
