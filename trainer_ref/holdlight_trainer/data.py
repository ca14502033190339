"""The user's prompts, and the order in which the steps meet them."""

import csv
import json
import random
from functools import lru_cache
from pathlib import Path
from typing import Any

from holdlight_trainer.errors import InputError, first_line

Row = dict[str, Any]
Prompt = str | list[dict[str, Any]]

_FILE_TYPES = (".jsonl", ".json", ".csv", ".tsv", ".parquet")


def load_rows(source: str, prompt_column: str, split: str = "train") -> list[Row]:
    """Rows that all have the same keys, with the prompt under "prompt"."""
    path = Path(source)
    try:
        is_file = path.is_file() or path.suffix.lower() in _FILE_TYPES
        rows = _read_file(path) if is_file else _read_dataset(source, split)
    except ModuleNotFoundError as error:
        raise InputError(f"{source}: not a plain data file; to read it, pip install {error.name}") from None
    except UnicodeDecodeError:
        raise InputError(f"{source}: is not UTF-8; save it again as UTF-8") from None
    except (OSError, ValueError, csv.Error) as error:
        raise InputError(f"{source}: cannot be read: {first_line(error)}") from None
    if not (rows and isinstance(rows, list) and all(isinstance(row, dict) for row in rows)):
        raise InputError(f"{source}: holds no list of records; give one record for each prompt")

    columns = list(dict.fromkeys(key for row in rows for key in row))
    if prompt_column not in columns:
        raise InputError(f"{source}: no column {prompt_column!r} among {columns}; set --prompt-column")
    for number, row in enumerate(rows, 1):
        if not _is_prompt(row.get(prompt_column)):
            raise InputError(
                f"{source}, record {number}: {prompt_column!r} must be text or a list of messages "
                "with a role and a content; mend or remove the record"
            )
    return [{key: row.get(key) for key in columns} | {"prompt": row[prompt_column]} for row in rows]


def rows_of_step(step: int, per_step: int, total: int, seed: int) -> list[int]:
    """The row numbers for a step, counted from 1. Needs no state, so a resumed run meets the same rows."""
    places = (divmod(place, total) for place in range((step - 1) * per_step, step * per_step))
    return [_shuffled(total, seed, epoch)[offset] for epoch, offset in places]


@lru_cache(maxsize=2)
def _shuffled(total: int, seed: int, epoch: int) -> list[int]:
    return random.Random(f"{seed}/{epoch}").sample(range(total), total)


def _is_prompt(value: object) -> bool:
    if isinstance(value, list):
        return bool(value) and all(isinstance(m, dict) and {"role", "content"} <= m.keys() for m in value)
    return isinstance(value, str) and bool(value.strip())


def _read_file(path: Path) -> Any:
    kind = path.suffix.lower()
    if kind not in _FILE_TYPES:
        raise ValueError(f"its name must end in one of {', '.join(_FILE_TYPES)}")
    if kind == ".parquet":
        from pyarrow.parquet import ParquetFile

        return ParquetFile(path).read().to_pylist()
    # Not Arrow's readers: they guess types, and would hand a reward 7 for the answer "007".
    with path.open(encoding="utf-8-sig", newline="") as file:
        if kind == ".json":
            return json.load(file)
        if kind == ".jsonl":
            return [_json_line(line, number) for number, line in enumerate(file, 1) if line.strip()]
        rows = list(csv.DictReader(file, delimiter="\t" if kind == ".tsv" else ",", strict=True))
    for number, row in enumerate(rows, 1):
        if None in row:
            raise ValueError(f"record {number} has more cells than the header; quote text that has commas")
    return [row for row in rows if any(row.values())]


def _json_line(line: str, number: int) -> Any:
    try:
        return json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"line {number} is not JSON ({error.msg}); mend or remove it") from None


def _read_dataset(name: str, split: str) -> Any:
    from datasets import load_dataset

    return load_dataset(name, split=split).to_list()
