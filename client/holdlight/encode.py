"""Turning copied columns into messages, away from the trainer's thread."""

import json
import logging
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
# A read travels as one message, so its prompts and completions share this much.
READ_TEXT_BYTES = 64 * 2**20
CUT_MARK = "[cut by holdlight]"

_as_json = json.JSONEncoder(ensure_ascii=False, default=repr).encode

log = logging.getLogger("holdlight")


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


def score_uploads(
    scores: wire.Scores, prompts: Sequence[Text], completions: Sequence[Text]
) -> Iterator[wire.Upload]:
    """One upload: `scores` with its texts. If they do not fit, the longest lose their middles."""
    upload = wire.Upload(scores=scores)
    texts = [text.encode(errors="backslashreplace") for text in (*_flatten(prompts), *_flatten(completions))]
    limit = _equal_share([len(text) for text in texts], READ_TEXT_BYTES)
    if cut := sum(len(text) > limit for text in texts):
        log.warning(
            "holdlight: %d texts of the scores at step %d were cut to %d bytes to fit; every score is kept",
            cut,
            scores.step,
            limit,
        )
    fitted = [_without_middle(text, limit) for text in texts]
    upload.scores.prompts.extend(fitted[: len(prompts)])
    upload.scores.completions.extend(fitted[len(prompts) :])
    yield upload


def _equal_share(sizes: Sequence[int], room: int) -> int:
    """The largest limit on each size with which all of them fit in `room`."""
    for smaller, size in enumerate(sorted(sizes)):
        if size > (share := room // (len(sizes) - smaller)):
            return share
        room -= size
    return max(sizes, default=0)


def _without_middle(text: bytes, limit: int) -> str:
    """A transcript's two ends have the task and the answer."""
    if len(text) <= limit:
        return text.decode()
    end = (limit - len(CUT_MARK)) // 2
    return text[:end].decode(errors="ignore") + CUT_MARK + text[len(text) - end :].decode(errors="ignore")
