"""Grouping rules that mean the same."""

from collections.abc import Iterator, Sequence
from functools import cache
from itertools import product

import numpy as np

from holdlight_sidecar.sweeps.inventory.encoder import Vectors
from holdlight_sidecar.sweeps.inventory.stance import opposed, stance
from holdlight_sidecar.sweeps.inventory.words import word_vectors

WORD_WEIGHT = 0.2
THRESHOLD = 0.62
WORDS_THRESHOLD = 0.6
NEIGHBOURS = 32
_ROWS = 1024


def cluster(texts: Sequence[str], embeddings: Vectors | None) -> list[list[int]]:
    """Of distinct texts. Each cluster leads with its most typical member."""
    vectors, threshold = word_vectors(texts), WORDS_THRESHOLD
    if embeddings is not None:
        vectors = np.hstack([vectors * WORD_WEIGHT**0.5, embeddings * (1 - WORD_WEIGHT) ** 0.5])
        threshold = THRESHOLD
    stance_of = cache(lambda index: stance(texts[index]))
    leader = list(range(len(texts)))
    members = {index: [index] for index in leader}
    sums = vectors.copy()
    barred: set[tuple[int, int]] = set()
    # The closest pairs go first. Two groups join if they are alike on average and no two members are opposed.
    for left, right in _close_pairs(vectors, threshold):
        a, b = sorted((leader[left], leader[right]))
        if a == b or (a, b) in barred or sums[a] @ sums[b] < threshold * len(members[a]) * len(members[b]):
            continue
        if any(opposed(stance_of(x), stance_of(y)) for x, y in product(members[a], members[b])):
            barred.add((a, b))
            continue
        for index in members[b]:
            leader[index] = a
        members[a] += members.pop(b)
        sums[a] += sums[b]
    return [
        sorted(group, key=lambda index: (-round(float(vectors[index] @ sums[a]), 4), len(texts[index])))
        for a, group in members.items()
    ]


def _close_pairs(vectors: Vectors, threshold: float) -> Iterator[tuple[int, int]]:
    pairs = []
    for first in range(0, len(vectors), _ROWS):
        block = vectors[first : first + _ROWS] @ vectors[first:].T
        for offset, row in enumerate(block):
            later, left = row[offset + 1 :], first + offset
            close = np.flatnonzero(later >= threshold)
            for index in close[np.argsort(-later[close])[:NEIGHBOURS]].tolist():
                pairs.append((-round(float(later[index]), 4), left, left + 1 + index))
    return ((left, right) for _, left, right in sorted(pairs))
