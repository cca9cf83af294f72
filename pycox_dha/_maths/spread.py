"""What a Cox model keeps of its training rows to say how sure its curves are."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy import special

from pycox_dha._maths.partial_likelihood import PartialLikelihood
from pycox_dha._maths.risk_sets import RiskSets, group_sums

_LEAST_EVENTS = 5  # in a period, so that its mean is no one's covariates
_WILD = 100.0  # a log risk past which squares of the baseline might overflow
_PERIODS, _SANDWICH_PERIODS, _ALL_PERIODS = 48, 8, 4096  # the most in a stratum, and in all


class Sandwich(NamedTuple):
    """What sampling weights or clusters ask for in place of the model's own variance.

    Attributes
    ----------
    influence : shape (n, p)
        The derivative of the gradient in each row's log weight.
    scatter : shape (p, p)
        The variance of its sum.
    clusters : shape (n,), optional
    """

    influence: np.ndarray
    scatter: np.ndarray
    clusters: np.ndarray | None


@dataclass(frozen=True, eq=False)
class Spread:
    """The errors of the coefficients, and how the baseline follows them in each of k periods.

    With ``z`` and ``u`` standard normal, a step ``dH`` of the baseline gives a row with covariates
    ``x`` the hazard ``r dH``, with the relative error::

        (x - centre - means) @ root @ z + drift u + its own, of variance dependence / events

    Attributes
    ----------
    centre : shape (p,)
        The covariates that are expected of an event.
    root : shape (p, p)
    starts : shape (k,)
        Where each period starts in `RiskSets.times`. A stratum with few events has none.
    means : shape (k, p)
        The same as `centre` within a period, less `centre`.
    dependence, drift : shape (k,)
        What the sandwich adds within a period, and across a stratum's periods.
    """

    centre: np.ndarray
    root: np.ndarray
    starts: np.ndarray
    means: np.ndarray
    dependence: np.ndarray
    drift: np.ndarray

    @classmethod
    def fit(
        cls,
        sets: RiskSets,
        likelihood: PartialLikelihood,
        scores: np.ndarray,
        weights: np.ndarray,
        people: np.ndarray,
        penalty: np.ndarray,
        sandwich: Sandwich | None = None,
        offsets: np.ndarray | None = None,
    ) -> Self:
        """Summarise a fit that has no harmonic weights.

        The variance is ``inv(information + penalty)``, or the `sandwich`, plus the square of the
        Newton step that is left, which is the bias of shrinkage.

        Parameters
        ----------
        scores, weights, people : shape (n,)
            Each row's log risk within its stratum, whole case weight and count.
        penalty : shape (p,)
        offsets : shape (n_strata, p), optional
            What was subtracted from the covariates in each stratum.
        """
        periods = _Periods(sets, scores, weights, people, sandwich is not None)
        expected = likelihood.event_means()
        centre = periods.events @ expected
        means = periods.total(periods.steps, expected) / periods.hazard[:, None]
        if offsets is not None:
            centre += np.add.reduceat(periods.events, sets.bounds[:-1]) @ offsets
            means += offsets[periods.strata]
        centre /= periods.events.sum()
        means -= centre

        sizes, directions = np.linalg.eigh(likelihood.information + np.diag(penalty))
        root = directions / np.sqrt(sizes.clip(1e-14 * sizes.max(initial=1)))
        bias, dependence = likelihood.gradient @ root, np.ones(len(means))
        if sandwich is None:
            root = root @ _root(np.eye(len(root)) + np.outer(bias, bias))
            return cls(centre, root, periods.starts, means, dependence, 0 * dependence)

        # In a direction that few events inform, such as a rare level's, a sandwich is near 0.
        relative = root.T @ sandwich.scatter @ root
        typical = np.average(weights / people, weights=weights * sets.is_event)
        least = max(typical, np.median(np.append(relative.diagonal(), typical))) / 2
        whole = _root(relative + np.outer(bias, bias), least)
        shared, dependence, drift = periods.excess(sandwich, root @ np.linalg.inv(whole).T)
        root = root @ whole
        means -= shared @ np.linalg.inv(root) / periods.hazard[:, None]
        units = people.sum() if sandwich.clusters is None else sandwich.clusters.max() + 1
        few = special.stdtrit(max(units - 1, 1), 0.975) / special.ndtri(0.975)
        return cls(centre, few * root, periods.starts, means, few**2 * dependence, few * drift)

    def rescaled(self, scales: np.ndarray) -> Self:
        """Return the spread for the covariates ``x * scales``."""
        centre, root = self.centre * scales, self.root / scales[:, None]
        return replace(self, centre=centre, root=root, means=self.means * scales)

    def placed(self, columns: np.ndarray, shift: np.ndarray | float = 0.0) -> Self:
        """Return the spread for a wider matrix, whose marked `columns` hold ``x + shift``."""
        place = np.eye(len(columns))[columns]
        centre = (self.centre + shift) @ place
        return replace(self, centre=centre, root=place.T @ self.root, means=self.means @ place)

    def reweighted(self, coefficients: np.ndarray, variance: np.ndarray) -> Self:
        """Return the spread of a reweighted fit to the same rows, whose sandwich is `variance`.

        An estimate is the efficient one plus independent noise (Hausman). Calibration fits the
        length of the coefficients without the weights, which takes out that noise along them.
        """
        inverse = np.linalg.inv(self.root)
        unit, along = np.eye(len(inverse)), inverse @ coefficients
        noise = _root(inverse @ np.nan_to_num(variance) @ inverse.T - unit)
        noise -= np.outer(along, along @ noise) / max(along @ along, 1e-300)
        return replace(self, root=self.root @ _root(unit + noise @ noise.T))

    def within(self, first: int, end: int) -> Self:
        """Return the spread of the stratum that has these positions in `RiskSets.times`."""
        own = slice(*np.searchsorted(self.starts, [first, end]))
        parts = self.starts[own] - first, self.means[own], self.dependence[own], self.drift[own]
        if own.start == own.stop:
            parts = np.zeros(1, int), np.zeros((1, len(self.centre))), np.ones(1), np.zeros(1)
        return type(self)(self.centre, self.root, *parts)


class _Periods:
    """Runs of event times in each stratum, which get shorter as the risk sets empty."""

    def __init__(
        self,
        sets: RiskSets,
        scores: np.ndarray,
        weights: np.ndarray,
        people: np.ndarray,
        few: bool,
    ) -> None:
        self.sets, self.people, self.events = sets, people, sets.events(weights)
        self.event_weights = weights * sets.is_event
        self.risks = weights * np.exp(scores.clip(-_WILD, _WILD))
        self.at_risk = np.where(self.events > 0, sets.at_risk(self.risks), 1)
        self.steps = self.events / self.at_risk

        counts, lengths = sets.events(people), np.diff(sets.bounds)
        totals = np.add.reduceat(counts, sets.bounds[:-1])
        most = np.clip(_ALL_PERIODS // len(totals), 2, _SANDWICH_PERIODS if few else _PERIODS)
        total = np.repeat(totals, lengths)
        later = np.repeat(totals.cumsum(), lengths) - counts.cumsum()
        # The first period reaches at least to the first time with an event.
        first = np.maximum.reduceat(later * (counts > 0), sets.bounds[:-1])
        later = later.clip(max=np.repeat(first.clip(max=totals - _LEAST_EVENTS), lengths)).clip(0)
        # How many periods, at most, follow each time's.
        self.rank = np.minimum(later / _LEAST_EVENTS, most * np.sqrt(later / total.clip(1)))
        self.rank = self.rank.astype(np.int8)
        is_start, kept = np.diff(self.rank, prepend=-1) != 0, total >= _LEAST_EVENTS
        is_start[sets.bounds[:-1]] = True
        self.starts = np.flatnonzero(is_start & kept)
        self.of_time = np.cumsum(is_start & kept) * kept  # from 1, with 0 for none
        self.strata = np.searchsorted(sets.bounds, self.starts, "right") - 1
        self.hazard = self.total(self.steps)

    def total(self, values: np.ndarray, matrix: np.ndarray | None = None) -> np.ndarray:
        """Sum `values` (m,), or `matrix` (m, p) times them, in each period."""
        return group_sums(self.of_time, len(self.starts) + 1, values, matrix)[1:]

    def excess(
        self, sandwich: Sandwich, whitening: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return how each period's hazard varies with the coefficients, (k, p), and without them.

        The first is its covariance with ``gradient @ whitening``. The rest are as in `Spread`.
        A row moves a period's hazard by ``w (dN - r dH) / sum(w r)``, summed over its times.
        """
        sets, n_strata, (pull, _, clusters) = self.sets, len(self.sets.bounds) - 1, sandwich
        strata = np.repeat(np.arange(n_strata), np.diff(sets.bounds))[sets.last]
        cells, share = np.arange(len(strata)), 1 / self.people
        if clusters is not None:
            keys, cells = np.unique(clusters * n_strata + strata, return_inverse=True)
            sums = group_sums(clusters, clusters.max() + 1, np.ones(len(clusters)), pull)
            pull = sums[keys // n_strata]
            strata, share = keys % n_strata, np.ones(len(keys))
        jumps, row_rank = self.event_weights / self.at_risk[sets.last], self.rank[sets.last]
        counted = self.total(sets.events(jumps**2 / self.people))
        dependence, drift = np.ones(len(counted)), np.zeros(len(counted))
        shared = np.zeros((len(counted), len(whitening)))
        so_far, pulled = np.zeros(len(strata)), np.zeros((n_strata, len(whitening)))
        apart, drifted = np.zeros((2, n_strata))
        for rank in np.unique(self.rank[self.starts])[::-1]:
            exposure = sets.while_at_risk((self.rank == rank) * self.steps / self.at_risk)
            moves = np.bincount(cells, jumps * (row_rank == rank) - self.risks * exposure)
            so_far += moves
            now = np.flatnonzero(self.rank[self.starts] == rank)
            at = self.strata[now]
            own, whole = (np.bincount(strata, share * v**2)[at] for v in (moves, so_far))
            own = np.maximum(own, counted[now])
            apart[at] += own
            shared[now] = group_sums(strata, n_strata, share * moves, pull)[at] @ whitening
            pulled[at] += shared[now]
            whole = np.maximum(whole, apart[at])
            left = (1 - np.vecdot(pulled[at], pulled[at]) / whole).clip(0.1)
            dependence[now] = left * own / counted[now]
            drift[now] = np.sqrt(left * (whole - apart[at])) - drifted[at]
            drifted[at] += drift[now]
        return shared, dependence, drift / self.hazard


def _root(matrix: np.ndarray, least: float = 0.0) -> np.ndarray:
    """Return ``R`` such that ``R R'`` is `matrix`, with its eigenvalues raised to `least`."""
    sizes, directions = np.linalg.eigh(matrix)
    return directions * np.sqrt(sizes.clip(least))
