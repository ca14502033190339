"""One window of reads against another, case by case. The case, or its cluster, is the unit."""

from dataclasses import dataclass
from math import ceil, inf, isfinite, log, log1p, sqrt

import numpy as np
from scipy.special import ndtri, ndtri_exp, stdtr, stdtrit

from holdlight_sidecar.stats.hold.history import COUNT, SQUARES, SUM, TINY, WHOLE, History, Layout, Window
from holdlight_sidecar.stats.hold.values import Design, Difference, Floats, Indices, Read

TAIL = 0.025  # each side of a 95% interval
Z_INTERVAL, Z_BOUND = -float(ndtri(TAIL)), -float(ndtri(2 * TAIL))
Z_POWER = float(ndtri(0.8))  # "four times in five"


def quantile(tail: float, units: float) -> float:
    """Student's, for a mean of this many independent units."""
    return -float(stdtrit(units - 1, tail)) if units > 1.5 else inf


@dataclass(frozen=True)
class Precision:
    """How well the cases pin down a drop."""

    error: float  # the standard error, from the spread of the cases' differences
    units: float  # the effective number of independent cases or clusters
    height: float = 1.0  # the most that the typical earned point could fall with its case

    def margin(self, tail: float, tolerance: float) -> float:
        """How far a drop may be understated, with this chance."""
        return max(
            quantile(tail, self.units) * max(self.error, TINY), -float(ndtri(tail)) * self.blind(tolerance)
        )

    def blind(self, tolerance: float) -> float:
        """The error if a drop of the tolerance lay in a few cases that lost everything, none of them seen."""
        return sqrt(tolerance * max(self.height - tolerance, 0) / self.units)

    def resolvable(self, tolerance: float) -> float:
        """The smallest drop that the 95% interval tells from none, four times in five."""
        return min(self.margin(TAIL, tolerance) * (1 + Z_POWER / Z_INTERVAL), 1.0)


class Paired:
    """The drop from one window's totals to another's, over the cases that both scored."""

    def __init__(self, before: Floats, after: Floats, weights: Floats, clusters: Indices | None) -> None:
        self._before, self._after, self._weights, self._clusters = before, after, weights, clusters
        was = before[SUM] / np.maximum(before[COUNT], 1)
        self._drops = was - after[SUM] / np.maximum(after[COUNT], 1)
        self.drop, error, units = _weighted_mean(self._drops, weights, clusters)
        # From the floor nothing can fall, but unseen cases can rise by the whole range.
        height = float(was @ was) / earned if (earned := float(was.sum())) > TINY else 1.0
        self.precision = Precision(error, units, height)
        self.cases = int(np.count_nonzero(weights))
        self.information = float(weights.sum())  # with only fresh noise, the drop's variance is noise / this
        self.level = float(weights @ was) / self.information  # of the earlier window

    def z(self, design_effect: float) -> float:
        """How unlikely so large a drop is if nothing fell, as a standard normal score."""
        if self.drop <= TINY or self.precision.units <= 1.5:
            return 0.0
        both, weights, units = self._before + self._after, self._weights, self.precision.units
        count = np.maximum(both[COUNT], 2)
        mean = both[SUM] / count
        spread = np.maximum(both[SQUARES] - both[SUM] * mean, 0) / (count - 1)
        # The error if each case's scores had been dealt to the two windows at random.
        variance = max(float(weights @ spread), TINY)
        shuffled = sqrt(variance * design_effect) / self.information
        t = self.drop / max(self.precision.error, shuffled / sqrt(units))  # finite if every case falls alike
        terms = weights * self._drops
        terms = terms if self._clusters is None else np.bincount(self._clusters, terms).astype(float)
        z = max(-float(ndtri(max(stdtr(units - 1, -t), 1e-300))), _sign_flip_z(terms))
        longer = self._before[COUNT] - self._after[COUNT]
        if not longer.any():
            return z
        # Unequal windows give skewed differences: where successes are rare, an unlucky read with none has
        # almost no spread. Each case's third moment is taken as that of a beta with its mean and spread.
        third = (1 - 2 * mean) * 2 * spread**2 / np.maximum(mean * (1 - mean) + spread, TINY)
        skew = float((weights * longer / count) @ third) / variance**1.5 * sqrt(design_effect)
        z /= 1 + max(skew, 0) * z / 2  # Cramér's term is a third, and noise that persists is more skewed
        # The shuffled error does not shrink with such luck, so it must show the drop too.
        freedom = float((count - 1) @ (weights > 0))
        explained = min((self.drop / shuffled) ** 2 / freedom, 1 - TINY)
        return min(z, sqrt(-(freedom - 1) * log1p(-explained)))

    def worst_drop(self, tolerance: float) -> float:
        """The one-sided 95% bound, with the Cornish-Fisher term for the skew that a real drop would have."""
        p = self.precision
        variance = max(p.error**2 * p.units, tolerance * p.height, TINY)
        skew = (2 * Z_BOUND**2 + 1) / 6 * tolerance * p.height**2 / (variance * p.units)
        margin = quantile(2 * TAIL, p.units) * max(p.error, TINY) + skew
        return self.drop + max(margin, Z_INTERVAL * p.blind(tolerance))

    def difference(self, layout: Layout, worst_drop: float = -inf) -> Difference:
        """Later minus earlier in the user's units. The interval reaches at least to `worst_drop`."""
        margin = self.precision.margin(TAIL, layout.design.tolerance)
        drops = max(self.drop - margin, -1.0), min(max(self.drop + margin, worst_drop), 1.0)
        low, high = sorted(-drop * layout.stretch for drop in drops)
        return Difference(0.0 - self.drop * layout.stretch, low, high, self.cases)

    def remedies(self, times: float, noise: float, tolerance: float) -> tuple[int | None, int | None]:
        """The cases, or the multiple of the samples, that would make the error this many times smaller.

        More samples shrink only the noise between readings of a case, so they may not be enough.
        """
        error = max(self.precision.error, self.precision.blind(tolerance))
        if not isfinite(times):
            return None, None
        cases = max(ceil(self.cases * times**2), self.cases + 1)
        shrinks = min(noise / self.information, self.precision.error**2)
        room = (error / times) ** 2 - (self.precision.error**2 - shrinks)
        if room <= 0 or self.precision.blind(tolerance) >= error / times:
            return cases, None
        return cases, max(ceil(shrinks / room), 2)


def pair(layout: Layout, before: Floats, after: Floats, group: int = WHOLE) -> Paired | None:
    """Compare two windows' totals; None if no case was scored in both."""
    # A case counts by the precision of its difference, which is zero unless it is in both windows.
    weights = before[COUNT] * after[COUNT] / np.maximum(before[COUNT] + after[COUNT], 1)
    clusters = None if layout.clusters is None else layout.clusters[layout.cases_in(group)]
    return Paired(before, after, weights, clusters) if weights.any() else None


def compare(history: History, earlier: Window, later: Window, group: int = WHOLE) -> Paired | None:
    return pair(history.layout, history.window(earlier, group), history.window(later, group), group)


def mean_interval(shares: Floats, clusters: Indices | None) -> tuple[float, float, float]:
    """A read's mean and its 95% interval: Wilson's, scaled by the scores' share of a coin's variance."""
    seen = ~np.isnan(shares)
    mean, error, units = _weighted_mean(np.where(seen, shares, 0.0), seen.astype(float), clusters)
    if units <= 1.5:
        return mean, 0.0, 1.0
    coin = mean * (1 - mean)
    k = quantile(TAIL, units) ** 2 * (error**2 / coin if coin > TINY else 1 / units)
    centre, half = (mean + k / 2) / (1 + k), sqrt(k * max(coin, 0) + k * k / 4) / (1 + k)
    return mean, max(centre - half, 0.0), min(centre + half, 1.0)


def score_interval(layout: Layout, shares: Floats) -> tuple[float, float, float]:
    """The same in the user's units."""
    mean, *ends = map(layout.score, mean_interval(shares, layout.clusters))
    return mean, min(ends), max(ends)


def level(design: Design, scores: Floats) -> tuple[float, float, float] | None:
    """The mean of per-case scores and its 95% interval; None if every score is NaN."""
    layout = Layout(design)
    shares = layout.shares(Read(np.ones(design.cases, bool), scores))
    return None if np.isnan(shares).all() else score_interval(layout, shares)


def difference(design: Design, now: Floats, before: Floats) -> Difference | None:
    """Per-case scores minus earlier ones, paired; None if no case has both."""
    layout, asked = Layout(design), np.ones(design.cases, bool)
    history = History.empty(layout)
    for scores in (before, now):
        history = history.with_read(layout.shares(Read(asked, scores)), asked)
    paired = compare(history, (0, 1), (1, 2))
    return paired.difference(layout) if paired else None


def _weighted_mean(values: Floats, weights: Floats, clusters: Indices | None) -> tuple[float, float, float]:
    """The mean, its cluster-robust standard error, and the effective number of independent units."""
    total = float(weights.sum())
    mean = float(weights @ values) / total
    residuals = weights * (values - mean)
    if clusters is not None:
        weights, residuals = (np.bincount(clusters, part).astype(float) for part in (weights, residuals))
    units = total**2 / float(weights @ weights)
    return mean, sqrt(float(residuals @ residuals) * units / max(units - 1, TINY)) / total, units


def _sign_flip_z(terms: Floats) -> float:
    """The normal score of a sum among all the sums with its terms' signs flipped at random.

    This is Barndorff-Nielsen's saddlepoint formula. Student's t assumes normal differences, and understates
    the evidence when most cases of a small set barely move.
    """
    terms = terms[np.abs(terms) > 1e-9]
    if not len(terms):
        return 0.0
    terms = terms / sqrt(terms @ terms)
    sizes = np.abs(terms)
    total = min(float(terms.sum()), float(sizes.sum() - sizes.min() / 2))  # the largest sum has no saddle
    if total < 1:  # the formula is for the tail
        return total
    tilt = total
    for _ in range(20):  # Newton's method, which climbs to the root from below
        means = np.tanh(tilt * sizes)
        variance = max(float(sizes**2 @ (1 - means**2)), TINY)
        tilt += (move := (total - float(sizes @ means)) / variance)
        if move < 1e-3 * tilt:
            break
    root = sqrt(2 * (tilt * total - float((np.logaddexp(tilt * sizes, -tilt * sizes) - log(2)).sum())))
    rarest = -float(ndtri_exp(-(len(terms) + 1) * log(2)))  # half the chance that every sign agrees
    return min(root + log(tilt * sqrt(variance) / root) / root, rarest)
