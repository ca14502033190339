"""Finding where a share changed during a run, with the group as the unit of evidence.

A series has one value from 0 to 1 for each group. The steps are cut into bins, and at every cut the groups
before it are compared with those after it, over the whole run and over shorter windows.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse

from holdlight_sidecar.causes.sample import Floats, Ints

MAX_BINS = 72
MANY_BINS = 10
MIN_GROUPS_A_SIDE = 3
MAX_CANDIDATES = 3_000
# Chance gives one steady series about this much, at some cut, in one run of a hundred.
NEEDED_DEVIANCE = 15


@dataclass(frozen=True)
class Change:
    """One series differs between the steps from `first` up to `split` and those from `split` to `last`."""

    series: int
    first: int
    split: int
    last: int
    before: float
    after: float
    unexplained: float
    """The share of the evidence that is left once the covariates are allowed for."""

    @property
    def direction(self) -> int:
        return 1 if self.after > self.before else -1

    def sides(self, steps: Ints) -> tuple[slice, slice]:
        """The places, among steps that are in order, of the earlier side and of the later one."""
        first, split, end = np.searchsorted(steps, [self.first, self.split, self.last + 1]).tolist()
        return slice(first, split), slice(split, end)

    @property
    def size(self) -> float:
        """From 0 to 1, on the arcsine scale, where 0% to 10% is about as large as 35% to 65%."""
        return abs(math.asin(math.sqrt(self.after)) - math.asin(math.sqrt(self.before))) * 2 / math.pi


@dataclass(frozen=True)
class Ramp:
    """A series is level before the step `start`, then moves, and is level again from the step `end` on."""

    start: int
    end: int


def bin_starts(steps: Ints, most: int = MAX_BINS) -> Ints:
    """The first step of each bin. Bins are finer near the end, since the latest change matters most."""
    distinct = np.unique(steps)
    if len(distinct) <= most:
        return distinct
    even = np.linspace(0, len(distinct), most - 4, endpoint=False)
    late = len(distinct) - even[1] * np.array([1.5, 0.5, 0.25, 0.125])
    chosen: Ints = distinct[np.unique(np.concatenate([even, late]).astype(int))]
    return chosen


def find_changes(
    steps: Ints, series: sparse.csc_array, covariates: Floats, strictness: float = 0
) -> list[Change]:
    """The clearest rise and the clearest fall of each column, unless they are chance or trivial.

    `covariates` has a row for each group, and what they explain is no change. `strictness` is added to
    the deviance that a change needs, which rises by itself with the number of columns.
    """
    starts = bin_starts(steps)
    bins = np.searchsorted(starts, steps, side="right") - 1
    by_bin = sparse.csr_array((np.ones(len(steps)), (bins, np.arange(len(steps)))))
    counts = np.bincount(bins).astype(float)
    windows = _windows(counts)
    if not len(windows) or not series.shape[1]:
        return []
    sums, squares = (by_bin @ series).toarray(), (by_bin @ series.power(2)).toarray()

    # A cheap screen first: the share of a series' variance that each comparison accounts for.
    contrasts = _contrasts(windows, counts)
    variation = squares.sum(0) - sums.sum(0) ** 2 / len(steps)
    screen = np.abs(contrasts.astype(np.float32) @ sums.astype(np.float32)).max(0) ** 2
    screen = screen / np.maximum(variation, 1e-6) * len(steps)
    chosen = np.argsort(-screen, kind="stable")[: min(MAX_CANDIDATES, np.count_nonzero(screen > 7))]
    sums, squares = sums[:, chosen], squares[:, chosen]

    before, after, evidence = _compare(windows, counts, sums, squares)
    if len(counts) >= MANY_BINS:
        evidence = np.minimum(evidence, _evidence_across_bins(windows, counts, sums, contrasts))
    unexplained = np.ones_like(evidence)
    if covariates.shape[1]:
        centred = covariates - covariates.mean(0)
        inverse, overlap = np.linalg.pinv(centred.T @ centred), contrasts @ (by_bin @ centred)
        raw = contrasts @ sums
        adjusted = raw - overlap @ inverse @ (series[:, chosen].T @ centred).T
        information = 1 - np.sum(overlap @ inverse * overlap, axis=1, keepdims=True)
        kept = np.divide(adjusted, raw, out=np.zeros_like(raw), where=(raw != 0) & (information > 0.05))
        unexplained = np.clip(kept.clip(0) ** 2 / np.maximum(information, 0.05), 0, 1)
    low, high = np.minimum(before, after), np.maximum(before, after)
    near_an_end = (low < high / 5) | (1 - high < (1 - low) / 5)
    matters = (high - low) * np.sqrt(unexplained) >= np.where(near_an_end, 0.04, 0.1)
    evidence = np.where(matters, evidence * unexplained, 0)

    needed = NEEDED_DEVIANCE + 2 * math.log(series.shape[1]) + strictness
    lasts = np.append(starts[1:] - 1, steps.max())
    changes = []
    for signed in (np.where(after > before, evidence, 0), np.where(after < before, evidence, 0)):
        for column in np.flatnonzero(signed.max(0, initial=0) > needed):
            best = signed[:, column].argmax()
            first, split, end = windows[best]
            place = int(chosen[column]), int(starts[first]), int(starts[split]), int(lasts[end - 1])
            levels = (float(each[best, column]) for each in (before, after, unexplained))
            changes.append(Change(*place, *levels))
    return changes


def _windows(counts: Floats) -> Ints:
    """Rows of three bins: where the earlier side begins, where the later side begins, and where it ends."""
    size = len(counts)
    splits, reaches = np.arange(1, size), (size, max(2, size // 3), max(2, size // 8))
    windows = [
        np.stack([np.maximum(splits - back, 0), splits, np.minimum(splits + ahead, size)], axis=1)
        for back in reaches
        for ahead in reaches
    ]
    distinct = np.unique(np.concatenate(windows), axis=0)
    groups = np.diff(np.append(0, np.cumsum(counts))[distinct], axis=1)
    # One odd step is not a change.
    is_wide = np.diff(distinct, axis=1).min(1, initial=2) >= (2 if size >= MANY_BINS else 1)
    kept: Ints = distinct[is_wide & (groups.min(1, initial=2**30) >= MIN_GROUPS_A_SIDE)]
    return kept


def _contrasts(windows: Ints, counts: Floats) -> Floats:
    """For each window, the weight of a group in each bin. They sum to 0, and their squares to 1."""
    bins = np.arange(len(counts))
    earlier = (bins >= windows[:, :1]) & (bins < windows[:, 1:2])
    later = (bins >= windows[:, 1:2]) & (bins < windows[:, 2:])
    weights = later / (later @ counts)[:, None] - earlier / (earlier @ counts)[:, None]
    return np.asarray(weights / np.sqrt(weights**2 @ counts)[:, None])


def _compare(windows: Ints, counts: Floats, sums: Floats, squares: Floats) -> tuple[Floats, Floats, Floats]:
    """The means of both sides of each window, and the quasi-binomial deviance between them."""

    def sides(values: Floats) -> Floats:
        totals = np.vstack([np.zeros_like(values[:1]), np.cumsum(values, axis=0)]).astype(np.float32)
        return np.diff(totals[windows.T], axis=0)

    groups, total = sides(counts[:, None]), sides(sums)
    means = np.clip(total / groups, 0, 1)
    pooled = total.sum(0) / groups.sum(0)
    deviance = 2 * (groups * (_log_likelihood(means, means) - _log_likelihood(means, pooled))).sum(0)
    # Where a group's rollouts agree, as they do on a word of their prompt, the dispersion is 1 and they count
    # as one. Where each goes its own way, they count for more. The added constant keeps rare words cautious.
    scatter = np.maximum((sides(squares) - total * means).sum(0), 0)
    dispersion = (scatter + 0.6) / ((total * (1 - means)).sum(0).clip(0) + 0.6)
    return means[0], means[1], deviance / dispersion


def _evidence_across_bins(windows: Ints, counts: Floats, sums: Floats, contrasts: Floats) -> Floats:
    """The squared change over the noise between neighbouring bins, leaving out the jump at the cut itself.

    A policy wavers from step to step, and all the groups of a step share in that.
    """
    jumps = np.diff(sums / counts[:, None], axis=0) ** 2 / (1 / counts[1:] + 1 / counts[:-1])[:, None]
    noise = (jumps.sum(0) - jumps[windows[:, 1] - 1]) / (len(jumps) - 1)
    caution = 1 + 14 / len(counts)  # Few bins give only a rough idea of the noise.
    return np.asarray((contrasts @ sums) ** 2 / np.maximum(noise * caution, 1e-9))


def _log_likelihood(observed: Floats, expected: Floats, margin: float = 1e-6) -> Floats:
    expected = np.clip(expected, margin, 1 - margin)
    likelihood: Floats = observed * np.log(expected) + (1 - observed) * np.log1p(-expected)
    return likelihood


def fit_ramp(steps: Ints, values: Floats, change: Change) -> Ramp:
    """Where the change began. The best cut lies in the middle of a gradual change, which is too late."""
    inside = (steps >= change.first) & (steps <= change.last) & np.isfinite(values)
    starts = bin_starts(steps[inside])
    bins = np.searchsorted(starts, steps[inside], side="right") - 1
    counts = np.bincount(bins)
    means = np.bincount(bins, values[inside]) / counts
    times = np.bincount(bins, steps[inside] - starts[0]) / counts

    last_level, arrived = np.triu_indices(len(starts), 1)
    shapes = np.clip((times - times[last_level, None]) / (times[arrived] - times[last_level])[:, None], 0, 1)
    centred = shapes - (shapes @ counts / counts.sum())[:, None]
    slopes = centred @ (means * counts) / (centred**2 @ counts)
    fitted = means @ counts / counts.sum() + slopes[:, None] * centred
    likelihood = np.where(slopes * change.direction > 0, _log_likelihood(means, fitted, 0.01) @ counts, -1e18)
    best = fitted[likelihood.argmax()][bins].clip(0.01, 0.99)
    dispersion = (np.sum((values[inside] - best) ** 2) + 0.1) / (np.sum(best * (1 - best)) + 0.1)
    # With few groups many ramps fit about as well, and their median is steadier than the best of them.
    weights = np.exp((likelihood - likelihood.max()) / dispersion) / (arrived - last_level)
    start, end = (
        starts[np.searchsorted(np.cumsum(np.bincount(each, weights)), weights.sum() / 2)]
        for each in (last_level + 1, arrived)
    )
    # In a long run a bin is many steps, so a quick change is fitted again from closer up.
    near = np.searchsorted(starts, [start, end]) + np.array([-4, 4])
    is_coarse = len(starts) < len(np.unique(steps[inside]))
    if is_coarse and near[0] > 0 and near[1] < min(len(starts), near[0] + len(starts) // 3):
        return fit_ramp(steps, values, replace(change, first=int(starts[near[0]]), last=int(starts[near[1]])))
    return Ramp(int(start), int(end))


def ranks(values: Floats) -> Floats:
    """Each value's place among the others, from 0 to 1, so that any measure can be a series."""
    ordered = np.sort(values[np.isfinite(values)])
    places = np.searchsorted(ordered, values) + np.searchsorted(ordered, values, side="right")
    return np.where(np.isfinite(values), places / (2 * max(1, len(ordered))), np.nan)
