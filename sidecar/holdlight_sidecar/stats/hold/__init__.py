"""The hold rule and its read planner, derived in docs/statistics.md."""

from holdlight_sidecar.stats.hold.backtest import backtest
from holdlight_sidecar.stats.hold.monitor import RULE_VERSION, Monitor
from holdlight_sidecar.stats.hold.values import (
    Design,
    Difference,
    Gain,
    Judgement,
    Read,
    Reason,
    Reference,
    SliceDifference,
    State,
)

__all__ = [
    "RULE_VERSION",
    "Design",
    "Difference",
    "Gain",
    "Judgement",
    "Monitor",
    "Read",
    "Reason",
    "Reference",
    "SliceDifference",
    "State",
    "backtest",
]
