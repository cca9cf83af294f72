"""The outcome, strata, subjects and weights of a DataFrame's rows."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import listed, refuse_rows, select_columns
from pycox_dha._data.outcome import Outcome, Target, as_outcome, subject_codes
from pycox_dha._maths.risk_sets import RiskSets

FEW_UNITS = 10  # Fewer independent units than this cannot carry a sandwich.
_LARGEST_MATCHED_SET = 30


@dataclass(frozen=True)
class Roles:
    """The columns that are not covariates. None marks one that is not used."""

    duration: Hashable
    event: Hashable
    entry: Hashable
    weights: Hashable
    cluster: Hashable
    strata: tuple[Hashable, ...]

    @property
    def named(self) -> dict[str, Hashable]:
        """The column of each role that has one, apart from the strata."""
        return {role: c for role, c in vars(self).items() if role != "strata" and c is not None}

    @property
    def columns(self) -> list[Hashable]:
        """Each of them once."""
        return list(dict.fromkeys([*self.named.values(), *self.strata]))


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that have a weight above zero, in the DataFrame's order.

    Attributes
    ----------
    df : DataFrame of n rows
    kept : shape (n_given,)
        Which of the given rows those are.
    outcome
        Its weights are the user's, scaled to mean 1 over subjects.
    strata, stratum_labels
        Each row's code, shape (n,), and the label of each code.
    subjects : shape (n,), optional
        Each row's subject, or None if each row is one.
    shares : shape (n,)
        Each row's part of its subject's time at risk in its stratum.
    units, unit_name
        The independent units for the variance, shape (n,) or None for rows, and what they are.
    """

    df: pd.DataFrame
    kept: np.ndarray
    outcome: Outcome
    risk_sets: RiskSets
    strata: np.ndarray
    stratum_labels: list[Any]
    subjects: np.ndarray | None
    shares: np.ndarray
    units: np.ndarray | None
    unit_name: str

    @classmethod
    def read(cls, df: pd.DataFrame, roles: Roles, need_events: bool = True) -> "Sample":
        """Validate the columns of `df` that `roles` names."""
        if not isinstance(df, pd.DataFrame):
            raise TypeError(f"df must be a pandas DataFrame, but is a {type(df).__name__}.")
        select_columns(df.iloc[:0], roles.columns)
        fields = Target(roles.duration, roles.event, roles.entry, roles.weights)._asdict()
        raw = Target(*(None if name is None else df[name] for name in fields.values()))
        outcome = as_outcome(
            raw._replace(events=np.ones(len(df))) if roles.event is None else raw,
            names={field: f"Column {name!r}" for field, name in fields.items()},
            need_events=need_events,
        )
        weights = np.ones(len(df)) if outcome.weights is None else outcome.weights
        kept = weights > 0
        if not kept.any():
            raise ValueError(f"Column {roles.weights!r} has no weight above zero.")
        if not kept.all():
            df, outcome, weights = df[kept], outcome.take(kept), weights[kept]

        strata, labels = group_codes(df, roles.strata)
        clusters = subjects = None
        if roles.cluster is not None:
            clusters = group_codes(df, (roles.cluster,))[0]
            if _are_histories(clusters, outcome):
                subjects = subject_codes(df[roles.cluster], outcome)
        shares = _shares(subjects, strata, outcome)
        weights = weights / weights.max()
        outcome = replace(outcome, weights=weights / np.average(weights, weights=shares))
        risk_sets = RiskSets(outcome, strata)
        units = _independent_units(clusters, strata, shares)
        return cls(df, kept, outcome, risk_sets, strata, labels, subjects, shares, *units)

    def by_subject(self, values: np.ndarray) -> np.ndarray:
        """Average `values`, shape (n,), over each subject's rows."""
        if self.subjects is None:
            return values
        totals = np.bincount(self.subjects, self.shares * values)
        return totals / np.bincount(self.subjects, self.shares)


def group_codes(df: pd.DataFrame, columns: tuple[Hashable, ...]) -> tuple[np.ndarray, list[Any]]:
    """Number the distinct values of `columns`. Several columns give tuples as labels."""
    if not columns:
        return np.zeros(len(df), np.int64), [None]
    keys = [column for _, column in select_columns(df, columns).items()]
    for key in keys:
        problem = f"Column {listed([key.name])} is missing"
        refuse_rows(key.isna().to_numpy(), key.array, problem, "Give every row a value.")
    index = pd.MultiIndex.from_arrays(keys) if len(keys) > 1 else keys[0]
    codes, labels = index.factorize(sort=True)
    return codes, labels.tolist()


def _are_histories(clusters: np.ndarray, outcome: Outcome) -> bool:
    """Tell one subject's start-stop rows from a family or a site, whose rows overlap freely.

    Clusters whose rows more often join end to start than overlap are histories with a mistake.
    """
    if outcome.entry is None:
        return False
    order = np.lexsort((outcome.durations, outcome.entry, clusters))
    same = np.diff(clusters[order]) == 0
    starts, ends = outcome.entry[order[1:]][same], outcome.durations[order[:-1]][same]
    joined = np.isclose(starts, ends, rtol=1e-9, atol=0)
    overlaps = np.count_nonzero((starts < ends) & ~joined)
    return bool(not overlaps or overlaps < np.count_nonzero(joined))


def _shares(subjects: np.ndarray | None, strata: np.ndarray, outcome: Outcome) -> np.ndarray:
    if subjects is None:
        return np.ones(len(strata))
    stay = pd.factorize(subjects * (strata.max() + 1) + strata)[0]
    lengths = outcome.durations - outcome.entry
    lengths = np.where(np.bincount(stay, lengths)[stay] > 0, lengths, 1)
    return lengths / np.bincount(stay, lengths)[stay]


def _independent_units(
    clusters: np.ndarray | None, strata: np.ndarray, shares: np.ndarray
) -> tuple[np.ndarray | None, str]:
    """Take matched sets whole: the residuals in a small stratum are far from independent."""
    sizes = np.bincount(strata, shares)
    size = np.average(sizes, weights=sizes)  # of the stratum of a typical subject
    count = sizes.sum() / size
    matched = count >= FEW_UNITS and size <= min(count, _LARGEST_MATCHED_SET) + 1e-9
    if matched and (clusters is None or pd.Series(strata).groupby(clusters).nunique().max() == 1):
        return strata, "strata"
    return clusters, "rows" if clusters is None else "clusters"
