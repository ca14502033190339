"""Grouping rules that mean the same.

Embeddings find the rules on one subject, and put "always cite" beside "never cite". So close pairs also get a
second opinion, which keeps opposites apart and draws paraphrases together.
"""

import re
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush
from itertools import product

import numpy as np

from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.model import Relation, Vectors
from holdlight_sidecar.sweeps.inventory.words import contains, gist, stems, word_vectors

Pair = tuple[int, int]
Relate = Callable[[Sequence[Pair]], Sequence[Relation]]
"""Gives the relation of each pair of indices into the rules."""

MARGIN = 0.3
"""The likeness that a match needs where the rules have nothing in common."""
CROWDING = 0.5
"""All rules of one task sound alike, so a rule's bar rises by this share of its likeness to the others."""
USUAL_LIKENESS = 0.3
"""The likeness of different rules of one task, assumed where there are too few to measure it."""
WORD_WEIGHT = 0.2
"""The share of likeness that comes from shared words, beside the embeddings."""
CONDITION_PENALTY = 0.1
"""The likeness that a pair loses if only one of them has a condition."""
ENTAILMENT_BONUS = 0.2
"""The likeness that a pair gains if one of them entails the other."""
RELATED_NEIGHBOURS = 8
"""How many of each rule's closest neighbours get the second opinion at the start."""
_NEIGHBOURS, _BLOCK_ROWS, _CROWD_SAMPLE = 32, 1024, 512
_CONDITION = re.compile(r"\b(?:if|when|whenever|unless)\b")


def match_by_words(texts: Sequence[str]) -> list[list[int]]:
    """Groups rules without a model. Any other word might be an opposite, so one must contain the other."""

    def relate(pairs: Sequence[Pair]) -> list[Relation]:
        nested = (contains(texts[a], texts[b]) or contains(texts[b], texts[a]) for a, b in pairs)
        return [Relation(contradiction=not each, entailment=each) for each in nested]

    return _cluster(texts, _word_vectors(texts), relate)


def match_by_meaning(texts: Sequence[str], embeddings: Vectors, relate: Relate) -> list[list[int]]:
    """Groups distinct rules, by index. Each group leads with the member that best stands for it."""
    weighted = [_word_vectors(texts) * WORD_WEIGHT**0.5, embeddings * (1 - WORD_WEIGHT) ** 0.5]
    flagged = [bool(find_flags(text)) for text in texts]

    def relate_with_flags(pairs: Sequence[Pair]) -> list[Relation]:
        """A flag marks its whole group, so sharing a subject with a flagged rule is not enough to join it."""
        return [
            each._replace(contradiction=1) if flagged[a] != flagged[b] and each.entailment < 0.5 else each
            for (a, b), each in zip(pairs, relate(pairs), strict=True)
        ]

    return _cluster(texts, np.hstack(weighted), relate_with_flags)


def _cluster(texts: Sequence[str], vectors: Vectors, relate: Relate) -> list[list[int]]:
    """Average linkage: the closest groups join first, unless two of their members contradict each other."""
    if not texts:
        return []
    vectors, bars = _with_conditions(texts, vectors), _bars(vectors)
    neighbours = _neighbours(vectors, bars)
    closest = sorted({pair for each in neighbours for pair in each[:RELATED_NEIGHBOURS]})
    relations = dict(zip(closest, relate(closest), strict=True))
    leader = list(range(len(texts)))
    members = {index: [index] for index in leader}
    sums = vectors.copy()

    def shortfall(a: int, b: int) -> float:
        """How far two groups' average likeness is below their bar. They may join at zero or less."""
        size_a, size_b = len(members[a]), len(members[b])
        across = (relations.get((min(pair), max(pair))) for pair in product(members[a], members[b]))
        known = [each for each in across if each]
        if any(each.contradiction > 0.5 for each in known):
            return np.inf
        total = sums[a] @ sums[b] + ENTAILMENT_BONUS * sum(each.entailment for each in known)
        return round(float((bars[a] / size_a + bars[b] / size_b) / 2 - total / size_a / size_b), 4)

    queue = [(shortfall(*pair), pair) for pair in {pair for each in neighbours for pair in each}]
    heapify(queue)
    refused = set()
    while queue and queue[0][0] <= 0:
        queued, pair = heappop(queue)
        a, b = sorted(leader[index] for index in pair)
        state = (a, b, len(members[a]), len(members[b]))
        if a == b or state in refused:
            continue
        current = shortfall(a, b)
        if current > 0:
            refused.add(state)
        elif current > queued:  # The groups have grown since the pair was queued.
            heappush(queue, (current, pair))
        elif pair not in relations:
            # A rule with many paraphrases has no opposite among its closest, so each join is checked too.
            [relations[pair]] = relate([pair])
            heappush(queue, (current, pair))
        else:
            for index in members[b]:
                leader[index] = a
            members[a] += members.pop(b)
            sums[a] += sums[b]
            bars[a] += bars[b]

    def rank(index: int) -> tuple[bool, float]:
        """Whole sentences come first, and among them the most typical and the shortest."""
        typical = float(vectors[index] @ sums[leader[index]]) / len(members[leader[index]])
        return texts[index].endswith(":"), round(len(texts[index]) / 2000 - typical, 4)

    return [sorted(group, key=rank) for group in members.values()]


def _word_vectors(texts: Sequence[str]) -> Vectors:
    return word_vectors([set(stems(gist(text))) for text in texts])


def _with_conditions(texts: Sequence[str], vectors: Vectors) -> Vectors:
    """Adds a column whose product is half the penalty, plus for a like pair and minus for an unlike one."""
    signs = np.array([[1 if _CONDITION.search(gist(text)) else -1] for text in texts], np.float32)
    return np.hstack([vectors, signs * (CONDITION_PENALTY / 2) ** 0.5])


def _bars(vectors: Vectors) -> Vectors:
    """The likeness that each rule asks of a match."""
    step = -(-len(vectors) // _CROWD_SAMPLE)
    likeness = vectors @ vectors[::step].T
    np.fill_diagonal(likeness[::step], 0)
    # A handful of rules says little about the usual likeness, so eight typical ones are assumed as well.
    likeness = np.pad(likeness, [(0, 0), (0, 8)], constant_values=USUAL_LIKENESS)
    bars: Vectors = MARGIN + CONDITION_PENALTY / 2 + CROWDING * np.quantile(likeness, 0.9, axis=1)
    return bars.astype(np.float32)


def _neighbours(vectors: Vectors, bars: Vectors) -> list[list[Pair]]:
    """For each rule, its pairs that could reach their bar, the closest first."""
    found = []
    for first in range(0, len(vectors), _BLOCK_ROWS):
        for index, likeness in enumerate(vectors[first : first + _BLOCK_ROWS] @ vectors.T, first):
            excess = (likeness - (bars[index] + bars) / 2).round(4)
            excess[index] = -np.inf
            close = np.flatnonzero(excess >= -ENTAILMENT_BONUS)
            close = close[np.argsort(-excess[close], kind="stable")[:_NEIGHBOURS]]
            found.append([(min(index, other), max(index, other)) for other in close.tolist()])
    return found
