"""CSV and TSV. The reader is strict, so a stray quote is an error and cannot swallow the rows below it."""

import csv
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.chunk import Chunk, column_key
from holdlight_sidecar.inputs.lines import MAX_LINE_CHARACTERS, read_lines

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_HEADER_WITHIN_LINES = 50
_CHUNK_ROWS = 1 << 14


def read_delimited(path: Path, known: Collection[str]) -> Iterator[Chunk]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = read_lines(path)
    head = list(islice(lines, _HEADER_WITHIN_LINES))
    skipped, delimiter = _find_header(head, known)
    layout = f"text separated by {_DELIMITERS[delimiter]}, header on line {skipped + 1}"
    strict = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, strict=True)
    chunk = partial(Chunk, unit="line", layout=layout, decimal_comma=delimiter == ";")
    lines, line = chain(head[skipped:], lines), skipped + 1
    try:
        header = next(reader := strict(lines), [])
        names = _column_names(header, f"{path}, line {line}")
        line += reader.line_num
        while plain := _plain_columns(block := list(islice(lines, _CHUNK_ROWS)), names, delimiter):
            yield chunk(plain, range(line, line + len(block)))
            line += len(block)
        reader, skipped = strict(chain(block, lines)), line - 1
        while True:
            rows, numbers = [], []
            for row in reader:
                if "".join(row).strip() and row != header:  # Files joined end to end repeat the header.
                    if len(row) != len(names):
                        row = _fit(row, len(names), delimiter, f"{path}, line {line}")
                    rows.append(row)
                    numbers.append(line)
                line = skipped + reader.line_num + 1
                if len(rows) == _CHUNK_ROWS:
                    break
            if not rows:
                return
            yield chunk(dict(zip(names, zip(*rows, strict=True), strict=True)), numbers)
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: unbalanced quotes ({error}); "
            'enclose the cell in quotes and double each quote inside it ("")'
        ) from None


def _plain_columns(lines: Sequence[str], names: Sequence[str], delimiter: str) -> dict[str, pa.Array] | None:
    """Arrow is several times faster, and agrees with the strict reader on rows that need no mending."""
    text = "\n" + "".join(lines)
    if not names or any(mark in text for mark in ('"', f"{delimiter} ", "\n ", "\n\ufeff")):
        return None
    try:
        table = pyarrow.csv.read_csv(
            pa.py_buffer(text.encode()),
            pyarrow.csv.ReadOptions(column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(delimiter=delimiter),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid:
        return None
    firsts = {cell.strip() for cell in table[0].unique().to_pylist()}
    if len(table) != len(lines) or not lines or firsts & {"", names[0]}:
        return None
    return {name: table[name].combine_chunks() for name in names}


def _find_header(head: Sequence[str], known: Collection[str]) -> tuple[int, str]:
    """The first line that names two known columns, else the first that has several cells."""
    fallback = None
    for index, line in enumerate(head):
        splits = []
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            keys = {column_key(cell) for cell in cells} - {""}
            splits.append((sum(key in known for key in keys), len(keys), delimiter))
        named, filled, delimiter = max(splits, key=lambda split: split[:2])
        if named >= 2:
            return index, delimiter
        if fallback is None and (named or filled >= 2):
            fallback = index, delimiter
    return fallback or (0, ",")


def _column_names(header: Sequence[str], place: str) -> list[str]:
    names = [cell.strip() for cell in header]
    while names and not names[-1]:
        names.pop()
    names = [name or f"column {number}" for number, name in enumerate(names, 1)]
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"{place}: {count} columns are named {name[:40]!r}; give each its own name")
    return names


def _fit(row: list[str], width: int, delimiter: str, place: str) -> list[str]:
    if len(row) < width:
        cure = "complete the row or remove it"
    elif "".join(row[width:]).strip():
        cure = f"put quotes around cells that contain {_DELIMITERS[delimiter]}"
    else:
        return row[:width]
    raise InputError(f"{place}: {len(row)} cells where the header has {width}; {cure}")
