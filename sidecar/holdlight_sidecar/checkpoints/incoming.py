"""A checkpoint's files as they come in. Names, sizes and bytes are all the sender's word."""

import hashlib
import os
import re
from collections.abc import Mapping
from pathlib import Path

from holdlight.staging import DESCRIPTION_FILES
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.checkpoints.failure import BadCheckpoint
from holdlight_sidecar.checkpoints.store import MAX_DESCRIPTION_BYTES

MAX_FILES = 10_000
# Little by little: one long flush would hold up the log's own.
SYNC_BYTES = 32 * 2**20
_WEIGHTS_NAME = re.compile(r"[\w.,+=() -]{1,200}\.safetensors")


class Damaged(Exception):
    """What came is not what was sent. Sending again may cure it."""


class Incoming:
    """Takes up whatever an earlier attempt left in `folder`."""

    def __init__(self, folder: Path, sizes: Mapping[str, int]) -> None:
        if len(sizes) > MAX_FILES:
            raise BadCheckpoint(f"it has over {MAX_FILES:,} files")
        for name, size in sizes.items():
            if name not in DESCRIPTION_FILES and not _WEIGHTS_NAME.fullmatch(name):
                raise BadCheckpoint(f"{name[:100]!r} is not the plain name of a checkpoint's file")
            if name in DESCRIPTION_FILES and size > MAX_DESCRIPTION_BYTES:
                raise BadCheckpoint(f"{name} is over {MAX_DESCRIPTION_BYTES >> 20} MiB")
        self.sizes = dict(sizes)
        self.held: dict[str, int] = {}
        self._folder = folder
        self._digests: dict[str, hashlib._Hash] = {}
        self._verified: set[str] = set()
        for file in folder.iterdir():
            if (size := file.stat().st_size) <= self.sizes.get(file.name, -1):
                self.held[file.name] = size
            else:
                file.unlink()

    @property
    def missing_bytes(self) -> int:
        return sum(self.sizes.values()) - sum(self.held.values())

    @property
    def verified(self) -> bool:
        return bool(self.sizes) and len(self._verified) == len(self.sizes)

    def write(self, name: str, offset: int, data: bytes) -> None:
        end = offset + len(data)
        if name not in self.sizes or end > self.sizes[name]:
            raise BadCheckpoint(f"more of {name[:100]!r} came than was declared")
        if offset != self.held.get(name, 0):
            raise Damaged(f"{name} came out of order")
        # Not appended: a stream that broke unnoticed may still write the same bytes beside its successor.
        with open(os.open(self._folder / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
            file.seek(offset)
            file.write(data)
            file.flush()
            if end == self.sizes[name] or end // SYNC_BYTES > offset // SYNC_BYTES:
                os.fsync(file.fileno())
        self.held[name] = end

    def write_checked(self, chunk: wire.FileChunk) -> None:
        name, data = chunk.name, chunk.data
        self.write(name, chunk.offset, data)
        if name in self._digests:
            self._digests[name].update(data)
        else:
            with (self._folder / name).open("rb") as file:
                self._digests[name] = hashlib.file_digest(file, "sha256")
        if chunk.sha256:
            if self.held[name] != self.sizes[name] or self._digests[name].digest() != chunk.sha256:
                (self._folder / name).unlink()
                raise Damaged(f"{name} arrived with another checksum than it was sent with")
            self._verified.add(name)
