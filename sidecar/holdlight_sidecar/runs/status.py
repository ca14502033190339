"""The status is a snapshot of the state, in the form that the operator's commands and views take."""

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import operator_pb2 as operator
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.checkpoints import needs
from holdlight_sidecar.runs.members import members
from holdlight_sidecar.runs.names import find_run
from holdlight_sidecar.runs.schedule import Protocols, is_stranded, untimed
from holdlight_sidecar.runs.state import RunState, State, SweepState
from holdlight_sidecar.runs.winners import standing


def set_statuses(state: State, run: RunState) -> list[operator.SetStatus]:
    """Where a run stands on each set, the target first. Every view shows these."""
    return [
        operator.SetStatus(
            name=track.name,
            role=track.role,
            verdict=track.standing,
            read=track.latest_read,
            leaked_cases=len(state.leaked_cases(run, track)),
            scale=track.scale,
        )
        for track in run.sets
    ]


def run_status(state: State, run: RunState) -> operator.RunStatus:
    needed = needs(state, run)
    kept = [
        operator.KeptCheckpoint(
            id=each.id,
            step=each.step,
            folder=each.announced.folder,
            bytes=each.files.size,
            needed_as=needed.get(each.id),
        )
        for each in run.kept.values()
        if each.announced.folder and not each.is_awaited
    ]
    return operator.RunStatus(
        id=run.id,
        label=run.label,
        info=run.info,
        attempt=run.current.number,
        ended=run.ended,
        step=run.step,
        rollouts=run.rollouts,
        dropped_rollouts=run.dropped_rollouts,
        reads=run.reads,
        skipped_reads=run.skipped_reads,
        failed_reads=run.failed_reads,
        hidden=run.hidden,
        failure=run.failure,
        heard_at_us=run.heard_at_us,
        kept_bytes=sum(each.files.size for each in run.kept.values()),
        warnings=run.warnings.values(),
        verdict=run.standing,
        sets=set_statuses(state, run),
        kept=kept,
    )


def sweep_status(state: State, sweep: SweepState, protocols: Protocols | None = None) -> operator.SweepStatus:
    everyone = members(sweep)
    costs = [each.cost for each in sweep.exits if each.HasField("cost")]
    costs += [run.cost for run in sweep.runs if run.cost]
    unlaunched = [run for run in sweep.runs if run.ended and not (run.entered or run.seed in sweep.launches)]
    reply = operator.SweepStatus(
        name=sweep.name,
        duplicates=sweep.duplicates,
        command_digest=sweep.command_digest,
        run_seconds=sum(each.seconds for each in sweep.exits)
        + sum(run.ended_us - run.started_us for run in unlaunched) / 1e6,
        cost=sum(costs) if costs else None,
    )
    for member in everyone:
        stands, launches = standing(state, sweep, member), member.launches
        reply.members.add(
            name=member.name,
            seed=member.seed,
            entered=member.entered,
            run_id=member.run.id if member.run else "",
            state=stands.state,
            reason=stands.reason,
            launches=launches.count if launches else 0,
            exit_code=launches.exit.code if launches and launches.exit else None,
        )
    states = {each.state for each in reply.members}
    if states <= {"read", "failed", "reading"}:
        done = "reading" not in states and not any(untimed(state, sweep, everyone))
        reply.settled = done or is_stranded(state, sweep, protocols or {})
    return reply


def status(state: State, protocols: Protocols | None = None) -> operator.StatusReply:
    """`protocols` are the running engine's, if there is one."""
    return operator.StatusReply(
        engine=state.sidecar.engine,
        model=state.sidecar.model,
        seq=state.seq,
        checkpoints=state.checkpoint_folder,
        runs=[run_status(state, run) for run in state.runs.values()],
        sweeps=[sweep_status(state, sweep, protocols) for sweep in state.sweeps.values()],
    )


def acknowledgement(state: State, request: operator.AcknowledgeRequest) -> events.Event:
    run = find_run(state.runs.values(), request.run)
    if not (run.hold or run.lacks_history):
        raise InputError(f"{run.label} is not on hold, so there is nothing to acknowledge")
    note = events.HoldAcknowledged(note=request.note, by=request.by)
    return events.Event(run_id=run.id, step=run.own_verdict.step, hold_acknowledged=note)
