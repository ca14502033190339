"""What goes into the hold rule and what comes out. Every float that comes out is finite."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]
Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

ERROR = 0.05  # the share of healthy runs that may ever hold

State = Literal["clear", "unresolved", "hold"]
Gain = Literal["shown", "not_shown", "lost"]
Trend = Literal["rising", "level", "falling"]
Reason = Literal[
    "baseline",  # unresolved: nothing to compare with yet
    "within_tolerance",  # clear
    "too_few_cases",  # unresolved: the set, or the part of it that was read, is too small to tell
    "possible_fall",  # unresolved: the read is below the reference, but one of many looks may be by luck
    "unscorable",  # unresolved: cases that could not be scored may hide a drop
    "at_floor",  # unresolved: the reference and the read are within the tolerance of the worst score
    "fell",  # hold
    "slice_fell",  # hold
    "not_recovered",  # hold: an earlier hold stands until evidence lifts it
]


@dataclass(frozen=True)
class Design:
    """The frozen set and the promise to keep on it."""

    cases: int
    clusters: NDArray[np.integer] | None = None  # cases with the same number move together
    slices: Sequence[str | None] | None = None
    low: float = 0.0
    high: float = 1.0
    higher_is_better: bool = True
    tolerance: float = 0.05  # as a share of the range
    budget: float = 1.0  # the share of a full read's tokens that a read may take, on average
    seed: int = 0
    allowance: float = ERROR  # this monitor's share of the run's false-hold rate
    planned_reads: int | None = None  # with the baseline; a run may make more
    patience: int | None = None  # stop once a hold has lasted this many reads; None is the default rule
    pooled_sets: int = 1  # how many sets its cases come from
    excluded: Collection[int] = ()  # leaked cases, which are left out of the evidence


@dataclass(frozen=True)
class Read:
    """One checkpoint's scores. A case that was asked and is NaN was unscorable."""

    asked: Mask
    scores: Floats
    tokens: Floats | None = None  # what each case's samples took; without it, all cases cost the same
    weights: Indices | None = None  # the cases that each stands for, which is 0 if another was sampled for it

    @property
    def sampled(self) -> Mask:
        return self.asked if self.weights is None else self.asked & (self.weights > 0)


@dataclass(frozen=True)
class Difference:
    """Current minus earlier, in the user's units, with a 95% interval."""

    delta: float
    low: float
    high: float
    cases: int


@dataclass(frozen=True)
class SliceDifference:
    """One slice in this read, against the reference."""

    name: str
    difference: Difference
    level: float  # the slice's mean score in this read


@dataclass(frozen=True)
class Judgement:
    """A read's state and its evidence, in the user's units. None means there is nothing to say."""

    state: State
    reason: Reason
    score: float | None = None
    score_interval: tuple[float, float] | None = None
    reference: float | None = None
    reference_steps: tuple[int, int] | None = None
    versus_reference: Difference | None = None
    versus_baseline: Difference | None = None
    gain: Gain = "not_shown"
    gain_pending: bool = False  # the interval over the baseline is above zero, but one of many looks may be
    sustained_gain: Difference | None = None  # the recent reads that show a gain, if this one does not
    trend: Trend | None = None
    trend_since_step: int | None = None
    stop: bool = False  # hold: the run is not coming back
    reads_until_stop: int | None = None  # hold: how many more such reads would make it a stop, if any would
    climbing_back: bool = False  # hold: the fallen reads are rising
    stays_down: bool = False  # hold: it has collapsed or lasted, which is a stop unless a patience is set
    since_step: int | None = None  # hold: the first fallen step
    fall: Difference | None = None  # hold: the reads since then against the reference, in `slice` if set
    slice: str | None = None  # hold: the slice that caused it, if one did
    slices: tuple[SliceDifference, ...] = ()  # worst first
    resolvable: float | None = None  # the smallest drop that one read of this set resolves
    cases_needed: int | None = None  # unresolved: the size of set that would settle it
    samples_needed: int | None = None  # unresolved: or the multiple of the samples per case, if sampled
    unscorable: float = 0.0  # share of the cases asked
    good_steps: tuple[int, ...] = ()  # checkpoints from before any fall, best first
