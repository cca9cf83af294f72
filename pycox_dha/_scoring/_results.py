"""What the tables of results share."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._scoring._cohort import Estimate, Sample
from pycox_dha._scoring._intervals import DIFFERENCE, difference

Record = dict[str, Any]


def as_table(records: Iterable[Record], n_causes: int, note: str | None = None) -> pd.DataFrame:
    """Return a tidy table, with ``model`` only for named models and ``cause`` only for several.

    A `note` on the censoring weights goes in ``attrs["censoring"]``.
    """
    rows = list(records)
    names = dict.fromkeys(name for row in rows for name in row)
    columns: dict[str, Any] = {name: [row.get(name, np.nan) for row in rows] for name in names}
    columns["time"] = np.array(columns["time"], float)
    if n_causes == 1:
        del columns["cause"]
    elif None in columns["cause"]:
        columns["cause"] = pd.array(columns["cause"], dtype="Int64")
    if columns["model"] == [None] * len(rows):
        del columns["model"]
    table = pd.DataFrame(columns)
    if note:
        table.attrs["censoring"] = note
    return table


def reference_of(models: Mapping[Hashable, object], reference: Hashable | None) -> Hashable:
    """Return the name of the model that others are compared with, by default the first."""
    return next(iter(models)) if reference is None else reference


def against(
    sample: Sample, estimate: Estimate, reference: Estimate | None, level: float
) -> dict[str, float]:
    """Return the columns of a paired difference, which are empty if there is no `reference`."""
    if reference is None:
        return dict.fromkeys(DIFFERENCE, np.nan)
    return dict(zip(DIFFERENCE, difference(sample, estimate, reference, level), strict=True))
