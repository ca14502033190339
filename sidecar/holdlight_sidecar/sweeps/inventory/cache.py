"""The user's cache folder, which keeps what models made of a prompt under a hash of its content."""

import hashlib
import json
import os
import tempfile
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path

from holdlight_sidecar.sweeps.inventory.model import Breakdown, Span, Statement


def folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "holdlight"


def entry(kind: str, *key: object) -> Path:
    return folder() / kind / hashlib.sha256(json.dumps(key).encode()).hexdigest()


def recall(path: Path) -> bytes:
    """The content of an entry, or nothing if there is no such entry."""
    with suppress(OSError):
        return path.read_bytes()
    return b""


def remember(path: Path, content: bytes) -> bool:
    """Writes an entry whole, for its owner alone, and returns whether that worked."""
    with suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as partial:
            partial.write(content)
        os.replace(partial.name, path)
        return True
    return False


def remember_breakdown(prompt: str, made: Breakdown) -> bool:
    return remember(entry("rules", prompt), json.dumps(asdict(made)).encode())


def forget_breakdown(prompt: str) -> None:
    with suppress(OSError):
        entry("rules", prompt).unlink()


def recall_breakdowns(prompts: Iterable[str]) -> dict[str, Breakdown]:
    found = {}
    for prompt in prompts:
        with suppress(ValueError):
            saved = json.loads(recall(entry("rules", prompt)))
            statements = [Statement(each["text"], Span(**each["span"])) for each in saved["statements"]]
            found[prompt] = Breakdown(**saved | {"statements": statements})
    return found
