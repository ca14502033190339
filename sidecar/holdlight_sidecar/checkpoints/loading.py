"""Weights as torch tensors, and as the model that transformers and PEFT build from them."""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import safe_open

from holdlight_sidecar.checkpoints.tensors import Tensor, as_text_model, named_like, read_tensors
from holdlight_sidecar.checkpoints.weights import Weights, refuse
from holdlight_sidecar.errors import BadCheckpoint

PEFT_PREFIX = "base_model.model."
_WHOLE_EMBEDDING = re.compile(r"\.(embed_tokens|wte|lm_head)\.(\w+\.)*(?<!lora_[AB]\.)weight$")


def mapped_tensors(tensors: Mapping[str, Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
    """Views of the files themselves: copy whatever is to be kept."""
    with ExitStack() as stack:
        files = {
            file: stack.enter_context(safe_open(file, "pt")) for file in {t.file for t in tensors.values()}
        }
        for name, tensor in tensors.items():
            yield name, files[tensor.file].get_tensor(tensor.stored_name)


def published_tensors(model: Any) -> dict[str, torch.Tensor]:
    """A model's tensors in the layout in which its family is published."""
    from transformers.core_model_loading import revert_weight_conversion

    model._weight_conversions = None  # otherwise, the layout that it was loaded from
    tensors: dict[str, torch.Tensor] = revert_weight_conversion(model, model.state_dict())
    return tensors


def with_changes(changes: Mapping[str, Any], config: Any) -> Any:
    """Makes a checkpoint's `config_changes` in the starting model's configuration, and returns that."""
    for level in (config, config.get_text_config()):
        level.update(dict(changes))
        if not getattr(level, "quantization_config", True):
            del level.quantization_config  # some loaders ask only whether it is there
    return config


@dataclass(frozen=True)
class ModelBuilder:
    """Builds versions of the starting model in `folder`, and refuses one that is not whole."""

    folder: Path
    with_code: bool

    def config(self) -> Any:
        return transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=self.with_code)

    def build(self, weights: Weights, dtype: torch.dtype, device: str = "cpu") -> Any:
        """The model, inside a PeftModel if it has an adapter. On the meta device it takes no memory.

        Its tensors can be views of the checkpoint's files.
        """
        config, tensors = self._changed_config(weights, device), weights.tensors
        stored = read_tensors(weights.folder) if weights.is_adapter else {}
        adapter = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in stored.items()}
        is_multimodal = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
        auto = (
            transformers.AutoModelForImageTextToText if is_multimodal else transformers.AutoModelForCausalLM
        )
        # PEFT finds its targets by name, so the class must be the one that was trained.
        has_text_class = type(config.get_text_config()) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        if is_multimodal and has_text_class and adapter and not any("language_model." in n for n in adapter):
            auto, config = transformers.AutoModelForCausalLM, config.get_text_config()
            tensors = as_text_model(tensors)
        with torch.device("meta"):
            model = auto.from_config(config, trust_remote_code=self.with_code)
        if not (adapter and device == "meta"):
            model = _with_tensors(type(model), config, tensors, dtype, device)
        return (_with_adapter(model, weights.folder, adapter) if weights.is_adapter else model).eval()

    def _changed_config(self, weights: Weights, device: str) -> Any:
        config = with_changes(weights.config_changes, self.config())
        if device != "cuda" and getattr(config, "quantization_config", None):
            config.quantization_config = {**config.quantization_config, "dequantize": True}
        return config


def _with_tensors(
    model_class: Any, config: Any, tensors: Mapping[str, Tensor], dtype: torch.dtype, device: str
) -> Any:
    """transformers' own loader fills a missing or misshapen tensor with random numbers."""
    model, report = model_class.from_pretrained(
        None,
        config=config,
        state_dict=dict(mapped_tensors(tensors)),
        dtype=dtype,
        device_map=device,
        ignore_mismatched_sizes=True,
        output_loading_info=True,
    )
    refuse("lacks", report["missing_keys"])
    refuse("has the wrong shape for", [name for name, *_ in report["mismatched_keys"]])
    model.unused_tensors = set(report["unexpected_keys"])
    # MXFP4 experts are dequantized to bfloat16, whatever was asked for.
    return model.float() if dtype == torch.float32 and not getattr(model, "is_quantized", False) else model


def _with_adapter(model: Any, folder: Path, adapter: Mapping[str, Tensor]) -> Any:
    """PEFT's own loader passes over an adapter's missing and unknown tensors."""
    import peft

    rows = {tensor.shape[0] for name, tensor in adapter.items() if _WHOLE_EMBEDDING.search(f".{name}")}
    if rows - {len(model.get_input_embeddings().weight)}:
        model.resize_token_embeddings(max(rows), mean_resizing=False)
    config = peft.PeftConfig.from_pretrained(str(folder))
    if model.device.type == "meta":
        config = replace(config, init_lora_weights=True)  # PiSSA and its kin would need the values
    adapted = peft.PeftModel(model, config)
    named = named_like(adapter, model.state_dict())
    state = {PEFT_PREFIX + name: tensor.to(model.device) for name, tensor in mapped_tensors(named)}
    try:
        report = peft.set_peft_model_state_dict(adapted, state)
    except KeyError as error:
        raise BadCheckpoint(f"the adapter lacks {error.args[0]}") from None
    except RuntimeError as error:
        refuse("has the wrong shape for", re.findall(r"size mismatch for (\S+):", _saved_name(str(error))))
        raise
    refuse("lacks", [_saved_name(name) for name in report.missing_keys if ".lora_" in name])
    # PEFT saves a resized layer a second time, under a name that it does not load.
    unknown = [_saved_name(name) for name in report.unexpected_keys if ".modules_to_save." not in name]
    refuse("adapts, unlike the starting model,", unknown)
    return adapted


def _saved_name(name: str) -> str:
    return name.replace(PEFT_PREFIX, "").replace(".default", "")
