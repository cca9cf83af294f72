"""Rebuild the tables and studies of the Deep Hazard Analysis paper.

    python benchmarks/dha_paper.py [tables] [density] [bins] [samples] [--output FOLDER]

The paper is Ketenci, Bhave, Elhadad and Perotte, "Maximum Likelihood Estimation of Flexible
Survival Densities with Importance Sampling". It tuned every baseline and trained nets of width
400. Nothing is tuned here, DHA has this package's default nets, and the folds are not the paper's.
Its fourth table is on a private cohort. Times are processor times.
"""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import cohorts
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import peers
from scipy.stats import norm

from pycox_dha import DHA
from pycox_dha.evaluation import compare, score, summarize
from pycox_dha.nets import ConcatNet, TwoTowerNet

METRICS = {"uno_c": "C", "brier": "Brier", "auc": "AUC"}
COLUMNS = [f"{label} {quantile}%" for quantile in (25, 50, 75) for label in METRICS.values()]
A2 = "DHA A2"
RECIPES: dict[str, dict[str, Any]] = {
    "default": {},
    "paper's": {"time_scale": "linear", "sampler": "uniform", "average_weights": False},
}
BINS = [2, 5, 10, 20, 50, 100, 300]
TRAINING_SAMPLES = [1, 3, 16, 64, 512]
PREDICTION_SAMPLES = [4, 16, 64, 256, 512]
DENSITY_TARGET = 0.12

# Quoted from the paper's Tables 1 to 3, in the order of COLUMNS. DHA's rows are at 512 samples.
QUOTED = {
    "support": {
        "Cox": [0.553, 0.262, 0.558, 0.567, 0.222, 0.587, 0.590, 0.351, 0.649],
        "DeepSurv": [0.603, 0.143, 0.607, 0.598, 0.217, 0.618, 0.610, 0.231, 0.661],
        "Forest": [0.657, 0.140, 0.664, 0.621, 0.215, 0.638, 0.613, 0.232, 0.666],
        "DeepHit": [0.631, 0.153, 0.638, 0.608, 0.243, 0.628, 0.607, 0.236, 0.659],
        "Cox-Time": [0.640, 0.140, 0.647, 0.620, 0.213, 0.640, 0.615, 0.231, 0.663],
        "DSM": [0.645, 0.140, 0.650, 0.621, 0.214, 0.637, 0.615, 0.245, 0.657],
        "DCM": [0.649, 0.140, 0.656, 0.616, 0.216, 0.633, 0.602, 0.236, 0.650],
        "DHA A1": [0.652, 0.139, 0.661, 0.624, 0.213, 0.641, 0.615, 0.235, 0.647],
        "DHA A2": [0.660, 0.139, 0.667, 0.629, 0.212, 0.647, 0.615, 0.234, 0.654],
    },
    "metabric": {
        "Cox": [0.629, 0.244, 0.640, 0.627, 0.196, 0.649, 0.633, 0.334, 0.684],
        "DeepSurv": [0.640, 0.122, 0.653, 0.636, 0.197, 0.657, 0.635, 0.227, 0.677],
        "Forest": [0.702, 0.117, 0.718, 0.669, 0.192, 0.689, 0.639, 0.227, 0.675],
        "DeepHit": [0.703, 0.116, 0.719, 0.653, 0.194, 0.674, 0.616, 0.230, 0.665],
        "Cox-Time": [0.703, 0.117, 0.720, 0.665, 0.191, 0.688, 0.638, 0.226, 0.681],
        "DSM": [0.701, 0.118, 0.715, 0.667, 0.209, 0.685, 0.641, 0.261, 0.672],
        "DCM": [0.698, 0.122, 0.714, 0.663, 0.200, 0.682, 0.637, 0.232, 0.673],
        "DHA A1": [0.706, 0.117, 0.721, 0.668, 0.193, 0.688, 0.643, 0.227, 0.684],
        "DHA A2": [0.710, 0.116, 0.725, 0.676, 0.190, 0.696, 0.643, 0.224, 0.684],
    },
    "flchain": {
        "Cox": [0.789, 0.103, 0.800, 0.793, 0.098, 0.816, 0.791, 0.168, 0.826],
        "DeepSurv": [0.786, 0.060, 0.797, 0.790, 0.100, 0.813, 0.788, 0.126, 0.823],
        "Forest": [0.801, 0.058, 0.813, 0.796, 0.098, 0.819, 0.792, 0.124, 0.827],
        "DeepHit": [0.792, 0.061, 0.803, 0.794, 0.101, 0.817, 0.790, 0.127, 0.825],
        "Cox-Time": [0.795, 0.066, 0.807, 0.796, 0.120, 0.819, 0.792, 0.165, 0.827],
        "DSM": [0.791, 0.061, 0.803, 0.793, 0.111, 0.815, 0.790, 0.147, 0.825],
        "DCM": [0.793, 0.059, 0.805, 0.785, 0.101, 0.806, 0.780, 0.128, 0.813],
        "DHA A1": [0.793, 0.063, 0.803, 0.793, 0.109, 0.814, 0.789, 0.143, 0.822],
        "DHA A2": [0.800, 0.061, 0.812, 0.795, 0.105, 0.817, 0.789, 0.139, 0.822],
    },
}


class Hazard(peers.Peer):
    """`DHA` on the same matrix as the other packages' models."""

    def __init__(self, net: type = TwoTowerNet, options: dict[str, Any] | None = None) -> None:
        self.net, self.options = net, options

    def fit_matrix(self, x: np.ndarray, y: np.ndarray) -> None:
        self.model_ = DHA(self.net(x.shape[1]), random_state=0, **(self.options or {}))
        self.model_.fit(x, (y["time"], y["event"]), verbose=False)

    def survival(self, x: np.ndarray, times: np.ndarray) -> np.ndarray:
        return self.model_.predict_surv(x, times)


def markdown(title: str, rows: list[dict[str, Any]], note: str) -> str:
    """Lay out rows that share their keys as a titled table."""
    lines = [list(rows[0]), ["---"] * len(rows[0]), *(row.values() for row in rows)]
    table = "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)
    return f"## {title}\n\n{table}\n\n{note}\n"


def cross_validate(models: dict[Any, Any], cohort: str, n_repeats: int) -> pd.DataFrame:
    """Score the models on five shared folds, at the quartiles of the event times."""
    X, y = cohorts.load(cohort)
    return compare(
        models,
        X,
        y,
        times=cohorts.horizons(y),
        metrics=list(METRICS),
        censoring="km",
        n_repeats=n_repeats,
    )


def over_horizons(scores: pd.DataFrame, reference: Any) -> pd.DataFrame:
    """Average each fold over the horizons and summarize, indexed by model and metric."""
    folds = scores.groupby(["model", "fold", "metric"], sort=False, as_index=False)
    means = folds[["value", "n_train", "n_test"]].mean()
    return summarize(means, reference).set_index(["model", "metric"])


def tested_cells(summary: pd.DataFrame) -> dict[str, str]:
    """Format one model's part of `over_horizons`, with p-values against the reference."""
    cells = {}
    for metric, label in METRICS.items():
        mean, p = summary.loc[metric, ["mean", "p_value"]]
        test = "" if np.isnan(p) else " (p < 0.001)" if p < 0.001 else f" (p = {p:.3f})"
        cells[label] = f"{mean:.4f}{test}"
    return cells | {"Seconds a fold": f"{summary.loc['cpu_seconds', 'mean']:.1f}"}


def paper_table(scores: pd.DataFrame, quoted: dict[str, list[float]]) -> list[dict[str, str]]:
    """Return a measured and a quoted row for each model, with the level-best scores in bold."""
    measured: dict[str, dict[str, str]] = {name: {} for name in scores["model"].unique()}
    cells = [(t, metric) for t in sorted(scores["time"].dropna().unique()) for metric in METRICS]
    for column, (horizon, metric) in zip(COLUMNS, cells, strict=True):
        folds = scores[(scores["metric"] == metric) & (scores["time"] == horizon)]
        means = folds.groupby("model")["value"].mean()
        best = means.idxmin() if metric == "brier" else means.idxmax()
        for row in summarize(folds, best).itertuples():
            mark = "" if row.p_value < 0.05 else "**"
            measured[row.model][column] = f"{mark}{row.mean:.3f}{mark}"
    rows = []
    for name, values in quoted.items():
        if name in measured:
            rows.append({"Model": name, "Source": "run here", **measured[name]})
        figures = {column: f"{value:.3f}" for column, value in zip(COLUMNS, values, strict=True)}
        rows.append({"Model": name, "Source": "quoted", **figures})
    return rows


def tables(output: Path) -> Iterator[str]:
    """Tables 1 to 3."""
    models = {
        "Cox": peers.Cox(),
        "DeepSurv": peers.DeepSurv(),
        "Forest": peers.Forest(),
        "DeepHit": peers.DeepHit(),
        "Cox-Time": peers.CoxTime(),
        "DHA A1": Hazard(ConcatNet),
        A2: Hazard(TwoTowerNet),
    }
    for number, (cohort, quoted) in enumerate(QUOTED.items(), 1):
        scores = cross_validate(models, cohort, n_repeats=2)
        scores.to_csv(output / f"dha-{cohort}-folds.csv", index=False)
        yield markdown(
            f"Table {number}: {cohort.upper()}",
            paper_table(scores, quoted),
            "Means of 2x5 folds at the quartiles of the event times. Bold marks the best score run "
            "here, and those that the corrected t-test cannot tell from it at 5%. Quoted rows are "
            "the paper's, on its own folds; DSM and DCM were not run.",
        )
        summary, rows = over_horizons(scores, A2), []
        for name in models:
            c, brier, auc = np.reshape(quoted[name], (3, len(METRICS))).mean(axis=0)
            paper = {"Quoted C / Brier / AUC": f"{c:.3f} / {brier:.4f} / {auc:.3f}"}
            rows.append({"Model": name, **tested_cells(summary.loc[name]), **paper})
        yield markdown(
            f"{cohort.upper()}, averaged over the three horizons",
            rows,
            f"P-values are from the corrected t-test against {A2}.",
        )


def density(output: Path) -> Iterator[str]:
    """Figure 1: a density with three modes, from four samples of 5,000 rows."""
    modes, n_rows, rows = np.array([10, 20, 30]), 5000, []
    times = np.linspace(0, 40, 4001)
    truth = norm.pdf(times[:, None], modes).mean(axis=1)
    figure, axes = plt.subplots(2, 2, figsize=(9, 5), sharex=True, sharey=True, layout="tight")
    for seed, ax in enumerate(axes.flat):
        rng = np.random.default_rng(seed)
        x = rng.normal(0, 0.1, (n_rows, 1))
        durations = rng.normal(rng.choice(modes, n_rows) + x[:, 0])
        model = DHA(TwoTowerNet(1), random_state=seed)
        model.fit(x, (durations, np.ones(n_rows)), verbose=False)
        seen = times <= durations.max()
        estimate = model.predict_density([[0]], times[seen])[0]
        # Past the last event, both densities' whole remaining mass counts as error.
        beyond = model.predict_surv([[0]], times[seen][-1]).item()
        beyond += np.trapezoid(truth[~seen], times[~seen])
        distance = np.trapezoid(np.abs(estimate - truth[seen]), times[seen]) + beyond
        met = "yes" if distance <= DENSITY_TARGET else "no"
        rows.append({"Seed": seed, "L1 distance": f"{distance:.3f}", "Target met": met})
        ax.fill_between(times, truth, color="0.85", label="Truth")
        ax.plot(times[seen], estimate, label="DHA")
        ax.set(title=f"Seed {seed}: L1 distance {distance:.3f}", xlabel="Time", ylabel="Density")
        ax.label_outer()
    axes[0, 0].legend(loc="upper left")
    figure.savefig(output / "dha-density.png")
    yield markdown(
        "The three-mode density",
        rows,
        f"Distance from the true density at x = 0. The target is at most {DENSITY_TARGET}. The "
        "seed draws both the rows and the fit.",
    )


def bins(output: Path) -> Iterator[str]:
    """Figure 2: DeepHit on SUPPORT against its number of bins, beside DHA, which has none."""
    deephits = {f"DeepHit, {count} bins": peers.DeepHit(count) for count in BINS}
    models = {A2: Hazard(), **deephits}
    summary = over_horizons(cross_validate(models, "support", n_repeats=1), A2)
    figure, axes = plt.subplots(1, 2, figsize=(9, 3.5), layout="tight")
    for metric, ax in zip(["uno_c", "brier"], axes, strict=True):
        scores = summary.xs(metric, level="metric")
        ax.errorbar(BINS, *scores.loc[list(deephits), ["mean", "std"]].T.values, label="DeepHit")
        ax.axhline(scores.loc[A2, "mean"], color="C1", label=A2)
        ax.set(xscale="log", xlabel="Bins", ylabel=f"{METRICS[metric]} on SUPPORT")
        ax.set_xticks(BINS, map(str, BINS))
    axes[1].legend()
    figure.savefig(output / "dha-bins.png")
    yield markdown(
        "DeepHit's sensitivity to bins, on SUPPORT",
        [{"Model": name, **tested_cells(summary.loc[name])} for name in models],
        f"Means of five folds and three horizons, tested against {A2}. Bins are quantiles, "
        "counted by their edges as in pycox, so 2 is a single interval.",
    )


def training_samples() -> str:
    """Tabulate accuracy against the number of times drawn for each row in training."""
    models = {
        f"{recipe}, {count}": Hazard(options={**options, "n_time_samples": count})
        for recipe, options in RECIPES.items()
        for count in TRAINING_SAMPLES
    }
    summary = over_horizons(cross_validate(models, "metabric", n_repeats=1), "default, 3")
    return markdown(
        "Samples in training, on METABRIC",
        [{"Model, samples": name, **tested_cells(summary.loc[name])} for name in models],
        "Means of five folds and three horizons, tested against the default of 3 samples. The "
        "paper's model has plain time, uniform samples and no averaging of weights. Both use the "
        "default A2 net and predict by quadrature.",
    )


def timed(
    predict: Callable[..., np.ndarray], *args: Any, **options: Any
) -> tuple[np.ndarray, float]:
    """Return a prediction, and the best of three timings in milliseconds."""
    seconds = []
    for _ in range(3):
        started = time.process_time()
        survival = predict(*args, **options)
        seconds.append(time.process_time() - started)
    return survival, 1000 * min(seconds)


def prediction_samples(output: Path) -> str:
    """Tabulate the error and cost of sampled predictions, beside those of quadrature."""
    X, y = cohorts.load("metabric")
    (train, test), times, rows = cohorts.folds(X)[0], cohorts.horizons(y), []
    figure, ax = plt.subplots(figsize=(9, 4), layout="tight")
    for recipe, options in RECIPES.items():
        fitted = Hazard(options=options).fit(X.iloc[train], y[train])
        x, points = fitted.matrix(X.iloc[test]), {}
        exact = fitted.survival(x, times)
        for count in [None, *PREDICTION_SAMPLES]:
            survival, cost = timed(fitted.model_.predict_surv, x, times, n_time_samples=count)
            scores = score(survival, None, y[test], y_train=y[train], times=times, censoring="km")
            means = scores.groupby("metric")["value"].mean()
            points[count] = cost, np.abs(survival - exact).mean()
            rows.append(
                {"Model": recipe, "Samples": count or "quadrature"}
                | {label: f"{means[metric]:.4f}" for metric, label in METRICS.items()}
                | {"Gap": f"{points[count][1]:.1e}" if count else ""}
                | {"Milliseconds": f"{cost:.1f}"}
            )
        quadrature, _ = points.pop(None)
        (line,) = ax.loglog(*zip(*points.values(), strict=True), "o-", label=f"{recipe}, sampled")
        ax.axvline(quadrature, color=line.get_color(), ls=":", label=f"{recipe}, quadrature")
        for count, point in points.items():
            ax.annotate(str(count), point, (4, 4), textcoords="offset points")
    ax.set(xlabel="Milliseconds", ylabel="Mean gap from quadrature", title="Samples in prediction")
    ax.margins(0.1)
    ax.legend(loc="upper left", bbox_to_anchor=(1, 1))
    figure.savefig(output / "dha-samples.png")
    cox_time = peers.CoxTime().fit(X.iloc[train], y[train])
    _, cox_time_cost = timed(cox_time.survival, cox_time.matrix(X.iloc[test]), times)
    return markdown(
        "Samples in prediction, on METABRIC",
        rows,
        f"One fold's {len(test)} test rows at three horizons, from models trained with 3 samples. "
        "The gap is the mean absolute difference in survival from quadrature. Sampling draws "
        "afresh for each horizon, so its cost grows with their number. Cox-Time, which must "
        f"evaluate its net at every training event time, takes {cox_time_cost:.0f} ms.",
    )


def samples(output: Path) -> Iterator[str]:
    """Figures 4 and 5: accuracy and time against the number of samples."""
    yield training_samples()
    yield prediction_samples(output)


def main() -> None:
    parts = {part.__name__: part for part in (tables, density, bins, samples)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(parts)} (default: all)")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "output")
    args = parser.parse_args()
    if unknown := [name for name in args.parts if name not in parts]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(parts)}")
    args.output.mkdir(parents=True, exist_ok=True)
    # pycox's Cox-Time raises this in torchtuples on every fit.
    warnings.filterwarnings("ignore", "Using a non-tuple sequence", module="torchtuples")
    for name in args.parts or parts:
        started = time.process_time()
        with (args.output / f"dha-{name}.md").open("w") as file:
            for table in parts[name](args.output):
                print(table, flush=True)
                print(table, file=file)
        print(f"The part `{name}` took {time.process_time() - started:.0f} s.\n", flush=True)


if __name__ == "__main__":
    main()
