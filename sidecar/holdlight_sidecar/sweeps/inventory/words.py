"""Comparing rules by their words: stems, negation and word vectors. It knows English only."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence, Set
from functools import lru_cache

import numpy as np

from holdlight_sidecar.sweeps.inventory.model import Vectors

WIDTH = 1024
GIST_CHARACTERS = 2000
WORD = re.compile(r"[^\W_]+")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ations?|ions?|ingly|ing|edly|ed|ly|ness|es|(?<!s)s|e)$")
_IRREGULAR = {"explan": "explain", "assumpt": "assum", "descript": "describ", "repetit": "repeat"}
_FILLER = """a about all also always an and any are as at avoid be been being but by can do does don each
    either ensure ever every for from given has have if in into is it its make may must need never no not of
    on or please s shall should so such sure t that the their them then there these they this those to was
    were when whether which while will with without you your"""
_FILLER_WORDS = frozenset(_FILLER.split())
_ASIDE = re.compile(r" ?\((?:e\.g|i\.e|for example|such as|like)\b(?:[^()]|\([^()]*\))*\)", re.IGNORECASE)
_TITLE = re.compile(
    r"(?!(?:never|do not|don't|avoid|no)\s*:|if|when)[\w.'-]+(?: [\w.'-]+){0,4}: (?=[A-Z]\w*(?: \S+){4})",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(
    r"^(?:(?:please|always|you (?:are to|must|should|need to)|(?:your|the) (?:task|goal|job) is to|"
    r"(?:make sure|be sure|remember) to|ensure(?: that)?) )+"
)

_NEGATION = re.compile(
    r"\b(?:not|never|no|cannot|\w+n't|without|avoid\w*|refrain|omit\w*|skip|exclude|ignore|rather than|"
    r"instead of)\b"
)
_ANSWER_NO = re.compile(r"\bno\b(?! \w)")  # In "answer no." it is a word like "yes", and negates nothing.
_CLAUSE_END = re.compile(r"[;.](?:\s|$)|\b(?:but|then)\b|,(?= (?:and )?(?:just|only|instead|always)\b)|—")
_NUMBER = re.compile(r"\d+(?:[.,]\d+)*|[a-z]+")
_COUNTING = "zero one two three four five six seven eight nine ten eleven twelve"
_DIGITS = {word: str(value) for value, word in enumerate(_COUNTING.split())}


@lru_cache(maxsize=1 << 15)
def gist(rule: str) -> str:
    """The rule in lower case, without its examples, its title ("Key point: ...") or opening courtesies."""
    rule = _ASIDE.sub("", rule[:GIST_CHARACTERS].replace("’", "'"))
    title = _TITLE.match(rule)
    if title and not rule[: title.end()].isupper():
        rule = rule[title.end() :]
    return _PREAMBLE.sub("", rule.lower().replace("_", " "))


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    root = _SUFFIX.sub("", re.sub("ie[sd]$|(?<=if)ications?$", "y", word))
    return _IRREGULAR.get(root, root)


def stems(text: str) -> list[str]:
    return [stem(word) for word in WORD.findall(text.lower()) if word not in _FILLER_WORDS]


def numbers(text: str) -> set[str]:
    """The numbers in a text, as digits, whether it has "3" or "three"."""
    found = (_DIGITS.get(token, token) for token in _NUMBER.findall(text.lower()))
    return {token.replace(",", "") for token in found if token[0].isdigit()}


def contains(text: str, rule: str) -> bool:
    """Whether the text has all the words of the rule, in their order and negated alike."""
    wanted, remaining = _signed_stems(rule), iter(_signed_stems(text))
    return bool(wanted) and all(each in remaining for each in wanted)


def inverts(rule: str, source: str) -> bool:
    """Whether the rule mostly asks for what its source forbids, or forbids what its source asks for."""
    ours, theirs = set(_signed_stems(rule)), set(_signed_stems(source))
    return sum((word, not negated) in theirs for word, negated in ours - theirs) > len(ours & theirs)


@lru_cache(maxsize=1 << 15)
def _signed_stems(text: str) -> list[tuple[str, bool]]:
    """Each stem, and whether it is negated. A negation lasts until its clause ends or another undoes it."""
    return [
        (word, negations % 2 == 1)
        for clause in _CLAUSE_END.split(_ANSWER_NO.sub("negative", gist(text)))
        for negations, part in enumerate(_NEGATION.split(clause))
        for word in stems(part)
    ]


def word_vectors(words: Sequence[Set[str]]) -> Vectors:
    """Unit vectors of the words, the rare ones weighing most. Each word is hashed to two places."""
    uses = Counter(word for each in words for word in each)
    vectors = np.zeros((len(words), WIDTH), np.float32)
    for row, each in zip(vectors, words, strict=True):
        for word in sorted(each):
            weight = math.log1p(len(words) / uses[word])
            for half in divmod(zlib.crc32(word.encode()), 1 << 16):
                row[half % WIDTH] += weight if half & WIDTH else -weight
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
    return vectors
