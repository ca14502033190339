"""Admission settles which launch and attempt an upload belongs to, before the upload is logged.

The answer is stored in the upload's event, so nothing later depends on the order in which uploads arrived.
"""

from collections.abc import Collection
from dataclasses import dataclass

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.runs.groups import settings_of
from holdlight_sidecar.runs.state import Attempt, Life, RunState, State
from holdlight_sidecar.runs.track import UNNAMED_SCORES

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
    """The runs that have a stream open."""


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
        started.superseded = name.connected_at_us < current.connected_at_us
    return started


def _of_a_helper(run: RunState, event: events.Event, made_in: Attempt | None) -> Attempt:
    """The attempt of an upload from a process that is not told of rollbacks, such as an evaluator.

    `made_in` is where the helper was handed the run, if that is known. Scores are of the attempt that made
    the policy of their step. Where two did, they are the current one's, unless the helper is of another job.
    """
    current = run.current
    is_of_this_job = made_in is None or made_in.name.id == current.name.id
    of_its_job = [
        attempt for attempt in run.own_attempts if not made_in or attempt.name.id == made_in.name.id
    ]
    latest = current if is_of_this_job else of_its_job[-1]
    if not event.HasField("scores_submitted") or event.step <= current.name.step:
        return latest
    scored = event.scores_submitted.set or UNNAMED_SCORES, event.step

    def has_policy(attempt: Attempt) -> bool:
        return event.step in attempt.saved if run.has_announced else attempt.reach >= event.step

    if is_of_this_job and has_policy(current):
        return current
    unscored = (attempt for attempt in of_its_job if has_policy(attempt) and scored not in attempt.scored)
    return next(unscored, current if has_policy(current) else latest)


def may_yet_go_on(state: State, run: RunState) -> bool:
    """Whether a launch has an earlier one of its name, and has yet to show where it begins."""
    is_fresh = run.first_step is None and len(run.attempts) == 1
    return is_fresh and state.launches[run.info.name] > 1 and not run.info.stands_alone


def _earlier_launch(
    state: State, event: events.Event, connected: Collection[str]
) -> tuple[RunState, int] | None:
    """The launch that a new one goes on from with this first upload, and the step.

    That launch must have declared the same, and must be dead: cut short, held at its end, or disconnected.
    """
    run = state.runs[event.run_id]
    if not may_yet_go_on(state, run):
        return None
    declared = _declared(run, run.info)
    for earlier in reversed(state.runs.values()):
        is_alike = earlier.info.name == run.info.name and _declared(earlier, earlier.current.info) == declared
        if is_alike and earlier.first_step is not None and earlier.current.begun_seq < run.current.begun_seq:
            step = _restored_step(earlier, event)
            is_dead = earlier.life is Life.CUT_SHORT or earlier.id not in connected
            if earlier.life is Life.FINISHED:
                is_dead = earlier.hold is not None
            return (earlier, step) if is_dead and step is not None else None
    return None


def _declared(run: RunState, latest: wire.RunInfo) -> tuple[object, ...]:
    """All that a launch says of itself, less the settings that name its time, its place or its folders."""
    info = wire.RunInfo()
    info.CopyFrom(run.info)
    info.ClearField("config")
    return info, settings_of(wire.RunInfo(seed=run.seed, config=latest.config or run.info.config))


def _restored_step(earlier: RunState, event: events.Event) -> int | None:
    """The step of the earlier launch's policy at which a first upload plainly begins, if there is one."""
    saved = (checkpoint.step for checkpoint in earlier.checkpoints.values())
    scored = (read.step for track in earlier.sets if track.submitted for read in track.reads)
    steps = sorted(set(saved if earlier.has_announced else scored))
    if event.HasField("rollouts_logged"):
        # Some loops number a step's rollouts after the policy that wrote them, and some after the next one.
        restored = next((step for step in (event.step - 1, event.step) if step in steps), 0)
        return restored if restored > 0 and event.step > (earlier.first_step or 0) else None
    if steps and (event.HasField("checkpoint_announced") or event.HasField("scores_submitted")):
        # With no rollouts to go by, it must be the save or score that comes next after one of those.
        upcoming = 2 * steps[-1] - (steps[-2] if len(steps) > 1 else 0)
        return dict(zip([*steps[1:], upcoming], steps, strict=True)).get(event.step) if event.step else None
    return None


def silent_runs(state: State, connected: Collection[str], since_us: int) -> list[events.Event]:
    """The ends of the runs that have no stream open, and have logged nothing since a time."""
    ended = events.RunEnded(failure="its trainer went silent", by="sidecar", silent=True)
    return [
        events.Event(run_id=run.id, step=run.step, run_ended=ended)
        for run in state.runs.values()
        if not run.ended and run.id not in connected and run.heard_at_us < since_us
    ]
