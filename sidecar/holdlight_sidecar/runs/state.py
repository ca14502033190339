"""What the log says so far."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Rating, SeedExited, Selection, Shipment
from holdlight_sidecar.runs.lineage import Rounds

NO_ENGINE = "none"


class Failure(NamedTuple):
    seq: int
    reason: str
    problem: str


@dataclass
class Checkpoint:
    id: int
    step: int
    announced: events.CheckpointAnnounced
    lost: bool = False
    nominated: bool = False
    looks_back: bool = False
    """It was nominated, and is not where the run has got to. The hold rule would take it for a fall."""
    during_hold: bool = False
    """It was announced while its run was on hold."""
    passed_over: bool = False
    """It was a finished winner when something shipped, so its files need not be kept."""
    copy_of: "Checkpoint | None" = None
    reads: "dict[str, ReadLog]" = field(default_factory=dict)
    """The latest that was begun under each protocol."""
    failure: Failure | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.announced.files)

    @property
    def is_prompt(self) -> bool:
        return self.announced.HasField("prompt")


@dataclass
class ReadLog:
    """Where a read's samples are in the log."""

    id: int
    started: events.ReadStarted
    sample_seqs: list[int] = field(default_factory=list)
    samples: int = 0
    finished: events.ReadFinished | None = None
    step: int = 0
    seconds: float = 0.0


@dataclass(frozen=True)
class Rewind:
    """Reads after this one left the evidence."""

    last_read_id: int


@dataclass(frozen=True)
class Acknowledgement:
    pass


@dataclass
class Track:
    """A run's evidence under one protocol."""

    protocol: str = ""
    scale: wire.Scale = field(default_factory=wire.Scale)
    earlier_looks: int = 0
    history: list[events.VerdictIssued | Rewind | Acknowledgement] = field(default_factory=list)
    live: dict[int, events.VerdictIssued] = field(default_factory=dict)
    """The reads still in evidence, by id, oldest first."""


@dataclass
class RunState:
    id: str
    label: str
    info: wire.RunInfo
    attempt: int = 1
    ended: bool = False
    step: int = 0
    rollouts: int = 0
    dropped_rollouts: int = 0
    reads: int = 0
    skipped_reads: int = 0
    failed_reads: int = 0
    submits_scores: bool = False
    sampled_by_engine: bool = False
    verdicts: list[wire.Verdict] = field(default_factory=list)
    notice: str = ""
    track: Track = field(default_factory=Track)
    carried_hold: wire.Verdict | None = None
    """A hold from an earlier protocol. Re-reading old checkpoints cannot lift it."""
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    """Those that the sidecar still has."""
    pending: list[int] = field(default_factory=list)
    rereads: list[int] = field(default_factory=list)
    reading: ReadLog | None = None
    last_served_seq: int = 0
    weights_digest: str = ""
    leaked: dict[str, set[str]] = field(default_factory=dict)
    """Case ids by frozen set."""
    rewards: dict[int, list[float]] = field(default_factory=dict)
    """Count, sum and sum of squares, by step."""
    announced: dict[int, Checkpoint] = field(default_factory=dict)
    """All that no resume abandoned, kept or not."""
    submitted: dict[int, int] = field(default_factory=dict)
    """Likewise the latest submitted read of each step."""
    winner: Checkpoint | None = None
    digests: dict[str, int] = field(default_factory=dict)
    """The checkpoint that first had these weights; zero for the starting model."""
    rounds: Rounds = field(default_factory=Rounds)
    rollout_rounds: Rounds = field(default_factory=Rounds)
    duplicate: bool = False
    cost: float = 0.0
    begun_seq: int = 0
    """Of the latest attempt."""
    started_us: int = 0
    ended_us: int = 0

    @property
    def seed(self) -> int | None:
        return self.info.seed if self.info.HasField("seed") else None

    @property
    def entered(self) -> bool:
        return self.info.HasField("entry")

    def prompt_of(self, checkpoint: Checkpoint | None) -> str:
        return checkpoint.announced.prompt if checkpoint and checkpoint.is_prompt else self.info.prompt

    def keeps(self, checkpoint: Checkpoint) -> bool:
        """A prompt is in the log for good."""
        kept = checkpoint.id in self.checkpoints and not (checkpoint.lost or checkpoint.announced.failure)
        return checkpoint.is_prompt or kept

    @property
    def verdict(self) -> wire.Verdict | None:
        return self.verdicts[-1] if self.verdicts else None

    @property
    def hold(self) -> wire.Verdict | None:
        return self.verdict if self.verdict and self.verdict.state == wire.STATE_HOLD else None

    def checkpoint_of(self, read: events.VerdictIssued) -> Checkpoint | None:
        """What was read, if the sidecar still has it. Submitted scores match by step."""
        if not self.submits_scores:
            checkpoint = self.checkpoints.get(read.checkpoint_id)
            return None if checkpoint is None or checkpoint.lost else checkpoint
        at_step = (each for each in reversed(self.checkpoints.values()) if each.step == read.verdict.step)
        return next((each for each in at_step if not each.announced.failure), None)


@dataclass
class Launches:
    """Those of one seed. `seq` and `exit` are the latest one's."""

    count: int = 0
    seq: int = 0
    exit: SeedExited | None = None


@dataclass
class SweepState:
    name: str
    started_us: int
    latest_us: int = 0
    """Of the last exit or read of a seed."""
    command_digest: str = ""
    launches: dict[int, Launches] = field(default_factory=dict)
    exits: list[SeedExited] = field(default_factory=list)
    runs: list[RunState] = field(default_factory=list)
    entered_last: bool = False
    """A prompt was entered since the launcher last started."""
    protocol: str = ""
    """That of its latest read. Every winner is compared under it."""
    timings: dict[tuple[str, int], Sequence[float]] = field(default_factory=dict)
    """By protocol and checkpoint."""
    ratings: list[Rating] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)
    duplicates_seq: int = 0


@dataclass
class State:
    seq: int = 0
    agenda_seq: int = 0
    """Of the last event that could give the reader work, which rollouts never do."""
    sidecar_seq: int = 0
    model: str = ""
    """That of the last sidecar that had one."""
    sidecar: events.SidecarStarted = field(default_factory=lambda: events.SidecarStarted(engine=NO_ENGINE))
    runs: dict[str, RunState] = field(default_factory=dict)
    launches: Counter[str] = field(default_factory=Counter)
    durable: dict[str, int] = field(default_factory=dict)
    """The highest number stored from each sender."""
    frozen_sets: dict[str, int] = field(default_factory=dict)
    """The seq that stored each fingerprint."""
    frozen_set: str = ""
    """The one that was stored or read last."""
    frozen_sizes: dict[str, int] = field(default_factory=dict)
    protocols: dict[str, events.ProtocolDeclared] = field(default_factory=dict)
    reads: dict[int, ReadLog] = field(default_factory=dict)
    baselines: dict[tuple[str, str], ReadLog] = field(default_factory=dict)
    """By protocol and starting prompt."""
    sweeps: dict[str, SweepState] = field(default_factory=dict)
    selections: dict[int, Selection] = field(default_factory=dict)
    """By the seq of the event that made each."""
    shipments: list[Shipment] = field(default_factory=list)
    due: events.Record | None = None
    """The event that awaits its verdict, which is always the next event logged."""

    def set_key(self, run: RunState) -> str | int:
        """Its frozen set's fingerprint or, for submitted scores, a read that has the case ids."""
        protocol = self.protocols.get(run.track.protocol)
        return protocol.frozen_set if protocol else next(iter(run.track.live), 0)

    def leaked_cases(self, run: RunState) -> set[str]:
        protocol = self.protocols.get(run.track.protocol)
        return run.leaked.get(protocol.frozen_set, set()) if protocol else set()
