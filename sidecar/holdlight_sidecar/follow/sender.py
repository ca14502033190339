"""The follower sends each file or checkpoint once, one at a time, in the attempt that it belongs to."""

import logging
import shutil
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import grpc

from holdlight.channel import authorization, open_channel
from holdlight.connection import deliver_abandoned
from holdlight.integrations.reporting import announce
from holdlight.outbox import Place
from holdlight.run import Run
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.follow.folder import Found
from holdlight_sidecar.follow.notes import Notes
from holdlight_sidecar.follow.progress import Ended, Entry, Took
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.source import LiveSource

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
class Sender:
    """Turns what a scan found into uploads, and notes each before it is sent."""

    link: Link
    notes: Notes
    every: int
    wait_until: Callable[[Callable[[float], object]], None]
    say: Callable[..., None]

    def take(self, found: Found) -> bool:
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
                self._rollouts(found, start=known.item.size)
            return False
        if progress.is_leftover(item):
            log.warning("holdlight: %s is older than the steps before it, and is left out", item.path)
            self.notes.add(Took(item, "", counts=False))
            return False
        if resumed := progress.resume_shown_by(item):
            self._deliver(resumed, lambda: self.link.resume(resumed.step))
            self.say("resumed", step=resumed.step, path=item.path)
        if not found.saved:
            self._rollouts(found, start=0)
            return False
        last = progress.last_announced_step()
        if last is not None and item.step < last + self.every:
            self.notes.add(Took(item, found.digest(item.size)))
            return False
        self.announce(found)
        return True

    def announce(self, found: Found) -> None:
        saved, scratch = found.saved, self.notes.folder / "adapter"
        assert saved
        took = Took(found.item, found.digest(found.item.size), announced=True)
        self._deliver(took, lambda: announce(self.link, saved, scratch))
        shutil.rmtree(scratch, ignore_errors=True)
        self.say("checkpoint", step=saved.step, path=str(saved.folder), trainer=saved.layout.trainer)

    def end(self, failure: str) -> None:
        if not self.notes.progress.ended:
            self._deliver(Ended(True), partial(self.link.end, failure))

    def _rollouts(self, found: Found, start: int) -> None:
        item, count = found.item, 0
        for batch in found.batches(start):
            # Only a note for all of the file may spare it another look.
            read = replace(item, size=batch.end, stamp=item.stamp if batch.end == item.size else "")
            took = Took(read, found.digest(batch.end))
            if columns := batch.columns:
                self._deliver(took, partial(self.link.rollouts, item.step, **columns))
                count += len(columns["prompts"])
            else:
                self.notes.add(took)
        if count:
            self.say("rollouts", step=item.step, path=item.path, count=count)
        elif start == item.size > 0:
            self.notes.add(Took(item, found.digest(start)))

    def _deliver(self, entry: Entry, send: Callable[[], None]) -> None:
        self.notes.add(entry, self.link.next_place)
        send()
        self.wait_until(self.link.is_durable)
