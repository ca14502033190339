"""The analysis draws a sweep's statistics and its proposal. It is pure, and quick enough to repeat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from holdlight_sidecar.stats.seeds import Difference, pair_alpha
from holdlight_sidecar.sweeps.groups import GroupComparison, Reproduction, SetResults
from holdlight_sidecar.sweeps.model import DEFAULTS, Axis, Candidate, Preferences, Sweep
from holdlight_sidecar.sweeps.policies import Aligned, Policy, Ties, find_ties
from holdlight_sidecar.sweeps.proposal import AxisValues, Choice, axis_values, propose


@dataclass(frozen=True)
class Ablation:
    """An ablation is a candidate beside the same candidate without its flagged text."""

    original: Policy
    edited: Candidate
    effect: Difference | None
    """What the removed text is worth to the grader."""


@dataclass(frozen=True)
class Analysis:
    """An analysis is every conclusion drawn from a sweep. The report, the TUI and `ship` share it."""

    sweep: Sweep
    preferences: Preferences
    aligned: Aligned
    groups: Mapping[str, Reproduction]
    ties: Ties | None
    traits: Mapping[Policy, AxisValues]
    tokens_counted: bool
    """Else they are estimated from each prompt's length."""
    choice: Choice
    sets: Sequence[SetResults]
    """The results on every set. The first is the one that ranks, which `aligned` and `groups` are of."""

    @cached_property
    def group_comparisons(self) -> list[GroupComparison]:
        """On each set, the group with the best mean on the first set minus each of the others."""
        best, alpha = self.reproduction.group if self.reproduction else "", pair_alpha(len(self.groups))
        found = (
            each.compare(best, name, alpha) for each in self.sets for name in self.groups if name != best
        )
        return list(filter(None, found))

    @property
    def range(self) -> list[float] | None:
        """The lowest and the highest score of the seeds' winners."""
        scores = [read.score for read in self.aligned.winners]
        return [min(scores), max(scores)] if scores else None

    @property
    def reproduction(self) -> Reproduction | None:
        """The reproduction of the group with the best mean."""
        sign = -1 if self.sweep.lower_is_better else 1
        return max(self.groups.values(), key=lambda each: sign * each.score, default=None)

    @property
    def reproduces(self) -> bool | None:
        return self.reproduction.reproduces if self.reproduction else None

    @property
    def highest(self) -> str | None:
        return self.ties.highest.name if self.ties else None

    @property
    def tied(self) -> list[str]:
        return [each.name for each in self.ties.tied] if self.ties else []

    @property
    def proposal(self) -> str | None:
        return self.choice.proposal.name if self.choice.proposal else None

    @property
    def axis(self) -> Axis:
        return self.choice.axis

    @property
    def ablations(self) -> Sequence[Ablation]:
        return [
            Ablation(original, member, self.aligned.cases.difference(original.merit, edited.merit))
            for edited in self.aligned.policies
            for member in edited.members
            if member.ablation_of and (original := self.policy(member.ablation_of))
        ]

    def policy(self, name: str) -> Policy | None:
        return next((each for each in self.traits if any(one.name == name for one in each.members)), None)


def analyse(sweep: Sweep, preferences: Preferences = DEFAULTS) -> Analysis:
    sets = [SetResults.of(each) for each in (sweep, *sweep.other_sets)]
    aligned, groups = sets[0].aligned, sets[0].groups
    # Counts of tokens include the case, so they are never mixed with estimates.
    counted = all(any(one.prompt_tokens is not None for one in policy.members) for policy in aligned.policies)
    everyone = [*filter(None, [aligned.baseline]), *aligned.policies]
    traits = {each: axis_values(each.members, preferences, counted=counted) for each in everyone}
    ties = find_ties(aligned.policies, aligned.cases) if aligned.policies else None
    choice = propose(aligned, ties, groups, traits, preferences) if ties else Choice(None, "none", {})
    return Analysis(sweep, preferences, aligned, groups, ties, traits, counted, choice, sets)
