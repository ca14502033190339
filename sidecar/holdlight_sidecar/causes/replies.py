"""A completion as the policy's own words, and what can be told from one completion alone."""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

MAX_REPLY_CHARACTERS = 16_000
MAX_CONTEXT_CHARACTERS = 2_000
# How trainers that decode a whole episode into one text mark what the environment said.
_TOOL_REPLY = re.compile(
    r"<(tool_response|tool_result|observation|information|interpreter|\|im_start\|(?=>(?:user|tool)))>"
    r"(.*?)(?:</\1>(?:\n?assistant\n)?|<\|im_start\|>assistant|\Z)",
    re.DOTALL,
)
_POLICY_ROLES = ("assistant", "model", "ai", "gpt")
_OPEN_ENDINGS = frozenset(",;:=+-/([{<\\\uff0c\u3001\uff1a")


class Reply(NamedTuple):
    """One completion, which may be a transcript of many turns."""

    text: str
    """What the policy wrote, tool calls included. Of a long text, the start and the end."""
    length: int
    """The characters that the policy wrote in all."""
    environment: str
    """What tools and users said in between."""
    turns: int


def read_reply(completion: str) -> Reply:
    said, heard = [], []
    if (messages := _messages(completion)) is not None:
        for message in messages:
            if message["role"] in _POLICY_ROLES:
                said.append(_message_text(message))
            elif said:  # Anything earlier is the prompt.
                heard.append(_message_text(message))
    else:
        pieces = _TOOL_REPLY.split(completion) if "</" in completion or "<|" in completion else [completion]
        said, heard = [piece.removesuffix("\nuser\n") for piece in pieces[::3] if piece.strip()], pieces[2::3]
    text = "\n".join(said)
    environment = shortened("\n".join(heard), MAX_CONTEXT_CHARACTERS)
    return Reply(shortened(text, MAX_REPLY_CHARACTERS), len(text), environment, max(1, len(said)))


def read_prompt(prompt: str) -> str:
    """The text of a prompt, without an episode's earlier turns, which are the policy's doing."""
    messages = _messages(prompt)
    asked = (each for each in messages or () if each["role"] not in (*_POLICY_ROLES, "tool"))
    text = prompt if messages is None else "\n".join(map(_message_text, asked))
    return shortened(text, MAX_CONTEXT_CHARACTERS)


def shortened(text: str, limit: int) -> str:
    """Keeps more of the end, where an answer usually is."""
    text = text if len(text) <= limit else f"{text[: limit // 3]} … {text[-2 * limit // 3 :]}"
    # JSON can hold a lone surrogate, which no message or terminal takes.
    return text if text.isascii() else text.encode(errors="replace").decode()


def is_looping(text: str) -> bool:
    """Whether one passage, repeated back to back, takes up a fifth of the text or more."""
    size = len(text)
    probe = min(16, size // 5)
    if probe < 3:
        return False
    for start in (size // 3, size * 3 // 5, size * 4 // 5 - probe):
        # The next copy of the probe gives the period, or a multiple of it.
        again = text.find(text[start : start + probe], start + probe, start + probe + size // 3)
        if again > 0:
            passage = text[start:again]
            if passage * 3 in text and text.count(passage) >= max(4, size / 5 / len(passage)):
                return True
    return False


def ends_mid_sentence(text: str) -> bool:
    """Rollouts carry no finish reason, so this stands in for having been cut off."""
    last = text[-8:].rstrip()[-1:]
    return last.isalpha() or last in _OPEN_ENDINGS


def _messages(text: str) -> list[dict[str, Any]] | None:
    if text.startswith("[{"):
        with suppress(ValueError, RecursionError):
            messages = json.loads(text)
            if all(isinstance(message, dict) and "role" in message for message in messages):
                return list(messages)
    return None


def _message_text(message: dict[str, Any]) -> str:
    fields = ("reasoning_content", "reasoning", "thinking", "content", "tool_calls", "function_call")
    return "\n".join(filter(None, (_flattened(message.get(field)) for field in fields)))


def _flattened(value: Any, depth: int = 0) -> str:
    """The values in content blocks and tool calls, without the ids and types, which no policy wrote."""
    if isinstance(value, dict):
        value = [each for key, each in value.items() if key not in ("id", "type", "index", "tool_use_id")]
    if isinstance(value, list):
        return " ".join(filter(None, (_flattened(each, depth + 1) for each in value if depth < 16)))
    return "" if value is None else str(value)
