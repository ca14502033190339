"""The overview is every run at a glance. It is the sidecar's own fold, with long runs abridged."""

from collections import defaultdict
from dataclasses import dataclass, field

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.log.queries import Queries, abridged_records, head
from holdlight_sidecar.runs import fold
from holdlight_sidecar.runs.state import ReadLog, RunState, State

RECENT_READS = 40


@dataclass
class Progress:
    """How far the engine has got with one policy, on all the sets that it is reading together."""

    run_id: str
    """It is empty for a baseline."""
    step: int
    samples: int = 0
    plans: dict[int, int] = field(default_factory=dict)
    """The samples that each read will take, by its id."""
    unfinished: set[int] = field(default_factory=set)

    @property
    def planned(self) -> int:
        """It is zero until the first samples are in, and grows as each set reports."""
        return sum(self.plans.values())


class _AbridgedReads(dict[int, ReadLog]):
    """A later event can refer to a read that was left out, as a regrade does."""

    def __missing__(self, read_id: int) -> ReadLog:
        return ReadLog(read_id)


class Overview:
    """Give `apply` the records after `seq` to keep it current, until one of them is a resume."""

    def __init__(self) -> None:
        self.seq = 0
        self.progress: Progress | None = None
        self._state = State(reads=_AbridgedReads())
        self.runs = self._state.runs
        """By id, in the order of their start, hidden ones too."""

    @property
    def sidecar(self) -> events.SidecarStarted:
        return self._state.sidecar

    @property
    def shown(self) -> list[RunState]:
        return [run for run in self.runs.values() if not run.hidden]

    def apply(self, record: events.Record) -> None:
        fold.apply(self._state, record)
        event, self.seq = record.event, record.seq
        match event.WhichOneof("kind"):
            case "read_started":
                self._count(event, record.seq, 0, 0)
            case "samples_graded":
                graded = event.samples_graded
                self._count(event, graded.read_id, graded.count, graded.planned)
            case "read_finished" if self.progress:
                self.progress.unfinished.discard(event.read_finished.read_id)
                if not self.progress.unfinished:
                    self.progress = None

    def _count(self, event: events.Event, read_id: int, samples: int, planned: int) -> None:
        if self.progress is None or (self.progress.run_id, self.progress.step) != (event.run_id, event.step):
            self.progress = Progress(event.run_id, event.step)
        self.progress.samples += samples
        self.progress.plans[read_id] = planned
        self.progress.unfinished.add(read_id)

    def sweeps(self) -> dict[str, list[RunState]]:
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
