"""Any model's state as strict JSON and numeric arrays, with every label keeping its type.

Every JSON object is a tag, so that users' labels cannot be mistaken for one.
"""

import datetime
import math
from collections.abc import Mapping
from dataclasses import fields
from importlib import import_module
from typing import Any

import numpy as np
import pandas as pd

# The only classes that a file can name, and where they live. One is stored as its fields, or as
# its `_state()` if it has that and a `_from_state`.
_RECORDS = {
    "Additive": "_layers.additive",
    "Baseline": "_maths.breslow",
    "Calibration": "_neural.calibration",
    "Columns": "_layers.columns",
    "CoxModel": "_estimators._fitted",
    "Design": "_layers.additive",
    "Estimate": "_fitter._estimate",
    "Fit": "_fitter._fit",
    "InputSpec": "_torch.inputs",
    "LayeredHazard": "_layers.model",
    "LayeredModel": "_estimators._fitted",
    "Levels": "_layers.additive",
    "Normal": "_layers.posterior",
    "Perceptrons": "_layers.perceptrons",
    "Posterior": "_layers.posterior",
    "Ramps": "_layers.perceptrons",
    "Recalibration": "_curves.recalibration",
    "Record": "_layers.summary",
    "Roles": "_fitter._sample",
    "Scope": "_curves.scope",
    "Settings": "_fitter._fit",
    "Shapes": "_layers.shapes",
    "Spread": "_maths.spread",
    "TableEncoder": "_data.table",
    "TableModel": "_estimators._fitted",
    "TimeScale": "_maths.time_scale",
    "Trees": "_layers.trees",
    "Uncertainty": "_layers.errors",
}


def encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    """Return `value` as JSON, moving its arrays to `arrays`. NumPy's scalars become Python's."""
    if value is None or type(value) in (str, int, bool):
        return value
    if type(value).__module__ == f"pycox_dha.{_RECORDS.get(type(value).__name__)}":
        if hasattr(value, "_state"):
            state = value._state()
        else:
            state = {field.name: getattr(value, field.name) for field in fields(value)}
        return {"record": [type(value).__name__, encode(state, arrays)]}
    match value:
        case _ if value is pd.NA or value is pd.NaT:
            return {"missing": str(value)}
        case datetime.datetime() | np.datetime64():
            stamp = pd.Timestamp(value)
            named_zone = getattr(stamp.tz, "key", None) or getattr(stamp.tz, "zone", None)
            return {"timestamp": [stamp.isoformat(), named_zone]}
        case datetime.timedelta() | np.timedelta64():
            return {"timedelta": pd.Timedelta(value).value}
        case datetime.date():
            return {"date": value.isoformat()}
        case np.generic():
            return encode(value.item(), arrays)
        case float() if not math.isfinite(value):
            return {"float": repr(value)}
        case _ if type(value) is float:
            return value
        case np.ndarray():
            arrays[name := str(len(arrays))] = np.require(value, requirements="C")
            return {"array": name}
        case list():
            return [encode(item, arrays) for item in value]
        case tuple():
            return {"tuple": encode(list(value), arrays)}
        case dict() if all(type(key) is str for key in value):
            return {"dict": {key: encode(item, arrays) for key, item in value.items()}}
        case dict():
            return {"pairs": encode([list(value), list(value.values())], arrays)}
        case pd.Period():
            return {"period": [value.ordinal, value.freqstr]}
        case pd.Interval():
            return {"interval": encode([value.left, value.right, value.closed], arrays)}
    raise TypeError(
        f"The label {value!r} is a {type(value).__name__}, which cannot be saved. "
        "Use text or numbers for column names and categories."
    )


def decode(item: Any, arrays: Mapping[str, np.ndarray]) -> Any:
    """Undo `encode`."""
    match item:
        case None | str() | int() | float():
            return item
        case list():
            return [decode(part, arrays) for part in item]
        case {"array": str(name)}:
            return arrays[name]
        case {"dict": dict(items)}:
            return {key: decode(value, arrays) for key, value in items.items()}
        case {"record": [str(name), state]}:
            return record(name, decode(state, arrays))
        case {"pairs": list(parts)}:
            return dict(zip(*decode(parts, arrays), strict=True))
        case {"tuple": list(parts)}:
            return tuple(decode(parts, arrays))
        case {"missing": name}:
            return pd.NaT if name == "NaT" else pd.NA
        case {"timestamp": [str(text), zone]}:
            return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)
        case {"timedelta": int(nanoseconds)}:
            return pd.Timedelta(nanoseconds)
        case {"float": str(text)}:
            return float(text)
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"period": [int(ordinal), str(freq)]}:
            return pd.Period(ordinal=ordinal, freq=freq)
        case {"interval": list(parts)}:
            return pd.Interval(*decode(parts, arrays))
    raise KeyError(item)


def record(name: str, state: dict[str, Any]) -> Any:
    """Build one of the listed classes from its stored `state`."""
    kind = record_class(name)
    return kind._from_state(state) if hasattr(kind, "_from_state") else kind(**state)


def record_class(name: str) -> Any:
    """Return one of the listed classes."""
    return getattr(import_module(f"pycox_dha.{_RECORDS[name]}"), name)
