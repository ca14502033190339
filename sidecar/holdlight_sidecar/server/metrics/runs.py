"""The series that carry a `run` label."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

from prometheus_client import Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import Record
from holdlight.v1.operator_pb2 import SetStatus
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs.state import RunState, State
from holdlight_sidecar.runs.status import set_statuses
from holdlight_sidecar.runs.track import NO_VERDICT
from holdlight_sidecar.server.changes import transition

READ_BUCKETS = (1, 2.5, 5, 10, 20, 40, 60, 120, 300, 600, 1200, 1800, 3600)
SWAP_BUCKETS = (0.1, 0.25, 0.5, 1, 2.5, 5, 10, 20, 40, 60, 120, 300)
ENDED_SECONDS = 3600
# For a hold, which someone should see, and for a run that went silent without saying that it ended.
SILENT_SECONDS = 72 * 3600
MAX_RUNS = 1000
# Ranks deliver their steps slightly out of order.
RECENT_STEPS = 64

MAX_LABEL_CHARACTERS = 400

Series = Mapping[tuple[str, ...], float | None]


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
                tally.stops += bool(change and change.after.stop > change.before.stop)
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


@dataclass(frozen=True)
class Shown:
    """A run that has series."""

    run: RunState
    tally: RunTally
    sets: list[SetStatus]

    @property
    def verdict(self) -> wire.Verdict:
        return self.run.verdict or NO_VERDICT

    @property
    def read(self) -> wire.Verdict:
        """The target set's latest read that is still evidence."""
        return self.sets[0].read if self.sets else NO_VERDICT


@dataclass(frozen=True)
class Family:
    """A metric, and how to find its value for one run. With labels of its own, it gives a value for each."""

    name: str
    """It is a counter if this ends in `_total`."""
    help: str
    value: Callable[[Shown], float | Series | None]
    labels: tuple[str, ...] = ()


def run_metrics(state: State, tally: Tally, now: float) -> Iterator[Metric]:
    shown = shown_runs(state, tally, now)
    for family in FAMILIES:
        kind = CounterMetricFamily if family.name.endswith("_total") else GaugeMetricFamily
        metric = kind(f"holdlight_{family.name}", family.help, labels=["run", *family.labels])
        for each in shown:
            value = family.value(each)
            for labels, number in value.items() if isinstance(value, Mapping) else [((), value)]:
                if number is not None:
                    metric.add_metric([each.run.label, *labels], number)
        yield metric


def shown_runs(state: State, tally: Tally, now: float) -> list[Shown]:
    def is_current(run: RunState) -> bool:
        lifetime = ENDED_SECONDS if run.ended and not run.hold else SILENT_SECONDS
        tallied = tally.runs[run.id]
        # The launch that goes on from a run has its hold, and one alert for that is enough.
        return not (run.hidden or (run.continued_as and run.ended)) and now - tallied.last_event_at < lifetime

    runs = sorted(
        filter(is_current, state.runs.values()),
        key=lambda run: (bool(run.hold), not run.ended, tally.runs[run.id].last_event_at),
    )
    return [Shown(run, tally.runs[run.id], set_statuses(state, run)) for run in runs[-MAX_RUNS:]]


def _states(shown: Shown) -> Series:
    return {(name,): number == shown.verdict.state for number, name in STATE_NAMES.items()}


def _set_states(shown: Shown) -> Series:
    states = STATE_NAMES.items()
    return {(own.name, name): number == own.verdict.state for own in shown.sets for number, name in states}


def _hold_info(shown: Shown) -> Series:
    if (hold := shown.run.hold) is None:
        return {}
    return {tuple(text[:MAX_LABEL_CHARACTERS] for text in (hold.set, hold.slice, hold.cause)): 1}


def _info(shown: Shown) -> Series:
    info = shown.run.info
    return {(info.sweep[:MAX_LABEL_CHARACTERS], str(info.seed) if info.HasField("seed") else ""): 1}


def _reward(shown: Shown) -> float | None:
    recent = islice(reversed(shown.run.rewards.items()), RECENT_STEPS)
    means = {step: rewards.mean for step, rewards in recent if rewards.rewarded}
    return means[max(means)] if means else None


def _number(message: Any, path: Sequence[str]) -> float | None:
    """A number within a verdict, or None where it was not measured."""
    for name in path:
        if message.DESCRIPTOR.fields_by_name[name].has_presence and not message.HasField(name):
            return None
        message = getattr(message, name)
    return float(message)


def _of_read(name: str, about: str, *path: str) -> list[Family]:
    """A number in the latest read's verdict: the target set's under the plain name, and then each set's."""

    def of_each(shown: Shown) -> Series:
        return {(own.name,): _number(own.read, path) for own in shown.sets}

    return [
        Family(name, f"{about}, on the first set", lambda shown: _number(shown.read, path)),
        Family(f"set_{name}", about, of_each, ("set",)),
    ]


def _of_pass_at(name: str, about: str, *path: str) -> list[Family]:
    def of_each(shown: Shown) -> Series:
        return {(own.name, str(at.k)): _number(at, path) for own in shown.sets for at in own.read.pass_at}

    return [Family(f"set_{name}", about, of_each, ("set", "k"))]


def _with_interval(
    name: str, about: str, field: str, centre: str, families: Callable[..., list[Family]] = _of_read
) -> list[Family]:
    return [
        *families(name, about, field, centre),
        *families(f"{name}_low", f"{about}: its lower bound", field, "low"),
        *families(f"{name}_high", f"{about}: its upper bound", field, "high"),
    ]


FAMILIES = [
    Family("state", "1 for a run's current state", _states, ("state",)),
    Family("stop", "1 while the advice is to stop the run", lambda s: s.verdict.stop),
    Family("unguarded", "1 while a fall would go unseen", lambda s: s.verdict.unguarded),
    Family("set_state", "1 for a set's current state", _set_states, ("set", "state")),
    Family(
        "set_info", "A set's role", lambda s: {(own.name, own.role): 1 for own in s.sets}, ("set", "role")
    ),
    Family("hold_info", "The set, slice and cause of a hold", _hold_info, ("set", "slice", "cause")),
    Family(
        "cause_since_step",
        "The step at which the behaviour behind a hold began",
        lambda s: s.run.cause_since_step if s.verdict.cause else None,
    ),
    Family(
        "warning",
        "1 for each warning about the rollouts that is in force",
        lambda s: {(kind,): 1 for kind in s.run.warnings},
        ("kind",),
    ),
    Family("run_info", "A run's sweep and seed", _info, ("sweep", "seed")),
    Family("run_ended", "1 once the run has ended", lambda s: s.run.ended),
    Family("run_cut_short", "1 if it ended without finishing", lambda s: bool(s.run.failure)),
    Family("stops_total", "Times that the advice became to stop", lambda s: s.tally.stops),
    Family("transitions_total", "Changes of state", lambda s: s.tally.transitions, ("state", "reason")),
    Family(
        "holds_total",
        "Holds begun",
        lambda s: {(reason,): count for reason, count in s.tally.holds.items()},
        ("reason",),
    ),
    Family("acknowledgements_total", "Holds acknowledged", lambda s: s.tally.acknowledgements),
    Family("selections_total", "Choices made on frozen scores: rollbacks", lambda s: s.tally.selections),
    Family("duplicate", "1 if another seed's round 1 was identical", lambda s: s.run.duplicate),
    *_with_interval("score", "Frozen score of the latest read", "score", "value"),
    *_with_interval("difference", "Latest read minus the reference", "versus_reference", "delta"),
    *_with_interval("baseline_difference", "Latest read minus the baseline", "versus_baseline", "delta"),
    *_with_interval("pass_at", "Share of cases that one of k samples solves", "score", "value", _of_pass_at),
    *_with_interval(
        "pass_at_baseline_difference", "pass@k minus the baseline's", "versus_baseline", "delta", _of_pass_at
    ),
    *_of_read("no_answer_ratio", "Share of the latest read with no answer", "texture", "no_answer_share"),
    *_of_read("reference", "The best level that the run has sustained", "reference", "level"),
    *_of_read("resolvable_difference", "The smallest drop that the frozen set resolves", "resolvable"),
    *_of_read("unscorable_ratio", "Share of the latest read left unscored", "texture", "unscorable_share"),
    *_of_read("truncated_ratio", "Share of the latest read that was cut off", "texture", "truncated_share"),
    *_of_read("completion_tokens", "Mean length of the latest read's completions", "texture", "mean_tokens"),
    Family(
        "leaked_cases",
        "Frozen cases seen in training prompts",
        lambda s: sum(own.leaked_cases for own in s.sets),
    ),
    Family(
        "set_leaked_cases",
        "A set's cases seen in training prompts",
        lambda s: {(own.name,): own.leaked_cases for own in s.sets},
        ("set",),
    ),
    Family("training_reward", "Mean reward at the trainer's latest step", _reward),
    Family("trainer_step", "The trainer's latest step", lambda s: s.run.step),
    Family("read_lag_steps", "Steps since the latest read", lambda s: max(s.run.step - s.read.step, 0)),
    Family("pending_checkpoints", "Checkpoints that await a verdict", lambda s: len(s.run.pending)),
    Family("last_read_timestamp_seconds", "When a read last succeeded", lambda s: s.tally.last_read_at),
    Family("last_event_timestamp_seconds", "When the run last logged", lambda s: s.tally.last_event_at),
    Family("reads_total", "Reads that entered the evidence", lambda s: s.run.reads),
    Family("skipped_reads_total", "Checkpoints passed over for a newer one", lambda s: s.run.skipped_reads),
    Family("failed_reads_total", "Reads that failed", lambda s: s.run.failed_reads),
    Family("rollouts_total", "Training rollouts stored", lambda s: s.run.rollouts),
    Family("dropped_rollouts_total", "Rollouts that the trainer gave up", lambda s: s.run.dropped_rollouts),
    Family("rejected_uploads_total", "Uploads that made no sense", lambda s: s.tally.rejected_uploads),
]
