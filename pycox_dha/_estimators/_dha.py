"""DHA as a scikit-learn estimator."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sksurv.functions import StepFunction

from pycox_dha._curves.query import Source
from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._data.subjects import arrange
from pycox_dha._data.table import TableEncoder
from pycox_dha._estimators._base import Seed, SurvivalEstimator
from pycox_dha._maths.weights import Gamma


class SmoothFunction(StepFunction):
    """scikit-survival's callable curve, interpolated because DHA's curves have no steps."""

    def __call__(self, x: Any) -> Any:
        super().__call__(x)  # refuses times outside the domain
        values = self.a * np.interp(np.atleast_1d(x), self.x, self.y) + self.b
        return values[0] if len(values) == 1 else values


class DHASurvivalAnalysis(SurvivalEstimator):
    """Deep Hazard Analysis on a raw table, with nothing to tune.

    The net's size, its regularisation and the length of training follow from the data.

    Parameters
    ----------
    n_causes
        The number of competing causes. Events are coded from 0 (censored) to `n_causes`.
    gamma, eps
        Harmonic-mean reweighting. ``gamma=1`` is none, and ``"auto"`` is up to 10, as far as the
        events support it.
    n_time_samples
        Times drawn for each row in each training step.
    device
        A torch device. The default is the GPU if there is one.
    verbose
        Whether to show a progress bar.
    random_state
        Seeds the fit.

    Attributes
    ----------
    model_ : DHA
        The fitted model, which takes the output of ``encoder_.transform``.
    gamma_ : float
        The strength of reweighting that was used.
    unique_times_ : shape (t,)
        The default times of predictions.
    """

    _FUNCTION = SmoothFunction
    _INTERVALS = True

    def __init__(
        self,
        *,
        n_causes: int = 1,
        gamma: Gamma = 1.0,
        eps: float = 0.5,
        n_time_samples: int = 3,
        device: str | None = None,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.n_causes = n_causes
        self.gamma = gamma
        self.eps = eps
        self.n_time_samples = n_time_samples
        self.device = device
        self.verbose = verbose
        self.random_state = random_state

    model_: Any
    _ranked: bool  # whether Harrell's concordance was valid for the training outcome

    @property
    def gamma_(self) -> float:
        return self.model_.gamma_

    @property
    def unique_times_(self) -> np.ndarray:
        return self.model_.duration_index

    def predict(self, X: Any) -> np.ndarray:
        """Return minus the mean event-free time within the follow-up: higher is riskier."""
        return -self.predict_restricted_mean(X)

    def predict_hazard(
        self,
        X: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the hazard of any cause per unit of time, shape (n, times)."""
        return self._query(X, conditional_after, entry, groups).hazard(times)

    def predict_density(
        self,
        X: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the density of the time to the first event, shape (n, times)."""
        return self._query(X, conditional_after, entry, groups).density(times)

    def predict_cumulative_incidence(
        self,
        X: Any,
        times: ArrayLike | None = None,
        *,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the probability of each cause by each time, shape (n, causes, times)."""
        return self._query(X, conditional_after, entry, groups).expected_events(times, None)

    def predict_expected_events(
        self,
        X: Any,
        times: ArrayLike | None = None,
        *,
        terminal: Iterable[int] = (),
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the expected number of recurrent events, shape (n, causes, times).

        `terminal` lists the causes, such as death, after which nothing more can happen.
        """
        return self._query(X, conditional_after, entry, groups).expected_events(times, terminal)

    def log_likelihood(self, X: Any, y: object) -> np.ndarray:
        """Return each row's log-likelihood, in the unit of the durations, shape (n,)."""
        check_aligned(X, y)
        matrix = self._matrix(X)
        return self.model_.log_likelihood(matrix, y)

    def score(self, X: Any, y: object, sample_weight: ArrayLike | None = None) -> float:
        """Return Harrell's concordance, or the mean log-likelihood where that is not valid.

        That is for a model fitted with several causes, with `entry` or with intervals.
        """
        if not hasattr(self, "model_") or self._ranked:
            return super().score(X, y, sample_weight)
        values = self.log_likelihood(X, y)
        outcome = as_outcome(
            y, n_causes=None, weights=sample_weight, need_events=False, intervals=True
        )
        return float(np.average(values, weights=outcome.weights))

    @property
    def _n_causes(self) -> int:
        return check_count(self.n_causes, "n_causes")

    def _new_encoder(self) -> TableEncoder:
        return TableEncoder(drop_first=False, dtype="float32")

    def _fit_model(self, matrix: np.ndarray, outcome: Outcome) -> dict[str, Any]:
        from pycox_dha._neural.ensemble import fit_blend, sized_net
        from pycox_dha._pycox.dha import DHA

        names, seed = ("n_causes", "gamma", "eps", "n_time_samples", "device"), self._seed()
        options = {name: getattr(self, name) for name in names}
        ranked = self.n_causes == 1 and outcome.entry is None and outcome.upper is None
        order, outcome = arrange([matrix], outcome)
        matrix = matrix[order]
        net = sized_net(matrix, outcome, self.n_causes, seed)
        model = DHA(net, distributed=False, random_state=seed, **options)
        fit_blend(model._objective, matrix, outcome, seed, self.verbose)
        return {"model_": model, "_ranked": ranked}

    def _source(self, matrix: np.ndarray) -> Source:
        return self.model_._objective.source(matrix)

    def _model_state(self) -> dict[str, Any]:
        return {"model": self.model_._to_file(), "ranked": self._ranked}

    def _set_model_state(self, state: dict[str, Any]) -> None:
        from pycox_dha._pycox.dha import DHA

        self.model_ = DHA._from_file(state["model"], self.device, None)
        self._ranked = state["ranked"]
