"""The state is what the log says so far: its runs, their checkpoints and reads, and its sweeps."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Rating, SeedExited, Selection, Shipment
from holdlight_sidecar.causes.warnings import Detector
from holdlight_sidecar.runs.lineage import Rounds
from holdlight_sidecar.runs.track import UNNAMED_FROZEN, Track
from holdlight_sidecar.scores.case_scores import CaseScores, Groups
from holdlight_sidecar.stats import POOLED

NO_ENGINE = "none"
HISTORY_LOST = "history_lost"
# A stream that falls further behind than this skips to the newer verdicts.
RECENT_VERDICTS = 32
DEFAULT_SET = events.SetDeclared(role="guard", every=1, tolerance=0.05, budget=1, source="submitted")


class Failure(NamedTuple):
    """Why a checkpoint's latest read failed."""

    seq: int
    reason: str
    problem: str


@dataclass(slots=True)
class Checkpoint:
    """A policy that a run announced. Its id is the seq of the announcement."""

    id: int
    step: int
    announced: events.CheckpointAnnounced
    number: int = 0
    """Its place among the run's checkpoints, from 1."""
    earlier_saves: int = 0
    """How many usable checkpoints the run had already announced at the same step."""
    secured: bool = False
    lost: bool = False
    nominated: bool = False
    is_earlier_policy: bool = False
    """It was nominated, and is not where the run has got to. The hold rule would take it for a fall."""
    during_hold: bool = False
    """It was announced while its run was on hold."""
    passed_over: bool = False
    """It was a finished winner when something shipped, so its files need not be kept."""
    copy_of: "Checkpoint | None" = None
    reads: "dict[str, ReadLog]" = field(default_factory=dict)
    """For each protocol, the latest read that was begun under it."""
    failure: Failure | None = None

    @property
    def size(self) -> int:
        return sum(file.size for file in self.announced.files)

    @property
    def is_linked(self) -> bool:
        """Whether the trainer can still write through to its files."""
        return self.announced.linked and not self.secured

    @property
    def is_prompt(self) -> bool:
        return self.announced.HasField("prompt")

    @property
    def is_adapter(self) -> bool:
        return any(file.name == "adapter_model.safetensors" for file in self.announced.files)


@dataclass(slots=True)
class ReadLog:
    """Where a read's samples are in the log, and how far it has got. Its id is the seq of its start."""

    id: int
    protocol: str = ""
    step: int = 0
    sample_seqs: tuple[int, ...] = ()
    samples: int = 0
    seconds: float = 0.0
    for_sweep_only: bool = False
    """It is read for a sweep's comparison, and the hold rule does not judge it."""
    regrades: int = 0
    """The read whose stored text it grades again, if any."""
    abandoned: bool = False
    """Its scores came after a resume, and are of a policy that the resume left behind."""
    finished: bool = False
    failed: bool = False
    weights_digest: str = ""
    groups: Groups = ()

    @property
    def succeeded(self) -> bool:
        return self.finished and not self.failed


class AbandonedSteps(NamedTuple):
    """What the latest resume left behind, by which late scores of the old attempt are recognised."""

    resumed_from: int
    checkpoints: frozenset[int]
    scored: dict[str, frozenset[int]]
    """For each submitted set, the steps that the old attempt had scored."""


@dataclass
class RunState:
    """One launch of a training or a search, through all its attempts."""

    id: str
    label: str
    info: wire.RunInfo
    attempt: int = 1
    ended: bool = False
    failure: str = ""
    """What ended the trainer, if it did not finish."""
    hidden: bool = False
    history_lost: bool = False
    step: int = 0
    first_step: int | None = None
    trained_step: int | None = None
    """The latest step of the present attempt that has rollouts or a checkpoint."""
    abandoned: AbandonedSteps | None = None
    rollouts: int = 0
    dropped_rollouts: int = 0
    reads: int = 0
    skipped_reads: int = 0
    failed_reads: int = 0
    scores_only: bool = False
    """Its first scores named no set and came before any checkpoint, so the engine leaves it alone."""
    has_announced: bool = False
    tracks: dict[str, Track] = field(default_factory=dict)
    """By set, in the order of the settings and then of the first scores."""
    verdicts: deque[wire.Verdict] = field(default_factory=lambda: deque(maxlen=RECENT_VERDICTS))
    """The latest of the run's own verdicts, as its trainer is told them."""
    verdict_count: int = 0
    acknowledged_step: int = 0
    cause_since_step: int | None = None
    """The step at which the behaviour behind the latest hold began."""
    warnings: dict[str, wire.RolloutWarning] = field(default_factory=dict)
    """The warnings that are in force, as the log has them."""
    detector: Detector = field(default_factory=Detector, compare=False)
    """The warnings that the rollouts call for. The journal logs any difference."""
    notice: str = ""
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    """The checkpoints whose files the sidecar still has."""
    announced: dict[int, Checkpoint] = field(default_factory=dict)
    """All the checkpoints that no resume abandoned, kept or not."""
    start: Checkpoint | None = None
    """The run's own starting policy, where that is not the sidecar's starting model."""
    pending: list[int] = field(default_factory=list)
    """The checkpoints that the engine has yet to read on some set."""
    last_served_seq: int = 0
    leaked: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each frozen set's fingerprint, the ids of the cases that training has seen."""
    rewards: dict[int, list[float]] = field(default_factory=dict)
    """For each step, the count, sum and sum of squares of its rewards."""
    submitted: dict[int, int] = field(default_factory=dict)
    """For each step, the id of its latest submitted read on the target set."""
    winner: Checkpoint | None = None
    digests: dict[str, int] = field(default_factory=dict)
    """For each digest of weights, the checkpoint that first had them; zero for the starting model."""
    rounds: Rounds = field(default_factory=Rounds)
    rollout_rounds: Rounds = field(default_factory=Rounds)
    duplicate: bool = False
    cost: float = 0.0
    begun_seq: int = 0
    """The log position where the current attempt began."""
    started_us: int = 0
    ended_us: int = 0
    heard_at_us: int = 0
    """When the log last had an event from the trainer."""

    @property
    def seed(self) -> int | None:
        return self.info.seed if self.info.HasField("seed") else None

    @property
    def entered(self) -> bool:
        return self.info.HasField("entry")

    @property
    def sets(self) -> list[Track]:
        return self.counted(self.tracks.values())

    def counted(self, tracks: Iterable[Track]) -> list[Track]:
        """Of these tracks, the sets that the run is judged on. The engine's wait for a first checkpoint."""
        sets = [track for track in tracks if track.name != POOLED]
        submitted = [track for track in sets if track.submitted]
        return submitted if submitted and not self.has_announced else sets

    @property
    def sampled(self) -> list[Track]:
        return [track for track in self.tracks.values() if track.name != POOLED and not track.submitted]

    @property
    def target(self) -> Track:
        """The track of the first set, which gives the run its score and on which sweeps rank."""
        return sets[0] if (sets := self.sets) else Track(UNNAMED_FROZEN)

    @property
    def verdict(self) -> wire.Verdict | None:
        return self.verdicts[-1] if self.verdicts else None

    @property
    def hold(self) -> wire.Verdict | None:
        return self.verdict if self.verdict and self.verdict.state == wire.STATE_HOLD else None

    @property
    def has_just_resumed(self) -> bool:
        """Whether the present attempt has had no checkpoint, and no verdict but the one on its resume."""
        has_checkpoint = next(reversed(self.announced), 0) > self.begun_seq
        return not has_checkpoint and self.verdict is not None and self.verdict.reason == "resumed"

    def prompt_of(self, checkpoint: Checkpoint | None) -> str:
        return checkpoint.announced.prompt if checkpoint and checkpoint.is_prompt else self.info.prompt

    def keeps(self, checkpoint: Checkpoint) -> bool:
        """Whether the policy can still be loaded. A prompt is in the log for good."""
        kept = checkpoint.id in self.checkpoints and not (checkpoint.lost or checkpoint.announced.failure)
        return checkpoint.is_prompt or kept


@dataclass
class Launches:
    """The launches of one seed of a sweep. `seq` and `exit` are the latest one's."""

    count: int = 0
    seq: int = 0
    exit: SeedExited | None = None


@dataclass
class SweepState:
    """The runs that share a sweep's name, and what was logged about the sweep as a whole."""

    name: str
    started_us: int
    latest_us: int = 0
    """The time of the last exit or read of a seed."""
    command_digest: str = ""
    launches: dict[int, Launches] = field(default_factory=dict)
    exits: list[SeedExited] = field(default_factory=list)
    runs: list[RunState] = field(default_factory=list)
    entered_last: bool = False
    """A prompt was entered since the launcher last started."""
    protocol: str = ""
    """The protocol of its latest read on the target set. Every winner is compared under it."""
    timings: dict[tuple[str, int], Sequence[float]] = field(default_factory=dict)
    """The seconds of single requests, by protocol and checkpoint."""
    ratings: list[Rating] = field(default_factory=list)
    duplicates: list[str] = field(default_factory=list)
    duplicates_seq: int = 0


@dataclass
class State:
    """Everything that the sidecar knows. It is the fold of the log, and a restart rebuilds the same one."""

    checkpoint_folder: str = ""
    """Where the kept checkpoints are now. The data folder may have moved since a verdict named one."""
    seq: int = 0
    agenda_seq: int = 0
    """The last event that could give the reader work, which rollouts never do."""
    sidecar_seq: int = 0
    model: str = ""
    """The starting model of the last sidecar that had one."""
    sidecar: events.SidecarStarted = field(default_factory=lambda: events.SidecarStarted(engine=NO_ENGINE))
    sets: dict[str, events.SetDeclared] = field(default_factory=dict)
    """The sets that the latest sidecar's settings name."""
    runs: dict[str, RunState] = field(default_factory=dict)
    launches: Counter[str] = field(default_factory=Counter)
    durable: dict[str, int] = field(default_factory=dict)
    """The highest number stored from each sender."""
    frozen_sets: dict[str, int] = field(default_factory=dict)
    """The seq that stored each fingerprint."""
    frozen_sizes: dict[str, int] = field(default_factory=dict)
    protocols: dict[str, events.ProtocolDeclared] = field(default_factory=dict)
    reads: dict[int, ReadLog] = field(default_factory=dict)
    baselines: dict[tuple[str, str], ReadLog] = field(default_factory=dict)
    """The reads of the starting model, by protocol and starting prompt."""
    sweeps: dict[str, SweepState] = field(default_factory=dict)
    selections: dict[int, Selection] = field(default_factory=dict)
    """By the seq of the event that made each."""
    unlogged_rollbacks: list[Selection] = field(default_factory=list)
    """The rollbacks that no event states yet. The journal logs each, so that SQL sees it too."""
    shipments: list[Shipment] = field(default_factory=list)
    due: events.Record | None = None
    """The event that awaits its verdicts, which are always the next events logged."""

    def declared(self, name: str) -> events.SetDeclared:
        """The settings under which a set is judged."""
        others = self.sidecar.other_sets if self.sidecar.HasField("other_sets") else DEFAULT_SET
        return self.sets.get(name, others)

    def frozen_set_of(self, track: Track) -> str:
        """The fingerprint of a track's cases, or nothing where its reads bring their own."""
        protocol = self.protocols.get(track.protocol)
        return protocol.frozen_set if protocol else ""

    def fingerprint_of(self, track: Track) -> str:
        """What a track's cases, leaks and wear are filed under. Submitted scores have nothing."""
        protocol = self.protocols.get(track.protocol)
        return protocol.frozen_set or protocol.harness if protocol else ""

    def set_key(self, track: Track) -> str | int:
        """A track's fingerprint or, where it has none, a read that has the case ids."""
        return self.fingerprint_of(track) or next((read.sample_seqs[0] for read in track.reads[:1]), 0)

    def leaked_cases(self, run: RunState, track: Track) -> frozenset[str]:
        return run.leaked.get(self.fingerprint_of(track), frozenset())

    def weighted(self, read: ReadLog, sampled: CaseScores) -> CaseScores:
        """A read's scores with those of the cases that it skipped on a budget."""
        if not read.groups:
            return sampled
        scale = self.protocols[read.protocol].scale
        return sampled.weighted(read.groups, scale.high if scale.lower_is_better else scale.low)

    def same_samples(self, one: str, other: str) -> bool:
        """Whether two protocols differ only in grading, so that text stored under one serves both."""
        if one == other or not {one, other} <= self.protocols.keys():
            return False
        first, second = self.protocols[one], self.protocols[other]
        sampled = ("frozen_set", "model_digest", "prompts_digest", "sampling", "engine", "dtype")
        return bool(first.frozen_set) and all(getattr(first, f) == getattr(second, f) for f in sampled)
