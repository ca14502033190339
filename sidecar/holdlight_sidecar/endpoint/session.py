"""A request to an endpoint: its turn under the rate limit, and its retries."""

import asyncio
import random
import time
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from holdlight_sidecar.endpoint.replies import Problem, Reply, interpret
from holdlight_sidecar.endpoint.target import Target

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60
LONGEST_RETRY_AFTER = 600
# Each is long, so a server that hangs gets fewer tries.
MOST_TIMEOUTS = 2
CONNECT_SECONDS = 20
MAX_REPLY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Ask:
    path: str
    body: dict[str, Any]


class Session:
    """Lives on one event loop."""

    def __init__(self, target: Target, key: str) -> None:
        self._target = target
        parts = urlsplit(target.url)
        direct = target.is_local or proxy_bypass(parts.netloc)
        self._proxy = None if direct else getproxies().get(parts.scheme)
        self._headers = {"User-Agent": "holdlight"} | ({"Authorization": f"Bearer {key}"} if key else {})
        self._http = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(target.timeout, sock_connect=CONNECT_SECONDS),
        )
        self._turns = asyncio.Lock()
        self._not_before = 0.0
        self._answered = 0
        self._limit_field = "max_tokens"

    async def close(self) -> None:
        await self._http.close()

    async def complete(self, ask: Ask, retries: int) -> Reply:
        """Raises `Problem` once it is final."""
        failures, wasted = 0, 0.0
        while True:
            answered_before, limit_field = self._answered, self._limit_field
            await self._turn()
            began = time.monotonic()
            try:
                reply = await self._post(ask.path, self._body(ask, limit_field))
                self._answered += 1
                return reply
            except Problem as problem:
                # OpenAI's newer models take the limit only under a name that other servers ignore.
                if limit_field == "max_tokens" and "use 'max_completion_tokens'" in problem.detail.lower():
                    self._limit_field = "max_completion_tokens"
                    continue
                if (problem.wait or 0) > LONGEST_RETRY_AFTER:
                    raise Problem(
                        f"{problem} and asks for a wait of {problem.wait:,.0f} s", retryable=False
                    ) from None
                wasted += time.monotonic() - began
                if (
                    not problem.retryable
                    or failures >= retries
                    or wasted >= MOST_TIMEOUTS * self._target.timeout
                ):
                    raise
                backoff = min(LONGEST_PAUSE, FIRST_PAUSE * 2**failures) * random.uniform(0.5, 1)
                pause = max(backoff, problem.wait or 0)
                limited = problem.status == 429
            if limited:  # The limit is on all of our requests.
                self._not_before = max(self._not_before, time.monotonic() + pause)
            await asyncio.sleep(pause)
            # A rate limit that lets others through is slowness, and no reason to give up.
            failures += not (limited and self._answered > answered_before)

    async def _turn(self) -> None:
        async with self._turns:
            while (wait := self._not_before - time.monotonic()) > 0:
                await asyncio.sleep(wait)
            if self._target.rpm:
                self._not_before = time.monotonic() + 60 / self._target.rpm

    def _body(self, ask: Ask, limit_field: str) -> dict[str, Any]:
        body = {"model": self._target.model, **ask.body, **self._target.options}
        body[limit_field] = body.pop("max_tokens", None) or body.get(limit_field)
        return {name: value for name, value in body.items() if value is not None}

    async def _post(self, path: str, body: dict[str, Any]) -> Reply:
        began, content = time.monotonic(), bytearray()
        try:
            # A redirect could take the key and the case to another host.
            async with self._http.post(
                self._target.route(path),
                json=body,
                headers=self._headers,
                proxy=self._proxy,
                allow_redirects=False,
            ) as response:
                async for piece in response.content.iter_any():
                    content += piece
                    if len(content) > MAX_REPLY_BYTES:
                        raise Problem(f"sent a reply of over {MAX_REPLY_BYTES >> 20} MiB", retryable=False)
        except aiohttp.ClientSSLError as error:
            raise Problem("has no TLS that can be trusted", str(error), retryable=False) from None
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            cause = getattr(error, "strerror", None) or "the connection timed out"
            raise Problem("cannot be reached", cause, retryable=True) from None
        except TimeoutError:
            raise Problem(f"gave no answer in {self._target.timeout:g} s", retryable=True) from None
        except aiohttp.ClientError as error:
            # The class alone: the text of these errors can hold the URL and the headers.
            raise Problem("broke the connection", type(error).__name__, retryable=True) from None
        text = content.decode(errors="replace")
        return interpret(response.status, response.headers, text, time.monotonic() - began)
