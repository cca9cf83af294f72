"""Several models, compared within groups of low to high risk."""

from collections.abc import Hashable, Mapping
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from pycox_dha._data.checks import check_count, listed
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._scoring._baseline import expected_events
from pycox_dha._scoring._calibration import quantile_groups
from pycox_dha._scoring._comparison import Comparison, noted, prepare_comparison, run_folds
from pycox_dha._scoring._fitting import Matrix
from pycox_dha._scoring._folds import Folds
from pycox_dha._scoring._hosts import Model, Rows, take_rows
from pycox_dha._scoring._results import Record
from pycox_dha._scoring._validation import CensoringChoice


def compare_risk_groups(
    models: Mapping[Any, Model],
    X: Rows,
    y: object,
    *,
    group_by: Hashable | None = None,
    n_groups: int = 10,
    times: ArrayLike | None = None,
    censoring: CensoringChoice = "auto",
    conditional_after: ArrayLike | None = None,
    groups: ArrayLike | None = None,
    cv: Folds = 5,
    n_repeats: int = 2,
    n_jobs: int | None = None,
    verbose: bool = True,
    random_state: int | None = 0,
) -> pd.DataFrame:
    """Cross-validate C and the Brier score within groups of low to high risk.

    All models are scored on the same groups of each test fold. Censoring is estimated within
    each group, so a Brier score is NaN where a group's follow-up ends before the horizon.

    Parameters
    ----------
    models
        A dict of names and models, as in `compare`.
    X : n rows
        Raw covariates: a pandas, polars or pyarrow table, or an array. Dates serve the censoring
        weights alone, unless a pipeline, a formula or an estimator of your own reads them.
    y : n rows
        The outcome, in any form that `score` takes but start-stop rows and visits.
    group_by : optional
        By default, boosted trees fitted on each fold's training rows set the groups. The name of
        one of `models` uses that model's risk of any event at the middle horizon. This handicaps
        it: within its own groups a model has used up most of its ranking, and its rivals have not.
    n_groups
        The number of groups, of equal size apart from ties.
    times : optional
        The horizons. The default is the quartiles of the event times in all of `y`, so that every
        fold shares them.
    censoring
        Where the censoring weights come from, as in `score`. How censoring depends on covariates is
        learnt once from all rows, and its course over time in each test fold.
    conditional_after : scalar or shape (n,), optional
        The time already survived. Only test rows still followed then are scored, and horizons count
        from there. Models are still trained on all of the follow-up.
    groups : shape (n,), optional
        The subject of each row. A subject's rows stay in one fold.
    cv
        A number of folds, which are shuffled and balanced by event. Or a scikit-learn splitter, or
        a list of ``(train, test)`` positions.
    n_repeats
        How often to reshuffle, if `cv` is a number.
    n_jobs : optional
        The number of processes, as in scikit-learn. The default is one.
    verbose
        Whether to show a progress bar.
    random_state
        Seeds the folds, and every estimator whose own `random_state` is None.

    Returns
    -------
    DataFrame
        As from `compare`, for the metrics ``c_index``, ``brier`` and ``integrated_brier``, with
        a column ``risk_group`` that runs ``"0-10%"``, ``"10-20%"`` and so on, then ``"all"``.
        With competing risks ``uno_c`` takes the place of ``c_index``.
    """
    check_count(n_groups, "n_groups")
    has_causes = as_outcome(y, n_causes=None, intervals=True).events.max() > 1
    metrics = ("uno_c" if has_causes else "c_index", "brier", "integrated_brier")
    options = {"censoring": censoring, "groups": groups, "conditional_after": conditional_after}
    study = prepare_comparison(
        models, X, y, cv, n_repeats, random_state, metrics, times, None, options
    )
    if group_by is not None and group_by not in models:
        raise ValueError(f"group_by must be None or one of {listed(models)}, not {group_by!r}.")
    jobs = [(fold, group_by, n_groups) for fold in range(len(study.splits))]
    return run_folds(_score_risk_groups, study, jobs, n_jobs, verbose, "fold")


def _score_risk_groups(
    study: Comparison, fold: int, group_by: Hashable | None, n_groups: int
) -> list[Record]:
    train, (X, rows) = study.splits[fold][0], study.held_out(fold)
    fitted = {name: study.fit(fold, name) for name in study.models}
    if group_by is None:
        with noted("boosting the risk groups", fold):
            X_train, outcome = study.undated(take_rows(study.X, train)), study.outcome.take(train)
            risk = _boosted_risk(X_train, outcome, study.undated(X), study.seed)[rows.rows]
    else:
        risks = study.forecast(fold, group_by, fitted[group_by], X, rows).risks
        risk = risks[:, len(study.plan.times) // 2].sum(axis=0)
    members = quantile_groups(risk, n_groups, rows.outcome.weights_or_one)
    samples = {label: rows.repeated(flags) for label, flags in members.items()}
    records = []
    for name, model in fitted.items():
        forecast = study.forecast(fold, name, model, X, rows)
        for label, sample in (samples | {"all": rows.sample}).items():
            first = {"model": name, "fold": fold, "risk_group": label}
            records += [first | record for record in study.records(fold, forecast, sample)]
    return records


def _boosted_risk(X: Rows, outcome: Outcome, X_test: Rows, seed: int | None) -> np.ndarray:
    """Return the relative hazard of each test row under gradient-boosted trees.

    With the Nelson-Aalen cumulative hazard as exposure, a proportional-hazards likelihood is a
    Poisson one, which boosts in linear time.
    """
    from sklearn.ensemble import HistGradientBoostingRegressor

    weights = outcome.weights_or_one
    events, exposure = weights * (outcome.events > 0), weights * expected_events(outcome)
    encode, exposed = Matrix(X), exposure > 0
    trees = HistGradientBoostingRegressor(
        loss="poisson", max_depth=3, learning_rate=0.05, early_stopping=False, random_state=seed
    )
    trees.fit(encode(X)[exposed], events[exposed] / exposure[exposed], exposure[exposed])
    return trees.predict(encode(X_test))
