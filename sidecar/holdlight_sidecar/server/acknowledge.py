"""Acknowledging a hold, whether a sidecar is running or not."""

import getpass
import os
from pathlib import Path

from holdlight.v1.operator_pb2 import AcknowledgeRequest, RunStatus
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import LogWriter, WriteFailed
from holdlight_sidecar.runs.fold import apply, fold
from holdlight_sidecar.runs.status import acknowledgement, run_status, status
from holdlight_sidecar.source import LiveSource, open_source

MAX_NOTE_CHARACTERS = 4000


def acknowledge(data: Path, address: str | None, run: str, note: str) -> RunStatus:
    """Lift the run's hold and reset its reference. Returns the run as it then stands."""
    if len(note) > MAX_NOTE_CHARACTERS:
        raise InputError(f"the note has {len(note):,} characters; keep it to {MAX_NOTE_CHARACTERS:,}")
    try:
        request = AcknowledgeRequest(run=run, note=note, by=_user())
    except UnicodeError:
        raise InputError("the run or the note is not UTF-8; check the terminal's encoding") from None
    with open_source(data, address) as source:
        if isinstance(source, LiveSource):
            return source.acknowledge(request)
        # Refuses a folder with no log, which becoming its writer would create.
        source.query("SELECT 1")
    try:
        return _as_the_writer(DataFolder(data), request)
    except WriteFailed as error:
        raise InputError(f"{data}: cannot write to the log ({error}); free some disk and retry") from None


def _as_the_writer(folder: DataFolder, request: AcknowledgeRequest) -> RunStatus:
    """A journal would also judge reads and release checkpoints, by settings that only the sidecar has."""
    # Imported here, since the statistics take longer to load than a live acknowledgement takes.
    from holdlight_sidecar.runs.evidence import Rule
    from holdlight_sidecar.runs.judge import Judge

    with folder.claim(), LogWriter(folder.database) as log:
        state = fold(log.records())
        if state.due:
            raise InputError(
                f"{folder.path}: its sidecar stopped before judging the last event;"
                " start it again, then acknowledge"
            )
        [acknowledged] = log.append([Entry(acknowledgement(status(state).runs, request))])
        apply(state, acknowledged)
        # The answer to an acknowledgement uses neither the rule nor the checkpoints.
        judge = Judge(state, log, Rule(tolerance=0, budget=0), checkpoints="", keep_bytes=0)
        [answer] = log.append([Entry(judge.answer(acknowledged))])
        apply(state, answer)
    return run_status(state.runs[answer.event.run_id])


def _user() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return f"uid {os.getuid()}"
