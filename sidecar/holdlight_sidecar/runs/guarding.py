"""What may ship is judged from its own reads, on every guarding set."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from holdlight_sidecar.runs.choice import fallen_on, is_vouched_for
from holdlight_sidecar.runs.evidence import Evidence, Look, Rows, basis_of
from holdlight_sidecar.runs.state import Checkpoint, ReadLog, RunState, State
from holdlight_sidecar.runs.track import JudgedRead, Phase, Track
from holdlight_sidecar.runs.winners import first_step, is_the_start, result_read, result_step
from holdlight_sidecar.stats import POOLED


class Guarded(NamedTuple):
    """The guarding sets that speak against a policy, and those that have no usable read of it."""

    held_on: list[str]
    unread_on: list[str]


def check_winner(state: State, rows: Rows, run: RunState) -> Guarded:
    """What the guarding sets say of a run's winner. A hold says nothing against a nominee from before it."""
    winner = run.winner
    step = first_step(run, winner) if winner and winner.nominated else inf
    held, unread = fallen_on(run.tracks.values(), step), []
    if winner and is_the_start(run, winner):
        return Guarded([], [])
    # A seed is not spared a guard that the others of its sweep had to pass.
    seeds = state.sweeps[run.info.sweep].runs if run.info.sweep and not run.entered else []
    theirs = (track.name for seed in seeds for track in seed.tracks.values() if track.guards and track.reads)
    unread += [name for name in dict.fromkeys(theirs) if name not in (*run.tracks, POOLED)]
    for track in run.sets:
        if not track.guards or track.phase is Phase.REMOVED or track.name in held:
            continue
        read = result_read(state, run, track)
        judged = next((one for one in track.reads if read and one.read_id == read.id), None)
        if read is None or run.history_lost or (judged and not _speaks_for(run, track, judged)):
            unread.append(track.name)
        elif (
            winner
            and winner.is_earlier_policy
            and not judged
            and _would_hold(state, rows, run, track, read, step)
        ):
            held.append(track.name)
    return Guarded(held, unread)


def _speaks_for(run: RunState, track: Track, read: JudgedRead) -> bool:
    """Whether a read in evidence is of the winner. Submitted scores may be of another step or save."""
    if not track.submitted:
        return read.is_sound
    policy, step = run.winner, result_step(run)
    while policy and policy.copy_of:
        policy = policy.copy_of
    is_named = policy is not None and policy.nominated and policy.step == step
    return is_vouched_for(track, policy if policy and is_named else Checkpoint.unannounced(step))


def _would_hold(state: State, rows: Rows, run: RunState, track: Track, read: ReadLog, step: float) -> bool:
    """Whether the hold rule would have held a read that it never judged, at its step and before any fall."""
    fell_at = min((first for first, last in track.falls() if last >= step), default=inf)
    before = [one for one in track.reads[1:] if one.step < min(step, fell_at)]
    if not track.reads or read.protocol != track.protocol:
        return False
    past = replace(track, reads=(track.reads[0], *before), spent_looks=0)
    look = Look.of(read.step, read)
    return Evidence(rows, basis_of(state, run, past, run.sets), look).judge(look).state == "hold"
