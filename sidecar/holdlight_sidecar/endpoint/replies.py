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
# A server that wants a reply in full, and refuses the request when the limit cuts it short.
_CUT_SHORT = re.compile(r"output limit was reached|could not finish the message", re.IGNORECASE)
# Servers name their finish reasons freely, and some add a cause, as in `content_filter: RECITATION`.
_WITHHELD = re.compile(r"filter|safety|sensitive|recitation|prohibited|block|spii|refusal|guardrail")
_GAVE_UP = re.compile(r"error|abort|cancel|insufficient|resource|overload|time_?out")
_AT_LIMIT = re.compile(r"length|max_?(output_?|completion_?|new_?)?tokens|token_limit|context_window")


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
