"""Which cases to read under a budget: a rotating part, and more when that part looks bad."""

from math import inf

import numpy as np

from holdlight_sidecar.stats.hold.history import Layout
from holdlight_sidecar.stats.hold.values import Indices, Mask

OVERDRAFT = 8  # later reads whose allowance may be borrowed
SPEND_WITHIN, BORROW_WITHIN = 1.25, 0.75  # standard errors short of a hold
FIRST_BLOCK = 64  # cases, which show the loss of half the range


class Planner:
    """The queue of a set's cases, and the account of what the run's reads have spent."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        cases = layout.design.cases
        self._turn = np.random.default_rng(layout.design.seed).permutation(cases)  # lowest goes next
        self._saved = 0.0  # in full reads; the baseline is read in full, so this starts as a debt

    def routine(self) -> float:
        """The share of the set that a read takes when nothing is amiss."""
        # All of the allowance with a full read saved, half of it with one owed, never under a quarter.
        eagerness = min(max((3 + self._saved) / 4, 1 / 4), 1)
        return self._layout.design.budget * eagerness

    def second_look(self, asked: Mask, shortfall: float, looks: int) -> float:
        """Near a hold, twice what has been read if that can be afforded. Most false alarms end there."""
        if shortfall > SPEND_WITHIN:
            return 0.0
        later = max((self._layout.design.planned_reads or inf) - looks - 1, 0)
        # Later reads repay a debt with part of their allowance, so the end of a plan allows less of one.
        allowances = 1 + min(OVERDRAFT, later / 4) if shortfall < BORROW_WITHIN else 1
        return min(2 * self._share(asked), self._saved + allowances * self._layout.design.budget)

    def top_up(self, asked: Mask, share: float) -> Indices:
        """The cases that have waited longest, enough to bring the read up to this share of the set."""
        included = self._layout.included
        waiting = np.flatnonzero(included & ~asked)
        live = np.count_nonzero(included)
        wanted = max(int(share * live), 1) - (live - len(waiting))
        if wanted >= len(waiting):
            return waiting
        if wanted <= 0:
            return waiting[:0]
        return np.sort(waiting[np.argpartition(self._turn[waiting], wanted)[:wanted]])

    def first_block(self, planned: Indices, look: int) -> Indices:
        """A random part of a read. The cases that finish first are the short ones, and would mislead."""
        if len(planned) < 3 * FIRST_BLOCK:
            return planned[:0]
        rng = np.random.default_rng([self._layout.design.seed, look])
        return np.sort(rng.choice(planned, FIRST_BLOCK, replace=False))

    def record(self, asked: Mask) -> None:
        self._saved += self._layout.design.budget - self._share(asked)
        # The cases just read go to the back of the queue, in the order they had.
        self._turn[asked] += self._turn.max() + 1 - self._turn[asked].min(initial=self._turn.max())

    def _share(self, asked: Mask) -> float:
        included = self._layout.included
        return int(np.count_nonzero(asked & included)) / max(int(np.count_nonzero(included)), 1)
