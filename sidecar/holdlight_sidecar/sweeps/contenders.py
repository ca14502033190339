"""A sweep's reads as arrays, with the reads of one prompt, or one set of weights, taken together."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain

import numpy as np

from holdlight_sidecar.stats.bootstrap import Floats
from holdlight_sidecar.stats.seeds import Cases, Difference, means, paired
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.model import Flag
from holdlight_sidecar.sweeps.model import Candidate, Missing, Sweep


@dataclass(frozen=True, eq=False)
class Read:
    candidate: Candidate
    merit: Floats
    """Each case's mean score, negated where lower is better; NaN if it has none."""
    score: float
    repeat_variance: float | None
    """Between the samples of a case, as it reaches the score. None with one sample a case."""

    @property
    def cases(self) -> int:
        return int(np.count_nonzero(~np.isnan(self.merit)))


@dataclass(frozen=True, eq=False)
class Contender:
    """One artefact, however many runs ended in it."""

    reads: Sequence[Read]

    @property
    def members(self) -> list[Candidate]:
        return [read.candidate for read in self.reads]

    @property
    def first(self) -> Candidate:
        return self.reads[0].candidate

    @property
    def name(self) -> str:
        return self.first.name

    @cached_property
    def merit(self) -> Floats:
        return means(np.array([read.merit for read in self.reads]), axis=0)

    @property
    def score(self) -> float:
        return float(np.mean([read.score for read in self.reads]))

    @property
    def held(self) -> bool:
        return any(each.held for each in self.members)

    @cached_property
    def flags(self) -> Sequence[Flag]:
        return find_flags(self.first.prompt) if self.first.prompt else ()


@dataclass(frozen=True)
class Field:
    """All that can be compared. Its differences are of merit: positive is better on any scale."""

    cases: Cases
    contenders: Sequence[Contender]
    """Seeds in order, then entries. The scores have no say in it."""
    baseline: Contender | None
    missing: Sequence[Missing]

    @property
    def winners(self) -> list[Read]:
        reads = (read for each in self.contenders for read in each.reads)
        return sorted((read for read in reads if read.candidate.kind == "seed"), key=_place)

    def is_baseline(self, each: Contender | Read) -> bool:
        candidate = each.first if isinstance(each, Contender) else each.candidate
        return self.baseline is not None and artefact(candidate) == artefact(self.baseline.first)

    def gain(self, each: Contender | Read) -> Difference | None:
        return self.cases.difference(each.merit, self.baseline.merit) if self.baseline else None

    def gains(self, each: Contender) -> bool:
        """The starting prompt gains nothing on itself, however its second read went."""
        if self.baseline is None or self.is_baseline(each):
            return False
        return float(np.nansum(paired(each.merit, self.baseline.merit))) > 1e-9 * self.cases.span


def artefact(candidate: Candidate) -> tuple[str | None, str]:
    """Equal for candidates that are the same thing."""
    if candidate.prompt is None:
        return None, candidate.weights_digest or f"{candidate.kind} {candidate.name}"
    return candidate.prompt.replace("\r\n", "\n").strip(), candidate.weights_digest


def gather(sweep: Sweep) -> Field:
    everyone = [*filter(None, [sweep.baseline]), *sweep.candidates]
    ids = sorted(set().union(*(each.samples for each in everyone)))
    places = {case: place for place, case in enumerate(ids)}
    reads = [_read(each, places, sweep.lower_is_better) for each in everyone]
    # More than half of the same cases, so that any two have some in common.
    usual = ~np.isnan(max(reads, key=lambda read: read.cases).merit) if reads else np.zeros(0, bool)
    groups: dict[object, list[Read]] = {}
    baseline, missing = None, list(sweep.missing)
    for read in sorted(reads, key=_place):
        each, shared = read.candidate, int(np.count_nonzero(~np.isnan(read.merit[usual])))
        if 2 * shared <= usual.sum():
            reason = f"it has scores for {shared:,} of {usual.sum():,} cases, too few to compare"
            missing.append(Missing(each.name, each.seed, "failed", reason))
        elif each is sweep.baseline:
            baseline = Contender([read])
        else:
            groups.setdefault(artefact(each), []).append(read)
    numbers: dict[object, int] = {}
    clusters = [numbers.setdefault(sweep.clusters.get(case) or (case,), len(numbers)) for case in ids]
    cases = Cases(np.array(clusters, np.intp), sweep.high - sweep.low)
    return Field(cases, [Contender(group) for group in groups.values()], baseline, missing)


def on_scale(difference: Difference, sweep: Sweep) -> Difference:
    """A difference of merit as one of scores."""
    if not sweep.lower_is_better:
        return difference
    return replace(difference, delta=0 - difference.delta, low=-difference.high, high=-difference.low)


def _place(read: Read) -> tuple[object, ...]:
    each = read.candidate
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), each.name)
    return each.kind != "seed", each.method, each.seed is None, each.seed or 0, name


def _read(candidate: Candidate, places: Mapping[str, int], lower_is_better: bool) -> Read:
    samples, size = candidate.samples, len(places)
    cases = np.repeat(
        np.fromiter(map(places.__getitem__, samples), np.intp),
        np.fromiter(map(len, samples.values()), np.intp),
    )
    values = np.fromiter(chain.from_iterable(samples.values()), np.float64)
    cases, values = cases[~np.isnan(values)], values[~np.isnan(values)]
    counts = np.bincount(cases, minlength=size)
    with np.errstate(invalid="ignore"):
        scores = np.bincount(cases, values, size) / counts
    counts = counts[counts > 0]
    repeat_variance = None
    if freedom := len(values) - len(counts):
        within = float(np.square(values - scores[cases]).sum()) / freedom
        repeat_variance = within * float((1 / counts).sum()) / len(counts) ** 2
    return Read(candidate, -scores if lower_is_better else scores, float(means(scores, 0)), repeat_variance)
