"""The state of a `HarmonicCoxFitter` in a file of format 1, as format 2 lays it out."""

from typing import Any

import numpy as np

from pycox_dha._storage.codec import decode, record


def upgrade_fitter(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1 tagged each label on its own, and wrote a formula's arrays as lists."""
    formula = state["formula"]
    if formula is not None:
        formula = formula | {
            "dtypes": [_values(d) if isinstance(d, dict) else d for d in formula["dtypes"]],
            "levels": _values(formula["levels"]),
            "transforms": _transforms(formula["transforms"]),
        }
    typical = decode({"pairs": [state["columns"], state["typical"]]}, {})
    roles = ("duration", "event", "entry", "weights", "cluster", "strata")
    fit = {
        "settings": record("Settings", _values(state["settings"])),
        "roles": record("Roles", dict(zip(roles, decode(state["roles"], {}), strict=True))),
        "design": {"typical": typical, "formula": formula},
        "stratum_labels": decode(state["strata"], {}),
        "estimate": _estimate(_values(state["estimate"])),
        "unweighted": _estimate(_values(state["unweighted"])),
        "timeline": state["timeline"],
        "time": state["time"],
        "weights": None,
    }
    return {"fit": record("Fit", fit), "arguments": _values(state["arguments"])}


def _estimate(state: dict[str, Any]) -> object:
    curves = state.pop("cumulative"), state.pop("predictive"), None, None, None
    return record("Estimate", state | {"lazy_curves": curves})


def _values(packed: dict[str, Any]) -> dict[str, Any]:
    return {k: v if isinstance(v, np.ndarray) else decode(v, {}) for k, v in packed.items()}


def _transforms(packed: dict[str, Any]) -> Any:
    if "keys" in packed:
        values = map(_transforms, packed["values"])
        return dict(zip(decode(packed["keys"], {}), values, strict=True))
    if "list" in packed:
        return [_transforms(item) for item in packed["list"]]
    if "shape" in packed:
        return np.array(decode(packed["flat"], {}), float).reshape(packed["shape"])
    return decode(packed["scalar"], {})[0]
