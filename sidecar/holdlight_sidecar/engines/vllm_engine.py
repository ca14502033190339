"""vLLM, started once, with each checkpoint swapped in place."""

from collections.abc import Iterator, Sequence
from itertools import count
from typing import Any

import vllm
from vllm.lora.request import LoRARequest
from vllm.sampling_params import RequestOutputKind

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec, Generated, Request
from holdlight_sidecar.engines.vllm_worker import describe_tensors

# vLLM on a CPU would otherwise claim most of the machine's memory, the trainer's included.
CPU_CACHE_BYTES = 2 * 2**30
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmEngine:
    def __init__(self, spec: EngineSpec, dtype: str, context: int) -> None:
        self.version: str = vllm.__version__
        self._settings = spec.settings
        self._llm = vllm.LLM(**_options(spec, dtype, context))
        self._engine = self._llm.llm_engine
        self._start = spec.start
        self._holds_start = True
        self._adapter: LoRARequest | None = None
        self._ids = count(1)

    def load(self, weights: Weights) -> None:
        if self._adapter:
            self._engine.remove_lora(self._adapter.lora_int_id)
            self._adapter = None
        is_start = weights.tensors == self._start.tensors
        if not (is_start and self._holds_start):
            self._holds_start = False
            self._llm.collective_rpc("holdlight_swap", args=(describe_tensors(weights.tensors), weights.head))
            self._holds_start = is_start
        if weights.adapter:
            number = next(self._ids)
            self._adapter = LoRARequest(str(number), number, str(weights.adapter))
            self._engine.add_lora(self._adapter)
        # Cached blocks hold the old weights' keys and values.
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache")

    def generate(self, requests: Sequence[Request]) -> Iterator[list[Generated]]:
        settings, batch = self._settings, next(self._ids)
        for index, request in enumerate(requests):
            sampling = vllm.SamplingParams(
                temperature=settings.temperature,
                top_p=settings.top_p,
                max_tokens=request.max_tokens,
                seed=request.seed if settings.temperature else None,
                stop=settings.stop,
                detokenize=bool(settings.stop),
                output_kind=RequestOutputKind.FINAL_ONLY,
            )
            prompt = {"type": "token", "prompt_token_ids": list(request.tokens)}
            self._engine.add_request(f"{index}-{batch}", prompt, sampling, lora_request=self._adapter)
        while self._engine.has_unfinished_requests():
            yield [_generated(output) for output in self._engine.step() if output.finished]


def _generated(output: Any) -> Generated:
    [completion] = output.outputs
    if completion.finish_reason not in ("stop", "length"):
        raise RuntimeError(f"vLLM ended a request with {completion.finish_reason!r}")
    return Generated(
        int(output.request_id.partition("-")[0]), list(completion.token_ids), completion.finish_reason
    )


def _options(spec: EngineSpec, dtype: str, context: int) -> dict[str, Any]:
    settings = spec.settings
    options: dict[str, Any] = {"enable_prefix_caching": True, "use_tqdm_on_load": False}
    if settings.gpu:
        options["tensor_parallel_size"] = len(settings.gpu.split(","))
        if settings.gpu_memory_share:
            options["gpu_memory_utilization"] = settings.gpu_memory_share
    else:
        # Compiling costs more than it gains there, and seeded requests crash under chunked prefill.
        options |= {
            "enforce_eager": True,
            "enable_chunked_prefill": False,
            "kv_cache_memory_bytes": CPU_CACHE_BYTES,
        }
    options |= settings.vllm_option
    if spec.adapter_rank:
        rank = max(spec.adapter_rank, options.get("max_lora_rank", 0))
        options |= {"enable_lora": True, "max_lora_rank": next((r for r in _LORA_RANKS if r >= rank), rank)}
    return options | {
        "model": str(spec.model_folder),
        "dtype": dtype,
        "max_model_len": context,
        "load_format": "safetensors",
        "trust_remote_code": settings.trust_remote_code,
        # The protocol states the sampling; the model's own suggestions must not add to it.
        "generation_config": "vllm",
        "worker_extension_cls": "holdlight_sidecar.engines.vllm_worker.SwapExtension",
    }
