"""What every engine does. tests/reads/test_engines.py holds each to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, Protocol

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.settings import ReadSettings

FinishReason = Literal["stop", "length"]
_FAULTS = {
    "prompt_too_long": "the prompt does not fit in the model's context",
    "content_filter": "the endpoint's content filter withheld the completion",
}


@dataclass(frozen=True)
class EngineSpec:
    name: str
    model_folder: Path
    start: Weights
    settings: ReadSettings
    adapter_rank: int = 0
    """The highest LoRA rank that it must take."""


@dataclass(frozen=True)
class Request:
    tokens: Sequence[int]
    max_tokens: int
    seed: int


@dataclass(frozen=True)
class Generated:
    request: int
    tokens: Sequence[int]
    """With the end-of-sequence token, if one ended it."""
    finish_reason: FinishReason


@dataclass(frozen=True)
class Draw:
    """One sample to take of one case."""

    case: int
    sample: int
    seed: int


@dataclass(frozen=True)
class Sample:
    draw: Draw
    completion: str | None
    """None where there is none to be had, and `fault` says why."""
    finish_reason: str
    prompt_tokens: int
    """This and `tokens` are zero where an endpoint does not report them."""
    tokens: int
    seconds: float | None = field(default=None, compare=False)
    """The request's own time, from an engine whose calls also wait for rate limits, retries or workers."""

    @property
    def fault(self) -> str | None:
        return _FAULTS.get(self.finish_reason)


@dataclass(frozen=True)
class Description:
    """The engine's part of a protocol."""

    engine: str
    dtype: str
    prompts_digest: str
    too_long: int


class ReadingEngine(Protocol):
    """An engine as reads use it, wherever it runs. One thread calls it; any may `stop` it.

    Its methods raise `ChildError`, or InputError where the settings are at fault.
    """

    output: Path

    @property
    def up(self) -> bool: ...

    @property
    def starts(self) -> int: ...

    def describe(self) -> Description:
        """Starts it, if it is not running."""

    def load(self, weights: Weights) -> None: ...

    def sample(self, draws: Sequence[Draw], policy_prompt: str) -> Iterator[list[Sample]]:
        """One sample for each draw, in any order, from the weights loaded last."""

    def discard(self) -> None:
        """After a failure: the next use starts afresh."""

    def stop(self) -> None: ...


class Engine(Protocol):
    """What turns tokens into tokens, inside an engine's process."""

    version: str

    def load(self, weights: Weights) -> None:
        """Afterwards no output depends on earlier weights, or on the files staying as they are."""

    def generate(self, requests: Sequence[Request]) -> Iterator[list[Generated]]:
        """Yields after each decoding step whatever it finished, which may be nothing."""
