"""DHA as a scikit-learn estimator."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sksurv.functions import StepFunction

from pycox_dha._data.checks import check_aligned, check_count
from pycox_dha._data.table import TableEncoder
from pycox_dha._data.target import Target
from pycox_dha._estimators._base import SurvivalEstimator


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
        Harmonic-mean reweighting. ``gamma=1`` is none.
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
    unique_times_ : shape (t,)
        The default times of predictions.
    """

    _FUNCTION = SmoothFunction

    def __init__(
        self,
        *,
        n_causes: int = 1,
        gamma: float = 1.0,
        eps: float = 0.5,
        n_time_samples: int = 3,
        device: str | None = None,
        verbose: bool = False,
        random_state: Any = None,
    ) -> None:
        self.n_causes = n_causes
        self.gamma = gamma
        self.eps = eps
        self.n_time_samples = n_time_samples
        self.device = device
        self.verbose = verbose
        self.random_state = random_state

    model_: Any
    delayed_entry_: bool

    @property
    def unique_times_(self) -> np.ndarray:
        return self.model_.duration_index

    def predict(self, X: Any) -> np.ndarray:
        """Return minus the mean event-free time within the follow-up: higher is riskier."""
        return -self._ask("predict_restricted_mean", X)

    def predict_restricted_mean(
        self, X: Any, horizon: float | None = None, **options: Any
    ) -> np.ndarray:
        """Return the mean event-free time up to `horizon`, shape (n,)."""
        return self._ask("predict_restricted_mean", X, horizon, **options)

    def predict_median(self, X: Any, **options: Any) -> np.ndarray:
        """Return the median time to an event, or `inf` if not within follow-up, shape (n,)."""
        return self._ask("predict_median", X, **options)

    def predict_hazard(self, X: Any, times: Any = None, **options: Any) -> np.ndarray:
        """Return the hazard of any cause per unit of time, shape (n, times)."""
        return self._ask("predict_hazard", X, times, **options)

    def predict_density(self, X: Any, times: Any = None, **options: Any) -> np.ndarray:
        """Return the density of the time to the first event, shape (n, times)."""
        return self._ask("predict_density", X, times, **options)

    def predict_cumulative_incidence(self, X: Any, times: Any = None, **options: Any) -> np.ndarray:
        """Return the probability of each cause by each time, shape (n, causes, times)."""
        return self._ask("predict_cif", X, times, **options).transpose(2, 0, 1)

    def predict_expected_events(
        self, X: Any, times: Any = None, *, terminal: Iterable[int] = (), **options: Any
    ) -> np.ndarray:
        """Return the expected number of recurrent events, shape (n, causes, times).

        `terminal` lists the causes, such as death, after which nothing more can happen.
        """
        counts = self._ask("predict_expected_events", X, times, terminal=terminal, **options)
        return counts.transpose(2, 0, 1)

    def log_likelihood(self, X: Any, y: Any) -> np.ndarray:
        """Return each row's log-likelihood, in the unit of the durations, shape (n,)."""
        check_aligned(X, y)
        return self._ask("log_likelihood", X, y)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return Harrell's concordance, or the mean log-likelihood where that is not valid.

        That is for a model fitted with several causes or with `entry`.
        """
        if hasattr(self, "model_") and (self.model_.n_causes > 1 or self.delayed_entry_):
            return float(np.average(self.log_likelihood(X, y), weights=sample_weight))
        return super().score(X, y, sample_weight)

    def _ask(self, method: str, X: Any, *args: Any, **options: Any) -> np.ndarray:
        matrix = self._matrix(X, options)
        return getattr(self.model_, method)(matrix, *args, **options)

    @property
    def _n_causes(self) -> int:
        return check_count(self.n_causes, "n_causes")

    def _new_encoder(self) -> TableEncoder:
        return TableEncoder(drop_first=False, dtype="float32")

    def _fit_model(
        self,
        matrix: np.ndarray,
        target: Target,
        subjects: np.ndarray | None,
    ) -> dict[str, Any]:
        from pycox_dha._neural.ensemble import Ensemble

        options = {
            name: getattr(self, name) for name in ("n_causes", "gamma", "eps", "n_time_samples")
        }
        model = Ensemble.fitted(
            matrix,
            target,
            subjects,
            self.verbose,
            device=self.device,
            random_state=self._seed(),
            **options,
        )
        return {"model_": model, "delayed_entry_": target.entry is not None}

    def _cumulative_hazard(
        self, matrix: np.ndarray, times: np.ndarray, options: dict[str, Any]
    ) -> np.ndarray:
        return self.model_.predict_cumulative_hazard(matrix, times, **options)

    def _model_state(self) -> dict[str, Any]:
        return {"model": self.model_._stored(), "delayed_entry": self.delayed_entry_}

    def _set_model_state(self, state: dict[str, Any]) -> None:
        from pycox_dha._neural.ensemble import Ensemble

        self.model_, self.delayed_entry_ = (
            Ensemble._from_stored(state["model"], device=self.device),
            state["delayed_entry"],
        )
