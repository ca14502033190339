"""What the readers of other evaluation tools' files share."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from holdlight_sidecar.errors import InputError
from holdlight_sidecar.inputs.cells import label


@dataclass(frozen=True)
class HarnessOptions:
    metric: str | None = None
    filter: str | None = None
    cluster_field: str | None = None


def choose(path: Path, what: str, offered: Iterable[str], asked: str | None) -> str:
    """The one that was asked for, else the only one."""
    names = list(dict.fromkeys(offered))
    if asked in names or (asked is None and len(names) == 1):
        return asked or names[0]
    if not names:
        raise InputError(f"{path}: has no {what}, so nothing was scored; score its samples first")
    problem = f"has no {what} {asked!r}" if asked else f"has more than one {what}"
    raise InputError(f"{path}: {problem}; choose {' or '.join(names)} with --{what}")


def cluster_of(fields: dict[str, Any] | None, name: str | None) -> str | None:
    if name and name not in (fields or {}):
        raise ValueError(f"has no field {name!r} to cluster by; correct --cluster-field")
    return label(fields[name]) if name and fields else None
