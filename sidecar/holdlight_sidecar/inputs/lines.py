"""Lines of a text file, within a limit."""

from collections.abc import Iterator
from pathlib import Path

from holdlight_sidecar.errors import InputError

MAX_LINE_CHARACTERS = 32 << 20


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        number = 0
        while line := file.readline(MAX_LINE_CHARACTERS):
            number += 1
            if len(line) == MAX_LINE_CHARACTERS:
                raise InputError(
                    f"{path}, line {number}: longer than the limit of {MAX_LINE_CHARACTERS:,} characters; "
                    "put one row on each line"
                )
            yield line
