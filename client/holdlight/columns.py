"""Copying a caller's columns. This runs on the trainer's thread, so it checks and copies and no more."""

import gc
import math
import operator
from array import array
from collections.abc import Mapping, Sized
from contextlib import suppress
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
    if set(map(type, values)) <= {str}:
        return values
    # Copying long transcripts would set off the garbage collector, at twice the cost of the copy.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _copy_chats(name, values)
    finally:
        if collecting:
            gc.enable()


def _copy_chats(name: str, values: list[Any]) -> list[Text]:
    """The rows of a group share one copy of their prompt, if it is plain text: True would equal 1."""
    copies: list[Text] = []
    plain: Text | None = None
    for value in values:
        try:
            if plain and type(value) is list and value == plain:
                copies.append(plain)
                continue
        except (ValueError, RuntimeError):  # arrays and tensors refuse to be compared
            pass
        copies.append(copy := _copy_text(name, value))
        is_plain = isinstance(copy, list) and all(
            type(each) is str for turn in copy for each in turn.values()
        )
        plain = copy if is_plain else None
    return copies


def _copy_text(name: str, value: Any) -> Text:
    if type(value) is list:
        with suppress(TypeError):  # a message is no dict
            chat = [*map(dict.copy, value)]
            for message in filter(gc.is_tracked, chat):
                _copy_values(message)
            return chat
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
    if type(value) is dict:
        copy = value.copy()
    elif isinstance(value, (list, tuple)):
        return [*map(_snapshot, value)]
    elif hasattr(value, "items"):
        copy = dict(value.items())
    else:
        return value
    # The collector does not track a dict that holds no container.
    if gc.is_tracked(copy):
        _copy_values(copy)
    return copy


def _copy_values(copy: dict[str, Any]) -> None:
    for key, item in copy.items():
        if type(item) is not str:
            copy[key] = _snapshot(item)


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
