"""Which column is the prompt, which the answer, and so on."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from string import ascii_lowercase
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.chunk import column_key, is_blank
from holdlight_sidecar.sets.options import FrozenOptions

Row = Mapping[str, Any]
Column = tuple[str, ...]
"""A column's name, and the name inside it if it is nested."""

PLACEHOLDER = re.compile(r"\{([\w. -]+)\}")
# Two names of one rank are ambiguous; a later rank serves only if no earlier one is there.
_USUAL = {
    "prompt": [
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
    "choices": ["choices options"],
}
_CONTEXT = "context passage article paragraph story premise system system_prompt"


@dataclass(frozen=True)
class Columns:
    roles: dict[str, Column]
    template: dict[str, Column]
    """The column for each placeholder of the prompt template."""
    lettered: list[Column]
    """Options that stand in columns of their own: A, B, C and on."""
    notes: list[str]


def cell(row: Row, column: Column | None) -> Any:
    value: Any = row if column else None
    for name in column or ():
        value = value.get(name) if isinstance(value, dict) else None
    return value


def known_names(options: FrozenOptions) -> list[str]:
    usual = [name for ranks in _USUAL.values() for rank in ranks for name in rank.split()]
    named = [getattr(options, f"{role}_column") for role in _USUAL]
    return [*usual, *filter(None, named), *PLACEHOLDER.findall(options.prompt_template or "")]


def choose_columns(source: str, rows: Sequence[Row], options: FrozenOptions) -> Columns:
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
    roles = {
        role: chooser.named(name, f"--{role}-column")
        for role, name in asked.items()
        if name and name != "none"
    }
    for role in _USUAL:
        if not asked[role] and not (role == "prompt" and template):
            taken = [*roles.values(), *template.values()] if role in ("prompt", "answer", "choices") else []
            if usual := chooser.usual(role, taken):
                roles[role] = usual
    if "prompt" not in roles and not template:
        raise chooser.missing("no prompt column", "name it with --prompt-column")
    if not asked["prompt"] and not template:
        chooser.refuse_lost_context(roles["prompt"])
    settled = asked["choices"] or "choices" in roles or template
    lettered = [] if settled else chooser.lettered(roles.get("answer"))
    return Columns(roles, template, lettered, chooser.notes)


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
        self._filled = list(filled)

    def matching(self, names: Iterable[str]) -> list[Column]:
        keys = set(map(column_key, names))
        return [column for column in self._filled if column_key(".".join(column)) in keys]

    def named(self, name: str, flag: str) -> Column:
        found = [column for column in self._filled if ".".join(column) == name] or self.matching([name])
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
        if others and role != "id":
            self.notes.append(f"{_listed(others[0])} is not used as the {role}; --{role}-column changes that")
        return best[0]

    def lettered(self, answer: Column | None) -> list[Column]:
        # Columns a and b are as likely a sum's operands, unless the answers are letters.
        by_letter = any(re.fullmatch(r"\W*[A-Za-z]\W*", str(cell(row, answer))) for row in self._rows)
        prefixes = ["option", "choice", *[""] * by_letter]
        columns: list[Column] = []
        for letter in ascii_lowercase:
            found = self.matching(f"{prefix}{letter}" for prefix in prefixes)
            if not found:
                break
            columns.append(found[0])
        return columns if len(columns) >= 2 else []

    def refuse_lost_context(self, prompt: Column) -> None:
        for context in self.matching(_CONTEXT.split()):
            pairs = ((cell(row, context), cell(row, prompt)) for row in self._rows)
            if any(
                isinstance(text, str) and isinstance(asked, str) and text not in asked
                for text, asked in pairs
            ):
                raise InputError(
                    f"{self._source}: {context[0]!r} may belong in the prompt; include it with "
                    f"--prompt-template '{{{context[0]}}} {{{prompt[0]}}}', or leave it out with "
                    f"--prompt-column '{prompt[0]}'"
                )

    def missing(self, problem: str, cure: str) -> InputError:
        return InputError(f"{self._source}: {problem} among {_listed(self._filled[:30])}; {cure}")


def _listed(columns: Iterable[Column], between: str = ", ") -> str:
    # A file with no header has a case where the names should be, and frozen text stays out of errors.
    names = (".".join(column) for column in columns)
    return between.join(repr(name) if re.fullmatch(r"[\w.-]{1,40}( \w+)?", name) else "..." for name in names)
