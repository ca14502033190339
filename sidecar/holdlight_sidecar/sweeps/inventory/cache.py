"""What is slow to work out from a prompt, kept by content in the user's cache folder."""

import hashlib
import json
import os
import tempfile
from contextlib import suppress
from pathlib import Path


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "holdlight"


def entry(kind: str, *key: object) -> Path:
    return folder() / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()


def recall(path: Path) -> bytes:
    """Empty where there is none."""
    with suppress(OSError):
        return path.read_bytes()
    return b""


def remember(path: Path, content: bytes) -> bool:
    """Whether it was kept. The file is its owner's alone, and appears whole."""
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)
        return True
    return False
