"""A run whose trainer is cut short is taken for ended, and a new launch may go on from it."""

from collections.abc import Collection

from holdlight.v1 import events_pb2 as events
from holdlight_sidecar.runs.state import RunState, State

# A run that was given up for this reason comes back to life with its trainer's next upload.
SILENT = "its trainer went silent"


def silent_runs(state: State, connected: Collection[str], since_us: int) -> list[events.Event]:
    """The ends of the runs that have no stream open, and have logged nothing since a time."""
    ended = events.RunEnded(failure=SILENT, by="sidecar")
    return [
        events.Event(run_id=run.id, step=run.step, run_ended=ended)
        for run in state.runs.values()
        if not run.ended and run.id not in connected and run.heard_at_us < since_us
    ]


def continuation(state: State, run_id: str, step: int, *, has_trained: bool) -> events.Event | None:
    """The event by which a new launch, whose first upload is at `step`, goes on from an earlier one.

    It does if the latest launch of the same name, seed and model was cut short or held, and this one begins
    after that one's first step. `has_trained` says that the upload is rollouts, which follow a step's policy.
    """
    run = state.runs[run_id]

    def identity(each: RunState) -> tuple[object, ...]:
        return each.info.name, each.seed, each.info.model, each.info.sweep, each.info.group

    alike = (
        each for each in reversed(state.runs.values()) if each is not run and identity(each) == identity(run)
    )
    earlier = next((each for each in alike if each.first_step is not None), None)
    if (
        run.first_step is not None
        or earlier is None
        or earlier.first_step is None
        or step <= earlier.first_step
    ):
        return None
    if earlier.begun_seq > run.begun_seq or (earlier.ended and not (earlier.failure or earlier.hold)):
        return None
    event = events.Event(
        run_id=run_id, step=step if has_trained else step - 1, sender=f"continuing {run_id}", number=1
    )
    event.run_continued.earlier_run_id = earlier.id
    return event
