"""The run's curve: its best sustained level, when a fall began, and which reads are good."""

from bisect import bisect_left, bisect_right
from math import log

import numpy as np
from scipy.special import ndtri

from holdlight_sidecar.stats.hold.history import COUNT, SUM, TINY, History, Window
from holdlight_sidecar.stats.hold.values import ERROR, Floats, Indices
from holdlight_sidecar.stats.hold.windows import references

PLAUSIBLE = -log(ERROR)  # a fit this many nats behind the best is 20 times less likely


def best_window(history: History, start: int, end: int, group: int, error: float) -> Window:
    """The window between two positions whose level has the highest lower bound.

    A short or old window is one of many like it and pays for that, so a lucky read is passed over
    and a real peak is not.
    """
    positions = history.positions[: bisect_right(history.positions, end)]
    if positions[-1] <= start:
        return start, history.positions[len(positions)]
    first, last, age = references(positions, start)
    totals = history.groups[:, group]
    count, total = totals.take(last, 1) - totals.take(first, 1)
    # Part of a rotation shares too few cases with the next read to be compared with it.
    count = np.where(count >= min(count.max(), history.known[group] / 2), count, 0) + TINY
    penalty = np.sqrt(2 * np.log(age)) - ndtri(error)
    best = np.argmax(
        np.where(count > TINY, total / count - penalty * np.sqrt(history.noise / count), -np.inf)
    )
    return positions[first[best]], positions[last[best]]


def lag(history: History, reference: Window, group: int) -> float:
    """How far a steady climb through a window would end above its mean: twice as far as its later half."""
    first, last = reference
    middle = history.kept_before((first + last + 1) // 2)
    if middle >= last:
        return 0.0
    return 2 * max(history.level((middle, last), group)[0] - history.level(reference, group)[0], 0.0)


def onset(history: History, first: int, group: int, noise: float) -> tuple[int, int]:
    """The likeliest and the earliest plausible position of the first fallen read after `first`.

    Two shapes are fitted from every position: a sudden drop and a steady slide. A slide begins long
    before it shows, so a sudden drop alone would name a checkpoint that has already fallen.
    """
    edges, count, level = _blocks(history, first, history.reads, group)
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
    return int(edges[1 + likeliest]), int(edges[1 + earliest])


def good_reads(history: History, reference: Window, end: int, group: int, tolerance: float) -> list[Window]:
    """Stretches of reads before `end`: those at the reference's level, latest first, then the climb to it."""
    edges, count, level = _blocks(history, 0, end, group)
    slack = np.maximum(np.sqrt(history.noise / np.maximum(count, 1)), tolerance / 2)
    at_level = (count > 0) & (level + slack >= history.level(reference, group)[0])
    climbing = ~at_level & (edges[1:] <= reference[1]) & (level + slack >= np.maximum.accumulate(level))
    bounds = edges.tolist()
    blocks = [*np.flatnonzero(at_level)[::-1].tolist(), *np.flatnonzero(climbing)[::-1].tolist()]
    return [(bounds[block], bounds[block + 1]) for block in blocks]


def _blocks(history: History, first: int, last: int, group: int) -> tuple[Indices, Floats, Floats]:
    """The stretches between kept positions: their edges, numbers of scores and levels."""
    kept = slice(bisect_left(history.positions, first), bisect_right(history.positions, last))
    totals = history.groups[:, group, kept]
    blocks = totals[:, 1:] - totals[:, :-1]
    return np.array(history.positions[kept]), blocks[COUNT], blocks[SUM] / np.maximum(blocks[COUNT], 1)
