"""The outcome, strata, subjects and weights of a DataFrame's rows."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import (
    as_counts,
    as_pandas,
    listed,
    refuse_rows,
    require_columns,
)
from pycox_dha._data.outcome import NO_INTERVALS, Outcome, Target, as_outcome
from pycox_dha._fitter._subjects import find_subjects, independent_units, row_shares
from pycox_dha._maths.chunks import weighted_product
from pycox_dha._maths.risk_sets import RiskSets, group_sums

Columns = Hashable | Iterable[Hashable]
_MOST_EVENTS = 2**27  # Efron's rule has a term for each, in several arrays of 1 GiB.


@dataclass(frozen=True)
class Roles:
    """The columns that are not covariates. None marks one that is not used."""

    duration: Hashable
    event: Hashable
    entry: Hashable
    weights: Hashable
    cluster: Hashable
    strata: tuple[Hashable, ...]
    frequency: Hashable = None

    @property
    def named(self) -> dict[str, Hashable]:
        """The column of each role that has one, apart from the strata."""
        return {role: c for role, c in vars(self).items() if role != "strata" and c is not None}

    @property
    def is_designed(self) -> bool:
        """Whether there are sampling weights or clusters, which only a sandwich allows for."""
        return self.weights is not None or self.cluster is not None

    @property
    def columns(self) -> list[Hashable]:
        """Each of them once."""
        return list(dict.fromkeys([*self.named.values(), *self.strata]))


@dataclass(frozen=True, eq=False)
class Sample:
    """The rows that have a weight and a count above zero, in the DataFrame's order.

    Attributes
    ----------
    df : DataFrame of n rows
    kept : shape (n_given,)
        Which of the given rows those are.
    outcome
        Its weights are the user's divided by `weight_scale`, their mean over subjects.
    counts : shape (n,), optional
        How many people each row stands for, or None if that is always one.
    strata, stratum_labels
        Each row's code, shape (n,), and the label of each code.
    subjects : shape (n,), optional
        Each row's subject, or None if each row is one.
    shares : shape (n,)
        Each row's part of its subject's time at risk in its stratum, times its count.
    clusters : shape (n,), optional
    is_designed
        As in `Roles`.
    units
        The groupings of dependent rows, from `independent_units`.
    """

    df: pd.DataFrame
    kept: np.ndarray
    outcome: Outcome
    weight_scale: float
    counts: np.ndarray | None
    risk_sets: RiskSets
    strata: np.ndarray
    stratum_labels: list[Hashable]
    subjects: np.ndarray | None
    shares: np.ndarray
    clusters: np.ndarray | None
    is_designed: bool
    units: dict[str, np.ndarray]

    @classmethod
    def read(cls, df: pd.DataFrame, roles: Roles, need_events: bool = True) -> Sample:
        """Validate the columns of `df` that `roles` names."""
        outcome, counts = _read_outcome(df, roles, need_events)
        weights = np.ones(len(df)) if outcome.weights is None else outcome.weights
        kept = weights > 0
        if not kept.any():
            raise ValueError("No row has a weight and a count above zero.")
        if not kept.all():
            df, outcome, weights = df[kept], outcome.take(kept), weights[kept]
        counts = counts[kept] if counts is not None and counts[kept].max() > 1 else None
        if counts is not None and counts @ outcome.events > _MOST_EVENTS:
            raise ValueError(
                f"Column {roles.frequency!r} counts more than {_MOST_EVENTS:,} events, which would "
                "not fit in memory. Divide the counts by 10 or more, and round them."
            )

        strata, labels = column_codes(df, roles.strata)
        clusters = subjects = None
        if roles.cluster is not None:
            clusters = column_codes(df, (roles.cluster,))[0]
            subjects = find_subjects(df[roles.cluster], clusters, outcome, counts)
        shares = row_shares(subjects, strata, outcome) if counts is None else counts
        scale = weights.max() * np.average(weights / weights.max(), weights=shares)
        outcome = replace(outcome, weights=weights / scale)
        return cls(
            df=df,
            kept=kept,
            outcome=outcome,
            weight_scale=scale,
            counts=counts,
            risk_sets=RiskSets(outcome, strata),
            strata=strata,
            stratum_labels=labels,
            subjects=subjects,
            shares=shares,
            clusters=clusters,
            is_designed=roles.is_designed,
            units=independent_units(clusters, strata, shares),
        )

    @property
    def people(self) -> np.ndarray:
        """How many people each row stands for, shape (n,)."""
        return np.broadcast_to(1.0, len(self.df)) if self.counts is None else self.counts

    @cached_property
    def weights(self) -> np.ndarray:
        """Each row's sampling weight times its count, shape (n,)."""
        given = self.outcome.weights_or_one
        return given if self.counts is None else given * self.counts

    @property
    def mass(self) -> np.ndarray:
        """How much of a subject each row is, under the user's weights, shape (n,)."""
        return self.shares * self.outcome.weights_or_one

    def repeated(self) -> np.ndarray:
        """Return the position of each person's row."""
        return np.repeat(np.arange(len(self.df)), self.people.astype(np.int64))

    def by_subject(self, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Average `values`, shape (n,), over each subject's rows. Also return their counts."""
        if self.subjects is None:
            return values, self.people
        totals = np.bincount(self.subjects, self.shares * values)
        return totals / np.bincount(self.subjects, self.shares), np.ones(len(totals))

    def scatter(self, influence: np.ndarray) -> np.ndarray:
        """Return the variance of the sum of the rows of `influence`, (n, p), with shape (p, p).

        It is the cross-product of the units' sums. Two groupings that cross add theirs, less that
        of their intersections.
        """
        groupings = list(self.units.values())
        if len(groupings) < 2:
            return self._scatter(influence, *groupings or [np.array(-1)])
        cells = pd.factorize(groupings[0] * (groupings[1].max() + 1) + groupings[1])[0]
        first, second, both = (self._scatter(influence, codes) for codes in (*groupings, cells))
        sizes, directions = np.linalg.eigh(first + second - both)
        return directions * sizes.clip(0) @ directions.T

    def count_units(self) -> int:
        """Return the number of independent units, in the grouping that has the fewest."""
        groupings = list(self.units.values()) or [np.array(-1)]
        return int(min(codes.max() + 1 + (self.people * (codes < 0)).sum() for codes in groupings))

    def _scatter(self, influence: np.ndarray, codes: np.ndarray) -> np.ndarray:
        if self.counts is None and not codes.ndim:
            return influence.T @ influence
        # Each of a row's people has an equal part of its influence.
        total = weighted_product(influence, (codes < 0) / self.people, influence)
        if codes.ndim:
            sums = group_sums(codes + 1, codes.max() + 2, np.ones(len(codes)), influence)[1:]
            total += sums.T @ sums
        return total


def _read_outcome(
    df: pd.DataFrame, roles: Roles, need_events: bool
) -> tuple[Outcome, np.ndarray | None]:
    """Return the outcome of every row, and any counts. A count of 0 gives a weight of 0."""
    if roles.duration not in df and "lower" in df and "upper" in df:
        raise ValueError(f"df has no {roles.duration!r}, but 'lower' and 'upper'. {NO_INTERVALS}")
    require_columns(df, roles.columns)
    if (
        roles.event is not None
        and df[roles.event].dtype.kind == "f"
        and np.isinf(df[roles.event]).any()
    ):
        raise ValueError(
            f"Column {roles.event!r} holds inf, as an upper bound would. {NO_INTERVALS}"
        )
    fields = Target(roles.duration, roles.event, roles.entry, roles.weights)._asdict()
    raw = Target(*(None if name is None else df[name] for name in fields.values()))
    counts = None
    if roles.frequency is not None:
        counts = as_counts(df[roles.frequency], f"Column {roles.frequency!r}")
    outcome = as_outcome(
        raw._replace(events=np.ones(len(df))) if roles.event is None else raw,
        names={field: f"Column {name!r}" for field, name in fields.items()},
        weights=None if counts is None else counts > 0,
        need_events=need_events,
    )
    return outcome, counts


def column_codes(
    df: pd.DataFrame, columns: tuple[Hashable, ...]
) -> tuple[np.ndarray, list[Hashable]]:
    """Number the distinct values of `columns`. Several columns give tuples as labels."""
    if not columns:
        return np.zeros(len(df), np.int64), [None]
    require_columns(df, columns)
    keys = [df[column] for column in columns]
    for key in keys:
        problem = f"Column {listed([key.name])} is missing"
        refuse_rows(key.isna().to_numpy(), key.array, problem, "Give every row a value.")
    index = pd.MultiIndex.from_arrays(keys) if len(keys) > 1 else keys[0]
    codes, labels = index.factorize(sort=True)
    return codes, labels.tolist()


def as_columns(columns: Columns) -> tuple[Hashable, ...]:
    """Return None, one column or several as a tuple."""
    if columns is None:
        return ()
    several: Any = columns if pd.api.types.is_list_like(columns) else [columns]
    return tuple(several)


def as_table(df: object) -> pd.DataFrame:
    """Return a pandas, polars or pyarrow table as a pandas one."""
    if not isinstance(table := as_pandas(df), pd.DataFrame):
        raise TypeError(
            f"df must be a pandas DataFrame, or a polars or pyarrow table, not {type(df).__name__}."
        )
    return table
