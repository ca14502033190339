"""A prompt in a text file."""

from pathlib import Path

from holdlight_sidecar.errors import InputError

MAX_PROMPT_CHARACTERS = 200_000


def read_prompt(path: Path) -> str:
    """Without the blank space that editors leave around it."""
    try:
        with path.expanduser().open(encoding="utf-8-sig") as file:
            text = file.read(MAX_PROMPT_CHARACTERS + 1)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}; name a text file that holds the prompt") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InputError(f"{path}: not UTF-8 text; save it as plain text in UTF-8")
    if len(text) > MAX_PROMPT_CHARACTERS:
        raise InputError(f"{path}: over {MAX_PROMPT_CHARACTERS:,} characters; give a file with one prompt")
    if not text.strip():
        raise InputError(f"{path}: it is empty; write the prompt in it")
    return text.strip()
