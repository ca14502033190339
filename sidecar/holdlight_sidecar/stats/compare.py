"""A paired comparison of two reads: is there a measured difference, and how easily could that change?"""

from bisect import bisect_left
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import compress

import numpy as np
from numpy.typing import ArrayLike

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.stats.bootstrap import Floats, seeded_tail
from holdlight_sidecar.stats.interval import Design, Interval, number_clusters
from holdlight_sidecar.stats.power import cases_needed, critical_value

RESAMPLES = 20_000


@dataclass(frozen=True)
class Comparison:
    n: int
    """Cases scored on both sides."""
    mean_a: float
    mean_b: float
    delta: float
    """The mean of A minus B."""
    ci_low: float
    ci_high: float
    confidence: float
    method: str
    sd: float
    """Of the per-case differences."""
    resolved: bool
    """Whether the interval excludes zero."""
    better: int
    """Cases where A scored higher."""
    worse: int
    clusters: int | None
    cases_needed: int | None
    """To resolve a true difference of `delta` with 80% power; None if `delta` is zero."""
    fragility: int | None
    """The fewest cases whose relabelling changes the conclusion; None if no relabelling can."""


def compare(
    a: ArrayLike,
    b: ArrayLike,
    *,
    clusters: Sequence[Hashable] | None = None,
    confidence: float = 0.95,
    resamples: int = RESAMPLES,
    seed: int = 0,
) -> Comparison:
    """Compare two scores for each case, given in the same order. A case with NaN on a side is left out.

    Cases that share a label in `clusters` are resampled together; None is a cluster of its own.
    """
    first, second = np.asarray(a, np.float64), np.asarray(b, np.float64)
    if (
        first.ndim != 1
        or first.shape != second.shape
        or (clusters is not None and len(clusters) != len(first))
    ):
        raise InputError("a, b and clusters need one value for each case, in the same order")
    if (np.abs([first, second]) > 1e100).any():
        raise InputError("a score is infinite or nearly so; use NaN for a case that could not be scored")
    if not 0.5 <= confidence <= 0.999 or resamples < 1000 or seed < 0:
        raise InputError("give a confidence from 0.5 to 0.999, 1,000 resamples or more and a seed from 0 up")
    scored = ~(np.isnan(first) | np.isnan(second))
    first, second = first[scored], second[scored]
    units = np.arange(len(first)) if clusters is None else number_clusters(compress(clusters, scored))
    if not units.any():
        what = "cases" if clusters is None else "clusters"
        raise InputError(f"fewer than two {what} are scored on both sides; a comparison needs more")

    span = _span(np.concatenate([first, second]))
    differences = first - second
    differences[np.isclose(first, second, rtol=1e-7, atol=1e-100)] = 0  # One score, once stored as float32.
    design = Design(units, span, confidence, seeded_tail(confidence, resamples, seed))
    interval = design.interval(differences)
    delta = float(differences.mean())
    delta = delta if abs(delta) > 1e-12 * np.abs(differences).max() else 0.0
    limit = span if _is_share(first) and _is_share(second) else np.inf
    return Comparison(
        n=len(differences),
        mean_a=float(first.mean()),
        mean_b=float(second.mean()),
        delta=delta,
        ci_low=max(interval.low, -limit),
        ci_high=min(interval.high, limit),
        confidence=confidence,
        method=interval.method,
        sd=float(differences.std(ddof=1)),
        resolved=interval.direction != 0,
        better=int((differences > 0).sum()),
        worse=int((differences < 0).sum()),
        clusters=None if clusters is None else int(units.max()) + 1,
        cases_needed=_cases_needed(differences, design, interval) if delta else None,
        fragility=_fragility(differences, design, interval.direction),
    )


def _is_share(scores: Floats) -> bool:
    return bool(scores.min() >= 0 and scores.max() <= 1)


def _span(scores: Floats) -> float:
    """Scores that fit in 0 to 1 are taken to have that range; others, the range that was seen."""
    return 1.0 if _is_share(scores) else float(np.ptp(scores) or abs(scores[0]))


def _cases_needed(differences: Floats, design: Design, interval: Interval) -> int:
    count, delta, alpha = len(differences), abs(float(differences.mean())), 1 - design.confidence
    needed = cases_needed(design.standard_error(differences) * count**0.5, delta, alpha=alpha)
    if needed <= count and not interval.direction:
        # A handful of cases can understate their own spread; the interval has allowed for that.
        error = (interval.high - interval.low) / 2 / critical_value(alpha)
        return max(count + 1, cases_needed(error * count**0.5, delta, alpha=alpha))
    return needed


def _fragility(differences: Floats, design: Design, direction: int) -> int | None:
    """Relabels the cases that matter most first, and judges each outcome as `compare` itself would."""
    toward = -direction or (1 if differences.sum() >= 0 else -1)
    order = np.argsort(toward * differences, kind="stable")
    # To show a difference, a modest relabelling can do more than an extreme one, which adds spread.
    sizes = {design.span} if direction else {design.span, float(np.abs(differences).max()) or design.span}

    def changes(count: int) -> bool:
        relabelled = differences.copy()
        for size in sizes:
            relabelled[order[:count]] = toward * size
            if design.interval(relabelled).direction != direction:
                return True
        return False

    too_few, enough = 0, 1
    while not changes(enough):
        if enough == len(order):
            return None
        too_few, enough = enough, min(2 * enough, len(order))
    return bisect_left(range(enough), True, lo=too_few + 1, key=changes)
