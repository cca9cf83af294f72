"""DHASurvivalAnalysis's defaults beside the tuned peers: the command line, scores and tables."""

import argparse
import json
import warnings
from collections.abc import Callable, Collection
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sksurv.util import Surv
from tuned import PEERS, UnsuitableError

from pycox_dha import DHASurvivalAnalysis

OURS = "ours"
OUTPUT = Path(__file__).parent / "output"

Scorer = Callable[[str, Callable[[], Any]], list[dict[str, float]]]


def parse(parser: argparse.ArgumentParser, names: Collection[str]) -> argparse.Namespace:
    """Add the names of the tables and `--peers-only` to a command line, and read it."""
    parser.add_argument("names", nargs="*", help=f"all by default: {', '.join(names)}")
    parser.add_argument("--peers-only", action="store_true", help="do not fit DHASurvivalAnalysis")
    args = parser.parse_intermixed_args()
    if unknown := set(args.names) - set(names):
        parser.error(f"unknown: {', '.join(sorted(unknown))}")
    args.names = args.names or list(names)
    return args


def run(score: Scorer, args: argparse.Namespace, kept_in: str) -> pd.DataFrame:
    """Return the mean scores by table and model. `score` gives those of each fit of one model."""
    warnings.simplefilter("ignore")
    (OUTPUT / kept_in).mkdir(parents=True, exist_ok=True)
    ours = partial(DHASurvivalAnalysis, random_state=0)
    if not args.peers_only:  # imports are not counted
        x = np.random.default_rng(0).exponential(size=(400, 3))
        ours().fit(x[:, 1:], Surv.from_arrays(x[:, 0] < 2, x[:, 0]))
    fits = {}
    for name in args.names:
        if not args.peers_only:
            fits[name, OURS] = score(name, ours)
        for peer in PEERS:
            path = OUTPUT / kept_in / f"{name}-{peer.__name__}.json"
            if not path.exists():
                try:
                    path.write_text(json.dumps(score(name, peer)))
                except UnsuitableError:
                    continue
            fits[name, peer.__name__] = json.loads(path.read_text())
    return pd.DataFrame({key: pd.DataFrame(rows).mean() for key, rows in fits.items()}).T


def report(scores: pd.DataFrame, higher: Collection[str] = ()) -> None:
    """Print ours beside the best peer on each table, each model's means, and our wins.

    Lower scores are better, apart from those named in `higher`. A model has no mean if it skipped
    a table.
    """
    names, models = (scores.index.unique(level) for level in (0, 1))
    wide = {key: scores[key].unstack().loc[names, models] for key in scores}
    seconds, columns, wins = wide.pop("seconds"), {}, []
    for key, values in wide.items():
        losses = -values if key in higher else values
        winners = losses.drop(columns=OURS, errors="ignore").idxmin(axis=1)
        best = scores.loc[list(winners.items())].droplevel(1)
        if OURS in models:
            columns[key, OURS] = values[OURS]
            won = losses.idxmin(axis=1) == OURS
            wins.append(f"{key}: ours is the best on {won.sum()} of {len(names)}")
        columns[key, "best peer"], columns[key, "name"] = best[key], winners
        columns[key, "its seconds"] = best["seconds"].round(2)
    if OURS in models:
        columns["seconds", OURS] = seconds[OURS].round(2)
    means = pd.DataFrame({key: values.mean(skipna=False) for key, values in wide.items()})
    means["median seconds"] = seconds.median().round(2)
    tables = [table.round(4).to_string() for table in (pd.DataFrame(columns), means)]
    print(*tables, *wins, sep="\n\n")
