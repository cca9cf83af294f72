"""Which columns of a training file are numbers, which are levels, and which are no covariates."""

import re
from collections.abc import Collection, Iterable

import numpy as np
import pandas as pd

from pycox_dha._cli.cells import GAPS, Cells, spelling
from pycox_dha._cli.dates import ANY_DATE
from pycox_dha._cli.reading import Chunk
from pycox_dha._data.checks import listed, warn

_NUMBER = r"[+-]?(?:(?:\d+(?:[.,'\s]\d{3})*(?:[.,]\d*)?|[.,]\d+)(?:e[+-]?\d+)?|inf)"
_WITH_UNIT = rf"[$€£]?\s?{_NUMBER}(?:[%$€£]|\s[^\d\s]{{1,8}})?"
_ID_NAME = r"(?:^|[_\s.])(?i:id)$|[a-z]I[dD]$"
_FEW_LEVELS, _PROBED_TEXTS = 20, 2000


def as_found(chunk: Chunk, names: Iterable[str], categories: Collection[str]) -> pd.DataFrame:
    """Return each column as what most of its cells are, or as levels if it is in `categories`."""
    return pd.DataFrame({name: _column(chunk[name], name in categories) for name in names})


def describe(X: pd.DataFrame) -> str:
    """Return lines that show how each covariate was read."""
    numbers = X.select_dtypes(["number", "bool"]).columns
    kinds = {"Numbers": numbers, "Categories": X.columns.drop(numbers)}
    return "\n".join(f"{kind}: {listed(names, 40)}" for kind, names in kinds.items() if len(names))


def holds_dates(cells: Cells) -> bool:
    """Tell whether most cells are dates."""
    return not cells.is_typed and _share(cells, f"(?:{ANY_DATE}).*") > 0.8


def is_id(column: pd.Series) -> bool:
    """Tell whether a column only names or numbers its rows."""
    values = column.dropna()
    if len(values) < 50 or len(values) < len(column) / 2 or values.nunique() < 0.95 * len(values):
        return False
    if column.dtype.kind != "f":
        return True
    is_run = np.ptp(values) < 2 * len(values) or values.is_monotonic_increasing
    return not (values % 1).any() and bool(is_run or re.search(_ID_NAME, str(column.name)))


def _column(cells: Cells, is_category: bool) -> np.ndarray | pd.Categorical:
    if not cells.is_typed and _share(cells, r"\w+") == 1:
        is_category |= bool(cells.distinct[1].str.fullmatch(r"0\d+").any())  # codes, such as "01"
    if not is_category and (cells.is_typed or _holds_numbers(cells)):
        return cells.numbers(advice=" If the column holds codes, name it in --categories.")
    levels = cells.levels()
    spellings = pd.Index([spelling(level) for level in levels.categories])
    if len(alike := levels.categories[spellings.duplicated(keep=False)]):
        warn(f"Column {cells.name!r} has {listed(alike)} as different values.", UserWarning)
    # The estimators take a category at its word, and look for ids in plain text.
    return levels if is_category else np.asarray(levels, object)


def _holds_numbers(cells: Cells) -> bool:
    many = len(cells.distinct[1]) > _FEW_LEVELS
    share = _share(cells, _WITH_UNIT if many else _NUMBER)
    return bool(share > 0.5 or np.isnan(share) or _share(cells, "true|false") == 1)


def _share(cells: Cells, pattern: str) -> float:
    """Return the share of the filled cells that match, which is NaN if all are gaps."""
    codes, texts = cells.distinct
    step = 1 + len(texts) // _PROBED_TEXTS
    texts, counts = texts[::step], np.bincount(codes)[::step]
    counts = counts * ~texts.str.lower().isin(GAPS).to_numpy()
    matches = texts.str.fullmatch(pattern, case=False).to_numpy(bool)
    return counts[matches].sum() / counts.sum() if counts.any() else np.nan
