"""The events of a sweep as a whole, and the selections that wear a frozen set."""

from math import sqrt

from holdlight.v1 import events_pb2 as events
from holdlight.v1.sweeps_pb2 import Selection, Shipment
from holdlight_sidecar.runs.members import members, note_duplicates
from holdlight_sidecar.runs.state import Checkpoint, Launches, RunState, State, SweepState
from holdlight_sidecar.runs.winners import first_step, standing

KINDS = frozenset(
    {
        "sweep_started",
        "seed_launched",
        "seed_exited",
        "requests_timed",
        "candidate_rated",
        "candidate_shipped",
    }
)
# A 95% interval for the difference of two reads spans this many of one read's standard errors.
_ERRORS_IN_AN_INTERVAL = 2 * 1.96 * sqrt(2)


def sweep_named(state: State, name: str, record: events.Record) -> SweepState:
    return state.sweeps.setdefault(name, SweepState(name, record.logged_at_us))


def apply(state: State, record: events.Record, kind: str) -> None:
    event = record.event
    if kind == "candidate_shipped":
        _ship(state, event.candidate_shipped)
        return
    sweep = sweep_named(state, getattr(event, kind).sweep, record)
    match kind:
        case "sweep_started":
            sweep.command_digest, sweep.entered_last = event.sweep_started.command_digest, False
            for seed in event.sweep_started.seeds:
                sweep.launches.setdefault(seed, Launches())
        case "seed_launched":
            launches = sweep.launches.setdefault(event.seed_launched.seed, Launches())
            launches.count, launches.seq, launches.exit = launches.count + 1, record.seq, None
            if sweep.duplicates:
                note_duplicates(sweep, record.seq)
        case "seed_exited":
            exited = event.seed_exited
            launches = sweep.launches.setdefault(exited.seed, Launches())
            if launches.exit is None:
                launches.count, launches.exit = max(launches.count, 1), exited
                sweep.exits.append(exited)
                sweep.latest_us = record.logged_at_us
        case "requests_timed":
            timed = event.requests_timed
            key = timed.protocol, timed.checkpoint_id
            sweep.timings[key] = timed.seconds or sweep.timings.get(key, ())
        case "candidate_rated":
            sweep.ratings.append(event.candidate_rated)


def _ship(state: State, shipment: Shipment) -> None:
    state.shipments.append(shipment)
    if sweep := state.sweeps.get(shipment.sweep):
        unfinished = (m for m in members(sweep) if standing(state, sweep, m).state in ("running", "reading"))
        spared = {member.run.id for member in unfinished if member.run}
        runs = [run for run in sweep.runs if run.id not in spared]
    else:
        runs = [run for run in [state.runs.get(shipment.run_id)] if run]
    for run in runs:
        if run.winner:
            run.winner.passed_over = True


def note_going_back(state: State, run: RunState, nominee: Checkpoint, seq: int) -> None:
    """To nominate the last good checkpoint during a hold is to roll back to it."""
    if nominee.is_earlier_policy and nominee.during_hold:
        selection = rollback(state, run, first_step(run, nominee))
        if selection and all(each.options != selection.options for each in state.selections.values()):
            state.selections[seq] = selection
            state.unlogged_rollbacks.append(selection)


def note_logged(state: State, logged: Selection) -> bool:
    """Returns whether a selection in the log is a rollback that the fold has already counted."""
    counted = next((each for each in state.unlogged_rollbacks if each.options == logged.options), None)
    if counted is not None:
        state.unlogged_rollbacks.remove(counted)
    return counted is not None


def rollback(state: State, run: RunState, step: int) -> Selection | None:
    """A resume from the last good checkpoint, unless that is simply where a healthy run had got to."""
    verdict = run.own_verdict
    if not (verdict.HasField("last_good") and verdict.last_good.step == step):
        return None
    if step >= verdict.step and not run.hold:
        return None
    track = next((each for each in run.sets if each.name == verdict.set), run.target)
    reads = (read.verdict for read in reversed(track.reads))
    spread = next((each for each in reads if each.HasField("versus_reference")), verdict).versus_reference
    key = state.set_key(track)
    return Selection(
        kind="rollback",
        sweep=run.info.sweep,
        chosen=f"{run.label}@{step}",
        options=[f"{run.id}@{step}", f"{run.id} attempt {run.current.number}"],
        noise=(spread.high - spread.low) / _ERRORS_IN_AN_INTERVAL,
        frozen_set=key if isinstance(key, str) else "",
        read_id=key if isinstance(key, int) else 0,
    )
