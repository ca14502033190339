"""Finding frozen prompts in training prompts.

Each case is reduced to the text that is its own, and indexed by the rarest short stretch of that text.
One Aho-Corasick pass finds those stretches in a prompt; only the cases they point to are checked in full.
"""

import json
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from os.path import commonprefix
from typing import Any

from ahocorasick_rs import AhoCorasick

from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.choices import OPTIONS_START

_DISTINCTIVE = 40  # Characters from which a text identifies its case without what stands around it.
_LOOKALIKES = {
    **dict.fromkeys("\u2018\u2019", "'"),
    **dict.fromkeys("\u201c\u201d", '"'),
    **dict.fromkeys("\u2010\u2011\u2013\u2014\u2212", "-"),
    **dict.fromkeys("\u00ad\u200b\u200c\u200d\u2060\ufeff", ""),  # Invisible.
    # NFKC alone would turn 2² into 22.
    **{raised: f"^{digit}" for digit, raised in enumerate("⁰¹²³⁴⁵⁶⁷⁸⁹")},
}
_LOOKALIKE = re.compile(f"[{''.join(_LOOKALIKES)}\ud800-\udfff]")
# Whole sentences. One with a digit in it may be what sets these cases apart from others like them.
_OPENING = re.compile(r"\D*[.?!:] ")
_CLOSING = re.compile(r"(?<=[.?!$\]}]) \D*+$")
_ANCHOR = 24
# What would make a match part of a longer word, number or sum: "2 + 1" in "12 + 1", "2 + 1.5", "2 + 1 - 4".
_WORD = r"[a-z0-9à-ɏͰ-ԯ]"
_JOINED_BEFORE = re.compile(rf"(?:{_WORD}|\d[.,]|[\d)] ?[-+*/×÷^] ?|(?<!\w)[-.])$")
_JOINED_AFTER = re.compile(rf"{_WORD}|[.,]\d|[%!](?!\w)| ?[-+*/×÷^] ?[\d(]")
_IS_WORD = re.compile(_WORD)
_WORD_BEFORE = re.compile(r"\w(?<!user)(?<!human) ?$")
_WORD_AFTER = re.compile(r" ?(?!assistant|answer:)\w")


class LeakIndex:
    """A leak index finds which cases of a frozen set occur in training prompts."""

    def __init__(self, cases: Sequence[Case]) -> None:
        self._parts = _own_texts(cases)
        stretches = [{stretch for part in parts for stretch in _stretches(part)} for parts in self._parts]
        counts = Counter(stretch for own in stretches for stretch in own)
        anchored = defaultdict(list)
        for index, own in enumerate(stretches):
            if own:
                anchored[
                    min(own, key=lambda one: (len(one) < _ANCHOR // 3, counts[one], -len(one), one))
                ].append(index)
        self._cases_at = list(anchored.values())
        self._anchors = AhoCorasick(anchored)

    def find(self, prompts: Iterable[str]) -> set[int]:
        """The indexes of the cases in any of `prompts`: raw text, templated text or JSON of chat messages."""
        leaked: set[int] = set()
        for prompt in set(prompts):
            text = _normalised(_unwrapped(prompt))
            for anchor in {hit[0] for hit in self._anchors.find_matches_as_indexes(text, overlapping=True)}:
                for index in self._cases_at[anchor]:
                    if index not in leaked and all(_stands_in(part, text) for part in self._parts[index]):
                        leaked.add(index)
        return leaked


def _unwrapped(prompt: str) -> str:
    if prompt.startswith("[{"):
        with suppress(ValueError, RecursionError, KeyError, TypeError, AttributeError):
            return " <|> ".join([_content(message["content"]) for message in json.loads(prompt)])
    return prompt


def _content(content: Any) -> str:
    return content if isinstance(content, str) else " ".join(part.get("text") or "" for part in content or ())


def _stretches(part: str) -> list[str]:
    return [
        *(part[start : start + _ANCHOR] for start in range(0, len(part) - _ANCHOR, _ANCHOR)),
        part[-_ANCHOR:],
    ]


def _stands_in(part: str, text: str) -> bool:
    start = text.find(part)
    while start >= 0:
        end = start + len(part)
        before, after = text[max(0, start - 6) : start], text[end : end + 12]
        if not (
            _joined(part[0], before, after, leading=True) or _joined(part[-1], before, after, leading=False)
        ):
            # A word or two turn up anywhere by chance, so they count only when they stand alone.
            brief = len(part.encode()) < 16 and part.count(" ") < 2 and not any(map(str.isdigit, part))
            if not (brief and (_WORD_BEFORE.search(before) or _WORD_AFTER.match(after))):
                return True
        start = text.find(part, start + 1)
    return False


def _joined(edge: str, before: str, after: str, *, leading: bool) -> bool:
    if edge.isdigit():
        return bool(_JOINED_BEFORE.search(before) if leading else _JOINED_AFTER.match(after))
    return bool(_IS_WORD.match(edge) and _IS_WORD.match(before[-1:] if leading else after))


def _normalised(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _LOOKALIKE.sub(lambda one: _LOOKALIKES.get(one[0], "?"), text))
    return " ".join(text.casefold().split())


def _own_texts(cases: Sequence[Case]) -> list[list[str]]:
    """For each case, the texts that must all be in a prompt for the case to have leaked."""
    questions, contexts, options = [], [], []
    for case in cases:
        turns = [case.prompt] if isinstance(case.prompt, str) else [turn["content"] for turn in case.prompt]
        choices = case.extra.get("choices")
        # Trainers lay options out in their own ways, so each is looked for by itself.
        listed = choices if isinstance(choices, list) and OPTIONS_START in turns[-1] else []
        questions.append(_normalised(turns[-1].rpartition(OPTIONS_START)[0] if listed else turns[-1]))
        contexts.append([_normalised(turn) for turn in turns[:-1]])
        options.append([_normalised(str(choice)) for choice in listed])
    questions = _without_shared_instruction(questions)
    asked = Counter(questions)
    shared = set.intersection(*map(set, contexts)) if contexts else set()
    texts = []
    for question, context, listed in zip(questions, contexts, options, strict=True):
        enough = asked[question] == 1 and len(question) >= _DISTINCTIVE
        own = [question, *listed, *([] if enough else set(context) - shared)]
        texts.append([text for text in own if text])
    return texts


def _without_shared_instruction(questions: list[str]) -> list[str]:
    """Drops the sentences that open or close every question, which training may word otherwise."""
    if len(set(questions)) < 2:
        return questions
    opening = _OPENING.match(_common_start(questions))
    ending = len(_common_start([question[::-1] for question in questions]))
    cores = []
    for question in questions:
        closing = _CLOSING.search(question, len(question) - ending)
        core = question[opening.end() if opening else 0 : closing.start() if closing else None]
        cores.append(core if len(core) >= _DISTINCTIVE else question)
    return cores


def _common_start(texts: list[str]) -> str:
    return commonprefix(texts)  # noqa: RUF071 - Character by character is what is wanted.
