"""Where a command may write, and tables streamed to CSV or Parquet."""

import os
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from pycox_dha._storage.files import replacing

_FORMULA, _NUMBER = r"^([\t\r]|\s*[=+\-@])", r"^[+-]?\d+(\.\d+)?(e[+-]?\d+)?$"


def check_output(path: Path, *inputs: Path) -> None:
    """Refuse, before any work, an output that cannot be written or that is one of the `inputs`."""
    if path.exists() and not path.is_file():
        raise ValueError(f"--output {path} is a folder or a device. Name a file.")
    if path.exists() and any(own.exists() and path.samefile(own) for own in inputs):
        raise ValueError(f"--output {path} is also an input, which would be overwritten.")
    if not (folder := path.resolve().parent).is_dir() or not os.access(folder, os.W_OK):
        raise ValueError(f"--output needs the folder {folder}, which is missing or read-only.")


def write_table(path: Path, tables: Iterator[pa.Table]) -> None:
    """Write the `tables` one below the other, in the format that the name of `path` says."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".tsv", ".parquet", ".pq"):
        raise ValueError(f"--output {path} must end in .csv, .tsv or .parquet.")
    first = next(tables)
    with replacing(path) as file:
        if suffix in (".csv", ".tsv"):
            separator = "," if suffix == ".csv" else "\t"
            file.write(_lines([pa.array([name]) for name in first.column_names], separator))
            for table in chain([first], tables):
                file.write(_lines(table.columns, separator))
        else:
            import pyarrow.parquet

            with pyarrow.parquet.ParquetWriter(file, first.schema, use_dictionary=False) as writer:
                for table in chain([first], tables):
                    writer.write_table(table)


def _lines(columns: list[pa.Array], separator: str) -> bytes:
    # pyarrow's own writer quotes every text, and pandas' takes longer than the prediction.
    lines = pc.binary_join_element_wise(*map(_fields, columns), separator)
    return "\n".join([*lines.to_numpy(zero_copy_only=False), ""]).encode()


def _fields(column: pa.Array) -> pa.Array:
    """Return text that is quoted where it must be, and that no spreadsheet runs as a formula."""
    text = column.cast(pa.string()).fill_null("")
    if pa.types.is_floating(column.type):
        if (pc.max(pc.abs(column)).as_py() or 0) > 1:  # ids, which must not become 4.4e+10
            digits = column.cast(pa.int64(), safe=False).cast(pa.string())
            return pc.if_else(pc.equal(pc.floor(column), column).fill_null(False), digits, text)
        return text
    runs = pc.and_not(*(pc.match_substring_regex(text, kind) for kind in (_FORMULA, _NUMBER)))
    text = pc.if_else(runs, pc.binary_join_element_wise("'", text, ""), text)
    quoted = pc.binary_join_element_wise('"', pc.replace_substring(text, '"', '""'), '"', "")
    return pc.if_else(pc.match_substring_regex(text, '[",;\t\r\n]'), quoted, text)
