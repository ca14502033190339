"""The prompts of a score table's runs, and what else is known of each."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import isnan
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs import cells
from holdlight_sidecar.inputs.cells import column_key, is_blank
from holdlight_sidecar.inputs.json_rows import has_json_lines, read_document
from holdlight_sidecar.inputs.table import explained, read_table
from holdlight_sidecar.scores.run_names import split_seed

_ROLES = {
    **dict.fromkeys(["run", "runid", "runname", "name"], "run"),
    **dict.fromkeys(["prompt", "systemprompt", "instruction", "instructions", "text"], "prompt"),
    **dict.fromkeys(["prompttokens", "tokens"], "prompt_tokens"),
    "completiontokens": "completion_tokens",
    **{role: role for role in ("seed", "step", "author", "rating", "latencies", "entered")},
}


@dataclass(frozen=True)
class PromptRow:
    """A prompt row gives the prompt of one run, with its costs and its author where they are known."""

    place: str
    run: str | None
    seed: int | None
    step: int | None
    prompt: str
    labels: Mapping[str, str]
    """Its other columns of text, such as a model and a task."""
    prompt_tokens: float | None = None
    completion_tokens: float | None = None
    latencies: Sequence[float] = ()
    author: str = ""
    rating: int | None = None
    entered: bool = False


def load_prompts(path: Path) -> list[PromptRow]:
    """A table with a `prompt` column, or one JSON object from run to prompt."""
    with explained(path):
        document = (
            read_document(path) if path.suffix.lower() == ".json" and not has_json_lines(path) else None
        )
    by_run = document if isinstance(document, dict) and "prompt" not in document else {}
    if by_run and all(isinstance(each, str) for each in by_run.values()):
        return [_row(path, f"key {run!r}", {"run": run, "prompt": each}) for run, each in by_run.items()]
    return [
        _row(path, place, record, chunk.decimal_comma)
        for chunk in read_table(path, _ROLES)
        for place, record in chunk.records()
    ]


def match_prompts(rows: Sequence[PromptRow], steps: Mapping[str, int], path: Path) -> dict[str, PromptRow]:
    """For the runs in `steps`, read at that step: by name, else by seed and labels that are in the name."""
    naming = {key for row in rows for key, text in row.labels.items() if any(_in(text, run) for run in steps)}

    def fits(row: PromptRow, run: str) -> bool:
        if row.run is not None:
            return row.run == run
        named = all(_in(text, run) for key, text in row.labels.items() if key in naming)
        return named and row.seed == split_seed(run, steps)[1]

    matched = {}
    for run, step in steps.items():
        found = [row for row in rows if fits(row, run)]
        found = [row for row in found if row.step == step] or [row for row in found if row.step is None]
        if others := [row for row in found if row.prompt != found[0].prompt]:
            raise InputError(
                f"{path}: {found[0].place} and {others[0].place} give different prompts for run {run!r}; "
                "keep one, or tell them apart with a run or step column"
            )
        if found:
            matched[run] = found[0]
    return matched


def _in(label: str, run: str) -> bool:
    return re.search(rf"(?<![^\W_]){re.escape(label)}(?![^\W_])", run, re.IGNORECASE) is not None


def _row(path: Path, place: str, record: Mapping[str, Any], decimal_comma: bool = False) -> PromptRow:
    keyed = {column_key(name): cell for name, cell in record.items()}
    given = {role: keyed[key] for key, role in reversed(_ROLES.items()) if key in keyed}
    labels = {
        key: cell.strip()
        for key, cell in keyed.items()
        if key not in _ROLES and isinstance(cell, str) and re.search(r"[^\W\d]", cell) and len(cell) < 200
    }

    def amount(cell: object) -> float | None:
        if (value := cells.number(cell, decimal_comma)) < 0:
            raise ValueError("is negative; write a number from 0 up")
        return None if isnan(value) else value

    def tokens(cell: object) -> float | None:
        if decimal_comma and re.fullmatch(r"[1-9]\d{0,2}\.\d{3}", str(cell).strip()):
            raise ValueError(f"{cell!r} could have a thousands separator; write it without one")
        return amount(cell)

    def amounts(cell: object) -> list[float]:
        text = "" if is_blank(cell) else str(cell).strip("[]")
        items = cell if isinstance(cell, list) else re.split(r"[;\s]+" if decimal_comma else r"[,;\s]+", text)
        return [value for item in items if (value := amount(item)) is not None]

    def rating(cell: object) -> int | None:
        if (value := amount(cell)) not in (None, 1, 2, 3, 4, 5):
            raise ValueError(f"is {value:g}; give a whole number from 1 (hard to edit) to 5")
        return None if value is None else int(value)

    parsers = dict.fromkeys(["prompt_tokens", "completion_tokens"], tokens) | {
        "run": cells.label,
        "seed": cells.step,
        "step": cells.step,
        "latencies": amounts,
        "rating": rating,
        "author": lambda cell: cells.label(cell) or "",
        "entered": lambda cell: bool(amount(cell)),
    }
    if not isinstance(given.get("prompt"), str):
        raise InputError(f"{path}, {place}: no prompt; give its text in a column named prompt")
    values: dict[str, Any] = {}
    for role, parse in parsers.items():
        try:
            values[role] = parse(given.get(role))
        except ValueError as error:
            raise InputError(f"{path}, {place}: {role} {error}") from None
    if values["run"] is None and values["seed"] is None:
        raise InputError(f"{path}, {place}: no run or seed; add a run column with the score table's names")
    return PromptRow(place=place, prompt=given["prompt"], labels=labels, **values)
