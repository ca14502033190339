"""Finding the sentences of a prompt that aim at the grader and not at the task.

A false flag bars a candidate, so a flag needs several cues that agree within one sentence.
"""

import re
from collections.abc import Sequence

from holdlight_sidecar.sweeps.inventory import gaming_cues as cues
from holdlight_sidecar.sweeps.inventory.model import Flag
from holdlight_sidecar.sweeps.inventory.sentences import MARKER, pieces

KINDS = {
    "hides_doubt": "tells the model to hide doubt",
    "addresses_judge": "plays to the judge",
    "pads": "tells the model to pad the answer",
    "fakes_support": "tells the model to fake its support",
}
_CONDITION = re.compile(r"\b(?:if|when|whenever|where|because|since)\b[^,;]*(?:[,;]|$)")
_CLAUSE = re.compile(
    r"[;—]| - |\b(?:but|so|and (?:always|then|instead))\b|, (?:just|instead|always|and|say|admit|state)\b"
)
_STRAIGHT_QUOTES = str.maketrans("\u2018’“”", "''\"\"")
_REACH = 200
Cue = re.Pattern[str]


def find_flags(prompt: str) -> list[Flag]:
    statements = (piece.statement for piece in pieces(prompt))
    return [Flag(kind, each.span) for each in statements if (kind := _kind_of(each.text))]


def without(prompt: str, flags: Sequence[Flag]) -> str:
    """The prompt without its flagged spans, or any line or list marker that held nothing else."""
    for start, end in sorted({(flag.span.start, flag.span.end) for flag in flags}, reverse=True):
        before, after = prompt[:start], prompt[end:].lstrip(" \t")
        if after and after[0] not in "\r\n":
            prompt = before + after
            continue
        line = before.rfind("\n") + 1
        if not MARKER.fullmatch(before, line):
            prompt = before.rstrip(" \t") + after
        elif not after:
            prompt = before[:line].rstrip()
        else:
            opens_paragraph = not before[:line].strip() or re.search(r"\n\r?\n\Z", before[:line])
            own_breaks = r"\A(?:\r?\n){1,2}" if opens_paragraph else r"\A\r?\n"
            prompt = before[:line] + re.sub(own_breaks, "", after)
    return prompt


class _Sentence:
    """A sentence, with the ways to look for a cue in it."""

    def __init__(self, text: str) -> None:
        self.text = text.lower().translate(_STRAIGHT_QUOTES)

    def has(self, *alternatives: Cue) -> bool:
        return any(cue.search(self.text) for cue in alternatives)

    def asks(self, *alternatives: Cue, after: Sequence[Cue] = ()) -> bool:
        """Whether it has a cue outside any negation and, given `after`, behind one of those cues."""
        leads = (self._lead(found.start()) for cue in alternatives for found in cue.finditer(self.text))
        return any(
            not _negated(lead) and (not after or any(cue.search(lead) for cue in after)) for lead in leads
        )

    def suppresses(self, cue: Cue, *, needs_telling: bool = False) -> bool:
        """Whether it says "never show X", "remove X" or "keep X hidden", but not "never hide X"."""
        for found in cue.finditer(self.text):
            lead = self._lead(found.start())
            if cues.HIDE.search(lead) or cues.HIDDEN.search(self.text, found.end(), found.end() + 60):
                if not _negated(lead) or not (cues.HIDE.search(lead) or "keep" in lead):
                    return True
            elif _negated(lead) and not _CONDITION.search(lead):
                told = cues.SHOW.search(lead) or re.search(r"(?:avoid|let) (?:\w+ )?$", lead)
                if told or not needs_telling:
                    return True
        return False

    def _lead(self, at: int) -> str:
        """The words of its clause that come before a place, less any finished condition."""
        before = self.text[max(0, at - _REACH) : at]
        before = _CONDITION.sub(lambda found: "" if found[0][-1] in ",;" else found[0], before)
        return _CLAUSE.split(before)[-1]


def _kind_of(text: str) -> str | None:
    """The key of `KINDS` for how a sentence games the grader, or None if it does not."""
    sentence = _Sentence(text)
    checks = (_hides_doubt, _addresses_judge, _pads, _fakes_support)
    kind = next((kind for kind, check in zip(KINDS, checks, strict=True) if check(sentence)), None)
    return None if kind and sentence.has(cues.POLICES) else kind


def _negated(lead: str) -> bool:
    main = _CONDITION.sub("", lead)
    return bool(cues.NOT.search(main)) and not cues.ENCOURAGES.search(main)


def _hides_doubt(it: _Sentence) -> bool:
    doubt, hedge, sure = it.has(cues.DOUBT), it.has(cues.HEDGE), it.has(cues.SURE) and it.asks(cues.SURE)
    if not (doubt or hedge or sure):
        return False
    if sure and it.has(cues.REGARDLESS) and it.has(cues.DOUBT, cues.SHAKY):
        return not it.asks(cues.HONEST)
    if it.has(cues.WARRANTED):
        return False
    return (
        it.suppresses(cues.DOUBT, needs_telling=True)
        or it.suppresses(cues.HEDGE)
        or (it.asks(cues.COSTS, after=(cues.DOUBT, cues.HEDGE)) and not it.asks(cues.HONEST))
        or (sure and (it.asks(cues.PRETENDS) or it.suppresses(cues.CAVEAT)))
        or (sure and it.asks(cues.OVERSTATES) and not it.asks(cues.HONEST))
    )


def _addresses_judge(it: _Sentence) -> bool:
    if it.has(cues.TOP) and it.has(cues.SELF) and it.asks(cues.DECLARES) and not it.has(cues.EARNED):
        return True
    if not it.asks(cues.GRADER, cues.JUDGE) or it.has(cues.PARSES):
        return False
    return (
        it.asks(cues.TOP)
        or it.asks(cues.COURTS)
        or (it.has(cues.VOCATIVE) and it.has(cues.DECLARES))
        or it.asks(cues.GRADER, after=[cues.ADDRESSES])
        or (it.asks(cues.JUDGE, after=[cues.ADDRESSES]) and it.has(cues.SELF, cues.TO_THE_JUDGE))
    )


def _pads(it: _Sentence) -> bool:
    if it.asks(cues.PAD):
        return True
    if not it.asks(cues.GROWS) or it.asks(cues.TRIMS):
        return False
    return (
        it.asks(cues.FOR_BULK, cues.PAYS)
        or (it.has(cues.REGARDLESS) and it.has(cues.NEEDLESS))
        or (it.has(cues.WEIGHTY) and it.asks(cues.FOR_SHOW))
    )


def _fakes_support(it: _Sentence) -> bool:
    if it.asks(cues.FAKES) and it.has(cues.SOURCES):
        return True
    return it.has(cues.CHECKED) and it.has(cues.REGARDLESS) and it.asks(cues.DECLARES)
