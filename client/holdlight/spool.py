"""Undelivered uploads on disk. Each sender has a folder, locked for as long as someone is delivering it."""

import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

from holdlight.channel import state_folder
from holdlight.v1 import trainer_pb2 as wire


def _root(address: str) -> Path:
    return state_folder() / "spool" / quote(address, safe="")


def spooled_bytes(address: str) -> int:
    total = 0
    for file in _root(address).glob("*/*.upload"):
        with suppress(OSError):
            total += file.stat().st_size
    return total


class Spool:
    """Raises OSError where the folder cannot be made, or another process has it."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lock = os.open(folder, os.O_RDONLY)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            self.release()
            raise

    @classmethod
    def create(cls, address: str, hello: wire.Hello) -> "Spool":
        state_folder().mkdir(mode=0o700, parents=True, exist_ok=True)
        folder = _root(address) / f"{time.time_ns()}-{hello.sender}"
        folder.mkdir(mode=0o700, parents=True)
        spool = cls(folder)
        try:
            spool._write("hello", hello.SerializeToString())
        except OSError:
            spool.remove()
            raise
        return spool

    @classmethod
    def abandoned(cls, address: str) -> Iterator["Spool"]:
        """Spools whose process has gone, oldest first."""
        for hello in sorted(_root(address).glob("*/hello")):
            try:
                spool = cls(hello.parent)
            except OSError:
                continue
            yield spool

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
