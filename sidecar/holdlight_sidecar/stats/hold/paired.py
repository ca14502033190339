"""One window of reads against another, case by case. The case, or its cluster, is the unit."""

from dataclasses import dataclass
from math import inf, sqrt

import numpy as np
from scipy.special import ndtri, stdtrit

from holdlight_sidecar.stats.hold.history import COUNT, SQUARES, SUM, TINY, History, Window
from holdlight_sidecar.stats.hold.layout import WHOLE, Layout
from holdlight_sidecar.stats.hold.values import Design, Difference, Floats, Indices, Read

TAIL = 0.025  # each side of a 95% interval
Z_INTERVAL, Z_BOUND = -float(ndtri(TAIL)), -float(ndtri(2 * TAIL))


def quantile(tail: float, units: float) -> float:
    """Student's, for a mean of this many independent units."""
    return -float(stdtrit(units - 1, tail)) if units > 1.5 else inf


def weighted_mean(values: Floats, weights: Floats, clusters: Indices | None) -> tuple[float, float, float]:
    """The mean, its cluster-robust standard error, and the effective number of independent units."""
    total = float(weights.sum())
    mean = float(weights @ values) / total
    residuals = weights * (values - mean)
    if clusters is not None:
        weights, residuals = (np.bincount(clusters, part).astype(float) for part in (weights, residuals))
    units = total**2 / float(weights @ weights)
    return mean, sqrt(float(residuals @ residuals) * units / max(units - 1, TINY)) / total, units


def mean_interval(shares: Floats, clusters: Indices | None) -> tuple[float, float, float]:
    """A read's mean and its 95% interval: Wilson's, scaled by the scores' share of a coin's variance."""
    seen = ~np.isnan(shares)
    mean, error, units = weighted_mean(np.where(seen, shares, 0.0), seen.astype(float), clusters)
    if units <= 1.5:
        return mean, 0.0, 1.0
    coin = mean * (1 - mean)
    k = quantile(TAIL, units) ** 2 * (error**2 / coin if coin > TINY else 1 / units)
    centre, half = (mean + k / 2) / (1 + k), sqrt(k * max(coin, 0) + k * k / 4) / (1 + k)
    return mean, max(centre - half, 0.0), min(centre + half, 1.0)


@dataclass(frozen=True)
class Paired:
    drop: float  # earlier minus later
    error: float  # from the spread of the cases' differences
    shuffled_error: float  # the error if each case's scores fell in the two windows at random
    units: float
    cases: int
    information: float  # the drop's variance would be noise / information if noise were all there is
    height: float  # the most that the typical earned point could fall with its case

    def margin(self, tail: float) -> float:
        """How far the drop may stray from a true drop of zero, with this chance on one side.

        Far in the tail Student's t alone is not safe: where successes are rare, a read with none has
        almost no spread. The shuffled error does not shrink with such luck.
        """
        error = max(self.error, self.shuffled_error / sqrt(self.units), TINY)
        return max(quantile(tail, self.units) * error, -float(ndtri(tail)) * self.shuffled_error)

    def blind_error(self, tolerance: float) -> float:
        """The error if a drop of the tolerance lay in a few cases that lost everything, none of them seen."""
        return sqrt(tolerance * max(self.height - tolerance, 0) / self.units)

    def interval(self, tolerance: float) -> float:
        """Half the width of the 95% interval."""
        return max(
            quantile(TAIL, self.units) * max(self.error, TINY), Z_INTERVAL * self.blind_error(tolerance)
        )

    def worst_drop(self, tolerance: float) -> float:
        """The one-sided 95% bound, with the Cornish-Fisher term for the skew that a real drop would have."""
        variance = max(self.error**2 * self.units, tolerance * self.height, TINY)
        skew = (2 * Z_BOUND**2 + 1) / 6 * tolerance * self.height**2 / (variance * self.units)
        margin = quantile(2 * TAIL, self.units) * max(self.error, TINY) + skew
        return self.drop + max(margin, Z_INTERVAL * self.blind_error(tolerance))


def compare(history: History, earlier: Window, later: Window, group: int = WHOLE) -> Paired | None:
    """None if no case was scored in both windows."""
    layout = history.layout
    before, after = history.window(earlier, group), history.window(later, group)
    both = before + after
    # A case counts by the precision of its difference, which is zero unless it is in both windows.
    weights = before[COUNT] * after[COUNT] / np.maximum(both[COUNT], 1)
    paired = np.count_nonzero(weights)
    if not paired:
        return None
    was = before[SUM] / np.maximum(before[COUNT], 1)
    clusters = None if layout.clusters is None else layout.clusters[layout.cases_in(group)]
    drop, error, units = weighted_mean(was - after[SUM] / np.maximum(after[COUNT], 1), weights, clusters)
    count = np.maximum(both[COUNT], 2)
    spread = (both[SQUARES] - both[SUM] ** 2 / count) / (count - 1)
    information = float(weights.sum())
    shuffled = sqrt(max(float(weights @ spread), 0) * history.design_effect) / information
    height = float(was @ was) / max(float(was.sum()), TINY)
    return Paired(drop, error, shuffled, units, int(paired), information, height)


def level(design: Design, scores: Floats) -> tuple[float, float, float] | None:
    """The mean of per-case scores and its 95% interval; None if every score is NaN."""
    layout = Layout(design)
    shares = layout.shares(Read(np.ones(design.cases, bool), scores))
    if np.isnan(shares).all():
        return None
    mean, low, high = map(layout.score, mean_interval(shares, layout.clusters))
    return mean, min(low, high), max(low, high)


def difference(design: Design, now: Floats, before: Floats) -> Difference | None:
    """Per-case scores minus earlier ones, paired; None if no case has both."""
    layout, asked = Layout(design), np.ones(design.cases, bool)
    history = History.empty(layout)
    for scores in (before, now):
        history = history.with_read(layout.shares(Read(asked, scores)), asked)
    paired = compare(history, (0, 1), (1, 2))
    return paired and layout.difference(paired.drop, paired.interval(design.tolerance), paired.cases)
