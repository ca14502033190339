"""What an operator may add to the log. Nothing that passes here can break the fold or forge a read."""

import math
from collections.abc import Sequence

from holdlight.run import MAX_NAME_CHARACTERS
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.checkpoints import needs
from holdlight_sidecar.runs.state import Life, RunState, State

MAX_SEEDS = 1000
MAX_EVENT_BYTES = 2**20
_OF_A_SWEEP = (
    "sweep_started",
    "seed_launched",
    "seed_exited",
    "selection_made",
    "candidate_rated",
    "candidate_shipped",
)
_OF_A_RUN = ("run_ended", "run_hidden", "checkpoint_released")
_ENTRY = ["run_started", "checkpoint_announced", "run_ended"]


def check_events(state: State, events: Sequence[Event]) -> None:
    """An entry is a whole new run of one prompt. An existing run can only be ended, hidden or freed."""
    if not events:
        raise InputError("give at least one event")
    if any(event.attempt for event in events):
        raise InputError("an operator's event belongs to no attempt")
    if any(event.ByteSize() > MAX_EVENT_BYTES for event in events):
        raise InputError(f"an event is over {MAX_EVENT_BYTES >> 20} MiB; shorten its text")
    of_a_run = [event for event in events if event.run_id]
    if all(event.run_id in state.runs and event.WhichOneof("kind") in _OF_A_RUN for event in of_a_run):
        for event in of_a_run:
            _check_of_a_run(state, state.runs[event.run_id], event)
    else:
        _check_entry(state, of_a_run)
    for event in events:
        if not event.run_id:
            _check_of_a_sweep(event)


def _check_of_a_run(state: State, run: RunState, event: Event) -> None:
    if event.HasField("run_ended") and run.life is Life.FINISHED:
        raise InputError(f"{run.label} has already finished")
    if event.HasField("checkpoint_released"):
        released = event.checkpoint_released
        kept = run.kept.get(released.checkpoint_id)
        if kept is None or kept.is_awaited or kept.announced.folder != released.folder:
            raise InputError(f"{run.label} no longer keeps that checkpoint; nothing was freed, so try again")
        # A live run may have come to need it since the operator looked.
        if (need := needs(state, run).get(kept.id)) and need != released.despite:
            raise InputError(f"step {kept.step} of {run.label} is {need}; nothing was freed")


def _check_entry(state: State, events: Sequence[Event]) -> None:
    if [event.WhichOneof("kind") for event in events] != _ENTRY or len({e.run_id for e in events}) > 1:
        raise InputError("an operator can log no event of a run, other than to end, hide, free or enter it")
    info, checkpoint = events[0].run_started, events[1].checkpoint_announced
    if events[0].run_id in state.runs or not (info.HasField("entry") and info.sweep):
        raise InputError("an entry is a new run, in a sweep")
    if not checkpoint.HasField("prompt") or checkpoint.folder or checkpoint.files or checkpoint.awaited:
        raise InputError("an entry's checkpoint is a prompt")
    _check_name("an entry", info.name)


def _check_of_a_sweep(event: Event) -> None:
    if (kind := event.WhichOneof("kind")) not in _OF_A_SWEEP:
        raise InputError(f"an operator cannot log an event of the kind {kind}")
    # A run of its own can ship a checkpoint too.
    if kind not in ("selection_made", "candidate_shipped"):
        _check_name("a sweep", getattr(event, kind).sweep)
    if len(event.sweep_started.seeds) > MAX_SEEDS:
        raise InputError(f"a sweep has at most {MAX_SEEDS:,} seeds")
    amounts = (event.seed_exited.seconds, event.seed_exited.cost, event.selection_made.noise)
    if not all(0 <= amount < math.inf for amount in amounts):
        raise InputError("seconds, cost and noise must be finite numbers from 0 up")


def _check_name(what: str, name: str) -> None:
    if not 0 < len(name) <= MAX_NAME_CHARACTERS:
        raise InputError(f"give {what} a name of 1 to {MAX_NAME_CHARACTERS} characters")
