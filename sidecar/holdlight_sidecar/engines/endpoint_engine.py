"""The engine that is somebody else's server. It reads prompt checkpoints, and needs no torch."""

import hashlib
import json
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import structlog

from holdlight_sidecar.checkpoints.starting_model import NO_WEIGHTS_ON_ENDPOINT
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.endpoint.client import Client, EndpointFailed
from holdlight_sidecar.endpoint.session import Ask, Reply
from holdlight_sidecar.endpoint.target import Target
from holdlight_sidecar.engines.interface import (
    Description,
    RenderedPrompts,
    Request,
    Sample,
    Served,
    Workload,
)
from holdlight_sidecar.engines.prompts import as_messages, as_text, until_stop
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.errors import BadCheckpoint, InputError
from holdlight_sidecar.sets.reasoning import closed_unopened, opened_by_prompt, part_reasoning

_PROBE = "Reply with the word OK."
_NOT_SERVED = (
    "a set that a harness reads needs an engine that Holdlight starts, not --endpoint;"
    " run the harness against the endpoint yourself, and send its log with `holdlight submit`"
)

logger = structlog.get_logger()


class EndpointEngine:
    """A `ReadingEngine` that sends each request to an OpenAI-compatible API."""

    def __init__(self, target: Target, workloads: Sequence[Workload], output: Path) -> None:
        if not all(each.prompts for each in workloads):
            raise InputError(_NOT_SERVED)
        self.output = output
        self.up = False
        self.starts = 0
        self._target, self._workloads = target, workloads
        self._client = Client(target, output)
        self._description: Description | None = None
        self._answers_as = ""
        self._unfinished: dict[int, Request] = {}
        self._template_opens: dict[str, str] = {}
        """By template options, the reasoning mark that the server's template is seen to open."""

    def describe(self) -> Description:
        if self._description is None:
            self.starts += 1
            for workload in self._workloads:
                reply = self._client.probe(_ask(Request(0, _PROBE, workload.sampling, 0)))
                if workload.sampling.chat_template:
                    self._template_opens[repr(workload.sampling.template_option)] = closed_unopened(
                        reply.text or ""
                    )
            if not reply.prompt_tokens:
                logger.warning("the endpoint reports no token usage, so lengths and costs are unknown")
            self._answers_as, self.up = reply.model, True
            options = [f"{name}={json.dumps(value)}" for name, value in sorted(self._target.options.items())]
            engine = " ".join(filter(None, ["endpoint", self._answers_as, *options]))
            self._description = Description(engine, "unknown", tuple(map(_summarise, self._workloads)))
        return self._description

    def load(self, weights: Weights) -> None:
        if weights.tensors:
            raise BadCheckpoint(NO_WEIGHTS_ON_ENDPOINT)
        self.describe()

    def load_beside(self, adapter: Weights) -> int:
        return 0

    def add(self, requests: Sequence[Request]) -> None:
        self.describe()
        self._unfinished |= {request.id: request for request in requests}
        self._client.add({request.id: _ask(request) for request in requests})

    def abort(self, ids: Collection[int]) -> None:
        self._client.abort(ids)
        for each in ids:
            self._unfinished.pop(each, None)

    def finished(self, timeout: float) -> list[Sample]:
        replies = self._client.finished(timeout)
        if any(reply.model not in ("", self._answers_as) for reply in replies.values()):
            self._description = None
            raise EndpointFailed("the endpoint has begun to answer with another model")
        self.up = self.up or bool(replies)
        return [self._sample(self._unfinished.pop(number), reply) for number, reply in replies.items()]

    def serve(
        self, sampling: SamplingSettings, seed: int, policy_prompt: str = ""
    ) -> AbstractContextManager[Served]:
        raise InputError(_NOT_SERVED)

    def discard(self) -> None:
        self.up, self._unfinished = False, {}
        self._client.reset()

    def stop(self) -> None:
        self.up = False
        self._client.close()

    def _sample(self, request: Request, reply: Reply) -> Sample:
        reasoning, text = reply.reasoning, reply.text and until_stop(reply.text, request.sampling)
        if text and reasoning is None:  # The server has no parser for it.
            sent = _input(request)
            if "prompt" in sent or "continue_final_message" in sent:
                opened = opened_by_prompt(sent.get("prompt", ""), request.prompt)
            else:
                opened = self._template_opens.get(repr(request.sampling.template_option), "")
            reasoning, text = part_reasoning(text, opened)
        return Sample(
            request.id, text, reply.finish_reason, reply.prompt_tokens, reply.tokens, reasoning, reply.seconds
        )


def _summarise(workload: Workload) -> RenderedPrompts:
    sent = (
        _input(Request(0, prompt, workload.sampling, 0, tools=tools))
        for prompt, tools in workload.prompts_with_tools()
    )
    rendered = "\n".join(sorted(json.dumps(each, sort_keys=True) for each in sent))
    return RenderedPrompts(hashlib.sha256(rendered.encode()).hexdigest()[:32], too_long=0)


def _input(request: Request) -> dict[str, Any]:
    """The fields of the body that say what the model sees."""
    prompt, settings = request.prompt, request.sampling
    if isinstance(prompt, str) and not settings.chat_template:
        return {"prompt": as_text(prompt, request.policy_prompt, settings)}
    body: dict[str, Any] = {"messages": as_messages(prompt, request.policy_prompt, settings)}
    if body["messages"][-1]["role"] == "assistant":
        body |= {"continue_final_message": True, "add_generation_prompt": False}
    if settings.template_option:
        body["chat_template_kwargs"] = settings.template_option
    if request.tools:
        body["tools"] = list(request.tools)
    return body


def _ask(request: Request) -> Ask:
    settings = request.sampling
    body = _input(request) | {
        "max_tokens": settings.max_tokens,
        "temperature": settings.temperature,
        "stop": settings.stop or None,
    }
    if settings.temperature:
        # Some servers take a seed as a signed 32-bit number.
        body |= {"top_p": settings.top_p, "seed": request.seed % 2**31}
    return Ask("chat/completions" if "messages" in body else "completions", body)
