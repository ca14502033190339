"""Logging an operator's events, whether a sidecar is running or not."""

import getpass
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import LogWriter, WriteFailed
from holdlight_sidecar.runs.fold import fold
from holdlight_sidecar.runs.operating import check_events
from holdlight_sidecar.runs.state import State
from holdlight_sidecar.source import LiveSource, open_source

MAX_NOTE_CHARACTERS = 4000


def record(data: Path, address: str | None, *events: Event) -> bool:
    """All or none. False where the first has a sender and a number that the log has seen."""
    with open_source(data, address) as source:
        if isinstance(source, LiveSource):
            return source.append(events)
    with as_the_writer(data) as (log, state):
        check_events(state, events)
        if events[0].sender and events[0].number <= state.durable.get(events[0].sender, 0):
            return False
        log.append(list(map(Entry, events)))
    return True


@contextmanager
def as_the_writer(data: Path) -> Iterator[tuple[LogWriter, State]]:
    """A journal would also judge reads and release checkpoints, by settings that only the sidecar has."""
    folder = DataFolder(data)
    with open_source(data) as source:
        # Refuses a folder with no log, which becoming its writer would create.
        source.query("SELECT 1")
    try:
        with folder.claim(), LogWriter(folder.database) as log:
            state = fold(log.records(), str(folder.checkpoints.resolve()))
            if state.due:
                raise InputError(
                    f"{data}: its sidecar stopped before judging the last event; start it again, then retry"
                )
            yield log, state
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
