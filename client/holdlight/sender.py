"""Everything that happens behind a `Run`: encoding, delivery, and the latest verdict."""

import logging
import queue
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from holdlight.connection import Connection
from holdlight.encode import RolloutBatches
from holdlight.outbox import SMALL_BACKLOG_BYTES, Outbox, Place
from holdlight.uploader import STALL_SECONDS, CheckpointUploader
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import Verdict

# Rollouts that wait to be encoded keep the trainer's own strings alive, so only so many may wait.
MAX_WAITING_BYTES = 4 * 2**30
MAX_WAITING_ROLLOUTS = 1_000_000
MAX_HEARD = 256
# How long `close` may spend on writing text to the spool.
SPOOL_SECONDS = 5.0
SPILL_EVERY_SECONDS = 0.5

log = logging.getLogger("holdlight")

Message = wire.Upload | Callable[[], wire.Upload]
"""Anything but rollouts: an upload, or the function that makes it in the background."""


@dataclass
class _Call:
    """A message that waits to be encoded, with its position among all the trainer's calls."""

    order: int
    message: Message
    attempt: wire.Attempt | None

    @property
    def kind(self) -> str | None:
        return self.message.WhichOneof("body") if isinstance(self.message, wire.Upload) else None


class BackgroundSender:
    """Takes a process's calls without blocking, and encodes them as fast as the sidecar takes them.

    They go out in the order of the calls, except that checkpoints and scores pass a large backlog of
    rollouts. A resume or an end passes nothing, and nothing passes it.
    """

    def __init__(self, address: str, run_id: str, info: wire.RunInfo, place: Place | None = None) -> None:
        self.latest: wire.Verdict | None = None
        self._last_sent: wire.Verdict | None = None
        """The last verdict on the stream. It becomes the `latest` once the sidecar has every resume."""
        self.verdict = Verdict()
        self.heard: deque[Verdict] = deque(maxlen=MAX_HEARD)
        """The recent verdicts, for a dashboard to take."""
        self.attempt = wire.Attempt()
        """The run's current attempt, as the sidecar last said."""
        self.verdict_before_attempt = Verdict()
        """The last verdict that was heard before that attempt began."""
        self.outbox = Outbox(address, run_id, info, place)
        # A call leaves its queue only once all of it is in the outbox.
        self._rollouts: deque[tuple[int, RolloutBatches, wire.Attempt | None]] = deque()
        self._messages: deque[_Call] = deque()
        # This lock and this queue are re-entrant, since a trainer's signal handler may announce a checkpoint.
        self._posting = threading.RLock()
        self._wake: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._orders = count(1)
        self._last_order = self._waiting_rows = self._resumes_waiting = self._resume_number = 0
        self._bytes_per_row = self._bytes_ahead_of_message = 0
        self.unread_steps: list[int] = []
        self._spool_by: float | None = None
        self._uploader = CheckpointUploader(address, self.outbox)
        self.connection = Connection(address, self.outbox, self._accept)
        self._encoder = threading.Thread(target=self._encode, name="holdlight-encode", daemon=True)
        self._encoder.start()

    def post(self, posted: RolloutBatches | Message, attempt: wire.Attempt | None = None) -> None:
        with self._posting:
            self._last_order = order = next(self._orders)
            if isinstance(posted, RolloutBatches):
                if self._waiting_rows > MAX_WAITING_ROLLOUTS:
                    posted.drop_text("client_overrun")
                self._waiting_rows += posted.rows_left
                self._rollouts.append((order, posted, attempt))
            else:
                self._messages.append(_Call(order, posted, attempt))
        self._wake.put(None)

    def resume(self, step: int, attempt: wire.Attempt | None = None) -> None:
        with self._posting:
            self._resumes_waiting += 1
            self.latest = None
            summary = f"Resumed from step {step}."
            self.verdict = Verdict(reason="resumed", summary=summary, headline=f"{summary} No verdict yet.")
            self.post(wire.Upload(resume=wire.Resume(step=step)), attempt)

    @property
    def reads_are_durable(self) -> bool:
        """Whether the sidecar has this process's checkpoints and scores. Scores are judged by then."""
        return not self._messages and self.outbox.durable_through >= self.outbox.last_judged_number

    def wait_for(self, done: Callable[[], bool], timeout: float | None) -> bool:
        with self.outbox.changed:
            return self.outbox.changed.wait_for(done, timeout)

    def flush(self, timeout: float | None) -> bool:
        """Wait until every call so far is durable, with its checkpoint's files."""
        order, began = self._last_order, time.monotonic()
        if not self.wait_for(lambda: self._has_encoded(order), timeout):
            return False
        last = self.outbox.last_number
        left = None if timeout is None else timeout - (time.monotonic() - began)
        return self.wait_for(lambda: self.outbox.settled(last), left)

    def close(self, timeout: float | None) -> None:
        try:
            self._wait_while_moving(timeout)
        finally:  # Ctrl-C ends the wait, and must not cost the spool
            self._spool_by = time.monotonic() + SPOOL_SECONDS
            self._wake.put(None)
            self._encoder.join(timeout=30)
            self._uploader.close()
            self.connection.close()
            if self._uploader.needed and self.outbox.holds_files:
                log.warning("holdlight: a checkpoint is still unsent; the next client started here sends it")
            self.outbox.close()

    def _wait_while_moving(self, timeout: float | None) -> None:
        """Wait while the sidecar takes data. If it has asked for files, wait out its restart too."""
        began, said = time.monotonic(), False
        while not self.flush(0.1 if timeout is None else min(timeout, 0.1)):
            now = time.monotonic()
            moved_at = max(began, self.outbox.advanced_at, self._uploader.moved_at)
            sending_files = self._uploader.needed and self.outbox.holds_files
            out_of_time = now - began >= timeout if timeout is not None else now - moved_at > STALL_SECONDS
            if out_of_time or (self.connection.down and not sending_files):
                return
            if not said and now - began > 5:
                last = "checkpoint" if sending_files else "uploads"
                log.warning("holdlight: waiting for the last %s to reach the sidecar", last)
                said = True

    def _has_encoded(self, order: int) -> bool:
        return not (self._messages and self._messages[0].order <= order) and not (
            self._rollouts and self._rollouts[0][0] <= order
        )

    def _encode(self) -> None:
        spilled_at = 0.0
        while self._spool_by is None or self._messages or self._rollouts:
            if self.connection.down and time.monotonic() - spilled_at > SPILL_EVERY_SECONDS:
                self.outbox.spill()
                spilled_at = time.monotonic()
            if self._message_is_next():
                self._encode_message()
            elif self._rollouts and self._make_room(self._rollouts[0][1]):
                self._encode_rollouts(*self._rollouts[0][1:])
            else:
                with suppress(queue.Empty):
                    self._wake.get(timeout=SPILL_EVERY_SECONDS)

    def _message_is_next(self) -> bool:
        if not self._messages:
            return False
        if not self._rollouts or self._messages[0].order < self._rollouts[0][0]:
            return True
        ahead = max(self.outbox.backlog_bytes, self._bytes_ahead_of_message)
        return ahead > SMALL_BACKLOG_BYTES and self._messages[0].kind not in ("resume", "end")

    def _encode_message(self) -> None:
        call = self._messages[0]
        try:
            upload = call.message if isinstance(call.message, wire.Upload) else call.message()
            self.outbox.add(upload, call.attempt)
        except Exception:
            log.exception("holdlight: could not encode a call, and training goes on without it")
        with self.outbox.changed, self._posting:
            if call.kind == "resume":
                self._resumes_waiting -= 1
                self._resume_number = self.outbox.last_number
            self._messages.popleft()
            if not self._messages:
                self._bytes_ahead_of_message = 0
            self.outbox.changed.notify_all()

    def _make_room(self, batches: RolloutBatches) -> bool:
        """False if the rollouts should wait for the sidecar. Otherwise they fit, or have lost their text."""
        closing = self._spool_by is not None
        if self._spool_by is not None and time.monotonic() > self._spool_by:
            batches.drop_text("closed")
        if not (self.outbox.full and batches.has_text):
            return True
        # One step may always wait, whatever its size: the trainer has just held it.
        one_step = batches.step == self._rollouts[-1][1].step
        little = self._waiting_rows * self._bytes_per_row < MAX_WAITING_BYTES and not self.connection.down
        if (one_step or little) and not closing:
            return False
        self.outbox.spill()
        if self.outbox.full:
            batches.drop_text("spool_full")
        return True

    def _encode_rollouts(self, batches: RolloutBatches, attempt: wire.Attempt | None) -> None:
        rows = batches.rows_left
        size = self.outbox.add_batch(batches, attempt)
        rows -= batches.rows_left
        if batches.has_text:
            self._bytes_per_row = size // rows
        if self._messages:
            self._bytes_ahead_of_message += size
        with self.outbox.changed, self._posting:
            self._waiting_rows -= rows
            if not batches.rows_left:
                self._rollouts.popleft()
                self.outbox.changed.notify_all()

    def _accept(self, download: wire.Download) -> None:
        self._wake.put(None)
        with self._posting:
            self.unread_steps = list(download.unread_steps)
            if download.attempt != self.attempt:
                self.attempt, self.verdict_before_attempt = download.attempt, self.verdict
            if download.HasField("verdict"):
                self._last_sent = download.verdict
            # Until the sidecar has the resume, it speaks of the attempt that was abandoned.
            if self._resumes_waiting or self.outbox.durable_through < self._resume_number:
                return
            verdict = before = self.verdict
            if self._last_sent is not None and self._last_sent is not self.latest:
                self.latest, verdict = self._last_sent, Verdict.from_wire(self._last_sent)
                self.heard.append(verdict)
            self.verdict = verdict.with_warnings(download.warnings)
        # A loop that only asks `should_stop()` would otherwise take this for a healthy run.
        if verdict.unguarded and (not before.unguarded or verdict.headline != before.headline):
            log.warning("holdlight: %s", verdict.headline)
        known = {warning.kind for warning in before.warnings}
        for warning in download.warnings:
            if warning.kind not in known:
                log.warning("holdlight: %s", warning.text)


def spool_only(
    address: str,
    run_id: str,
    info: wire.RunInfo,
    posted: RolloutBatches | Message,
    attempt: wire.Attempt | None,
) -> None:
    """Leave one call in the spool for another process to deliver, since gRPC does not survive a fork."""
    outbox = Outbox(address, run_id, info)
    if isinstance(posted, RolloutBatches):
        while posted.rows_left:
            outbox.spill()
            if outbox.full:
                posted.drop_text("spool_full")
            outbox.add_batch(posted, attempt)
    else:
        outbox.add(posted if isinstance(posted, wire.Upload) else posted(), attempt)
    outbox.close()
