"""The calls that a trainer makes."""

import asyncio
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import Any

import grpc

from holdlight.staging import is_url, unstage
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import Record
from holdlight_sidecar.checkpoints.failure import BadCheckpoint
from holdlight_sidecar.checkpoints.incoming import Damaged
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.runs.state import Checkpoint, RunState
from holdlight_sidecar.server.access import Access
from holdlight_sidecar.server.changes import Changes, next_change
from holdlight_sidecar.server.checkpoint_transfers import LOOK_SECONDS, Arrivals, awaited, is_awaited
from holdlight_sidecar.server.ingest import Ingest, Rejected, check_hello, run_started

HEARTBEAT_SECONDS = 1.5
MAX_RUNS = 10_000
# What one stream may have waiting for the disk. Past either, gRPC's flow control slows its sender.
UPLOADS_IN_FLIGHT = 1024
BYTES_IN_FLIGHT = 4 * 2**20
# While all streams together have less than this waiting, one may have more, so that commits are large.
SHARED_BYTES_IN_FLIGHT = 28 * 2**20
# Handing so small a batch to a thread costs more than taking it in.
SMALL_ROLLOUTS, SMALL_BYTES = 128, 2**17
CHUNK_BYTES = 2**20

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass
class TrainerService:
    journal: Journal
    ingest: Ingest
    access: Access
    changes: Changes
    arrivals: Arrivals

    async def Stream(
        self, uploads: AsyncIterator[wire.Upload], context: Context
    ) -> AsyncIterator[wire.Download]:
        await self.access.require("trainer", context)
        hello = (await anext(uploads, wire.Upload())).hello
        try:
            check_hello(hello)
            if len(self.journal.state.runs) >= MAX_RUNS and hello.run_id not in self.journal.state.runs:
                raise Rejected(f"the sidecar's log has {MAX_RUNS:,} runs; start it on a new --data folder")
            epoch = self.journal.epoch
            await asyncio.wrap_future(self.journal.submit([run_started(hello)], epoch))
            run = self.journal.state.runs[hello.run_id]
            async for download in self._converse(run, hello.sender, uploads, epoch):
                yield download
        except Rejected as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")

    async def Fetch(self, request: wire.FetchRequest, context: Context) -> AsyncIterator[wire.FileChunk]:
        await self.access.require("trainer", context)
        run = self.journal.state.runs.get(request.run_id)
        checkpoint = run.checkpoints.get(request.checkpoint_id) if run else None
        while run and checkpoint and is_awaited(run, checkpoint):
            await asyncio.sleep(LOOK_SECONDS)
        if checkpoint is None or not checkpoint.announced.folder:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it keeps no weights of this run under that id")
        try:
            for path in sorted(self.ingest.store.path(checkpoint.announced).iterdir()):
                with path.open("rb") as file:
                    while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                        yield wire.FileChunk(name=path.name, data=data)
            self.ingest.store.check(checkpoint.announced)
        except (OSError, BadCheckpoint) as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))

    async def Send(self, pieces: AsyncIterator[wire.Piece], context: Context) -> wire.Receipt:
        await self.access.require("trainer", context)
        manifest = (await anext(pieces, wire.Piece())).manifest
        if not (manifest.run_id and manifest.ticket):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "open with a manifest: run_id and ticket")
        run = self.journal.state.runs.get(manifest.run_id)
        sent = [each for each in awaited(run) if not is_url(each.announced.path)] if run else []
        checkpoint = next((each for each in sent if each.announced.awaited == manifest.ticket), None)
        try:
            if run and checkpoint:
                return await self._take_files(run, checkpoint, manifest, pieces)
        except Damaged as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")
        return wire.Receipt(done=True)

    async def _take_files(
        self,
        run: RunState,
        checkpoint: Checkpoint,
        manifest: wire.Manifest,
        pieces: AsyncIterator[wire.Piece],
    ) -> wire.Receipt:
        if manifest.skipped:
            await asyncio.to_thread(self.arrivals.skip, run, checkpoint)
            return wire.Receipt(done=True)
        problem: Exception | None = None
        try:
            if manifest.failure:
                raise BadCheckpoint(manifest.failure)
            with self.arrivals.receiving(checkpoint, manifest.sizes) as incoming:
                async for piece in pieces:
                    if not is_awaited(run, checkpoint):
                        return wire.Receipt(done=True)
                    self.arrivals.heard_from(run)
                    await asyncio.to_thread(incoming.write_checked, piece.chunk)
                if not incoming.verified:
                    return wire.Receipt(held=incoming.held)
        except (BadCheckpoint, OSError) as error:
            problem = error
        await asyncio.to_thread(self.arrivals.conclude, run, checkpoint, problem)
        return wire.Receipt(done=True)

    async def _converse(
        self, run: RunState, sender: str, uploads: AsyncIterator[wire.Upload], epoch: int
    ) -> AsyncIterator[wire.Download]:
        with self.changes.watch(run.id) as changed:
            receiving = asyncio.create_task(self._receive(run, sender, uploads, epoch))
            receiving.add_done_callback(lambda _: changed.set())
            told, notice = max(len(run.verdicts) - 1, 0), ""
            try:
                while True:
                    finished = receiving.done()
                    if self.journal.epoch != epoch:
                        raise WriteFailed
                    # In this order: a verdict must not be older than a resume that is acknowledged beside it.
                    durable = self.journal.acknowledged.get(sender, 0)
                    tickets = [each.announced.awaited for each in awaited(run)]
                    fresh = run.verdicts[told:]
                    told += len(fresh)
                    current = [verdict for verdict in fresh if verdict.attempt == run.attempt]
                    downloads = [wire.Download(verdict=verdict) for verdict in current] or [wire.Download()]
                    if run.notice != notice:
                        notice = downloads[0].notice = run.notice
                    for download in downloads:
                        download.durable_through = durable
                        download.awaited.extend(tickets)
                        yield download
                    if finished:
                        receiving.result()
                        return
                    await next_change(changed, HEARTBEAT_SECONDS)
            finally:
                receiving.cancel()

    async def _receive(
        self, run: RunState, sender: str, uploads: AsyncIterator[wire.Upload], epoch: int
    ) -> None:
        in_flight: deque[tuple[Future[list[Record]], int]] = deque()
        own_bytes = 0
        async for upload in uploads:
            if not upload.number:
                raise Rejected("each upload after the hello needs a number, from 1")
            if upload.number > self.journal.acknowledged.get(sender, 0):
                submit = partial(self._submit, run, sender, upload, epoch)
                small = (
                    0 < len(upload.rollouts.prompts) <= SMALL_ROLLOUTS and upload.ByteSize() <= SMALL_BYTES
                )
                in_flight.append(submit() if small else await asyncio.to_thread(submit))
                own_bytes += in_flight[-1][1]
            while in_flight and (
                in_flight[0][0].done()
                or len(in_flight) >= UPLOADS_IN_FLIGHT
                or (own_bytes >= BYTES_IN_FLIGHT and self.journal.backlog_bytes >= SHARED_BYTES_IN_FLIGHT)
            ):
                stored, size = in_flight.popleft()
                own_bytes -= size
                if not stored.done() or stored.exception():
                    await asyncio.wrap_future(stored)
        for stored, _ in in_flight:
            await asyncio.wrap_future(stored)

    def _submit(
        self, run: RunState, sender: str, upload: wire.Upload, epoch: int
    ) -> tuple[Future[list[Record]], int]:
        """Runs to its end even if the stream breaks, so a checkpoint that is being copied is not lost."""
        entries = self.ingest.entries(run, sender, upload)
        stored = self.journal.submit(entries, epoch)
        if upload.HasField("checkpoint") and stored.exception() is None:
            announced = entries[0].event.checkpoint_announced
            if not stored.result():
                self.ingest.store.remove(announced.folder)
            elif not announced.awaited:
                unstage(upload.checkpoint.staged_path)
        return stored, sum(entry.size for entry in entries)
