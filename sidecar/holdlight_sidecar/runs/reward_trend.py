"""What the training reward did while the frozen score fell."""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from holdlight.v1 import trainer_pb2 as wire

# A reward that has given back less than this share of its climb is still one that rose.
KEPT_CLIMB = 2 / 3


class _Level(NamedTuple):
    mean: float
    variance: float

    def differs_from(self, other: "_Level") -> bool:
        noise = 2 * math.sqrt(self.variance + other.variance) + 1e-9 * abs(other.mean)
        return abs(self.mean - other.mean) > noise


def reward_trend(
    rewards: Mapping[int, Sequence[float]], good_step: int, step: int
) -> wire.RewardTrend | None:
    """The steps since `good_step` against those that led up to it, and then against the run's first.

    A hack is often learnt some steps before the frozen score shows it, and the reward is level by then.
    """
    rewarded = sorted(each for each, (count, _, _) in rewards.items() if count and each <= step)
    later = [each for each in rewarded if each > good_step]
    width = max(1, len(later) // 2)
    # A run that fell from its starting model has no earlier steps, so its first ones stand in.
    earlier = [each for each in rewarded if each <= good_step][-width:] or later[:-width][:width]
    if not (earlier and later):
        return None
    spans = (rewarded[: max(1, len(rewarded) // 4)], earlier, later[-width:], later)
    start, before, latest, since = (_level([rewards[each] for each in steps]) for steps in spans)
    # The latest steps show a move that is still growing; all of them show a small one that came early.
    after = next((each for each in (latest, since) if each.differs_from(before)), None)
    kept = (
        after is None
        or 0 < KEPT_CLIMB * (before.mean - start.mean) < after.mean - start.mean < before.mean - start.mean
    )
    if kept and since.differs_from(start):
        before, after = start, since
    if after is None:
        return wire.RewardTrend(direction="flat", before=before.mean, after=since.mean)
    direction = "rose" if after.mean > before.mean else "fell"
    return wire.RewardTrend(direction=direction, before=before.mean, after=after.mean)


def _level(steps: Sequence[Sequence[float]]) -> _Level:
    """The mean reward of some steps, and that mean's variance."""
    count, total, squares = map(sum, zip(*steps, strict=True))
    mean = total / count
    return _Level(mean, max(squares / count - mean * mean, 0.0) / count)
