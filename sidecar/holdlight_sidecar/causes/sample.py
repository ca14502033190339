"""A sample of a run's rollouts that has a bounded size and keeps groups together."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import groupby

import numpy as np
from numpy.typing import NDArray

from holdlight_sidecar.causes.replies import Reply, read_prompt, read_reply

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]

MAX_PARTS = 24
# A large group is thinned before any group is dropped, since more prompts are better evidence.
WHOLE_GROUP, THINNED_GROUP = 32, 8


@dataclass(frozen=True)
class SampleSize:
    """The most that a sample may hold."""

    rollouts: int
    characters: int


FULL = SampleSize(16_000, 12_000_000)
QUICK = SampleSize(2_400, 1_000_000)


@dataclass(frozen=True)
class Sample:
    """Rollouts in order of step. A group, the rollouts of one prompt at one step, is adjacent rows."""

    group_steps: Ints
    prompts: list[str]
    reward_ranges: Floats
    """For each group, its lowest and highest reward before it was thinned. NaN if it has under two."""
    groups: Ints
    """For each rollout, the number of its group."""
    replies: list[Reply]
    rewards: Floats
    parts: dict[str, Floats]
    rewards_are_advantages: bool = False
    """The rewards order each group, and their level means nothing."""

    @cached_property
    def steps(self) -> Ints:
        return self.group_steps[self.groups]

    def group_means(self, values: Floats) -> Floats:
        """NaN for a group that has no value."""
        known = np.isfinite(values)
        return means_by(self.groups[known], values[known], len(self.group_steps))


def means_by(places: Ints, values: Floats, size: int) -> Floats:
    """The mean of the values at each of `size` places, or NaN where there is none."""
    counts = np.bincount(places, minlength=size)
    return np.asarray(np.bincount(places, values, size) / np.where(counts, counts, np.nan))


@dataclass
class _Group:
    prompt: str
    priority: float
    rows: list[tuple[Reply, float, Mapping[str, float | None]]] = field(default_factory=list)
    rewarded: int = 0
    low: float = math.inf
    high: float = -math.inf

    @property
    def characters(self) -> int:
        return len(self.prompt) + sum(len(reply.text) + len(reply.environment) for reply, _, _ in self.rows)


class Sampler:
    """Takes rollouts in any order, and keeps the groups with the lowest hashes that fit in `size`."""

    def __init__(self, size: SampleSize = FULL) -> None:
        self._size = size
        self._groups: dict[tuple[int, float], _Group] = {}
        self._threshold, self._group_limit = 1.0, WHOLE_GROUP
        self._rollouts = self._characters = 0

    def add(
        self, step: int, prompt: str, completion: str, reward: float | None, parts: Mapping[str, float | None]
    ) -> None:
        if (priority := _priority(step, prompt)) >= self._threshold:
            return
        if (group := self._groups.get((step, priority))) is None:
            group = self._groups[step, priority] = _Group(read_prompt(prompt), priority)
            self._characters += len(group.prompt)
        if reward is not None and abs(reward) < 1e100:
            group.rewarded += 1
            group.low, group.high = min(group.low, reward), max(group.high, reward)
        else:
            reward = math.nan
        if len(group.rows) < self._group_limit:
            reply = read_reply(completion)
            group.rows.append((reply, reward, parts))
            self._rollouts += 1
            self._characters += len(reply.text) + len(reply.environment)
            if self._fullness() > 2:
                self._shrink()

    def sample(self, *, rewards_are_advantages: bool = False) -> Sample:
        self._shrink()
        keys = _without_reuse(sorted(self._groups), self._groups)
        groups = [self._groups[key] for key in keys]
        rows = [row for group in groups for row in group.rows]
        names = Counter(name for _, _, parts in rows for name in parts).most_common(MAX_PARTS)
        parts = {name: np.array([row[2].get(name) for row in rows], float) for name, _ in names}
        ranges = [(each.low, each.high) if each.rewarded > 1 else (math.nan, math.nan) for each in groups]
        return Sample(
            group_steps=np.array([step for step, _ in keys], np.int64),
            prompts=[group.prompt for group in groups],
            reward_ranges=np.array(ranges, float).reshape(-1, 2),
            groups=np.repeat(np.arange(len(groups)), [len(group.rows) for group in groups]),
            replies=[reply for reply, _, _ in rows],
            rewards=np.array([reward for _, reward, _ in rows], float),
            parts={name: np.where(np.abs(each) < 1e100, each, np.nan) for name, each in parts.items()},
            rewards_are_advantages=rewards_are_advantages,
        )

    def _fullness(self) -> float:
        return max(self._rollouts / self._size.rollouts, self._characters / self._size.characters)

    def _shrink(self) -> None:
        if self._fullness() <= 1:
            return
        self._group_limit, self._rollouts, self._characters = THINNED_GROUP, 0, 0
        ordered, self._groups = sorted(self._groups.items(), key=lambda item: item[1].priority), {}
        for key, group in ordered:
            if self._fullness() >= 1:
                self._threshold = group.priority
                return
            del group.rows[THINNED_GROUP:]
            self._groups[key] = group
            self._rollouts += len(group.rows)
            self._characters += group.characters


def _priority(step: int, prompt: str) -> float:
    digest = hashlib.sha1(f"{step} {prompt}".encode(errors="replace"), usedforsecurity=False).digest()
    return int.from_bytes(digest[:6]) / 2**48


def _without_reuse(
    keys: list[tuple[int, float]], groups: Mapping[tuple[int, float], _Group]
) -> list[tuple[int, float]]:
    """A prompt that is used for a few steps in a row is one piece of evidence, so only its first step stays.

    One that is used for longer stays throughout, since a run with few prompts has nothing else to compare.
    """
    place = {step: at for at, step in enumerate(dict.fromkeys(step for step, _ in keys))}
    uses = defaultdict(list)
    for key in keys:
        uses[groups[key].prompt].append(key)
    kept = []
    for each in uses.values():
        for _, pairs in groupby(enumerate(each), lambda pair: place[pair[1][0]] - pair[0]):
            streak = [key for _, key in pairs]
            kept += streak if len(streak) > min(8, len(place) / 4) else streak[:1]
    return sorted(kept)
