"""DHA as a scikit-learn estimator."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from sksurv.functions import StepFunction
from threadpoolctl import ThreadpoolController

from pycox_dha._data.checks import check_aligned, check_count, listed
from pycox_dha._data.outcome import Outcome, as_outcome
from pycox_dha._data.subjects import arrange
from pycox_dha._data.table import TableEncoder
from pycox_dha._estimators._base import Seed, SurvivalEstimator
from pycox_dha._estimators._fitted import LayeredModel
from pycox_dha._layers.fitting import LAYERS, Options, fit_layers
from pycox_dha._layers.model import LayeredHazard
from pycox_dha._layers.summary import Record, as_text
from pycox_dha._maths.weights import Gamma, HarmonicWeights

_thread_pools = cache(ThreadpoolController)  # finding them takes 10 ms


class SmoothFunction(StepFunction):
    """scikit-survival's callable curve, interpolated because DHA's curves have no steps."""

    def __call__(self, x: Any) -> Any:
        super().__call__(x)  # refuses times outside the domain
        values = self.a * np.interp(np.atleast_1d(x), self.x, self.y) + self.b
        return values[0] if len(values) == 1 else values


class DHASurvivalAnalysis(SurvivalEstimator):
    """A log hazard in layers on DHA's clock, for a raw table, with nothing to tune.

    An additive layer is fitted by marginal likelihood. Trees and nets learn what it leaves, and
    each stays only if it gains on held-out rows. `summary` says what was kept.

    Parameters
    ----------
    layers
        The layers to try: any of ``"additive"``, ``"pairs"`` (products of two columns, fitted with
        the additive layer), ``"trees"`` and ``"net"``. They are fitted in that order.
    n_causes
        The number of competing causes. Events are coded from 0 (censored) to `n_causes`.
    gamma, eps
        Harmonic-mean reweighting. ``gamma=1`` is none, and ``"auto"`` is up to 10, as far as the
        events support it.
    n_time_samples
        Times drawn for each row in each of the net's training steps.
    device
        The torch device on which the net trains. The default is the GPU if there is one.
    verbose
        Whether to show a progress bar.
    random_state
        Seeds the net. The other layers draw nothing.

    Attributes
    ----------
    layers_ : DataFrame
        For each layer, whether it was ``kept``, its ``share``, its held-out ``gain`` in
        log-likelihood with a standard ``error``, and in ``detail`` what it holds.
    gamma_ : float
        The strength of reweighting that was used.
    unique_times_ : shape (t,)
        The default times of predictions.
    """

    _FUNCTION = SmoothFunction
    _SAVED = "gamma_", "_records", "_ranked"
    _INTERVALS = True
    _with_errors = True  # which a model of censoring does without

    def __init__(
        self,
        *,
        layers: str | Sequence[str] = LAYERS,
        n_causes: int = 1,
        gamma: Gamma = 1.0,
        eps: float = 0.5,
        n_time_samples: int = 3,
        device: str | None = None,
        verbose: bool = False,
        random_state: Seed = None,
    ) -> None:
        self.layers = layers
        self.n_causes = n_causes
        self.gamma = gamma
        self.eps = eps
        self.n_time_samples = n_time_samples
        self.device = device
        self.verbose = verbose
        self.random_state = random_state

    _records: list[Record]
    _ranked: bool  # whether Harrell's concordance was valid for the training outcome

    @property
    def model_(self) -> LayeredHazard:
        return self._fitted.model.hazard

    @property
    def unique_times_(self) -> np.ndarray:
        return self.model_.shapes.scale.index.copy()

    @property
    def layers_(self) -> pd.DataFrame:
        columns = [field.name for field in fields(Record)]
        return pd.DataFrame(map(astuple, self._records), columns=columns).set_index("layer")

    def summary(self) -> str:
        """Return a few lines on what the fit kept, and what each layer gained on held-out rows."""
        check_is_fitted(self, "encoder_")
        if not self._records:
            return "A blend of nets from a file of format 1. Fit it again to have layers."
        return as_text(self._records)

    def predict(self, X: Any) -> np.ndarray:
        """Return minus the mean event-free time within the follow-up: higher is riskier."""
        return -self.predict_restricted_mean(X)

    def predict_hazard(
        self,
        X: Any,
        times: ArrayLike | None = None,
        *,
        cause: int | None = None,
        conditional_after: ArrayLike | None = None,
        entry: ArrayLike | None = None,
        groups: ArrayLike | None = None,
    ) -> np.ndarray:
        """Return the hazard of one `cause` or of any, per unit of time, shape (n, times)."""
        return self._query(X, conditional_after, entry, groups).hazard(times, cause)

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
        query = self._query(X)
        outcome = as_outcome(
            y,
            n_causes=len(self.model_.baseline),
            n_rows=query.source.n_rows,
            need_events=False,
            intervals=True,
        )
        return query.log_likelihood(outcome)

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
        return TableEncoder(drop_first=False, dtype="float32", codes=True)

    def _fit_model(
        self, matrix: np.ndarray, outcome: Outcome, encoder: TableEncoder
    ) -> tuple[LayeredModel, dict[str, Any]]:
        HarmonicWeights.strongest(self.gamma, self.eps)
        options = Options(
            _checked_layers(self.layers),
            self.n_causes,
            self.gamma,
            self.eps,
            check_count(self.n_time_samples, "n_time_samples"),
            self.device,
            self.verbose,
            self._seed(),
            self._with_errors,
        )
        ranked = self.n_causes == 1 and outcome.entry is None and outcome.upper is None
        order, outcome = arrange([matrix], outcome)
        n_subjects = len(order) if outcome.subjects is None else outcome.subjects.max() + 1
        if n_subjects < 5:
            raise ValueError(f"DHA needs at least 5 subjects, but n_samples={n_subjects}.")
        # The products are small, and NumPy's, SciPy's and torch's threads would wait on each other.
        with _thread_pools().limit(limits=1, user_api="blas"):
            hazard, errors, records, gamma = fit_layers(
                matrix[order], encoder.layout(), outcome, options
            )
        return LayeredModel(hazard, errors), {
            "gamma_": gamma,
            "_records": records,
            "_ranked": ranked,
        }


def _checked_layers(layers: object) -> tuple[str, ...]:
    given = (
        list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )
    if not given or any(name not in LAYERS for name in given):
        raise ValueError(f"layers must be one or more of {listed(LAYERS)}, but is {layers!r}.")
    if "pairs" in given and "additive" not in given:
        raise ValueError("Pairs are fitted with the additive layer. Add 'additive' to layers.")
    return tuple(map(str, given))
