"""Sending the files of a checkpoint that the sidecar cannot see. Rollouts go by another connection."""

import hashlib
import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import grpc

from holdlight.channel import authorization, open_channel
from holdlight.outbox import Outbox
from holdlight.staging import DESCRIPTION_FILES, OVERWRITTEN, identify
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub

CHUNK_BYTES = 2**20
RETRY_SECONDS = 0.5
STALL_SECONDS = 60.0
MAX_DAMAGED_SENDS = 3

log = logging.getLogger("holdlight")


class Transfer:
    """The files of one checkpoint on their way to the sidecar."""

    def __init__(self, address: str, run_id: str, checkpoint: wire.Checkpoint, *, skipped: bool) -> None:
        self.moved_at = 0.0
        self._address, self._checkpoint = address, checkpoint
        self._folder = Path(checkpoint.staged_path or checkpoint.path)
        self._manifest = wire.Manifest(run_id=run_id, ticket=checkpoint.ticket, skipped=skipped)
        self._damaged_sends = 0
        self._manifest.sizes.update({noted.name: noted.size for noted in checkpoint.files})
        for name in DESCRIPTION_FILES:
            with suppress(OSError):
                self._manifest.sizes[name] = (self._folder / name).stat().st_size

    def send(self) -> bool:
        """One attempt, from where the last broke off. True once the sidecar awaits nothing more."""
        try:
            with open_channel(self._address) as channel:
                receipt = self._call(channel, iter(()))
                return receipt.done or self._call(channel, self._chunks(receipt.held)).done
        except grpc.RpcError as error:
            self._damaged_sends += error.code() == grpc.StatusCode.DATA_LOSS
            if self._damaged_sends >= MAX_DAMAGED_SENDS:
                self._manifest.failure = str(error.details())
        except (OSError, RuntimeError):  # a stall, an unreadable CA file, or no more threads
            pass
        return False

    def _call(self, channel: grpc.Channel, chunks: Iterator[wire.FileChunk]) -> wire.Receipt:
        def pieces() -> Iterator[wire.Piece]:
            yield wire.Piece(manifest=self._manifest)
            yield from (wire.Piece(chunk=chunk) for chunk in chunks)

        began = time.monotonic()
        call = TrainerServiceStub(channel).Send.future(pieces(), metadata=authorization("trainer"))
        while time.monotonic() - max(began, self.moved_at) < STALL_SECONDS:
            with suppress(grpc.FutureTimeoutError):
                receipt: wire.Receipt = call.result(timeout=1)
                return receipt
        raise TimeoutError

    def _chunks(self, held: Mapping[str, int]) -> Iterator[wire.FileChunk]:
        """Ends early with a failure in the manifest, which the next attempt delivers."""
        at_the_call = {noted.name: noted for noted in self._checkpoint.files}
        for name, size in sorted(self._manifest.sizes.items()):
            path, digest = self._folder / name, hashlib.sha256()
            try:
                with path.open("rb") as file:
                    while (offset := file.tell()) < size and (data := file.read(CHUNK_BYTES)):
                        digest.update(data)
                        self.moved_at = time.monotonic()
                        if fresh := data[max(held.get(name, 0) - offset, 0) : size - offset]:
                            yield wire.FileChunk(name=name, offset=max(held.get(name, 0), offset), data=fresh)
                now = identify(path)
            except OSError as error:
                self._manifest.failure = f"the trainer could not read {name} to send it ({error.strerror})"
                return
            # A save in place writes through a hard link, so vouch for the bytes only once all are read.
            if now.size != size or now != at_the_call.get(name, now):
                self._manifest.failure = f"{name} {OVERWRITTEN}"
                return
            yield wire.FileChunk(name=name, offset=size, sha256=digest.digest())


class CheckpointUploader:
    """Sends what the sidecar awaits of an outbox's checkpoints, oldest first."""

    def __init__(self, address: str, outbox: Outbox) -> None:
        self._address, self._outbox = address, outbox
        self._transfer: Transfer | None = None
        self._closed = threading.Event()
        threading.Thread(target=self._work, name="holdlight-checkpoints", daemon=True).start()

    @property
    def needed(self) -> bool:
        """Whether the sidecar has ever asked for files."""
        return self._transfer is not None or self._outbox.next_to_send() is not None

    @property
    def moved_at(self) -> float:
        return self._transfer.moved_at if self._transfer else 0.0

    def close(self) -> None:
        self._closed.set()
        self._outbox.files_wanted.set()

    def _work(self) -> None:
        while not self._closed.is_set():
            self._outbox.files_wanted.wait()
            self._outbox.files_wanted.clear()
            while not self._closed.is_set() and (wanted := self._outbox.next_to_send()):
                self._deliver(*wanted)

    def _deliver(self, checkpoint: wire.Checkpoint, skipped: bool) -> None:
        if self._transfer is None:
            log.info("holdlight: the sidecar cannot link to this disk, so checkpoints are copied to it")
        self._transfer = Transfer(self._address, self._outbox.hello.run_id, checkpoint, skipped=skipped)
        while not self._transfer.send():
            if self._closed.wait(RETRY_SECONDS):
                return
        self._outbox.delivered(checkpoint.ticket)
