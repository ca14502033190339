"""The part of the fold that follows a read from its start to its verdict."""

from dataclasses import replace
from sys import intern

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs import checkpoints, sweep_fold, winners
from holdlight_sidecar.runs.schedule import due_sets
from holdlight_sidecar.runs.state import (
    Checkpoint,
    Failure,
    FileState,
    ReadLog,
    ReadUse,
    RunState,
    State,
    Told,
)
from holdlight_sidecar.runs.track import SUBMITTED, Track
from holdlight_sidecar.stats import POOLED

# The reasons of the verdicts that answer a read which is stored and not judged.
NOMINATED, ABANDONED, REPEATED = "nominated", "abandoned", "repeated"


def start(state: State, record: events.Record) -> None:
    started = record.event.read_started
    use = ReadUse.FOR_SWEEP if started.aside else ReadUse.EVIDENCE
    read = ReadLog(record.seq, started.protocol, record.event.step, use=use, regrades=started.regrades)
    if started.extends:
        earlier = state.reads[started.extends]
        read.sample_seqs, read.samples, read.seconds = earlier.sample_seqs, earlier.samples, earlier.seconds
    if started.regrades:
        earlier = state.reads[started.regrades]
        read.seconds, read.weights_digest = earlier.seconds, earlier.weights_digest
    state.reads[record.seq] = read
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
            read.groups = tuple(
                tuple(map(intern, [group.sampled, *group.skipped])) for group in finished.groups
            )
    run = state.runs.get(record.event.run_id)
    if run is None or (track := run.tracks.get(finished.set)) is None:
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
            note_served(state, run, track.name, checkpoint.id)
        else:
            state.due = record


def _checkpoint(run: RunState, checkpoint_id: int) -> Checkpoint | None:
    return run.start if run.start and run.start.id == checkpoint_id else run.checkpoints.get(checkpoint_id)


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
        read = {done.checkpoint_id for t in tracks for done in t.reads + t.regrades}.union(track.rereads)
        rereads = sorted((read & run.kept.keys() & run.checkpoints.keys()) - set(run.pending))
        run.tracks[track.name] = track.restarted(finished.protocol, scale, rereads)
    run.digests.setdefault(finished.weights_digest, 0)
    return True


def _note_outcome(
    state: State, run: RunState, track: Track, checkpoint: Checkpoint, record: events.Record
) -> None:
    finished = record.event.read_finished
    if finished.files_lost:
        checkpoints.move(state, checkpoint.id, FileState.LOST)
    is_target = track.name == run.target.name
    if finished.failure:
        if is_target:
            checkpoint.failure = Failure(record.seq, finished.failure_reason, finished.failure)
        return
    if len(track.reads) == 1 and not run.start:
        run.detector.note_first_weights(checkpoint.step, finished.distance_from_start)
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
    return not run.verdicts or run.own_verdict.starting_model or run.own_verdict.step < nominee.step


def note_served(state: State, run: RunState, name: str, checkpoint_id: int) -> None:
    """A set is done with a checkpoint, which leaves the queue with the last of its sets."""
    if checkpoint := run.checkpoints.get(checkpoint_id):
        if (track := run.tracks[name]).served_id < checkpoint_id:
            run.tracks[name] = replace(track, served_id=checkpoint_id, served_number=checkpoint.number)
        run.pending = [waiting for waiting in run.pending if due_sets(state, run, run.checkpoints[waiting])]


def submit_scores(state: State, run: RunState, record: events.Record) -> bool:
    """Decide what becomes of submitted scores. Returns whether they are their set's first."""
    event, submitted = record.event, record.event.scores_submitted
    step, scale, name, attempt = event.step, submitted.scale, submitted.set, run.attempt_of(event)
    protocol = f"{SUBMITTED}{scale.low:g}:{scale.high:g}:{'lower' if scale.lower_is_better else 'higher'}"
    read = state.reads[record.seq] = ReadLog(record.seq, protocol, step, (record.seq,), submitted.count)
    read.sender, read.scores_digest, state.due = event.sender, submitted.digest, record
    attempt.scored.add((name, step))
    attempt.reach = max(attempt.reach, step)
    track = run.tracks.get(name) or Track(name, state.declared(name).role)
    # Only the current attempt may change a set's scale.
    if run.has_abandoned(event) or (attempt is not run.current and track.protocol not in ("", protocol)):
        read.use = ReadUse.ABANDONED
        return False
    if submitted.turns_engine_off and not (run.engine_is_off or (run.sampled and run.has_announced)):
        run.engine_is_off, run.reads, run.failed_reads = True, 0, 0
    if is_first := protocol != track.protocol:
        run.tracks[name] = track = replace(track.restarted(protocol, scale), removed=False)
    latest = next(reversed(run.checkpoints.values()), None)
    nominee = latest if track.reads and latest and latest.is_earlier_policy and latest.step == step else None
    if nominee and not winners.is_next_to_be_scored(track, run, nominee):
        nominee.reads[track.key] = read
        read.use, state.due = ReadUse.FOR_SWEEP, record if _is_awaited(run, nominee) else None
        if name == run.target.name:
            _note_protocol(state, run, protocol, record)
    elif submitted.digest:
        _note_repeat(state, run, track, read)
    return is_first


def forget_unjudged(state: State, event: events.Event) -> None:
    """Scores that got no verdict make no set. Logs of format 1 have them, in runs that the engine read."""
    tracks, name = state.runs[event.run_id].tracks, event.scores_submitted.set
    if name in tracks and not tracks[name].verdict and name not in state.sets:
        del tracks[name]


def _note_repeat(state: State, run: RunState, track: Track, read: ReadLog) -> None:
    """One policy gets one look, however many ranks submit it. Another sender's other scores replace it."""
    earlier = track.reads_at(read.step)
    saves = (save for save in reversed(run.checkpoints.values()) if save.step == read.step)
    if not earlier or sum(not save.announced.failure for save in saves) > len(earlier):
        return
    before = state.reads[earlier[-1].read_id]
    is_the_same, is_anothers = before.scores_digest == read.scores_digest, before.sender != read.sender
    if (is_the_same and is_anothers) or ((is_the_same or is_anothers) and earlier[-1].acknowledged):
        read.use = ReadUse.REPEATED
    elif is_the_same or is_anothers:
        read.replaces = before.id


def is_current(track: Track, issued: events.VerdictIssued) -> bool:
    """Whether a verdict gives its set's present state, rather than filling in its past."""
    is_late = track.is_late(issued.verdict.step)
    if issued.read_id:
        return len(track.regrades) <= 1 and not is_late
    return issued.verdict.reason not in (ABANDONED, REPEATED) and not (issued.interim and is_late)


def advanced(state: State, track: Track, issued: events.VerdictIssued) -> Track:
    """A track after one of its verdicts. The fold and the judge both go by this."""
    seqs = state.reads[issued.read_id].sample_seqs if issued.read_id else ()
    return track.with_verdict(issued, seqs, current=is_current(track, issued))


def issue_verdict(state: State, record: events.Record, answered: events.Record | None) -> None:
    run, issued = state.runs[record.event.run_id], record.event.verdict_issued
    name, is_judged = issued.verdict.set, issued.verdict.reason not in (NOMINATED, ABANDONED, REPEATED)
    # A resume of a run that has no set yet is answered too.
    if track := run.tracks.get(name) or (Track(name) if issued.read_id or name == POOLED else None):
        run.tracks[name] = advanced(state, track, issued)
        run.reads += bool(issued.read_id and not track.regrades and answered)
        note_served(state, run, name, issued.checkpoint_id)
    if answered and is_judged and answered.event.WhichOneof("kind") in ("read_finished", "scores_submitted"):
        run.failed_reads += not issued.read_id
        if answered.event.HasField("scores_submitted"):
            _note_scored(state, run, answered, is_refused=not issued.read_id)
    if issued.HasField("selection"):
        sweep_fold.note_logged(state, issued.selection)
    if issued.HasField("cause_since_step"):
        run.cause_since_step = issued.cause_since_step
    run.verdict_at_us = record.logged_at_us
    if not issued.interim:
        tell(state, run, issued.run_verdict if issued.HasField("run_verdict") else issued.verdict)


def _note_scored(state: State, run: RunState, scores: events.Record, *, is_refused: bool) -> None:
    event, read = scores.event, state.reads[scores.seq]
    run.note_step(event.step, run.attempt_of(event))
    run.close_rounds(event.step)
    if event.scores_submitted.set == run.target.name:
        _note_protocol(state, run, read.protocol, scores)
        if not (is_refused and read.replaces):
            is_late = event.step < next(reversed(run.submitted), event.step)
            run.submitted[event.step] = read.id
            run.submitted = dict(sorted(run.submitted.items())) if is_late else run.submitted


def tell(state: State, run: RunState, verdict: wire.Verdict) -> None:
    """Make a verdict the run's latest, naming the checkpoint folder as it is now."""
    told = wire.Verdict()
    told.CopyFrom(verdict)
    told.ClearField("role")
    if told.last_good.path and state.checkpoint_folder:
        told.last_good.path = f"{state.checkpoint_folder}/{told.last_good.path.rpartition('/')[2]}"
    run.verdicts.append(Told(state.seq, told, run.sets, run.lacks_history))
    run.verdict_count += 1
