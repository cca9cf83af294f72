"""The encoded columns as features: a straight line and some waves for each."""

from dataclasses import dataclass

import numpy as np

_KNOTS = np.array([0.002, 0.03, 0.1, 0.25, 0.5, 0.75, 0.9, 0.97, 0.998])  # quantiles
_MOST_ROWS = 20_000
_BY_RANK = 0.3  # of a value's place; the rest goes by its size
_FARTHEST = 8  # deviations, which a line approaches


@dataclass(frozen=True, eq=False)
class Columns:
    """What turns columns, shape (p, n), into features of about unit size.

    Attributes
    ----------
    centre, factor, low, high : shape (p,)
        Standardise a column, and give the range beyond which it is held.
    knots, slopes : shapes (k, p) and (k - 1, p)
        A column's place runs from 0 to 1, partly by its rank and partly by its value.
    trends : shape (waves, 2, q)
        The mean of each wave and its slope on the line, which are taken out of it. Only the first
        ``q`` columns, the numbers, have waves.
    """

    centre: np.ndarray
    factor: np.ndarray
    low: np.ndarray
    high: np.ndarray
    knots: np.ndarray
    slopes: np.ndarray
    trends: np.ndarray

    @classmethod
    def fit(
        cls, matrix: np.ndarray, is_dummy: np.ndarray, n_waves: int, n_numbers: int
    ) -> tuple[Columns, np.ndarray]:
        """Learn from a `matrix`, shape (n, p), and count each column's distinct values."""
        x = np.ascontiguousarray(matrix[:: 1 + len(matrix) // _MOST_ROWS].T)
        ordered, least, most = np.sort(x), matrix.min(axis=0), matrix.max(axis=0)
        n_values = np.maximum(1 + np.count_nonzero(np.diff(ordered), axis=1), 1 + (most > least))
        tail = min(1 / x.shape[1], 0.03) * 1.01
        knots = ordered[
            :, np.round(_KNOTS.clip(tail, 1 - tail) * (x.shape[1] - 1)).astype(int)
        ].T.copy()
        flat = knots[-1] <= knots[0]
        knots[0, flat], knots[-1, flat] = least[flat], most[flat]
        span = knots[-1] - knots[0]
        held = x.clip(knots[0, :, None], knots[-1, :, None])
        centre = held.mean(axis=1, dtype=float).astype(np.float32)
        deviation = np.maximum(held.std(axis=1), span / 12)
        deviation = np.where(n_values > 2, deviation, span / np.where(is_dummy, 1.4, 2))
        factor = np.divide(1, deviation, out=np.zeros_like(span), where=span > 0)
        steps = np.diff(knots, axis=0)
        ranks = np.diff(_KNOTS)[:, None] * (steps > 0)
        rises = _BY_RANK * ranks / (ranks.sum(axis=0) + 1e-30) + (1 - _BY_RANK) * steps / (
            span + 1e-30
        )
        slopes = np.divide(rises, steps, out=np.zeros_like(steps), where=steps > 0)
        margin = span / 10 * (n_values > 2)
        most_values = n_values[:n_numbers].max(initial=0)
        n_waves = min(n_waves, most_values - 1) * (most_values > 2)
        trends = np.zeros((n_waves, 2, n_numbers), np.float32)
        columns = cls(centre, factor, knots[0] - margin, knots[-1] + margin, knots, slopes, trends)
        features = columns.features(x, np.empty((len(columns.origins), x.shape[1]), np.float32))
        line, waves = (
            features[:n_numbers],
            features[len(x) :].reshape(n_waves, n_numbers, x.shape[1]),
        )
        mean = line.mean(axis=1)
        line -= mean[:, None]
        for wave, trend in zip(waves, trends, strict=True):
            trend[1] = np.vecdot(wave, line) / (np.vecdot(line, line) + 1e-6)
            trend[0] = wave.mean(axis=1) - trend[1] * mean
        return columns, n_values

    @property
    def origins(self) -> np.ndarray:
        """The column of each feature: first the lines, and then each wave of all the numbers."""
        n_waves, _, n_numbers = self.trends.shape
        return np.append(np.arange(len(self.centre)), np.tile(np.arange(n_numbers), n_waves))

    def take(self, columns: np.ndarray, n_waves: int) -> Columns:
        """Return what applies to these `columns`, in rising order, and their first waves."""
        fields = {
            name: field[..., columns] for name, field in vars(self).items() if name != "trends"
        }
        return Columns(
            **fields, trends=self.trends[:n_waves, :, columns[columns < self.trends.shape[2]]]
        )

    def lines(self, x: np.ndarray) -> np.ndarray:
        """Return the standardised columns, with their far tails drawn in."""
        z = x.clip(self.low[:, None], self.high[:, None])
        z -= self.centre[:, None]
        z *= self.factor[:, None]
        return z / np.sqrt(1 + np.square(np.square(z / _FARTHEST))) ** 0.5

    def places(self, x: np.ndarray) -> np.ndarray:
        """Return where each value of the first few columns lies in its own, from 0 to 1."""
        place, knots = np.zeros_like(x), self.knots[:, : len(x), None]
        for low, high, slope in zip(knots, knots[1:], self.slopes[:, : len(x), None], strict=False):
            part = np.minimum(x, high)
            np.maximum(part, low, out=part)
            part -= low
            part *= slope
            place += part
        return place

    def features(self, x: np.ndarray, features: np.ndarray) -> np.ndarray:
        """Fill `features` with the lines, and then each ``cos(k pi place)`` less its trend."""
        features[: len(x)], q = self.lines(x), self.trends.shape[2]
        place = self.places(x[:q]) if self.trends.size else x[:q]
        for k, (mean, slope) in enumerate(self.trends[..., None]):
            wave = features[len(x) + k * q :][:q]
            np.cos(place * np.float32((k + 1) * np.pi), out=wave)
            wave -= mean
            wave -= slope * features[:q]
        return features
