"""What each strength of reweighting gains on held-out rows, at low and at high risk."""

import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from lifelines.exceptions import ConvergenceError, ConvergenceWarning
from numpy.typing import ArrayLike
from scipy import special
from scipy.sparse import coo_array, csgraph

from pycox_dha._data.checks import as_vector, check_aligned, check_count, check_level, listed, warn
from pycox_dha._data.subjects import assign_folds, likely_subjects
from pycox_dha._fitter import _newton
from pycox_dha._fitter._equation import Equation
from pycox_dha._fitter._fit import Fit
from pycox_dha._fitter._progress import Progress
from pycox_dha._fitter._sample import Sample, column_codes
from pycox_dha._maths.partial_likelihood import PartialLikelihood, Ties
from pycox_dha._maths.risk_sets import RiskSets, group_sums
from pycox_dha._maths.threads import one_blas_thread
from pycox_dha._maths.weights import AUTO_GAMMAS, HarmonicWeights

_LEAST_PENALIZER = 1e-6  # lets a fold do without a rare level, or without its events
_PRECISION = 1e-6  # in log risk, far below the noise between folds


class _HeldOut(NamedTuple):
    """Held-out rows, each of shape (m,), with their `scores` at each gamma, shape (m, gammas)."""

    rows: np.ndarray
    people: np.ndarray
    fold: np.ndarray
    is_low: np.ndarray
    scores: np.ndarray


@one_blas_thread()
def gamma_path(
    fit: Fit,
    df: pd.DataFrame,
    gammas: ArrayLike | None,
    cv: int,
    groups: ArrayLike | None,
    level: float,
    random_state: int | None,
) -> pd.DataFrame:
    """Return the table that `HarmonicCoxFitter.gamma_path` describes."""
    check_level(level)
    path = np.union1d(1, as_vector(AUTO_GAMMAS if gammas is None else gammas, "gammas"))
    if path[0] < 1 or len(path) < 2:
        raise ValueError(f"gammas must be at least 1, and not all 1, but are {gammas!r}.")
    sample = Sample.read(df, fit.roles)
    X = fit.design.matrix(sample.df)
    units = _units(sample, X, _group_codes(groups, df, sample))
    folds = _deal(sample, units, check_count(cv, "cv", 2), np.random.default_rng(random_state))
    # Risk is relative to the stratum's mean subject, as it is for the weights.
    mass, n_strata = sample.mass, len(sample.stratum_labels)
    means = group_sums(sample.strata, n_strata, mass, X) / np.bincount(sample.strata, mass)[:, None]
    X -= means[sample.strata]

    parts = []
    for fold, people in enumerate(folds):
        rest, rows = sample.people - people, np.flatnonzero(people)
        scores = X @ _coefficients(fit, sample, X, rest, path)
        is_low = _lower_half(scores[:, 0], mass * rest / sample.people)
        parts.append((rows, people[rows], np.full(len(rows), fold), is_low[rows], scores[rows]))
    held = _HeldOut(*map(np.concatenate, zip(*parts, strict=True)))
    if (failed := np.isnan(held.scores).any(axis=0)).any():
        warn(
            f"Some fold has no fixed point at gamma {listed(path[failed].round(2))}, so the gain "
            "there is NaN. The events are too few for it.",
            ConvergenceWarning,
        )

    tables = []
    for name, members in {"low": held.is_low, "high": ~held.is_low, "all": held.people > 0}.items():
        group = _HeldOut(*(field[members] for field in held))
        events = int(group.people @ sample.risk_sets.is_event[group.rows])
        gains = list(_gains(sample, group, units)) if events else [(np.nan, np.nan)] * len(path)
        labels = pd.DataFrame({"risk_group": name, "gamma": path, "events": events})
        tables.append(labels.join(pd.DataFrame(gains, columns=["gain", "se"])))
    table = pd.concat(tables, ignore_index=True)
    margin = table["se"] * special.stdtrit(table["events"] - 1, (1 + level) / 2)
    table = table.assign(lower=table["gain"] - margin, upper=table["gain"] + margin)
    table.attrs["level"] = level
    return table


def _group_codes(groups: ArrayLike | None, df: pd.DataFrame, sample: Sample) -> list[np.ndarray]:
    if groups is None:
        return []
    check_aligned(df, groups)
    if np.shape(groups) != (len(df),):
        raise ValueError(
            f"groups needs one value for each of {len(df)} rows, but has shape {np.shape(groups)}."
        )
    return [column_codes(pd.DataFrame({"groups": np.asarray(groups)[sample.kept]}), ("groups",))[0]]


def _units(sample: Sample, X: np.ndarray, groups: list[np.ndarray]) -> np.ndarray:
    """Number the sets of rows that share a fold, (n,). -1 marks a count of unrelated people."""
    n, joined = len(X), None
    if groupings := [*groups, *sample.units.values()]:
        rows = np.concatenate([np.flatnonzero(codes >= 0) for codes in groupings])
        nodes = np.concatenate([codes[codes >= 0] + n * i for i, codes in enumerate(groupings, 1)])
        graph = coo_array((np.ones(len(rows)), (rows, nodes)), (nodes.max() + 1,) * 2)
        joined = pd.factorize(csgraph.connected_components(graph, directed=False)[1][:n])[0]
    if sample.counts is not None:
        return np.full(n, -1) if joined is None else joined
    return likely_subjects([X], replace(sample.outcome, subjects=joined))


def _deal(
    sample: Sample, units: np.ndarray, n_folds: int, random: np.random.Generator
) -> Iterator[np.ndarray]:
    """Yield how many people of each row each fold holds out, shape (n,)."""
    is_event = sample.risk_sets.is_event
    split = units[0] < 0
    with_events = sample.people @ is_event if split else len(np.unique(units[is_event]))
    if with_events < n_folds:
        raise ValueError(
            f"cv={n_folds} needs as many independent subjects, clusters or matched sets with an "
            f"event, but there are {with_events:.0f}."
        )
    if split:
        yield from random.multinomial(sample.people.astype(np.int64), [1 / n_folds] * n_folds).T
    else:
        outcome = replace(sample.outcome, subjects=units)
        folds = assign_folds(outcome, n_folds, int(random.integers(2**32)))
        yield from (sample.people * (folds == fold) for fold in range(n_folds))


def _coefficients(
    fit: Fit, sample: Sample, X: np.ndarray, people: np.ndarray, path: np.ndarray
) -> np.ndarray:
    """Fit so many `people` of each row at each gamma, (p, gammas). NaN marks no fixed point."""
    roles, settings, kept = fit.roles, fit.settings, people > 0
    df = sample.df[roles.columns][kept].copy()
    if roles.frequency is not None:
        df[roles.frequency] = people[kept]
    penalizer = np.maximum(settings.penalizer, _LEAST_PENALIZER)
    l1_ratio = settings.l1_ratio * np.any(settings.penalizer)
    with warnings.catch_warnings(action="ignore"):  # The whole sample has given its warnings.
        part = Sample.read(df, roles)
    equation = Equation(part, X[kept], fit.design.names, penalizer, l1_ratio)
    progress, found = Progress(None, _PRECISION, False), np.full((len(path), X.shape[1]), np.nan)
    found[0] = start = _newton.solve_unweighted(equation, np.zeros(X.shape[1]), progress).coef
    for i, gamma in enumerate(path[1:], 1):
        try:
            harmonic = HarmonicWeights(gamma, settings.eps)
            found[i] = start = _newton.solve_harmonic(equation, start, harmonic, progress).coef
        except ConvergenceError:
            break
    return (found / equation.scales).T


def _lower_half(scores: np.ndarray, mass: np.ndarray) -> np.ndarray:
    """Mark the scores below the median under `mass`. Ties there join the smaller side."""
    median = np.quantile(scores, 0.5, weights=mass, method="inverted_cdf")
    below, above = scores < median, scores > median
    return ~above if mass @ below <= mass @ above else below


def _gains(sample: Sample, held: _HeldOut, units: np.ndarray) -> Iterator[tuple[float, float]]:
    """Yield the gain in log partial likelihood per event over the first gamma, and its error.

    A risk set holds rows of one fold and stratum. The error is the infinitesimal jackknife's: a
    row's weight moves the likelihood by its own event term, less the events expected of it. A few
    events can agree by chance, so it is never below what the plain model expects.
    """
    outcome = sample.outcome.take(held.rows)
    strata = pd.factorize(held.fold * len(sample.stratum_labels) + sample.strata[held.rows])[0]
    sets, weights = RiskSets(outcome, strata), outcome.weights_or_one * held.people
    ties, events, units = Ties(sets, held.people), weights * sets.is_event, units[held.rows]
    mean_weight = np.average(outcome.weights_or_one, weights=events)

    def at(scores: np.ndarray, X: np.ndarray) -> tuple[PartialLikelihood, np.ndarray]:
        risks = weights * np.exp(scores)
        at_risk = np.where(sets.events(weights) > 0, sets.at_risk(risks), 1)
        expected = risks * sets.while_at_risk(sets.events(weights) / at_risk)
        terms = events * (scores - np.log(at_risk[sets.last])) - expected
        return PartialLikelihood(ties, X, scores, weights, risks), terms

    changes = held.scores - held.scores[:, :1]
    plain, plain_terms = at(held.scores[:, 0], changes)
    for scores, least in zip(held.scores.T, plain.information.diagonal(), strict=True):
        likelihood, terms = at(scores, changes)
        terms -= plain_terms
        terms -= events * terms.sum() / events.sum()
        sums = terms / np.sqrt(held.people) if units[0] < 0 else np.bincount(units, terms)
        error = np.sqrt(np.maximum(sums @ sums, mean_weight * least))
        yield (likelihood.value - plain.value) / events.sum(), error / events.sum()
