"""Evidence on whether a column was known at the start of follow-up, or gives its outcome away."""

from collections.abc import Hashable

import numpy as np
import pandas as pd
from scipy.stats import rankdata

from pycox_dha._data.outcome import Outcome
from pycox_dha._data.subjects import SAME_ORDER, rank_correlation
from pycox_dha._maths.risk_sets import RiskSets

_IMPOSSIBLE = 10  # expected exits, of which a value known at entry would not see none
_BANDS = 20  # of a column's values, each with its own end of follow-up


def expected_events(outcome: Outcome) -> np.ndarray:
    """Return each row's Nelson-Aalen hazard over its time at risk, shape (n,)."""
    sets, weights = RiskSets(outcome), outcome.weights_or_one
    return sets.while_at_risk(sets.events(weights) / sets.at_risk(weights).clip(1e-300))


def leaks(x: np.ndarray, outcome: Outcome, events: np.ndarray, censorings: np.ndarray) -> bool:
    """Tell whether `x` says more of the outcome than anything that is known at the start can.

    `events` and `censorings` are how many of each the cohort's hazards expect of each row.
    """
    is_event, times = outcome.events > 0, outcome.durations
    if is_event.all() or not is_event.any():
        return False
    # A year of enrolment fixes the times of censoring, but nothing fixes those of events.
    if rank_correlation(x[is_event], times[is_event]) > SAME_ORDER:
        return True
    if x[is_event].max() < x[~is_event].min() or x[is_event].min() > x[~is_event].max():
        return True
    # The time of another endpoint ends with the follow-up, and with some of the events.
    shares = np.unique(times[is_event], return_counts=True)[1] / is_event.sum()
    same = x == times
    if same[~is_event].mean() > 0.5 and same[is_event].mean() > 0.01 + 5 * shares @ shares:
        return True
    values = np.unique(x, return_inverse=True)[1]

    def rules_out(seen: np.ndarray, expected: np.ndarray) -> bool:
        never = np.bincount(values, seen) == 0
        return bool((np.bincount(values, expected)[never] > _IMPOSSIBLE).any())

    # A status or a cause of death has a value that no event has, or a flag that only events have.
    return rules_out(is_event, events) or (values.max() == 1 and rules_out(~is_event, censorings))


def adding_up_to[Key: Hashable](times: np.ndarray, columns: dict[Key, np.ndarray]) -> set[Key]:
    """Return the columns of which `times` is a linear function, such as a first and a last date."""
    if len(times) < 2 * len(columns) + 10 or not np.ptp(times):
        return set()
    columns = {i: x for i, x in columns.items() if x.min() < x.max()}
    z = np.column_stack([*columns.values(), times])
    z = (z - z.mean(axis=0)) / z.std(axis=0)
    slopes = np.linalg.lstsq(z[:, :-1], z[:, -1])[0]
    if np.var(z[:, -1] - z[:, :-1] @ slopes) > 0.02:
        return set()
    return {i for i, slope in zip(columns, slopes, strict=True) if abs(slope) > 0.1}


def ends_follow_up(x: np.ndarray, times: np.ndarray, is_event: np.ndarray) -> bool:
    """Tell whether high values of `x` cut follow-up short, as late dates of enrolment do.

    Each band of values is the highest that is still followed for a stretch of time, after which it
    has run out. In those stretches censoring must strike it clearly more than events do. A column
    that merely reflects the duration, such as a count of visits, treats both alike.
    """
    times, is_event, x = (a[~np.isnan(x)] for a in (times, is_event, x))
    if is_event.all():
        return False
    n_bands = np.clip(len(x) // 25, 2, _BANDS)
    bands = pd.factorize(rankdata(-x) * n_bands // (len(x) + 1), sort=True)[0]
    # A few strays, such as mistyped dates, may outlast their band.
    own = pd.Series(times).groupby(bands).quantile(0.99, interpolation="higher").to_numpy()
    ends = np.maximum.accumulate(own)
    starts = np.append(-np.inf, ends[:-1])
    # Rows of the earlier half commonly outlast the bands that run out.
    others = times[bands >= max(np.median(bands), 1)]
    outlasting = (others > ends[:, None]).sum(axis=1) / max(len(others), 1)
    short = (outlasting > 0.1) & (outlasting * np.bincount(bands) > _IMPOSSIBLE / 2)
    if not short.any():
        return False
    within = times <= ends[short].max()
    at_front = (times > starts[bands])[within]
    # Mantel and Haenszel's odds ratio, among rows that leave in the same stretch.
    cells = 4 * np.searchsorted(ends, times[within]) + 2 * at_front + is_event[within]
    counts = np.bincount(cells, minlength=4 * len(ends)).reshape(-1, 4)
    lost, ended, lost_at_front, ended_at_front = counts.T * 1.0
    total, front = counts.sum(axis=1).clip(2), lost_at_front + ended_at_front
    more, less = lost_at_front @ (ended / total), ended_at_front @ (lost / total)
    margins = front * (lost + ended) * (lost + lost_at_front) * (ended + ended_at_front)
    error = np.sqrt(np.sum(margins / total**2 / (total - 1)))
    return bool(more > 1.4 * less and more - less > 3 * error)


def behind(risk: np.ndarray, x: np.ndarray, outcome: Outcome) -> list[int]:
    """Return the columns of `x`, shape (n, k), from which a predicted `risk` was evidently made.

    They are chosen one by one to explain ``log(-log(1 - risk))``, beyond what the outcome does. So
    a column that goes with the risk only by way of the outcome is passed over.
    """
    order = rankdata(outcome.durations) / len(x)
    shapes = np.column_stack([np.vander(order, 4), np.log(order)])
    given = np.hstack([shapes, shapes * (outcome.events > 0)[:, None]])
    z = np.column_stack([x, np.log(-np.log1p(-risk.clip(1e-9, 1 - 1e-9)))])
    z -= given @ np.linalg.lstsq(given, z)[0]
    gram, gains = z.T @ z, {}
    least = 1e-9 * (gram.diagonal() + 1)
    while gram[-1, -1] > least[-1]:
        gain = gram[-1, :-1] ** 2 / np.maximum(gram.diagonal(), least)[:-1]
        best = int(gain.argmax())
        if gain[best] * len(x) < 16 * gram[-1, -1]:  # four standard errors
            break
        gains[best] = gain[best]
        gram = gram - np.outer(gram[best], gram[best]) / gram[best, best]
    return [i for i, gain in gains.items() if gain > 0.1 * gram[-1, -1]]
