"""One way for every view to read a log, whether a sidecar is writing it or not."""

import json
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import grpc
import pyarrow as pa

from holdlight.channel import authorization, open_channel, split_address
from holdlight.v1 import operator_pb2 as operator
from holdlight.v1.events_pb2 import Event, Record
from holdlight.v1.operator_pb2_grpc import OperatorServiceStub
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.log.database import LogBusy, LogDamaged
from holdlight_sidecar.log.folder import DataFolder
from holdlight_sidecar.log.reader import LogReader
from holdlight_sidecar.runs.fold import fold
from holdlight_sidecar.runs.status import status

STARTUP_SECONDS = 60
CALL_SECONDS = 30


class Unreachable(InputError):
    """The sidecar does not answer. It may be restarting."""


class Source(ABC):
    @abstractmethod
    def status(self) -> operator.StatusReply: ...

    def checkpoints(self) -> str:
        """The folder of those that the sidecar keeps."""
        return self.status().checkpoints

    @abstractmethod
    def batches(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatch]:
        """The rows of one read-only statement, in at least one batch."""

    @abstractmethod
    def records(self, after_seq: int = 0) -> Iterator[Sequence[Record]]:
        """What is in the log so far."""

    def query(self, sql: str, parameters: Sequence[object] = ()) -> pa.Table:
        return pa.Table.from_batches(list(self.batches(sql, parameters)))


class FileSource(Source):
    """A log with no sidecar. It is open only during a query, so that one can start."""

    def __init__(self, folder: DataFolder) -> None:
        self.folder = folder

    def status(self) -> operator.StatusReply:
        return status(fold(self.records(), self.checkpoints()))

    def checkpoints(self) -> str:
        return str(self.folder.checkpoints.resolve())

    def batches(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatch]:
        with LogReader.open(self.folder.database) as log:
            yield from log.query(sql, parameters)

    def records(self, after_seq: int = 0) -> Iterator[Sequence[Record]]:
        with LogReader.open(self.folder.database) as log:
            yield from log.records(after_seq)


class LiveSource(Source):
    def __init__(self, address: str, channel: grpc.Channel) -> None:
        self.address = address
        self._stub = OperatorServiceStub(channel)

    def status(self) -> operator.StatusReply:
        with self._call() as metadata:
            reply: operator.StatusReply = self._stub.Status(operator.StatusRequest(), CALL_SECONDS, metadata)
        return reply

    def batches(self, sql: str, parameters: Sequence[object] = ()) -> Iterator[pa.RecordBatch]:
        request = operator.QueryRequest(sql=sql, parameters=json.dumps(list(parameters)))
        with self._call() as metadata:
            for chunk in self._stub.Query(request, metadata=metadata):
                yield from pa.ipc.open_stream(chunk.arrow)

    def records(self, after_seq: int = 0, *, follow: bool = False) -> Iterator[Sequence[Record]]:
        """With `follow`, goes on as events are logged, until the channel is closed."""
        request = operator.SubscribeRequest(after_seq=after_seq, follow=follow)
        with self._call() as metadata:
            for batch in self._stub.Subscribe(request, metadata=metadata):
                yield batch.records

    def acknowledge(self, request: operator.AcknowledgeRequest) -> operator.RunStatus:
        with self._call() as metadata:
            run: operator.RunStatus = self._stub.Acknowledge(request, CALL_SECONDS, metadata).run
        return run

    def append(self, events: Sequence[Event]) -> bool:
        with self._call() as metadata:
            return bool(
                self._stub.Append(operator.AppendRequest(events=events), CALL_SECONDS, metadata).stored
            )

    def drop_archived_text(self, request: operator.DropArchivedTextRequest) -> int:
        """Returns the log's new size in bytes."""
        with self._call() as metadata:
            return int(self._stub.DropArchivedText(request, metadata=metadata).log_bytes)

    @contextmanager
    def _call(self) -> Iterator[tuple[tuple[str, str], ...]]:
        try:
            yield authorization("operator")
        except grpc.RpcError as error:
            gone = (grpc.StatusCode.UNAVAILABLE, grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED)
            if error.code() in gone:
                raise Unreachable(f"no sidecar answers at {self.address}; --data DIR reads its log") from None
            kind = LogDamaged if error.code() == grpc.StatusCode.DATA_LOSS else InputError
            raise kind(str(error.details())) from None


@contextmanager
def open_source(data: Path, address: str | None = None) -> Iterator[Source]:
    """The sidecar at `address`, else the one that is writing `data`, else the log in `data`."""
    folder = DataFolder(data)
    local = not address
    address = address or _writer_address(folder)
    if address is None:
        yield FileSource(folder)
        return
    try:
        split_address(address)
        channel = open_channel(address, local=local)
    except (ValueError, OSError) as error:
        raise InputError(str(error)) from None
    with channel:
        yield LiveSource(address, channel)


def _writer_address(folder: DataFolder) -> str | None:
    deadline = time.monotonic() + STARTUP_SECONDS
    while (address := folder.live_address()) == "":
        if time.monotonic() > deadline:
            raise LogBusy(f"{folder.path}: its sidecar is still starting; try again shortly")
        time.sleep(0.05)
    return address
