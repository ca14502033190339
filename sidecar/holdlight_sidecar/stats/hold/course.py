"""What has happened to a run besides its scores: its steps, holds and acknowledgements."""

from bisect import bisect_left
from dataclasses import dataclass, field, replace

from holdlight_sidecar.stats.hold.history import Window
from holdlight_sidecar.stats.hold.layout import WHOLE


@dataclass(frozen=True)
class Hold:
    since_step: int | None
    since: int | None = None  # the first fallen read; None if the hold was raised under another protocol
    earliest: int | None = None  # the first read that may have fallen
    group: int = WHOLE
    ended: int | None = None  # the first read after it
    acknowledged: bool = False


@dataclass
class Course:
    steps: list[int] = field(default_factory=list)  # by position
    holds: list[Hold] = field(default_factory=list)
    starts: list[int] = field(default_factory=list)  # the reads at which the reference was reset
    gain_shown: int | None = None  # the read that first showed a gain

    @property
    def hold(self) -> Hold | None:
        return self.holds[-1] if self.holds and self.holds[-1].ended is None else None

    @property
    def start(self) -> int:
        """No earlier read can be the reference."""
        return self.starts[-1] if self.starts else 0

    @property
    def fresh(self) -> int:
        """No earlier read can raise a hold: those that raised the last one have been answered."""
        return max(self.start, *(hold.ended or 0 for hold in self.holds[-2:]), 0)

    def position(self, step: int) -> int:
        """Of the first read at or after a step."""
        return bisect_left(self.steps, step)

    def span(self, window: Window) -> tuple[int, int]:
        return self.steps[window[0]], self.steps[window[1] - 1]

    def unheld_steps(self, stretches: list[Window]) -> list[int]:
        """Stretch by stretch, latest first, without the reads of past holds."""
        steps = [step for first, last in stretches for step in reversed(self.steps[first:last])]
        if not self.holds:
            return steps
        past = (hold for hold in self.holds if hold.ended is not None and hold.since is not None)
        held = {step for hold in past for step in self.steps[hold.since : hold.ended]}
        return [step for step in steps if step not in held]

    def lift(self, position: int, *, acknowledged: bool = False) -> None:
        if self.hold:
            self.holds[-1] = replace(self.holds[-1], ended=position, acknowledged=acknowledged)

    def acknowledge(self, latest: int) -> None:
        self.starts.append(latest)
        self.lift(latest, acknowledged=True)

    def rewind(self, step: int, latest: Window) -> None:
        """End with the `latest` reads. A hold goes if it began later, and returns if it ended later."""
        reads = latest[1]
        del self.steps[reads:]
        self.starts = [start for start in self.starts if start < reads]
        self.holds = [hold for hold in self.holds if hold.since_step is None or hold.since_step <= step]
        if self.gain_shown is not None and self.gain_shown >= reads:
            self.gain_shown = None
        if self.holds and (last := self.holds[-1]).ended is not None and last.ended >= reads:
            self.holds[-1] = replace(last, ended=None)
            if last.acknowledged:
                self.acknowledge(latest[0])
