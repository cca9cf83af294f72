"""The state in a file of format 1, as format 2 lays it out."""

from typing import Any

import numpy as np

from pycox_dha._storage.codec import decode, record, record_class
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
    others = {"gamma_": parameters["gamma"]}
    if kind == "DHASurvivalAnalysis":
        ranked = not state["delayed_entry"] and parameters["n_causes"] == 1
        others |= {"_records": [], "_ranked": ranked}
        weights, learned = state["model"]["weights"], state["model"]["learned"]
        hazard = as_layers(weights, _time_scale(learned["time_scale"]), learned["correction"])
        model = record_class("LayeredModel")(hazard, None)
    elif "model" in state:
        score = record_class("Perceptrons").of_deep_surv(state["model"]["weights"])
        baseline = record("Baseline", state["model"]["learned"]["baseline"])
        model = record_class("CoxModel")(score, baseline, None)
    else:
        baseline = record("Baseline", state["baseline"])
        model = record_class("CoxModel")(state["coefficients"], baseline, None)
    fitted = record_class("TableModel")(record("TableEncoder", encoder), model, record("Scope", {}))
    return {"parameters": parameters, "fitted": fitted, "others": others}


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
    from scipy.interpolate import PchipInterpolator  # which other files do not wait for

    state = dict(state)
    knots, readings = state["knots"], state.pop("levels")
    secants = np.diff(readings) / np.diff(knots)
    slopes = PchipInterpolator(knots, readings)(knots, 1)
    slopes[1:-1] = np.minimum(slopes[1:-1], 2 * np.minimum(secants[:-1], secants[1:]))
    slopes[[0, -1]] = secants[[0, -1]]
    end, median = readings[-1], state["median"]
    squashed = np.linspace(0, end / (end + median), 49)[:-1]
    grid = np.append(median * squashed / (1 - squashed), end)
    derived = {
        "readings": readings,
        "slopes": np.stack([slopes[:-1], slopes[1:]]),
        "jumps": np.empty(0),
        "turns": readings,
        "grid": np.linspace(0, end, 513) if state["kind"] == "linear" else grid,
    }
    return record("TimeScale", state | derived)
