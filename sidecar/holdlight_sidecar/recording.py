"""Logging an operator's events, whether a sidecar is running or not."""

import getpass
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from holdlight.v1.events_pb2 import Event
from holdlight.v1.operator_pb2 import AcknowledgeRequest, RunStatus
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.writer import LogWriter, WriteFailed
from holdlight_sidecar.runs.status import acknowledgement, run_status
from holdlight_sidecar.source import LiveSource, open_source

if TYPE_CHECKING:
    from holdlight_sidecar.journal import Journal

MAX_NOTE_CHARACTERS = 4000


def record(data: Path, address: str | None, *events: Event) -> bool:
    """All or none. False where the first has a sender and a number that the log has seen."""
    with open_source(data, address) as source:
        if isinstance(source, LiveSource):
            return source.append(events)
    with as_the_writer(data) as journal:
        return bool(journal.operate(events))


def acknowledge(data: Path, address: str | None, run: str, note: str) -> RunStatus:
    """Lift the run's hold and reset its reference. Returns the run as it then stands."""
    request = AcknowledgeRequest(run=typed("the run", run), note=typed("the note", note), by=user())
    with open_source(data, address) as source:
        if isinstance(source, LiveSource):
            return source.acknowledge(request)
    with as_the_writer(data) as journal:
        return acknowledge_in(journal, request)


def acknowledge_in(journal: "Journal", request: AcknowledgeRequest) -> RunStatus:
    event = journal.snapshot(lambda state: acknowledgement(state, request))
    journal.append(event)
    return journal.snapshot(lambda state: run_status(state, state.runs[event.run_id]))


@contextmanager
def as_the_writer(data: Path) -> Iterator["Journal"]:
    """The journal of a log that no sidecar is writing. It releases no checkpoint of its own accord."""
    # Imported here, since the statistics take longer to load than a call to a live sidecar takes.
    from holdlight_sidecar.journal import Journal

    folder = DataFolder(data)
    with open_source(data) as source:
        # Refuses a folder with no log, which becoming its writer would create.
        source.query("SELECT 1")
    try:
        with (
            folder.claim(),
            LogWriter(folder.database) as log,
            closing(Journal(log, str(folder.checkpoints.resolve()), None)) as journal,
        ):
            yield journal
    except WriteFailed as error:
        raise InputError(f"{data}: cannot write to the log ({error}); free some disk and retry") from None


def typed(what: str, text: str, limit: int = MAX_NOTE_CHARACTERS) -> str:
    """A person's text from the command line, fit for the log."""
    if len(text) > limit:
        raise InputError(f"{what} has {len(text):,} characters; keep it to {limit:,}")
    try:
        text.encode()
    except UnicodeError:
        raise InputError(f"{what} is not UTF-8; check the terminal's encoding") from None
    return text


def user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
