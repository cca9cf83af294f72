"""Every question that a model answers: times, conditioning, paths, chunks, limits and warnings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.paths import Paths
from pycox_dha._data.checks import (
    ExtrapolationWarning,
    as_times,
    check_aligned,
    check_prediction_size,
    listed,
    warn,
    warn_past_follow_up,
)
from pycox_dha._data.outcome import Outcome, Positions


class Curves(Protocol):
    """The curves of some subjects. Axes are time, subject and cause, in that order.

    `times` count from the origin and have shape (T, 1), or (T, n) if they differ by subject.
    `start`, the time known to be survived, is None or has shape (1, 1) or (1, n).
    """

    origin: float
    follow_up: float
    rule: str  # what holds past the follow-up, in words

    def cumulative_hazard(self, times: np.ndarray, start: np.ndarray | None) -> np.ndarray: ...

    def quantile(self, q: np.ndarray, start: np.ndarray | None) -> np.ndarray: ...

    def restricted_mean(self, end: np.ndarray, start: np.ndarray | None) -> np.ndarray: ...


C = TypeVar("C", bound=Curves)


@dataclass(frozen=True)
class Source(Generic[C]):
    """All that a model supplies for the rows that it was asked about.

    Attributes
    ----------
    chunks
        Given how many values each row will take, yields rows and their curves.
    n_rows
        None for a stream.
    times
        Returns the default times.
    """

    chunks: Callable[[int], Iterable[tuple[Positions, C]]]
    n_rows: int | None
    times: Callable[[], np.ndarray]
    n_causes: int = 1


class Query(Generic[C]):
    """Predictions for the rows of a `Source`, with the subject on the first axis and time last.

    Parameters
    ----------
    conditional_after : scalar or shape (n,), optional
        The time already survived, from which times then count.
    entry, groups : shape (n,), optional
        Make the rows covariate paths, with one result for each subject.
    covariates
        The user's arrays or tables, whose row labels any other argument must have in that order.
    """

    def __init__(
        self,
        source: Source[C],
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        *,
        covariates: Sequence[object] = (),
    ) -> None:
        self._labelled = *covariates, conditional_after, entry, groups
        check_aligned(*self._labelled)
        self.source, self.after, self.paths = source, None, None
        if entry is not None or groups is not None:
            if conditional_after is not None:
                raise ValueError(
                    "A path is conditional on its first entry. Leave out conditional_after."
                )
            self.paths = Paths(entry, groups)
        elif conditional_after is not None:
            self.after = as_times(conditional_after, "conditional_after")

    def times(self, times: ArrayLike | None, latest: float | None = None) -> np.ndarray:
        """Return `times`, or else the model's own that are still to come, up to `latest`."""
        if times is not None:
            return as_times(times)
        own = self.source.times()
        if self.after is not None:
            own = np.unique((own - self.after.min()).clip(0))
        return own.copy() if latest is None else own[own <= latest]

    def cumulative_hazard(self, times: ArrayLike | None = None) -> np.ndarray:
        """Return the cumulative hazard of any cause, shape (subjects, T)."""
        # A model's own times span all strata, however early one of them ends.
        warns = times is not None or self.after is not None
        return self._accumulated(self.times(times)[:, None], warns)

    def survival(self, times: ArrayLike | None = None) -> np.ndarray:
        """Return ``exp(-cumulative_hazard)``."""
        values = self.cumulative_hazard(times)
        return np.exp(np.negative(values, out=values), out=values)

    def risk(self, horizon: ArrayLike) -> np.ndarray:
        """Return the chance of an event by one `horizon`, or by each row's, shape (subjects,)."""
        horizons = self._horizons(horizon)
        if len(horizons) > 1:
            self._refuse_paths("A horizon for each row")
        return -np.expm1(-self._accumulated(horizons[None], True)[:, 0])

    def quantile(self, q: ArrayLike, ends: bool = False) -> np.ndarray:
        """Return when the risk reaches `q`, or `inf`: shape (subjects,) or (subjects, len(q))."""
        self._refuse_paths("A quantile")
        levels = as_times(q, "q")[:, None]
        if not ends and not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be above 0 and below 1, but is {q!r}.")
        values = self._table(np.zeros_like(levels), lambda c, _, start: c.quantile(levels, start))
        return values.T if np.ndim(q) else values[0]

    def restricted_mean(self, horizon: ArrayLike | None = None) -> np.ndarray:
        """Return the mean event-free time up to `horizon`, by default the end of follow-up."""
        self._refuse_paths("A restricted mean")
        if horizon is not None:
            horizons = self._horizons(horizon)[None]
            return self._table(horizons, lambda c, end, start: c.restricted_mean(end, start))[0]
        if self.after is not None and self.after.any():
            raise ValueError(
                "With conditional_after, give predict_restricted_mean a `horizon`: how far ahead "
                "to count. The time left until follow-up ends shrinks to 0, and is no lifetime."
            )
        return self._table(
            np.zeros((1, 1)), lambda c, zero, _: c.restricted_mean(zero + c.follow_up, None)
        )[0]

    def hazard(self: "Query[HazardCurves]", times: ArrayLike | None = None) -> np.ndarray:
        """Return the hazard of any cause per unit of time, shape (subjects, T)."""
        at = self.times(times)[:, None]
        values = self._table(at, lambda c, t, _: c.hazard(t).sum(axis=2) * (t >= c.origin))
        if self.paths is None:
            return values.T
        return self.paths.total((values * ((at >= self.paths.start) & (at < self.paths.stop))).T)

    def density(self: "Query[HazardCurves]", times: ArrayLike | None = None) -> np.ndarray:
        """Return ``hazard * survival``."""
        values = self.hazard(times)
        values *= self.survival(times)
        return values

    def expected_events(
        self: "Query[HazardCurves]", times: ArrayLike | None, terminal: Iterable[int] | None
    ) -> np.ndarray:
        """Count events until one of the `terminal` causes, shape (subjects, causes, T).

        None makes every cause terminal, so that the counts are cumulative incidences.
        """
        causes, at = np.arange(1, self.source.n_causes + 1), self.times(times)
        ending = causes if terminal is None else np.atleast_1d(list(terminal))
        if not np.isin(ending, causes).all():
            raise ValueError(
                f"terminal holds {listed(ending)}, but the causes are {listed(causes)}."
            )
        # The added time, the latest asked for, gives the whole terminal hazard of a path's row.
        values = self._table(
            np.append(at, at.max())[:, None],
            lambda c, t, start: np.dstack(c.recorded_events(t, start, np.isin(causes, ending))),
            depth=len(causes) + 1,
        )
        counts, ended = values[:-1, :, :-1].transpose(1, 2, 0), values[-1, :, -1]
        if self.paths is None:
            return counts
        return self.paths.total(counts * np.exp(-self.paths.earlier(ended))[:, None, None])

    def log_likelihood(self: "Query[HazardCurves]", outcome: Outcome) -> np.ndarray:
        """Return the log-likelihood of each row's `outcome`, shape (n,)."""
        return self._gather(lambda c, rows: c.log_likelihood(outcome.take(rows)), 1, len(outcome))[
            0
        ]

    def _horizons(self, horizon: ArrayLike) -> np.ndarray:
        check_aligned(*self._labelled, horizon)
        return as_times(horizon, "horizon")

    def _accumulated(self, times: np.ndarray, warns: bool) -> np.ndarray:
        values = self._table(times, lambda c, t, start: c.cumulative_hazard(t, start), warns).T
        return values if self.paths is None else self.paths.total(values)

    def _table(
        self,
        times: np.ndarray,
        view: Callable[[C, np.ndarray, np.ndarray | None], np.ndarray],
        warns: bool = True,
        depth: int = 1,
    ) -> np.ndarray:
        """Return ``view(curves, times, start)`` of all rows, shape (T, n, ...)."""
        starts = self.after if self.paths is None else self.paths.start
        counts = {times.shape[1], 1 if starts is None else len(starts)} - {1}
        if self.paths is not None:
            counts.add(len(self.paths.start))
        if len(counts) > 1:
            raise ValueError("horizon and conditional_after need one value, or one for each row.")
        reaches: list[tuple[float, C]] = []  # the latest time that was read, and from which curves

        def chunk(curves: C, rows: Positions) -> np.ndarray:
            at, start = times[:, rows] if times.shape[1] > 1 else times, None
            if starts is not None:
                start = starts[None, rows] if len(starts) > 1 else starts[None]
                at = at + start if self.paths is None else at.clip(start, self.paths.stop[rows])
            reach = at.max(initial=0) if self.paths is None else times.max()
            if not reaches or reach / curves.follow_up > reaches[0][0] / reaches[0][1].follow_up:
                reaches[:] = [(reach, curves)]
            return view(curves, at, start)

        values = self._gather(chunk, len(times) * depth, next(iter(counts), None))
        if warns:
            _warn_if_unobserved(*reaches[0])
        return values

    def _gather(
        self, compute: Callable[[C, Positions], np.ndarray], row_size: int, n_given: int | None
    ) -> np.ndarray:
        """Join `compute` of each chunk along axis 1. Other arguments describe `n_given` rows."""
        n_rows, done, parts = self.source.n_rows, 0, []
        mismatch = f"Times were given for {n_given} rows. Give one value, or one for each row of X."
        if n_rows is not None and n_given not in (None, n_rows):
            raise ValueError(mismatch)
        check_prediction_size(n_rows or 0, row_size)
        for rows, curves in self.source.chunks(row_size):
            if n_rows is None and isinstance(rows, slice):
                check_prediction_size(done := rows.stop, row_size)
                if n_given is not None and done > n_given:
                    raise ValueError(mismatch)
            part = compute(curves, rows)
            if n_rows in (None, part.shape[1]):
                parts.append(part)
                continue
            parts = parts or [np.empty_like(part, shape=(len(part), n_rows, *part.shape[2:]))]
            parts[0][:, rows] = part
        if n_rows is None and (not done or n_given not in (None, done)):
            raise ValueError(mismatch if done else "The DataLoader yields no rows.")
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _refuse_paths(self, what: str) -> None:
        if self.paths is not None:
            raise ValueError(f"{what} is not available along a path. Read it from the curves.")


def _warn_if_unobserved(latest: float, curves: Curves) -> None:
    warn_past_follow_up(latest, curves.follow_up, curves.rule)
    if 0 < latest < curves.origin:
        warn(
            f"Time {latest:g} is before the first training entry, {curves.origin:g}, so the "
            "hazard is taken as 0. Times count from the origin, or from conditional_after.",
            ExtrapolationWarning,
        )
