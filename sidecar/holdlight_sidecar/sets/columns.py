"""Which column is the prompt, which the answer, and so on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import column_key, is_blank
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import as_text, as_tools, unpacked

Row = Mapping[str, Any]
Column = tuple[str, ...]
"""A column's name, and the name inside it if it is nested."""

PLACEHOLDER = re.compile(r"\{([\w. -]+)\}")
# Two names of one rank are ambiguous; a later rank serves only if no earlier one is there.
_USUAL = {
    "prompt": [
        "question.stem",
        "prompt question problem input inputs messages query instruction conversation conversations",
        "text",
    ],
    "answer": [
        "answer answers target targets ground_truth reward_model.ground_truth gold gold_answer label ideal "
        "expected expected_answer expected_output reference reference_answer final_answer correct_answer "
        "answer_key",
        "solution output completion response",
    ],
    "id": [
        "case_id",
        "id",
        "unique_id uid uuid task_id question_id problem_id sample_id",
        "extra_info.unique_id",
    ],
    "slice": ["slice"],
    "cluster": ["cluster"],
    "choices": ["choices options question.choices"],
    "tools": ["tools"],
}
_OPTION_PREFIXES = ("option", "choice", "op", "ending")
_WRONG_ANSWER = re.compile(r"(?:(?:incorrect|wrong|false)(?:answer|option|choice)s?|distractors?)[\da-z]?")
_MOST_SOURCES = 100
_NAME = re.compile(r"[\w.-]{1,40}( \w+)?( \d)?")


@dataclass(frozen=True)
class Columns:
    """These are the columns of a frozen file that have a part in its cases."""

    roles: dict[str, Column]
    template: dict[str, Column]
    """The column for each placeholder of the prompt template."""
    options: list[Column]
    """Options that stand in columns of their own, such as A, B and C."""
    wrong_answers: list[Column]
    """With the answer, these make the options, as in GPQA."""
    unused: list[Column]
    notes: list[str]


def cell(row: Row, column: Column | None) -> Any:
    value: Any = row if column else None
    for name in column or ():
        value = value.get(name) if isinstance(value, dict) else None
    return value


def wrong_answers(row: Row, columns: Sequence[Column]) -> list[str]:
    cells = (unpacked(cell(row, column)) for column in columns)
    return [text for one in cells for text in map(as_text, one if isinstance(one, list) else [one]) if text]


def name_headerless(source: str, rows: Sequence[Row], options: FrozenOptions) -> dict[str, str]:
    """Names for the columns of a file with no header that is laid out as MGSM or MMLU is."""
    if options.prompt_column or options.prompt_template:
        return {}
    first, *middle, last = rows[0]
    letters = ascii_uppercase[: len(middle)]
    answers = [str(row[last]).strip().upper() for row in rows]
    if not middle or (len(middle) >= 2 and set(answers) <= set(letters)):
        return {first: "question", last: "answer"} | dict(zip(middle, letters, strict=False))
    raise InputError(
        f"{source}: has no header; add a first line that names the columns, or name them by their place, "
        f"as in --prompt-column '{first}' --answer-column '{last}'"
    )


def known_names(options: FrozenOptions) -> list[str]:
    usual = [name for ranks in _USUAL.values() for rank in ranks for name in rank.split()]
    named = [getattr(options, f"{role}_column") for role in _USUAL]
    return [*usual, *filter(None, named), *PLACEHOLDER.findall(options.prompt_template or "")]


def choose_columns(
    source: str, rows: Sequence[Row], options: FrozenOptions, *, needs_prompt: bool = True
) -> Columns:
    chooser = _Chooser(source, rows)
    if options.prompt_template and options.prompt_column:
        raise InputError(f"{source}: give --prompt-column or --prompt-template, not both")
    placeholders = PLACEHOLDER.findall(options.prompt_template or "")
    template = {name: chooser.named(name, "--prompt-template") for name in placeholders}
    if options.prompt_template and not template:
        raise InputError(
            f"{source}: --prompt-template names no column; put one in braces, as in {{question}}"
        )

    asked = {role: getattr(options, f"{role}_column") for role in _USUAL}
    listed = [] if chooser.matching([asked["choices"] or ""]) else (asked["choices"] or "").split(",")
    option_columns = [chooser.named(name.strip(), "--choices-column") for name in listed if len(listed) > 1]
    roles = {
        role: chooser.named(name, f"--{role}-column")
        for role, name in asked.items()
        if name and name != "none" and not (role == "choices" and option_columns)
    }
    for role in _USUAL:
        if not asked[role] and not (role == "prompt" and template):
            taken = [*roles.values(), *template.values()] if role in ("prompt", "answer", "choices") else []
            if usual := chooser.usual(role, taken):
                roles[role] = usual
    if needs_prompt and "prompt" not in roles and not template:
        raise chooser.missing("no prompt column", "name it with --prompt-column")
    if "tools" in roles and not asked["tools"] and not chooser.has_schemas(roles["tools"]):
        chooser.notes.append(
            f"{roles.pop('tools')[0]!r} has no JSON schemas, so the model is offered no tools"
        )
    if not asked["slice"] and "slice" not in roles and (sources := chooser.data_sources()):
        roles["slice"] = sources
    wrong: list[Column] = []
    if not (asked["choices"] or "choices" in roles or template):
        option_columns = chooser.options(roles.get("answer"))
        if {"prompt", "answer"} <= roles.keys() and not (option_columns or asked["answer"]):
            wrong = chooser.wrong_answers(roles["prompt"])
    used = {*roles.values(), *template.values(), *option_columns, *wrong}
    parents = {column[:1] for column in used}
    # Of a column that is used in part, as `question` is for `question.stem`, the other parts remain.
    unused = [one for one in chooser.filled if not {one, one[:1]} & used and one not in parents]
    return Columns(roles, template, option_columns, wrong, unused, chooser.notes)


class _Chooser:
    def __init__(self, source: str, rows: Sequence[Row]) -> None:
        self._source, self._rows = source, rows
        self.notes: list[str] = []
        filled: dict[Column, None] = {}
        for row in rows:
            for name, value in row.items():
                if (name,) not in filled and not is_blank(value):
                    filled[name,] = None
                if isinstance(value, dict):
                    filled.update({(name, inner): None for inner in value})
        self.filled = list(filled)

    def matching(self, names: Iterable[str]) -> list[Column]:
        keys = set(map(column_key, names))
        return [column for column in self.filled if column_key(".".join(column)) in keys]

    def named(self, name: str, flag: str) -> Column:
        found = [column for column in self.filled if ".".join(column) == name] or self.matching([name])
        if len(found) != 1:
            raise self.missing(f"no single column {name!r} with anything in it", f"correct {flag}")
        return found[0]

    def usual(self, role: str, taken: Sequence[Column]) -> Column | None:
        ranks = [[one for one in self.matching(rank.split()) if one not in taken] for rank in _USUAL[role]]
        best, *others = [rank for rank in ranks if rank] or [[]]
        if not best:
            return None
        # verl reads these two whatever else the file has.
        if self.matching(["reward_model.ground_truth"]):
            best = [one for one in best if one in (("prompt",), ("reward_model", "ground_truth"))] or best
        if any(cell(row, other) != cell(row, best[0]) for other in best[1:] for row in self._rows):
            cure = " or join them with --prompt-template" if role == "prompt" else ""
            raise InputError(
                f"{self._source}: the {role} could be {_listed(best, ' or ')}; "
                f"choose with --{role}-column{cure}"
            )
        if others and role != "id" and others[0][0][0] != best[0][0]:
            self.notes.append(f"{_listed(others[0])} is not used as the {role}; --{role}-column changes that")
        return best[0]

    def options(self, answer: Column | None) -> list[Column]:
        """Columns such as `option_a`, `option_b` or `choice1`, `choice2`."""
        # Columns a and b are as likely a sum's operands, unless the answers are letters.
        by_letter = any(re.fullmatch(r"\W*[A-Za-z]\W*", str(cell(row, answer))) for row in self._rows)
        prefixes = (*_OPTION_PREFIXES, *(["", "answer"] if by_letter else []))
        for suffixes in (ascii_lowercase, range(26), range(1, 27)):
            # `op1` and `op2` are operands too.
            usable = [prefix for prefix in prefixes if isinstance(suffixes, str) or len(prefix) > 2]
            found = (self.matching(f"{prefix}{suffix}" for prefix in usable) for suffix in suffixes)
            if len(columns := [matches[0] for matches in takewhile(bool, found)]) >= 2:
                return columns
        return []

    def wrong_answers(self, prompt: Column) -> list[Column]:
        """Columns such as `Incorrect Answer 1`, unless the question lists the options already."""
        columns = [one for one in self.filled if _WRONG_ANSWER.fullmatch(column_key(".".join(one)))]
        wrong = [(wrong_answers(row, columns), str(cell(row, prompt))) for row in self._rows if columns]
        is_needed = any(
            len(texts) >= 2 and not all(text in asked for text in texts) for texts, asked in wrong
        )
        return columns if is_needed else []

    def data_sources(self) -> Column | None:
        """verl's `data_source`, if the file mixes several benchmarks."""
        for column in self.matching(["data_source"]):
            sources = [cell(row, column) for row in self._rows]
            if all(isinstance(one, str) for one in sources) and 2 <= len(set(sources)) <= _MOST_SOURCES:
                return column
        return None

    def has_schemas(self, column: Column) -> bool:
        for row in self._rows:
            with suppress(ValueError):
                if as_tools(cell(row, column)):
                    return True
        return False

    def missing(self, problem: str, cure: str) -> InputError:
        if not all(_NAME.fullmatch(column[0]) for column in self.filled):
            cure += ", or add a header if the file has none"
        return InputError(f"{self._source}: {problem} among {_listed(self.filled[:30])}; {cure}")


def _listed(columns: Iterable[Column], between: str = ", ") -> str:
    # A file with no header has a case where the names should be, and frozen text stays out of errors.
    names = (".".join(column) for column in columns)
    return between.join(repr(name) if _NAME.fullmatch(name) else "..." for name in names)
