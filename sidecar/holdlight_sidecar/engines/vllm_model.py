"""The model inside vLLM: starting vLLM, and swapping each checkpoint in."""

from itertools import count
from typing import Any

import vllm
from vllm.lora.request import LoRARequest

from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.engines.vllm_worker import describe_tensors

# vLLM on a CPU would otherwise claim most of the machine's memory, the trainer's included.
CPU_CACHE_BYTES = 2 * 2**30
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)


class VllmModel:
    """A running vLLM and the weights that it holds. Requests go to `engine`, each with `adapter`."""

    def __init__(self, spec: EngineSpec, dtype: str, context: int) -> None:
        self._llm = vllm.LLM(**_options(spec, dtype, context))
        self.engine = self._llm.llm_engine
        self.adapter: LoRARequest | None = None
        self._start = spec.start
        self._holds_start = True
        self._ids = count(1)

    def load(self, weights: Weights) -> None:
        if self.adapter:
            self.engine.remove_lora(self.adapter.lora_int_id)
            self.adapter = None
        is_start = weights.tensors == self._start.tensors
        if not (is_start and self._holds_start):
            self._holds_start = False
            self._llm.collective_rpc("holdlight_swap", args=(describe_tensors(weights.tensors), weights.head))
            self._holds_start = is_start
        if weights.adapter:
            number = next(self._ids)
            self.adapter = LoRARequest(str(number), number, str(weights.adapter))
            self.engine.add_lora(self.adapter)
        # Cached blocks hold the old weights' keys and values.
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache")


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
