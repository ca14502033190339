"""What has been sent, and what a file that is new or has changed means. No I/O."""

from dataclasses import dataclass, field
from typing import Literal

Kind = Literal["rollouts", "checkpoint"]


@dataclass(frozen=True)
class Item:
    """A rollout file or a checkpoint, as the disk shows it."""

    kind: Kind
    path: str
    step: int
    stamp: str
    """Names, sizes and times. While it stays the same, there is nothing to look at."""
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Took:
    """An item was dealt with, as far as its `size`."""

    item: Item
    digest: str
    announced: bool = False
    counts: bool = True
    """False for what is not part of the present attempt."""


@dataclass(frozen=True)
class Resumed:
    """The trainer went back to `step`, as the item `sign` showed."""

    step: int
    sign: Item


@dataclass(frozen=True)
class Held:
    """Whether the commands for the present hold, and for its stop, have been started."""

    holding: bool
    stopping: bool = False


@dataclass(frozen=True)
class Ended:
    """The end of the run was sent."""

    ended: bool


Entry = Took | Resumed | Held | Ended


@dataclass
class Progress:
    """All the notes so far, folded into what the follower needs to know."""

    seen: dict[str, Took] = field(default_factory=dict)
    attempt: dict[Kind, dict[str, Took]] = field(default_factory=lambda: {"rollouts": {}, "checkpoint": {}})
    """What belongs to the present attempt, in order of step."""
    resumed: Resumed | None = None
    held: Held = Held(False)
    ended: bool = False

    def apply(self, entry: Entry) -> None:
        match entry:
            case Took(item=item):
                before, self.seen[item.path] = self.seen.get(item.path), entry
                self.ended &= not entry.counts or (before is not None and before.digest == entry.digest)
                if entry.counts:
                    self.attempt[item.kind][item.path] = entry
            case Resumed(step=step):
                self.resumed = entry
                for kind, taken in self.attempt.items():
                    self.attempt[kind] = {
                        path: each for path, each in taken.items() if each.item.step <= step
                    }
            case Held():
                self.held = entry
            case Ended():
                self.ended = entry.ended

    def is_unchanged(self, item: Item) -> bool:
        return item.path in self.seen and self.seen[item.path].item.stamp == item.stamp

    def latest(self, kind: Kind) -> Took | None:
        return next(reversed(self.attempt[kind].values()), None)

    def last_announced_step(self) -> int | None:
        checkpoints = reversed(self.attempt["checkpoint"].values())
        return next((each.item.step for each in checkpoints if each.announced), None)

    def is_leftover(self, item: Item) -> bool:
        """Written before what it would follow, as by an attempt that the trainer has abandoned."""
        sign = self.resumed.sign if self.resumed else None
        if sign and item.step > sign.step and item.modified_ns < sign.modified_ns:
            return True
        latest = self.latest(item.kind)
        if latest is None or item.step > latest.item.step:
            return False
        return item.path not in self.attempt[item.kind] and item.modified_ns < latest.item.modified_ns

    def resume_shown_by(self, item: Item) -> Resumed | None:
        """New content at a step that the run has already passed means that the trainer went back."""
        latest = self.latest(item.kind)
        if latest is None or item.step > latest.item.step:
            return None
        if item.kind == "rollouts":
            return Resumed(max(item.step - 1, 0), item)
        steps = (each.item.step for each in self.attempt["checkpoint"].values())
        return Resumed(max((step for step in steps if step < item.step), default=0), item)
