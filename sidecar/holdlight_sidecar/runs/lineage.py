"""Lineage says where the runs of a sweep part, from the fingerprints of their rounds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from holdlight_sidecar.text import listed

MAX_ROUNDS = 200
# A search may propose nothing at first, and the same cases alone do not make two searches one.
OPENING_ROUNDS = 3
CAUSES = (
    "Likely causes: the trainer ignores its seed (HOLDLIGHT_SEED, or {seed} in its command), its proposer is"
    " unseeded or at temperature 0, or a response cache answers every run alike."
)


class Fingerprint(NamedTuple):
    """This is the fingerprint of one round: of the cases that it sampled and the texts that it proposed."""

    sampled: int
    proposed: int


@dataclass
class Rounds:
    """A run's first rounds, by step. The parts of a round add up, from any rank and in any order."""

    _prints: dict[int, Fingerprint] = field(default_factory=dict)
    _inherited: set[int] = field(default_factory=set)
    _whole_through: int = -1

    def __len__(self) -> int:
        return len(self._prints)

    def add(self, step: int, sampled: int, proposed: int) -> None:
        if not (sampled or proposed) or (len(self._prints) >= MAX_ROUNDS and step not in self._prints):
            return
        if step in self._inherited:  # a resumed run is doing this step again
            self._inherited.remove(step)
            del self._prints[step]
        so_far = self._prints.get(step, Fingerprint(0, 0))
        self._prints[step] = Fingerprint(
            (so_far.sampled + sampled) % 2**64, (so_far.proposed + proposed) % 2**64
        )
        self._whole_through = max(self._whole_through, step - 1)

    def close(self, step: int) -> None:
        """The run has a policy for this step, so the rounds that it has logged up to there are over."""
        begun = max((each for each in self._prints if each <= step), default=-1)
        self._whole_through = max(self._whole_through, begun)

    def rewind(self, step: int) -> None:
        self._prints = {each: mark for each, mark in self._prints.items() if each <= step}
        self._inherited = set(self._prints)
        self._whole_through = min(self._whole_through, step - 1)

    def whole(self, ended: bool) -> list[Fingerprint]:
        """In order, without one that may still be arriving."""
        return [mark for step, mark in sorted(self._prints.items()) if ended or step <= self._whole_through]


def opening(prints: Sequence[Fingerprint], ended: bool) -> tuple[Fingerprint, ...]:
    """The rounds up to the first that proposed something; none while that is still to come."""
    for count, mark in enumerate(prints[:OPENING_ROUNDS], 1):
        if mark.proposed:
            return tuple(prints[:count])
    return tuple(prints[:OPENING_ROUNDS]) if ended or len(prints) >= OPENING_ROUNDS else ()


def duplicates(openings: Mapping[str, tuple[Fingerprint, ...]]) -> list[list[str]]:
    groups = defaultdict(list)
    for name, first in openings.items():
        if first:
            groups[first].append(name)
    return [names for names in groups.values() if len(names) > 1]


def duplicates_sentence(names: Sequence[str]) -> str:
    everyone = listed(names, len(names))
    return f"{everyone} are duplicates: round 1 was identical, so the seed had no effect. {CAUSES}"


def parted_at(runs: Sequence[Sequence[Fingerprint]]) -> int | None:
    """The round, from 1, by which every run has differed from every other."""
    for count in range(1, max(map(len, runs), default=0) + 1):
        reached = {tuple(prints[:count]) for prints in runs}
        # A run that merely stopped sooner has not parted from one that went on.
        short = [each for each in reached if len(each) < count]
        if any(other != each and other[: len(each)] == each for each in short for other in reached):
            return None
        if len(reached) == len(runs):
            return count
    return None


def differ_in(runs: Sequence[Sequence[Fingerprint]], number: int) -> bool | None:
    """Whether no two runs share this round. None if some lack it, unless two of the others do share it."""
    marks = [prints[number - 1] for prints in runs if len(prints) >= number]
    if len(set(marks)) < len(marks):
        return False
    return True if len(marks) == len(runs) else None
