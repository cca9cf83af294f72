"""The shapes in time that every layer's effects are made of."""

from dataclasses import dataclass

import numpy as np

from pycox_dha._data.outcome import Outcome
from pycox_dha._maths.time_scale import TimeScale


@dataclass(frozen=True, eq=False)
class Shapes:
    """Functions of time at the clock's nodes, shape (shapes, nodes).

    Attributes
    ----------
    scale
        The clock.
    effects
        A constant, `n_smooth` ever faster waves, and then one for each stretch between jumps.
    baseline
        The same with more waves.
    """

    scale: TimeScale
    effects: np.ndarray
    baseline: np.ndarray
    n_smooth: int

    @classmethod
    def on(cls, scale: TimeScale, outcome: Outcome) -> Shapes:
        """Return the shapes, on a clock with as many nodes as the events can inform.

        Nodes are evenly spaced between the events' ranks and the log of the clock. The waves are
        orthonormal over the events, so that the constant carries an effect's mean.
        """
        n_events, end = np.count_nonzero(outcome.events), scale.readings[-1]
        readings = np.append(0, np.geomspace(1e-4 * min(scale.median, end), end, 200))
        ranks, logs = (
            readings / (readings + scale.median),
            np.log1p(50 * readings / scale.median),
        )
        places = 0.7 * ranks / ranks[-1] + 0.3 * logs / logs[-1]
        n_nodes = int(np.clip(2 * n_events ** (1 / 3) + 4, 12, 36))
        scale = scale.with_nodes(np.interp(np.linspace(0, 1, n_nodes), places, readings))
        place = np.interp(scale.nodes, readings, places)
        sample = outcome.take(slice(None, None, 1 + n_events // 5000))
        at = scale.clock(((sample.durations + sample.exits) / 2)[sample.events > 0])
        mass = np.bincount(np.searchsorted(scale.nodes[:-1], at), minlength=len(place)) / max(
            len(at), 1
        )
        mass = np.convolve(mass, [0.5, 0.5])[1:] + np.gradient(place) / 4
        n_smooth, n_waves = int(np.clip(np.log2(n_events / 20), 2, 6)), min(n_nodes - 2, 14)
        waves = np.cos(np.pi * np.arange(n_waves + 1)[:, None] * place)
        waves[1] = waves[1] / 2 + 1 - 2 * place
        root = np.sqrt(mass / mass.sum())
        waves = np.linalg.qr((waves * root).T)[0].T / root
        waves[0] = 1
        stretch = np.searchsorted(scale.jumps, scale.nodes)
        local = np.unique(stretch)[:, None] == stretch
        local = local[: len(local) * (len(local) > 1)]
        effects, baseline = (
            np.vstack([w, local]).astype(np.float32) for w in (waves[: n_smooth + 1], waves)
        )
        return cls(scale, effects, baseline, n_smooth)

    @property
    def smooth(self) -> np.ndarray:
        """The positions of the waves in `effects`."""
        return np.arange(1, 1 + self.n_smooth)

    @property
    def local(self) -> np.ndarray:
        """The positions of the stretches in `effects`."""
        return np.arange(1 + self.n_smooth, len(self.effects))

    @property
    def cohort(self) -> np.ndarray:
        """The log of each cause's rate in the whole cohort, shape (n_causes, 1)."""
        return np.log(np.logaddexp(0, self.scale.offsets), dtype=np.float32)[:, None]

    def log_rates(self, effects: np.ndarray, baseline: np.ndarray) -> np.ndarray:
        """Return shape (n_causes, nodes, n), from (n_causes, shapes, n) and (n_causes, nodes)."""
        log_rates = self.effects[: effects.shape[1]].T @ effects
        log_rates += baseline[..., None]
        return log_rates
