"""Multiple choice: the options go into the prompt, and the answer becomes a letter."""

import hashlib
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt
from holdlight_sidecar.sets.values import as_text, unpacked

OPTIONS_START = "\n\nA. "
_INSTRUCTION = 'End your reply with "Answer: " and the letter of the right option.'


@dataclass(frozen=True)
class Options:
    """These are the options of one question, in the order in which they are lettered."""

    texts: list[str]
    labels: list[str]
    """The file's own names for the options, if it has any."""


def as_options(cell: Any) -> Options:
    cell, labels = unpacked(cell), []
    if isinstance(cell, dict):
        arc_layout = isinstance(cell.get("text"), list) and isinstance(cell.get("label"), list)
        given = {label: text for label, text in cell.items() if text is not None}
        labels, cell = (cell["label"], cell["text"]) if arc_layout else (list(given), list(given.values()))
    elif isinstance(cell, list) and all(isinstance(one, dict) and "text" in one for one in cell):
        labels, cell = [one.get("label") for one in cell], [one["text"] for one in cell]
    if not isinstance(cell, list) or not 2 <= len(cell) <= len(ascii_uppercase):
        raise ValueError("the choices are not a list of 2 to 26; correct them, or give --choices-column none")
    texts = [as_text(text) for text in cell]
    pairs = list(zip(ascii_uppercase, texts, strict=False))
    for form in ("{}. ", "{})", "({})", "{}: "):
        if all(text.startswith(form.format(letter)) for letter, text in pairs):
            texts = [text.removeprefix(form.format(letter)).strip() for letter, text in pairs]
    return Options(texts, [as_text(label).upper() for label in labels])


def shuffled(right: str, wrong: Sequence[str], question: str) -> Options:
    """In an order that depends only on the texts, so that it is the same in every read."""

    def rank(text: str) -> bytes:
        words = unicodedata.normalize("NFKC", f"{question} {text}").split()
        return hashlib.sha256(ascii(words).encode()).digest()

    texts = sorted(sorted({right, *wrong}), key=rank)
    if not 2 <= len(texts) <= len(ascii_uppercase):
        raise ValueError("has no wrong answer, or over 25; correct that, or give --choices-column none")
    return Options(texts, [])


def with_options(prompt: Prompt, options: Options) -> Prompt:
    if not isinstance(prompt, str):
        *earlier, last = prompt
        return [*earlier, {**last, "content": str(with_options(last["content"], options))}]
    pairs = list(zip(ascii_uppercase, options.texts, strict=False))
    if all(any(f"{letter}{mark} {text}" in prompt for mark in ".):") for letter, text in pairs):
        return prompt
    listed = "\n".join(f"{letter}. {text}" for letter, text in pairs)
    return f"{prompt.rstrip()}\n\n{listed}\n\n{_INSTRUCTION}"


def _by_letter(answer: str, options: Options) -> int:
    name = answer.strip("().").upper()
    return (options.labels if name in options.labels else list(ascii_uppercase)).index(name)


_READINGS: dict[str, Callable[[str, Options], int]] = {
    "letter": _by_letter,
    "text": lambda answer, options: options.texts.index(answer),
    "from-0": lambda answer, _: int(answer),
    "from-1": lambda answer, _: int(answer) - 1,
}


def answer_letters(source: str, rows: Sequence[tuple[str, str, Options]], reading: str | None) -> list[str]:
    """The letter for each (place, answer, options). One way of reading answers must fit the whole set."""
    found = {name: _letters(rows, _READINGS[name]) for name in ([reading] if reading else _READINGS)}
    fitting = {name: letters for name, letters in found.items() if len(letters) == len(rows)}
    if not fitting:
        place = rows[max(map(len, found.values()))][0]
        raise InputError(
            f"{source}, {place}: the answer names none of the options; give a letter, an option's text or "
            "its number, in the same way on every row"
        )
    if len(set(map(tuple, fitting.values()))) > 1:
        raise InputError(
            f"{source}: the answers could name an option in more than one way; "
            f"choose with --choice-answers {' or '.join(fitting)}"
        )
    return next(iter(fitting.values()))


def _letters(rows: Sequence[tuple[str, str, Options]], read: Callable[[str, Options], int]) -> list[str]:
    """Stops at the first row that this reading does not fit."""
    letters = []
    for _, answer, options in rows:
        try:
            index = read(answer, options)
        except ValueError:
            break
        if not 0 <= index < len(options.texts):
            break
        letters.append(ascii_uppercase[index])
    return letters
