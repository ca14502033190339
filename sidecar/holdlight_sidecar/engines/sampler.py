"""The object in an engine's process: it renders requests, keeps the decoder busy, and collects samples."""

import hashlib
import json
import threading
import time
import traceback
from collections.abc import Callable, Collection, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from queue import SimpleQueue
from typing import TypeVar

import torch
import transformers

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import (
    Decoder,
    Description,
    EngineSpec,
    Generated,
    HarnessRead,
    RenderedPrompts,
    Request,
    Sample,
    Served,
    TokenRequest,
    Tools,
    Workload,
)
from holdlight_sidecar.engines.prompts import end_of_turn, render, until_stop, uses_template
from holdlight_sidecar.engines.settings import SamplingSettings
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt
from holdlight_sidecar.sets.reasoning import marks_reasoning, opened_by_prompt, part_reasoning

# Room in the context for a checkpoint that is a prompt.
PROMPT_HEADROOM = 4096
# Room for a harness's prompts, which are not known beforehand. The cache on a CPU is small.
HARNESS_PROMPT_TOKENS_GPU, HARNESS_PROMPT_TOKENS_CPU = 32_768, 2048
# Enough of a prompt's end to hold a mark that opens reasoning.
_ENDING_TOKENS = 24

_T = TypeVar("_T")


@dataclass(frozen=True)
class _Unfinished:
    request: Request
    sent: TokenRequest
    added_at: float


class Sampler:
    """The process's main thread runs the decoder in `main_loop`, while another answers the parent's calls."""

    def __init__(self, spec: EngineSpec, workloads: Sequence[Workload]) -> None:
        self._spec = spec
        transformers.logging.disable_progress_bar()
        source = {"trust_remote_code": spec.settings.trust_remote_code}
        self._model_config = transformers.AutoConfig.from_pretrained(spec.model_folder, **source)
        config = self._model_config.get_text_config()
        self._use_tokenizer(spec.model_folder)
        prompts = [
            [self._render(prompt, each.sampling, tools) for prompt, tools in each.prompts_with_tools()]
            for each in workloads
        ]
        self._harness_tokens = HARNESS_PROMPT_TOKENS_GPU if spec.settings.gpu else HARNESS_PROMPT_TOKENS_CPU
        wanted = max(
            _context_for(max(map(len, rendered), default=self._harness_tokens), each.sampling)
            for each, rendered in zip(workloads, prompts, strict=True)
        )
        self._given_context: int | None = spec.settings.vllm_option.get("max_model_len")
        self._context: int = self._given_context or min(
            wanted, getattr(config, "max_position_embeddings", None) or wanted
        )
        dtype = _choose_dtype(spec)
        self._tasks: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._decoder = self._start_decoder(dtype, serves=not all(each.prompts for each in workloads))
        self._description = Description(
            f"{spec.name} {self._decoder.version}", dtype, tuple(map(self._summarise, workloads, prompts))
        )
        self._weights = spec.start
        self._keys = count()
        # Hold this to touch what follows.
        self._changed = threading.Condition()
        self._unfinished: dict[int, _Unfinished] = {}
        self._samples: list[Sample] = []
        self._failure: Exception | None = None
        self._working_since: float | None = None

    def main_loop(self) -> None:
        while True:
            ready = self._decoder.busy and self._tasks.empty() and not self._failure
            task = self._step if ready else self._tasks.get()
            self._working_since = time.monotonic()
            try:
                task()
            except Exception as error:
                traceback.print_exception(error)
                with self._changed:
                    self._failure = error
                    self._changed.notify_all()
                if self._decoder.server:
                    self._decoder.server.end()
            self._working_since = None

    def describe(self) -> Description:
        return self._description

    def load(self, weights: Weights) -> list[str]:
        with self._changed:
            self.abort([each.request.id for each in self._unfinished.values()])
            self._samples = []
        if self._decoder.server:
            self._on_main_thread(self._decoder.server.end)
        notes = self._on_main_thread(partial(self._decoder.load, weights))
        if weights.adds_tokens or self._weights.adds_tokens:
            self._use_tokenizer(weights.folder if weights.adds_tokens else self._spec.model_folder)
        self._weights = weights
        return notes

    def load_beside(self, adapter: Weights) -> int:
        own = self._weights
        if adapter.adds_tokens or own.adds_tokens or adapter.stop_token_ids != own.stop_token_ids:
            return 0
        return self._on_main_thread(partial(self._decoder.load_beside, adapter))

    def add(self, requests: Sequence[Request]) -> None:
        now, accepted, too_long = time.monotonic(), [], []
        with_policy: dict[tuple[int, str], list[int]] = {}
        for request in requests:
            sampling, policy = request.sampling, request.policy_prompt
            tokens = bare = self._render(request.prompt, sampling, request.tools)
            if policy:
                if (id(bare), policy) not in with_policy:
                    with_policy[id(bare), policy] = render(
                        self._tokenizer, request.prompt, sampling, policy, request.tools
                    )
                tokens = with_policy[id(bare), policy]
            if (room := self._own_context(len(bare), sampling) - len(tokens)) > 0:
                stops = self._stop_token_ids(uses_template(self._tokenizer, request.prompt, sampling))
                limit = min(room, sampling.max_tokens)
                key, seed = next(self._keys), request.seed
                accepted.append(
                    (request, TokenRequest(key, tokens, sampling, seed, limit, stops, request.adapter))
                )
            else:
                too_long.append(Sample(request.id, None, "prompt_too_long", len(tokens), 0))
        with self._changed:
            self._samples += too_long
            self._unfinished |= {sent.key: _Unfinished(request, sent, now) for request, sent in accepted}
        self._tasks.put(partial(self._decoder.add, [sent for _, sent in accepted]))

    def abort(self, ids: Collection[int]) -> None:
        unwanted = set(ids)
        with self._changed:
            keys = [key for key, each in self._unfinished.items() if each.request.id in unwanted]
            for key in keys:
                del self._unfinished[key]
            self._samples = [sample for sample in self._samples if sample.id not in unwanted]
        self._tasks.put(partial(self._decoder.abort, keys))

    def finished(self, timeout: float) -> tuple[list[Sample], float]:
        """The new samples, and for how many seconds the decoder has been on its present step."""
        with self._changed:
            self._changed.wait_for(lambda: self._samples or self._failure, timeout)
            if self._failure and not self._samples:
                raise self._failure
            samples, self._samples = self._samples, []
        since = self._working_since
        return samples, 0 if since is None else time.monotonic() - since

    def begin_serving(self, sampling: SamplingSettings, seed: int, policy_prompt: str) -> Served:
        if not self._decoder.server:
            raise RuntimeError("this engine was started with no set for a harness")
        if self._failure:
            raise self._failure
        if self._weights.adds_tokens:
            raise RuntimeError(
                "the checkpoint adds tokens, which a harness would not see; serve a model with them"
            )
        context = self._own_context(self._harness_tokens, sampling)
        stops = self._stop_token_ids(chat=False), self._stop_token_ids(chat=True)
        read = HarnessRead(sampling, seed, policy_prompt, context, *stops)
        return self._on_main_thread(partial(self._decoder.server.begin, read))

    def end_serving(self, key: str) -> None:
        assert self._decoder.server
        self._on_main_thread(partial(self._decoder.server.end, key))

    def _use_tokenizer(self, folder: Path) -> None:
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder, config=self._model_config, trust_remote_code=self._spec.settings.trust_remote_code
        )
        self._end_of_turn = end_of_turn(self._tokenizer)
        added = self._tokenizer.added_tokens_decoder
        self._special_tokens = {number: each.content for number, each in added.items() if each.special}
        self._rendered: dict[str, list[int]] = {}

    def _on_main_thread(self, call: Callable[[], _T]) -> _T:
        done: Future[_T] = Future()

        def task() -> None:
            try:
                done.set_result(call())
            except Exception as error:
                done.set_exception(error)

        self._tasks.put(task)
        return done.result()

    def _step(self) -> None:
        if generated := self._decoder.step():
            with self._changed:
                self._samples += [
                    self._sample(self._unfinished.pop(each.key), each)
                    for each in generated
                    if each.key in self._unfinished
                ]
                self._changed.notify_all()

    def _sample(self, asked: _Unfinished, generated: Generated) -> Sample:
        request, prompt, tokens = asked.request, asked.sent.tokens, generated.tokens
        said = tokens[:-1] if tokens and tokens[-1] in asked.sent.stop_token_ids else tokens
        # With its special tokens, since they can be stops and can mark where reasoning ends.
        text = until_stop(self._tokenizer.decode(said), request.sampling)
        reasoning, reply = part_reasoning(text, self._opened_reasoning(prompt, request.prompt))
        if not request.tools:  # Some models write a tool call's syntax in special tokens.
            for special in self._special_tokens.keys() & said:
                reply = reply.replace(self._special_tokens[special], "")
        seconds = time.monotonic() - asked.added_at
        return Sample(
            request.id, reply, generated.finish_reason, len(prompt), len(tokens), reasoning, seconds
        )

    def _stop_token_ids(self, chat: bool) -> frozenset[int]:
        ends = [self._tokenizer.eos_token_id, self._end_of_turn if chat else None]
        return self._weights.stop_token_ids | {each for each in ends if each is not None}

    def _own_context(self, prompt_tokens: int, sampling: SamplingSettings) -> int:
        """The context that a request gets, which a longer set on the same engine does not widen."""
        return self._given_context or min(self._context, _context_for(prompt_tokens, sampling))

    def _render(self, prompt: Prompt, sampling: SamplingSettings, tools: Tools) -> list[int]:
        """A case's tokens without a policy's prompt. They are kept, since every read needs them again."""
        key = repr(
            (prompt, list(tools), sampling.system_prompt, sampling.chat_template, sampling.template_option)
        )
        if key not in self._rendered:
            self._rendered[key] = render(self._tokenizer, prompt, sampling, tools=tools)
        return self._rendered[key]

    def _summarise(self, workload: Workload, prompts: Sequence[list[int]]) -> RenderedPrompts:
        # Sorted, as the order of a frozen set's rows does not count.
        facts: list[object] = [*sorted(prompts), *self._reply_rules(workload, prompts)]
        # A harness's prompts are unknown, so these are what would change them or its replies.
        if not prompts:
            sampling, options = workload.sampling, self._spec.settings.vllm_option
            facts = [
                self._tokenizer.chat_template,
                sampling.system_prompt,
                sampling.template_option,
                self._own_context(self._harness_tokens, sampling),
                options.get("tool_call_parser"),
                options.get("reasoning_parser"),
            ]
        digest = hashlib.sha256(json.dumps(facts, sort_keys=True).encode()).hexdigest()[:32]
        return RenderedPrompts(digest, sum(len(tokens) >= self._context for tokens in prompts))

    def _reply_rules(self, workload: Workload, prompts: Sequence[list[int]]) -> list[str]:
        """What makes a reply other than all the text up to the model's own end token.

        Stored reads that were sampled without one of these rules must not be paired with reads under it.
        """
        tokenizer, rules = self._tokenizer, []
        is_chat = any(uses_template(tokenizer, each, workload.sampling) for each in workload.prompts)
        opened = map(self._opened_reasoning, prompts, workload.prompts)
        if (is_chat and marks_reasoning(str(tokenizer.chat_template))) or any(opened):
            rules.append("reasoning is no part of the reply")
        own_ends = {None, tokenizer.eos_token_id, *self._spec.start.stop_token_ids}
        if is_chat and self._end_of_turn not in own_ends:
            rules.append("a reply ends with the template's turn")
        return rules

    def _opened_reasoning(self, tokens: Sequence[int], prompt: Prompt) -> str:
        return opened_by_prompt(self._tokenizer.decode(tokens[-_ENDING_TOKENS:]), prompt)

    def _start_decoder(self, dtype: str, *, serves: bool) -> Decoder:
        if self._spec.name == "vllm":
            from holdlight_sidecar.engines.vllm_engine import VllmDecoder

            return VllmDecoder(
                self._spec, dtype, self._context, self._tokenizer, self._tasks.put if serves else None
            )
        from holdlight_sidecar.engines.transformers_engine import TransformersDecoder

        return TransformersDecoder(self._spec, dtype, self._tokenizer)


def _context_for(prompt_tokens: int, sampling: SamplingSettings) -> int:
    return prompt_tokens + sampling.max_tokens + PROMPT_HEADROOM


def _choose_dtype(spec: EngineSpec) -> str:
    if spec.settings.gpu and not torch.cuda.is_available():
        raise InputError(f"--gpu {spec.settings.gpu}: torch {torch.__version__} finds no such GPU")
    if spec.settings.dtype != "auto":
        return spec.settings.dtype
    # Emulated bfloat16 is far slower than float32.
    if spec.settings.gpu:
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
