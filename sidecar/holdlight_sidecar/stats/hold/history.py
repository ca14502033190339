"""A run's past as running totals per case, so that any window of reads is one subtraction.

A *position* counts reads: window (a, b) holds the reads numbered a to b − 1, and the baseline is (0, 1).
Totals are kept at every recent position and at ever fewer old ones, so they grow with the log of the run.
"""

from bisect import bisect_right
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from holdlight_sidecar.stats.hold.layout import WHOLE, Layout
from holdlight_sidecar.stats.hold.values import Floats, Mask

Window = tuple[int, int]
COUNT, SUM, SQUARES = range(3)
DENSE = 32  # positions this recent are all kept
FADE = 1 - 1 / DENSE  # noise is averaged over about as many reads
TINY = 1e-12


def stride(age: int) -> int:
    """Positions of this age are kept if they are multiples of this: four each time the age doubles."""
    return 1 if age <= DENSE else 1 << ((age - 1).bit_length() - 3)


@dataclass(frozen=True)
class _Totals:
    cases: Floats  # [COUNT | SUM | SQUARES, case]
    groups: Floats  # [COUNT | SUM, group], each score less its case's ease
    jitter: Floats  # recent squared changes between readings, by case and by cluster, and their number
    usual_unscorable: float


@dataclass(frozen=True)
class History:
    """Never changed in place, so a read can be tried without being recorded."""

    layout: Layout
    totals: dict[int, _Totals]
    latest: Floats  # each case's latest score
    lead: Floats  # [COUNT | SUM, case] of how far each case has scored above its read's level

    @classmethod
    def empty(cls, layout: Layout) -> "History":
        cases = layout.design.cases
        start = _Totals(np.zeros((3, cases)), np.zeros((2, layout.groups)), np.zeros(3), 1.0)
        return cls(layout, {0: start}, np.full(cases, np.nan), np.zeros((2, cases)))

    @cached_property
    def positions(self) -> tuple[int, ...]:
        return tuple(self.totals)

    @property
    def reads(self) -> int:
        return self.positions[-1]

    @cached_property
    def groups(self) -> Floats:
        """[COUNT | SUM, group, kept position]."""
        return np.array([totals.groups for totals in self.totals.values()]).transpose(1, 2, 0)

    @cached_property
    def known(self) -> Floats:
        """For each group, how many of its cases have ever been scored."""
        return self.layout.by_group(np.sign(self.totals[self.reads].cases[COUNT]))

    @cached_property
    def noise(self) -> float:
        """The variance of one score about its case's level, allowing for clusters."""
        by_case, by_cluster, pairs = self.totals[self.reads].jitter.tolist()
        return float(max(by_case, by_cluster, TINY) / max(2 * pairs, 1))

    @cached_property
    def design_effect(self) -> float:
        """How many times clusters multiply that variance."""
        by_case, by_cluster, _ = self.totals[self.reads].jitter.tolist()
        return float(max(by_cluster / max(by_case, TINY), 1))

    @property
    def usual_unscorable(self) -> float:
        return self.totals[self.reads].usual_unscorable

    def kept_before(self, position: int) -> int:
        """The latest kept position up to this one."""
        return self.positions[bisect_right(self.positions, position) - 1]

    def last(self, reads: int) -> Window:
        """The last reads: this many, or as few more as can be told apart."""
        return self.kept_before(max(self.reads - reads, 0)), self.reads

    def window(self, window: Window, group: int = WHOLE) -> Floats:
        """[COUNT | SUM | SQUARES, case of the group]."""
        cases = self.layout.cases_in(group)
        return self.totals[window[1]].cases[:, cases] - self.totals[window[0]].cases[:, cases]

    def level(self, window: Window, group: int) -> tuple[float, float]:
        """A group's mean score over a window, and the number of scores in it."""
        count, total = (self.totals[window[1]].groups - self.totals[window[0]].groups)[:, group].tolist()
        return total / max(count, 1), count

    def with_read(self, shares: Floats, asked: Mask) -> "History":
        seen = ~np.isnan(shares)
        scores = np.where(seen, shares, 0.0)
        cells = np.array([seen, scores, scores * scores])
        groups = self._tally(cells)
        last = self.totals[self.reads]
        tried = max(np.count_nonzero(asked & self.layout.kept), 1)
        failed = 1 - groups[COUNT, 0] / tried
        # The lowest share so far is a lucky one, so a later read lowers the mark only past its own noise.
        luck = 2 * (failed * (1 - failed) / tried) ** 0.5 if self.reads else 0.0
        totals = _Totals(
            last.cases + cells,
            last.groups + groups,
            last.jitter * FADE + self._changes(shares),
            min(last.usual_unscorable, float(failed + luck)),
        )
        lead = self.lead + cells[:SQUARES]
        lead[SUM] -= cells[COUNT] * (groups[SUM, 0] / max(groups[COUNT, 0], 1))
        latest = np.where(seen, shares, self.latest)
        return History(self.layout, {**self.totals, self.reads + 1: totals}, latest, lead)

    def thinned(self, pinned: Collection[int]) -> "History":
        reads = self.reads
        old = [p for p in self.positions[:-DENSE] if p % stride(reads - p) and p not in pinned]
        return replace(self, totals={p: t for p, t in self.totals.items() if p not in old}) if old else self

    def until(self, position: int) -> "History":
        totals = {p: totals for p, totals in self.totals.items() if p <= position}
        return replace(self, totals=totals, latest=np.full_like(self.latest, np.nan))

    def without_excluded(self) -> "History":
        kept = self.layout.kept
        history = replace(self, lead=self.lead * kept)
        cases = {position: totals.cases * kept for position, totals in self.totals.items()}
        totals = {
            p: replace(t, cases=cases[p], groups=history._tally(cases[p])) for p, t in self.totals.items()
        }
        return replace(history, totals=totals)

    def _tally(self, cells: Floats) -> Floats:
        """Group totals as if every known case had been read, so that an easy subset is not a high level."""
        layout, known = self.layout, self.lead[COUNT]
        count, total = layout.by_group(cells[COUNT]), layout.by_group(cells[SUM])
        if cells[COUNT].min() < cells[COUNT].max():
            ease = self.lead[SUM] / np.maximum(known, 1)
            usual = layout.by_group(ease) / np.maximum(layout.by_group(np.sign(known + cells[COUNT])), 1)
            total += count * usual - layout.by_group(cells[COUNT] * ease)
        return np.array([count, total])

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
