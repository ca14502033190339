"""A sweep's reads become arrays on the same cases here, one for each policy, and ties are found."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import TypeVar

import numpy as np

from holdlight_sidecar.stats.bootstrap import Floats
from holdlight_sidecar.stats.interval import number_clusters
from holdlight_sidecar.stats.power import cases_needed, labelling_hours
from holdlight_sidecar.stats.seeds import Cases, Difference, highest, means, pair_alpha, paired
from holdlight_sidecar.sweeps.inventory.gaming import find_flags
from holdlight_sidecar.sweeps.inventory.model import Flag
from holdlight_sidecar.sweeps.model import Candidate, Missing, Sweep

D = TypeVar("D", bound=Difference)


@dataclass(frozen=True, eq=False)
class Read:
    """A read is one candidate's scores as an array over the sweep's cases."""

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
class Policy:
    """A policy is one prompt or one set of weights, with the reads of all the runs that ended in it."""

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
    def held_on(self) -> list[str]:
        return list(dict.fromkeys(name for each in self.members for name in each.held_on))

    @cached_property
    def flags(self) -> Sequence[Flag]:
        return find_flags(self.first.prompt) if self.first.prompt else ()


@dataclass(frozen=True)
class Aligned:
    """These are all the reads that can be compared. A difference is of merit, so positive is better."""

    cases: Cases
    policies: Sequence[Policy]
    """Seeds in order, then entries. The scores have no say in it."""
    baseline: Policy | None
    missing: Sequence[Missing]

    @property
    def winners(self) -> list[Read]:
        reads = (read for each in self.policies for read in each.reads)
        return sorted((read for read in reads if read.candidate.kind == "seed"), key=_place)

    def is_baseline(self, each: Policy | Read) -> bool:
        candidate = each.first if isinstance(each, Policy) else each.candidate
        return self.baseline is not None and policy_key(candidate) == policy_key(self.baseline.first)

    def gain(self, each: Policy | Read) -> Difference | None:
        return self.cases.difference(each.merit, self.baseline.merit) if self.baseline else None

    def gains(self, each: Policy) -> bool:
        """The starting prompt gains nothing on itself, however its second read went."""
        if self.baseline is None or self.is_baseline(each):
            return False
        return float(np.nansum(paired(each.merit, self.baseline.merit))) > 1e-9 * self.cases.span


def policy_key(candidate: Candidate) -> tuple[str | None, str]:
    """A key that is equal for candidates with the same prompt and weights."""
    if candidate.prompt is None:
        return None, candidate.weights_digest or f"{candidate.kind} {candidate.name}"
    return candidate.prompt.replace("\r\n", "\n").strip(), candidate.weights_digest


def align(sweep: Sweep) -> Aligned:
    """Puts every read on the same cases, and sets aside those that have too few of them."""
    ids = sorted(set().union(*(each.samples for each in sweep.everyone)))
    places = {case: place for place, case in enumerate(ids)}
    reads = [_read(each, places, sweep.lower_is_better) for each in sweep.everyone]
    # More than half of the same cases, so that any two have some in common.
    usual = ~np.isnan(max(reads, key=lambda read: read.cases).merit) if reads else np.zeros(0, bool)
    groups: dict[object, list[Read]] = {}
    baseline, missing = None, list(sweep.missing)
    for read in sorted(reads, key=_place):
        each, shared = read.candidate, int(np.count_nonzero(~np.isnan(read.merit[usual])))
        if 2 * shared <= usual.sum():
            reason = f"it has scores for {shared:,} of {usual.sum():,} cases, too few to compare"
            missing.append(Missing(each.name, each.seed, "failed", reason, each.run_id))
        elif each is sweep.baseline:
            baseline = Policy([read])
        else:
            groups.setdefault(policy_key(each), []).append(read)
    cases = Cases(number_clusters(sweep.clusters.get(case) or None for case in ids), sweep.high - sweep.low)
    return Aligned(cases, [Policy(group) for group in groups.values()], baseline, missing)


def on_scale(difference: D, sweep: Sweep) -> D:
    """Turns a difference of merit into one of scores."""
    if not sweep.lower_is_better:
        return difference
    return replace(difference, delta=0 - difference.delta, low=-difference.high, high=-difference.low)


def _place(read: Read) -> tuple[object, ...]:
    each = read.candidate
    name = re.sub(r"\d+", lambda digits: digits[0].zfill(20), each.name)
    return each.kind != "seed", each.group, each.seed is None, each.seed or 0, name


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


@dataclass(frozen=True)
class Ties:
    """Ties say which policies cannot be told from the highest."""

    highest: Policy
    leads: Mapping[Policy, Difference | None]
    """The highest's lead over each of the others. None where too few cases were scored on both."""
    tied: Sequence[Policy]
    """In the order given, the highest included."""
    alpha: float
    """Of each pair."""


@dataclass(frozen=True)
class Separation:
    """A separation is what would tell the highest from a tied candidate, if its lead is real."""

    candidate: str
    cases: int
    labelling_hours: float
    """For the cases that the set lacks."""
    reading_hours: float | None
    """For every tied candidate, at the pace of the reads so far."""


def find_ties(policies: Sequence[Policy], cases: Cases, alpha: float | None = None) -> Ties:
    alpha = alpha or pair_alpha(len(policies))
    top = policies[highest(np.array([each.merit for each in policies]))]
    leads = {each: cases.difference(top.merit, each.merit, alpha) for each in policies if each is not top}
    tied = [each for each in policies if not ((lead := leads.get(each)) and lead.direction > 0)]
    return Ties(top, leads, tied, alpha)


def separations(ties: Ties, minutes_per_case: float) -> list[Separation]:
    """The cheapest first. There is none for a candidate that scores the same as the highest."""
    reads = [read for each in ties.tied for read in each.reads]
    paces = [read.candidate.read_seconds / read.cases for read in reads if read.candidate.read_seconds]
    found = []
    for each in ties.tied:
        if (lead := ties.leads.get(each)) and lead.delta > 0:
            cases = max(cases_needed(lead.sd, lead.delta, alpha=ties.alpha), lead.cases + 1)
            labelling = labelling_hours(cases - lead.cases, minutes_per_case)
            reading = float(np.mean(paces)) * len(ties.tied) * cases / 3600 if paces else None
            found.append(Separation(each.name, cases, labelling, reading))
    return sorted(found, key=lambda each: each.cases)
