"""Turning copied columns into messages, away from the trainer's thread."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate
from operator import add
from typing import Any

from holdlight.columns import Text
from holdlight.v1 import trainer_pb2 as wire

# Counted in characters, whose number Python knows without encoding them.
BATCH_CHARACTERS = 2**20
BATCH_ROWS = 2**15
# Two texts this long, at four bytes a character, still fit in one message.
MAX_TEXT_CHARACTERS = 12_000_000
CUT_MARK = "[cut by holdlight]"

_as_json = json.JSONEncoder(ensure_ascii=False, default=repr).encode


def encodable(text: str) -> str:
    """Spell out lone surrogates, which tokenizers can produce and UTF-8 cannot carry."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _flatten(column: Sequence[Any]) -> Sequence[str]:
    if not set(map(type, column)) <= {str}:
        # The rows of a group share one copy of their chat.
        distinct = dict(zip(map(id, column), column, strict=True))
        flat = {key: text if isinstance(text, str) else _as_json(text) for key, text in distinct.items()}
        column = [flat[id(text)] for text in column]
    if max(map(len, column), default=0) > MAX_TEXT_CHARACTERS:
        limit = MAX_TEXT_CHARACTERS
        return [text if len(text) <= limit else text[:limit] + CUT_MARK for text in column]
    return column


def _batches(prompts: Sequence[str], completions: Sequence[str]) -> Iterator[slice]:
    before = [0, *accumulate(map(add, map(len, prompts), map(len, completions)))]
    start = 0
    while start < len(prompts):
        fitting = bisect_right(before, before[start] + BATCH_CHARACTERS) - 1
        end = min(max(fitting, start + 1), start + BATCH_ROWS)
        yield slice(start, end)
        start = end


def _fill(field: Any, texts: Sequence[str]) -> None:
    try:
        field.extend(texts)
    except ValueError:  # a lone surrogate
        del field[:]
        field.extend(map(encodable, texts))


def rollout_uploads(
    step: int,
    prompts: Sequence[Text],
    completions: Sequence[Text],
    rewards: Sequence[float],
    parts: Mapping[str, Sequence[float]],
) -> Iterator[wire.Upload]:
    prompt_texts, completion_texts = _flatten(prompts), _flatten(completions)
    for rows in _batches(prompt_texts, completion_texts):
        upload = wire.Upload()
        batch = upload.rollouts
        batch.step = step
        _fill(batch.prompts, prompt_texts[rows])
        _fill(batch.completions, completion_texts[rows])
        batch.rewards.extend(rewards[rows])
        for name, values in parts.items():
            batch.parts.add(name=encodable(name), values=values[rows])
        yield upload
