"""What a folder of safetensors files holds, read from their headers."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from holdlight.integrations.weight_files import read_header
from holdlight.staging import weight_files
from holdlight_sidecar.checkpoints.failure import BadCheckpoint

INDEX_FILE = "model.safetensors.index.json"
# What torch.compile, DDP, FSDP and activation checkpointing add to tensor names.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
_CHUNK_BYTES = 8 * 2**20


@dataclass(frozen=True)
class Tensor:
    file: Path
    stored_name: str
    shape: tuple[int, ...]
    start: int
    end: int

    def chunks(self) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.start)
            for offset in range(self.start, self.end, _CHUNK_BYTES):
                yield file.read(min(_CHUNK_BYTES, self.end - offset))


def digest(tensors: Iterable[Tensor]) -> str:
    """A hash of the values alone, so sharding and metadata do not count."""
    hashed = hashlib.sha256()
    for tensor in tensors:
        for chunk in tensor.chunks():
            hashed.update(chunk)
    return hashed.hexdigest()[:32]


def read_json(file: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        content = json.loads(file.read_bytes()) if file.exists() else {}
    except ValueError:
        content = None
    if not isinstance(content, dict):
        raise BadCheckpoint(f"{file.name} is incomplete or not a JSON object")
    return content


def files_in_use(folder: Path) -> list[Path]:
    """The files that transformers would load. An earlier save can leave others beside them."""
    for single in (folder / "adapter_model.safetensors", folder / "model.safetensors"):
        if single.exists():
            return [single]
    shards = sorted(set(map(str, read_json(folder / INDEX_FILE).get("weight_map", {}).values())))
    return [folder / Path(shard).name for shard in shards] or weight_files(folder)


def read_tensors(folder: Path) -> dict[str, Tensor]:
    """By name without wrappers, in order of name."""
    files = files_in_use(folder)
    if not files:
        raise BadCheckpoint(
            "it has no safetensors weights; save with save_pretrained, as pickles are never loaded"
        )
    tensors: dict[str, Tensor] = {}
    for file in files:
        for tensor in _header(file):
            parts = [part for part in tensor.stored_name.split(".") if part not in _WRAPPERS]
            name = ".".join(parts).removeprefix("module.")
            if tensors.setdefault(name, tensor) is not tensor:
                raise BadCheckpoint(f"{name} is stored twice; the folder mixes two saves")
    return dict(sorted(tensors.items()))


def _header(file: Path) -> Iterator[Tensor]:
    if not file.is_file():
        raise BadCheckpoint(f"{file.name} is missing; announce a checkpoint once its save has finished")
    try:
        with safe_open(file, "numpy"):
            data_start, header = read_header(file)
    except (SafetensorError, ValueError):
        raise BadCheckpoint(f"{file.name} is half-written or not a safetensors file") from None
    for name, entry in header.items():
        start, end = (data_start + offset for offset in entry["data_offsets"])
        yield Tensor(file, name, tuple(entry["shape"]), start, end)
