"""Loading a frozen set: making cases of its rows, and naming the set and its cases by their content."""

import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import Chunk, column_key, label
from holdlight_sidecar.inputs.table import arrow_chunk, read_table
from holdlight_sidecar.sets.case import Case, Prompt
from holdlight_sidecar.sets.choices import Options, answer_letters, as_options, shuffled, with_options
from holdlight_sidecar.sets.columns import (
    PLACEHOLDER,
    Columns,
    Row,
    cell,
    choose_columns,
    known_names,
    name_headerless,
    wrong_answers,
)
from holdlight_sidecar.sets.graders.accepted import listed_answers
from holdlight_sidecar.sets.graders.notation import POINT_THOUSANDS
from holdlight_sidecar.sets.left_out import check_left_out
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import as_json, as_prompt, as_text, as_tools

MAX_ROWS = 200_000
MAX_FILE_BYTES = 256 << 20
_DATASET_NAME = re.compile(
    r"\w[\w.-]*/[\w.-]+(?<!\.jsonl)(?<!\.json)(?<!\.[ct]sv)(?<!\.parquet)", re.IGNORECASE
)
_CANONICAL = json.JSONEncoder(sort_keys=True, ensure_ascii=False, separators=(",", ":"))


@dataclass(frozen=True)
class FrozenSet:
    """A frozen set is the distinct cases of a file, with an account of how they were read."""

    cases: tuple[Case, ...]
    fingerprint: str
    """A hash of the cases. Format, row order and the names of the prompt and answer columns do not count."""
    source: str = ""
    layout: str = ""
    columns: dict[str, str] = field(default_factory=dict)
    """The column that each of prompt, answer, id, slice, cluster, choices and tools came from."""
    rows: int = 0
    duplicates: int = 0
    notes: tuple[str, ...] = ()


def load_frozen(source: str, options: FrozenOptions | None = None) -> FrozenSet:
    options = options or FrozenOptions()
    rows, layout = _read_rows(source, options)
    columns = choose_columns(source, [row for _, row in rows], options)
    made = make_cases(source, rows, columns, options)
    notes = [*columns.notes, *check_left_out(source, [row for _, row in rows], made, columns, options)]
    made = _with_one_decimal_mark(made, notes)
    distinct = _distinct(source, [place for place, _ in rows], made, columns, options)
    kept = list(distinct)
    if options.limit:
        lowest = set(sorted(kept, key=_hash)[: options.limit])
        kept = [case_id for case_id in kept if case_id in lowest]
    cases = tuple(distinct[case_id][0] for case_id in kept)
    names = {role: ".".join(column) for role, column in columns.roles.items()}
    option_columns = columns.options or columns.wrong_answers
    for role, several in (("prompt", list(columns.template.values())), ("choices", option_columns)):
        if several:
            names[role] = ", ".join(map(".".join, several))
    return FrozenSet(
        cases=cases,
        fingerprint=_hash(sorted(distinct[case_id][1] for case_id in kept)),
        source=source,
        layout=layout,
        columns=names,
        rows=len(rows),
        duplicates=len(rows) - len(distinct),
        notes=(*notes, *_notes(cases)),
    )


def read_source(source: str, options: FrozenOptions) -> Iterator[Chunk]:
    path = Path(source).expanduser()
    # A mistyped name in a folder that exists is not sent to the hub.
    if path.is_dir() or (_DATASET_NAME.fullmatch(source) and not path.parent.exists()):
        return _read_dataset(str(path), options)
    if path.is_file() and (options.split or options.dataset_config):
        raise InputError(f"{source}: is a file, and --split and --dataset-config are for datasets; drop them")
    if path.is_file() and path.stat().st_size > MAX_FILE_BYTES:
        raise InputError(f"{source}: past the limit of {MAX_FILE_BYTES >> 20} MiB; save a part of it")
    return read_table(path, known_names(options))


def _read_dataset(name: str, options: FrozenOptions) -> Iterator[Chunk]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name}: is not a file, and reading a Hugging Face dataset needs Holdlight's [datasets] extra"
        ) from None
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # A usage ping.
    try:
        saved = any(Path(name, marker).is_file() for marker in ("dataset_dict.json", "state.json"))
        loaded = (
            datasets.load_from_disk(name) if saved else datasets.load_dataset(name, options.dataset_config)
        )
    except Exception as error:  # The hub, the network and each file format have errors of their own.
        raise InputError(
            f"{name}: is not a file, nor a Hugging Face dataset that loads ({error}); "
            "check the name and --dataset-config"
        ) from None
    splits: dict[str, Any] = loaded if isinstance(loaded, dict) else {options.split or "only": loaded}
    split = options.split or (next(iter(splits)) if len(splits) == 1 else "test")
    if split not in splits:
        raise InputError(f"{name}: has no {split} split; choose {' or '.join(splits)} with --split")
    first = 1
    for batch in splits[split].with_format("arrow").iter(4096):
        yield arrow_chunk(batch, first, f"a Hugging Face dataset, split {split}")
        first += len(batch)


def _read_rows(source: str, options: FrozenOptions) -> tuple[list[tuple[str, Row]], str]:
    rows: list[tuple[str, Row]] = []
    layout, has_header = "", True
    for chunk in read_source(source, options):
        rows += islice(chunk.records(), MAX_ROWS + 1 - len(rows))
        layout, has_header = chunk.layout, chunk.has_header
        if len(rows) > MAX_ROWS:
            raise InputError(f"{source}: past the limit of {MAX_ROWS:,} rows; save a part of it")
    if not rows:
        raise InputError(f"{source}: has no rows; check that it was saved whole")
    if not has_header:
        names = name_headerless(source, [row for _, row in rows], options)
        rows = [(place, {names.get(name, name): value for name, value in row.items()}) for place, row in rows]
    return rows, layout


def _with_one_decimal_mark(cases: list[Case], notes: list[str]) -> list[Case]:
    """Beside an answer such as 2,5, the answer 1.200 is twelve hundred and 3,125 is a little over three."""
    unsigned = [case.answer.removeprefix("-") for case in cases]
    ambiguous = {
        text
        for text in unsigned
        if POINT_THOUSANDS.fullmatch(text) or re.fullmatch(r"[1-9]\d{0,2},\d{3}", text)
    }
    others = set(unsigned) - ambiguous
    has_commas = any("," in text for text in others) and all(
        re.fullmatch(r"\d+(,\d+)?", text) for text in others
    )
    if not (ambiguous and has_commas):
        return cases
    notes.append("the answers have decimal commas, so 1.200 is read as 1200 and 1,200 as 1.2")
    return [
        replace(case, answer=case.answer.replace(".", "").replace(",", ".")) if text in ambiguous else case
        for case, text in zip(cases, unsigned, strict=True)
    ]


def _distinct(
    source: str, places: Sequence[str], cases: Sequence[Case], columns: Columns, options: FrozenOptions
) -> dict[str, tuple[Case, str]]:
    """Each distinct case by its id, with the hash of all that a grader or a statistic can see of it."""
    # A `data_source` that merely serves as the slice counts as any other column, so stored reads still apply.
    by_source = not options.slice_column and column_key(columns.roles.get("slice", ("",))[0]) == "datasource"
    hashed = {role: column for role, column in columns.roles.items() if not (by_source and role == "slice")}
    has_role = {column[0] for column in hashed.values() if len(column) == 1}
    copies: dict[str, list[tuple[str, Case]]] = {}
    owners: dict[str, tuple[str, str]] = {}
    for place, case in zip(places, cases, strict=True):
        others = _as_typed({name: value for name, value in case.extra.items() if name not in has_role})
        try:
            # Without an answer, the other columns (tests, a rubric) are what tells two cases apart.
            content = _hash([case.prompt, case.answer or others, *case.tools])
            case = case if case.id else replace(case, id=content[:16])
            whole = _hash([case.id, content, None if by_source else case.slice, case.cluster, others])
        except UnicodeEncodeError:
            raise InputError(f"{source}, {place}: has half of a Unicode surrogate pair; remove it") from None
        first_place, first_content = owners.setdefault(case.id, (place, content))
        if first_content != content:
            raise InputError(
                f"{source}, {place}: a different case on {first_place} has the same id; "
                "make the ids unique, or give --id-column none"
            )
        copies.setdefault(content, []).append((whole, case))
    # The lowest hash stands for its copies, so that the order of the rows does not matter.
    chosen = (min(same, key=lambda copy: copy[0]) for same in copies.values())
    return {case.id: (case, whole) for whole, case in chosen}


def _as_typed(value: Any) -> Any:
    """The same whether it came from CSV, where 2 is text and a missing cell is blank, or from JSON."""
    if isinstance(value, dict):
        pairs = ((column_key(name), _as_typed(inner)) for name, inner in value.items())
        return sorted((pair for pair in pairs if pair[1] is not None), key=lambda pair: pair[0])
    return list(map(_as_typed, value)) if isinstance(value, list) else label(value)


def _hash(value: object) -> str:
    return hashlib.sha256(_CANONICAL.encode(value).encode()).hexdigest()


def _notes(cases: Sequence[Case]) -> list[str]:
    prompts = Counter(str(case.prompt) for case in cases if case.answer)
    conflicts = sum(count > 1 for count in prompts.values())
    notes = [f"prompts that appear with more than one answer, all kept: {conflicts:,}"] if conflicts else []
    [(commonest, count)] = Counter(case.answer.strip("()") for case in cases).most_common(1)
    if re.fullmatch("[A-Z]", commonest) and count >= max(5, 0.8 * len(cases)):
        share = "every answer is" if count == len(cases) else f"{count:,} of {len(cases):,} answers are"
        notes.append(
            f"{share} {commonest}, so a model that always says {commonest} scores {count / len(cases):.2g}; "
            "shuffle the options"
        )
    if all(case.answer.startswith(('{"', "{'")) and not listed_answers(case.answer) for case in cases):
        notes.append(
            "the answers are objects; for a built-in grader, name a field with --answer-column answer.FIELD"
        )
    return notes


def make_cases(
    source: str, rows: Sequence[tuple[str, Row]], columns: Columns, options: FrozenOptions
) -> list[Case]:
    cases, questions = [], []
    for place, row in rows:
        try:
            case, choices = _case(row, columns, options)
        except ValueError as error:
            raise InputError(f"{source}, {place}: {error}") from None
        cases.append(case)
        if choices and case.answer:
            questions.append((place, case.answer, choices))
    if questions:
        letters = answer_letters(source, questions, options.choice_answers)
        cases = [replace(case, answer=letter) for case, letter in zip(cases, letters, strict=True)]
    return cases


def _case(row: Row, columns: Columns, options: FrozenOptions) -> tuple[Case, Options | None]:
    roles = columns.roles
    prompt, reply = _prompt(row, columns, options.prompt_template)
    answer = as_text(cell(row, roles["answer"])) if "answer" in roles else reply
    if not answer and options.answer_column != "none":
        raise ValueError(
            "the answer is blank; fill it in or remove the row"
            if "answer" in roles
            else "no answer column; name it with --answer-column, or give --answer-column none if your "
            "grader needs no answer"
        )
    labels = {role: _label(row, columns, role) for role in ("id", "slice", "cluster")}
    if "id" in roles and labels["id"] is None:
        raise ValueError("the id is blank; fill it in, or give --id-column none")

    extra = {name: as_json(value) for name, value in row.items() if (name,) != roles.get("prompt")}
    choices = to_be_lettered = options_of(row, columns)
    if columns.wrong_answers:
        choices = shuffled(answer, wrong_answers(row, columns.wrong_answers), str(prompt))
        answer = ascii_uppercase[choices.texts.index(answer)]
    if choices:
        prompt, extra["choices"] = with_options(prompt, choices), choices.texts
    tools = as_tools(cell(row, roles.get("tools")))
    return Case(
        labels["id"] or "", prompt, answer, labels["slice"], labels["cluster"], extra, tools
    ), to_be_lettered


def _prompt(row: Row, columns: Columns, template: str | None) -> tuple[Prompt, str]:
    """The prompt, and the assistant's reply if the row ends in one: the model must not be shown that."""
    if template:
        prompt: Prompt = PLACEHOLDER.sub(lambda name: as_text(cell(row, columns.template[name[1]])), template)
    else:
        prompt = as_prompt(cell(row, columns.roles["prompt"]))
    reply = ""
    if not isinstance(prompt, str) and prompt[-1]["role"] == "assistant":
        prompt, reply = prompt[:-1], prompt[-1]["content"].strip() or as_text(prompt[-1].get("tool_calls"))
    if not (prompt if isinstance(prompt, str) else "".join(turn["content"] for turn in prompt)).strip():
        raise ValueError("the prompt is blank; fill it in or remove the row")
    return prompt, reply


def _label(row: Row, columns: Columns, role: str) -> str | None:
    try:
        return label(cell(row, columns.roles.get(role)))
    except ValueError as error:
        raise ValueError(f"the {role} {error}") from None


def options_of(row: Row, columns: Columns) -> Options | None:
    if "choices" in columns.roles:
        return as_options(cell(row, columns.roles["choices"]))
    if not columns.options:
        return None
    texts = [as_text(cell(row, column)) for column in columns.options]
    while texts and not texts[-1]:
        texts.pop()
    return as_options(texts)
