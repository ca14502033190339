"""Many requests at once, from a thread of their own, so that they go on while the caller grades."""

import asyncio
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from urllib.parse import parse_qsl, urlsplit

from holdlight_sidecar.child import ChildDied
from holdlight_sidecar.endpoint.session import Ask, Problem, Reply, Session
from holdlight_sidecar.endpoint.target import Target
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.text import printable

PROBE_RETRIES = 2
DETAIL_CHARACTERS = 400
_SHORTEST_SECRET = 12


class EndpointFailed(ChildDied):
    """Like a lost process, it may be back for the next try. The message quotes no case, URL or key."""


class Client:
    """Requests to one endpoint, sent in the order added. The server's own words on a failure go to `output`.

    One thread makes calls; any may `close`. A request that fails for good ends all the others.
    """

    def __init__(self, target: Target, output: Path) -> None:
        self._target, self._output, self._key = target, output, target.key()
        self._closing = threading.Lock()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=target.role, daemon=True)
        self._thread.start()
        self._session = asyncio.run_coroutine_threadsafe(self._open(), self._loop).result()
        self._in_flight = asyncio.Semaphore(target.concurrency)
        # Hold this to touch what follows.
        self._changed = threading.Condition()
        self._closed = False
        self._unanswered: dict[int, tuple[Ask, Future[None]]] = {}
        self._answered: dict[int, Reply] = {}
        self._failure: Exception | None = None

    def probe(self, ask: Ask) -> Reply:
        """A request with no case in it, so that the server's words can be shown. Raises InputError."""
        self.reset()
        try:
            self.add({0: ask}, min(PROBE_RETRIES, self._target.retries))
            [reply] = self._wait(None).values()
            if reply.text is None:
                raise Problem("refused a short prompt", reply.detail, retryable=False, status=400)
        except Problem as problem:
            said = f" ({detail})" if (detail := self._detail(problem)) else ""
            where = f"the {self._target.role} at {self._target.shown}"
            raise InputError(f"{where} {problem}{said}; {self._cure(problem)}") from None
        return reply

    def add(self, asks: Mapping[int, Ask], retries: int | None = None) -> None:
        with self._changed:
            self._require_open()
            for number, ask in asks.items():
                work = self._complete(number, ask, self._target.retries if retries is None else retries)
                self._unanswered[number] = ask, asyncio.run_coroutine_threadsafe(work, self._loop)

    def abort(self, numbers: Iterable[int]) -> None:
        with self._changed:
            for number in list(numbers):
                self._answered.pop(number, None)
                if number in self._unanswered:
                    self._unanswered.pop(number)[1].cancel()

    def reset(self) -> None:
        """Forgets every request, and any failure."""
        with self._changed:
            self.abort([*self._unanswered, *self._answered])
            self._failure = None

    def finished(self, timeout: float | None) -> dict[int, Reply]:
        """The new replies, after waiting for the first. What was answered comes before any failure."""
        try:
            return self._wait(timeout)
        except Problem as problem:
            with self._output.open("a", encoding="utf-8") as output:
                print(f"{self._target.shown} {problem}: {self._detail(problem)}", file=output)
            raise EndpointFailed(f"the {self._target.role} {problem}; {self._cure(problem)}") from None

    def replies(self, asks: Sequence[Ask]) -> Iterator[list[tuple[int, Reply]]]:
        """Each request's position and reply, as they come, on a client that has no other work."""
        self.reset()
        self.add(dict(enumerate(asks)))
        left = len(asks)
        while left:
            answered = self.finished(None)
            left -= len(answered)
            yield list(answered.items())

    def close(self) -> None:
        with self._closing:
            if self._closed:
                return
            with self._changed:
                self._closed = True
                self.reset()
                self._changed.notify_all()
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

    async def _complete(self, number: int, ask: Ask, retries: int) -> None:
        async with self._in_flight:
            try:
                outcome: Reply | Exception = await self._session.complete(ask, retries)
            except Exception as error:
                outcome = error
            with self._changed:
                if number not in self._unanswered or self._unanswered[number][0] is not ask:
                    return  # It was aborted as its answer came.
                del self._unanswered[number]
                if isinstance(outcome, Exception):
                    self._failure = outcome
                    self.abort(self._unanswered)
                else:
                    self._answered[number] = outcome
                self._changed.notify_all()

    def _wait(self, timeout: float | None) -> dict[int, Reply]:
        with self._changed:
            self._changed.wait_for(lambda: self._answered or self._failure or self._closed, timeout)
            self._require_open()
            if self._failure and not self._answered:
                raise self._failure
            answered, self._answered = self._answered, {}
            return answered

    def _require_open(self) -> None:
        if self._closed:
            raise EndpointFailed(f"the {self._target.role} was stopped")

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
