"""What the metrics need beyond the run state. It is a fold over the log, so a restart resets nothing."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from prometheus_client import Histogram

from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.server.transitions import transition

READ_BUCKETS = (1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1200, 1800, 3600)
SWAP_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300)


@dataclass
class RunTally:
    """One run's counts and times."""

    last_event_at: float = 0
    last_read_at: float | None = None
    transitions: Counter[tuple[str, ...]] = field(default_factory=Counter)
    """By the state entered and the reason."""
    # From zero, or `increase` would miss a run's first hold.
    holds: Counter[str] = field(default_factory=lambda: Counter(fell=0, slice_fell=0))
    stops: int = 0
    acknowledgements: int = 0
    selections: int = 0
    rejected_uploads: int = 0


class Tally:
    """It observes the journal, and is read within a snapshot of it."""

    def __init__(self) -> None:
        self.runs: dict[str, RunTally] = defaultdict(RunTally)
        self.samples = self.tokens = 0
        self.read_seconds = Histogram(
            "holdlight_read_duration_seconds",
            "Time of a successful read, its swap included",
            buckets=READ_BUCKETS,
            registry=None,
        )
        self.swap_seconds = Histogram(
            "holdlight_swap_duration_seconds",
            "Time to check a checkpoint and load it into the engine",
            buckets=SWAP_BUCKETS,
            registry=None,
        )

    def observe(self, state: State, record: Record) -> None:
        event = record.event
        kind = event.WhichOneof("kind")
        if kind == "samples_graded":
            self.samples += event.samples_graded.count
            self.tokens += event.samples_graded.tokens
        elif kind == "read_finished":
            finished = event.read_finished
            if finished.seconds and not finished.failure:
                self.read_seconds.observe(finished.seconds)
            if finished.swap_seconds:
                self.swap_seconds.observe(finished.swap_seconds)
        # Tidying up does not bring an old run back.
        if event.run_id and kind not in ("checkpoint_released", "run_hidden"):
            self._observe_run(state, record, kind)

    def _observe_run(self, state: State, record: Record, kind: str | None) -> None:
        event = record.event
        tally = self.runs[event.run_id]
        if kind != "verdict_revised":
            tally.last_event_at = record.logged_at_us / 1e6
        match kind:
            case "verdict_issued" | "verdict_revised":
                if event.verdict_issued.read_id:
                    tally.last_read_at = tally.last_event_at
                change = transition(state, record)
                tally.stops += bool(change and change.after.stop)
                if change and change.before.state != change.after.state:
                    tally.transitions[change.after.state, change.after.reason] += 1
                    if change.after.hold:
                        tally.holds[change.after.reason] += 1
            case "hold_acknowledged":
                tally.acknowledgements += 1
            case "attempt_started" | "checkpoint_announced" | "read_finished":
                tally.selections += record.seq in state.selections
            case "upload_rejected":
                tally.rejected_uploads += 1
