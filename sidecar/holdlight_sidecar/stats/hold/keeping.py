"""Choosing the few checkpoints to keep, before anyone knows when a fall will turn out to have begun."""

from collections.abc import Sequence
from math import log

MOST_KEPT = 6


def spread_by_age(needed: Sequence[int], others: Sequence[int], reads: int) -> list[int]:
    """The `needed` positions, then as many `others` as fit, spread evenly over the log of their age."""
    needed = list(dict.fromkeys(needed))
    kept = sorted({*needed, *others})
    while len(kept) > MOST_KEPT:
        ages = [log(reads + 1), *(log(reads - position) for position in kept), 0.0]
        gaps = {p: ages[k] - ages[k + 2] for k, p in enumerate(kept) if p not in needed}
        kept.remove(min(gaps, key=gaps.__getitem__))
    return needed + [position for position in reversed(kept) if position not in needed]
