"""Safetensors files, read with the standard library, since the client installs nothing else."""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

MAX_HEADER_BYTES = 100_000_000
_CHUNK_BYTES = 8 * 2**20
_LORA_NAME = re.compile(r"(?:base_model\.model\.)?(.+)\.(lora_[AB])(?:\.default)?\.weight")


def find_weights(folder: Path) -> tuple[Path, ...]:
    """What transformers would load. The shards of a distributed save have other names."""
    for pattern in ("adapter_model.safetensors", "model.safetensors", "model*-of-*.safetensors"):
        if found := sorted(folder.glob(pattern)):
            return tuple(found)
    return ()


def are_whole(weights: Sequence[Path]) -> bool:
    """Raises OSError or ValueError where a part is missing or cannot be parsed."""
    folder, name = weights[0].parent, weights[0].name
    if "-of-" in name:
        index = json.loads((folder / "model.safetensors.index.json").read_bytes())
        weights = [folder / shard for shard in set(index.get("weight_map", {}).values())]
    elif name.startswith("adapter"):
        json.loads((folder / "adapter_config.json").read_bytes())
    for file in weights:
        start, tensors = read_header(file)
        if file.stat().st_size != start + max(
            (each["data_offsets"][1] for each in tensors.values()), default=0
        ):
            return False
    return True


def extract_adapter(weights: Sequence[Path], settings: dict[str, Any], target: Path) -> Path:
    """Save a LoRA under PEFT's names: verl's is among the model's tensors, and prime-rl's has no prefix."""
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    spans, modules, size = [], set(), 0
    for file in weights:
        start, tensors = read_header(file)
        for name, tensor in tensors.items():
            if found := _LORA_NAME.fullmatch(name):
                first, last = tensor["data_offsets"]
                renamed = f"base_model.model.{found[1]}.{found[2]}.weight"
                header[renamed] = tensor | {"data_offsets": [size, size + last - first]}
                spans.append((file, start + first, start + last))
                modules.add(found[1])
                size += last - first
            elif file.name.startswith("adapter"):
                raise ValueError(f"{name} is not a LoRA tensor")
    target.mkdir(parents=True, exist_ok=True)
    encoded = json.dumps(header).encode()
    encoded += b" " * (-len(encoded) % 8)
    # A new file, since the sidecar may hold a hard link to the old one.
    (target / "adapter_model.safetensors").unlink(missing_ok=True)
    with (target / "adapter_model.safetensors").open("wb") as adapter:
        adapter.write(len(encoded).to_bytes(8, "little") + encoded)
        for file, first, last in spans:
            with file.open("rb") as source:
                source.seek(first)
                for offset in range(first, last, _CHUNK_BYTES):
                    adapter.write(source.read(min(_CHUNK_BYTES, last - offset)))
    config = settings | {"peft_type": "LORA", "target_modules": sorted(modules)}
    (target / "adapter_config.json").write_text(json.dumps(config))
    return target


def read_header(file: Path) -> tuple[int, dict[str, Any]]:
    """Where the data starts, and the tensors by name."""
    with file.open("rb") as raw:
        length = int.from_bytes(raw.read(8), "little")
        header = json.loads(raw.read(min(length, MAX_HEADER_BYTES)))
    if not isinstance(header, dict):
        raise ValueError(f"{file} is not a safetensors file")
    header.pop("__metadata__", None)
    return 8 + length, header
