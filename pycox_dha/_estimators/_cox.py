"""The reweighted Cox models as a scikit-learn estimator."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import check_count
from pycox_dha._data.table import TableEncoder
from pycox_dha._data.target import Target
from pycox_dha._estimators._base import SurvivalEstimator
from pycox_dha._maths.breslow import Baseline

_ROLES = ("duration_col", "event_col", "entry_col", "weights_col", "cluster_col")


class HarmonicCoxSurvivalAnalysis(SurvivalEstimator):
    """A Cox model, linear or DeepSurv, that attends to low-risk rows as much as to high-risk ones.

    Parameters
    ----------
    hidden_layers
        The width of each hidden layer. With none, the model is `HarmonicCoxFitter`'s, and
        otherwise `HarmonicCoxPH`'s, which does not take delayed entry.
    gamma, eps
        The reweighting. ``gamma=1`` is none.
    penalizer
        The linear model's ridge penalty, as in lifelines. The default, ``0.01 / n``, only keeps
        repeated columns and levels without events solvable.
    device, random_state
        The net's torch device and seed.

    Attributes
    ----------
    coef_ : Series
        The linear model's log hazard ratios, per unit of each column of `X`.
    unique_times_ : shape (t,)
        The default times of predictions.
    """

    def __init__(
        self,
        hidden_layers: Sequence[int] = (),
        *,
        gamma: float = 10.0,
        eps: float = 0.5,
        penalizer: float | None = None,
        device: str | None = None,
        random_state: Any = None,
    ) -> None:
        self.hidden_layers = hidden_layers
        self.gamma = gamma
        self.eps = eps
        self.penalizer = penalizer
        self.device = device
        self.random_state = random_state

    model_: Any  # the linear model's coefficients on the encoded columns, or a HarmonicCoxPH
    baseline_: Baseline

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

    def predict_median(self, X: Any, conditional_after: Any = None) -> np.ndarray:
        """Return the median time to an event, or `inf` if not within follow-up, shape (n,)."""
        scores = self._scores(self._matrix(X, {"conditional_after": conditional_after}))
        return self.baseline_.quantile(scores, 0.5, conditional_after)

    def _scores(self, matrix: np.ndarray) -> np.ndarray:
        if isinstance(self.model_, np.ndarray):
            return matrix @ self.model_
        return self.model_._scores(matrix)

    def _new_encoder(self) -> TableEncoder:
        return TableEncoder(dtype="float32" if np.size(self.hidden_layers) else "float64")

    def _fit_model(
        self,
        matrix: np.ndarray,
        target: Target,
        subjects: np.ndarray | None,
    ) -> dict[str, Any]:
        if np.size(self.hidden_layers):
            if self.penalizer:
                raise ValueError(
                    "penalizer is for the linear model. A net is stopped early instead."
                )
            model = _deep_surv(
                matrix.shape[1],
                self.hidden_layers,
                self._seed(),
                gamma=self.gamma,
                eps=self.eps,
                device=self.device,
            )
            model.net[0].adapt(matrix)
            model.fit(matrix, target, verbose=False, groups=subjects)
            return {"model_": model, "baseline_": model._baseline}
        coefficients, baseline = self._linear(matrix, target, subjects)
        return {"model_": coefficients, "baseline_": baseline}

    def _linear(
        self, matrix: np.ndarray, target: Target, subjects: np.ndarray | None
    ) -> tuple[np.ndarray, Baseline]:
        from pycox_dha._fitter import HarmonicCoxFitter

        varies, n_events = np.ptp(matrix, axis=0) > 0, np.count_nonzero(target.events)
        if self.penalizer is None and varies.sum() > n_events:
            raise ValueError(
                f"X encodes to {varies.sum()} columns, which {n_events} events cannot determine. "
                "Set penalizer, such as 0.1, or use DHASurvivalAnalysis."
            )
        coefficients = np.zeros(len(varies))
        if not varies.any():
            return coefficients, Baseline.fit(target, matrix @ coefficients, target.weights)
        table = pd.DataFrame(matrix if varies.all() else matrix[:, varies], copy=False)
        if target.weights is not None:  # as fractions, which the fitter cannot take for counts
            target = target._replace(weights=target.weights / (2 * target.weights.max()))
        roles = dict(zip(_ROLES, (*target, subjects), strict=True))
        roles = {role: values for role, values in roles.items() if values is not None}
        for role, values in roles.items():
            table[role] = values
        n_subjects = len(matrix) if subjects is None else subjects.max() + 1
        penalizer = 0.01 / n_subjects if self.penalizer is None else self.penalizer
        fitter = HarmonicCoxFitter(gamma=self.gamma, eps=self.eps, penalizer=penalizer)
        columns: dict[str, Any] = {role: role for role in roles}
        estimate = fitter.fit(table, **columns)._fit.estimate
        coefficients[varies], baseline = estimate.params, estimate.baseline(0)
        at_zero = np.exp(-estimate.means @ estimate.params)
        return coefficients, Baseline(baseline.times, baseline.cumulative * at_zero)

    def _cumulative_hazard(
        self, matrix: np.ndarray, times: np.ndarray, options: dict[str, Any]
    ) -> np.ndarray:
        return self.baseline_.cumulative_hazard(self._scores(matrix), times, **options)

    def _model_state(self) -> dict[str, Any]:
        if isinstance(self.model_, np.ndarray):
            return {"coefficients": self.model_, "baseline": vars(self.baseline_)}
        widths = [layer.out_features for layer in self.model_.net[1:-1:3]]
        return {"model": self.model_._stored(), "widths": widths}

    def _set_model_state(self, state: dict[str, Any]) -> None:
        if "coefficients" in state:
            self.model_, self.baseline_ = state["coefficients"], Baseline(**state["baseline"])
        else:
            net = _deep_surv(len(self.encoder_.get_feature_names_out()), state["widths"], 0)
            self.model_ = type(net)._from_stored(state["model"], net.net, self.device)
            self.baseline_ = self.model_._baseline


def _deep_surv(in_features: int, hidden_layers: Any, seed: int, **options: Any) -> Any:
    import torch
    from torch import nn

    from pycox_dha._neural.harmonic_cox_ph import HarmonicCoxPH
    from pycox_dha._neural.trainer import seeded
    from pycox_dha._torch.layers import Features, SubjectDropout

    sizes = [
        in_features,
        *(check_count(w, "Each of hidden_layers") for w in np.ravel(hidden_layers)),
    ]
    with seeded(seed, torch.device("cpu")):
        layers: list[nn.Module] = [Features(in_features, 1)]
        for size, following in itertools.pairwise(sizes):
            layers += [nn.Linear(size, following), nn.SiLU(), SubjectDropout(0.1)]
        net = nn.Sequential(*layers, nn.Linear(sizes[-1], 1, bias=False))
    return HarmonicCoxPH(net, distributed=False, random_state=seed, **options)
