"""The run's curve: its best sustained level, when a fall began, and which reads are good and kept."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from functools import lru_cache
from math import log, sqrt

import numpy as np

from holdlight_sidecar.stats.hold.history import COUNT, SUM, TINY, WHOLE, History, Window
from holdlight_sidecar.stats.hold.values import ERROR, Floats, Indices

SUSTAINED = 16  # reads past which a longer window gains little, since the same cases recur
TREND = 12  # reads through which a climb is followed to its top
LUCK = 4.0  # standard errors that none of a long run's reads is likely to stray by
STEEP = 6.0  # standard errors of climb, past which the highest read is more than the luckiest
RISEN = 2.5  # the same for the latest read, which is not the pick of many
PLAUSIBLE = -log(ERROR)  # a fit this many nats behind the best is 20 times less likely
MOST_KEPT = 6


def recent_windows(history: History, first: int) -> list[Window]:
    """The last 1, 2, 4, ... reads, from `first` on, as near as the kept positions allow."""
    reads, positions = history.reads, history.positions
    lengths = [1 << power for power in range(max(reads - first, 1).bit_length())]
    starts = {positions[bisect_left(positions, reads - length)] for length in lengths}
    return [(start, reads) for start in sorted(starts, reverse=True)]


def best_window(history: History, start: int, end: int, group: int) -> Window:
    """The window between two positions whose level has the highest lower bound.

    A short or old window is one of many like it and pays for that, so a lucky read is passed over
    and a real peak is not.
    """
    positions = history.positions[: bisect_right(history.positions, end)]
    if positions[-1] <= start:
        return start, start + 1
    first, last, penalty = _candidates(positions, start)
    totals = history.groups[:, group]
    count, total = totals.take(last, 1) - totals.take(first, 1)
    # Part of a rotation shares too few cases with the next read to be compared with it.
    count = np.where(count >= min(count.max(), totals[COUNT, 1] / 2), count, 0) + TINY
    bounds = np.where(count > TINY, total / count - penalty * np.sqrt(history.noise / count), -np.inf)
    best = bounds.argmax()
    return positions[first[best]], positions[last[best]]


@lru_cache(maxsize=512)
def _candidates(positions: tuple[int, ...], start: int) -> tuple[Indices, Indices, Floats]:
    """Windows of 1, 2, 4, ... reads that overlap by half or end with the last, and all reads together."""
    kept = np.array(positions)
    begin = kept[:, None]
    length, latest = kept - begin, kept == kept[-1]
    aligned = (length & (length - 1) == 0) & (latest | (begin % np.maximum(length // 2, 1) == 0))
    first, last = np.nonzero((length > 0) & (begin >= start) & (aligned | (latest & (begin == start))))
    return first, last, LUCK + np.sqrt(2 * np.log((kept[-1] - kept[first]) / (kept[last] - kept[first])))


def trend_end(history: History, start: int) -> Floats | None:
    """Totals whose means are where a straight line through each case's latest reads ends."""
    reads = history.reads
    half = min(reads - start, TREND) // 2
    if not half:
        return None
    early, late = (history.window((end - half, end)) for end in (reads - half, reads))
    climb = late[SUM] - early[SUM] * late[COUNT] / np.maximum(early[COUNT], 1)
    late[SUM] += (early[COUNT] > 0) * climb * (half - 1) / (2 * half)
    return late


def peak(history: History, start: int) -> Window | None:
    """The highest read, if a steep climb led to it. The reference may be a longer window, and lower."""
    edges, count, level = history.blocks(start, history.reads, WHOLE)
    top = int(level.argmax())
    climb = slice(max(top - TREND // 2, 0), top)
    if not top:
        return None
    error = sqrt(history.noise * (1 / count[top] + 1 / count[climb].sum()))
    stands_out = level[top] - level[climb].mean() > (RISEN if top == len(level) - 1 else STEEP) * error
    return (int(edges[top]), int(edges[top + 1])) if stands_out else None


def onset(history: History, first: int, group: int, noise: float) -> tuple[int, int]:
    """The likeliest and the earliest plausible position of the first fallen read after `first`.

    Two shapes are fitted from every position: a sudden drop and a steady slide. A slide begins long
    before it shows, so a sudden drop alone would name a checkpoint that has already fallen.
    """
    edges, count, level = history.blocks(first, history.reads, group)
    if len(count) < 2:
        return history.reads - 1, history.reads - 1
    elapsed = np.maximum((edges[:-1] + edges[1:] + 1) / 2 - edges[1:-1, None], 0)  # [onset, block]
    shapes = np.array([elapsed > 0, elapsed])
    shapes -= (shapes @ count / max(count.sum(), 1))[..., None]
    descent = np.maximum(-(shapes @ (count * level)), 0)
    sudden, slide = descent**2 / np.maximum(shapes**2 @ count, TINY) / (2 * noise)
    best = max(sudden.max(), slide.max())
    likeliest = np.argmax(sudden if sudden.max() >= best - PLAUSIBLE else slide)
    earliest = np.argmax(np.maximum(sudden, slide) >= best - PLAUSIBLE)
    if level[likeliest] == level.max():  # no slide was under way at the highest read of all
        earliest = likeliest
    return int(edges[1 + likeliest]), int(edges[1 + earliest])


def good_reads(history: History, reference: Window, end: int, group: int) -> list[Window]:
    """Stretches of reads before `end`, best first.

    Those at the reference's level come first, then those that luck may have put under it,
    then the climb to it. Within each kind the latest comes first.
    """
    edges, count, level = history.blocks(0, end, group)
    error, tolerance = np.sqrt(history.noise / np.maximum(count, 1)), history.layout.design.tolerance
    near, far = np.maximum(error, tolerance / 2), np.maximum(LUCK * error, tolerance / 2)
    best = history.level(reference, group)
    climbing = (edges[1:] <= reference[1]) & (level + far >= np.maximum.accumulate(level))
    kinds = np.where(level + near >= best, 0, np.where(level + far >= best, 1, np.where(climbing, 2, 3)))
    bounds = edges.tolist()
    ranked = sorted((kind, -block) for block, kind in enumerate(kinds.tolist()) if kind < 3 and count[block])
    return [(bounds[-block], bounds[1 - block]) for _, block in ranked]


def spread_by_age(needed: Sequence[int], others: Sequence[int], reads: int) -> list[int]:
    """The `needed` positions, then as many `others` as fit, spread evenly over the log of their age."""
    needed = list(dict.fromkeys(needed))
    kept = sorted({*needed, *others})
    while len(kept) > MOST_KEPT:
        ages = [log(reads + 1), *(log(reads - position) for position in kept), 0.0]
        gaps = {p: ages[k] - ages[k + 2] for k, p in enumerate(kept) if p not in needed}
        kept.remove(min(gaps, key=gaps.__getitem__))
    return needed + [position for position in reversed(kept) if position not in needed]
