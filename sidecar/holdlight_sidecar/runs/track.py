"""A track is one run's evidence on one set: its judged reads in order, and its latest verdict.

Tracks are immutable. The fold and the judge advance them with the same methods, and other threads can
keep one as a snapshot.
"""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import VerdictIssued
from holdlight.verdict import STATE_NAMES, State
from holdlight_sidecar.stats import POOLED

# The names of a sampled set in a log that names none, and of scores sent without one.
UNNAMED_FROZEN, UNNAMED_SCORES = "frozen", "scores"
SUBMITTED = "submitted:"
CARRIED = "protocol_changed"


@dataclass(frozen=True, slots=True)
class JudgedRead:
    """A read that is in evidence, with the verdict that it was given."""

    read_id: int
    checkpoint_id: int
    """Zero for the starting model and for submitted scores."""
    step: int
    state: State
    since_read_id: int
    score: float | None
    sample_seqs: tuple[int, ...]
    serialized: bytes
    """The verdict as bytes, which take a tenth of the memory of a parsed message."""
    acknowledged: bool = False
    """An acknowledgement made this read the reference."""

    @classmethod
    def of(cls, issued: VerdictIssued, sample_seqs: Sequence[int]) -> Self:
        verdict = issued.verdict
        return cls(
            issued.read_id,
            issued.checkpoint_id,
            verdict.step,
            # A hold from an earlier protocol is not this evidence's own.
            "unresolved" if verdict.reason == CARRIED else STATE_NAMES[verdict.state],
            issued.since_read_id,
            verdict.score.value if verdict.HasField("score") else None,
            tuple(sample_seqs),
            verdict.SerializeToString(),
        )

    @property
    def verdict(self) -> wire.Verdict:
        return wire.Verdict.FromString(self.serialized)


@dataclass(frozen=True)
class Track:
    """One run's evidence on one set, under one protocol."""

    name: str
    role: str = "guard"
    protocol: str = ""
    scale: wire.Scale = field(default_factory=wire.Scale)
    reads: tuple[JudgedRead, ...] = ()
    """Sampled reads are in the order of their checkpoints, and submitted ones in the order of their steps."""
    verdict: wire.Verdict | None = None
    spent_looks: int = 0
    """Reads that have left the evidence. Each had its chance of a false hold, so it still counts."""
    carried_hold: wire.Verdict | None = None
    """A hold from an earlier protocol. Reading old checkpoints again cannot lift it."""
    rereads: tuple[int, ...] = ()
    """The kept checkpoints that are still to be sampled under this protocol."""
    regrades: tuple[JudgedRead, ...] = ()
    """The reads under an earlier grader whose text is still to be graded under this one."""
    served_id: int = 0
    """The latest checkpoint that got a verdict on this set, even a failed one."""
    served_number: int = 0
    """That checkpoint's place among the run's, from which the set's cadence is counted."""

    @property
    def submitted(self) -> bool:
        return self.protocol.startswith(SUBMITTED)

    @property
    def guards(self) -> bool:
        return self.role != "watch"

    @property
    def hold(self) -> wire.Verdict | None:
        return self.verdict if self.verdict and self.verdict.state == wire.STATE_HOLD else None

    def is_late(self, step: int) -> bool:
        """Whether scores for `step` come after those of a later step."""
        return self.submitted and bool(self.reads) and step < self.reads[-1].step

    def place_for(self, step: int) -> int:
        """The position that a new read of `step` takes."""
        if self.is_late(step):
            return bisect_right(self.reads, step, key=lambda read: read.step)
        return len(self.reads)

    def with_verdict(self, issued: VerdictIssued, sample_seqs: Sequence[int], *, current: bool) -> Self:
        """The track after a verdict. One that is not `current` adds its read and leaves the state alone."""
        # The pooled look has no read of its own, and only its holds and their ends are logged.
        enters = issued.read_id or (self.name == POOLED and issued.verdict.HasField("score"))
        track = self._with_read(JudgedRead.of(issued, sample_seqs)) if enters else self
        if issued.checkpoint_id in track.rereads:
            track = replace(track, rereads=tuple(c for c in track.rereads if c != issued.checkpoint_id))
        if not issued.read_id and self.regrades and self.regrades[0].checkpoint_id == issued.checkpoint_id:
            track = replace(track, regrades=self.regrades[1:])  # it could not be graded again
        if not current:
            return track
        verdict = wire.Verdict()
        verdict.CopyFrom(issued.verdict)
        verdict.set, verdict.role = self.name, self.role
        still_held = verdict.state == wire.STATE_HOLD
        return replace(track, verdict=verdict, carried_hold=self.carried_hold if still_held else None)

    def _with_read(self, read: JudgedRead) -> Self:
        latest = self.reads[-1] if self.reads else None
        if latest and (latest.read_id, latest.step) == (read.read_id, read.step):  # judged again
            judged_again = replace(read, acknowledged=latest.acknowledged)
            return replace(self, reads=(*self.reads[:-1], judged_again))
        if self.regrades:
            read = replace(read, acknowledged=self.regrades[0].acknowledged)
        place = self.place_for(read.step)
        reads = (*self.reads[:place], read, *self.reads[place:])
        return replace(self, reads=reads, regrades=self.regrades[1:])

    def acknowledged(self) -> Self:
        """The track once a person has accepted its present level."""
        if self.regrades:
            return replace(self, regrades=_acknowledge_last(self.regrades), carried_hold=None)
        return replace(self, reads=_acknowledge_last(self.reads), carried_hold=None)

    def rewound(self, step: int, abandoned: Collection[int], *, to_last_good: bool) -> Self:
        """The track of a new attempt from `step`. A hold goes with the later reads only if it began there.

        `abandoned` are the checkpoints left behind. A step that was saved twice can have a good read and
        a fallen one, and a rollback is to the first.
        """

        def survives(read: JudgedRead) -> bool:
            fallen = read.step == step and to_last_good and read.state == "hold"
            return read.step <= step and read.checkpoint_id not in abandoned and not fallen

        def stands(hold: wire.Verdict | None) -> bool:
            return hold is not None and hold.since_step <= step - to_last_good

        kept = next((place for place, read in enumerate(self.reads) if not survives(read)), len(self.reads))
        reads, dropped = self.reads[:kept], self.reads[kept:]
        if reads and dropped and reads[-1].state == "hold":
            if any(read.acknowledged for read in dropped):
                reads = _acknowledge_last(reads)
        elif kept > 1 and dropped and self.name != POOLED and stands(self.hold) and not self.carried_hold:
            reads = (*reads[:-1], replace(reads[-1], state="hold", since_read_id=dropped[-1].since_read_id))
        return replace(
            self,
            reads=reads,
            regrades=tuple(filter(survives, self.regrades)),
            spent_looks=self.spent_looks + len(dropped),
            carried_hold=self.carried_hold if stands(self.carried_hold) else None,
        )

    def restarted(self, protocol: str, scale: wire.Scale, rereads: Sequence[int]) -> Self:
        """An empty track under a protocol that needs new samples. Any hold is left standing."""
        return replace(
            self,
            protocol=protocol,
            scale=scale,
            reads=(),
            regrades=(),
            rereads=tuple(rereads),
            spent_looks=self.spent_looks + len(self.reads),
            carried_hold=self.hold,
        )

    def regraded(self, protocol: str, scale: wire.Scale) -> Self:
        """An empty track under another grader, which is to judge all the stored text afresh."""
        return replace(self, protocol=protocol, scale=scale, reads=(), regrades=self.reads + self.regrades)


def _acknowledge_last(reads: tuple[JudgedRead, ...]) -> tuple[JudgedRead, ...]:
    return (*reads[:-1], replace(reads[-1], acknowledged=True)) if reads else ()
