"""The search of one sample for changes that are the policy's own, and not a change of its prompts."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy import sparse

from holdlight_sidecar.causes.changes import Change, Ramp, bin_starts, find_changes, fit_ramp, ranks
from holdlight_sidecar.causes.phrases import PhraseTable
from holdlight_sidecar.causes.rewards import Preference, Rankings
from holdlight_sidecar.causes.sample import Floats, Sample
from holdlight_sidecar.causes.traits import Trait

_DIFFICULTY_KINDS = ("length", "turns", "reward", "reward_part", "no_signal")


@dataclass(frozen=True)
class Candidate:
    """A change in one trait, before it is dated, costed and ranked."""

    trait: Trait
    change: Change
    preference: Preference
    """How the direction of the change fares within groups."""
    offsets: dict[int, int] = field(default_factory=dict)
    """For some rollouts that have a phrase, the character at which it starts."""
    beside: str = ""
    """A sentence on the other phrases that changed with it."""


class Search:
    """A sample, with what every test of it needs. Its prompts changed at the `curriculum_steps`."""

    def __init__(self, sample: Sample, rankings: Rankings) -> None:
        self.sample, self._rankings = sample, rankings
        self._prompts = PhraseTable(sample.prompts)
        self._ramps: list[Ramp] = []
        self._covariates = self._curriculum()
        self.curriculum_steps = [ramp.start for ramp in self._ramps]

    def in_traits(self, traits: Sequence[Trait]) -> Iterator[Candidate]:
        strictness = 2 * math.log(len(traits))
        for trait in traits:
            means = self.sample.group_means(trait.series)
            known = np.isfinite(means)
            if known.any() and np.ptp(means[known]):
                steps, series = self.sample.group_steps[known], sparse.csc_array(means[known, None])
                for change in find_changes(steps, series, self._covariates[known], strictness):
                    preference = self.preference(trait.series, change)
                    if self.is_the_policys(change, preference) and not self._follows_difficulty(
                        trait, change, preference
                    ):
                        yield Candidate(trait, change, preference)

    def in_columns(self, presence: sparse.csc_array) -> list[Change]:
        """The changes in a matrix that has a row for each rollout."""
        groups = self.sample.groups
        weights = (1 / np.bincount(groups)[groups]).astype(np.float32)
        by_group = sparse.csc_array((weights, (groups, np.arange(len(groups)))))
        return find_changes(self.sample.group_steps, by_group @ presence, self._covariates)

    def preference(self, values: Floats, change: Change) -> Preference:
        return self._rankings.preference(change.direction * values, change.first, change.last)

    def is_the_policys(self, change: Change, preference: Preference) -> bool:
        """Changing prompts move much else a little, so then a change must be paid for, or large."""
        is_own = change.unexplained > 0.5 and change.size > 0.25
        return not self.curriculum_steps or preference.strength > 0.4 or is_own

    def follows_prompts(self, key: int, change: Change) -> bool:
        """Whether a phrase changed in the prompts much as it did in the completions."""
        earlier, later = change.sides(self.sample.group_steps)
        has = self._prompts.column(key) > 0
        return bool((has[later].mean() - has[earlier].mean()) / (change.after - change.before) > 0.5)

    def _follows_difficulty(self, trait: Trait, change: Change, preference: Preference) -> bool:
        """Harder prompts change length and reward, and by no fixed rule that could be regressed out."""
        is_paid = trait.measure is not None and preference.strength > 0.4
        # A fitted ramp leaves out the slow start and finish of a gradual change.
        while_prompts_change = any(
            abs(change.split - (ramp.start + ramp.end) / 2) <= 0.75 * (ramp.end - ramp.start)
            for ramp in self._ramps
        )
        return trait.kind in _DIFFICULTY_KINDS and while_prompts_change and not is_paid

    def _curriculum(self) -> Floats:
        """For each group, the ways in which its prompt is like early or late ones, and their trends."""
        steps = self.sample.group_steps
        none = np.zeros((len(steps), 0))
        lengths = ranks(np.array([len(prompt) for prompt in self.sample.prompts], float))
        words, _ = self._prompts.presence()
        changes = sorted(find_changes(steps, words, none), key=lambda each: -each.size)
        shifted = words[:, list(dict.fromkeys(each.series for each in changes))[:100]].toarray()
        # With few prompts a curriculum is easily missed. With many, a real one is plain to see.
        if find_changes(steps, sparse.csc_array(lengths[:, None]), none, -3 if len(steps) < 150 else 6):
            shifted = np.column_stack([shifted, lengths])
        if not shifted.size:
            return none
        shifted -= shifted.mean(0)
        # The directions in which stretches of the run differ most.
        totals = np.add.reduceat(shifted, np.searchsorted(steps, bin_starts(steps, 16)))
        directions = np.linalg.eigh(totals.T @ totals)[1][:, :-4:-1]
        covariates = []
        for scores in (shifted @ directions).T:
            scores = (scores - scores.min()) / (np.ptp(scores) or 1)
            covariates.append(scores)
            for change in find_changes(steps, sparse.csc_array(scores[:, None]), none, strictness=-3):
                ramp = fit_ramp(steps, scores, change)
                self._ramps.append(ramp)
                covariates.append(np.clip((steps - ramp.start + 1) / (ramp.end - ramp.start + 1), 0, 1))
        return np.column_stack(covariates)
