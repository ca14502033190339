"""Events of earlier releases are brought to their present form here, so that no other code knows of them."""

import re

from holdlight.v1.events_pb2 import Record
from holdlight.v1.trainer_pb2 import STATE_HOLD
from holdlight_sidecar.runs.state import DEFAULT_SET, NO_ENGINE
from holdlight_sidecar.runs.track import SUBMITTED, UNNAMED_FROZEN, UNNAMED_SCORES

_SILENT = "its trainer went silent"
_DIAGNOSIS = re.compile(r": (reward hacking|collapse|forgetting)\.")
_PROBLEM = re.compile(r"The read failed: (.+?)\.( The hold from step|$)", re.DOTALL)


def upgrade(record: Record) -> None:
    """Fill in what a record's release left unsaid. It changes the record in memory, and never the log."""
    event = record.event
    match event.WhichOneof("kind"):
        # Format 1 has one set to a run, and never names it.
        case "sidecar_started" if (
            event.sidecar_started.engine != NO_ENGINE and not event.sidecar_started.sets
        ):
            only = event.sidecar_started.sets.add()
            only.CopyFrom(DEFAULT_SET)
            only.name, only.source = UNNAMED_FROZEN, "frozen"
        case "read_finished" if not event.read_finished.set:
            event.read_finished.set = UNNAMED_FROZEN
        case "verdict_issued":
            issued = event.verdict_issued
            if not issued.verdict.set:
                issued.verdict.set = (
                    UNNAMED_SCORES if issued.protocol.startswith(SUBMITTED) else UNNAMED_FROZEN
                )
            for said in (issued.verdict, issued.run_verdict):
                if said.state == STATE_HOLD and (named := _DIAGNOSIS.search(said.summary)):
                    said.diagnosis = said.diagnosis or named[1]
            if not issued.read_id and (failed := _PROBLEM.match(issued.verdict.summary)):
                issued.verdict.problem = issued.verdict.problem or failed[1]
        case "scores_submitted" if not event.scores_submitted.set:
            event.scores_submitted.set = UNNAMED_SCORES
            event.scores_submitted.turns_engine_off = not event.attempt
        case "run_ended" if (event.run_ended.by, event.run_ended.failure) == ("sidecar", _SILENT):
            event.run_ended.silent = True
