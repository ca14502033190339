"""The data folder: what is in it, and who may write to it."""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from holdlight_sidecar.errors import InputError


@dataclass(frozen=True)
class DataFolder:
    """The folder that holds one log and the checkpoints that are kept for it."""

    path: Path

    @property
    def database(self) -> Path:
        return self.path / "log.duckdb"

    @property
    def checkpoints(self) -> Path:
        return self.path / "checkpoints"

    @property
    def engine_output(self) -> Path:
        return self.path / "engine.log"

    @property
    def _lock(self) -> Path:
        """Holds the live sidecar's address. DuckDB's own lock goes at any close of its file."""
        return self.path / "sidecar.lock"

    @contextmanager
    def claim(self) -> Iterator[None]:
        """Be the folder's one writer."""
        try:
            self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
            if not any(self.path.iterdir()):
                self.path.chmod(0o700)
            lock = os.open(self._lock, os.O_RDWR | os.O_CREAT, 0o600)
        except OSError as error:
            raise InputError(f"{self.path}: {error.strerror}; give --data a folder you can write") from None
        try:
            self._lock_exclusively(lock)
            os.ftruncate(lock, 0)
            yield
        finally:
            os.close(lock)

    def _lock_exclusively(self, lock: int) -> None:
        # A viewer holds the lock for an instant when it looks for a live sidecar.
        for _ in range(10):
            try:
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.05)
            except OSError as error:
                raise InputError(
                    f"{self.path}: its file system cannot lock files ({error.strerror}), so two sidecars"
                    " could corrupt the log; give --data a local folder, or mount this one with `flock`"
                ) from None
        raise InputError(f"{self.path}: another sidecar is using it; stop that one or change --data")

    def announce(self, address: str) -> None:
        self._lock.write_text(address)

    def live_address(self) -> str | None:
        """None with no sidecar on this folder, and empty while one is starting."""
        try:
            with self._lock.open() as lock:
                return lock.read() if _is_locked(lock.fileno()) else None
        except (FileNotFoundError, NotADirectoryError):
            return None
        except PermissionError:
            raise InputError(f"{self.path}: it belongs to another user; use --connect with a token") from None


def _is_locked(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError as error:
        # Any other error means that the file system has no locks, and no sidecar starts on such a one.
        return isinstance(error, BlockingIOError)
    return False
