"""Everything that happens behind a `Run`: encoding, delivery, and the latest verdict."""

import logging
import queue
import threading
import time
import uuid
from collections.abc import Callable, Iterable

from holdlight.connection import Connection
from holdlight.outbox import Outbox
from holdlight.uploader import STALL_SECONDS, CheckpointUploader
from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import Verdict

# Rollouts waiting to be encoded. Only a stalled disk or a loop that does nothing else gets this far ahead.
MAX_WAITING_ROLLOUTS = 1_000_000
CLOSE_SECONDS = 5.0

log = logging.getLogger("holdlight")


def new_outbox(address: str, run_id: str, info: wire.RunInfo) -> Outbox:
    return Outbox(address, wire.Hello(sender=uuid.uuid4().hex, run_id=run_id, run=info))


class BackgroundSender:
    def __init__(self, address: str, run_id: str, info: wire.RunInfo) -> None:
        self.latest: wire.Verdict | None = None
        self.verdict = Verdict()
        self.unread_steps: list[int] = []
        self.outbox = new_outbox(address, run_id, info)
        self._jobs: queue.SimpleQueue[tuple[Iterable[wire.Upload], int] | None] = queue.SimpleQueue()
        # Each counter has one writer: `_posted` and the next two under `_posting`, the rest the encoder.
        self._posting = threading.RLock()
        self._posted = self._posted_rollouts = self._refused_rollouts = 0
        self._encoded = self._encoded_rollouts = self._reported_refusals = 0
        self._resume_job = self._resume_number = self._judged_job = 0
        self._uploader = CheckpointUploader(address, self.outbox)
        self.connection = Connection(address, self.outbox, self._accept)
        threading.Thread(target=self._encode, name="holdlight-encode", daemon=True).start()

    def post(self, uploads: Iterable[wire.Upload], rollouts: int = 0) -> None:
        """Never blocks. `uploads` is consumed in the background."""
        with self._posting:
            if rollouts and self._posted_rollouts - self._encoded_rollouts > MAX_WAITING_ROLLOUTS:
                self._refused_rollouts += rollouts
                return
            self._jobs.put((uploads, rollouts))
            self._posted += 1
            self._posted_rollouts += rollouts
            if not rollouts:
                self._judged_job = self._posted

    def has_judged(self, step: int) -> bool:
        """Whether the sidecar has this process's checkpoints and scores, and has read all up to `step`."""
        return (
            self._encoded >= self._judged_job
            and self.outbox.durable_through >= self.outbox.last_judged_number
            and all(unread > step for unread in self.unread_steps)
        )

    def resume(self, step: int) -> None:
        with self._posting:
            self._resume_job = self._posted + 1
            self.latest = None
            self.verdict = Verdict(reason="resumed", summary=f"Resumed from step {step}.")
            self.post([wire.Upload(resume=wire.Resume(step=step))])

    def wait_for(self, done: Callable[[], bool], timeout: float | None) -> bool:
        with self.outbox.changed:
            return self.outbox.changed.wait_for(done, timeout)

    def flush(self, timeout: float | None, *, closing: bool = False) -> bool:
        """When `closing`, it waits neither for checkpoints' files nor for a sidecar that is down."""
        posted = self._posted
        deadline = None if timeout is None else time.monotonic() + timeout
        if not self.wait_for(lambda: self._encoded >= posted, timeout):
            return False
        last = self.outbox.last_number
        self.wait_for(
            lambda: (
                self.outbox.durable_through >= last or self.connection.down
                if closing
                else self.outbox.settled(last)
            ),
            None if deadline is None else deadline - time.monotonic(),
        )
        return self.wait_for(lambda: self.outbox.settled(last), 0)

    def close(self, timeout: float | None) -> None:
        try:
            began = time.monotonic()
            self.flush(CLOSE_SECONDS if timeout is None else timeout, closing=True)
            if timeout is None:
                self._see_files_off(began)
        finally:  # Ctrl-C ends the wait, and must not cost the spool
            self._jobs.put(None)
            self.wait_for(lambda: self._encoded >= self._posted, timeout=30)
            self._uploader.close()
            self.connection.close()
            if self._uploader.needed and not self.wait_for(lambda: not self.outbox.holds_files, 0):
                log.warning("holdlight: a checkpoint is still unsent; the next client started here sends it")
            self.outbox.close()

    def _see_files_off(self, moved_at: float) -> None:
        """Wait while a checkpoint is on its way. Without a shared disk, wait out a sidecar's restart too."""
        said = False
        while not self.wait_for(lambda: not self.outbox.holds_files, 0.1):
            moved_at = max(moved_at, self.outbox.advanced_at, self._uploader.moved_at)
            patience = (
                STALL_SECONDS if self._uploader.needed else 0 if self.connection.down else CLOSE_SECONDS
            )
            if time.monotonic() - moved_at > patience:
                return
            if not said and self._uploader.needed:
                log.warning("holdlight: waiting for the last checkpoint to reach the sidecar")
                said = True

    def _encode(self) -> None:
        while True:
            try:
                job = self._jobs.get(timeout=1)
            except queue.Empty:
                pass
            else:
                if job is None:
                    return
                self._enqueue(*job)
            if self.connection.down:
                self.outbox.spill()

    def _enqueue(self, uploads: Iterable[wire.Upload], rollouts: int) -> None:
        try:
            for upload in uploads:
                self.outbox.add(upload)
        except Exception:
            log.exception("holdlight: could not encode %d rollouts", rollouts)
            self.outbox.report_dropped(rollouts, "not_encodable")
        if unreported := self._refused_rollouts - self._reported_refusals:
            self._reported_refusals += unreported
            self.outbox.report_dropped(unreported, "client_overrun")
        with self.outbox.changed:
            self._encoded_rollouts += rollouts
            if self._encoded + 1 == self._resume_job:
                self._resume_number = self.outbox.last_number
            self._encoded += 1
            self.outbox.changed.notify_all()

    def _accept(self, download: wire.Download) -> None:
        with self._posting:
            self.unread_steps = list(download.unread_steps)
            known = {warning.kind for warning in self.verdict.warnings}
            # Until the sidecar has the resume, it speaks of the attempt that was abandoned.
            if self._encoded < self._resume_job or self.outbox.durable_through < self._resume_number:
                return
            verdict = self.verdict
            if download.HasField("verdict"):
                self.latest, verdict = download.verdict, Verdict.from_wire(download.verdict)
            self.verdict = verdict.with_warnings(download.warnings)
        for warning in download.warnings:
            if warning.kind not in known:
                log.warning("holdlight: %s", warning.text)
