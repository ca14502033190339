"""The trend says which way the last several reads are going. It is advice, and changes no state."""

from math import hypot, sqrt

from holdlight_sidecar.stats.hold import wobble
from holdlight_sidecar.stats.hold.history import DENSE, History, Window
from holdlight_sidecar.stats.hold.paired import compare
from holdlight_sidecar.stats.hold.values import Trend

LEVEL = 0.4  # of the tolerance: what a level run would gain at most from as many reads again
SLIDING = 0.6  # a level run that seems set to lose this much of it is level no longer
FEWEST_FOR_LEVEL = 10
# In standard errors. A trend takes more evidence to begin than to go on, so that it does not flicker.
MOVE_BEGINS, MOVE_STAYS = 2.8, 1.5


def trend(history: History, start: int, before: Trend | None) -> tuple[Trend | None, int]:
    """The trend of the reads from `start` on, and the position of the first read that shows it."""
    reads, design = history.reads, history.layout.design
    for length in sorted({4, 8, min(max(reads // 2, 8), DENSE)}) if reads - start > 2 else ():
        earlier, later = _halves(history, max(reads - length, start))
        if paired := compare(history, earlier, later):
            error = hypot(paired.precision.error, 0.8 * wobble.large_error(design, earlier, later))
            direction: Trend = "falling" if paired.drop > 0 else "rising"
            if abs(paired.drop) > error * (MOVE_STAYS if direction == before else MOVE_BEGINS):
                return direction, earlier[0]
    # The longer stretch is the more precise, and the shorter one leaves more of an early climb out.
    for first, errors in ((reads // 4, 1.3), (reads // 2, 2)) if reads >= FEWEST_FOR_LEVEL else ():
        earlier, later = _halves(history, first)
        if earlier[0] >= start and (paired := compare(history, earlier, later)):
            error = hypot(paired.precision.error, wobble.usual_error(design, earlier, later))
            margin = 0 if before == "level" else errors * error
            # Gains slow down, so the score is taken to go on as the square root of the reads.
            doubling = (sqrt(2) - 1) * sqrt(2 * reads) / (sqrt(sum(later)) - sqrt(sum(earlier)))
            most_gained, most_lost = doubling * (margin - paired.drop), doubling * (margin + paired.drop)
            may_lose = design.tolerance * (SLIDING if before == "level" else 1)
            if most_gained < LEVEL * design.tolerance and most_lost < may_lose:
                return "level", earlier[0]
    return None, reads


def _halves(history: History, first: int) -> tuple[Window, Window]:
    first = history.kept_before(first)
    middle = history.kept_before((first + history.reads) // 2)
    return (first, middle), (middle, history.reads)
