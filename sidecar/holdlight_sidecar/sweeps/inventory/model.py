"""What an inventory finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    """Verbatim text of a prompt."""

    start: int
    end: int
    text: str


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
    """By the name of each winner that carries it."""
    in_baseline: bool
    convergent: bool
    """Enough distinct winners share it, the baseline lacks it, and it is not flagged."""


@dataclass(frozen=True)
class Inventory:
    rules: Sequence[Rule]
    """The most widely shared first."""
    winners: int
    """Identical prompts count once."""
    flags: Mapping[str, Sequence[Flag]]
    near_identical: bool
    dropped: int
    """Rules that a model gave without verbatim support."""
    method: str
    """A sentence on how rules were found and matched."""
