"""Lines that a script for one of pycox's other models leaves behind."""

from typing import Any, NoReturn

import numpy as np

from pycox_dha._data.checks import as_numbers, warn
from pycox_dha._torch.inputs import split_target

NO_LABEL_TRANSFORM = (
    "DHA takes raw durations. Delete the lines with `label_transform`, `labtrans` and "
    "`duration_index`, and pass the durations and events as they are."
)


def refusal(message: str) -> Any:
    """Return a method that stands in for one of pycox's, and says what to do in its place."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        """Raise a `TypeError` that says what to use in place of this method of pycox's.

        Parameters
        ----------
        *args, **kwargs
            Unused.
        """
        raise TypeError(message)

    return staticmethod(refuse)


def check_not_binned(target: object, n_outputs: int | None, net_is_known: bool) -> None:
    """Speak up if `target` is what a discrete-time label transform returns.

    That is int64 bin indices from 0, float32 events, and for `PCHazard` a fraction of the bin.
    Whole-number durations can look the same, so only a second sign is an error: the fraction, or a
    net with `n_outputs`, one for each bin.
    """
    fields = split_target(target)[0]
    if (
        not isinstance(fields, tuple | list)
        or hasattr(fields, "_fields")
        or len(fields) not in (2, 3)
    ):
        return
    types = [str(getattr(field, "dtype", "")).removeprefix("torch.") for field in fields]
    if types != ["int64", "float32", "float32"][: len(types)]:
        return
    bins, events, *fraction = (as_numbers(field, "target").ravel() for field in fields)
    if not len(bins) or len(bins) != len(events) or bins.min() > 1 or not 1 < bins.max() < 1000:
        return
    found = f"The durations look like bin indices, from 0 to {bins.max()}. {NO_LABEL_TRANSFORM}"
    advice = " If they are raw, give them as floats."
    if any(part.max() <= 1 and (part % 1).any() for part in fraction) or (
        n_outputs == bins.max() + 1
    ):
        raise ValueError(found + advice)
    # A transform rounds events up, so that its first bin has none. No such net has one output.
    if (
        net_is_known
        and n_outputs != 1
        and not fraction
        and (bins == 0).any()
        and not np.any(events[bins == 0])
    ):
        warn(found + advice, UserWarning)
