"""Every run at a glance, and the read that is under way."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES, State, Verdict
from holdlight_sidecar.log.queries import Queries, head, select

RECENT_READS = 60
# Just enough of the log to fold to the overview that all of it would give.
_EVENTS = """seq IN (
    WITH past AS NOT MATERIALIZED (SELECT seq, kind, run_id, step FROM events WHERE seq <= {head}),
    latest AS (SELECT kind, run_id, max(seq) AS seq FROM past GROUP BY ALL)
    SELECT seq FROM latest WHERE kind IN ('sidecar_started', 'run_started', 'attempt_started', 'run_ended')
    UNION ALL
    SELECT arg_max(past.seq, step) FROM past LEFT JOIN (FROM latest WHERE kind = 'attempt_started') AS resumed
    USING (run_id)
    WHERE past.kind IN ('rollouts_logged', 'checkpoint_announced', 'scores_submitted')
        AND past.seq > coalesce(resumed.seq, 0)
    GROUP BY run_id
    UNION ALL
    SELECT unnest(max(seq, {recent})) FROM past WHERE kind = 'verdict_issued' GROUP BY run_id
    UNION ALL
    SELECT seq FROM past WHERE kind IN ('read_started', 'samples_graded')
        AND seq > (SELECT coalesce(max(seq), 0) FROM latest WHERE kind = 'read_finished')
)"""


@dataclass(frozen=True)
class Point:
    step: int
    score: float
    margin: float
    """Half the width of the score's interval."""
    state: State


@dataclass
class RunSummary:
    id: str
    label: str
    info: wire.RunInfo
    step: int = 0
    """The trainer's latest."""
    ended: bool = False
    verdict: wire.Verdict = field(
        default_factory=lambda: wire.Verdict(reason=Verdict.reason, summary=Verdict.summary)
    )
    verdict_at_us: int | None = None
    scored: wire.Verdict | None = None
    """The latest verdict with a score, unless a resume has abandoned it."""
    recent: list[Point] = field(default_factory=list)

    @property
    def state(self) -> State:
        return STATE_NAMES[self.verdict.state]

    @property
    def seed(self) -> int | None:
        return self.info.seed if self.info.HasField("seed") else None

    @property
    def lag(self) -> int | None:
        """Steps trained since the last one that has a score."""
        return max(self.step - self.recent[-1].step, 0) if self.recent else None


@dataclass
class Progress:
    """The engine takes one read at a time."""

    read_id: int
    run_id: str
    """Empty for a baseline."""
    step: int
    samples: int = 0
    planned: int = 0
    """Zero until the first samples are in. On a budget it grows if they look suspicious."""


@dataclass
class Overview:
    """Give `apply` the records after `seq` to keep it current."""

    seq: int = 0
    sidecar: events.SidecarStarted = field(default_factory=events.SidecarStarted)
    runs: dict[str, RunSummary] = field(default_factory=dict)
    """By id, in the order of their start."""
    progress: Progress | None = None
    _launches: Counter[str] = field(default_factory=Counter, repr=False)

    def apply(self, record: events.Record) -> None:
        event, self.seq = record.event, record.seq
        match event.WhichOneof("kind"):
            case "sidecar_started":
                self.sidecar = event.sidecar_started
            case "run_started":
                name = event.run_started.name
                self._launches[name] += 1
                label = name if self._launches[name] == 1 else f"{name}#{self._launches[name]}"
                self.runs[event.run_id] = RunSummary(event.run_id, label, event.run_started)
            case "rollouts_logged" | "checkpoint_announced" | "scores_submitted":
                run = self.runs[event.run_id]
                run.step = max(run.step, event.step)
            case "attempt_started":
                run = self.runs[event.run_id]
                run.step, run.ended = event.step, False
            case "run_ended":
                self.runs[event.run_id].ended = True
            case "verdict_issued":
                _note_verdict(self.runs[event.run_id], record)
            case "read_started":
                self.progress = Progress(record.seq, event.run_id, event.step)
            case "samples_graded":
                graded = event.samples_graded
                if self.progress is None or self.progress.read_id != graded.read_id:
                    self.progress = Progress(graded.read_id, event.run_id, event.step)
                self.progress.samples += graded.count
                self.progress.planned = graded.planned
            case "read_finished":
                self.progress = None

    def find(self, wanted: str) -> RunSummary | None:
        """By id, by `name#N`, or by name, which means its newest launch."""
        for run in reversed(self.runs.values()):
            numbered = f"{run.label}#1" if run.label == run.info.name else run.label
            if wanted in (run.info.name, numbered, run.id):
                return run
        return None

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
    for record in select(source, _EVENTS.format(head=seq, recent=RECENT_READS)):
        summary.apply(record)
    summary.seq = seq
    return summary


def _note_verdict(run: RunSummary, record: events.Record) -> None:
    run.verdict = verdict = record.event.verdict_issued.verdict
    run.verdict_at_us = record.logged_at_us
    scored = verdict.HasField("score")
    if verdict.reason in ("resumed", "baseline") or (scored and verdict.starting_model):
        # A resume, or a new protocol's baseline, takes the later steps out of the evidence.
        while run.recent and run.recent[-1].step > verdict.step:
            run.recent.pop()
            run.scored = None
    if scored:
        run.scored = verdict
        score = verdict.score
        run.recent.append(Point(verdict.step, score.value, (score.high - score.low) / 2, run.state))
        del run.recent[:-RECENT_READS]
