"""The frozen set as the rule sees it: scores from 0 (worst) to 1 (best), in clusters and slices."""

from collections.abc import Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from holdlight_sidecar.stats.hold.values import Design, Difference, Floats, Indices, Mask, Read

WHOLE = 0  # the group that holds every case; slices are groups 1 and up
_Share = TypeVar("_Share", float, Floats)


class Layout:
    def __init__(self, design: Design) -> None:
        self.design = design
        self.span = design.high - design.low
        self._worst = design.low if design.higher_is_better else design.high
        self._stretch = self.span if design.higher_is_better else -self.span
        self.kept: Mask = np.ones(design.cases, bool)
        self.kept[list(design.excluded)] = False
        self.clusters = _shared_clusters(design.clusters)
        self.slice_names, self.slice_of = _number_slices(design.slices, design.cases)
        self.groups = 1 + len(self.slice_names)
        order = np.argsort(self.slice_of, kind="stable")
        self._slice_cases = np.split(order, np.searchsorted(self.slice_of[order], range(1, self.groups)))

    def cases_in(self, group: int) -> Indices | slice:
        return slice(None) if group == WHOLE else self._slice_cases[group]

    def by_group(self, values: Floats) -> Floats:
        """Sums over the whole set and over each slice."""
        if self.groups == 1:
            return np.array([values.sum()])
        sums = np.bincount(self.slice_of, values, self.groups).astype(float)
        sums[WHOLE] = sums.sum()
        return sums

    def shares(self, read: Read) -> Floats:
        """A read's scores on the rule's scale; NaN where there is no evidence."""
        usable = read.asked & self.kept & np.isfinite(read.scores)
        return np.where(usable, (read.scores - self._worst) / self._stretch, np.nan)

    def score(self, share: _Share) -> _Share:
        return self._worst + share * self._stretch

    def difference(self, drop: float, margin: float, cases: int) -> Difference:
        ends = [-min(max(end, -1.0), 1.0) * self._stretch for end in (drop - margin, drop + margin)]
        return Difference(0.0 - drop * self._stretch, min(ends), max(ends), cases)


def _shared_clusters(clusters: NDArray[np.integer] | None) -> Indices | None:
    """Clusters numbered from 0, or None if every case stands alone."""
    if clusters is None:
        return None
    names, numbers = np.unique(clusters, return_inverse=True)
    return numbers if len(names) < len(numbers) else None


def _number_slices(slices: Sequence[str | None] | None, cases: int) -> tuple[list[str], Indices]:
    labels = set(() if slices is None else slices)
    if slices is None or len(labels) < 2:  # a slice that is the whole set adds nothing
        return [], np.zeros(cases, np.intp)
    names = sorted(label for label in labels if label is not None)
    numbers: dict[str | None, int] = {name: group for group, name in enumerate(names, 1)}
    return names, np.array([numbers.get(label, WHOLE) for label in slices], np.intp)
