"""The model that the sidecar was started with."""

import hashlib
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath

from holdlight_sidecar.checkpoints.failure import BadCheckpoint, ReadFailed
from holdlight_sidecar.checkpoints.tensors import digest, read_json, read_tensors
from holdlight_sidecar.errors import InputError

DESCRIBING_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
NO_WEIGHTS_ON_ENDPOINT = (
    "the checkpoint is weights, which an endpoint cannot load; announce prompts, or serve without --endpoint"
)


class StartingModel:
    def __init__(self, name: str, *, with_code: bool = False) -> None:
        self.name = name
        local = Path(name).expanduser()
        self.folder = local.resolve() if local.is_dir() else _download(name, with_code)
        try:
            self.config = read_json(self.folder / "config.json")
            self.tensors = read_tensors(self.folder)
        except BadCheckpoint as error:
            raise InputError(f"--model {name}: {error}") from None
        if not self.config:
            raise InputError(f"--model {name}: it has no config.json; give the full model, not an adapter")
        self._recognised = {"": True, name: True}

    @cached_property
    def digest(self) -> str:
        return digest(self.tensors.values())

    def require_same(self, declared: str, whose: str) -> None:
        if declared not in self._recognised:
            self._recognised[declared] = self._is(declared)
        if not self._recognised[declared]:
            problem = f"{whose} starts from {declared}, and the sidecar from {self.name}"
            raise ReadFailed("wrong_model", f"{problem}; start a sidecar with that --model")

    def _is(self, declared: str) -> bool:
        """By weights where this machine has them, else by name."""
        folder = Path(declared) if Path(declared).is_absolute() else _cached(declared)
        if folder:
            with suppress(BadCheckpoint, OSError):
                return folder.resolve() == self.folder or digest(read_tensors(folder).values()) == self.digest
        return _same_name(declared, self.name)


class ServedModel(StartingModel):
    """A model behind an endpoint. It is known by its place and name, and has no files here."""

    def __init__(self, name: str, url: str) -> None:
        self.name, self.config, self.tensors = name, {}, {}
        self.digest = hashlib.sha256(f"{url} {name}".encode()).hexdigest()[:32]
        self._recognised = {"": True}

    def _is(self, declared: str) -> bool:
        return _same_name(declared, self.name)


def _same_name(one: str, other: str) -> bool:
    return PurePath(one).name.lower() == PurePath(other).name.lower()


def _download(name: str, with_code: bool) -> Path:
    from huggingface_hub import snapshot_download

    wanted = [*DESCRIBING_FILES, "model*.safetensors", *["*.py"] * with_code]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")).resolve()
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"--model {name}: neither a folder nor a Hugging Face model ({cause})") from None


def _cached(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError):
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None
