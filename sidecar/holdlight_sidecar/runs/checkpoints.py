"""The whole life of a checkpoint: how it joins a run, where its files are, why it is kept, and when it goes.

    awaited ─▶ linked ─▶ owned ─▶ released        or skipped, or lost, and then released

The first half is the fold's. The second makes the events that the journal logs after each change.
"""

from collections.abc import Sequence
from dataclasses import replace
from enum import IntEnum, auto
from itertools import takewhile
from math import inf

from holdlight.v1 import events_pb2 as events
from holdlight.v1.trainer_pb2 import STATE_CLEAR
from holdlight_sidecar.runs import sweep_fold, winners
from holdlight_sidecar.runs.choice import best_checkpoint, usable, vouching_reads
from holdlight_sidecar.runs.schedule import due_sets
from holdlight_sidecar.runs.state import Checkpoint, Files, FileState, Life, RunState, State
from holdlight_sidecar.runs.track import Phase, Track

_ANY_SET = Track("", submitted=True)

_MAY_BECOME = {
    FileState.AWAITED: {FileState.LINKED, FileState.OWNED, FileState.LOST},
    FileState.LINKED: {FileState.OWNED, FileState.LOST},
    FileState.OWNED: {FileState.LOST},
    FileState.LOST: {FileState.SKIPPED},  # The wait for files that are given up ends as a failure.
    FileState.SKIPPED: set(),
}


def announce(state: State, run: RunState, record: events.Record) -> Checkpoint | None:
    """Take in a new checkpoint. Returns it if it is a step of the run, and not its start or abandoned."""
    event, announced = record.event, record.event.checkpoint_announced
    attempt = run.attempt_of(event)
    files = state.files[record.seq] = Files(announced, _first_state(announced), [run.id], record.seq)
    checkpoint = run.kept[record.seq] = Checkpoint(record.seq, event.step, files, attempt.begun_seq)
    if run.info.announces_start and run.start is None and attempt.number == 1:
        run.start = checkpoint
        return None
    attempt.saved.add(event.step)
    earlier = list(run.checkpoints.values())
    is_late = attempt is not run.current and any(other.step > event.step for other in earlier[-1:])
    # The engine reads a run's checkpoints in order, so for it a late one has been overtaken.
    if run.has_abandoned(event) or (is_late and run.sampled):
        return None
    checkpoint.number = len(earlier) + 1
    recent = takewhile(lambda other: other.step >= event.step or other.nominated, reversed(earlier))
    checkpoint.earlier_saves = sum(
        other.step == event.step and not other.announced.failure for other in recent
    )
    winners.announce(run, checkpoint)
    if is_late:
        run.checkpoints = dict(sorted(run.checkpoints.items(), key=lambda item: item[1].step))
        run.kept = dict(sorted(run.kept.items(), key=lambda item: item[1].step))
        winners.choose(run)
    sweep_fold.note_going_back(state, run, checkpoint, record.seq)
    return checkpoint


def queue_newest(state: State, run: RunState) -> None:
    """Have the engine read the run's newest checkpoint, if any set is due to."""
    newest = next(reversed(run.checkpoints), 0)
    if newest in run.kept and newest not in run.pending and due_sets(state, run, run.checkpoints[newest]):
        run.pending.append(newest)


def arrive(state: State, arrived: events.CheckpointArrived) -> None:
    if files := state.files.get(arrived.checkpoint_id):
        files.announced = arrived.checkpoint
        move(state, arrived.checkpoint_id, _first_state(arrived.checkpoint))


def secure(state: State, secured: events.CheckpointSecured) -> None:
    """Large weights are hashed only after their verdict, so their reads learn the digest now."""
    move(state, secured.checkpoint_id, FileState.LOST if secured.lost else FileState.OWNED)
    for run in holders(state, secured.checkpoint_id) if secured.weights_digest else ():
        checkpoint = run.kept[secured.checkpoint_id]
        if secured.weights_digest in run.digests and checkpoint.id not in run.pending:
            run.notice = f"the weights of step {checkpoint.step} are identical to some that were read before"
        winners.note_weights(run, checkpoint, secured.weights_digest)
        for read in checkpoint.reads.values():
            read.weights_digest = secured.weights_digest


def skip(state: State, run: RunState, checkpoint_id: int) -> None:
    """The engine will not read it. Its files stay, or go on arriving, if anything else wants them."""
    run.skipped_reads += 1
    _unqueue(run, checkpoint_id)
    move(state, checkpoint_id, FileState.SKIPPED)


def abandon(run: RunState, checkpoint: Checkpoint) -> None:
    del run.checkpoints[checkpoint.id]
    _unqueue(run, checkpoint.id)


def share(run: RunState) -> None:
    """Make a launch that has copied an earlier one's history a holder of the files that it goes on from."""
    run.kept = {
        kept.id: kept for kept in run.kept.values() if kept.id in run.checkpoints or kept is run.start
    }
    for checkpoint in run.kept.values():
        if run.id not in checkpoint.files.run_ids:
            checkpoint.files.run_ids.append(run.id)
        # A read that is under way stays the earlier launch's.
        checkpoint.reads = {protocol: read for protocol, read in checkpoint.reads.items() if read.finished}


def release(state: State, checkpoint_id: int) -> None:
    for run in holders(state, checkpoint_id):
        del run.kept[checkpoint_id]
        _unqueue(run, checkpoint_id)
    move(state, checkpoint_id, FileState.RELEASED)
    state.files.pop(checkpoint_id, None)


def move(state: State, checkpoint_id: int, to: FileState) -> None:
    """The one place where files change their state. News that comes too late changes nothing."""
    files = state.files.get(checkpoint_id)
    if files and (to is FileState.RELEASED or to in _MAY_BECOME[files.state]):
        files.state, files.changed_seq = to, state.seq


def holders(state: State, checkpoint_id: int) -> list[RunState]:
    """The runs that keep a checkpoint."""
    files = state.files.get(checkpoint_id)
    runs = (state.runs[run_id] for run_id in files.run_ids) if files else ()
    return [run for run in runs if checkpoint_id in run.kept]


def _first_state(announced: events.CheckpointAnnounced) -> FileState:
    if announced.failure:
        return FileState.LOST
    if announced.awaited:
        return FileState.AWAITED
    return FileState.LINKED if announced.linked else FileState.OWNED


def _unqueue(run: RunState, checkpoint_id: int) -> None:
    """Stop waiting to read a checkpoint, on every set."""
    run.pending = [other for other in run.pending if other != checkpoint_id]
    for name, track in run.tracks.items():
        if checkpoint_id in track.rereads:
            rereads = tuple(other for other in track.rereads if other != checkpoint_id)
            run.tracks[name] = replace(track, rereads=rereads)


class Reason(IntEnum):
    """Why a checkpoint is kept, the strongest first. The disk budget takes them from the last upwards."""

    SHIPPED = auto()
    WINNER = auto()
    UNREAD = auto()
    # The budget never takes those above. It takes those below from runs that have ended,
    LAST_GOOD = auto()
    START = auto()
    BEFORE_THE_CAUSE = auto()
    NEXT_TO_BE_SCORED = auto()
    # and those below from the run that is over it too.
    BEST = auto()
    RESULT = auto()
    TO_BE_JUDGED_AGAIN = auto()
    SPARE = auto()
    """A later hold or relaunch may want it. An operator may free it without being asked twice."""
    UNSCORED = auto()
    PASSED_OVER = auto()  # A clear set has scored later steps. The budget takes it first, from any run.


_IN_WORDS = {
    Reason.SHIPPED: "shipped",
    Reason.WINNER: "a winner that has not shipped",
    Reason.UNREAD: "waiting to be read",
    Reason.LAST_GOOD: "the last good checkpoint",
    Reason.START: "the run's starting policy",
    Reason.BEFORE_THE_CAUSE: "the last from before the fall's cause",
    Reason.NEXT_TO_BE_SCORED: "waiting for its scores",
    Reason.BEST: "the best checkpoint",
    Reason.RESULT: "the run's last checkpoint",
    Reason.TO_BE_JUDGED_AGAIN: "waiting to be judged under new settings",
    Reason.UNSCORED: "waiting for its scores",
    Reason.PASSED_OVER: "never scored",
}


def reasons_to_keep(state: State, run: RunState, spares: Sequence[int] | None = None) -> dict[int, Reason]:
    """Why the run wants each of its checkpoints, the most wanted first. One that is missing may go.

    `spares` are those that a later hold may name, the most needed first. Without, none is spare.
    """
    candidates, told = usable(run), run.own_verdict
    # A run with no set yet may still be sent scores.
    waiting = [(track, *_unscored(state, track, candidates)) for track in _deciding_sets(run) or [_ANY_SET]]
    unscored = [ahead if t.standing.state == STATE_CLEAR else ahead + passed for t, ahead, passed in waiting]
    passed_over = {n for _, _, passed in waiting for n in passed}.difference(*unscored)
    spares = spares and [spare for spare in spares if spare not in passed_over]
    best = best_checkpoint(run, candidates, run.target)
    is_rejudging = any(track.phase in (Phase.READING_AGAIN, Phase.GRADING_AGAIN) for track in run.sets)
    warned = [warning.since_step for warning in run.warnings.values()]
    cause = [run.cause_since_step] if run.hold and run.cause_since_step is not None else []
    wanted = {
        Reason.SHIPPED: [shipment.checkpoint_id for shipment in state.shipments],
        Reason.WINNER: _for_shipping(run),
        Reason.UNREAD: [*run.pending, *(unread for track in run.sampled for unread in track.rereads)],
        Reason.LAST_GOOD: [told.last_good.checkpoint_id],
        Reason.START: [run.start.id] if run.start else [],
        Reason.BEFORE_THE_CAUSE: _last_before(candidates, cause),
        Reason.NEXT_TO_BE_SCORED: [ahead[-1 if t.submitted else 0] for t, ahead, _ in waiting if ahead],
        Reason.BEST: [best.id] if best else [],
        Reason.RESULT: [last.id for last in candidates[:1] if run.life is Life.FINISHED and not told.stop],
        Reason.TO_BE_JUDGED_AGAIN: [checkpoint.id for checkpoint in candidates if is_rejudging],
        # If a warning turns out to be the start of a fall, the checkpoint before it is where to go back to.
        Reason.SPARE: [] if spares is None else [*spares, *_last_before(candidates, warned)],
        Reason.UNSCORED: sorted({n for ids in unscored for n in ids}, reverse=True),
        Reason.PASSED_OVER: sorted(passed_over, reverse=True),
    }
    reasons: dict[int, Reason] = {}
    for reason, ids in wanted.items():
        for checkpoint_id in ids:
            if checkpoint_id in run.kept:
                reasons.setdefault(checkpoint_id, reason)
    return reasons


def needs(state: State, run: RunState) -> dict[int, str]:
    """For each of a run's checkpoints that a person should not free unawares, the reason in words."""
    sharing = {other.id: other for kept in run.kept for other in holders(state, kept) if other is not run}
    found: dict[int, str] = {}
    for holder in [run, *sharing.values()] if run.kept else ():
        whose = "" if holder is run else f" in {holder.label}"
        for checkpoint_id, reason in reasons_to_keep(state, holder).items():
            if checkpoint_id in run.kept:
                found.setdefault(checkpoint_id, _IN_WORDS[reason] + whose)
    return found


def is_settled(run: RunState) -> bool:
    """Whether a run has finished with an answer on every guarding set, so that no spare can be wanted."""
    if run.life is not Life.FINISHED or run.pending or run.lacks_history or run.state == "unresolved":
        return False
    guards = [track for track in run.sets if track.guards]
    is_answered = all(track.reads and track.reads[-1].state != "unresolved" for track in guards)
    return is_answered and all(checkpoint.is_owned for checkpoint in usable(run))


def tidy(
    state: State, run: RunState, spares: Sequence[int] | None, budget_bytes: float
) -> list[events.Event]:
    """The skips, or else the releases, that are due. With no `spares`, all are until the run is settled."""
    if skipped := _overtaken(run):
        return [
            events.Event(run_id=run.id, step=one.step, checkpoint_skipped={"checkpoint_id": one.id})
            for one in skipped
        ]
    reasons = {run.id: reasons_to_keep(state, run, _all_spares(run) if spares is None else spares)}

    def reason_of(holder: RunState, checkpoint: Checkpoint) -> Reason | None:
        if holder.id not in reasons:
            reasons[holder.id] = reasons_to_keep(state, holder, _all_spares(holder))
        return reasons[holder.id].get(checkpoint.id)

    def strongest_reason(kept: Checkpoint) -> float:
        return min((reason_of(holder, kept) or inf for holder in holders(state, kept.id)), default=inf)

    def may_go_for_budget(holder: RunState, checkpoint: Checkpoint) -> bool:
        if (reason := reason_of(holder, checkpoint)) is None or reason is Reason.PASSED_OVER:
            return True
        return reason >= Reason.BEST if holder is run else holder.ended and reason > Reason.UNREAD

    def in_budget_order() -> list[tuple[RunState, Checkpoint]]:
        own = {n: run.kept[n] for n, why in reversed(reasons[run.id].items()) if why < Reason.PASSED_OVER}
        first = [(r, kept) for r in state.runs.values() for kept in r.kept.values() if kept.id not in own]
        first.sort(key=lambda pair: -strongest_reason(pair[1]))
        return first + [(run, kept) for kept in own.values()]

    released = {kept.id: _release(run, kept) for kept in run.kept.values() if strongest_reason(kept) == inf}
    used = sum(files.size for checkpoint_id, files in state.files.items() if checkpoint_id not in released)
    for owner, kept in in_budget_order() if used > budget_bytes else ():
        if used <= budget_bytes:
            break
        may_go = all(may_go_for_budget(holder, kept) for holder in holders(state, kept.id))
        if may_go and kept.files.size and kept.id not in released:
            released[kept.id] = _release(owner, kept, for_budget=True)
            used -= kept.files.size
    return list(released.values())


def _all_spares(run: RunState) -> list[int]:
    return [] if is_settled(run) else [checkpoint.id for checkpoint in usable(run)]


def _deciding_sets(run: RunState) -> list[Track]:
    """The sets whose scores can make a checkpoint the last good one, or the best."""
    sets = run.sets
    return [
        track for track in sets if (track.guards or track is sets[0]) and track.phase is not Phase.REMOVED
    ]


def _unscored(state: State, track: Track, candidates: Sequence[Checkpoint]) -> tuple[list[int], list[int]]:
    """The checkpoints with no usable score on a set, newest first: past its last read, and before it."""
    last_sound = next((read for read in reversed(track.reads) if read.is_sound), None)
    ahead: list[int] = []
    passed_over: list[int] = []
    for checkpoint in candidates:
        places = vouching_reads(track, checkpoint)
        if len(places) == 1 and track.reads[places[0]].is_sound:
            continue
        if track.submitted:
            is_ahead = last_sound is None or checkpoint.step >= last_sound.step
            (ahead if is_ahead else passed_over).append(checkpoint.id)
        elif last_sound is None or checkpoint.id > last_sound.checkpoint_id:
            # The engine goes to the newest, and never comes back for one that it did not try.
            was_tried = checkpoint.reads or checkpoint.failure or not state.has_engine
            if was_tried or checkpoint is candidates[0]:
                ahead.append(checkpoint.id)
    return ahead, passed_over


def _last_before(candidates: Sequence[Checkpoint], steps: Sequence[int]) -> list[int]:
    """For each of these steps, the newest checkpoint from before it."""
    return [found for step in steps for found in [c.id for c in candidates if c.step < step][:1]]


def _for_shipping(run: RunState) -> list[int]:
    """The winner, until another of its sweep ships."""
    if not (run.winner and (run.info.sweep or run.winner.nominated) and not run.winner.passed_over):
        return []
    # With submitted scores the winner is the last checkpoint that has some.
    step = next(reversed(run.submitted), None)
    scored = (kept.id for kept in run.kept.values() if kept.step == step and kept.id in run.checkpoints)
    return [run.winner.id, *scored]


def _overtaken(run: RunState) -> list[Checkpoint]:
    """The queued checkpoints behind the newest that can be read, unless their read has begun."""
    waiting = [run.kept[checkpoint_id] for checkpoint_id in run.pending]
    readable = (
        one.id for one in waiting if one.is_available and not (one.is_awaited or one.is_earlier_policy)
    )
    newest = max(readable, default=0)
    return [one for one in waiting if one.id < newest and not one.reads and one is not run.winner]


def _release(run: RunState, checkpoint: Checkpoint, *, for_budget: bool = False) -> events.Event:
    released = events.CheckpointReleased(
        checkpoint_id=checkpoint.id, folder=checkpoint.announced.folder, for_budget=for_budget
    )
    return events.Event(run_id=run.id, step=checkpoint.step, checkpoint_released=released)
