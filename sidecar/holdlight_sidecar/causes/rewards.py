"""What the reward pays for. Rollouts are compared only within a group, as the trainer compares them."""

import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple

import numpy as np

from holdlight_sidecar.causes.findings import PartInfluence
from holdlight_sidecar.causes.sample import Floats, Sample, means_by

# The evidence from within groups, in standard errors, at which the reward counts as for or against something.
CLEAR_Z = 2.5
_OUTCOME_NAME = re.compile(
    r"correct|(?<![a-z])acc(?:uracy|(?![a-z]))|right|success|solved|pass|exact|outcome"
)
_FORM_NAME = re.compile(
    r"format|(?<![a-z])(?:tags?|len)(?![a-z])|xml|think|length|brev|style|penal|trunc|overlong"
)


class Preference(NamedTuple):
    """How often rollouts with more of something outrank others of their group."""

    wins: float
    pairs: int
    z: float
    """The evidence that `wins` is above a half, with the group as the unit."""

    @property
    def strength(self) -> float:
        """How often and how surely they win: from -1 for always losing, through 0 for no sign, to 1."""
        return (2 * self.wins - 1) * min(1, abs(self.z) / (CLEAR_Z + 1))


def named_outcome(names: Iterable[str]) -> str | None:
    """The first part whose name says that it tells right answers from wrong ones."""
    named = (name for name in names if _OUTCOME_NAME.search(name.lower()))
    return next((name for name in named if not _FORM_NAME.search(name.lower())), None)


def outcome_part(parts: Mapping[str, Floats]) -> str | None:
    """The part that tells right answers from wrong: one named so, else the only other one with two values."""
    two_valued = [
        name
        for name, values in parts.items()
        if not _FORM_NAME.search(name.lower()) and len(np.unique(values[np.isfinite(values)])) == 2
    ]
    return named_outcome(parts) or (two_valued[0] if len(two_valued) == 1 else None)


class Rankings:
    """Every pair of rollouts that share a group and differ in reward, as a winner and a loser."""

    def __init__(self, sample: Sample) -> None:
        self._sample = sample
        groups, rewards = sample.groups, sample.rewards
        gaps = range(1, int(np.bincount(groups).max()))
        firsts = [np.flatnonzero(groups[gap:] == groups[:-gap]) for gap in gaps]
        one = np.concatenate([np.zeros(0, int), *firsts])
        other = one + np.repeat(np.array(gaps, int), [len(each) for each in firsts])
        self._pairs = one, other
        ahead, behind = rewards[one] > rewards[other], rewards[one] < rewards[other]
        winners = np.concatenate([one[ahead], other[behind]])
        order = np.argsort(winners, kind="stable")
        self._winners, self._losers = winners[order], np.concatenate([other[ahead], one[behind]])[order]
        self._margins = self._part_margins()
        self.outcome = outcome_part(sample.parts)

    def __len__(self) -> int:
        return len(self._winners)

    def preference(self, values: Floats, first_step: int, last_step: int) -> Preference:
        first, end = np.searchsorted(self._sample.steps, [first_step, last_step + 1])
        inside = slice(*np.searchsorted(self._winners, [first, end]))
        winners = self._winners[inside]
        leads = values[winners] - values[self._losers[inside]]
        signs = (leads > 0) * 1.0 - (leads < 0)
        if not (pairs := np.count_nonzero(signs)):
            return Preference(0.5, 0, 0.0)
        by_group = np.bincount(self._sample.groups[winners], signs)
        z = by_group.sum() / max(1.0, np.linalg.norm(by_group))
        return Preference(float(0.5 + signs.sum() / pairs / 2), int(pairs), float(z))

    def paying_part(self, values: Floats) -> str | None:
        """Of several parts, the one that adds most to the reward of rollouts with more of `values`."""
        signs = np.sign(np.nan_to_num(values[self._winners] - values[self._losers]))
        gains = {name: float(margins @ signs) for name, margins in self._margins.items()}
        best = max(gains, key=gains.__getitem__, default=None)
        return best if best and len(self._sample.parts) > 1 and gains[best] > 0 else None

    def overturned(self) -> Floats | None:
        """For each group, the share of its pairs of a right and a wrong answer that the wrong one wins."""
        if self.outcome is None:
            return None
        sample, (one, other) = self._sample, self._pairs
        right, size = sample.parts[self.outcome], len(sample.group_steps)
        order = (right[one] - right[other]) * (sample.rewards[one] - sample.rewards[other])
        mixed = np.isfinite(order) & (right[one] != right[other])
        return means_by(sample.groups[one[mixed]], (order[mixed] < 0) * 1.0, size)

    def influences(self) -> tuple[PartInfluence, ...]:
        """The strongest is first."""
        total = sum(self._margins.values(), np.zeros(len(self)))
        if not total.any():
            return ()
        margins = self._sample.rewards[self._winners] - self._sample.rewards[self._losers]
        blame = dict.fromkeys(self._margins, 0.0)
        overturned = self.overturned()
        if self.outcome and overturned is not None and np.nansum(overturned):
            right = self._sample.parts[self.outcome]
            wrong_wins = right[self._winners] < right[self._losers]
            leaders = np.stack(list(self._margins.values()))[:, wrong_wins].argmax(0)
            shares = np.bincount(leaders, minlength=len(blame)) / len(leaders) * np.nanmean(overturned)
            blame = dict(zip(blame, shares.tolist(), strict=True))
        influences = (
            PartInfluence(
                name, float(each @ margins / (margins @ margins)), blame[name] if self.outcome else None
            )
            for name, each in self._margins.items()
        )
        return tuple(sorted(influences, key=lambda each: -each.share))

    def _part_margins(self) -> dict[str, Floats]:
        """What each part adds to each winner's lead. No log has the parts' weights, so they are fitted."""
        sample = self._sample
        if not (sample.parts and len(self)):
            return {}
        leads = np.stack([each[self._winners] - each[self._losers] for each in sample.parts.values()], axis=1)
        leads = np.nan_to_num(leads)
        margins = sample.rewards[self._winners] - sample.rewards[self._losers]
        # Some trainers repeat the total among the parts, where it would take all the credit.
        leads[:, (leads == margins[:, None]).all(0) & (len(sample.parts) > 2)] = 0
        weights = np.linalg.lstsq(leads.T @ leads, leads.T @ margins)[0]
        return dict(zip(sample.parts, (leads * weights).T, strict=True))
