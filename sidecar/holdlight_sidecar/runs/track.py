"""A track is one run's evidence on one set: its judged reads in order, and its latest verdict.

Tracks are immutable. The fold and the judge advance them with the same methods, and other threads can
keep one as a snapshot.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import groupby
from math import inf, isnan
from typing import NamedTuple, Self

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import VerdictIssued
from holdlight.verdict import STATE_NAMES, State, Verdict
from holdlight_sidecar.stats import POOLED

# The names of a sampled set in a log that names none, and of scores sent without one.
UNNAMED_FROZEN, UNNAMED_SCORES = "frozen", "scores"
SUBMITTED = "submitted:"
CARRIED = "protocol_changed"
NO_VERDICT = wire.Verdict(reason=Verdict.reason, summary=Verdict.summary, headline=Verdict.headline)
NO_SCORES = wire.Verdict(
    reason="no_scores",
    summary='No scores have come for this guarding set; submit them, or give it the role "watch".',
)


class Shared:
    """A value that copies of a run's history have in common."""

    __slots__ = ()

    def __deepcopy__(self, _: object) -> Self:
        return self


class Phase(Enum):
    """What a set is doing in one run."""

    READING = auto()
    READING_AGAIN = auto()
    """Its protocol changed, and the kept checkpoints are being sampled under the new one."""
    GRADING_AGAIN = auto()
    """Its grader changed, and the stored text is being marked by the new one."""
    REMOVED = auto()
    """The settings no longer name it. It stays for its hold, or as the record of an ended run."""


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
    leaked_cases: int = 0
    """How many leaked cases `score` leaves out."""
    unscorable_share: float = 0.0
    is_sound: bool = True
    """Enough of it was scored for it to speak for its checkpoint."""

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
            leaked_cases=verdict.leaked_cases,
            unscorable_share=verdict.texture.unscorable_share,
            is_sound=verdict.HasField("score") and verdict.reason != "unscorable",
        )

    @property
    def verdict(self) -> wire.Verdict:
        return wire.Verdict.FromString(self.serialized)


class Failures(NamedTuple):
    """A row of failed reads, and the last of them. Only a read of that policy or a later one ends it."""

    reads: int
    checkpoint_id: int
    step: int
    starting_model: bool
    reason: str
    problem: str


@dataclass(frozen=True)
class Track(Shared):
    """One run's evidence on one set, under one protocol."""

    name: str
    role: str = "guard"
    submitted: bool = False
    """Its scores come from elsewhere, and not from the sidecar's engine."""
    removed: bool = False
    protocol: str = ""
    scale: wire.Scale = field(default_factory=wire.Scale)
    reads: tuple[JudgedRead, ...] = ()
    """Sampled reads are in the order of their checkpoints, and submitted ones in the order of their steps."""
    verdict: wire.Verdict | None = None
    failure: Failures | None = None
    spent_looks: int = 0
    """Reads that have left the evidence. Each had its chance of a false hold, so it still counts."""
    carried_hold: wire.Verdict | None = None
    """A hold from an earlier protocol. Reading old checkpoints again cannot lift it."""
    rereads: tuple[int, ...] = ()
    """The kept checkpoints that are still to be sampled under this protocol."""
    regrades: tuple[JudgedRead, ...] = ()
    """The reads under an earlier grader whose text is still to be graded under this one."""
    was_above_the_floor: bool = False
    """It was under an earlier grader. One that fails every reply may be broken, so it vouches for none."""
    served_id: int = 0
    """The latest checkpoint that got a verdict on this set, even a failed one."""
    served_number: int = 0
    """That checkpoint's place among the run's, from which the set's cadence is counted."""

    @property
    def phase(self) -> Phase:
        if self.removed:
            return Phase.REMOVED
        if self.regrades:
            return Phase.GRADING_AGAIN
        return Phase.READING_AGAIN if self.rereads else Phase.READING

    @property
    def key(self) -> str:
        """What tells its reads from any other set's. Submitted sets on one scale share a protocol."""
        return f"{self.protocol} {self.name}" if self.submitted else self.protocol

    @property
    def awaits_first_scores(self) -> bool:
        return self.submitted and not self.protocol

    @property
    def standing(self) -> wire.Verdict:
        """Its latest verdict, or the words for having none."""
        return self.verdict or (NO_SCORES if self.awaits_first_scores else NO_VERDICT)

    @property
    def latest_read(self) -> wire.Verdict | None:
        """The verdict on its latest read. A run whose checkpoints all fail has not scored its baseline's."""
        has_only_failed = self.failure and not self.submitted and len(self.reads) == 1
        return self.reads[-1].verdict if self.reads and not has_only_failed else None

    @property
    def guards(self) -> bool:
        return self.role != "watch"

    @property
    def hold(self) -> wire.Verdict | None:
        return self.verdict if self.verdict and self.verdict.state == wire.STATE_HOLD else None

    def is_late(self, step: int) -> bool:
        """Whether scores for `step` come after those of a later step."""
        return self.submitted and bool(self.reads) and step < self.reads[-1].step

    def reads_at(self, step: int) -> tuple[JudgedRead, ...]:
        """The submitted reads of one step."""
        return self.reads[bisect_left(self.reads, step, key=lambda read: read.step) : self.place_for(step)]

    def place_for(self, step: int) -> int:
        """The position that a new read of `step` takes."""
        if self.is_late(step):
            return bisect_right(self.reads, step, key=lambda read: read.step)
        return len(self.reads)

    def with_verdict(self, issued: VerdictIssued, sample_seqs: Sequence[int], *, current: bool) -> Self:
        """The track after a verdict. One that is not `current` adds its read and leaves the state alone."""
        # The pooled look has no read of its own, and only its holds and their ends are logged.
        enters = issued.read_id or (self.name == POOLED and issued.verdict.HasField("score"))
        track = self.without(issued.replaces).with_scores(issued.rescored, issued.verdict.leaked_cases)
        if enters:
            read = JudgedRead.of(issued, sample_seqs)
            is_suspect = self.was_above_the_floor and issued.verdict.reason == "at_floor"
            track = track._with_read(replace(read, is_sound=False) if is_suspect else read)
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
        track = replace(track, verdict=verdict, failure=self._failure_after(issued))
        return track if still_held else replace(track, carried_hold=None)

    def _failure_after(self, issued: VerdictIssued) -> Failures | None:
        failure, verdict = self.failure, issued.verdict
        if failure and issued.checkpoint_id < failure.checkpoint_id and not self.submitted:
            return failure
        if verdict.problem:
            facts = verdict.step, verdict.starting_model, verdict.reason, verdict.problem
            return Failures(failure.reads + 1 if failure else 1, issued.checkpoint_id, *facts)
        return None if issued.read_id else failure

    def without(self, read_id: int) -> Self:
        """The track without a read that another is to replace."""
        if not read_id:
            return self
        reads = tuple(read for read in self.reads if read.read_id != read_id)
        return replace(self, reads=reads, spent_looks=self.spent_looks + 1)

    def with_scores(self, scores: Mapping[int, float], leaked_cases: int) -> Self:
        """The track with new scores, by read id, which leave out so many leaked cases."""
        if not scores:
            return self

        def rescored(read: JudgedRead) -> JudgedRead:
            score = scores[read.read_id]
            return replace(read, score=None if isnan(score) else score, leaked_cases=leaked_cases)

        return replace(self, reads=tuple(rescored(r) if r.read_id in scores else r for r in self.reads))

    def falls(self) -> list[tuple[int, float]]:
        """The first and last step of each fall that was held. An acknowledged read ends one."""
        falls: list[tuple[int, float]] = []
        for held, reads in groupby(self.reads, lambda read: read.state == "hold" and not read.acknowledged):
            if held:
                first, *later = reads
                falls.append((first.verdict.since_step or first.step, (later or [first])[-1].step))
        return [*falls, (self.hold.since_step, inf)] if self.hold else falls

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
            fallen = read.step == step and to_last_good and read.state == "hold" and not read.acknowledged
            return read.step <= step and read.checkpoint_id not in abandoned and not fallen

        def stands(hold: wire.Verdict | None) -> bool:
            return hold is not None and hold.since_step <= step - to_last_good

        kept = next((place for place, read in enumerate(self.reads) if not survives(read)), len(self.reads))
        reads, dropped = self.reads[:kept], self.reads[kept:]
        if reads and dropped and reads[-1].state == "hold":
            if any(read.acknowledged for read in dropped):
                reads = _acknowledge_last(reads)
        elif self.name == POOLED:
            # Only the pooled look's holds are listed, so the fall's first one moves back to the resume.
            if dropped and dropped[0].state == "hold" and stands(dropped[0].verdict):
                accepted = any(read.acknowledged for read in dropped)
                reads = (*reads, replace(dropped[0], step=step, acknowledged=accepted))
        elif kept > 1 and dropped and stands(self.hold) and not self.carried_hold:
            reads = (*reads[:-1], replace(reads[-1], state="hold", since_read_id=dropped[-1].since_read_id))
        return replace(
            self,
            reads=reads,
            regrades=tuple(filter(survives, self.regrades)),
            spent_looks=self.spent_looks + len(dropped),
            carried_hold=self.carried_hold if stands(self.carried_hold) else None,
        )

    def restarted(self, protocol: str, scale: wire.Scale, rereads: Sequence[int] = ()) -> Self:
        """An empty track under a protocol that needs new samples. Any hold is left standing."""
        return replace(
            self,
            submitted=protocol.startswith(SUBMITTED),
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
        scored = self.was_above_the_floor or any(read.state == "clear" for read in self.reads)
        again = replace(self, protocol=protocol, scale=scale, was_above_the_floor=scored)
        return replace(again, reads=(), regrades=self.reads + self.regrades)


def _acknowledge_last(reads: tuple[JudgedRead, ...]) -> tuple[JudgedRead, ...]:
    return (*reads[:-1], replace(reads[-1], acknowledged=True)) if reads else ()
