"""Checking that a checkpoint is a whole version of the starting model, which engines do not."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from holdlight_sidecar.checkpoints.failure import BadCheckpoint, ReadFailed
from holdlight_sidecar.checkpoints.starting_model import NO_WEIGHTS_ON_ENDPOINT, ServedModel, StartingModel
from holdlight_sidecar.checkpoints.tensors import Tensor, digest, read_json, read_tensors

HEAD = "lm_head.weight"
_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in)\.weight$")
# Published models carry these, and transformers drops them on loading.
_NOT_WEIGHTS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$|^mtp\.")
# A swap changes tensors only, so a checkpoint must agree with the engine on these.
_ARCHITECTURE = (
    "model_type",
    "hidden_act",
    "num_attention_heads",
    "rms_norm_eps",
    "rope_theta",
    "rope_parameters",
)


@dataclass(frozen=True)
class Weights:
    """What an engine loads."""

    tensors: Mapping[str, Tensor]
    """All of the model, under the starting model's names; with an adapter, the starting model's own."""
    head: str
    """The tensor that the output layer multiplies by."""
    adapter: Path | None = None
    adapter_rank: int = 0
    stop_token_ids: frozenset[int] = frozenset()
    """The end-of-sequence ids of the checkpoint's own configuration, and of the starting model's."""

    def digest(self) -> str:
        return digest((read_tensors(self.adapter) if self.adapter else self.tensors).values())


def starting_weights(start: StartingModel) -> Weights:
    if isinstance(start, ServedModel):
        return Weights({}, HEAD)
    tensors = {name: tensor for name, tensor in start.tensors.items() if not _NOT_WEIGHTS.search(name)}
    embedding = next(filter(_EMBEDDING.search, tensors), None)
    stops = _stop_token_ids(start.folder)
    if embedding and start.config.get("tie_word_embeddings", HEAD not in tensors):
        untied = {name: tensor for name, tensor in tensors.items() if name != HEAD}
        return Weights(untied, embedding, stop_token_ids=stops)
    return Weights(tensors, HEAD, stop_token_ids=stops)


def checkpoint_weights(start: StartingModel, folder: Path) -> Weights:
    if isinstance(start, ServedModel):
        raise BadCheckpoint(NO_WEIGHTS_ON_ENDPOINT)
    base, stored = starting_weights(start), read_tensors(folder)
    stops = base.stop_token_ids | _stop_token_ids(folder)
    if (folder / "adapter_model.safetensors").exists():
        rank = _check_adapter(start, read_json(folder / "adapter_config.json"), stored)
        return Weights(base.tensors, base.head, folder, rank, stops)
    _check_architecture(start, read_json(folder / "config.json"))
    tensors = {
        _base_name(name, start): tensor for name, tensor in stored.items() if not _NOT_WEIGHTS.search(name)
    }
    if base.head != HEAD and (head := tensors.pop(HEAD, None)):
        embedding = tensors.setdefault(base.head, head)
        if embedding is not head and digest([embedding]) != digest([head]):
            raise BadCheckpoint(f"its {HEAD} differs from its embedding, but the starting model ties the two")
    _refuse("lacks", base.tensors.keys() - tensors.keys())
    _refuse("has, unlike the starting model,", tensors.keys() - base.tensors.keys())
    _refuse(
        "has the wrong shape for",
        [name for name in tensors if tensors[name].shape != base.tensors[name].shape],
    )
    return Weights(dict(sorted(tensors.items())), base.head, stop_token_ids=stops)


def _stop_token_ids(folder: Path) -> frozenset[int]:
    config = read_json(folder / "config.json")
    sources = (config, config.get("text_config") or {}, read_json(folder / "generation_config.json"))
    ends = (source.get("eos_token_id") for source in sources)
    listed = (each for end in ends for each in (end if isinstance(end, list) else [end]))
    return frozenset(each for each in listed if isinstance(each, int))


def _base_name(name: str, start: StartingModel) -> str:
    """Older published models, GPT-2 for one, leave out the first part of each name."""
    short = name.partition(".")[2]
    return short if name not in start.tensors and short in start.tensors else name


def _refuse(fault: str, names: Collection[str]) -> None:
    if names:
        others = f" and {len(names) - 1} more tensors" if len(names) > 1 else ""
        raise BadCheckpoint(f"the checkpoint {fault} {min(names)}{others}")


def _check_architecture(start: StartingModel, config: dict[str, Any]) -> None:
    def flat(settings: dict[str, Any]) -> dict[str, Any]:
        return {"rope_theta": (settings.get("rope_parameters") or {}).get("rope_theta")} | settings

    theirs, ours = flat(config), flat(start.config)
    for key in _ARCHITECTURE:
        if None not in (theirs.get(key), ours.get(key)) and theirs[key] != ours[key]:
            problem = f"the checkpoint's {key} is {theirs[key]}, and that of {start.name} is {ours[key]}"
            raise ReadFailed("wrong_model", f"{problem}; start a sidecar with this run's --model")


def _check_adapter(start: StartingModel, config: dict[str, Any], stored: Mapping[str, Tensor]) -> int:
    """Returns the highest rank."""
    if config.get("peft_type") != "LORA":
        raise BadCheckpoint("an adapter must be a LoRA, with its adapter_config.json beside it")
    start.require_same(config.get("base_model_name_or_path") or "", "the adapter")
    halves: dict[str, dict[str, Tensor]] = {}
    for name, tensor in stored.items():
        if found := re.fullmatch(r"base_model\.model\.(.+)\.lora_([AB])\.weight", tensor.stored_name):
            halves.setdefault(_base_name(f"{found[1]}.weight", start), {})[found[2]] = tensor
        elif name != tensor.stored_name:
            raise BadCheckpoint(
                f"the adapter's {tensor.stored_name} has a wrapper's prefix; save it unwrapped"
            )
    if not halves:
        raise BadCheckpoint("the adapter has no LoRA tensors under the names that PEFT saves")
    _refuse("adapts, unlike the starting model,", halves.keys() - start.tensors.keys() - {HEAD})
    _refuse(
        "lacks a LoRA tensor for",
        [n for n in {*halves, *_targets(start, config)} if len(halves.get(n, ())) < 2],
    )
    misfits = [
        name
        for name, pair in halves.items()
        if name in start.tensors
        and sorted((pair["B"].shape[0], pair["A"].shape[-1])) != sorted(start.tensors[name].shape)
    ]
    _refuse("has the wrong shape for", misfits)
    return max(pair["A"].shape[0] for pair in halves.values())


def _targets(start: StartingModel, config: dict[str, Any]) -> list[str]:
    """The tensors that the adapter's own description says it adapts, where that is plain."""
    targets = config.get("target_modules")
    if (
        not isinstance(targets, list)
        or config.get("layers_to_transform") is not None
        or config.get("exclude_modules")
    ):
        return []
    endings = tuple(f".{target}.weight" for target in targets)
    return [
        name
        for name in starting_weights(start).tensors
        if f".{name}".endswith(endings) and not _EMBEDDING.search(name) and ".experts." not in name
    ]
