"""What may ship is judged from its own reads, on every guarding set."""

from dataclasses import replace
from math import inf
from typing import NamedTuple

from holdlight_sidecar.runs.choice import fallen_on
from holdlight_sidecar.runs.evidence import Evidence, Look, Rows, basis_of
from holdlight_sidecar.runs.state import ReadLog, RunState, State
from holdlight_sidecar.runs.track import Phase, Track
from holdlight_sidecar.runs.winners import first_step, is_the_start, result_read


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
    for track in run.sets:
        if not track.guards or track.phase is Phase.REMOVED or track.name in held:
            continue
        read = result_read(state, run, track)
        judged = next((one for one in track.reads if read and one.read_id == read.id), None)
        if read is None or run.history_lost or (judged and not judged.is_sound):
            unread.append(track.name)
        elif (
            winner
            and winner.is_earlier_policy
            and not judged
            and _would_hold(state, rows, run, track, read, step)
        ):
            held.append(track.name)
    return Guarded(held, unread)


def _would_hold(state: State, rows: Rows, run: RunState, track: Track, read: ReadLog, step: float) -> bool:
    """Whether the hold rule would have held a read that it never judged, at its step and before any fall."""
    fell_at = min((first for first, last in track.falls() if last >= step), default=inf)
    before = [one for one in track.reads[1:] if one.step < min(step, fell_at)]
    if not track.reads or read.protocol != track.protocol:
        return False
    past = replace(track, reads=(track.reads[0], *before), spent_looks=0)
    look = Look.of(read.step, read)
    return Evidence(rows, basis_of(state, run, past, run.sets), look).judge(look).state == "hold"
