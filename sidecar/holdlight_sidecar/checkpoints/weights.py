"""A checkpoint as an engine loads it, after checks that engines do not make.

A save with the starting model's own names, shapes and description is settled from its headers. Any other is
put to transformers once for each layout, in `inspection`.
"""

import hashlib
import json
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from holdlight.staging import TOKENIZER_FILES
from holdlight_sidecar.checkpoints.starting_model import NO_WEIGHTS_ON_ENDPOINT, ServedModel, StartingModel
from holdlight_sidecar.checkpoints.tensors import (
    Tensor,
    digest,
    embedding_name,
    head_name,
    language_part,
    named_like,
    read_json,
    read_tensors,
    without_buffers,
)
from holdlight_sidecar.child import Child, ChildError
from holdlight_sidecar.errors import BadCheckpoint, ReadFailed

INSPECTION_SECONDS = 1800
_INSPECTOR = "holdlight_sidecar.checkpoints.inspection:Inspector"
_UNQUANTIZED_DTYPES = {"F64", "F32", "F16", "BF16", "I64", "BOOL"}


@dataclass(frozen=True)
class Weights:
    """What an engine loads."""

    tensors: Mapping[str, Tensor]
    """All of the model; with an adapter, the starting model's own."""
    folder: Path
    """The checkpoint's folder, or the starting model's."""
    is_adapter: bool = False
    config_changes: Mapping[str, Any] = field(default_factory=dict)
    """How the model differs from the starting one: its vocabulary size, tied head or quantization."""
    needs_conversion: bool = False
    """Whether the tensors are in a layout that only transformers can be trusted to read."""
    adds_tokens: bool = False
    """Whether the tokenizer in `folder` has added tokens of its own, and so must be the one used."""
    stop_token_ids: frozenset[int] = frozenset()
    """The end-of-sequence ids of the checkpoint's own description, and of the starting model's."""

    def digest(self) -> str:
        return digest((read_tensors(self.folder) if self.is_adapter else self.tensors).values())


@dataclass(frozen=True)
class Findings:
    """What transformers makes of a checkpoint."""

    refusal: tuple[str, str] | None = None
    """The reason and the problem, if it cannot be read."""
    needs_conversion: bool = False
    adds_tokens: bool = False
    stop_token_ids: frozenset[int] = frozenset()


_findings: dict[str, Findings] = {}


def starting_weights(start: StartingModel) -> Weights:
    if isinstance(start, ServedModel):
        return Weights({}, Path())
    return Weights(without_buffers(start.tensors), start.folder, stop_token_ids=_stop_token_ids(start.folder))


def checkpoint_weights(start: StartingModel, folder: Path) -> Weights:
    """Raises ReadFailed unless the folder holds a whole version of the starting model, or its adapter."""
    if isinstance(start, ServedModel):
        raise BadCheckpoint(NO_WEIGHTS_ON_ENDPOINT)
    base, stored = starting_weights(start), read_tensors(folder)
    if (folder / "adapter_model.safetensors").exists():
        weights = _adapter(start, base, folder, stored)
    else:
        start.require_origin(read_json(folder / "config.json").get("_name_or_path"))
        weights = _full_model(start, base, folder, without_buffers(stored))
    same_layout = not weights.is_adapter and _layout(weights.tensors) == _layout(base.tensors)
    same_description = _same_description(start, folder)
    found = Findings() if same_layout and same_description else _inspect(start, weights, stored, same_layout)
    if found.refusal:
        raise ReadFailed(*found.refusal)
    if not found.needs_conversion:
        weights = completed(weights, base)
    return replace(
        weights,
        needs_conversion=found.needs_conversion,
        adds_tokens=found.adds_tokens,
        stop_token_ids=base.stop_token_ids | _stop_token_ids(folder) | found.stop_token_ids,
    )


def completed(weights: Weights, start: Weights) -> Weights:
    """Whole weights, with the starting model's copy of each tensor that transformers does not keep.

    Those play no part in sampling text, but vLLM can insist on them.
    """
    own = dict(weights.tensors)
    if (head := head_name(start.tensors)) and (embedding := embedding_name(own)):
        own.setdefault(head, own[embedding])
    language = language_part(own)
    unknown = language.keys() - start.tensors.keys() - {head_name(own)}
    if unknown or "quantization_config" in weights.config_changes:
        return replace(weights, tensors=own)
    filled = {name: own.get(name, tensor) for name, tensor in start.tensors.items()}
    return replace(weights, tensors=filled | language)


def refuse(fault: str, names: Collection[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more tensors" if len(names) > 1 else ""
        raise BadCheckpoint(f"the checkpoint {fault} {min(names)}{others}")


def _full_model(start: StartingModel, base: Weights, folder: Path, stored: Mapping[str, Tensor]) -> Weights:
    tensors = named_like(stored, base.tensors)
    changes: dict[str, Any] = {}
    if embedding := embedding_name(base.tensors):
        base_head, head = head_name(base.tensors), head_name(tensors)
        if start.config.get("tie_word_embeddings", False) or not base_head:
            # A tied model may be saved under either name, or under both.
            if head and _differ(tensors.setdefault(embedding, tensors[head]), tensors[head]):
                changes["tie_word_embeddings"] = False
            elif embedding in tensors:
                tensors.pop(head or "", None)
                tensors |= {base_head: tensors[embedding]} if base_head else {}
        rows = tensors.get(embedding, base.tensors[embedding]).shape[:1]
        if rows and rows != base.tensors[embedding].shape[:1]:
            changes["vocab_size"] = rows[0]

    ours = start.config.get("quantization_config")
    # A save of dequantized weights can still carry the setting, so the tensors decide.
    is_quantized = any(tensor.dtype not in _UNQUANTIZED_DTYPES for tensor in tensors.values())
    if not is_quantized and ours:
        changes["quantization_config"] = None
    elif (
        is_quantized
        and (theirs := read_json(folder / "config.json").get("quantization_config", ours)) != ours
    ):
        changes["quantization_config"] = theirs
    elif is_quantized:
        # transformers does not miss a quantized weight's scale.
        modules = {name.rpartition(".")[0] for name in tensors if name in base.tensors}
        refuse("lacks", [n for n in base.tensors.keys() - tensors.keys() if n.rpartition(".")[0] in modules])

    if language_part(tensors) == tensors:
        # A multimodal model can be trained and saved without its encoders.
        encoders = base.tensors.keys() - language_part(base.tensors).keys()
        tensors |= {name: base.tensors[name] for name in encoders}
    return Weights(dict(sorted(tensors.items())), folder, config_changes=changes)


def _adapter(start: StartingModel, base: Weights, folder: Path, stored: Mapping[str, Tensor]) -> Weights:
    config = read_json(folder / "adapter_config.json")
    if config.get("peft_type") != "LORA" or config.get("alora_invocation_tokens"):
        raise BadCheckpoint(
            "an adapter must be a LoRA that applies to every token, with its adapter_config.json beside it"
        )
    start.require_same(str(config.get("base_model_name_or_path") or ""), "the adapter")
    return Weights(base.tensors, folder, is_adapter=True)


def _differ(one: Tensor, other: Tensor) -> bool:
    return one is not other and digest([one]) != digest([other])


def _layout(tensors: Mapping[str, Tensor]) -> list[tuple[str, tuple[int, ...]]]:
    return [(name, tensor.shape) for name, tensor in tensors.items()]


def _same_description(start: StartingModel, folder: Path) -> bool:
    """Whether each file that the checkpoint has about its model and tokenizer is the starting model's."""
    pairs = ((folder / name, start.folder / name) for name in ("config.json", *TOKENIZER_FILES))
    return all(
        ours.exists() and ours.read_bytes() == theirs.read_bytes()
        for theirs, ours in pairs
        if theirs.exists()
    )


def _inspect(
    start: StartingModel, weights: Weights, stored: Mapping[str, Tensor], same_layout: bool
) -> Findings:
    """In a child process, which keeps torch and a model's own code out of the sidecar."""
    hashed = hashlib.sha256(json.dumps([str(start.folder), _layout(stored), weights.config_changes]).encode())
    for name in ("config.json", "adapter_config.json", *TOKENIZER_FILES):
        if (weights.folder / name).exists():
            hashed.update(name.encode() + (weights.folder / name).read_bytes())
    if (key := hashed.hexdigest()) not in _findings:
        environment = {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        try:
            with Child(_INSPECTOR, starting_weights(start), start.with_code, env=environment) as child:
                _findings[key] = child.call("inspect", weights, same_layout, timeout=INSPECTION_SECONDS)
        except ChildError as error:
            raise BadCheckpoint(f"transformers cannot read it ({error})") from None
    return _findings[key]


def _stop_token_ids(folder: Path) -> frozenset[int]:
    config = read_json(folder / "config.json")
    sources = (config, config.get("text_config"), read_json(folder / "generation_config.json"))
    ends = (source.get("eos_token_id") for source in sources if isinstance(source, dict))
    listed = (each for end in ends for each in (end if isinstance(end, list) else [end]))
    return frozenset(each for each in listed if isinstance(each, int))
