"""What a folder of safetensors files holds, read from their headers, and what the names mean."""

import hashlib
import json
import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from holdlight.integrations.weight_files import read_header
from holdlight.staging import weight_files
from holdlight_sidecar.errors import BadCheckpoint

T = TypeVar("T")
INDEX_FILE = "model.safetensors.index.json"
# What torch.compile, DDP, FSDP and activation checkpointing add to tensor names.
_WRAPPERS = ("_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module")
# Published models carry these buffers, and nothing loads them.
_NOT_WEIGHTS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|rotary_emb\.inv_freq$")
# The same tensor lies under other outer modules according to the class and the version that saved it.
_PREFIXED = re.compile(r"((?:(?:model|language_model|transformer)\.)*)(([^.]*).*)", re.DOTALL)
_EMBEDDING = re.compile(r"(embed_tokens|wte|word_embeddings|embed_in)\.weight")
_CHUNK_BYTES = 8 * 2**20
_SAMPLE_BYTES = 2**18


@dataclass(frozen=True)
class Tensor:
    """Where one tensor lies in a safetensors file."""

    file: Path
    stored_name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def chunks(self, size: int = _CHUNK_BYTES) -> Iterator[bytes]:
        with self.file.open("rb") as file:
            file.seek(self.start)
            for offset in range(self.start, self.end, size):
                yield file.read(min(size, self.end - offset))

    def first_values(self) -> NDArray[np.float64]:
        """A sample from its start, which is empty for a quantized tensor."""
        data = next(self.chunks(_SAMPLE_BYTES), b"")
        if self.dtype == "BF16":  # the upper half of a float32
            widened: NDArray[np.float64] = (
                (np.frombuffer(data, "<u2").astype("<u4") << 16).view("<f4").astype(np.float64)
            )
            return widened
        kind = {"F32": "<f4", "F16": "<f2"}.get(self.dtype)
        return np.frombuffer(data, kind).astype(np.float64) if kind else np.empty(0)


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
        yield Tensor(file, name, entry["dtype"], tuple(entry["shape"]), start, end)


def without_buffers(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {name: tensor for name, tensor in tensors.items() if not _NOT_WEIGHTS.search(name)}


def named_like(tensors: Mapping[str, T], model: Collection[str]) -> dict[str, T]:
    """The tensors under the prefixes that `model`'s names have, in order of name."""
    prefixes = {first: prefix for prefix, _, first in map(_parts, model)}
    renamed: dict[str, T] = {}
    for name, tensor in tensors.items():
        prefix, rest, first = _parts(name)
        known = name if name in model else prefixes.get(first, prefix) + rest
        if known in renamed:
            raise BadCheckpoint(f"{known} is stored twice; the folder mixes two saves")
        renamed[known] = tensor
    return dict(sorted(renamed.items()))


def embedding_name(names: Iterable[str]) -> str | None:
    return next((name for name in names if _EMBEDDING.fullmatch(_parts(name)[1])), None)


def head_name(names: Iterable[str]) -> str | None:
    return next((name for name in names if _parts(name)[1] == "lm_head.weight"), None)


def language_part(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A multimodal model without its image and sound encoders; any other model whole."""
    if not any("language_model." in name for name in tensors):
        return dict(tensors)
    return {name: t for name, t in tensors.items() if "language_model." in name or "lm_head." in name}


def as_text_model(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The language part, named as in a model that has nothing else."""
    rests = {_parts(name)[1]: tensor for name, tensor in language_part(tensors).items()}
    return {rest if rest.startswith("lm_head.") else f"model.{rest}": t for rest, t in rests.items()}


def _parts(name: str) -> tuple[str, ...]:
    """The prefix, the rest of the name, and the first module of that rest."""
    found = _PREFIXED.fullmatch(name)
    assert found  # every part of the pattern may be empty
    return found.groups()
