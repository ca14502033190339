"""Numbered uploads that await their acknowledgement: in memory while that is quick, else on disk."""

import threading
import time
from collections.abc import Collection
from dataclasses import dataclass

from holdlight.spool import Spool, spooled_bytes
from holdlight.staging import superseded, unstage
from holdlight.v1 import trainer_pb2 as wire

MEMORY_BYTES = 64 * 2**20
SPOOL_BYTES = 2**30


@dataclass
class _Entry:
    payload: bytes | None  # None once it is on disk
    size: int
    rollouts: int


@dataclass
class _Files:
    """A checkpoint's files, from the call until the sidecar has them."""

    checkpoint: wire.Checkpoint
    skipped: bool = False


class Outbox:
    """Shared by the background threads; the trainer's thread takes its lock only to wait."""

    def __init__(self, address: str, hello: wire.Hello) -> None:
        self.hello = hello
        self.changed = threading.Condition()
        self.files_wanted = threading.Event()
        self.last_number = 0
        self.last_judged_number = 0
        """The number of the latest upload that calls for a verdict: a checkpoint or scores."""
        self.durable_through = 0
        self.advanced_at = 0.0
        self.dropped = 0
        self._address = address
        self._entries: dict[int, _Entry] = {}
        self._files: dict[int, _Files] = {}
        self._spool: Spool | None = None
        self._spool_room = 0
        self._memory = 0
        self._closed = False

    @property
    def empty(self) -> bool:
        return not self._entries

    @property
    def holds_files(self) -> bool:
        """Whether a checkpoint would be lost with this machine."""
        return any(each.checkpoint.files for each in self._files.values())

    def settled(self, number: int) -> bool:
        """Whether all up to `number` is durable, checkpoints' files included."""
        return self.durable_through >= number and min(self._files, default=number + 1) > number

    def add(self, upload: wire.Upload) -> None:
        with self.changed:
            upload.number = self.last_number = self.last_number + 1
            payload = upload.SerializeToString()
            self._entries[upload.number] = _Entry(payload, len(payload), len(upload.rollouts.prompts))
            if upload.WhichOneof("body") in ("checkpoint", "scores"):
                self.last_judged_number = upload.number
            if upload.checkpoint.ticket:
                self._files[upload.number] = _Files(upload.checkpoint)
            self._memory += len(payload)
            self.changed.notify_all()
            if self._memory > MEMORY_BYTES:
                self.spill()

    def report_dropped(self, rollouts: int, reason: str) -> None:
        with self.changed:
            self.dropped += rollouts
            self.add(wire.Upload(dropped=wire.Dropped(rollouts=rollouts, reason=reason)))

    def next_after(self, number: int) -> tuple[int, bytes] | None:
        with self.changed:
            for candidate in range(max(number, self.durable_through) + 1, self.last_number + 1):
                if entry := self._entries.get(candidate):
                    if entry.payload is not None:
                        return candidate, entry.payload
                    if payload := self._load(candidate, entry):
                        return candidate, payload
            return None

    def acknowledge(self, through: int, awaited: Collection[str]) -> None:
        with self.changed:
            for number in range(self.durable_through + 1, min(through, self.last_number) + 1):
                files = self._files.get(number)
                if not (files and files.checkpoint.files and files.checkpoint.ticket in awaited):
                    self._remove(number)
                elif entry := self._entries.get(number):
                    # If this process is killed, the next client sends the rest.
                    self._save(number, entry)
                    self.files_wanted.set()
                self.durable_through, self.advanced_at = number, time.monotonic()
            self.hello.acknowledged = self.durable_through
            for number, files in list(self._files.items()):
                if number <= self.durable_through and files.checkpoint.ticket not in awaited:
                    self.delivered(files.checkpoint.ticket)
            # The first is on its way. To give it up for each newer one would starve a slow link.
            self._thin([each for each in self._awaited() if not each.skipped][1:])
            self.changed.notify_all()

    def next_to_send(self) -> tuple[wire.Checkpoint, bool] | None:
        """The oldest checkpoint whose files the sidecar awaits, and whether it has been given up."""
        with self.changed:
            return next(((each.checkpoint, each.skipped) for each in self._awaited()), None)

    def delivered(self, ticket: str) -> None:
        with self.changed:
            for number in [
                number for number, each in self._files.items() if each.checkpoint.ticket == ticket
            ]:
                self._remove(number)
                unstage(self._files.pop(number).checkpoint.staged_path)
            self.changed.notify_all()

    def spill(self) -> None:
        """Move everything to disk. Rollouts that do not fit are dropped and counted; nothing else is."""
        with self.changed:
            unsent = (each for number, each in self._files.items() if number > self.durable_through)
            self._thin([each for each in unsent if each.checkpoint.files and not each.skipped])
            lost = 0
            for number, entry in list(self._entries.items()) if self._memory else ():
                if entry.payload is not None and not self._save(number, entry) and entry.rollouts:
                    lost += entry.rollouts
                    self._remove(number)
            if lost:
                self.report_dropped(lost, "spool_full")

    def close(self) -> None:
        """Leave what is undelivered for the next client of this address."""
        with self.changed:
            self.spill()
            self.spill()  # the count of what the first one dropped
            if self._spool:
                self._spool.remove() if self.empty else self._spool.release()
            self._spool, self._closed = None, True

    def _awaited(self) -> list[_Files]:
        acknowledged = (each for number, each in self._files.items() if number <= self.durable_through)
        return [each for each in acknowledged if each.checkpoint.files]

    def _thin(self, backlog: list[_Files]) -> None:
        """Only the newest would be read, and links to the others would fill the trainer's disk."""
        for place in superseded([each.checkpoint.winner for each in backlog]):
            backlog[place].skipped = True
            unstage(backlog[place].checkpoint.staged_path)

    def _save(self, number: int, entry: _Entry) -> bool:
        if self._closed or entry.payload is None:
            return False
        try:
            if self._spool is None:
                self._spool_room = SPOOL_BYTES - spooled_bytes(self._address)
                self._spool = Spool.create(self._address, self.hello)
            if entry.rollouts and entry.size > self._spool_room:
                return False
            self._spool.save(number, entry.payload)
        except OSError:
            return False
        self._spool_room -= entry.size
        self._memory -= entry.size
        entry.payload = None
        return True

    def _load(self, number: int, entry: _Entry) -> bytes | None:
        try:
            return self._spool.load(number) if self._spool else None
        except OSError:
            self._remove(number)
            self.report_dropped(entry.rollouts, "spool_lost")
            return None

    def _remove(self, number: int) -> None:
        entry = self._entries.pop(number, None)
        if entry and entry.payload is not None:
            self._memory -= entry.size
        elif entry and self._spool:
            self._spool.forget(number)
            self._spool_room += entry.size
