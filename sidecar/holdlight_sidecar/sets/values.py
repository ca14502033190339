"""Cells as the text, chat messages and JSON values that a case holds. Faults raise ValueError."""

import json
import math
from collections.abc import Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

from holdlight_sidecar.inputs.cells import column_key, is_blank
from holdlight_sidecar.sets.case import Prompt

MAX_NESTING = 32
_SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}


def as_json(cell: Any, depth: int = 0) -> Any:
    if depth > MAX_NESTING:
        raise ValueError(f"is nested past the limit of {MAX_NESTING} levels; flatten it")
    if isinstance(cell, dict):
        return {str(key): as_json(value, depth + 1) for key, value in cell.items()}
    if isinstance(cell, list | tuple):
        return [as_json(value, depth + 1) for value in cell]
    if isinstance(cell, float | Decimal):
        return float(cell) if math.isfinite(cell) else None
    if isinstance(cell, bytes):
        raise ValueError("holds binary data, which a text model cannot read; remove that column")
    return cell if cell is None or isinstance(cell, int | str) else str(cell)


def as_text(cell: Any) -> str:
    if isinstance(cell, list) and len(cell) == 1:
        cell = cell[0]
    if is_blank(cell) or cell == []:
        return ""
    if isinstance(cell, list | dict | bool | bytes):
        return json.dumps(as_json(cell), ensure_ascii=False)
    return str(cell).strip()


def texts_in(cell: object) -> Iterator[str]:
    """Every text in a cell, however deep."""
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, dict | list):
        for inner in cell.values() if isinstance(cell, dict) else cell:
            yield from texts_in(inner)


def unpacked(cell: Any) -> Any:
    """A list that a CSV file holds as JSON text; any other cell as it is."""
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell


def as_prompt(cell: Any) -> Prompt:
    messages = unpacked(cell)
    if messages and isinstance(messages, list) and all(map(_is_message, messages)):
        return [_message(message) for message in messages]
    if isinstance(cell, list | dict):
        raise ValueError("the prompt is neither text nor a list of messages with a role and a content")
    if isinstance(cell, str) and cell.lstrip().startswith(("[{'role':", "[{'content':")):
        raise ValueError("the prompt holds chat messages as Python prints them; write them as JSON")
    return cell if isinstance(cell, str) else as_text(cell)


def as_tools(cell: Any) -> tuple[dict[str, Any], ...]:
    """The schemas in a `tools` cell, in the form that chat templates take."""
    tools = [] if is_blank(cell) else unpacked(cell)
    if isinstance(tools, list):
        with suppress(ValueError, RecursionError):
            schemas = [
                _without_nulls(as_json(json.loads(one) if isinstance(one, str) else one)) for one in tools
            ]
            if all(isinstance(one, dict) and one.keys() & {"name", "function"} for one in schemas):
                return tuple(
                    one if "function" in one else {"type": "function", "function": one} for one in schemas
                )
    raise ValueError("the tools are not a list of JSON schemas; correct them, or give --tools-column none")


def _without_nulls(value: Any) -> Any:
    """Parquet gives every object of a column the fields of all the others, as nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(inner) for key, inner in value.items() if inner is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def _is_message(item: Any) -> bool:
    keys = set(map(column_key, item)) if isinstance(item, dict) else set()
    return keys >= {"role", "content"} or keys >= {"role", "toolcalls"} or keys >= {"from", "value"}


def _message(item: dict[str, Any]) -> dict[str, Any]:
    fields = {column_key(key): value for key, value in item.items()}
    role = as_text(fields.get("role", fields.get("from"))).lower()
    content = fields.get("content", fields.get("value"))
    kept = ("tool_calls", "tool_call_id", *(["name"] if role == "tool" else []))
    tool_use = {key: _without_nulls(as_json(item[key])) for key in kept if item.get(key)}
    if "tool_calls" in tool_use:
        content, tool_use["tool_calls"] = content or "", unpacked(tool_use["tool_calls"])
    if isinstance(content, list) and all(isinstance(part, dict) for part in content):
        content = [part.get("text") for part in content]
    parts = content if isinstance(content, list) else [content]
    if not role or not all(isinstance(part, str) for part in parts):
        raise ValueError("a message lacks a role or has content other than text; give text messages only")
    return {"role": _SHAREGPT_ROLES.get(role, role), "content": "\n".join(map(str, parts))} | tool_use
