"""Saved completions: a table in which each row has a case and a reply to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import batched, column_key, is_blank
from holdlight_sidecar.inputs.table import read_table
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.choices import Options, answer_letters
from holdlight_sidecar.sets.columns import Columns, Row, cell, choose_columns, known_names
from holdlight_sidecar.sets.load import options_of
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import as_json, as_prompt, as_text

_COMPLETION_NAMES = ("completion", "response", "output", "generation", "model_output", "prediction")
_BATCH = 4096


@dataclass(frozen=True)
class SavedCompletion:
    """A saved completion is one row. Its case's id is the row's place in the file."""

    case: Case
    text: str
    options: Options | None


def read_completions(
    path: Path, options: FrozenOptions, column: str | None
) -> Iterator[list[SavedCompletion]]:
    """Every row as it stands, in order and in batches: none is merged, and a blank answer is no error."""
    names = [column] if column else _COMPLETION_NAMES
    records = (
        record for chunk in read_table(path, [*known_names(options), *names]) for record in chunk.records()
    )
    columns = None
    for batch in batched(records, _BATCH):
        if columns is None:
            column = _completion_column(path, batch[0][1], names)
            rows = [{name: value for name, value in row.items() if name != column} for _, row in batch]
            columns = choose_columns(str(path), rows, options, needs_prompt=False)
            if "answer" not in columns.roles and options.answer_column != "none":
                raise InputError(
                    f"{path}: no answer column; name it with --answer-column, or give --answer-column none "
                    "if your grader needs no answer"
                )
        saved = []
        for place, row in batch:
            try:
                saved.append(_saved(place, row, columns, row.pop(column or "", None)))
            except ValueError as error:
                raise InputError(f"{path}, {place}: {error}") from None
        yield saved
    if columns is None:
        raise InputError(f"{path}: has no rows; check that it was saved whole")


def with_answer_letters(
    path: Path, saved: Sequence[SavedCompletion], reading: str | None
) -> list[SavedCompletion]:
    """With letters for answers that number the options. `choice` reads letters and texts by itself."""
    rows = [(one.case.id, one.case.answer, one.options) for one in saved if one.options and one.case.answer]
    if not rows or not (reading or all(answer.isdigit() for _, answer, _ in rows)):
        return list(saved)
    letters = dict(zip((place for place, *_ in rows), answer_letters(str(path), rows, reading), strict=True))
    return [
        replace(one, case=replace(one.case, answer=letters.get(one.case.id, one.case.answer)))
        for one in saved
    ]


def _completion_column(path: Path, row: Row, names: Sequence[str]) -> str:
    by_key = {column_key(name): name for name in row}
    for key in map(column_key, names):
        if found := by_key.get(key) or by_key.get(f"{key}s"):
            return found
    listed = ", ".join(repr(name[:40]) for name in list(row)[:30])
    raise InputError(f"{path}: no {names[0]} column among {listed}; name it with --completion-column")


def _saved(place: str, row: Row, columns: Columns, completion: Any) -> SavedCompletion:
    roles = columns.roles
    extra = {name: as_json(value) for name, value in row.items() if (name,) != roles.get("prompt")}
    has_options = any(as_text(cell(row, column)) for column in (roles.get("choices"), *columns.options))
    if options := options_of(row, columns) if has_options else None:
        extra["choices"] = options.texts
    prompt, answer = as_prompt(cell(row, roles.get("prompt"))), as_text(cell(row, roles.get("answer")))
    return SavedCompletion(Case(place, prompt, answer, extra=extra), _reply(completion), options)


def _reply(completion: Any) -> str:
    """The text itself, or the assistant's last message."""
    if isinstance(completion, list) and len(completion) == 1 and isinstance(completion[0], str):
        completion = completion[0]
    if is_blank(completion) or completion == []:
        return ""
    try:
        messages = as_prompt([completion] if isinstance(completion, dict) else completion)
    except ValueError:
        raise ValueError(
            "the completion is neither text nor chat messages; give one reply on each row"
        ) from None
    if isinstance(messages, str):
        return messages
    return next((str(one["content"]) for one in reversed(messages) if one["role"] == "assistant"), "")
