"""The state as the views see it."""

from collections.abc import Sequence

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import operator_pb2 as operator
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import Verdict
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.state import RunState, State

MIN_ID_PREFIX = 6


def run_status(run: RunState) -> operator.RunStatus:
    return operator.RunStatus(
        id=run.id,
        label=run.label,
        info=run.info,
        attempt=run.attempt,
        ended=run.ended,
        step=run.step,
        rollouts=run.rollouts,
        dropped_rollouts=run.dropped_rollouts,
        reads=run.reads,
        skipped_reads=run.skipped_reads,
        failed_reads=run.failed_reads,
        verdict=run.verdict or wire.Verdict(reason=Verdict.reason, summary=Verdict.summary),
    )


def status(state: State) -> operator.StatusReply:
    return operator.StatusReply(
        engine=state.sidecar.engine,
        model=state.sidecar.model,
        seq=state.seq,
        runs=map(run_status, state.runs.values()),
    )


def find_run(runs: Sequence[operator.RunStatus], wanted: str) -> operator.RunStatus:
    """By name, by `name#N` for the Nth launch of a name, or by id."""

    def numbered(run: operator.RunStatus) -> str:
        return f"{run.label}#1" if run.label == run.info.name else run.label

    found = [run for run in runs if wanted in (run.info.name, numbered(run), run.id)]
    if not found and len(wanted) >= MIN_ID_PREFIX:
        found = [run for run in runs if run.id.startswith(wanted)]
    if len(found) == 1:
        return found[0]
    if found:
        raise InputError(
            f"{wanted!r} names {len(found)} runs; choose one of {', '.join(map(numbered, found))}"
        )
    latest = ", ".join(run.label for run in runs[-10:]) or "none"
    raise InputError(f"no run is called {wanted!r}; the latest runs are: {latest}")


def acknowledgement(runs: Sequence[operator.RunStatus], request: operator.AcknowledgeRequest) -> events.Event:
    run = find_run(runs, request.run)
    if run.verdict.state != wire.STATE_HOLD:
        raise InputError(f"{run.label} is not on hold, so there is nothing to acknowledge")
    note = events.HoldAcknowledged(note=request.note, by=request.by)
    return events.Event(run_id=run.id, step=run.verdict.step, hold_acknowledged=note)
