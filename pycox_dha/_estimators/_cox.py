"""The reweighted Cox models as a scikit-learn estimator."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._curves.query import Source
from pycox_dha._curves.step_errors import StepErrors
from pycox_dha._curves.steps import StepCurves, step_source
from pycox_dha._data.checks import check_count
from pycox_dha._data.outcome import Outcome, Positions
from pycox_dha._data.table import TableEncoder
from pycox_dha._estimators._base import Seed, SurvivalEstimator, Unknown
from pycox_dha._estimators._cox_errors import (
    case_cohort,
    feature_spread,
    net_features,
    unknown_errors,
)
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.spread import Spread
from pycox_dha._maths.weights import Gamma, HarmonicWeights


class HarmonicCoxSurvivalAnalysis(SurvivalEstimator):
    """A Cox model, linear or DeepSurv, that attends to low-risk rows as much as to high-risk ones.

    Parameters
    ----------
    hidden_layers
        The width of each hidden layer. With none, the model is `HarmonicCoxFitter`'s, and
        otherwise `HarmonicCoxPH`'s, which does not take delayed entry.
    gamma, eps
        The reweighting. ``gamma=1`` is none, and ``"auto"`` is up to 10, as far as the events
        support it.
    penalizer
        The linear model's ridge penalty, as in lifelines. The default, ``0.01 / n``, only keeps
        repeated columns and levels without events solvable.
    device, random_state
        The net's torch device and seed.

    Attributes
    ----------
    coef_ : Series
        The linear model's log hazard ratios, per unit of each column of `X`.
    gamma_ : float
        The strength of reweighting that was used.
    unique_times_ : shape (t,)
        The default times of predictions.
    """

    def __init__(
        self,
        hidden_layers: Sequence[int] = (),
        *,
        gamma: Gamma = "auto",
        eps: float = 0.5,
        penalizer: float | None = None,
        device: str | None = None,
        random_state: Seed = None,
    ) -> None:
        self.hidden_layers = hidden_layers
        self.gamma = gamma
        self.eps = eps
        self.penalizer = penalizer
        self.device = device
        self.random_state = random_state

    model_: Any  # the linear model's coefficients on the encoded columns, or a HarmonicCoxPH
    baseline_: Baseline
    _spread: Spread | None  # None from a file of format 1
    gamma_: float

    @property
    def unique_times_(self) -> np.ndarray:
        return np.union1d(0, self.baseline_.times)

    @property
    def coef_(self) -> pd.Series:
        if not isinstance(self.model_, np.ndarray):
            raise AttributeError("A model with hidden layers has no coefficients.")
        per_unit = self.model_.copy()
        per_unit[: len(self.encoder_.numeric_)] *= self.encoder_.scaling_[1]
        return pd.Series(per_unit, self.encoder_.get_feature_names_out(), name="coef")

    def predict(self, X: Any) -> np.ndarray:
        """Return the log partial hazard: higher is riskier."""
        return self._scores(self._matrix(X))

    def _scores(self, matrix: np.ndarray) -> np.ndarray:
        if isinstance(self.model_, np.ndarray):
            return matrix @ self.model_
        return self.model_._objective.scores(matrix)

    def _new_encoder(self) -> TableEncoder:
        return TableEncoder(dtype="float32" if np.size(self.hidden_layers) else "float64")

    def _fit_model(
        self, matrix: np.ndarray, outcome: Outcome, encoder: TableEncoder
    ) -> dict[str, Any]:
        if np.size(self.hidden_layers):
            if self.penalizer:
                raise ValueError(
                    "penalizer is for the linear model. A net is stopped early instead."
                )
            from pycox_dha._pycox.cox_ph import HarmonicCoxPH

            net = _deep_net(matrix.shape[1], self.hidden_layers, seed := self._seed(), matrix)
            options = {name: getattr(self, name) for name in ("gamma", "eps", "device")}
            model = HarmonicCoxPH(net, distributed=False, random_state=seed, **options)
            model.fit(matrix, outcome, verbose=False, groups=outcome.subjects)
            baseline, (rows, some) = model._objective.baseline, case_cohort(outcome)
            groups = _features(model, matrix[rows], encoder)
            spread = feature_spread(groups, model._objective.scores(matrix[rows]), some, baseline)
            return _fitted(model, baseline, spread, model.gamma_)
        return self._linear(matrix, outcome)

    def _linear(self, matrix: np.ndarray, outcome: Outcome) -> dict[str, Any]:
        from pycox_dha._fitter import HarmonicCoxFitter, _predict

        varies, n_events = np.ptp(matrix, axis=0) > 0, np.count_nonzero(outcome.events)
        if self.penalizer is None and varies.sum() > n_events:
            raise ValueError(
                f"X encodes to {varies.sum()} columns, which {n_events} events cannot determine. "
                "Set penalizer, such as 0.1, or use DHASurvivalAnalysis."
            )
        coefficients = np.zeros(len(varies))
        if not varies.any():
            HarmonicWeights.strongest(self.gamma, self.eps)
            scores = np.zeros(len(matrix))
            baseline = Baseline.fit(outcome, scores, outcome.weights)
            spread = feature_spread([matrix[:, varies]], scores, outcome, baseline).placed(varies)
            return _fitted(coefficients, baseline, spread, 1.0)
        table = pd.DataFrame(matrix if varies.all() else matrix[:, varies], copy=False)
        subjects = outcome.subjects
        roles = {
            "duration_col": outcome.durations,
            "event_col": outcome.events,
            "entry_col": outcome.entry,
            "weights_col": outcome.weights,
            "cluster_col": subjects,
        }
        roles = {role: values for role, values in roles.items() if values is not None}
        for role, values in roles.items():
            table[role] = values
        n_subjects = len(matrix) if subjects is None else subjects.max() + 1
        penalizer = 0.01 / n_subjects if self.penalizer is None else self.penalizer
        fitter = HarmonicCoxFitter(gamma=self.gamma, eps=self.eps, penalizer=penalizer)
        columns: dict[str, Any] = {role: role for role in roles}
        with warnings.catch_warnings():  # It names an argument of the fitter.
            warnings.filterwarnings("ignore", "Most events are followed by a row")
            estimate = (fit := fitter.fit(table, **columns)._fit).estimate
        coefficients[varies] = estimate.params
        baseline = estimate.baseline(0).shifted(estimate.means @ estimate.params)
        spread = _predict.spread(fit).placed(varies, estimate.means)
        return _fitted(coefficients, baseline, spread, fitter.gamma_)

    def _source(self, matrix: np.ndarray, unknown: Unknown = None) -> Source:
        source = step_source(self.baseline_, self._scores(matrix), lambda: self.unique_times_)
        if (spread := self._spread) is None or unknown is None:
            return source

        def errors(rows: Positions, curves: StepCurves) -> StepErrors:
            own, baseline = matrix[rows], curves.baseline
            unseen = unknown_errors(
                self.encoder_, own, unknown()[rows], lambda x: baseline.log_risk(self._scores(x))
            )
            if not isinstance(self.model_, np.ndarray):
                own = np.hstack(_features(self.model_, own, self.encoder_))
            return StepErrors(curves, spread.within(0, len(baseline.times)), own, 0, unseen)

        width = len(spread.centre)  # A row's errors take this many values.
        return replace(source, chunks=lambda size: source.chunks(max(size, width)), errors=errors)

    def _model_state(self) -> dict[str, Any]:
        if isinstance(self.model_, np.ndarray):
            own = {"coefficients": self.model_, "baseline": self.baseline_, "gamma": self.gamma_}
            return own | {"spread": self._spread}
        widths = [layer.out_features for layer in self.model_.net[1:-1:3]]
        return {"model": self.model_._to_file(), "widths": widths, "spread": self._spread}

    def _set_model_state(self, state: dict[str, Any]) -> None:
        self._spread = state["spread"]
        if "coefficients" in state:
            self.model_, self.baseline_ = state["coefficients"], state["baseline"]
            self.gamma_ = state["gamma"]
        else:
            from pycox_dha._neural.net_files import build_for
            from pycox_dha._pycox.cox_ph import HarmonicCoxPH

            n_columns, widths = len(self.encoder_.get_feature_names_out()), state["widths"]
            build = partial(_deep_net, n_columns, widths, 0)
            net = build_for(state["model"]["weights"], build, len(widths))
            self.model_ = HarmonicCoxPH._from_file(state["model"], self.device, net)
            self.baseline_, self.gamma_ = self.model_._objective.baseline, self.model_.gamma_


def _fitted(model: Any, baseline: Baseline, spread: Spread, gamma: float) -> dict[str, Any]:
    return {"model_": model, "baseline_": baseline, "_spread": spread, "gamma_": gamma}


def _features(model: Any, matrix: np.ndarray, encoder: TableEncoder) -> list[np.ndarray]:
    return net_features(matrix, model._objective.hidden(matrix), len(encoder.numeric_))


def _deep_net(
    in_features: int, hidden_layers: Sequence[int], seed: int, rows: np.ndarray | None = None
) -> Any:
    import torch
    from torch import nn

    from pycox_dha._torch.layers import Features, SubjectDropout
    from pycox_dha._torch.modes import training

    sizes = [
        in_features,
        *(check_count(w, "Each of hidden_layers") for w in np.ravel(hidden_layers)),
    ]
    with training(seed, torch.device("cpu")):
        layers: list[nn.Module] = [features := Features(in_features, 1)]
        if rows is not None:
            features.adapt(rows)
        for size, following in itertools.pairwise(sizes):
            layers += [nn.Linear(size, following), nn.SiLU(), SubjectDropout(0.1)]
        return nn.Sequential(*layers, nn.Linear(sizes[-1], 1, bias=False))
