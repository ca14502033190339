"""The log stores a chat as JSON, whether it is a prompt or a transcript. People read it as turns."""

import json
from typing import Any


def turns(text: str) -> list[tuple[str, str]]:
    """Roles and what each said, tool calls included. Anything but a chat is one turn with no role."""
    try:
        messages = json.loads(text) if text.startswith("[{") else []
        is_chat = all(isinstance(each, dict) and isinstance(each.get("role"), str) for each in messages)
        found = [(_encodable(each["role"]), _encodable(_said(each))) for each in messages] if is_chat else []
    except (ValueError, RecursionError):
        found = []
    return found or [("", text)]


def question(prompt: str) -> str:
    """The last thing the user said, which is what tells one case from another."""
    return next((content for role, content in reversed(turns(prompt)) if role == "user"), prompt)


def last_turn(completion: str) -> str:
    """The end of a transcript, which is where its answer is."""
    return turns(completion)[-1][1]


def as_text(text: str) -> str:
    """A chat with a turn to a paragraph. Other text stays as it is."""
    return "\n".join(f"{role}: {content}" if role else content for role, content in turns(text))


def _said(message: dict[str, Any]) -> str:
    lines = []
    for key, value in sorted(message.items(), key=lambda item: not item[0].startswith("reasoning")):
        if key == "content" and isinstance(value, str):
            lines.append(value)
        elif key == "tool_calls" and isinstance(value, list):
            lines += map(_call, value)
        elif key != "role" and value is not None:
            lines.append(f"[{key}] {_plain(value)}")
    return "\n".join(filter(None, lines))


def _call(call: Any) -> str:
    match call:
        case {"function": {"name": name, "arguments": arguments}}:
            return f"[calls {name}] {_plain(arguments)}"
    return f"[calls] {_plain(call)}"


def _plain(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _encodable(text: str) -> str:
    """JSON can spell half of a surrogate pair, which no terminal takes."""
    return text.encode(errors="backslashreplace").decode()
