"""The net layer once it is fitted: perceptrons on NumPy arrays."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from pycox_dha._layers.columns import Columns

_LIMIT = 6  # deviations, at which `Features` holds a column


def _silu(hidden: np.ndarray) -> np.ndarray:
    """Return ``h (1 + tanh(h))`` at half of `hidden`, which it overwrites."""
    hidden *= 0.5
    result = np.tanh(hidden)
    result += 1
    result *= hidden
    return result


_ACTIVATIONS = {"relu": lambda hidden: np.maximum(hidden, 0, out=hidden), "silu": _silu}


def forward(
    inputs: Any, weights: Sequence[Any], biases: Sequence[Any], activation: Callable[[Any], Any]
) -> Any:
    """Return every member's output, shape (members, n, outputs), for arrays and tensors alike."""
    hidden = inputs @ weights[0]
    hidden += biases[0]
    for weight, bias in zip(weights[1:], biases[1:], strict=True):
        hidden = activation(hidden) @ weight
        hidden += bias
    return hidden


@dataclass(frozen=True, eq=False)
class Ramps:
    """A net's inputs: ``clip(x[columns] * slope + intercept, floor, ceiling)``.

    `numbers` holds those four, with shape (4, inputs). They may be arrays or tensors.
    """

    columns: Any
    numbers: Any

    @classmethod
    def of(cls, columns: Columns, used: np.ndarray) -> Ramps:
        """Return the standardised columns `used`, and six ramps between each one's quantiles.

        With those, one linear layer can draw any piecewise-linear effect.
        """
        own = columns.take(used, 0)
        limits = ((np.stack([own.low, own.high]) - own.centre) * own.factor).clip(-4, 4)
        edges = np.delete(own.knots, [1, 7], axis=0)
        rises = np.diff(edges, axis=0) > 0
        piece, column = np.nonzero(rises & (rises.sum(axis=0) > 1))
        low, high, mean = edges[piece, column], edges[piece + 1, column], 1 - (piece + 0.5) / 6
        pieces = np.array([1 / (high - low), -low / (high - low) - mean, -mean, 1 - mean]) / 2
        numbers = np.hstack([[own.factor, -own.centre * own.factor, *limits], pieces])
        return cls(np.append(used, used[column]), numbers.astype(np.float32))

    def __call__(self, matrix: Any) -> Any:
        slope, intercept, floor, ceiling = self.numbers
        inputs = matrix[..., self.columns]
        inputs *= slope
        inputs += intercept
        return inputs.clip(floor, ceiling)


@dataclass(frozen=True, eq=False)
class Perceptrons:
    """Nets of one shape, whose mean output is each cause's effect on each shape in time.

    Attributes
    ----------
    weights, biases : shapes (members, in, out) and (members, 1, out)
    """

    ramps: Ramps
    weights: list[np.ndarray]
    biases: list[np.ndarray]
    activation: str
    n_causes: int

    @classmethod
    def of_deep_surv(cls, state: Mapping[str, np.ndarray]) -> Perceptrons:
        """Return the Cox estimator's net, given its torch `state`: `Features`, then SiLU layers."""
        centre, factor = state["0.center"], state["0.scale"]
        numbers = np.array([factor, -centre * factor, 0 * factor - _LIMIT, 0 * factor + _LIMIT])
        layers = sorted(int(name.split(".")[0]) for name in state if name.endswith(".weight"))
        weights = [np.ascontiguousarray(state[f"{k}.weight"].T[None]) for k in layers]
        biases = [state.get(f"{k}.bias", np.zeros(1, np.float32))[None, None] for k in layers]
        return cls(Ramps(np.arange(len(factor)), numbers), weights, biases, "silu", 1)

    def hidden(self, matrix: np.ndarray) -> np.ndarray:
        """Return what each member's last layer reads, shape (members, n, width)."""
        activation = _ACTIVATIONS[self.activation]
        return activation(
            forward(self.ramps(matrix), self.weights[:-1], self.biases[:-1], activation)
        )

    def member(self, k: int) -> Perceptrons:
        """Return one of the nets alone."""
        weights, biases = ([p[k : k + 1] for p in part] for part in (self.weights, self.biases))
        return replace(self, weights=weights, biases=biases)

    def __call__(self, matrix: np.ndarray) -> np.ndarray:
        activation, parts = _ACTIVATIONS[self.activation], []
        for start in range(0, len(matrix), 256):  # which keeps the hidden layers in the CPU's cache
            inputs = self.ramps(matrix[start : start + 256])
            parts.append(forward(inputs, self.weights, self.biases, activation).mean(axis=0))
        return np.vstack(parts).T.reshape(self.n_causes, -1, len(matrix))
