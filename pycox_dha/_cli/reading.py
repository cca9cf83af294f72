"""CSV and Parquet files, as chunks of named columns whose size does not depend on the file."""

import csv
import re
from argparse import Namespace
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from pycox_dha._cli.cells import Batches, Cells, clean, is_filled
from pycox_dha._cli.csv_file import HEAD_BYTES, CsvFile
from pycox_dha._data.checks import listed

CHUNK_ROWS, _CHUNK_CELLS = 2**14, 2**20
Chunk = dict[str, Cells]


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
    is_padded
        Whether a space follows each separator.
    """

    def __init__(self, path: Path, args: Namespace, expected: Collection[str]) -> None:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        self.path = path
        with self._explained():
            with pa.input_stream(path) as stream:
                head = stream.read(HEAD_BYTES)
            if head.startswith(b"PAR1"):
                from pycox_dha._cli.parquet_file import ParquetFile  # CSV need not wait for it.

                file: CsvFile | ParquetFile = ParquetFile(path, args.decimal)
            else:
                file = CsvFile(path, head, args, expected)
        self._file, self._decimal, self._thousands = file, file.decimal, args.thousands
        self.names = [clean(name) for name in file.header]
        self.n_rows, self.is_padded = file.n_rows, file.is_padded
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

    def own_names(self, names: Iterable[str]) -> list[str]:
        """Return the `names` as the file spells them."""
        return [self.names[self.position(name)] for name in names]

    def others(self, taken: Iterable[str]) -> list[str]:
        """Return the names of all columns but the `taken`, refusing values that have no name."""
        positions = set(map(self.position, taken))
        unnamed = [i for i, name in enumerate(self.names) if not name]
        for columns, _ in self._batches(unnamed) if unnamed else ():
            if filled := [
                i + 1 for i, c in zip(unnamed, columns, strict=True) if is_filled(c).any()
            ]:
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
            yield from self._file.batches(positions)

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
