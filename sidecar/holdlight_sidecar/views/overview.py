"""The overview is every run at a glance. It is the sidecar's own fold, with long runs abridged."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.operator_pb2 import SetStatus
from holdlight.verdict import STATE_NAMES, State
from holdlight_sidecar.log.queries import Queries, abridged_records, head
from holdlight_sidecar.runs import fold
from holdlight_sidecar.runs.state import ReadLog, RunState
from holdlight_sidecar.runs.state import State as Folded
from holdlight_sidecar.runs.status import set_statuses
from holdlight_sidecar.runs.track import NO_VERDICT
from holdlight_sidecar.views.figures import Life, life

RECENT_READS = 40


class Point(NamedTuple):
    """A read's score, and the state that it was given."""

    step: int
    score: float
    state: State


@dataclass(eq=False)
class RunSummary:
    """What the fold says of a run, as far as an abridged log can tell. It changes as the fold goes on."""

    _state: Folded = field(repr=False)
    _run: RunState = field(repr=False)
    verdict_at_us: int | None = None

    def __post_init__(self) -> None:
        self.id, self.label, self.info, self.seed = (
            self._run.id,
            self._run.label,
            self._run.info,
            self._run.seed,
        )

    @property
    def step(self) -> int:
        """The trainer's latest step."""
        return self._run.step

    @property
    def ended(self) -> bool:
        return self._run.ended

    @property
    def failure(self) -> str:
        return self._run.failure

    @property
    def life(self) -> Life:
        return life(ended=self.ended, failure=self.failure)

    @property
    def hidden(self) -> bool:
        return self._run.hidden

    @property
    def warnings(self) -> list[wire.RolloutWarning]:
        return list(self._run.warnings.values())

    @property
    def verdict(self) -> wire.Verdict:
        return self._run.verdict or NO_VERDICT

    @property
    def state(self) -> State:
        return STATE_NAMES[self.verdict.state]

    @property
    def sets(self) -> list[SetStatus]:
        return set_statuses(self._state, self._run)

    @property
    def scored(self) -> wire.Verdict | None:
        """The verdict on the target set's latest read that is still evidence."""
        reads = self._run.target.reads
        return reads[-1].verdict if reads else None

    @property
    def recent(self) -> list[Point]:
        """The target set's latest scores."""
        reads = self._run.target.reads[-RECENT_READS:]
        return [Point(read.step, read.score, read.state) for read in reads if read.score is not None]

    @property
    def lag(self) -> int | None:
        """The steps trained since the target set's latest read."""
        reads = self._run.target.reads
        return max(self.step - reads[-1].step, 0) if reads else None


@dataclass
class Progress:
    """How far the engine has got with one policy, on all the sets that it is reading together."""

    run_id: str
    """It is empty for a baseline."""
    step: int
    _counts: dict[int, tuple[int, int]] = field(default_factory=dict)
    _unfinished: set[int] = field(default_factory=set)

    @property
    def samples(self) -> int:
        return sum(samples for samples, _ in self._counts.values())

    @property
    def planned(self) -> int:
        """It is zero until the first samples are in, and grows as each set reports."""
        return sum(planned for _, planned in self._counts.values())

    def add(self, read_id: int, samples: int, planned: int) -> None:
        self._counts[read_id] = self._counts.get(read_id, (0, 0))[0] + samples, planned
        self._unfinished.add(read_id)

    def finish(self, read_id: int) -> bool:
        """Returns whether every read is now finished."""
        self._unfinished.discard(read_id)
        return not self._unfinished


class _AbridgedReads(dict[int, ReadLog]):
    """A later event can refer to a read that was left out, as a regrade does."""

    def __missing__(self, read_id: int) -> ReadLog:
        return ReadLog(read_id)


class Overview:
    """Give `apply` the records after `seq` to keep it current, until one of them is a resume."""

    def __init__(self) -> None:
        self.seq = 0
        self.runs: dict[str, RunSummary] = {}
        """By id, in the order of their start, hidden ones too."""
        self.progress: Progress | None = None
        self._state = Folded(reads=_AbridgedReads())

    @property
    def sidecar(self) -> events.SidecarStarted:
        return self._state.sidecar

    @property
    def shown(self) -> list[RunSummary]:
        return [run for run in self.runs.values() if not run.hidden]

    def apply(self, record: events.Record) -> None:
        fold.apply(self._state, record)
        event, self.seq = record.event, record.seq
        match event.WhichOneof("kind"):
            case "run_started":
                self.runs[event.run_id] = RunSummary(self._state, self._state.runs[event.run_id])
            case "verdict_issued":
                self.runs[event.run_id].verdict_at_us = record.logged_at_us
            case "read_started":
                self._reading(event).add(record.seq, 0, 0)
            case "samples_graded":
                graded = event.samples_graded
                self._reading(event).add(graded.read_id, graded.count, graded.planned)
            case "read_finished" if self.progress and self.progress.finish(event.read_finished.read_id):
                self.progress = None

    def _reading(self, event: events.Event) -> Progress:
        if self.progress is None or (self.progress.run_id, self.progress.step) != (event.run_id, event.step):
            self.progress = Progress(event.run_id, event.step)
        return self.progress

    def sweeps(self) -> dict[str, list[RunSummary]]:
        """Each sweep's runs in the order of their seeds. That is no ranking."""
        members = defaultdict(list)
        for run in self.runs.values():
            if run.info.sweep:
                members[run.info.sweep].append(run)
        return {
            name: sorted(runs, key=lambda run: (run.seed is None, run.seed)) for name, runs in members.items()
        }


def overview(source: Queries) -> Overview:
    summary, seq = Overview(), head(source)
    for record in abridged_records(source, seq, RECENT_READS):
        summary.apply(record)
    summary.seq = seq
    return summary


def is_resume(record: events.Record) -> bool:
    """After a resume, views are loaded again: it can bring back reads and launches that they left out."""
    return record.event.WhichOneof("kind") in ("attempt_started", "run_continued")
