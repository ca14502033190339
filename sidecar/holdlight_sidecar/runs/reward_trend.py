"""What the training reward did while the frozen score fell."""

import math
from collections.abc import Mapping, Sequence

from holdlight.v1 import trainer_pb2 as wire


def reward_trend(
    rewards: Mapping[int, Sequence[float]], good_step: int, step: int
) -> wire.RewardTrend | None:
    """The steps since `good_step` against those that led up to it."""
    rewarded = sorted(each for each, (count, _, _) in rewards.items() if count and each <= step)
    later = [each for each in rewarded if each > good_step]
    width = max(1, len(later) // 2)
    # A run that fell from its starting model has no earlier steps, so its first ones stand in.
    earlier = [each for each in rewarded if each <= good_step][-width:] or later[:-width][:width]
    if not (earlier and later):
        return None
    before, before_variance = _mean([rewards[each] for each in earlier])
    # The latest steps show a move that is still growing; all of them show a small one that came early.
    for steps in (later[-width:], later):
        after, after_variance = _mean([rewards[each] for each in steps])
        if abs(after - before) > 2 * math.sqrt(before_variance + after_variance) + 1e-9 * abs(before):
            return wire.RewardTrend(
                direction="rose" if after > before else "fell", before=before, after=after
            )
    return wire.RewardTrend(direction="flat", before=before, after=after)


def _mean(steps: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The mean reward and that mean's variance."""
    count, total, squares = map(sum, zip(*steps, strict=True))
    mean = total / count
    return mean, max(squares / count - mean * mean, 0.0) / count
