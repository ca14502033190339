"""CSV and TSV. The reader is strict, so a stray quote is an error and cannot swallow the rows below it."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import Chunk, column_key
from holdlight_sidecar.inputs.text_file import MAX_LINE_CHARACTERS, read_lines

_DELIMITERS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_HEADER_WITHIN_LINES = 50
_CHUNK_ROWS = 1 << 14


def read_delimited(path: Path, known: Collection[str]) -> Iterator[Chunk]:
    csv.field_size_limit(MAX_LINE_CHARACTERS)
    lines = read_lines(path)
    head = list(islice(lines, _HEADER_WITHIN_LINES))
    skipped, delimiter, has_header = _find_header(head, known, path.suffix.lower())
    layout = f"text separated by {_DELIMITERS[delimiter]}, "
    layout += f"header on line {skipped + 1}" if has_header else "with no header"
    strict = partial(csv.reader, delimiter=delimiter, skipinitialspace=True, strict=True)
    chunk = partial(Chunk, unit="line", layout=layout, decimal_comma=delimiter == ";", has_header=has_header)
    lines, line = chain(head[skipped:], lines), skipped + 1
    try:
        if has_header:
            header = next(reader := strict(lines), [])
            names = _column_names(header, f"{path}, line {line}")
            line += reader.line_num
        else:
            header, names = [], [f"column {n + 1}" for n in range(len(_first_row(head[skipped:], delimiter)))]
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


def _find_header(head: Sequence[str], known: Collection[str], suffix: str) -> tuple[int, str, bool]:
    """The lines to skip, the delimiter, and whether the next line is a header.

    That is the first line that names two known columns, else the first that has several cells.
    """
    fallback = None
    for index in range(len(head)):
        splits = []
        for delimiter in _DELIMITERS:
            cells = _first_row(head[index:], delimiter)
            keys = {column_key(cell) for cell in cells} - {""}
            named = 0 if _is_data(cells) else sum(key in known for key in keys)
            # Sentences have commas of their own, so more cells do not show the delimiter of a row of data.
            is_likely = len(keys) >= 2 and ((delimiter, suffix) == ("\t", ".tsv") or _ends_in_answer(cells))
            splits.append((named, is_likely, is_likely and delimiter != ",", len(keys), delimiter))
        named, *_, filled, delimiter = max(splits, key=lambda split: split[:-1])
        if named >= 2:
            return index, delimiter, True
        if fallback is None and (named or filled >= 2):
            fallback = index, delimiter, not _is_data(_first_row(head[index:], delimiter))
    return fallback or (0, ",", True)


def _first_row(lines: Sequence[str], delimiter: str) -> list[str]:
    cells = next(csv.reader(lines, delimiter=delimiter, skipinitialspace=True), [])
    while cells and not cells[-1].strip():
        cells.pop()
    return cells


def _is_data(cells: Sequence[str]) -> bool:
    """Whether a row is a question and its answer, and so neither a header nor a title."""
    is_name = cells and re.fullmatch(r"[A-Za-z_\d.-]*(?: [\w.-]+){0,2}", cells[0].strip())
    return len(cells) >= 2 and not is_name and (_ends_in_answer(cells) or cells[0].rstrip().endswith("?"))


def _ends_in_answer(cells: Sequence[str]) -> bool:
    return re.fullmatch(r"[A-Z]|-?\d[\d.,]*", cells[-1].strip()) is not None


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
    raise InputError(f"{place}: {len(row)} cells where the first row has {width}; {cure}")
