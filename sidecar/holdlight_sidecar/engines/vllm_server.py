"""The warm vLLM as an OpenAI-compatible endpoint, for a harness that reads a checkpoint.

vLLM's own routes, renderer and parsers handle each request, on a thread of their own. In place of the engine
that `vllm serve` would start for them, they are given the decoder that samples every other set.
"""

import asyncio
import hashlib
import json
import os
import secrets
import socket
import threading
from argparse import Namespace
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import partial
from http import HTTPStatus
from itertools import count
from typing import Any

import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Request
from fastapi.responses import JSONResponse
from vllm.entrypoints.openai.chat_completion import api_router as chat_routes
from vllm.entrypoints.openai.chat_completion.serving import OpenAIServingChat
from vllm.entrypoints.openai.completion import api_router as completion_routes
from vllm.entrypoints.openai.completion.serving import OpenAIServingCompletion
from vllm.entrypoints.openai.models import api_router as model_routes
from vllm.entrypoints.openai.models.protocol import BaseModelPath
from vllm.entrypoints.openai.models.serving import OpenAIServingModels
from vllm.entrypoints.serve.exception_handling.handlers.vllm_error import vllm_error_handler
from vllm.entrypoints.serve.exception_handling.register import init_exception_handler
from vllm.entrypoints.serve.tokenize import api_router as tokenizer_routes
from vllm.entrypoints.serve.tokenize.serving import ServingTokenization
from vllm.exceptions import GracefulHTTPError, VLLMValidationError
from vllm.renderers.online_renderer import OnlineRenderer

from holdlight_sidecar.engines.interface import HarnessRead, Served
from holdlight_sidecar.engines.prompts import PINNED_DATE, TEMPLATE_CLOCK, as_messages
from holdlight_sidecar.engines.vllm_model import VllmModel
from holdlight_sidecar.engines.vllm_parsers import Parsers
from holdlight_sidecar.errors import InputError

MODEL_NAME = "checkpoint"
_ENDED = "this key is not that of a read in progress"
# Longer than clients keep an idle connection, so that none is closed just as a request is sent on it.
_KEEP_ALIVE_SECONDS = 600


@dataclass(eq=False)
class _Session:
    """One harness's use of the endpoint."""

    key: str
    read: HarnessRead
    times_asked: Counter[bytes] = field(default_factory=Counter)

    def seed_for(self, tokens: Sequence[int], own_seed: int | None) -> int:
        """The same in every read, whatever the order of the requests, and new for each repeat of a prompt."""
        content = hashlib.sha256(json.dumps([self.read.seed, own_seed, tokens]).encode()).digest()
        self.times_asked[content] += 1
        return int.from_bytes(hashlib.sha256(b"%s%d" % (content, self.times_asked[content])).digest()[:4])


@dataclass(frozen=True)
class _Call:
    """What one HTTP request says that vLLM does not pass on to its engine."""

    session: _Session
    is_chat: bool
    gives_max_tokens: bool


@dataclass(frozen=True)
class _Generation:
    session: _Session
    outputs: asyncio.Queue[Any]
    """vLLM's outputs for it, or an exception."""


_call: ContextVar[_Call] = ContextVar("call")


class VllmServer:
    """An HTTP server whose requests join the decoder's batch. Only the decoder's thread calls its methods."""

    def __init__(
        self,
        model: VllmModel,
        parsers: Parsers,
        host: str,
        on_decoder_thread: Callable[[Callable[[], None]], None],
    ) -> None:
        self._model, self._on_decoder_thread = model, on_decoder_thread
        self._sessions: dict[str, _Session] = {}
        self._generations: dict[str, _Generation] = {}
        self._ids = count()
        app = _build_app(_EngineClient(model.engine, self._generate), parsers, self._admit)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            listener = socket.create_server((host, 0), family=family, backlog=4096)
        except OSError as error:
            raise InputError(
                f"--harness-host {host}: {error.strerror}; give an address of this machine"
            ) from None
        # asyncio does this only for sockets that it made. Without it each reply waits 40 ms.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/v1"
        config = uvicorn.Config(
            app, log_level="warning", lifespan="off", timeout_keep_alive=_KEEP_ALIVE_SECONDS
        )
        self._loop = asyncio.new_event_loop()
        serving = uvicorn.Server(config).serve([listener])
        threading.Thread(target=self._loop.run_until_complete, args=[serving], daemon=True).start()

    def begin(self, read: HarnessRead) -> Served:
        key = secrets.token_hex(24)
        self._sessions[key] = _Session(key, read)
        return Served(self._url, key, MODEL_NAME)

    def end(self, key: str | None = None) -> None:
        """Ends the session with this key, or all of them, and fails their unfinished requests."""
        self._sessions = {
            each: session for each, session in self._sessions.items() if key not in (None, each)
        }
        for name, generation in list(self._generations.items()):
            if generation.session.key not in self._sessions:
                self._abort(name)
                self._fail(generation, GracefulHTTPError(_ENDED, HTTPStatus.UNAUTHORIZED))

    def deliver(self, outputs: Sequence[Any]) -> list[Any]:
        """Hands a step's outputs to the HTTP requests that wait for them, and returns the others."""
        others, ours = [], []
        for output in outputs:
            if generation := self._generations.get(output.request_id):
                ours.append((generation.outputs, output))
                if output.finished:
                    del self._generations[output.request_id]
            else:
                others.append(output)
        if ours:
            self._loop.call_soon_threadsafe(_put_all, ours)
        return others

    async def _admit(self, request: Request) -> None:
        """Checks the key, and puts the set's defaults into the body before vLLM validates it."""
        session = self._sessions.get(request.headers.get("authorization", "").removeprefix("Bearer "))
        if session is None:
            raise HTTPException(401, _ENDED)
        if not request.url.path.endswith("/completions") or not isinstance(
            body := await request.json(), dict
        ):
            return
        is_chat, sampling = "messages" in body, session.read.sampling
        gives_max_tokens = any(body.get(name) is not None for name in ("max_tokens", "max_completion_tokens"))
        _call.set(_Call(session, is_chat, gives_max_tokens))
        defaults = {"temperature": sampling.temperature, "top_p": sampling.top_p, "stop": list(sampling.stop)}
        body |= {name: value for name, value in defaults.items() if body.get(name) is None}
        if is_chat:
            try:
                body["messages"] = as_messages(body["messages"], session.read.policy_prompt, sampling)
                body["chat_template_kwargs"] = sampling.template_option | (
                    body.get("chat_template_kwargs") or {}
                )
            except (LookupError, TypeError):
                raise HTTPException(400, "messages or chat_template_kwargs is malformed") from None

    def _generate(self, prompt: Any, params: Any, *_: object, **__: object) -> AsyncIterator[Any]:
        call, tokens = _call.get(), prompt["prompt_token_ids"]
        read = call.session.read
        room = read.context - len(tokens)
        if not call.gives_max_tokens:
            params.max_tokens = min(room, read.sampling.max_tokens)
        # vLLM has checked only against the engine's context, which another set may have widened.
        if not 0 < params.max_tokens <= room:
            raise VLLMValidationError(f"The maximum context length is {read.context} tokens, with the reply.")
        if not params.ignore_eos:
            stops = read.chat_stop_token_ids if call.is_chat else read.stop_token_ids
            params.stop_token_ids = sorted({*params.stop_token_ids, *stops})
            params.all_stop_token_ids.update(stops)
        params.seed = call.session.seed_for(tokens, params.seed) if params.temperature else None
        return self._outputs(call.session, prompt, params)

    async def _outputs(self, session: _Session, prompt: Any, params: Any) -> AsyncIterator[Any]:
        name, generation = f"harness-{next(self._ids)}", _Generation(session, asyncio.Queue())
        self._on_decoder_thread(partial(self._add, name, generation, prompt, params))
        try:
            while True:
                if isinstance(output := await generation.outputs.get(), Exception):
                    raise output
                yield output
                if output.finished:
                    return
        except (asyncio.CancelledError, GeneratorExit):  # The client has gone.
            self._on_decoder_thread(partial(self._abort, name))
            raise

    def _add(self, name: str, generation: _Generation, prompt: Any, params: Any) -> None:
        # The session can end while its request is being rendered, and other weights may be loaded by now.
        if generation.session.key not in self._sessions:
            self._fail(generation, GracefulHTTPError(_ENDED, HTTPStatus.UNAUTHORIZED))
            return
        try:
            self._model.engine.add_request(name, prompt, params, lora_request=self._model.adapter)
        except Exception as error:  # vLLM refuses this request, and the others go on.
            self._fail(generation, error)
        else:
            self._generations[name] = generation

    def _abort(self, name: str) -> None:
        if self._generations.pop(name, None):
            self._model.engine.abort_request([name])

    def _fail(self, generation: _Generation, error: Exception) -> None:
        self._loop.call_soon_threadsafe(generation.outputs.put_nowait, error)


def _put_all(outputs: Sequence[tuple[asyncio.Queue[Any], Any]]) -> None:
    for queue, output in outputs:
        queue.put_nowait(output)


class _EngineClient:
    """The part of vLLM's `EngineClient` that its chat and completion handlers use."""

    errored = False

    def __init__(self, engine: Any, generate: Callable[..., AsyncIterator[Any]]) -> None:
        self.vllm_config, self.model_config = engine.vllm_config, engine.model_config
        self.renderer, self.input_processor = engine.renderer, engine.input_processor
        self.generate = generate

    def check_admission(self, count: int) -> None:
        """Every request is admitted, and waits for its turn in the batch."""


def _build_app(client: Any, parsers: Parsers, admit: Callable[..., object]) -> FastAPI:
    os.environ["VLLM_SYSTEM_START_DATE"] = f"{PINNED_DATE:%Y-%m-%d}"  # gpt-oss is rendered without Jinja
    template = {
        "request_logger": None,
        "chat_template": None,
        "chat_template_content_format": "auto",
        "default_chat_template_kwargs": {**TEMPLATE_CLOCK, **parsers.template_defaults},
    }
    parsing = {
        "enable_auto_tools": True,
        "tool_parser": parsers.tool_calls,
        "reasoning_parser": parsers.reasoning,
    }
    try:
        renderer = OnlineRenderer(client.model_config, client.renderer, **template, **parsing)
    except TypeError as error:
        raise InputError(
            f"vLLM cannot parse this model's replies for a harness ({error}); name its parsers with"
            " --vllm-option tool_call_parser=NAME and --vllm-option reasoning_parser=NAME"
        ) from None
    app = FastAPI(openapi_url=None, dependencies=[Depends(admit)])
    state = app.state
    state.args = Namespace(log_error_stack=False, enable_tokenizer_info_endpoint=True)
    models = state.openai_serving_models = OpenAIServingModels(
        client, [BaseModelPath(MODEL_NAME, MODEL_NAME)]
    )
    state.openai_serving_chat = OpenAIServingChat(
        client, models, "assistant", online_renderer=renderer, **template, **parsing
    )
    state.openai_serving_chat_batch = None
    state.openai_serving_completion = OpenAIServingCompletion(
        client, models, online_renderer=renderer, request_logger=None
    )
    state.serving_tokenization = ServingTokenization(models, renderer, **template)
    for routes in (chat_routes, completion_routes, model_routes, tokenizer_routes):
        routes.attach_router(app)
    init_exception_handler(app)
    app.exception_handler(VLLMValidationError)(_refuse_request)
    return app


async def _refuse_request(request: Request, error: VLLMValidationError) -> Any:
    """Harnesses know a full context by OpenAI's code, and then score the episode instead of dropping it."""
    if "maximum context length" not in str(error):
        return await vllm_error_handler(request, error)
    body = {"message": str(error), "type": "invalid_request_error", "code": "context_length_exceeded"}
    return JSONResponse({"error": body}, HTTPStatus.BAD_REQUEST)
