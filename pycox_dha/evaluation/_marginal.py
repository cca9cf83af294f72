"""The observed risk of a group of rows, which uses no covariates."""

import numpy as np
from scipy.special import ndtri

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.risk_sets import RiskSets


def observed_risk(outcome: Outcome, cause: int, time: float, level: float) -> tuple[float, ...]:
    """Return the Aalen-Johansen incidence of `cause` by `time`, and its lower and upper bounds.

    With one cause this is 1 minus Kaplan-Meier, with Greenwood's variance on the log-log scale.
    All three are NaN if follow-up ends before `time` with someone still free of any event.
    """
    sets, ones = RiskSets(outcome), np.ones(len(outcome))
    passed = sets.times <= time
    at_risk, events = sets.at_risk(ones)[passed], sets.events(ones)[passed]
    cases = sets.events(ones * (outcome.events == cause))[passed]
    survival = np.cumprod(np.append(1.0, 1 - events / at_risk))
    if sets.times[-1] < time and survival[-1] > 0:
        return np.nan, np.nan, np.nan
    gains = survival[:-1] * cases / at_risk
    risk, tail = float(gains.sum()), (1 - level) / 2
    # At 0 and 1 the variance is 0, so the exact binomial bound stands in.
    if risk == 0:
        return 0.0, 0.0, 1 - tail ** (1 / max(np.sum(outcome.durations >= time) + events.sum(), 1))
    if risk > 1 - 1e-12:
        return 1.0, tail ** (1 / cases.sum()), 1.0
    to_come = risk - gains.cumsum()
    variance = np.sum(
        to_come**2 * events / (at_risk * np.maximum(at_risk - events, 1))
        + gains * survival[:-1] * (at_risk - cases) / at_risk**2
        - 2 * to_come * gains / at_risk
    )
    stretch = np.exp(ndtri(tail) * np.sqrt(max(variance, 0)) / ((1 - risk) * np.log1p(-risk)))
    return risk, 1 - (1 - risk) ** (1 / stretch), 1 - (1 - risk) ** stretch
