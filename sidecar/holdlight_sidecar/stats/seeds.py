"""Differences, gains and latencies where both the seeds and the cases are a sample. NaN is unscorable."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from statistics import NormalDist

import numpy as np
from numpy.typing import NDArray
from scipy.special import chdtri, stdtrit

from holdlight_sidecar.stats.bootstrap import Floats
from holdlight_sidecar.stats.interval import Design
from holdlight_sidecar.stats.power import ALPHA, POWER, critical_value

MOST_SEEDS = 1000
_SMALLEST_TAIL = 1e-9  # As far out as the bootstrap's grid reaches.
DRIFT = 0.05
"""Candidates are timed one after another, so this share of a latency may be the machine's."""
_SHUFFLES = 2000
_MOST_REQUESTS = 400


@dataclass(frozen=True)
class Difference:
    """A difference is a mean over cases, with its interval."""

    delta: float
    low: float
    high: float
    cases: int
    sd: float
    """Per case; with clusters, that of independent cases that would give the same error."""

    @property
    def direction(self) -> int:
        return (self.low > 0) - (self.high < 0)


@dataclass(frozen=True)
class GroupDifference(Difference):
    """A group difference is one group's mean minus another's, with an interval over seeds and cases."""

    seeds_needed: int | None
    """The seeds in each group that would resolve it. None if no number would, on these cases."""


@dataclass(frozen=True)
class SeedSpread:
    """How far seeds' mean scores lie apart, as standard deviations of one seed's mean."""

    observed: float
    noise: float
    """What the choice of cases, sampling and grading would give seeds that are truly equal."""
    seeds: float
    """The rest, which is the seeds' own."""
    seeds_low: float
    seeds_high: float


@dataclass(frozen=True)
class Cases:
    """The cases that every array's last axis runs over."""

    clusters: NDArray[np.intp]
    """Each case's cluster, numbered from 0. Without clusters, each is its own."""
    span: float
    """The width of the range of scores."""

    def difference(self, a: Floats, b: Floats, alpha: float = ALPHA) -> Difference | None:
        """A minus B on the cases that both scored; None if those are too few for an interval."""
        return self._mean(paired(a, b), alpha)

    def mean_gain(self, gains: Floats, alpha: float = ALPHA) -> Difference | None:
        """The gain that a new seed can expect on new cases, from gains[seeds, cases] over one baseline.

        Cases are resampled with all the seeds together, so the baseline's noise never averages away.
        Resampling three seeds would cover far too little, so their part of the margin is a t interval.
        """
        filled, cases = self._filled(gains)
        over_cases = cases._mean(filled.mean(axis=0), alpha)
        if over_cases is None or (count := len(gains)) < 2:
            return None
        observed, noise = cases._variances(filled)
        # The cases' margin has this noise in it already, at the normal quantile.
        excess = _t(count - 1, alpha) ** 2 * observed - critical_value(alpha) ** 2 * noise
        return self._widened(over_cases, excess / count)

    def between(self, a: Floats, b: Floats, alpha: float = ALPHA) -> GroupDifference | None:
        """Group A minus group B, from scores[seeds, cases] of each. None if each has only one seed.

        The cases' margin is widened by Welch's interval over the seeds. A group of one is taken to vary as
        the other does.
        """
        shared = ~np.isnan(means(a, axis=0) + means(b, axis=0))
        if max(len(a), len(b)) < 2 or not shared.any():
            return None
        cases, difficulty = self._only(shared), means(np.vstack([a, b]), axis=0)
        groups = [cases._filled((each - difficulty)[:, shared])[0] for each in (a, b)]
        over_cases = cases._mean(paired(groups[0].mean(axis=0), groups[1].mean(axis=0)), alpha)
        if over_cases is None:
            return None
        counts = np.array([len(a), len(b)])
        larger = max(groups, key=len)
        observed, noise = np.array([cases._variances(each if len(each) > 1 else larger) for each in groups]).T
        shares = observed / counts
        freedom = float(counts.max() - 1)
        if counts.min() > 1 and shares.any():
            freedom = shares.sum() ** 2 / (shares**2 / (counts - 1)).sum()
        excess = _t(freedom, alpha) ** 2 * shares.sum() - critical_value(alpha) ** 2 * (noise / counts).sum()
        # How the groups differ from case to case is the part that more seeds do not average away.
        of_cases = max(over_cases.sd**2 / over_cases.cases - (noise / counts).sum(), 0.0)
        seeds = np.arange(counts.min() + 1, MOST_SEEDS + 1)
        errors = np.sqrt(of_cases + np.maximum(observed, noise).sum() / seeds)
        margins = (stdtrit(2 * seeds - 2, 1 - alpha / 2) + stdtrit(2 * seeds - 2, POWER)) * errors
        enough = seeds[margins < abs(over_cases.delta)]
        needed = int(enough[0]) if len(enough) else None
        return GroupDifference(**asdict(self._widened(over_cases, excess)), seeds_needed=needed)

    def _widened(self, difference: Difference, squared_margin: float) -> Difference:
        extra, delta = max(squared_margin, 0.0) ** 0.5, difference.delta
        low = delta - float(np.hypot(delta - difference.low, extra))
        high = delta + float(np.hypot(difference.high - delta, extra))
        return replace(difference, low=max(low, -self.span), high=min(high, self.span))

    def spread(self, scores: Floats, alpha: float = ALPHA) -> SeedSpread | None:
        """Of scores[seeds, cases]."""
        filled, cases = self._filled(scores - means(scores, axis=0))
        if len(scores) < 2 or not cases.clusters.any():
            return None
        observed, noise = cases._variances(filled)
        freedom = len(scores) - 1
        totals = [observed, *(observed * freedom / chdtri(freedom, [alpha / 2, 1 - alpha / 2]))]
        own = (min(float(max(each - noise, 0)) ** 0.5, self.span) for each in totals)
        return SeedSpread(observed**0.5, noise**0.5, *own)

    def _only(self, kept: NDArray[np.bool_]) -> "Cases":
        if kept.all():
            return self
        return Cases(np.unique(self.clusters[kept], return_inverse=True)[1], self.span)

    def _filled(self, values: Floats) -> tuple[Floats, "Cases"]:
        """With no gaps, and each row's mean and its standard error as they were."""
        present = ~np.isnan(values)
        if present.all():
            return values, self
        kept = present.sum(axis=0) > 0
        values, present = values[:, kept], present[:, kept]
        centres = means(values, axis=1)[:, None]
        weights = present.shape[1] / present.sum(axis=1, keepdims=True)
        return centres + np.nan_to_num(values - centres) * weights, self._only(kept)

    def _mean(self, differences: Floats, alpha: float) -> Difference | None:
        scored = ~np.isnan(differences)
        differences, clusters = differences[scored], self._only(scored).clusters
        if not clusters.any():
            return None
        # A bootstrap takes its spread as known. Far out in the tails that matters, so go further out.
        sizes = np.bincount(clusters)
        units = max(float(sizes.sum() ** 2 / np.square(sizes).sum()), 2.0)
        tail = NormalDist().cdf(-_t(units - 1, alpha) * (units / (units - 1)) ** 0.5)
        design = Design(clusters, self.span, 1 - alpha, max(tail, _SMALLEST_TAIL))
        interval, count = design.interval(differences), len(differences)
        delta = float(differences.mean())
        return Difference(
            delta if abs(delta) > 1e-9 * np.abs(differences).max() else 0.0,
            max(interval.low, -self.span),
            min(interval.high, self.span),
            count,
            design.standard_error(differences) * count**0.5,
        )

    def _variances(self, values: Floats) -> tuple[float, float]:
        """That of the rows' means, and the part of it that the cases' noise accounts for."""
        rows = values.mean(axis=1)
        residuals = values - values.mean(axis=0)
        design = Design(self.clusters, self.span, 1 - ALPHA, ALPHA / 2)
        noise = sum(design.standard_error(row) ** 2 for row in residuals) / (len(rows) - 1)
        return float(rows.var(ddof=1)), noise


def paired(a: Floats, b: Floats) -> Floats:
    """A minus B, and zero where they are one score that was once stored as float32."""
    differences = a - b
    return np.where(np.abs(differences) <= 1e-7 * np.abs(b), 0.0, differences)


def means(values: Floats, axis: int) -> Floats:
    """Of the scored values; NaN where there is none."""
    with np.errstate(invalid="ignore"):
        return np.asarray(np.nansum(values, axis) / (~np.isnan(values)).sum(axis))


def unseen_share(seeds: int, alpha: float = ALPHA) -> float:
    """The largest share of seeds that could collapse, although none of so many did."""
    return float(1 - alpha ** (1 / seeds))


def pair_alpha(candidates: int, alpha: float = ALPHA) -> float:
    """Shared among all pairs, since any of them might have turned out to hold the highest."""
    return alpha / max(candidates * (candidates - 1) // 2, 1)


def highest(scores: Floats) -> int:
    """The row of scores[candidates, cases] that does best. Leaving hard cases unscored does not help."""
    return int(np.argmax(means(scores - means(scores, axis=0), axis=1).round(12)))


def _t(freedom: float, alpha: float) -> float:
    return float(-stdtrit(freedom, alpha / 2))


def p95(seconds: Sequence[float]) -> float:
    return float(np.quantile(seconds, 0.95))


def slower(a: Sequence[float], b: Sequence[float], alpha: float, drift: float = DRIFT) -> bool:
    """A two-sided permutation test, which holds its level however few the requests."""
    if p95(a) <= p95(b) * (1 + drift):
        return False
    first, second = _thinned(a), _thinned(b)
    orders = np.tile(np.concatenate([first, second]), (_SHUFFLES + 1, 1))
    orders[1:] = np.random.default_rng(0).permuted(orders[1:], axis=1)
    left, right = (np.quantile(side, 0.95, axis=1) for side in np.split(orders, [len(first)], axis=1))
    gaps = left - right
    return bool((gaps[1:] >= gaps[0]).mean() < alpha / 2)


def _thinned(seconds: Sequence[float]) -> Floats:
    return np.asarray(seconds, np.float64)[:: -(-len(seconds) // _MOST_REQUESTS)]
