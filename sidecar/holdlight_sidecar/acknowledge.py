"""Acknowledging a hold, whether a sidecar is running or not."""

from pathlib import Path

from holdlight.v1.operator_pb2 import AcknowledgeRequest, RunStatus
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.recording import as_the_writer, typed, user
from holdlight_sidecar.runs.fold import apply
from holdlight_sidecar.runs.status import acknowledgement, run_status, status
from holdlight_sidecar.source import LiveSource, open_source


def acknowledge(data: Path, address: str | None, run: str, note: str) -> RunStatus:
    """Lift the run's hold and reset its reference. Returns the run as it then stands."""
    request = AcknowledgeRequest(run=typed("the run", run), note=typed("the note", note), by=user())
    with open_source(data, address) as source:
        if isinstance(source, LiveSource):
            return source.acknowledge(request)
    # Imported here, since the statistics take longer to load than a live acknowledgement takes.
    from holdlight_sidecar.runs.evidence import EvidenceCache
    from holdlight_sidecar.runs.judge import Judge

    with as_the_writer(data) as (log, state):
        [acknowledged] = log.append([Entry(acknowledgement(status(state).runs, request))])
        apply(state, acknowledged)
        for answer in log.append(list(map(Entry, Judge(state, EvidenceCache(log)).answer(acknowledged)))):
            apply(state, answer)
    return run_status(state, state.runs[acknowledged.event.run_id])
