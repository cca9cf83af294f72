"""Models of each row's chance of being under observation."""

import warnings
from collections.abc import Hashable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from scipy.special import logsumexp

from pycox_dha._data.checks import ExtrapolationWarning, listed
from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets
from pycox_dha._scoring._predictions import Predictions
from pycox_dha._scoring._predictors import Predictors

_KNOTS = 40
_LEAST_LOG = -300.0
_LEAST_EXITS = 10  # from which to look for their predictors
_STRAYS = 0.01  # of the usual rate of lasting to a horizon, below which rows are said not to last
_SLIM_CHANCE = 0.1
_SHORTFALL = 0.005  # of all rows, with nobody to stand for them
_MISSED = 8  # rows that a smooth decline would have let last, and an edge does not
_ENTRY_TAILS = 0.025  # of each column, over which the model of entry is held flat


class Progress:
    """Counts the entries and censorings before a time, and sets knots along that count.

    Attributes
    ----------
    changes : shape (m,)
        The distinct times of entry or censoring. Stage j lies just after the first j of them.
    shares : shape (m + 1,)
        The share of all entries and censorings that precede each stage.
    knots : shape (K,)
        Stages, closer at both ends, and on both sides of any time that many rows share.
    """

    def __init__(self, times: np.ndarray) -> None:
        self.changes, counts = np.unique(times, return_counts=True)
        self.shares = np.append(0, counts.cumsum()) / max(len(times), 1)
        spaced = np.searchsorted(self.shares, np.sin(np.linspace(0, np.pi / 2, _KNOTS)) ** 2)
        crowded = np.flatnonzero(counts * _KNOTS >= len(times))
        few = np.arange(len(self.shares) * (len(counts) < _KNOTS))
        self.knots = np.unique(
            np.concatenate([spaced, crowded, crowded + 1, few]).clip(max=len(counts))
        )

    def position(self, times: np.ndarray | float) -> np.ndarray:
        """Return where the moment just before each time lies among the knots, from 0 to K - 1."""
        shares = self.shares[np.searchsorted(self.changes, times)]
        return np.interp(shares, self.shares[self.knots], np.arange(len(self.knots)))

    def nearest(self, times: np.ndarray) -> np.ndarray:
        """Return the knot that is nearest to the moment just before each time."""
        return np.rint(self.position(times)).astype(int)


@dataclass(frozen=True, eq=False)
class Censoring:
    """What a censoring model supplies. The default is Kaplan-Meier's: all rows are alike.

    Only the ratios between rows matter, since `Cohort` estimates what they have in common.

    Attributes
    ----------
    observed, uncensored : shape (K, n), or None
        At each knot, the log chance of being under observation, and of not yet being censored.
        They differ only with delayed entry.
    ends : shape (n,), or None
        Each row's known end of follow-up.
    note
        What the weights are, in words.
    """

    progress: Progress = field(default_factory=lambda: Progress(np.empty(0)))
    observed: np.ndarray | None = None
    uncensored: np.ndarray | None = None
    ends: np.ndarray | None = None
    note: str = "Kaplan-Meier"

    def take(self, rows: np.ndarray) -> Self:
        """Return the model of these rows."""
        arrays: dict[str, Any] = {
            k: v[..., rows] for k, v in vars(self).items() if isinstance(v, np.ndarray)
        }
        return replace(self, **arrays)

    def relative(self, time: float | None = None) -> np.ndarray:
        """Return the mean chance of being observed over each row's own, at most sqrt(n) / 2.

        The shape is (n,) just before one `time`, and by default (K, n). For Kaplan-Meier n is 1.
        """
        if self.observed is None:
            return np.ones((1, 1) if time is None else 1)
        logs = self.observed if time is None else self._before(self.observed, time)
        chances = np.exp(logs, dtype=float)
        np.divide(chances.mean(axis=-1, keepdims=True), chances, out=chances)
        return np.minimum(chances, _most_weight(logs.shape[-1]), out=chances)

    def followable(self, outcome: Outcome, time: float) -> np.ndarray:
        """Flag the rows that could have been followed to `time`, shape (n,).

        Line the rows up by their chance of lasting so long. The first few are doubtful if next to
        none of them did, and most had a chance under 10%. That does no harm if their events come
        first. They are left out if their follow-up ends with 10 rows, and 0.5% of all, event-free.
        It also takes an edge: even at 1.5 times the next rows' hazard of censoring, 8 would have
        lasted. In the tail of a smooth decline, the next rows seldom last either.
        """
        kept = np.ones(len(outcome), bool) if self.ends is None else self.ends >= time
        mass = outcome.weights_or_one * kept * (outcome.entry_or_zero < time)
        lasted = mass * np.where(
            outcome.events, outcome.durations > time, outcome.durations >= time
        )
        if self.uncensored is None or not lasted.any():
            return kept
        logs = self._before(self.uncensored, time)
        values, ranks = np.unique(logs, return_inverse=True)
        surplus = np.bincount(ranks, _STRAYS * mass / mass.sum() - lasted / lasted.sum())
        last = np.append(0, surplus.cumsum()).argmax()
        # The edge is the widest gap after the last that was censored, and before those that lasted.
        unknown = (ranks < last) & (mass > 0) & (outcome.events == 0) & (outcome.durations < time)
        if not unknown.any():
            return kept
        first = ranks[unknown].max()
        doubtful = ranks <= first + np.diff(np.exp(values[first : last + 1], dtype=float)).argmax()
        rows = np.flatnonzero(doubtful * mass)
        if np.median(logs[rows]) > np.log(_SLIM_CHANCE):
            return kept
        left = _product_limit(outcome, rows, outcome.events > 0, time)
        if left * len(rows) < 10 or left * mass[rows].sum() < _SHORTFALL * mass.sum():
            return kept
        others = np.flatnonzero(~doubtful * mass)
        size = min(max(len(rows) // 2, 20), len(others))
        nearest = others[logs[others] <= np.sort(logs[others])[size - 1]]
        chance = _product_limit(outcome, nearest, (outcome.events == 0) & (lasted == 0), time)
        is_edge = left * len(rows) * chance**1.5 > _MISSED + 5 * np.count_nonzero(lasted[rows])
        return kept & ~doubtful if is_edge else kept

    def _before(self, logs: np.ndarray, time: float) -> np.ndarray:
        position = float(self.progress.position(time))
        low, high = logs[int(position)], logs[int(np.ceil(position))]
        return low + position % 1 * (high - low)


KAPLAN_MEIER = Censoring()


def by_covariates(
    outcome: Outcome, predictors: Predictors, units: np.ndarray, ends: np.ndarray | None = None
) -> Censoring:
    """Fit the additive layer to the censoring, and to the entries, that covariates predict.

    Let G be the chance of being uncensored, and g its mean over the rows. A row that entered at L
    has ``r = G(L | x) / g(L)``. Under the weights r, the hazard of entry in reversed time is free
    of censoring, and gives the chance H of having entered. The chance of being observed is

        K(t | x) = H(t | x) G(t | x) / (r * integral of g(s) dH(s | x)).

    Both take `Progress` as their time, in which an event leaves before a censoring that it ties.
    Censoring at a row's known end, of `ends`, is no matter of chance.
    """
    lost = _lost(outcome) & (True if ends is None else outcome.durations < ends)
    entry = outcome.entry_or_zero
    progress = Progress(np.append(outcome.durations[lost], entry[entry > 0]))
    shares, knots = progress.shares, progress.shares[progress.knots]
    first = np.searchsorted(progress.changes, entry, "right") * (entry > 0)
    last = np.maximum(np.searchsorted(progress.changes, outcome.durations), first)
    late = shares[first] if first.any() else None
    leaving = Outcome(shares[last + lost], lost * 1, late, outcome.weights)
    uncensored, names = _log_survival(leaving, knots, predictors, units)
    observed = uncensored
    if late is not None:
        mean = logsumexp(uncensored, axis=1, keepdims=True) - np.log(uncensored.shape[1])
        at = np.rint(np.interp(shares[first], knots, np.arange(len(knots)))).astype(int)
        at_entry = np.take_along_axis(uncensored, at[None], axis=0)[0]
        weights = outcome.weights_or_one * np.exp((at_entry - mean[at, 0]).clip(-5, 5))
        back = Outcome(1 - shares[(first - 1).clip(0)], (first > 0) * 1, 1 - shares[last], weights)
        # Frail rows are gone before the last entries, so little is known of the tails.
        entered, others = _log_survival(back, 1 - knots, predictors, units, _ENTRY_TAILS)
        names = list(dict.fromkeys(names + others))
        arrivals = np.diff(np.exp(entered), axis=0, prepend=0)
        midway = np.exp((mean + np.vstack([mean[:1], mean[:-1]])) / 2, dtype=float)
        observed = entered + np.minimum(uncensored - at_entry, 0) + mean[at, 0]
        observed = observed - np.log(np.sum(midway * arrivals, axis=0))
    known = "" if ends is None else ", among rows whose follow-up reaches the horizon"
    if not names:
        return Censoring(ends=ends, note=Censoring.note + known)
    observed = np.maximum(observed, _LEAST_LOG) if late is not None else observed
    uncensored = np.broadcast_to(uncensored, observed.shape)
    note = f"An additive model of {listed(names)}{known}"
    return Censoring(progress, observed, uncensored, ends, note)


def by_model(outcome: Outcome, source: Predictions) -> Censoring:
    """Read each row's chance of being uncensored from the survival curves of `source`."""
    progress = Progress(outcome.durations[_lost(outcome)])
    logs = np.zeros((len(progress.knots), len(outcome)), np.float32)
    if len(progress.changes):
        with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
            curves = source.at(progress.changes[progress.knots[1:] - 1])
        if len(curves) > 1:
            raise ValueError("censoring has several causes. Its one event is being censored.")
        logs[1:] = np.log(curves[0].astype(float).clip(np.exp(_LEAST_LOG), 1))
    return Censoring(progress, logs, logs, note="The model given as `censoring`")


def _lost(outcome: Outcome) -> np.ndarray:
    """Flag the censored rows. Those at the very end leave nobody to stand for them."""
    times = outcome.durations
    is_seen = (times > outcome.entry_or_zero) | (outcome.entry_or_zero == 0)
    return (outcome.events == 0) & (times < times.max()) & is_seen & (outcome.weights_or_one > 0)


def _product_limit(outcome: Outcome, rows: np.ndarray, exits: np.ndarray, time: float) -> float:
    """Return the chance among `rows` of no flagged exit by `time`, while five of them are left."""
    part = replace(outcome, events=exits * 1).take(rows)
    sets, weights = RiskSets(part), part.weights_or_one
    steps = (sets.times <= time) & (sets.at_risk(np.ones(len(rows))) >= 5)
    return float(np.prod(1 - sets.events(weights)[steps] / sets.at_risk(weights)[steps]))


def _most_weight(n_rows: int) -> float:
    """Return a cap that grows with the rows, so that its bias vanishes and no row takes over."""
    return max(np.sqrt(n_rows) / 2, 2)


def _log_survival(
    process: Outcome,
    times: np.ndarray,
    predictors: Predictors,
    units: np.ndarray,
    tails: float = 0.0,
) -> tuple[np.ndarray, list[Hashable]]:
    """Return shape (times, n) and the columns behind it, or (times, 1) and none."""
    weights = process.weights_or_one
    enough = np.count_nonzero(process.events * weights) >= _LEAST_EXITS
    columns = predictors.of(process, units) if enough else {}
    if not columns:
        sets = RiskSets(process)
        staying = 1 - sets.events(weights) / sets.at_risk(weights).clip(1e-300)
        logs = np.append(0, np.log(staying.clip(1e-6)).cumsum())
        return logs[np.searchsorted(sets.times, times, "right"), None], []
    from pycox_dha._estimators._dha import DHASurvivalAnalysis

    x = np.hstack(list(columns.values()))
    if tails:
        low, high = np.quantile(x, [tails, 1 - tails], axis=0)
        x = np.where(low < high, x.clip(low, high), x)
    groups = units if units.max() + 1 < len(units) else None  # which saves a pass over the rows
    if process.entry is not None:
        groups = np.arange(len(units))  # Copies would overlap.
    model = DHASurvivalAnalysis(layers="additive", random_state=0)
    model._with_errors = False
    model.fit(x, process, groups=groups)
    with warnings.catch_warnings(action="ignore", category=ExtrapolationWarning):
        hazards = model.predict_cumulative_hazard_function(x, times, return_array=True)
    logs = np.negative(hazards.T, dtype=np.float32, order="C")
    return np.maximum(logs, _LEAST_LOG, out=logs), list(columns)
