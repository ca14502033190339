"""A sweep's statistics and its proposal. Pure, and quick enough to repeat."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from holdlight_sidecar.stats.seeds import Difference
from holdlight_sidecar.sweeps.groups import Reproduction, reproduce
from holdlight_sidecar.sweeps.model import Candidate, Sweep
from holdlight_sidecar.sweeps.policies import Field, Policy, Ties, align, find_ties
from holdlight_sidecar.sweeps.preferences import DEFAULTS, Axis, Preferences
from holdlight_sidecar.sweeps.proposal import AxisValues, Choice, axis_values, propose, tokens_are_counted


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
    field: Field
    methods: Mapping[str, Reproduction]
    ties: Ties | None
    traits: Mapping[Policy, AxisValues]
    tokens_counted: bool
    """Else they are estimated from each prompt's length."""
    choice: Choice

    @property
    def range(self) -> list[float] | None:
        """The lowest and the highest score of the seeds' winners."""
        scores = [read.score for read in self.field.winners]
        return [min(scores), max(scores)] if scores else None

    @property
    def reproduction(self) -> Reproduction | None:
        """The reproduction of the group with the best mean."""
        sign = -1 if self.sweep.lower_is_better else 1
        return max(
            self.methods.values(),
            key=lambda each: sign * sum(read.score for read in each.winners) / len(each.winners),
            default=None,
        )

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
    def everyone(self) -> list[Policy]:
        return list(self.traits)

    @property
    def ablations(self) -> Sequence[Ablation]:
        return [
            Ablation(original, member, self.field.cases.difference(original.merit, edited.merit))
            for edited in self.field.policies
            for member in edited.members
            if (original := self.policy(member.ablation_of))
        ]

    def policy(self, name: str) -> Policy | None:
        return next((each for each in self.traits if any(one.name == name for one in each.members)), None)


def analyse(sweep: Sweep, preferences: Preferences = DEFAULTS) -> Analysis:
    field = align(sweep)
    names = dict.fromkeys(read.candidate.method for read in field.winners)
    methods = {name: reproduce(field, name, sweep.lineage) for name in names}
    counted = tokens_are_counted(each.members for each in field.policies)
    everyone = [*filter(None, [field.baseline]), *field.policies]
    traits = {each: axis_values(each.members, preferences, counted=counted) for each in everyone}
    ties = find_ties(field.policies, field.cases) if field.policies else None
    choice = propose(field, ties, methods, traits, preferences) if ties else Choice(None, "none", {})
    return Analysis(sweep, preferences, field, methods, ties, traits, counted, choice)
