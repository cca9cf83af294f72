"""The estimator of format 1, a blend of three nets, as a log hazard in layers."""

from typing import Any

import numpy as np

from pycox_dha._storage.codec import record

_LIMIT = 6  # standard deviations, at which it held a column


def as_layers(state: dict[str, np.ndarray], scale: Any, correction: np.ndarray | None) -> Any:
    """Return the `LayeredHazard` that predicts as a `DHA` with this net's `state` and clock did."""
    net = {name.removeprefix("net."): value for name, value in state.items()}
    time = scale.net_time(scale.nodes)
    place = (time - net["span"][0]) / (net["span"][1] - net["span"][0])
    waves = (
        np.cos(place * net["frequencies"][:, None], dtype=np.float32) * net["amplitudes"][:, None]
    )
    baseline = (net["shift"] + scale.offsets)[:, None] + 0 * time
    if correction is not None:
        baseline += correction.T @ (time / 2) ** np.arange(3)[:, None]

    centre, factor, column = (net[f"features.{name}"] for name in ("center", "scale", "column"))
    slope, intercept, floor, ceiling = net["features.ramp"]
    lines = [factor, -centre * factor, 0 * factor - _LIMIT, 0 * factor + _LIMIT]
    pieces = [slope * factor[column], intercept + slope * lines[1][column], floor, ceiling]
    numbers, columns = np.hstack([lines, pieces]), np.append(np.arange(len(factor)), column)
    ramps, layers = record("Ramps", {"columns": columns, "numbers": numbers}), []
    for depth in range(3):
        weights, biases = (
            [net[f"experts.{depth}.{part}.{i}"] for i in range(depth + 1)]
            for part in ("weights", "biases")
        )
        gates = np.exp(2.5 * net.get(f"experts.{depth}.gates", np.float32(0)))
        weights[0] = weights[0] * gates * min(1, (30 / len(columns)) ** 0.5)
        fields = {"ramps": ramps, "weights": weights, "biases": biases, "n_causes": len(baseline)}
        layers.append(
            record("Perceptrons", fields | {"activation": "relu" if depth == 2 else "silu"})
        )
    shapes = {"scale": scale, "effects": waves, "baseline": waves, "n_smooth": len(waves) - 1}
    fields = {
        "shapes": record("Shapes", shapes),
        "baseline": np.float32(baseline),
        "layers": layers,
        "shares": np.repeat(net["blend"][:, None], len(waves), axis=1),
        "softplus": True,
    }
    return record("LayeredHazard", fields)
