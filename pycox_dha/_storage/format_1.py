"""The state in a file of format 1, as format 2 lays it out."""

from typing import Any

import numpy as np
from scipy.interpolate import PchipInterpolator

from pycox_dha._storage.codec import decode, record
from pycox_dha._storage.format_1_blend import as_layers
from pycox_dha._storage.format_1_fitter import upgrade_fitter


def upgrade(kind: str, state: dict[str, Any]) -> dict[str, Any]:
    """Return the `state` of a model of class `kind`."""
    if kind == "HarmonicCoxFitter":
        return upgrade_fitter(state)
    if kind in ("DHA", "HarmonicCoxPH"):
        return _neural(state)
    encoder = state["encoder"] | {"columns_": decode(state["encoder"]["columns_"], {})}
    parameters = {k: tuple(v) if isinstance(v, list) else v for k, v in state["parameters"].items()}
    state = state | {"encoder": record("TableEncoder", encoder), "parameters": parameters}
    state["scope"] = record("Scope", {})
    if kind == "DHASurvivalAnalysis":
        ranked = not state["delayed_entry"] and parameters["n_causes"] == 1
        model, gamma = as_layers(_neural(state["model"])), parameters["gamma"]
        state |= {"model": model, "uncertainty": None, "records": []}
        return state | {"gamma": gamma, "ranked": ranked}
    state["spread"] = None
    if "model" in state:
        return state | {"model": _neural(state["model"])}
    return state | {"baseline": record("Baseline", state["baseline"]), "gamma": parameters["gamma"]}


def _neural(state: dict[str, Any]) -> dict[str, Any]:
    spec, learned = state["inputs"], dict(state["learned"])
    if spec is not None:
        kinds = ["i" if integer else "f" for integer in spec["integer"]]
        spec = {"columns": decode(spec["columns"], {}), "widths": spec["widths"], "kinds": kinds}
    learned["spec"], learned["mean_weight"] = (
        spec and record("InputSpec", spec),
        state["mean_weight"],
    )
    learned["gamma"], learned["scope"] = None, record("Scope", {})
    if state["model"] == "DHA":
        learned["scale"] = learned["time_scale"] and _time_scale(learned["time_scale"])
        own = {"by_time": learned["correction"], "knots": np.empty(0), "slopes": np.ones(1)}
        learned["calibration"] = None if own["by_time"] is None else record("Calibration", own)
    else:
        learned["baseline"] = learned["baseline"] and record("Baseline", learned["baseline"])
    return state | {"learned": learned}


def _time_scale(state: dict[str, Any]) -> Any:
    """Add what format 1 derived: its clock was a capped monotone cubic, with no jumps."""
    knots, levels = state["knots"], state["levels"]
    secants = np.diff(levels) / np.diff(knots)
    slopes = PchipInterpolator(knots, levels)(knots, 1)
    slopes[1:-1] = np.minimum(slopes[1:-1], 2 * np.minimum(secants[:-1], secants[1:]))
    slopes[[0, -1]] = secants[[0, -1]]
    end, median = levels[-1], state["median"]
    squashed = np.linspace(0, end / (end + median), 49)[:-1]
    grid = np.append(median * squashed / (1 - squashed), end)
    derived = {
        "slopes": np.stack([slopes[:-1], slopes[1:]]),
        "jumps": np.empty(0),
        "turns": levels,
        "grid": np.linspace(0, end, 513) if state["kind"] == "linear" else grid,
    }
    return record("TimeScale", state | derived)
