"""The series that carry a `run` label."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import STATE_NAMES
from holdlight_sidecar.runs.state import RunState, State
from holdlight_sidecar.server.metrics.tally import RunTally, Tally

ENDED_SECONDS = 3600
# For a hold, which someone should see, and for a run that went silent without saying that it ended.
SILENT_SECONDS = 72 * 3600
MAX_RUNS = 1000
# Ranks deliver their steps slightly out of order.
RECENT_STEPS = 64

Series = Mapping[tuple[str, ...], float]


@dataclass(frozen=True)
class Shown:
    run: RunState
    tally: RunTally
    leaked_cases: int
    read: wire.Verdict
    """The latest read that is still evidence, so neither a failed one nor one that was rolled back."""


@dataclass(frozen=True)
class Family:
    name: str
    """A counter if it ends in `_total`."""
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
        return not run.hidden and now - tally.runs[run.id].last_event_at < lifetime

    runs = sorted(
        filter(is_current, state.runs.values()),
        key=lambda run: (bool(run.hold), not run.ended, tally.runs[run.id].last_event_at),
    )
    return [
        Shown(
            run,
            tally.runs[run.id],
            sum(len(state.leaked_cases(run, track)) for track in run.sets),
            _latest_read(run),
        )
        for run in runs[-MAX_RUNS:]
    ]


def _latest_read(run: RunState) -> wire.Verdict:
    return next((read.verdict for read in reversed(run.target.reads)), wire.Verdict())


def _states(shown: Shown) -> Series:
    current = shown.run.verdict.state if shown.run.verdict else wire.STATE_UNRESOLVED
    return {(name,): number == current for number, name in STATE_NAMES.items()}


def _info(shown: Shown) -> Series:
    info = shown.run.info
    return {(info.sweep[:200], str(info.seed) if info.HasField("seed") else ""): 1}


def _reward(shown: Shown) -> float | None:
    recent = islice(reversed(shown.run.rewards.items()), RECENT_STEPS)
    means = {step: total / count for step, (count, total, _) in recent if count}
    return means[max(means)] if means else None


def _of_read(name: str, about: str, *path: str) -> Family:
    """A number in the latest read's verdict. Where the verdict has none, there is no series."""

    def value(shown: Shown) -> float | None:
        found = shown.read
        for field in path:
            if found.DESCRIPTOR.fields_by_name[field].has_presence and not found.HasField(field):
                return None
            found = getattr(found, field)
        return found  # type: ignore[return-value]

    return Family(name, about, value)


def _with_interval(name: str, about: str, field: str, centre: str) -> list[Family]:
    return [
        _of_read(name, about, field, centre),
        _of_read(f"{name}_low", f"Lower bound of holdlight_{name}", field, "low"),
        _of_read(f"{name}_high", f"Upper bound of holdlight_{name}", field, "high"),
    ]


FAMILIES = [
    Family("state", "1 for a run's current state", _states, ("state",)),
    Family("run_info", "A run's sweep and seed", _info, ("sweep", "seed")),
    Family("run_ended", "1 once the trainer has closed the run", lambda s: s.run.ended),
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
    _of_read("reference", "The best level that the run has sustained", "reference", "level"),
    _of_read("resolvable_difference", "The smallest drop that the frozen set resolves", "resolvable"),
    _of_read("unscorable_ratio", "Share of the latest read left unscored", "texture", "unscorable_share"),
    _of_read("truncated_ratio", "Share of the latest read that was cut off", "texture", "truncated_share"),
    _of_read("completion_tokens", "Mean length of the latest read's completions", "texture", "mean_tokens"),
    Family("leaked_cases", "Frozen cases seen in training prompts", lambda s: s.leaked_cases),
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
