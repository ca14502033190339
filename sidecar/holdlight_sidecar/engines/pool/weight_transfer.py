"""A model's or a checkpoint's files, and a worker's copies of those that its node cannot see."""

import hashlib
import os
import shutil
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from holdlight.staging import DESCRIPTION_FILES
from holdlight_sidecar.checkpoints.starting_model import DESCRIBING_FILES
from holdlight_sidecar.checkpoints.tensors import files_in_use
from holdlight_sidecar.checkpoints.weights import Weights
from holdlight_sidecar.engines.interface import EngineSpec
from holdlight_sidecar.process import ScratchFolder

_PREFIX = "holdlight-worker-"


@dataclass(frozen=True)
class FileSet:
    """Some files of one folder, as they were when it was made."""

    folder: Path
    entries: tuple[tuple[str, int, int], ...]
    """Each one's name, size and time."""

    @classmethod
    def of(cls, folder: Path, names: Iterable[str]) -> Self:
        found = {name: (folder / name).stat() for name in sorted(set(names))}
        return cls(folder, tuple((name, each.st_size, each.st_mtime_ns) for name, each in found.items()))

    @property
    def id(self) -> str:
        return hashlib.sha256(ascii(self).encode()).hexdigest()[:16]

    def is_here(self) -> bool:
        """Whether this machine has the files in their place, as they were."""
        with suppress(OSError):
            readable = all(os.access(self.folder / name, os.R_OK) for name, _, _ in self.entries)
            return readable and self == self.of(self.folder, (name for name, _, _ in self.entries))
        return False


def model_files(spec: EngineSpec) -> FileSet:
    patterns = [*DESCRIBING_FILES, *(["*.py"] if spec.settings.trust_remote_code else [])]
    files = [file for pattern in patterns for file in spec.model_folder.glob(pattern) if file.is_file()]
    files += [tensor.file for tensor in spec.start.tensors.values()]
    return FileSet.of(spec.model_folder, (file.name for file in files))


def checkpoint_files(weights: Weights, model: FileSet) -> FileSet:
    if weights.folder == model.folder:
        return model
    described = [name for name in DESCRIPTION_FILES if (weights.folder / name).exists()]
    return FileSet.of(weights.folder, [*described, *(file.name for file in files_in_use(weights.folder))])


class LocalCopies:
    """A worker's copies of the starting model and the latest checkpoint, deleted however it ends."""

    def __init__(self, *, always_copy: bool) -> None:
        self._always_copy = always_copy
        self._scratch = ScratchFolder(_PREFIX)
        self._root = self._scratch.path
        self._copies: dict[Path, Path] = {}

    def expect(self, files: FileSet, model: FileSet) -> list[str]:
        """Makes room for it, and returns the names of the files that must be sent."""
        for folder in self._copies.keys() - {model.folder}:
            shutil.rmtree(self._copies.pop(folder))
        if files.folder in self._copies or (files.is_here() and not self._always_copy):
            return []
        copy = self._copies[files.folder] = self._root / files.id
        copy.mkdir()
        for name, _, _ in files.entries:
            # Another worker on this node may have it already.
            for other in self._root.parent.glob(f"{_PREFIX}*"):
                with suppress(OSError):
                    if other.stat().st_uid == os.getuid():
                        os.link(other / files.id / name, copy / name)
        return [name for name, _, _ in files.entries if not (copy / name).exists()]

    def receive(self, folder: Path, name: str, chunk: bytes) -> None:
        """An empty chunk ends the file."""
        partial = self._copies[folder] / f"{name}.partial"
        with partial.open("ab") as file:
            file.write(chunk)
        if not chunk:
            partial.rename(partial.with_name(name))

    def folder(self, theirs: Path) -> Path:
        return self._copies.get(theirs, theirs)

    def weights(self, theirs: Weights) -> Weights:
        tensors = {
            name: replace(tensor, file=self.folder(tensor.file.parent) / tensor.file.name)
            for name, tensor in theirs.tensors.items()
        }
        return replace(theirs, tensors=tensors, folder=self.folder(theirs.folder))
