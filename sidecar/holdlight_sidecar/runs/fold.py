"""The fold takes one event at a time into the state. A restart runs the same code over the whole log."""

from collections.abc import Iterable
from copy import deepcopy
from dataclasses import replace
from itertools import takewhile

from holdlight.v1 import events_pb2 as events
from holdlight.v1.sweeps_pb2 import Round
from holdlight_sidecar.runs import read_fold, sweep_fold, winners
from holdlight_sidecar.runs.lineage import OPENING_ROUNDS, Rounds
from holdlight_sidecar.runs.members import note_duplicates
from holdlight_sidecar.runs.preemption import SILENT
from holdlight_sidecar.runs.schedule import due_sets
from holdlight_sidecar.runs.state import (
    DEFAULT_SET,
    NO_ENGINE,
    AbandonedSteps,
    Checkpoint,
    RunState,
    State,
)
from holdlight_sidecar.runs.track import UNNAMED_FROZEN, Track
from holdlight_sidecar.stats import POOLED

# Events that can call for a verdict. Each is the last of its commit.
JUDGED_KINDS = frozenset(
    {"read_finished", "scores_submitted", "attempt_started", "hold_acknowledged", "run_continued"}
)
# Events that can close a round, or take one back.
_TURNING_KINDS = frozenset({"checkpoint_announced", "scores_submitted", "attempt_started", "run_ended"})
NO_MODEL = (
    "the sidecar has no --model, so it reads no checkpoint; verdicts come only from run.scores, and"
    " checkpoints are kept for rollback"
)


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
    if kind is None:  # a recovered log has an empty event in the place of an unreadable one
        return
    if event.sender:
        state.durable[event.sender] = event.number
        if run := state.runs.get(event.run_id):
            _hear_from(run, record)
    if kind == "rollouts_logged":
        _log_rollouts(state, state.runs[event.run_id], event)
        return
    state.agenda_seq = seq
    match kind:
        case "sidecar_started":
            _start_sidecar(state, record)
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
        case "verdict_issued":
            read_fold.issue_verdict(state, record, answered)
        case "selection_made":
            if not sweep_fold.note_logged(state, event.selection_made):
                state.selections[seq] = event.selection_made
        case str() if kind in sweep_fold.KINDS:
            sweep_fold.apply(state, record, kind)
        case _:
            _apply_to_run(state, run := state.runs[event.run_id], record, kind)
            if run.info.sweep and kind in _TURNING_KINDS and (run.rounds or run.rollout_rounds):
                note_duplicates(state.sweeps[run.info.sweep], seq)


def _apply_to_run(state: State, run: RunState, record: events.Record, kind: str | None) -> None:
    event = record.event
    match kind:
        case "round_logged":
            _reach(run, event.step)
            run.cost += event.round_logged.cost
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
            _announce(state, run, Checkpoint(record.seq, event.step, event.checkpoint_announced))
        case "checkpoint_arrived":
            if awaited := run.checkpoints.get(event.checkpoint_arrived.checkpoint_id):
                awaited.announced = event.checkpoint_arrived.checkpoint
        case "checkpoint_secured":
            read_fold.secure(run, event.checkpoint_secured)
        case "checkpoint_skipped":
            run.skipped_reads += 1
            read_fold.unqueue(run, event.checkpoint_skipped.checkpoint_id)
        case "checkpoint_released":
            run.checkpoints.pop(event.checkpoint_released.checkpoint_id, None)
            read_fold.unqueue(run, event.checkpoint_released.checkpoint_id)
        case "scores_submitted":
            names = list(run.tracks)
            if read_fold.submit_scores(state, run, record):
                run.first_step = event.step if run.first_step is None else run.first_step
                run.step = max(run.step, event.step)
                _close_rounds(run, event.step)
            if list(run.tracks) != names:
                _align_tracks(state, run)
        case "attempt_started":
            if selection := sweep_fold.rollback(state, run, event.step):
                state.selections[record.seq] = selection
                state.unlogged_rollbacks.append(selection)
            # A run cannot resume from a step that this log has never heard of, unless that log is lost.
            run.history_lost |= run.first_step is None and event.step > 0
            _start_attempt(state, run, event.step)
            run.attempt, run.begun_seq, state.due = run.attempt + 1, record.seq, record
        case "run_continued":
            _continue(state, run, record)
        case "history_lost":
            run.history_lost = True
        case "hold_acknowledged":
            _acknowledge(run, event.step)
            state.due = record
        case "run_ended":
            run.ended, run.failure, run.ended_us = True, event.run_ended.failure, record.logged_at_us
            if not run.failure:
                _queue_newest(state, run)
        case "run_hidden":
            run.hidden = event.run_hidden.hidden


def _hear_from(run: RunState, record: events.Record) -> None:
    run.heard_at_us, run.hidden = record.logged_at_us, False
    if run.failure == SILENT:
        run.ended, run.failure = False, ""


def _reach(run: RunState, step: int) -> None:
    """Note that the trainer itself has got to `step`."""
    run.first_step = step if run.first_step is None else run.first_step
    run.step, run.trained_step = max(run.step, step), max(run.trained_step or 0, step)


def _log_rollouts(state: State, run: RunState, event: events.Event) -> None:
    batch, step = event.rollouts_logged, event.step
    run.rollouts += batch.count
    _reach(run, step)
    sums = run.rewards.setdefault(step, [0.0, 0.0, 0.0])
    sums[:] = sums[0] + batch.rewarded, sums[1] + batch.reward_sum, sums[2] + batch.reward_square_sum
    run.detector.add(step, batch)
    if batch.sampled:
        _add_to_round(state, run, run.rollout_rounds, step, batch)


def _add_to_round(
    state: State, run: RunState, rounds: Rounds, step: int, part: events.RolloutsLogged | Round
) -> None:
    rounds.add(step, part.sampled, part.proposed)
    # A slow rank may still be sending an opening round when the others are a few further on.
    if run.info.sweep and len(rounds) <= 3 * OPENING_ROUNDS:
        note_duplicates(state.sweeps[run.info.sweep], state.seq)


def _close_rounds(run: RunState, step: int) -> None:
    run.rounds.close(step)
    run.rollout_rounds.close(step)


def _start_sidecar(state: State, record: events.Record) -> None:
    state.sidecar, state.sidecar_seq = record.event.sidecar_started, record.seq
    state.model = state.sidecar.model or state.model
    state.sets = {each.name: each for each in state.sidecar.sets}
    if state.sidecar.engine != NO_ENGINE and not state.sets:  # format 1 names no sets
        state.sets[UNNAMED_FROZEN] = only = events.SetDeclared()
        only.CopyFrom(DEFAULT_SET)
        only.name, only.source = UNNAMED_FROZEN, "frozen"
    for run in state.runs.values():
        _align_tracks(state, run)
        if not (run.ended or any(track.served_id for track in run.sampled)):
            _queue_newest(state, run)


def _align_tracks(state: State, run: RunState) -> None:
    """Give a run a track for each set that the engine reads, and put its tracks in the settings' order."""
    wanted = [each for each in state.sets.values() if each.source != "submitted" and not run.scores_only]
    new = [each for each in wanted if each.name not in run.tracks]
    gone = [track for track in run.sampled if wanted and track.name not in {each.name for each in wanted}]
    for track in gone:
        # A set that was only renamed keeps its evidence, and so does a run's one set under a new file.
        same = [each for each in new if each.frozen_set == state.fingerprint_of(track)]
        if heir := next(iter(same or (new if len(wanted) == len(gone) == 1 else [])), None):
            new.remove(heir)
            run.tracks[heir.name] = replace(run.tracks.pop(track.name), name=heir.name)
        elif not (track.hold or run.ended):  # taking a set out of the settings lifts no hold
            del run.tracks[track.name]
    if not run.ended:
        run.tracks |= {each.name: Track(each.name) for each in new}
    order = {name: place for place, name in enumerate(state.sets)}
    run.tracks = {
        name: replace(track, role=role) if (role := state.sets.get(name, track).role) != track.role else track
        for name, track in sorted(run.tracks.items(), key=lambda item: order.get(item[0], len(order)))
    }


def _start_run(state: State, record: events.Record) -> None:
    event = record.event
    name = event.run_started.name
    state.launches[name] += 1
    # A name that has a "#" of its own is always numbered, so that it cannot pass for a later launch.
    label = name if state.launches[name] == 1 and "#" not in name else f"{name}#{state.launches[name]}"
    run = state.runs[event.run_id] = RunState(event.run_id, label, event.run_started, begun_seq=record.seq)
    run.started_us = run.heard_at_us = record.logged_at_us
    _align_tracks(state, run)
    if run.info.sweep:
        sweep = sweep_fold.sweep_named(state, run.info.sweep, record)
        sweep.runs.append(run)
        sweep.entered_last |= run.entered
        if sweep.duplicates:
            note_duplicates(sweep, record.seq)


def _announce(state: State, run: RunState, checkpoint: Checkpoint) -> None:
    run.checkpoints[checkpoint.id] = checkpoint
    if run.info.announces_start and run.start is None:
        run.start = checkpoint
        return
    earlier = run.announced.values()
    checkpoint.number = len(earlier) + 1
    recent = takewhile(lambda each: each.step >= checkpoint.step or each.nominated, reversed(earlier))
    checkpoint.earlier_saves = sum(e.step == checkpoint.step and not e.announced.failure for e in recent)
    winners.announce(run, checkpoint)
    sweep_fold.note_going_back(state, run, checkpoint, checkpoint.id)
    _close_rounds(run, checkpoint.step)
    _reach(run, checkpoint.step)
    run.ended, run.failure, run.has_announced = False, "", True
    _align_tracks(state, run)
    _queue_newest(state, run)
    if state.sidecar.engine == NO_ENGINE and checkpoint.number == 2 and not run.tracks:
        run.notice = NO_MODEL


def _queue_newest(state: State, run: RunState) -> None:
    newest = next(reversed(run.announced), 0)
    if (
        newest in run.checkpoints
        and newest not in run.pending
        and due_sets(state, run, run.announced[newest])
    ):
        run.pending.append(newest)


def _start_attempt(state: State, run: RunState, step: int) -> None:
    """Leave everything after `step` behind."""
    good = run.hold.last_good if run.hold and run.hold.HasField("last_good") else None
    to_last_good = good is not None and good.step == step
    last_id = good.checkpoint_id if good and to_last_good else state.seq
    left = [each for each in run.announced.values() if (each.step, each.id) > (step, last_id)]
    scored = {t.name: frozenset(read.step for read in t.reads) for t in run.tracks.values() if t.submitted}
    run.abandoned = AbandonedSteps(step, frozenset(each.step for each in left), scored)
    run.step, run.ended, run.failure = step, False, ""
    run.trained_step = None if run.trained_step is None else step
    run.acknowledged_step = min(run.acknowledged_step, step)
    run.rewards = {earlier: sums for earlier, sums in run.rewards.items() if earlier <= step}
    for checkpoint in left:
        del run.announced[checkpoint.id]
        read_fold.unqueue(run, checkpoint.id)
    for name, track in run.tracks.items():
        track = track.rewound(step, {each.id for each in left}, to_last_good=to_last_good)
        run.tracks[name] = replace(track, served_number=min(track.served_number, len(run.announced)))
    winners.rewind(run, step)
    run.detector.rewind(step)
    run.rounds.rewind(step)
    run.rollout_rounds.rewind(step)
    _align_tracks(state, run)


def _continue(state: State, run: RunState, record: events.Record) -> None:
    """Hand an earlier launch's evidence and checkpoints to the launch that goes on from it."""
    earlier, step = state.runs[record.event.run_continued.earlier_run_id], record.event.step
    run.tracks, run.announced = dict(earlier.tracks), dict(earlier.announced)
    run.leaked, run.submitted, run.digests = dict(earlier.leaked), earlier.submitted, earlier.digests
    run.rewards = {at: list(sums) for at, sums in earlier.rewards.items()}
    run.detector = deepcopy(earlier.detector)
    run.first_step, run.trained_step = earlier.first_step, earlier.trained_step
    run.info.planned_reads = earlier.info.planned_reads  # a second plan would spend the false-hold rate again
    run.scores_only, run.has_announced = earlier.scores_only, earlier.has_announced
    run.history_lost, run.acknowledged_step = earlier.history_lost, earlier.acknowledged_step
    run.start, run.pending, earlier.pending = earlier.start or run.start, earlier.pending, []
    run.checkpoints, earlier.checkpoints = earlier.checkpoints | run.checkpoints, {}
    if earlier.verdict:
        run.verdicts.append(earlier.verdict)
    _start_attempt(state, run, step)
    run.abandoned = None  # the earlier launch's late scores come under its own id
    earlier.ended, earlier.failure = True, f"it was launched again as {run.label}"
    state.due = record


def _acknowledge(run: RunState, step: int) -> None:
    """The sets that hold start again from their present level, and all of them do if they fell together."""
    pooled = run.tracks.get(POOLED)
    together = pooled is not None and pooled.hold is not None
    for name, track in run.tracks.items():
        if track.hold or together:
            run.tracks[name] = track.acknowledged()
    run.acknowledged_step, run.history_lost = step, False
