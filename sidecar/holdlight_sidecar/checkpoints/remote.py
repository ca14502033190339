"""Checkpoints that are on no disk of the sidecar's: sent over gRPC, or at an fsspec URL.

Names, sizes and bytes are all the sender's word. A URL is read with the sidecar's own credentials.
"""

import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import structlog

from holdlight.staging import DESCRIPTION_FILES, NO_WEIGHTS, OVERWRITTEN, weight_names
from holdlight.v1 import trainer_pb2 as wire
from holdlight_sidecar.errors import BadCheckpoint

MAX_FILES = 10_000
MAX_DESCRIPTION_BYTES = 64 * 2**20
# Little by little: one long flush would hold up the log's own.
SYNC_BYTES = 32 * 2**20
_WEIGHTS_NAME = re.compile(r"[\w.,+=() -]{1,200}\.safetensors")

RANGE_BYTES = 8 * 2**20
RANGES_AT_ONCE = 8
# The trainer's clock and the store's need not agree exactly.
CLOCK_SLACK_SECONDS = 2
# What a file system or a server could read as a way out of the root: a parent, a chain, an escape, a query.
_WAY_OUT = re.compile(r"(^|/)\.\.?(/|$)|::|[%\\?#*\[;\x00-\x1f]")
# Where listings give the time of access, which a download itself changes.
_READ = ("time", "atime", "last_accessed_on")

logger = structlog.get_logger()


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


class Unavailable(BadCheckpoint):
    """Trying again may cure it."""


def without_secrets(url: str) -> str:
    return re.sub(r"(?<=://)([^/:]*):.*@", r"\1@", url.partition("?")[0])


def require_under(url: str, roots: Sequence[str]) -> None:
    """A trainer can fetch its checkpoints back, so it must not be able to name just any URL."""
    prefixes = [root if root.endswith("/") else f"{root}/" for root in roots]
    tails = [f"{url}/".removeprefix(prefix) for prefix in prefixes if f"{url}/".startswith(prefix)]
    if not tails:
        raise BadCheckpoint("it is under no --checkpoint-root; start the sidecar with --checkpoint-root URL")
    if all(map(_WAY_OUT.search, tails)):
        raise BadCheckpoint(
            "below its root, a URL may have no . or .. part, no :: and none of % \\ ? # * [ ;"
        )
    if without_secrets(url) != url:
        raise BadCheckpoint("its URL goes in the log, so keep credentials in the sidecar's environment")
    if url.startswith(("file:", "local:")):
        raise BadCheckpoint("give a local folder as a path")


class RemoteFolder:
    """The files as they were at `called_at_us`, or a `BadCheckpoint`."""

    def __init__(self, url: str, called_at_us: int) -> None:
        with _explained():
            from fsspec import url_to_fs  # slow to import, and most sidecars never need it

            self._system, self._path = url_to_fs(url.rstrip("/"))
            self._listed = self._list()
            self.sizes: dict[str, int] = {name: int(entry["size"]) for name, entry in self._listed.items()}
            for name in self.sizes:
                with suppress(NotImplementedError):
                    modified = self._system.modified(f"{self._path}/{name}").timestamp()
                    if modified > called_at_us / 1e6 + CLOCK_SLACK_SECONDS:
                        raise BadCheckpoint(f"{name} {OVERWRITTEN}, and check the trainer's clock")

    def chunks(self) -> Iterator[tuple[str, int, bytes]]:
        """Name, offset and bytes. They can be trusted only once it has ended without an error."""
        with _explained():
            for name, size in self.sizes.items():
                for window in range(0, size, RANGE_BYTES * RANGES_AT_ONCE):
                    starts = list(range(window, size, RANGE_BYTES)[:RANGES_AT_ONCE])
                    ends = [min(start + RANGE_BYTES, size) for start in starts]
                    ranges = self._system.cat_ranges([f"{self._path}/{name}"] * len(starts), starts, ends)
                    for start, end, data in zip(starts, ends, ranges, strict=True):
                        if isinstance(data, Exception):
                            raise data
                        if len(data) != end - start:
                            raise BadCheckpoint(f"{name} changed size while it was being downloaded")
                        yield name, start, data
            if self._list() != self._listed:
                raise BadCheckpoint(f"it {OVERWRITTEN}")

    def _list(self) -> dict[str, Any]:
        self._system.invalidate_cache()
        entries = self._system.ls(self._path, detail=True)
        files = {
            entry["name"].rpartition("/")[2]: {key: value for key, value in entry.items() if key not in _READ}
            for entry in entries
            if entry["type"] == "file"
        }
        if not (weights := weight_names(files)):
            raise BadCheckpoint(NO_WEIGHTS)
        return {name: files[name] for name in [*DESCRIPTION_FILES, *weights] if name in files}


@contextmanager
def _explained() -> Iterator[None]:
    """A library's own message may name endpoints or keys, so only the operator sees it."""
    try:
        yield
    except BadCheckpoint:
        raise
    except FileNotFoundError:
        raise BadCheckpoint(
            "it is not there; keep it until the sidecar has it, which flush waits for"
        ) from None
    except ImportError as error:
        raise BadCheckpoint(f"the sidecar lacks a package for this kind of URL: {error}") from None
    except Exception as error:
        logger.warning("cannot download a checkpoint", cause=f"{type(error).__name__}: {error}")
        if isinstance(error, PermissionError):
            raise BadCheckpoint("the sidecar's credentials do not open it") from None
        raise Unavailable(f"the sidecar could not download it ({type(error).__name__})") from None
