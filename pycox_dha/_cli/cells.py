"""A column of a file as numbers or levels. What a cell becomes depends on no other cell."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

GAPS = frozenset({"", "na", "n/a", "#n/a", "nan", "nat", "<na>", "null", "none", "\\n"})
_WORDS = dict.fromkeys(GAPS, "nan") | {"true": "1", "false": "0"}
Batches = Iterator[tuple[list[pa.Array], np.ndarray]]  # columns, and their row numbers


def is_filled(column: pa.Array) -> np.ndarray:
    """Flag the cells that hold more than spaces."""
    text = pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    return pc.not_equal(text, "").to_numpy(zero_copy_only=False)


def clean(text: object) -> str:
    """Return a name or a level without padding, and with its accents composed."""
    return unicodedata.normalize("NFC", str(text)).strip()


def spelling(level: object) -> str:
    """Return a level without its letter case, the width of its letters or a final period."""
    return unicodedata.normalize("NFKC", clean(level)).casefold().removesuffix(".")


def key(level: object) -> str:
    """Return a spelling on which "Yes" and "yes" agree, and so do 1, "1.0" and True."""
    text = re.sub(r"^(-?\d+),(\d\d?)$", r"\1.\2", spelling(level))
    return re.sub(r"^(-?\d+)[.,]0*$", r"\1", {"true": "1", "false": "0"}.get(text, text))


@dataclass(frozen=True, eq=False)
class Cells:
    """Some rows of one column.

    Attributes
    ----------
    values : n cells
        As the file has them, which in CSV is text.
    rows : shape (n,)
        Their row numbers, as a spreadsheet shows them.
    decimal, thousands
        The file's marks.
    """

    name: str
    values: pa.Array
    rows: np.ndarray
    decimal: str = "."
    thousands: str | None = None

    def take(self, kept: np.ndarray) -> Self:
        """Return the cells that `kept` flags, or whose positions it lists."""
        at = np.arange(len(self.rows))[kept]
        return replace(self, values=self.values.take(at), rows=self.rows[at])

    def refuse(self, bad: np.ndarray, problem: str) -> None:
        """Raise a `ValueError` that names the first cell flagged in `bad`, if there is one."""
        if bad.any():
            first = int(bad.argmax())
            codes, texts = self.distinct
            found = f"holds {text[:60]!r}" if (text := texts.iloc[codes[first]]) else "is empty"
            raise ValueError(f"Column {self.name!r} {found} in row {self.rows[first]}{problem}")

    @cached_property
    def distinct(self) -> tuple[np.ndarray, pd.Series]:
        """Each cell's position among the different texts, and those texts. A null is ""."""
        if pa.types.is_nested(self.values.type):
            raise TypeError(f"Column {self.name!r} holds lists or records, which cannot be read.")
        coded = self.values.cast(pa.string()).fill_null("").dictionary_encode()
        texts = [*map(clean, coded.dictionary.to_numpy(zero_copy_only=False))]
        return coded.indices.to_numpy(), pd.Series(texts, dtype=object)

    @property
    def is_typed(self) -> bool:
        """Whether the file itself says that these are numbers."""
        kinds = "integer", "floating", "decimal", "boolean", "duration", "null"
        return any(getattr(pa.types, f"is_{kind}")(self.values.type) for kind in kinds)

    def is_gap(self) -> np.ndarray:
        """Flag the cells that are empty, or say so."""
        codes, texts = self.distinct
        return np.array([text.lower() in GAPS for text in texts], bool)[codes]

    def numbers(self, infinite: bool = False, advice: str = "") -> np.ndarray:
        """Return floats, with gaps as NaN and time spans in days, refusing anything else."""
        if pa.types.is_duration(self.values.type):
            values = self.values.to_numpy(zero_copy_only=False) / np.timedelta64(1, "D")
        elif self.is_typed:
            values = self.values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        else:
            values = self._parsed(advice)
        if not infinite:
            self.refuse(np.isinf(values), ". Give a finite number, or leave it empty.")
        return values

    def amounts(self) -> np.ndarray:
        """Return times or weights, refusing gaps and negative ones."""
        values = self.numbers()
        self.refuse(~(values >= 0), ", but needs a number that is not negative in every row.")
        return values

    def levels(self, known: Sequence[Hashable] | None = None) -> pd.Categorical:
        """Return the texts, each as the one of the `known` levels that it spells, if any."""
        codes, texts = self.distinct
        # "NA" and "None" are also a region and a plan.
        spelt = {clean(level): level for level in (["NA", "None"] if known is None else known)}
        n_alike = Counter(map(key, known or ()))
        loose = {key(level): level for level in known or () if n_alike[key(level)] == 1}

        def level(text: str) -> Hashable:
            if text in spelt:
                return spelt[text]
            return loose.get(key(text), None if text.lower() in GAPS else text)

        found = [*map(level, texts)]
        positions, levels = pd.factorize(pd.Series(found, dtype=object))
        return pd.Categorical.from_codes(positions[codes], levels)

    def _parsed(self, advice: str) -> np.ndarray:
        if self.decimal == "." and not self.thousands:
            with suppress(pa.ArrowInvalid):  # The usual column needs no more than this.
                filled = pc.if_else(pc.equal(self.values, ""), None, self.values)
                return filled.cast(pa.float64()).to_numpy(zero_copy_only=False)
        codes, texts = self.distinct
        plain = [*map(self._plain, texts)]
        self.refuse(
            np.array([value is None for value in plain], bool)[codes],
            ", which is not a number. Correct it, or give the file's --decimal and --thousands "
            f"marks.{advice}",
        )
        return np.array(plain, float)[codes]

    def _plain(self, text: str) -> float | None:
        if self.thousands:
            mark = r"\s" if self.thousands.isspace() else re.escape(self.thousands)
            if re.fullmatch(rf"[+-]?[1-9]\d{{0,2}}({mark}\d{{3}})+([{self.decimal}]\d*)?", text):
                text = re.sub(mark, "", text)
        if "_" in text or (self.decimal == "," and "." in text):
            return None
        with suppress(ValueError):
            return float(_WORDS.get(text.lower(), text.replace(self.decimal, ".")))
        return None
