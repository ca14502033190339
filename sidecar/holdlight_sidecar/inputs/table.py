"""The one table reader: JSONL, JSON, CSV, TSV and Parquet."""

from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import Chunk, column_key
from holdlight_sidecar.inputs.delimited import read_delimited
from holdlight_sidecar.inputs.json_rows import parse_json, read_json

_PARQUET_CHUNK_ROWS = 1 << 18
_NOT_TABLES = {
    b"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull` in its repository",
    b"PK\x03\x04": "is a zip archive or an Excel workbook; save the table as CSV (UTF-8)",
    b"\xd0\xcf\x11\xe0": "is an Excel workbook; save the table as CSV (UTF-8)",
    b"\x1f\x8b": "is compressed; unpack it with gunzip",
    b"<!doctype html": "is a web page, not the data; download the raw file",
    b"<!DOCTYPE html": "is a web page, not the data; download the raw file",
}


def read_table(path: Path, known: Iterable[str], *, known_only: bool = False) -> Iterator[Chunk]:
    """The file's rows in chunks, at least one.

    `known` names the columns that the caller understands: they mark the header below a title. With
    `known_only`, a format that can skip the other columns does.
    """
    keys = {column_key(name) for name in known}
    with explained(path):
        empty = True
        for chunk in _read(path, keys, known_only):
            empty = False
            yield chunk
    if empty:
        raise InputError(f"{path}: has no rows; check that it was saved whole")


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turn the failures of reading a file into messages."""
    try:
        yield
    except UnicodeDecodeError:
        raise InputError(f"{path}: is not UTF-8 text; save it again as UTF-8 (in Excel, CSV UTF-8)") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror or error}); check the path") from None
    except pa.ArrowException as error:
        raise InputError(f"{path}: is not a whole Parquet file ({error}); copy or write it again") from None


def _read(path: Path, known: Collection[str], known_only: bool) -> Iterator[Chunk]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: is a folder or a pipe; name a file")
    with path.open("rb") as file:
        start = file.read(64)
    for mark, problem in _NOT_TABLES.items():
        if start.startswith(mark):
            raise InputError(f"{path}: {problem}")
    suffix = path.suffix.lower()
    if suffix == ".parquet" or start.startswith(b"PAR1"):
        return _read_parquet(path, known if known_only else None)
    if suffix in (".json", ".jsonl", ".ndjson") or start.startswith((b'{"', b"[{")):
        return read_json(path, known)
    return read_delimited(path, known)


def _read_parquet(path: Path, wanted: Collection[str] | None) -> Iterator[Chunk]:
    with pa.OSFile(str(path)) as source:
        file = pq.ParquetFile(source, pre_buffer=False)
        names = file.schema_arrow.names
        chosen = [name for name in names if column_key(name) in wanted] if wanted else []
        first = 1
        for batch in file.iter_batches(_PARQUET_CHUNK_ROWS, columns=chosen if len(chosen) >= 2 else names):
            yield arrow_chunk(batch, first, "Parquet")
            first += len(batch)


def arrow_chunk(batch: pa.RecordBatch, first_row: int, layout: str) -> Chunk:
    columns = {
        name: [_decoded(cell, column.type) for cell in column.to_pylist()]
        if _holds_json(column.type)
        else column
        for name, column in zip(batch.schema.names, batch.columns, strict=True)
    }
    return Chunk(columns, range(first_row, first_row + len(batch)), "row", layout)


def _is_json(kind: pa.DataType) -> bool:
    return getattr(kind, "extension_name", None) == "arrow.json"


def _holds_json(kind: pa.DataType) -> bool:
    return _is_json(kind) or any(_holds_json(kind.field(index).type) for index in range(kind.num_fields))


def _decoded(cell: Any, kind: pa.DataType) -> Any:
    """With Arrow's JSON text parsed. `datasets` and TRL store messages that differ in shape as that."""
    if _is_json(kind) and isinstance(cell, str):
        with suppress(InputError):  # Arrow does not check the text, which then stays text.
            return parse_json(cell, "a cell")
    if isinstance(cell, dict):
        return {field.name: _decoded(cell[field.name], field.type) for field in kind}
    return [_decoded(item, kind.field(0).type) for item in cell] if isinstance(cell, list) else cell
