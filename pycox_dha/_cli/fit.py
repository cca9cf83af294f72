"""`pycox-dha fit`: from a file to a saved model."""

import sys
from argparse import Namespace
from dataclasses import asdict, replace

import numpy as np
import pandas as pd

from pycox_dha._cli.covariates import as_found, describe, holds_dates, is_id
from pycox_dha._cli.models import build
from pycox_dha._cli.outcomes import Cohort, outcome_columns, read_cohort
from pycox_dha._cli.reading import TableFile
from pycox_dha._cli.roles import Roles
from pycox_dha._cli.writing import check_output
from pycox_dha._data.checks import listed, warn
from pycox_dha._scoring._predictors import Predictors
from pycox_dha._storage.files import save_with_roles


def run(args: Namespace) -> None:
    """Fit the model, say how the file was read, and save it."""
    check_output(args.output, args.data)
    roles = Roles().updated(args)
    roles.check()
    roles = replace(roles, unit=roles.unit or ("days" if roles.start else None))
    file = TableFile(args.data, args, roles.columns)
    taken = file.own_names([*outcome_columns(file, roles, args), *args.drop])
    names = file.own_names(args.columns) or file.others(taken)
    if both := [name for name in names if name in taken]:
        raise ValueError(f"Column {listed(both)} is in --columns, but has a role or is dropped.")
    cohort = read_cohort(file, roles, args, names)
    X, outcome, roles = _covariates(cohort, names, file, args), cohort.outcome, cohort.roles
    model = build(args.model, sys.stderr.isatty()).set_params(random_state=args.seed)
    if len(roles.causes) > 1:
        if "n_causes" not in model.get_params():
            raise ValueError(f"--model {args.model} takes one cause, not {listed(roles.causes)}.")
        model.set_params(n_causes=len(roles.causes))
    counts = np.bincount(outcome.events, minlength=1 + len(roles.causes))[1:]
    follow_up = f"{outcome.exits.max():g} {roles.unit or ''}".strip()
    print(f"{len(X):,} rows, {counts.sum():,} events, followed for up to {follow_up}")
    if roles.causes:
        print(
            "Causes:", ", ".join(f"{c!r} {n:,}" for c, n in zip(roles.causes, counts, strict=True))
        )
    print(describe(X), flush=True)
    save_with_roles(model.fit(X, outcome, groups=cohort.groups), args.output, asdict(roles))
    print(f"The model is in {args.output}")


def _covariates(cohort: Cohort, names: list[str], file: TableFile, args: Namespace) -> pd.DataFrame:
    """Return the covariates, less dates and ids, refusing any that gives the outcome away."""
    kept, categories = file.own_names(args.keep), file.own_names(args.categories)
    dates = [name for name in names if name not in kept and holds_dates(cohort.chunk[name])]
    X = as_found(cohort.chunk, [name for name in names if name not in dates], categories)
    ids = [name for name in X if name not in kept and is_id(X[name])]
    if dates:
        warn(f"Column {listed(dates)} holds dates, and is left out.", UserWarning)
    if ids:
        warn(f"Column {listed(ids)} looks like an id, and is left out. See --keep.", UserWarning)
    X = X.drop(columns=ids)
    if X.empty:
        raise ValueError(f"{args.data} has no column left to predict from.")
    doubted = X.drop(columns=kept, errors="ignore")
    if leaks := Predictors(doubted, np.arange(len(X)), cohort.outcome, None, None).leaks():
        raise ValueError(
            f"Column {listed(leaks)} seems to give the outcome away. Leave it out with --drop, or "
            "name it in --keep if it was known at the start."
        )
    return X
