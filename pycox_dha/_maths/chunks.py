"""Row-wise work on tall matrices, in pieces that need no second copy of them."""

from collections.abc import Iterator

import numpy as np


def chunks(n_rows: int, n_columns: int, values: int = 2**15) -> Iterator[slice]:
    """Cut the rows into slices of about `values` numbers. The default stays in the CPU's cache."""
    size = max(256, values // max(n_columns, 1))
    return (slice(start, start + size) for start in range(0, n_rows, size))


def weighted_product(left: np.ndarray, weights: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return ``left.T @ diag(weights) @ right`` for matrices of shape (n, p)."""
    total = np.zeros((left.shape[1], right.shape[1]))
    for rows in chunks(*left.shape):
        total += left[rows].T @ (weights[rows, None] * right[rows])
    return total
