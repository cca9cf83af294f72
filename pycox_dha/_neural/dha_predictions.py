"""DHA's prediction methods: `Curves`, run in chunks and shaped as pycox shapes them."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np
import pandas as pd
import torch
from torch.utils.data import DataLoader

from pycox_dha._data.checks import (
    ExtrapolationWarning,
    as_times,
    check_aligned,
    check_prediction_size,
    listed,
    per_row,
    remaining_times,
    warn,
    warn_past_follow_up,
)
from pycox_dha._data.target import as_target
from pycox_dha._maths.curves import Curves
from pycox_dha._maths.paths import Paths
from pycox_dha._maths.time_scale import TimeScale
from pycox_dha._neural.trainer import evaluating, seeded
from pycox_dha._torch.inputs import Inputs, count_rows, leaves, row_labels, wants_numpy
from pycox_dha.losses import DHALoss

# Takes a chunk's curves, its times (T, 1 or n) and its starts; returns shape (T, n, ...).
View = Callable[[Curves, np.ndarray, np.ndarray | None], np.ndarray]


class Options(TypedDict, total=False):
    """Keywords that every prediction takes.

    Attributes
    ----------
    conditional_after : scalar or shape (n,)
        The time already survived. As in lifelines, `times` then count from there.
    entry, groups : shape (n,)
        Make the rows covariate paths: a row holds from its `entry` until its subject's next row.
        The result has one curve for each subject in `groups`, in order of first appearance.
    max_duration
        Where the default times end.
    batch_size
        Rows evaluated at once.
    numpy, eval_, to_cpu, num_workers
        As in pycox. The result is a tensor if the input is, unless `numpy` says otherwise.
    """

    conditional_after: Any
    entry: Any
    groups: Any
    max_duration: float | None
    batch_size: int
    numpy: bool | None
    eval_: bool
    to_cpu: bool
    num_workers: int
    verbose: bool


class Predictions:
    """The `predict_*` methods of `DHA`. In each, `times` defaults to `duration_index`."""

    _CHUNK = 512

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

        @property
        def _scale(self) -> TimeScale: ...

    @property
    def duration_index(self) -> np.ndarray:
        """The default times: fine where events are dense, from 0 to the end of follow-up."""
        return self._scale.index.copy()

    def predict_surv_df(
        self,
        input: Any,
        times: Any = None,
        *,
        n_time_samples: int | None = None,
        **options: Unpack[Options],
    ) -> pd.DataFrame:
        """Return survival as a time x subject DataFrame. See `predict_surv`."""
        times, paths = self._times(times, options), _paths(options)
        options["numpy"] = True
        values = self.predict_surv(input, times, n_time_samples=n_time_samples, **options)
        columns = row_labels(input) if paths is None else paths.subjects
        return pd.DataFrame(values.T, pd.Index(times, name="duration"), columns, copy=False)

    def predict_surv(
        self,
        input: Any,
        times: Any = None,
        *,
        n_time_samples: int | None = None,
        **options: Unpack[Options],
    ) -> Any:
        """Return the probability of no event of any cause, shape (subjects, times).

        With `n_time_samples`, each value is the paper's Monte Carlo estimate from that many
        draws. It is noisy and may rise with time. For `options`, see the manual or `Options`.
        """
        times = self._times(times, options)
        if n_time_samples is not None:
            values = self._sampled(input, times, n_time_samples, options)
        else:
            values = self._accumulated(input, times, options)
        np.exp(np.negative(values, out=values), out=values)
        return self._like(input, values.T, options)

    def predict_cumulative_hazard(
        self, input: Any, times: Any = None, **options: Unpack[Options]
    ) -> Any:
        """Return the cumulative hazard of any cause, shape (subjects, times)."""
        return self._like(
            input, self._accumulated(input, self._times(times, options), options).T, options
        )

    def predict_hazard(self, input: Any, times: Any = None, **options: Unpack[Options]) -> Any:
        """Return the hazard of any cause per unit of time, shape (subjects, times)."""
        return self._like(
            input, self._hazard(input, self._times(times, options), options).T, options
        )

    def predict_density(self, input: Any, times: Any = None, **options: Unpack[Options]) -> Any:
        """Return the density of the time to the first event, shape (subjects, times)."""
        times = self._times(times, options)
        values = self._hazard(input, times, options)
        values *= np.exp(-self._accumulated(input, times, options))
        return self._like(input, values.T, options)

    def predict_cif(self, input: Any, times: Any = None, **options: Unpack[Options]) -> Any:
        """Return cumulative incidences, shaped as DeepHit's: (causes, times, subjects)."""
        return self.predict_expected_events(
            input, times, terminal=range(1, self.n_causes + 1), **options
        )

    def predict_expected_events(
        self,
        input: Any,
        times: Any = None,
        *,
        terminal: Iterable[int] = (),
        **options: Unpack[Options],
    ) -> Any:
        """Return the expected number of recurrent events, shape (causes, times, subjects).

        `terminal` lists the causes, such as death, after which nothing more can happen.
        """
        causes, terminal = np.arange(1, self.n_causes + 1), np.atleast_1d(list(terminal))
        if not np.isin(terminal, causes).all():
            raise ValueError(
                f"terminal holds {listed(terminal)}, but the causes are {listed(causes)}."
            )
        ending = np.isin(causes, terminal)

        def view(curves: Curves, times: np.ndarray, start: np.ndarray | None) -> np.ndarray:
            counts, ended = curves.recorded_events(times, start, ending)
            return np.dstack([counts, ended])

        times, paths = self._times(times, options), _paths(options)
        if paths is None:
            values = self._table(input, times, view, options, self.n_causes + 1)[..., :-1]
        else:
            # The added time, the latest asked for, gives each row's whole terminal hazard.
            values = self._table(
                input, np.append(times, times.max()), view, options, self.n_causes + 1
            )
            reached = np.exp(-paths.earlier(values[-1, :, -1]))[:, None]
            values = paths.total((values[:-1, :, :-1] * reached).swapaxes(0, 1)).swapaxes(0, 1)
        return self._like(input, values.transpose(2, 0, 1), options)

    def predict_quantile(self, input: Any, q: Any, **options: Unpack[Options]) -> Any:
        """Return the time at which the risk reaches `q`, or `inf` if not within follow-up.

        The shape is (subjects,) for one `q`, and otherwise (subjects, len(q)).
        """
        levels = as_times(q, "q")[:, None]
        if not ((levels > 0) & (levels < 1)).all():
            raise ValueError(f"q must be above 0 and below 1, but is {q!r}.")
        _refuse_paths(options, "A quantile")
        values = self._table(
            input, np.zeros(1), lambda c, _, start: c.quantile(levels, start), options, len(levels)
        )
        return self._like(input, values.T if np.ndim(q) else values[0], options)

    def predict_median(self, input: Any, **options: Unpack[Options]) -> Any:
        """Return the median time to an event, or `inf` if not within follow-up: (subjects,)."""
        return self.predict_quantile(input, 0.5, **options)

    def predict_restricted_mean(
        self, input: Any, horizon: float | None = None, **options: Unpack[Options]
    ) -> Any:
        """Return the mean event-free time up to `horizon`, shape (subjects,).

        The default horizon is the end of follow-up.
        """
        _refuse_paths(options, "A restricted mean")
        span = np.zeros(1) if horizon is None else per_row(horizon, 1, "horizon")

        def view(curves: Curves, times: np.ndarray, start: np.ndarray | None) -> np.ndarray:
            end = np.maximum(times, self._scale.follow_up) if horizon is None else times
            return curves.restricted_mean(end, start)

        return self._like(input, self._table(input, span, view, options)[0], options)

    def log_likelihood(self, input: Any, target: Any, batch_size: int = _CHUNK) -> np.ndarray:
        """Return each row's log-likelihood, shape (n,), in the unit of the durations.

        That is the log hazard of its cause at its event, less the cumulative hazard over
        ``(entry, duration]``. An event at a time that many training rows share gets its mean
        density over the recording interval. The target's weights are not applied.
        """
        check_aligned(*leaves(input), *leaves(target))
        target = as_target(
            target, n_causes=self.n_causes, n_rows=_known_rows(input), need_events=False
        )
        opens, exits = self._scale.intervals(target)

        def score(inputs: Inputs, rows: slice) -> np.ndarray:
            start = None if target.entry is None else target.entry[None, rows]
            interval = opens[None, rows], exits[None, rows]
            return self._curves(inputs).log_likelihood(*interval, target.events[rows], start)

        return self._chunked(input, score, 1, {"batch_size": batch_size}, len(exits))[0]

    def _times(self, times: Any, options: Options) -> np.ndarray:
        if times is not None:
            return as_times(times)
        index = remaining_times(self._scale.index, options.get("conditional_after"))
        limit = options.get("max_duration")
        return index if limit is None else index[index <= limit]

    def _accumulated(self, input: Any, times: np.ndarray, options: Options) -> np.ndarray:
        values, paths = (
            self._table(input, times, Curves.cumulative_hazard, options),
            _paths(options),
        )
        return values if paths is None else paths.total(values.T).T

    def _hazard(self, input: Any, times: np.ndarray, options: Options) -> np.ndarray:
        def view(curves: Curves, times: np.ndarray, start: np.ndarray | None) -> np.ndarray:
            return curves.hazard(times).sum(axis=2) * (times >= self._scale.origin)

        values, paths = self._table(input, times, view, options), _paths(options)
        if paths is None:
            return values
        holds = (times[:, None] >= paths.start) & (times[:, None] < paths.stop)
        return paths.total((values * holds).T).T

    def _sampled(
        self, input: Any, times: np.ndarray, n_samples: int, options: Options
    ) -> np.ndarray:
        """Estimate the cumulative hazard from fresh draws at each time."""
        if any(options.get(name) is not None for name in ("conditional_after", "entry", "groups")):
            raise ValueError("n_time_samples cannot be combined with conditional_after or a path.")
        sampler = DHALoss(n_samples, self.loss.sampler)
        self._warn_if_unobserved(times)

        def estimate(inputs: Inputs, rows: slice) -> np.ndarray:
            n = count_rows(inputs)
            draws = (sampler.times(torch.full((n,), stop))[:, 1:] for stop in stops)
            return (
                np.stack([self._rates(inputs, d).sum(axis=2).mean(axis=0) for d in draws])
                * stops[:, None]
            )

        stops = self._scale.clock(times)
        with seeded(self.random_state, self.device):
            return self._chunked(input, estimate, len(times), options)

    def _table(
        self, input: Any, times: np.ndarray, view: View, options: Options, depth: int = 1
    ) -> np.ndarray:
        """Return `view` of every row, from the time that the row has survived or begins at."""
        after, paths = options.get("conditional_after"), _paths(options)
        check_aligned(*leaves(input), after, options.get("entry"), options.get("groups"))
        start = n_rows = None
        asked = times
        if paths is not None:
            start, n_rows = paths.start, len(paths.start)
        elif after is not None:
            start = as_times(after, "conditional_after")
            n_rows = len(start) if len(start) > 1 else None
            asked = np.append(times + start.min(), times + start.max())
        self._warn_if_unobserved(asked)

        def chunk(inputs: Inputs, rows: slice) -> np.ndarray:
            at, begin = times[:, None], None
            if start is not None:
                begin = start[None, rows] if n_rows else start[None]
                at = at + begin if paths is None else at.clip(begin, paths.stop[rows])
            return view(self._curves(inputs), at, begin)

        return self._chunked(input, chunk, len(times) * depth, options, n_rows)

    def _chunked(
        self,
        input: Any,
        function: Callable[[Inputs, slice], np.ndarray],
        row_size: int,
        options: Options,
        n_rows: int | None = None,
    ) -> np.ndarray:
        """Join `function` of each chunk along axis 1. `n_rows` is what other arguments imply."""
        if unknown := options.keys() - Options.__annotations__.keys():
            raise TypeError(f"Unexpected keyword {listed(unknown)}.")
        self._fitted_spec()
        known, done = _known_rows(input), 0
        mismatch = f"The covariates must have {n_rows} rows, to match the times given for each row."
        if known is not None and n_rows not in (None, known):
            raise ValueError(mismatch)
        check_prediction_size(known or 0, row_size)
        size = options.get("batch_size", max(1, min(self._CHUNK, 2**22 // row_size)))
        parts: list[np.ndarray] = []
        with evaluating(self.module, enabled=options.get("eval_", True)):
            for inputs in self._net_inputs(input, size):
                rows = slice(done, done := done + count_rows(inputs))
                check_prediction_size(done, row_size)
                if n_rows is not None and done > n_rows:
                    raise ValueError(mismatch)
                part = function(inputs, rows)
                if known in (None, done - rows.start):
                    parts.append(part)
                    continue
                if not parts:
                    parts.append(np.empty((len(part), known or 0, *part.shape[2:])))
                parts[0][:, rows] = part
        if not done or n_rows not in (None, done):
            raise ValueError(mismatch if done else "The DataLoader yields no rows.")
        return parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)

    def _warn_if_unobserved(self, times: np.ndarray) -> None:
        origin, rule = self._scale.origin, "Each subject's hazard is held at its value there."
        warn_past_follow_up(times.max(), self._scale.follow_up, rule)
        if 0 < times.max() < origin:
            warn(
                f"Time {times.max():g} is before the first training entry, {origin:g}, so the "
                "hazard is taken as 0. Times count from the origin, or from conditional_after.",
                ExtrapolationWarning,
            )

    def _like(self, input: Any, values: np.ndarray, options: Options) -> Any:
        if wants_numpy(input, options.get("numpy")):
            return values
        return torch.from_numpy(values).to("cpu" if options.get("to_cpu") else self.device)


def _known_rows(input: Any) -> int | None:
    first = leaves(input)[0]
    return None if isinstance(input, DataLoader) or not np.shape(first) else len(first)


def _paths(options: Options) -> Paths | None:
    if options.get("entry") is None and options.get("groups") is None:
        return None
    if options.get("conditional_after") is not None:
        raise ValueError("A path is conditional on its first entry. Leave out conditional_after.")
    return Paths(options.get("entry"), options.get("groups"))


def _refuse_paths(options: Options, what: str) -> None:
    if _paths(options) is not None:
        raise ValueError(f"{what} is not available along a path. Read it from predict_surv_df.")
