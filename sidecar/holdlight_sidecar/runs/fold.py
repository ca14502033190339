"""The fold takes one event at a time into the state. A restart runs the same code over the whole log."""

from collections.abc import Iterable
from dataclasses import replace

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Round
from holdlight_sidecar.runs import checkpoints, read_fold, sweep_fold, winners
from holdlight_sidecar.runs.lineage import OPENING_ROUNDS, Rounds
from holdlight_sidecar.runs.members import note_duplicates, note_progress
from holdlight_sidecar.runs.reward_trend import Rewards
from holdlight_sidecar.runs.schedule import due_sets
from holdlight_sidecar.runs.state import Attempt, Life, RunState, State
from holdlight_sidecar.runs.track import Track
from holdlight_sidecar.runs.upgrade import upgrade
from holdlight_sidecar.stats import POOLED

# Events that can close a round, or take one back.
_TURNING_KINDS = frozenset({"checkpoint_announced", "verdict_issued", "attempt_started", "run_ended"})


def fold(batches: Iterable[Iterable[events.Record]], checkpoint_folder: str = "") -> State:
    state = State(checkpoint_folder)
    for batch in batches:
        for record in batch:
            apply(state, record)
    return state


def apply(state: State, record: events.Record) -> None:
    event, seq = record.event, record.seq
    kind = event.WhichOneof("kind")
    state.seq, answered, state.due = seq, state.due, None
    if answered and kind != "verdict_issued":
        read_fold.forget_unjudged(state, answered.event)
    if kind is None:  # a recovered log has an empty event in the place of an unreadable one
        return
    if event.sender:
        state.durable[event.sender] = event.number
        if (run := state.runs.get(event.run_id)) and kind != "attempt_started":
            _hear_from(run, record)
    if kind == "rollouts_logged":
        _log_rollouts(state, state.runs[event.run_id], event)
        return
    upgrade(record)
    state.agenda_seq = seq
    match kind:
        case "sidecar_started":
            _start_sidecar(state, event.sidecar_started)
        case "frozen_set_stored":
            stored = event.frozen_set_stored.fingerprint
            state.frozen_sets[stored], state.frozen_sizes[stored] = seq, event.frozen_set_stored.cases
        case "protocol_declared":
            state.protocols[event.protocol_declared.id] = event.protocol_declared
        case "run_started":
            _start_run(state, record)
        case "read_started":
            read_fold.start(state, record)
        case "samples_graded":
            read = state.reads[event.samples_graded.read_id]
            read.sample_seqs += (seq,)
            read.samples += event.samples_graded.count
        case "read_finished":
            read_fold.finish(state, record)
        case "selection_made":
            if not sweep_fold.note_logged(state, event.selection_made):
                state.selections[seq] = event.selection_made
        case str() if kind in sweep_fold.KINDS:
            sweep_fold.apply(state, record, kind)
        case _:
            run = state.runs[event.run_id]
            if kind == "verdict_issued":
                read_fold.issue_verdict(state, record, answered)
            else:
                _apply_to_run(state, run, record, kind)
            if run.info.sweep and kind in _TURNING_KINDS and (run.rounds or run.rollout_rounds):
                note_progress(state.sweeps[run.info.sweep], run, seq)


def _apply_to_run(state: State, run: RunState, record: events.Record, kind: str | None) -> None:
    event = record.event
    match kind:
        case "round_logged":
            run.cost += event.round_logged.cost
            if _reach(run, event):
                _add_to_round(state, run, run.rounds, event.step, event.round_logged)
        case "rollouts_dropped":
            run.dropped_rollouts += event.rollouts_dropped.rollouts
        case "upload_rejected":
            run.notice = f"upload {event.number} was rejected: {event.upload_rejected.reason}"
        case "leak_found":
            found = event.leak_found
            run.leaked[found.frozen_set] = run.leaked.get(found.frozen_set, frozenset()).union(found.case_ids)
        case "warning_changed":
            warning = event.warning_changed.warning
            run.warnings.pop(warning.kind, None)
            if event.warning_changed.active:
                run.warnings[warning.kind] = warning
        case "checkpoint_announced":
            _announce(state, run, record)
        case "checkpoint_arrived":
            checkpoints.arrive(state, event.checkpoint_arrived)
        case "checkpoint_secured":
            checkpoints.secure(state, event.checkpoint_secured)
        case "checkpoint_skipped":
            checkpoints.skip(state, run, event.checkpoint_skipped.checkpoint_id)
        case "checkpoint_released":
            checkpoints.release(state, event.checkpoint_released.checkpoint_id)
        case "scores_submitted":
            if read_fold.submit_scores(state, run, record):
                _align_tracks(state, run)
        case "verdict_revised":
            read_fold.tell(state, run, event.verdict_revised.verdict)
        case "attempt_started":
            _start_attempt(state, run, record)
        case "run_continued":
            _continue(state, run, record)
        case "history_lost":
            run.history_lost = True
        case "hold_acknowledged":
            _acknowledge(run, event.step)
            state.due = record
        case "run_ended" if run.attempt_of(event) is run.current:
            ended = event.run_ended
            life = Life.SILENT if ended.silent else Life.CUT_SHORT if ended.failure else Life.FINISHED
            _set_life(run, life, ended.failure)
            run.ended_us = record.logged_at_us
            if life is Life.FINISHED:
                checkpoints.queue_newest(state, run)
        case "run_hidden":
            run.hidden = event.run_hidden.hidden


def _set_life(run: RunState, life: Life, failure: str = "") -> None:
    """The one place where a run ends, or comes back to life."""
    run.life, run.failure = life, failure


def _hear_from(run: RunState, record: events.Record) -> None:
    """Only the current attempt's uploads show that the trainer is at work."""
    event = record.event
    attempt = run.attempt_of(event)
    is_a_save = event.HasField("checkpoint_announced")
    if is_a_save and not run.has_announced and attempt.number == 1:
        run.bound_senders.clear()  # Whoever was heard from first may have been an evaluator.
    if event.attempt and (not run.bound_senders or is_a_save):
        run.bound_senders[event.sender] = attempt.number
    if attempt is run.current:
        run.heard_at_us, run.hidden = record.logged_at_us, False
        if run.life is Life.SILENT:
            _set_life(run, Life.LIVE)


def _reach(run: RunState, event: events.Event) -> bool:
    """Note that an attempt has got to an upload's step. Returns whether that is the current attempt."""
    attempt = run.attempt_of(event)
    attempt.reach = max(attempt.reach, event.step)
    if not run.has_abandoned(event):
        run.note_step(event.step, attempt)
    return attempt is run.current


def _log_rollouts(state: State, run: RunState, event: events.Event) -> None:
    batch, step = event.rollouts_logged, event.step
    run.rollouts += batch.count
    if not run.has_abandoned(event):
        run.rewards[step] = Rewards.together([run.rewards.get(step, Rewards()), Rewards.of(batch)])
    if _reach(run, event):
        run.detector.add(step, batch)
        if batch.sampled:
            _add_to_round(state, run, run.rollout_rounds, step, batch)


def _add_to_round(
    state: State, run: RunState, rounds: Rounds, step: int, part: events.RolloutsLogged | Round
) -> None:
    rounds.add(step, part.sampled, part.proposed)
    # A slow rank may still be sending an opening round when the others are a few further on.
    if run.info.sweep and len(rounds) <= 3 * OPENING_ROUNDS:
        note_progress(state.sweeps[run.info.sweep], run, state.seq)


def _start_sidecar(state: State, started: events.SidecarStarted) -> None:
    state.sidecar, state.sidecar_seq = started, state.seq
    state.model = started.model or state.model
    state.sets = {declared.name: declared for declared in started.sets}
    for run in state.runs.values():
        _align_tracks(state, run)
        readable = [track for track in run.sampled if state.has_engine and not track.removed]
        for track in readable:
            before, now = state.frozen_set_of(track), state.declared(track.name).frozen_set
            if before and now and before != now and not (run.ended or run.hold):
                # Reads of other cases say nothing of these, so the newest checkpoint is due again.
                run.tracks[track.name] = replace(track, served_id=0, served_number=0)
            elif before == now and not track.served_id:  # Its own file may be back before another was read.
                for read in track.reads + track.regrades:
                    read_fold.note_served(state, run, track.name, read.checkpoint_id)
        if readable:  # A checkpoint that only a removed set was to read would block the queue.
            run.pending = [queued for queued in run.pending if due_sets(state, run, run.checkpoints[queued])]
            checkpoints.queue_newest(state, run)


def _align_tracks(state: State, run: RunState) -> None:
    """Give a run a track for each set that the settings call for, in their order. It lifts no hold."""
    sampled = {name: declared for name, declared in state.sets.items() if declared.source != "submitted"}
    new = [declared for name, declared in sampled.items() if name not in run.tracks]
    tracks = [track for track in run.tracks.values() if track.name != POOLED]
    is_finished = run.life is Life.FINISHED
    # A sidecar with no model names no sampled set, and that takes none away.
    gone = [track for track in tracks if sampled and not track.submitted and track.name not in sampled]
    gone += [track for track in tracks if track.awaits_first_scores and track.name not in state.sets]
    for track in gone:
        # A set that was only renamed keeps its evidence, and so does a run's one set under a new file.
        heirs = [declared for declared in new if declared.frozen_set == state.fingerprint_of(track)]
        is_its_one_set = len(sampled) == len(gone) == 1 and (run.info.sweep or not is_finished)
        heirs = [] if track.submitted else heirs or (new[:1] if is_its_one_set else [])
        del run.tracks[track.name]
        if heirs:
            new.remove(heirs[0])
            run.tracks[heirs[0].name] = replace(track, name=heirs[0].name)
        elif track.hold or run.ended:
            run.tracks[track.name] = replace(track, removed=True)
    for name, declared in state.sets.items():
        is_submitted, own = declared.source == "submitted", run.tracks.get(name)
        if own is None:
            if not run.ended and (declared.role != "watch" or not is_submitted):
                run.tracks[name] = Track(name, declared.role, is_submitted)
        elif own.submitted and not (is_submitted or run.ended):  # The engine takes the set over.
            run.tracks[name] = replace(own.restarted("", own.scale), role=declared.role)
        elif own.role != declared.role or (own.removed and not is_submitted):
            role = own.role if is_finished else declared.role  # Its result was judged under that role.
            run.tracks[name] = replace(own, role=role, removed=own.removed and is_submitted)
    order = {name: place for place, name in enumerate(state.sets)}
    run.tracks = dict(
        sorted(
            run.tracks.items(), key=lambda item: (item[1].awaits_first_scores, order.get(item[0], len(order)))
        )
    )


def _start_run(state: State, record: events.Record) -> None:
    run_id, info = record.event.run_id, record.event.run_started
    state.launches[info.name] += 1
    # A name that has a "#" of its own is always numbered, so that it cannot pass for a later launch.
    is_plain = state.launches[info.name] == 1 and "#" not in info.name
    label = info.name if is_plain else f"{info.name}#{state.launches[info.name]}"
    first = Attempt(run_id, 1, wire.Attempt(id=run_id), info, record.seq)
    run = state.runs[run_id] = RunState(id=run_id, label=label, info=info, current=first, attempts=[first])
    run.started_us = run.heard_at_us = record.logged_at_us
    _align_tracks(state, run)
    if info.sweep:
        sweep = sweep_fold.sweep_named(state, info.sweep, record)
        sweep.runs.append(run)
        sweep.entered_last |= run.entered
        if sweep.duplicates:
            note_duplicates(sweep, record.seq)


def _announce(state: State, run: RunState, record: events.Record) -> None:
    event = record.event
    if checkpoints.announce(state, run, record) is None:
        return
    if _reach(run, event):
        run.close_rounds(event.step)
        _set_life(run, Life.LIVE)
    run.has_announced = True
    run.engine_is_off &= not event.attempt
    _align_tracks(state, run)
    checkpoints.queue_newest(state, run)


def _start_attempt(state: State, run: RunState, record: events.Record) -> None:
    started, step = record.event.attempt_started, record.event.step
    name = wire.Attempt(step=step)
    name.MergeFrom(started.attempt)
    attempt = Attempt(run.id, len(run.own_attempts) + 1, name, started.run, record.seq)
    run.bound_senders[record.event.sender] = attempt.number
    if started.superseded:
        state.due = record if _insert_missed(state, run, attempt) else None
        run.attempts.append(attempt)
        return
    if selection := sweep_fold.rollback(state, run, step):
        state.selections[record.seq] = selection
        state.unlogged_rollbacks.append(selection)
    attempt.follows_a_gap = step > run.step
    run.lacks_its_start |= run.first_step is None and step > 0
    run.info = _declared_again(run.info, started.run)
    _go_on_from(state, run, attempt)
    run.heard_at_us, run.hidden, state.due = record.logged_at_us, False, record


def _declared_again(info: wire.RunInfo, resumed: wire.RunInfo) -> wire.RunInfo:
    """A resume's model and scale replace the run's. Its name, seed, group and plan are for good."""
    updated = wire.RunInfo()
    updated.CopyFrom(info)
    updated.model = resumed.model or info.model
    if resumed.HasField("scale"):
        updated.scale.CopyFrom(resumed.scale)
    return updated


def _continue(state: State, run: RunState, record: events.Record) -> None:
    """Let a new launch go on from an earlier one, which keeps all that it has."""
    earlier, first = state.runs[record.event.run_continued.earlier_run_id], run.current
    own_start = run.start
    run.copy_history(earlier)
    if own_start:  # It is a copy of the earlier launch's, or else the only one.
        run.start, run.kept = run.start or own_start, {own_start.id: own_start} | run.kept
    run.verdicts.extend(list(earlier.verdicts)[-1:])
    first.name.step = record.event.step
    _go_on_from(state, run, first)
    checkpoints.share(run)
    earlier.continued_as = run.id
    if earlier.life is Life.LIVE:
        _set_life(earlier, Life.SILENT, f"it was launched again as {run.label}")
    state.due = record


def _go_on_from(state: State, run: RunState, attempt: Attempt) -> None:
    """Make a new attempt the current one."""
    _abandon_after(state, run, attempt.name.step, run.attempts)
    run.attempts.append(attempt)
    run.current, run.step = attempt, attempt.name.step
    _set_life(run, Life.LIVE)
    _align_tracks(state, run)


def _insert_missed(state: State, run: RunState, missed: Attempt) -> bool:
    """Give an attempt that is heard of late its place in the history. Returns whether evidence was lost.

    It counts for nothing if it began after another job took the run over, or if later reads build on
    evidence that it would take away.
    """
    later = [
        other for other in run.own_attempts if other.began_at_us > missed.began_at_us and other.last_step >= 0
    ]
    earlier, first = [other for other in run.attempts if other not in later], missed.name.step
    last = missed.last_step = min((other.name.step for other in later), default=-1)
    steps = [checkpoint.step for checkpoint in run.checkpoints.values()]
    steps += [read.step for track in run.sets for read in track.reads]
    overlaps = any(first < step <= last for step in steps)
    was_ousted = any(other.name.connected_at_us > missed.name.connected_at_us for other in earlier)
    if was_ousted or last <= first or (overlaps and max(steps) > last):
        missed.last_step = -1
        return False
    for other in earlier:
        other.last_step = min(other.last_step, first)
    if overlaps:
        _abandon_after(state, run, first, earlier)
    return overlaps


def _abandon_after(state: State, run: RunState, step: int, attempts: list[Attempt]) -> None:
    """This is the one place that says what a resume abandons."""
    good = run.hold.last_good if run.hold and run.hold.HasField("last_good") else None
    to_last_good = good is not None and good.step == step
    last_id = good.checkpoint_id if good and to_last_good else state.seq
    left = [one for one in run.checkpoints.values() if (one.step, one.id) > (step, last_id)]
    for earlier in attempts:
        earlier.last_step = min(earlier.last_step, step)
    for checkpoint in left:
        checkpoints.abandon(run, checkpoint)
    for name, track in run.tracks.items():
        track = track.rewound(step, {checkpoint.id for checkpoint in left}, to_last_good=to_last_good)
        run.tracks[name] = replace(track, served_number=min(track.served_number, len(run.checkpoints)))
    run.acknowledged_step = min(run.acknowledged_step, step)
    run.rewards = {earlier_step: sums for earlier_step, sums in run.rewards.items() if earlier_step <= step}
    winners.rewind(run, step)
    for by_step in (run.detector, run.rounds, run.rollout_rounds):
        by_step.rewind(step)


def _acknowledge(run: RunState, step: int) -> None:
    """The sets that hold start again from their present level, and all of them do if they fell together."""
    pooled = run.tracks.get(POOLED)
    together = pooled is not None and pooled.hold is not None
    for name, track in run.tracks.items():
        if track.hold or together:
            run.tracks[name] = track.acknowledged()
    run.acknowledged_step, run.history_lost, run.lacks_its_start = step, False, False
