"""Admission settles which launch and attempt an upload belongs to, before the upload is logged.

The answer is stored in the upload's event, so nothing later depends on the order in which uploads arrived.
"""

from collections.abc import Collection
from dataclasses import dataclass
from itertools import pairwise

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.groups import seeds_in, settings_of
from holdlight_sidecar.runs.state import Attempt, Life, RunState, State
from holdlight_sidecar.runs.track import UNNAMED_SCORES, Track

# The kinds of event that a trainer makes within an attempt.
UPLOADS = frozenset(
    {
        "rollouts_logged",
        "round_logged",
        "checkpoint_announced",
        "scores_submitted",
        "run_ended",
        "attempt_started",
    }
)


@dataclass(frozen=True)
class Origin:
    """What a stream knows of one of its uploads."""

    attempt: wire.Attempt | None = None
    """The attempt that the upload names, with its time on the sidecar's clock."""
    info: wire.RunInfo | None = None
    """What the stream's hello declared."""
    connected: Collection[str] = ()
    """The runs whose live processes have a stream open."""
    connected_jobs: Collection[str] = ()
    """The ids of those processes' attempts."""


def opening(state: State, event: events.Event, origin: Origin) -> events.Event | None:
    """The event to log before this upload: the start of its attempt, or of a launch that goes on."""
    run = state.runs[event.run_id]
    if event.HasField("attempt_started"):
        return None
    if origin.attempt and not _named(run, origin.attempt):
        started = _started(run, origin)
        return events.Event(run_id=run.id, step=origin.attempt.step, attempt_started=started)
    if found := _earlier_launch(state, event, origin.connected):
        continued = events.RunContinued(earlier_run_id=found[0].id)
        return events.Event(run_id=run.id, step=found[1], run_continued=continued)
    return None


def admit(state: State, event: events.Event, origin: Origin) -> None:
    """Write into an upload's event the attempt that it belongs to. Its `opening` must have been logged."""
    run = state.runs[event.run_id]
    named = _named(run, origin.attempt) if origin.attempt else None
    if event.HasField("attempt_started"):
        if named:
            event.attempt = named.number
            event.attempt_joined.SetInParent()
        else:
            event.attempt_started.CopyFrom(_started(run, origin))
        return
    if named and origin.attempt and not origin.attempt.or_later:
        event.attempt = named.number
    elif not named and 0 < event.scores_submitted.attempt <= len(run.own_attempts):
        event.attempt = event.scores_submitted.attempt
    elif not named and event.sender and event.sender in run.bound_senders:
        event.attempt = run.bound_senders[event.sender]
    else:
        event.attempt = _of_a_helper(run, event, named).number
    if event.HasField("rollouts_logged"):
        event.rollouts_logged.attempt = event.attempt


def _named(run: RunState, name: wire.Attempt) -> Attempt | None:
    attempts = reversed(run.own_attempts)
    return next((a for a in attempts if (a.name.id, a.name.rollbacks) == (name.id, name.rollbacks)), None)


def _started(run: RunState, origin: Origin) -> events.AttemptStarted:
    """The latest resume is the current attempt, whichever arrives last. One with no name is taken as new."""
    started, current = events.AttemptStarted(run=origin.info), run.current.name
    if (name := origin.attempt) is None:
        started.attempt.connected_at_us = current.connected_at_us
        return started
    started.attempt.CopyFrom(name)
    started.attempt.or_later = False
    if known := next((attempt for attempt in run.own_attempts if attempt.name.id == name.id), None):
        started.attempt.connected_at_us = known.name.connected_at_us
        started.superseded = name.id != current.id or name.rollbacks < current.rollbacks
    else:
        # Clocks can be wrong, but a trainer that is at work outlives one that has gone.
        outlives = name.id in origin.connected_jobs and current.id not in origin.connected_jobs
        if outlives and run.life is not Life.FINISHED:
            started.attempt.connected_at_us = max(name.connected_at_us, current.connected_at_us)
        started.superseded = started.attempt.connected_at_us < current.connected_at_us
    return started


def _of_a_helper(run: RunState, event: events.Event, made_in: Attempt | None) -> Attempt:
    """The attempt of an upload from a process that is not told of rollbacks, such as an evaluator.

    `made_in` is where the helper was handed the run, if that is known, and it serves that job alone. Scores
    are of the attempt that saved the policy of their step, or else of one that trained so far.
    """
    job = [attempt for attempt in run.own_attempts if not made_in or attempt.name.id == made_in.name.id]
    latest = run.current if run.current in job else job[-1]
    if not event.HasField("scores_submitted") or event.step <= latest.name.step or event.step in latest.saved:
        return latest
    scored = event.scores_submitted.set or UNNAMED_SCORES, event.step
    saved = [attempt for attempt in job if event.step in attempt.saved]
    has_got_there = latest.reach >= event.step
    makers = saved or [attempt for attempt in job if attempt.reach >= event.step and not has_got_there]
    unscored = [attempt for attempt in makers if scored not in attempt.scored]
    # With no checkpoints or rollouts, a job's scores are the only sign of how far it has got.
    is_again = has_got_there or not (run.has_announced or run.rollouts)
    return unscored[0] if unscored else latest if is_again or not makers else makers[-1]


def _earlier_launch(
    state: State, event: events.Event, connected: Collection[str]
) -> tuple[RunState, int] | None:
    """The launch that a new one goes on from with this first upload, and the step.

    That launch must have declared the same, and must be dead: cut short, held at its end, or disconnected.
    """
    run = state.runs[event.run_id]
    is_fresh = run.first_step is None and len(run.attempts) == 1
    if not is_fresh or state.launches[run.info.name] == 1 or run.info.stands_alone:
        return None
    declared = _declared(run, run.info)
    for earlier in reversed(state.runs.values()):
        is_alike = earlier.info.name == run.info.name and _declared(earlier, earlier.current.info) == declared
        if is_alike and earlier.first_step is not None and earlier.current.begun_seq < run.current.begun_seq:
            step = _restored_step(earlier, event)
            is_dead = earlier.life is Life.CUT_SHORT or earlier.id not in connected
            if earlier.life is Life.FINISHED:
                is_dead = earlier.hold is not None
            return (earlier, step) if is_dead and step else None
    return None


def _declared(run: RunState, latest: wire.RunInfo) -> tuple[object, ...]:
    """All that a launch says of itself, less the settings that name its time, its place or its folders."""
    info, config = wire.RunInfo(), latest.config or run.info.config
    info.CopyFrom(run.info)
    info.ClearField("config")
    return info, seeds_in(config), settings_of(wire.RunInfo(seed=run.seed, config=config))


def _restored_step(earlier: RunState, event: events.Event) -> int:
    """The step of the earlier launch's policy at which a first upload plainly begins, or else zero."""
    step, saves = event.step, {checkpoint.step: checkpoint.id for checkpoint in earlier.checkpoints.values()}
    scored = (read.step for track in earlier.sets if track.submitted for read in track.reads)
    policies = set(saves if earlier.has_announced else scored)
    if event.HasField("rollouts_logged"):
        # Some loops number a step's rollouts after the policy that wrote them, and some after the next one.
        is_past_the_start = step > min(earlier.rewards, default=earlier.first_step or 0)
        return next((one for one in (step - 1, step) if one in policies and is_past_the_start), 0)
    series = set(saves) if event.HasField("checkpoint_announced") else set()
    if event.HasField("scores_submitted"):
        track = earlier.tracks.get(event.scores_submitted.set or UNNAMED_SCORES, Track(""))
        series = {read.step for read in track.reads}
        # A loop that trains or saves before it scores has done neither, so it is scoring what it restored.
        scores_come_last = earlier.rollouts or all(saves.get(r.step, 0) < r.read_id for r in track.reads)
        if step in saves and scores_come_last and step > (earlier.first_step or 0):
            return step
    # With no rollouts to go by, it must be the save or score that comes next after one of those policies.
    restored = max((one for one in policies if one < step), default=0)
    longest_gap = max((after - before for before, after in pairwise([0, *sorted(series)])), default=0)
    next_one = min((one for one in series if one > restored), default=step)
    return restored if step == next_one and step - restored <= longest_gap else 0


def silent_runs(state: State, connected: Collection[str], since_us: int) -> list[events.Event]:
    """The ends of the runs that have no stream open, and have logged nothing since a time."""
    ended = events.RunEnded(failure="its trainer went silent", by="sidecar", silent=True)
    return [
        events.Event(run_id=run.id, step=run.step, run_ended=ended)
        for run in state.runs.values()
        if not run.ended and run.id not in connected and run.heard_at_us < since_us
    ]
