"""The model inside vLLM: a checkpoint is swapped in where that is shown exact, else vLLM starts afresh.

vLLM's swap can leave a weight, or a kernel's own copy of one, as it was, or skip a step that the first load
takes. The trial here needs no knowledge of the architecture: an engine that is started on random weights, and
then has real ones swapped in, must give the log-probabilities of an engine that was started on the real ones.
"""

import copy
import gc
import multiprocessing
import os
import random
import re
import shutil
import traceback
from collections.abc import Hashable, Mapping
from functools import partial
from itertools import count
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import numpy as np
import transformers
import vllm
from numpy.typing import NDArray
from vllm.lora.request import LoRARequest

from holdlight_sidecar.checkpoints.loading import ModelBuilder, with_changes
from holdlight_sidecar.checkpoints.tensors import Tensor, as_text_model, head_name
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.child import Child
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.engines.vllm_conversion import LORA_MODULES, LORA_RANKS, plain_lora, write_lora
from holdlight_sidecar.engines.vllm_worker import LOAD_FORMAT, write_listing
from holdlight_sidecar.process import ScratchFolder

# vLLM on a CPU would otherwise claim most of the machine's memory, the trainer's included.
CPU_CACHE_BYTES = 2 * 2**30
# A CPU is no faster with more at once, and a read's first cases would wait for the others.
CPU_SEQUENCES = 128
# Always passed, since vLLM's own default changes between versions.
GPU_MEMORY_SHARE = 0.9
# Adapters that can share a batch, unless the option `max_loras` says otherwise.
ADAPTERS_AT_ONCE = 4
PROBE_PROMPTS, PROBE_PROMPT_TOKENS, PROBE_STEPS = 8, 16, 3
# The most by which a probe's log-probabilities may differ, on average. On a GPU each start times its kernels
# and may choose others, which round differently.
CPU_TOLERANCE, GPU_TOLERANCE = 1e-6, 0.05
# Wrappers that hand text straight to a text model. That runs without their image libraries and processors.
_RUN_AS_TEXT_MODEL = ("gemma3", "gemma4", "mistral3")
_CONVERTER = "holdlight_sidecar.engines.vllm_conversion:Converter"


class VllmModel:
    """A running vLLM and the weights that it holds.

    Requests go to `engine`, each with `adapter`. A load can replace both.
    """

    def __init__(self, spec: EngineSpec, dtype: str, context: int) -> None:
        self._spec, self._dtype, self._on_gpu = spec, dtype, bool(spec.settings.gpu)
        self._config = ModelBuilder(spec.model_folder, spec.settings.trust_remote_code).config()
        self._options = _options(spec, self._config, dtype, context)
        self._adapters_at_once = int(self._options.get("max_loras", ADAPTERS_AT_ONCE))
        self._scratch = ScratchFolder("holdlight-engine-")
        self._listing = self._scratch.path / "tensors.pickle"
        self._converter: Child | None = None
        self._starting = spec.start
        """The starting model in the form that vLLM is given."""
        if self._must_convert(spec.start):
            self._starting = self._converted(spec.start, self._scratch.path / "start")
        self._text_only = self._config.model_type in _RUN_AS_TEXT_MODEL and not self._quantization(spec.start)
        if self._text_only:
            self._options["hf_config_path"] = self._write_text_config()
        if self._options.get("distributed_executor_backend") == "mp":
            _start_resource_tracker()

        self.adapters: dict[int, LoRARequest] = {}
        """By number: the loaded one, and then those that were loaded beside it."""
        self._adapter_ids = count(1)
        self._llm: Any = None
        self._layout: Hashable = None
        self._lora_rank = 0
        self._holds_start = False
        self._obstacles: dict[Hashable, str] = {}
        """For each layout that has been tried, why it cannot be swapped, or "" if it can."""
        self._start(self._starting)

    @property
    def engine(self) -> Any:
        return self._llm.llm_engine

    @property
    def adapter(self) -> LoRARequest | None:
        return next(iter(self.adapters.values()), None)

    def load(self, weights: Weights) -> list[str]:
        """Returns a sentence for each slow path that it took."""
        while self.adapters:
            self.engine.remove_lora(self.adapters.popitem()[0])
        folder, notes = self._scratch.path / "checkpoint", []
        try:
            if rank := self._write_lora(weights, folder):
                if not self._holds_start or rank > self._lora_rank:
                    self._start(self._starting, lora_rank=rank)
                self._add_lora(folder)
            elif not weights.is_adapter and weights.tensors == self._spec.start.tensors:
                notes = self._hold(self._starting)
            elif self._must_convert(weights):
                done = "merged into the model" if weights.is_adapter else "converted for vLLM"
                notes = [f"checkpoints like this one are {done} first, which is slower"]
                notes += self._hold(self._converted(weights, folder))
            else:
                notes = self._hold(weights)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        # Cached blocks hold the old weights' keys and values.
        if not self._llm.reset_prefix_cache():
            raise RuntimeError("vLLM kept its prefix cache")
        return notes

    def load_beside(self, adapter: Weights) -> int:
        """Returns the adapter's number, or zero if it would take a new engine."""
        if not 0 < len(self.adapters) < self._adapters_at_once:
            return 0
        folder = self._scratch.path / "checkpoint"
        try:
            return self._add_lora(folder) if 0 < self._write_lora(adapter, folder) <= self._lora_rank else 0
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _write_lora(self, weights: Weights, folder: Path) -> int:
        """Returns its rank, or zero for weights that vLLM cannot apply as an adapter."""
        lora = plain_lora(weights, self._config.get_text_config().model_type) if weights.is_adapter else {}
        return write_lora(self._named_for_vllm(lora), weights.folder, folder) if lora else 0

    def _add_lora(self, folder: Path) -> int:
        number = next(self._adapter_ids)
        self.adapters[number] = LoRARequest(str(number), number, str(folder))
        self.engine.add_lora(self.adapters[number])
        return number

    def _must_convert(self, weights: Weights) -> bool:
        # On most CPUs vLLM has no kernels for these two, and transformers can undo them.
        undone = not self._on_gpu and self._quantization(weights) in ("fp8", "mxfp4")
        return weights.is_adapter or weights.needs_conversion or undone

    def _converted(self, weights: Weights, folder: Path) -> Weights:
        if not self._converter:
            given = self._spec.start, self._spec.settings.trust_remote_code, self._dtype
            self._converter = Child(_CONVERTER, *given, env={"CUDA_VISIBLE_DEVICES": ""})
        converted: Weights = self._converter.call("write", weights, folder)
        return converted

    def _quantization(self, weights: Weights) -> str | None:
        """The name of the method, if any."""
        usual = getattr(self._config, "quantization_config", None)
        settings = weights.config_changes.get("quantization_config", usual)
        return settings.get("quant_method", "unnamed") if settings else None

    def _hold(self, weights: Weights) -> list[str]:
        """Makes these full weights the engine's."""
        if self._holds_start and self._is_start(weights):
            return []
        layout = _layout(weights)
        if layout not in self._obstacles:
            self._obstacles[layout] = self._try_swapping(weights)
        obstacle = self._obstacles[layout]
        if obstacle or layout != self._layout or self._lora_rank or self._swap(weights):
            self._start(weights)
        return [f"vLLM starts afresh for each checkpoint, which is slower: {obstacle}"] if obstacle else []

    def _try_swapping(self, weights: Weights) -> str:
        """Why weights of this layout cannot be swapped in, or "" if they can."""
        if self._quantization(weights) or self._options.get("quantization"):
            return "the model is quantized"
        # A checkpoint that has diverged would prove nothing, so the starting model is preferred.
        known = self._starting if _layout(weights) == _layout(self._starting) else weights
        if not (known is self._starting and self._holds_start and not self._lora_rank):
            self._start(known)
        try:
            expected = self._probe()
            self._start(known, on_random_weights=True)
            if self._agrees(expected):
                return "the trial of a swap cannot tell its weights from random ones"
            if obstacle := self._swap(known):
                return obstacle
            self._llm.reset_prefix_cache()
            is_exact = self._agrees(expected)
            return "" if is_exact else "after a swap it does not compute what a fresh engine does"
        except Exception as error:
            traceback.print_exception(error)
            return f"its swap raises {type(error).__name__}"

    def _swap(self, weights: Weights) -> str:
        """Returns what went wrong, or "" if every parameter was overwritten."""
        self._holds_start = False
        write_listing(self._named_for_vllm(weights.tensors), self._listing)
        for missed in self._llm.collective_rpc("holdlight_swap", args=(str(self._listing),)):
            if missed:
                return f"its swap does not overwrite {missed[0]}"
        self._holds_start = self._is_start(weights)
        return ""

    def _start(self, weights: Weights, *, lora_rank: int = 0, on_random_weights: bool = False) -> None:
        self._shut_down()
        options = dict(self._options)
        if on_random_weights:
            options["load_format"] = "dummy"
        else:
            write_listing(self._named_for_vllm(weights.tensors), self._listing)
            options |= {
                "load_format": LOAD_FORMAT,
                "model_loader_extra_config": {"listing": str(self._listing)},
            }
        if weights.config_changes:
            if "hf_overrides" in options:
                raise RuntimeError("these weights need another configuration, so leave out hf_overrides")
            options["hf_overrides"] = partial(with_changes, weights.config_changes)
        # vLLM sets room aside for adapters when it starts, and is slower with it, so it waits for the first.
        if lora_rank:
            lora_rank = next(rank for rank in LORA_RANKS if rank >= lora_rank)
            lora_rank = max(lora_rank, options.get("max_lora_rank", 0))
            options |= {"enable_lora": True, "max_lora_rank": lora_rank, "lora_target_modules": LORA_MODULES}
            options["max_loras"] = self._adapters_at_once
        self._llm = vllm.LLM(**options)
        self._layout, self._lora_rank = _layout(weights), lora_rank
        self._holds_start = self._is_start(weights) and not on_random_weights

    def _shut_down(self) -> None:
        self._layout, self._holds_start = None, False
        if self._llm:
            self.engine.engine_core.shutdown()
            self._llm = None
            gc.collect()
            gc.freeze()  # or each of the next start's collections would walk all that is imported
        # A worker's GPU memory is free only once it has exited.
        for worker in multiprocessing.active_children():
            worker.kill()
            worker.join()

    def _write_text_config(self) -> str:
        text = copy.deepcopy(self._config.get_text_config())
        text.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(text)].__name__]
        text.tie_word_embeddings = not head_name(self._starting.tensors)
        text.save_pretrained(folder := self._scratch.path / "config")
        return str(folder)

    def _named_for_vllm(self, tensors: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return as_text_model(tensors) if self._text_only else tensors

    def _is_start(self, weights: Weights) -> bool:
        return weights.tensors == self._starting.tensors

    def _agrees(self, expected: NDArray[np.float64]) -> bool:
        tolerance = GPU_TOLERANCE if self._on_gpu else CPU_TOLERANCE
        return bool(np.abs(self._probe() - expected).mean() <= tolerance)

    def _probe(self) -> NDArray[np.float64]:
        """The log-probabilities of the next token and of the likeliest, over a few steps of fixed texts."""
        vocabulary = range(min(1000, self.engine.model_config.get_vocab_size()))
        length = min(PROBE_PROMPT_TOKENS, self._options["max_model_len"] - PROBE_STEPS)
        texts = [random.Random(seed).choices(vocabulary, k=length) for seed in range(PROBE_PROMPTS)]
        sampling = [
            vllm.SamplingParams(
                temperature=0,
                max_tokens=PROBE_STEPS,
                allowed_token_ids=text[:1],
                logprobs=1,
                ignore_eos=True,
                detokenize=False,
            )
            for text in texts
        ]
        outputs = self._llm.generate([{"prompt_token_ids": text} for text in texts], sampling, use_tqdm=False)
        return np.array(
            [
                (step[text[0]].logprob, max(each.logprob for each in step.values()))
                for text, output in zip(texts, outputs, strict=True)
                for step in output.outputs[0].logprobs
            ]
        )


def _layout(weights: Weights) -> Hashable:
    """What must be the same for one engine to hold two sets of weights."""
    shapes = frozenset((name, tensor.shape) for name, tensor in weights.tensors.items())
    return shapes, repr(sorted(weights.config_changes.items()))


def _options(spec: EngineSpec, config: Any, dtype: str, context: int) -> dict[str, Any]:
    settings = spec.settings
    options: dict[str, Any] = {"enable_prefix_caching": True, "language_model_only": True}
    if settings.gpu:
        options |= {
            "tensor_parallel_size": len(settings.gpu.split(",")),
            "gpu_memory_utilization": settings.gpu_memory_share or GPU_MEMORY_SHARE,
            # Even for one GPU: only the end of a process is sure to give its memory back.
            "distributed_executor_backend": "mp",
        }
    else:
        # Compiling costs more than it gains there, and seeded requests crash under chunked prefill.
        options |= {
            "enforce_eager": True,
            "enable_chunked_prefill": False,
            "kv_cache_memory_bytes": CPU_CACHE_BYTES,
            "max_num_seqs": CPU_SEQUENCES,
        }
        text = config.get_text_config().to_dict()
        if any(re.search("mamba|conv_|ssm", key) for key in text):
            options["enable_prefix_caching"] = False  # for a recurrent state, it needs chunked prefill
        if text.get("kv_lora_rank"):
            # The CPU's rotary kernel misreads the slices of each head that latent attention gives it.
            options["compilation_config"] = {"custom_ops": ["all", "-rotary_embedding"]}
    options |= settings.vllm_option
    return options | {
        "model": str(spec.model_folder),
        "config_format": "hf",
        "dtype": dtype,
        "max_model_len": context,
        "trust_remote_code": settings.trust_remote_code,
        # The protocol states the sampling; the model's own suggestions must not add to it.
        "generation_config": "vllm",
        "worker_extension_cls": "holdlight_sidecar.engines.vllm_worker.SwapExtension",
    }


def _start_resource_tracker() -> None:
    """Python's tracker deletes the workers' files in /dev/shm after them, unless it is killed with them.

    An engine is ended by killing its process group, so the tracker is started from another.
    """
    group = os.getpgrp()
    os.setpgid(0, 0)
    try:
        resource_tracker.ensure_running()
    finally:
        os.setpgid(0, group)
