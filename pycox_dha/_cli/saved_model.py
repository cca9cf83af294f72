"""A saved model, with the columns that it reads."""

from argparse import Namespace
from collections.abc import Hashable
from dataclasses import fields, replace
from typing import Any

import numpy as np
import pandas as pd

import pycox_dha
from pycox_dha._cli.reading import Chunk
from pycox_dha._cli.roles import Roles
from pycox_dha._storage.files import read

Levels = dict[Hashable, list[Any] | None]  # of each column, or None for numbers


class SavedModel:
    """A model file, under the command's options.

    Attributes
    ----------
    query
        Given covariates and each row's tenure or None, returns their `Query`.
    roles
    columns
        The names in a file of the model's covariates.
    """

    def __init__(self, args: Namespace) -> None:
        kind, state, stored = read(args.model)
        self._imputes, n_causes, is_array = "fitted" in state, 1, False
        if self._imputes:  # The estimator around it would take a second to import scikit-learn.
            encoder, self.query = state["fitted"].encoder, state["fitted"].query
            self._levels: Levels = {
                name: encoder.known_levels(i) for i, name in enumerate(encoder.columns_)
            }
            n_causes, is_array = state["parameters"].get("n_causes", 1), not encoder.named_
        elif kind == "HarmonicCoxFitter":
            self.query = pycox_dha.HarmonicCoxFitter._from_file(state, None)._query
            self._levels, own = _fitter_levels(state["fit"]), state["fit"].roles.named
            stored = {"id" if role == "cluster" else role: str(c) for role, c in own.items()}
        else:
            raise TypeError(
                f"{args.model} holds a {kind}, which reads tensors and not named columns. The "
                "command takes the two estimators and HarmonicCoxFitter."
            )
        roles = Roles(**{f.name: stored[f.name] for f in fields(Roles) if f.name in stored})
        if n_causes > 1 and not roles.causes:
            roles = replace(roles, causes=[str(code + 1) for code in range(n_causes)])
        self.roles = roles.updated(args)
        self.columns: list[str] = args.columns or [*map(str, self._levels)]
        if is_array != bool(args.columns) or len(self.columns) != len(self._levels):
            raise ValueError(
                f"The model was fitted to an array. Name its {len(self._levels)} --columns."
                if is_array
                else "The model knows its columns by name. Leave out --columns."
            )

    def covariates(self, chunk: Chunk) -> pd.DataFrame:
        """Return the model's columns, each read as it was in training."""
        X = {}
        for column, (name, levels) in zip(self.columns, self._levels.items(), strict=True):
            cells = chunk[column]
            X[name] = values = cells.numbers() if levels is None else cells.levels(levels)
            if not self._imputes:
                cells.refuse(np.asarray(pd.isna(values)), ", and this model takes no gaps.")
        return pd.DataFrame(X)


def _fitter_levels(fit: Any) -> Levels:
    levels: Levels = dict.fromkeys(fit.design.columns)
    for name, dtype in (fit.design.formula.dtypes if fit.design.formula else {}).items():
        if isinstance(dtype, pd.CategoricalDtype):
            levels[name] = list(dtype.categories)
    strata = fit.roles.strata
    for i, name in enumerate(strata):
        levels[name] = [label[i] if len(strata) > 1 else label for label in fit.stratum_labels]
    return levels
