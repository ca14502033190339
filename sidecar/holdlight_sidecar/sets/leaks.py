"""Finding frozen prompts in training prompts.

Each case is reduced to the text that is its own, and indexed by the rarest short stretch of that text.
One Aho-Corasick pass finds those stretches in a prompt; only the cases they point to are checked in full.
"""

import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

from ahocorasick_rs import AhoCorasick

from holdlight_sidecar.sets.case import Case
from holdlight_sidecar.sets.own_text import normalised, own_texts

_ANCHOR = 24
# What would make a match part of a longer word, number or sum: "2 + 1" in "12 + 1", "2 + 1.5", "2 + 1 - 4".
_WORD = r"[a-z0-9à-ɏͰ-ԯ]"
_JOINED_BEFORE = re.compile(rf"(?:{_WORD}|\d[.,]|[\d)] ?[-+*/×÷^] ?|(?<!\w)[-.])$")
_JOINED_AFTER = re.compile(rf"{_WORD}|[.,]\d|[%!](?!\w)| ?[-+*/×÷^] ?[\d(]")
_IS_WORD = re.compile(_WORD)
_WORD_BEFORE = re.compile(r"\w(?<!user)(?<!human) ?$")
_WORD_AFTER = re.compile(r" ?(?!assistant|answer:)\w")


class LeakIndex:
    def __init__(self, cases: Sequence[Case]) -> None:
        self._parts = own_texts(cases)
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
            text = normalised(_unwrapped(prompt))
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
