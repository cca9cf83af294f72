"""Boosted trees on what the other layers leave. LightGBM grows them, and NumPy reads them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from pycox_dha._layers.likelihood import Residual
from pycox_dha._maths.chunks import chunks

_LEAVES = 8
T = dict(lr=0.15, l2=10.0, pat=15, ff=1.0, hess=5.0, mg=2.0, bins=127, extra=False)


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
    def mean(cls, members: list["Trees"]) -> "Trees":
        """Return the mean of the `members`."""
        columns, thresholds, masks, causes = (
            np.hstack([getattr(m, name) for m in members])
            for name in ("columns", "thresholds", "masks", "causes")
        )
        values = np.vstack([m.values for m in members])
        return cls(columns, thresholds, masks, values, causes / len(members))


def grow(x: np.ndarray, used: np.ndarray, residual: Residual, held: np.ndarray, seed: int) -> Trees:
    """Boost each cause's Poisson likelihood until the `held`-out rows stop gaining.

    `x` holds the columns `used` of the matrix.
    """
    import lightgbm

    options = {
        "objective": "poisson", "poisson_max_delta_step": 1e-3, "max_delta_step": 2, "learning_rate": T["lr"],
        "num_leaves": _LEAVES, "lambda_l2": T["l2"], "min_sum_hessian_in_leaf": T["hess"], "min_data_in_leaf": 10,
        "min_gain_to_split": T["mg"], "feature_fraction": T["ff"], "max_bin": T["bins"], "extra_trees": T["extra"], "use_missing": False,
        "num_threads": 1, "force_col_wise": True, "seed": seed, "verbose": -1, "metric": "poisson",
        "bin_construct_sample_cnt": 20_000,
    }  # fmt: skip
    roots, causes = [], []
    for cause, (events, expected) in enumerate(
        zip(*(a.sum(axis=1) for a in residual), strict=True)
    ):

        def rows(which: np.ndarray, **more: Any) -> Any:
            offset = np.log(expected[which] + 1e-12)
            return lightgbm.Dataset(
                x[which], events[which].clip(0) + 1e-12, init_score=offset, params=options, **more
            )

        train = rows(~held)
        booster = lightgbm.train(
            options,
            train,
            1000,
            [rows(held, reference=train)],
            keep_training_booster=True,
            callbacks=[
                lightgbm.early_stopping(T["pat"], verbose=False, min_delta=0.1 / held.sum())
            ],
        )
        grown = [tree["tree_structure"] for tree in booster.dump_model()["tree_info"]]
        roots += grown
        causes += [cause] * len(grown)
    shape = _LEAVES - 1, len(roots)
    trees = Trees(
        np.zeros(shape, np.int64),
        np.zeros(shape, np.float32),
        np.zeros(shape, np.uint8),
        np.zeros((len(roots), _LEAVES), np.float32),
        np.float32(np.arange(len(residual.events))[:, None] == causes),
    )

    def enter(node: dict[str, Any], tree: int, leaf: int) -> int:
        """Write a subtree whose first leaf is `leaf`, and return the leaf after its last."""
        if "leaf_value" in node:
            trees.values[tree, leaf] = node["leaf_value"]
            return leaf + 1
        right, at = enter(node["left_child"], tree, leaf), (node["split_index"], tree)
        trees.columns[at], trees.masks[at] = used[node["split_feature"]], 2**right - 2**leaf
        threshold = np.float32(node["threshold"])
        trees.thresholds[at] = (
            np.nextafter(threshold, -np.inf) if float(threshold) > node["threshold"] else threshold
        )
        return enter(node["right_child"], tree, right)

    for tree, root in enumerate(roots):
        enter(root, tree, 0)
    return trees
