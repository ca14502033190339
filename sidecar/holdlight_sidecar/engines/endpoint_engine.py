"""The engine that is somebody else's server. It reads prompt checkpoints, and needs no torch."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import structlog

from holdlight_sidecar.checkpoints.failure import BadCheckpoint
from holdlight_sidecar.checkpoints.starting_model import NO_WEIGHTS_ON_ENDPOINT
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.endpoint.client import Client, EndpointFailed
from holdlight_sidecar.endpoint.replies import Reply
from holdlight_sidecar.endpoint.session import Ask
from holdlight_sidecar.endpoint.target import Target
from holdlight_sidecar.engines.interface import Description, Draw, Sample
from holdlight_sidecar.engines.prompts import as_messages, as_text, until_stop
from holdlight_sidecar.engines.settings import ReadSettings
from holdlight_sidecar.sets.case import Prompt

_PROBE = "Reply with the word OK."

logger = structlog.get_logger()


class EndpointEngine:
    def __init__(
        self, target: Target, settings: ReadSettings, prompts: Sequence[Prompt], output: Path
    ) -> None:
        self.output = output
        self.up = False
        self.starts = 0
        self._target, self._settings, self._prompts = target, settings, prompts
        self._client = Client(target, output)
        self._description: Description | None = None
        self._answers_as = ""

    def describe(self) -> Description:
        if self._description is None:
            self.starts += 1
            reply = self._client.probe(self._ask(_PROBE, "", 0))
            if not reply.prompt_tokens:
                logger.warning("the endpoint reports no token usage, so lengths and costs are unknown")
            self._answers_as, self.up = reply.model, True
            self._description = self._described()
        return self._description

    def load(self, weights: Weights) -> None:
        if weights.tensors or weights.adapter:
            raise BadCheckpoint(NO_WEIGHTS_ON_ENDPOINT)
        self.describe()

    def sample(self, draws: Sequence[Draw], policy_prompt: str) -> Iterator[list[Sample]]:
        self.describe()
        asks = [self._ask(self._prompts[draw.case], policy_prompt, draw.seed) for draw in draws]
        with closing(self._client.replies(asks)) as batches:
            for batch in batches:
                if any(reply.model not in ("", self._answers_as) for _, reply in batch):
                    self._description = None
                    raise EndpointFailed("the endpoint has begun to answer with another model")
                self.up = True
                yield [self._sample(draws[position], reply) for position, reply in batch]

    def discard(self) -> None:
        self.up = False

    def stop(self) -> None:
        self.up = False
        self._client.close()

    def _described(self) -> Description:
        options = [f"{name}={json.dumps(value)}" for name, value in sorted(self._target.options.items())]
        sent = [self._input(prompt, "") for prompt in self._prompts]
        rendered = "\n".join(sorted(json.dumps(each, sort_keys=True) for each in sent))
        return Description(
            engine=" ".join(filter(None, ["endpoint", self._answers_as, *options])),
            dtype="unknown",
            prompts_digest=hashlib.sha256(rendered.encode()).hexdigest()[:32],
            too_long=0,
        )

    def _input(self, prompt: Prompt, policy_prompt: str) -> dict[str, Any]:
        settings = self._settings
        if isinstance(prompt, str) and not settings.chat_template:
            return {"prompt": as_text(prompt, policy_prompt, settings)}
        body: dict[str, Any] = {"messages": as_messages(prompt, policy_prompt, settings)}
        if body["messages"][-1]["role"] == "assistant":
            body |= {"continue_final_message": True, "add_generation_prompt": False}
        if settings.template_option:
            body["chat_template_kwargs"] = settings.template_option
        return body

    def _ask(self, prompt: Prompt, policy_prompt: str, seed: int) -> Ask:
        settings, body = self._settings, self._input(prompt, policy_prompt)
        body |= {
            "max_tokens": settings.max_tokens,
            "temperature": settings.temperature,
            "stop": settings.stop or None,
        }
        if settings.temperature:
            # Some servers take a seed as a signed 32-bit number.
            body |= {"top_p": settings.top_p, "seed": seed % 2**31}
        return Ask("chat/completions" if "messages" in body else "completions", body)

    def _sample(self, draw: Draw, reply: Reply) -> Sample:
        text = None if reply.text is None else until_stop(reply.text, self._settings)
        return Sample(draw, text, reply.finish_reason, reply.prompt_tokens, reply.tokens, reply.seconds)
