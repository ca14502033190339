"""A healthy run's true score wobbles between checkpoints, all cases together, so no set averages it away."""

from math import hypot, log, sqrt

import numpy as np

from holdlight_sidecar.stats.hold.history import COUNT, DENSE, SQUARES, SUM, History, Window
from holdlight_sidecar.stats.hold.values import Design

# Standard deviations, as shares of the range: the median and the 90th percentile of published GRPO curves.
USUAL, LARGE = 0.007, 0.015
LARGEST = 0.03  # a run that moves more than this has dipped, which must not hide its next fall
MANY = 200  # among this many tests, each allows for the whole of a large wobble
PERSISTENCE = 0.5  # the share of a wobble that is still there at the next read
UNFITTED = 0.75  # about the share of such a wobble's variance that a rising curve through it leaves


def usual_error(
    design: Design, earlier: Window, later: Window, share: float = 1.0, seen: float = 0.0
) -> float:
    """The error that the usual wobble gives to a difference between two windows, if each read has its own.

    The more sets and slices a run has, the likelier it is that one is at the bottom of a large wobble. So
    the smaller a test's `share` of the run's allowance, the more of a large wobble it allows for.
    """
    usual = max(_scale(design) * USUAL, seen) * sqrt(
        1 / (earlier[1] - earlier[0]) + 1 / (later[1] - later[0])
    )
    if design.pooled_sets > 1:  # a run has only one pool
        return usual
    return hypot(usual, large_error(design, earlier, later) * sqrt(min(log(1 / share) / log(MANY), 1)))


def large_error(design: Design, earlier: Window, later: Window, seen: float = 0.0) -> float:
    """The error that a large, persistent wobble gives to it, or the run's own wobble if that is larger."""
    variance = _covariance(earlier, earlier) + _covariance(later, later) - 2 * _covariance(earlier, later)
    return max(_scale(design) * LARGE, seen) * sqrt(variance)


def seen(history: History, first: int, last: int, group: int) -> float:
    """The wobble that some reads show beyond their cases' noise, about a curve that never falls."""
    if (first := max(first, history.kept_before(max(last - DENSE, 0)))) > last - 6:
        return 0.0
    edges, count, level = history.blocks(first, last, group)
    totals = history.window((edges[0], edges[-1]), group)
    # Partial reads are of different cases, which moves their levels more than any wobble does.
    if len(level) < 6 or count.min() <= 0.75 * np.count_nonzero(totals[COUNT]):
        return 0.0
    from scipy.optimize import isotonic_regression  # It is slow to import, and few runs get this far.

    curve = isotonic_regression(level)
    if (freedom := len(level) + 1 - len(curve.blocks)) < 4:
        return 0.0
    scores = np.maximum(totals[COUNT], 1)
    noise = (totals[SQUARES] - totals[SUM] ** 2 / scores).sum() / max((scores - 1).sum(), 1)
    # One standard error above its expectation, so that a small set's luck is not taken for a wobble.
    noise *= history.design_effect * np.mean(1 / count) * (1 + sqrt(2 / freedom))
    excess = np.square(level - curve.x).sum() / freedom - noise
    return min(sqrt(max(excess, 0) / UNFITTED), LARGEST)


def _scale(design: Design) -> float:
    """A lower tolerance is for a score that moves less, and sets share about half of their wobble."""
    return min(design.tolerance / Design.tolerance, 1) * sqrt((1 + 1 / design.pooled_sets) / 2)


def _covariance(one: Window, other: Window) -> float:
    """The covariance of two windows' means, if reads k apart have a correlation of PERSISTENCE ** k."""

    def summed_twice(gap: int) -> float:
        p = PERSISTENCE
        return (1 + p) / (1 - p) * abs(gap) / 2 + p ** (abs(gap) + 1) / (1 - p) ** 2

    across = summed_twice(one[1] - other[0]) + summed_twice(one[0] - other[1])
    along = summed_twice(one[0] - other[0]) + summed_twice(one[1] - other[1])
    return (across - along) / (one[1] - one[0]) / (other[1] - other[0])
