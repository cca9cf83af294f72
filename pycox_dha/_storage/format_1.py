"""The state in a file of format 1, as format 2 lays it out."""

from typing import Any

from pycox_dha._storage.codec import decode, record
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
    if "model" in state:
        return state | {"model": _neural(state["model"])}
    return state | {"baseline": record("Baseline", state["baseline"])}


def _neural(state: dict[str, Any]) -> dict[str, Any]:
    spec, learned = state["inputs"], dict(state["learned"])
    learned["spec"] = spec and record("InputSpec", spec | {"columns": decode(spec["columns"], {})})
    learned["mean_weight"] = state["mean_weight"]
    if state["model"] == "DHA":
        learned["scale"] = learned["time_scale"] and record("TimeScale", learned["time_scale"])
    else:
        learned["baseline"] = learned["baseline"] and record("Baseline", learned["baseline"])
    return state | {"learned": learned}
