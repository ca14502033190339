"""One run's history: its verdicts, its training reward, and what each resume abandoned."""

from dataclasses import dataclass, field

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES, State
from holdlight_sidecar.log.queries import Queries, head, select

_EVENTS = """seq <= ? AND (kind = 'protocol_declared' OR run_id = ? AND kind IN (
    'verdict_issued', 'rollouts_logged', 'scores_submitted', 'attempt_started', 'hold_acknowledged',
    'leak_found'
))"""


@dataclass(slots=True)
class Moment:
    """One verdict, as it was logged."""

    seq: int
    logged_at_us: int
    issued: events.VerdictIssued
    step: int
    state: State
    score: float | None
    protocol: str
    scale: wire.Scale
    frozen_set: str
    """Empty for submitted scores."""
    abandoned_at: int | None = None
    """The seq of the resume that went back to before this step."""

    @property
    def verdict(self) -> wire.Verdict:
        return self.issued.verdict


@dataclass(slots=True)
class Reward:
    """The training reward at one step of one attempt."""

    seq: int
    step: int
    attempt: int
    rewarded: int = 0
    total: float = 0.0
    abandoned_at: int | None = None

    @property
    def mean(self) -> float:
        return self.total / self.rewarded


@dataclass(frozen=True)
class Resume:
    seq: int
    attempt: int
    """The attempt that it opened."""
    step: int


@dataclass(frozen=True)
class Acknowledgement:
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
class Slice:
    """Current minus reference, within one slice."""

    name: str
    delta: float
    low: float
    high: float
    cases: int
    caused_hold: bool


@dataclass
class Timeline:
    """Each list is in the order of the log. Give `apply` later records to keep it current."""

    run_id: str
    seq: int = 0
    moments: list[Moment] = field(default_factory=list)
    rewards: list[Reward] = field(default_factory=list)
    resumes: list[Resume] = field(default_factory=list)
    acknowledgements: list[Acknowledgement] = field(default_factory=list)
    leaks: list[Leak] = field(default_factory=list)
    _protocols: dict[str, events.ProtocolDeclared] = field(default_factory=dict, repr=False)
    _submitted: wire.Scale = field(default_factory=lambda: wire.Scale(low=0, high=1), repr=False)
    _attempt_rewards: dict[int, Reward] = field(default_factory=dict, repr=False)

    def apply(self, record: events.Record) -> None:
        """Records of other runs, and any seen before, change nothing."""
        event, seq = record.event, record.seq
        if seq <= self.seq:
            return
        self.seq = seq
        match event.WhichOneof("kind"):
            case "protocol_declared":
                self._protocols[event.protocol_declared.id] = event.protocol_declared
            case _ if event.run_id != self.run_id:
                pass
            case "verdict_issued":
                self._add_verdict(record)
            case "rollouts_logged" if event.rollouts_logged.rewarded:
                self._add_rewards(seq, event.step, event.rollouts_logged)
            case "scores_submitted":
                self._submitted = event.scores_submitted.scale
            case "attempt_started":
                self._resume(seq, event.step)
            case "hold_acknowledged":
                said = event.hold_acknowledged
                self.acknowledgements.append(
                    Acknowledgement(seq, record.logged_at_us, event.step, said.note, said.by)
                )
            case "leak_found":
                found = event.leak_found
                self.leaks += [Leak(seq, event.step, case_id, found.frozen_set) for case_id in found.case_ids]

    def read(self, read_id: int) -> Moment | None:
        return next((each for each in reversed(self.moments) if each.issued.read_id == read_id), None)

    def latest_read(self, seq: int | None = None) -> Moment | None:
        """The last verdict up to `seq` that has a read in evidence. Failures and resumes have none."""
        seq = self.seq if seq is None else seq
        reads = (each for each in reversed(self.moments) if each.issued.read_id)
        return next((each for each in reads if each.seq <= seq and not abandoned(each, seq)), None)

    def _add_verdict(self, record: events.Record) -> None:
        issued = record.event.verdict_issued
        verdict, declared = issued.verdict, self._protocols.get(issued.protocol)
        moment = Moment(
            seq=record.seq,
            logged_at_us=record.logged_at_us,
            issued=issued,
            step=verdict.step,
            state=STATE_NAMES[verdict.state],
            score=verdict.score.value if verdict.HasField("score") else None,
            protocol=issued.protocol,
            scale=declared.scale if declared else self._submitted,
            frozen_set=declared.frozen_set if declared else "",
        )
        self.moments.append(moment)

    def _add_rewards(self, seq: int, step: int, batch: events.RolloutsLogged) -> None:
        if (reward := self._attempt_rewards.get(step)) is None:
            reward = self._attempt_rewards[step] = Reward(seq, step, len(self.resumes) + 1)
            self.rewards.append(reward)
        reward.rewarded += batch.rewarded
        reward.total += batch.reward_sum

    def _resume(self, seq: int, step: int) -> None:
        self.resumes.append(Resume(seq, len(self.resumes) + 2, step))
        self._attempt_rewards = {}
        earlier: list[Moment | Reward] = [*self.moments, *self.rewards]
        for each in earlier:
            if each.step > step and each.abandoned_at is None:
                each.abandoned_at = seq


def timeline(source: Queries, run_id: str) -> Timeline:
    history, seq = Timeline(run_id), head(source)
    for record in select(source, _EVENTS, [seq, run_id]):
        history.apply(record)
    history.seq = seq
    return history


def abandoned(point: Moment | Reward, seq: int) -> bool:
    """Whether a resume had left it behind by the time of `seq`."""
    return point.abandoned_at is not None and point.abandoned_at <= seq


def slices(moment: Moment) -> list[Slice]:
    """Worst first."""
    differences = ((each.name, each.difference) for each in moment.issued.slices)
    return [
        Slice(name, change.delta, change.low, change.high, change.cases, name == moment.issued.slice)
        for name, change in differences
    ]
