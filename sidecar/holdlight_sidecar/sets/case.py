"""One held-out case. Grader workers import this, so it imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Prompt = str | Sequence[dict[str, str]]


@dataclass(frozen=True, slots=True)
class Case:
    """A case is one question of a frozen set, with what is needed to ask it and to grade a reply."""

    id: str
    prompt: Prompt
    """Text, or chat messages with a `role` and a `content` each."""
    answer: str
    slice: str | None = None
    cluster: str | None = None
    extra: dict[str, Any] = field(default_factory=dict)
    """The file's other columns as JSON values, for the user's grader."""
    tools: tuple[dict[str, Any], ...] = ()
    """The schemas of the tools that the chat template offers to the model."""
