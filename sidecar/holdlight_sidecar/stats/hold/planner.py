"""Which cases to read under a budget of tokens: a rotating part, and more when that part looks bad.

A case that has never been solved cannot fall, and is usually among the longest. Such cases are read in
groups: one member, drawn at random, is sampled and counts for them all.
"""

from dataclasses import replace
from math import ceil, inf, sqrt

import numpy as np

from holdlight_sidecar.stats.hold.history import Layout
from holdlight_sidecar.stats.hold.values import Indices, Mask, Read

OVERDRAFT = 8  # later reads whose allowance may be borrowed
SPEND_WITHIN, BORROW_WITHIN = 1.25, 0.75  # standard errors short of a hold
FIRST_BLOCK = 64  # cases, which show the loss of half the range
LARGEST_GROUP = 16
FADE = 0.9  # the rate at which never-solved cases get solved is averaged over about ten reads


class Planner:
    """The queue of a set's cases, and the account of what the run's reads have spent."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        cases = layout.design.cases
        self._rng = np.random.default_rng(layout.design.seed)
        self._queue: Indices = np.argsort(self._rng.permutation(cases))  # the first goes next
        self._saved = 0.0  # in full reads; the baseline is read in full, so this starts as a debt
        self.tokens = layout.included.astype(float)  # what each case took when it was last sampled
        self._tried, self._solved = np.zeros(cases, bool), np.zeros(cases, bool)
        self._kinds: list[Indices] = []  # the never-solved cases: the short ones, and the long ones
        self._retries = np.zeros((2, 2))  # for each kind, fading sums of its tries and their squared scores
        self._sampled_for = np.arange(cases)  # the case that the next read samples in each one's place

    def routine(self) -> float:
        """The share of a full read's tokens that a read takes when nothing is amiss."""
        # All of the allowance with a full read saved, half of it with one owed, never under a quarter.
        eagerness = min(max((3 + self._saved) / 4, 1 / 4), 1)
        return self._layout.design.budget * eagerness

    def second_look(self, sampled: Mask, shortfall: float, looks: int) -> float:
        """Near a hold, twice what has been read if that can be afforded. Most false alarms end there."""
        if shortfall > SPEND_WITHIN:
            return 0.0
        later = max((self._layout.design.planned_reads or inf) - looks - 1, 0)
        # Later reads repay a debt with part of their allowance, so the end of a plan allows less of one.
        allowances = 1 + min(OVERDRAFT, later / 4) if shortfall < BORROW_WITHIN else 1
        return min(2 * self._share(sampled), self._saved + allowances * self._layout.design.budget)

    def top_up(self, sampled: Mask, share: float) -> Indices:
        """The cases that have waited longest, enough to bring the read up to this share of the tokens."""
        wanted = self._layout.included & ~sampled & (self._sampled_for == np.arange(len(sampled)))
        if share >= 1:
            return np.flatnonzero(wanted)
        waiting = self._queue[wanted[self._queue]]
        room = (share - self._share(sampled)) * self.tokens.sum() + 1e-6
        count = int(np.searchsorted(np.cumsum(self.tokens[waiting]), room))
        return np.sort(waiting[: count if sampled.any() else max(count, 1)])

    def weighted(self, read: Read) -> Read:
        """The read with the cases in whose place it has sampled another."""
        covered = self._covered(read.asked)
        if not covered.any():
            return read
        weights = read.asked + np.bincount(self._sampled_for[covered], minlength=len(covered))
        return replace(read, asked=read.asked | covered, weights=weights)

    def groups(self, sampled: Mask) -> list[list[int]]:
        found: dict[int, list[int]] = {}
        for case in np.flatnonzero(self._covered(sampled)).tolist():
            first = int(self._sampled_for[case])
            found.setdefault(first, [first]).append(case)
        return list(found.values())

    def early_blocks(self, planned: Indices, look: int) -> list[Indices]:
        """Random parts of a read, each twice the last and containing it, up to a third of the whole.

        The cases that finish first are the short ones, and would mislead.
        """
        order = np.random.default_rng([self._layout.design.seed, look]).permutation(planned)
        doublings = (len(planned) // (3 * FIRST_BLOCK)).bit_length()
        return [order[: FIRST_BLOCK << each] for each in range(doublings)]

    def record(self, read: Read, noise: float) -> None:
        """Account for a read and prepare the next. `noise` is the variance of one score."""
        layout = self._layout
        sampled = read.sampled & layout.included
        if read.tokens is not None:
            self.tokens[sampled] = np.maximum(read.tokens[sampled], 1)
        if layout.design.budget >= 1:
            return
        self._saved += layout.design.budget - self._share(sampled)
        # The cases just read go to the back of the queue, in the order they had.
        self._queue = self._queue[np.argsort(read.asked[self._queue], kind="stable")]

        shares = layout.shares(Read(sampled, read.scores))
        for kind, cases in enumerate(self._kinds):
            again = shares[cases][~np.isnan(shares[cases])]
            self._retries[kind] = FADE * self._retries[kind] + [len(again), again @ again]
        self._tried |= ~np.isnan(shares)
        self._solved |= shares > 0
        self._draw_groups(noise)

    def _draw_groups(self, noise: float) -> None:
        """Neyman's allocation: a kind of case is sampled in proportion to its spread over its cost's root."""
        tokens, budget = self.tokens, self._layout.design.budget
        never = self._tried & ~self._solved
        is_long = tokens > tokens.sum() / max(np.count_nonzero(self._layout.included), 1)
        self._kinds = [self._queue[(never & each)[self._queue]] for each in (~is_long, is_long)]
        self._sampled_for = np.arange(len(tokens))
        if not self._solved.any():
            return
        variance = noise * np.count_nonzero(self._tried) / np.count_nonzero(self._solved)
        # A budget that covers all the other cases leaves the rest for these.
        spare = budget - self._share(~never)
        largest = min(ceil(self._share(never) / spare), LARGEST_GROUP) if spare > 0 else LARGEST_GROUP
        for cases, (tries, squares) in zip(self._kinds, self._retries, strict=True):
            own_variance = (squares + 1) / (tries + 1)  # as if one more had been solved, since few ever are
            dearer = tokens[cases].mean() / tokens[self._solved].mean() if len(cases) else 0
            if (size := min(int(sqrt(variance / own_variance * dearer)), largest)) > 1:
                groups = cases[: len(cases) // size * size].reshape(-1, size)
                self._sampled_for[groups] = self._rng.permuted(groups, axis=1)[:, :1]

    def _covered(self, sampled: Mask) -> Mask:
        covered: Mask = sampled[self._sampled_for] & ~sampled
        return covered

    def _share(self, sampled: Mask) -> float:
        return float(self.tokens @ sampled / max(self.tokens.sum(), 1))
