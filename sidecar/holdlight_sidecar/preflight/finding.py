"""What one check found."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

Status = Literal["ok", "warning", "failed", "skipped"]


@dataclass(frozen=True)
class Finding:
    """The outcome of one check, with its cure if it needs one."""

    check: str
    status: Status
    summary: str
    cure: str = ""
    figures: Mapping[str, object] = field(default_factory=dict)
    shown: Mapping[str, str] = field(default_factory=dict)
    """Texts to quote, by their titles."""
    estimate: bool = False
    """The figures come from a sample of the cases, or rest on an assumption that the summary states."""
    set: str | None = None
    """None for a check of the model or the machine."""
