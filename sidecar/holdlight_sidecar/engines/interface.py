"""What every engine does, and what vLLM and transformers each do inside one: tokens in, tokens out.

tests/reads/test_engines.py holds each engine to it.
"""

from collections.abc import Collection, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, Protocol

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.settings import EngineSettings, SamplingSettings
from holdlight_sidecar.sets.case import Prompt

Tools = Sequence[dict[str, Any]]
"""Functions that the model may call, as OpenAI's API and chat templates take them."""

_FAULTS = {
    "prompt_too_long": "the prompt does not fit in the model's context",
    "content_filter": "the endpoint's content filter withheld the completion",
}


@dataclass(frozen=True)
class EngineSpec:
    """What an engine's process is started with."""

    name: str
    model_folder: Path
    start: Weights
    settings: EngineSettings


@dataclass(frozen=True)
class Workload:
    """The prompts of one set and how they are sampled, which tell an engine how much room it needs."""

    prompts: Sequence[Prompt]
    """Empty for a set whose requests come from a harness."""
    sampling: SamplingSettings
    tools: Sequence[Tools] = ()
    """Each prompt's tools, or empty if none has any."""

    def prompts_with_tools(self) -> Iterator[tuple[Prompt, Tools]]:
        return zip(self.prompts, self.tools or [()] * len(self.prompts), strict=True)


@dataclass(frozen=True)
class Request:
    """One sample to take. The caller chooses its id, which no unfinished request may share."""

    id: int
    prompt: Prompt
    sampling: SamplingSettings
    seed: int
    policy_prompt: str = ""
    """A prompt checkpoint's text, which takes the place of the system prompt."""
    tools: Tools = ()
    adapter: int = 0
    """A number that `load_beside` gave, or zero for the loaded weights."""


@dataclass(frozen=True)
class Sample:
    """The answer to the request with the same id."""

    id: int
    completion: str | None
    """The reply, without its reasoning. None where there is none to be had, and `fault` says why."""
    finish_reason: str
    prompt_tokens: int
    """This and `tokens` are zero where an endpoint does not report them."""
    tokens: int
    reasoning: str | None = None
    seconds: float | None = field(default=None, compare=False)
    """The request's own time, without waits for a rate limit, a retry or a Ray worker."""

    @property
    def fault(self) -> str | None:
        return _FAULTS.get(self.finish_reason)


@dataclass(frozen=True)
class RenderedPrompts:
    """One workload's prompts as the model sees them."""

    digest: str
    too_long: int
    """How many do not fit in the model's context."""


@dataclass(frozen=True)
class Description:
    """The engine's part of a protocol."""

    engine: str
    dtype: str
    workloads: tuple[RenderedPrompts, ...]


@dataclass(frozen=True)
class Served:
    """An OpenAI-compatible endpoint on the loaded weights."""

    url: str
    """It ends in /v1."""
    key: str = field(repr=False)
    model: str


class ReadingEngine(Protocol):
    """An engine as reads use it, wherever it runs. It generates on while its caller does other work.

    One thread calls it; any may `serve` or `stop`. Its methods raise `ChildError`, or InputError where the
    settings are at fault.
    """

    output: Path

    @property
    def up(self) -> bool: ...

    @property
    def starts(self) -> int: ...

    def describe(self) -> Description:
        """Starts it, if it is not running."""

    def load(self, weights: Weights) -> None:
        """Loading other weights aborts every unfinished request, and ends all serving."""

    def load_beside(self, adapter: Weights) -> int:
        """Takes another adapter beside the loaded one, until the next `load`, while requests go on.

        Returns its number for requests, or zero if the two cannot share a batch.
        """

    def add(self, requests: Sequence[Request]) -> None:
        """Requests start in the order added, on the weights loaded last."""

    def abort(self, ids: Collection[int]) -> None:
        """No sample is returned for these afterwards. Unknown ids are ignored."""

    def finished(self, timeout: float) -> list[Sample]:
        """All that has finished since the last call, after waiting up to `timeout` for the first.

        Raises if the engine has died, or has had work and made no progress for `engine_timeout`.
        """

    def serve(
        self, sampling: SamplingSettings, seed: int, policy_prompt: str = ""
    ) -> AbstractContextManager[Served]:
        """Lends the loaded weights to a harness. On exit its unfinished and later requests are refused.

        The engine must have been opened with a workload that has no prompts.
        """

    def discard(self) -> None:
        """After a failure: forget all requests, so that the next use starts afresh."""

    def stop(self) -> None: ...


def sample_all(engine: ReadingEngine, requests: Sequence[Request]) -> Iterator[list[Sample]]:
    """One sample for each request, in batches as they finish, from an engine that has no other work."""
    engine.add(requests)
    left = len(requests)
    while left:
        if samples := engine.finished(timeout=1):
            left -= len(samples)
            yield samples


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
