"""Cross-validation splits that never divide a subject."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.model_selection import RepeatedKFold, RepeatedStratifiedKFold

from pycox_dha._data.checks import check_count
from pycox_dha._data.outcome import Outcome
from pycox_dha._data.subjects import likely_subjects
from pycox_dha._scoring._hosts import Rows, as_arrays

Split = tuple[np.ndarray, np.ndarray]
type Folds = Any  # a number, any object with scikit-learn's `split`, or the splits


def make_splits(
    X: Rows,
    outcome: Outcome,
    subjects: np.ndarray | None,
    cv: Folds,
    n_repeats: int,
    seed: int | None,
) -> list[Split]:
    """Return the training and test rows of each fold.

    `cv` is a number of folds, a scikit-learn splitter, or the splits themselves. With a number,
    copies of a row or of a subject also share a fold.
    """
    rows = np.arange(len(outcome))
    codes = rows if subjects is None else subjects
    if np.isscalar(cv):
        codes = likely_subjects(as_arrays(X), replace(outcome, subjects=subjects))
        n_splits, n_repeats = check_count(cv, "cv", 2), check_count(n_repeats, "n_repeats")
        outcomes = np.zeros(codes.max() + 1, dtype=int)
        np.maximum.at(outcomes, codes, outcome.events)
        counts = np.unique(outcomes, return_counts=True)[1]
        kind = RepeatedStratifiedKFold if counts.min() >= n_splits else RepeatedKFold
        splitter = kind(n_splits=n_splits, n_repeats=n_repeats, random_state=seed)
        held_out = (np.isin(codes, test) for _, test in splitter.split(outcomes, outcomes))
        splits = [(rows[~is_test], rows[is_test]) for is_test in held_out]
    else:
        with warnings.catch_warnings():
            # A splitter that ignores the subjects is checked below.
            warnings.filterwarnings("ignore", "The groups parameter is ignored")
            given = cv.split(rows, outcome.events, subjects) if hasattr(cv, "split") else cv
            splits = [(rows[train], rows[test]) for train, test in given]
    if not splits:
        raise ValueError("cv gave no splits. A generator of splits can be used only once.")
    for fold, (train, test) in enumerate(splits):
        if np.isin(codes[test], codes[train]).any():
            raise ValueError(
                f"Fold {fold} of cv has a subject in both its training and its test rows. Give a "
                "number of folds, or a splitter such as GroupKFold."
            )
        if not len(test) or not outcome.events[train].any():
            raise ValueError(
                f"Fold {fold} has no test rows or no training events. Use other folds."
            )
    return splits
