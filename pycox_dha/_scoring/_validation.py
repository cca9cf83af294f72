"""Held-out rows with their censoring weights, against which any predictions can be scored."""

import copy
import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import (
    as_pandas,
    as_times,
    as_vector,
    listed,
    per_row,
    refuse_rows,
    require_columns,
    warn,
)
from pycox_dha._data.outcome import Outcome, as_outcome, require_events
from pycox_dha._data.subjects import likely_subjects
from pycox_dha._scoring._censoring import KAPLAN_MEIER, Censoring, by_covariates, by_model
from pycox_dha._scoring._cohort import Cohort, Sample, Study
from pycox_dha._scoring._fitting import fit_model, is_unfitted
from pycox_dha._scoring._forecast import Samples
from pycox_dha._scoring._hosts import (
    Model,
    Rows,
    as_arrays,
    check_same_rows,
    columns_read,
    count_rows,
    take_rows,
)
from pycox_dha._scoring._plan import Plan, make_plan, reached
from pycox_dha._scoring._predictions import Predictions, check_causes
from pycox_dha._scoring._predictors import Predictors

type CensoringChoice = Any  # "auto", "km", columns, each row's end of follow-up, or a model
_ROUNDING = 2.5e-7  # of a time that was once in single precision


class Validation:
    """Fits the censoring model once. The arguments are those of `evaluation.score`.

    Parameters
    ----------
    times : optional
        Horizons, to which a duration less `conditional_after` is rounded if it nearly equals one.
    stand_in : optional
        Covariates in which to recognise copies of a row, if `X` is None.
    sources, named : optional
        Predictions for `X`, or the names of columns. The columns that those read, or these, were
        known at the start. With neither, all columns are taken to be.

    Attributes
    ----------
    rows : shape (n,)
        The positions of the scored rows: all, or those still followed at `conditional_after`.
        Every other array of rows, given or returned, has just these.
    given : Outcome
        Their outcome on the user's time axis, observed from `conditional_after`.
    outcome : Outcome
        The same with times counted from there, and observed from `start`.
    after : shape (n,), or None
    likelihood_only
        What the outcome has that only the likelihood can score, if it has any such thing.
    start
        With delayed entry, when sqrt(n) rows have entered. An event among fewer would take over the
        weights, so scores are for those who are event-free then.
    """

    def __init__(
        self,
        X: Rows,
        y: object,
        *,
        censoring: CensoringChoice = "auto",
        groups: ArrayLike | None = None,
        conditional_after: ArrayLike | None = None,
        times: ArrayLike | None = None,
        stand_in: Rows = None,
        sources: Sequence[Predictions] = (),
        named: Collection[Hashable] | None = None,
    ) -> None:
        check_same_rows(X, y, groups, conditional_after)
        known = stand_in if X is None else X
        n_rows = None if known is None else count_rows(known)
        whole = as_outcome(y, n_causes=None, n_rows=n_rows, groups=groups, intervals=True)
        self.n_causes, self.n_given = int(whole.events.max()), len(whole)
        self.rows, self.given = np.arange(len(whole)), whole
        self.after: np.ndarray | None = None
        self.outcome, self.start, self.likelihood_only = whole, 0.0, _likelihood_only(whole)
        self._times = np.empty(0) if times is None else as_times(times)
        if conditional_after is not None:
            self._condition(per_row(conditional_after, len(whole), "conditional_after"))
        if (entry := self.outcome.entry) is not None and not self.likelihood_only:
            self.start = float(np.sort(entry)[int(np.sqrt(len(entry) - 1))])
        if entry is not None and self.start:
            entry, weights = entry * (entry > self.start), self.outcome.weights_or_one
            weights = weights * (self.outcome.durations > self.start)
            self.outcome = replace(
                self.outcome, entry=entry if entry.any() else None, weights=weights
            )
        self._X, self._known = X, known
        if only := isinstance(censoring, list) and all(isinstance(c, str) for c in censoring):
            require_columns(pd.DataFrame(as_pandas(X)), censoring)
            named, sources, censoring = censoring, (), "auto"
        elif sources:
            named, sources = _said_to_read(sources, X)
        self.predictors = Predictors(X, self.rows, self.outcome, self.after, named, sources, only)
        self._choice = self._checked(censoring, y)
        self._horizons: dict[float, tuple[Censoring, np.ndarray]] = {}
        self._cohorts: dict[Censoring, Cohort] = {}
        self._samples: dict[tuple[float | None, int | None], Sample] = {}

    @cached_property
    def units(self) -> np.ndarray:
        """A number for each row, which a subject's rows and likely copies share."""
        outcome = self.given
        if self._known is None:
            return np.arange(len(outcome)) if outcome.subjects is None else outcome.subjects
        arrays = [array[self.rows] for array in as_arrays(self._known)]
        if outcome.entry is not None:  # Only `groups` can say that rows make up one history.
            arrays, outcome = [*arrays, outcome.entry[:, None]], replace(outcome, entry=None)
        return likely_subjects(arrays, outcome)

    @cached_property
    def censoring(self) -> Censoring:
        """The fitted censoring model."""
        choice, outcome = "km" if self.likelihood_only else self._choice, self.outcome
        predictors = self.predictors
        if isinstance(choice, np.ndarray):
            return by_covariates(outcome, predictors, self.units, choice)
        if isinstance(choice, str):
            is_plain = choice == "km" or (self._X is None and self.after is None)
            return KAPLAN_MEIER if is_plain else by_covariates(outcome, predictors, self.units)
        if not is_unfitted(choice):
            source = Predictions(choice, self._X)
            return by_model(outcome, self.predictions(source, start=0.0))
        X = take_rows(self._X, self.rows)
        if isinstance(table := as_pandas(X), pd.DataFrame) and (leaks := predictors.leaks()):
            X = table.drop(columns=leaks, errors="ignore")
        # An event leaves just before any censoring at its own time.
        durations = outcome.durations * (1 - _ROUNDING * (outcome.events > 0))
        exits = Outcome(durations, (outcome.events == 0) * 1, None, outcome.weights)
        if not exits.events.any():
            return KAPLAN_MEIER
        return by_model(outcome, Predictions(fit_model(choice, X, exits, outcome.subjects, 0), X))

    @property
    def note(self) -> str:
        """What the weights are, in words."""
        note = self.censoring.note + f", from time {self.start:g}" * bool(self.start)
        others = self.predictors.left_out
        return note + f". Left out, as perhaps recorded later: {listed(others)}" * bool(others)

    def plan(
        self,
        metrics: str | Sequence[str] | None,
        times: ArrayLike | None,
        grid: ArrayLike | None = None,
        parts: Sequence[Outcome] = (),
    ) -> Plan:
        """Plan the scores, at times that these rows reach, and any training or test `parts`."""
        parts = [self.outcome, *parts]
        return make_plan(
            self.outcome, parts, metrics, times, grid, self.n_causes, self.likelihood_only
        )

    def predictions(
        self, source: Predictions, start: float | None = None, copies: int = 1
    ) -> Predictions:
        """Return what `source` predicts for the scored rows, from their start.

        It is of all rows, or of so many `copies` of them, end to end.
        """
        if source.n_rows != copies * self.n_given:
            raise ValueError(
                f"y has {self.n_given} rows, but the predictions have {source.n_rows}."
            )
        if len(self.rows) < self.n_given:
            source = source.take((self.n_given * np.arange(copies)[:, None] + self.rows).ravel())
        after = None if self.after is None else np.tile(self.after, copies)
        return source.given(after, self.start if start is None else start)

    def take(self, rows: np.ndarray, times: Iterable[float]) -> Self:
        """Return the validation of these ascending `rows` of `X`, at horizons among `times`.

        It keeps the censoring model of all rows, and has a product-limit estimate of its own.
        """
        kept, positions = np.intersect1d(self.rows, rows, return_indices=True)[1:]
        part, horizons = copy.copy(self), {time: self.weights_at(time) for time in times}
        part.rows, part.n_given, part._cohorts, part._samples = positions, len(rows), {}, {}
        part.given, part.outcome = self.given.take(kept), self.outcome.take(kept)
        part.after = None if self.after is None else self.after[kept]
        part.units = pd.factorize(self.units[kept])[0]
        models = {model: model.take(kept) for model in {model for model, _ in horizons.values()}}
        part._horizons = {time: (models[m], flags[kept]) for time, (m, flags) in horizons.items()}
        return part

    def weights_at(self, time: float) -> tuple[Censoring, np.ndarray]:
        """Return the censoring model for a horizon, and flag the rows that could be followed to it.

        A smooth model blurs the edge between the others and those, so those get a new fit.
        """
        if time not in self._horizons:
            model, outcome = self.censoring, self.outcome
            kept = model.followable(outcome, time)
            ends = np.full(len(kept), np.inf) if model.ends is None else model.ends
            if isinstance(self._choice, str | np.ndarray) and (~kept & (ends >= time)).any():
                durations, entry = outcome.durations.clip(max=time), outcome.entry
                events = outcome.events * (outcome.durations <= time)
                weights = outcome.weights_or_one * kept * (outcome.entry_or_zero < time)
                entry = None if entry is None else entry * (weights > 0)
                so_far = Outcome(durations, events, entry, weights)
                model = by_covariates(so_far, self.predictors, self.units, ends)
            self._horizons[time] = model, kept
        return self._horizons[time]

    def sample(self, time: float | None, cause: int | None = 1) -> Sample:
        """Return the weighted outcomes at a horizon, or with no `time` the plain ones.

        With no `cause` either, they are the likelihood's, which counts the rows before `start`.
        """
        if (time, cause) not in self._samples:
            mass = (self.given if cause is None else self.outcome).weights_or_one
            model, kept = (KAPLAN_MEIER, mass > 0) if time is None else self.weights_at(time)
            cohort = self._cohort(model, mass * kept)
            horizon, n_excluded = np.inf if time is None else time, np.count_nonzero(mass * ~kept)
            self._samples[time, cause] = Sample(cohort, horizon, cause, int(n_excluded))
        return self._samples[time, cause]

    def repeated(self, copies: np.ndarray) -> Samples:
        """Return `sample` for so many copies of each row, as in a resample or a risk group.

        Its estimates have values, and no influences.
        """

        @cache
        def copied(whole: Cohort) -> Cohort:
            return Cohort(whole.study, whole.mass * copies, with_influence=False)

        @cache
        def sample(time: float | None, cause: int | None) -> Sample:
            whole = self.sample(time, cause)
            return Sample(copied(whole.cohort), whole.time, cause, whole.n_excluded)

        return sample

    def risks(self, source: Predictions, times: ArrayLike) -> Iterator[tuple[Sample, np.ndarray]]:
        """Yield the sample and the risks, shape (n,), for each cause and each distinct time."""
        if self.likelihood_only:
            raise ValueError(
                f"Risks by a horizon are not valid with {self.likelihood_only}. Use `score`, which "
                "gives the held-out log-likelihood."
            )
        times = reached(times, self.outcome.durations.max())
        risks = (1 - source.at(times).astype(float)).clip(0, 1)
        check_causes(len(risks), self.n_causes)
        for cause, column in np.ndindex(self.n_causes, len(times)):
            yield self.sample(times[column], cause + 1), risks[cause, column]

    def _cohort(self, model: Censoring, mass: np.ndarray) -> Cohort:
        """Return the cohort of this `mass`. Horizons and causes mostly share one."""
        last = self._cohorts.get(model)
        if last is None or not np.array_equal(last.mass, mass):
            study = Study(self.outcome, model, self.units) if last is None else last.study
            last = self._cohorts[model] = Cohort(study, mass)
        return last

    def _condition(self, after: np.ndarray) -> None:
        self.rows = np.flatnonzero((self.given.durations > after) | (after == 0))
        if not len(self.rows):
            raise ValueError(
                "No row is followed past its conditional_after. Count the durations in y from the "
                "origin, and not from there."
            )
        given, self.after = require_events(self.given.take(self.rows)), after[self.rows]
        entry = np.maximum(given.entry_or_zero, self.after)
        self.given = replace(given, entry=entry if entry.any() else None)
        left, late = _from(self.after, given.durations, self._times), entry - self.after
        self.outcome = replace(given, durations=left, entry=late if late.any() else None)

    def _checked(self, censoring: CensoringChoice, y: object) -> CensoringChoice:
        """Return the choice of censoring model, with known ends as an array on our time axis."""
        if isinstance(censoring, str) and censoring in ("auto", "km"):
            return censoring
        if censoring is None or np.isscalar(censoring):
            raise ValueError(
                "censoring must be 'auto', 'km', each row's end of follow-up, a list of columns, "
                f"or a model of the time to censoring, but is {censoring!r}."
            )
        if self.outcome.entry is not None:
            raise ValueError("With delayed entry, censoring must be 'auto', 'km' or columns.")
        is_vector = isinstance(censoring, list | tuple) or hasattr(censoring, "__array__")
        if isinstance(censoring, pd.DataFrame) or not is_vector:
            return censoring
        check_same_rows(self._X, y, censoring)
        ends = as_vector(censoring, "censoring")
        if len(ends) != self.n_given:
            raise ValueError(
                f"censoring has {len(ends)} ends of follow-up for {self.n_given} rows."
            )
        ends, durations = ends[self.rows], self.given.durations
        advice = "Give the time at which follow-up would have ended, on the axis of the durations."
        refuse_rows(
            ends < durations * (1 - _ROUNDING), ends, "censoring is before the duration", advice
        )
        if (ends <= durations)[self.given.events > 0].all() and len(np.unique(ends)) > 2:
            raise ValueError(f"censoring equals the duration of every event. {advice}")
        left = ends if self.after is None else _from(self.after, ends, self._times)
        return np.where(ends > durations * (1 + _ROUNDING), left, self.outcome.durations)


def _said_to_read(
    sources: Sequence[Predictions], X: Rows
) -> tuple[set[Hashable] | None, list[Predictions]]:
    """Return the columns that the models say they read, or None for all, and the other sources."""
    if not isinstance(frame := as_pandas(X), pd.DataFrame):
        is_read = any(source.model is not None for source in sources)
        return (None, []) if is_read else (set(), list(sources))
    said = [[] if each.model is None else columns_read(each.whole, frame) for each in sources]
    silent = [source for source, names in zip(sources, said, strict=True) if not names]
    return set().union(*said), silent


def _from(after: np.ndarray, ends: np.ndarray, horizons: np.ndarray) -> np.ndarray:
    """Return ``ends - after``, in which rounding must not leave 0.8 - 0.7 short of 0.1."""
    left = ends - after
    for horizon in horizons:
        left[np.abs(left - horizon) <= _ROUNDING * ends] = horizon
    return left


def _likelihood_only(outcome: Outcome) -> str | None:
    if outcome.upper is not None:
        return "interval censoring ('lower' and 'upper')"
    if outcome.entry is None:
        return None
    if outcome.subjects is None and _continues(outcome.entry[outcome.entry > 0], outcome.durations):
        return "rows that start where others end (if each is its own subject, say so in `groups`)"
    if outcome.subjects is not None and outcome.subjects.max() + 1 < len(outcome):
        return "start-stop rows (to score forecasts from them, see `landmark_table`)"
    return None


def _continues(entry: np.ndarray, exits: np.ndarray) -> bool:
    """Tell whether each entry has an exit of its own at that time, and not by mere ties."""
    ending = pd.Series(exits).value_counts().sort_index()

    def matched(times: np.ndarray) -> float:
        starting = pd.Series(times).value_counts()
        return np.minimum(starting, ending.reindex(starting.index, fill_value=0)).sum() / len(times)

    step = np.diff(ending.index).min(initial=np.inf)
    return len(np.unique(entry)) >= 10 and matched(entry) > 0.99 and matched(entry + step) < 0.9


def prepare(
    model: Model | Mapping[Any, Model],
    X: Rows,
    y: object,
    times: np.ndarray | None,
    reference: Hashable | None = None,
    **options: Any,
) -> tuple[Validation, dict[Hashable, Predictions]]:
    """Return the held-out rows, and the predictions of each model. A lone one is named None."""
    models = model if isinstance(model, Mapping) else {None: model}
    if not models:
        raise ValueError("The dict of models is empty.")
    if reference is not None and reference not in models:
        names = f"one of {listed(models)}" if models is model else "left out for one model"
        raise ValueError(f"reference must be {names}, but is {reference!r}.")
    sources = {name: Predictions(each, X, y, times) for name, each in models.items()}
    table = next(iter(sources.values())).table
    stand_in = None if table is None else table.values[:, -1].T
    rows = Validation(X, y, times=times, stand_in=stand_in, sources=[*sources.values()], **options)
    scored = {name: rows.predictions(source) for name, source in sources.items()}
    if rows.n_causes == 1 and not rows.likelihood_only and not _has_flags(y):
        rows.n_causes += all(_lacks_a_cause(source, rows.outcome) for source in scored.values())
    return rows, scored


def _has_flags(y: Any) -> bool:
    """Tell whether the events are True and False, which name no cause."""
    if isinstance(y, Outcome | Mapping):
        y = [y.events if isinstance(y, Outcome) else y.get("event", [])]
    elif isinstance(table := as_pandas(y), pd.DataFrame):
        y = [table.get("event", [])]
    elif isinstance(y, np.ndarray):
        y = [y[name] for name in y.dtype.names or ()]
    return any(pd.api.types.infer_dtype(np.ravel(part)[:99]) == "boolean" for part in y)


def _lacks_a_cause(source: Predictions, outcome: Outcome) -> bool:
    """Tell whether a model has causes besides the first, and warn if they should have been seen."""
    if source.model is None or len(source.first_row(0.0).values) == 1:
        return False
    time = np.median(outcome.durations, keepdims=True)
    with warnings.catch_warnings(action="ignore"):  # Scoring gives them.
        expected = np.sum((1 - source.at(time)[1:, 0]) * (outcome.durations >= time))
    if expected > 10:
        warn(
            f"No row has a cause other than 1, though the model expects over {expected:.0f}. If 1 "
            "stands for any event, code each event by its cause.",
            UserWarning,
        )
    return True
