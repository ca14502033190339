"""A timeline is one run's history. It watches the sidecar's own fold, and keeps what that forgets."""

from collections import defaultdict
from copy import copy
from dataclasses import dataclass, replace

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.operator_pb2 import SetStatus
from holdlight.verdict import STATE_NAMES, State
from holdlight_sidecar.log.queries import STANDING_UPLOADS, Queries
from holdlight_sidecar.runs import fold
from holdlight_sidecar.runs.read_fold import ABANDONED
from holdlight_sidecar.runs.state import RunState
from holdlight_sidecar.runs.state import State as Folded
from holdlight_sidecar.runs.status import set_statuses
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.runs.upgrade import upgrade

PartCurves = dict[str, list[tuple[int, float]]]
"""For each reward part, its mean at each step, in the order of the steps."""

_MEANS = f"""SELECT part.key AS name, step, avg(part.value) AS mean FROM (
    SELECT step, unnest(map_entries(parts)) AS part FROM rollout_rows JOIN ({STANDING_UPLOADS}) USING (seq)
) WHERE isfinite(part.value) GROUP BY ALL ORDER BY name, step"""


@dataclass(slots=True, kw_only=True)
class Logged:
    """Something that was logged at a step of a run."""

    seq: int
    step: int
    attempt: tuple[str, int]
    """The launch and the number of the attempt that it is of."""
    resumes: int = 0
    """How often the run had resumed by then."""
    abandoned_at: int | None = None
    """The seq of the resume that left it behind."""

    def stands_at(self, seq: int) -> bool:
        """Whether it was part of the run as that stood at `seq`."""
        return self.seq <= seq and (self.abandoned_at is None or seq < self.abandoned_at)


@dataclass(slots=True, kw_only=True)
class RunVerdict(Logged):
    """The run's own verdict, as its trainer was told it."""

    logged_at_us: int
    verdict: wire.Verdict

    @property
    def state(self) -> State:
        return STATE_NAMES[self.verdict.state]


@dataclass(slots=True, kw_only=True)
class Moment(RunVerdict):
    """The verdict on one set, as it was logged."""

    set: str
    issued: events.VerdictIssued
    scale: wire.Scale
    frozen_set: str
    """It is empty where the reads bring their own cases."""
    current: bool
    """It gave its set's state, rather than filling in the past."""
    is_failing: bool
    submitted: bool
    replaced_at: int | None = None
    """The seq at which its read was judged again, or another protocol began."""

    @property
    def score(self) -> float | None:
        return self.verdict.score.value if self.verdict.HasField("score") else None

    @property
    def protocol(self) -> str:
        return self.issued.protocol

    def stands_at(self, seq: int) -> bool:
        return Logged.stands_at(self, seq) and (self.replaced_at is None or seq < self.replaced_at)


@dataclass(slots=True, kw_only=True)
class Reward(Logged):
    """The training reward at one step of one attempt."""

    rewarded: int = 0
    total: float = 0.0

    @property
    def mean(self) -> float:
        return self.total / self.rewarded


@dataclass(frozen=True)
class Resume:
    """The start of a new attempt, or of a launch that goes on from an earlier one."""

    seq: int
    attempt: int
    step: int
    launch: str | None = None
    """The label of the new launch, if it is one."""


@dataclass(frozen=True)
class Acknowledgement:
    """A person's acceptance of a fall."""

    seq: int
    logged_at_us: int
    step: int
    note: str
    by: str


@dataclass(frozen=True)
class Leak:
    """A frozen case, and the step at which training rollouts first held its prompt."""

    seq: int
    step: int
    case_id: str
    frozen_set: str


@dataclass(frozen=True)
class WarningChange:
    """The beginning or the end of a warning."""

    seq: int
    step: int
    warning: wire.RolloutWarning
    active: bool


class Timeline:
    """Each list is in the order of the log, and begins with what any earlier launch had."""

    def __init__(self, state: Folded, run: RunState) -> None:
        self._state, self.run = state, run
        self.moments: list[Moment] = []
        self.verdicts: list[RunVerdict] = []
        """Where the sets' reads of one step each changed the run's verdict, only the last is here."""
        self.rewards: list[Reward] = []
        self.resumes: list[Resume] = []
        self.acknowledgements: list[Acknowledgement] = []
        self.leaks: list[Leak] = []
        self.warnings: list[WarningChange] = []
        self._evidence: dict[str, dict[int, Moment]] = defaultdict(dict)
        self._by_set: dict[str, list[Moment]] = defaultdict(list)
        self._attempt_rewards: dict[tuple[int, int], Reward] = {}
        self._sets_in_verdict: set[str] = set()

    @property
    def seq(self) -> int:
        return self._state.seq

    def sets(self, seq: int | None = None) -> list[SetStatus]:
        """Where the run stood on each of its present sets at `seq`, or stands now."""
        statuses = set_statuses(self._state, self.run)
        if seq is not None and seq < self.seq:
            for each in statuses:
                said, read = self.latest_verdict(seq, each.name), self.latest_read(seq, each.name)
                each.verdict.CopyFrom(said.verdict if said else Track(each.name).standing)
                each.leaked_cases = len(self.leaks_of(each.name, seq))
                each.ClearField("read")
                has_only_failed = said and said.is_failing and len(self.reads(seq, each.name)) == 1
                if read and (read.submitted or not has_only_failed):
                    each.read.CopyFrom(read.verdict)
        return statuses

    def of_set(self, name: str | None = None) -> list[Moment]:
        """The verdicts on a set. Here and below, that is by default the target."""
        return self._by_set.get(name or self.run.target.name, [])

    def latest_verdict(self, seq: int, name: str | None = None) -> Moment | None:
        return next((each for each in reversed(self.of_set(name)) if each.current and each.seq <= seq), None)

    def reads(self, seq: int | None = None, name: str | None = None) -> list[Moment]:
        """A set's evidence at `seq`, or now, in the order of the curve."""
        seq = self.seq if seq is None else seq
        reads = [each for each in self.of_set(name) if each.issued.read_id and each.stands_at(seq)]
        return sorted(reads, key=lambda each: each.step if each.submitted else 0)

    def latest_read(self, seq: int | None = None, name: str | None = None) -> Moment | None:
        return next(reversed(self.reads(seq, name)), None)

    def leaks_of(self, name: str, seq: int) -> list[Leak]:
        frozen_set = self._state.fingerprint_of(self.run.tracks.get(name, Track(name)))
        return [each for each in self.leaks if each.frozen_set == frozen_set and each.seq <= seq]

    def warnings_at(self, seq: int) -> list[wire.RolloutWarning]:
        """Those that were in force in the launch that had the run then."""
        launched = max((each.seq for each in self.resumes if each.launch and each.seq <= seq), default=0)
        latest = {change.warning.kind: change for change in self.warnings if launched < change.seq <= seq}
        return [change.warning for change in latest.values() if change.active]

    def apply(self, record: events.Record, earlier: "Timeline | None") -> None:
        """Fold one of the run's records. `earlier` is the launch that it goes on from with this record."""
        if record.event.HasField("verdict_issued"):
            self._apply_verdict(record)
            return
        if earlier:
            self._begin_with(earlier)
        fold.apply(self._state, record)
        self._follow_renames()
        self._note(record)
        if record.event.WhichOneof("kind") in ("read_finished", "scores_submitted", "checkpoint_announced"):
            self._note_lost_evidence(record.seq, is_resume=False)

    def _begin_with(self, earlier: "Timeline") -> None:
        self.moments, self.verdicts = list(map(copy, earlier.moments)), list(map(copy, earlier.verdicts))
        self.rewards, self.resumes = list(map(copy, earlier.rewards)), list(earlier.resumes)
        self.acknowledgements, self.leaks = list(earlier.acknowledgements), list(earlier.leaks)
        self.warnings = list(earlier.warnings)
        self._evidence.clear()
        self._by_set.clear()
        for moment in self.moments:
            self._by_set[moment.set].append(moment)
            if moment.issued.read_id and moment.stands_at(self.seq):
                self._evidence[moment.set][moment.issued.read_id] = moment

    def _apply_verdict(self, record: events.Record) -> None:
        upgrade(record)
        run, issued = self.run, record.event.verdict_issued
        name = issued.verdict.set
        before = run.tracks.get(name, Track(name))
        fold.apply(self._state, record)
        track = run.tracks.get(name, before)
        moment = Moment(
            seq=record.seq,
            step=issued.verdict.step,
            attempt=(run.id, run.current.number),
            resumes=len(self.resumes),
            abandoned_at=record.seq if issued.verdict.reason == ABANDONED else None,
            logged_at_us=record.logged_at_us,
            verdict=issued.verdict,
            set=name,
            issued=issued,
            scale=track.scale,
            frozen_set=self._state.fingerprint_of(track),
            current=track.verdict is not before.verdict,
            is_failing=bool(track.failure),
            submitted=track.submitted,
        )
        self.moments.append(moment)
        self._by_set[name].append(moment)
        if issued.read_id:
            if judged_before := self._evidence[name].pop(issued.replaces or issued.read_id, None):
                judged_before.replaced_at = record.seq
            self._evidence[name][issued.read_id] = moment
        if not issued.interim:
            self._add_run_verdict(moment, run.verdicts[-1].whole)

    def _add_run_verdict(self, moment: Moment, verdict: wire.Verdict) -> None:
        is_of_a_read = bool(moment.issued.read_id) or moment.verdict.HasField("score")
        last = (
            self.verdicts[-1] if self._sets_in_verdict and moment.set not in self._sets_in_verdict else None
        )
        # A hold that one set's read raised stays in view, even if the next set's read lifts it.
        lifts_a_hold = last and last.state == "hold" and verdict.state != wire.STATE_HOLD
        if is_of_a_read and last and last.step == verdict.step and not lifts_a_hold:
            self.verdicts.pop()
        else:
            self._sets_in_verdict.clear()
        if is_of_a_read:
            self._sets_in_verdict.add(moment.set)
        self.verdicts.append(
            RunVerdict(
                seq=moment.seq,
                step=verdict.step,
                attempt=moment.attempt,
                resumes=moment.resumes,
                logged_at_us=moment.logged_at_us,
                verdict=verdict,
            )
        )

    def _note(self, record: events.Record) -> None:
        run, event, seq, step = self.run, record.event, record.seq, record.event.step
        match event.WhichOneof("kind"):
            case "rollouts_logged" if event.rollouts_logged.rewarded and not run.has_abandoned(event):
                number = run.attempt_of(event).number
                if (reward := self._attempt_rewards.get((number, step))) is None:
                    reward = Reward(seq=seq, step=step, attempt=(run.id, number), resumes=len(self.resumes))
                    self.rewards.append(self._attempt_rewards.setdefault((number, step), reward))
                reward.rewarded += event.rollouts_logged.rewarded
                reward.total += event.rollouts_logged.reward_sum
            case "attempt_started" | "run_continued":
                if not event.attempt_started.superseded:
                    launch = run.label if event.HasField("run_continued") else None
                    self.resumes.append(Resume(seq, run.current.number, step, launch))
                self._note_abandoned(seq)
            case "verdict_revised" if self.verdicts:
                self.verdicts.append(replace(self.verdicts.pop(), seq=seq, verdict=run.verdicts[-1].whole))
            case "hold_acknowledged":
                said = event.hold_acknowledged
                self.acknowledgements.append(
                    Acknowledgement(seq, record.logged_at_us, step, said.note, said.by)
                )
            case "leak_found":
                found = event.leak_found
                known = {each.case_id for each in self.leaks if each.frozen_set == found.frozen_set}
                self.leaks += [
                    Leak(seq, step, case, found.frozen_set) for case in found.case_ids if case not in known
                ]
            case "warning_changed":
                change = event.warning_changed
                self.warnings.append(WarningChange(seq, step, change.warning, change.active))

    def _note_abandoned(self, seq: int) -> None:
        last_steps = {(attempt.run_id, attempt.number): attempt.last_step for attempt in self.run.attempts}
        earlier: list[Logged] = [*self.moments, *self.verdicts, *self.rewards]
        for logged in earlier:
            if logged.step > last_steps[logged.attempt] and logged.abandoned_at is None:
                logged.abandoned_at = seq
        self._note_lost_evidence(seq, is_resume=True)

    def follow_sets(self, seq: int) -> None:
        """Keep up with a start of the sidecar, which may have renamed the run's sets or removed some."""
        self._follow_renames()
        self._note_lost_evidence(seq, is_resume=False)

    def _follow_renames(self) -> None:
        """A set takes its new name when the sidecar starts or, in a run that had finished, at a resume."""
        for old_name in self._evidence.keys() - self.run.tracks.keys():
            for track in self.run.tracks.values():
                if track.reads and track.reads[0].read_id in self._evidence.get(old_name, ()):
                    self._evidence[track.name] = self._evidence.pop(old_name)
                    self._by_set[track.name] = self._by_set.pop(old_name)
                    for moment in self._by_set[track.name]:
                        moment.set = track.name

    def _note_lost_evidence(self, seq: int, *, is_resume: bool) -> None:
        """Mark the reads that the fold has just taken out of the evidence."""
        for name, moments in self._evidence.items():
            reads = self.run.tracks[name].reads if name in self.run.tracks else ()
            if len(reads) < len(moments):
                for read_id in moments.keys() - {read.read_id for read in reads}:
                    if is_resume:
                        moments.pop(read_id).abandoned_at = seq
                    else:
                        moments.pop(read_id).replaced_at = seq


def reward_parts(source: Queries, history: Timeline) -> PartCurves:
    """Steps that a resume abandoned are left out."""
    curves = defaultdict(list)
    for row in source.query(_MEANS, history.run.standing_steps()).to_pylist():
        curves[row["name"]].append((row["step"], row["mean"]))
    return dict(curves)
