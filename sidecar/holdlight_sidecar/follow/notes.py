"""The follower's notes on disk. Each is written before its upload is sent.

So a restart that asks the sidecar which uploads it has knows exactly where to go on.
"""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Self

from pydantic import TypeAdapter, ValidationError

from holdlight.channel import state_folder
from holdlight.outbox import Place
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.follow.progress import Entry, Progress, Took


@dataclass(frozen=True)
class Note:
    """Something that the follower did, and the place of its upload if it made one."""

    entry: Entry
    place: Place | None


_NOTE = TypeAdapter(Note)


class Notes:
    """The file of notes for one `identity`, which is open in one process at a time."""

    def __init__(self, identity: Sequence[object], *, new: bool, has_checkpoints: bool) -> None:
        name = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:24]
        self.folder = state_folder() / "follow" / name
        self.progress = Progress()
        try:
            state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(parents=True, exist_ok=True)
            self._file = (self.folder / "notes.jsonl").open("a+b")
        except OSError as error:
            raise InputError(
                f"{self.folder}: {error.strerror}; set XDG_STATE_HOME to a folder of yours"
            ) from None
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self._file.close()
            raise InputError(
                "another `holdlight follow` has this folder and run; stop that one first"
            ) from None
        self._file.seek(0)
        first = self._file.readline()
        # A trainer cannot have resumed from nothing, so the folder has been emptied for another run.
        emptied = not has_checkpoints and any(
            isinstance(note.entry, Took) and note.entry.item.kind == "checkpoint" for note, _ in self._read()
        )
        if new or emptied or not first.endswith(b"\n"):
            self._file.truncate(0)
            self._write(first := uuid.uuid4().hex.encode() + b"\n")
        self.run_id = first.decode().strip()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    def recall(self, durable_through: Callable[[str], int]) -> Note | None:
        """Keep the notes up to the first whose upload the sidecar lacks, and return that one."""
        stored, kept, lacking = cache(durable_through), len(self.run_id) + 1, None
        for note, size in self._read():
            if note.place and stored(note.place.sender) <= note.place.after:
                lacking = note
                break
            self.progress.apply(note.entry)
            kept += size
        self._file.truncate(kept)
        return lacking

    def add(self, entry: Entry, place: Place | None = None) -> None:
        self._write(_NOTE.dump_json(Note(entry, place)) + b"\n")
        self.progress.apply(entry)

    def _read(self) -> Iterator[tuple[Note, int]]:
        """Each with its size, up to one that a crash has torn."""
        self._file.seek(0)
        with suppress(ValidationError):
            for line in self._file.readlines()[1:]:
                if line.endswith(b"\n"):
                    yield _NOTE.validate_json(line), len(line)

    def _write(self, line: bytes) -> None:
        try:
            self._file.write(line)
            self._file.flush()
            os.fsync(self._file.fileno())
        except OSError as error:
            raise InputError(
                f"{self.folder}: {error.strerror}; run this again once it can be written"
            ) from None
