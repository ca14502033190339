"""A transition is a change in a run's state or in the advice to stop, as the journal's observers see it."""

from dataclasses import dataclass

from holdlight.v1.events_pb2 import Record
from holdlight.verdict import Verdict
from holdlight_sidecar.runs.state import RunState, State
from holdlight_sidecar.runs.status import NO_VERDICT


@dataclass(frozen=True)
class Transition:
    """A run's verdict before a change, and after it."""

    run: RunState
    before: Verdict
    after: Verdict


def transition(state: State, record: Record) -> Transition | None:
    """`record` is the last that was folded into `state`."""
    if not record.event.HasField("verdict_issued") or record.event.verdict_issued.interim:
        return None
    run = state.runs[record.event.run_id]
    before, after = [NO_VERDICT, *run.verdicts][-2:]
    if (before.state, before.stop) == (after.state, after.stop):
        return None
    return Transition(run, Verdict.from_wire(before), Verdict.from_wire(after))
