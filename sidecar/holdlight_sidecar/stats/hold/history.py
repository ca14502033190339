"""A run's past scores, as running totals for each case, so that any window of reads is one subtraction.

A *position* counts reads: window (a, b) holds the reads numbered a to b − 1, and the baseline is (0, 1).
Totals are kept at every recent position and at ever fewer old ones, so they grow with the log of the run.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from holdlight_sidecar.stats.hold.values import Design, Floats, Indices, Mask, Read

Window = tuple[int, int]
BASELINE = 0, 1
WHOLE = 0  # the group that holds every case; slices are groups 1 and up
COUNT, SUM, SQUARES = range(3)
DENSE = 32  # positions this recent are all kept
FADE = 1 - 1 / DENSE  # noise is averaged over about as many reads
TINY = 1e-12


def is_kept(position: int, reads: int) -> bool:
    """Whether every run of this length has totals there. Past DENSE, four are kept each time age doubles."""
    age = reads - position
    return age <= DENSE or position % (1 << ((age - 1).bit_length() - 3)) == 0


class Layout:
    """A set as the rule sees it: scores from 0 (worst) to 1 (best), in clusters and groups."""

    def __init__(self, design: Design) -> None:
        self.design = design
        self.span = design.high - design.low
        self.worst = design.low if design.higher_is_better else design.high
        self.stretch = self.span if design.higher_is_better else -self.span
        self.included: Mask = np.ones(design.cases, bool)
        self.included[list(design.excluded)] = False
        self.clusters: Indices | None = None  # stays None if every case stands alone
        if design.clusters is not None:
            names, numbers = np.unique_inverse(design.clusters)
            self.clusters = numbers if len(names) < len(numbers) else None
        labels = set(design.slices or ())  # a slice that is the whole set adds nothing
        self.slice_names = sorted(name for name in labels if name is not None) if len(labels) > 1 else []
        self.groups = 1 + len(self.slice_names)
        groups: dict[str | None, int] = {name: group for group, name in enumerate(self.slice_names, 1)}
        self._group_of = np.array([groups.get(name, WHOLE) for name in design.slices or ()], np.intp)
        order = np.argsort(self._group_of, kind="stable")
        self._slice_cases = np.split(order, np.searchsorted(self._group_of[order], range(1, self.groups)))

    def cases_in(self, group: int) -> Indices | slice:
        return slice(None) if group == WHOLE else self._slice_cases[group]

    def by_group(self, values: Floats | Mask) -> Floats:
        """Sums over the whole set and over each slice."""
        if self.groups == 1:
            return np.array([values.sum()], float)
        sums = np.bincount(self._group_of, values, self.groups).astype(float)
        sums[WHOLE] = sums.sum()
        return sums

    def shares(self, read: Read) -> Floats:
        """A read's scores on the rule's scale; NaN where there is no evidence.

        A case that stands for others carries their points too, so each case's expected share is its own.
        """
        shares = (read.scores - self.worst) / self.stretch
        if read.weights is not None:
            shares = np.where(read.weights, read.weights * shares, 0.0)
        return np.where(read.asked & self.included & np.isfinite(shares), shares, np.nan)

    def score(self, share: float) -> float:
        """The same score in the user's units."""
        return self.worst + share * self.stretch


@dataclass(frozen=True)
class History:
    """The scored reads of one run. It is never changed, so a read can be tried without being recorded."""

    layout: Layout
    positions: tuple[int, ...]
    totals: tuple[Floats, ...]  # at each position: [COUNT | SUM | SQUARES, case]
    groups: Floats  # [COUNT | SUM, group, position], as if every read had been of the same cases
    latest: Floats  # each case's latest score
    ease: Floats  # [COUNT | SUM, case] of how far each case has scored above its read's level
    noise: float = TINY  # the variance of one score about its case's level, allowing for clusters
    latest_noise: float = TINY  # the same, from the latest read alone
    changes: tuple[float, float, float] = (0, 0, 0)  # fading sums of squares by case, by cluster; their count
    usual_unscorable: float = 1.0

    @classmethod
    def empty(cls, layout: Layout) -> "History":
        cases = layout.design.cases
        groups, latest = np.zeros((2, layout.groups, 1)), np.full(cases, np.nan)
        return cls(layout, (0,), (np.zeros((3, cases)),), groups, latest, np.zeros((2, cases)))

    @property
    def reads(self) -> int:
        return self.positions[-1]

    @property
    def design_effect(self) -> float:
        """How many times clusters multiply the variance of a mean."""
        return max(self.changes[1] / max(self.changes[0], TINY), 1)

    def kept_before(self, position: int) -> int:
        """The latest kept position up to this one."""
        return self.positions[bisect_right(self.positions, position) - 1]

    def window(self, window: Window, group: int = WHOLE) -> Floats:
        """[COUNT | SUM | SQUARES, case of the group]."""
        first, last = (self.totals[bisect_left(self.positions, end)] for end in window)
        cases = self.layout.cases_in(group)
        return last[:, cases] - first[:, cases]

    def level(self, window: Window, group: int = WHOLE) -> float:
        """A group's mean score over a window."""
        first, last = (bisect_left(self.positions, end) for end in window)
        count, total = (self.groups[:, group, last] - self.groups[:, group, first]).tolist()
        return float(total / max(count, 1))

    def blocks(self, first: int, last: int, group: int) -> tuple[Indices, Floats, Floats]:
        """The stretches between the kept positions in a range: their edges, numbers of scores and levels."""
        kept = slice(bisect_left(self.positions, first), bisect_right(self.positions, last))
        totals = self.groups[:, group, kept]
        count, total = totals[:, 1:] - totals[:, :-1]
        return np.array(self.positions[kept]), count, total / np.maximum(count, 1)

    def with_read(self, shares: Floats, asked: Mask) -> "History":
        seen = ~np.isnan(shares)
        scores = np.where(seen, shares, 0.0)
        cells = np.array([seen, scores, scores * scores])
        tally = self._tally(seen, scores)
        ease = self.ease + cells[:SQUARES]
        ease[SUM] -= seen * (tally[SUM, WHOLE] / max(tally[COUNT, WHOLE], 1))
        now = self._changes(shares)
        by_case, by_cluster, pairs = (FADE * old + new for old, new in zip(self.changes, now, strict=True))
        tried = max(int(np.count_nonzero(asked & self.layout.included)), 1)
        failed = 1 - np.count_nonzero(seen) / tried
        # The lowest share so far is a lucky one, so a later read lowers the mark only past its own noise.
        luck = 2 * (failed * (1 - failed) / tried) ** 0.5 if self.reads else 0.0
        return History(
            self.layout,
            (*self.positions, self.reads + 1),
            (*self.totals, self.totals[-1] + cells),
            np.concatenate([self.groups, self.groups[:, :, -1:] + tally[:, :, None]], axis=2),
            latest=np.where(seen, shares, self.latest),
            ease=ease,
            noise=max(by_case, by_cluster, TINY) / max(2 * pairs, 1),
            latest_noise=max(now[0], now[1], TINY) / max(2 * now[2], 1),
            changes=(by_case, by_cluster, pairs),
            usual_unscorable=min(self.usual_unscorable, float(failed + luck)),
        )

    def thinned(self, pinned: Collection[int]) -> "History":
        kept = [k for k, p in enumerate(self.positions) if p in pinned or is_kept(p, self.reads)]
        positions, totals = (tuple(self.positions[k] for k in kept), tuple(self.totals[k] for k in kept))
        return replace(self, positions=positions, totals=totals, groups=self.groups[:, :, kept])

    def _tally(self, seen: Mask, scores: Floats) -> Floats:
        """A read's group totals on the scale of the baseline's cases.

        Otherwise an easy part of the set, or easy cases that joined it later, would look like a high level.
        """
        by_group = self.layout.by_group
        if not self.reads or (seen.all() and self.totals[1][COUNT].all()):
            return np.array([by_group(seen), by_group(scores)])
        known, original = self.ease[COUNT] > 0, self.totals[1][COUNT]
        ease = self.ease[SUM] / np.maximum(self.ease[COUNT], 1)
        count = by_group(seen & known)
        total = by_group((seen & known) * (scores - ease))
        originals = by_group(original)
        usual = np.where(originals > 0, by_group(original * ease), by_group(ease))
        usual /= np.where(originals > 0, originals, np.maximum(by_group(known), 1))
        return np.where(count > 0, [count, total + count * usual], [by_group(seen), by_group(scores)])

    def _changes(self, shares: Floats) -> tuple[float, float, float]:
        change = shares - self.latest
        paired = ~np.isnan(change)
        change = change[paired]
        if len(change) < 2:
            return 0.0, 0.0, 0
        change -= change.sum() / len(change)
        clusters = self.layout.clusters
        by_cluster = change if clusters is None else np.bincount(clusters[paired], change)
        return float(change @ change), float(by_cluster @ by_cluster), len(change)
