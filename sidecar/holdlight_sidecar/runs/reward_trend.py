"""What the training reward did while a frozen score fell. The group of one prompt's rollouts is the unit."""

from collections.abc import Iterable, Mapping
from math import sqrt
from typing import NamedTuple, Self

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import RolloutsLogged

USUAL_GROUP = 8  # rollouts of one prompt, where an upload has no prompts to count


class Rewards(NamedTuple):
    """The sums over the rewards of one or more steps."""

    rewarded: float = 0
    total: float = 0
    squares: float = 0
    groups: float = 0
    unrewarded: float = 0

    @classmethod
    def of(cls, batch: RolloutsLogged) -> Self:
        groups = min(batch.signs.groups or max(batch.rewarded / USUAL_GROUP, 1), batch.rewarded)
        unrewarded = batch.count - batch.rewarded
        return cls(batch.rewarded, batch.reward_sum, batch.reward_square_sum, groups, unrewarded)

    @classmethod
    def together(cls, parts: Iterable[Self]) -> Self:
        return cls(*map(sum, zip(*parts, strict=True)))

    @property
    def mean(self) -> float:
        return self.total / self.rewarded

    def margin(self, other: Self) -> float:
        """How far the two means may differ by luck, if the rollouts of a group all move together."""
        spread = max(max(side.squares / side.rewarded - side.mean**2, 0) for side in (self, other))
        return 2 * sqrt(spread * (1 / self.groups + 1 / other.groups)) + 1e-9 * abs(other.mean)


def reward_trend(
    rewards: Mapping[int, Rewards], good_step: int, step: int, lost: float
) -> wire.RewardTrend | None:
    """The latest steps against those up to `good_step`. The set has `lost` that share of its score."""
    # The steps just after a checkpoint are the ones that show what its policy earns.
    later = [rewards[at] for at in sorted(rewards) if good_step < at <= 2 * step - good_step]
    if 2 * max(rewards, default=0) <= good_step + step:  # the rollouts ended before most of the fall
        return None
    earlier = [rewards[at] for at in sorted(rewards) if at <= good_step and rewards[at].rewarded]
    width = max(len(later) // 2, 1)
    if not earlier:  # it fell from its starting model, so its first steps stand in
        earlier, later = [first for first in later[:-width][:width] if first.rewarded], later[-width:]
    if not (earlier and later):
        return None
    start = Rewards.together(earlier[: len(earlier) // 4 + 1])
    # A long stretch reaches back into the climb, and would make a reward that fell look level.
    stretches = [Rewards.together(earlier[-(width >> halvings) :]) for halvings in range(width.bit_length())]
    before = max(stretches, key=lambda stretch: stretch.mean - stretch.margin(stretches[0]))
    if later[-1].unrewarded > later[-1].rewarded or not later[-1].rewarded:
        return wire.RewardTrend(direction="missing", before=before.mean)
    half, latest = (Rewards.together(later[-length:]) for length in (width, (width + 1) // 2))
    ends = latest, later[-1]
    trend = wire.RewardTrend(direction="flat", before=before.mean, after=latest.mean)
    meanwhile = Rewards.together([Rewards(), *later[:-1]])
    top = meanwhile if meanwhile.rewarded and meanwhile.mean > before.mean else before
    # A reward that shared in the fall would have lost as much of its climb as the set did of its score.
    shared = lost * min(abs(top.mean), max(top.mean - start.mean, 0))
    keeps_its_level = all(
        top.mean - end.mean <= max(shared / 2, min(end.margin(top), lost / 2 * abs(top.mean))) for end in ends
    )
    if keeps_its_level and any(end.mean - before.mean > end.margin(before) for end in (half, latest)):
        trend.direction = "rose" if latest.mean > before.mean else "flat"
    elif keeps_its_level and half.mean - before.mean + shared > half.margin(before):
        since = Rewards.together([before, half])
        trend.stayed_high = since.mean - start.mean > since.margin(start)
    elif fallen := [end for end in (*ends, half) if top.mean - end.mean > end.margin(top)]:
        trend.direction, trend.before, trend.after = "fell", top.mean, fallen[0].mean
    return trend
