"""Each seed's output, in a file of its own."""

import fcntl
import os
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.launch.sidecar import private

TAIL_LINES, TAIL_BYTES = 15, 4000
_COLOURS = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")


@dataclass(frozen=True)
class Outputs:
    """These are the files that take each seed's output, with its secrets removed."""

    folder: Path
    secrets: Collection[str]

    @contextmanager
    def claim(self) -> Iterator[None]:
        """A second launcher would run the unfinished seeds again."""
        with ExitStack() as stack:
            try:
                self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                lock = stack.enter_context(open(self.folder / ".lock", "w", opener=private))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise InputError(
                    f"{self.folder}: this sweep is running already; wait for it, or give another --name"
                ) from None
            except OSError as error:
                raise InputError(f"{self.folder}: {error.strerror}; give --logs another folder") from None
            yield

    def file(self, seed: int) -> Path:
        return self.folder / f"seed-{seed}.log"

    def begin(self, seed: int) -> Callable[[str], None]:
        """Returns what writes a line. An earlier launch's file is kept, under a number."""
        file = self.file(seed)
        if file.exists():
            file.rename(file.with_suffix(f".{len(list(self.folder.glob(f'seed-{seed}.*log')))}.log"))
        file.touch(0o600)
        longest_first = sorted(self.secrets, key=len, reverse=True)

        def write(line: str) -> None:
            for secret in longest_first:
                line = line.replace(secret, "[secret]")
            with open(file, "ab", opener=private) as output:
                output.write(line.encode())

        return write

    def tail(self, seed: int) -> list[str]:
        """As a terminal would have left it: of a progress bar, its last state."""
        try:
            with self.file(seed).open("rb") as file:
                file.seek(max(0, file.seek(0, os.SEEK_END) - TAIL_BYTES))
                text = _COLOURS.sub("", file.read().decode(errors="replace"))
        except OSError:
            return []
        lines = (line.rstrip().rpartition("\r")[2] for line in text.split("\n"))
        return [line for line in lines if line][-TAIL_LINES:]
