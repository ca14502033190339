"""Which windows of reads are compared at each look, and how large a drop each must show to hold.

The windows and their weights decide which falls are noticed soonest. The boundary is computed from them,
so any others would keep the false-hold rate too.
"""

from dataclasses import dataclass
from functools import cache, lru_cache
from math import log2, sqrt

import numpy as np
from scipy.special import ndtr, ndtri

from holdlight_sidecar.stats.hold.curve import LUCK, SUSTAINED, TREND
from holdlight_sidecar.stats.hold.history import COUNT, DENSE, SUM, TINY, WHOLE, History, is_kept
from holdlight_sidecar.stats.hold.values import Floats, Indices

HALF_SPENT = 16  # a run of unknown length has spent half of its allowance after this many looks
RESERVE = 1 / 10  # the part that a planned run keeps for looks beyond its plan
SLICES = 1 / 5  # the part for all slices together
RISE = 1.0  # a comparison that rose by this many standard errors costs nothing
DRAWS = 2000  # for the overlap between comparisons, which they give to about 3%


def unspent(looks: int, planned_reads: int | None) -> float:
    """The part of the allowance that is left after this many looks. The baseline is not a look."""
    planned = max((planned_reads or 1) - 1, 0)
    if looks < planned:
        return 1 - (1 - RESERVE) * looks / planned
    return (RESERVE if planned else 1) * (planned + HALF_SPENT) / (looks + HALF_SPENT)


@dataclass(frozen=True)
class Comparisons:
    """One look's comparisons, each of an earlier window (first, last) with the reads from `recent` on."""

    first: Indices
    last: Indices
    recent: Indices
    weight: Floats  # their sum is 1
    cost: Floats  # roughly each one's part in the look's false holds; their sum is 1


@lru_cache(maxsize=1024)
def comparisons(reads: int, start: int = 0, climbing: bool = False) -> Comparisons:
    """The comparisons of a run with this many reads, of which those from `start` on count."""
    doubling = 1 << np.arange(max(reads, DENSE).bit_length())
    recent, earlier = (each.ravel() for each in np.meshgrid(np.union1d(doubling, 3 * doubling), doubling))
    adjacent = np.array([recent + earlier, recent, recent])[:, earlier <= np.maximum(2 * recent, DENSE)]
    # A slide shows best across a gap.
    gaps = [(2 * age, age, recent) for recent in (2, 4, 8) for age in (4, 8, 16, 32) if age > recent]
    ends = reads - np.hstack([adjacent, np.transpose(gaps)])
    usable = np.array([start, *(p for p in range(start + 1, reads) if is_kept(p, reads))])
    ends = usable[np.searchsorted(usable, np.maximum(ends, start), side="right") - 1]
    first, last, split = np.unique(ends[:, ends[0] < ends[1]], axis=1)
    # Unless the run is still climbing, a late fall seldom starts from a top that lasted only a read or two.
    cost = np.minimum((last - first) / np.minimum(split - start, SUSTAINED), 1) ** (0 if climbing else 2)
    weight = cost * (reads - split)  # a long recent window is nearly the same test at the next look
    return Comparisons(first, last, split, weight / weight.sum(), cost / cost.sum())


@cache
def overlap(reads: int, climbing: bool, log2_total: int) -> float:
    """The chance that a flat run first crosses at this look, divided by the sum of its comparisons' tails.

    Comparisons share reads, so they tend to cross together, and the union bound counts one false hold many
    times. Each draw is a run of Gaussian noise, conditioned on one comparison crossing. It counts nothing if
    one of the last few looks had crossed already, and otherwise 1 over the number that cross now.
    """
    looks = {end: comparisons(end, 0, climbing) for end in range(max(reads - 8, 2), reads + 1)}
    first, last, recent, weight = (
        np.concatenate([getattr(look, name) for look in looks.values()])[:, None]
        for name in ("first", "last", "recent", "weight")
    )
    end = np.concatenate([[end] * len(look.first) for end, look in looks.items()])[:, None]
    edges = np.unique([first, last, recent, end])
    block = edges[:-1]
    contrasts = ((first <= block) & (block < last)) / (last - first)
    contrasts = (contrasts - ((recent <= block) & (block < end)) / (end - recent)) * np.sqrt(np.diff(edges))
    contrasts /= np.linalg.norm(contrasts, axis=1, keepdims=True)
    # A shorter run has fewer comparisons, which overlap less, so the earlier looks had smaller totals.
    totals = 2.0**log2_total * (end - 1) / (reads - 1)
    tails, now = np.minimum(totals * weight, 0.5).ravel(), end.ravel() == reads
    rng = np.random.default_rng(reads)
    chosen = rng.choice(np.flatnonzero(now), DRAWS, p=looks[reads].weight)
    noise, direction = rng.standard_normal((DRAWS, len(block))), contrasts[chosen]
    beyond = -ndtri((1 - rng.random(DRAWS)) * tails[chosen])
    noise += direction * (beyond - (noise * direction).sum(axis=1))[:, None]
    crossed = noise @ contrasts.T >= -ndtri(tails) - 1e-9
    return float(np.mean(~crossed[:, ~now].any(axis=1) / crossed[:, now].sum(axis=1)))


def boundary(reads: int, start: int, climbing: bool, spend: float) -> Floats:
    """The normal score that each comparison must reach, for the look to hold falsely with this chance."""
    length = reads - start
    if length > DENSE // 2:  # the overlap changes slowly, and is smaller in a shorter run
        length -= length % (1 << (length.bit_length() - 3))
    total = spend
    for _ in range(2):  # the overlap depends a little on the boundary
        total = spend / overlap(length, climbing, round(log2(total)))
    return -ndtri(np.minimum(total * comparisons(reads, start, climbing).weight, 0.5))


def group_shares(groups: int) -> Floats:
    """The part of the allowance for the whole set, then for each slice."""
    return np.array([1 - SLICES, *[SLICES / (groups - 1)] * (groups - 1)] if groups > 1 else [1.0])


def is_climbing(history: History, start: int) -> bool:
    """Whether the run has been rising clearly. The last two reads are left out: they are to be tested."""
    end = history.reads - 2
    half = min(end - start, TREND) // 2
    if half < 1:
        return False
    _, count, level = history.blocks(end - 2 * half, end, WHOLE)
    rise = level[half:].mean() - level[:half].mean()
    return bool(rise > LUCK * sqrt(4 * history.noise / count.sum()))


class Screen:
    """Every comparison of a look in every group, from group totals alone: rough, and cheap."""

    def __init__(self, history: History, start: int) -> None:
        self.climbing = is_climbing(history, start)
        self.comparisons = found = comparisons(history.reads, start, self.climbing)
        ends = np.searchsorted(history.positions, [found.first, found.last, found.recent])
        totals = history.groups.take(ends, axis=2)  # [COUNT | SUM, group, end, comparison]
        before, after = totals[:, :, 1] - totals[:, :, 0], history.groups[:, :, -1:] - totals[:, :, 2]
        per_before, per_after = 1 / np.maximum(before[COUNT], TINY), 1 / np.maximum(after[COUNT], TINY)
        self.drop: Floats = before[SUM] * per_before - after[SUM] * per_after
        self.error: Floats = np.sqrt(max(history.noise, 1e-9) * (per_before + per_after))

    def charge(self) -> Floats:
        """For each group, what the look costs as a multiple of what it was allowed: 1 on average if flat.

        A clear rise could not have been a false hold, so a climbing run saves its allowance for the top.
        """
        charged: Floats = (self.drop > -RISE * self.error) @ self.comparisons.cost / ndtr(RISE)
        return charged
