"""CSV and Parquet files, as chunks of named columns whose size does not depend on the file."""

import codecs
import csv
import io
import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from pycox_dha._cli.cells import Cells, clean
from pycox_dha._data.checks import listed

CHUNK_ROWS, _CHUNK_CELLS = 2**14, 2**20
_BLOCK_BYTES, _HEAD_BYTES, _TITLE_ROWS = 2**18, 2**18, 100
_SEPARATORS = ",;\t|"
_GROUPED = r"[+-]?[1-9]\d{0,2}([.,]\d{3})+"  # 1.234, which reads two ways
Chunk = dict[str, Cells]
Batches = Iterator[tuple[list[pa.Array], np.ndarray]]  # columns, and their row numbers


class TableFile:
    """A table on disk.

    Parameters
    ----------
    args
        The options of notation.
    expected
        Names of columns, by which the header is told from any title above it.

    Attributes
    ----------
    names
        Of all columns. An unnamed one is "".
    n_rows
        None if it is not known before the rows are read.
    """

    def __init__(self, path: Path, args: Namespace, expected: Collection[str]) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        self.path, self._thousands, self._decimal = path, args.thousands, args.decimal or "."
        self.n_rows: int | None = None
        self.is_padded = False
        with self._explained(), pa.input_stream(path) as stream:
            head = stream.read(_HEAD_BYTES)
        self._is_parquet = head.startswith(b"PAR1")
        with self._explained():
            if self._is_parquet:
                with self._parquet() as file:
                    self._header, self.n_rows = file.schema_arrow.names, file.metadata.num_rows
            else:
                self._read_head(head, args, {clean(name).casefold() for name in expected})
        self.names = [clean(name) for name in self._header]
        if self._thousands == self._decimal:
            raise ValueError("The --decimal and --thousands marks must differ.")

    def __contains__(self, name: object) -> bool:
        return name is not None and bool(self._matches(str(name)))

    def position(self, name: str) -> int:
        """Return where the column `name` is. Letter case counts only if it tells two apart."""
        found = self._matches(name)
        if len(found) > 1:
            raise ValueError(f"Column {name!r} appears more than once. Rename or drop one.")
        if not found:
            hint = " Give the --separator between them." if len(self.names) == 1 else ""
            raise ValueError(
                f"Column {name!r} is missing from {self.path}. The columns found are "
                f"{listed(self.names, 40)}.{hint}"
            )
        return found[0]

    def others(self, taken: Iterable[str]) -> list[str]:
        """Return the names of all columns but the `taken`, refusing values that have no name."""
        positions = set(map(self.position, taken))
        unnamed = [i for i, name in enumerate(self.names) if not name]
        for columns, _ in self._batches(unnamed) if unnamed else ():
            if filled := [i + 1 for i, c in zip(unnamed, columns, strict=True) if _filled(c).any()]:
                raise ValueError(
                    f"Column {listed(filled)} has values but no name. Name it, or delete it if it "
                    "numbers the rows."
                )
        return [
            name
            for i, name in enumerate(self.names)
            if name and i not in positions and not name.startswith("__index_level_")
        ]

    def read(self, names: Iterable[str]) -> Chunk:
        """Return all rows of these columns."""
        return next(self.chunks(names, 2**62))

    def chunks(self, names: Iterable[str], size: int | None = None) -> Iterator[Chunk]:
        """Yield these columns, `size` rows at a time."""
        positions = {name: self.position(name) for name in names}
        size = size or min(CHUNK_ROWS, 1 + _CHUNK_CELLS // len(positions))
        held: list[list[pa.Array]] = []
        n_held = n_read = 0

        def chunk(rows: pa.Array, *columns: pa.Array) -> Chunk:
            return {
                name: Cells(name, values, rows.to_numpy(), self._decimal, self._thousands)
                for name, values in zip(positions, columns, strict=True)
            }

        for columns, rows in self._batches([*positions.values()]):
            held.append([pa.array(rows), *columns])
            n_held, n_read = n_held + len(rows), n_read + len(rows)
            while n_held >= size:
                joined = [*map(pa.concat_arrays, zip(*held, strict=True))]
                yield chunk(*(values[:size] for values in joined))
                held, n_held = [[values[size:] for values in joined]], n_held - size
        if not n_read:
            raise ValueError(f"{self.path} has column names but no rows.")
        if n_held:
            yield chunk(*map(pa.concat_arrays, zip(*held, strict=True)))

    def _matches(self, name: str) -> list[int]:
        name = clean(name)
        exact = [i for i, own in enumerate(self.names) if own == name]
        return exact or [i for i, own in enumerate(self.names) if own.casefold() == name.casefold()]

    def _batches(self, positions: list[int]) -> Batches:
        with self._explained():
            yield from (self._parquet_batches if self._is_parquet else self._csv_batches)(positions)

    def _parquet(self) -> Any:
        import pyarrow.parquet

        # Otherwise whole row groups are held, however large they are.
        return pyarrow.parquet.ParquetFile(self.path, buffer_size=_BLOCK_BYTES, pre_buffer=False)

    def _parquet_batches(self, positions: list[int]) -> Batches:
        names, row = [self._header[i] for i in positions], 1
        with self._parquet() as file:
            for batch in file.iter_batches(4096, columns=[*set(names)], use_threads=False):
                yield (
                    [_plain(batch[name]) for name in names],
                    np.arange(row, row := row + len(batch)),
                )

    def _read_head(self, head: bytes, args: Namespace, expected: set[str]) -> None:
        """Find the header and the marks, from the first lines alone."""
        if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0")):
            raise ValueError(f"{self.path} is a workbook or an archive. Save the table as CSV.")
        is_wide = head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        self._encoding = args.encoding or ("utf-16" if is_wide else "utf-8")
        text = codecs.getincrementaldecoder(self._encoding)().decode(head).removeprefix("\ufeff")
        if "\0" in text[:4]:
            raise UnicodeError
        if not text.strip():
            raise ValueError(f"{self.path} is empty.")
        stated = re.match(r'"?sep=(.)', text)
        separators = args.separator or (stated[1] if stated else _SEPARATORS)

        def reader(separator: str) -> Any:
            lines = io.StringIO(text[: csv.field_size_limit()], newline="")
            return csv.reader(lines, delimiter=separator)

        def fitness(line: tuple[str, int, list[str]]) -> tuple[int, int]:
            names = [clean(cell).casefold() for cell in line[2]]
            return len(expected.intersection(names)), sum(map(bool, names))

        candidates = (
            (separator, rows.line_num, row)
            for separator in separators
            for rows in [reader(separator)]
            for row in islice(rows, _TITLE_ROWS)
        )
        self._separator, self._n_skipped, self._header = max(candidates, key=fitness)
        self.is_padded = any(name.startswith(" ") for name in self._header)
        if len(text.strip().splitlines()) <= self._n_skipped and len(head) < _HEAD_BYTES:
            self.n_rows = 0
        if not args.decimal and self._separator != ",":
            cells = [cell.strip() for row in reader(self._separator) for cell in row]
            self._settle_decimal(cells[: -1 if len(text) > csv.field_size_limit() else None])

    def _settle_decimal(self, cells: list[str]) -> None:
        """Take a decimal comma if some number can only have one, and none can only have a point."""
        open_ended = [cell for cell in cells if re.fullmatch(_GROUPED, cell)]
        marks = {
            found[2]
            for cell in set(cells).difference(open_ended)
            if (found := re.fullmatch(r"[+-]?\d+([.,\s]\d{3})*([.,])\d+([eE][+-]?\d+)?", cell))
        }
        if marks == {","}:
            self._decimal = ","
        elif open_ended and not marks and not self._thousands and self._separator == ";":
            raise ValueError(
                f"{self.path} holds {open_ended[0]!r}, whose mark may be for decimals or for "
                "thousands. Give --decimal, and --thousands if there is such a mark."
            )

    def _csv_batches(self, positions: list[int]) -> Batches:
        if self.n_rows == 0:
            return
        names, row = [str(i) for i in range(len(self.names))], self._n_skipped + 1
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
        with pyarrow.csv.open_csv(self.path, reading, parsing, as_text) as batches:
            for batch in filter(len, batches):
                rows = np.arange(row, row + len(batch) + len(blank))
                rows = rows[~np.isin(rows, blank)][: len(batch)]
                row, kept = rows[-1] + 1, np.zeros(len(batch), bool)
                if self._separator in batch.columns[-1][-1].as_py().partition("\n")[2]:
                    self._check_quote(batch.columns[-1][-1].as_py(), rows[-1])
                for column in batch.columns:
                    if (kept := kept | _filled(column)).all():
                        break
                yield [batch.column(i).filter(pa.array(kept)) for i in positions], rows[kept]

    def _check_quote(self, last_cell: str, row: int) -> None:
        """Refuse a last cell that has swallowed the rows below it, which the parser allows."""
        if last_cell.splitlines()[-1].count(self._separator) >= len(self.names) - 1:
            raise ValueError(f"Row {row} of {self.path} opens a quote that is never closed.")

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (pa.ArrowException, csv.Error, UnicodeError) as error:
            problem = f"cannot be read. {error}"
            if isinstance(error, UnicodeError) or "invalid UTF8" in problem:
                problem = "is in another encoding. Give its --encoding, such as cp1252."
            elif found := re.search(r"Row #(\d+): Expected (\d+) columns, got (\d+)", problem):
                problem = (
                    f"has {found[2]} column names, but {found[3]} fields in row {found[1]}. Look "
                    "there for a stray separator or quote, a footnote, or a file that is cut short."
                )
            elif "straddl" in problem:
                problem = "has a quote that is never closed, or a row of over 256 kB."
            raise ValueError(f"{self.path} {problem}") from error


def _filled(column: pa.Array) -> np.ndarray:
    text = pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null(""))
    return pc.not_equal(text, "").to_numpy(zero_copy_only=False)


def _plain(column: pa.Array) -> pa.Array:
    """Return a Parquet column without its dictionary, and UUIDs as their usual text."""
    column = column.dictionary_decode() if hasattr(column, "dictionary") else column
    if (stored := getattr(column, "storage", column)).type == pa.binary(16):
        return pa.array([raw and str(UUID(bytes=raw)) for raw in stored.to_pylist()], pa.string())
    return column
