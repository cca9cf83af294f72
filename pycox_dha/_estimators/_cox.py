"""The reweighted Cox models as a scikit-learn estimator."""

import itertools
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import check_count
from pycox_dha._data.outcome import Outcome
from pycox_dha._data.table import TableEncoder
from pycox_dha._estimators._base import Seed, SurvivalEstimator
from pycox_dha._estimators._cox_errors import case_cohort, feature_spread
from pycox_dha._estimators._fitted import CoxModel
from pycox_dha._layers.perceptrons import Perceptrons
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.weights import Gamma, HarmonicWeights


class HarmonicCoxSurvivalAnalysis(SurvivalEstimator):
    """A Cox model, linear or DeepSurv, that attends to low-risk rows as much as to high-risk ones.

    It takes a raw table, with text and missing values, and follows scikit-survival's conventions.

    Parameters
    ----------
    hidden_layers : sequence of int
        The width of each hidden layer. With none, the model is `HarmonicCoxFitter`'s. With some, it
        is `HarmonicCoxPH`'s net, which does not take delayed entry.
    gamma : float or "auto"
        The strength of harmonic reweighting, which gives low-risk rows more say. 1 is none, and
        ``"auto"`` is up to 10, as far as the events support it.
    eps : float
        Caps the harmonic weight of the lowest risks. At 0 one outlier can take most of the weight.
    penalizer : float, optional
        The linear model's ridge penalty, as in lifelines. The default, 0.01 over the number of
        subjects, only keeps repeated columns and levels without events solvable.
    device : str, optional
        The torch device on which a net trains. The default is the GPU if there is one.
    random_state : int or RandomState, optional
        Seeds a net. The linear model draws nothing.

    Attributes
    ----------
    gamma_ : float
        The strength of reweighting that was used.

    Examples
    --------
    >>> from sksurv.datasets import load_gbsg2
    >>> X, y = load_gbsg2()
    >>> HarmonicCoxSurvivalAnalysis().fit(X, y).predict_risk(X[:3], 365).shape
    (3,)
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

    @property
    def unique_times_(self) -> np.ndarray:
        """The default times of predictions, shape (T,)."""
        return self._fitted.model.times

    @property
    def coef_(self) -> pd.Series:
        """The linear model's log hazard ratios, for each level or per unit of a column of `X`."""
        if not isinstance(coefficients := self._fitted.model.score, np.ndarray):
            raise AttributeError("A model with hidden layers has no coefficients.")
        per_unit = coefficients.copy()
        per_unit[: len(self.encoder_.numeric_)] *= self.encoder_.scaling_[1]
        return pd.Series(per_unit, self.encoder_.get_feature_names_out(), name="coef")

    def predict(self, X: Any) -> np.ndarray:
        """Predict the log partial hazard, which ranks the rows.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.

        Returns
        -------
        ndarray of shape (n,)
            Higher is riskier.
        """
        matrix = self._matrix(X)
        return self._fitted.model.scores(matrix)

    def _new_encoder(self) -> TableEncoder:
        return TableEncoder(dtype="float32" if np.size(self.hidden_layers) else "float64")

    def _fit_model(
        self, matrix: np.ndarray, outcome: Outcome, encoder: TableEncoder
    ) -> tuple[CoxModel, dict[str, Any]]:
        is_deep = np.size(self.hidden_layers)
        model, gamma = (
            self._deep(matrix, outcome, encoder) if is_deep else self._linear(matrix, outcome)
        )
        return model, {"gamma_": gamma}

    def _deep(
        self, matrix: np.ndarray, outcome: Outcome, encoder: TableEncoder
    ) -> tuple[CoxModel, float]:
        if self.penalizer:
            raise ValueError("penalizer is for the linear model. A net is stopped early instead.")
        from pycox_dha._pycox.cox_ph import HarmonicCoxPH

        net = _deep_net(matrix, self.hidden_layers, seed := self._seed())
        options = {name: getattr(self, name) for name in ("gamma", "eps", "device")}
        trained = HarmonicCoxPH(net, distributed=False, random_state=seed, **options)
        trained.fit(matrix, outcome, verbose=False, groups=outcome.subjects)
        weights = {name: value.cpu().numpy() for name, value in net.state_dict().items()}
        model = CoxModel(Perceptrons.of_deep_surv(weights), trained._objective.baseline, None)
        rows, some = case_cohort(outcome)
        groups, scores = model.features(matrix[rows], encoder), model.scores(matrix[rows])
        spread = feature_spread(groups, scores, some, model.baseline)
        return replace(model, spread=spread), trained.gamma_

    def _linear(self, matrix: np.ndarray, outcome: Outcome) -> tuple[CoxModel, float]:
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
            return CoxModel(coefficients, baseline, spread), 1.0
        table = pd.DataFrame(matrix if varies.all() else matrix[:, varies], copy=False)
        roles = {
            "duration_col": outcome.durations,
            "event_col": outcome.events,
            "entry_col": outcome.entry,
            "weights_col": outcome.weights,
            "cluster_col": outcome.subjects,
        }
        roles = {role: values for role, values in roles.items() if values is not None}
        for role, values in roles.items():
            table[role] = values
        penalizer = 0.01 / outcome.n_subjects if self.penalizer is None else self.penalizer
        fitter = HarmonicCoxFitter(gamma=self.gamma, eps=self.eps, penalizer=penalizer)
        columns: dict[str, Any] = {role: role for role in roles}
        with warnings.catch_warnings():  # It names an argument of the fitter.
            warnings.filterwarnings("ignore", "Most events are followed by a row")
            estimate = (fit := fitter.fit(table, **columns)._fit).estimate
        coefficients[varies] = estimate.params
        baseline = estimate.baseline(0).shifted(estimate.means @ estimate.params)
        spread = _predict.spread(fit).placed(varies, estimate.means)
        return CoxModel(coefficients, baseline, spread), fitter.gamma_


def _deep_net(matrix: np.ndarray, hidden_layers: Sequence[int], seed: int) -> Any:
    import torch
    from torch import nn

    from pycox_dha._torch.layers import Features, SubjectDropout
    from pycox_dha._torch.modes import training

    sizes = [
        matrix.shape[1],
        *(check_count(w, "Each of hidden_layers") for w in np.ravel(hidden_layers)),
    ]
    with training(seed, torch.device("cpu")):
        layers: list[nn.Module] = [features := Features(sizes[0], 1)]
        features.adapt(matrix)
        for size, following in itertools.pairwise(sizes):
            layers += [nn.Linear(size, following), nn.SiLU(), SubjectDropout(0.1)]
        return nn.Sequential(*layers, nn.Linear(sizes[-1], 1, bias=False))
