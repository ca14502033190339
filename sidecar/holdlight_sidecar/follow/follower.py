"""The loop of `holdlight follow`: look, send, listen.

It sends each file or checkpoint once, one at a time, in the attempt that it belongs to.
"""

import logging
import shutil
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass, field, replace
from functools import partial

import grpc

from holdlight.channel import authorization, open_channel
from holdlight.connection import deliver_abandoned
from holdlight.integrations.reporting import announce
from holdlight.outbox import Place
from holdlight.run import Run
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub
from holdlight.verdict import Verdict
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.follow.folder import Found, TrainerFolder, checkpoint_in
from holdlight_sidecar.follow.notes import Ended, Entry, Held, Note, Notes, Took
from holdlight_sidecar.follow.processes import HoldCommand, Trainer
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.source import LiveSource

POLL_SECONDS = 0.5
# Once training is over, a sidecar that stays away this long is given up on.
PATIENCE_SECONDS = 15.0

log = logging.getLogger("holdlight")


class Link(Run):
    """A follower's handle on its run. Unlike a trainer, it comes and goes within one attempt."""

    def __init__(self, address: str, run_id: str, info: wire.RunInfo, place: Place | None = None) -> None:
        self._first_place = place
        super().__init__(address, run_id, info.SerializeToString(), owner=False)

    @property
    def next_place(self) -> Place:
        """The place of the next upload, once everything before it is durable."""
        outbox = self._sender.outbox
        return Place(outbox.hello.sender, outbox.last_number)

    def resume(self, step: int) -> None:
        self._go_back(step)

    def end(self, failure: str) -> None:
        self._post(wire.Upload(end=wire.End(failure=failure)))

    def is_durable(self, timeout: float) -> bool:
        return self._sender.flush(timeout)


def durable_through(address: str, hello: wire.Hello) -> int:
    """The highest number that the sidecar has from that sender. Raises `grpc.RpcError`."""
    with open_channel(address) as channel:
        deliver_abandoned(address, channel)
        stream = TrainerServiceStub(channel).Stream
        replies = stream(iter([wire.Upload(hello=hello)]), metadata=authorization("trainer"))
        return int(max(reply.durable_through for reply in replies))


def has_no_engine(address: str) -> bool:
    """False too where that cannot be asked, as with only the trainer's token."""
    try:
        with open_channel(address) as channel:
            return bool(LiveSource(address, channel).status().engine == NO_ENGINE)
    except (InputError, OSError, grpc.RpcError):
        return False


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
                self._announce(found)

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
                announced = self._send(found)
            except (OSError, ValueError, TypeError) as error:
                self._warn_once(f"{found.item.path} cannot be read: {error}")
                continue
            if announced and in_order:
                self._await_verdict()
            elif announced and self.trainer:
                self._heed_from = min(found.item.step, self._heed_from or found.item.step)

    def _send(self, found: Found) -> bool:
        """Returns whether it announced a checkpoint. Raises OSError or ValueError if the files change."""
        item, progress = found.item, self.notes.progress
        known = progress.attempt[item.kind].get(item.path)
        if found.saved and not found.files and (item.path in progress.seen or progress.resume_shown_by(item)):
            return False  # rotation has begun to delete it
        if found.history and progress.resume_shown_by(item):
            return False  # TRL writes its last table twice, so only its checkpoints can show a resume
        if known and found.digest(known.item.size) == known.digest and (known.item.size or not found.saved):
            if found.saved:
                self.notes.add(replace(known, item=item))
            else:
                self._send_rollouts(found, start=known.item.size)
            return False
        if progress.is_leftover(item):
            log.warning("holdlight: %s is older than the steps before it, and is left out", item.path)
            self.notes.add(Took(item, "", counts=False))
            return False
        if resumed := progress.resume_shown_by(item):
            self._deliver(resumed, lambda: self._link.resume(resumed.step))
            self.say("resumed", step=resumed.step, path=item.path)
        if not found.saved:
            self._send_rollouts(found, start=0)
            return False
        last = progress.last_announced_step()
        if last is not None and item.step < last + self.every:
            self.notes.add(Took(item, found.digest(item.size)))
            return False
        self._announce(found)
        return True

    def _announce(self, found: Found) -> None:
        saved, scratch = found.saved, self.notes.folder / "adapter"
        assert saved
        took = Took(found.item, found.digest(found.item.size), announced=True)
        self._deliver(took, lambda: announce(self._link, saved, scratch))
        shutil.rmtree(scratch, ignore_errors=True)
        self.say("checkpoint", step=saved.step, path=str(saved.folder), trainer=saved.layout.trainer)

    def _send_rollouts(self, found: Found, start: int) -> None:
        item, count = found.item, 0
        for batch in found.batches(start):
            # Only a note for all of the file may spare it another look.
            read = replace(item, size=batch.end, stamp=item.stamp if batch.end == item.size else "")
            took = Took(read, found.digest(batch.end))
            if columns := batch.columns:
                self._deliver(took, partial(self._link.rollouts, item.step, **columns))
                count += len(columns["prompts"])
            else:
                self.notes.add(took)
        if count:
            self.say("rollouts", step=item.step, path=item.path, count=count)
        elif start == item.size > 0:
            self.notes.add(Took(item, found.digest(start)))

    def _deliver(self, entry: Entry, send: Callable[[], None]) -> None:
        """Notes an upload, sends it, and waits until it is durable."""
        self.notes.add(entry, self._link.next_place)
        send()
        self._wait_until(self._link.is_durable)

    def _finish(self) -> None:
        progress, scanned = self.notes.progress, self.folder.scan()
        self._take(scanned, in_order=self.once)
        last = progress.latest("checkpoint")
        for found in scanned:
            if last and not last.announced and found.item == last.item:
                self._announce(found)
            elif found.saved and found.item.path not in progress.seen:
                log.warning("holdlight: %s was never finished, and is left out", found.item.path)
        failure = self.trainer.failure() if self.trainer else ""
        if not progress.ended:
            self._deliver(Ended(True), partial(self._link.end, failure))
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
