"""What every engine does. tests/reads/test_engines.py holds each to it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from holdlight_sidecar.reads.settings import ReadSettings
from holdlight_sidecar.reads.weights import Weights

FinishReason = Literal["stop", "length"]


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
    """None where the prompt does not fit in the model's context."""
    finish_reason: str
    prompt_tokens: int
    tokens: int


@dataclass(frozen=True)
class Description:
    """The engine's part of a protocol."""

    engine: str
    dtype: str
    prompts_digest: str
    too_long: int


class Engine(Protocol):
    version: str

    def load(self, weights: Weights) -> None:
        """Afterwards no output depends on earlier weights, or on the files staying as they are."""

    def generate(self, requests: Sequence[Request]) -> Iterator[list[Generated]]:
        """Yields after each decoding step whatever it finished, which may be nothing."""
