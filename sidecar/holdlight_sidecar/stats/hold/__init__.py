"""The hold rule and its read planner, derived in docs/statistics.md."""

from holdlight_sidecar.stats.hold.backtest import backtest
from holdlight_sidecar.stats.hold.monitor import RULE_VERSION, Monitor
from holdlight_sidecar.stats.hold.paired import difference, level
from holdlight_sidecar.stats.hold.several import allowances, pooled_design, pooled_read, run_state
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
    "allowances",
    "backtest",
    "difference",
    "level",
    "pooled_design",
    "pooled_read",
    "run_state",
]
