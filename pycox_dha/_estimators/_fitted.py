"""What a fitted estimator predicts from. It needs neither torch nor scikit-learn."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from pycox_dha._curves.hazards import HazardCurves
from pycox_dha._curves.query import Query, Source
from pycox_dha._curves.scope import Scope
from pycox_dha._curves.step_errors import StepErrors
from pycox_dha._curves.steps import StepCurves, step_source
from pycox_dha._data.outcome import Positions
from pycox_dha._data.table import TableEncoder
from pycox_dha._estimators._cox_errors import net_features, unknown_errors
from pycox_dha._layers.errors import LayerErrors, Uncertainty
from pycox_dha._layers.model import LayeredHazard
from pycox_dha._layers.perceptrons import Perceptrons
from pycox_dha._maths.breslow import Baseline
from pycox_dha._maths.spread import Spread

Unknown = Callable[[], np.ndarray]  # gives `TableEncoder.unknown`


@dataclass(frozen=True, eq=False)
class LayeredModel:
    """A log hazard in layers, and how sure it is, which a file of format 1 does not say."""

    hazard: LayeredHazard
    uncertainty: Uncertainty | None

    def source(self, matrix: np.ndarray, unknown: Unknown | None, encoder: TableEncoder) -> Source:
        """Return the curves of a matrix's rows, with their errors."""
        source, known = self.hazard.source(matrix), self.uncertainty
        if known is None or unknown is None:
            return source

        def errors(rows: Positions, curves: HazardCurves) -> LayerErrors:
            return LayerErrors(known, self.hazard.shapes, matrix[rows], unknown()[rows], curves)

        return replace(source, errors=errors)


@dataclass(frozen=True, eq=False)
class CoxModel:
    """Coefficients or a net, their baseline, and their errors, which a file of format 1 lacks."""

    score: np.ndarray | Perceptrons
    baseline: Baseline
    spread: Spread | None

    @property
    def times(self) -> np.ndarray:
        """The default times of predictions."""
        return np.union1d(0, self.baseline.times)

    def scores(self, matrix: np.ndarray) -> np.ndarray:
        """Return the log partial hazards, shape (n,)."""
        if isinstance(self.score, np.ndarray):
            return matrix @ self.score
        return self.score(matrix)[0, 0].astype(float)

    def features(self, matrix: np.ndarray, encoder: TableEncoder) -> list[np.ndarray]:
        """Return the groups of features that `spread` is of."""
        if isinstance(self.score, np.ndarray):
            return [matrix]
        return net_features(
            matrix, self.score.hidden(matrix)[0].astype(float), len(encoder.numeric_)
        )

    def source(self, matrix: np.ndarray, unknown: Unknown | None, encoder: TableEncoder) -> Source:
        """Return the curves of a matrix's rows, with their errors."""
        baseline, spread = self.baseline, self.spread
        source = step_source(baseline, self.scores(matrix), lambda: self.times)
        if spread is None or unknown is None:
            return source

        def errors(rows: Positions, curves: StepCurves) -> StepErrors:
            unseen = unknown_errors(
                encoder, matrix[rows], unknown()[rows], lambda x: baseline.log_risk(self.scores(x))
            )
            features = np.hstack(self.features(matrix[rows], encoder))
            return StepErrors(curves, spread.within(0, len(baseline.times)), features, 0, unseen)

        width = len(spread.centre)  # A row's errors take this many values.
        return replace(source, chunks=lambda size: source.chunks(max(size, width)), errors=errors)


@dataclass(frozen=True, eq=False)
class TableModel[M: (LayeredModel, CoxModel)]:
    """A table's encoder in front of a model."""

    encoder: TableEncoder
    model: M
    scope: Scope

    def query(self, X: Any, *asked: ArrayLike | None, owner: str = "the model") -> Query:
        """Return the predictions for a table, given what `Query` takes after its source."""
        matrix = self.encoder.transform(X, owner)
        source = self.source(matrix, cache(lambda: self.encoder.unknown(X, matrix)))
        return Query(source, *asked, covariates=[X])

    def source(self, matrix: np.ndarray, unknown: Unknown | None = None) -> Source:
        """Return the curves of encoded rows, and with the `unknown` cells their errors."""
        return self.scope.applied(self.model.source(matrix, unknown, self.encoder))
