"""Runs inside each vLLM worker: loads the listed tensors, and sees that they reach every parameter."""

import pickle
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.model_loader import register_model_loader
from vllm.model_executor.model_loader.default_loader import DefaultModelLoader

from holdlight_sidecar.checkpoints.loading import mapped_tensors
from holdlight_sidecar.checkpoints.tensors import Tensor

LOAD_FORMAT = "holdlight"


def write_listing(tensors: Mapping[str, Tensor], file: Path) -> None:
    """A file in a private folder tells the workers where each tensor lies; vLLM would log a long argument."""
    file.write_bytes(pickle.dumps(dict(tensors)))


def _listed_tensors(listing: str) -> Iterator[tuple[str, torch.Tensor]]:
    return mapped_tensors(pickle.loads(Path(listing).read_bytes()))


class ListedLoader(DefaultModelLoader):  # type: ignore[misc]
    """Gives a new model the listed tensors, in place of the files in the starting model's folder."""

    def __init__(self, load_config: Any) -> None:
        self._listing = load_config.model_loader_extra_config["listing"]
        super().__init__(type(load_config)(load_format="safetensors"))

    def create_model(self, vllm_config: Any, **options: Any) -> Any:
        # Experts get no adapter here, but with LoRA on vLLM gives them a kernel that a CPU cannot run.
        lora_config = vllm_config.lora_config
        if vllm_config.device_config.device_type == "cpu":
            vllm_config.lora_config = None
        try:
            return super().create_model(vllm_config=vllm_config, **options)
        finally:
            vllm_config.lora_config = lora_config

    def get_all_weights(self, model_config: Any, model: Any) -> Iterator[tuple[str, torch.Tensor]]:
        return _listed_tensors(self._listing)

    def load_weights(self, model: Any, model_config: Any) -> None:
        # vLLM's own check passes over linear layers and experts. Quantized ones have optional parts.
        matrices = set() if model_config.quantization else _mark(model, min_dimensions=2)
        super().load_weights(model, model_config)
        if missed := _still_marked(model, matrices):
            raise RuntimeError(f"vLLM did not load {missed[0]} from the weights")
        is_tied = getattr(model_config.hf_text_config, "tie_word_embeddings", True)
        heads = [layer for layer in model.modules() if isinstance(layer, ParallelLMHead)]
        if not (is_tied or heads) and any(isinstance(m, VocabParallelEmbedding) for m in model.modules()):
            raise RuntimeError("vLLM ties this family's head to its embedding, and these weights do not")


register_model_loader(LOAD_FORMAT)(ListedLoader)


class SwapExtension:
    """vLLM mixes this into its worker class."""

    def holdlight_swap(self: Any, listing: str) -> list[str]:
        """Returns the names of the parameters that the swap left as they were."""
        marked = _mark(self.get_model(), min_dimensions=0)
        self.reload_weights(weights_iterator=_listed_tensors(listing))
        return _still_marked(self.get_model(), marked)


def _mark(model: Any, min_dimensions: int) -> set[str]:
    """Sets the first value of each parameter to one that no weight has, and returns their names."""
    names = set()
    for name, parameter in model.named_parameters():
        if parameter.is_floating_point() and parameter.numel() and parameter.ndim >= min_dimensions:
            parameter.data[(0,) * parameter.ndim] = torch.finfo(parameter.dtype).min
            names.add(name)
    return names


def _still_marked(model: Any, marked: set[str]) -> list[str]:
    return [
        name
        for name, parameter in model.named_parameters()
        if name in marked
        and parameter.numel()
        and parameter[(0,) * parameter.ndim] == torch.finfo(parameter.dtype).min
    ]
