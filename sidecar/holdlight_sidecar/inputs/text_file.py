"""Text files, read whole or by the line, within limits."""

from collections.abc import Iterator
from pathlib import Path

from holdlight_sidecar.errors import InputError

MAX_LINE_CHARACTERS = 32 << 20
MAX_TEXT_CHARACTERS = 1 << 18


def read_text(path: Path, what: str) -> str:
    """A prompt or a rubric, as `what` says, without the blank space that editors leave around it."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_TEXT_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name a text file that holds the {what}") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path}: it is not UTF-8 text; save the {what} as plain text in UTF-8")
    if len(text) > MAX_TEXT_CHARACTERS:
        raise InputError(f"{path}: over {MAX_TEXT_CHARACTERS:,} characters; give a file with one {what}")
    if not text.strip():
        raise InputError(f"{path}: it is empty; write the {what} in it")
    return text.strip()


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
