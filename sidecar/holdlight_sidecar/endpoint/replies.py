"""What a server's answer means: a completion, a case that it will not take, or a problem."""

import json
import math
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

_TOO_LONG = re.compile(
    r"context[ _](length|window|size)|maximum (model|context) len|max_model_len|(prompt|input) is too long",
    re.IGNORECASE,
)
_FILTERED = re.compile(r"content[ _](filter|policy|management)|invalid_prompt", re.IGNORECASE)
_ENDINGS = {"length": "length", "max_tokens": "length", "model_length": "length"}


@dataclass(frozen=True)
class Reply:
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
    if ending in ("error", "abort") or choice.get("error"):
        raise ValueError("the server gave up part of the way")
    if ending == "content_filter":
        text = None
    else:
        ending, message = _ENDINGS.get(ending, "stop"), choice.get("message")
        # A model that spends all its tokens on reasoning has no content.
        said = choice["text"] if message is None else message.get("content") or message.get("refusal") or ""
        if isinstance(said, list):
            said = "".join(part["text"] for part in said if part["type"] == "text")
        text = said.encode(errors="backslashreplace").decode()
    counts = [max(0, int(usage.get(name) or 0)) for name in ("prompt_tokens", "completion_tokens")]
    return Reply(text, ending, counts[0], counts[1], str(answer.get("model") or ""), seconds)


def _wait(headers: Mapping[str, str]) -> float | None:
    for name, per_second in (("retry-after-ms", 1000), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            if math.isfinite(wait := float(headers[name]) / per_second):
                return max(0, wait)
    with suppress(KeyError, ValueError):
        return max(0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return None
