"""Which checkpoints to skip, and which to let go."""

from collections.abc import Iterator, Sequence

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.runs.state import NO_ENGINE, Checkpoint, RunState, State

# Scores evaluated elsewhere arrive some time after their checkpoint.
AWAITING_SCORES = 4


def tidy(state: State, run: RunState, good_reads: Sequence[int], budget_bytes: float) -> list[events.Event]:
    """`good_reads` are the reads whose checkpoints a later hold may name, most needed first."""
    if state.sidecar.engine == NO_ENGINE or run.submits_scores:
        skipped, waiting = [], run.pending[-AWAITING_SCORES:]
    else:
        skipped = _overtaken(run)
        waiting = [checkpoint_id for checkpoint_id in run.pending if checkpoint_id not in skipped]
    needed = {*waiting, *run.rereads, *_for_shipping(state, run)}
    if run.verdict:
        needed.add(run.verdict.last_good.checkpoint_id)
    good = (run.checkpoint_of(run.track.live[read_id]) for read_id in good_reads)
    spare = [each for each in good if each and each.id not in needed]
    kept = needed | {each.id for each in spare}
    released = [(run, each) for each in run.checkpoints.values() if each.id not in kept]

    used = sum(each.size for other in state.runs.values() for each in other.checkpoints.values())
    used -= sum(each.size for _, each in released)
    for owner, checkpoint in [*_of_ended_runs(state, run), *((run, each) for each in reversed(spare))]:
        if used > budget_bytes and checkpoint.size:
            released.append((owner, checkpoint))
            used -= checkpoint.size
    return [
        *(_event(run, run.checkpoints[each], "checkpoint_skipped") for each in skipped),
        *(_event(owner, each, "checkpoint_released") for owner, each in released),
    ]


def _overtaken(run: RunState) -> list[int]:
    """Those behind the newest checkpoint that can be read, unless their read has begun."""
    waiting = [run.checkpoints[each] for each in run.pending]
    readable = [c.id for c in waiting if not (c.announced.failure or c.announced.awaited or c.looks_back)]
    spared = {run.reading.started.checkpoint_id if run.reading else 0, run.winner.id if run.winner else 0}
    return [each for each in run.pending if each < max(readable, default=0) and each not in spared]


def _for_shipping(state: State, run: RunState) -> set[int]:
    """The winner until another of its sweep ships, and whatever has shipped."""
    wanted = {each.checkpoint_id for each in state.shipments}
    if run.winner and (run.info.sweep or run.winner.nominated) and not run.winner.passed_over:
        wanted.add(run.winner.id)
        # With submitted scores the winner is the last checkpoint that has some.
        step = next(reversed(run.submitted), None)
        wanted.update(each.id for each in run.checkpoints.values() if each.step == step)
    return wanted


def _of_ended_runs(state: State, except_run: RunState) -> Iterator[tuple[RunState, Checkpoint]]:
    for run in state.runs.values():
        if run.ended and not run.pending and run is not except_run:
            wanted = _for_shipping(state, run)
            yield from ((run, each) for each in run.checkpoints.values() if each.id not in wanted)


def _event(run: RunState, checkpoint: Checkpoint, kind: str) -> events.Event:
    event = events.Event(run_id=run.id, step=checkpoint.step)
    getattr(event, kind).checkpoint_id = checkpoint.id
    if kind == "checkpoint_released":
        event.checkpoint_released.folder = checkpoint.announced.folder
    return event
