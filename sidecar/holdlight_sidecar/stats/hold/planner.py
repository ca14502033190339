"""Which cases to read under a budget: a rotating part, and more when that part looks bad."""

import numpy as np

from holdlight_sidecar.stats.hold.layout import Layout
from holdlight_sidecar.stats.hold.values import Indices, Mask

LEAST = 1 / 2  # of a read's allowance is spent even while saving
RESERVE = 4  # full reads saved before the whole allowance is spent
OVERDRAFT = 2  # full reads that a suspicion may borrow from later reads


class Planner:
    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        cases = layout.design.cases
        self._turn = np.random.default_rng(layout.design.seed).permutation(cases)  # lowest goes next
        self._saved = 0.0  # in full reads; the baseline is read in full, so this starts as a debt

    def routine(self) -> float:
        """The share of the set that a read takes when nothing is amiss."""
        eagerness = min(max(LEAST + (1 - LEAST) * (self._saved + 1) / RESERVE, LEAST), 1)
        return self._layout.design.budget * eagerness

    def most(self) -> float:
        return self._layout.design.budget + self._saved + OVERDRAFT

    def top_up(self, asked: Mask, share: float) -> Indices:
        """The cases that have waited longest, enough to bring the read up to this share of the set."""
        kept = self._layout.kept
        waiting = np.flatnonzero(kept & ~asked)
        live = np.count_nonzero(kept)
        wanted = max(int(share * live), 1) - (live - len(waiting))
        if wanted >= len(waiting):
            return waiting
        if wanted <= 0:
            return waiting[:0]
        return np.sort(waiting[np.argpartition(self._turn[waiting], wanted)[:wanted]])

    def record(self, asked: Mask) -> None:
        kept = self._layout.kept
        self._saved += self._layout.design.budget - np.count_nonzero(asked & kept) / max(kept.sum(), 1)
        # The cases just read go to the back of the queue, in the order they had.
        self._turn[asked] += self._turn.max() + 1 - self._turn[asked].min(initial=self._turn.max())
