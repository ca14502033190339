"""What vLLM and transformers each do inside an engine's process: tokens in, tokens out."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import Served
from holdlight_sidecar.engines.settings import SamplingSettings


@dataclass(frozen=True)
class TokenRequest:
    """A rendered prompt and how to continue it. Its key is never used again."""

    key: int
    tokens: Sequence[int]
    sampling: SamplingSettings
    seed: int
    max_tokens: int
    """The sampling's own limit, or less where the context ends sooner."""
    stop_token_ids: frozenset[int]
    adapter: int = 0


@dataclass(frozen=True)
class Generated:
    """The continuation of the request with the same key."""

    key: int
    tokens: Sequence[int]
    """With the stop token, if one ended it."""
    finish_reason: Literal["stop", "length"]


@dataclass(frozen=True)
class HarnessRead:
    """How the requests of one harness are sampled, where they do not say."""

    sampling: SamplingSettings
    seed: int
    policy_prompt: str
    context: int
    stop_token_ids: frozenset[int]
    chat_stop_token_ids: frozenset[int]
    """The same, and the template's end of turn."""


class Server(Protocol):
    """An OpenAI-compatible endpoint on a decoder. The decoder's thread calls it."""

    def begin(self, read: HarnessRead) -> Served: ...

    def end(self, key: str | None = None) -> None:
        """Refuses the unfinished and later requests with this key, or with any."""


class Decoder(Protocol):
    """A model that continues many prompts at once, a step at a time. One thread calls it."""

    version: str
    server: Server | None
    """It has one if any set is read by a harness."""

    @property
    def busy(self) -> bool: ...

    def load(self, weights: Weights) -> list[str]:
        """Afterwards no output depends on earlier weights, or on the files staying as they are.

        Returns what the operator should be told, once, about how they were loaded.
        """

    def load_beside(self, adapter: Weights) -> int:
        """As in `ReadingEngine`."""

    def add(self, requests: Sequence[TokenRequest]) -> None: ...

    def abort(self, keys: Collection[int]) -> None: ...

    def step(self) -> list[Generated]:
        """Runs one decoding step, and returns whatever it finished."""
