"""Numbered uploads that await their acknowledgement: in memory while that is quick, else on disk."""

import logging
import threading
import time
import uuid
from bisect import bisect_right, insort
from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

from holdlight.encode import RolloutBatches
from holdlight.spool import Spool, sidecar_at, spooled_bytes
from holdlight.staging import superseded, unstage
from holdlight.v1 import trainer_pb2 as wire

MEMORY_BYTES = 64 * 2**20
SPOOL_BYTES = 2**30
# A verdict uses the rollouts that have arrived, so a backlog up to this size keeps the order of the calls.
SMALL_BACKLOG_BYTES = 16 * 2**20
# The numbers left free before each batch of a larger backlog.
NUMBER_GAP = 2**16

_WHY_DROPPED = {
    "spool_full": "the sidecar is not taking them and the spool is full",
    "spool_lost": "their spool could not be read",
    "client_overrun": "they come faster than they can be encoded",
    "not_encodable": "it could not be encoded",
    "closed": "the run was closed before they could be sent",
}

log = logging.getLogger("holdlight")


@dataclass(frozen=True)
class Place:
    """An upload's place. It is stored if the sidecar has any of `sender`'s past the number `after`."""

    sender: str
    after: int


@dataclass
class _Entry:
    """One serialised upload."""

    payload: bytes | None
    """None once it is on disk."""
    size: int
    texts: int
    """How many rollouts it has the text of."""


@dataclass
class _Files:
    """A checkpoint's files, from the call until the sidecar has them."""

    checkpoint: wire.Checkpoint
    skipped: bool = False


class Outbox:
    """One sender's uploads, shared by the background threads. The trainer takes its lock only to wait.

    The sidecar takes uploads in order of number, and an upload never changes its number. So a large backlog
    of rollouts is numbered with gaps, and a checkpoint or scores pass it by taking the first free number.
    """

    def __init__(self, address: str, run_id: str, info: wire.RunInfo, place: Place | None = None) -> None:
        place = place or Place(uuid.uuid4().hex, after=0)
        self.hello = wire.Hello(sender=place.sender, run_id=run_id, run=info)
        self.sidecar = sidecar_at(address)
        """The data folder of the sidecar that has answered, or else of the one that is expected."""
        self.changed = threading.Condition()
        self.files_wanted = threading.Event()
        self.last_number = place.after
        self.last_judged_number = 0
        """The number of the latest upload that calls for a verdict: a checkpoint or scores."""
        self.durable_through = place.after
        self.advanced_at = 0.0
        self.backlog_bytes = 0
        self.dropped = 0
        self._address = address
        self._entries: dict[int, _Entry] = {}
        self._unacknowledged: list[int] = []
        self._fixed_through = place.after
        """No upload may go before this number: it has been sent, or must not be passed."""
        self._files: dict[int, _Files] = {}
        self._in_memory: dict[int, _Entry] = {}
        self._memory = 0
        self._spool: Spool | None = None
        self._spool_room = 0
        self._drop_reasons: set[str] = set()
        self._closed = False

    @property
    def full(self) -> bool:
        return self._memory > MEMORY_BYTES

    @property
    def holds_files(self) -> bool:
        """Whether a checkpoint would be lost with this machine."""
        with self.changed:
            return any(each.checkpoint.files for each in self._files.values())

    def settled(self, number: int) -> bool:
        """Whether all up to `number` is durable, checkpoints' files included."""
        return self.durable_through >= number and min(self._files, default=number + 1) > number

    def add(self, upload: wire.Upload, attempt: wire.Attempt | None = None) -> int:
        """Returns its size in bytes."""
        if attempt:
            upload.attempt.CopyFrom(attempt)
        with self.changed:
            kind = upload.WhichOneof("body")
            number = upload.number = self._take_number(kind)
            payload = upload.SerializeToString()
            entry = _Entry(payload, len(payload), len(upload.rollouts.prompts))
            self._entries[number] = self._in_memory[number] = entry
            insort(self._unacknowledged, number)
            self._memory += entry.size
            self.backlog_bytes += entry.size
            if upload.checkpoint.ticket:
                self._files[number] = _Files(upload.checkpoint)
            if kind in ("checkpoint", "scores"):
                self.last_judged_number = number
                # It will wait a moment, and should outlive a trainer that is killed meanwhile.
                if self.backlog_bytes > SMALL_BACKLOG_BYTES:
                    self._save(number, entry)
            self.changed.notify_all()
            return entry.size

    def add_batch(self, batches: RolloutBatches, attempt: wire.Attempt | None = None) -> int:
        """Encodes and adds the next batch, and returns its size in bytes."""
        rows = batches.rows_left
        try:
            upload = batches.next_batch()
        except Exception:  # from the repr of an object in a chat, or a chat that contains itself
            log.exception("holdlight: could not encode the rollouts of step %d", batches.step)
            batches.drop_text("not_encodable")
            upload = batches.next_batch()
        size = self.add(upload, attempt) if _has_rows(upload.rollouts) else 0
        if not batches.has_text:
            self._report_dropped(rows - batches.rows_left, batches.dropped_because)
        return size

    def next_after(self, number: int) -> tuple[int, bytes] | None:
        """The number and bytes of the upload to send after that one."""
        with self.changed:
            while (place := bisect_right(self._unacknowledged, number)) < len(self._unacknowledged):
                number = self._unacknowledged[place]
                if (entry := self._entries.get(number)) and (payload := self._load(number, entry)):
                    self._fixed_through = max(self._fixed_through, number)
                    return number, payload
            return None

    def acknowledge(self, through: int, awaited: Collection[str]) -> None:
        with self.changed:
            durable = self._unacknowledged[: bisect_right(self._unacknowledged, through)]
            del self._unacknowledged[: len(durable)]
            for number in durable:
                files = self._files.get(number)
                if not (files and files.checkpoint.files and files.checkpoint.ticket in awaited):
                    self._remove(number)
                elif entry := self._entries.get(number):
                    # If this process is killed, the next client sends the rest.
                    self._save(number, entry)
                    self.files_wanted.set()
            if durable:
                self.durable_through = self.hello.acknowledged = durable[-1]
                self.advanced_at = time.monotonic()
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
        """Move everything to disk, except the text of rollouts that the spool has no room for."""
        with self.changed:
            unsent = (each for number, each in self._files.items() if number > self.durable_through)
            self._thin([each for each in unsent if each.checkpoint.files and not each.skipped])
            for number, entry in list(self._in_memory.items()):
                self._save(number, entry)

    def close(self) -> None:
        """Leave what is undelivered in the spool. Rollouts that do not fit leave only their rewards."""
        with self.changed:
            self.spill()
            unsaved = {number: entry for number, entry in self._in_memory.items() if entry.texts}
            if lost := sum(entry.texts for entry in unsaved.values()):
                for number, entry in unsaved.items():
                    self._drop_text(number, entry)
                self._report_dropped(lost, "spool_full")
                self.spill()
            if self._in_memory:
                log.warning(
                    "holdlight: the spool cannot be written, so %d uploads are lost", len(self._in_memory)
                )
            if self._spool and self._entries:
                with suppress(OSError):
                    self._spool.describe(self.hello, self.sidecar)
                self._spool.release()
            elif self._spool:
                self._spool.remove()
            self._spool, self._closed = None, True

    def _take_number(self, kind: str | None) -> int:
        if kind in ("checkpoint", "scores", "round"):
            number = self._fixed_through + 1
            while number in self._entries:
                number += 1
        else:
            number = self.last_number + (NUMBER_GAP if self.backlog_bytes > SMALL_BACKLOG_BYTES else 1)
        if kind not in ("rollouts", "dropped"):
            self._fixed_through = number
        self.last_number = max(self.last_number, number)
        return number

    def _drop_text(self, number: int, entry: _Entry) -> None:
        upload = wire.Upload.FromString(entry.payload or b"")
        del upload.rollouts.prompts[:], upload.rollouts.completions[:]
        self._remove(number)
        if _has_rows(upload.rollouts):
            payload = upload.SerializeToString()
            self._entries[number] = self._in_memory[number] = _Entry(payload, len(payload), texts=0)

    def _report_dropped(self, rollouts: int, reason: str) -> None:
        with self.changed:
            self.dropped += rollouts
            self.add(wire.Upload(dropped=wire.Dropped(rollouts=rollouts, reason=reason)))
        if reason not in self._drop_reasons:
            self._drop_reasons.add(reason)
            log.warning("holdlight: the text of some rollouts is lost, since %s", _WHY_DROPPED[reason])

    def _awaited(self) -> list[_Files]:
        acknowledged = (each for number, each in self._files.items() if number <= self.durable_through)
        return [each for each in acknowledged if each.checkpoint.files]

    def _thin(self, backlog: list[_Files]) -> None:
        """Only the newest would be read, and links to the others would fill the trainer's disk."""
        for place in superseded([each.checkpoint.winner for each in backlog]):
            backlog[place].skipped = True
            unstage(backlog[place].checkpoint.staged_path)

    def _save(self, number: int, entry: _Entry) -> None:
        if self._closed or entry.payload is None:
            return
        with suppress(OSError):
            if self._spool is None:
                self._spool_room = SPOOL_BYTES - spooled_bytes(self._address)
                self._spool = Spool.create(self._address, self.hello, self.sidecar)
            if not entry.texts or entry.size <= self._spool_room:
                self._spool.save(number, entry.payload)
                self._spool_room -= entry.size
                self._memory -= self._in_memory.pop(number).size
                entry.payload = None

    def _load(self, number: int, entry: _Entry) -> bytes | None:
        try:
            return entry.payload or (self._spool.load(number) if self._spool else None)
        except OSError:
            self._remove(number)
            self._report_dropped(entry.texts, "spool_lost")
            return None

    def _remove(self, number: int) -> None:
        if not (entry := self._entries.pop(number, None)):
            return
        self.backlog_bytes -= entry.size
        if self._in_memory.pop(number, None):
            self._memory -= entry.size
        elif self._spool:
            self._spool.forget(number)
            self._spool_room += entry.size


def _has_rows(batch: wire.Rollouts) -> bool:
    return bool(batch.prompts or batch.rewards or batch.parts)
