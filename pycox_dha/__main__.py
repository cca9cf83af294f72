"""Fit survival models on a data set and print their held-out scores."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import pandas as pd

import pycox_dha
from pycox_dha._data.checks import listed, select_columns, warn
from pycox_dha._data.outcome import Outcome, as_outcome, subject_codes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

EMBEDDED = "embedded"
PYCOX_SETS = (
    "support", "metabric", "gbsg", "flchain", "nwtco", "rr_nl_nhp", "sac3", "sac_admin5", "kkbox",
    "kkbox_v1",
)  # fmt: skip
MODELS = ("dha", "cox", "harmonic-dha", "harmonic-cox", "deepsurv", "harmonic-deepsurv", "forest")
_SHOWN = {"uno_c": "C-index (Uno)", "brier": "Brier score", "integrated_brier": "Integrated Brier"}


def main(argv: Sequence[str] | None = None) -> None:
    """Run the command with the arguments `argv`, by default those of the process."""
    parser = _parser()
    args = parser.parse_args(argv)
    if args.folds is not None and args.folds < 2:
        parser.error("--folds must be at least 2.")
    try:
        _run(args)
    except (OSError, TypeError, ValueError) as error:
        parser.exit(1, "\n".join([f"Error: {error}", *getattr(error, "__notes__", ()), ""]))


def _run(args: argparse.Namespace) -> None:
    X, outcome, subjects = _load(args)
    if args.output:
        args.output.mkdir(parents=True, exist_ok=True)
    name = "FLCHAIN" if args.dataset == EMBEDDED else args.dataset
    print(f"{name}: {len(X):,} rows, {X.shape[1]} covariates, {outcome.events.sum():,} events")
    # A stray id, or numbers that one typo has turned into categories, shows here.
    numbers = X.select_dtypes(["number", "bool"]).columns
    for kind, names in (("Numbers", numbers), ("Categories", X.columns.drop(numbers))):
        if len(names):
            print(f"{kind}: {listed(names, 40)}")
    report = _hold_out if args.folds is None else _cross_validate
    report(args, X, outcome, subjects)
    if args.output:
        print(f"Tables and figures are in {args.output}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m pycox_dha", description=__doc__)
    parser.add_argument(
        "--dataset",
        default=EMBEDDED,
        help=f"'{EMBEDDED}' (the default: scikit-survival's FLCHAIN, with no download), one of "
        f"pycox's sets ({', '.join(PYCOX_SETS)}), or the path of a CSV file",
    )
    parser.add_argument(
        "--models",
        nargs="+",
        choices=MODELS,
        default=["dha", "cox"],
        metavar="MODEL",
        help=f"any of {', '.join(MODELS)} (default: dha cox)",
    )
    parser.add_argument("--output", type=Path, help="a folder to write tables and figures to")
    parser.add_argument(
        "--folds",
        type=int,
        help="cross-validate, testing each model against the first (default: hold out a fifth)",
    )
    parser.add_argument("--seed", type=int, default=0, help="seeds the splits and the models")
    columns = parser.add_argument_group("columns of a CSV file; all others are covariates")
    columns.add_argument("--duration", default="duration", help="default: duration")
    columns.add_argument("--event", default="event", help="1 or 0 for censored; default: event")
    columns.add_argument("--id", help="the subject, whose rows are never split")
    notation = parser.add_argument_group("notation of a CSV file, which is read as UTF-8")
    notation.add_argument("--separator", default=",", help="such as ';' or '\\t'; default: ','")
    notation.add_argument("--decimal", default=".", help="the decimal mark; default: '.'")
    notation.add_argument("--thousands", help="the mark between thousands; default: none")
    return parser


def _load(args: argparse.Namespace) -> tuple[pd.DataFrame, Outcome, np.ndarray | None]:
    """Return the covariates, the outcome and the subject of each row."""
    if args.dataset == EMBEDDED:
        from sksurv.datasets import load_flchain

        X, y = load_flchain()
        # `chapter` is the cause of death, so it is known only for those who died.
        return X.drop(columns="chapter"), as_outcome(y), None
    if args.dataset in PYCOX_SETS:
        loader = getattr(pycox_dha.datasets, args.dataset)
        # KKBOX's censoring time is the duration itself for everyone who stayed.
        rows = loader.read_df().drop(columns="censor_duration", errors="ignore")
        duration = getattr(loader, "col_duration", "duration")
        event, subject = getattr(loader, "col_event", "event"), "msno" if "msno" in rows else None
    elif Path(args.dataset).is_file():
        rows, duration, event, subject = _read_file(args), args.duration, args.event, args.id
    else:
        raise ValueError(
            f"{args.dataset!r} is neither a file nor one of {', '.join([EMBEDDED, *PYCOX_SETS])}."
        )
    roles = [duration, event] if subject is None else [duration, event, subject]
    select_columns(rows, roles)
    outcome = as_outcome(
        (rows[duration], rows[event]), names={"durations": duration, "events": event}
    )
    subjects = None if subject is None else subject_codes(rows[subject], outcome)
    return rows.drop(columns=roles), outcome, subjects


def _read_file(args: argparse.Namespace) -> pd.DataFrame:
    """Read a CSV file, without the padding and the empty lines that spreadsheets leave."""
    separator = args.separator.replace("\\t", "\t")
    read = partial(pd.read_csv, args.dataset, sep=separator, skipinitialspace=True)
    # As a header, pandas would rename a repeated name, and shift the columns under a short one.
    header = read(header=None, nrows=2, dtype=str, na_filter=False).iloc[0].str.strip()
    if len(header) == 1:
        raise ValueError(
            f"The first line, {header[0]!r}, is one column. It must name the columns, and "
            "--separator the mark between them."
        )
    rows = read(decimal=args.decimal, thousands=args.thousands, low_memory=False)
    if unnamed := list(np.flatnonzero(header.eq("").to_numpy() & rows.notna().any()) + 1):
        raise ValueError(
            f"Column {listed(unnamed)} has values but no name in the first line. Delete it if it "
            "numbers the rows, and delete any title above the column names."
        )
    rows = rows.set_axis(list(header), axis=1).drop(columns="", errors="ignore").dropna(how="all")
    select_columns(rows, [args.duration, args.event])
    if rows.empty:
        raise ValueError(f"{args.dataset} has column names but no rows.")
    if "entry" in rows and "entry" not in (args.duration, args.event, args.id):
        raise ValueError(
            "Column 'entry' would be read as a covariate. For delayed entry use "
            "DHASurvivalAnalysis or HarmonicCoxFitter. If it is a covariate, rename it."
        )
    for name, column in rows.items():
        if pd.api.types.infer_dtype(column) == "string":
            rows[name] = column.str.strip().str.normalize("NFC")
            _check_text(rows[name], is_outcome=name in (args.duration, args.event))
    return rows


def _check_text(column: pd.Series, is_outcome: bool) -> None:
    levels = column.dropna().drop_duplicates()
    if is_outcome:
        raise ValueError(
            f"Column {column.name!r} must hold numbers, but holds "
            f"{listed(levels[pd.to_numeric(levels, errors='coerce').isna()], 3)}. Correct them, "
            "or give the file's --decimal and --thousands marks."
        )
    alike = levels[levels.str.casefold().duplicated(keep=False)]
    if len(alike):
        warn(f"Column {column.name!r} has {listed(alike)} as different values.", UserWarning)


def _build(name: str, verbose: bool) -> object:
    """Return the unfitted model called `name`."""
    if name == "forest":
        from sksurv.ensemble import RandomSurvivalForest

        return RandomSurvivalForest(min_samples_split=50, min_samples_leaf=20)
    gamma: Literal["auto", 1] = "auto" if name.startswith("harmonic") else 1
    if name.endswith("dha"):
        return pycox_dha.DHASurvivalAnalysis(gamma=gamma, verbose=verbose)
    cox = partial(pycox_dha.HarmonicCoxSurvivalAnalysis, gamma=gamma)
    # The penalty is just enough to solve collinear columns.
    return cox(hidden_layers=(32, 32)) if name.endswith("deepsurv") else cox(penalizer=1e-4)


def _hold_out(
    args: argparse.Namespace, X: pd.DataFrame, outcome: Outcome, subjects: np.ndarray | None
) -> None:
    from pycox_dha._scoring._fitting import fit_model
    from pycox_dha._scoring._folds import make_splits
    from pycox_dha.evaluation import calibration, score

    train, test = make_splits(X, outcome, subjects, 5, 1, args.seed)[0]
    groups, test_groups = (None, None) if subjects is None else (subjects[train], subjects[test])
    X_test, y_test, y_train = X.iloc[test], outcome.take(test), outcome.take(train)
    options: dict[str, Any] = {"y_train": y_train, "groups": test_groups, "metrics": list(_SHOWN)}
    models = {}
    for name in dict.fromkeys(args.models):
        print(f"Fitting {name} on {len(train):,} rows", flush=True)
        models[name] = fit_model(_build(name, True), X.iloc[train], y_train, groups, args.seed)
    table = score(models, X_test, y_test, **options)
    print(f"\nScores on {len(test):,} held-out rows, with 95% intervals")
    _print_scores(table, "{value:.4f} ({lower:.4f} to {upper:.4f})")
    if not args.output:
        return
    from pycox_dha import plotting

    calibrations = calibration(models, X_test, y_test, groups=test_groups)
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
    args: argparse.Namespace, X: pd.DataFrame, outcome: Outcome, subjects: np.ndarray | None
) -> None:
    from pycox_dha.evaluation import compare, compare_risk_groups, summarize

    models = {name: _build(name, False) for name in args.models}
    options = {"groups": subjects, "cv": args.folds, "n_repeats": 1, "random_state": args.seed}
    scores = compare(models, X, outcome, **options)
    summary = summarize(scores)
    tests = ["" if np.isnan(p) else f", p={p:.3f}" for p in summary["p_value"]]
    print(f"\nMean (SD) of {args.folds} folds, with corrected t-tests against {args.models[0]}")
    _print_scores(summary.assign(test=tests), "{mean:.4f} ({std:.4f}){test}")
    if not args.output:
        return
    from pycox_dha import plotting

    by_risk = compare_risk_groups(models, X, outcome, **options)
    scores.to_csv(args.output / "folds.csv", index=False)
    summary.to_csv(args.output / "summary.csv", index=False)
    summarize(by_risk).to_csv(args.output / "risk-groups.csv", index=False)
    _save(plotting.plot_risk_groups(by_risk), args.output / "risk-groups.png")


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


def _save(ax: "Axes", path: Path) -> None:
    import matplotlib.pyplot as plt

    plt.sca(ax)
    plt.savefig(path, dpi=150)
    plt.close()


if __name__ == "__main__":
    main()
