"""Unfitted models, by the names that `--model` and `--models` take."""

from functools import partial
from typing import Any, Literal

import pycox_dha


def build(name: str, verbose: bool) -> Any:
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
