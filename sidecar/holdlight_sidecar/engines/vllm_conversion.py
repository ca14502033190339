"""Checkpoints rewritten into the forms that vLLM is known to read correctly."""

import gc
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

from holdlight_sidecar.checkpoints.loading import PEFT_PREFIX, ModelBuilder, mapped_tensors, published_tensors
from holdlight_sidecar.checkpoints.tensors import (
    Tensor,
    head_name,
    language_part,
    named_like,
    read_json,
    read_tensors,
)
from holdlight_sidecar.checkpoints.weights import Weights, completed
from holdlight_sidecar.errors import BadCheckpoint

# vLLM passes over the parts of an adapter that it cannot place, and some of its models compute around a layer
# that it has adapted. So it applies only what tests/reads/test_families.py shows to agree with PEFT.
LORA_FAMILIES = {
    *("gemma2", "gemma3_text", "gemma4_text", "glm4_moe", "gpt_oss", "granite", "llama", "mistral"),
    *("mixtral", "olmo2", "olmo3", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3"),
}
LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
LORA_MODULES = [f"{name}_proj" for name in ("q", "k", "v", "qkv", "o", "gate", "up", "gate_up", "down")]
_PLAIN_LORA_TENSOR = re.compile(rf"(.*\.\d+\.(self_attn|mlp)\.({'|'.join(LORA_MODULES)}))\.lora_[AB]\.weight")
# Any other setting that is in use may change what the tensors mean.
_PLAIN_LORA_SETTINGS = {
    *("r", "lora_alpha", "use_rslora", "bias", "init_lora_weights", "lora_dropout"),
    *("target_modules", "exclude_modules", "layers_pattern", "layers_to_transform"),
    *("peft_type", "peft_version", "task_type", "auto_mapping", "base_model_name_or_path", "revision"),
    *("inference_mode", "megatron_core", "qalora_group_size"),
}


def plain_lora(weights: Weights, family: str) -> dict[str, Tensor]:
    """An adapter's tensors under the starting model's names, or none if vLLM might misapply it."""
    config = read_json(weights.folder / "adapter_config.json")
    stored = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in read_tensors(weights.folder).items()}
    tensors = language_part(named_like(stored, weights.tensors))
    modules = {found[1] if (found := _PLAIN_LORA_TENSOR.fullmatch(name)) else name for name in tensors}
    is_plain = (
        family in LORA_FAMILIES
        and config["r"] <= LORA_RANKS[-1]
        and {key for key, value in config.items() if value} <= _PLAIN_LORA_SETTINGS
        and config.get("bias", "none") == "none"
        and config.get("init_lora_weights", True) in (True, False, "gaussian")
        and modules <= {name.rpartition(".")[0] for name in weights.tensors}
    )
    return tensors if is_plain else {}


def write_lora(tensors: Mapping[str, Tensor], source: Path, folder: Path) -> int:
    """Returns its rank."""
    folder.mkdir()
    renamed = {PEFT_PREFIX + name: tensor for name, tensor in mapped_tensors(tensors)}
    save_file(renamed, folder / "adapter_model.safetensors")
    shutil.copyfile(source / "adapter_config.json", folder / "adapter_config.json")
    return int(read_json(folder / "adapter_config.json")["r"])


class Converter:
    """Has transformers rewrite checkpoints as full models. It needs a process without vLLM in it.

    For the families that vLLM runs on transformers' own code, it changes transformers' classes.
    """

    def __init__(self, start: Weights, with_code: bool, dtype: str) -> None:
        self._start, self._dtype = start, getattr(torch, dtype)
        self._builder = ModelBuilder(start.folder, with_code)

    def write(self, weights: Weights, folder: Path) -> Weights:
        """Writes the checkpoint, with any adapter merged, in the layout in which its family is published."""
        model = self._builder.build(weights, self._dtype)
        if weights.is_adapter:
            model = _merged(model, self._dtype)
        tensors = {name: tensor.contiguous() for name, tensor in published_tensors(model).items()}
        changes = dict(weights.config_changes)
        config, embedding = self._builder.config(), model.get_input_embeddings().weight
        if getattr(config, "quantization_config", None):
            changes["quantization_config"] = None
        if len(embedding) != config.get_text_config().vocab_size:
            changes["vocab_size"] = len(embedding)
        if getattr(config, "tie_word_embeddings", False):
            if torch.equal(model.get_output_embeddings().weight, embedding):
                tensors.pop(head_name(tensors) or "", None)
            else:
                changes["tie_word_embeddings"] = False
        folder.mkdir()
        save_file(tensors, folder / "model.safetensors")
        del model, embedding, tensors
        gc.collect()  # this process now waits, and must not hold a whole model meanwhile
        written = named_like(read_tensors(folder), self._start.tensors)
        return completed(Weights(written, folder, config_changes=changes), self._start)


def _merged(adapted: Any, dtype: torch.dtype) -> Any:
    from peft.tuners.tuners_utils import BaseTunerLayer

    model = adapted.get_base_model()
    if getattr(model, "is_quantized", False):
        raise BadCheckpoint("vLLM cannot apply this adapter, and it cannot be merged into a quantized model")
    # An update to the head must not reach an embedding that is tied to it, nor the other way round.
    head = model.get_output_embeddings()
    for layer in head.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight = torch.nn.Parameter(layer.weight.clone())
    random = torch.Generator().manual_seed(0)
    for layer in model.modules():
        if isinstance(layer, BaseTunerLayer) and not layer.merged:
            base = layer.get_base_layer()
            layer.float()
            layer.merge()
            for parameter in base.parameters(recurse=False):
                parameter.data = _rounded_at_random(parameter.data, dtype, random)
    return adapted.merge_and_unload()


def _rounded_at_random(values: torch.Tensor, dtype: torch.dtype, random: torch.Generator) -> torch.Tensor:
    """Rounding to the nearest would erase every update of under half a step. This keeps them on average."""
    spare_bits = {torch.bfloat16: 16, torch.float16: 13}.get(dtype)
    if not spare_bits:
        return values
    bits = torch.randint(1 << spare_bits, values.shape, generator=random, dtype=torch.int32)
    return ((values.view(torch.int32) + bits) & -(1 << spare_bits)).view(torch.float32).to(dtype)
