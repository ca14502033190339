"""The values that an inventory is made of."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Vectors = NDArray[np.float32]
Progress = Callable[[int, int], object]
"""A callback that takes the amount of work done and its total."""


class Relation(NamedTuple):
    """How two rules bear on each other, as probabilities."""

    contradiction: float
    """Each of them contradicts the other."""
    entailment: float
    """One of them entails the other."""


@dataclass(frozen=True)
class Span:
    """A stretch of a prompt's text, verbatim, with its place."""

    start: int
    end: int
    text: str

    def overlaps(self, other: "Span") -> bool:
        return self.start < other.end and other.start < self.end


@dataclass(frozen=True)
class Statement:
    """A rule as one prompt has it."""

    text: str
    """It stands alone: no markup, and a list item carries the "never" that led the list in."""
    span: Span


@dataclass(frozen=True)
class Breakdown:
    """A prompt's rules, as a model gave them."""

    model: str
    statements: Sequence[Statement]
    dropped: int
    """How many of the model's rules had no verbatim support."""
    passed_over: int
    """How many statements are sentences of the prompt, because the model made no rule of them."""


@dataclass(frozen=True)
class Flag:
    """A span that games the grader."""

    kind: str
    span: Span


@dataclass(frozen=True)
class Rule:
    """One meaning, however each prompt words it."""

    text: str
    support: Mapping[str, Sequence[Span]]
    """By the name of each winner that carries it; identical prompts go by the first of their names."""
    in_baseline: bool
    convergent: bool
    """Enough distinct winners share it, the baseline lacks it, and it is not flagged."""
    flagged: bool = False
    place: float = 0.0
    """Where the winners have it, from 0 at their start to 1 at their end."""


@dataclass(frozen=True)
class Inventory:
    """The rules of a search's winning prompts, and the flags on them."""

    rules: Sequence[Rule]
    """The most widely shared first."""
    winners: int
    """How many distinct prompts won."""
    flags: Mapping[str, Sequence[Flag]]
    """By name, for every prompt that has any."""
    near_identical: bool
    dropped: int
    """Rules that a model gave without verbatim support."""
    method: str
    """A sentence on how rules were found and matched."""
    by_meaning: bool = True
    """False where rules were matched by their words alone, so that a shared rule may have been missed."""
    identical: Sequence[Sequence[str]] = field(default_factory=list)
    """Groups of names that have one prompt."""
    has_baseline: bool = False

    @property
    def convergent(self) -> list[Rule]:
        return [rule for rule in self.rules if rule.convergent]
