"""Undelivered uploads on disk. Each sender has a folder, locked for as long as someone is delivering it.

Projects take turns at one address, so a spool notes whose it is, and only that project delivers it.
"""

import fcntl
import json
import os
import shutil
import socket
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from holdlight.channel import is_loopback, split_address, state_folder
from holdlight.v1 import trainer_pb2 as wire


def note_sidecar(address: str, data: Path) -> None:
    """Tell this machine's clients which data folder the sidecar at that port serves."""
    with suppress(OSError):
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        _sidecar_note(address).parent.mkdir(exist_ok=True)
        _sidecar_note(address).write_bytes(os.fsencode(data.resolve()))


def sidecar_at(address: str) -> str | None:
    """The data folder of the sidecar that last started at that address, if it is on this machine."""
    with suppress(OSError):
        return os.fsdecode(_sidecar_note(address).read_bytes()) if is_loopback(address) else None
    return None


def _sidecar_note(address: str) -> Path:
    # The nodes of a cluster may share their state folder.
    return state_folder() / "sidecars" / f"{socket.gethostname()}-{split_address(address)[1]}"


def _root(address: str) -> Path:
    return state_folder() / "spool" / quote(address, safe="")


def _ours(address: str) -> Iterator[Path]:
    """The spools that this process may deliver to the sidecar that is now at `address`, oldest first."""
    for folder in sorted(hello.parent for hello in _root(address).glob("*/hello")):
        try:
            owner = json.loads((folder / "owner").read_bytes())
            same_sidecar = owner["sidecar"] and owner["sidecar"] == sidecar_at(address)
            bound = owner["sidecar"] and owner["reached"]
            ours = same_sidecar or (not bound and owner["working_folder"] == os.getcwd())
        except (OSError, ValueError):
            ours = not (folder / "owner").exists()
        if ours:
            yield folder


def spooled_bytes(address: str) -> int:
    total = 0
    for folder in _ours(address):
        with suppress(OSError):
            total += sum(file.stat().st_size for file in folder.glob("*.upload"))
    return total


class Spool:
    """One sender's folder. Opening it raises OSError if it is missing or another process has it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            raise

    @classmethod
    def create(cls, address: str, hello: wire.Hello, sidecar: str | None) -> "Spool":
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = _root(address) / f"{time.time_ns()}-{hello.sender}"
        folder.mkdir(mode=0o700, parents=True)
        spool = cls(folder)
        try:
            spool.describe(hello, sidecar)
        except OSError:
            spool.remove()
            raise
        return spool

    @classmethod
    def abandoned(cls, address: str) -> Iterator["Spool"]:
        """This project's spools whose process has gone, oldest first."""
        for folder in _ours(address):
            try:
                spool = cls(folder)
            except OSError:
                continue
            yield spool

    def describe(self, hello: wire.Hello, sidecar: str | None) -> None:
        """Note the sender, and the data folder of the sidecar that it reached or expects."""
        owner = {"sidecar": sidecar, "reached": hello.acknowledged > 0, "working_folder": os.getcwd()}
        self._write("owner", json.dumps(owner).encode())
        self._write("hello", hello.SerializeToString())

    def hello(self) -> wire.Hello:
        return wire.Hello.FromString((self.folder / "hello").read_bytes())

    def numbers(self) -> list[int]:
        return sorted(int(file.stem) for file in self.folder.glob("*.upload"))

    def save(self, number: int, payload: bytes) -> None:
        self._write(f"{number}.upload", payload)

    def load(self, number: int) -> bytes:
        return (self.folder / f"{number}.upload").read_bytes()

    def forget(self, number: int) -> None:
        with suppress(OSError):
            (self.folder / f"{number}.upload").unlink()

    def release(self) -> None:
        os.close(self._lock)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self.release()

    def _write(self, name: str, payload: bytes) -> None:
        partial = self.folder / "partial"
        partial.write_bytes(payload)
        partial.replace(self.folder / name)
