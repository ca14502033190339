"""Whether the run stands above its baseline. Like a hold, a gain is falsely shown in at most 5% of runs."""

from math import sqrt

from holdlight_sidecar.stats.hold.history import History
from holdlight_sidecar.stats.hold.layout import WHOLE
from holdlight_sidecar.stats.hold.paired import compare
from holdlight_sidecar.stats.hold.windows import SUSTAINED, recent_starts

BASELINE = 0, 1


def above_baseline(history: History, first: int, error: float) -> bool:
    """Whether the last 1, 2, 4, ... reads, from `first` on, beat the baseline by more than luck allows."""
    reads = history.reads
    base, base_count = history.level(BASELINE, WHOLE)
    starts = recent_starts(history.positions, min(reads - max(first, 1), SUSTAINED))

    def promise(index: int) -> float:
        level, count = history.level((history.positions[index], reads), WHOLE)
        return (level - base) / sqrt(1 / max(base_count, 1) + 1 / max(count, 1))

    best = max(starts, key=promise)
    paired = compare(history, BASELINE, (history.positions[best], reads)) if promise(best) > 0 else None
    return paired is not None and -paired.drop > paired.margin(error / len(starts))
