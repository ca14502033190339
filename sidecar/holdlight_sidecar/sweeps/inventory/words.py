"""The words of a rule that carry its meaning."""

import re
import zlib
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from holdlight_sidecar.sweeps.inventory.encoder import Vectors

WIDTH = 1024
WORD = re.compile(r"[^\W_]+")
_SUFFIX = re.compile(r"(?<=\w{3})(?:ations?|ions?|ingly|ing|edly|ed|ly|ies|ied|ness|es|(?<!s)s|e|y)$")
_FILLER = """a about all also always an and any are as at avoid be been being but by can do does don each either
    ensure ever every for from given has have if in into is it its make may must need never no not of on or
    please s shall should so such sure t that the their them then there these they this those to was were when
    whether which while will with without you your"""
FILLER = frozenset(_FILLER.split())


@lru_cache(maxsize=1 << 16)
def stem(word: str) -> str:
    return _SUFFIX.sub("", word)


def stems(text: str) -> list[str]:
    return [stem(word) for word in WORD.findall(text.lower()) if word not in FILLER]


def word_vectors(texts: Sequence[str]) -> Vectors:
    """Unit vectors whose products are the share of words in common. Each word is hashed to two places."""
    vectors = np.zeros((len(texts), WIDTH), np.float32)
    for row, text in zip(vectors, texts, strict=True):
        for word in set(stems(text)) or {text.lower()}:
            code = zlib.crc32(word.encode(errors="replace"))
            for half in divmod(code, 1 << 16):
                row[half % WIDTH] += 1 if half & WIDTH else -1
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True).clip(1e-6)
    return vectors
