"""The events of a read into the state: which checkpoint it is of, and whether it calls for a verdict."""

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs import sweep_fold, winners
from holdlight_sidecar.runs.state import Checkpoint, Failure, ReadLog, RunState, State, Track

NOMINATED = "nominated"
MIXED_SOURCES = (
    "this run's checkpoints are read by the sidecar's engine, so its submitted scores are stored"
    " but not judged; submit them under a run of their own"
)


def unqueue(run: RunState, checkpoint_id: int) -> None:
    run.pending = [other for other in run.pending if other != checkpoint_id]
    run.rereads = [other for other in run.rereads if other != checkpoint_id]
    if run.reading and run.reading.started.checkpoint_id == checkpoint_id:
        run.reading = None


def start(state: State, record: events.Record) -> None:
    started = record.event.read_started
    state.reads[record.seq] = read = ReadLog(record.seq, started, step=record.event.step)
    state.frozen_set = state.protocols[started.protocol].frozen_set
    if started.extends:
        earlier = state.reads[started.extends]
        read.sample_seqs = list(earlier.sample_seqs)
        read.samples, read.seconds = earlier.samples, earlier.seconds
    if not started.checkpoint_id:
        state.baselines[started.protocol, started.prompt] = read
        return
    run = state.runs[record.event.run_id]
    if checkpoint := run.announced.get(started.checkpoint_id):
        checkpoint.reads[started.protocol] = read
    if started.checkpoint_id in run.pending + run.rereads and not started.aside:
        run.reading = read


def finish(state: State, record: events.Record) -> None:
    finished = record.event.read_finished
    if finished.read_id:
        state.reads[finished.read_id].finished = finished
        state.reads[finished.read_id].seconds += finished.seconds
    run = state.runs.get(record.event.run_id)
    if run is None or run.submits_scores:
        return
    run.last_served_seq = record.seq
    if not finished.checkpoint_id:
        if not finished.failure:
            _switch_protocol(run, finished.protocol, state.protocols[finished.protocol].scale)
            run.digests.setdefault(finished.weights_digest, 0)
        state.due = record
        return
    if checkpoint := run.announced.get(finished.checkpoint_id):
        _note_outcome(state, run, checkpoint, record)
    # A checkpoint that was abandoned while it was being read gets no verdict.
    if finished.aside or finished.checkpoint_id not in run.pending + run.rereads:
        return
    if checkpoint and checkpoint.looks_back and not (finished.failure or _is_awaited(run, checkpoint)):
        unqueue(run, checkpoint.id)
    else:
        state.due = record


def _note_outcome(state: State, run: RunState, checkpoint: Checkpoint, record: events.Record) -> None:
    finished = record.event.read_finished
    checkpoint.lost = finished.files_lost
    if finished.failure:
        checkpoint.failure = Failure(record.seq, finished.failure_reason, finished.failure)
        return
    checkpoint.failure = None
    if finished.weights_digest:
        winners.note_weights(run, checkpoint, finished.weights_digest)
        sweep_fold.note_going_back(state, run, checkpoint, record.seq)
    _note_protocol(state, run, finished.protocol, record)


def _note_protocol(state: State, run: RunState, protocol: str, record: events.Record) -> None:
    if sweep := state.sweeps.get(run.info.sweep):
        sweep.protocol = protocol
        if not sweep.entered_last:
            sweep.latest_us = record.logged_at_us


def _is_awaited(run: RunState, nominee: Checkpoint) -> bool:
    """Whether a trainer that waits for this step has yet to hear of it."""
    return run.verdict is None or run.verdict.starting_model or run.verdict.step < nominee.step


def submit_scores(state: State, run: RunState, record: events.Record) -> None:
    step = record.event.step
    state.reads[record.seq] = read = ReadLog(record.seq, events.ReadStarted(), [record.seq], step=step)
    run.step = max(run.step, step)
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
    run.pending = [waiting for waiting in run.pending if run.checkpoints[waiting].step > step]
    _note_protocol(state, run, protocol, record)
    latest = next(reversed(run.announced.values()), None)
    nominee = latest if run.track.live and latest and latest.looks_back and latest.step == step else None
    if nominee and not winners.is_next_to_be_scored(run, nominee):
        nominee.reads[protocol] = read
        if not _is_awaited(run, nominee):
            return
        read.started.aside = True
    else:
        run.submitted.pop(step, None)
        run.submitted[step] = read.id
    state.due = record


def _switch_protocol(run: RunState, protocol: str, scale: wire.Scale) -> None:
    was_read = [read.checkpoint_id for read in run.track.live.values()] + run.rereads
    run.rereads = [kept for kept in was_read if kept in run.checkpoints]
    run.track = Track(protocol, scale, earlier_looks=run.reads)
    run.carried_hold, run.weights_digest = run.hold, ""
