"""Grouping rules that mean the same."""

from collections.abc import Sequence
from heapq import heappop, heappush
from itertools import product

import numpy as np

from holdlight_sidecar.sweeps.inventory.encoder import Vectors
from holdlight_sidecar.sweeps.inventory.opposites import SIDE
from holdlight_sidecar.sweeps.inventory.stance import Stance, opposed, stance
from holdlight_sidecar.sweeps.inventory.words import gist, stems, word_vectors

WORD_WEIGHT = 0.2
CONDITION_WEIGHT = 0.1
"""What it costs a pair that only one of them has a condition."""
MARGIN, WORDS_MARGIN = 0.28, 0.22
CROWDING = 0.5
"""All rules of one task sound alike, so the bar rises by this share of a rule's likeness to the crowd."""
_CROWD, _CROWD_QUANTILE, _STRANGERS, _STRANGER_LIKENESS = 512, 0.9, 8, 0.1
_NEIGHBOURS, _ROWS = 32, 1024


def cluster(texts: Sequence[str], embeddings: Vectors | None) -> list[list[int]]:
    """Of distinct texts. Each cluster leads with the member that best stands for it."""
    if not texts:
        return []
    stances = list(map(stance, texts))
    vectors, bars = _space(texts, stances, embeddings)
    leader = list(range(len(texts)))
    members = {index: [index] for index in leader}
    sums = vectors.copy()
    queue, weighed = _close_pairs(vectors, bars), set()
    # Average linkage: the closest groups join first, unless two of their members are opposed.
    while queue:
        shortfall, left, right = heappop(queue)
        a, b = sorted((leader[left], leader[right]))
        size_a, size_b = len(members[a]), len(members[b])
        if a == b or (a, b, size_a, size_b) in weighed:
            continue
        current = round(
            float((bars[a] / size_a + bars[b] / size_b) / 2 - sums[a] @ sums[b] / size_a / size_b), 4
        )
        if shortfall < current <= 0:  # The groups have grown since the pair was queued.
            heappush(queue, (current, left, right))
            continue
        if current > 0 or any(opposed(stances[x], stances[y]) for x, y in product(members[a], members[b])):
            weighed.add((a, b, size_a, size_b))
            continue
        for index in members[b]:
            leader[index] = a
        members[a] += members.pop(b)
        sums[a] += sums[b]
        bars[a] += bars[b]

    def unfitness(index: int) -> tuple[bool, float]:
        typical = float(vectors[index] @ sums[leader[index]]) / len(members[leader[index]])
        return texts[index].endswith(":"), round(len(texts[index]) / 2000 - typical, 4)

    return [sorted(group, key=unfitness) for group in members.values()]


def _space(
    texts: Sequence[str], stances: Sequence[Stance], embeddings: Vectors | None
) -> tuple[Vectors, Vectors]:
    """Vectors whose products are likeness, and the likeness that each asks of a match."""
    vectors, margin = word_vectors(list(map(_words, texts, stances))), WORDS_MARGIN
    if embeddings is not None:
        vectors = np.hstack([vectors * WORD_WEIGHT**0.5, embeddings * (1 - WORD_WEIGHT) ** 0.5])
        margin = MARGIN
    step = -(-len(texts) // _CROWD)
    crowd = vectors @ vectors[::step].T
    np.fill_diagonal(crowd[::step], 0)
    # A handful of rules is no crowd, so typical strangers fill it out.
    crowd = np.pad(crowd, [(0, 0), (0, _STRANGERS)], constant_values=_STRANGER_LIKENESS)
    bars = margin + CONDITION_WEIGHT / 2 + CROWDING * np.quantile(crowd, _CROWD_QUANTILE, axis=1)
    forms = np.array([[-1 if each.condition is None else 1] for each in stances], np.float32)
    return np.hstack([vectors, forms * (CONDITION_WEIGHT / 2) ** 0.5]), bars.astype(np.float32)


def _words(text: str, stance: Stance) -> set[str]:
    """Here "short", "concise" and "not verbose" are one word."""
    return set(stems(gist(text))).difference(SIDE).union(map(str, stance.sides.items()))


def _close_pairs(vectors: Vectors, bars: Vectors) -> list[tuple[float, int, int]]:
    pairs = []
    for first in range(0, len(vectors), _ROWS):
        for left, row in enumerate(vectors[first : first + _ROWS] @ vectors[first:].T, first):
            excess = row[left - first + 1 :] - (bars[left] + bars[left + 1 :]) / 2
            close = np.flatnonzero(excess >= 0)
            close = close[np.argsort(-excess[close], kind="stable")[:_NEIGHBOURS]]
            for amount, offset in zip(excess[close].round(4).tolist(), close.tolist(), strict=True):
                pairs.append((-amount, left, left + 1 + offset))
    return sorted(pairs)
