"""Turning copied columns into messages, away from the trainer's thread."""

import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any

from holdlight.columns import Text
from holdlight.redact import Redactor
from holdlight.v1 import trainer_pb2 as wire

# Counted in characters, whose number Python knows without encoding them.
BATCH_CHARACTERS = 2**20
BATCH_ROWS = 2**15
# A batch that ends with two texts this long, at four bytes a character, still fits in one message.
MAX_TEXT_CHARACTERS = 12_000_000
# A read travels as one message, so its prompts and completions share this much.
READ_TEXT_BYTES = 64 * 2**20
CUT_MARK = "[cut by holdlight]"

_as_json = json.JSONEncoder(ensure_ascii=False, default=repr, skipkeys=True).encode

log = logging.getLogger("holdlight")


def encodable(text: str) -> str:
    """Spell out lone surrogates, which tokenizers can produce and UTF-8 cannot carry."""
    return text if text.isascii() else text.encode(errors="backslashreplace").decode()


def _stored_text(text: Text, redact: Redactor) -> str:
    """The text as the log will hold it: a chat as JSON, without secrets, and no longer than the limit."""
    flat = redact(text if isinstance(text, str) else _as_json(text))
    return flat if len(flat) <= MAX_TEXT_CHARACTERS else flat[:MAX_TEXT_CHARACTERS] + CUT_MARK


def _fill(field: Any, texts: Sequence[str]) -> None:
    try:
        field.extend(texts)
    except ValueError:  # a lone surrogate
        del field[:]
        field.extend(map(encodable, texts))


class RolloutBatches:
    """The rollouts of one call, encoded a batch at a time so that a huge step is never held twice."""

    def __init__(
        self,
        step: int,
        prompts: Sequence[Text],
        completions: Sequence[Text],
        rewards: Sequence[float],
        parts: Mapping[str, Sequence[float]],
    ) -> None:
        self.step, self.rows_left = step, len(prompts)
        self.dropped_because = ""
        self._prompts, self._completions, self._rewards, self._parts = prompts, completions, rewards, parts
        self._start = 0

    @property
    def has_text(self) -> bool:
        return not self.dropped_because

    def drop_text(self, reason: str) -> None:
        """The remaining batches carry only rewards."""
        self.dropped_because = self.dropped_because or reason
        self._prompts = self._completions = ()

    def next_batch(self) -> wire.Upload:
        upload = wire.Upload(rollouts=wire.Rollouts(step=self.step))
        batch, count = upload.rollouts, min(self.rows_left, BATCH_ROWS)
        if self.has_text:
            prompts, completions = self._next_texts(count)
            _fill(batch.prompts, prompts)
            _fill(batch.completions, completions)
            count = len(prompts)
        rows = slice(self._start, self._start + count)
        batch.rewards.extend(self._rewards[rows])
        for name, values in self._parts.items():
            batch.parts.add(name=encodable(name), values=values[rows])
        self._start, self.rows_left = rows.stop, self.rows_left - count
        return upload

    def _next_texts(self, most: int) -> tuple[list[str], list[str]]:
        prompts: list[str] = []
        completions: list[str] = []
        redact, room, shared = Redactor(), BATCH_CHARACTERS, None
        for row in range(self._start, self._start + most):
            # The rows of a group share their prompt.
            given = self._prompts[row]
            prompts.append(prompts[-1] if given is shared else _stored_text(given, redact))
            completions.append(_stored_text(self._completions[row], redact))
            room, shared = room - len(prompts[-1]) - len(completions[-1]), given
            if room <= 0:
                break
        return prompts, completions


def scores_upload(scores: wire.Scores, prompts: Sequence[Text], completions: Sequence[Text]) -> wire.Upload:
    """`scores` with its texts. If they do not fit in one message, the longest lose their middles."""
    upload, redact = wire.Upload(scores=scores), Redactor()
    texts = [
        _stored_text(text, redact).encode(errors="backslashreplace") for text in (*prompts, *completions)
    ]
    limit = _equal_share([len(text) for text in texts], READ_TEXT_BYTES)
    if cut := sum(len(text) > limit for text in texts):
        message = "holdlight: %d texts of the scores at step %d were cut to %d bytes; every score is kept"
        log.warning(message, cut, scores.step, limit)
    fitted = [_without_middle(text, limit) for text in texts]
    upload.scores.prompts.extend(fitted[: len(prompts)])
    upload.scores.completions.extend(fitted[len(prompts) :])
    return upload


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
