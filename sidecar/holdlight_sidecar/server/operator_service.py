"""The calls that the views make."""

import asyncio
import json
import threading
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import TypeVar

import grpc
import pyarrow as pa

from holdlight.v1 import operator_pb2 as operator
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.archive import drop_archived_text
from holdlight_sidecar.log.reader import LogDamaged
from holdlight_sidecar.log.schema import Archive
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.reads.reader import Reader
from holdlight_sidecar.recording import acknowledge_in
from holdlight_sidecar.runs.status import status
from holdlight_sidecar.server.access import Access
from holdlight_sidecar.server.changes import EVERYTHING, Changes
from holdlight_sidecar.server.trainer_service import Context

CHUNK_BYTES = 4 * 2**20
QUERY_THREADS = 8
Item = TypeVar("Item")


@dataclass
class OperatorService:
    journal: Journal
    access: Access
    changes: Changes
    reader: Reader | None

    def __post_init__(self) -> None:
        # Threads of their own, so that slow queries hold up no upload and no status.
        self._query_threads = ThreadPoolExecutor(QUERY_THREADS, "query")

    async def Status(self, request: operator.StatusRequest, context: Context) -> operator.StatusReply:
        await self.access.require("operator", context)
        return await asyncio.to_thread(self._status)

    async def Query(
        self, request: operator.QueryRequest, context: Context
    ) -> AsyncIterator[operator.QueryChunk]:
        await self.access.require("operator", context)
        try:
            query = self.journal.log.query(request.sql, json.loads(request.parameters or "[]"))
            try:
                async for chunk in self._off_the_loop(chunk for batch in query for chunk in _chunks(batch)):
                    yield chunk
            finally:
                # The caller may have gone while DuckDB works. All of the query threads may be busy too.
                threading.Thread(target=query.close, name="query", daemon=True).start()
        except LogDamaged as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        except ValueError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error)[:2000])
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")

    async def Subscribe(
        self, request: operator.SubscribeRequest, context: Context
    ) -> AsyncIterator[operator.Records]:
        await self.access.require("operator", context)
        seq = request.after_seq
        with self.changes.watch(EVERYTHING) as changed:
            while True:
                async for records in self._off_the_loop(self.journal.log.records(seq)):
                    seq = records[-1].seq
                    yield operator.Records(records=records)
                if not request.follow:
                    return
                await changed.wait()
                changed.clear()

    async def Acknowledge(
        self, request: operator.AcknowledgeRequest, context: Context
    ) -> operator.AcknowledgeReply:
        await self.access.require("operator", context)
        try:
            return operator.AcknowledgeReply(
                run=await asyncio.to_thread(acknowledge_in, self.journal, request)
            )
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")

    async def Append(self, request: operator.AppendRequest, context: Context) -> operator.AppendReply:
        await self.access.require("operator", context)
        try:
            stored = await asyncio.to_thread(self.journal.operate, request.events)
            return operator.AppendReply(stored=bool(stored))
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")

    async def DropArchivedText(
        self, request: operator.DropArchivedTextRequest, context: Context
    ) -> operator.DropArchivedTextReply:
        await self.access.require("operator", context)
        archive = Archive(request.first_seq, request.last_seq, request.path)
        try:
            dropping = self._query_threads.submit(drop_archived_text, self.journal.log, archive)
            return operator.DropArchivedTextReply(log_bytes=await asyncio.wrap_future(dropping))
        except InputError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except (WriteFailed, OSError) as error:
            await context.abort(
                grpc.StatusCode.RESOURCE_EXHAUSTED, f"the sidecar cannot copy its log ({error})"
            )

    async def _off_the_loop(self, items: Iterator[Item]) -> AsyncIterator[Item]:
        loop = asyncio.get_running_loop()
        while (
            item := await loop.run_in_executor(self._query_threads, lambda: next(items, None))
        ) is not None:
            yield item

    def _status(self) -> operator.StatusReply:
        return self.journal.snapshot(
            lambda state: status(state, self.reader.protocols if self.reader else None)
        )


def _chunks(batch: pa.RecordBatch) -> Iterator[operator.QueryChunk]:
    if batch.nbytes > CHUNK_BYTES and batch.num_rows > 1:
        yield from _chunks(batch.slice(0, batch.num_rows // 2))
        yield from _chunks(batch.slice(batch.num_rows // 2))
        return
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    yield operator.QueryChunk(arrow=sink.getvalue().to_pybytes())
