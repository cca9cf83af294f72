"""A CSV file: its encoding, header and marks, and then its rows."""

import codecs
import csv
import io
import re
from argparse import Namespace
from collections.abc import Collection
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.csv

from pycox_dha._cli.cells import Batches, clean, is_filled

HEAD_BYTES, _BLOCK_BYTES, _TITLE_ROWS = 2**18, 2**18, 100
_SEPARATORS = ",;\t|"
_GROUPED = r"[+-]?[1-9]\d{0,2}([.,]\d{3})+"  # 1.234, which reads two ways


class CsvFile:
    """Finds the header and the marks from `head`, the file's first `HEAD_BYTES`, alone.

    The other arguments and the attributes are as in `TableFile`, with `header` for the names as
    they are written.
    """

    def __init__(self, path: Path, head: bytes, args: Namespace, expected: Collection[str]) -> None:
        self._path, self._thousands, self.decimal = path, args.thousands, args.decimal or "."
        self.n_rows: int | None = None
        wanted = {clean(name).casefold() for name in expected}
        if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise ValueError(f"{self._path} is a workbook or an archive. Save the table as CSV.")
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self._encoding = args.encoding or ("utf-16" if is_wide else "utf-8")
        text = codecs.getincrementaldecoder(self._encoding)().decode(head).removeprefix("\ufeff")
        if "\0" in text[:4]:
            raise UnicodeError
        if not text.strip():
            raise ValueError(f"{self._path} is empty.")
        stated = re.match(r'"?sep=(.)', text)
        separators = args.separator or (stated[1] if stated else _SEPARATORS)

        def reader(separator: str) -> Any:
            lines = io.StringIO(text[: csv.field_size_limit()], newline="")
            return csv.reader(lines, delimiter=separator)

        def fitness(line: tuple[str, int, list[str]]) -> tuple[int, int]:
            names = [clean(cell).casefold() for cell in line[2]]
            return len(wanted.intersection(names)), sum(map(bool, names))

        candidates = (
            (separator, rows.line_num, row)
            for separator in separators
            for rows in [reader(separator)]
            for row in islice(rows, _TITLE_ROWS)
        )
        self._separator, self._n_skipped, self.header = max(candidates, key=fitness)
        self.is_padded = any(name.startswith(" ") for name in self.header)
        if len(text.strip().splitlines()) <= self._n_skipped and len(head) < HEAD_BYTES:
            self.n_rows = 0
        if not args.decimal and self._separator != ",":
            cells = [cell.strip() for row in reader(self._separator) for cell in row]
            self._settle_decimal(cells[: -1 if len(text) > csv.field_size_limit() else None])

    def batches(self, positions: list[int]) -> Batches:
        """Yield the columns at `positions` as text, less the rows that are empty."""
        if self.n_rows == 0:
            return
        names, row = [str(i) for i in range(len(self.header))], self._n_skipped + 1
        blank: list[int] = []

        def skip_if_blank(line: Any) -> str:
            if line.text.replace(self._separator, "").strip():
                return "error"
            blank.append(line.number)
            return "skip"

        reading = pyarrow.csv.ReadOptions(
            use_threads=False,
            block_size=max(_BLOCK_BYTES, 64 * len(names)),
            skip_rows=self._n_skipped,
            column_names=names,
            encoding=self._encoding,
        )
        parsing = pyarrow.csv.ParseOptions(
            delimiter=self._separator,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=skip_if_blank,
        )
        as_text = pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string()))
        with pyarrow.csv.open_csv(self._path, reading, parsing, as_text) as batches:
            for batch in filter(len, batches):
                rows = np.arange(row, row + len(batch) + len(blank))
                rows = rows[~np.isin(rows, blank)][: len(batch)]
                row, kept = rows[-1] + 1, np.zeros(len(batch), bool)
                if self._separator in batch.columns[-1][-1].as_py().partition("\n")[2]:
                    self._check_quote(batch.columns[-1][-1].as_py(), rows[-1])
                for column in batch.columns:
                    if (kept := kept | is_filled(column)).all():
                        break
                yield [batch.column(i).filter(pa.array(kept)) for i in positions], rows[kept]

    def _settle_decimal(self, cells: list[str]) -> None:
        """Take a decimal comma if some number can only have one, and none can only have a point."""
        open_ended = [cell for cell in cells if re.fullmatch(_GROUPED, cell)]
        marks = {
            found[2]
            for cell in set(cells).difference(open_ended)
            if (found := re.fullmatch(r"[+-]?\d+([.,\s]\d{3})*([.,])\d+([eE][+-]?\d+)?", cell))
        }
        if marks == {","}:
            self.decimal = ","
        elif open_ended and not marks and not self._thousands and self._separator == ";":
            raise ValueError(
                f"{self._path} holds {open_ended[0]!r}, whose mark may be for decimals or for "
                "thousands. Give --decimal, and --thousands if there is such a mark."
            )

    def _check_quote(self, last_cell: str, row: int) -> None:
        """Refuse a last cell that has swallowed the rows below it, which the parser allows."""
        if last_cell.splitlines()[-1].count(self._separator) >= len(self.header) - 1:
            raise ValueError(f"Row {row} of {self._path} opens a quote that is never closed.")
