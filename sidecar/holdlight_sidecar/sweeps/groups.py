"""The seeds of each group are pooled here: whether they gain, how far they spread, and how groups differ."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields
from statistics import fmean
from typing import Any, Literal, Self

import numpy as np

from holdlight_sidecar.stats.bootstrap import Floats
from holdlight_sidecar.stats.power import ALPHA
from holdlight_sidecar.stats.seeds import Difference, GroupDifference, SeedSpread, means, paired
from holdlight_sidecar.sweeps.model import Lineage, Sweep
from holdlight_sidecar.sweeps.policies import Aligned, Policy, Read, align, on_scale

ENOUGH_SEEDS = 3
STRONG = 0.01
_TELLING_CASES = 20
Evidence = Literal["weak", "moderate", "strong"]


@dataclass(frozen=True)
class Reproduction:
    """A reproduction says whether the seeds of one group all gain on the baseline."""

    group: str
    searches: Sequence[Sequence[Read]]
    """The winners, with those that are not known to have searched apart together."""
    failing: Sequence[str]
    """The seeds whose gain is not positive."""
    reproduces: bool | None
    """None without a baseline or without enough distinct seeds."""
    mean_gain: Difference | None
    spread: SeedSpread | None
    evidence: Evidence | None = None
    """For a gain that reproduces: whether neither interval excludes zero, the 95% one, or the 99% one too."""

    @property
    def winners(self) -> list[Read]:
        return [read for search in self.searches for read in search]

    @property
    def score(self) -> float:
        """The mean over its distinct seeds."""
        return fmean(fmean(read.score for read in search) for search in self.searches)

    @property
    def enough(self) -> bool:
        return len(self.searches) >= ENOUGH_SEEDS


@dataclass(frozen=True)
class GroupComparison:
    """A group comparison is group A minus group B on one set, in the set's own scores."""

    set: str
    a: Reproduction
    b: Reproduction
    difference: GroupDifference | None
    """None where each has one seed, which says nothing of how seeds vary."""

    @property
    def tied(self) -> bool:
        return self.difference is None or self.difference.direction == 0

    @property
    def more_seeds(self) -> int | None:
        """The further runs, of both groups together, that would break a tie."""
        if not (self.tied and self.difference and (needed := self.difference.seeds_needed)):
            return None
        return sum(max(needed - len(each.searches), 0) for each in (self.a, self.b))

    def as_row(self) -> dict[str, Any]:
        found = asdict(self.difference) if self.difference else {"delta": self.a.score - self.b.score}
        return {
            "set": self.set or None,
            "a": self.a.group,
            "b": self.b.group,
            "mean_a": self.a.score,
            "mean_b": self.b.score,
            "seeds_a": len(self.a.searches),
            "seeds_b": len(self.b.searches),
            **dict.fromkeys(each.name for each in fields(GroupDifference)),
            **found,
            **({} if self.tied else {"seeds_needed": None}),
            "tied": self.tied,
            "more_seeds": self.more_seeds,
        }


@dataclass(frozen=True)
class SetResults:
    """These are a sweep's results on one set: its reads on the same cases, and what each group shows."""

    sweep: Sweep
    aligned: Aligned
    groups: Mapping[str, Reproduction]

    @classmethod
    def of(cls, sweep: Sweep) -> Self:
        aligned = align(sweep)
        names = dict.fromkeys(read.candidate.group for read in aligned.winners)
        return cls(sweep, aligned, {name: reproduce(aligned, name, sweep.lineage) for name in names})

    def compare(self, a: str, b: str, alpha: float = ALPHA) -> GroupComparison | None:
        """None unless both groups were read on this set."""
        if not {a, b} <= self.groups.keys():
            return None
        first, second = self.groups[a], self.groups[b]
        merit = self.aligned.cases.between(_merits(first.searches), _merits(second.searches), alpha)
        return GroupComparison(self.sweep.set_name, first, second, merit and on_scale(merit, self.sweep))


def reproduce(aligned: Aligned, group: str, lineage: Lineage | None) -> Reproduction:
    winners = [read for read in aligned.winners if read.candidate.group == group]
    searches = _searches(aligned, winners, lineage)
    merits = _merits(searches)
    spread = aligned.cases.spread(merits)
    if aligned.baseline is None:
        return Reproduction(group, searches, [], None, None, spread)
    own = (policy for policy in aligned.policies if any(one.group == group for one in policy.members))
    losers = {read for policy in own if not aligned.gains(policy) for read in policy.reads}
    failing = [read.candidate.name for read in winners if read in losers]
    if len(searches) < ENOUGH_SEEDS:
        return Reproduction(group, searches, failing, None, None, spread)
    gains = paired(merits, aligned.baseline.merit)
    usual, strict = aligned.cases.mean_gain(gains), aligned.cases.mean_gain(gains, STRONG)
    grades: list[Evidence] = ["weak", "moderate", "strong"]
    evidence = grades[sum(each is not None and each.direction > 0 for each in (usual, strict))]
    return Reproduction(group, searches, failing, not failing, usual, spread, None if failing else evidence)


def _merits(searches: Sequence[Sequence[Read]]) -> Floats:
    return np.array([means(np.array([read.merit for read in search]), axis=0) for search in searches])


def _searches(aligned: Aligned, winners: Sequence[Read], lineage: Lineage | None) -> list[list[Read]]:
    links = [set(group) for group in lineage.duplicates] if lineage else []
    # One policy_key twice is one search, unless the lineage shows two. Finding nothing twice needs no proof.
    if not (lineage and lineage.independent):
        found = (each for each in aligned.policies if not aligned.is_baseline(each))
        links += [{member.name for member in each.members} for each in found]
        links += _same_scores(winners)
        seeds = {read.candidate.seed for read in winners} - {None}
        links += [{read.candidate.name for read in winners if read.candidate.seed == seed} for seed in seeds]
    searches = [[read] for read in winners]
    for link in links:
        linked = [search for search in searches if any(read.candidate.name in link for read in search)]
        for search in linked[1:]:
            linked[0] += search
            searches.remove(search)
    return searches


def _same_scores(winners: Sequence[Read]) -> list[set[str]]:
    """Unidentified winners that agree on every case, where enough cases vary to rule out chance."""
    groups: dict[bytes, set[str]] = {}
    for read in winners:
        scored = read.merit[~np.isnan(read.merit)]
        telling = np.count_nonzero(scored != np.sort(scored)[len(scored) // 2]) >= _TELLING_CASES
        if telling and read.candidate.prompt is None and not read.candidate.weights_digest:
            groups.setdefault(read.merit.tobytes(), set()).add(read.candidate.name)
    return list(groups.values())


def read_noise(aligned: Aligned, seeds: Reproduction) -> tuple[float, str] | None:
    """Returns the standard deviation that sampling and the grader give a score, and what shows it."""
    if reread := [spread.noise**2 for spread in _rereads(aligned).values()]:
        return float(np.mean(reread)) ** 0.5, "the reads of identical candidates"
    if repeats := [read.repeat_variance for read in seeds.winners if read.repeat_variance is not None]:
        return float(np.mean(repeats)) ** 0.5, "the repeated samples of each case"
    return None


def drifting(aligned: Aligned) -> list[Policy]:
    """The policies whose repeated reads differ by more than noise in single cases would make them."""
    return [policy for policy, spread in _rereads(aligned, ALPHA / 5).items() if spread.seeds_low > 0]


def _rereads(aligned: Aligned, alpha: float = ALPHA) -> dict[Policy, SeedSpread]:
    """Returns the spread between the reads of each policy that was read more than once."""
    merits = {policy: [read.merit for read in policy.reads] for policy in aligned.policies}
    return {
        policy: spread
        for policy, reads in merits.items()
        if len(reads) > 1 and (spread := aligned.cases.spread(np.array(reads), alpha))
    }
