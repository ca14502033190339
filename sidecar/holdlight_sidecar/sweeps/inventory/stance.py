"""What sets a rule against another on the same subject. Embeddings put "always" and "never" side by side."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

from holdlight_sidecar.sweeps.inventory.words import FILLER, stem, stems

_SCALES = [
    (
        "brief briefly brevity concise concisely short shorter shortest succinct terse minimal",
        "detailed detail elaborate verbose lengthy long longer exhaustive comprehensive wordy expansive ramble",
    ),
    ("formal professional", "informal casual colloquial chatty slang"),
    ("simple plain layman", "technical complex jargon advanced"),
    ("polite friendly warm courteous respectful", "rude blunt cold hostile harsh"),
    ("confident certain sure definite", "uncertain unsure tentative hesitant doubt hedge"),
    ("strict conservative", "lenient liberal generous"),
    ("first start begin beginning top", "last end finish bottom"),
    ("increase maximize maximise raise", "decrease minimize minimise reduce"),
    ("more most maximum", "less fewer least minimum"),
    ("up ascending higher highest larger largest", "down descending lower lowest smaller smallest"),
    ("newest latest recent newer", "oldest earliest older"),
    ("uppercase", "lowercase"),
    ("accept allow approve", "reject refuse decline deny"),
    ("agree", "disagree"),
    ("positive", "negative"),
    ("active", "passive"),
    ("required mandatory", "optional"),
    ("true yes", "false"),
    ("quote verbatim", "paraphrase reword"),
    ("metric", "imperial"),
]
_CHOICES = [
    "json xml yaml csv html markdown latex toml",
    "english french german spanish italian portuguese chinese japanese korean russian arabic hindi dutch",
    "python java javascript typescript rust golang sql bash",
    "bullet bulleted table prose",
    "celsius fahrenheit kelvin",
    "british american",
]
_SIDE = {
    stem(word): (index, side)
    for index, scale in enumerate(_SCALES)
    for side, words in zip((True, False), scale, strict=True)
    for word in words.split()
    if word not in FILLER
}
_FAMILY = {stem(word): index for index, family in enumerate(_CHOICES) for word in family.split()}
_NUMBERS = {
    word: str(value)
    for value, word in enumerate(
        "zero one two three four five six seven eight nine ten eleven twelve".split()
    )
} | {"single": "1", "once": "1", "twice": "2", "twenty": "20", "fifty": "50", "hundred": "100"}

_ASIDE = re.compile(r"\((?:e\.g|i\.e|for example|such as|like)[^()]*\)", re.IGNORECASE)
_IDIOM = re.compile(
    r"\b(?:or not|not only|no matter|(?:do not|don't|never) (?:forget|fail|hesitate|neglect) to|"
    r"if not|not limited to|one of|step \d+)\b"
)
_AT_MOST = re.compile(r"\b(?:(?:no|not|never) (?:\w+ )?(?:more than|longer than|exceed\w*)|up to)\b")
_AT_LEAST = re.compile(r"\b(?:no|not|never) (?:\w+ )?(?:fewer|less|shorter) than\b")
_NEGATION = re.compile(
    r"\b(?:not|never|no|none|nor|neither|nothing|cannot|\w+n't|without|avoid\w*|refrain|omit\w*|skip|exclude|"
    r"ignore|disregard|leave out|rather than|instead of|unless|lacks?)\b"
)
_BANNED = re.compile(r"\b(?:is|are) (?:\w+ly )?(?:forbidden|prohibited|banned|not (?:allowed|permitted))")
_CLAUSE = re.compile(r"[;.](?:\s|$)|\b(?:but|then)\b|, (?=(?:and )?(?:just|only|instead|always)\b)|—")
_CONDITION = re.compile(r"\b(?:if|when|whenever|where|unless)\b[^,]*(?:,|$)")
_ORDER = re.compile(r"\b(over|before|then|after)\b")
_TOKEN = re.compile(r"\d+(?:[.,]\d+)*|[^\W\d_]+")
_LABEL = re.compile(r"\b[A-Z]{3,}(?:_[A-Z]+)*\b")
_SHOUTED = FILLER | {"only", "important", "note", "exactly", "critical"}


@dataclass(frozen=True)
class Stance:
    affirmed: frozenset[str]
    denied: frozenset[str]
    forbids: bool
    """It opens with a prohibition."""
    sides: Mapping[int, bool]
    """The end that it takes of each scale, such as brief to detailed."""
    choices: Mapping[object, frozenset[str]]
    """The numbers, labels, formats and languages that it names."""
    earlier: frozenset[str]
    later: frozenset[str]


def stance(rule: str) -> Stance:
    rule = _ASIDE.sub("", rule).replace("’", "'")
    labels = {label for label in _LABEL.findall(rule) if label.lower() not in _SHOUTED}
    text = re.sub(r"\w+_\w+", lambda name: name[0].replace("_", ""), rule.lower())
    text = _IDIOM.sub(" ", _AT_LEAST.sub("at least", _AT_MOST.sub("at most", text)))
    affirmed, denied, forbids = _scopes(text)
    sides: dict[int, set[bool]] = {}
    choices: dict[object, set[str]] = {"label": set() if rule.isupper() else labels}
    for words, meant in ((affirmed, True), (denied, False)):
        for word in words:
            if word in _SIDE:
                scale, side = _SIDE[word]
                sides.setdefault(scale, set()).add(side == meant)
            if word in _FAMILY and meant:
                choices.setdefault(_FAMILY[word], set()).add(word)
    tokens = [_NUMBERS.get(token, token) for token in _TOKEN.findall(text)]
    choices["number"] = {token.replace(",", "") for token in tokens if token[0].isdigit()}
    earlier, pivot, later = _ORDER.split(text, maxsplit=1) if _ORDER.search(text) else ("", "", "")
    if pivot == "after":
        earlier, later = later, earlier
    return Stance(
        affirmed=frozenset(affirmed - denied),
        denied=frozenset(denied - affirmed),
        forbids=forbids,
        sides={scale: taken.pop() for scale, taken in sides.items() if len(taken) == 1},
        choices={family: frozenset(named) for family, named in choices.items() if named},
        earlier=frozenset(stems(earlier)),
        later=frozenset(stems(later)),
    )


def opposed(a: Stance, b: Stance) -> bool:
    agreements = [a.sides[scale] == b.sides[scale] for scale in a.sides.keys() & b.sides.keys()]
    if not all(agreements):
        return True
    if any(a.choices[family] != b.choices[family] for family in a.choices.keys() & b.choices.keys()):
        return True
    if a.earlier & b.later and a.later & b.earlier and not a.later & b.later:
        return True
    return _contradicts(a, b, bool(agreements)) or _contradicts(b, a, bool(agreements))


def _contradicts(a: Stance, b: Stance, same_side: bool) -> bool:
    if a.forbids and not b.denied and not same_side:
        return True
    return len(a.denied & b.affirmed) > len(a.denied & b.denied)


def _scopes(text: str) -> tuple[set[str], set[str], bool]:
    """The words outside and inside a negation, which reaches to the end of its clause."""
    affirmed: set[str] = set()
    denied: set[str] = set()
    forbids = None
    for clause in _CLAUSE.split(text):
        main = _CONDITION.sub(" ", clause)
        if _BANNED.search(main):
            main = "never " + _BANNED.sub("", main)
        for part in (main, *_CONDITION.findall(clause)):
            head, *tails = _NEGATION.split(part)
            affirmed.update(stems(head))
            for index, tail in enumerate(tails):
                # "Never omit X" asks for X, but "never X nor Y" forbids both.
                (affirmed if index == 1 and not stems(tails[0]) else denied).update(stems(tail))
            if forbids is None and stems(part):
                forbids = bool(tails and stems(tails[0])) and not stems(head)
    return affirmed, denied, bool(forbids)
