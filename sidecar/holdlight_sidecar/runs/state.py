"""The state is what the log says so far: its runs, their attempts, checkpoints and reads, and its sweeps."""

from collections import Counter, deque
from collections.abc import Iterable, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, fields, replace
from enum import Enum, auto
from functools import cached_property
from math import inf
from typing import NamedTuple, Self

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Rating, SeedExited, Selection, Shipment
from holdlight.verdict import STATE_NAMES
from holdlight.verdict import State as VerdictState
from holdlight_sidecar.causes.warnings import Detector
from holdlight_sidecar.runs.headline import add_headline
from holdlight_sidecar.runs.lineage import Rounds
from holdlight_sidecar.runs.reward_trend import Rewards
from holdlight_sidecar.runs.track import NO_VERDICT, UNNAMED_FROZEN, Shared, Track
from holdlight_sidecar.scores.case_scores import CaseScores, Groups
from holdlight_sidecar.stats import POOLED

NO_ENGINE = "none"
# A stream that falls further behind than this skips to the newer verdicts.
RECENT_VERDICTS = 32
DEFAULT_SET = events.SetDeclared(role="guard", every=1, tolerance=0.05, budget=1, source="submitted")


class Life(Enum):
    """Whether a run's trainer is still at work."""

    LIVE = auto()
    FINISHED = auto()
    CUT_SHORT = auto()
    SILENT = auto()
    """Its trainer is taken for gone, until it is heard from again."""


class FileState(Enum):
    """Where a checkpoint's files are. `runs/checkpoints.py` has every change from one state to another."""

    AWAITED = auto()
    """They are on their way from the trainer or from a URL."""
    LINKED = auto()
    """The sidecar has hard links, which a trainer that saves in place could still write through."""
    OWNED = auto()
    """They are the sidecar's alone, and only now may a verdict name them."""
    SKIPPED = auto()
    """They were given up for a newer checkpoint's before they arrived."""
    LOST = auto()
    """They never came, were refused, or changed before they were copied."""
    RELEASED = auto()


class ReadUse(Enum):
    """What becomes of a read. All but the first are stored and never judged."""

    EVIDENCE = auto()
    FOR_SWEEP = auto()
    """It is of an earlier policy, for a sweep's comparison."""
    ABANDONED = auto()
    """It is of a policy that a resume left behind."""
    REPEATED = auto()
    """The same scores are already in evidence."""


class Failure(NamedTuple):
    """Why a checkpoint's latest read failed."""

    seq: int
    reason: str
    problem: str


@dataclass(slots=True)
class Files(Shared):
    """A checkpoint's files. A launch shares them with any launch that goes on from it."""

    announced: events.CheckpointAnnounced
    state: FileState
    run_ids: list[str]
    """The run that announced them, and then those that share them."""
    changed_seq: int = 0

    @property
    def size(self) -> int:
        return sum(file.size for file in self.announced.files)


@dataclass(slots=True)
class Checkpoint:
    """A policy that a run announced. Its id is the seq of the announcement."""

    id: int
    step: int
    files: Files
    attempt: int = 0
    """The seq at which the attempt that made it began."""
    number: int = 0
    """Its place among the run's checkpoints, from 1."""
    earlier_saves: int = 0
    """How many usable checkpoints the run had already announced at the same step."""
    nominated: bool = False
    is_earlier_policy: bool = False
    """It was nominated, and is not where the run has got to. The hold rule would take it for a fall."""
    during_hold: bool = False
    """It was announced while its run was on hold."""
    passed_over: bool = False
    """It was a finished winner when something shipped, so its files need not be kept."""
    copy_of: "Checkpoint | None" = None
    reads: "dict[str, ReadLog]" = field(default_factory=dict)
    """For each protocol, the latest read that was begun under it. A nominee's scores are by `Track.key`."""
    failure: Failure | None = None

    @classmethod
    def unannounced(cls, step: int) -> "Checkpoint":
        """Stands for the policy of a step that was scored, and whose only copy is the trainer's."""
        return cls(0, step, Files(events.CheckpointAnnounced(), FileState.RELEASED, []))

    @property
    def announced(self) -> events.CheckpointAnnounced:
        return self.files.announced

    @property
    def is_awaited(self) -> bool:
        return self.files.state is FileState.AWAITED

    @property
    def is_owned(self) -> bool:
        return self.files.state is FileState.OWNED

    @property
    def is_available(self) -> bool:
        """Whether the policy can be loaded, now or once its files arrive. A prompt is in the log for good."""
        return self.is_prompt or self.files.state in (FileState.AWAITED, FileState.LINKED, FileState.OWNED)

    @property
    def is_prompt(self) -> bool:
        return self.announced.HasField("prompt")

    @property
    def is_adapter(self) -> bool:
        return any(file.name == "adapter_model.safetensors" for file in self.announced.files)

    def snapshot(self) -> Self:
        """A copy that another thread may keep."""
        return replace(self, files=replace(self.files))


@dataclass(slots=True)
class ReadLog(Shared):
    """Where a read's samples are in the log, and how far it has got. Its id is the seq of its start."""

    id: int
    protocol: str = ""
    step: int = 0
    sample_seqs: tuple[int, ...] = ()
    samples: int = 0
    seconds: float = 0.0
    use: ReadUse = ReadUse.EVIDENCE
    regrades: int = 0
    """The read whose stored text it grades again, if any."""
    replaces: int = 0
    """The submitted read of the same policy whose place it is to take, if any."""
    sender: str = ""
    scores_digest: int = 0
    finished: bool = False
    failed: bool = False
    weights_digest: str = ""
    groups: Groups = ()

    @property
    def succeeded(self) -> bool:
        return self.finished and not self.failed


@dataclass
class Attempt:
    """One stretch of a run's training, from its launch or a resume until the next resume."""

    run_id: str
    number: int
    """Its place in the order in which its run's attempts reached the log, from 1."""
    name: wire.Attempt
    """What its uploads call it, with the step that it began from."""
    info: wire.RunInfo
    """What its trainer declared."""
    begun_seq: int
    last_step: float = inf
    """The last of its steps that the run's present policy descends from. A resume abandons the rest."""
    reach: int = -1
    """The highest step of its uploads."""
    follows_a_gap: bool = False
    """It began from a step that the log had not reached, so some of what led up to it is unknown."""
    saved: set[int] = field(default_factory=set)
    scored: set[tuple[str, int]] = field(default_factory=set)
    """The sets and steps of the scores that were submitted for it."""

    @property
    def began_at_us(self) -> int:
        return self.name.rolled_back_at_us or self.name.connected_at_us


@dataclass
class Told(Shared):
    """A run's verdict, with its sets as they were then."""

    seq: int
    own: wire.Verdict
    sets: Sequence[Track]
    lacks_history: bool = False

    @cached_property
    def brief(self) -> wire.Verdict:
        """The run's own verdict with its headline."""
        brief = wire.Verdict()
        brief.CopyFrom(self.own)
        add_headline(brief, self.sets)
        return brief

    @cached_property
    def whole(self) -> wire.Verdict:
        """The verdict as the trainer gets it. It is made on demand, since a run can have a hundred sets."""
        whole = wire.Verdict()
        whole.CopyFrom(self.brief)
        for track in self.sets:
            if track.verdict or track.awaits_first_scores:
                verdict = whole.sets.add()
                verdict.CopyFrom(track.standing)
                verdict.set, verdict.role = track.name, track.role
                # Only the run's last good checkpoint is sure to be kept.
                verdict.ClearField("last_good")
                if whole.HasField("last_good"):
                    verdict.last_good.CopyFrom(whole.last_good)
                add_headline(verdict, [track])
        return whole


@dataclass(kw_only=True)
class History:
    """What led to a run's present policy. A launch that goes on from another begins with a copy of it."""

    attempts: list[Attempt] = field(default_factory=list)
    """Those of earlier launches too, in the order in which they reached the log."""
    tracks: dict[str, Track] = field(default_factory=dict)
    """By set, in the order of the settings and then of the first scores."""
    checkpoints: dict[int, Checkpoint] = field(default_factory=dict)
    """All that no resume abandoned, oldest first, whether their files are kept or not."""
    kept: dict[int, Checkpoint] = field(default_factory=dict)
    """Those that have not been released, with the start and any that were abandoned."""
    start: Checkpoint | None = None
    """The run's own starting policy, where that is not the sidecar's starting model."""
    pending: list[int] = field(default_factory=list)
    """The checkpoints that the engine has yet to read on some set."""
    winner: Checkpoint | None = None
    has_announced: bool = False
    engine_is_off: bool = False
    """A release up to 0.3.0 left the run unread because its first scores named no set."""
    history_lost: bool = False
    """Uploads that a sidecar acknowledged are not in this log."""
    lacks_its_start: bool = False
    """It was resumed when the log had nothing of it, and no earlier attempt has been heard from since."""
    first_step: int | None = None
    acknowledged_step: int = 0
    leaked: dict[str, frozenset[str]] = field(default_factory=dict)
    """For each frozen set's fingerprint, the ids of the cases that training has seen."""
    rewards: dict[int, Rewards] = field(default_factory=dict)
    """The sums over each step's rewards."""
    detector: Detector = field(default_factory=Detector, compare=False)
    """The warnings that the rollouts call for. The journal logs any difference."""
    submitted: dict[int, int] = field(default_factory=dict)
    """For each step, the id of its latest submitted read on the target set."""
    digests: dict[str, int] = field(default_factory=dict)
    """For each digest of weights, the checkpoint that first had them; zero for the starting model."""
    step: int = 0

    def copy_history(self, earlier: "History") -> None:
        copied = deepcopy({part.name: getattr(earlier, part.name) for part in fields(History)})
        vars(self).update(copied)


@dataclass(kw_only=True)
class RunState(History):
    """One launch of a training or a search, through all its attempts."""

    id: str
    label: str
    info: wire.RunInfo
    current: Attempt
    bound_senders: dict[str, int] = field(default_factory=dict)
    """The attempt of each sender that began one or saved checkpoints in it, for uploads that name none."""
    life: Life = Life.LIVE
    failure: str = ""
    """What ended the trainer, if it did not finish."""
    continued_as: str = ""
    """The id of the latest launch that went on from it."""
    hidden: bool = False
    rollouts: int = 0
    dropped_rollouts: int = 0
    reads: int = 0
    skipped_reads: int = 0
    failed_reads: int = 0
    verdicts: deque[Told] = field(default_factory=lambda: deque(maxlen=RECENT_VERDICTS))
    verdict_count: int = 0
    verdict_at_us: int = 0
    cause_since_step: int | None = None
    """The step at which the behaviour behind the latest hold began."""
    warnings: dict[str, wire.RolloutWarning] = field(default_factory=dict)
    """The warnings that are in force, as the log has them."""
    notice: str = ""
    last_served_seq: int = 0
    rounds: Rounds = field(default_factory=Rounds)
    rollout_rounds: Rounds = field(default_factory=Rounds)
    duplicate: bool = False
    cost: float = 0.0
    started_us: int = 0
    ended_us: int = 0
    heard_at_us: int = 0
    """When the log last had an event from the current attempt's trainer."""

    @property
    def seed(self) -> int | None:
        return self.info.seed if self.info.HasField("seed") else None

    @property
    def entered(self) -> bool:
        return self.info.HasField("entry")

    @property
    def ended(self) -> bool:
        return self.life is not Life.LIVE

    @property
    def own_attempts(self) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.run_id == self.id]

    def attempt_of(self, event: events.Event) -> Attempt:
        is_current = event.attempt in (0, self.current.number)
        return self.current if is_current else self.own_attempts[event.attempt - 1]

    def has_abandoned(self, event: events.Event) -> bool:
        """Whether an upload is of a step that the run's present policy does not descend from."""
        return event.step > self.attempt_of(event).last_step

    def standing_steps(self) -> list[list[str] | list[int]]:
        """The same rule as three columns for SQL: each attempt's launch, its number and its last step."""
        last_steps = [int(min(attempt.last_step, 2**63 - 1)) for attempt in self.attempts]
        return [[a.run_id for a in self.attempts], [a.number for a in self.attempts], last_steps]

    def may_have_left_behind(self, step: int) -> bool:
        """Whether a resume that the log never heard of may have abandoned a step, so it must stop nothing."""
        return self.current.follows_a_gap and step <= self.current.name.step

    @property
    def lacks_history(self) -> bool:
        return self.history_lost or self.lacks_its_start

    def note_step(self, step: int, attempt: Attempt) -> None:
        """Note that a step which leads to the present policy was trained or scored."""
        self.first_step = step if self.first_step is None else min(self.first_step, step)
        self.step = max(self.step, step)
        self.lacks_its_start &= attempt.number > 1

    def close_rounds(self, step: int) -> None:
        self.rounds.close(step)
        self.rollout_rounds.close(step)

    @property
    def sets(self) -> list[Track]:
        return self.counted(self.tracks.values())

    def counted(self, tracks: Iterable[Track]) -> list[Track]:
        """Of these tracks, the sets that the run is judged on.

        A run that has sent scores and no checkpoint gives the engine nothing to read, so its sets wait.
        """
        sets = [track for track in tracks if track.name != POOLED]
        if self.engine_is_off or not self.has_announced:
            submitted = [track for track in sets if track.submitted]
            if not all(track.awaits_first_scores for track in submitted):
                return submitted
        return sets

    @property
    def sampled(self) -> list[Track]:
        return [track for track in self.sets if not track.submitted]

    @property
    def target(self) -> Track:
        """The track of the first set, which gives the run its score and on which sweeps rank."""
        return sets[0] if (sets := self.sets) else Track(UNNAMED_FROZEN)

    @property
    def verdict(self) -> wire.Verdict | None:
        return self.verdicts[-1].whole if self.verdicts else None

    @property
    def standing(self) -> wire.Verdict:
        """The latest verdict, or one that says there is none yet."""
        return self.verdict or NO_VERDICT

    @property
    def state(self) -> VerdictState:
        return STATE_NAMES[self.standing.state]

    @property
    def scored(self) -> wire.Verdict | None:
        """The verdict on the target set's latest read that is still evidence."""
        return self.target.latest_read

    @property
    def own_verdict(self) -> wire.Verdict:
        """The latest verdict without those of its sets, or an empty one."""
        return self.verdicts[-1].own if self.verdicts else wire.Verdict()

    @property
    def hold(self) -> wire.Verdict | None:
        return self.own_verdict if self.own_verdict.state == wire.STATE_HOLD else None

    def prompt_of(self, checkpoint: Checkpoint | None) -> str:
        return checkpoint.announced.prompt if checkpoint and checkpoint.is_prompt else self.info.prompt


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
    progress: dict[str, object] = field(default_factory=dict)
    """For each run, all that its being a duplicate depends on."""
    began_alike: dict[object, set[str]] = field(default_factory=dict)
    """The runs that have had the same opening rounds and the same settings."""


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
    files: dict[int, Files] = field(default_factory=dict)
    """By checkpoint id, the files that have not been released."""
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

    @property
    def has_engine(self) -> bool:
        return self.sidecar.engine != NO_ENGINE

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
