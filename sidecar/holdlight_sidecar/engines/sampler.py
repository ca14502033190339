"""The object in the engine's process: it turns cases into requests, and tokens into samples."""

import hashlib
import json
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache

import torch
import transformers

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import Description, Draw, Engine, EngineSpec, Request, Sample
from holdlight_sidecar.engines.prompts import render, until_stop
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sets.case import Prompt

# Each report is graded and logged while the engine goes on, and shows that it is alive.
REPORT_SECONDS = 1.0
# Room in the context for a checkpoint that is a prompt.
PROMPT_HEADROOM = 4096


class Sampler:
    def __init__(self, spec: EngineSpec, prompts: Sequence[Prompt]) -> None:
        self._spec, self._settings = spec, spec.settings
        transformers.logging.disable_progress_bar()
        source = {"trust_remote_code": spec.settings.trust_remote_code}
        self._tokenizer = transformers.AutoTokenizer.from_pretrained(spec.model_folder, **source)
        self._rendered = render(self._tokenizer, prompts, "", spec.settings)
        # Case by case, so that one timed request does not wait for the whole set.
        self._under_policy = lru_cache(2 * len(prompts))(
            lambda policy, case: render(self._tokenizer, [prompts[case]], policy, spec.settings)[0]
        )
        config = transformers.AutoConfig.from_pretrained(spec.model_folder, **source).get_text_config()
        wanted = max(map(len, self._rendered)) + spec.settings.max_tokens + PROMPT_HEADROOM
        self._context: int = spec.settings.vllm_option.get("max_model_len") or min(
            wanted, getattr(config, "max_position_embeddings", None) or wanted
        )
        self._dtype = _choose_dtype(spec)
        self._engine = self._start_engine()

    def describe(self) -> Description:
        rendered = self._rendered
        return Description(
            engine=f"{self._spec.name} {self._engine.version}",
            dtype=self._dtype,
            # Sorted, as the order of a frozen set's rows does not count.
            prompts_digest=hashlib.sha256(json.dumps(sorted(rendered)).encode()).hexdigest()[:32],
            too_long=sum(len(tokens) >= self._context for tokens in rendered),
        )

    def load(self, weights: Weights) -> None:
        self._engine.load(weights)

    def sample(self, draws: Sequence[Draw], policy_prompt: str) -> Iterator[list[Sample]]:
        ready, sent, requests = [], [], []
        for draw in draws:
            tokens = (
                self._under_policy(policy_prompt, draw.case) if policy_prompt else self._rendered[draw.case]
            )
            if (room := self._context - len(tokens)) > 0:
                sent.append(draw)
                requests.append(Request(tokens, min(room, self._settings.max_tokens), draw.seed))
            else:
                ready.append(Sample(draw, None, "prompt_too_long", len(tokens), 0))
        reported_at = time.monotonic()
        for finished in self._engine.generate(requests):
            for each in finished:
                draw, text = sent[each.request], self._text(each.tokens)
                prompt_tokens = len(requests[each.request].tokens)
                ready.append(Sample(draw, text, each.finish_reason, prompt_tokens, len(each.tokens)))
            if time.monotonic() - reported_at > REPORT_SECONDS:
                yield ready
                ready, reported_at = [], time.monotonic()
        yield ready

    def _text(self, tokens: Sequence[int]) -> str:
        return until_stop(self._tokenizer.decode(tokens, skip_special_tokens=True), self._settings)

    def _start_engine(self) -> Engine:
        if self._spec.name == "vllm":
            from holdlight_sidecar.engines.vllm_engine import VllmEngine

            return VllmEngine(self._spec, self._dtype, self._context)
        from holdlight_sidecar.engines.transformers_engine import TransformersEngine

        return TransformersEngine(self._spec, self._dtype, self._tokenizer)


def _choose_dtype(spec: EngineSpec) -> str:
    if spec.settings.gpu and not torch.cuda.is_available():
        raise InputError(f"--gpu {spec.settings.gpu}: torch {torch.__version__} finds no such GPU")
    if spec.settings.dtype != "auto":
        return spec.settings.dtype
    # Emulated bfloat16 is far slower than float32.
    if spec.settings.gpu:
        return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
    return "bfloat16" if torch.cpu._is_avx512_bf16_supported() else "float32"
