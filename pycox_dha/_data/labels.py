"""Column, stratum and category labels as JSON values that keep their types."""

import datetime
import math
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd


def encode_labels(labels: Iterable[Any]) -> list[Any]:
    """Return `labels` as strict JSON values, refusing a type that would not come back."""
    return [_encode(label) for label in labels]


def decode_labels(encoded: list[Any]) -> list[Any]:
    """Return the labels that `encode_labels` was given. NumPy scalars come back as Python's."""
    return [_decode(item) for item in encoded]


def _encode(label: Any) -> Any:
    if label is pd.NA or label is pd.NaT:
        return {"missing": str(label)}
    if isinstance(label, datetime.datetime | np.datetime64):
        stamp = pd.Timestamp(label)
        named_zone = getattr(stamp.tz, "key", None) or getattr(stamp.tz, "zone", None)
        return {"timestamp": [stamp.isoformat(), named_zone]}
    if isinstance(label, datetime.timedelta | np.timedelta64):
        return {"timedelta": pd.Timedelta(label).value}
    if isinstance(label, np.generic):
        label = label.item()
    if isinstance(label, float) and not math.isfinite(label):
        return {"float": repr(label)}
    if label is None or type(label) in (str, int, float, bool):
        return label
    if isinstance(label, tuple):
        return {"tuple": encode_labels(label)}
    if isinstance(label, datetime.date):
        return {"date": label.isoformat()}
    if isinstance(label, pd.Period):
        return {"period": [label.ordinal, label.freqstr]}
    if isinstance(label, pd.Interval):
        return {"interval": encode_labels([label.left, label.right, label.closed])}
    raise TypeError(
        f"The label {label!r} is a {type(label).__name__}, which cannot be saved. "
        "Use text or numbers for column names and categories."
    )


def _decode(item: Any) -> Any:
    match item:
        case None | str() | int() | float():
            return item
        case {"missing": name}:
            return pd.NaT if name == "NaT" else pd.NA
        case {"timestamp": [str(text), zone]}:
            return pd.Timestamp(text).tz_convert(zone) if zone else pd.Timestamp(text)
        case {"timedelta": int(nanoseconds)}:
            return pd.Timedelta(nanoseconds)
        case {"float": str(text)}:
            return float(text)
        case {"tuple": list(parts)}:
            return tuple(decode_labels(parts))
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"period": [int(ordinal), str(freq)]}:
            return pd.Period(ordinal=ordinal, freq=freq)
        case {"interval": list(parts)}:
            return pd.Interval(*decode_labels(parts))
    raise ValueError(f"{item!r} is not a stored label.")
