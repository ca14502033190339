"""Noticing a column that looks like part of the question and would not reach the model.

Such a set loads, and every model then scores near chance on it. Nothing is added to a prompt on a guess,
since the guess could as well be a worked solution: the set is refused until the user says which is meant.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import column_key
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.columns import Column, Columns, Row, cell
from holdlight_sidecar.sets.graders.accepted import accepted_answers
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import as_text, texts_in, unpacked

_ROWS_READ = 500
_SHORTEST_TEXT = 5
"""In words and numbers. What is shorter is a label."""

# A name only settles the plain cases; the contents decide the rest.
_CONTEXT = re.compile(r"(?:context|passage|article|paragraph|story|premise|system|systemprompt)s?")
_OPTIONS = re.compile(r"option|choice|candidate|ending|alternative")
_ABOUT_THE_ANSWER = re.compile(
    r"solution|answer|expla|^exp$|rational|reason|thought|think|^cot|cot$|proof|respons|output|complet|generat"
    r"|hint|rubric|criteri|feedback|justif|support|decomp|equation|formula|alias|correct|wrong|gold|reference"
    r"|orig|revis|translat|english|rephras|paraphras|template"
)
_ABOUT_THE_CASE = re.compile(
    r"comment|note|step|program|code|test|source$|seed|raw|meta|info|title|url|categor|topic|subject|domain"
    r"|skill|tag|keyword|type|label|canary"
)
_WORD = re.compile(r"[^\W\d_\u3040-\u9fff]{4,}|[\u3040-\u9fff]{2}")
_NUMBER = re.compile(r"\d+(?:\.\d+)?")
_LETTERED = re.compile(r"\b[Aa] ?[.):] ?\S.{0,1000}?\b[Bb] ?[.):] ?\S", re.DOTALL)
_POINTS_ELSEWHERE = re.compile(
    r"(?i)\b(?:the|this) (?:passage|text|table|story|article|document|dialogue|excerpt|author|code|above)\b"
)


@dataclass(frozen=True)
class _Cell:
    """This is the text of an unused column on one row, beside the case that was made without it."""

    text: str
    question: str
    prompt: str
    answer: str

    @property
    def is_prose(self) -> bool:
        return max(len(self.text.split()), len(_WORD.findall(self.text))) >= _SHORTEST_TEXT

    @property
    def is_on_topic(self) -> bool:
        return bool(_words(self.text) & _words(f"{self.prompt} {self.answer}"))

    @property
    def repeats_the_question(self) -> bool:
        """As a translation or a worked solution does, by using its words or all of its numbers."""
        words, numbers = _words(self.text), _numbers(self.question)
        return (
            self.text in self.prompt
            or (len(self.question) > 20 and self.question in self.text)
            or (len(words) >= _SHORTEST_TEXT and len(words & _words(self.prompt)) > 0.7 * len(words))
            or (len(numbers) >= 2 and numbers <= _numbers(self.text))
        )

    @property
    def has_the_operands(self) -> bool:
        """Whether the answer is a number, and the numbers that give it seem to be here."""
        if not _NUMBER.match(self.answer.lstrip("-$")):
            return False
        own, asked, answer = _numbers(self.text), _numbers(self.question), _numbers(self.answer)
        return bool(own - asked - answer) and (not asked or (self.is_on_topic and not own & answer))

    @property
    def has_the_options(self) -> bool:
        return len(self.answer) == 1 and self.answer.isalpha() and _LETTERED.search(self.text) is not None

    @property
    def is_whole_sum(self) -> bool:
        """Whether the question has numbers of its own, to which this adds none."""
        return "?" in self.question and len(_numbers(self.question)) >= 2 and not _numbers(self.text)


def check_left_out(
    source: str, rows: Sequence[Row], cases: Sequence[Case], columns: Columns, options: FrozenOptions
) -> list[str]:
    """Refuses a set that seems to leave out part of its question, and returns notes on what only might be."""
    if options.prompt_column or options.prompt_template:
        return []
    everything = list(zip(rows, cases, strict=True))
    sample = everything[:: -(-len(rows) // _ROWS_READ)]
    prompt_column = columns.roles["prompt"]
    prompt_name = ".".join(prompt_column)

    def refusal(name: str, problem: str, cure: str) -> InputError:
        return InputError(
            f"{source}: {name!r} {problem}; include it with {cure}, "
            f"or leave it out with --prompt-column '{prompt_name}'"
        )

    has_options = _most(_LETTERED.search(_prompt(case)) for _, case in sample)
    for group in [] if has_options or options.choices_column else _groups(columns.unused):
        if _are_options(group, sample):
            names = ",".join(name for (name,) in group)
            raise refusal(names, "may hold the options", f"--choices-column '{names}'")

    # Files put the parts of a question before its answer, and what is said about it after.
    order = list(rows[0])
    asked = [columns.roles[role][0] for role in ("prompt", "answer") if role in columns.roles]
    earlier = order[: max(order.index(name) if name in order else 0 for name in asked)]
    notes = []
    for column in columns.unused:
        name, key = ".".join(column), column_key(column[-1])
        is_part = False
        if _CONTEXT.fullmatch(key):
            texts = ((text, case) for row, case in everything for text in texts_in(cell(row, column)))
            is_part = any(text.strip() not in _prompt(case) for text, case in texts)
        elif len(column) == 1 and not _ABOUT_THE_ANSWER.search(key):
            cells = _cells(column, prompt_column, sample)
            is_part = not has_options and _most(one.has_the_options for one in cells)
            if not is_part and _is_other_text(cells):
                is_part = _question_is_incomplete(cells)
                if not _ABOUT_THE_CASE.search(key):
                    is_part = is_part or _adds_to_the_question(cells, is_earlier=name in earlier)
                    notes.append(
                        f"{name!r} is text that the model does not see; --prompt-template can add it"
                    )
        if is_part:
            raise refusal(
                name, "may belong in the prompt", f"--prompt-template '{{{name}}} {{{prompt_name}}}'"
            )
    return notes


def _cells(column: Column, prompt_column: Column, sample: Sequence[tuple[Row, Case]]) -> list[_Cell]:
    cells = []
    for row, case in sample:
        if text := " ".join(texts_in(cell(row, column))).strip():
            question = cell(row, prompt_column)
            question = question if isinstance(question, str) else case.question
            cells.append(
                _Cell(text, question.strip(), _prompt(case), "".join(accepted_answers(case.answer)[:1]))
            )
    return cells


def _is_other_text(cells: Sequence[_Cell]) -> bool:
    # A column with a few values that repeat names a kind of case.
    varies = len({one.text for one in cells}) >= min(len(cells), 2 + len(cells) // 50)
    return varies and _most(one.is_prose and not one.repeats_the_question for one in cells)


def _question_is_incomplete(cells: Sequence[_Cell]) -> bool:
    """Whether different cases ask the very same question, or the questions speak of a text that they lack."""
    askers = defaultdict(set)
    for one in cells:
        askers[one.question].add((one.prompt, one.answer))
    return _most(len(askers[one.question]) > 1 for one in cells) or _most(
        _POINTS_ELSEWHERE.search(one.question) and len(one.question) < min(len(one.text), 300)
        for one in cells
    )


def _adds_to_the_question(cells: Sequence[_Cell], *, is_earlier: bool) -> bool:
    return _most(one.has_the_operands for one in cells) or (
        is_earlier and _most(one.is_on_topic and not one.is_whole_sum for one in cells)
    )


def _groups(unused: Sequence[Column]) -> list[list[Column]]:
    """Each column by itself, and those that differ only in a last character, as `sol1` and `sol2` do."""
    columns: list[Column] = [column for column in unused if len(column) == 1]
    families = defaultdict(list)
    for column in columns:
        families[column_key(column[0])[:-1]].append(column)
    return [
        *([one] for one in columns),
        *(family for stem, family in families.items() if stem and family[1:]),
    ]


def _are_options(group: Sequence[Column], sample: Sequence[tuple[Row, Case]]) -> bool:
    """Whether on every row the answer picks one of these cells, or one item of this list."""
    key = column_key(group[0][0])
    is_named = _OPTIONS.search(key) is not None
    if not is_named and (_ABOUT_THE_CASE.search(key) or (len(group) == 1 and _ABOUT_THE_ANSWER.search(key))):
        return False
    picked, is_asked = set(), True
    for row, case in sample:
        items = [cell(row, column) for column in group] if group[1:] else unpacked(cell(row, group[0]))
        items = list(items.values()) if isinstance(items, dict) else items
        if not isinstance(items, list) or len(items) < 2 or any(isinstance(one, list) for one in items):
            return False
        texts = list(map(as_text, items))
        names = [*ascii_uppercase[: len(texts)], *map(str, range(len(texts) + 1))]
        if (name := case.answer.strip("()").upper()) not in names and case.answer not in texts:
            return False
        picked.add(name if name in names else texts.index(case.answer))
        is_asked = is_asked and all(text in _prompt(case) for text in texts)
    # A list that always starts with the answer has its other spellings.
    return not is_asked and (is_named or picked != {0})


def _prompt(case: Case) -> str:
    return case.prompt if isinstance(case.prompt, str) else "\n".join(turn["content"] for turn in case.prompt)


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _numbers(text: str) -> set[str]:
    return {number.removesuffix(".0") for number in _NUMBER.findall(text)}


def _most(votes: Iterable[object]) -> bool:
    counted = list(map(bool, votes))
    return 2 * sum(counted) > len(counted)
