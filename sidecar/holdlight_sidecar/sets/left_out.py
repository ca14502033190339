"""Noticing a column that looks like part of the question and would not reach the model.

Such a set loads, and every model then scores near chance on it. Nothing is added to a prompt on a guess,
since the guess could as well be a worked solution: the set is refused until the user says which is meant.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from statistics import fmean

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.chunk import column_key
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.columns import Columns, Row
from holdlight_sidecar.sets.graders.accepted import accepted_answers
from holdlight_sidecar.sets.graders.final_answer import marked_answer
from holdlight_sidecar.sets.options import FrozenOptions
from holdlight_sidecar.sets.values import texts_in, unpacked

_ROWS_READ = 500
_CONTEXT = re.compile(r"(?:context|passage|article|paragraph|story|premise|system|systemprompt)s?")
# Text under such a name is about the answer, or is another version of the question.
_NOT_ASKED = re.compile(
    r"solution|answer|expla|rational|reason|thought|think|^cot|cot$|step|proof|respons|output|complet|generat"
    r"|hint|rubric|criteri|feedback|comment|note|justif|evidence|support|fact|decomp|equation|formula|program"
    r"|code|test|orig|source|seed|raw|revis|translat|english|rephras|paraphras|template|meta|info|title|url"
    r"|categor|topic|subject|domain|skill|tag|type|alias|correct|wrong|gold|reference|label|reward|canary"
)
_OPTIONS = re.compile(r"option|choice|candidate|ending|alternative")
_WORD = re.compile(r"[^\W\d_]{4,}|\d+|[\u3040-\u9fff]{2}")
_POINTS_ELSEWHERE = re.compile(
    r"(?i)\b(?:the|this) (?:passage|text|table|story|article|document|dialogue|excerpt|author|code|above)\b"
)


def check_left_out(
    source: str, rows: Sequence[Row], cases: Sequence[Case], columns: Columns, options: FrozenOptions
) -> list[str]:
    """Refuses a set that seems to leave out part of its question, and returns notes on what only might be."""
    if options.prompt_column or options.prompt_template:
        return []
    step = -(-len(rows) // _ROWS_READ)
    sample = _Sample(rows[::step], cases[::step])
    unused = [column[0] for column in columns.unused]
    prompt = columns.roles["prompt"][0]

    def refusal(names: Iterable[str], problem: str, cure: str) -> InputError:
        return InputError(
            f"{source}: {', '.join(map(repr, names))} {problem}; include that with {cure}, "
            f"or leave it out with --prompt-column '{'.'.join(columns.roles['prompt'])}'"
        )

    if not options.choices_column and not sample.has_options():
        for names in _groups(unused):
            if sample.are_options(names):
                raise refusal(names, "may hold the options", f"--choices-column '{','.join(names)}'")
    order = list(rows[0])
    # Files put the parts of a question before its answer, and what is said about it after.
    asked = [columns.roles[role][0] for role in ("prompt", "answer") if role in columns.roles]
    earlier = order[: max(order.index(name) if name in order else 0 for name in asked)]
    notes = []
    for name in unused:
        if _CONTEXT.fullmatch(column_key(name)):
            is_part = _Sample(rows, cases).leaves_out(name)
        elif _NOT_ASKED.search(column_key(name)) or not sample.is_other_text(name):
            continue
        else:
            is_part = sample.question_needs(name) or (name in earlier and sample.is_on_topic(name))
            notes.append(f"{name!r} is text that the model does not see; --prompt-template adds it")
        if is_part:
            raise refusal([name], "may belong in the prompt", f"--prompt-template '{{{name}}} {{{prompt}}}'")
    return notes


class _Sample:
    """A sample is some rows beside the cases that were made of them."""

    def __init__(self, rows: Sequence[Row], cases: Sequence[Case]) -> None:
        self._rows = rows
        self._prompts = [
            case.prompt
            if isinstance(case.prompt, str)
            else "\n".join(turn["content"] for turn in case.prompt)
            for case in cases
        ]
        self._cases = cases

    def leaves_out(self, name: str) -> bool:
        pairs = zip(self._rows, self._prompts, strict=True)
        return any(text.strip() not in prompt for row, prompt in pairs for text in texts_in(row.get(name)))

    def has_options(self) -> bool:
        listed = (re.search(r"(?s)\bA[.):] ?\S.*\bB[.):] ?\S", prompt) for prompt in self._prompts)
        return _most(map(bool, listed))

    def are_options(self, names: Sequence[str]) -> bool:
        """Whether the answer picks one of these cells, or of this list, on every row."""
        keys = "".join(map(column_key, names))
        if not any(map(self.leaves_out, names)) or (_NOT_ASKED.search(keys) and not _OPTIONS.search(keys)):
            return False
        for row, case in zip(self._rows, self._cases, strict=True):
            cells = [row.get(name) for name in names] if len(names) > 1 else unpacked(row.get(names[0]))
            if not isinstance(cells, list | dict) or len(texts := list(texts_in(cells))) < 2:
                return False
            picks = [
                *texts,
                *map(str, range(len(texts) + 1)),
                *(chr(ord("A") + n) for n in range(len(texts))),
            ]
            if case.answer not in picks and case.answer.strip("()").upper() not in picks:
                return False
        return True

    def is_other_text(self, name: str) -> bool:
        """Whether the column is prose that varies, and is neither the question again nor a solution."""
        texts = list(self._filled(name))
        # A column with a few values that repeat names a kind of case.
        varies = len({text for text, *_ in texts}) >= min(len(texts), 2 + len(texts) // 50)
        return varies and _most(
            (len(text.split()) >= 5 or len(_WORD.findall(text)) >= 5)
            and text not in prompt
            and not _is_reworded(text, prompt)
            and not _works_out(text, answers)
            for text, prompt, answers in texts
        )

    def question_needs(self, name: str) -> bool:
        """Whether the questions cannot be answered as they stand, and this column would help."""
        texts = list(self._filled(name))
        answers_to = defaultdict(set)
        for _, prompt, answers in texts:
            answers_to[prompt].add(tuple(answers))
        return (
            _most(len(answers_to[prompt]) > 1 for _, prompt, _ in texts)
            or _most(
                _POINTS_ELSEWHERE.search(prompt) and len(prompt) < len(text) for text, prompt, _ in texts
            )
            or _most(
                not re.search(r"\d", prompt)
                and re.search(r"\d", text)
                and re.fullmatch(r"[-\d.,]+", "".join(answers))
                for text, prompt, answers in texts
            )
        )

    def is_on_topic(self, name: str) -> bool:
        return _most(
            _words(text) & (_words(prompt) | _words(" ".join(answers)))
            for text, prompt, answers in self._filled(name)
        )

    def _filled(self, name: str) -> Iterator[tuple[str, str, list[str]]]:
        """The column's text, the prompt and the accepted answers of each row that has such text."""
        for row, prompt, case in zip(self._rows, self._prompts, self._cases, strict=True):
            if text := " ".join(texts_in(row.get(name))).strip():
                yield text, prompt, accepted_answers(case.answer)


def _groups(names: Sequence[str]) -> list[list[str]]:
    """Each column by itself, and those that differ only in a last character, as `sol1` and `sol2` do."""
    families = defaultdict(list)
    for name in names:
        families[column_key(name)[:-1]].append(name)
    return [
        *([name] for name in names),
        *(family for stem, family in families.items() if stem and len(family) > 1),
    ]


def _words(text: str) -> set[str]:
    return set(_WORD.findall(text.casefold()))


def _is_reworded(text: str, prompt: str) -> bool:
    ours, theirs = _words(text), _words(prompt)
    return prompt.strip() in text or len(ours & theirs) > 0.7 * len(ours)


def _works_out(text: str, answers: Sequence[str]) -> bool:
    """Whether the text ends in the answer, as a solution does."""
    ending = (marked_answer(text) or text).rstrip(" .$")[-200:]
    ends = (re.search(rf"(?<![\w.]){re.escape(answer[:100])}(?: \w+)?\Z", ending) for answer in answers)
    return any(ends) and re.search(r"(?i)[=\\#]|\b(?:answer|so|therefore|thus)\b", text) is not None


def _most(votes: Iterable[object]) -> bool:
    return fmean([bool(vote) for vote in votes] or [0]) > 0.5
