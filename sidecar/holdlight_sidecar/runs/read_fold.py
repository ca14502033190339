"""The part of the fold that follows a read from its start to its verdict."""

from dataclasses import replace
from sys import intern

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs import sweep_fold, winners
from holdlight_sidecar.runs.schedule import due_sets
from holdlight_sidecar.runs.state import Checkpoint, Failure, ReadLog, RunState, State
from holdlight_sidecar.runs.track import SUBMITTED, UNNAMED_FROZEN, UNNAMED_SCORES, Track
from holdlight_sidecar.stats import POOLED

NOMINATED, ABANDONED = "nominated", "abandoned"


def unqueue(run: RunState, checkpoint_id: int) -> None:
    """Stop waiting to read a checkpoint, on every set."""
    run.pending = [other for other in run.pending if other != checkpoint_id]
    for name, track in run.tracks.items():
        if checkpoint_id in track.rereads:
            run.tracks[name] = replace(track, rereads=tuple(c for c in track.rereads if c != checkpoint_id))


def start(state: State, record: events.Record) -> None:
    started = record.event.read_started
    read = state.reads[record.seq] = ReadLog(
        record.seq,
        started.protocol,
        record.event.step,
        for_sweep_only=started.aside,
        regrades=started.regrades,
    )
    if started.extends:
        earlier = state.reads[started.extends]
        read.sample_seqs, read.samples, read.seconds = earlier.sample_seqs, earlier.samples, earlier.seconds
    if started.regrades:
        earlier = state.reads[started.regrades]
        read.seconds, read.weights_digest = earlier.seconds, earlier.weights_digest
    if not started.checkpoint_id:
        state.baselines[started.protocol, started.prompt] = read
    elif checkpoint := _checkpoint(state.runs[record.event.run_id], started.checkpoint_id):
        checkpoint.reads[started.protocol] = read


def finish(state: State, record: events.Record) -> None:
    finished = record.event.read_finished
    if read := state.reads.get(finished.read_id):
        read.finished, read.failed = True, bool(finished.failure)
        read.weights_digest = finished.weights_digest or read.weights_digest
        read.seconds += finished.seconds
        if finished.groups:  # the same few ids recur in every read
            read.groups = tuple(tuple(map(intern, [each.sampled, *each.skipped])) for each in finished.groups)
    run = state.runs.get(record.event.run_id)
    if run is None or (track := run.tracks.get(finished.set or UNNAMED_FROZEN)) is None:
        return
    run.last_served_seq = record.seq
    checkpoint = _checkpoint(run, finished.checkpoint_id)
    if not finished.checkpoint_id or checkpoint is run.start is not None:
        if _begin_track(state, run, track, finished):
            state.due = record
        return
    if checkpoint is None:  # a resume abandoned it while it was being read
        return
    _note_outcome(state, run, track, checkpoint, record)
    if finished.aside:
        return
    if track.regrades:
        state.due = record if track.regrades[0].checkpoint_id == checkpoint.id else None
    elif checkpoint.id in track.rereads:
        state.due = record
    elif checkpoint.id in run.pending and track.served_id < checkpoint.id:
        if checkpoint.is_earlier_policy and not (finished.failure or _is_awaited(run, checkpoint)):
            _note_served(state, run, track.name, checkpoint.id)
        else:
            state.due = record


def secure(run: RunState, secured: events.CheckpointSecured) -> None:
    """Large weights are hashed only after their verdict, so their reads learn the digest now."""
    if (checkpoint := run.checkpoints.get(secured.checkpoint_id)) is None:
        return
    checkpoint.secured, checkpoint.lost = True, secured.lost
    if digest := secured.weights_digest:
        if digest in run.digests and checkpoint.id not in run.pending:
            run.notice = f"the weights of step {checkpoint.step} are identical to some that were read before"
        winners.note_weights(run, checkpoint, digest)
        for read in checkpoint.reads.values():
            read.weights_digest = digest


def _checkpoint(run: RunState, checkpoint_id: int) -> Checkpoint | None:
    return run.start if run.start and run.start.id == checkpoint_id else run.announced.get(checkpoint_id)


def _begin_track(state: State, run: RunState, track: Track, finished: events.ReadFinished) -> bool:
    """Put a track under its baseline's protocol. Returns whether that baseline calls for a verdict."""
    if track.protocol == finished.protocol and track.reads:  # a continued run has its baseline already
        return False
    if finished.failure:
        return True
    scale = state.protocols[finished.protocol].scale
    if state.same_samples(track.protocol, finished.protocol) and (track.reads or track.regrades):
        run.tracks[track.name] = track.regraded(finished.protocol, scale)
    else:
        # A new set catches up on the kept checkpoints that the others have read.
        tracks = [track] if track.protocol else run.sampled
        read = {each.checkpoint_id for t in tracks for each in t.reads + t.regrades}.union(track.rereads)
        rereads = sorted((read & run.checkpoints.keys() & run.announced.keys()) - set(run.pending))
        run.tracks[track.name] = track.restarted(finished.protocol, scale, rereads)
    run.digests.setdefault(finished.weights_digest, 0)
    return True


def _note_outcome(
    state: State, run: RunState, track: Track, checkpoint: Checkpoint, record: events.Record
) -> None:
    finished = record.event.read_finished
    checkpoint.lost |= finished.files_lost
    is_target = track.name == run.target.name
    if finished.failure:
        if is_target:
            checkpoint.failure = Failure(record.seq, finished.failure_reason, finished.failure)
        return
    if finished.weights_digest:
        winners.note_weights(run, checkpoint, finished.weights_digest)
        sweep_fold.note_going_back(state, run, checkpoint, record.seq)
    if is_target:
        checkpoint.failure = None
        _note_protocol(state, run, finished.protocol, record)


def _note_protocol(state: State, run: RunState, protocol: str, record: events.Record) -> None:
    if sweep := state.sweeps.get(run.info.sweep):
        sweep.protocol = protocol
        if not sweep.entered_last:
            sweep.latest_us = record.logged_at_us


def _is_awaited(run: RunState, nominee: Checkpoint) -> bool:
    """Whether a trainer that waits for this step has yet to hear of it."""
    return run.verdict is None or run.verdict.starting_model or run.verdict.step < nominee.step


def _note_served(state: State, run: RunState, name: str, checkpoint_id: int) -> None:
    """A set is done with a checkpoint, which leaves the queue with the last of its sets."""
    if checkpoint := run.announced.get(checkpoint_id):
        if (track := run.tracks[name]).served_id < checkpoint_id:
            run.tracks[name] = replace(track, served_id=checkpoint_id, served_number=checkpoint.number)
        run.pending = [each for each in run.pending if due_sets(state, run, run.announced[each])]


def submit_scores(state: State, run: RunState, record: events.Record) -> bool:
    """Returns whether the scores are of the run as it now stands."""
    step, submitted = record.event.step, record.event.scores_submitted
    scale, name = submitted.scale, submitted.set or UNNAMED_SCORES
    protocol = f"{SUBMITTED}{scale.low:g}:{scale.high:g}:{'lower' if scale.lower_is_better else 'higher'}"
    read = state.reads[record.seq] = ReadLog(record.seq, protocol, step, (record.seq,), submitted.count)
    if not (submitted.set or run.scores_only or (run.sampled and run.has_announced)):
        # The engine's read of the starting model has no bearing on scores from elsewhere.
        run.scores_only, run.reads, run.failed_reads = True, 0, 0
        run.tracks = {name: track for name, track in run.tracks.items() if track.submitted}
    track = run.tracks.get(name) or Track(name, state.declared(name).role)
    if protocol != track.protocol:
        run.tracks[name] = track = track.restarted(protocol, scale, ())
    state.due, read.abandoned = record, _is_abandoned(run, name, step, submitted.attempt)
    if read.abandoned:
        return False
    latest = next(reversed(run.announced.values()), None)
    is_target = name == run.target.name
    if is_target:
        _note_protocol(state, run, protocol, record)
    nominee = latest if track.reads and latest and latest.is_earlier_policy and latest.step == step else None
    if nominee and not winners.is_next_to_be_scored(track, run, nominee):
        if is_target:
            nominee.reads[protocol] = read
        read.for_sweep_only, state.due = True, record if _is_awaited(run, nominee) else None
    elif is_target:
        is_late = step < next(reversed(run.submitted), step)
        run.submitted[step] = read.id
        if is_late:
            run.submitted = dict(sorted(run.submitted.items()))
    return True


def _is_abandoned(run: RunState, name: str, step: int, attempt: int) -> bool:
    """Whether scores are of a policy that the latest resume left behind.

    Most senders cannot say, so it is told from the step: the old attempt had yet to score it, and the new
    one cannot have reached it.
    """
    if (old := run.abandoned) is None or step <= old.resumed_from:
        return False
    if attempt:
        return attempt < run.attempt
    scored = old.scored.get(name, frozenset())
    if step in scored or run.trained_step is None or run.trained_step >= step:
        return False
    return step in old.checkpoints or run.step < max(scored, default=0) < step


def is_current(track: Track, issued: events.VerdictIssued) -> bool:
    """Whether a verdict gives its set's present state, rather than filling in its past."""
    if issued.read_id:
        return len(track.regrades) <= 1 and not track.is_late(issued.verdict.step)
    return issued.verdict.reason != ABANDONED and not (issued.interim and track.is_late(issued.verdict.step))


def set_judged(run: RunState, issued: events.VerdictIssued) -> str:
    """The name of the set that a verdict is on. Logs of format 1 leave it out."""
    return issued.verdict.set or (UNNAMED_SCORES if run.scores_only else UNNAMED_FROZEN)


def issue_verdict(state: State, record: events.Record, answered: events.Record | None) -> None:
    run, issued = state.runs[record.event.run_id], record.event.verdict_issued
    name = set_judged(run, issued)
    # A resume of a run that has no set yet is answered too.
    if track := run.tracks.get(name) or (Track(name) if issued.read_id or name == POOLED else None):
        is_new = issued.read_id and not track.regrades and answered is not None
        seqs = state.reads[issued.read_id].sample_seqs if issued.read_id else ()
        run.tracks[name] = track.with_verdict(issued, seqs, current=is_current(track, issued))
        run.reads += bool(is_new)
        _note_served(state, run, name, issued.checkpoint_id)
    if answered and answered.event.WhichOneof("kind") in ("read_finished", "scores_submitted"):
        run.failed_reads += not issued.read_id and issued.verdict.reason not in (NOMINATED, ABANDONED)
    if issued.HasField("selection"):
        sweep_fold.note_logged(state, issued.selection)
    if issued.HasField("cause_since_step"):
        run.cause_since_step = issued.cause_since_step
    if not issued.interim:
        run.verdicts.append(_as_told(state, run, issued))
        run.verdict_count += 1


def _as_told(state: State, run: RunState, issued: events.VerdictIssued) -> wire.Verdict:
    """The run's verdict with those of its sets, naming the checkpoint folder as it is now."""
    told = wire.Verdict()
    told.CopyFrom(issued.run_verdict if issued.HasField("run_verdict") else issued.verdict)
    if told.last_good.path and state.checkpoint_folder:
        told.last_good.path = f"{state.checkpoint_folder}/{told.last_good.path.rpartition('/')[2]}"
    told.ClearField("role")
    for track in run.sets:
        if track.verdict:
            own = told.sets.add()
            own.CopyFrom(track.verdict)
            own.set, own.role = track.name, track.role
            # Only the run's last good checkpoint is sure to be kept.
            own.ClearField("last_good")
            if told.HasField("last_good"):
                own.last_good.CopyFrom(told.last_good)
    return told
