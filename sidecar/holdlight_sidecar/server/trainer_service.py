"""The calls that a trainer makes."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import grpc

from holdlight.staging import is_url, unstage
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import CheckpointAnnounced, Record
from holdlight_sidecar.checkpoints.failure import BadCheckpoint
from holdlight_sidecar.checkpoints.incoming import Damaged
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.runs.preemption import continuation, silent_runs
from holdlight_sidecar.runs.state import Checkpoint, State
from holdlight_sidecar.server.access import Access
from holdlight_sidecar.server.changes import Changes, next_change
from holdlight_sidecar.server.checkpoint_transfers import LOOK_SECONDS, CheckpointTransfers, is_fetched
from holdlight_sidecar.server.ingest import (
    Ingest,
    Rejected,
    Sending,
    check_hello,
    history_lost,
    run_started,
    step_of,
)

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
COPYING_THREADS = 8

Context = grpc.aio.ServicerContext[Any, Any]


class _News(NamedTuple):
    """What a stream has yet to tell its trainer."""

    verdicts: list[wire.Verdict]
    verdict_count: int
    notice: str
    rest: wire.Download


@dataclass
class TrainerService:
    """The gRPC service that takes trainers' uploads and sends them verdicts and kept checkpoints."""

    journal: Journal
    ingest: Ingest
    access: Access
    changes: Changes
    transfers: CheckpointTransfers

    def __post_init__(self) -> None:
        self._streams: Counter[str] = Counter()
        self._left_at: dict[str, float] = {}
        # Copying checkpoints can take minutes, and must leave threads for every other run's uploads.
        self._copying = ThreadPoolExecutor(COPYING_THREADS, "copying")

    async def end_silent_runs(self, silent_seconds: float) -> None:
        """Take a run for ended once its trainer has been gone for so long. A killed one never says so."""
        await asyncio.sleep(silent_seconds)  # after a restart, trainers need time to come back
        while True:
            now = time.time()
            self._left_at = {run: at for run, at in self._left_at.items() if now - at < silent_seconds}
            present = {*+self._streams, *self._left_at}
            ends = self.journal.snapshot(
                partial(silent_runs, connected=present, since_us=int((now - silent_seconds) * 1e6))
            )
            if ends:
                with suppress(WriteFailed):
                    await asyncio.wrap_future(self.journal.submit(list(map(Entry, ends))))
            await asyncio.sleep(silent_seconds / 10)

    async def Stream(
        self, uploads: AsyncIterator[wire.Upload], context: Context
    ) -> AsyncIterator[wire.Download]:
        await self.access.require("trainer", context)
        hello = (await anext(uploads, wire.Upload())).hello
        self._streams[hello.run_id] += 1
        try:
            check_hello(hello)
            if self.journal.snapshot(
                lambda state: len(state.runs) >= MAX_RUNS and hello.run_id not in state.runs
            ):
                raise Rejected(f"the sidecar's log has {MAX_RUNS:,} runs; start it on a new --data folder")
            epoch = self.journal.epoch
            await asyncio.wrap_future(self.journal.submit([run_started(hello)], epoch))
            if hello.acknowledged > self.journal.acknowledged.get(hello.sender, 0):
                await asyncio.wrap_future(self.journal.submit([history_lost(hello)], epoch))
            async for download in self._converse(hello.run_id, hello.sender, uploads, epoch):
                yield download
        except Rejected as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")
        finally:
            self._streams -= Counter([hello.run_id])
            self._left_at[hello.run_id] = time.time()

    async def Fetch(self, request: wire.FetchRequest, context: Context) -> AsyncIterator[wire.FileChunk]:
        await self.access.require("trainer", context)

        def kept(state: State) -> CheckpointAnnounced | None:
            run = state.runs.get(request.run_id)
            checkpoint = run.checkpoints.get(request.checkpoint_id) if run else None
            return checkpoint.announced if checkpoint else None

        while (announced := self.journal.snapshot(kept)) and announced.awaited:
            await asyncio.sleep(LOOK_SECONDS)
        if announced is None or not announced.folder:
            await context.abort(grpc.StatusCode.NOT_FOUND, "it keeps no weights of this run under that id")
        try:
            for path in sorted(self.ingest.store.path(announced).iterdir()):
                with path.open("rb") as file:
                    while data := await asyncio.to_thread(file.read, CHUNK_BYTES):
                        yield wire.FileChunk(name=path.name, data=data)
            self.ingest.store.check(announced)
        except (OSError, BadCheckpoint) as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))

    async def Send(self, pieces: AsyncIterator[wire.Piece], context: Context) -> wire.Receipt:
        await self.access.require("trainer", context)
        manifest = (await anext(pieces, wire.Piece())).manifest
        if not (manifest.run_id and manifest.ticket):
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, "open with a manifest: run_id and ticket")
        sent = [each for each in self.transfers.awaited(manifest.run_id) if not is_url(each.announced.path)]
        checkpoint = next((each for each in sent if each.announced.awaited == manifest.ticket), None)
        # The trainer must keep the files that the sidecar is copying for itself.
        while checkpoint and is_fetched(checkpoint) and not manifest.skipped:
            await asyncio.sleep(LOOK_SECONDS)
            checkpoint = checkpoint if self.transfers.is_awaited(manifest.run_id, checkpoint) else None
        try:
            if checkpoint:
                return await self._take_files(manifest.run_id, checkpoint, manifest, pieces)
        except Damaged as error:
            await context.abort(grpc.StatusCode.DATA_LOSS, str(error))
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")
        return wire.Receipt(done=True)

    async def _take_files(
        self,
        run_id: str,
        checkpoint: Checkpoint,
        manifest: wire.Manifest,
        pieces: AsyncIterator[wire.Piece],
    ) -> wire.Receipt:
        if manifest.skipped:
            await asyncio.to_thread(self.transfers.skip, run_id, checkpoint)
            return wire.Receipt(done=True)
        problem: Exception | None = None
        try:
            if manifest.failure:
                raise BadCheckpoint(manifest.failure)
            with self.transfers.receiving(checkpoint, manifest.sizes) as incoming:
                async for piece in pieces:
                    if not self.transfers.is_awaited(run_id, checkpoint):
                        return wire.Receipt(done=True)
                    self.transfers.heard_from(run_id)
                    await asyncio.to_thread(incoming.write_checked, piece.chunk)
                if not incoming.verified:
                    return wire.Receipt(held=incoming.held)
        except (BadCheckpoint, OSError) as error:
            problem = error
        await asyncio.to_thread(self.transfers.conclude, run_id, checkpoint, problem)
        return wire.Receipt(done=True)

    async def _converse(
        self, run_id: str, sender: str, uploads: AsyncIterator[wire.Upload], epoch: int
    ) -> AsyncIterator[wire.Download]:
        with self.changes.watch(run_id) as changed:
            receiving = asyncio.create_task(self._receive(run_id, sender, uploads, epoch))
            receiving.add_done_callback(lambda _: changed.set())
            told: int | None = None
            notice, durable = "", 0
            try:
                while True:
                    finished = receiving.done()
                    if self.journal.epoch != epoch:
                        raise WriteFailed
                    news = self.journal.snapshot(partial(self._news, run_id, sender, told))
                    downloads = [wire.Download(verdict=each) for each in news.verdicts] or [wire.Download()]
                    if news.notice != notice:
                        notice = downloads[0].notice = news.notice
                    for download in downloads:
                        download.MergeFrom(news.rest)
                        # A trainer that waits for its uploads' verdict must not be woken by an older one.
                        if download is not downloads[-1]:
                            download.durable_through = durable
                        yield download
                    told, durable = news.verdict_count, news.rest.durable_through
                    if finished:
                        receiving.result()
                        return
                    await next_change(changed, HEARTBEAT_SECONDS)
            finally:
                receiving.cancel()

    def _news(self, run_id: str, sender: str, told: int | None, state: State) -> _News:
        run = state.runs[run_id]
        count = min(run.verdict_count, 1) if told is None else run.verdict_count - told
        fresh = [each for each in list(run.verdicts)[-count:] if each.attempt == run.attempt] if count else []
        rest = wire.Download(
            durable_through=self.journal.acknowledged.get(sender, 0),
            awaited=filter(None, (each.announced.awaited for each in run.checkpoints.values())),
            unread_steps=[run.announced[each].step for each in run.pending],
            # The end of a warning is logged just after the resume that ends it is acknowledged.
            warnings=[each for kind, each in run.warnings.items() if kind in run.detector.warnings],
        )
        return _News(fresh, run.verdict_count, run.notice, rest)

    async def _receive(
        self, run_id: str, sender: str, uploads: AsyncIterator[wire.Upload], epoch: int
    ) -> None:
        in_flight: deque[tuple[Future[list[Record]], int]] = deque()
        own_bytes, has_begun = 0, False
        async for upload in uploads:
            if not upload.number:
                raise Rejected("each upload after the hello needs a number, from 1")
            if upload.number > self.journal.acknowledged.get(sender, 0):
                if not has_begun:
                    has_begun = await self._continue_earlier_launch(run_id, upload, epoch)
                submit = partial(self._submit, run_id, sender, upload, epoch)
                if 0 < len(upload.rollouts.prompts) <= SMALL_ROLLOUTS and upload.ByteSize() <= SMALL_BYTES:
                    in_flight.append(submit())
                else:
                    threads = self._copying if upload.HasField("checkpoint") else None
                    in_flight.append(await asyncio.get_running_loop().run_in_executor(threads, submit))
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

    async def _continue_earlier_launch(self, run_id: str, upload: wire.Upload, epoch: int) -> bool:
        """Returns whether the upload shows where the run begins, which only the first such upload can."""
        step = step_of(upload)
        if step is None or (upload.HasField("checkpoint") and not step):  # that may be a starting policy
            return False
        has_trained = upload.HasField("rollouts") or upload.HasField("resume")
        if event := self.journal.snapshot(
            lambda state: continuation(state, run_id, step, has_trained=has_trained)
        ):
            await asyncio.wrap_future(self.journal.submit([Entry(event)], epoch))
        return True

    def _submit(
        self, run_id: str, sender: str, upload: wire.Upload, epoch: int
    ) -> tuple[Future[list[Record]], int]:
        """Runs to its end even if the stream breaks, so a checkpoint that is being copied is not lost."""
        entries = self.ingest.entries(
            self.journal.snapshot(lambda state: Sending.of(state, run_id)), sender, upload
        )
        if upload.HasField("scores") or upload.HasField("checkpoint"):
            self.journal.prepare_evidence(run_id)
        stored = self.journal.submit(entries, epoch)
        if upload.HasField("resume"):
            stored.exception()  # waits, so that the next upload prepares the new attempt's evidence
        elif upload.HasField("checkpoint") and stored.exception() is None:
            announced = entries[0].event.checkpoint_announced
            if not stored.result():
                self.ingest.store.remove(announced.folder)
            elif not announced.awaited:
                unstage(upload.checkpoint.staged_path)
        return stored, sum(entry.size for entry in entries)
