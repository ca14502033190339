"""The `exact`, `numeric`, `choice` and `regex` graders.

A reply with no answer scores zero. A case whose own answer is of no use is unscorable.
"""

import re
from collections.abc import Callable
from fractions import Fraction
from functools import lru_cache

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Case, Grade, Unscorable
from holdlight_sidecar.sets.graders.accepted import accepted_answers
from holdlight_sidecar.sets.graders.final_answer import (
    Statement,
    clauses,
    final_answer,
    statements,
    whole_reply,
)
from holdlight_sidecar.sets.graders.letters import LetterReader
from holdlight_sidecar.sets.graders.notation import plain_characters, plain_text
from holdlight_sidecar.sets.graders.numbers import SCALES, last_numbers, lone_number, stated_numbers, value_of

VERSION = 2
"""Part of every protocol: raise it when any completion could get another score."""

Grader = Callable[[Case, str], Grade]

_OWN_ANSWER = ("<answer>{}</answer>", "{}")
_LONGEST_ANSWER_SHOWN = 200
_MOST_WORDS_IN_A_BARE_ANSWER = 8


def graded(right: bool, found: list[str]) -> Grade:
    """The grade of a reply in which these values were found."""
    # A lone surrogate from a JSON escape could not be stored.
    shown = ", ".join(found)[:_LONGEST_ANSWER_SHOWN].encode(errors="replace").decode()
    return Grade(float(right), answer=shown)


def trying_own_answers(grader: Grader) -> Grader:
    """The grader, but with each case unscorable that would score zero for its own answer."""
    passes: dict[tuple[str, str], bool] = {}

    def grade(case: Case, completion: str) -> Grade:
        key = case.answer, str(case.extra.get("choices"))
        if key not in passes:
            replies = (
                form.format(one) for one in accepted_answers(case.answer) or [""] for form in _OWN_ANSWER
            )
            passes[key] = any(grader(case, reply).score for reply in replies)
        if not passes[key]:
            raise Unscorable("the case's own answer would be marked wrong; correct it, or use another grader")
        return grader(case, completion)

    return grade


def exact(case: Case, completion: str) -> Grade:
    accepted = _accepted_texts(case.answer)
    if _folded(reply := whole_reply(completion)) in accepted:
        return graded(True, [reply])

    def stated(statement: Statement) -> list[str]:
        # An answer may have a full stop of its own, as "St. Louis" has.
        readings = [*(clauses(statement.text) if statement.kind != "mark" else ()), statement.text]
        reading = next((one for one in readings if _folded(one) in accepted), readings[0])
        return [reading] if reading.strip("*( ") or _folded(reading) in accepted else []

    def unstated(text: str) -> list[str]:
        is_bare = 0 < len(text.split()) <= _MOST_WORDS_IN_A_BARE_ANSWER and not statements(text)
        return [text] if is_bare or _folded(text) in accepted else []

    found = final_answer(completion, stated, unstated)
    return graded(bool(found) and all(_folded(one) in accepted for one in found), found)


def numeric(case: Case, completion: str) -> Grade:
    expected = expected_numbers(case.answer)
    if not expected:
        raise Unscorable("the case's answer is not one number; use the math or exact grader")
    expected = [number * scale for number in expected for scale in scales_asked(case)]

    def is_right(text: str) -> bool:
        given = value_of(text)
        return given is not None and any(
            abs(given - one) <= min(abs(one), Fraction(1)) / 100_000 for one in expected
        )

    found = final_answer(completion, stated_numbers, last_numbers)
    return graded(bool(found) and all(map(is_right, found)), found)


@lru_cache(maxsize=1 << 16)
def expected_numbers(answer: str) -> list[Fraction]:
    """The numbers that a case accepts; none if its answer is something else."""
    texts = [plain_characters(text) for text in accepted_answers(answer)]
    if len(texts) == 1 and (stated := statements(texts[0])):  # A worked solution that ends in words.
        texts = [next(clauses(stated[-1].text))]
    numbers = [lone_number(text.rpartition("=")[2] if text.count("=") == 1 else text) for text in texts]
    return [value for number in numbers if number and (value := value_of(number)) is not None]


def scales_asked(case: Case) -> list[int]:
    """1, and a million if the question speaks of millions, for its answer 2.5 may then be 2.5 million."""
    return [1, *(scale for word, scale in SCALES.items() if word in case.question)]


def choice(case: Case, completion: str) -> Grade:
    reader = LetterReader(case)
    expected: set[str] = set()
    for answer in accepted_answers(case.answer):
        letter = re.fullmatch(r"\W*+(?:(?i:option|choice)\W*+)?([A-Za-z])\W*", plain_text(answer))
        expected.update([letter[1].upper()] if letter else reader.named(answer))
    if not expected:
        raise Unscorable("the case's answer is not a letter; name its options with --choices-column")
    found = final_answer(completion, reader.stated, reader.unstated)
    return graded(len(found) == 1 and found[0] in expected, found)


def regex(pattern: str) -> Grader:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"grader regex:{pattern}: not a regular expression ({error}); correct it") from None

    def grade(case: Case, completion: str) -> Grade:
        for found in list(compiled.finditer(completion))[-1:]:
            given = next((group for group in found.groups() if group is not None), found[0])
            return graded(not case.answer or _folded(given) in _accepted_texts(case.answer), [given])
        return graded(False, [])

    return grade


@lru_cache(maxsize=1 << 16)
def _accepted_texts(answer: str) -> set[str]:
    if not answer:
        raise Unscorable("the case has no answer")
    return {_folded(text) for text in (answer, *accepted_answers(answer))}


def _folded(text: str) -> str:
    """Without what does not change an answer: letter case, spacing, typesetting, quotes and a full stop."""
    text = plain_characters(text)
    if re.search(r"\\[a-z(\[]|\$.*\$", text):
        text = plain_text(text)
    text = " ".join(text.casefold().split())
    return re.sub(r"(?<=[a-z]{2})!$", "", text.lstrip("*`\"' ").rstrip(".。*`\"' ")) or text
