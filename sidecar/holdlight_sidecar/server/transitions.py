"""Changes of state, as the journal's observers see them."""

from dataclasses import dataclass

from holdlight.v1.events_pb2 import Record
from holdlight.verdict import Verdict
from holdlight_sidecar.runs.state import RunState, State


@dataclass(frozen=True)
class Transition:
    run: RunState
    before: Verdict
    after: Verdict


def transition(state: State, record: Record) -> Transition | None:
    """`record` is the last that was folded into `state`."""
    if not record.event.HasField("verdict_issued") or record.event.verdict_issued.interim:
        return None
    run = state.runs[record.event.run_id]
    if len(run.verdicts) > 1 and run.verdicts[-2].state == run.verdicts[-1].state:
        return None
    before, after = [Verdict(), *map(Verdict.from_wire, list(run.verdicts)[-2:])][-2:]
    return Transition(run, before, after) if before.state != after.state else None
