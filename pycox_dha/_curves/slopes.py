"""How much a prediction moves with the log of each rate behind it."""

import numpy as np
from scipy.special import exprel

from pycox_dha._curves.hazards import HazardCurves


def slopes(
    curves: HazardCurves,
    times: np.ndarray,
    start: np.ndarray | None,
    cause: int | None,
    specific: bool = False,
) -> np.ndarray:
    """Return the derivative of ``G``, as in `Errors`, with shape (n_causes, nodes, T, n).

    More of cause ``j``'s hazard at time ``s`` moves the incidence ``F`` of the `cause` by
    ``[j is the cause] S(s) - (F(t) - F(s))`` for each unit. That is averaged over each cell.
    """
    early, late = _exposure(curves, times)
    if start is not None:
        spent = _exposure(curves, start)
        early, late = early - spent[0], late - spent[1]
    rates = curves.rates.transpose(2, 0, 1)[:, :, None]
    is_cause = (np.arange(1, len(rates) + 1) == cause)[:, None, None, None]
    if cause is None or specific:
        early[1:] += late
        result = rates.astype(np.float32) * early.astype(np.float32)
        return result if cause is None else result * is_cause
    cells = rates * early
    cells[:, :-1] += rates[:, 1:] * late
    hazard = cells.sum(axis=0)
    kept = exprel(-hazard)
    survival = np.exp(hazard - hazard.cumsum(axis=0)) * kept
    gains = survival * cells[cause - 1]
    risk = gains.cumsum(axis=0)
    still_to_come = np.where(hazard > 1e-4, (1 - np.exp(-hazard) / kept) / (hazard + 1e-300), 0.5)
    effect = is_cause * survival - (risk[-1] - risk + still_to_come * gains)
    effect /= np.maximum(1 - risk[-1], 1e-16)
    result = effect * early
    result[:, 1:] += effect[:, :-1] * late
    return (result * rates).astype(np.float32)


def _exposure(curves: HazardCurves, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what multiplies the rate at each cell's start, and at its end, up to `times`.

    The shapes are (nodes, T, n) and (nodes - 1, T, n): the last cell has no end.
    """
    nodes, clock = curves.scale.nodes[:, None, None], curves.scale.clock(times)
    steps = np.diff(nodes, axis=0)
    part = ((clock - nodes[:-1]) / steps).clip(0, 1)
    late = steps * part**2 / 2
    return np.vstack([steps * part - late, np.maximum(clock - nodes[-1:], 0)]), late
