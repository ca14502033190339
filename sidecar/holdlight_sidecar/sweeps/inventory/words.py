"""The words of a rule that carry its meaning."""

import math
import re
import zlib
from collections import Counter
from collections.abc import Sequence, Set
from functools import lru_cache

import numpy as np

from holdlight_sidecar.sweeps.inventory.encoder import Vectors

WIDTH = 1024
GIST_CHARACTERS = 2000
WORD = re.compile(r"[^\W_]+")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ations?|ions?|ingly|ing|edly|ed|ly|ness|es|(?<!s)s|e)$")
_IRREGULAR = {"explan": "explain", "assumpt": "assum", "descript": "describ", "repetit": "repeat"}
_FILLER = """a about all also always an and any are as at avoid be been being but by can do does don each
    either ensure ever every for from given has have if in into is it its make may must need never no not of
    on or please s shall should so such sure t that the their them then there these they this those to was
    were when whether which while will with without you your"""
FILLER = frozenset(_FILLER.split())
_ASIDE = re.compile(r" ?\((?:e\.g|i\.e|for example|such as|like)\b(?:[^()]|\([^()]*\))*\)", re.IGNORECASE)
_TITLE = re.compile(
    r"(?!(?:never|do not|don't|avoid|no)\s*:|if|when)[\w.'-]+(?: [\w.'-]+){0,4}: (?=[A-Z]\w*(?: \S+){4})",
    re.IGNORECASE,
)
_PREAMBLE = re.compile(
    r"^(?:(?:please|always|you (?:are to|must|should|need to)|(?:your|the) (?:task|goal|job) is to|"
    r"(?:make sure|be sure|remember) to|ensure(?: that)?) )+"
)


@lru_cache(maxsize=1 << 15)
def gist(rule: str) -> str:
    """In lower case, less its examples, its title ("Key point: ...") and its opening courtesies."""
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
    return [stem(word) for word in WORD.findall(text.lower()) if word not in FILLER]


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
