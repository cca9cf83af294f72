"""The rows that `--dataset` names: FLCHAIN, one of pycox's sets, or a file."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd

from pycox_dha._cli.arguments import EMBEDDED, PYCOX_SETS
from pycox_dha._cli.covariates import as_found
from pycox_dha._cli.reading import TableFile
from pycox_dha._data.checks import require_columns
from pycox_dha._data.outcome import Outcome, as_outcome, subject_codes


def load_dataset(args: Namespace) -> tuple[pd.DataFrame, Outcome, np.ndarray | None]:
    """Return the covariates, the outcome and the subject of each row."""
    if args.dataset == EMBEDDED:
        from sksurv.datasets import load_flchain

        X, y = load_flchain()
        # `chapter` is the cause of death, so it is known only for those who died.
        return X.drop(columns="chapter"), as_outcome(y), None
    if args.dataset in PYCOX_SETS:
        from pycox_dha import datasets  # It imports torch, which a Cox model does not need.

        loader = getattr(datasets, args.dataset)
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
    require_columns(rows, roles)
    outcome = as_outcome(
        (rows[duration], rows[event]), names={"durations": duration, "events": event}
    )
    subjects = None if subject is None else subject_codes(rows[subject], outcome)
    return rows.drop(columns=roles), outcome, subjects


def _read_file(args: Namespace) -> pd.DataFrame:
    outcome, ids = [args.duration, args.event], [args.id] if args.id else []
    file = TableFile(Path(args.dataset), args, [*outcome, *ids])
    names = file.others([*outcome, *ids])
    if "entry" in names:
        raise ValueError(
            "Column 'entry' would be read as a covariate. For delayed entry use `pycox-dha fit "
            "--entry`. If it is a covariate, rename it."
        )
    chunk = file.read([*outcome, *ids, *names])
    rows = as_found(chunk, names, file.own_names(args.categories))
    return rows.assign(
        **{name: chunk[name].numbers() for name in outcome},
        **{name: chunk[name].levels() for name in ids},
    )
