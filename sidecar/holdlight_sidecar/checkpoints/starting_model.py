"""The model that the sidecar was started with."""

import hashlib
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path, PurePath

import numpy as np

from holdlight_sidecar.checkpoints.tensors import Tensor, digest, read_json, read_tensors
from holdlight_sidecar.errors import BadCheckpoint, InputError, ReadFailed

DESCRIBING_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
NO_WEIGHTS_ON_ENDPOINT = (
    "the checkpoint is weights, which an endpoint cannot load; announce prompts, or serve without --endpoint"
)
COMPARED_TENSORS = 8
# A run that resumes loads one of its own saves, and later saves then name that as their origin.
_TRAINER_SAVE = re.compile(r"checkpoint|ckpt|step|epoch|iter|actor|latest|last", re.IGNORECASE)
_HUB_NAME = re.compile(r"\w[\w.-]*/[\w.-]+")


class StartingModel:
    """The files of the model that every run starts from, and whether a run's own model is this one."""

    def __init__(self, name: str, *, with_code: bool = False) -> None:
        self.name, self.with_code = name, with_code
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

    def require_origin(self, recorded: object) -> None:
        """A save can record what its model was loaded from. It counts only where it settles the matter."""
        if not isinstance(recorded, str) or _TRAINER_SAVE.search("/".join(PurePath(recorded).parts[-2:])):
            return
        both_published = _HUB_NAME.fullmatch(recorded) and _HUB_NAME.fullmatch(self.name)
        if both_published or ((folder := _local_copy(recorded)) and folder.is_dir()):
            self.require_same(recorded, "the checkpoint")

    def distance_to(self, tensors: Mapping[str, Tensor]) -> float:
        """How far some weights are from this model's, as a share of their size, by a sample of them."""
        names = [
            name
            for name, ours in self.tensors.items()
            if len(ours.shape) > 1 and name in tensors and tensors[name].shape == ours.shape
        ]
        distances = []
        for name in names[:: max(1, len(names) // COMPARED_TENSORS)]:
            ours, theirs = self.tensors[name].first_values(), tensors[name].first_values()
            count = min(len(ours), len(theirs))
            if size := np.linalg.norm(ours[:count]):
                distances.append(np.linalg.norm(theirs[:count] - ours[:count]) / size)
        return float(np.median(distances)) if distances else 0.0

    def _is(self, declared: str) -> bool:
        """By weights where this machine has them, else by name."""
        if folder := _local_copy(declared):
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

    wanted = [*DESCRIBING_FILES, "model*.safetensors", *(["*.py"] if with_code else [])]
    try:
        return Path(snapshot_download(name, allow_patterns=wanted, ignore_patterns="*/*")).resolve()
    except Exception as error:
        cause = str(error).strip().splitlines()[0]
        raise InputError(f"--model {name}: neither a folder nor a Hugging Face model ({cause})") from None


def _local_copy(name: str) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    if Path(name).is_absolute():
        return Path(name)
    with suppress(ValueError):
        if isinstance(config := try_to_load_from_cache(name, "config.json"), str):
            return Path(config).parent
    return None
