"""The advice to stop, which needs a fall that is large or lasting, certain, and not being climbed out of."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np
from scipy.special import ndtri

from holdlight_sidecar.stats.hold.boundary import group_shares
from holdlight_sidecar.stats.hold.history import WHOLE, History, Window
from holdlight_sidecar.stats.hold.paired import Z_BOUND, compare
from holdlight_sidecar.stats.hold.values import Judgement
from holdlight_sidecar.stats.hold.wobble import large_error, seen

COLLAPSE = 0.3  # one read that has certainly lost this share of the range is a stop
WIPEOUT = 0.14  # so is one that has lost two thirds of the score, if that is this much
LARGE = 0.2  # a fall of this share of the range is a stop on its second read
LASTING = 6  # a fall of the tolerance is a stop once it has lasted this many reads
POOLED_READS = 12  # the latest reads of a fall that are taken together
STOP_SHARE = 1 / 10  # of a group's false-hold rate: the chance that a look takes half a fall for a whole one


@dataclass(frozen=True)
class Hold:
    """A hold, standing or past. Its reads are given as positions in the history."""

    since_step: int | None
    since: int  # the first fallen read
    earliest: int  # the first read that may have fallen
    raised: int  # the read that held
    group: int
    reference: Window  # the group's best level before the fall
    ended: int | None = None  # the first read after it
    stays_down: bool = False  # as of the last read that was recorded


def as_held(facts: Judgement, history: History, hold: Hold) -> Judgement:
    """A judgement with a hold on it, and with the advice on stopping that the history supports."""
    name = None if hold.group == WHOLE else history.layout.slice_names[hold.group - 1]
    facts = replace(facts, state="hold", since_step=hold.since_step, slice=name)
    if history.reads <= hold.since:  # the log has a hold, and none of its reads
        return facts
    is_collapse = has_collapsed(history, hold)
    is_still_down = hold.stays_down and _is_still_down(history, hold)
    is_climbing = not is_still_down and _is_climbing_back(history, hold)
    waiting = 0 if is_collapse or is_still_down else None if is_climbing else _reads_until_stop(history, hold)
    facts = replace(facts, climbing_back=is_climbing, stays_down=waiting == 0)
    if (patience := history.layout.design.patience) is not None and not is_collapse:
        waiting = max(patience - (history.reads - hold.raised), 0)
    return replace(facts, stop=waiting == 0, reads_until_stop=waiting or None)


def has_collapsed(history: History, hold: Hold) -> bool:
    """Whether the latest read lies so far under the level before the fall that waiting is pointless."""
    tolerance = history.layout.design.tolerance
    now = compare(history, hold.reference, (history.reads - 1, history.reads), hold.group)
    if now is None or now.drop < tolerance:
        return False
    certain = now.drop - now.precision.margin(0.05, tolerance)
    is_wiped_out = now.drop >= max(now.level * 2 / 3, WIPEOUT) and certain >= tolerance
    return is_wiped_out or certain >= COLLAPSE


def _is_still_down(history: History, hold: Hold) -> bool:
    """Whether the latest read may keep half of the fall. A stop is not withdrawn for one lucky read."""
    _, count, level = history.blocks(hold.since, history.reads, hold.group)
    drops = history.level(hold.reference, hold.group) - level
    luck = 3 * sqrt(history.noise / max(count[-1], 1))
    return bool(drops[-1] + luck >= drops[count > 0].max(initial=0) / 2)


def _is_climbing_back(history: History, hold: Hold) -> bool:
    """Whether a line through the fall's latest reads, or through its last four, clearly rises."""
    for length in (POOLED_READS, 4):
        _, count, level = history.blocks(max(hold.since, history.reads - length), history.reads, hold.group)
        place = np.arange(len(count), dtype=float)
        place -= place @ count / max(count.sum(), 1)
        if (count * place) @ level > Z_BOUND * sqrt(history.noise * (count @ place**2)) + 1e-9:
            return True
    return False


def _reads_until_stop(history: History, hold: Hold) -> int | None:
    """How many more reads like the latest would make a hold a stop: 0 if it is one, None if none would."""
    # A run often drops while it learns a new format, so a fall from the starting model gets a read more.
    sizes = {LASTING: 0.0, 3 if hold.since == 1 else 2: LARGE}
    waits = (_wait(history, hold, reads, size) for reads, size in sizes.items())
    return min((wait for wait in waits if wait is not None), default=None)


def _wait(history: History, hold: Hold, reads: int, size: float) -> int | None:
    """The reads still needed for a fall of this size to have lasted so many, unless it is no such fall."""
    design, end = history.layout.design, history.reads
    size = max(size, design.tolerance)
    _, count, level = history.blocks(max(hold.since, end - POOLED_READS), end, hold.group)
    drops = history.level(hold.reference, hold.group) - level
    # Each read may miss the size by its own noise, so long as together they reach it.
    is_down = (drops + 1.5 * np.sqrt(history.noise / np.maximum(count, 1)) >= size) & (count > 0)
    lasted = int(np.cumprod(is_down[::-1]).sum())
    if not lasted or drops[-lasted:].mean() < size:
        return None
    if lasted < reads:
        return reads - lasted
    recent = end - lasted, end
    if (fall := compare(history, hold.reference, recent, hold.group)) is None:
        return None
    tail = STOP_SHARE * design.allowance * group_shares(history.layout.groups)[hold.group]
    wobble = large_error(design, hold.reference, recent, seen(history, 0, hold.since, hold.group))
    margin = np.hypot(fall.precision.margin(tail, design.tolerance), ndtri(tail) * wobble)
    return 0 if fall.drop - margin >= min(size, design.tolerance * 2) / 2 else None
