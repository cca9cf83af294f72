"""Scores of fitted models, with intervals and paired differences."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, check_count, check_level
from pycox_dha._data.outcome import as_outcome
from pycox_dha._scoring._cohort import Estimate
from pycox_dha._scoring._forecast import Forecast, Key
from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha._scoring._intervals import DIFFERENCE, LEAST_SUPPORT, interval
from pycox_dha._scoring._metrics import METRICS
from pycox_dha._scoring._plan import Plan
from pycox_dha._scoring._predictions import Predictions
from pycox_dha._scoring._results import Record, against, as_table, reference_of
from pycox_dha._scoring._validation import CensoringChoice, Validation, prepare


def score(
    model: Model | Mapping[Any, Model],
    X: Rows,
    y: object,
    *,
    y_train: object = None,
    times: ArrayLike | None = None,
    grid: ArrayLike | None = None,
    metrics: str | Sequence[str] | None = None,
    reference: Hashable | None = None,
    censoring: CensoringChoice = "auto",
    conditional_after: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    n_bootstrap: int = 0,
    level: float = 0.95,
    random_state: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Score fitted models, or their predictions, on held-out rows.

    Parameters
    ----------
    model
        A fitted model of this package, pycox, lifelines, scikit-survival or hazardous, also inside
        a pipeline or search. Or its predictions: a time x subject DataFrame of survival, survival
        at `times` with shape (n, times), or incidences with shape (n, causes, times). Or a dict of
        names and any of these.
    X : n rows, or None
        The held-out covariates, as the model takes them. Predictions need them only for the
        censoring weights.
    y : n rows
        The held-out outcome: ``(durations, events)``, a `Target`, a structured array, or a
        DataFrame with ``duration``, ``event`` and optionally ``entry`` and ``weights``.
    y_train : optional
        The training outcome. It only keeps the horizons within the training follow-up.
    times : optional
        The horizons: the times by which risk is scored. The default is the quartiles of the event
        times in `y`.
    grid : optional
        The times that ``integrated_brier`` averages over. The default is 100 evenly spaced times
        from 0 to the last horizon, or `times` for predictions given only at `times`.
    metrics : str or list of str, optional
        Any of ``uno_c``, ``brier``, ``auc``, ``integrated_brier``, ``c_index``, ``antolini_c``,
        ``log_likelihood``, ``ipa``, ``observed_expected``, ``calibration_slope`` and ``ici``. The
        default is all that are valid for the outcome and the model. Competing risks rule out
        ``c_index`` and ``antolini_c``. Start-stop rows and visits allow only the likelihood.
    reference : optional
        The name of the model that the others in a dict are compared with. The default is the first.
    censoring
        Where the weights come from that let the rows still followed stand for the censored ones:

        - ``"km"``: the Kaplan-Meier estimate of censoring.
        - ``"auto"``: the same, but allowing for columns of `X` that predict censoring, among those
          that a model reads and any date of enrolment.
        - A list of names: the columns to choose among.
        - An array of shape (n,): each row's known end of follow-up.
        - A model of the time to censoring. A copy is fitted on these rows, unless it is fitted.
    conditional_after : scalar or shape (n,), optional
        The time already survived. Only rows still followed then are scored. `times` and an array of
        predictions count from there, and `y` and a DataFrame from the origin.
    groups : shape (n,), optional
        The subject of each row. Intervals count a subject's rows as one, as they do likely copies
        of a row, and the likelihood is a mean over subjects.
    n_bootstrap
        The number of resamples behind percentile intervals. With 0, the intervals come from
        influence functions, which is much faster.
    level
        The confidence of the intervals, between 0 and 1.
    random_state
        Seeds the resamples. Models scored with the same seed get the same resamples.

    Returns
    -------
    DataFrame
        Columns ``metric``, ``cause`` (with competing risks), ``time``, ``value``, ``lower`` and
        ``upper``; then the rows that were scored (``n``), that had the event (``events``), that
        reached the horizon (``at_risk``), and that never could have (``excluded``). A dict adds
        ``model``, and its ``difference`` from the reference with ``difference_lower``,
        ``difference_upper`` and ``p_value``. ``attrs["censoring"]`` describes the weights.
    """
    check_count(n_bootstrap, "n_bootstrap", least=0)
    check_level(level)
    times = None if times is None else as_times(times)
    options = {"censoring": censoring, "groups": groups, "conditional_after": conditional_after}
    rows, sources = prepare(model, X, y, times, reference, **options)
    parts = [] if y_train is None else [as_outcome(y_train, n_causes=None, intervals=True)]
    plan = rows.plan(metrics, times, grid, parts)
    plans = {name: _fitted_to(plan, source, times, grid) for name, source in sources.items()}
    for name, source in sources.items():
        if y_train is None or source.model is None or rows.after is not None:
            source.warn_past(plans[name].horizons)
    paired = isinstance(model, Mapping)
    return score_table(rows, sources, plans, level, reference, paired, n_bootstrap, random_state)


def score_table(
    rows: Validation,
    sources: Mapping[Hashable, Predictions],
    plans: Mapping[Hashable, Plan],
    level: float,
    reference: Hashable | None,
    paired: bool,
    n_bootstrap: int = 0,
    random_state: int | np.random.Generator | None = 0,
) -> pd.DataFrame:
    """Return the table of `score`, with differences from the `reference` if `paired`."""
    rng = np.random.default_rng(random_state)
    state, reference = rng.bit_generator.state, reference_of(sources, reference)
    records: dict[Hashable, list[Record]] = {name: [] for name in sources}
    baseline: dict[Key, tuple[Estimate, np.ndarray]] = {}
    for name in dict.fromkeys([reference, *sources]):
        forecast = Forecast(sources[name], plans[name], rows.outcome, rows.given)
        rng.bit_generator.state = state
        draws = _resampled(forecast, rows, n_bootstrap, rng)
        for key, sample, estimate in forecast.scores(rows.sample):
            limits = interval(sample, estimate, level, METRICS[key.metric].scale)
            resamples = n_bootstrap and sample.support >= LEAST_SUPPORT
            if resamples:
                limits = _percentiles(draws[key], level)
            record = {"model": name, **key._asdict(), "value": estimate.value}
            record |= dict(zip(("lower", "upper"), limits, strict=True)) | sample.counts._asdict()
            if paired:
                other, other_draws = baseline.get(key, (None, np.empty(0)))
                record |= against(sample, estimate, other, level)
                if resamples and other:
                    limits = _percentiles(draws[key] - other_draws, level)
                    record |= dict(zip(DIFFERENCE[1:3], limits, strict=True))
                if name == reference:
                    baseline[key] = estimate, draws.get(key, np.empty(0))
            records[name].append(record)
    note = rows.note if any(len(plan.horizons) for plan in plans.values()) else None
    everything = (record for part in records.values() for record in part)
    return as_table(everything, plans[reference].n_causes, note)


def _fitted_to(
    plan: Plan, source: Predictions, times: np.ndarray | None, grid: ArrayLike | None
) -> Plan:
    """Fit `plan` to predictions that exist only at `times`."""
    index = None if source.table is None else source.table.breaks
    if index is None or times is None or not np.isin(index, times).all():
        return plan
    if plan.optional:
        return plan.without("grid", "curves")
    if plan.reads("curves"):
        raise ValueError(
            "c_index and antolini_c need whole curves, but the predictions are only at `times`. "
            "Give the model, or a time x subject DataFrame, and leave `times` out."
        )
    if not plan.reads("grid"):
        return plan
    points = plan.times if grid is None else plan.grid
    if len(points) < 2 or not np.isin(points, times).all():
        raise ValueError(
            "integrated_brier needs predictions at two or more times, and at each time of `grid`."
        )
    return plan._replace(grid=points)


def _resampled(
    forecast: Forecast, rows: Validation, n_draws: int, rng: np.random.Generator
) -> dict[Key, np.ndarray]:
    """Return each score in each resample of the subjects."""
    draws: dict[Key, list[float]] = {}
    for _ in range(n_draws):
        n_units = rows.units.max() + 1
        copies = np.bincount(rng.integers(n_units, size=n_units), minlength=n_units)
        for key, _, estimate in forecast.scores(rows.repeated(copies[rows.units])):
            draws.setdefault(key, []).append(estimate.value)
    return {key: np.array(values) for key, values in draws.items()}


def _percentiles(draws: np.ndarray, level: float) -> tuple[float, float]:
    lower, upper = pd.Series(draws).quantile([(1 - level) / 2, (1 + level) / 2])
    return lower, upper
