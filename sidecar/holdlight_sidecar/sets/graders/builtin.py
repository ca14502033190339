"""The built-in graders. A completion with no answer scores zero; an unusable frozen answer is a fault."""

import json
import re
import unicodedata
from collections.abc import Callable
from contextlib import suppress
from fractions import Fraction
from functools import cache

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.graders.extract import (
    after_thinking,
    last_number,
    marked_answer,
    only_number,
    without_latex,
)

VERSION = 1
"""Part of every protocol: raise it when any completion could get another score."""

Scorer = Callable[[Case, str], object]

_STATED = re.compile(r"\banswer(?:\s+is\b\s*:?|\**\s*:)", re.IGNORECASE)
_LETTER_ALONE = re.compile(r"\W*+(?:(?i:option|choice)\W*+)?([A-Za-z])\W*")
# Not the subject of "A dog", "I think" or "B is wrong", nor the first of "B or C".
_LETTER_FIRST = re.compile(
    r"\W*+(?:(?i:option|choice)\W*+)?([A-Z])(?![\w'’])"
    r"(?! (?!because|since|is (?:the )?(?:correct|right|answer))[a-z])"
    r"(?!\)?(?:,| or| and|/) ?\(?[A-Z]\b(?!(?<=I) [a-z]))"
)
_LETTER_CALLED = re.compile(
    r"\b(?i:option|choice) \(?([A-Z])\b|\(([A-Z])\)|\*\*([A-Z])(?:[.)]|\*\*)|\bis ([A-Z])\W*$"
)
_LETTER_LISTED = re.compile(r"^\W{0,3}([A-Z])[.)]", re.MULTILINE)


class Unscorable(Exception):
    """The message is the fault, so it quotes nothing from the case."""


def exact(case: Case, completion: str) -> bool:
    text = after_thinking(completion)
    return any(_matches(case, given) for given in (text, _final_answer(text)))


def numeric(case: Case, completion: str) -> bool:
    expected = expected_number(case.answer)
    if expected is None:
        raise Unscorable("the case's answer is not one number; use the math or exact grader")
    text = after_thinking(completion)
    marked = marked_answer(text)
    given = last_number(text) if marked is None else only_number(marked)
    if given is None and marked and "<answer>" in text and "\\" not in marked:
        given = last_number(marked)
    return given is not None and abs(given - expected) <= min(abs(expected), Fraction(1)) / 100_000


def expected_number(answer: str) -> Fraction | None:
    if re.fullmatch(r"-?(\d+,\d{1,2}|0,\d+)", answer):  # A decimal comma; not a thousands separator.
        answer = answer.replace(",", ".")
    return only_number(marked_answer(answer) or answer)


def choice(case: Case, completion: str) -> bool:
    expected = _LETTER_ALONE.fullmatch(case.answer)
    if not expected:
        raise Unscorable("the case's answer is not a letter; name its options with --choices-column")
    text = after_thinking(completion)
    final = without_latex(_final_answer(text)).strip()
    first_line = final.partition("\n")[0]
    options = [_folded(str(option)) for option in case.extra.get("choices") or ()]
    if found := _LETTER_ALONE.fullmatch(first_line):
        letters = {found[1].upper()}
    elif _folded(first_line) in options:
        letters = {chr(ord("A") + options.index(_folded(first_line)))}
    elif found := _LETTER_FIRST.match(final):
        # A completion that only repeats the list of options has chosen none.
        listed = _LETTER_LISTED.findall(final) if final == without_latex(text).strip() else []
        letters = {found[1], *listed}
    else:
        letters = {"".join(groups) for groups in _LETTER_CALLED.findall(final)} or {
            *_LETTER_LISTED.findall(final)
        }
    return letters == {expected[1].upper()}


def regex(pattern: str) -> Scorer:
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise InputError(f"grader regex:{pattern}: not a regular expression ({error}); correct it") from None

    def score(case: Case, completion: str) -> bool:
        found = list(compiled.finditer(completion))
        if not found or not case.answer:
            return bool(found)
        return _matches(
            case, next((group for group in found[-1].groups() if group is not None), found[-1][0])
        )

    return score


def math() -> Scorer:
    from math_verify import parse, verify

    # The pool keeps the time. math-verify's own alarm would score a slow comparison as wrong.
    @cache
    def expected(answer: str) -> object:
        bare = (marked_answer(answer) or answer).replace("\\$", "").replace("$", "")
        return parse(f"$\\boxed{{{bare}}}$", parsing_timeout=None) if bare else []

    def score(case: Case, completion: str) -> bool:
        if not expected(case.answer):
            raise Unscorable("the case's answer cannot be read as mathematics")
        text = after_thinking(completion)
        if (marked := marked_answer(text)) is not None:
            text = (
                marked
                if "$" in marked.strip("$") and "\\$" not in marked
                else f"$\\boxed{{{marked.strip('$')}}}$"
            )
        return bool(verify(expected(case.answer), parse(text, parsing_timeout=None), timeout_seconds=None))

    score(Case("", "", "1"), "$x$")  # Builds the parser outside any completion's time limit.
    return score


def _final_answer(text: str) -> str:
    marked = marked_answer(text)
    return _STATED.split(text)[-1] if marked is None else marked


def _matches(case: Case, given: str) -> bool:
    if not case.answer:
        raise Unscorable("the case has no answer")
    accepted = [case.answer, marked_answer(case.answer) or case.answer]
    if case.answer.startswith('["'):  # A list of answers, any of which is right.
        with suppress(ValueError):
            accepted += map(str, json.loads(case.answer))
    return _folded(given) in map(_folded, accepted)


def _folded(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    return text.lstrip("*`\"' ").rstrip(".*`\"' ") or text
