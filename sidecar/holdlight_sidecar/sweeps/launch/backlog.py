"""A launcher's events on their way to the log. They wait on disk, so that no finished seed is forgotten."""

import json
import uuid
from collections import deque
from contextlib import suppress
from itertools import count
from pathlib import Path

import grpc

from holdlight.channel import open_channel
from holdlight.connection import deliver_abandoned
from holdlight.v1.events_pb2 import Event
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import Reached
from holdlight_sidecar.source import Unreachable


class Backlog:
    """The backlog holds a launcher's events until the sidecar has them."""

    def __init__(self, sidecar: Reached, file: Path) -> None:
        self._sidecar, self._file = sidecar, file
        # Numbered, so that an event sent again after an outage is stored once.
        self._sender, self._numbers = f"sweep {uuid.uuid4().hex}", count(1)
        self._events: deque[Event] = deque()

    def recover(self) -> None:
        """Logs what an earlier launcher could not, and what its seeds spooled for its sidecar's address."""
        try:
            address, events = json.loads(self._file.read_text())
        except (OSError, ValueError):
            return
        self._deliver_spools(address)
        for each in events:
            self._sidecar.source.append([Event.FromString(bytes.fromhex(each))])
        self._file.unlink()

    def post(self, event: Event) -> None:
        event.sender, event.number = self._sender, next(self._numbers)
        self._events.append(event)
        waiting = [each.SerializeToString().hex() for each in self._events]
        with suppress(OSError):
            self._file.write_text(json.dumps([self._sidecar.source.address, waiting]))

    def flush(self) -> None:
        """Raises InputError, and keeps the rest, if the sidecar does not take them."""
        if not self._events:
            return
        # What a trainer left in its spool comes before its exit.
        self._deliver_spools(self._sidecar.source.address)
        while self._events:
            self._sidecar.source.append([self._events[0]])
            self._events.popleft()
        with suppress(OSError):
            self._file.unlink()

    def _deliver_spools(self, spooled_for: str) -> None:
        address = self._sidecar.source.address
        try:
            with open_channel(address, local=bool(self._sidecar.folder)) as channel:
                deliver_abandoned(spooled_for, channel)
        except grpc.RpcError as error:
            kind = Unreachable if error.code() == grpc.StatusCode.UNAVAILABLE else InputError
            raise kind(f"{address} does not take a seed's last events ({error.code().name})") from None
