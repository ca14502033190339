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
