"""The follower's notes of what it has sent, and what they say of a file that is new or has changed.

Each note is written before its upload is sent. So a restart that asks the sidecar which uploads it has knows
exactly where to go on.
"""

import fcntl
import hashlib
import json
import os
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Literal

from pydantic import TypeAdapter, ValidationError

from holdlight.channel import state_folder
from holdlight.outbox import Place
from holdlight_sidecar.errors import InputError

Kind = Literal["rollouts", "checkpoint"]


@dataclass(frozen=True)
class Item:
    """A rollout file or a checkpoint, as the disk shows it."""

    kind: Kind
    path: str
    step: int
    stamp: str
    """Names, sizes and times. While it stays the same, there is nothing to look at."""
    size: int
    modified_ns: int


@dataclass(frozen=True)
class Took:
    """An item was dealt with, as far as its `size`."""

    item: Item
    digest: str
    announced: bool = False
    counts: bool = True
    """False for what is not part of the present attempt."""


@dataclass(frozen=True)
class Resumed:
    """The trainer went back to `step`, as the item `sign` showed."""

    step: int
    sign: Item


@dataclass(frozen=True)
class Held:
    """Whether the commands for the present hold, and for its stop, have been started."""

    holding: bool
    stopping: bool = False


@dataclass(frozen=True)
class Ended:
    """The end of the run was sent."""

    ended: bool


Entry = Took | Resumed | Held | Ended


@dataclass
class Progress:
    """All the notes so far, folded into what the follower needs to know."""

    seen: dict[str, Took] = field(default_factory=dict)
    attempt: dict[Kind, dict[str, Took]] = field(default_factory=lambda: {"rollouts": {}, "checkpoint": {}})
    """What belongs to the present attempt, in order of step."""
    resumed: Resumed | None = None
    held: Held = Held(False)
    ended: bool = False

    def apply(self, entry: Entry) -> None:
        match entry:
            case Took(item=item):
                before, self.seen[item.path] = self.seen.get(item.path), entry
                self.ended &= not entry.counts or (before is not None and before.digest == entry.digest)
                if entry.counts:
                    self.attempt[item.kind][item.path] = entry
            case Resumed(step=step):
                self.resumed = entry
                for kind, taken in self.attempt.items():
                    self.attempt[kind] = {
                        path: each for path, each in taken.items() if each.item.step <= step
                    }
            case Held():
                self.held = entry
            case Ended():
                self.ended = entry.ended

    def is_unchanged(self, item: Item) -> bool:
        return item.path in self.seen and self.seen[item.path].item.stamp == item.stamp

    def latest(self, kind: Kind) -> Took | None:
        return next(reversed(self.attempt[kind].values()), None)

    def last_announced_step(self) -> int | None:
        checkpoints = reversed(self.attempt["checkpoint"].values())
        return next((each.item.step for each in checkpoints if each.announced), None)

    def is_leftover(self, item: Item) -> bool:
        """Written before what it would follow, as by an attempt that the trainer has abandoned."""
        sign = self.resumed.sign if self.resumed else None
        if sign and item.step > sign.step and item.modified_ns < sign.modified_ns:
            return True
        latest = self.latest(item.kind)
        if latest is None or item.step > latest.item.step:
            return False
        return item.path not in self.attempt[item.kind] and item.modified_ns < latest.item.modified_ns

    def resume_shown_by(self, item: Item) -> Resumed | None:
        """New content at a step that the run has already passed means that the trainer went back."""
        latest = self.latest(item.kind)
        if latest is None or item.step > latest.item.step:
            return None
        if item.kind == "rollouts":
            return Resumed(max(item.step - 1, 0), item)
        steps = (each.item.step for each in self.attempt["checkpoint"].values())
        return Resumed(max((step for step in steps if step < item.step), default=0), item)


@dataclass(frozen=True)
class Note:
    """Something that the follower did, and the place of its upload if it made one."""

    entry: Entry
    place: Place | None


_NOTE = TypeAdapter(Note)


class Notes(AbstractContextManager["Notes"]):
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
