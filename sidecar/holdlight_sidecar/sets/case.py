"""A held-out case and the grade of a reply. Grader workers import this, so it imports nothing heavy."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Prompt = str | Sequence[dict[str, Any]]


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

    @property
    def question(self) -> str:
        """The prompt's text, or that of its last message."""
        return self.prompt if isinstance(self.prompt, str) else self.prompt[-1]["content"]


@dataclass(frozen=True, slots=True)
class Grade:
    """A grade is the outcome of grading one completion."""

    score: float | None
    """None if the completion is unscorable."""
    fault: str | None = None
    """Why it is unscorable. Never quotes a case or a completion."""
    answer: str | None = None
    """The answer found in the completion: "" if there was none, None if the grader does not say."""


class Unscorable(Exception):
    """A grader raises this when it cannot use a case. The message is the fault, so it quotes nothing."""
