"""What the operations of `interfaces.py` share: the rows, and the form of one line."""

import io
from collections.abc import Callable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from lifelines import CoxPHFitter
from simulated import kkbox_like
from sksurv.util import Surv

from pycox_dha import DHASurvivalAnalysis, HarmonicCoxFitter

TIMES = np.array([30.0, 180.0, 365.0])
TRAINING_ROWS = 5000  # at most, for the models that are validated and explained

type Job = Callable[[], Any]


class Case(NamedTuple):
    """Our job, and a peer's if it can run. A job that changes its model is timed `once`."""

    operation: str
    ours: Job
    peer: str = ""
    theirs: Job | None = None
    once: bool = False


type Cases = Iterator[Case]


class Cohort:
    """Simulated rows in each host's form, and models that were fitted to other such rows."""

    def __init__(self, n_rows: int, n_columns: int, tied: bool, folder: Path, seed: int = 41):
        self.n_rows, self.n_columns, self.tied, self.folder = n_rows, n_columns, tied, folder
        self.X, durations, events, self.log_risk = kkbox_like(n_rows, n_columns, tied, seed)
        self.y = Surv.from_arrays(events, durations)
        self.df = self.X.assign(duration=durations, event=events)
        self.n_times = len(np.unique(durations))
        self.few = slice(min(1000, 2 * 10**7 // n_rows))  # the rows that get whole curves
        self.rng = np.random.default_rng(seed)

    @cached_property
    def training(self) -> Cohort:
        return Cohort(min(self.n_rows, TRAINING_ROWS), self.n_columns, self.tied, self.folder, 42)

    @cached_property
    def dha(self) -> DHASurvivalAnalysis:
        return DHASurvivalAnalysis(random_state=0).fit(self.training.X, self.training.y)

    @cached_property
    def cox(self) -> HarmonicCoxFitter:
        return HarmonicCoxFitter().fit(self.training.df, "duration", "event")

    @cached_property
    def lifelines_cox(self) -> CoxPHFitter:
        return CoxPHFitter().fit(self.training.df, "duration", "event")


def rendered(draw: Job) -> Job:
    """Return the job of drawing a figure and writing it as a PNG."""

    def job() -> None:
        draw()
        plt.gcf().savefig(io.BytesIO(), format="png")
        plt.close("all")

    return job
