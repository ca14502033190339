"""JSON and JSONL. No types are inferred across rows, so "007" beside 7 stays as it is."""

import json
from collections.abc import Collection, Iterable, Iterator
from decimal import Decimal
from itertools import islice
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import Chunk, batched, column_key
from holdlight_sidecar.inputs.text_file import MAX_LINE_CHARACTERS, read_lines

MAX_DOCUMENT_BYTES = 512 << 20
MAX_COLUMNS = 1000
_CHUNK_ROWS = 1 << 12
_DECODER = json.JSONDecoder(parse_float=Decimal)  # 1.50 stays 1.50.


def parse_json(text: str, source: object, first_line: int = 1) -> Any:
    try:
        return _DECODER.decode(text)
    except json.JSONDecodeError as error:
        place = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise InputError(f"{source}, {place}: not valid JSON ({error.msg}); correct it there") from None
    except RecursionError:
        raise InputError(f"{source}, line {first_line}: JSON nested too deeply; flatten it") from None
    except (ValueError, ArithmeticError):
        raise InputError(f"{source}, line {first_line}: a number is too long; put it in quotes") from None


def read_document(path: Path) -> Any:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise InputError(
            f"{path}: past the limit of {MAX_DOCUMENT_BYTES >> 20} MiB for one JSON document; "
            "save it as JSONL or Parquet"
        )
    return parse_json(path.read_text(encoding="utf-8-sig"), path)


def has_json_lines(path: Path) -> bool:
    """Whether a whole object on the first line is followed by more. People give JSONL either ending."""
    with path.open(encoding="utf-8-sig") as file:
        lines = filter(None, map(str.strip, iter(lambda: file.readline(MAX_LINE_CHARACTERS), "")))
        head = list(islice(lines, 2))
    if len(head) == 2 and head[0].startswith("{") and head[0].endswith("}"):
        return head[1].startswith("{") or path.suffix.lower() != ".json"
    return path.suffix.lower() != ".json" and not (head and (head[0] == "{" or head[0].startswith("[")))


def read_json(path: Path, known: Collection[str]) -> Iterator[Chunk]:
    if has_json_lines(path):
        lines = ((number, line.rstrip()) for number, line in enumerate(read_lines(path), 1))
        rows = ((number, parse_json(line, path, number)) for number, line in lines if line)
        return _chunks(rows, path, "line", "JSON lines")
    items, layout = _find_list(read_document(path), path, known)
    return _chunks(enumerate(items, 1), path, "item", layout)


def _find_list(document: Any, path: Path, known: Collection[str]) -> tuple[list[Any], str]:
    if isinstance(document, list):
        return document, "a JSON list"
    keys = document if isinstance(document, dict) else {}
    lists = [
        key for key, value in keys.items() if value and isinstance(value, list) and isinstance(value[0], dict)
    ]
    if all("role" in keys[key][0] for key in lists) and sum(column_key(key) in known for key in keys) >= 2:
        return [document], "one JSON object"
    if len(lists) == 1:
        return document[lists[0]], f"a JSON list under {lists[0]!r}"
    if lists:
        raise InputError(f"{path}: has lists under {', '.join(lists)}; save the one you mean as its own file")
    raise InputError(f"{path}: has no list of objects; give a list with one object for each row")


def _chunks(rows: Iterable[tuple[int, Any]], path: Path, unit: str, layout: str) -> Iterator[Chunk]:
    for batch in batched(rows, _CHUNK_ROWS):
        names: dict[str, Any] = {}
        for number, row in batch:
            if not isinstance(row, dict):
                raise InputError(f"{path}, {unit} {number}: not a JSON object; each row needs named fields")
            names.update(row)
            if len(names) > MAX_COLUMNS:
                raise InputError(
                    f"{path}, {unit} {number}: past the limit of {MAX_COLUMNS:,} columns; drop some"
                )
        columns = {name: [row.get(name) for _, row in batch] for name in names}
        yield Chunk(columns, [number for number, _ in batch], unit, layout)
