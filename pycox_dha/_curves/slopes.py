"""How much a prediction moves with the log of each rate behind it."""

import numpy as np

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
        if not specific:
            return rates.astype(np.float32) * early.astype(np.float32)
        # In double precision, because a hazard is a difference between two near times.
        return rates * (cause is None or is_cause) * early
    rates, early, late = (part.astype(np.float32) for part in (rates, early, late))
    cells = rates * early
    cells[:, :-1] += rates[:, 1:] * late
    hazard = cells.sum(axis=0) + np.float32(1e-30)
    before = np.tri(len(hazard), k=-1, dtype=np.float32)
    survival = np.exp(-np.tensordot(before, hazard, 1)) * (np.expm1(-hazard) / -hazard)
    gains = survival * cells[cause - 1]
    # Of a cell's gain, the part that comes after a random moment in it: a half, or less.
    wide = hazard.clip(0.03, 50)
    later = np.tensordot(before.T, gains, 1) + gains * (1 / hazard.clip(0.03) - 1 / np.expm1(wide))
    free = np.exp(-hazard.sum(axis=0)) + (survival * cells[~is_cause.ravel()]).sum(axis=(0, 1))
    effect = (is_cause * survival - later) / (free + np.float32(1e-16))
    result = effect * early
    result[:, 1:] += effect[:, :-1] * late
    result *= rates
    return result


def _exposure(curves: HazardCurves, times: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return what multiplies the rate at each cell's start, and at its end, up to `times`.

    The shapes are (nodes, T, n) and (nodes - 1, T, n): the last cell has no end.
    """
    nodes, clock = curves.scale.nodes[:, None, None], curves.scale.clock(times)
    steps = np.diff(nodes, axis=0)
    part = ((clock - nodes[:-1]) / steps).clip(0, 1)
    late = steps * part**2 / 2
    return np.vstack([steps * part - late, np.maximum(clock - nodes[-1:], 0)]), late
