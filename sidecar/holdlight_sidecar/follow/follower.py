"""The loop of `holdlight follow`: look, send, listen."""

import logging
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field

import grpc

from holdlight.v1 import trainer_pb2 as wire
from holdlight.verdict import Verdict
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.follow.folder import Found, TrainerFolder, checkpoint_in
from holdlight_sidecar.follow.notes import Note, Notes
from holdlight_sidecar.follow.processes import HoldCommand, Trainer
from holdlight_sidecar.follow.progress import Held, Took
from holdlight_sidecar.follow.sender import Link, Sender, durable_through, has_no_engine

POLL_SECONDS = 0.5
# Once training is over, a sidecar that stays away this long is given up on.
PATIENCE_SECONDS = 15.0

log = logging.getLogger("holdlight")


@dataclass
class Follower:
    """Follows one trainer's folder until training is over, and acts on the verdicts."""

    folder: TrainerFolder
    address: str
    info: wire.RunInfo
    notes: Notes
    say: Callable[..., None]
    every: int = 1
    once: bool = False
    trainer: Trainer | None = None
    on_hold: HoldCommand | None = None
    on_stop: HoldCommand | None = None
    stop_on_hold: bool = False
    verdict: Verdict = field(default_factory=Verdict)
    """The latest that was heard."""

    def run(self) -> None:
        backlog = self.folder.scan()
        self._caught_up = False
        self._warned: set[str] = set()
        # A hold from before the launch must not stop a trainer that was launched to undo it.
        self._heed_from = None if self.trainer else 0
        if self.trainer:
            self.trainer.start()
        if lacking := self.notes.recall(self._durable_through):
            self._repeat_checkpoint(lacking, backlog)
        with closing(Link(self.address, self.notes.run_id, self.info)) as self._link:
            self._sender = Sender(self._link, self.notes, self.every, self._wait_until, self.say)
            self._await_verdict()
            self._take(backlog, in_order=True)
            self._caught_up = not self.once
            while not self._training_is_over():
                began = time.monotonic()
                self._take(self.folder.scan())
                self._listen()
                # A slow file system is not kept busy.
                time.sleep(max(POLL_SECONDS, min(10 * (time.monotonic() - began), 5)))
            self._finish()

    def _repeat_checkpoint(self, note: Note, scanned: Sequence[Found]) -> None:
        """Send it under its old number, as the sidecar may still be copying what a killed follower sent."""
        if not (isinstance(note.entry, Took) and note.entry.announced):
            return
        if found := next((each for each in scanned if each.item == note.entry.item), None):
            with closing(Link(self.address, self.notes.run_id, self.info, note.place)) as self._link:
                Sender(self._link, self.notes, self.every, self._wait_until, self.say).announce(found)

    def _training_is_over(self) -> bool:
        return self.once or bool(self.trainer and self.trainer.has_exited())

    def _take(self, scanned: Sequence[Found], *, in_order: bool = False) -> None:
        """`in_order` waits for each verdict, since the sidecar would skip to the newest checkpoint."""
        for listed in scanned:
            if self.notes.progress.is_unchanged(listed.item):
                continue
            # The scan may be many reads old.
            found = checkpoint_in(listed.saved.folder) if listed.saved else listed
            if found is None or found.item != listed.item:
                continue
            if found.saved and not found.saved.is_complete(trainer_gone=self._training_is_over()):
                continue
            try:
                announced = self._sender.take(found)
            except (OSError, ValueError, TypeError) as error:
                self._warn_once(f"{found.item.path} cannot be read: {error}")
                continue
            if announced and in_order:
                self._await_verdict()
            elif announced and self.trainer:
                self._heed_from = min(found.item.step, self._heed_from or found.item.step)

    def _finish(self) -> None:
        progress, scanned = self.notes.progress, self.folder.scan()
        self._take(scanned, in_order=self.once)
        last = progress.latest("checkpoint")
        for found in scanned:
            if last and not last.announced and found.item == last.item:
                self._sender.announce(found)
            elif found.saved and found.item.path not in progress.seen:
                log.warning("holdlight: %s was never finished, and is left out", found.item.path)
        self._sender.end(self.trainer.failure() if self.trainer else "")
        if not (self.trainer and self.trainer.exit_code()):
            self._await_verdict()
        self._caught_up = True
        self._listen()

    def _await_verdict(self) -> None:
        step = self.notes.progress.last_announced_step()
        if step is None:
            return

        def is_answered(timeout: float) -> bool:
            if has_no_engine(self.address):
                self._warn_once("the sidecar has no --model, so it records checkpoints and reads none")
                return True
            return bool(self._link.wait(step, timeout))

        self._wait_until(is_answered)

    def _wait_until(self, done: Callable[[float], object]) -> None:
        heard_at = time.monotonic()
        while not done(POLL_SECONDS):
            self._listen()
            if not self._link.verdict.stale:
                heard_at = time.monotonic()
            self._give_up_after(heard_at)
        self._listen()

    def _durable_through(self, sender: str) -> int:
        hello, began = wire.Hello(sender=sender, run_id=self.notes.run_id, run=self.info), time.monotonic()
        while True:
            try:
                return durable_through(self.address, hello)
            except grpc.RpcError as error:
                self._warn_once(f"waiting for the sidecar at {self.address} ({error.code().name})")
            self._give_up_after(began)
            time.sleep(POLL_SECONDS)

    def _give_up_after(self, heard_at: float) -> None:
        if self._training_is_over() and time.monotonic() - heard_at > PATIENCE_SECONDS:
            raise InputError(
                f"no sidecar answers at {self.address}; start one, then follow this folder with --once"
            )

    def _listen(self) -> None:
        verdict = self._link.verdict
        if verdict.step is None or verdict.stale:
            return
        if verdict != self.verdict:
            self.verdict = verdict
            self.say("verdict", **asdict(verdict))
        before = self.notes.progress.held
        # A hold among old checkpoints may have been lifted by those still to be read.
        heeded = self._caught_up and self._heed_from is not None and verdict.step >= self._heed_from
        now = Held(
            holding=verdict.hold and (before.holding or (heeded and bool(self.on_hold))),
            stopping=verdict.stop and (before.stopping or (heeded and bool(self.on_stop))),
        )
        if now != before:
            self.notes.add(now)
        if self.on_hold and now.holding and not before.holding:
            self.on_hold.start(self.info.name, self.notes.run_id, verdict)
        if self.on_stop and now.stopping and not before.stopping:
            self.on_stop.start(self.info.name, self.notes.run_id, verdict)
        if heeded and verdict.stop and self.stop_on_hold and self.trainer:
            self.trainer.stop()

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            self._warned.add(message)
            log.warning("holdlight: %s", message)
