"""Copying a caller's columns. This runs on the trainer's thread, so it checks and copies and no more."""

import math
import operator
from array import array
from collections.abc import Mapping, Sized
from contextlib import suppress
from itertools import chain
from typing import Any

Text = str | list[dict[str, Any]]


def whole_step(step: Any) -> int:
    try:
        whole = operator.index(step)
    except TypeError:
        raise TypeError(f"step must be a whole number, not {step!r}") from None
    if not 0 <= whole < 2**63:
        raise ValueError(f"step must be from 0 to 2**63 - 1, not {whole}")
    return whole


def as_list(name: str, column: Any) -> list[Any]:
    values = column.tolist() if hasattr(column, "tolist") else column
    if isinstance(values, str | bytes | Mapping) or not hasattr(values, "__iter__"):
        raise TypeError(f"{name} must be a list with one entry per row, not a {type(values).__name__}")
    return list(values)


def copy_texts(name: str, column: Any) -> list[Text]:
    values = as_list(name, column)
    kinds = set(map(type, values))
    if kinds <= {str}:
        return values
    if kinds == {list}:
        with suppress(TypeError, ValueError, RuntimeError):  # arrays and tensors refuse to be compared
            return _copy_plain_chats(values)
    return [_copy_text(name, value) for value in values]


def _copy_plain_chats(chats: list[Any]) -> list[Text]:
    """One copy for each run of equal chats. TypeError unless all messages are dicts of text."""
    copies: list[Text] = []
    messages: list[dict[str, Any]] = []
    copy = None
    for chat in chats:
        if copy is None or chat != copy:
            copy = [*map(dict.copy, chat)]
            messages += copy
        copies.append(copy)
    keys, contents = set().union(*messages), chain.from_iterable(map(dict.values, messages))
    if not set(map(type, chain(keys, contents))) <= {str, type(None)} or None in keys:
        raise TypeError
    return copies


def _copy_text(name: str, value: Any) -> Text:
    if isinstance(value, str):
        return value
    messages = [value] if isinstance(value, Mapping) else value
    if hasattr(messages, "__iter__") and all(hasattr(message, "items") for message in messages):
        return [_snapshot(message) for message in messages]
    raise TypeError(
        f"{name} must hold text or chat messages, not {type(value).__name__}: decode tokens first"
    )


def _snapshot(value: Any) -> Any:
    """Copy the containers and share the leaves; `deepcopy` would copy images too."""
    if hasattr(value, "items"):
        return {str(key): item if type(item) is str else _snapshot(item) for key, item in value.items()}
    return [_snapshot(item) for item in value] if isinstance(value, list | tuple) else value


def copy_numbers(name: str, column: Any) -> "array[float]":
    """None becomes NaN, which the wire format reads as "none"."""
    if getattr(column, "ndim", 1) == 2 and column.shape[1] == 1:
        column = column.reshape(-1)
    values = as_list(name, column)
    with suppress(TypeError, ValueError, OverflowError):
        return array("d", values)
    try:
        return array("d", [math.nan if value is None else value for value in values])
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must hold one number or None per row ({error})") from None


def copy_labels(name: str, column: Any) -> list[str]:
    return [value if type(value) is str else _label(value) for value in as_list(name, column)]


def _label(value: Any) -> str:
    """Whole numbers get one spelling, since a table with a gap turns the ids 1, 2 into 1.0, 2.0."""
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def require_equal_lengths(columns: Mapping[str, Sized]) -> None:
    if len({len(column) for column in columns.values()}) > 1:
        lengths = ", ".join(f"{name} has {len(column)}" for name, column in columns.items())
        raise ValueError(f"columns must be of equal length, but {lengths}")
