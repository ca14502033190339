"""What sets a rule against another on its subject: embeddings put "always" and "never" side by side."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache

from holdlight_sidecar.sweeps.inventory.opposites import FAMILY, NUMBERS, SIDE
from holdlight_sidecar.sweeps.inventory.words import FILLER, gist, stem, stems

_IDIOM = re.compile(
    r"\b(?:or not|not only|no matter|(?:do not|don't|never) (?:forget|fail|hesitate|neglect) to|"
    r"not limited to|one of|step \d+)\b"
)
_AT_MOST = re.compile(
    r"\b(?:(?:no|not|never) (?:\w+ )?(?:more than|longer than|exceed\w*)|up to|at most|(?:fewer|less) than)\b"
)
_AT_LEAST = re.compile(r"\b(?:(?:no|not|never) (?:\w+ )?(?:fewer|less|shorter) than|at least)\b")
_OVER = re.compile(r"\b(?:more than|over)(?= \W?\d)")
_REVERSED = re.compile(r"(?:un|in|ir|im|il|non|dis)(\w{5,})")
_TARGET = re.compile(r"\b(?:to|into) (\w+)")
_NEGATION = re.compile(
    r"\b(?:not|never|no|none|nor|neither|nothing|cannot|\w+n't|without|avoid\w*|refrain|omit\w*|skip|exclude|"
    r"ignore|disregard|leave(?=(?: \w+){0,3} out\b)|rather than|instead of|rarely|seldom|stop(?= \w+ing))\b"
)
_WANTING = re.compile(
    r"\b(?:un(?!der|it|i[oqv]|til)\w{4,}|in(?:suffic|compl|consist|correct|valid|adequ|conclus)\w+|irrelevant|"
    r"impossible|ambiguous|vague|missing|absent|lack\w*|fails?|doubt|wrong)\b"
)
_BANNED = re.compile(
    r"\b(?:is|are) (?:\w+ly )?(?:forbidden|prohibited|banned|unnecessary|not (?:allowed|permitted|needed))"
)
_CLAUSE = re.compile(r"[;.](?:\s|$)|\b(?:but|then)\b|,(?= (?:and )?(?:just|only|instead|always)\b)|—")
_LEADING_CONDITION = re.compile(
    r"(?P<condition>(?:if|when|whenever|unless)\b.*?)(?:,? then |: |, (?!.*, (?:then|the|it|you|mark|say)\b)"
    r"(?!(?:\w+ ){0,2}\w+,|or |and |but ))(?P<main>.*)"
)
_TRAILING_CONDITION = re.compile(
    r"(?P<main>.*?)(?<!determine)(?<!check)(?<!see)(?<!decide)(?<!verify)(?<!assess)(?<!evaluate)(?<!even)"
    r" (?P<condition>(?:if|when|whenever|unless) .*)"
)
_ORDER = re.compile(r"\b(over|before|then|after)\b")
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+")
_LABEL = re.compile(r"""\b[A-Z]{3,}(?:_[A-Z]+)*\b|(?<=["“])\w+(?=[.,]?["”])|\b(?:[Yy]es|[Nn]o)(?=\.?$)""")
_SHOUTED = FILLER - {"no"} | {"only", "important", "note", "exactly", "critical"}


@dataclass(frozen=True)
class Stance:
    condition: bool | None
    """False where it applies when something is wanting ("if unsure"); None where it always applies."""
    affirmed: frozenset[str]
    denied: frozenset[str]
    reverses: frozenset[str]
    """Holds "relevant" where it asks for what is "irrelevant"."""
    forbids: bool
    """It opens with a prohibition."""
    sides: Mapping[int, bool]
    """The end that it takes of each scale, such as brief to detailed."""
    choices: Mapping[int | str, frozenset[str]]
    """The labels, formats and languages that it names."""
    numbers: frozenset[str]
    earlier: frozenset[str]
    later: frozenset[str]


@lru_cache(maxsize=1 << 15)
def stance(rule: str) -> Stance:
    text = _IDIOM.sub(" ", _OVER.sub("atleast", _AT_MOST.sub("atmost", _AT_LEAST.sub("atleast", gist(rule)))))
    parts = _LEADING_CONDITION.match(text) or _TRAILING_CONDITION.match(text)
    condition, main = (parts["condition"], parts["main"]) if parts else ("", text)
    affirmed, denied, forbids = _scopes(main)
    sides: dict[int, set[bool]] = {}
    labels = set() if rule.isupper() else {label.lower() for label in _LABEL.findall(rule)} - _SHOUTED
    choices: dict[int | str, set[str]] = {
        "label": labels,
        "target": set(map(stem, _TARGET.findall(main))) & FAMILY.keys(),
    }
    for words, meant in ((affirmed, True), (denied, False)):
        for word in words & SIDE.keys():
            sides.setdefault(SIDE[word][0], set()).add(SIDE[word][1] == meant)
    for word in (affirmed | set(stems(condition))) & FAMILY.keys():
        choices.setdefault(FAMILY[word], set()).add(word)
    tokens = [NUMBERS.get(token, token) for token in _TOKEN.findall(text)]
    earlier, pivot, later = _ORDER.split(main, maxsplit=1) if _ORDER.search(main) else ("", "", "")
    if pivot == "after":
        earlier, later = later, earlier
    wanting = bool(_NEGATION.search(condition) or _WANTING.search(condition))
    return Stance(
        condition=not wanting if condition else None,
        affirmed=frozenset(affirmed - denied),
        denied=frozenset(denied - affirmed),
        reverses=frozenset(found[1] for word in affirmed if (found := _REVERSED.fullmatch(word))) - affirmed,
        forbids=forbids,
        sides={scale: taken.pop() for scale, taken in sides.items() if len(taken) == 1},
        choices={family: frozenset(named) for family, named in choices.items() if named},
        numbers=frozenset(token.replace(",", "") for token in tokens if token[0].isdigit()),
        earlier=frozenset(stems(earlier)),
        later=frozenset(stems(later)),
    )


def opposed(a: Stance, b: Stance) -> bool:
    agreements = [a.sides[scale] == b.sides[scale] for scale in a.sides.keys() & b.sides.keys()]
    return (
        not all(agreements)
        or {a.condition, b.condition} == {True, False}
        or bool(a.numbers and b.numbers and a.numbers != b.numbers)
        or any(a.choices[family].isdisjoint(b.choices[family]) for family in a.choices.keys() & b.choices)
        or bool(a.earlier & b.later and a.later & b.earlier and not a.later & b.later)
        or _contradicts(a, b, same_side=bool(agreements))
        or _contradicts(b, a, same_side=bool(agreements))
    )


def inverts(rule: Stance, source: Stance) -> bool:
    """Whether it asks for what its source forbids, or forbids what its source asks for."""
    kept = len(rule.affirmed & source.affirmed) + len(rule.denied & source.denied)
    return len(rule.affirmed & source.denied) + len(rule.denied & source.affirmed) > kept


def _contradicts(a: Stance, b: Stance, same_side: bool) -> bool:
    if a.forbids and not b.denied and not same_side:
        return True
    return bool(a.reverses & b.affirmed) or len(a.denied & b.affirmed) > len(a.denied & b.denied)


def _scopes(text: str) -> tuple[set[str], set[str], bool]:
    """The words outside and inside a negation, which reaches to the end of its clause."""
    affirmed: set[str] = set()
    denied: set[str] = set()
    forbids = None
    for clause in _CLAUSE.split(text):
        parts = _NEGATION.split("never " + _BANNED.sub("", clause) if _BANNED.search(clause) else clause)
        head, *tails = map(stems, parts)
        if len(tails) > 1 and not tails[0]:  # "Never omit X" asks for X.
            head, tails = head + tails[1], tails[2:]
        affirmed.update(head)
        denied.update(*tails)
        if forbids is None and (head or tails):
            forbids = not head
    return affirmed, denied, bool(forbids)
