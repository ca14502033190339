"""One event at a time into the state. A restart runs the same code over the whole log."""

from collections.abc import Iterable
from itertools import takewhile

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Round
from holdlight_sidecar.runs import read_fold, sweep_fold, winners
from holdlight_sidecar.runs.lineage import OPENING_ROUNDS, Rounds
from holdlight_sidecar.runs.members import note_duplicates
from holdlight_sidecar.runs.read_fold import unqueue
from holdlight_sidecar.runs.state import NO_ENGINE, Acknowledgement, Checkpoint, Rewind, RunState, State

# Events that can call for a verdict. Each is the last of its commit.
JUDGED_KINDS = frozenset({"read_finished", "scores_submitted", "attempt_started", "hold_acknowledged"})
# Events that can close a round, or take one back.
_TURNING_KINDS = frozenset({"checkpoint_announced", "scores_submitted", "attempt_started", "run_ended"})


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
    if (kind := event.WhichOneof("kind")) == "rollouts_logged":
        _log_rollouts(state, state.runs[event.run_id], event)
        return
    state.agenda_seq = seq
    match kind:
        case "sidecar_started":
            state.sidecar, state.sidecar_seq = event.sidecar_started, seq
            state.model = state.sidecar.model or state.model
        case "frozen_set_stored":
            state.frozen_set = stored = event.frozen_set_stored.fingerprint
            state.frozen_sets[stored], state.frozen_sizes[stored] = seq, event.frozen_set_stored.cases
        case "protocol_declared":
            state.protocols[event.protocol_declared.id] = event.protocol_declared
        case "run_started":
            _start_run(state, record)
        case "read_started":
            read_fold.start(state, record)
        case "samples_graded":
            read = state.reads[event.samples_graded.read_id]
            read.sample_seqs.append(seq)
            read.samples += event.samples_graded.count
        case "read_finished":
            read_fold.finish(state, record)
        case "selection_made":
            state.selections[seq] = event.selection_made
        case str() if kind in sweep_fold.KINDS:
            sweep_fold.apply(state, record, kind)
        case _:
            _apply_to_run(state, run := state.runs[event.run_id], record, kind)
            if run.info.sweep and kind in _TURNING_KINDS and (run.rounds or run.rollout_rounds):
                note_duplicates(state.sweeps[run.info.sweep], seq)


def _log_rollouts(state: State, run: RunState, event: events.Event) -> None:
    batch, step = event.rollouts_logged, event.step
    run.rollouts += batch.count
    run.step = max(run.step, step)
    sums = run.rewards.setdefault(step, [0.0, 0.0, 0.0])
    sums[:] = sums[0] + batch.rewarded, sums[1] + batch.reward_sum, sums[2] + batch.reward_square_sum
    if batch.sampled:
        _add_to_round(state, run, run.rollout_rounds, step, batch)


def _add_to_round(
    state: State, run: RunState, rounds: Rounds, step: int, part: events.RolloutsLogged | Round
) -> None:
    rounds.add(step, part.sampled, part.proposed)
    # A slow rank may still be sending an opening round when the others are a few further on.
    if run.info.sweep and len(rounds) <= 3 * OPENING_ROUNDS:
        note_duplicates(state.sweeps[run.info.sweep], state.seq)


def _apply_to_run(state: State, run: RunState, record: events.Record, kind: str | None) -> None:
    event = record.event
    match kind:
        case "round_logged":
            run.step, run.cost = max(run.step, event.step), run.cost + event.round_logged.cost
            _add_to_round(state, run, run.rounds, event.step, event.round_logged)
        case "rollouts_dropped":
            run.dropped_rollouts += event.rollouts_dropped.rollouts
        case "upload_rejected":
            run.notice = f"upload {event.number} was rejected: {event.upload_rejected.reason}"
        case "leak_found":
            run.leaked.setdefault(event.leak_found.frozen_set, set()).update(event.leak_found.case_ids)
        case "checkpoint_announced":
            _announce(state, run, Checkpoint(record.seq, event.step, event.checkpoint_announced))
        case "checkpoint_arrived":
            if awaited := run.checkpoints.get(event.checkpoint_arrived.checkpoint_id):
                awaited.announced = event.checkpoint_arrived.checkpoint
        case "checkpoint_skipped":
            run.skipped_reads += 1
            unqueue(run, event.checkpoint_skipped.checkpoint_id)
        case "checkpoint_released":
            del run.checkpoints[event.checkpoint_released.checkpoint_id]
            unqueue(run, event.checkpoint_released.checkpoint_id)
        case "scores_submitted":
            read_fold.submit_scores(state, run, record)
            _close_rounds(run, event.step)
        case "attempt_started":
            if selection := sweep_fold.rollback(state, run, event.step):
                state.selections[record.seq] = selection
            _start_attempt(run, event.step)
            run.begun_seq, state.due = record.seq, record
        case "hold_acknowledged":
            run.track.history.append(Acknowledgement())
            run.carried_hold = None
            state.due = record
        case "verdict_issued":
            _issue_verdict(state, run, event.verdict_issued)
        case "run_ended":
            run.ended, run.ended_us = True, record.logged_at_us


def _announce(state: State, run: RunState, checkpoint: Checkpoint) -> None:
    run.checkpoints[checkpoint.id] = checkpoint
    winners.announce(run, checkpoint)
    sweep_fold.note_going_back(state, run, checkpoint, checkpoint.id)
    _close_rounds(run, checkpoint.step)
    run.pending.append(checkpoint.id)
    run.step, run.ended = max(run.step, checkpoint.step), False
    run.sampled_by_engine |= state.sidecar.engine != NO_ENGINE and not run.submits_scores


def _close_rounds(run: RunState, step: int) -> None:
    run.rounds.close(step)
    run.rollout_rounds.close(step)


def _start_run(state: State, record: events.Record) -> None:
    event = record.event
    name = event.run_started.name
    state.launches[name] += 1
    # A name that has a "#" of its own is always numbered, so that it cannot pass for a later launch.
    label = name if state.launches[name] == 1 and "#" not in name else f"{name}#{state.launches[name]}"
    run = RunState(
        event.run_id, label, event.run_started, begun_seq=record.seq, started_us=record.logged_at_us
    )
    state.runs[run.id] = run
    if run.info.sweep:
        sweep = sweep_fold.sweep_named(state, run.info.sweep, record)
        sweep.runs.append(run)
        sweep.entered_last |= run.entered
        if sweep.duplicates:
            note_duplicates(sweep, record.seq)


def _start_attempt(run: RunState, step: int) -> None:
    run.attempt, run.step, run.ended = run.attempt + 1, step, False
    live = dict(takewhile(lambda item: item[1].verdict.step <= step, run.track.live.items()))
    run.track.live = live
    run.track.history.append(Rewind(max(live, default=0)))
    run.rewards = {earlier: sums for earlier, sums in run.rewards.items() if earlier <= step}
    run.weights_digest = ""
    winners.rewind(run, step)
    run.rounds.rewind(step)
    run.rollout_rounds.rewind(step)
    for checkpoint in run.checkpoints.values():
        if checkpoint.step > step:
            unqueue(run, checkpoint.id)
    if run.carried_hold and run.carried_hold.since_step > step:
        run.carried_hold = None


def _issue_verdict(state: State, run: RunState, issued: events.VerdictIssued) -> None:
    answered, state.due = state.due, None
    run.verdicts.append(issued.verdict)
    unqueue(run, issued.checkpoint_id)
    if issued.verdict.state != wire.STATE_HOLD:
        run.carried_hold = None
    if issued.read_id:
        run.reads += 1
        run.track.history.append(issued)
        run.track.live[issued.read_id] = issued
        finished = state.reads[issued.read_id].finished
        run.weights_digest = finished.weights_digest if finished else ""
    elif answered and answered.event.WhichOneof("kind") in ("read_finished", "scores_submitted"):
        run.failed_reads += issued.verdict.reason != read_fold.NOMINATED
