"""The text that makes each case itself, normalised: what a leak has to contain."""

import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from os.path import commonprefix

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


def normalised(text: str) -> str:
    if not text.isascii():
        text = unicodedata.normalize("NFKC", _LOOKALIKE.sub(lambda one: _LOOKALIKES.get(one[0], "?"), text))
    return " ".join(text.casefold().split())


def own_texts(cases: Sequence[Case]) -> list[list[str]]:
    """For each case, the texts that must all be in a prompt for the case to have leaked."""
    questions, contexts, options = [], [], []
    for case in cases:
        turns = [case.prompt] if isinstance(case.prompt, str) else [turn["content"] for turn in case.prompt]
        choices = case.extra.get("choices")
        # Trainers lay options out in their own ways, so each is looked for by itself.
        listed = choices if isinstance(choices, list) and OPTIONS_START in turns[-1] else []
        questions.append(normalised(turns[-1].rpartition(OPTIONS_START)[0] if listed else turns[-1]))
        contexts.append([normalised(turn) for turn in turns[:-1]])
        options.append([normalised(str(choice)) for choice in listed])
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
