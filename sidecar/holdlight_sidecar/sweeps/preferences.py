"""What the user decides about a comparison."""

from dataclasses import dataclass
from typing import Literal, get_args

from holdlight_sidecar.stats.power import MINUTES_PER_CASE

TieBreak = Literal["tokens", "cost", "latency", "editability"]
Axis = TieBreak | Literal["score", "none"]
TIE_BREAKS: tuple[TieBreak, ...] = get_args(TieBreak)


@dataclass(frozen=True)
class Preferences:
    """Preferences are the user's say in how a proposal is chosen."""

    axes: tuple[TieBreak, ...] = TIE_BREAKS
    """What chooses among tied candidates, in order."""
    input_price: float | None = None
    """Of a million tokens."""
    output_price: float | None = None
    allow_flagged: bool = False
    minutes_per_case: float = MINUTES_PER_CASE


DEFAULTS = Preferences()
