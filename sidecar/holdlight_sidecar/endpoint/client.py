"""Many requests at once, from a thread of their own, so that they go on while the caller grades."""

import asyncio
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from pathlib import Path
from queue import SimpleQueue
from urllib.parse import parse_qsl, urlsplit

from holdlight_sidecar.batching import gathered
from holdlight_sidecar.child import ChildDied
from holdlight_sidecar.endpoint.replies import Problem, Reply
from holdlight_sidecar.endpoint.session import Ask, Session
from holdlight_sidecar.endpoint.target import Target
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.text import printable

PROBE_RETRIES = 2
DETAIL_CHARACTERS = 400
# Each report is a commit of the log.
REPORT_SECONDS = 1.0
_SHORTEST_SECRET = 12


class EndpointFailed(ChildDied):
    """Like a lost process, it may be back for the next try. The message quotes no case, URL or key."""


class Client:
    """One thread makes calls; any may `close`. The server's own words on a failure go to `output`."""

    def __init__(self, target: Target, output: Path) -> None:
        self._target, self._output, self._key = target, output, target.key()
        self._closing = threading.Lock()
        self._closed = False
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=target.role, daemon=True)
        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()

    def probe(self, ask: Ask) -> Reply:
        """A request with no case in it, so that the server's words can be shown. Raises InputError."""
        try:
            [[(_, reply)]] = self._replies([ask], min(PROBE_RETRIES, self._target.retries))
            if reply.text is None:
                raise Problem("refused a short prompt", reply.detail, may_pass=False, status=400)
        except Problem as problem:
            said = f" ({detail})" if (detail := self._detail(problem)) else ""
            where = f"the {self._target.role} at {self._target.shown}"
            raise InputError(f"{where} {problem}{said}; {self._cure(problem)}") from None
        return reply

    def replies(self, asks: Sequence[Ask]) -> Generator[list[tuple[int, Reply]], None, None]:
        """Each request's position and reply, as they come. What was answered comes before any failure."""
        try:
            yield from self._replies(asks, self._target.retries)
        except Problem as problem:
            with self._output.open("a", encoding="utf-8") as output:
                print(f"{self._target.shown} {problem}: {self._detail(problem)}", file=output)
            raise EndpointFailed(f"the {self._target.role} {problem}; {self._cure(problem)}") from None

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            self._closed = True
            asyncio.run_coroutine_threadsafe(self._shut(), self._loop).result()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    async def _open(self) -> Session:
        return Session(self._target, self._key)

    async def _shut(self) -> None:
        tasks = asyncio.all_tasks() - {asyncio.current_task()}
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    def _replies(self, asks: Sequence[Ask], retries: int) -> Iterator[list[tuple[int, Reply]]]:
        arrived: SimpleQueue[list[tuple[int, Reply]] | None] = SimpleQueue()
        stopped = EndpointFailed(f"the {self._target.role} was stopped")
        with self._closing:
            if self._closed:
                raise stopped
            work = asyncio.run_coroutine_threadsafe(self._ask_all(asks, retries, arrived.put), self._loop)
        work.add_done_callback(lambda _: arrived.put(None))
        try:
            yield from gathered(arrived, REPORT_SECONDS)
            if work.cancelled():
                raise stopped
            work.result()
        finally:
            work.cancel()

    async def _ask_all(
        self, asks: Sequence[Ask], retries: int, deliver: Callable[[list[tuple[int, Reply]]], object]
    ) -> None:
        waiting = enumerate(asks)

        async def lane() -> None:
            for position, ask in waiting:
                deliver([(position, await self._session.complete(ask, retries))])

        try:
            async with asyncio.TaskGroup() as lanes:
                for _ in range(min(len(asks), self._target.concurrency)):
                    lanes.create_task(lane())
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def _detail(self, problem: Problem) -> str:
        # A server that refuses a key often quotes part of it.
        detail = "" if problem.status in (401, 403) else problem.detail
        query = [value for _, value in parse_qsl(urlsplit(self._target.url).query)]
        for secret in filter(None, [self._key, *(each for each in query if len(each) >= _SHORTEST_SECRET)]):
            detail = detail.replace(secret, "[hidden]")
        return printable(" ".join(detail.split())[:DETAIL_CHARACTERS])

    def _cure(self, problem: Problem) -> str:
        role, variable = self._target.role, self._target.key_variable
        own = "--judge-" if role == "judge" else "--"
        if problem.status in (401, 403):
            return f"check the key in {variable}" if self._key else f"put its key in {variable}"
        if problem.status in (404, 405):
            return f"check {own}model, and {own}endpoint, which usually ends in /v1"
        if problem.status == 429:
            return f"set --{role}-rpm or lower --{role}-concurrency"
        if 300 <= problem.status < 400:
            return f"redirects are not followed, so give the final URL in {own}endpoint"
        if problem.status in (400, 422):
            return f"check {own}model and {own}max-tokens, or drop a field with --{role}-option NAME=null"
        return f"check the server and {own}endpoint"
