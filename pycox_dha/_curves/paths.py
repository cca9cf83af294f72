"""Covariate paths: start-stop rows joined into one curve a subject."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_vector, listed
from pycox_dha._data.outcome import group_codes


class Paths:
    """Rows whose covariates hold from their `entry` until the subject's next row begins.

    Attributes
    ----------
    subjects : Index
        The subjects, in order of first appearance.
    start, stop : shape (n,)
        When each row holds. `stop` is infinite for a subject's last row.
    """

    def __init__(self, entry: ArrayLike | None, groups: ArrayLike | None) -> None:
        if entry is None:
            raise ValueError("groups= needs entry=, the time from which each row holds.")
        self.start = as_vector(entry, "entry")
        if groups is None:
            raise ValueError(
                "entry= makes the rows a path, and needs groups=, the subject of each. For people "
                "who each enter late, give their entries as conditional_after=."
            )
        codes, ids = group_codes(groups, len(self.start))
        self.subjects = pd.Index(ids, name=getattr(groups, "name", None))
        self._order = np.lexsort((self.start, codes))
        self._codes = codes[self._order]
        continues = self._codes[1:] == self._codes[:-1]
        self.stop = np.full_like(self.start, np.inf)
        self.stop[self._order[:-1][continues]] = self.start[self._order[1:][continues]]
        if (repeated := np.flatnonzero(self.stop == self.start)).size:
            raise ValueError(
                f"Subject {listed(self.subjects[codes[repeated[:1]]])} has overlapping rows: two "
                f"begin at {self.start[repeated[0]]:g}. Give each row of a path its own entry."
            )

    def total(self, values: np.ndarray) -> np.ndarray:
        """Sum `values`, shape (n, ...), over each subject's rows."""
        first = np.searchsorted(self._codes, np.arange(len(self.subjects)))
        return np.add.reduceat(values[self._order], first, axis=0)

    def earlier(self, values: np.ndarray) -> np.ndarray:
        """For each row, sum `values`, shape (n,), over the same subject's earlier rows."""
        by_subject = pd.Series(values[self._order]).groupby(self._codes)
        result = np.empty_like(values)
        result[self._order] = by_subject.shift(fill_value=0).groupby(self._codes).cumsum()
        return result
