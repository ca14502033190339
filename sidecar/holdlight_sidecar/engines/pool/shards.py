"""Dividing draws among workers so that each is answered exactly once. No I/O and no clock."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from holdlight_sidecar.engines.interface import Draw, Sample

# A shard is late at this multiple of the longest that a finished one took, plus the slack.
LATE_FACTOR = 1.5
SLACK_SECONDS = 1.0
# And before any has finished, at this age.
UNKNOWN_SECONDS = 60.0


@dataclass(eq=False)
class _Shard:
    draws: Sequence[Draw]
    taken_at: dict[Hashable, float] = field(default_factory=dict)
    """By the workers that are on it now."""
    losses: int = 0


class Shards:
    """Only a late shard is given to a second worker.

    Racing every tail would be quicker, but where two engines differ in their last bits, the first answer
    is more often the shorter one, and that would bias the scores.
    """

    def __init__(self, draws: Sequence[Draw], workers: int, largest: int) -> None:
        count = min(len(draws), workers * -(-len(draws) // (workers * largest)))
        self._shards = [
            _Shard(draws[len(draws) * n // count : len(draws) * (n + 1) // count]) for n in range(count)
        ]
        self._open = set(draws)
        self._working: dict[Hashable, _Shard] = {}
        self._longest: float | None = None

    @property
    def done(self) -> bool:
        return not self._open

    @property
    def most_losses(self) -> int:
        """Of workers on any one unfinished shard."""
        return max((shard.losses for shard in self._shards), default=0)

    def take(self, worker: Hashable, now: float) -> list[Draw]:
        """What an idle worker should sample, which may be nothing."""
        patience = UNKNOWN_SECONDS if self._longest is None else LATE_FACTOR * self._longest + SLACK_SECONDS
        for shard in sorted(self._shards, key=lambda shard: len(shard.taken_at)):
            wanted = all(now - then > patience for then in shard.taken_at.values())
            if wanted and (missing := [draw for draw in shard.draws if draw in self._open]):
                shard.taken_at[worker], self._working[worker] = now, shard
                return missing
        return []

    def accept(self, samples: Sequence[Sample]) -> list[Sample]:
        """Those that are the first for their draw."""
        fresh = [sample for sample in samples if sample.draw in self._open]
        self._open.difference_update(sample.draw for sample in fresh)
        return fresh

    def finish(self, worker: Hashable, now: float) -> None:
        shard = self._working.pop(worker)
        # The loser of a race was late, and its time says nothing of what is usual.
        if shard in self._shards:
            self._shards.remove(shard)
            self._longest = max(self._longest or 0, now - shard.taken_at[worker])

    def lose(self, worker: Hashable) -> None:
        if shard := self._working.pop(worker, None):
            del shard.taken_at[worker]
            shard.losses += 1
