"""Turning copied columns into messages, away from the trainer's thread."""

import json
from collections.abc import Iterator, Mapping, Sequence

from holdlight.columns import Text
from holdlight.v1 import trainer_pb2 as wire

BATCH_BYTES = 2 * 2**20
# Two texts this long, at four bytes a character, still fit in one message.
MAX_TEXT_CHARACTERS = 12_000_000
CUT_MARK = "[cut by holdlight]"


def encodable(text: str) -> str:
    """Spell out lone surrogates, which tokenizers can produce and UTF-8 cannot carry."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _flatten(text: Text) -> str:
    if not isinstance(text, str):
        text = json.dumps(text, ensure_ascii=False, default=repr)
    text = encodable(text)
    return text if len(text) <= MAX_TEXT_CHARACTERS else text[:MAX_TEXT_CHARACTERS] + CUT_MARK


def _batches(prompts: Sequence[str], completions: Sequence[str]) -> Iterator[slice]:
    start = size = 0
    for row, texts in enumerate(zip(prompts, completions, strict=True)):
        both = "".join(texts)
        row_bytes = len(both) if both.isascii() else len(both.encode())
        if size and size + row_bytes > BATCH_BYTES:
            yield slice(start, row)
            start, size = row, 0
        size += row_bytes + 16
    if size:
        yield slice(start, None)


def rollout_uploads(
    step: int,
    prompts: Sequence[Text],
    completions: Sequence[Text],
    rewards: Sequence[float],
    parts: Mapping[str, Sequence[float]],
) -> Iterator[wire.Upload]:
    prompt_texts, completion_texts = list(map(_flatten, prompts)), list(map(_flatten, completions))
    for rows in _batches(prompt_texts, completion_texts):
        upload = wire.Upload()
        batch = upload.rollouts
        batch.step = step
        batch.prompts.extend(prompt_texts[rows])
        batch.completions.extend(completion_texts[rows])
        batch.rewards.extend(rewards[rows])
        for name, values in parts.items():
            batch.parts.add(name=encodable(name), values=values[rows])
        yield upload
