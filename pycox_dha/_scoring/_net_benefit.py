"""Decision curves: what acting on a model's risks would gain."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import as_times, check_level, listed
from pycox_dha._scoring._cohort import Estimate, Sample
from pycox_dha._scoring._hosts import Model, Rows
from pycox_dha._scoring._intervals import interval
from pycox_dha._scoring._predictions import Predictions
from pycox_dha._scoring._results import Record, against, as_table, reference_of
from pycox_dha._scoring._validation import CensoringChoice, Validation, prepare


def net_benefit(
    model: Model | Mapping[Any, Model],
    X: Rows,
    y: object,
    time: float,
    *,
    thresholds: ArrayLike | None = None,
    reference: Hashable | None = None,
    censoring: CensoringChoice = "auto",
    conditional_after: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    level: float = 0.95,
) -> pd.DataFrame:
    """Return the net benefit of treating everyone whose risk by `time` reaches each threshold.

    This is decision curve analysis. With a share P treated at the threshold q, among whom the
    observed risk is F::

        net benefit = P * (F - (1 - F) * q / (1 - q))

    It counts events caught for each person, less needless treatments at the rate that q implies.
    Treating nobody has a net benefit of 0.

    Parameters
    ----------
    model
        A fitted model, its predictions, or a dict of names and either, as in `score`.
    X : n rows, or None
        The held-out covariates, as the model takes them. Predictions need them only for the
        censoring weights.
    y : n rows
        The held-out outcome, in any form that `score` takes but start-stop rows and visits.
    time
        The horizon. An array of predictions is for this time.
    thresholds : optional
        The risks at which to treat, from 0 to below 1. The default is 10 to 99 round steps, up to
        the risk that 1% of the rows exceed.
    reference : optional
        The name of the model that the others in a dict are compared with. The default is the first.
    censoring
        Where the censoring weights come from, as in `score`. ``"km"`` is Kaplan-Meier, and
        ``"auto"`` also allows for columns of `X` that predict censoring.
    conditional_after : scalar or shape (n,), optional
        The time already survived. Only rows still followed then are scored, and horizons count from
        there.
    groups : shape (n,), optional
        The subject of each row. Intervals count a subject's rows as one.
    level
        The confidence of the intervals, between 0 and 1.

    Returns
    -------
    DataFrame
        Columns ``model`` (for a dict), ``cause`` (with competing risks), ``time``, ``threshold``,
        ``net_benefit``, ``lower``, ``upper``, the net benefit of ``treat_all`` and the share
        ``treated``. Then ``n``, ``events`` and ``at_risk`` among the treated, ``excluded``, and
        for a dict the differences, as in `score`. Net benefit is NaN where the treated rows'
        follow-up ends before the horizon.
    """
    check_level(level)
    if len(times := as_times(time, "time")) > 1:
        raise ValueError(f"time must be one horizon, but is {listed(times)}.")
    given = None if thresholds is None else np.unique(as_times(thresholds, "thresholds"))
    if given is not None and given[-1] >= 1:
        raise ValueError(f"thresholds are risks below 1, but reach {given[-1]:g}.")
    options = {"censoring": censoring, "groups": groups, "conditional_after": conditional_after}
    rows, sources = prepare(model, X, y, times, reference, **options)
    paired = isinstance(model, Mapping)
    return net_benefit_table(rows, sources, times, level, given, reference, paired)


def net_benefit_table(
    rows: Validation,
    sources: Mapping[Hashable, Predictions],
    times: np.ndarray,
    level: float,
    thresholds: np.ndarray | None = None,
    reference: Hashable | None = None,
    paired: bool = False,
) -> pd.DataFrame:
    """Return the table of `net_benefit`, with differences from the `reference` if `paired`."""
    reference = reference_of(sources, reference)
    records: dict[Hashable, list[Record]] = {name: [] for name in sources}
    for by_model in zip(*(rows.risks(source, times) for source in sources.values()), strict=True):
        sample, risks = by_model[0][0], dict(zip(sources, (r for _, r in by_model), strict=True))
        for threshold in _round_steps(list(risks.values())) if thresholds is None else thresholds:
            results = {
                name: _treating(sample, r >= threshold, threshold) for name, r in risks.items()
            }
            for name, (treated, share, gain) in results.items():
                record = {"model": name, "cause": sample.cause, "time": sample.time}
                record |= {"threshold": threshold, "net_benefit": gain.value}
                record["lower"], record["upper"] = interval(treated, gain, level)
                record["treat_all"] = (sample.observed.value - threshold) / (1 - threshold)
                record |= {"treated": share} | treated.counts._asdict()
                if paired:
                    other = None if name == reference else results[reference]
                    # A difference rests on the rows that either model treats.
                    wider = other[0] if other and other[1] > share else treated
                    record |= against(wider, gain, other and other[2], level)
                records[name].append(record)
    return as_table((r for part in records.values() for r in part), rows.n_causes, rows.note)


def _treating(sample: Sample, rows: np.ndarray, threshold: float) -> tuple[Sample, float, Estimate]:
    """Return the sample of the flagged `rows`, their share, and the gain of treating them."""
    treated, share = sample.within(rows), sample.baseline_mean(rows)
    if not treated.mass.any():
        return treated, 0.0, Estimate(0.0)
    risk = treated.observed
    gain = (risk.value - threshold) / (1 - threshold)
    influence = share.influence * gain + share.value * risk.influence / (1 - threshold)
    return treated, share.value, Estimate(share.value * gain, influence)


def _round_steps(risks: list[np.ndarray]) -> np.ndarray:
    top = np.clip(np.quantile(risks, 0.99, axis=1).max(), 1e-6, 0.99)
    per_unit = 10 ** -np.floor(np.log10(top / 10))
    return np.arange(1, int(top * per_unit) + 1) / per_unit
