"""Writing a file so that it appears whole or not at all."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from holdlight_sidecar.errors import InputError


@contextmanager
def whole_file(path: Path, *, overwrite: bool) -> Iterator[IO[bytes]]:
    """The file is its owner's alone, like the log that it comes from."""
    try:
        _check(path, overwrite)
        target = path.resolve()
        with tempfile.TemporaryDirectory(prefix=".holdlight-", dir=target.parent) as folder:
            partial = Path(folder, "partial")
            partial.touch(0o600)
            with partial.open("wb") as file:
                yield file
                file.flush()
                os.fsync(file.fileno())
            _check(path, overwrite)
            partial.replace(target)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}; write it somewhere else") from None


def _check(path: Path, overwrite: bool) -> None:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: not a plain file; name a file, or leave out --output to print")
    if path.exists() and not overwrite:
        raise InputError(f"{path}: it exists; choose another name, or pass --force to replace it")
