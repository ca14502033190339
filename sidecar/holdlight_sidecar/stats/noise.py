"""Where a read's noise comes from: the grader, the sampling or the cases."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import ArrayLike, NDArray

from holdlight_sidecar.errors import InputError

Source = Literal["grader", "sampling", "cases"]
_ADVICE: dict[Source | None, str] = {
    "grader": "Make the judge deterministic, or grade each completion several times: grading adds most.",
    "sampling": "Take more samples of each case: sampling adds the most.",
    "cases": "Add cases: their difficulty varies the most, and no regrading or resampling reduces that.",
    None: "Every score was the same, so there is no noise to reduce.",
}


@dataclass(frozen=True)
class Noise:
    """The variance that each source adds to one score. A source with no repeats is None, and is
    counted in the next: the grader in sampling, sampling in the cases."""

    grader: float | None
    sampling: float | None
    cases: float
    n: int
    """Cases with a score."""

    def contributions(self, samples: int = 1, gradings: int = 1) -> dict[Source, float]:
        """The variance that each source adds to a case's mean, in a read with these repeats."""
        return {
            "grader": (self.grader or 0.0) / (samples * gradings),
            "sampling": (self.sampling or 0.0) / samples,
            "cases": self.cases,
        }

    def standard_error(self, cases: int | None = None, samples: int = 1, gradings: int = 1) -> float:
        """Of a read's mean score."""
        return float(np.sqrt(sum(self.contributions(samples, gradings).values()) / (cases or self.n)))

    def repeat_error(self, cases: int | None = None, samples: int = 1, gradings: int = 1) -> float:
        """Of the paired difference between two reads of one checkpoint, where case difficulty cancels."""
        parts = self.contributions(samples, gradings)
        return float(np.sqrt(2 * (parts["grader"] + parts["sampling"]) / (cases or self.n)))

    def remedy(self, samples: int = 1, gradings: int = 1) -> Source | None:
        """The source that adds the most to a read with these repeats."""
        parts = self.contributions(samples, gradings)
        return max(parts, key=parts.__getitem__) if any(parts.values()) else None

    def advice(self, samples: int = 1, gradings: int = 1) -> str:
        return _ADVICE[self.remedy(samples, gradings)]


def split_noise(scores: ArrayLike) -> Noise:
    """Nested variance components of scores[cases, samples, gradings], by moments. NaN is unscorable."""
    grades = np.asarray(scores, np.float64)
    if grades.ndim != 3 or np.isinf(grades).any():
        raise InputError("give finite scores, or NaN, in an array of cases by samples by gradings")
    grader, sample_means, carried = _level(grades, np.zeros_like(grades))
    sampling, case_means, carried = _level(sample_means, carried)
    cases, _, _ = _level(case_means[None], carried[None])
    if cases is None:
        raise InputError("fewer than two cases were scored; the split needs more")
    return Noise(grader, sampling, cases, int(np.isfinite(case_means).sum()))


def _level(
    values: NDArray[np.float64], carried: NDArray[np.float64]
) -> tuple[float | None, NDArray[np.float64], NDArray[np.float64]]:
    """Pools the variance along the last axis, less what each value `carried` up from the levels below.

    Returns that component, the means along the axis, and the variance that each mean carries on.
    """
    present = ~np.isnan(values)
    counts = present.sum(axis=-1)
    divisor = np.maximum(counts, 1)
    means = np.nansum(values, axis=-1) / divisor
    inherited = np.where(present, carried, 0).sum(axis=-1) / divisor
    freedom = divisor - 1
    component = None
    if freedom.any():
        squares = np.nansum((values - means[..., None]) ** 2)
        variance = float((squares - (inherited * freedom).sum()) / freedom.sum())
        component = variance if variance > 1e-20 * np.nanmax(values**2) else 0.0
    return component, np.where(counts > 0, means, np.nan), (inherited + (component or 0.0)) / divisor
