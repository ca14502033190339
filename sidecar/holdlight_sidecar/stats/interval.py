"""The interval for a mean of paired differences, by whichever method keeps its coverage."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from holdlight_sidecar.stats.bootstrap import Floats, percentile_interval

BOOTSTRAP = "percentile bootstrap"
ADJUSTED = "adjusted t interval"
ENOUGH_DIFFERING = 30


@dataclass(frozen=True)
class Interval:
    low: float
    high: float
    method: str

    @property
    def direction(self) -> int:
        return (self.low > 0) - (self.high < 0)


@dataclass(frozen=True)
class Design:
    """All that decides an interval, apart from the differences."""

    clusters: NDArray[np.intp]
    """Each case's cluster, numbered from 0."""
    span: float
    """The width of the range of scores."""
    confidence: float
    tail: float

    def interval(self, differences: Floats) -> Interval:
        totals, sizes = self._units(differences)
        # Resampling cannot imagine what it has not seen: enough must differ from 0 and from the typical.
        typical = np.median(totals / sizes)
        if min(_differing(totals), _differing(totals - typical * sizes)) >= ENOUGH_DIFFERING:
            return Interval(*percentile_interval(totals, sizes, self.tail), BOOTSTRAP)
        return self._adjusted(totals, sizes)

    def standard_error(self, differences: Floats) -> float:
        return _standard_error(*self._units(differences))

    def _units(self, differences: Floats) -> tuple[Floats, Floats]:
        totals = np.bincount(self.clusters, differences).astype(np.float64, copy=False)
        return totals, np.bincount(self.clusters).astype(np.float64)

    def _adjusted(self, totals: Floats, sizes: Floats) -> Interval:
        """Adds one imagined gain and one imagined loss: Bonett and Price's adjustment, for any scores."""
        from scipy.special import stdtrit  # A third of a second, which a large comparison need not pay.

        size = float(sizes.mean())
        extreme = float(np.abs(totals / sizes).max())
        # Where most units tie, the few that differ say little about how large a difference can be.
        if 2 * np.count_nonzero(totals) < len(totals):
            extreme = self.span
        freedom = max(1.0, sizes.sum() ** 2 / np.square(sizes).sum() - 1)
        totals, sizes = np.append(totals, [extreme * size, -extreme * size]), np.append(sizes, [size, size])
        centre = float(totals.sum() / sizes.sum())
        margin = float(stdtrit(freedom, (1 + self.confidence) / 2)) * _standard_error(totals, sizes)
        return Interval(centre - margin, centre + margin, ADJUSTED)


def number_clusters(labels: Iterable[Hashable]) -> NDArray[np.intp]:
    """Numbers each case's cluster from 0. A case whose label is None is a cluster of its own."""
    numbers: dict[Hashable, int] = {}
    keys = (object() if label is None else label for label in labels)
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], np.intp)


def _differing(values: Floats) -> float:
    """How many are not zero. Small ones count for less, because a few large ones decide the mean."""
    return float(np.abs(values).sum() ** 2 / np.square(values).sum()) if values.any() else 0.0


def _standard_error(totals: Floats, sizes: Floats) -> float:
    """Cluster-robust, corrected for leverage; sd / sqrt(n) where each case is its own cluster."""
    cases = sizes.sum()
    residuals = totals - sizes * totals.sum() / cases
    return float(np.sqrt((residuals**2 / (1 - sizes / cases)).sum()) / cases)
