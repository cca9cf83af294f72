"""Fit survival models on a data set and print their held-out scores."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from pycox_dha import plotting
from pycox_dha._cli.arguments import EMBEDDED
from pycox_dha._cli.covariates import describe
from pycox_dha._cli.dataset import load_dataset
from pycox_dha._cli.models import build
from pycox_dha._data.outcome import Outcome
from pycox_dha._scoring._fitting import fit_model
from pycox_dha._scoring._folds import Split, make_splits
from pycox_dha._scoring._plan import make_plan, round_times
from pycox_dha.evaluation import calibration, compare, compare_risk_groups, score, summarize

_SHOWN = {"uno_c": "C-index (Uno)", "brier": "Brier score", "integrated_brier": "Integrated Brier"}


def run(args: Namespace) -> None:
    """Score the models on a held-out fifth, or by cross-validation."""
    X, outcome, subjects = load_dataset(args)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    name = "FLCHAIN" if args.dataset == EMBEDDED else args.dataset
    print(f"{name}: {len(X):,} rows, {X.shape[1]} covariates, {outcome.events.sum():,} events")
    print(describe(X))
    report = _hold_out if args.folds is None else _cross_validate
    report(args, X, outcome, subjects)
    if args.output:
        print(f"Tables and figures are in {args.output}")


def _hold_out(
    args: Namespace, X: pd.DataFrame, outcome: Outcome, subjects: np.ndarray | None
) -> None:
    train, test = split = make_splits(X, outcome, subjects, 5, 1, args.seed)[0]
    times = _horizons(outcome, [split])
    groups, test_groups = (None, None) if subjects is None else (subjects[train], subjects[test])
    X_test, y_test, y_train = X.iloc[test], outcome.take(test), outcome.take(train)
    options: dict[str, Any] = {"y_train": y_train, "groups": test_groups, "metrics": list(_SHOWN)}
    models = {}
    for name in dict.fromkeys(args.models):
        print(f"Fitting {name} on {len(train):,} rows", flush=True)
        models[name] = fit_model(build(name, True), X.iloc[train], y_train, groups, args.seed)
    table = score(models, X_test, y_test, times=times, **options)
    print(f"\nScores on {len(test):,} held-out rows, with 95% intervals")
    _print_scores(table, "{value:.4f} ({lower:.4f} to {upper:.4f})")
    if not args.output:
        return
    calibrations = calibration(
        models, X_test, y_test, times=times[len(times) // 2], groups=test_groups
    )
    table.to_csv(args.output / "scores.csv", index=False)
    calibrations.to_csv(args.output / "calibration.csv", index=False)
    _save(plotting.plot_calibration(calibrations), args.output / "calibration.png")
    shown = test[len(test) // 10 :: max(len(test) // 5, 1)][:5]
    few, labels = X.iloc[shown], [f"Row {position}" for position in shown]
    for name, model in models.items():
        _save(
            plotting.plot_survival(model, few, labels=labels), args.output / f"{name}-survival.png"
        )
        if name.endswith("dha"):
            _save(
                plotting.plot_hazard(model, few, labels=labels), args.output / f"{name}-hazard.png"
            )


def _cross_validate(
    args: Namespace, X: pd.DataFrame, outcome: Outcome, subjects: np.ndarray | None
) -> None:
    models = {name: build(name, False) for name in args.models}
    splits = make_splits(X, outcome, subjects, args.folds, 1, args.seed)
    options: dict[str, Any] = {"groups": subjects, "cv": splits, "random_state": args.seed}
    options["times"] = _horizons(outcome, splits)
    scores = compare(models, X, outcome, **options)
    summary = summarize(scores)
    tests = ["" if np.isnan(p) else f", p={p:.3f}" for p in summary["p_value"]]
    print(f"\nMean (SD) of {args.folds} folds, with corrected t-tests against {args.models[0]}")
    _print_scores(summary.assign(test=tests), "{mean:.4f} ({std:.4f}){test}")
    if not args.output:
        return
    by_risk = compare_risk_groups(models, X, outcome, **options)
    scores.to_csv(args.output / "folds.csv", index=False)
    summary.to_csv(args.output / "summary.csv", index=False)
    summarize(by_risk).to_csv(args.output / "risk-groups.csv", index=False)
    _save(plotting.plot_risk_groups(by_risk), args.output / "risk-groups.png")


def _horizons(outcome: Outcome, splits: list[Split]) -> np.ndarray:
    """Return the default horizons, which every part of the `splits` reaches, rounded down."""
    parts = [outcome.take(rows) for split in splits for rows in split]
    return round_times(make_plan(outcome, parts, "brier", None, None, 1, None).times)


def _print_scores(table: pd.DataFrame, cell: str) -> None:
    """Print a line for each metric and horizon, and a column of `cell` for each model."""
    lines: dict[str, dict[str, str]] = {}
    for row in table[table["metric"].isin(_SHOWN)].to_dict("records"):
        word = "to" if row["metric"] == "integrated_brier" else "at"
        label = f"{_SHOWN[row['metric']]} {word} {row['time']:g}"
        lines.setdefault(label, {})[row["model"]] = cell.format_map(row)
    print(pd.DataFrame.from_dict(lines, orient="index").to_string())
    if table["excluded"].any():
        print("Rows that could never be followed to a horizon are left out of its scores.")
    print("A higher C-index and a lower Brier score are better.")


def _save(ax: Axes, path: Path) -> None:
    plt.sca(ax)
    plt.savefig(path, dpi=150)
    plt.close()
