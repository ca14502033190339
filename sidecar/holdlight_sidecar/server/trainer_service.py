"""The calls that a trainer makes."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import grpc

from holdlight.staging import is_url
from holdlight.v1 import trainer_pb2 as wire
from holdlight.v1.events_pb2 import CheckpointAnnounced, Record
from holdlight_sidecar.checkpoints.remote import Damaged
from holdlight_sidecar.errors import BadCheckpoint
from holdlight_sidecar.journal import Journal
from holdlight_sidecar.log.schema import Entry
from holdlight_sidecar.log.writer import WriteFailed
from holdlight_sidecar.runs.admission import Origin, silent_runs
from holdlight_sidecar.runs.state import Checkpoint, State
from holdlight_sidecar.server.access import Access
from holdlight_sidecar.server.changes import Changes, next_change
from holdlight_sidecar.server.checkpoint_transfers import LOOK_SECONDS, CheckpointTransfers, is_fetched
from holdlight_sidecar.server.ingest import (
    Ingest,
    Rejected,
    check_hello,
    history_lost,
    run_started,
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
# A trainer's client tries again several times a second.
RECONNECT_SECONDS = 3.0
# A hello can be this late, so a smaller difference between two clocks is not taken for an error in one.
CLOCK_SLACK_SECONDS = 2
SUPERSEDED = "the run has been resumed by another process, so what this one sends is stored and not judged"

Context = grpc.aio.ServicerContext[Any, Any]


@dataclass(eq=False)
class _Stream:
    """One sender's connection."""

    hello: wire.Hello
    epoch: int
    clock_error_us: int
    """What to add to the sender's times to have the sidecar's."""
    attempt: wire.Attempt | None = None
    """The one that its latest upload named."""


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
        self.collecting = True
        """The sidecar is still delivering the spools that it found on this machine when it started."""
        self._streams: tuple[_Stream, ...] = ()
        self._left_at: dict[str, float] = {}
        self._started_at = time.monotonic()
        # Copying checkpoints can take minutes, and must leave threads for every other run's uploads.
        self._copying = ThreadPoolExecutor(COPYING_THREADS, "copying")

    async def end_silent_runs(self, silent_seconds: float) -> None:
        """Take a run for ended once its trainer has been gone for so long. A killed one never says so."""
        await asyncio.sleep(silent_seconds)  # after a restart, trainers need time to come back
        while True:
            now = time.time()
            self._left_at = {run: at for run, at in self._left_at.items() if now - at < silent_seconds}
            present = {*(stream.hello.run_id for stream in self._streams), *self._left_at}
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
        behind_us = time.time_ns() // 1000 - hello.sent_at_us
        is_wrong = hello.sent_at_us > 0 and abs(behind_us) > CLOCK_SLACK_SECONDS * 1e6
        stream = _Stream(hello, self.journal.epoch, behind_us if is_wrong else 0)
        self._streams += (stream,)
        try:
            check_hello(hello)
            await self._let_earlier_launches_catch_up(stream)
            if self.journal.snapshot(
                lambda state: len(state.runs) >= MAX_RUNS and hello.run_id not in state.runs
            ):
                raise Rejected(f"the sidecar's log has {MAX_RUNS:,} runs; start it on a new --data folder")
            await asyncio.wrap_future(self.journal.submit([run_started(hello)], stream.epoch))
            if hello.acknowledged > self.journal.acknowledged.get(hello.sender, 0):
                await asyncio.wrap_future(self.journal.submit([history_lost(hello)], stream.epoch))
            async for download in self._converse(stream, uploads):
                yield download
        except Rejected as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
        except WriteFailed:
            await context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "the sidecar cannot write to its log")
        finally:
            self._streams = tuple(other for other in self._streams if other is not stream)
            self._left_at[hello.run_id] = time.time()

    async def Fetch(self, request: wire.FetchRequest, context: Context) -> AsyncIterator[wire.FileChunk]:
        await self.access.require("trainer", context)

        def kept(state: State) -> CheckpointAnnounced | None:
            run = state.runs.get(request.run_id)
            checkpoint = run.kept.get(request.checkpoint_id) if run else None
            return checkpoint.announced if checkpoint and checkpoint.is_available else None

        announced = self.journal.snapshot(kept)
        if announced is None or announced.awaited or not announced.folder:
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
        self, stream: _Stream, uploads: AsyncIterator[wire.Upload]
    ) -> AsyncIterator[wire.Download]:
        with self.changes.watch(stream.hello.run_id) as changed:
            receiving = asyncio.create_task(self._receive(stream, uploads))
            receiving.add_done_callback(lambda _: changed.set())
            told: int | None = None
            notice, durable = "", 0
            try:
                while True:
                    finished = receiving.done()
                    if self.journal.epoch != stream.epoch:
                        raise WriteFailed
                    news = self.journal.snapshot(partial(self._news, stream, told))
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

    def _news(self, stream: _Stream, told: int | None, state: State) -> _News:
        run = state.runs[stream.hello.run_id]
        count = min(run.verdict_count, 1) if told is None else run.verdict_count - told
        recent = list(run.verdicts)[-count:] if count else []
        fresh = [verdict.whole for verdict in recent if verdict.own.attempt == run.current.number]
        rest = wire.Download(
            durable_through=self.journal.acknowledged.get(stream.hello.sender, 0),
            awaited=[kept.announced.awaited for kept in run.kept.values() if kept.is_awaited],
            unread_steps=[run.checkpoints[waiting].step for waiting in run.pending],
            # The end of a warning is logged just after the resume that ends it is acknowledged.
            warnings=[warning for kind, warning in run.warnings.items() if kind in run.detector.warnings],
            attempt=run.current.name,
        )
        others = {attempt.name.id for attempt in run.own_attempts} - {run.current.name.id}
        is_superseded = stream.attempt is not None and stream.attempt.id in others
        return _News(fresh, run.verdict_count, SUPERSEDED if is_superseded else run.notice, rest)

    async def _receive(self, stream: _Stream, uploads: AsyncIterator[wire.Upload]) -> None:
        in_flight: deque[tuple[Future[list[Record]], int]] = deque()
        own_bytes = 0
        async for upload in uploads:
            if not upload.number:
                raise Rejected("each upload after the hello needs a number, from 1")
            if upload.number > self.journal.acknowledged.get(stream.hello.sender, 0):
                submit = partial(self._submit, stream, upload)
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

    async def _let_earlier_launches_catch_up(self, stream: _Stream) -> None:
        """A new launch may go on from a namesake, so wait to learn how far that got and whether it lives."""
        hello = stream.hello

        def must_wait(state: State) -> bool:
            if (run := state.runs.get(hello.run_id)) and run.first_step is not None:
                return False
            ahead = (other.hello for other in self._streams[: self._streams.index(stream)])
            spooled = (other for other in ahead if other.from_spool and other.run_id != hello.run_id)
            if any(other.run.name == hello.run.name for other in spooled):
                return True
            if self.collecting and not hello.from_spool:
                return True
            # Just after a restart, a live launch has no stream yet.
            heard_of = {*(other.hello.run_id for other in self._streams), *self._left_at}
            return time.monotonic() < self._started_at + RECONNECT_SECONDS and any(
                run.info.name == hello.run.name and not run.ended and run.id not in heard_of
                for run in state.runs.values()
            )

        while not hello.run.stands_alone and self.journal.snapshot(must_wait):
            await asyncio.sleep(LOOK_SECONDS / 4)

    def _submit(self, stream: _Stream, upload: wire.Upload) -> tuple[Future[list[Record]], int]:
        """Runs to its end even if the stream breaks, so a checkpoint that is being copied is not lost."""
        if attempt := upload.attempt if upload.HasField("attempt") else None:
            stream.attempt = attempt
            attempt.connected_at_us += stream.clock_error_us
            attempt.rolled_back_at_us += stream.clock_error_us if attempt.rolled_back_at_us else 0
        live = [other for other in self._streams if not other.hello.from_spool]
        jobs = {other.attempt.id for other in live if other.attempt}
        origin = Origin(attempt, stream.hello.run, {other.hello.run_id for other in live}, jobs)
        return self.ingest.submit(self.journal, stream.hello, upload, origin, stream.epoch)
