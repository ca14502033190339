"""Finding the embedding model, and embedding each prompt's rules once."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path

import numpy as np
from safetensors import SafetensorError

from holdlight_sidecar.config import PREFIX
from holdlight_sidecar.errors import InputError
from holdlight_sidecar.sweeps.inventory.cache import entry, recall, remember
from holdlight_sidecar.sweeps.inventory.encoder import FILES, Encoder, Vectors

DEFAULT_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
VARIABLE = f"{PREFIX}EMBEDDING_MODEL"
HUB_SECONDS = 5

Progress = Callable[[int, int], object]
"""Takes the rules done and their total."""


class NoEmbeddings(Exception):
    """Says why."""


def embedding_model() -> str:
    return os.environ.get(VARIABLE) or DEFAULT_MODEL


def embed(groups: Sequence[Sequence[str]], progress: Progress | None = None) -> Vectors:
    """A row for each text. Each group is cached on its own, so one new prompt costs only its new rules."""
    if (model := embedding_model()) == "none":
        raise NoEmbeddings(f"{VARIABLE} is none")
    known: dict[str, Vectors] = {}
    unsaved = {}
    for texts in filter(None, groups):
        path = entry("embeddings", model, texts)
        if saved := recall(path):
            rows = np.frombuffer(saved, np.float32).reshape(len(texts), -1)
            known.update(zip(texts, rows, strict=True))
        else:
            unsaved[path] = texts
    new = list(dict.fromkeys(text for texts in unsaved.values() for text in texts if text not in known))
    done = 0

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if progress:
            progress(done, len(new))

    if new:
        known.update(zip(new, encoder(model).encode(new, advance), strict=True))
    for path, texts in unsaved.items():
        remember(path, b"".join(known[text].tobytes() for text in texts))
    return np.array([known[text] for texts in groups for text in texts], np.float32)


@cache
def encoder(model: str) -> Encoder:
    local = Path(model).expanduser()
    try:
        return Encoder(local if local.is_dir() else _download(model))
    except ImportError as error:
        raise NoEmbeddings(f"{error.name} is not installed") from None
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        if model == DEFAULT_MODEL:
            raise NoEmbeddings(f"{model} could not be downloaded; {VARIABLE} can name a copy of it") from None
        raise InputError(
            f"{VARIABLE}={model}: {str(error).strip().splitlines()[0]}; give the name or folder of a "
            f"BERT sentence-transformers model with {', '.join(FILES)}"
        ) from None


def _download(model: str) -> Path:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, snapshot_download, try_to_load_from_cache

    cached = [try_to_load_from_cache(model, name) for name in FILES]
    if all(isinstance(path, str) for path in cached):
        return Path(str(cached[0])).parent
    try:
        # A training node's firewall often drops packets, and a download would wait on it for ever.
        get_hf_file_metadata(hf_hub_url(model, FILES[0]), timeout=HUB_SECONDS)
        return Path(snapshot_download(model, allow_patterns=FILES))
    except Exception as error:
        raise OSError(f"it could not be downloaded ({type(error).__name__})") from error
