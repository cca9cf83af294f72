"""Shapley values of each row's risk."""

from collections.abc import Callable, Hashable
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from pycox_dha._data.checks import as_times, check_count, listed, select_columns
from pycox_dha._data.columns import as_floats
from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha.inspection._table import Columns, Table, check_work

if TYPE_CHECKING:
    import shap

_OTHERS = "all other columns"
_BATCH_CELLS = 2**21
_MOST_CANDIDATES, _BINS = 2000, 8


def contributions(
    model: Model,
    X: Rows,
    time: float,
    *,
    background: Rows = None,
    columns: Columns = None,
    cause: int | None = None,
    n_samples: int = 48,
    random_state: int | np.random.Generator | None = 0,
) -> "shap.Explanation":
    """Split each row's risk by one `time`, less the mean risk, among its columns.

    The parts are Shapley values. A background row turns into the row a column at a time, in a
    random order and in the reverse of it, and each column gets the mean change in risk at its turn.
    They add up exactly. This needs the extra ``shap``.

    Parameters
    ----------
    model
        A fitted model of this package or of its hosts, also inside a pipeline or a search.
    X : n rows
        The table or matrix of the rows to explain.
    time
        The horizon.
    background : optional
        The people to compare with, such as the training rows. The default is `X`.
    columns : optional
        Some columns, or a dict of names and lists of columns that count as one. The rest count as
        one more. The default is each column on its own.
    cause : optional
        One of the competing causes, counted from 1. The default is any event.
    n_samples
        How many background rows stand for all, each with an order of its own.
    random_state
        Seeds the orders.

    Returns
    -------
    shap.Explanation
        ``values`` has shape (n, columns), ``data`` holds the raw values, and ``base_values`` is
        the background's mean risk. shap's own plots take it.
    """
    import shap

    check_count(n_samples, "n_samples")
    table, times = Table(model, X, cause), as_times(time, "time")
    if len(times) > 1:
        raise ValueError(f"time must be one number, but is {listed(times)}.")
    sets, own = _players(table, columns), table.frame
    others = own if background is None else Table.read(background)
    if background is None and len(own[table.columns].drop_duplicates()) == 1:
        raise ValueError(
            "One person's risk is explained against other people's. Give some, such as the "
            "training rows, as `background`."
        )
    others = select_columns(others, table.columns)
    size = 2 * n_samples * len(sets) * own.shape[1]
    check_work(size * len(own), "Explain fewer rows, or name the `columns` of interest.")

    def predict(frame: pd.DataFrame) -> np.ndarray:
        return table.risk(1 - table.predictions(frame).at(times).astype(float))[0]

    # What the model ignores comes from a row of X, so that the background need not have it.
    filler = own.drop(columns=table.columns).iloc[np.zeros(len(others), int)]
    others = pd.concat([part.reset_index(drop=True) for part in (others, filler)], axis=1)
    others = others[own.columns]
    starts = None if background is None else predict(others)  # which warns of unfamiliar rows
    with table.quietly(times[0]):
        ends = predict(own)
        starts = ends if starts is None else starts
        chosen, weights = _stand_ins(others[table.columns], starts, n_samples)
        walks = _Walks(own, others.iloc[chosen], sets, random_state)
        values = walks.contributions(predict, starts[chosen], ends, weights)
    shown = [
        own[members[0]] if len(members) == 1 else pd.Series("", own.index)
        for members in sets.values()
    ]
    return shap.Explanation(
        values,
        base_values=np.full(len(own), weights @ starts[chosen]),
        data=_as_array(shown),
        feature_names=[str(name) for name in sets],
        output_names="Risk" + f" of cause {cause}" * (cause is not None) + f" by time {times[0]:g}",
    )


class _Walks:
    """The paths from each background row to each of our `own`, one set of columns at a time.

    Each of the `others` has a random order of the sets, and the reverse of it.
    """

    def __init__(
        self,
        own: pd.DataFrame,
        others: pd.DataFrame,
        sets: dict[Hashable, list[Hashable]],
        random_state: int | np.random.Generator | None,
    ) -> None:
        self._n_own, self._n_sets = len(own), len(sets)
        self._pool = {name: pd.concat([cells, others[name]]).array for name, cells in own.items()}
        self._set_of = {column: k for k, members in enumerate(sets.values()) for column in members}
        rng = np.random.default_rng(random_state)
        turns = rng.permuted(np.tile(np.arange(len(sets)), (len(others), 1)), axis=1)
        self._turns = np.vstack([turns, len(sets) - 1 - turns])
        self._origins = np.tile(np.arange(len(others)), 2)

    def contributions(
        self,
        predict: Callable[[pd.DataFrame], np.ndarray],
        starts: np.ndarray,
        ends: np.ndarray,
        weights: np.ndarray,
    ) -> np.ndarray:
        """Return the mean change in risk at each set's turn, shape (own rows, sets).

        `starts` and `weights` are the others' risks and shares, and `ends` the own rows' risks.
        """
        values, n_walks = np.zeros((self._n_own, self._n_sets)), self._n_own * len(self._turns)
        batch = 1 + _BATCH_CELLS // (self._n_sets * len(self._pool))
        for first in range(0, n_walks, batch):
            row, walk = np.divmod(np.arange(first, min(first + batch, n_walks)), len(self._turns))
            path = np.repeat(ends[row, None], self._n_sets + 1, axis=1)
            path[:, 0] = starts[self._origins[walk]]
            if self._n_sets > 1:
                path[:, 1:-1] = predict(self._on_the_way(row, walk)).reshape(len(row), -1)
            changes = np.take_along_axis(np.diff(path), self._turns[walk], axis=1)
            np.add.at(values, row, changes * weights[self._origins[walk], None] / 2)
        return values

    def _on_the_way(self, row: np.ndarray, walk: np.ndarray) -> pd.DataFrame:
        """Return the rows between both ends of each `walk` to a `row`, walk after walk."""
        mixed, both = {}, np.column_stack([self._n_own + self._origins[walk], row]).ravel()
        for column, cells in self._pool.items():
            # A cell is the background's until its turn, and the row's own from there.
            turn = self._turns[walk, self._set_of.get(column, 0)]
            lengths = np.column_stack([turn, self._n_sets - 1 - turn]).ravel()
            mixed[column] = cells.take(both).repeat(lengths)
        return pd.DataFrame(mixed, copy=False)


def _players(table: Table, columns: Columns) -> dict[Hashable, list[Hashable]]:
    """Return sets that hold every column once."""
    sets = table.sets(columns)
    named = pd.Series([column for members in sets.values() for column in members], dtype=object)
    if named.duplicated().any():
        raise ValueError(f"Column {listed(named[named.duplicated()])} is in two sets of `columns`.")
    taken = set(named)
    rest = [column for column in table.columns if column not in taken]
    return sets | {_OTHERS: rest} if rest else sets


def _stand_ins(frame: pd.DataFrame, risk: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `count` rows that are spread as all are, and weights that give the mean `risk`.

    Each is picked to bring the shares of every column's eighths, or levels, nearest to the table's.
    """
    candidates = np.argsort(risk, kind="stable")[:: 1 + len(risk) // _MOST_CANDIDATES]
    parts, cuts = [], np.arange(1, _BINS + 1) / _BINS
    for cells in [pd.Series(risk[candidates]), *(c for _, c in frame.iloc[candidates].items())]:
        if cells.dtype.kind in "iuf":
            parts.append(cells.rank(pct=True).to_numpy(float, na_value=2)[:, None] <= cuts)
        else:
            common = cells.value_counts(dropna=False).index[:_BINS]
            parts.append(common.get_indexer(cells)[:, None] == np.arange(len(common)))
    features = np.hstack(parts, dtype=np.float32)
    features -= features.mean(axis=0)
    # A rare value would get no row. Those that move the risk most get one, with a small weight.
    rare = features[:, np.abs(features).max(axis=0) > 1 - 1 / count]
    rare = np.unique(rare, axis=1) if rare.size else rare
    rare = rare[:, np.argsort(-np.abs(risk[candidates] @ rare), kind="stable")[: count // 4]]
    cost, picks = np.vecdot(features, features) / 2, np.zeros(count, int)
    uses = np.zeros(len(candidates))
    for k in range(count):
        is_open = np.abs(rare[:, k]) > 0.5 if k < rare.shape[1] else uses == uses.min()
        picks[k] = np.where(is_open, cost, np.inf).argmin()
        cost += features @ features[picks[k]]
        uses[picks[k]] += 1
    chosen = candidates[picks]
    means = np.c_[np.ones(count), risk[chosen] - risk.mean(), rare[picks]].T
    tilt = np.linalg.lstsq(means, np.eye(len(means))[0] - means.mean(axis=1), 1e-9)[0]
    return chosen, 1 / count + (tilt - tilt.mean()) / max(1, -count * tilt.min())


def _as_array(columns: list[pd.Series]) -> np.ndarray:
    """Return raw values as shap's plots take them: numbers, time spans in days, and text."""
    cells = [
        as_floats(column, column.name)
        if column.dtype.kind in "biufm"
        else column.astype(object).map(str).where(column.notna(), "missing").to_numpy()
        for column in columns
    ]
    return np.column_stack(cells)
