"""Every question that a model answers: times, conditioning, paths, chunks, limits and warnings."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Protocol, cast

import numpy as np
from numpy.typing import ArrayLike

from pycox_dha._curves.discount import Discount
from pycox_dha._curves.errors import Error, Errors, Interval, risk_interval, share_interval
from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.paths import Paths
from pycox_dha._data.checks import (
    ExtrapolationWarning,
    as_times,
    check_aligned,
    check_cause,
    check_level,
    check_prediction_size,
    listed,
    warn,
    warn_past_follow_up,
)
from pycox_dha._data.outcome import Outcome, Positions

_FAR = 2.0  # times the span of a row's covariates
_ERROR_NODES = 24  # times at which the error of a restricted mean is taken
_ERROR_SIZE = 64  # values that a row's error may take for each time, while it is worked out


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

    def restricted_mean(
        self, end: np.ndarray, start: np.ndarray | None, discount: Discount
    ) -> np.ndarray: ...


# Takes a chunk's curves, times, start and rows.
type View[C: Curves] = Callable[[C, np.ndarray, np.ndarray | None, Positions], np.ndarray]


@dataclass(frozen=True)
class Source[C: Curves]:
    """All that a model supplies for the rows that it was asked about.

    Attributes
    ----------
    chunks
        Given how many values each row will take, yields rows and their curves.
    n_rows
        None for a stream.
    times
        Returns the default times.
    errors
        Given a chunk's rows and curves, returns their errors. None if the model has no intervals.
    span
        How long a row's covariates usually hold.
    """

    chunks: Callable[[int], Iterable[tuple[Positions, C]]]
    n_rows: int | None
    times: Callable[[], np.ndarray]
    n_causes: int = 1
    errors: Callable[[Positions, C], Errors] | None = None
    span: float = np.inf


class Query[C: Curves]:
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

    def risk(self, horizon: ArrayLike, cause: int | None = None) -> np.ndarray:
        """Return the chance of an event by one `horizon`, or by each row's, shape (subjects,)."""
        horizons, cause = self._horizons(horizon), self._cause(cause)
        if len(horizons) > 1:
            self._refuse_paths("A horizon for each row")
        if cause is None:
            return -np.expm1(-self._accumulated(horizons[None], True)[:, 0])
        return self._incidences(horizons[None], None)[:, cause - 1, 0]

    def risk_interval(self, times: ArrayLike, level: float, cause: int | None = None) -> Interval:
        """Return the chance of an event by each of `times`, with limits, shape (subjects, T)."""
        errors, cause = self._errors(level), self._cause(cause)

        def view(
            curves: C, at: np.ndarray, start: np.ndarray | None, rows: Positions
        ) -> np.ndarray:
            own, hazard = errors(rows, curves), log_free(curves, at, start, cause)
            deviation = np.sqrt(own.variance(at, start, cause))
            return np.dstack(risk_interval(hazard, deviation, level, own.peers))

        values = self._table(as_times(times)[:, None], view, depth=3, work=_ERROR_SIZE)
        return Interval(*np.ascontiguousarray(values.T))

    def error_of_sum(
        self, times: np.ndarray, weights: np.ndarray, cause: int | None, specific: bool = False
    ) -> Error:
        """Return `Errors.over_rows` of all rows, for `weights` of shape (T, n)."""
        errors, cause, total = self._errors(), self._cause(cause), Error()
        for rows, curves in self.source.chunks(len(times) * _ERROR_SIZE):
            total += errors(rows, curves).over_rows(
                times[:, None], weights[:, rows], cause, specific
            )
        return total

    def quantile(self, q: ArrayLike, ends: bool = False) -> np.ndarray:
        """Return when the risk reaches `q`, or `inf`: shape (subjects,) or (subjects, len(q))."""
        self._refuse_paths("A quantile")
        risks = as_times(q, "q")[:, None]
        if not ends and not ((risks > 0) & (risks < 1)).all():
            raise ValueError(f"q must be above 0 and below 1, but is {q!r}.")
        values = self._table(np.zeros_like(risks), lambda c, _, start, __: c.quantile(risks, start))
        _warn_if_frozen(values.max(initial=0), self.source.span)
        return values.T if np.ndim(q) else values[0]

    def restricted_mean(
        self, horizon: ArrayLike | None = None, cause: int | None = None, discount: float = 0.0
    ) -> np.ndarray:
        """Return the mean time with no event of this `cause` up to `horizon`, shape (n,).

        The default is the end of follow-up. Time is worth less at the rate `discount`.
        """
        cause, rate = self._cause(cause), Discount(discount)
        return self._until(
            horizon, lambda c, end, start, _: _mean_time(c, end, start, cause, rate)
        )[0]

    def restricted_mean_interval(
        self,
        horizon: ArrayLike | None,
        level: float,
        cause: int | None = None,
        discount: float = 0.0,
    ) -> Interval:
        """Return `restricted_mean` with limits, from those of the share of the time that is lost.

        That share is the mean risk over the time, and its error is that of the midpoint rule.
        """
        errors, cause, rate = self._errors(level), self._cause(cause), Discount(discount)
        parts = (np.arange(_ERROR_NODES)[:, None] + 0.5) / _ERROR_NODES

        def view(
            curves: C, end: np.ndarray, start: np.ndarray | None, rows: Positions
        ) -> np.ndarray:
            begin = 0 if start is None else start
            mean, span = _mean_time(curves, end, start, cause, rate), rate.worth(end - begin)
            # Nodes are closer early on, where the risk of a frail row does all its rising.
            at = begin + rate.ahead(parts**2 * span)
            weights = np.exp(-log_free(curves, at, start, cause)) * 2 * parts / _ERROR_NODES
            variance = errors(rows, curves).variance_over_time(at, weights, start, cause)
            lost = share_interval(1 - mean / (span + (span == 0)), np.sqrt(variance), level)
            lower, upper = span * (1 - lost.upper), span * (1 - lost.lower)
            return np.dstack([mean, np.minimum(lower, mean), np.maximum(upper, mean)])

        return Interval(*self._until(horizon, view, _ERROR_NODES * _ERROR_SIZE)[0].T.copy())

    def hazard(
        self: Query[HazardCurves], times: ArrayLike | None = None, cause: int | None = None
    ) -> np.ndarray:
        """Return the hazard of one `cause` or of any, per unit of time, shape (subjects, T)."""
        at, cause = self.times(times)[:, None], self._cause(cause)
        causes = slice(None) if cause is None else slice(cause - 1, cause)
        values = self._table(
            at,
            lambda c, t, *_: c.hazard(t)[..., causes].sum(axis=2) * (t >= c.origin),
            freezes=False,
        )
        if self.paths is None:
            return values.T
        return self.paths.total((values * ((at >= self.paths.start) & (at < self.paths.stop))).T)

    def density(self: Query[HazardCurves], times: ArrayLike | None = None) -> np.ndarray:
        """Return ``hazard * survival``."""
        values = self.hazard(times)
        values *= self.survival(times)
        return values

    def expected_events(
        self: Query[HazardCurves], times: ArrayLike | None, terminal: Iterable[int] | None
    ) -> np.ndarray:
        """Count events until one of the `terminal` causes, shape (subjects, causes, T).

        None makes every cause terminal, so that the counts are cumulative incidences.
        """
        return self._incidences(self.times(times)[:, None], terminal)

    def log_likelihood(self: Query[HazardCurves], outcome: Outcome) -> np.ndarray:
        """Return the log-likelihood of each row's `outcome`, shape (n,)."""
        values = self._gather(lambda c, rows: c.log_likelihood(outcome.take(rows)), 1, len(outcome))
        return values[0]

    def _incidences(self, times: np.ndarray, terminal: Iterable[int] | None) -> np.ndarray:
        causes = np.arange(1, self.source.n_causes + 1)
        ending = causes if terminal is None else np.atleast_1d(list(terminal))
        if not np.isin(ending, causes).all():
            raise ValueError(
                f"terminal holds {listed(ending)}, but the causes are {listed(causes)}."
            )
        # The added time, the latest asked for, gives the whole terminal hazard of a path's row.
        values = self._table(
            np.vstack([times, times.max(axis=0)]),
            lambda c, t, start, _: np.dstack(
                cast(HazardCurves, c).recorded_events(t, start, np.isin(causes, ending))
            ),
            depth=len(causes) + 1,
        )
        counts, ended = values[:-1, :, :-1].transpose(1, 2, 0), values[-1, :, -1]
        if self.paths is None:
            return counts
        return self.paths.total(counts * np.exp(-self.paths.earlier(ended))[:, None, None])

    def _cause(self, cause: int | None) -> int | None:
        """Return a valid `cause`, or None where that is any event."""
        n_causes = self.source.n_causes
        return (
            None if cause is None or check_cause(cause, n_causes) == n_causes == 1 else int(cause)
        )

    def _errors(self, level: float = 0.95) -> Callable[[Positions, C], Errors]:
        check_level(level)
        self._refuse_paths("An interval")
        if self.source.errors is None:
            raise ValueError(
                "This model was saved in format 1, which holds nothing of how sure it is. Fit it "
                "again to have intervals."
            )
        return self.source.errors

    def _until(self, horizon: ArrayLike | None, view: View[C], work: int = 1) -> np.ndarray:
        """Return the `view` at one `horizon`, at each row's, or else at the end of follow-up."""
        self._refuse_paths("A restricted mean")
        if horizon is not None:
            return self._table(self._horizons(horizon)[None], view, work=work)
        if self.after is not None and self.after.any():
            raise ValueError(
                "With conditional_after, give predict_restricted_mean a `horizon`: how far ahead "
                "to count. The time left until follow-up ends shrinks to 0, and is no lifetime."
            )
        return self._table(
            np.zeros((1, 1)),
            lambda c, at, _, rows: view(c, at + c.follow_up, None, rows),
            work=work,
        )

    def _horizons(self, horizon: ArrayLike) -> np.ndarray:
        check_aligned(*self._labelled, horizon)
        return as_times(horizon, "horizon")

    def _accumulated(self, times: np.ndarray, warns: bool) -> np.ndarray:
        values = self._table(times, lambda c, t, start, _: c.cumulative_hazard(t, start), warns).T
        return values if self.paths is None else self.paths.total(values)

    def _table(
        self,
        times: np.ndarray,
        view: View[C],
        warns: bool = True,
        depth: int = 1,
        work: int = 1,
        freezes: bool = True,
    ) -> np.ndarray:
        """Return the `view` of all rows, shape (T, n, ...).

        For each time and row it has `depth` values, and needs room for `work` on the way. It
        `freezes` the covariates if it takes them to hold all the way to its times.
        """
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
            return view(curves, at, start, rows)

        values = self._gather(
            chunk, len(times) * depth, next(iter(counts), None), len(times) * work
        )
        if warns:
            _warn_if_unobserved(*reaches[0])
        if warns and freezes and self.paths is None:
            ahead = times.max() - (reaches[0][1].origin if self.after is None else 0)
            _warn_if_frozen(ahead, self.source.span)
        return values

    def _gather(
        self,
        compute: Callable[[C, Positions], np.ndarray],
        row_size: int,
        n_given: int | None,
        room: int = 1,
    ) -> np.ndarray:
        """Join `compute` of each chunk along axis 1. Other arguments describe `n_given` rows."""
        n_rows, done, parts = self.source.n_rows, 0, []
        mismatch = f"Times were given for {n_given} rows. Give one value, or one for each row of X."
        if n_rows is not None and n_given not in (None, n_rows):
            raise ValueError(mismatch)
        check_prediction_size(n_rows or 0, row_size)
        for rows, curves in self.source.chunks(max(row_size, room)):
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


def log_free(
    curves: Curves, times: np.ndarray, start: np.ndarray | None, cause: int | None
) -> np.ndarray:
    """Return ``-log(1 - risk)``, shape (T, n). Only `HazardCurves` have several causes."""
    if cause is None:
        return curves.cumulative_hazard(times, start)
    risk = cast(HazardCurves, curves).incidence(times, start)[..., cause - 1]
    return -np.log1p(-risk.clip(max=1 - 1e-16))


def _mean_time(
    curves: Curves, end: np.ndarray, start: np.ndarray | None, cause: int | None, rate: Discount
) -> np.ndarray:
    if cause is None:
        return curves.restricted_mean(end, start, rate)
    return cast(HazardCurves, curves).restricted_mean(end, start, rate, cause)


def _warn_if_unobserved(latest: float, curves: Curves) -> None:
    warn_past_follow_up(latest, curves.follow_up, curves.rule)
    if 0 < latest < curves.origin:
        warn(
            f"Time {latest:g} is before the first training entry, {curves.origin:g}, so the "
            "hazard is taken as 0. Times count from the origin, or from conditional_after.",
            ExtrapolationWarning,
        )


def _warn_if_frozen(ahead: float, span: float) -> None:
    if ahead > _FAR * span:
        warn(
            f"This looks {ahead:g} ahead with the covariates frozen, but in the training rows they "
            f"changed about every {span:.3g}. That is no forecast, and often understates the risk. "
            "To forecast, fit a model to `pycox_dha.landmark_table`. To ask about one path of "
            "covariates, give it with entry= and groups=.",
            ExtrapolationWarning,
        )
