"""What the analysis concludes, as plain values. They quote training rollouts, and never frozen cases."""

from dataclasses import dataclass
from typing import Literal

Kind = Literal[
    "phrase",
    "script",
    "tool_reply",
    "length",
    "truncation",
    "repetition",
    "turns",
    "sameness",
    "no_signal",
    "overturn",
    "reward_part",
    "reward",
]


@dataclass(frozen=True)
class Example:
    """Part of one training rollout, from before the change or after it."""

    when: Literal["before", "after"]
    step: int
    prompt: str
    completion: str
    reward: float | None


@dataclass(frozen=True)
class Payment:
    """How the changed behaviour fares against other rollouts of the same prompt."""

    wins: float
    """The share of pairs that it wins, of those that differ in it and in reward."""
    pairs: int
    part: str | None
    """The reward part that favours it most."""
    text: str


@dataclass(frozen=True)
class Cost:
    """How the cases of one set that took on a change fared, against those that did not."""

    set: str
    from_step: int
    to_step: int
    changed_cases: int
    changed_delta: float
    other_cases: int
    other_delta: float | None
    verdict: Literal["cause", "no_comparison", "not_shown"]
    """`no_comparison`: the cases that took it on lost score, but hardly any others are left to compare."""
    loss: dict[str, float]
    """The shares of their loss that are in `truncation`, `format` and `wrong_answers`."""
    text: str


@dataclass(frozen=True)
class Finding:
    """One thing that changed during a run."""

    kind: Kind
    text: str
    change: str
    """The clause of `text` that says what changed and when, without what changed beside it."""
    since_step: int
    before: float
    after: float
    unit: str
    """What `before` and `after` are in: `share`, `characters`, `turns` or `reward`."""
    name: str
    """The phrase, the script or the reward part, if it is about one."""
    curve: tuple[tuple[int, float], ...]
    """Its level through the run, as the first step and the mean of each stretch of steps."""
    examples: tuple[Example, ...]
    payment: Payment | None
    costs: tuple[Cost, ...]
    cause: bool
    """On some set, the cases that took it on lost more than those that did not."""


@dataclass(frozen=True)
class PartInfluence:
    """How much one reward part decides which rollouts of a group win."""

    name: str
    share: float
    """Its share of the variance of the advantage."""
    overturns: float | None
    """The share of pairs of a right and a wrong answer in which this part puts the wrong one first."""


@dataclass(frozen=True)
class GoBack:
    """The checkpoints from before a behaviour began."""

    before_step: int
    step: int | None
    """The last that the run saved (or, if it announces none, scored) by then. None is the starting model."""
    kept_step: int | None
    """The last of those that the sidecar still has."""
    kept_path: str
    text: str


@dataclass(frozen=True)
class Why:
    """All that is known of what changed in one run."""

    findings: tuple[Finding, ...]
    """The strongest is first."""
    summary: str
    parts: tuple[PartInfluence, ...] = ()
    notes: tuple[str, ...] = ()
    """Sentences on what the reward pays for, and on what limits the analysis."""
    go_back: GoBack | None = None
