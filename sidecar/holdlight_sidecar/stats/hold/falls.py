"""Has the run fallen, and has it come back?"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

import numpy as np
from scipy.special import ndtri

from holdlight_sidecar.stats.hold.history import COUNT, SUM, TINY, History, Window
from holdlight_sidecar.stats.hold.paired import compare
from holdlight_sidecar.stats.hold.values import Floats
from holdlight_sidecar.stats.hold.windows import SUSTAINED, Family, group_shares, recent_starts

MOST_TESTED = 24  # bounds a verdict's cost; testing fewer comparisons cannot add a false hold


@dataclass(frozen=True)
class Fall:
    """Recent reads lie below earlier ones by more than luck allows."""

    group: int
    recent: int  # where the recent reads begin
    noise: float  # the variance of a score that this comparison's error implies
    serious: bool  # a drop as large as the tolerance is not ruled out


class Screen:
    """Every comparison of the family, from group totals alone: rough, and cheap enough to do them all."""

    def __init__(self, history: History, family: Family, error: float) -> None:
        self.history, self.family = history, family
        groups = history.groups
        before = groups.take(family.last, 2) - groups.take(family.first, 2)
        after = groups[:, :, -1:] - groups.take(family.recent, 2)
        per_before, per_after = 1 / np.maximum(before[COUNT], TINY), 1 / np.maximum(after[COUNT], TINY)
        self.drop: Floats = before[SUM] * per_before - after[SUM] * per_after
        self.error: Floats = np.sqrt(max(history.noise, 1e-9) * (per_before + per_after))
        self.tail: Floats = error * family.share * group_shares(history.layout.groups)[:, None]
        self.boundary: Floats = -ndtri(self.tail)
        self.z: Floats = self.drop / self.error

    def shortfall(self, tolerance: float) -> float:
        """By how many standard errors the comparison nearest to a hold falls short of one."""
        serious = (self.drop > tolerance / 2) & (self.drop + self.boundary * self.error > tolerance)
        return float((self.boundary - self.z).min(where=serious, initial=np.inf))

    def fall(self, tolerance: float) -> Fall | None:
        """The first serious fall that the case-by-case test confirms, else any that it confirms."""
        history, slight = self.history, None
        latest = history.reads - 1, history.reads
        for group, earlier, recent, tail in islice(self._likeliest(), MOST_TESTED):
            paired = compare(history, earlier, (recent, history.reads), group)
            if paired is None or paired.drop <= (margin := paired.margin(tail)):
                continue
            noise = max(paired.error**2 * paired.information, history.noise)
            if paired.drop + margin >= tolerance:
                now = compare(history, earlier, latest, group)
                if now is not None and now.worst_drop(tolerance) >= tolerance:
                    return Fall(group, recent, noise, serious=True)
            slight = slight or Fall(group, recent, noise, serious=False)
        return slight

    def _likeliest(self) -> Iterator[tuple[int, Window, int, float]]:
        """Comparisons worth the full test, the whole set's first; of those much alike, the likeliest."""
        groups, pairs = np.nonzero(self.z > self.boundary / 2)
        if not len(groups):
            return
        family, positions = self.family, self.history.positions
        order = np.lexsort(((self.boundary - self.z)[groups, pairs], groups > 0))
        groups, pairs = groups[order], pairs[order]
        first, last, recent = family.first[pairs], family.last[pairs], family.recent[pairs]
        kinds = (groups * len(positions) + recent) * 2 + (last == recent)
        for k in np.sort(np.unique(kinds, return_index=True)[1]).tolist():
            earlier = positions[first[k]], positions[last[k]]
            yield int(groups[k]), earlier, positions[recent[k]], float(self.tail[groups[k], pairs[k]])


def recovered_from(
    history: History, reference: Window, since: int, group: int, error: float, tolerance: float
) -> int | None:
    """Where a stretch of reads begins that lifts a hold; None if there is none.

    Lifting asks for more than the absence of a hold, so a score near the boundary does not flap.
    """
    reads, level = history.reads, history.level(reference, group)[0]
    if level - history.level((reads - 1, reads), group)[0] >= tolerance:
        return None
    starts = [history.positions[index] for index in recent_starts(history.positions, reads - since)]
    tail = error / (2 * len(starts))
    for start in starts:
        recent = start, reads
        if level - history.level(recent, group)[0] >= tolerance:
            continue
        paired = compare(history, reference, recent, group)
        if paired is None:
            continue
        margin = max(paired.margin(tail), -ndtri(tail) * paired.blind_error(tolerance))
        if paired.drop + 2 * margin < tolerance:
            return start
        if paired.drop >= min(paired.interval(tolerance), tolerance / 2):
            continue
        if paired.drop + margin < tolerance:
            return start
        fallen = history.kept_before(max(since, start - SUSTAINED)), start
        rise = compare(history, fallen, recent, group) if since < start else None
        if rise is not None and -rise.drop > rise.margin(tail):
            return start
    return None
