"""The stream to the sidecar: connect, resend, listen, and start again when it breaks."""

import logging
import os
import threading
import time
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain

import grpc
from google.protobuf.message import DecodeError

from holdlight.channel import authorization, open_channel
from holdlight.outbox import Outbox
from holdlight.spool import Spool, sidecar_at
from holdlight.staging import unstage
from holdlight.uploader import Transfer
from holdlight.v1 import trainer_pb2 as wire

# The sidecar speaks at least every two seconds.
SILENCE_SECONDS = 10.0
# A connection can die without a word, as when a node or a tunnel goes away.
RECONNECT_SECONDS = 15.0
RETRY_SECONDS = 0.25
ADOPT_EVERY_SECONDS = 2.0
# A damaged spool must not keep other events waiting.
_BAD_SPOOL = (grpc.StatusCode.INVALID_ARGUMENT, grpc.StatusCode.UNKNOWN)

log = logging.getLogger("holdlight")


def _stream(channel: grpc.Channel, hello: wire.Hello, payloads: Iterable[bytes]) -> Iterator[wire.Download]:
    stream: grpc.StreamStreamMultiCallable[bytes, wire.Download] = channel.stream_stream(
        "/holdlight.v1.TrainerService/Stream", response_deserializer=wire.Download.FromString
    )
    greeting = wire.Upload(hello=hello)
    greeting.hello.sent_at_us = time.time_ns() // 1000
    call = stream(chain([greeting.SerializeToString()], payloads), metadata=authorization("trainer"))
    heard_at, over = time.monotonic(), threading.Event()

    def cancel_when_silent() -> None:
        while not over.wait(heard_at + RECONNECT_SECONDS - time.monotonic()):
            if time.monotonic() - heard_at >= RECONNECT_SECONDS:
                call.cancel()
                return

    threading.Thread(target=cancel_when_silent, name="holdlight-silence", daemon=True).start()
    try:
        for download in call:
            heard_at = time.monotonic()
            if download.notice:
                log.warning("holdlight: %s", download.notice)
            yield download
    finally:
        over.set()


def _finisher(address: str, spool: Spool, awaited: Collection[str]) -> Callable[[], None]:
    """What is left to do for a spool whose uploads are durable. Files go in the background."""
    uploads = (wire.Upload.FromString(spool.load(number)) for number in spool.numbers())
    checkpoints = [upload.checkpoint for upload in uploads if upload.checkpoint.files]
    wanted = [each for each in checkpoints if each.ticket in awaited]
    run_id = spool.hello().run_id

    def finish() -> None:
        for each in wanted:
            skipped = each is not wanted[-1] and not os.path.isdir(each.staged_path or each.path)
            transfer = Transfer(address, run_id, each, skipped=skipped)
            while not transfer.send():
                time.sleep(ADOPT_EVERY_SECONDS)
        for each in checkpoints:
            unstage(each.staged_path)
        spool.remove()

    return threading.Thread(target=finish, name="holdlight-adopted", daemon=True).start if wanted else finish


def deliver_abandoned(address: str, channel: grpc.Channel) -> None:
    """Send what processes that have gone left in the spool."""
    for spool in Spool.abandoned(address):
        finish: Callable[[], None] = spool.release
        try:
            numbers, hello = spool.numbers(), spool.hello()
            hello.from_spool = True
            *_, last = _stream(channel, hello, map(spool.load, numbers))
            if last.durable_through >= max(numbers, default=0):
                finish = _finisher(address, spool, last.awaited)
        except grpc.RpcError as error:
            if error.code() not in _BAD_SPOOL:
                raise
        except (OSError, DecodeError):
            continue
        finally:
            finish()


class Connection:
    """Keeps a stream open for one outbox, in a thread, and hands each reply to `on_download`."""

    def __init__(self, address: str, outbox: Outbox, on_download: Callable[[wire.Download], None]) -> None:
        self.address = address
        self._outbox = outbox
        self._on_download = on_download
        self._heard_at = time.monotonic()
        self._failure: grpc.StatusCode | None = None
        self._closed = threading.Event()
        self._channel: grpc.Channel | None = None
        threading.Thread(target=self._keep_connected, name="holdlight-stream", daemon=True).start()

    @property
    def down(self) -> bool:
        return self._failure is not None or time.monotonic() - self._heard_at > SILENCE_SECONDS

    def close(self) -> None:
        self._closed.set()
        if self._channel:
            self._channel.close()

    def _keep_connected(self) -> None:
        while not self._closed.is_set():
            try:
                with open_channel(self.address) as self._channel:
                    self._converse(self._channel)
            except grpc.RpcError as error:
                self._note_failure(error.code(), error.details())
            except (OSError, ValueError, RuntimeError) as error:  # a closed channel, or no more threads
                self._note_failure(grpc.StatusCode.UNKNOWN, str(error))
            self._closed.wait(RETRY_SECONDS)

    def _converse(self, channel: grpc.Channel) -> None:
        # An earlier launch's events go first, so that a resume follows what it resumes.
        deliver_abandoned(self.address, channel)
        over, heard = threading.Event(), False
        try:
            for download in _stream(channel, self._outbox.hello, self._payloads(over)):
                self._heard_at = time.monotonic()
                if not heard:
                    heard, self._outbox.sidecar = True, sidecar_at(self.address)
                    adopt = partial(self._keep_adopting, channel, over)
                    threading.Thread(target=adopt, name="holdlight-adopt", daemon=True).start()
                with self._outbox.changed:
                    self._outbox.acknowledge(download.durable_through, download.awaited)
                    self._on_download(download)
                    self._failure = None
        finally:
            with self._outbox.changed:
                over.set()
                self._outbox.changed.notify_all()

    def _keep_adopting(self, channel: grpc.Channel, over: threading.Event) -> None:
        """Deliver what forked children and other processes leave, without holding up verdicts."""
        while not over.wait(ADOPT_EVERY_SECONDS):
            with suppress(grpc.RpcError, OSError, ValueError):
                deliver_abandoned(self.address, channel)

    def _payloads(self, over: threading.Event) -> Iterator[bytes]:
        sent = 0
        while True:
            with self._outbox.changed:
                while not over.is_set() and not (waiting := self._outbox.next_after(sent)):
                    self._outbox.changed.wait()
                if over.is_set() or not waiting:
                    return
            sent, payload = waiting
            yield payload

    def _note_failure(self, code: grpc.StatusCode, details: str | None) -> None:
        if self._closed.is_set():
            return
        if code == grpc.StatusCode.CANCELLED:  # for its silence
            code = grpc.StatusCode.UNAVAILABLE
        if code != self._failure:
            cause = "no sidecar answers" if code == grpc.StatusCode.UNAVAILABLE else details
            log.warning("holdlight: %s at %s; training goes on and events are kept", cause, self.address)
        with self._outbox.changed:
            self._failure = code
            self._outbox.changed.notify_all()
