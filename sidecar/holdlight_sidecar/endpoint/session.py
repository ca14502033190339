"""A request to an endpoint: its turn under the rate limit, its retries, and what the answer means."""

import asyncio
import json
import math
import random
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass

import aiohttp

from holdlight_sidecar.endpoint.target import Target

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|maximum (model|context) len|max_model_len|(prompt|input) is too long",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content[ _](filter|policy|management)|invalid_prompt", re.IGNORECASE)
# A server that wants a reply in full, and refuses the request when the limit cuts it short.
_CUT_SHORT = re.compile(r"output limit was reached|could not finish the message", re.IGNORECASE)
# Servers name their finish reasons freely, and some add a cause, as in `content_filter: RECITATION`.
_WITHHELD = re.compile(r"filter|safety|sensitive|recitation|prohibited|block|spii|refusal|guardrail")
_GAVE_UP = re.compile(r"error|abort|cancel|insufficient|resource|overload|time_?out")
_AT_LIMIT = re.compile(r"length|max_?(output_?|completion_?|new_?)?tokens|token_limit|context_window")

FIRST_PAUSE = 0.5
LONGEST_PAUSE = 60
LONGEST_RETRY_AFTER = 600
# Each is long, so a server that hangs gets fewer tries.
MOST_TIMEOUTS = 2
CONNECT_SECONDS = 20
MAX_REPLY_BYTES = 64 * 2**20


@dataclass(frozen=True)
class Reply:
    """What a server made of one request."""

    text: str | None
    """None where the server will not complete this one request; `finish_reason` says why."""
    finish_reason: str
    """`stop`, `length`, `prompt_too_long` or `content_filter`."""
    prompt_tokens: int = 0
    tokens: int = 0
    model: str = ""
    """As the server names it, which shows the version behind an alias."""
    seconds: float = 0
    """Of the attempt that was answered, without waits for a turn or a retry."""
    detail: str = ""
    """The server's words, where it refused the request."""
    reasoning: str | None = None
    """Where the server gives it apart from the text."""


class Problem(Exception):
    """The message is safe to pass on. `detail` is the server's own, and may quote a case."""

    def __init__(
        self, what: str, detail: str = "", *, retryable: bool, status: int = 0, wait: float | None = None
    ) -> None:
        super().__init__(what)
        self.detail, self.retryable, self.status, self.wait = detail, retryable, status, wait


def interpret(status: int, headers: Mapping[str, str], body: str, seconds: float) -> Reply:
    if status == 200:
        try:
            return _completion(json.loads(body), seconds)
        except (ValueError, LookupError, TypeError, AttributeError):
            raise Problem("answered with something other than a completion", body, retryable=True) from None
    if status in (400, 413, 422):
        if _CUT_SHORT.search(body):
            return Reply("", "length", seconds=seconds, detail=body)
        if status == 413 or _TOO_LONG.search(body):
            return Reply(None, "prompt_too_long", seconds=seconds, detail=body)
        if _FILTERED.search(body):
            return Reply(None, "content_filter", seconds=seconds, detail=body)
    if status == 429 and "insufficient_quota" in body:
        raise Problem("says that the account has no credit left", body, retryable=False)
    retryable = status in (408, 409, 429) or (status >= 500 and status != 501)
    raise Problem(f"answered HTTP {status}", body, retryable=retryable, status=status, wait=_wait(headers))


def _completion(answer: Any, seconds: float) -> Reply:
    choice, usage = answer["choices"][0], answer.get("usage") or {}
    ending = str(choice.get("finish_reason")).lower()
    if _WITHHELD.search(ending):
        ending, text, reasoning = "content_filter", None, None
    elif _GAVE_UP.search(ending) or choice.get("error"):
        raise Problem("gave up part of the way through a completion", json.dumps(choice), retryable=True)
    else:
        ending, message = "length" if _AT_LIMIT.search(ending) else "stop", choice.get("message")
        if message is None:
            # A model that spends all its tokens on reasoning can have no message at all.
            message = {"content": choice.get("text") if ending == "length" else choice["text"]}
        text, reasoning = _reply_text(message), _reasoning(message)
    counts = [max(0, int(usage.get(name) or 0)) for name in ("prompt_tokens", "completion_tokens")]
    return Reply(
        text, ending, counts[0], counts[1], str(answer.get("model") or ""), seconds, reasoning=reasoning
    )


def _reply_text(message: Any) -> str:
    """The content, and after it any tool calls as most open models write them, for a grader to see."""
    pieces = [_text(message.get("content") or message.get("refusal"))]
    for call in message.get("tool_calls") or []:
        name, arguments = json.dumps(call["function"]["name"]), call["function"]["arguments"] or "{}"
        arguments = arguments if isinstance(arguments, str) else json.dumps(arguments)
        pieces.append(_text(f'<tool_call>\n{{"name": {name}, "arguments": {arguments}}}\n</tool_call>'))
    return "\n".join(filter(None, pieces))


def _reasoning(message: Any) -> str | None:
    parts = message["content"] if isinstance(message.get("content"), list) else []
    thoughts = [part.get("thinking") for part in parts if part["type"] == "thinking"]
    named = message.get("reasoning") or message.get("reasoning_content")
    return "".join(_text(each) for each in [named, *thoughts] if isinstance(each, str | list)) or None


def _text(content: Any) -> str:
    """Text or a list of parts, as text that can be stored."""
    if isinstance(content, list):
        content = "".join(part["text"] for part in content if part["type"] == "text")
    return str((content or "").encode(errors="backslashreplace").decode())


def _wait(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name]) / per_second):
                return max(0, wait)
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None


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
