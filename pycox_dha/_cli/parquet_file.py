"""A Parquet file's rows, in small batches."""

from pathlib import Path
from uuid import UUID

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from pycox_dha._cli.cells import Batches

_BUFFER_BYTES, _BATCH_ROWS = 2**18, 4096


class ParquetFile:
    """Has the attributes of a `CsvFile`. Its `decimal` mark is for numbers stored as text."""

    is_padded = False

    def __init__(self, path: Path, decimal: str | None) -> None:
        self._path, self.decimal = path, decimal or "."
        with self._open() as file:
            self.header, self.n_rows = file.schema_arrow.names, file.metadata.num_rows

    def batches(self, positions: list[int]) -> Batches:
        """Yield the columns at `positions`, in their own types."""
        names, row = [self.header[i] for i in positions], 1
        with self._open() as file:
            for batch in file.iter_batches(_BATCH_ROWS, columns=[*set(names)], use_threads=False):
                yield [_plain(batch[name]) for name in names], np.arange(row, row + len(batch))
                row += len(batch)

    def _open(self) -> pyarrow.parquet.ParquetFile:
        # Otherwise whole row groups are held, however large they are.
        return pyarrow.parquet.ParquetFile(self._path, buffer_size=_BUFFER_BYTES, pre_buffer=False)


def _plain(column: pa.Array) -> pa.Array:
    """Return a Parquet column without its dictionary, and UUIDs as their usual text."""
    column = column.dictionary_decode() if hasattr(column, "dictionary") else column
    if (stored := getattr(column, "storage", column)).type == pa.binary(16):
        return pa.array([raw and str(UUID(bytes=raw)) for raw in stored.to_pylist()], pa.string())
    return column
