"""One raw column, as numbers or as levels."""

import unicodedata
from collections.abc import Hashable
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from pycox_dha._data.checks import NUMBER_KINDS, as_numbers, listed

MISSING = "\0missing"  # the level of a gap
_DATE_KINDS = ("datetime64", "datetime", "date", "time", "period")
MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
DATE_TEXT = (
    r"\s*(?:\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{2,4}"  # 2020-01-31, 31/1/20
    rf"|\d\d?[- /]?{MONTH}[- /]?\d{{2,4}}|{MONTH}\.? \d\d?,? \d{{4}})"  # 31jan2020, Jan 31, 2020
)


def is_known(values: pd.Series, levels: list[Any]) -> np.ndarray:
    """Tell which `values` an encoder reads as one of its `known_levels`."""
    codes, keys = level_keys(values)
    return known_as(keys, dict.fromkeys(levels, 0))[codes] >= 0


def level_shares(column: pd.Series, counts: np.ndarray | None = None) -> dict[str, float]:
    """Return each level's share of the rows, or of their `counts`, by an encoder's names."""
    codes, keys = level_keys(column)
    totals = pd.Series(np.bincount(codes % len(keys), counts, len(keys)), keys)
    return (totals.groupby(level=0).sum() / totals.sum()).drop(MISSING).to_dict()


def is_plain(dtype: object) -> bool:
    """Tell NumPy's own numbers from every other type."""
    return isinstance(dtype, np.dtype) and dtype.kind in "biuf"


def holds_numbers(column: pd.Series) -> bool:
    """Tell numbers from categories, and refuse what is neither."""
    categorical = isinstance(column.dtype, pd.CategoricalDtype)
    kind = pd.api.types.infer_dtype(column.cat.categories if categorical else column.dropna())
    if kind in _DATE_KINDS or column.dtype.kind == "M":
        raise TypeError(_date_message(column.name))
    if kind == "complex":
        raise ValueError(f"Complex data not supported, as in column {column.name!r}.")
    return not categorical and (kind in NUMBER_KINDS or kind.startswith("timedelta"))


def as_floats(column: pd.Series, name: Hashable) -> np.ndarray:
    """Return a column of numbers, with time spans in days and gaps as NaN."""
    if pd.api.types.infer_dtype(column).startswith("timedelta"):
        column = pd.to_timedelta(column) / np.timedelta64(1, "D")
    return as_numbers(column, f"Column {name!r}").astype(float, copy=False)


def level_keys(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Return each row's position in a list of levels, written so that 1, 1.0 and "1" agree."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        codes, levels = column.array.codes, column.dtype.categories
        if len(levels) > len(codes):  # a few rows need not spell out thousands of levels
            used = np.unique(codes[codes >= 0])
            codes, levels = np.where(codes < 0, -1, np.searchsorted(used, codes)), levels[used]
    else:
        try:
            codes, levels = pd.factorize(column.to_numpy())
        except TypeError as error:
            raise TypeError(
                f"Column {column.name!r} holds lists or other objects, but each argument must be a "
                "string or a number."
            ) from error

    def key(level: object) -> str:
        if isinstance(level, int | float | np.number | np.bool_):
            return str(int(level)) if float(level).is_integer() else f"{level:.7g}"
        return str(level)

    return codes, [*map(key, levels), MISSING]  # a gap's code is -1


def known_as(keys: list[str], known: dict[str, int]) -> np.ndarray:
    """Return what each of `level_keys` is `known` as, or -1."""
    if all(key in known for key in keys[:-1]):
        return np.array([known.get(key, -1) for key in keys])
    # A round trip through a file turns "01" into 1, and "True" into True.
    loose = {_as_number(key): level for key, level in known.items()}
    return np.array([known.get(key, loose.get(_as_number(key), -1)) for key in keys])


def plain_spelling(level: str) -> str:
    """Return a level without its case, spacing or variants of letters."""
    return "".join(unicodedata.normalize("NFKC", level).casefold().split())


def _as_number(key: str) -> float | str:
    with suppress(ValueError):
        return float({"true": "1", "false": "0"}.get(key.lower(), key))
    return key


def refuse_misleading_text(column: pd.Series, levels: pd.Series, most: float) -> None:
    """Refuse dates, numbers and, with over `most` levels a row, ids."""
    if levels.empty:
        return
    name, example = column.name, listed(levels[:3])
    if len(levels) > 1 and levels.str.match(DATE_TEXT, case=False).mean() > 0.8:
        raise TypeError(_date_message(name))
    declared = isinstance(column.dtype, pd.CategoricalDtype)
    numbers = pd.to_numeric(levels.str.replace(",", "").str.strip("%$€£ "), errors="coerce")
    if len(levels) > 20 and not declared and numbers.notna().mean() > 0.8:
        example = listed([*levels[numbers.isna()][:2], levels[numbers.notna().idxmax()]])
        raise TypeError(
            f"Column {name!r} holds numbers as text, such as {example}. Convert it with "
            "`pd.to_numeric`, or with `.astype('category')` if they are codes. Drop an id."
        )
    if len(levels) > max(10, most * column.count()):
        raise ValueError(
            f"Column {name!r} has {len(levels)} different values in {column.count()} rows, such as "
            f"{example}, so it looks like an id or free text. Drop it, or make it the index."
        )


def _date_message(name: Hashable) -> str:
    return (
        f"Column {name!r} holds dates, which often give away the outcome or the length of "
        "follow-up. Drop it, or turn it into a number that is known at entry, such as age."
    )
