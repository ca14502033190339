"""An entry is a person's prompt, or a winner less its flagged text, added to a sweep's comparison."""

import uuid
from dataclasses import dataclass

from holdlight.v1 import events_pb2 as events
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.sweeps_pb2 import Entry, Selection
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.members import BASELINE
from holdlight_sidecar.sweeps.inventory.gaming import find_flags, without
from holdlight_sidecar.sweeps.logged import LoggedSweep
from holdlight_sidecar.sweeps.model import Candidate
from holdlight_sidecar.sweeps.policies import align
from holdlight_sidecar.sweeps.shipping import contention, option_key, selection_event


@dataclass(frozen=True)
class Entrant:
    """An entrant is a prompt that is about to be entered."""

    name: str
    prompt: str
    entry: Entry


def without_flagged(logged: LoggedSweep, wanted: str, name: str | None, author: str | None) -> Entrant:
    original = logged.candidate(wanted)
    if not (flags := find_flags(original.prompt or "")):
        what = "is weights, not a prompt" if original.prompt is None else "has no flagged text"
        raise InputError(f"{original.name} {what}; `holdlight inventory` lists what is flagged")
    entry = Entry(
        author=original.author if author is None else author,
        ablation_of=original.run_id or BASELINE,
        removed=[flag.span.text for flag in flags],
    )
    return Entrant(name or f"{original.name}-unflagged", without(original.prompt or "", flags), entry)


def check_entrant(logged: LoggedSweep, entrant: Entrant) -> None:
    sweep = logged.sweep.name
    if logged.protocol is None and logged.logged.protocol:
        raise InputError(
            f"{sweep} is judged on submitted scores, which a read by the sidecar cannot be paired with; score"
            f" the prompt as the seeds were, and submit that from a run with sweep={sweep!r}"
        )
    if not logged.sweep.candidates:
        raise InputError(f"{sweep} has no winner yet; enter the prompt once its seeds have been read")
    seeds = [member for member in logged.members.values() if not member.entered]
    if entrant.name == BASELINE or any(entrant.name == member.name for member in seeds):
        raise InputError(f"{sweep} already has a candidate called {entrant.name}; give another --name")


def is_entered(logged: LoggedSweep, entrant: Entrant) -> bool:
    """Whether this text is already entered under this name, so that a command can be repeated."""
    member = logged.members.get(entrant.name)
    failed = any(each.name == entrant.name and each.state == "failed" for each in logged.sweep.missing)
    run = member.run if member else None
    return not failed and run is not None and run.prompt_of(run.winner) == entrant.prompt


def revision(logged: LoggedSweep, entrant: Entrant) -> events.Event:
    """Entering a prompt is a selection, because its author saw frozen scores."""
    # It has no read yet. Drafted from the baseline, it will differ from the winners much as that does.
    options, noise = contention(align(logged.sweep), with_baseline=True)
    key = option_key(Candidate(entrant.name, "entered", {}, prompt=entrant.prompt))
    selection = Selection(
        kind="revision",
        sweep=logged.sweep.name,
        chosen=entrant.name,
        options=dict.fromkeys([*options, key]),
        noise=noise,
    )
    return selection_event(selection, logged.set_key, [key])


def entry_events(logged: LoggedSweep, entrant: Entrant) -> list[events.Event]:
    seed = logged.first_run.info if logged.first_run else wire.RunInfo()
    info = wire.RunInfo(
        name=entrant.name, sweep=logged.sweep.name, model=seed.model, prompt=seed.prompt, entry=entrant.entry
    )
    run_id, checkpoint = uuid.uuid4().hex, events.CheckpointAnnounced(prompt=entrant.prompt, winner=True)
    return [
        events.Event(run_id=run_id, sender=f"run {run_id}", number=1, run_started=info),
        events.Event(run_id=run_id, step=1, checkpoint_announced=checkpoint),
        events.Event(run_id=run_id, run_ended=events.RunEnded()),
    ]
