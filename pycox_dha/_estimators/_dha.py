"""DHA as a scikit-learn estimator."""

from collections.abc import Iterable, Sequence
from dataclasses import astuple, fields
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted
from sksurv.functions import StepFunction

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


class SmoothFunction(StepFunction):
    """scikit-survival's callable curve, interpolated because DHA's curves have no steps."""

    def __call__(self, x: Any) -> Any:
        super().__call__(x)  # refuses times outside the domain
        values = self.a * np.interp(np.atleast_1d(x), self.x, self.y) + self.b
        return values[0] if len(values) == 1 else values


class DHASurvivalAnalysis(SurvivalEstimator):
    """Deep Hazard Analysis for a raw table, with nothing to tune.

    The log hazard is a sum of layers. The additive layer gives each column its own effect, which
    may be curved and may change with time. Trees and nets learn what it leaves, and each stays only
    if it predicts held-out rows better. `summary` says what was kept.

    Parameters
    ----------
    layers : str or sequence of str
        The layers to try: any of ``"additive"``, ``"pairs"`` (products of two columns, fitted with
        the additive layer), ``"trees"`` and ``"net"``. They are fitted in that order.
    n_causes : int
        The number of competing causes. Events are coded from 0 (censored) to `n_causes`.
    gamma : float or "auto"
        The strength of harmonic reweighting, which gives low-risk rows more say. 1 is none, and
        ``"auto"`` is up to 10, as far as the events support it.
    eps : float
        Caps the harmonic weight of the lowest risks. At 0 one outlier can take most of the weight.
    n_time_samples : int
        How many times are drawn for each row in each of the net's training steps.
    device : str, optional
        The torch device on which the net trains. The default is the GPU if there is one.
    verbose : bool
        Whether to show a progress bar.
    random_state : int or RandomState, optional
        Seeds the net. The other layers draw nothing.

    Attributes
    ----------
    gamma_ : float
        The strength of reweighting that was used.

    Examples
    --------
    >>> from sksurv.datasets import load_gbsg2
    >>> X, y = load_gbsg2()
    >>> model = DHASurvivalAnalysis(random_state=0).fit(X, y)
    >>> model.predict_survival_function(X[:3], [365, 1825], return_array=True).shape
    (3, 2)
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
        """The fitted log hazard. Its parts are not public, but `layers_` describes them."""
        return self._fitted.model.hazard

    @property
    def unique_times_(self) -> np.ndarray:
        """The default times of predictions, shape (T,)."""
        return self.model_.shapes.scale.index.copy()

    @property
    def layers_(self) -> pd.DataFrame:
        """A table with a row for each layer.

        It says whether the layer was ``kept``, its ``share`` of the model, its ``gain`` in held-out
        log-likelihood with a standard ``error``, and in ``detail`` what it holds.
        """
        columns = [field.name for field in fields(Record)]
        return pd.DataFrame(map(astuple, self._records), columns=columns).set_index("layer")

    def summary(self) -> str:
        """Describe what the fit kept, and what each layer gained on held-out rows.

        Returns
        -------
        str
            `layers_` as a few lines to print.
        """
        check_is_fitted(self, "encoder_")
        if not self._records:
            return "A blend of nets from a file of format 1. Fit it again to have layers."
        return as_text(self._records)

    def predict(self, X: Any) -> np.ndarray:
        """Predict minus the mean event-free time within follow-up, which ranks the rows.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.

        Returns
        -------
        ndarray of shape (n,)
            Higher is riskier.
        """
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
        """Predict the hazard: the rate of events among those still at risk.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `unique_times_`.
        cause : int, optional
            One of the competing causes, counted from 1. The default is any event.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        entry : array of shape (n,), optional
            For covariates that change: when each row starts to hold. It holds until its subject's
            next row.
        groups : array of shape (n,), optional
            With `entry`, the subject of each row. There is then one result for each subject, in
            order of first appearance.

        Returns
        -------
        ndarray of shape (n, T)
            Events per unit of time.
        """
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
        """Predict the density of the time to the first event: the hazard times survival.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `unique_times_`.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        entry : array of shape (n,), optional
            For covariates that change: when each row starts to hold. It holds until its subject's
            next row.
        groups : array of shape (n,), optional
            With `entry`, the subject of each row. There is then one result for each subject, in
            order of first appearance.

        Returns
        -------
        ndarray of shape (n, T)
            Probability per unit of time.
        """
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
        """Predict the chance of each competing cause by each time.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `unique_times_`.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        entry : array of shape (n,), optional
            For covariates that change: when each row starts to hold. It holds until its subject's
            next row.
        groups : array of shape (n,), optional
            With `entry`, the subject of each row. There is then one result for each subject, in
            order of first appearance.

        Returns
        -------
        ndarray of shape (n, n_causes, T)
            The incidences, which with survival sum to 1.
        """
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
        """Predict how many recurrent events to expect by each time.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        times : array of shape (T,), optional
            The times to predict at, in any order. The default is `unique_times_`.
        terminal : iterable of int
            The causes, such as death, after which nothing more can happen.
        conditional_after : float or array of shape (n,), optional
            The time already survived. Times then count from there.
        entry : array of shape (n,), optional
            For covariates that change: when each row starts to hold. It holds until its subject's
            next row.
        groups : array of shape (n,), optional
            With `entry`, the subject of each row. There is then one result for each subject, in
            order of first appearance.

        Returns
        -------
        ndarray of shape (n, n_causes, T)
            The expected counts.
        """
        return self._query(X, conditional_after, entry, groups).expected_events(times, terminal)

    def log_likelihood(self, X: Any, y: object) -> np.ndarray:
        """Return the log-likelihood of each row's outcome under the model.

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        y : structured array or table of n rows
            The outcome, as for `fit`.

        Returns
        -------
        ndarray of shape (n,)
            Higher is better. The values depend on the unit of the durations.
        """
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

        Parameters
        ----------
        X : table or array of n rows
            The covariates, with the columns that `fit` was given.
        y : structured array or table of n rows
            The outcome, as for `fit`.
        sample_weight : array of shape (n,), optional
            Sampling weights. Only their ratios matter, and 0 drops a row.

        Returns
        -------
        float
            Higher is better. It is the log-likelihood for a model fitted with several causes,
            delayed entry or interval censoring.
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
        if (n_subjects := outcome.n_subjects) < 5:
            raise ValueError(f"DHA needs at least 5 subjects, but n_samples={n_subjects}.")
        layout = encoder.layout()
        hazard, errors, records, gamma = fit_layers(matrix[order], layout, outcome, options)
        others = {"gamma_": gamma, "_records": records, "_ranked": ranked}
        return LayeredModel(hazard, errors), others


def _checked_layers(layers: object) -> tuple[str, ...]:
    given = (
        list(layers) if isinstance(layers, Iterable) and not isinstance(layers, str) else [layers]
    )
    if not given or any(name not in LAYERS for name in given):
        raise ValueError(f"layers must be one or more of {listed(LAYERS)}, but is {layers!r}.")
    if "pairs" in given and "additive" not in given:
        raise ValueError("Pairs are fitted with the additive layer. Add 'additive' to layers.")
    return tuple(map(str, given))
