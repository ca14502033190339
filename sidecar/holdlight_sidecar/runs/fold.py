"""One event at a time into the state. A restart runs the same code over the whole log."""

from collections.abc import Iterable
from itertools import takewhile

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.state import (
    NO_ENGINE,
    Acknowledgement,
    Checkpoint,
    ReadLog,
    Rewind,
    RunState,
    State,
    Track,
)

# Events that can call for a verdict. Each is the last of its commit.
JUDGED_KINDS = frozenset({"read_finished", "scores_submitted", "attempt_started", "hold_acknowledged"})
MIXED_SOURCES = (
    "this run's checkpoints are read by the sidecar's engine, so its submitted scores are stored"
    " but not judged; submit them under a run of their own"
)


def fold(batches: Iterable[Iterable[events.Record]]) -> State:
    state = State()
    for batch in batches:
        for record in batch:
            apply(state, record)
    return state


def apply(state: State, record: events.Record) -> None:
    event, seq = record.event, record.seq
    state.seq = seq
    if event.sender:
        state.durable[event.sender] = event.number
    match kind := event.WhichOneof("kind"):
        case "sidecar_started":
            state.sidecar = event.sidecar_started
        case "frozen_set_stored":
            state.frozen_sets[event.frozen_set_stored.fingerprint] = seq
        case "protocol_declared":
            state.protocols[event.protocol_declared.id] = event.protocol_declared
        case "run_started":
            _start_run(state, event)
        case "read_started":
            _start_read(state, record)
        case "samples_graded":
            read = state.reads[event.samples_graded.read_id]
            read.sample_seqs.append(seq)
            read.samples += event.samples_graded.count
        case "read_finished":
            _finish_read(state, record)
        case _:
            _apply_to_run(state, state.runs[event.run_id], record, kind)


def _apply_to_run(state: State, run: RunState, record: events.Record, kind: str | None) -> None:
    event = record.event
    match kind:
        case "rollouts_logged":
            batch = event.rollouts_logged
            run.rollouts += batch.count
            run.step = max(run.step, event.step)
            sums = run.rewards.setdefault(event.step, [0.0, 0.0, 0.0])
            sums[:] = sums[0] + batch.rewarded, sums[1] + batch.reward_sum, sums[2] + batch.reward_square_sum
        case "rollouts_dropped":
            run.dropped_rollouts += event.rollouts_dropped.rollouts
        case "upload_rejected":
            run.notice = f"upload {event.number} was rejected: {event.upload_rejected.reason}"
        case "leak_found":
            run.leaked.setdefault(event.leak_found.frozen_set, set()).update(event.leak_found.case_ids)
        case "checkpoint_announced":
            run.checkpoints[record.seq] = Checkpoint(record.seq, event.step, event.checkpoint_announced)
            run.pending.append(record.seq)
            run.step, run.ended = max(run.step, event.step), False
            run.sampled_by_engine |= state.sidecar.engine != NO_ENGINE and not run.submits_scores
        case "checkpoint_skipped":
            run.skipped_reads += 1
            _unqueue(run, event.checkpoint_skipped.checkpoint_id)
        case "checkpoint_released":
            del run.checkpoints[event.checkpoint_released.checkpoint_id]
            _unqueue(run, event.checkpoint_released.checkpoint_id)
        case "scores_submitted":
            _submit_scores(state, run, record)
        case "attempt_started":
            _start_attempt(run, event.step)
            state.due = record
        case "hold_acknowledged":
            run.track.history.append(Acknowledgement())
            run.carried_hold = None
            state.due = record
        case "verdict_issued":
            _issue_verdict(state, run, event.verdict_issued)
        case "run_ended":
            run.ended = True


def _start_run(state: State, event: events.Event) -> None:
    name = event.run_started.name
    state.launches[name] += 1
    # A name that has a "#" of its own is always numbered, so that it cannot pass for a later launch.
    label = name if state.launches[name] == 1 and "#" not in name else f"{name}#{state.launches[name]}"
    state.runs[event.run_id] = RunState(event.run_id, label, event.run_started)


def _start_attempt(run: RunState, step: int) -> None:
    run.attempt, run.step, run.ended = run.attempt + 1, step, False
    live = dict(takewhile(lambda item: item[1].verdict.step <= step, run.track.live.items()))
    run.track.live = live
    run.track.history.append(Rewind(max(live, default=0)))
    run.rewards = {earlier: sums for earlier, sums in run.rewards.items() if earlier <= step}
    run.weights_digest = ""
    for checkpoint in run.checkpoints.values():
        if checkpoint.step > step:
            _unqueue(run, checkpoint.id)
    if run.carried_hold and run.carried_hold.since_step > step:
        run.carried_hold = None


def _unqueue(run: RunState, checkpoint_id: int) -> None:
    run.pending = [other for other in run.pending if other != checkpoint_id]
    run.rereads = [other for other in run.rereads if other != checkpoint_id]
    if run.reading and run.reading.started.checkpoint_id == checkpoint_id:
        run.reading = None


def _start_read(state: State, record: events.Record) -> None:
    started = record.event.read_started
    state.reads[record.seq] = read = ReadLog(record.seq, started)
    if not started.checkpoint_id:
        state.baselines[started.protocol, started.prompt] = read
    elif started.checkpoint_id in (run := state.runs[record.event.run_id]).pending + run.rereads:
        run.reading = read


def _finish_read(state: State, record: events.Record) -> None:
    finished = record.event.read_finished
    if finished.read_id:
        state.reads[finished.read_id].finished = finished
    run = state.runs.get(record.event.run_id)
    if run is None or run.submits_scores:
        return
    run.last_served_seq = record.seq
    if finished.checkpoint_id:
        # A checkpoint that was abandoned while it was being read gets no verdict.
        if finished.checkpoint_id not in run.pending + run.rereads:
            return
        run.checkpoints[finished.checkpoint_id].lost = finished.files_lost
    elif not finished.failure:
        _switch_protocol(run, finished.protocol, state.protocols[finished.protocol].scale)
    state.due = record


def _submit_scores(state: State, run: RunState, record: events.Record) -> None:
    state.reads[record.seq] = ReadLog(record.seq, events.ReadStarted(), [record.seq])
    run.step = max(run.step, record.event.step)
    if run.sampled_by_engine:
        run.notice = MIXED_SOURCES
        return
    if not run.submits_scores:
        # The engine's read of the starting model has no bearing on scores from elsewhere.
        run.submits_scores, run.track, run.reads, run.failed_reads = True, Track(), 0, 0
    scale = record.event.scores_submitted.scale
    protocol = f"submitted:{scale.low:g}:{scale.high:g}:{'lower' if scale.lower_is_better else 'higher'}"
    if protocol != run.track.protocol:
        _switch_protocol(run, protocol, scale)
    run.pending = [waiting for waiting in run.pending if run.checkpoints[waiting].step > record.event.step]
    state.due = record


def _switch_protocol(run: RunState, protocol: str, scale: wire.Scale) -> None:
    was_read = [read.checkpoint_id for read in run.track.live.values()] + run.rereads
    run.rereads = [kept for kept in was_read if kept in run.checkpoints]
    run.track = Track(protocol, scale, earlier_looks=run.reads)
    run.carried_hold, run.weights_digest = run.hold, ""


def _issue_verdict(state: State, run: RunState, issued: events.VerdictIssued) -> None:
    answered, state.due = state.due, None
    run.verdicts.append(issued.verdict)
    _unqueue(run, issued.checkpoint_id)
    if issued.verdict.state != wire.STATE_HOLD:
        run.carried_hold = None
    if issued.read_id:
        run.reads += 1
        run.track.history.append(issued)
        run.track.live[issued.read_id] = issued
        finished = state.reads[issued.read_id].finished
        run.weights_digest = finished.weights_digest if finished else ""
    elif answered and answered.event.WhichOneof("kind") in ("read_finished", "scores_submitted"):
        run.failed_reads += 1
