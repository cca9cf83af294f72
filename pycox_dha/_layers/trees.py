"""Boosted trees on what the other layers leave. LightGBM grows them, and NumPy reads them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycox_dha._layers.likelihood import Residual
from pycox_dha._maths.chunks import chunks

_LEAVES = 8  # one for each bit of a mask
_OPTIONS = {
    "objective": "poisson",
    "poisson_max_delta_step": 1e-3,  # which would inflate the curvature
    "max_delta_step": 2,
    "learning_rate": 0.15,
    "num_leaves": _LEAVES,
    "lambda_l2": 10,
    "min_sum_hessian_in_leaf": 5,
    "min_data_in_leaf": 10,
    "max_bin": 127,
    "bin_construct_sample_cnt": 20_000,
    "use_missing": False,
    "num_threads": 1,  # the same trees on every machine, and no clash with torch's threads
    "force_col_wise": True,
    "verbose": -1,
}


@dataclass(frozen=True, eq=False)
class Trees:
    """Trees that each multiply one cause's hazard.

    A row that passes a split's threshold cannot reach the leaves to its left, which the split's
    mask clears. The row's leaf is the first that no split has cleared.

    Attributes
    ----------
    columns, thresholds, masks : shape (splits, trees)
    values : shape (trees, leaves)
    causes : shape (n_causes, trees)
        How much each tree counts for each cause.
    """

    columns: np.ndarray
    thresholds: np.ndarray
    masks: np.ndarray
    values: np.ndarray
    causes: np.ndarray

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        """Return the log hazard ratios, shape (n_causes, 1, n)."""
        result = np.empty((len(self.causes), 1, len(matrix)), np.float32)
        first = self.values.shape[1] * np.arange(len(self.values))[:, None]
        for rows in chunks(len(matrix), len(first), 2**17):
            x = np.ascontiguousarray(matrix[rows].T)
            cleared = np.zeros((len(first), x.shape[1]), np.uint8)
            for columns, thresholds, masks in zip(
                self.columns, self.thresholds, self.masks, strict=True
            ):
                cleared |= (x[columns] > thresholds[:, None]).view(np.uint8) * masks[:, None]
            leaves = np.bitwise_count(cleared & ~(cleared + 1))
            result[:, 0, rows] = self.causes @ self.values.take(first + leaves)
        return result

    @classmethod
    def mean(cls, members: list[Trees]) -> Trees:
        """Return the mean of the `members`."""
        columns, thresholds, masks, causes = (
            np.hstack([getattr(m, name) for m in members])
            for name in ("columns", "thresholds", "masks", "causes")
        )
        values = np.vstack([m.values for m in members])
        return cls(columns, thresholds, masks, values, causes / len(members))


def grow(x: np.ndarray, used: np.ndarray, residual: Residual, held: np.ndarray) -> Trees:
    """Boost each cause's Poisson likelihood until the `held`-out rows stop gaining.

    `x` holds the columns `used` of the matrix.
    """
    events, expected = (part.sum(axis=1) for part in residual)
    grown = [_boost(x, *own, held) for own in zip(events, expected, strict=True)]
    roots, causes = [root for own in grown for root in own], np.eye(len(grown), dtype=np.float32)
    splits = (
        np.zeros((_LEAVES - 1, len(roots)), kind) for kind in (np.int64, np.float32, np.uint8)
    )
    columns, thresholds, masks = splits
    values = np.zeros((len(roots), _LEAVES), np.float32)

    def enter(node: dict[str, Any], tree: int, leaf: int) -> int:
        """Write a subtree whose first leaf is `leaf`, and return the leaf after its last."""
        if "leaf_value" in node:
            values[tree, leaf] = node["leaf_value"]
            return leaf + 1
        right, at = enter(node["left_child"], tree, leaf), (node["split_index"], tree)
        columns[at], masks[at] = used[node["split_feature"]], 2**right - 2**leaf
        thresholds[at] = node["threshold"]
        if float(thresholds[at]) > node["threshold"]:  # rounding must not move a row across
            thresholds[at] = np.nextafter(thresholds[at], -np.inf)
        return enter(node["right_child"], tree, right)

    for tree, root in enumerate(roots):
        enter(root, tree, 0)
    return Trees(columns, thresholds, masks, values, causes.repeat([*map(len, grown)], axis=1))


def _boost(
    x: np.ndarray, events: np.ndarray, expected: np.ndarray, held: np.ndarray
) -> list[dict[str, Any]]:
    """Return LightGBM's description of each tree, with the log of `expected` as the offset."""
    import lightgbm

    labels, offsets = events.clip(0) + 1e-12, np.log(expected.clip(0) + 1e-12)
    taught = lightgbm.Dataset(x[~held], labels[~held], init_score=offsets[~held], params=_OPTIONS)
    checked = taught.create_valid(x[held], labels[held], init_score=offsets[held], params=_OPTIONS)
    stop = lightgbm.early_stopping(15, verbose=False, min_delta=0.1 / held.sum())
    booster = lightgbm.train(
        _OPTIONS, taught, 1000, [checked], callbacks=[stop], keep_training_booster=True
    )
    return [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
