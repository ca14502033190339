"""Which windows of reads are compared, and each comparison's share of the error.

Everything here depends on the number of reads alone, never on scores, and shares add up to at most 1.
So the sizes and weights below decide how soon a fall is noticed, and have no bearing on false holds.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from holdlight_sidecar.stats.hold.history import stride
from holdlight_sidecar.stats.hold.values import ERROR, Floats, Indices

HALF_SPENT = 50  # half of the error is spread evenly over this many looks, and half over all the rest
SUSTAINED = 16  # reads past which a longer window gains little, since the same cases recur
ADJACENT = 2 / 3  # the share for windows that end where the recent reads begin
SLICES = 1 / 5  # the share for all slices together


def spend(look: int) -> float:
    """The error that a run's look number `look` may spend. Over looks 1, 2, 3, ... it sums to ERROR."""
    return ERROR / 2 * (1 / HALF_SPENT if look <= HALF_SPENT else HALF_SPENT / (look * (look - 1)))


def group_shares(groups: int) -> Floats:
    """For the whole set, then for each slice."""
    return np.array([1 - SLICES, *[SLICES / (groups - 1)] * (groups - 1)] if groups > 1 else [1.0])


@dataclass(frozen=True)
class Family:
    """Comparisons of an earlier window (first, last) with the reads from `recent` on.

    All three are indices into the kept positions.
    """

    first: Indices
    last: Indices
    recent: Indices
    share: Floats


def recent_starts(positions: tuple[int, ...], most: float) -> list[int]:
    """Where the last 1, 2, 4, ... reads begin, up to `most` of them, as indices into the positions."""
    lengths = [1 << power for power in range(max(int(most), 1).bit_length())]
    return sorted({_back(positions, length) for length in lengths}, reverse=True)


@lru_cache(maxsize=512)
def references(positions: tuple[int, ...], start: int) -> tuple[Indices, Indices, Floats]:
    """Windows that may be the reference, as indices, and each one's age as a multiple of its length."""
    kept, reads = np.array(positions), positions[-1]
    first, last = _aligned(kept, start)
    latest = np.maximum(recent_starts(positions, 2 * (reads - start)), bisect_left(positions, start))
    first, last = np.append(latest, first), np.append([len(kept) - 1] * len(latest), last)
    return first, last, (reads - kept[first]) / (kept[last] - kept[first])


@lru_cache(maxsize=512)
def family(positions: tuple[int, ...], start: int, fresh: int) -> Family:
    """Earlier windows begin at `start` or later, and recent ones at `fresh` or later."""
    kept, reads = np.array(positions), positions[-1]
    first, last = _aligned(kept, start)
    weights = _weight(kept[last] - kept[first])
    recents = recent_starts(positions, min((reads - start) * 2 / 3, reads - fresh))
    rows = []
    for recent in recents:
        split, before = positions[recent], last <= recent
        shares = (1 - ADJACENT) * weights[before] / _aligned_weight(start, split)
        rows.append(np.array([first[before], last[before], np.full(len(shares), recent), shares]))
        lengths = np.array([SUSTAINED // 4, max(SUSTAINED, reads - split)])
        begins = [_back(positions, reads - max(split - length, start)) for length in lengths.tolist()]
        shares = ADJACENT * _weight(lengths) / _weight(lengths).sum()
        rows.append(np.array([begins, [recent] * 2, [recent] * 2, shares]))
    table = np.concatenate(rows, axis=1)
    table = table[:, table[0] < table[1]]
    first, last, recent = table[:3].astype(np.intp)
    return Family(first, last, recent, table[3] / len(recents))


def _back(positions: tuple[int, ...], reads: int) -> int:
    """The index of the position this many reads ago, or of the next one that is kept in every run."""
    position = positions[-1] - reads
    return min(bisect_left(positions, position + -position % stride(reads)), len(positions) - 2)


def _weight(lengths: Indices) -> Indices:
    return np.where(lengths < SUSTAINED, lengths**2, SUSTAINED**2)


def _aligned(kept: Indices, start: int) -> tuple[Indices, Indices]:
    """Windows of 1, 2, 4, ... reads, each overlapping the next of its length by half."""
    begin = kept[:, None]
    length = kept - begin
    doubling = (length > 0) & (length & (length - 1) == 0)
    first, last = np.nonzero(doubling & (begin >= start) & (begin % np.maximum(length // 2, 1) == 0))
    return first, last


@lru_cache(maxsize=4096)
def _aligned_weight(start: int, end: int) -> int:
    """Of all such windows, kept or not: which are kept depends on the scores."""
    lengths = 1 << np.arange(end.bit_length())
    steps = np.maximum(lengths // 2, 1)
    counts = (end - lengths) // steps - (start - 1) // steps
    return max(int(_weight(lengths) @ np.maximum(counts, 0)), 1)
