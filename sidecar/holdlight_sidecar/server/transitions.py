"""A transition is a change in a run's state or in the advice to stop, as the journal's observers see it."""

from dataclasses import dataclass

from holdlight.v1.events_pb2 import Record
from holdlight.verdict import Verdict
from holdlight_sidecar.runs.state import RunState, State, Told
from holdlight_sidecar.runs.track import NO_VERDICT


@dataclass(frozen=True)
class Transition:
    """A run's verdict before a change, and after it."""

    run: RunState
    before: Verdict
    after: Verdict


def transition(state: State, record: Record) -> Transition | None:
    """`record` is the last that was folded into `state`."""
    run = state.runs.get(record.event.run_id)
    if not (run and run.verdicts and run.verdicts[-1].seq == record.seq):
        return None
    before, after = run.verdicts[-2] if len(run.verdicts) > 1 else Told(0, NO_VERDICT, ()), run.verdicts[-1]
    if (before.own.state, before.own.stop) == (after.own.state, after.own.stop):
        return None
    return Transition(run, Verdict.from_wire(before.whole), Verdict.from_wire(after.whole))
