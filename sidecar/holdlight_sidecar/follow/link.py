"""The follower's line to the sidecar: one upload at a time, each with a place that can be looked up later."""

import grpc

from holdlight.channel import authorization, open_channel
from holdlight.connection import deliver_abandoned
from holdlight.outbox import Place
from holdlight.run import Run
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.trainer_pb2_grpc import TrainerServiceStub
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.runs.state import NO_ENGINE
from holdlight_sidecar.source import LiveSource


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
