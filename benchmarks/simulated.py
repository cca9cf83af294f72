"""Simulated cohorts with a known truth."""

import numpy as np
import pandas as pd


def kkbox_like(
    n_rows: int, n_columns: int = 18, tied: bool = True, seed: int = 0
) -> tuple[pd.DataFrame, np.ndarray, np.ndarray, np.ndarray]:
    """Draw a churn table of KKBOX's shape from a Cox model, with a third of it censored.

    Every third column is a 0/1 flag and the rest are normal. The true log risk has standard
    deviation 1 and is the same function for every seed. Follow-up ends by day 820.

    Returns
    -------
    X : DataFrame of shape (n_rows, n_columns)
    durations, events, true_log_risk : shape (n_rows,)
        The durations are whole days if `tied`.
    """
    rng = np.random.default_rng(seed)
    columns = rng.standard_normal((n_columns, n_rows))
    columns[2::3] = columns[2::3] > 0
    is_flag = np.arange(n_columns) % 3 == 2
    effects = np.cos(np.arange(n_columns))
    effects /= np.linalg.norm(effects * np.where(is_flag, 0.5, 1))
    log_risk = effects @ columns - effects[is_flag].sum() / 2
    churn = 268 * (rng.exponential(size=n_rows) / np.exp(log_risk)) ** (1 / 0.9)
    leaves_view = rng.uniform(30, 820, n_rows)
    durations = np.minimum(churn, leaves_view)
    X = pd.DataFrame(columns.T, columns=[f"x{i}" for i in range(n_columns)], copy=False)
    return X, np.ceil(durations) if tied else durations, (churn <= leaves_view) * 1, log_risk
